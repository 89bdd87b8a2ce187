"""A context that yields embeddings. Every pass starts from an empty memory."""

from collections.abc import Sequence
from typing import Any

import llama_cpp
import numpy as np

from slotwise.backend import library
from slotwise.backend.context import BatchBuffer, BatchItem, ContextShape, Rows, parameters
from slotwise.backend.model import Model
from slotwise.core.embedding import POOLINGS
from slotwise.core.errors import StartupError
from slotwise.core.settings import ModelSettings


class EmbeddingContext:
    """Takes as many tokens and inputs as its shape has room for, a micro-batch at a time.

    With `from_rows`, each token's input embedding is given with it.
    """

    def __init__(
        self,
        model: Model,
        settings: ModelSettings,
        pooling: str,
        shape: ContextShape,
        from_rows: bool = False,
    ) -> None:
        self._encodes = llama_cpp.llama_model_has_encoder(model.pointer)
        if self._encodes and llama_cpp.llama_model_has_decoder(model.pointer):
            raise StartupError("--embeddings does not work with an encoder-decoder model")
        params = parameters(settings, shape)
        params.embeddings, params.pooling_type = True, POOLINGS.index(pooling)
        params.n_batch, params.n_ubatch = shape.n_ctx, shape.ubatch or shape.n_ctx
        with library.listening() as log:
            self.pointer: Any = llama_cpp.llama_init_from_model(model.pointer, params)
        if not self.pointer:
            raise StartupError(f"cannot create a context of {shape.n_ctx} tokens: {log.cause}")
        self._model = model
        self._pooled = pooling != "none"
        self._n_ctx, self._sequences = shape.n_ctx, shape.sequences
        scores = llama_cpp.llama_model_n_cls_out(model.pointer)
        self._width = scores if pooling == "rank" else model.n_embd_out
        self._batch = BatchBuffer(shape.n_ctx, model.n_embd if from_rows else 0)
        if from_rows:
            self._batch.struct.token = None

    def embed(self, inputs: Sequence[Sequence[int]], given: Rows | None = None) -> list[Rows]:
        tokens = [token for each in inputs for token in each]
        if not all(inputs) or len(inputs) > self._sequences or not 0 < len(tokens) <= self._n_ctx:
            raise ValueError(f"an input must have from 1 to {self._n_ctx} tokens")
        self._model.vocabulary.check(tokens)
        self._batch.fill([BatchItem(id, 0, each, len(each)) for id, each in enumerate(inputs)])
        if given is not None:
            self._batch.hidden[: len(tokens)] = given
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.pointer), False)
        run = llama_cpp.llama_encode if self._encodes else llama_cpp.llama_decode
        with library.listening() as log:
            if run(self.pointer, self._batch.struct):
                raise RuntimeError(f"llama.cpp could not embed: {log.cause}")
        if self._pooled:
            read = llama_cpp.llama_get_embeddings_seq
            return [self._rows(read(self.pointer, i), 1) for i in range(len(inputs))]
        rows = self._rows(llama_cpp.llama_get_embeddings(self.pointer), len(tokens))
        return np.split(rows, np.cumsum([len(each) for each in inputs[:-1]], dtype=int))

    def close(self) -> None:
        if self.pointer:
            llama_cpp.llama_free(self.pointer)
            self.pointer = None

    def _rows(self, pointer: Any, count: int) -> Rows:
        if not pointer:
            raise RuntimeError("llama.cpp returned no embeddings")
        return np.array(np.ctypeslib.as_array(pointer, (count, self._width)), np.float32)
