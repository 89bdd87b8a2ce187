"""A plan in words and flags."""

from slotwise.core.settings import ModelSettings
from slotwise.models.plan.usage import MemoryUsage


def amount(size: int) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def flags(settings: ModelSettings) -> str:
    """Those that the planner chooses."""
    given = {
        "-c": settings.ctx_size,
        "-dev": ",".join(settings.device or ()) or None,
        "-ngl": "all" if settings.n_gpu_layers == -1 else settings.n_gpu_layers,
        "--n-cpu-moe": settings.n_cpu_moe or None,
        "-ts": ",".join(f"{share:g}" for share in settings.tensor_split) or None,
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
    if usage.pooled > usage.machine.ram_free:
        need, have = amount(usage.pooled), amount(usage.machine.ram_free)
        found.append(f"the model needs {need} of RAM and {have} is free, so it will be slow")
    return [] if usage.shortage else found


def refusal(usage: MemoryUsage, nearest: MemoryUsage | None) -> str:
    lacks = " and ".join(
        f"{amount(need)} in {where}, which has {amount(have)}"
        for where, need, have in usage.shortage
    )
    advice = "take a smaller quantisation"
    if nearest:
        advice = f"the nearest that fits is `{flags(nearest.settings)}`"
    return f"`{flags(usage.settings)}` does not fit: it needs {lacks}; {advice}"
