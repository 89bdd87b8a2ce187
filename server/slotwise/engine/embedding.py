"""What the worker of an embedding or reranking model runs: short inputs share a pass."""

import logging
from collections.abc import Sequence

import numpy as np

from slotwise.backend.adapters import Adapters
from slotwise.backend.context import ContextShape, Rows
from slotwise.backend.embedding import EmbeddingContext
from slotwise.backend.model import Model
from slotwise.core.adapters import Mix
from slotwise.core.embedding import packed, pooling
from slotwise.core.errors import StartupError
from slotwise.core.settings import ModelSettings
from slotwise.models import kinds
from slotwise.models.adapters import adapter_files
from slotwise.models.header import read_headers
from slotwise.models.segments import Segments

log = logging.getLogger(__name__)

_SEQUENCES = 64


class Embedder:
    def __init__(self, model: Model, settings: ModelSettings) -> None:
        metadata = model.vocabulary.metadata
        kind = pooling(settings.pooling, metadata)
        self._segments = _prepare_to_rank(model) if kind == "rank" else None
        divisible = kinds.reads_in_parts(settings, metadata)
        self.n_ctx = kinds.longest_input(settings, metadata)
        self._pass_tokens = min(settings.n_ubatch, self.n_ctx)
        # llama.cpp would read a recurrent model's inputs side by side, and so in parts.
        self._sequences = 1 if model.is_recurrent else min(_SEQUENCES, self._pass_tokens)
        ubatch = self._pass_tokens if divisible else self.n_ctx
        shape = ContextShape(self.n_ctx, self._sequences, outputs=self.n_ctx, ubatch=ubatch)
        self.adapters = Adapters(model, adapter_files(settings))
        self._context = EmbeddingContext(model, settings, kind, shape, self._segments is not None)
        self._vocabulary = model.vocabulary

    def embed(
        self, inputs: list[list[int]], splits: Sequence[int] = (), adapters: Mix = ()
    ) -> list[Rows]:
        """For each input one row, or without pooling one for each token. Not normalised.

        A reranker's row holds its scores, and `splits` says where each pair's document starts.
        """
        self.adapters.apply(self._context.pointer, adapters)
        results: list[Rows] = []
        for run in packed(inputs, self._pass_tokens, self._sequences):
            given = None
            if self._segments:
                self._vocabulary.check([token for tokens in run for token in tokens])
                given = np.concatenate(list(map(self._segments.rows, run, splits[len(results) :])))
            results += self._context.embed(run, given)
        return results

    def close(self) -> None:
        self._context.close()


def _prepare_to_rank(model: Model) -> Segments | None:
    """llama.cpp ranks with any model, whether or not its scores can mean anything."""
    path = model.vocabulary.path
    headers = read_headers(path)
    head = kinds.HEAD & {tensor.name for header in headers for tensor in header.tensors}
    if not head:
        raise StartupError(f"{path} cannot rerank: it has no classification head")
    if headers[0].metadata.get("general.architecture") == "bert" and "cls.weight" not in head:
        log.warning(
            "%s lacks BERT's pooler, which llama.cpp's converter drops, so it ranks wrongly: "
            "add bert.pooler.dense.weight and .bias to the file as cls.weight and cls.bias",
            path.name,
        )
    return Segments(path, headers[0]) if Segments.are_used(headers[0]) else None
