"""BERT tells a document from its query by a segment embedding, which llama.cpp leaves out.

Its graph adds the first segment's to every token. So a pair goes in as rows and not as ids, and
those of the document carry the difference between the two segments.
"""

from collections.abc import Sequence
from pathlib import Path

import gguf
import numpy as np

from slotwise.backend.context import Rows
from slotwise.models.header import GgufHeader, TensorInfo


class Segments:
    def __init__(self, path: Path, header: GgufHeader) -> None:
        tensors = {tensor.name: tensor for tensor in header.tensors}
        self._words = _Table(path, header, tensors["token_embd.weight"])
        first, second = _Table(path, header, tensors["token_types.weight"]).rows([0, 1])
        self._shift = second - first

    @staticmethod
    def are_used(header: GgufHeader) -> bool:
        """Models with another tokenizer may have two segments too, but are trained on one."""
        shapes = {tensor.name: tensor.shape for tensor in header.tensors}
        has_two = shapes.get("token_types.weight", ())[1:] > (1,) and "token_embd.weight" in shapes
        return has_two and header.metadata.get("tokenizer.ggml.model") == "bert"

    def rows(self, tokens: Sequence[int], split: int) -> Rows:
        rows = self._words.rows(tokens)
        rows[split:] += self._shift
        return rows


class _Table:
    def __init__(self, path: Path, header: GgufHeader, tensor: TensorInfo) -> None:
        shape = tensor.shape[1], tensor.size // tensor.shape[1]
        self._bytes = np.memmap(path, np.uint8, "r", header.start + tensor.offset, shape)
        self._type = gguf.GGMLQuantizationType(tensor.type)

    def rows(self, indexes: Sequence[int]) -> Rows:
        return np.array(gguf.dequantize(self._bytes[list(indexes)], self._type), np.float32)
