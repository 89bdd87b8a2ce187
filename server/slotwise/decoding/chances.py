"""Guesses, and how often each kind of guess has come true."""

from typing import NamedTuple

_PRIOR_WEIGHT = 4  # a first estimate counts as so many outcomes
_MEMORY = 200  # outcomes


class Chance:
    """A running mean of outcomes, which starts from an estimate and slowly forgets."""

    __slots__ = ("_weight", "value")

    def __init__(self, prior: float) -> None:
        self.value, self._weight = prior, _PRIOR_WEIGHT

    def learn(self, outcome: float) -> None:
        self._weight = min(self._weight + 1, _MEMORY)
        self.value += (outcome - self.value) / self._weight


class Guess(NamedTuple):
    token: int
    chance: Chance  # that it is right if the tokens before it are; guesses of a kind share one
