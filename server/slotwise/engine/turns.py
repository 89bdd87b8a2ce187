"""A batch has one mix of LoRA adapters, and a change is slow. So mixes take turns, in a ring."""

from collections import deque
from collections.abc import Collection

from slotwise.core.adapters import Mix

TURN_SECONDS = 0.25  # or one step, if that takes longer


class Turns:
    def __init__(self) -> None:
        self.current: Mix = ()
        self.waiting = deque[Mix]()
        self._started = 0.0

    def advance(self, wanted: Collection[Mix], now: float) -> Mix:
        """Whose turn it is, of the mixes that have work."""
        self.waiting = deque(mix for mix in self.waiting if mix in wanted)
        self.waiting.extend(sorted({*wanted} - {*self.waiting, self.current}))
        goes_on = self.current in wanted
        if self.waiting and (not goes_on or now - self._started >= TURN_SECONDS):
            if goes_on:
                self.waiting.append(self.current)
            self.current, self._started = self.waiting.popleft(), now
        return self.current
