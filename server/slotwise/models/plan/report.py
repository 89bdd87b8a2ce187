"""Everything that `slotwise plan` says, as plain data. Sizes are in bytes."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from slotwise.core.errors import StartupError
from slotwise.core.settings import ModelSettings
from slotwise.models.plan import search, wording
from slotwise.models.plan.estimate import Estimator
from slotwise.models.plan.machine import RAM, Machine

CONTEXTS = [4096 << doublings for doublings in range(7)]
CACHE_TYPES = ["f16", "q8_0", "q4_0"]


class ContextOption(msgspec.Struct):
    """A context size with a type of KV cache, and the best placement for the two."""

    context: int
    cache_type: str
    kv_cache: int
    total: int
    fits: bool
    placement: str


class PlanReport(msgspec.Struct):
    model: str
    flags: str
    fits: bool
    refusal: str | None
    cautions: list[str]
    memory: dict[str, dict[str, int]]  # by purpose and place
    total: dict[str, int]
    free: dict[str, int]
    shared_with_ram: list[str]
    checkpoint: int
    spare_ram: int
    options: list[ContextOption]


def report(settings: ModelSettings, path: Path, machine: Machine) -> PlanReport:
    with Estimator(settings, path, machine) as estimator:
        if settings.fit == "off":
            length = search.natural_context(settings, estimator)
            usage = estimator.measure(settings.model_copy(update={"ctx_size": length}))
        else:
            usage = search.fitted(settings, estimator)
        refusal = None
        if usage.shortage:
            refusal = wording.refusal(usage, search.nearest(settings, estimator))
        estimator.rough = True
        options = list(_options(settings, estimator))
    free = {gpu.name: gpu.free for gpu in usage.gpus} | {RAM: machine.ram_free}
    return PlanReport(
        model=str(path),
        flags=wording.flags(usage.settings),
        fits=not usage.shortage,
        refusal=refusal,
        cautions=wording.cautions(usage),
        memory={name: {at: part[at] for at in free} for name, part in usage.parts.items() if part},
        total={where: usage.total[where] for where in free},
        free=free,
        shared_with_ram=[where for where in machine.pool[1:] if where in free],
        checkpoint=usage.checkpoint,
        spare_ram=usage.spare_ram,
        options=options,
    )


def _options(settings: ModelSettings, estimator: Estimator) -> Iterator[ContextOption]:
    for length in CONTEXTS:
        for kind in CACHE_TYPES:
            change = {"ctx_size": length, "cache_type_k": kind, "cache_type_v": kind}
            try:
                usage = search.fitted(settings.model_copy(update=change), estimator)
            except StartupError:  # such as a quantised cache without flash attention
                continue
            chosen = usage.settings.model_copy(update={"ctx_size": None})
            kv_cache, total = usage.parts["KV cache"].total(), usage.total.total()
            fits, placement = not usage.shortage, wording.flags(chosen)
            yield ContextOption(length, kind, kv_cache, total, fits, placement)
