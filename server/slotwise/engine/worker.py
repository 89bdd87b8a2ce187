"""The worker process: it owns the model, takes commands and reports events."""

import faulthandler
import gc
import logging
import os
import select
import signal
import socket
import time
from collections import deque
from contextlib import ExitStack
from pathlib import Path

from slotwise.backend import library
from slotwise.backend.model import Model
from slotwise.cache.conversation import Conversation
from slotwise.cache.prefix_cache import TOOL_SECONDS
from slotwise.cache.tasks import Task
from slotwise.core import child, logs
from slotwise.core.cores import physical_cores, place_threads
from slotwise.core.errors import RequestError, StartupError
from slotwise.core.events import Failed
from slotwise.core.settings import Settings
from slotwise.core.stats import SlotReport
from slotwise.engine import loading
from slotwise.engine import messages as m
from slotwise.engine.core import EngineCore
from slotwise.engine.embedding import Embedder
from slotwise.engine.slots import SlotActions
from slotwise.models import kinds
from slotwise.models.header import read_header
from slotwise.models.plan import room, warn_of_devices

log = logging.getLogger("slotwise.engine.worker")

# Seconds that an event may wait for others to share its message. Where the model keeps every core
# busy, waking the web process stalls all of its threads, so that is done less often.
_HOLD, _HOLD_ON_BUSY_CORES = 0.01, 0.04
_POLL = 0.001  # seconds between looks at a thread that the engine waits for
_LONG_IDLE = 120  # seconds without a request, after which the cache is written to disk


class Channel:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)
        self._reader: m.FrameReader[m.Command] = m.FrameReader(m.Command)
        self._commands: deque[m.Command] = deque()

    def send(self, report: m.WorkerReport) -> None:
        self._socket.sendall(m.frame(report))

    def receive(self, seconds: float | None) -> m.Command | None:
        while not self._commands and self._poll.poll(seconds and 1000 * seconds):
            data = self._socket.recv(1 << 20)
            self._commands += self._reader.feed(data) if data else [m.Stop()]
        return self._commands.popleft() if self._commands else None


class Worker:
    def __init__(
        self, channel: Channel, loaded: loading.LoadedModel, slots: dict[int, Conversation]
    ) -> None:
        self._channel, self._cache, self._images = channel, loaded.cache, loaded.images
        self._core = EngineCore(loaded, self._before_wait)
        self._slots = SlotActions(loaded, self._core.scheduler, slots)
        self._tasks: dict[int, Task[SlotReport]] = {}
        self._saving: Task[None] | None = None
        busy = "CPU" in loaded.served.devices and loaded.settings.n_threads >= physical_cores()
        self._hold = _HOLD_ON_BUSY_CORES if busy else _HOLD
        self._last_busy = time.monotonic()
        self._due: float | None = None  # when what is unreported must leave

    def run(self) -> None:
        core, patience = self._core, 0.0
        while self._drain_commands(patience):
            worked = self._advance_tasks()
            if core.step() or worked:
                patience, self._last_busy, self._saving = 0.0, time.monotonic(), None
            else:
                patience = self._idle()
            self._before_wait(patience if core.is_busy else self._hold)
        for task in self._tasks.values():
            task.close()
        core.cancel_all()
        self._cache.save_all(time.monotonic() + m.SAVING_SECONDS)

    def _drain_commands(self, patience: float) -> bool:
        """Take every command that has come. Returns whether to go on."""
        while command := self._channel.receive(patience):
            patience = 0
            match command:
                case m.Submit():
                    self._core.add(command.id, command.job)
                case m.Cancel():
                    self._core.cancel(command.id)
                case m.SlotAction():
                    self._tasks[command.id] = self._slots.perform(command)
                case m.Measure() if self._images:
                    shapes = self._images.measure(command.sizes)
                    self._channel.send(m.Answer(command.id, shapes=shapes))
                case m.ShareRam():
                    self._cache.share_ram(command.shares)
                case m.Stop():
                    return False
        return True

    def _advance_tasks(self) -> bool:
        worked = False
        for id, task in list(self._tasks.items()):
            try:
                worked |= next(task)
                continue
            except StopIteration as done:
                answer = m.Answer(id, report=done.value)
            except RequestError as error:
                answer = m.Answer(id, Failed(error.message, error.status))
            del self._tasks[id]
            self._report()
            self._channel.send(answer)
        return worked

    def _idle(self) -> float:
        """With nothing to compute: how long to wait for a command."""
        if self._core.is_busy or self._tasks:
            return _POLL
        if self._cache.is_writing:
            return 10 * _POLL
        if time.monotonic() - self._last_busy < TOOL_SECONDS:  # then its sequence is copied to RAM
            return TOOL_SECONDS
        if time.monotonic() - self._last_busy >= _LONG_IDLE:
            self._saving = self._saving or self._cache.save_slowly()
            if next(self._saving, False):
                return 0.0
        self._saving = None
        return _LONG_IDLE

    def _before_wait(self, seconds: float) -> None:
        now = time.monotonic()
        self._due = self._due or now + self._hold
        if self._core.urgent or now + seconds >= self._due:
            self._report()

    def _report(self) -> None:
        self._channel.send(m.Update(self._core.events, self._core.stats(), self._slots.changes()))
        self._core.events.clear()
        self._core.urgent, self._due = False, None


