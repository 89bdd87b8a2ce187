"""What every route works with."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TypeVar, TypeVarTuple

from slotwise.backend import heap
from slotwise.core.errors import RequestError
from slotwise.core.settings import Settings
from slotwise.engine.client import Engine
from slotwise.web.metrics import Metrics
from slotwise.web.model import Model

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_HEAVY_BODY = 1 << 20


class Service:
    def __init__(self, settings: Settings, model_path: Path) -> None:
        self.settings = settings
        self.engine = Engine(settings, model_path)
        self.metrics = Metrics()
        self.body_bytes = 0  # of the requests in progress
        self.queued_tokens = 0  # in their prompts
        self._model_path = model_path
        self._model: Model | None = None
        self._heavy_turn = asyncio.Lock()
        self._threads = ThreadPoolExecutor(4, thread_name_prefix="prepare")

    async def load(self) -> None:
        """The worker loads the weights while this process loads the vocabulary."""
        reading = self.in_thread(Model, self.settings, self._model_path)
        _, model = await asyncio.gather(self.engine.start(), reading)
        self.metrics.watch(self.engine)
        self._model = model

    @property
    def model(self) -> Model:
        self.require_loaded()
        assert self._model is not None
        return self._model

    def require_loaded(self) -> None:
        if self._model is None:
            raise RequestError("Loading model", status=503)

    @asynccontextmanager
    async def turn_for(self, body_bytes: int) -> AsyncIterator[None]:
        """Megabytes of text take hundreds to tokenize, so such bodies are prepared one by one."""
        if body_bytes < _HEAVY_BODY:
            yield
            return
        async with self._heavy_turn:
            try:
                yield
            finally:
                await self.in_thread(heap.release)

    async def in_thread(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Run blocking work where it cannot hold up the streams."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)
