"""From what the running requests need to the batches of one step. Pure arithmetic.

There are no phases. A stream with few uncomputed tokens is served in every step, and all other
requests share a budget.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

SMALL = 64  # tokens; a larger chunk gets a batch of its own, to attend to its own cells alone
LEAST = 16  # tokens in a chunk, however slow the machine

# Seconds that a chunk of prompt may take.
PACED = 0.1  # while others stream
PACED_AT_WORST = 0.5  # where smaller chunks would waste too much
ALONE = 1.0  # a newcomer or a hang-up waits so long
_EFFICIENT = 0.75  # of a full micro-batch's speed


class Demand(NamedTuple):
    id: int  # lower is older
    n_tokens: int
    urgency: int  # lower goes first
    streaming: bool = False
    n_draft: int = 0
    scoring: bool = False  # each of its tokens needs a row of logits


Chunks = list[tuple[Demand, int]]  # each with how many of its tokens to compute


class BatchLimits(NamedTuple):
    batch: int
    ubatch: int
    outputs: int
    recurrent: bool


def split(
    demands: Sequence[Demand],
    limits: BatchLimits,
    costs: Callable[[int], float],
    oldest_first: bool,
    paced: bool = False,
) -> list[Chunks]:
    """Short prompts go first. Callers set `oldest_first` now and then, so long ones never starve.

    `paced` keeps the step short even if no stream is in it.
    """
    streams: Chunks = []
    prompts: list[Demand] = []
    for demand in demands:
        if demand.streaming and 0 < demand.n_tokens <= SMALL:
            streams.append((demand, min(demand.n_tokens, limits.batch)))
        elif demand.scoring and demand.n_tokens > limits.outputs:
            prompts.append(demand._replace(n_tokens=limits.outputs))
        elif demand.n_tokens > 0:
            prompts.append(demand)
    if not prompts:
        return _pack(streams, limits)
    budget = token_budget(limits, costs, paced or bool(streams))
    first, *others = sorted(prompts, key=lambda it: (0 if oldest_first else it.urgency, it.id))
    count = _cut(first.n_tokens, budget, limits)
    chunks = [*streams, (first, count)]
    # One prompt at a time is cut, which keeps its cells together.
    budget = budget - count if count == first.n_tokens else 0
    for demand in others:
        if demand.n_tokens <= budget:
            chunks.append((demand, demand.n_tokens))
            budget -= demand.n_tokens
    return _pack(chunks, limits)


def token_budget(limits: BatchLimits, costs: Callable[[int], float], paced: bool) -> int:
    """How many prompt tokens to compute in one step."""
    if not paced:
        return min(limits.batch, max(1, int(ALONE / costs(limits.ubatch))) * limits.ubatch)
    full_speed, size = limits.ubatch / costs(limits.ubatch), LEAST
    while size < limits.batch:
        wasteful = size < SMALL or size / costs(size) < _EFFICIENT * full_speed
        if costs(2 * size) > (PACED_AT_WORST if wasteful else PACED):
            break
        size *= 2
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
    micro-batch, and on a recurrent model only if all its items were of one length.
    """
    batches: list[Chunks] = []
    unfilled: dict[int, tuple[Chunks, int, int]] = {}  # with their tokens and outputs
    for demand, count in chunks:
        if count >= SMALL:
            batches.append([(demand, count)])
            continue
        kind = demand.n_draft if limits.recurrent else 0
        width = count + demand.n_draft
        rows = width if demand.scoring else 1 + demand.n_draft
        batch, tokens, outputs = unfilled.get(kind) or ([], 0, 0)
        if not batch or tokens + width > limits.ubatch or outputs + rows > limits.outputs:
            batch, tokens, outputs = [], 0, 0
            batches.append(batch)
        batch.append((demand, count))
        unfilled[kind] = batch, tokens + width, outputs + rows
    return batches
