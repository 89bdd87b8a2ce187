"""`make test-vulkan`: the Vulkan backend on lavapipe, Mesa's software driver."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from slotwise.models.header import read_header
from tests.support.command import slotwise
from tests.support.devices import ROOT, allocation_apart, assert_as_planned
from tests.support.offloading import assert_serves_like_the_cpu
from tests.support.random_drafters import write_pair

pytestmark = pytest.mark.timeout(3600)  # the backend and then its pipelines are compiled


@pytest.fixture(scope="module")
def env():
    prefixes = [os.environ.get("LAVAPIPE"), os.environ.get("VULKAN_SDK"), "/usr"]
    folders = (Path(prefix, "share/vulkan/icd.d") for prefix in prefixes if prefix)
    driver = next((file for folder in folders for file in folder.glob("lvp_icd*.json")), None)
    assert driver, "install mesa-vulkan-drivers, or set LAVAPIPE to a prefix with mesa-lavapipe"
    command = [sys.executable, ROOT / "scripts" / "backend.py", "module", "vulkan"]
    module = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
    return {
        "SLOTWISE_BACKEND_PATH": module,
        "VK_DRIVER_FILES": str(driver),
        "GGML_VK_VISIBLE_DEVICES": "0",  # or a software device is passed over
        "GGML_VK_DISABLE_COOPMAT": "1",  # with them, F32 batches are wrong on lavapipe 26.2
    }


def test_the_device_is_listed(env):
    assert "Vulkan0: llvmpipe" in slotwise("--list-devices", env=env).stdout


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("hybrid_model", []),
        ("moe_model", []),
        ("moe_model", ["--cpu-moe"]),
        ("moe_model", ["--cpu-moe", "--moe-cache-mib", 2, "--moe-cache-cpu-share", 0.5]),
    ],
)
def test_serving(request, env, model, flags):
    assert_serves_like_the_cpu(request.getfixturevalue(model), "Vulkan0", *flags, env=env)


@pytest.mark.parametrize("name", ["head", "assistant", "eagle3", "dflash"])
def test_drafter_files(env, name, tmp_path):
    model, draft, spec_type = write_pair(name, tmp_path)
    assert_serves_like_the_cpu(model, "Vulkan0", "-md", draft, "--spec-type", spec_type, env=env)


def test_experts_stay_on_the_cpu(env, moe_model):
    def weights(*flags):
        words = ["-m", moe_model, "-c", 2048, "-dev", "Vulkan0", "--spec-type", "none", *flags]
        found = allocation_apart(*words, env=env)
        assert_as_planned(found)
        return found["real"]["weights"]

    tensors = read_header(moe_model).tensors
    offloaded = weights()
    for flags, layers in [(["--cpu-moe"], range(4)), (["--n-cpu-moe", 1], range(1))]:
        names = tuple(f"blk.{layer}." for layer in layers)
        experts = sum(t.size for t in tensors if t.name.startswith(names) and "_exps" in t.name)
        moved = weights(*flags)
        assert moved["RAM"] - offloaded["RAM"] == pytest.approx(experts, rel=0.02)
        assert offloaded["Vulkan0"] - moved["Vulkan0"] == pytest.approx(experts, rel=0.02)


@pytest.mark.parametrize("flags", ["-fa on -ctk q8_0 -ctv q8_0", "-fa off -ngl 3", "-nkvo"])
def test_plan_is_what_gets_allocated(env, hybrid_model, flags):
    words = ["-m", hybrid_model, "-c", 4096, "-dev", "Vulkan0", *flags.split()]
    assert_as_planned(allocation_apart(*words, env=env))
