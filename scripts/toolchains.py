"""Which backends to build on this machine, and what each needs in order to compile."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "server"))

from slotwise.core.cards import cards

GPU_BACKENDS = ("cuda", "vulkan")
NVCC_PLACES = ["nvcc", "/usr/local/cuda/bin/nvcc"]
NEEDS_VULKAN_HEADERS = 272  # 1.3.272 added vk::LayerSettingEXT
INSTALL_CUDA = """\
Install the CUDA toolkit, 12.9 to 13.1; a card before Turing needs 12.9. From NVIDIA's repository:
    sudo apt install cuda-toolkit-13-0       (Fedora: sudo dnf install cuda-toolkit-13-0)
If it is installed elsewhere than /usr/local/cuda, set CUDACXX to its nvcc."""
# The later shaderc packages pair glslang with an optimiser that refuses its output.
INSTALL_VULKAN = """\
On Debian 13, Ubuntu 24.04 or later:
    sudo apt install libvulkan-dev glslc spirv-headers mesa-vulkan-drivers
On Fedora:
    sudo dnf install vulkan-loader-devel glslc spirv-headers-devel mesa-vulkan-drivers
On any other Linux:
    export VULKAN_SDK=~/vulkan
    micromamba create -p $VULKAN_SDK -c conda-forge \\
        shaderc=2025.3 libvulkan-headers libvulkan-loader spirv-headers"""


class Missing(Exception):
    """A toolchain is not there. The message says how to get it."""


def named(text: str) -> list[str]:
    """The GPU backends in a value of BACKEND. The CPU, and Metal on macOS, are always built."""
    names = dict.fromkeys(re.findall(r"[^\s,+]+", text.lower()))
    if unknown := names.keys() - {"cpu", "metal", *GPU_BACKENDS}:
        sys.exit(f"BACKEND takes auto, or any of cpu, cuda and vulkan; got {min(unknown)}")
    return [name for name in names if name in GPU_BACKENDS]


def detected() -> list[str]:
    """The backends for this machine's cards. A compiler alone proves nothing."""
    return list(dict.fromkeys(card.backend for card in cards()))


def options(backend: str) -> list[str]:
    """CMake's options for a backend. They name the tools, so new tools get a new build."""
    tools = {"cuda": _cuda, "vulkan": _vulkan, "rpc": list}[backend]()
    return [f"-DGGML_{backend.upper()}=ON", *tools]


def _cuda() -> list[str]:
    # With none, as in an image build, llama.cpp picks all that the toolkit can compile for.
    architectures = re.findall(
        r"[^\s,;]+", os.environ.get("CUDA_ARCHITECTURES", "").replace(".", "")
    )
    architectures = architectures or sorted({card.architecture for card in cards()} - {""})
    nvcc, release = _nvcc(architectures)
    if release == "13.2":
        print(
            "CUDA 13.2 has miscompiled quantised kernels: run `slotwise doctor`.", file=sys.stderr
        )
    chosen = [f"-DCMAKE_CUDA_COMPILER={Path(nvcc).resolve()}", f"-DSLOTWISE_CUDA={release}"]
    if architectures:
        chosen.append(f"-DCMAKE_CUDA_ARCHITECTURES={';'.join(architectures)}")
    return chosen


def _nvcc(architectures: list[str]) -> tuple[str, str]:
    """The first that can build for all of them, and its release. A distribution's is often old."""
    places = [os.environ["CUDACXX"]] if os.environ.get("CUDACXX") else NVCC_PLACES
    numbers = {re.sub(r"(?<=\d)[af]?(-real|-virtual)?$", "", name) for name in architectures}
    problems = []
    for nvcc in filter(None, map(shutil.which, places)):
        known = re.findall(r"compute_(\d+)", _output(nvcc, "--list-gpu-arch"))
        if not (release := re.search(r"release (\d+\.\d+)", _output(nvcc, "--version"))):
            problems.append(f"{nvcc} does not run.")
        elif lacking := sorted(numbers.difference(known)):
            problems.append(f"{nvcc} is CUDA {release[1]}, which cannot build for sm_{lacking[0]}.")
        else:
            return nvcc, release[1]
    raise Missing("\n".join([*(problems or ["The CUDA backend needs nvcc."]), INSTALL_CUDA]))


def _vulkan() -> list[str]:
    prefix = Path(os.environ.get("VULKAN_SDK", "/usr")).expanduser()
    glslc = shutil.which(prefix / "bin" / "glslc") or shutil.which("glslc")
    header = prefix / "include" / "vulkan" / "vulkan_core.h"
    if not glslc or not header.exists() or not (prefix / "include" / "spirv").exists():
        raise Missing(f"The Vulkan backend needs glslc and headers.\n{INSTALL_VULKAN}")
    # Old headers would fail too, but only after every shader has been compiled.
    version = re.search(r"#define VK_HEADER_VERSION (\d+)", header.read_text())
    if not version or int(version[1]) < NEEDS_VULKAN_HEADERS:
        raise Missing(f"{header} is older than 1.3.{NEEDS_VULKAN_HEADERS}.\n{INSTALL_VULKAN}")
    return [f"-DVulkan_GLSLC_EXECUTABLE={glslc}", f"-DVulkan_INCLUDE_DIR={prefix / 'include'}"]


def _output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout
