"""The server's models: finding one by name, and deciding which are in memory.

A request holds a lease on its model, and no model with a lease is evicted. Models load one at a
time, in the order in which they were asked for, so that each is planned for the memory that is
really free. If all that could make way stay busy, one gets no new leases until it has drained;
its waiting requests then queue for it like any others. So no model starves.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from slotwise.core import logs
from slotwise.core.catalogue import Catalogue, Kind, ModelSpec
from slotwise.core.errors import FieldError, RequestError, StartupError
from slotwise.core.settings import Settings
from slotwise.engine.client import Lacking
from slotwise.models.plan.machine import RAM
from slotwise.web.served_model import Lease, ModelStatus, ServedModel
from slotwise.web.threads import detached

log = logging.getLogger("slotwise")

_PATIENCE = 5  # seconds to wait for a model to fall idle, before one is drained
_FORGET_SECONDS = 600  # after which an unloaded model's vocabulary is freed


class _Unwanted(Exception):
    """All who waited for a model have left, so none should make way for it."""


class Registry:
    def __init__(self, settings: Settings, source: Path | Catalogue) -> None:
        """With a `Path`, that is the only model. With a catalogue, the server is a router."""
        self._settings = settings
        self._catalogue = None if isinstance(source, Path) else source
        self.is_router = self.is_ready = self._catalogue is not None
        self.models: dict[str, ServedModel] = {}
        if isinstance(source, Path):
            name = settings.alias[0] if settings.alias else source.name
            self.models[name] = ServedModel(ModelSpec(name, settings), "", source)
        else:
            self.models = self._scan(source)
        self._tasks: dict[ServedModel, asyncio.Task[None]] = {}  # queued, loading or loaded
        self._resident: list[ServedModel] = []  # those that take memory
        self._requested: set[ServedModel] = set()  # to be loaded, though no request waits
        self._draining: ServedModel | None = None
        self._turn = asyncio.Lock()
        self._changed = asyncio.Event()
        self._is_closed = False

    @property
    def pending(self) -> int:
        return sum(model.pending for model in self._tasks)

    def find(self, name: str | None, kind: Kind = "text", *, status: int = 400) -> ServedModel:
        """An only model goes by any name. No name means the first model of this kind."""
        models = list(self.models.values())
        if len(models) == 1 or (models and not name):
            return next((it for it in models if it.kind == kind and not it.is_stray), models[0])
        if model := next((it for it in models if name in it.settings.alias), None):
            return model
        known = ", ".join(self.models) or "none"
        raise FieldError("model", f"{name!r:.100} not found; the models are {known}", status=status)

    @contextmanager
    def lease(self, model: ServedModel) -> Iterator[Lease]:
        """Never cancel it. It ends with a RequestError if the model cannot be loaded."""
        if self._is_closed:
            raise RequestError("the server is shutting down", status=503)
        if self.models.get(model.name) is not model:  # loaded, it would be in no list
            raise RequestError(f"{model.name} has changed; send the request again", status=503)
        model.waiting.add(lease := asyncio.get_running_loop().create_future())
        try:
            self._advance(model)
            yield lease
        finally:
            model.waiting.discard(lease)
            model.users.discard(lease)
            model.last_used = time.monotonic()
            if not lease.cancel() and not lease.cancelled():
                lease.exception()  # or asyncio would log one that its request never awaited
            self._notify()

    def load(self, model: ServedModel) -> None:
        self._requested.add(model)
        self._advance(model)

    async def unload(self, model: ServedModel) -> None:
        """Requests that wait for it are refused, and those that run get its `stop_timeout`."""
        self._requested.discard(model)
        _refuse(model, RequestError(f"{model.name} was unloaded", status=503))
        await self._dismiss(model)

    async def reload(self) -> None:
        """Read the catalogue again. Models that have changed or gone are unloaded."""
        if self._catalogue:
            found = await detached(self._scan, self._catalogue)
            before, self.models = self.models.values(), found
            await asyncio.gather(*(self.unload(it) for it in before if it not in found.values()))

    async def until(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        """Wait for a condition on the models' statuses and leases. False if the time runs out."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self._changed.wait()
        return bool(condition())

    async def stop(self) -> None:
        """Fail what runs, and give the workers time to save their caches."""
        self._close()
        await asyncio.gather(*map(self._dismiss, list(self._tasks)))

    def kill(self) -> None:
        self._close()
        for model, task in self._tasks.items():
            model.engine.kill()
            task.cancel()

    def _close(self) -> None:
        self._is_closed = True
        self._requested.clear()
        for model in self._tasks:
            _refuse(model, RequestError("the server is shutting down", status=503))

    def _scan(self, catalogue: Catalogue) -> dict[str, ServedModel]:
        found = {}
        for spec in catalogue():
            model = self.models.get(spec.name)
            if model is None or model.spec != spec:
                model = ServedModel(spec, spec.name)
            with suppress(StartupError):  # its first request will be told
                if spec.settings.model and not model.n_vocab:
                    model.inspect(spec.settings.model)
            found[spec.name] = model
        return found

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    def _is_wanted(self, model: ServedModel) -> bool:
        return bool(model.waiting) or model in self._requested

    def _advance(self, model: ServedModel) -> None:
        """Grant the waiting leases, or start to load the model for them."""
        if model.status == "loaded":
            self._requested.discard(model)
            while model.waiting and model is not self._draining:
                model.users.add(lease := model.waiting.pop())
                lease.set_result(None)
        elif self._is_wanted(model) and model not in self._tasks:
            after = model.status
            model.status = "loading"
            with logs.about(model.label):
                self._tasks[model] = task = asyncio.create_task(self._run(model))
            task.add_done_callback(lambda _: self._on_left(model, after))
        self._notify()

    async def _run(self, model: ServedModel) -> None:
        """From the queue for loading to the end of the model's worker."""
        try:
            await self._load(model)
        except _Unwanted:
            return
        except Exception as error:
            self._on_failure(model, error)
            return
        model.status, model.last_used = "loaded", time.monotonic()
        self._advance(model)
        model.engine.failure.add_done_callback(lambda _: self._notify())
        await self._until_over(model)
        await self.until(lambda: self._is_closed or not model.users, model.spec.stop_timeout)
        why = "the server is shutting down" if self._is_closed else f"{model.name} was unloaded"
        await model.engine.stop(why)

    async def _load(self, model: ServedModel) -> None:
        if not self.is_router:
            self._resident.append(model)
            await model.start(None)
            return
        started = time.monotonic()
        await model.locate()  # a download holds up no other model
        async with self._turn:
            if not self._is_wanted(model):
                raise _Unwanted
            await model.start(partial(self._make_room, model))
            self._resident.append(model)
        self._share_ram()
        n_ctx, seconds = model.engine.served.n_ctx, time.monotonic() - started
        log.info("loaded in %.1f s for %s, with a context of %d", seconds, model.kind, n_ctx)

    async def _until_over(self, model: ServedModel) -> None:
        """Until it is dismissed, has been idle for --sleep-idle-seconds, or will not stay up."""
        failure, idle = model.engine.failure, model.settings.sleep_idle_seconds
        left: float | None = idle
        while not await self.until(lambda: model.status != "loaded" or failure.done(), left):
            assert idle is not None
            left = idle if model.users else model.last_used + idle - time.monotonic()
            if left <= 0:
                log.info("idle: the model is unloaded until the next request")
                model.status = "sleeping"
        if failure.done() and not failure.cancelled():
            model.status = "unloaded"
            self._on_failure(model, StartupError(failure.result()))

    def _on_failure(self, model: ServedModel, error: Exception) -> None:
        refusal = model.fail(error)
        # The only model's failure to start or to stay up is the server's, and ends it.
        if self.is_router or (self.is_ready and model.status == "loading"):
            log.error("%s", refusal, exc_info=None if isinstance(error, StartupError) else error)
        self._requested.discard(model)
        _refuse(model, refusal)

    def _on_left(self, model: ServedModel, status: ModelStatus) -> None:
        """`status` is the one that it goes back to, if it never came to be loaded."""
        del self._tasks[model]
        if model.status == "loading":
            model.status = status
        if model in self._resident:
            self._resident.remove(model)
            self._share_ram()
        self._advance(model)
        for each in self.models.values() if self.is_router else ():
            if each not in self._tasks and time.monotonic() - each.last_asked > _FORGET_SECONDS:
                each.forget()

    async def _dismiss(self, model: ServedModel) -> None:
        task = self._tasks.get(model)
        if task and model.status == "loading":
            task.cancel()
        model.status = "unloaded"
        self._notify()
        if task:
            await asyncio.wait([task])

    async def _make_room(self, newcomer: ServedModel, lacking: Lacking) -> int:
        """Evict until count and memory allow one more. Returns the RAM that the rest have mapped.

        `lacking` asks the newcomer's planner. It comes first, because it also finds out whether the
        model can be loaded at all.
        """
        most = self._settings.models_max

        def mapped() -> int:
            return sum(model.engine.served.mapped_bytes for model in self._resident)

        while self._resident:
            places = await lacking(mapped())
            holders = [it for it in self._resident if {RAM, *it.engine.served.devices} & {*places}]
            if holders:
                await self._evict(holders, newcomer, f"{' and '.join(places)} is too full")
                continue
            if most and len(self._resident) >= most:
                await self._evict(list(self._resident), newcomer, f"--models-max is {most}")
            break
        return mapped()

    async def _evict(self, models: list[ServedModel], newcomer: ServedModel, reason: str) -> None:
        """Returns when one of these has left: of the idle ones, the least recently used."""

        def is_decided() -> bool:
            return not (self._is_wanted(newcomer) and all(model.users for model in models))

        try:
            if not await self.until(is_decided, _PATIENCE):
                self._draining = min(models, key=lambda model: len(model.users))
                await self.until(is_decided)
            if not self._is_wanted(newcomer):
                raise _Unwanted
            idle = (model for model in models if not model.users)
            victim = min(idle, key=lambda model: (model.status == "loaded", model.last_used))
            if victim.status == "loaded":
                log.info("unloading %s, because %s", victim.name, reason)
                victim.status = "unloaded"
        finally:
            self._draining = None
            for model in models:
                self._advance(model)
        await self.until(lambda: victim not in self._resident)

    def _share_ram(self) -> None:
        sharing = [it for it in self._resident if it.kind == "text" and it.spec.shares_ram]
        for model in sharing if self.is_router else ():
            model.engine.share_ram(len(sharing))


def _refuse(model: ServedModel, error: RequestError) -> None:
    while model.waiting:
        model.waiting.pop().set_exception(error)
