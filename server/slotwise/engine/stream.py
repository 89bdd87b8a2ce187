"""The events of one request's replies, waiting for the task that sends them to the client."""

import asyncio
from collections.abc import Callable
from typing import Self

from slotwise.core.events import Event, Failed, Finished, PromptToken


class EventStream:
    def __init__(self, replies: int, cancel: Callable[[], None]) -> None:
        self._open, self._cancel = replies, cancel
        self._events: list[tuple[int, Event]] = []
        self._reader: asyncio.Future[None] | None = None

    @property
    def done(self) -> bool:
        return not (self._open or self._events)

    @property
    def backlog(self) -> int:
        """Unread events, but for the prompt's: those come in bursts, and end with the prompt."""
        return sum(type(event) is not PromptToken for _, event in self._events)

    async def read(self, timeout: float | None = None) -> list[tuple[int, Event]]:
        """All that has come, each with its reply's index; nothing if the time runs out."""
        if self._open and not self._events:
            loop = asyncio.get_running_loop()
            self._reader = loop.create_future()
            timer = loop.call_later(timeout, self._wake) if timeout else None
            try:
                await self._reader
            finally:
                if timer:
                    timer.cancel()
        events, self._events = self._events, []
        return events

    def put(self, index: int, event: Event) -> bool:
        """Returns whether the event ends its reply."""
        self._events.append((index, event))
        last = isinstance(event, Finished | Failed)
        if last:
            self._open -= 1
        self._wake()
        return last

    def close(self) -> None:
        if self._open:
            self._open = 0
            self._cancel()
            self._wake()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _wake(self) -> None:
        reader, self._reader = self._reader, None
        if reader and not reader.done():
            reader.set_result(None)
