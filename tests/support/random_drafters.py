"""Tiny random drafters in files of their own, for the models of `random_models`.

Each leans to a token's usual successor and is swayed by what it reads of the model, so its drafts
are both accepted and rejected, and a wrong row or cell changes them.
"""

from pathlib import Path

import numpy as np

from tests.support.random_models import (
    FileOptions,
    read_weights,
    write_dense,
    write_hybrid,
    write_model,
)
from tests.support.random_weights import Design, Tensor, Tensors, Weights, filled

WIDTH, HEAD = Design.embd, Design.head_dim
MASK = 1  # a token that no text has
BLOCK = 8
GEMMA = {
    "attention.sliding_window": 32,
    "attention.sliding_window_pattern": [True, False],
    "attention.key_length_swa": HEAD,
    "attention.value_length_swa": HEAD,
}
HEADLESS = {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 0}
PAIRS = ["head", "assistant", "eagle3", "eagle3 on llama"]
PAIRS += ["dflash", "dflash on llama", "dflash2", "dspark"]


def write_pair(name: str, folder: Path) -> tuple[Path, Path, str]:
    """One of `PAIRS`: a model, its drafter, and the drafter's --spec-type."""
    kind, _, family = name.partition(" on ")
    model, draft = folder / "model.gguf", folder / "draft.gguf"
    if kind == "assistant":
        return write_gemma4(model), write_assistant(draft, model), "draft-mtp"
    if kind == "head":
        write_hybrid(model, edit=headless, metadata=HEADLESS)
        return model, write_head(draft), "draft-mtp"
    is_dense = family == "llama"
    write_dense(model) if is_dense else write_hybrid(model)
    if kind == "eagle3":
        return model, write_eagle3(draft, (0, 1, 1) if is_dense else (1, 2, 4)), "draft-eagle3"
    # Layers out of order cannot stay on the device.
    options = {"layers": (1, 0), "window": 32} if is_dense else {}
    return model, write_dflash(draft, model, kind, **options), f"draft-{kind}"


def headless(tensors: Tensors) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if not name.startswith("blk.4.")}


def write_head(path: Path, **options) -> Path:
    """The MTP block of `write_hybrid`'s model, as llama.cpp's converter writes it with --mtp."""

    def without_trunk(tensors: Tensors) -> Tensors:
        made = {name: _given(tensor.make()) for name, tensor in tensors.items()}  # in their order
        return {n: t for n, t in made.items() if n.startswith("blk.4.") or "blk." not in n}

    return write_hybrid(path, edit=without_trunk, **options)


def write_eagle3(path: Path, layers=(1, 2, 4)) -> Path:
    """It sees its token only through attention, so each cell mostly attends to itself."""
    weights = Weights(Design(layers=1, seed=3))
    keys = np.hstack([weights.reader(WIDTH).make(), weights.normal((WIDTH, WIDTH), 0.3)])
    values = np.hstack([np.eye(WIDTH), weights.normal((WIDTH, WIDTH), 0.3)])
    block = weights.dense_block(1.0) | {
        "attn_norm_2.weight": filled(WIDTH),
        "attn_q.weight": _given(keys.reshape(2, HEAD, -1).repeat(2, axis=0).reshape(4 * HEAD, -1)),
        "attn_k.weight": _given(keys),
        "attn_v.weight": _given(values),
        "attn_output.weight": _given(3 * _sum_of_groups()),
    }
    own = {"fc.weight": _given(weights.normal((WIDTH, 3 * WIDTH)))}
    metadata = {"target_layers": [*layers], "target_hidden_size": WIDTH}
    metadata["norm_before_residual"] = True
    return write_model(path, "eagle3", metadata, weights, [block], _borrowing(own))


