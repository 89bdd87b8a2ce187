"""Builds each stream's draft, token by token, from the lookup's guesses and a drafter's.

Every guess is scored against the text that follows, whether or not it was drafted, so the chance
of its kind is known at no cost.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from msgspec import Struct

from slotwise.backend.context import BatchItem
from slotwise.decoding.chances import Chance, Guess
from slotwise.decoding.draft_policy import DraftPolicy
from slotwise.decoding.ngram import Lookup

log = logging.getLogger(__name__)

_SUREST = 0.995
_TRIAL, _HOPELESS = 64, 3  # of so many guesses by a draft model, fewer hits are reported
_PATIENCE = 4  # steps without a draft, after which guessing is rationed
_RATION = 0.01  # of the passes' time
_LONGEST_REST = 16  # steps


# From each sequence's position and token, to the likeliest next token and its probability.
DraftStep = Callable[[Mapping[int, tuple[int, int]]], list[tuple[int, float]]]


class Drafter(Protocol):
    """Guesses a token for all streams at once, at a cost. The lookup's guesses come for free."""

    name: str
    depth: int  # the most steps in one draft

    def observe(self, items: Sequence[BatchItem], kept: Sequence[int]) -> None:
        """The main context has just computed a batch. So many tokens of each item stay."""

    def drafting(self, weighed: bool) -> AbstractContextManager[DraftStep]:
        """Each step goes on from the one before, for the same sequences or fewer. None is kept.
        Unless the guesses are `weighed`, nothing reads their probabilities.
        """


class Stream(Protocol):
    """A request that is generating, with no more than a few tokens left to compute."""

    @property
    def seq_id(self) -> int: ...
    @property
    def tokens(self) -> Sequence[int]: ...
    @property
    def n_uncomputed(self) -> int: ...
    @property
    def max_length(self) -> int: ...


class Draft(Struct, frozen=True):
    tokens: Sequence[int] = ()
    deferred: int = 0  # known tokens that wait for a later step, so that this one takes one pass


class DraftLimits(NamedTuple):
    adaptive: bool  # or else every likely guess is drafted, whatever it costs
    lookup: int  # the longest draft from the stream's own text
    shortest: int = 0
    p_min: float = 0.0  # of a draft model's token

    @property
    def weighs(self) -> bool:
        """Whether anything depends on how sure the drafter is."""
        return bool(self.adaptive or self.lookup or self.p_min)


class _Line:
    """The guesses that follow one stream's text."""

    def __init__(self, stream: Stream, widest: int) -> None:
        self.stream, self.start, self.known = stream, len(stream.tokens), stream.n_uncomputed
        self.room = min(stream.max_length - self.start - 1, widest - self.known)
        self.guesses: list[Guess] = []
        self.lookup: Iterator[Guess] | None = None  # goes on from the last guess
        # For the first guesses, in which the drafter had a say: the lookup's, and the loser's.
        self.rivals: list[list[Guess]] = []

    @property
    def chances(self) -> list[float]:
        return [1.0] * (self.known - 1) + [guess.chance.value for guess in self.guesses]


