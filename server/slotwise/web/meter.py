"""Measures the replies of one request as their events pass."""

from collections.abc import Sequence

from slotwise.core.errors import RequestError
from slotwise.core.events import Event, Failed, Finished, Progress, Started
from slotwise.protocols.reports import total
from slotwise.web.journal import Entry
from slotwise.web.metrics import Metrics

_NOT_OUTPUT = frozenset({Started, Progress, Finished, Failed})


class Meter:
    def __init__(self, metrics: Metrics, entry: Entry, replies: int, n: int) -> None:
        self._metrics = metrics
        self._entry = entry
        self._n = n
        self._last_output = [0.0] * replies
        self._finished: dict[int, Finished] = {}

    def observe(self, events: Sequence[tuple[int, Event]], now: float) -> None:
        """Raises the failure of any reply, which is the failure of the request."""
        for index, event in events:
            if type(event) in _NOT_OUTPUT:
                self._note(index, event)
            elif (last := self._last_output[index]) != now:
                self._last_output[index] = now
                if last:
                    self._metrics.between_tokens.observe(now - last)
                else:
                    self._metrics.first_token.observe(now - self._entry.start)

    def _note(self, index: int, event: Event) -> None:
        match event:
            case Started():
                self._metrics.queue.observe(event.queue_seconds)
            case Failed():
                if event.status >= 500:  # a 503 from here is a fault, not a polite refusal
                    self._entry.outcome = "error"
                raise RequestError(event.message, status=event.status)
            case Finished():
                self._metrics.finish(event)
                self._finished[index] = event
                if len(self._finished) == len(self._last_output):
                    ends = [end for _, end in sorted(self._finished.items())]
                    self._entry.usage = total([end.usage for end in ends], self._n)
                    self._entry.reasons = "+".join(sorted({end.reason for end in ends}))
