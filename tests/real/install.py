"""Prepare real weights in the user's cache, once: download, convert, quantize."""

import ctypes
import subprocess
import sys
from pathlib import Path

import llama_cpp
from huggingface_hub import snapshot_download

from slotwise.core.files import cache_home
from tests.agents.install import BENCHMARKS, PIP, pip_install

FOLDER = cache_home() / "real"
REPOSITORY = "HuggingFaceTB/SmolLM3-3B"
REVISION = "fcdab600285a1a9288ed2b08a38e2499bb9cca79"
MODEL = FOLDER / "SmolLM3-3B-Q4_0.gguf"
VISION_REPOSITORY = "HuggingFaceTB/SmolVLM-256M-Instruct"
VISION_REVISION = "d039ab0d4b9311b617e8ffec1d06c8464364aeb3"
VISION_MODEL = FOLDER / "SmolVLM-256M-Q8_0.gguf"
VISION_PROJECTOR = FOLDER / "mmproj-SmolVLM-256M-Q8_0.gguf"
CONVERTER = FOLDER / "converter-2.13.0-4.57.6"
CONVERTER_PIP = "torch==2.13.0 transformers==4.57.6 sentencepiece protobuf numpy"


def backend(target: str) -> Path:
    command = [sys.executable, "scripts/backend.py", target]
    return Path(subprocess.check_output(command, text=True).strip())


def convert(repository: str, revision: str, target: Path, *flags: str) -> None:
    pip_install(CONVERTER, CONVERTER_PIP)
    wanted = ["*.json", "*.jinja", "*.safetensors"]
    weights = snapshot_download(repository, revision=revision, allow_patterns=wanted)
    script = backend("source") / "vendor/llama.cpp/convert_hf_to_gguf.py"
    partial = target.with_suffix(".part")
    subprocess.run(
        [CONVERTER / "bin/python", script, weights, *flags, "--outfile", partial], check=True
    )
    partial.rename(target)


def quantize(source: Path, target: Path) -> None:
    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(parameters)):
        sys.exit(f"llama.cpp could not quantize {source}.")


def install_vision() -> None:
    for target, flags in (VISION_MODEL, ()), (VISION_PROJECTOR, ("--mmproj",)):
        if not target.exists():
            convert(VISION_REPOSITORY, VISION_REVISION, target, "--outtype", "q8_0", *flags)


def main() -> None:
    install_vision()
    if not MODEL.exists():
        full, partial = FOLDER / "bf16.gguf", MODEL.with_suffix(".part")
        convert(REPOSITORY, REVISION, full, "--outtype", "bf16")
        quantize(full, partial)
        partial.rename(MODEL)
        full.unlink()
    pip_install(BENCHMARKS, PIP[BENCHMARKS])
    backend("llama-server")


if __name__ == "__main__":
    main()
