"""A tiny Llama as transformers saves it, and what transformers would compute from it."""

import json

import numpy as np
import safetensors

from tests.support.byte_vocabulary import ByteVocabulary

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 64,
    "intermediate_size": 72,  # not whole Q8_0 blocks
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "vocab_size": 260,
    "eos_token_id": 257,
}
SHAPES = {
    "model.embed_tokens": (260, 64),
    "model.layers.0.input_layernorm": (64,),
    "model.layers.0.self_attn.q_proj": (128, 64),
    "model.layers.0.self_attn.k_proj": (64, 64),
    "model.layers.0.self_attn.v_proj": (64, 64),
    "model.layers.0.self_attn.o_proj": (64, 128),
    "model.layers.0.post_attention_layernorm": (64,),
    "model.layers.0.mlp.gate_proj": (72, 64),
    "model.layers.0.mlp.up_proj": (72, 64),
    "model.layers.0.mlp.down_proj": (64, 72),
    "model.norm": (64,),
    "lm_head": (260, 64),
}


def write_checkpoint(folder, dtype="bfloat16", **config):
    """Two shards. Returns the weights by their last name, such as `q_proj`."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    (folder / "tokenizer.json").write_text(json.dumps(_byte_tokenizer()))
    random = np.random.default_rng(0)
    weights = {
        # Sixty-fourths are exact in every type.
        name: np.round(random.normal(len(shape) == 1, 0.16, shape) * 64).astype("f4") / 64
        for name, shape in SHAPES.items()
    }
    for shard in 0, 1:
        arrays = {name: _encode(weights[name], dtype) for name in list(SHAPES)[shard::2]}
        specs = {
            f"{name}.weight": safetensors.TensorSpec(
                dtype=dtype, shape=array.shape, data_ptr=array.ctypes.data, data_len=array.nbytes
            )
            for name, array in arrays.items()
        }
        safetensors.serialize_file(specs, folder / f"model-0000{shard + 1}-of-00002.safetensors")
    return {name.rpartition(".")[2]: weight for name, weight in weights.items()}


def _encode(array, dtype):
    return (array.view("u4") >> 16).astype("u2") if dtype == "bfloat16" else array.astype(dtype)


def _byte_tokenizer():
    tokens = [*ByteVocabulary().tokens[:256], "ab"]
    return {
        "added_tokens": [{"id": 257, "content": "<|endoftext|>", "special": True}],
        "normalizer": None,
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
        "model": {
            "type": "BPE",
            "vocab": {text: token for token, text in enumerate(tokens)},
            "merges": [["a", "b"]],
        },
    }


def reference_logits(weights, tokens, frequencies):
    """The logits after the last token."""

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weights[name]

    def heads(x, name):
        return (x @ weights[name].T).reshape(len(tokens), -1, 32)

    def rotate(x):
        angles = np.tile(np.outer(np.arange(len(tokens)), frequencies), 2)[:, None]
        turned = np.concatenate([-x[..., 16:], x[..., :16]], -1)
        return x * np.cos(angles) + turned * np.sin(angles)

    x = weights["embed_tokens"][tokens]
    h = norm(x, "input_layernorm")
    query = rotate(heads(h, "q_proj"))[-1]
    keys, values = rotate(heads(h, "k_proj")).repeat(2, 1), heads(h, "v_proj").repeat(2, 1)
    scores = np.exp(np.einsum("hd,thd->th", query, keys) / np.sqrt(32))
    x = x[-1] + weights["o_proj"] @ np.einsum("th,thd->hd", scores / scores.sum(0), values).ravel()
    h = norm(x, "post_attention_layernorm")
    gate = weights["gate_proj"] @ h
    x += weights["down_proj"] @ (gate / (1 + np.exp(-gate)) * (weights["up_proj"] @ h))
    return weights["lm_head"] @ norm(x, "norm")
