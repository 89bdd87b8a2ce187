"""The engine, as the web side sees it: a worker to start, watch, replace and put to sleep.

A job is kept here until it ends. One that a dead worker had not yet started goes to the next.
"""

import asyncio
import contextlib
import logging
import os
import time
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from slotwise.core.errors import RequestError, StartupError
from slotwise.core.events import Failed, Started
from slotwise.core.settings import Settings
from slotwise.core.stats import Served, SlotReport, Stats, carry_over
from slotwise.engine import messages as m
from slotwise.engine.process import Process
from slotwise.engine.stream import Stream

__all__ = ["Engine", "Stream"]

log = logging.getLogger(__name__)

State = Literal["loading", "ready", "sleeping", "restarting", "stopped"]

_MOST_CRASHES = 5  # in a row, with no worker in between that lasted
_LASTED = 60  # seconds
_FIRST_DELAY = 0.25  # seconds before a restart, doubled for each crash in a row
_MOST_TRIES = 3  # for a job, which may itself be what kills the workers
_WATCH = 0.25  # seconds between looks at the worker


@dataclass(slots=True)
class _Ticket:
    order: bytes
    stream: Stream
    index: int
    started: bool = False
    tries: int = 0


class Engine:
    served: Served  # once it has started

    def __init__(self, settings: Settings, model_path: Path) -> None:
        self.state: State = "loading"
        self._settings, self._path = settings, model_path
        self._ids = count(1)
        self._tickets: dict[int, _Ticket] = {}
        self._questions: dict[int, tuple[bytes, asyncio.Future[m.Answer]]] = {}
        self._process: Process | None = None
        self._loaded, self._wanted = asyncio.Event(), asyncio.Event()
        self._before, self._latest = Stats(), Stats()  # of earlier workers, and of this one
        self._last_busy = 0.0

    @property
    def stats(self) -> Stats:
        return carry_over(self._before, self._latest)

    @property
    def pending(self) -> int:
        return len(self._tickets) + len(self._questions)

    async def start(self) -> Served:
        if cause := await self._launch():
            self.state = "stopped"
            raise StartupError(cause)
        self._supervisor = asyncio.create_task(self._supervise())
        return self.served

    async def failure(self) -> str:
        """Returns only when no worker will stay up, with the cause."""
        return await asyncio.shield(self._supervisor)

    async def stop(self) -> None:
        """Fail what runs, and give the worker time to save its cache."""
        running = self.state in ("ready", "sleeping")
        self._shut("the server is shutting down")
        if running:
            await self._retire()
        self.kill()

    def kill(self) -> None:
        self._shut("the server is shutting down")
        if self._process:
            self._process.kill()

    def submit(self, jobs: list[m.Job]) -> Stream:
        self._require(embeddings=False)
        ids = [next(self._ids) for _ in jobs]
        stream = Stream(len(jobs), lambda: self._cancel(ids))
        orders = [m.frame(m.Submit(id, job)) for id, job in zip(ids, jobs, strict=True)]
        for index, (id, order) in enumerate(zip(ids, orders, strict=True)):
            self._tickets[id] = _Ticket(order, stream, index)
        self._send(*orders)
        return stream

    async def save_slot(self, slot: int, path: Path) -> SlotReport:
        return await self._act("save", slot, os.fsencode(path))

    async def restore_slot(self, slot: int, path: Path) -> SlotReport:
        return await self._act("restore", slot, os.fsencode(path))

    async def erase_slot(self, slot: int) -> SlotReport:
        return await self._act("erase", slot, b"")

    async def embed(self, inputs: list[list[int]]) -> list[NDArray[np.float32]]:
        self._require(embeddings=True)
        answer = await self._ask(m.Embed(next(self._ids), inputs))
        return [np.frombuffer(data, np.float32).reshape(rows, -1) for rows, data in answer.matrices]

    async def _act(self, action: m.Action, slot: int, path: bytes) -> SlotReport:
        self._require(embeddings=False)
        answer = await self._ask(m.SlotAction(next(self._ids), action, slot, path))
        assert answer.report is not None
        return answer.report

    async def _ask(self, question: m.SlotAction | m.Embed) -> m.Answer:
        order, future = m.frame(question), asyncio.get_running_loop().create_future()
        self._questions[question.id] = order, future
        self._send(order)
        answer: m.Answer = await asyncio.shield(future)
        if answer.failure:
            raise RequestError(answer.failure.message, status=answer.failure.status)
        return answer

    def _require(self, embeddings: bool) -> None:
        if self.state in ("loading", "stopped"):
            raise RequestError(f"the engine is {self.state}", status=503)
        if embeddings and not self._settings.embeddings:
            raise RequestError("start the server with --embeddings to get them", status=501)
        if self._settings.embeddings and not embeddings:
            raise RequestError("a server started with --embeddings generates no text", status=501)

    def _send(self, *orders: bytes) -> None:
        """If there is no worker, the next one gets whatever is pending then."""
        if self.state == "ready" and self._process:
            if self.pending <= len(orders):  # its silence so far was no hang
                self._process.heard = time.monotonic()
            self._process.send(*orders)
        self._wanted.set()

    def _cancel(self, ids: list[int]) -> None:
        orders = [m.frame(m.Cancel(id)) for id in ids if self._tickets.pop(id, None)]
        if self.state == "ready" and self._process:
            self._process.send(*orders)

    def _hear(self, report: m.Report) -> None:
        if isinstance(report, m.Update):
            self._latest = report.stats
            for id, event in report.events:
                if ticket := self._tickets.get(id):
                    ticket.started |= type(event) is Started
                    self._last_busy = time.monotonic()
                    if ticket.stream.put(ticket.index, event):
                        del self._tickets[id]
        elif isinstance(report, m.Answer) and report.id in self._questions:
            self._last_busy = time.monotonic()
            self._questions.pop(report.id)[1].set_result(report)
        elif isinstance(report, m.Loaded):
            self.served = report.served
            self._loaded.set()

    async def _launch(self) -> str | None:
        """Start a worker and hand it what is pending. If that fails, returns the cause."""
        self._loaded.clear()
        self._process = process = await Process.start(self._hear)
        process.send(m.frame(m.Load(self._settings.model_dump_json(), os.fsencode(self._path))))
        waits = [asyncio.create_task(event.wait()) for event in (self._loaded, process.closed)]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
        if not self._loaded.is_set():
            return await process.ended()
        self.state, self._last_busy = "ready", time.monotonic()
        self._send(
            *(ticket.order for ticket in self._tickets.values()),
            *(order for order, _ in self._questions.values()),
        )
        return None

    async def _supervise(self) -> str:
        crashes, cause = 0, None
        while True:
            if cause is None:
                since = time.monotonic()
                cause = await self._watch()
                crashes *= time.monotonic() - since < _LASTED
            if cause is None:
                await self._sleep()
            elif (crashes := crashes + 1) >= _MOST_CRASHES:
                self._shut(f"the engine has given up: {cause}")
                return f"the engine failed {crashes} times in a row; the last time, {cause}"
            else:
                log.error("restarting the engine: %s", cause)
                self._bury(cause)
                await asyncio.sleep(_FIRST_DELAY * 2 ** (crashes - 1))
            cause = await self._launch()

    async def _watch(self) -> str | None:
        """Returns why the worker died, or None when it has been idle for long enough to sleep."""
        process, settings = self._process, self._settings
        assert process is not None
        while not process.closed.is_set():
            now = time.monotonic()
            if self.pending:
                self._last_busy = now
                if now - process.heard > settings.hang_seconds:
                    process.kill(f"the worker hung for {settings.hang_seconds:g} seconds")
            elif (
                settings.sleep_idle_seconds and now - self._last_busy > settings.sleep_idle_seconds
            ):
                return None
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.closed.wait(), _WATCH)
        self.state = "restarting"
        return await process.ended()

    async def _sleep(self) -> None:
        log.info("idle: the model is unloaded until the next request")
        self.state = "sleeping"
        await self._retire()
        self._close_books()
        while not self.pending:
            self._wanted.clear()
            await self._wanted.wait()

    async def _retire(self) -> None:
        if process := self._process:
            process.send(m.frame(m.Stop()))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.closed.wait(), m.SAVING_SECONDS + 5)
            process.kill()
            await process.ended()

    def _bury(self, cause: str) -> None:
        self.state = "restarting"
        self._close_books()
        self._before.restarts_total += 1
        for ticket in self._tickets.values():
            ticket.tries += 1
        lost = [id for id, it in self._tickets.items() if it.started or it.tries >= _MOST_TRIES]
        self._fail(lost, f"the engine failed and is restarting: {cause}")

    def _close_books(self) -> None:
        self._before, self._latest = self.stats, Stats()

    def _shut(self, reason: str) -> None:
        if (
            self.state not in ("loading", "stopped")
            and self._supervisor is not asyncio.current_task()
        ):
            self._supervisor.cancel()
        self.state = "stopped"
        self._fail(list(self._tickets), reason)

    def _fail(self, ids: list[int], reason: str) -> None:
        failure = Failed(reason, 503)
        for ticket in map(self._tickets.pop, ids):
            ticket.stream.put(ticket.index, failure)
        for id in list(self._questions):
            self._hear(m.Answer(id, failure))
