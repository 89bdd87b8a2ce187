"""What this build of llama.cpp is made of, and what keeps it from using a GPU."""

import ctypes
from pathlib import Path

import llama_cpp

from slotwise.backend import devices, ggml, library
from slotwise.core.cards import cards

BAD_CUDA = "13.2"


def description() -> dict[str, str]:
    found = {
        "Library": f"llama-cpp-python {llama_cpp.__version__} in {ggml.FOLDER}",
        "Backends": ", ".join(devices.backends()),
        "Features": llama_cpp.llama_print_system_info().decode().strip(" |"),
        "CUDA toolkit": cuda_version(),
        "Warning": suspicion(),
    }
    return {name: fact for name, fact in found.items() if fact}


def library_files() -> list[Path]:
    """llama.cpp's and its backends'."""
    return sorted({it.resolve() for each in library.module_folders() for it in each.glob("lib*")})


def cuda_version() -> str | None:
    """Of the CUDA runtime that the backend links to."""
    version = ctypes.c_int()
    if (file := _module("cuda")) and not _load_error(file):
        ask = getattr(ctypes.CDLL(str(file)), "cudaRuntimeGetVersion", None)
        if ask:
            ask(ctypes.byref(version))
    return f"{version.value // 1000}.{version.value % 1000 // 10}" if version.value else None


def suspicion() -> str | None:
    if cuda_version() != BAD_CUDA:
        return None
    return (
        f"CUDA {BAD_CUDA} has miscompiled some quantized kernels, which then yield gibberish. "
        "Check each model with `slotwise doctor`, or rebuild with 12.9 to 13.1."
    )


def unused_gpu() -> str | None:
    """If the machine has a GPU and llama.cpp sees none: why, and what to do."""
    if any(device.backend != "RPC" for device in devices.accelerators()) or not (found := cards()):
        return None
    name, backend, _ = found[0]
    if not (file := _module(backend)):
        cause = (
            f"llama.cpp was built without {backend}. Run `make setup BACKEND={backend}`, or "
            f"`CMAKE_ARGS=-DGGML_{backend.upper()}=ON pip install --force-reinstall --no-deps "
            f"--no-cache-dir llama-cpp-python=={llama_cpp.__version__}`"
        )
    elif error := _load_error(file):
        cause = f"the {backend} backend does not load: {error}"
    elif backend == "cuda":
        cause = "CUDA finds no device. Check CUDA_VISIBLE_DEVICES, and the driver's age"
    else:
        cause = "Vulkan finds no device. Install mesa-vulkan-drivers, and join the group `render`"
    return f"{name} IS NOT USED, so the model runs on the CPU: {cause}."


def _module(backend: str) -> Path | None:
    files = (folder / f"libggml-{backend}.so" for folder in library.module_folders())
    return next(filter(Path.exists, files), None)


def _load_error(file: Path) -> str | None:
    """ggml passes over a module that does not load, without a word."""
    try:
        ctypes.CDLL(str(file))
    except OSError as error:
        return str(error)
    return None
