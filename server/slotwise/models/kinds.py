"""What a model is for: text, embeddings or reranking. Its file says so, unless a flag does."""

from typing import TypeVar

from slotwise.backend.overrides import as_metadata
from slotwise.core.catalogue import Kind
from slotwise.core.embedding import pooling
from slotwise.core.metadata import hyperparameter
from slotwise.core.settings import ModelSettings
from slotwise.models.header import GgufHeader

S = TypeVar("S", bound=ModelSettings)

HEAD = {"cls.weight", "cls.output.weight"}  # the tensors that turn a vector into a score
_LONGEST_WHOLE = 2048  # tokens, unless -ub says more; a pass needs memory for the square of it
_LONGEST_IN_PARTS = 8192  # tokens, unless -c says otherwise


def kind_of(settings: ModelSettings) -> Kind:
    """By the settings alone."""
    if settings.reranking or (settings.embeddings and settings.pooling == "rank"):
        return "reranking"
    return "embedding" if settings.embeddings else "text"


def recognised(settings: S, header: GgufHeader) -> S:
    """The settings with `embeddings` and `pooling` filled in, unless the model generates text."""
    metadata = metadata_of(settings, header)
    declared = pooling(None, metadata)
    if declared == "none" and not is_causal(metadata) and HEAD & {it.name for it in header.tensors}:
        declared = "rank"  # llama.cpp's converter writes no pooling type for a cross-encoder
    is_encoder = declared != "none" or not is_causal(metadata)
    embeds = is_encoder if settings.embeddings is None else settings.embeddings
    if not (embeds or settings.reranking):
        return settings
    chosen = "rank" if settings.reranking else settings.pooling or declared
    return settings.model_copy(update={"embeddings": True, "pooling": chosen})


def metadata_of(settings: ModelSettings, header: GgufHeader) -> dict[str, str]:
    """As llama.cpp will report it."""
    plain = [(key, value) for key, value in header.metadata.items() if type(value) is not tuple]
    return as_metadata([*plain, *settings.override_kv])


def is_causal(metadata: dict[str, str]) -> bool:
    causal: str = hyperparameter(metadata, "attention.causal", "true")
    return causal != "false"


def reads_in_parts(settings: ModelSettings, metadata: dict[str, str]) -> bool:
    """Only the last token of a causal model has seen all of an input that was read in parts."""
    return is_causal(metadata) and pooling(settings.pooling, metadata) in ("last", "rank")


def longest_input(settings: ModelSettings, metadata: dict[str, str]) -> int:
    """Of an embedding or reranking model, in tokens."""
    wanted = settings.ctx_size or _LONGEST_IN_PARTS
    if not reads_in_parts(settings, metadata):
        wanted = min(wanted, max(settings.n_ubatch, _LONGEST_WHOLE))
    trained = hyperparameter(metadata, "context_length", wanted)
    return min(wanted, int(trained))
