"""The GPU memory that a plan takes beyond llama-server's with the same flags, and what it buys."""

from collections.abc import Iterator

import msgspec

from slotwise.core.settings import ModelSettings
from slotwise.models.plan.estimate import Estimator
from slotwise.models.plan.usage import MemoryUsage

_NEGLIGIBLE = 2**20  # bytes


class Extra(msgspec.Struct):
    size: int
    buys: str


def extras(given: ModelSettings, usage: MemoryUsage, estimator: Estimator) -> list[Extra]:
    found = []
    for buys, without in _stripped(given, usage.settings, estimator):
        found.append(Extra(usage.on_gpus - without.on_gpus, buys))
        usage = without
    return [extra for extra in found if extra.size >= _NEGLIGIBLE]


def _stripped(
    given: ModelSettings, chosen: ModelSettings, estimator: Estimator
) -> Iterator[tuple[str, MemoryUsage]]:
    """Takes away one thing after another, until what llama-server allocates is left."""
    is_longer = chosen.batch_size != given.batch_size
    grown = "batches (-b 2048 frees it)" if is_longer else "micro-batches (-ub 512 frees it)"
    sizes = {"batch_size": given.batch_size, "ubatch_size": given.ubatch_size}
    chosen = chosen.model_copy(update=sizes)
    yield f"faster prompts, in large {grown}", estimator.measure(chosen)
    if given.spec_type == ("auto",) and not given.spec_draft_model:
        chosen = chosen.model_copy(update={"spec_type": ("none",)})
        yield "faster replies, from drafts (--spec-type none frees it)", estimator.measure(chosen)
    buys = "forks and copies for the prompt cache, and taking back long drafts"
    yield buys, estimator.measure(chosen, spare=False)
