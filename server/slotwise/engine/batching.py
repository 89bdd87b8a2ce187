"""From what the running requests need to the batches of one step. Pure arithmetic.

There are no phases. A stream with few uncomputed tokens is served in every step, and all other
requests share a budget.
"""

from collections.abc import Callable, Sequence
from itertools import cycle
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

SMALL = 64  # tokens; a larger chunk gets a batch of its own, to attend to its own cells alone
LEAST = 16  # tokens in a chunk, however slow the machine

# Seconds that a chunk of prompt may take, unless a shorter one would be too slow.
PACED = 0.1  # while others stream
PACED_AT_WORST = 0.5  # for one of SMALL tokens or fewer
ALONE = 1.0  # a newcomer or a hang-up waits so long
_DRAINING = 4.0  # alone in a pipeline that drains, which only many micro-batches keep at work
_AMPLE = 512  # tokens; a chunk of so many may always run while nobody streams
_PATIENCE = 1024  # tokens; each so many in a chunk excuse another PACED
_EFFICIENT = 0.75  # of full speed
_DEEPER = 0.4  # the size in use looks so much slower than those timed earlier in a prompt
_STREAMS_SHARE = 0.1  # of a long chunk's time, which streams get after it


class Demand(Struct, frozen=True):
    id: int  # lower is older
    n_tokens: int
    urgency: int  # lower goes first
    streaming: bool = False
    n_draft: int = 0
    scoring: bool = False  # each of its tokens needs a row of logits
    is_tile: bool = False  # they are an image's, and so share no batch

    @property
    def is_stream(self) -> bool:
        return self.streaming and 0 < self.n_tokens <= SMALL and not self.is_tile


Chunks = list[tuple[Demand, int]]  # each with how many of its tokens to compute


class BatchLimits(NamedTuple):
    batch: int
    ubatch: int
    outputs: int
    recurrent: bool
    whole_tiles: bool = False  # a tile's cells attend to each other, so it is never cut
    converts: bool = False  # a pass of more than a token or two converts the whole KV cache
    drains: bool = False  # several GPUs work in a pipeline, which runs empty after each batch


class Batcher:
    def __init__(self, limits: BatchLimits, costs: Callable[[int], float]) -> None:
        self._limits, self._costs = limits, costs
        self._oldest_first = cycle([False, False, False, True])  # so that no long prompt starves
        self._owed = 0.0  # seconds, to the streams

    def batches(self, demands: Sequence[Demand], paced: bool) -> list[Chunks]:
        """Where only a long chunk is efficient, streams get several steps between them."""
        if self._owed > 0:
            demands = [demand for demand in demands if demand.is_stream] or demands
        batches = split(demands, self._limits, self._costs, next(self._oldest_first), paced)
        if self._limits.converts:
            batches = [part for batch in batches for part in self._apart(batch)]
        if all(demand.is_stream for demand in demands):
            if self._owed > 0:
                self._owed -= self._seconds(batches)
        else:
            seconds = self._seconds(batches)
            stalls = seconds > PACED_AT_WORST and len(demands) > 1
            self._owed = _STREAMS_SHARE * seconds if stalls else 0.0
        return batches

    def _apart(self, batch: Chunks) -> list[Chunks]:
        """Whole, in pairs or singly, whichever is fastest."""
        starts = {size: range(0, len(batch), size) for size in (len(batch), 2, 1)}
        ways = [[batch[at : at + size] for at in each] for size, each in starts.items()]
        return min(ways, key=self._seconds)

    def _seconds(self, batches: list[Chunks]) -> float:
        return sum([self._costs(sum([n + it.n_draft for it, n in each])) for each in batches])


