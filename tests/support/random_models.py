"""Tiny random GGUFs, one for each kind of memory in llama.cpp, all with one vocabulary.

Their greedy output is printable ASCII, never ends, depends on tokens far back and does not depend
on how the prompt was batched. Each writer takes the fields of its design and of `FileOptions` as
keywords, and returns the path.
"""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, TokenType

from tests.support.byte_vocabulary import ByteVocabulary
from tests.support.random_weights import (
    CONV_KERNEL,
    Design,
    HybridDesign,
    HybridWeights,
    Tensors,
    Weights,
)

CONTROL = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
MARKERS = tuple(
    tag for name in ("think", "tool_call", "tool_response") for tag in (f"<{name}>", f"</{name}>")
)
WORDS = (
    "the and of to in is it that for you with on as are this be at or not user assistant system "
    "function parameter name true false null"
)
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

QWEN_SHAPES = {
    "9b": {"layers": 32, "embd": 4096, "ff": 12288, "kv_heads": 4},
    "27b": {"layers": 64, "embd": 5120, "ff": 17408, "kv_heads": 4, "heads": 24, "v_heads": 48},
    "35b": {"layers": 40, "embd": 2048, "ff": 512, "experts": 256, "experts_used": 8},
}

Metadata = Mapping[str, int | float | str | list]


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    vocab: int = 0  # pad the vocabulary to this size
    emit_all: bool = False  # let special tokens and lone high bytes win too
    template: str | None = CHATML
    dtype: str = "f32"  # or f16, q8_0, q4_0
    weightless: bool = False  # a sparse file without weights, for memory planning at real sizes
    metadata: Metadata = field(default_factory=dict)  # further GGUF keys
    # Changes the finished tensors, by their full names.
    edit: Callable[[Tensors], Tensors] = dict


def write_dense(path: Path, **options) -> Path:
    """A Llama. One with fewer layers and the same seed makes a good draft model."""
    design, file = split_options(Design, options)
    weights = Weights(design)
    blocks = [weights.dense_block(gain=3.0) for _ in range(design.layers)]
    return write_model(path, "llama", {}, weights, blocks, file)


def write_sliding(path: Path, *, window: int = 32, **options) -> Path:
    """Even layers see the last `window` tokens and odd layers see all, as in gpt-oss."""
    design, file = split_options(Design, options)
    weights = Weights(design)
    gate = {"attn_gate.weight": weights.reader(design.heads)}  # about halves each head
    blocks = [weights.dense_block(gain=6.0) | gate for _ in range(design.layers)]
    keys = {
        "attention.sliding_window": window,
        "attention.sliding_window_pattern": [index % 2 == 0 for index in range(design.layers)],
    }
    return write_model(path, "spark2_5", keys, weights, blocks, file)


def write_hybrid(path: Path, **options) -> Path:
    """A Qwen3.5: gated delta nets, attention and an MTP block. With `experts`, a MoE."""
    design, file = split_options(HybridDesign, options)
    weights = HybridWeights(design)
    blocks = [weights.block(index) for index in range(design.layers + design.mtp)]
    pairs = design.head_dim // 8
    third = (pairs + 2) // 3
    keys = {
        "rope.dimension_count": 2 * pairs,
        "rope.dimension_sections": [third, third, pairs - 2 * third, 0],
        "ssm.conv_kernel": CONV_KERNEL,
        "ssm.state_size": design.state,
        "ssm.group_count": design.k_heads,
        "ssm.time_step_rank": design.v_heads,
        "ssm.inner_size": design.state * design.v_heads,
        "full_attention_interval": design.attn_every,
    }
    if design.mtp:
        keys["nextn_predict_layers"] = 1
    if design.experts:
        keys |= {
            "expert_count": design.experts,
            "expert_used_count": design.experts_used,
            "expert_feed_forward_length": design.ff,
            "expert_shared_feed_forward_length": design.ff,
        }
    return write_model(
        path, "qwen35moe" if design.experts else "qwen35", keys, weights, blocks, file
    )


def write_hollow(path: Path, size: str) -> Path:
    """A Qwen3.5 of a real size, without weights. Its small vocabulary changes no cache."""
    shared = {"heads": 16, "head_dim": 256, "state": 128, "k_heads": 16, "v_heads": 32}
    return write_hybrid(
        path, weightless=True, dtype="q4_0", ctx=2**18, **shared | QWEN_SHAPES[size]
    )


