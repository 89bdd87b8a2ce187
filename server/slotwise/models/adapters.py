"""The files of --lora, checked before llama.cpp sees them."""

import hashlib
from collections import Counter
from pathlib import Path

from slotwise.core.errors import StartupError
from slotwise.core.settings import ModelSettings
from slotwise.core.stats import AdapterFile
from slotwise.models.header import GgufHeader, read_header


def adapter_files(settings: ModelSettings) -> list[AdapterFile]:
    return [_describe(path) for path, _ in settings.lora]


def adapter_tensors(path: Path) -> list[tuple[str, int]]:
    """The weights that it adapts, each with the bytes of its two factors, which lie beside it."""
    sizes = Counter[str]()
    for tensor in _header(path).tensors:
        sizes[tensor.name.partition(".lora_")[0]] += tensor.size
    return list(sizes.items())


def _describe(path: Path) -> AdapterFile:
    metadata = _header(path).metadata
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:32]
    notes = (str(metadata.get(f"adapter.lora.{key}", "")) for key in ("task_name", "prompt_prefix"))
    return AdapterFile(str(path), digest, *notes)


def _header(path: Path) -> GgufHeader:
    not_one = StartupError(f"{path} is not a LoRA GGUF; convert_lora_to_gguf.py makes one")
    if path.is_dir() or path.suffix == ".safetensors":  # as PEFT saves it
        raise not_one
    header = read_header(path)
    metadata = header.metadata
    if (metadata.get("general.type"), metadata.get("adapter.type")) != ("adapter", "lora"):
        raise not_one
    if not isinstance(metadata.get("adapter.lora.alpha", 0.0), float):  # llama.cpp would abort
        raise StartupError(f"{path} is damaged: 'adapter.lora.alpha' has a value of the wrong type")
    if metadata.get("adapter.alora.invocation_tokens"):
        raise StartupError(f"{path} is an activated LoRA, for part of a prompt: not supported here")
    return header
