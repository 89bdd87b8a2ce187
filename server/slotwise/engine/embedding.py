"""What the worker runs with --embeddings: short inputs share a pass of the model."""

from slotwise.backend.context import ContextShape, Rows
from slotwise.backend.embedding import EmbeddingContext
from slotwise.backend.model import Model
from slotwise.core.embedding import packed, pooling
from slotwise.core.errors import StartupError
from slotwise.core.settings import ModelSettings

_SEQUENCES = 64
_ONE_PASS = 2048  # tokens, unless -ub says more; a pass needs memory for the square of it
_MANY_PASSES = 8192  # tokens, unless -c says otherwise


class Embedder:
    def __init__(self, model: Model, settings: ModelSettings) -> None:
        metadata = model.vocabulary.metadata
        kind = pooling(settings.pooling, metadata)
        if kind == "rank":
            raise StartupError("this is a reranking model, and reranking is not supported")
        causal = metadata.get(f"{metadata['general.architecture']}.attention.causal") != "false"
        # Only the last token of a causal model has seen all of an input that was read in parts.
        divisible = causal and kind == "last"
        wanted = settings.ctx_size or _MANY_PASSES
        if not divisible:
            wanted = min(wanted, max(settings.n_ubatch, _ONE_PASS))
        self.n_ctx = min(wanted, model.n_ctx_train)
        self._pass_tokens = min(settings.n_ubatch, self.n_ctx)
        # llama.cpp would read a recurrent model's inputs side by side, and so in parts.
        self._sequences = 1 if model.is_recurrent else min(_SEQUENCES, self._pass_tokens)
        shape = ContextShape(self.n_ctx, self._sequences, outputs=self.n_ctx)
        ubatch = self._pass_tokens if divisible else self.n_ctx
        self._context = EmbeddingContext(model, settings, kind, shape, ubatch)

    def embed(self, inputs: list[list[int]]) -> list[Rows]:
        """For each input one row, or without pooling one for each token. Not normalised."""
        runs = packed(inputs, self._pass_tokens, self._sequences)
        return [rows for run in runs for rows in self._context.embed(run)]

    def close(self) -> None:
        self._context.close()
