"""What the worker runs with --embeddings: short inputs share a pass of the model."""

from collections.abc import Iterator, Sequence

from slotwise.backend.embedding import EmbeddingContext, Rows
from slotwise.backend.model import Model
from slotwise.core.errors import StartupError
from slotwise.core.pooling import pooling
from slotwise.core.settings import Settings

_SEQUENCES = 64
_ONE_PASS = 2048  # tokens, unless -ub says more; a pass needs memory for the square of it
_MANY_PASSES = 8192  # tokens, unless -c says otherwise
_MOST_VALUES = 1 << 24  # in a reply that has a row for each token

Inputs = Sequence[Sequence[int]]


class Embedder:
    def __init__(self, model: Model, settings: Settings) -> None:
        metadata = model.vocabulary.metadata
        self._pooling = pooling(settings.pooling, metadata)
        if self._pooling == "rank":
            raise StartupError("this is a reranking model, and reranking is not supported")
        causal = metadata.get(f"{metadata['general.architecture']}.attention.causal") != "false"
        # Only the last token of a causal model has seen all of an input that was read in parts.
        divisible = causal and self._pooling == "last"
        wanted = settings.ctx_size or _MANY_PASSES
        if not divisible:
            wanted = min(wanted, max(settings.ubatch_size, _ONE_PASS))
        self.n_ctx = min(wanted, model.n_ctx_train)
        self._pass_tokens = min(settings.ubatch_size, self.n_ctx)
        # llama.cpp would read a recurrent model's inputs side by side, and so in parts.
        self._sequences = 1 if model.is_recurrent else min(_SEQUENCES, self._pass_tokens)
        self._width = model.n_embd_out
        self._context = EmbeddingContext(
            model,
            settings,
            self._pooling,
            n_ctx=self.n_ctx,
            n_ubatch=self._pass_tokens if divisible else self.n_ctx,
            sequences=self._sequences,
        )

    def embed(self, inputs: Inputs) -> list[Rows]:
        """For each input one row, or without pooling one for each token. Not normalised."""
        if self._pooling == "none" and sum(map(len, inputs)) * self._width > _MOST_VALUES:
            most = _MOST_VALUES // self._width
            raise ValueError(f"input: without pooling, a request may hold {most} tokens")
        return [rows for group in self._groups(inputs) for rows in self._context.embed(group)]

    def close(self) -> None:
        self._context.close()

    def _groups(self, inputs: Inputs) -> Iterator[Inputs]:
        start = size = 0
        for end, tokens in enumerate(inputs):
            full = size + len(tokens) > self._pass_tokens or end - start == self._sequences
            if end > start and full:
                yield inputs[start:end]
                start, size = end, 0
            size += len(tokens)
        if inputs:
            yield inputs[start:]
