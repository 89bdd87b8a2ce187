"""Where llama.cpp puts each layer and tensor, as arithmetic that needs no device."""

import bisect
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from slotwise.backend import devices
from slotwise.backend.devices import Device
from slotwise.backend.overrides import owner, placements
from slotwise.core.errors import StartupError
from slotwise.core.settings import ModelSettings
from slotwise.models.plan.machine import RAM

# Tables that rows are looked up in. They stay on the CPU.
INPUTS = ("token_embd", "position_embd", "token_types", "per_layer_token_embd", "value_embd")


class Allocation(NamedTuple):
    """Bytes that follow a layer to its device, or else have a fixed place."""

    size: int
    home: int | str


def homes(settings: ModelSettings, gpus: Sequence[Device], n_layers: int) -> list[dict[str, float]]:
    """For each layer, and then for the output head, the share of it that each place holds."""
    wanted = n_layers + 1 if settings.n_gpu_layers in (None, -1) else settings.n_gpu_layers or 0
    offloaded = min(wanted, n_layers + 1) if gpus else 0
    shares = _shares(settings, gpus)
    on_cpu, total = [{RAM: 1.0}] * (n_layers + 1 - offloaded), sum(shares.values())
    if settings.split_mode in ("row", "tensor"):
        return on_cpu + [{name: share / total for name, share in shares.items()}] * offloaded
    ends = [end / total for end in itertools.accumulate(shares.values())]
    chosen = (gpus[bisect.bisect_right(ends, i / offloaded)] for i in range(offloaded))
    return on_cpu + [{gpu.name: 1.0} for gpu in chosen]


def weights(
    settings: ModelSettings,
    gpus: Sequence[Device],
    tensors: Iterable[tuple[str, int]],
    n_layers: int,
) -> Iterator[Allocation]:
    """`tensors` are names with sizes. A name that comes again is a copy for the output head."""
    usable = [devices.cpu(), *gpus]
    rules = [(_compile(pattern), owner(name, usable)) for pattern, name in placements(settings)]
    head_on_cpu = RAM in homes(settings, gpus, n_layers)[-1]
    seen = set()
    for name, size in tensors:
        is_input = name.partition(".")[0] in INPUTS
        moved = next((device for pattern, device in rules if pattern.search(name)), None)
        if name in seen and (moved or head_on_cpu or not is_input):
            continue
        if moved:
            yield Allocation(size, moved.name if moved in gpus else RAM)
        elif block := re.match(r"blk\.(\d+)\.", name):
            yield Allocation(size, int(block[1]))
        else:
            yield Allocation(size, RAM if is_input and name not in seen else n_layers)
        seen.add(name)


def expert_cache(
    settings: ModelSettings,
    gpus: Sequence[Device],
    tensors: Sequence[tuple[str, int]],
    n_layers: int,
) -> Counter[str]:
    """--moe-cache-mib is shared like the layers, by the GPUs whose layers have experts in RAM."""
    layers, in_ram = homes(settings, gpus, n_layers), Counter[str]()
    experts = [(name, size) for name, size in tensors if "_exps" in name]
    for (name, _), (size, home) in zip(
        experts, weights(settings, gpus, experts, n_layers), strict=True
    ):
        if home == RAM:
            in_ram += place([Allocation(size, int(name.split(".")[1]))], layers)
    shares = {name: share for name, share in _shares(settings, gpus).items() if in_ram[name]}
    each = settings.moe_cache_mib * 2**20 / (sum(shares.values()) or 1)
    return Counter({name: min(in_ram[name], int(each * shares[name])) for name in shares})


def place(items: Iterable[Allocation], layers: Sequence[dict[str, float]]) -> Counter[str]:
    total: Counter[str] = Counter()
    for size, home in items:
        for where, share in ({home: 1.0} if isinstance(home, str) else layers[home]).items():
            total[where] += round(size * share)
    return total


def balance(sizes: Sequence[int], room: Sequence[int]) -> tuple[int, ...]:
    """How many consecutive layers each GPU takes, so that all fill up alike.

    llama.cpp counts layers, not bytes: it would overfill the GPU whose layers keep their experts.
    """
    middles = [end - size / 2 for end, size in zip(itertools.accumulate(sizes), sizes, strict=True)]
    limits = (end / sum(room) * sum(sizes) for end in itertools.accumulate(room[:-1]))
    cuts = [0, *(bisect.bisect(middles, limit) for limit in limits), len(sizes)]
    return tuple(end - start for start, end in itertools.pairwise(cuts))


def _shares(settings: ModelSettings, gpus: Sequence[Device]) -> dict[str, float]:
    shares: Sequence[float] = settings.tensor_split[: len(gpus)] if len(gpus) > 1 else ()
    if not any(shares):
        shares = [gpu.free or 1 for gpu in gpus]
    return {gpu.name: share for gpu, share in zip(gpus, shares, strict=False)}


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise StartupError(f"--override-tensor: {pattern} is no valid pattern: {error}") from None
