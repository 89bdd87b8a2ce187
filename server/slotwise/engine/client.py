"""The engine, as the web side sees it: a worker to start, watch, replace and stop.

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
from slotwise.core import logs
from slotwise.core.adapters import Mix
from slotwise.core.errors import RequestError, StartupError
from slotwise.core.events import Failed, Started
from slotwise.core.files import stamp
from slotwise.core.images import ImageShape, Size
from slotwise.core.settings import Settings
from slotwise.core.stats import Served, SlotReport, Stats, carry_over
from slotwise.engine import messages as m
from slotwise.engine.process import WorkerProcess
from slotwise.engine.stream import EventStream
from slotwise.models.header import part_paths

log = logging.getLogger(__name__)

State = Literal["loading", "ready", "restarting", "stopped"]
# Given how much RAM others have mapped, the places that are too full for a new worker's model.
Lacking = Callable[[int], Awaitable[list[str]]]
# Returns that amount of RAM, once there is room.
MakeRoom = Callable[[Lacking], Awaitable[int]]

MODEL_REPLACED = "the model's file has been replaced; send the request again"

_MOST_CRASHES = 5  # in a row, of workers that neither lasted nor had a request to blame
_STABLE_SECONDS = 60
_FIRST_DELAY = 0.25  # seconds before a restart, doubled for each crash in a row
_MOST_TRIES = 3  # for a job or a call, which may itself be what kills the workers
_WATCH_SECONDS = 0.25  # seconds between looks at the worker
_SLOWEST_READ = 20e6  # bytes of weights a second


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
    """It can be started again after a stop, and its totals and slots go on."""

    served: Served  # these three once it has started
    failure: asyncio.Task[str]  # ends with the cause when no worker will stay up
    _settings: Settings

    def __init__(self, read_model: Callable[[], Awaitable[None]]) -> None:
        """`read_model` loads the web side's part of the model, if its file is new."""
        self.state: State = "stopped"
        self.file: tuple[int, ...] | None = None  # the stamp of what a worker last loaded
        self.ram_shares = 1  # the models that divide its --cache-ram
        self._read_model, self._path = read_model, Path()
        self._load_seconds: float | None = None  # the most that a worker may take
        self._reserved = 0
        self._wakers: set[asyncio.Future[None]] = set()
        self._ids = count(1)
        self._jobs: dict[int, _PendingJob] = {}
        self._calls: dict[int, _PendingCall] = {}
        self._slots: dict[int, Conversation] = {}
        self._process: WorkerProcess | None = None
        self._before, self._latest = Stats(), Stats()  # of earlier workers, and of this one

    @property
    def stats(self) -> Stats:
        return carry_over(self._before, self._latest)

    @property
    def pending(self) -> int:
        return len(self._jobs) + len(self._calls) + len(self._wakers)

    async def start(self, settings: Settings, path: Path, make_room: MakeRoom | None) -> None:
        """With `make_room` other models wait for this one, so even its first load has a limit."""
        self._settings, self._path, self.state = settings, path, "loading"
        if make_room:
            weights = sum(map(_size, part_paths(path)))
            self._load_seconds = settings.hang_seconds + weights / _SLOWEST_READ
        started = time.monotonic()
        try:
            if cause := await self._launch(make_room):
                raise StartupError(cause)
        except BaseException:
            self.state = "stopped"
            await self._end_worker()
            raise
        if self._load_seconds is None:
            self._load_seconds = settings.hang_seconds + 2 * (time.monotonic() - started)
        self.failure = asyncio.create_task(self._supervise())

    async def stop(self, reason: str) -> None:
        """Fail what runs, and give the worker time to save its cache."""
        was_ready = self.state == "ready"
        self._shut_down(reason)
        if was_ready and self._process:
            self._process.send(m.frame(m.Stop()))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._process.closed.wait(), m.SAVING_SECONDS + 5)
        await self._end_worker()
        self._roll_stats()

    def kill(self) -> None:
        self._shut_down("the server is shutting down")
        if self._process:
            self._process.kill()

    async def restarted(self) -> None:
        """Wait for the next worker, or raise the reason that none came."""
        self._wakers.add(waker := asyncio.get_running_loop().create_future())
        await asyncio.shield(waker)

    def share_ram(self, shares: int) -> None:
        self.ram_shares = shares
        if self.state == "ready" and self._process:
            self._process.send(m.frame(m.ShareRam(shares)))

    def submit(self, jobs: list[m.Job]) -> EventStream:
        self._require_worker()
        ids = [next(self._ids) for _ in jobs]
        stream = EventStream(len(jobs), lambda: self._cancel(ids))
        frames = [m.frame(m.Submit(id, job)) for id, job in zip(ids, jobs, strict=True)]
        for index, (id, frame) in enumerate(zip(ids, frames, strict=True)):
            self._jobs[id] = _PendingJob(frame, stream, index)
        self._send(*frames)
        return stream

    async def embed(
        self, inputs: list[list[int]], splits: list[int], adapters: Mix
    ) -> list[NDArray[np.float32]]:
        answer = await self._call(m.Embed(next(self._ids), inputs, splits, adapters))
        return [np.frombuffer(data, np.float32).reshape(rows, -1) for rows, data in answer.matrices]

    async def measure(self, sizes: list[Size]) -> list[ImageShape | str]:
        return (await self._call(m.Measure(next(self._ids), sizes))).shapes

    async def slot_action(self, action: m.Action, slot: int, path: Path = Path()) -> SlotReport:
        answer = await self._call(m.SlotAction(next(self._ids), action, slot, bytes(path)))
        assert answer.report is not None
        return answer.report

    async def _call(self, command: m.SlotAction | m.Embed | m.Measure) -> m.Answer:
        self._require_worker()
        frame, future = m.frame(command), asyncio.get_running_loop().create_future()
        self._calls[command.id] = _PendingCall(frame, future)
        self._send(frame)
        answer: m.Answer = await asyncio.shield(future)
        if answer.failure:
            raise RequestError(answer.failure.message, status=answer.failure.status)
        return answer

    def _require_worker(self) -> None:
        if self.state in ("loading", "stopped"):
            raise RequestError(f"the engine is {self.state}", status=503)

    def _send(self, *frames: bytes) -> None:
        """If there is no worker, the next one gets whatever is pending then."""
        if self.state == "ready" and self._process:
            if self.pending <= len(frames):  # its silence so far was no hang
                self._process.last_report = time.monotonic()
            self._process.send(*frames)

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
                    if pending.stream.put(pending.index, event):
                        del self._jobs[id]
        elif isinstance(report, m.Answer) and report.id in self._calls:
            self._calls.pop(report.id).answer.set_result(report)

    async def _launch(self, make_room: MakeRoom | None = None) -> str | None:
        """Start a worker and hand it what is pending. If that fails, returns the cause."""
        file = stamp(self._path)
        try:
            served = await self._load(make_room, self._slots if file == self.file else {})
            if stamp(self._path) != file:
                raise StartupError(f"{self._path} changed while it was loaded")
        except (StartupError, OSError) as error:
            await self._end_worker()
            return (
                "the worker hung while loading" if isinstance(error, TimeoutError) else str(error)
            )
        while self._wakers:
            self._wakers.pop().set_result(None)
        if file != self.file:
            self._fail_all(MODEL_REPLACED)
            self._slots = {}
        self.state, self.file, self.served = "ready", file, served
        if self.ram_shares > 1:
            self.share_ram(self.ram_shares)
        self._send(
            *(pending.frame for pending in self._jobs.values()),
            *(pending.frame for pending in self._calls.values()),
        )
        return None

    async def _load(self, make_room: MakeRoom | None, slots: dict[int, Conversation]) -> Served:
        """The worker loads the weights while this process reads the vocabulary."""
        self._process = process = await WorkerProcess.start(self._on_report, self._settings.poll)
        model = self._settings.model_dump_json(), os.fsencode(self._path), logs.subject.get()

        async def lacking(reserved: int) -> list[str]:
            async with asyncio.timeout(self._load_seconds):
                return (await process.ask(m.PlanMemory(*model, reserved), m.Planned)).lacking

        if make_room:
            self._reserved = await make_room(lacking)
        async with asyncio.timeout(self._load_seconds):
            loaded = process.ask(m.Load(*model, self._reserved, slots), m.Loaded)
            with contextlib.closing(loaded):
                await self._read_model()
                return (await loaded).served

    async def _supervise(self) -> str:
        crashes, cause = 0, None
        while True:
            if cause is None:
                since = time.monotonic()
                cause = await self._watch()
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

    async def _watch(self) -> str:
        """Returns why the worker died."""
        process, most = self._process, self._settings.hang_seconds
        assert process is not None
        while not process.closed.is_set():
            if self.pending and time.monotonic() - process.last_report > most:
                process.kill(f"the worker hung for {most:g} seconds")
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.closed.wait(), _WATCH_SECONDS)
        self.state = "restarting"
        self._process = None
        return await process.ended()

    async def _end_worker(self) -> None:
        """Its memory is free when this returns."""
        process, self._process = self._process, None
        if process:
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
        if self.state in ("ready", "restarting") and self.failure is not asyncio.current_task():
            self.failure.cancel()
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


def _size(path: Path) -> int:
    return (stamp(path) or (0, 0))[1]
