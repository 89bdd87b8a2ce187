"""How a model's token embeddings become one vector."""

from collections.abc import Mapping

POOLINGS = ("none", "mean", "cls", "last", "rank")  # in the order of llama_pooling_type


def pooling(flag: str | None, metadata: Mapping[str, str]) -> str:
    """As --pooling says, or else the model's header. Most chat models' headers say nothing."""
    number = metadata.get(f"{metadata.get('general.architecture')}.pooling_type", "0")
    declared = (name for index, name in enumerate(POOLINGS) if str(index) == number)
    return flag or next(declared, "none")
