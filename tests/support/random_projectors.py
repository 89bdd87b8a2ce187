"""Tiny random projectors for the random models.

Their rows look like the models' own embeddings, so an image sways a reply as much as that many
tokens would. Each row depends on its pixels, on its place, and on the rest of the image. The
models' vocabulary has no tokens to put around an image, so libmtmd spells those out.
"""

from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

PATCH, MERGE = 16, 2  # a row covers 32 x 32 pixels


@dataclass(frozen=True, kw_only=True)
class Tower:
    embd: int = 128  # the text model's width
    width: int = 32
    ff: int = 64
    heads: int = 2
    layers: int = 1
    seed: int = 0


def write_qwen_projector(path: Path, *, max_tokens: int = 256, **options) -> Path:
    """Qwen3.5's kind. On the hybrid, 128 x 96 pixels take 12 cells and only 4 positions."""
    tower = Tower(**options)
    weights, merged, grid = _Weights(tower), tower.width * MERGE**2, 4
    weights.add_tower(grid, {"attn_qkv": 3 * tower.width})
    weights.add_random("v.patch_embd.weight.1", tower.width, 3, PATCH, PATCH)  # for a second frame
    weights.add_linear("mm.0", merged, merged)
    weights.add_linear("mm.2", tower.embd, merged, gain=1.5)  # makes up for the GELU before it
    # The models keep a constant in the first channel of their residual stream.
    weights["mm.2.weight"][0], weights["mm.2.bias"][0] = 0, np.sqrt(tower.embd) / 2
    row = (PATCH * MERGE) ** 2
    keys = {"image_size": PATCH * grid, "spatial_merge_size": MERGE}
    keys |= {"image_min_pixels": 4 * row, "image_max_pixels": max_tokens * row}
    return _write(path, "qwen3vl_merger", tower, keys, weights)


def write_gemma_projector(path: Path, **options) -> Path:
    """Gemma 3's kind. Any image takes 36 cells, which all attend to each other."""
    tower = Tower(**options)
    weights, grid = _Weights(tower), 6 * MERGE
    weights.add_tower(grid, dict.fromkeys(("attn_q", "attn_k", "attn_v"), tower.width))
    weights["mm.soft_emb_norm.weight"] = np.ones(tower.width)
    weights.add_random("mm.input_projection.weight", tower.width, tower.embd, gain=2)
    keys = {"image_size": PATCH * grid, "projector.scale_factor": MERGE}
    return _write(path, "gemma3", tower, keys, weights)


class _Weights(dict):
    def __init__(self, tower: Tower) -> None:
        self._tower, self._rng = tower, np.random.default_rng(tower.seed)

    def add_random(self, name, *shape, gain=1.0):
        self[name] = self._rng.standard_normal(shape) * gain / np.sqrt(np.prod(shape[1:]))

    def add_linear(self, name, n_out, n_in, gain=1.0):
        self.add_random(f"{name}.weight", n_out, n_in, gain=gain)
        self[f"{name}.bias"] = np.zeros(n_out)

    def add_norm(self, name):
        self[f"{name}.weight"] = np.ones(self._tower.width)
        self[f"{name}.bias"] = np.zeros(self._tower.width)

    def add_tower(self, grid, attention_inputs):
        width, ff = self._tower.width, self._tower.ff
        self.add_random("v.patch_embd.weight", width, 3, PATCH, PATCH)
        self["v.patch_embd.bias"] = np.zeros(width)
        self.add_random("v.position_embd.weight", grid**2, width, gain=0.3 * np.sqrt(width))
        for layer in range(self._tower.layers):
            for name, n_out in (attention_inputs | {"attn_out": width, "ffn_up": ff}).items():
                self.add_linear(f"v.blk.{layer}.{name}", n_out, width)
            self.add_linear(f"v.blk.{layer}.ffn_down", width, ff)
            self.add_norm(f"v.blk.{layer}.ln1")
            self.add_norm(f"v.blk.{layer}.ln2")
        self.add_norm("v.post_ln")


def _write(path: Path, kind: str, tower: Tower, keys: dict[str, int], weights: _Weights) -> Path:
    out = gguf.GGUFWriter(path, "clip")
    out.add_type("mmproj")
    out.add_string("clip.projector_type", kind)
    out.add_bool("clip.use_gelu", True)
    out.add_bool("clip.has_vision_encoder", True)
    keys |= {"embedding_length": tower.width, "feed_forward_length": tower.ff}
    keys |= {"block_count": tower.layers, "attention.head_count": tower.heads}
    for key, value in (keys | {"projection_dim": tower.embd, "patch_size": PATCH}).items():
        out.add_uint32(f"clip.vision.{key}", value)
    out.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    out.add_array("clip.vision.image_mean", [0.5] * 3)
    out.add_array("clip.vision.image_std", [0.5] * 3)
    for name, tensor in weights.items():
        out.add_tensor(name, tensor.astype(np.float32))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return path
