"""Tiny random rerankers of both kinds, each with a way to know its right scores."""

import string
from pathlib import Path

import gguf
import numpy as np

from tests.support.minilm import SPECIALS, add_vocabulary
from tests.support.random_models import FileOptions, write_model
from tests.support.random_weights import Design, Tensor, Weights, filled

WIDTH, HEADS, POSITIONS = 32, 2, 64
WORDS = [*SPECIALS, *string.ascii_lowercase, "[", "]"]
TEMPLATE = "<|im_start|>user\nQ: {query}\nD: {document}<|im_end|>\n<|im_start|>assistant\n"
YES, NO = 90, 80  # tokens


class CrossEncoder:
    """A BERT of one layer. `score` follows transformers, with no part of llama.cpp."""

    def __init__(self):
        rng = np.random.default_rng(0)
        layers = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down")
        matrices = {f"blk.0.{name}": WIDTH for name in layers} | {"cls": WIDTH, "cls.output": 1}
        tables = {"token_embd": len(WORDS), "token_types": 2, "position_embd": POSITIONS}
        self.tensors = {}
        for name, rows in (matrices | tables).items():
            self.tensors[f"{name}.weight"] = rng.normal(0, 1.5 * WIDTH**-0.5, (rows, WIDTH))
            if name in matrices:
                self.tensors[f"{name}.bias"] = rng.normal(0, 0.1, rows)
        for name in "token_embd_norm", "blk.0.attn_output_norm", "blk.0.layer_output_norm":
            self.tensors |= {f"{name}.weight": np.ones(WIDTH), f"{name}.bias": np.zeros(WIDTH)}

    def write(self, path: Path, *, without=(), pooling=None) -> Path:
        """Like llama.cpp's converter, it declares no pooling unless told to."""
        out = gguf.GGUFWriter(path, "bert")
        out.add_block_count(1)
        out.add_context_length(POSITIONS)
        out.add_embedding_length(WIDTH)
        out.add_feed_forward_length(WIDTH)
        out.add_head_count(HEADS)
        out.add_layer_norm_eps(1e-12)
        out.add_token_type_count(2)
        out.add_causal_attention(False)
        if pooling:
            out.add_pooling_type(pooling)
        add_vocabulary(out, WORDS)
        for name, tensor in self.tensors.items():
            if name.rpartition(".")[0] not in without:
                out.add_tensor(name, tensor.astype(np.float32))
        out.write_header_to_file()
        out.write_kv_data_to_file()
        out.write_tensors_to_file()
        out.close()
        return path

    def score(self, query: str, document: str) -> float:
        first, second = ["[CLS]", *query.split(), "[SEP]"], [*document.split(), "[SEP]"]
        ids, t = [WORDS.index(word) for word in first + second], self.tensors
        segments = t["token_types.weight"][[0] * len(first) + [1] * len(second)]
        x = _normed(t["token_embd.weight"][ids] + segments + t["position_embd.weight"][: len(ids)])
        q, k, v = (
            self._linear(f"blk.0.attn_{it}", x).reshape(len(ids), HEADS, -1).swapaxes(0, 1)
            for it in "qkv"
        )
        weights = np.exp(q @ k.swapaxes(1, 2) / np.sqrt(WIDTH / HEADS))
        mixed = (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(x.shape)
        x = _normed(x + self._linear("blk.0.attn_output", mixed))
        up = self._linear("blk.0.ffn_up", x)
        gelu = up / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (up + 0.044715 * up**3)))
        x = _normed(x + self._linear("blk.0.ffn_down", gelu))
        return float(self._linear("cls.output", np.tanh(self._linear("cls", x[0])))[0])

    def _linear(self, name, x):
        return x @ self.tensors[f"{name}.weight"].T + self.tensors[f"{name}.bias"]


def _normed(x):
    return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)


def write_qwen3(path: Path, *, reranker: bool) -> Path:
    """The reranker has the other's weights, and its head is their rows for YES and NO."""

    class Qwen3Weights(Weights):
        def ends(self, n_vocab, emitted):
            tensors = super().ends(n_vocab, emitted)
            rows = tensors["output.weight"].make()
            tensors["output.weight"] = Tensor(rows.shape, lambda: rows)
            head = Tensor((2, rows.shape[1]), lambda: rows[[YES, NO]])
            return tensors | ({"cls.output.weight": head} if reranker else {})

    weights = Qwen3Weights(Design(layers=1, ctx=256))
    norms = {f"attn_{it}_norm.weight": filled(weights.design.head_dim) for it in "qk"}
    keys = {"pooling_type": 4, "classifier.output_labels": ["yes", "no"]} if reranker else {}
    file = FileOptions(metadata={"tokenizer.chat_template.rerank": TEMPLATE})
    return write_model(path, "qwen3", keys, weights, [weights.dense_block(gain=3.0) | norms], file)
