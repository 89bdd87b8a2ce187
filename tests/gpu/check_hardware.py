"""The start of `make test-gpu`: every GPU of this machine, one at a time."""

import pytest

from slotwise.backend import build, devices
from tests.support.command import slotwise
from tests.support.devices import allocation_apart, assert_as_planned
from tests.support.offloading import assert_serves_like_the_cpu

GPUS = [device.name for device in devices.accelerators()]


def test_there_is_a_gpu():
    assert GPUS, build.unused_gpu() or "this machine has no GPU"


def test_doctor(smol_model):
    result = slotwise("doctor", "-m", smol_model)
    print(result.stdout)
    assert result.returncode == 0


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("flags", [[], ["--cpu-moe"]])
def test_serving_and_planning(gpu, moe_model, flags):
    assert_serves_like_the_cpu(moe_model, gpu, *flags)
    assert_as_planned(allocation_apart("-m", moe_model, "-c", 4096, "-dev", gpu, *flags))
