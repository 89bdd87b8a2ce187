"""The engine, as the web side sees it: a worker to start, watch, replace and put to sleep.

Whatever must outlive a worker is kept here: what each slot holds, and each job and call until it
ends. The next worker gets the slots, the calls and the jobs that had not started, unless the
model's file has been replaced: their tokens mean nothing to another model.
"""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from slotwise.cache.conversation import Conversation
from slotwise.core.errors import RequestError, StartupError
from slotwise.core.events import Failed, Started
from slotwise.core.settings import Settings
from slotwise.core.stats import Served, SlotReport, Stats, carry_over
from slotwise.engine import messages as m
from slotwise.engine.process import WorkerProcess
from slotwise.engine.stream import EventStream

log = logging.getLogger(__name__)

State = Literal["loading", "ready", "sleeping", "restarting", "stopped"]

MODEL_REPLACED = "the model's file has been replaced; send the request again"

_MOST_CRASHES = 5  # in a row, of workers that neither lasted nor had a request to blame
_STABLE_SECONDS = 60
_FIRST_DELAY = 0.25  # seconds before a restart, doubled for each crash in a row
_MOST_TRIES = 3  # for a job or a call, which may itself be what kills the workers
_WATCH_SECONDS = 0.25  # seconds between looks at the worker
_RETRY_SECONDS = 60  # after a failed wake: a balancer that saw /health fail sends no request


@dataclass(slots=True)
class _PendingJob:
    frame: bytes
    stream: EventStream
    index: int
    started: bool = False
    tries: int = 0


@dataclass(slots=True)
class _PendingCall:
    frame: bytes
    answer: asyncio.Future[m.Answer]
    tries: int = 0


