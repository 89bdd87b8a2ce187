"""From the running requests to the calls of one step. Pure: it never touches the model.

There are no phases. A request has a gap between its tokens known and its tokens computed. A stream
with a small gap is served in every step, and the other gaps share a budget.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

SMALL = 64  # tokens; a larger piece gets a call of its own, where it attends to its own cells alone
LEAST = 16  # tokens in a chunk, however slow the machine

# Seconds that a chunk of prompt may take.
PACED = 0.1  # while others stream
PACED_AT_WORST = 0.5  # where smaller chunks would waste too much
ALONE = 1.0  # a newcomer or a hang-up waits so long


class Demand(Protocol):
    @property
    def id(self) -> int:
        """Lower is older."""

    @property
    def gap(self) -> int: ...

    @property
    def urgency(self) -> int: ...

    @property
    def generated(self) -> int: ...

    @property
    def draft(self) -> list[int]: ...


D = TypeVar("D", bound=Demand)
Call = list[tuple[D, int]]  # each with how much of its gap to compute


class Limits(NamedTuple):
    batch: int
    ubatch: int
    outputs: int
    recurrent: bool


def plan(
    demands: Sequence[D],
    limits: Limits,
    costs: Callable[[int], float],
    oldest_first: bool,
    paced: bool = False,
) -> list[Call[D]]:
    """Short prompts go first. Callers set `oldest_first` now and then, so long ones never starve.

    `paced` keeps the step short even if no stream is in it.
    """
    streams: Call[D] = []
    prompts: list[D] = []
    for demand in demands:
        gap = demand.gap
        if demand.generated and 0 < gap <= SMALL:
            streams.append((demand, min(gap, limits.batch)))
        elif gap:
            prompts.append(demand)
    if not prompts:
        return _pack(streams, limits)
    budget = chunk(limits, costs, paced or bool(streams))
    prompts.sort(key=lambda demand: (0 if oldest_first else demand.urgency, demand.id))
    first, *others = prompts
    pieces = [(first, count := _cut(first.gap, budget, limits))]
    # One prompt at a time is cut, which keeps its cells together.
    budget = budget - count if count == first.gap else 0
    for demand in others:
        if demand.gap <= budget:
            pieces.append((demand, demand.gap))
            budget -= demand.gap
    return _pack(streams + pieces, limits)


def chunk(limits: Limits, costs: Callable[[int], float], paced: bool) -> int:
    """How many prompt tokens to compute in one step."""
    if not paced:
        passes = max(1, int(ALONE / costs(limits.ubatch)))
        return min(limits.batch, passes * limits.ubatch)
    full_speed = limits.ubatch / costs(limits.ubatch)
    size = LEAST
    while size < limits.batch:
        wasteful = size < SMALL or size / costs(size) < 0.75 * full_speed
        if costs(2 * size) > (PACED_AT_WORST if wasteful else PACED):
            break
        size *= 2
    return min(size, limits.batch)


def _cut(gap: int, budget: int, limits: Limits) -> int:
    """About `budget` tokens. Attention is fastest on full passes and much slower on those of fewer
    than SMALL tokens. So the odd tokens go first, while the prompt is shallow, and are not too few.
    """
    full = min(budget, limits.ubatch)
    odd = gap % full
    if not odd or full < SMALL:
        return min(gap, budget - budget % full)
    # Borrowing from a short pass would only leave that one with too few.
    borrows = odd < SMALL and limits.ubatch >= 2 * SMALL
    return min(odd + SMALL, gap) if borrows else odd


def _pack(pieces: Call[D], limits: Limits) -> list[Call[D]]:
    """Small pieces share a pass. A draft can be taken back only if its call was a single pass, and
    on a recurrent model only if all its pieces were of one length.
    """
    calls: list[Call[D]] = []
    open_calls: dict[int, tuple[Call[D], int, int]] = {}  # with their tokens and outputs
    for piece in pieces:
        demand, count = piece
        drafted = len(demand.draft)
        if count >= SMALL:
            calls.append([piece])
            continue
        kind = drafted if limits.recurrent else 0
        call, tokens, outputs = open_calls.get(kind) or ([], 0, 0)
        if tokens + count + drafted > limits.ubatch or outputs + 1 + drafted > limits.outputs:
            call, tokens, outputs = [], 0, 0
        if not call:
            calls.append(call)
        call.append(piece)
        open_calls[kind] = call, tokens + count + drafted, outputs + 1 + drafted
    return calls
