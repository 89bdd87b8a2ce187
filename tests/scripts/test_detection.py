"""Finding cards, choosing backends for them, and saying so when one goes unused."""

import importlib
import os
from pathlib import Path

import pytest

from slotwise.backend import build, devices, library
from slotwise.core.cards import Card, cards


@pytest.fixture
def toolchains(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    return importlib.import_module("toolchains")


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Puts a program on the path that prints some text."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDACXX", raising=False)

    def write(name, output="", status=0):
        (path := tmp_path / "bin" / name).write_text(f"#!/bin/sh\necho '{output}'\nexit {status}\n")
        path.chmod(0o755)

    return write


def test_cards_need_a_driver(tmp_path, program):
    program("nvidia-smi", "NVIDIA-SMI has failed, it could not reach the driver", status=9)
    slots = {"0000:00:02.0": "0x8086", "0000:03:00.0": "0x1002", "0000:04:00.0": "0x1af4"}
    (tmp_path / "dev/dri").mkdir(parents=True)
    for number, (slot, vendor) in enumerate(slots.items(), 128):
        (tmp_path / f"dev/dri/renderD{number}").touch()
        (tmp_path / slot).mkdir()
        (tmp_path / slot / "vendor").write_text(f"{vendor}\n")
        (tmp_path / f"sys/class/drm/renderD{number}").mkdir(parents=True)
        (tmp_path / f"sys/class/drm/renderD{number}/device").symlink_to(tmp_path / slot)
    assert cards(tmp_path) == [Card("AMD GPU at 0000:03:00.0", "vulkan")]


def test_cuda_is_built_for_the_cards_that_are_present(toolchains, program, capsys):
    program("nvcc", "Cuda compilation tools, release 13.2, V13.2.51\ncompute_120\ncompute_121")
    program("nvidia-smi", status=9)
    assert "cuda" not in toolchains.detected()
    program("nvidia-smi", "NVIDIA GB10, 12.1\nNVIDIA GeForce RTX 5090, 12.0")
    assert toolchains.detected()[0] == "cuda"
    assert "-DCMAKE_CUDA_ARCHITECTURES=120;121" in toolchains.options("cuda")
    assert "13.2 has miscompiled" in capsys.readouterr().err


def test_nvcc_is_checked_against_the_card_before_compiling(toolchains, program, monkeypatch):
    monkeypatch.setattr(toolchains, "NVCC_PLACES", ["nvcc", "newer-nvcc"])
    program("nvidia-smi", "NVIDIA GeForce RTX 5090, 12.0")
    program("nvcc", "release 12.0, V12.0.140\ncompute_61\ncompute_89")
    with pytest.raises(toolchains.Missing, match=r"CUDA 12\.0, which cannot build for sm_120"):
        toolchains.options("cuda")
    program("newer-nvcc", "release 13.0, V13.0.88\ncompute_89\ncompute_120")
    assert "-DSLOTWISE_CUDA=13.0" in toolchains.options("cuda")
    monkeypatch.setenv("CUDA_ARCHITECTURES", "8.9, 120a-real")
    assert "-DCMAKE_CUDA_ARCHITECTURES=89;120a-real" in toolchains.options("cuda")


def test_backends_can_be_combined(toolchains):
    assert toolchains.named("CUDA,vulkan cpu") == ["cuda", "vulkan"]
    assert toolchains.named("cpu") == []
    with pytest.raises(SystemExit, match="got rocm"):
        toolchains.named("rocm")


def test_missing_or_old_vulkan_tools_get_the_install_line(
    toolchains, program, tmp_path, monkeypatch
):
    monkeypatch.setenv("VULKAN_SDK", str(tmp_path))
    with pytest.raises(toolchains.Missing, match="apt install libvulkan-dev glslc"):
        toolchains.options("vulkan")
    program("glslc")
    for folder in ("vulkan", "spirv"):
        (tmp_path / "include" / folder).mkdir(parents=True)
    (tmp_path / "include/vulkan/vulkan_core.h").write_text("#define VK_HEADER_VERSION 239\n")
    with pytest.raises(toolchains.Missing, match="is older than"):
        toolchains.options("vulkan")


def test_an_unused_gpu_is_reported_with_its_cause(program, tmp_path, monkeypatch):
    program("nvidia-smi", "NVIDIA GeForce RTX 4090, 8.9")
    monkeypatch.setattr(devices, "accelerators", list)
    monkeypatch.setattr(library, "module_folders", lambda: [tmp_path])
    assert "RTX 4090 IS NOT USED" in build.unused_gpu()
    assert "make setup BACKEND=cuda" in build.unused_gpu()
    (tmp_path / "libggml-cuda.so").write_bytes(b"not a library")
    assert "does not load: " in build.unused_gpu()
