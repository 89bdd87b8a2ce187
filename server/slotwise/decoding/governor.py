"""How much to draft: whatever promises the most tokens a second, which may be nothing.

A follower drafts to one depth for all requests, since on a hybrid each length is a pass of its
own. A request whose own text offers a better draft takes that instead.
"""

from collections.abc import Callable

from slotwise.decoding.costs import Costs

_MARGIN = 1.05  # a draft must promise this much more, since the estimates are rough
_SHARED_MARGIN = 1.25  # and this much, if one request's draft slows the others
_REVIEW = 8  # steps between decisions on the follower's depth
_FIRST_PROBE, _LAST_PROBE = 32, 512  # steps between tries of a follower that did not pay
_LENGTHS = (1, 2, 3, 5, 7, 11, 15, 23, 31, 47, 63, 95, 127)  # one less than handy widths


class Governor:
    def __init__(self, costs: Costs, depth: int, recurrent: bool, rollback: int) -> None:
        self._costs = costs
        self._recurrent, self._rollback = recurrent, rollback
        self._drafting = Costs()  # of one step of the follower
        self._chances = [0.7] * depth  # at each index, if the tokens before it were right
        self._choice = self._requests = self._age = self._unused = self._drafts = 0
        self._probe = _FIRST_PROBE

    def depth(self, requests: int) -> int:
        """How many tokens the follower should draft for each request in this step."""
        self._age += 1
        if requests != self._requests or self._age >= _REVIEW:
            self._requests, self._age = requests, 0
            depths = range(len(self._chances) + 1)
            self._choice = max(
                depths, key=lambda k: self._rate(requests, k) / (_MARGIN if k else 1)
            )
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
        """How long a draft with these chances should be, in a call that is `width` without it."""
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
                    seconds = costs.hopeful(others + length + 1, width)
                else:
                    seconds = costs.hopeful(length + 1, 1) + (costs(others) if others else 0)
                    if length > self._rollback:  # a miss computes the accepted tokens again
                        seconds += (1 - right) * (costs(round(expected) + 1) - costs(1) / 2)
                if (gain := expected - rate * seconds) > best_gain:
                    best, best_gain = length, gain
            if right < 0.05:
                break
        return best

    def drafted(self, requests: int, depth: int, seconds: float) -> None:
        self._drafts += 1
        self._drafting.observe(requests, seconds / depth)

    def verified(self, length: int, accepted: int) -> None:
        """Note how a draft of the follower's fared."""
        for index in range(min(accepted + 1, length)):
            self._chances[index] += 0.04 * ((index < accepted) - self._chances[index])
        for index in range(length, len(self._chances)):  # untried, so like the last one tried
            self._chances[index] += 0.01 * (self._chances[length - 1] - self._chances[index])

    def _rate(self, requests: int, depth: int) -> float:
        seconds = self._costs.hopeful(requests * (depth + 1), requests)
        if self._drafts >= 3:  # until then, it has to be tried
            seconds += depth * self._drafting(requests)
        return requests * self._expected(depth) / seconds

    def _expected(self, depth: int) -> float:
        expected = right = 1.0
        for chance in self._chances[:depth]:
            right *= chance
            expected += right
        return expected