class EngineClient:
    served: Served  # once it has started

    def __init__(
        self, settings: Settings, model_path: Path, read_model: Callable[[], Awaitable[None]]
    ) -> None:
        """`read_model` loads the web side's part of the model, whenever its file is new."""
        self.state: State = "loading"
        self.wake_failure: str | None = None
        self._settings, self._path, self._read_model = settings, model_path, read_model
        self._file: tuple[int, ...] | None = None  # the stamp of what both sides last loaded
        self._load_seconds: float | None = None  # the most that a later worker may take
        self._wakers: set[asyncio.Future[None]] = set()
        self._ids = count(1)
        self._jobs: dict[int, _PendingJob] = {}
        self._calls: dict[int, _PendingCall] = {}
        self._slots: dict[int, Conversation] = {}
        self._process: WorkerProcess | None = None
        self._wanted = asyncio.Event()
        self._before, self._latest = Stats(), Stats()  # of earlier workers, and of this one
        self._last_busy = 0.0

    @property
    def stats(self) -> Stats:
        return carry_over(self._before, self._latest)

    @property
    def pending(self) -> int:
        return len(self._jobs) + len(self._calls) + len(self._wakers)

    @property
    def is_outdated(self) -> bool:
        """Whether the next worker will load another file than the last."""
        return self.state != "ready" and _stamp(self._path) not in (self._file, None)

    async def start(self) -> None:
        started = time.monotonic()
        if cause := await self._launch():
            self.state = "stopped"
            raise StartupError(cause)
        self._load_seconds = self._settings.hang_seconds + 2 * (time.monotonic() - started)
        self._supervisor = asyncio.create_task(self._supervise())

    async def failure(self) -> str:
        """Returns only when no worker will stay up, with the cause."""
        return await asyncio.shield(self._supervisor)

    async def stop(self) -> None:
        """Fail what runs, and give the worker time to save its cache."""
        running = self.state in ("ready", "sleeping")
        self._shut_down("the server is shutting down")
        if running:
            await self._stop_worker()
        self.kill()

    def kill(self) -> None:
        self._shut_down("the server is shutting down")
        if self._process:
            self._process.kill()

    async def wake(self) -> None:
        """Wait for a worker, or raise the reason that none came."""
        if self.state in ("sleeping", "restarting"):
            self._wakers.add(waker := asyncio.get_running_loop().create_future())
            self._wanted.set()
            await asyncio.shield(waker)

    def submit(self, jobs: list[m.Job]) -> EventStream:
        self._require(embeddings=False)
        ids = [next(self._ids) for _ in jobs]
        stream = EventStream(len(jobs), lambda: self._cancel(ids))
        frames = [m.frame(m.Submit(id, job)) for id, job in zip(ids, jobs, strict=True)]
        for index, (id, frame) in enumerate(zip(ids, frames, strict=True)):
            self._jobs[id] = _PendingJob(frame, stream, index)
        self._send(*frames)
        return stream

    async def embed(self, inputs: list[list[int]]) -> list[NDArray[np.float32]]:
        self._require(embeddings=True)
        answer = await self._call(m.Embed(next(self._ids), inputs))
        return [np.frombuffer(data, np.float32).reshape(rows, -1) for rows, data in answer.matrices]

    async def slot_action(self, action: m.Action, slot: int, path: Path = Path()) -> SlotReport:
        self._require(embeddings=False)
        answer = await self._call(m.SlotAction(next(self._ids), action, slot, bytes(path)))
        assert answer.report is not None
        return answer.report

    async def _call(self, command: m.SlotAction | m.Embed) -> m.Answer:
        frame, future = m.frame(command), asyncio.get_running_loop().create_future()
        self._calls[command.id] = _PendingCall(frame, future)
        self._send(frame)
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

    def _send(self, *frames: bytes) -> None:
        """If there is no worker, the next one gets whatever is pending then."""
        if self.state == "ready" and self._process:
            if self.pending <= len(frames):  # its silence so far was no hang
                self._process.last_report = time.monotonic()
            self._process.send(*frames)
        self._wanted.set()

    def _cancel(self, ids: list[int]) -> None:
        frames = [m.frame(m.Cancel(id)) for id in ids if self._jobs.pop(id, None)]
        if self.state == "ready" and self._process:
            self._process.send(*frames)

    def _on_report(self, report: m.WorkerReport) -> None:
        if isinstance(report, m.Update):
            self._latest = report.stats
            self._slots |= report.slots
            for id, event in report.events:
                if pending := self._jobs.get(id):
                    pending.started |= type(event) is Started
                    self._last_busy = time.monotonic()
                    if pending.stream.put(pending.index, event):
                        del self._jobs[id]
        elif isinstance(report, m.Answer) and report.id in self._calls:
            self._last_busy = time.monotonic()
            self._calls.pop(report.id).answer.set_result(report)

    async def _launch(self) -> str | None:
        """Start a worker and hand it what is pending. If that fails, returns the cause."""
        file = _stamp(self._path)
        try:
            async with asyncio.timeout(self._load_seconds):
                await self._load(is_new=file != self._file)
            if _stamp(self._path) != file:
                raise StartupError(f"{self._path} changed while it was loaded")
        except (StartupError, OSError) as error:
            if _stamp(self._path) not in (self._file, None):
                self._file = None  # the web side may have read the new one
            if self._process:
                self._process.kill()
            return (
                "the worker hung while loading" if isinstance(error, TimeoutError) else str(error)
            )
        while self._wakers:
            self._wakers.pop().set_result(None)
        if file != self._file:
            self._fail_all(MODEL_REPLACED)
            self._slots = {}
        self.state, self._file, self._last_busy = "ready", file, time.monotonic()
        self._send(
            *(pending.frame for pending in self._jobs.values()),
            *(pending.frame for pending in self._calls.values()),
        )
        return None

    async def _load(self, is_new: bool) -> None:
        """The worker loads the weights while this process reads the vocabulary."""
        self._process = process = await WorkerProcess.start(self._on_report)
        settings, path = self._settings.model_dump_json(), os.fsencode(self._path)
        process.send(m.frame(m.Load(settings, path, {} if is_new else self._slots)))
        if is_new:
            await self._read_model()
        self.served = await process.loaded()

    async def _supervise(self) -> str:
        crashes, cause = 0, None
        while True:
            if cause is None:
                since = time.monotonic()
                cause = await self._watch()
                if cause is None:
                    await self._sleep()
                    continue
                if self.pending or time.monotonic() - since >= _STABLE_SECONDS:
                    crashes = 0
            crashes += 1
            if crashes >= _MOST_CRASHES:
                self._shut_down(f"the engine has given up: {cause}")
                return f"the engine failed {crashes} times in a row; the last time, {cause}"
            log.error("restarting the engine: %s", cause)
            self._on_crash(cause)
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
                if now - process.last_report > settings.hang_seconds:
                    process.kill(f"the worker hung for {settings.hang_seconds:g} seconds")
            elif (
                settings.sleep_idle_seconds and now - self._last_busy > settings.sleep_idle_seconds
            ):
                return None
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.closed.wait(), _WATCH_SECONDS)
        self.state = "restarting"
        return await process.ended()

    async def _sleep(self) -> None:
        """Returns when a worker is ready again."""
        log.info("idle: the model is unloaded until the next request")
        self.state = "sleeping"
        await self._stop_worker()
        self._roll_stats()
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_RETRY_SECONDS if self.wake_failure else None):
                    while not self.pending:
                        self._wanted.clear()
                        await self._wanted.wait()
            cause = await self._launch()
            self.wake_failure = cause and f"the model could not be loaded again: {cause}"
            if not self.wake_failure:
                return
            log.error("%s", self.wake_failure)
            self._fail_all(self.wake_failure)

    async def _stop_worker(self) -> None:
        if process := self._process:
            process.send(m.frame(m.Stop()))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.closed.wait(), m.SAVING_SECONDS + 5)
            process.kill()
            await process.ended()

    def _on_crash(self, cause: str) -> None:
        self.state = "restarting"
        self._roll_stats()
        self._before.restarts_total += 1
        lost = {id for id, job in self._jobs.items() if job.started}
        for id, pending in (self._jobs | self._calls).items():
            pending.tries += 1
            if pending.tries >= _MOST_TRIES:
                lost.add(id)
        self._fail(lost, f"the engine failed and is restarting: {cause}")

    def _roll_stats(self) -> None:
        self._before, self._latest = self.stats, Stats()

    def _shut_down(self, reason: str) -> None:
        if (
            self.state not in ("loading", "stopped")
            and self._supervisor is not asyncio.current_task()
        ):
            self._supervisor.cancel()
        self.state = "stopped"
        self._fail_all(reason)

    def _fail_all(self, reason: str) -> None:
        self._fail({*self._jobs, *self._calls}, reason)

    def _fail(self, ids: set[int], reason: str) -> None:
        failure = Failed(reason, 503)
        for id in ids:
            if job := self._jobs.pop(id, None):
                job.stream.put(job.index, failure)
            else:
                self._on_report(m.Answer(id, failure))
        while self._wakers:
            self._wakers.pop().set_exception(RequestError(reason, status=503))


def _stamp(path: Path) -> tuple[int, ...] | None:
    """What changes when a file is replaced or written to."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