def embed(channel: Channel, embedder: Embedder) -> None:
    while isinstance(command := channel.receive(None), m.Embed):
        try:
            results = embedder.embed(command.inputs, command.splits, command.adapters)
            matrices = [(len(rows), rows.tobytes()) for rows in results]
            channel.send(m.Answer(command.id, matrices=matrices))
        except RequestError as error:
            channel.send(m.Answer(command.id, Failed(error.message, error.status)))
        except ValueError as error:
            channel.send(m.Answer(command.id, Failed(str(error), 400)))


def _model_of(order: m.PlanMemory | m.Load) -> tuple[Settings, Path]:
    settings, path = Settings.model_validate_json(order.settings), Path(os.fsdecode(order.path))
    settings.start_logging()
    logs.subject.set(order.label)
    return kinds.recognised(settings, read_header(path)), path


def serve(channel: Channel, stack: ExitStack) -> None:
    while isinstance(order := channel.receive(None), m.PlanMemory):
        channel.send(m.Planned(room.lacking(*_model_of(order), order.reserved)))
    if not isinstance(order, m.Load):
        return
    settings, path = _model_of(order)
    place_threads(settings.cpus, settings.prio)
    if settings.embeddings:
        warn_of_devices(settings)
        model = stack.enter_context(Model(path, settings))
        embedder = Embedder(model, settings)
        stack.callback(embedder.close)
        channel.send(m.Loaded(loading.describe(model, embedder.adapters, embedder.n_ctx)))
        embed(channel, embedder)
    else:
        if settings.pooling:
            log.warning("--pooling has no effect without --embeddings")
        loaded = loading.load(settings, path, stack, order.reserved)
        worker = Worker(channel, loaded, order.slots)
        gc.freeze()  # what was loaded stays: the collector need not walk it between two tokens
        channel.send(m.Loaded(loaded.served))
        worker.run()


def main() -> None:
    # Service managers signal every process, but replies must go on while the web side drains.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    faulthandler.enable()
    channel = Channel(child.attach())
    library.tell_of_aborts(lambda cause: channel.send(m.Fatal(cause)))
    try:
        with ExitStack() as stack:
            serve(channel, stack)
    except ConnectionError:
        pass
    except StartupError as error:
        channel.send(m.Fatal(str(error)))
    except Exception as error:
        log.exception("the engine failed")
        channel.send(m.Fatal(f"{type(error).__name__}: {error}"))


if __name__ == "__main__":
    main()
