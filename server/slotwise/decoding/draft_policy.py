"""How many tokens each stream puts into a step, and how far a draft model is asked to go.

It takes whatever promises the most tokens a second, which may be no draft at all. Its input is a
row of chances for each stream: that each token after its first uncomputed one is right, if those
before it are. A token that is known, such as a forced one, has the chance 1.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, zip_longest
from operator import mul
from typing import NamedTuple

from slotwise.decoding.chances import Chance
from slotwise.decoding.costs import CostModel

Row = Sequence[float]

_FIRST_HIT_RATE = 0.7  # of a draft model, until its guesses have been scored
_PROBE = 32  # steps between tries of one more guess than seems to pay
_WARM = 4  # first steps, which all try one more
_REGRET_DECAY = 0.9  # the share of a loss that is remembered for another step


class _Plan(NamedTuple):
    lengths: list[int]  # for each stream, with its known tokens
    tokens: float  # expected
    seconds: float


class DraftPolicy:
    def __init__(self, costs: CostModel, depth: int, widest: int, rollback: int | None) -> None:
        """`rollback` is how many tokens a recurrent state can take back; None if there is none."""
        self.costs, self.widest, self.rollback = costs, widest, rollback
        self._short = (rollback or 0) + 1  # the longest item that needs no copy of the state
        self.guessing = CostModel()  # one step of the draft model, by its number of streams
        # At each token: that the draft model gets it right where the lookup does not.
        self.hit_rates = [Chance(_FIRST_HIT_RATE) for _ in range(depth)]
        # A draft that is less likely to be wholly right is not worth making longer.
        self.least_chance = 0.1 if rollback is None else 0.4
        self._steps, self._probing = 0, True
        self._spent = 0.0  # seconds of guessing in this step
        self._regret = 0.0  # seconds lost by keeping the width

    def wants_guess(self, rows: Sequence[Row], index: int) -> bool:
        """Whether the draft model should guess this token. Now and then it does just to learn."""
        if not self._guessing_pays(rows, index):
            if not self._probing:
                return False
            self._probing = False
        self._spent += self.guessing(len(rows))
        return True

    def _guessing_pays(self, rows: Sequence[Row], index: int) -> bool:
        """Whether guessing this token, and perhaps more, beats stopping."""
        streams, depth = len(rows), len(self.hit_rates)
        guess = self.guessing(streams)
        # A change of width is paid for over the steps that follow.
        prices = [
            self._price(streams * length, streams, 1 - _REGRET_DECAY)
            for length in range(1, depth + 2)
        ]
        hoped = [[*row[:depth], *[0.0] * (depth - len(row))] for row in rows]

        def rate(spent: float) -> float:
            columns = map(sum, zip(*[accumulate(row, mul) for row in hoped], strict=True))
            tokens = accumulate(columns, initial=streams)
            return max([n / (price + spent) for n, price in zip(tokens, prices, strict=True)])

        stopping = rate(self._spent)
        for more, at in enumerate(range(index, depth), 1):
            for row in hoped:
                row[at] += (1 - row[at]) * self.hit_rates[at].value
            if rate(self._spent + more * guess) > stopping:
                return True
        return False

    def lengths(self, rows: Sequence[Row], known: Sequence[int]) -> list[int]:
        """This ends the step. A token survives if it and all before it are right."""
        survivals = [list(accumulate(row, mul, initial=1.0)) for row in rows]
        choose = self._ragged if self.rollback is None else self._grouped
        lengths = choose(survivals, known).lengths
        self._steps, self._spent = self._steps + 1, 0.0
        self._probing = self._steps < _WARM or self._steps % _PROBE == 0
        return lengths

    def _ragged(self, survivals: Sequence[Row], known: Sequence[int]) -> _Plan:
        """Attention takes any lengths, so the pass is filled with the likeliest tokens."""
        lengths, least = list(known), sum(known)
        offers = [(it, i) for i, row in enumerate(survivals) for it in row[known[i] :]]
        offers = sorted(offers, reverse=True)[: max(0, self.widest - least)]
        promised = accumulate([chance for chance, _ in offers], initial=float(least))
        options = [(w, n, 0.0) for w, n in enumerate(promised, least)]
        width, tokens, seconds = self._best(options, len(known))
        for _, i in offers[: width - least]:
            lengths[i] += 1
        return _Plan(lengths, tokens, seconds)

    def _grouped(self, survivals: Sequence[Row], known: Sequence[int]) -> _Plan:
        """A recurrent pass takes one length, so a stream that is far ahead may deserve its own."""
        width, tokens, seconds = self._best(self._equal(survivals, known), len(known))
        length = width // len(known)
        together = _Plan([length] * len(known), tokens, seconds)
        promised, i = max((sum(row), i) for i, row in enumerate(survivals))
        if len(known) == 1 or promised < length + self._short:
            return together
        alone = self._grouped([survivals[i]], [known[i]])
        rest = self._grouped([*survivals[:i], *survivals[i + 1 :]], [*known[:i], *known[i + 1 :]])
        apart = _Plan(
            [*rest.lengths[:i], *alone.lengths, *rest.lengths[i:]],
            rest.tokens + alone.tokens,
            rest.seconds + alone.seconds + self.costs.switch,
        )
        return max(together, apart, key=lambda plan: plan.tokens / (plan.seconds + self._spent))

    def _equal(
        self, survivals: Sequence[Row], known: Sequence[int]
    ) -> Iterator[tuple[int, float, float]]:
        """For each length: the width, the tokens expected, and the seconds beyond the pass."""
        costs, longest = self.costs, max(1, self.widest // len(known))
        right = [0.0] * len(known)  # tokens, as expected of each stream
        for length, column in enumerate(zip_longest(*survivals, fillvalue=0.0), 1):
            right = [sum(pair) for pair in zip(right, column, strict=True)]
            tokens, seconds = sum(right), 0.0
            if length > self._short:
                # A miss restores a copy of the state, and what was right takes another pass.
                for expected, hit in zip(right, column, strict=True):
                    if miss := 1 - hit:
                        again = costs(round((expected - hit * length) / miss) + 1)
                        seconds += costs.copy + miss * (costs.copy + 2 * costs.switch + again)
                        tokens += miss
            if length >= min(*known, longest):
                yield length * len(known), tokens, seconds
            if length == longest:
                return

    def _best(
        self, options: Iterable[tuple[int, float, float]], streams: int
    ) -> tuple[int, float, float]:
        priced = [(width, n, self._price(width, streams) + extra) for width, n, extra in options]
        width, tokens, seconds = max(priced, key=lambda it: it[1] / (it[2] + self._spent))
        switch = self._switch_price()
        if width == self.costs.last_width and switch:
            # What this step loses against the best width, were switching free.
            best_rate = max(n / (s - switch * (w != width) + self._spent) for w, n, s in priced)
            lost = seconds + self._spent - tokens / best_rate
            self._regret = _REGRET_DECAY * self._regret + lost
        else:
            self._regret = 0.0
        return width, tokens, seconds

    def _price(self, width: int, streams: int, share: float = 1.0) -> float:
        """Seconds for a batch, with that `share` of the price of a change of width."""
        switch = 0.0 if width == self.costs.last_width else self._switch_price()
        together = self.costs(width) + share * switch
        if not (self.costs.converts and width == streams):
            return together
        # Without drafts, the batcher runs streams in pairs or singly if that is faster.
        in_pairs = streams // 2 * self.costs(2) + streams % 2 * self.costs(1)
        return min(together, in_pairs, streams * self.costs(1))

    def _switch_price(self) -> float:
        """A change of width costs a new graph, less what has been lost by putting it off."""
        return max(0.0, self.costs.switch - self._regret)
