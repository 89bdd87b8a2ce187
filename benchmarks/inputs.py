"""The programs, models and text that the workloads use. All are the same on every machine."""

import atexit
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

from slotwise.core.settings import Settings
from slotwise.models import locate
from tests.support.random_models import write_hybrid
from tests.support.random_projectors import write_qwen_projector

ROOT = Path(__file__).parent.parent
BACKEND = ROOT / "scripts" / "backend.py"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "slotwise" / "bench"
SLOTWISE = (sys.executable, "-m", "slotwise")


@cache
def built(what: str) -> Path:
    done = subprocess.run([sys.executable, BACKEND, what], check=True, stdout=subprocess.PIPE)
    return Path(done.stdout.decode().strip())


def cached(name: str, make: Callable[[Path], object]) -> Path:
    """A file in the user's cache folder, written by `make` unless an earlier run finished it."""
    if not (CACHE / name).exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            make(Path(folder) / name)
            (Path(folder) / name).replace(CACHE / name)
    return CACHE / name


def digest(*texts: str) -> str:
    """For the name of a cached file, so that it is made again when these change."""
    return hashlib.sha256(repr(texts).encode()).hexdigest()[:12]


def llama_cpp_tree() -> Path:
    return built("source") / "vendor" / "llama.cpp"


@cache
def _source(name: str) -> str:
    return (llama_cpp_tree() / name).read_text(encoding="utf-8")


def qwen_template() -> str:
    return _source("models/templates/Qwen3.5-4B.jinja")


def manual(start: int, length: int) -> str:
    """Characters from llama.cpp's build manual."""
    return _source("docs/build.md")[start : start + length].strip()


def code(start: int, length: int) -> str:
    """Characters from one of llama.cpp's source files."""
    return _source("src/llama-context.cpp")[start : start + length].strip()


@cache
def _scratch() -> Path:
    folder = tempfile.mkdtemp(prefix="slotwise-bench-")
    atexit.register(shutil.rmtree, folder)
    return Path(folder)


@cache
def smol_135m() -> Path:
    """SmolLM2-135M-Instruct, Q8_0"""
    return locate(Settings(hf_repo="HuggingFaceTB/SmolLM2-135M-Instruct"))


@cache
def smol_360m() -> Path:
    """SmolLM2-360M-Instruct, Q8_0"""
    return locate(Settings(hf_repo="HuggingFaceTB/SmolLM2-360M-Instruct"))


@cache
def hybrid() -> Path:
    """the tests' tiny random Qwen3.5 hybrid, with an MTP head"""
    return write_hybrid(_scratch() / "hybrid.gguf")


@cache
def agent_hybrid() -> Path:
    """the tiny hybrid with Qwen3.5's chat template"""
    return write_hybrid(_scratch() / "agent.gguf", template=qwen_template())


@cache
def headless_hybrid() -> Path:
    """the tiny hybrid without its MTP head: what drafts gain on a random model must not count"""
    return write_hybrid(_scratch() / "headless.gguf", mtp=False)


@cache
def tall_hybrid() -> Path:
    """the tiny hybrid with 32 layers under its MTP head, as Qwen3.5-9B has"""
    return write_hybrid(_scratch() / "tall.gguf", layers=32)


@cache
def wide_hybrid() -> Path:
    """the tiny hybrid without its MTP head, 64 wide, with Qwen3.5's 248,320 tokens"""
    return write_hybrid(_scratch() / "wide.gguf", mtp=False, vocab=248_320, embd=64)


def _projector(embd: int) -> Path:
    """Random, and of Qwen3.5's kind. Its tower is a quarter as deep as the smallest real one."""
    tower = {"width": 768, "ff": 3072, "heads": 12, "layers": 3}
    return write_qwen_projector(
        _scratch() / f"mmproj-{embd}.gguf", max_tokens=4096, embd=embd, **tower
    )


@cache
def hybrid_projector() -> Path:
    return _projector(128)


@cache
def smol_projector() -> Path:
    return _projector(576)
