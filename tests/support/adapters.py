"""Random LoRA adapters for the F32 test models, and the models that merging them gives."""

import shutil
from pathlib import Path

import gguf
import numpy as np

RANK, ALPHA = 4, 8.0
ADAPTED = ("attn_q", "attn_k", "attn_v", "attn_qkv", "ffn_up", "ffn_down")


def write_adapter(path: Path, model: Path, seed: int = 0, **keys) -> Path:
    """`keys` are further GGUF keys under `adapter.`, with `__` for a dot."""
    base, rng = gguf.GGUFReader(model), np.random.default_rng(seed)
    architecture = base.fields["general.architecture"].contents()
    head = base.fields.get(f"{architecture}.nextn_predict_layers")
    layers = base.fields[f"{architecture}.block_count"].contents() - bool(head)
    out = gguf.GGUFWriter(path, architecture)
    out.add_type("adapter")
    for key, value in ({"type": "lora", "lora__alpha": ALPHA} | keys).items():
        name = f"adapter.{key.replace('__', '.')}"
        out.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    names = {f"blk.{layer}.{name}.weight" for layer in range(layers) for name in ADAPTED}
    for tensor in (each for each in base.tensors if each.name in names):
        (rows, columns), size = tensor.data.shape, tensor.data.std() / 8
        out.add_tensor(f"{tensor.name}.lora_a", rng.normal(0, 1, (RANK, columns)).astype("f4"))
        out.add_tensor(f"{tensor.name}.lora_b", rng.normal(0, size, (rows, RANK)).astype("f4"))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return path


def write_merged(path: Path, model: Path, scales: dict[Path, float]) -> Path:
    merged = gguf.GGUFReader(shutil.copy(model, path), "r+")
    for adapter, scale in scales.items():
        factors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(adapter).tensors}
        for tensor in (each for each in merged.tensors if f"{each.name}.lora_a" in factors):
            a, b = factors[f"{tensor.name}.lora_a"], factors[f"{tensor.name}.lora_b"]
            tensor.data[...] += scale * ALPHA / RANK * b @ a
    merged.data.flush()
    return path