def write_dflash(path: Path, model: Path, variant="dflash", layers=(1, 3), window=0) -> Path:
    """Masks find the newest token by residual channel 0, which the model's features lack."""
    weights, table = Weights(Design(seed=4)), read_weights(model)["token_embd.weight"]
    mask = np.r_[0, table[MASK, 1:]]

    def block() -> Tensors:
        queries, keys = weights.reader(4 * HEAD).make(), weights.reader(2 * HEAD).make()
        queries[HEAD - 1 :: HEAD, 0] = keys[HEAD - 1 :: HEAD, 0] = 3  # RoPE barely turns these
        return weights.dense_block(1.0) | {
            "attn_q.weight": _given(queries),
            "attn_k.weight": _given(keys),
            "attn_v.weight": _given(np.eye(WIDTH) - np.outer(mask, mask) / (mask @ mask)),
            "attn_output.weight": _given(6 * _sum_of_groups()),
            "attn_q_norm.weight": filled(HEAD),
            "attn_k_norm.weight": filled(HEAD),
        }

    def noise(*shape: int, gain: float = 0.3) -> Tensor:
        return _given(weights.normal(shape, gain))

    blocks = [block(), block()]
    own = {
        "fc.weight": weights.writer(len(layers) * WIDTH),
        "enc.output_norm.weight": filled(WIDTH),
    }
    metadata = {"target_layers": [*layers], "block_size": BLOCK}
    if read_weights(model, "blk.0.ssm_a"):  # a Qwen3.5, whose positions have four planes
        metadata["rope.dimension_sections"] = [HEAD // 2, 0, 0, 0]
    if window:
        metadata["attention.sliding_window"] = window
        metadata["attention.sliding_window_pattern"] = [True, False]
    if variant == "dspark":
        own |= {f"markov_w{i}.weight": noise(len(table), 16, gain=2.0) for i in (1, 2)}
        own["conf_proj.weight"] = noise(1, WIDTH + 16)
    if variant == "dflash2":
        metadata |= {"selector_rank": 16, "selector_top_k": 4}
        metadata |= {"conv_kernel_size": 2, "conv_group_size": 16}
        own["selector_hidden.weight"] = noise(16, WIDTH, gain=1.0)
        for side in "predecessor", "successor":
            own[f"selector_{side}.weight"] = noise(len(table), 16, gain=2.0)
        for each, part in ((each, part) for each in blocks for part in ("attn", "ffn")):
            each[f"{part}_conv_base"] = _given(np.ones((2, 2, WIDTH)) * [[1.0], [0.1]])
            each[f"{part}_conv_proj.weight"] = noise(2 * 2 * WIDTH // 16, WIDTH, gain=0.1)
    options = _borrowing(own, **{"tokenizer.ggml.mask_token_id": MASK})
    return write_model(path, "dflash", metadata, weights, blocks, options)


def write_gemma4(path: Path) -> Path:
    weights = Weights(Design())
    # Gemma scales its embeddings up, so its blocks must be as loud.
    blocks = [_gemma_block(weights, np.sqrt(WIDTH)) for _ in range(2)]
    options = FileOptions(edit=lambda tensors: tensors | {"rope_freqs.weight": filled(HEAD // 2)})
    metadata = GEMMA | {"embedding_length_per_layer_input": 0}
    return write_model(path, "gemma4", metadata, weights, blocks, options)


def write_assistant(path: Path, model: Path) -> Path:
    """For `write_gemma4`'s model."""
    weights = Weights(Design(embd=WIDTH + 32, seed=5))
    widen = np.eye(WIDTH + 32, WIDTH)
    own = {
        "token_embd.weight": _given(read_weights(model)["output.weight"] @ widen.T),
        "rope_freqs.weight": filled(HEAD // 2),
        "nextn.pre_projection.weight": _given(
            np.hstack([widen / np.sqrt(WIDTH), weights.normal(widen.shape, 0.7)])
        ),
        "nextn.post_projection.weight": weights.reader(WIDTH),
    }
    blocks = [_gemma_block(weights, 0.7) | {"layer_output_scale.weight": filled(1)} for _ in "12"]
    for block in blocks:
        del block["attn_k.weight"], block["attn_v.weight"], block["attn_k_norm.weight"]
    metadata = GEMMA | {"embedding_length_out": WIDTH, "nextn_predict_layers": len(blocks)}
    return write_model(path, "gemma4-assistant", metadata, weights, blocks, _borrowing(own))


def _gemma_block(weights: Weights, gain: float) -> Tensors:
    return weights.dense_block(1.0) | {
        "attn_q_norm.weight": filled(HEAD, 0.25),
        "attn_k_norm.weight": filled(HEAD),
        "post_attention_norm.weight": filled(weights.design.embd, 0.8 * gain),
        "post_ffw_norm.weight": filled(weights.design.embd, 0.3 * gain),
    }


def _sum_of_groups() -> np.ndarray:
    """From four heads to the mean of each pair that shares its values, without channel 0."""
    projection = np.kron(np.kron(np.eye(2), [0.5, 0.5]), np.eye(HEAD))
    projection[0] = 0
    return projection


def _borrowing(own: Tensors, **metadata) -> FileOptions:
    """A file without the tables that a drafter may borrow from its model."""
    tables = "token_embd.weight", "output.weight"
    return FileOptions(
        metadata=metadata,
        edit=lambda tensors: {name: tensors[name] for name in tensors if name not in tables} | own,
    )


def _given(values: np.ndarray) -> Tensor:
    return Tensor(values.shape, lambda: values)
