"""What a drafter is, and the chooser that decides whose draft each request gets, and how long.

It takes whatever promises the most tokens a second, which may be no draft at all.
"""

# ruff: noqa: B027 - a drafter's hooks are optional

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from slotwise.backend.context import BatchItem
from slotwise.decoding.costs import CostModel

log = logging.getLogger(__name__)

_MARGIN = 1.05  # a draft must promise this much more, since the estimates are rough
_SHARED_MARGIN = 1.25  # and this much, if one request's draft slows the others
_LEAST_CHANCE = 0.5  # of a draft's first token; below it, its costs are not even weighed
_HOPELESS = 0.05  # a chance at which longer drafts, or a whole drafter, are of no use
_LENGTHS = (1, 2, 3, 5, 7, 11, 15, 23, 31, 47, 63, 95, 127)  # one less than handy widths
# For a batched drafter:
_REVIEW = 8  # steps between decisions on its depth
_FIRST_PROBE, _LAST_PROBE = 32, 512  # steps between tries while it does not pay
_FIRST_CHANCE = 0.7  # of each token, before any evidence
_LEARNING, _GUESSING = 0.04, 0.01  # how far one draft moves a tried and an untried index's chance
_TRIAL = 64  # drafts, after which it is reported if it is hopeless


class Draftable(Protocol):
    """A request whose newest token has yet to be computed."""

    @property
    def seq_id(self) -> int: ...
    @property
    def tokens(self) -> Sequence[int]: ...
    @property
    def max_length(self) -> int: ...


class Draft(NamedTuple):
    tokens: list[int]
    # That the token at an index is right if those before it are. None: they are taken as they are.
    chance: Callable[[int], float] | None = None


class Drafter(ABC):
    """Guesses what comes next. It needs to override only the hooks that it has a use for."""

    name: str  # for the log
    max_length: int
    # A batched drafter runs a model, so it is asked for one depth for all, and only if that pays.
    # The others cost nothing: they are always asked, and their drafts are cut by their chances.
    batched = False

    def start(self, request: Draftable) -> None:
        """A request is admitted for the first time."""

    def observe(self, items: Sequence[BatchItem], kept: Sequence[int]) -> None:
        """The model has just computed a batch. So many tokens of each item stay."""

    @abstractmethod
    def propose(self, requests: Sequence[Draftable], length: int) -> list[Draft]:
        """For each request a draft of at most this length, which may be empty."""

    def finish(self, request: Draftable) -> None:
        """A request that was started has ended."""


class DraftPolicy:
    """Weighs the tokens that a draft promises against the measured time that it takes."""

    def __init__(self, costs: CostModel, depth: int, recurrent: bool, rollback: int) -> None:
        self._costs, self._recurrent, self._rollback = costs, recurrent, rollback
        self._drafting = CostModel()  # of one step of the batched drafter
        self._chances = [_FIRST_CHANCE] * depth  # at each index, if the tokens before were right
        self._choice = self._requests = self._age = self._unused = 0
        self._probe = _FIRST_PROBE

    def depth(self, requests: int) -> int:
        """How many tokens the batched drafter should draft for each request in this step."""
        self._age += 1
        if requests != self._requests or self._age >= _REVIEW:
            self._requests, self._age = requests, 0
            rates = [self._rate(requests, depth) for depth in range(len(self._chances) + 1)]
            rates[0] *= _MARGIN
            self._choice = rates.index(max(rates))
        self._unused = 0 if self._choice else self._unused + 1
        if self._choice:
            self._probe = _FIRST_PROBE
        elif self._unused >= self._probe:
            self._unused, self._probe = 0, min(2 * self._probe, _LAST_PROBE)
            return 1
        return self._choice

    def length(
        self, chance: Callable[[int], float], most: int, requests: int, depth: int, width: int
    ) -> int:
        """How long a draft with these chances should be, in a batch that is `width` without it."""
        margin = _MARGIN if requests == 1 else _SHARED_MARGIN
        rate, costs = margin * self._rate(requests, depth), self._costs
        others = width - depth - 1
        best, best_gain = 0, self._expected(depth) - rate * costs(width)
        expected = right = 1.0
        for length in range(1, most + 1):
            right *= chance(length - 1)
            expected += right
            if length in _LENGTHS or length == most:
                if not self._recurrent:
                    seconds = costs.optimistic(others + length + 1, width)
                else:  # a draft of its own length is a batch of its own
                    seconds = costs.optimistic(length + 1, 1) + (costs(others) if others else 0)
                    if length > self._rollback:  # a miss computes the accepted tokens again
                        seconds += (1 - right) * (costs(round(expected) + 1) - costs(1) / 2)
                if (gain := expected - rate * seconds) > best_gain:
                    best, best_gain = length, gain
            if right < _HOPELESS:
                break
        return best

    def drafted(self, requests: int, depth: int, seconds: float) -> None:
        self._drafting.observe(requests, seconds / depth)

    def verified(self, length: int, accepted: int) -> None:
        """Note how a draft of the batched drafter fared."""
        chances = self._chances
        for index in range(min(accepted + 1, length)):
            chances[index] += _LEARNING * (float(index < accepted) - chances[index])
        for index in range(length, len(chances)):  # untried, so like the last one tried
            chances[index] += _GUESSING * (chances[length - 1] - chances[index])

    def _rate(self, requests: int, depth: int) -> float:
        seconds = self._costs.optimistic(requests * (depth + 1), requests)
        if self._drafting.is_warm:  # until then, it has to be tried
            seconds += depth * self._drafting(requests)
        return requests * self._expected(depth) / seconds

    def _expected(self, depth: int) -> float:
        expected = right = 1.0
        for chance in self._chances[:depth]:
            right *= chance
            expected += right
        return expected