def read_weights(path: Path, prefix: str = "") -> dict[str, np.ndarray]:
    """The tensors of an F32 model whose names start with `prefix`, by the rest of their names."""
    return {
        tensor.name.removeprefix(prefix): np.array(tensor.data)
        for tensor in gguf.GGUFReader(path).tensors
        if tensor.name.startswith(prefix)
    }


def split_options(kind: type[Design], options: dict) -> tuple[Design, FileOptions]:
    of_design = {entry.name for entry in fields(kind)}
    design = kind(**{key: value for key, value in options.items() if key in of_design})
    return design, FileOptions(**{key: options[key] for key in options.keys() - of_design})


def _vocabulary(file: FileOptions) -> tuple[ByteVocabulary, list[int]]:
    """The vocabulary, and the tokens that greedy decoding may choose."""
    vocabulary = ByteVocabulary()
    for word in ["\n\n", *WORDS.split(), *(f" {word}" for word in WORDS.split())]:
        vocabulary.add_word(word.encode())
    printable = [ord("\n"), *range(32, 127), *range(256, len(vocabulary))]
    vocabulary.add(CONTROL, TokenType.CONTROL)
    vocabulary.add(MARKERS, TokenType.USER_DEFINED)
    vocabulary.add([f"[PAD{i}]" for i in range(len(vocabulary), file.vocab)], TokenType.UNUSED)
    return vocabulary, list(range(len(vocabulary))) if file.emit_all else printable


def write_model(
    path: Path,
    arch: str,
    keys: Metadata,
    weights: Weights,
    blocks: list[Tensors],
    file: FileOptions,
) -> Path:
    design = weights.design
    keys = {
        "block_count": len(blocks),
        "context_length": design.ctx,
        "embedding_length": design.embd,
        "feed_forward_length": design.ff,
        "attention.head_count": design.heads,
        "attention.head_count_kv": design.kv_heads,
        "attention.key_length": design.head_dim,
        "attention.value_length": design.head_dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_count": design.head_dim,
        "rope.freq_base": 1e7,
        **keys,
    }
    out = gguf.GGUFWriter(path, arch)
    out.add_name(f"tiny-{arch}")
    for key, value in {**{f"{arch}.{key}": keys[key] for key in keys}, **file.metadata}.items():
        kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
        out.add_key_value(key, value, kind)

    vocabulary, emitted = _vocabulary(file)
    vocabulary.write(out, bos="<|endoftext|>", eos="<|im_end|>")
    out.add_pad_token_id(vocabulary.tokens.index("<|endoftext|>"))
    if file.template:
        out.add_chat_template(file.template)

    tensors = weights.ends(len(vocabulary), emitted)
    for index, block in enumerate(blocks):
        tensors |= {f"blk.{index}.{name}": tensor for name, tensor in block.items()}
    (_write_hole if file.weightless else _write_values)(out, file.edit(tensors), file.dtype)
    return path


def _stored_as(name: str, shape: tuple[int, ...], dtype: str) -> GGMLQuantizationType:
    small = len(shape) == 1 or "conv1d" in name or "gate_inp" in name
    return GGMLQuantizationType["F32" if small else dtype.upper()]


def _write_values(out: gguf.GGUFWriter, tensors: Tensors, dtype: str) -> None:
    for name, (shape, make) in tensors.items():
        kind = _stored_as(name, shape, dtype)
        out.add_tensor(name, gguf.quantize(np.asarray(make(), np.float32), kind), raw_dtype=kind)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def _write_hole(out: gguf.GGUFWriter, tensors: Tensors, dtype: str) -> None:
    hole = 0
    for name, (shape, _) in tensors.items():
        kind = _stored_as(name, shape, dtype)
        in_bytes = gguf.quant_shape_to_byte_shape(shape, kind)
        out.add_tensor_info(name, in_bytes, np.dtype(np.uint8), math.prod(in_bytes), kind)
        hole += out.ggml_pad(math.prod(in_bytes), out.data_alignment)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_ti_data_to_file()
    out.close()
    os.truncate(out.path, out.ggml_pad(out.path.stat().st_size, out.data_alignment) + hole)
