"""Placement flags, on RPC workers in the role of GPUs."""

import json
import re
import subprocess
import sys

import pytest

from slotwise.models.header import read_header
from tests.support.adapters import write_adapter
from tests.support.command import slotwise
from tests.support.devices import ROOT, RpcWorker, allocation_apart, assert_as_planned, closed_port
from tests.support.random_models import write_hybrid
from tests.support.server import Server


@pytest.fixture(scope="module")
def workers():
    with RpcWorker() as first, RpcWorker() as second:
        yield first, second


@pytest.fixture
def allocate(workers, moe_model):
    def run(flags):
        endpoints = ",".join(worker.endpoint for worker in workers)
        found = allocation_apart("-m", moe_model, "-c", 2048, "--rpc", endpoints, *flags.split())
        assert_as_planned(found)
        return found["real"]

    return run


def test_layers_follow_the_split(allocate):
    real = allocate("-ngl 5 -ts 2,3")
    assert set(real["recurrent state"]) == {"RAM", "RPC0"}
    assert set(real["KV cache"]) == set(real["MTP context"]) == {"RPC1"}


def test_experts_and_caches_stay_on_the_cpu(allocate):
    real = allocate("-sm none -mg 1 --cpu-moe -nkvo -ot blk.0.ffn_up_exps=RPC1")
    assert set(real["weights"]) == {"RAM", "RPC1"}
    assert real["weights"]["RAM"] > 11 * 8 * 64 * 128 * 4  # the other expert tensors
    assert set(real["KV cache"]) == set(real["recurrent state"]) == {"RAM"}


def test_the_expert_cache_is_shared_like_the_layers(allocate, tmp_path):
    model = write_hybrid(tmp_path / "moe.gguf", experts=64, ff=32)
    real = allocate(f"-m {model} --cpu-moe --moe-cache-mib 8 -ts 1,1")
    assert set(real["expert cache"]) == {"RPC0", "RPC1"}


def test_llama_cpps_warnings_of_slowness_reach_the_log(workers, moe_model):
    flags = ["-c", 256, "--rpc", workers[0].endpoint, "--moe-cache-mib", 8, "--no-warmup"]
    with Server(moe_model, *flags, "-ot", "blk.0.ffn_up_exps=CPU") as server:
        assert server.log.count("used with mmap enabled") == 1
        assert server.log.count("MoE cache is disabled") == 1


def test_two_gpus_are_warmed_up_and_keep_their_pipeline_full(workers, hybrid_model, tmp_path):
    endpoints = ",".join(worker.endpoint for worker in workers)
    lora = write_adapter(tmp_path / "lora.gguf", hybrid_model)
    command = [sys.executable, "-m", "tests.support.pipeline", hybrid_model, lora, endpoints]
    seen = json.loads(subprocess.check_output(command, cwd=ROOT))
    assert seen["allocations"] == []
    assert seen["chunks"] > 4 and seen["waits"] < seen["chunks"] / 2


def test_offloaded_weights_leave_the_ram_to_the_prompt_cache(workers, moe_model):
    program = f"""
from slotwise.backend.model import Model
from slotwise.core.settings import Settings
model = Model({str(moe_model)!r}, Settings(rpc={workers[0].endpoint!r}, n_cpu_moe=1), load_mtp=True)
print(model.mapped_bytes)
"""
    mapped = subprocess.check_output([sys.executable, "-c", program])
    tensors = read_header(moe_model).tensors
    on_cpu = sum(t.size for t in tensors if re.match(r"token_embd|blk\.0\..*_exps", t.name))
    assert int(mapped) == pytest.approx(on_cpu, rel=0.02)


def test_a_worker_warns_and_holds_its_port(workers):
    assert "no authentication" in workers[0].log
    assert workers[0].endpoint.startswith("127.0.0.1:")
    result = slotwise("rpc-worker", "--port", workers[0].port)
    assert result.returncode == 1
    assert "Address already in use" in result.stderr


def test_a_worker_that_is_down_is_an_error():
    with closed_port() as holder:
        endpoint = "{}:{}".format(*holder.getsockname())
        result = slotwise("--list-devices", "--rpc", endpoint)
    assert result.returncode == 1
    assert f"cannot reach the RPC worker at {endpoint}: Connection refused" in result.stderr