class Speculator:
    def __init__(
        self, lookup: Lookup, drafter: Drafter | None, policy: DraftPolicy, limits: DraftLimits
    ) -> None:
        self._lookup, self.drafter, self._policy, self._limits = lookup, drafter, policy, limits
        self._chances: dict[tuple[str, int], Chance] = {}  # where the drafter had a say
        self._lines: list[_Line] = []
        self._fruitless = self._resting = 0  # steps
        self._tries = self._hits = 0

    def takes_turn(self) -> bool:
        """Whether to `propose` in this step. After fruitless ones, it sits a few out."""
        self._resting -= 1
        return self._resting < 0 and bool(self.drafter or self._limits.lookup)

    def propose(
        self, streams: Sequence[Stream], make_room: Callable[[int], bool]
    ) -> dict[Stream, Draft]:
        """`make_room` frees cells in the pool: a draft model's is as full as the main one's."""
        policy, started = self._policy, time.perf_counter()
        for line in self._lines:
            self._score(line)
        self._lines = lines = [_Line(stream, policy.widest) for stream in streams]
        if self.drafter and make_room(len(lines) * self.drafter.depth):
            self._ask(self.drafter, lines)
        for line in lines if self._limits.lookup else ():
            self._extend(line)
        if self._limits.adaptive:
            lengths = policy.lengths([it.chances for it in lines], [it.known for it in lines])
            self._ration(lengths, time.perf_counter() - started)
        else:
            lengths = self._whole(lines)
        return {it.stream: self._draft(it, n) for it, n in zip(lines, lengths, strict=True)}

    def _look_up(self, line: _Line) -> bool:
        """Add one guess, if there is one."""
        if len(line.guesses) >= min(self._limits.lookup, line.room):
            return False
        if line.lookup is None:
            line.lookup = self._lookup.guesses(line.stream.tokens, [g.token for g in line.guesses])
        if guess := next(line.lookup, None):
            line.guesses.append(guess)
        return bool(guess)

    def _extend(self, line: _Line) -> None:
        survival = math.prod(line.chances)
        while survival >= self._policy.least_chance and self._look_up(line):
            survival *= line.guesses[-1].chance.value

    def _ask(self, drafter: Drafter, lines: list[_Line]) -> None:
        """The drafter reads the lines a token at a time, and may overrule the lookup at each."""
        policy, (adaptive, lookup, _, p_min) = self._policy, self._limits
        going = {it: it.stream.tokens[-it.known] for it in lines if it.known <= drafter.depth}
        with drafter.drafting(self._limits.weighs) as step:
            for index in range(drafter.depth):
                for line in going if lookup else ():
                    while line.known + len(line.guesses) <= drafter.depth and self._look_up(line):
                        pass
                if not going:
                    break
                if adaptive and not policy.wants_guess([it.chances for it in lines], index):
                    break
                started = time.perf_counter()
                guesses = step(
                    {it.stream.seq_id: (it.start - it.known + index, going[it]) for it in going}
                )
                if adaptive:
                    policy.guessing.observe(len(going), time.perf_counter() - started)
                for line, (token, sure) in zip(list(going), guesses, strict=True):
                    if (at := index + 1 - line.known) < 0:
                        going[line] = line.stream.tokens[at]
                    elif at < line.room and sure >= p_min:
                        going[line] = self._settle(line, at, token, min(sure, _SUREST))
                    else:
                        del going[line]

    def _settle(self, line: _Line, at: int, token: int, sure: float) -> int:
        """Weigh the drafter's guess against the lookup's. Returns the likelier token."""
        if at == len(line.guesses):
            line.guesses.append(self._guess(token, "alone", sure))
            line.rivals.append([])
            line.lookup = None
            return token
        found = line.guesses[at]
        p, q = found.chance.value, sure
        if token == found.token:
            best, rivals = self._guess(token, "both", 1 - (1 - p) * (1 - q)), [found]
        else:
            ours = self._guess(token, "drafter", q * (1 - p) / (1 - p * q))
            theirs = self._guess(found.token, "lookup", p * (1 - q) / (1 - p * q))
            loser, best = sorted([ours, theirs], key=lambda guess: guess.chance.value)
            rivals = [found, loser]
        if best.token == found.token:
            line.guesses[at] = best
        else:
            line.guesses[at:], line.lookup = [best], None
        line.rivals.append(rivals)
        return best.token

    def _guess(self, token: int, source: str, estimate: float) -> Guess:
        """The estimate takes both sources for honest and independent. Outcomes correct it."""
        estimate = min(max(estimate, 1 - _SUREST), _SUREST)
        kind = source, round(math.log2(estimate / (1 - estimate)))
        if kind not in self._chances:
            self._chances[kind] = Chance(estimate)
        return Guess(token, self._chances[kind])

    def _whole(self, lines: list[_Line]) -> list[int]:
        """Those that a recurrent state can take back are padded, to share a pass."""
        lengths = []
        for line in lines:  # a lookup's last guess may be the one that was too unlikely
            count = len(line.guesses)
            if count > len(line.rivals) and math.prod(line.chances) < self._policy.least_chance:
                count -= 1
            lengths.append(line.known + count)
        short = [length for length in lengths if length <= (self._policy.rollback or 0) + 1]
        return [max([length, *short]) for length in lengths]

    def _draft(self, line: _Line, length: int) -> Draft:
        count = min(length - line.known, line.room)
        if count <= 0 or min(count, len(line.guesses)) < self._limits.shortest:
            return Draft(deferred=max(0, line.known - length))
        padding = [line.stream.tokens[-1]] * (count - len(line.guesses))
        return Draft([guess.token for guess in line.guesses[:count]] + padding)

    def _ration(self, lengths: list[int], seconds: float) -> None:
        """Beside a small model's passes, even guessing takes time."""
        self._fruitless = self._fruitless + 1 if max(lengths) == 1 else 0
        if self._fruitless >= _PATIENCE:
            steps = seconds / (_RATION * self._policy.costs(len(lengths)))
            self._resting = min(int(steps), _LONGEST_REST)

    def _score(self, line: _Line) -> None:
        text = line.stream.tokens[line.start : line.start + len(line.guesses)]
        for at, (token, guess) in enumerate(zip(text, line.guesses, strict=False)):
            guess.chance.learn(hit := guess.token == token)
            if at < len(line.rivals):
                for rival in (rivals := line.rivals[at]):
                    rival.chance.learn(rival.token == token)
                if not rivals or rivals[0].token != token:
                    self._policy.hit_rates[line.known - 1 + at].learn(hit)
                    self._judge(hit)
            if not hit:
                break

    def _judge(self, hit: bool) -> None:
        self._tries, self._hits = self._tries + 1, self._hits + hit
        if self.drafter and self._tries == _TRIAL and self._hits < _HOPELESS:
            text = "only %d of the %s's first %d guesses were right; it may not fit this model"
            log.warning(text, self._hits, self.drafter.name, _TRIAL)
