"""What is said of a plan: in words and flags, and as plain data with sizes in bytes."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from slotwise.core.errors import StartupError
from slotwise.core.settings import ModelSettings
from slotwise.core.text import amount
from slotwise.models.layout import experts_on_cpu
from slotwise.models.plan import search
from slotwise.models.plan.estimate import Estimator
from slotwise.models.plan.extras import Extra, extras
from slotwise.models.plan.machine import RAM, Machine
from slotwise.models.plan.usage import MemoryUsage

CONTEXTS = [4096 << doublings for doublings in range(7)]
COMPARED_TYPES = ["f16", "q8_0", "q4_0"]
_WORTH_FILLING = 2 * 2**30  # bytes of a GPU's memory


class ContextOption(msgspec.Struct):
    """A context size with a type of KV cache, and the best placement for the two."""

    context: int
    cache_type: str
    kv_cache: int
    total: int
    fits: bool
    placement: str


class Quant(msgspec.Struct):
    """One of the models in a repository."""

    name: str
    file: str
    size: int
    fits: bool = False
    context: int = 0
    flags: str = ""  # that place it
    note: str = ""


class PlanReport(msgspec.Struct):
    model: str
    flags: str
    fits: bool
    refusal: str | None
    cautions: list[str]
    memory: dict[str, dict[str, int]]  # by purpose and place
    total: dict[str, int]
    free: dict[str, int]
    beyond_llama_server: list[Extra]
    shared_with_ram: list[str]
    checkpoint: int
    spare_ram: int
    options: list[ContextOption]
    quants: list[Quant] = []


def report(settings: ModelSettings, path: Path, machine: Machine) -> PlanReport:
    with Estimator(settings, path, machine) as estimator:
        usage, refused = planned(settings, estimator), None
        if usage.shortage:
            refused = refusal(usage, search.nearest(settings, estimator))
        beyond = extras(settings, usage, estimator)
        estimator.rough = True
        options = list(_options(settings, estimator))
    free = {gpu.name: gpu.free for gpu in usage.all_gpus} | {RAM: machine.ram_free}
    return PlanReport(
        model=str(path),
        flags=flags(usage.settings),
        fits=not usage.shortage,
        refusal=refused,
        cautions=cautions(usage),
        memory={name: {at: part[at] for at in free} for name, part in usage.parts.items() if part},
        total={where: usage.total[where] for where in free},
        free=free,
        beyond_llama_server=beyond,
        shared_with_ram=[where for where in machine.ram_places[1:] if where in free],
        checkpoint=usage.checkpoint,
        spare_ram=usage.spare_ram,
        options=options,
    )


def planned(settings: ModelSettings, estimator: Estimator) -> MemoryUsage:
    """As the server would start."""
    if settings.fit == "off":
        length = search.natural_context(settings, estimator)
        return estimator.measure(settings.model_copy(update={"ctx_size": length}))
    return search.fitted(settings, estimator)


def placement(settings: ModelSettings) -> str:
    others = dict.fromkeys(["ctx_size", "batch_size", "ubatch_size", "load_mode"])
    return flags(settings.model_copy(update=others))


def _options(settings: ModelSettings, estimator: Estimator) -> Iterator[ContextOption]:
    for length in CONTEXTS:
        for kind in COMPARED_TYPES:
            change = {"ctx_size": length, "cache_type_k": kind, "cache_type_v": kind}
            try:
                usage = search.fitted(settings.model_copy(update=change), estimator)
            except StartupError:  # such as a quantized cache without flash attention
                continue
            kv_cache, total = usage.parts["KV cache"].total(), usage.total.total()
            fits, where = not usage.shortage, placement(usage.settings)
            yield ContextOption(length, kind, kv_cache, total, fits, where)


def flags(settings: ModelSettings) -> str:
    """Those that the planner chooses."""
    given = {
        "-c": settings.ctx_size,
        "-np": settings.parallel,
        "-b": settings.batch_size,
        "-ub": settings.ubatch_size,
        "-dev": ",".join(settings.device or ()) or None,
        "-ngl": "all" if settings.n_gpu_layers == -1 else settings.n_gpu_layers,
        "--n-cpu-moe": settings.n_cpu_moe or None,
        "-ts": ",".join(f"{share:g}" for share in settings.tensor_split) or None,
        "-lm": settings.load_mode,
        "--spec-type": None if settings.spec_type == ("auto",) else ",".join(settings.spec_type),
    }
    words = [f"{flag} {value}" for flag, value in given.items() if value is not None]
    words += ["--cpu-moe"] if settings.cpu_moe else []
    return " ".join(words + [f"-ot '{p}={buffer}'" for p, buffer in settings.override_tensor])


def cautions(usage: MemoryUsage) -> list[str]:
    """What may go wrong with settings that do fit."""
    found = [
        f"only {amount(gpu.free - usage.total[gpu.name])} stays free on {gpu.name}, less than "
        "--fit-target, so it may run out of memory; lower -c or leave -ngl unset"
        for gpu in usage.tight
    ]
    unused = sum(usage.room(gpu) for gpu in usage.gpus) - usage.on_gpus
    has_own_memory = any(gpu.name not in usage.machine.ram_places for gpu in usage.gpus)
    if has_own_memory and unused > _WORTH_FILLING and experts_on_cpu(usage.settings):
        found.append(
            f"{amount(unused)} of GPU memory stays unused while experts are on the CPU; "
            "leave their placement unset, or give it to --moe-cache-mib"
        )
    if usage.in_ram > usage.machine.ram_free:
        need, have = amount(usage.in_ram), amount(usage.machine.ram_free)
        found.append(f"the model needs {need} of RAM and {have} is free, so it will be slow")
    return [] if usage.shortage else found


def refusal(usage: MemoryUsage, nearest: MemoryUsage | None) -> str:
    lacks = " and ".join(
        f"{amount(need)} in {where}, which has {amount(have)}"
        for where, need, have in usage.shortage
    )
    advice = "take a smaller quantization"
    if nearest:
        advice = f"the nearest that fits is `{flags(nearest.settings)}`"
    if size := usage.projector.total():
        advice += f"; the projector takes {amount(size)}, see --image-max-tokens and --no-mmproj"
    return f"`{flags(usage.settings)}` does not fit: it needs {lacks}; {advice}"