class Speculator:
    """Asks the free drafters in order, then the batched one for the requests that are left."""

    def __init__(
        self, drafters: Sequence[Drafter], policy: DraftPolicy, adaptive: bool, lengths: range
    ) -> None:
        """Unless it is `adaptive`, the batched drafter always drafts to its full depth."""
        self.drafters, self._policy, self._adaptive = drafters, policy, adaptive
        self._shortest, self._longest = lengths.start, lengths.stop - 1
        self._free = [each for each in drafters if not each.batched]
        self._batched = next((each for each in drafters if each.batched), None)
        self._batched_for: Sequence[Draftable] = ()
        self._tries = self._hits = 0

    def propose(
        self, requests: Sequence[Draftable], make_room: Callable[[int], bool]
    ) -> dict[Draftable, list[int]]:
        """`make_room` frees cells in the pool: a batched drafter's is as full as the model's."""
        drafts: dict[Draftable, list[int]] = {}
        depth = self._batched.max_length if self._batched else 0
        if depth and self._adaptive:
            depth = self._policy.depth(len(requests))
        width, rest = len(requests) * (depth + 1), requests
        for drafter in self._free:
            proposed = drafter.propose(rest, drafter.max_length)
            for request, (tokens, chance) in zip(rest, proposed, strict=True):
                length = min(len(tokens), self._room(request)) if tokens else 0
                if chance and chance(0) < _LEAST_CHANCE:
                    continue
                if chance:
                    length = self._policy.length(chance, length, len(requests), depth, width)
                if length >= self._shortest:
                    drafts[request] = tokens[:length]
                    width += length - depth
            rest = [each for each in rest if each not in drafts]
        self._batched_for = rest
        depth = min(depth, max(map(self._room, rest))) if depth and rest else 0
        if self._batched and depth >= self._shortest and make_room(len(rest) * depth):
            started = time.perf_counter()
            proposed = self._batched.propose(rest, depth)
            self._policy.drafted(len(rest), depth, time.perf_counter() - started)
            for request, draft in zip(rest, proposed, strict=True):
                if len(tokens := draft.tokens[: self._room(request)]) >= self._shortest:
                    drafts[request] = tokens
        return drafts

    def verified(self, request: Draftable, length: int, accepted: int) -> None:
        if self._batched and request in self._batched_for:
            self._policy.verified(length, accepted)
            self._tries, self._hits = self._tries + 1, self._hits + min(accepted, 1)
            if self._tries == _TRIAL and self._hits < _HOPELESS * _TRIAL:
                text = "only %d of the %s's first %d drafts were right; it may not fit this model"
                log.warning(text, self._hits, self._batched.name, _TRIAL)

    def _room(self, request: Draftable) -> int:
        return min(request.max_length - len(request.tokens) - 1, self._longest)
