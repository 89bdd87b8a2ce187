"""What a workload declares, and the words that workloads are written in."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.client import Json, Reply
from benchmarks.server import Server

NOISY = 15  # rounds, where a goal lies within the noise of a few


@dataclass(frozen=True)
class Metric:
    name: str
    unit: str
    goal: float | None = None  # the least advantage over llama-server with the same flags
    tuned_goal: float | None = None  # and over llama-server with its best flags
    limit: float | None = None  # the most that slotwise's own figure may be; then no ratio
    floor: float | None = None  # the least that it may be
    compared: bool = True  # whether a ratio of two servers' figures means anything

    def advantage(self, ours: float, theirs: float) -> float:
        """Above 1, slotwise is better. Only rates and shares are better when higher."""
        return ours / theirs if self.unit.endswith(("/s", "%")) else theirs / ours


@dataclass(frozen=True)
class Workload:
    name: str
    method: str
    run: Callable[[Server], Sequence[float]]  # gives one figure for each metric
    model: Callable[[], Path]
    flags: str
    metrics: Sequence[Metric]
    tuned: Sequence[str] = ()  # further flags to try on llama-server; the first metric picks
    env: Mapping[str, str] = field(default_factory=dict)
    rounds: int = 3
    equal_output: bool = True  # whether both servers must generate as many tokens
    projector: Callable[[], Path] | None = None
    # With a second model the server is a router, whose models are `first` and `second`.
    second: Callable[[], Path] | None = None
    # Sets up a simulated GPU in a run's folder, and gives the variables that put a server on it.
    simulate: Callable[[Path], Mapping[str, str]] | None = None
    ours: str = ""  # flags for slotwise alone

    @property
    def label(self) -> str:
        return f"{self.name} (simulated)" if self.simulate else self.name


def workload(
    model: Callable[[], Path], flags: str, *metrics: Metric, **options: Any
) -> Callable[[Callable[[Server], Sequence[float]]], Workload]:
    """Make a function a workload. Its docstring is the method that `--list` prints."""

    def declare(run: Callable[[Server], Sequence[float]]) -> Workload:
        name, method = run.__name__.replace("_", "-"), inspect.getdoc(run) or ""
        return Workload(name, method, run, model, flags, metrics, **options)

    return declare


def message(role: str, content: str, **fields) -> Json:
    return {"role": role, "content": content, **fields}


def exactly(tokens: int, *messages: Json, **fields) -> Json:
    """A request for just so many tokens, drawn with the sampler's usual settings."""
    return {"messages": messages, "max_tokens": tokens, "ignore_eos": True, "seed": 1, **fields}


def elapsed(replies: Sequence[Reply]) -> float:
    return max(reply.ended for reply in replies) - min(reply.sent for reply in replies)


def throughput(replies: Sequence[Reply]) -> float:
    """Generated tokens per second, from the first request to the last byte."""
    return sum(reply.generated for reply in replies) / elapsed(replies)