def split(
    demands: Sequence[Demand],
    limits: BatchLimits,
    costs: Callable[[int], float],
    oldest_first: bool,
    paced: bool = False,
) -> list[Chunks]:
    """Short prompts go first. `paced` keeps the step short even if no stream is in it."""
    streams: Chunks = []
    prompts: list[Demand] = []
    for demand in demands:
        if demand.is_stream:
            streams.append((demand, min(demand.n_tokens, limits.batch)))
        elif demand.scoring and demand.n_tokens > limits.outputs:
            prompts.append(replace(demand, n_tokens=limits.outputs))
        elif demand.n_tokens > 0:
            prompts.append(demand)
    if not prompts:
        return _pack(streams, limits)
    budget = token_budget(limits, costs, paced or bool(streams))
    first, *others = sorted(prompts, key=lambda it: (0 if oldest_first else it.urgency, it.id))
    is_whole = first.is_tile and limits.whole_tiles
    count = first.n_tokens if is_whole else _cut(first.n_tokens, budget, limits)
    chunks = [*streams, (first, count)]
    # One prompt at a time is cut, which keeps its cells together.
    budget = budget - count if count == first.n_tokens else 0
    for demand in others:
        if demand.n_tokens <= budget:
            chunks.append((demand, demand.n_tokens))
            budget -= demand.n_tokens
    return _pack(chunks, limits)


def token_budget(limits: BatchLimits, costs: Callable[[int], float], paced: bool) -> int:
    """How many prompt tokens to compute in one step: the fastest size that is short enough, but
    never one far below full speed.
    """

    def is_short(size: int) -> bool:
        if not paced:
            return size <= _AMPLE or costs(size) <= ALONE
        return costs(size) <= (PACED_AT_WORST if size <= SMALL else PACED * (1 + size / _PATIENCE))

    def is_efficient(size: int) -> bool:
        """Sizes are timed at different depths, so a short chunk's time bounds the waste too."""
        fixed_at_most = costs(SMALL // 2) / costs(size)
        return max(speeds[size] / max(speeds.values()), 1 - fixed_at_most) >= _EFFICIENT

    sizes = [min(LEAST << n, limits.ubatch) for n in range(limits.ubatch.bit_length())]
    speeds = {size: size / costs(size) for size in sizes}
    least = next(filter(is_efficient, speeds))
    if paced and is_short(SMALL) and speeds.get(SMALL, 0) >= _DEEPER * max(speeds.values()):
        least = SMALL
    allowed = [size for size in sizes if size == least or (size > least and is_short(size))]
    # Up to _AMPLE, a longer chunk that looks slower was only timed at a bad moment.
    size = max(allowed, key=lambda it: (min(it, _AMPLE), speeds[it], it))
    if size == limits.ubatch:
        seconds = PACED if paced else _DRAINING if limits.drains else ALONE
        size *= max(1, int(seconds / costs(size)))
    return min(size, limits.batch)


def _cut(n_tokens: int, budget: int, limits: BatchLimits) -> int:
    """About `budget` tokens. Attention is fastest on full micro-batches and much slower below
    SMALL tokens. So the odd tokens go first, while the prompt is shallow, and are not too few.
    """
    full = min(budget, limits.ubatch)
    odd = n_tokens % full
    if not odd or full < SMALL:
        return min(n_tokens, budget - budget % full)
    # Borrowing from a short micro-batch would only leave that one with too few.
    borrows = odd < SMALL and limits.ubatch >= 2 * SMALL
    return min(odd + SMALL, n_tokens) if borrows else odd


def _pack(chunks: Chunks, limits: BatchLimits) -> list[Chunks]:
    """Small chunks share a batch. A draft can be rolled back only if its batch was a single
    micro-batch, which on a recurrent model holds items of one length alone.
    """
    batches: list[Chunks] = []
    unfilled: dict[int, tuple[Chunks, int, int]] = {}  # with their tokens and outputs
    for demand, count in chunks:
        if count >= SMALL or demand.is_tile:
            batches.append([(demand, count)])
            continue
        width = count + demand.n_draft
        kind = width if limits.recurrent else 0
        rows = width if demand.scoring else 1 + demand.n_draft
        batch, tokens, outputs = unfilled.get(kind) or ([], 0, 0)
        if not batch or tokens + width > limits.ubatch or outputs + rows > limits.outputs:
            batch, tokens, outputs = [], 0, 0
            batches.append(batch)
        batch.append((demand, count))
        unfilled[kind] = batch, tokens + width, outputs + rows
    return batches
