"""How fast a model reads and writes, measured as llama-bench does: random tokens, no sampler."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from slotwise.backend.context import BatchItem, Context
from slotwise.backend.memory import Memory

SEQUENCE = 0


class Test(NamedTuple):
    """Either a prompt or a generation, after `n_depth` tokens that are not timed."""

    n_prompt: int
    n_gen: int
    n_depth: int

    def __str__(self) -> str:
        name = f"pp{self.n_prompt}" if self.n_prompt else f"tg{self.n_gen}"
        return f"{name} @ d{self.n_depth}" if self.n_depth else name

    @property
    def tokens(self) -> int:
        return self.n_prompt + self.n_gen

    @property
    def warm_up(self) -> "Test":
        return self._replace(n_gen=min(self.n_gen, 1))


def every_test(
    prompts: Sequence[int], generations: Sequence[int], depths: Sequence[int]
) -> list[Test]:
    """Shallowest first, so that each depth goes on from the one before."""
    kinds = [(n, 0) for n in prompts if n] + [(0, n) for n in generations if n]
    return [Test(*kind, depth) for depth in sorted(set(depths)) for kind in kinds]


def work(tests: Sequence[Test], repetitions: int, warm_up: bool) -> int:
    """How many tokens `measure` computes."""
    untimed = sum(test.warm_up.tokens for test in tests) if warm_up else 0
    return repetitions * sum(test.tokens for test in tests) + untimed + tests[-1].n_depth


def measure(
    context: Context,
    tests: Sequence[Test],
    repetitions: int,
    warm_up: bool,
    advance: Callable[[int], None],
) -> Iterator[tuple[Test, list[float]]]:
    """Each test with its tokens per second in each repetition. `advance` hears of all tokens."""
    memory, draws, depth = Memory(context), random.Random(0), 0

    def feed(start: int, count: int, step: int) -> float:
        seconds = 0.0
        for position in range(start, start + count, step):
            size = min(step, start + count - position)
            tokens = draws.choices(range(context.model.vocabulary.size), k=size)
            began = time.perf_counter()
            context.decode([BatchItem(SEQUENCE, position, tokens, outputs=1)])
            seconds += time.perf_counter() - began
            advance(size)
        return seconds

    def run(test: Test) -> float:
        snapshot = memory.snapshot(SEQUENCE)
        seconds = feed(depth, test.tokens, context.n_batch if test.n_prompt else 1)
        if depth:
            memory.rewind(SEQUENCE, depth, snapshot)
        else:
            memory.clear(SEQUENCE)
        return test.tokens / seconds

    for test in tests:
        feed(depth, test.n_depth - depth, context.n_batch)
        depth = test.n_depth
        if warm_up:
            run(test.warm_up)
        yield test, [run(test) for _ in range(repetitions)]
