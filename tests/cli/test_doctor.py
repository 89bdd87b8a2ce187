import logging
import subprocess
import sys

import gguf
import numpy as np
import psutil
import pytest

from slotwise.backend.context import Context, ContextShape
from slotwise.backend.model import Model
from slotwise.core.errors import StartupError
from slotwise.core.settings import Settings
from slotwise.models import checkup
from tests.support.command import slotwise
from tests.support.devices import RpcWorker
from tests.support.minilm import write_minilm
from tests.support.server import wait_for


@pytest.fixture
def nan_model(dense_model, tmp_path):
    (path := tmp_path / "nan.gguf").write_bytes(dense_model.read_bytes())
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path, "r+").tensors}
    tensors["output.weight"].data[100, 0] = np.nan
    return path


def warm_up(path, **given):
    settings = Settings(threads=1, **given)
    with (
        Model(path, settings) as model,
        Context(model, settings, ContextShape(256, 1, 8)) as context,
    ):
        checkup.warm_up(context)


def test_warm_up_tells_sense_from_noise_and_nan(smol_model, dense_model, nan_model, caplog):
    caplog.set_level(logging.WARNING)
    warm_up(smol_model, batch_size=5)
    assert not caplog.text
    warm_up(dense_model)
    assert "looks like noise" in caplog.text
    with pytest.raises(StartupError, match="computes NaN"):
        warm_up(nan_model)


def test_nan_weights_are_blamed_on_the_file(nan_model):
    result = slotwise("doctor", "-m", nan_model, "-t", 1, "-dev", "none")
    assert result.returncode == 1
    assert "FAILED: its logits are NaN" in result.stdout
    assert "suspect the file" in result.stdout


def test_a_healthy_embedding_model_is_well(tmp_path):
    result = slotwise("doctor", "-m", write_minilm(tmp_path / "minilm.gguf"), "-t", 1)
    assert "ok: its embeddings are finite" in result.stdout
    assert result.returncode == 0


def test_a_check_that_crashes_is_reported(dense_model):
    command = [sys.executable, "-m", "slotwise", "doctor", "-m", dense_model, "-dev", "none"]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as doctor:
        assert any(line.startswith("Model") for line in doctor.stdout)  # the CPU's check is next
        wait_for(doctor.children)
        doctor.children()[0].kill()
        assert "FAILED: llama.cpp crashed" in doctor.stdout.read()
        assert doctor.wait() == 1


def test_flags_that_cannot_run_are_not_blamed_on_the_file(dense_model):
    result = slotwise("doctor", "-m", dense_model, "-dev", "none", "-ctv", "q8_0", "-fa", "off")
    assert result.returncode == 1
    assert result.stdout.endswith("Verdict: CPU could not be tested.\n")


def test_the_checks_log_as_the_flags_say_and_unused_flags_are_named(dense_model):
    result = slotwise("doctor", "-m", dense_model, "-dev", "none", "-v", "-c", 64, "--temp", 0)
    assert "llama_model_loader" in result.stderr
    assert "--temperature has no effect in this command" in result.stderr
    assert "--ctx-size has no effect on a check-up" in result.stderr


def test_a_sound_device_passes_and_one_with_wrong_logits_fails(smol_model, tmp_path):
    with RpcWorker("--tensor-cache", tmp_path) as worker:
        words = ["doctor", "-m", smol_model, "-t", 1, "--rpc", worker.endpoint, "-dev", "RPC0"]
        result = slotwise(*words)
        assert result.returncode == 0, result.stdout + result.stderr
        assert "all is well" in result.stdout

        # The worker has kept the output head. Doubling a third of its scales leaves it plausible.
        (head,) = tmp_path.iterdir()
        blocks = np.memmap(head, [("scale", "<f2"), ("values", "i1", 32)])
        blocks["scale"][::3] *= 2
        blocks.flush()
        result = slotwise(*words, "-ngl", 0)  # a server's flags must not spare the device
    assert result.returncode == 1
    assert "FAILED: it diverges from the CPU" in result.stdout
    assert "The file is sound, and RPC0 is not" in result.stdout
