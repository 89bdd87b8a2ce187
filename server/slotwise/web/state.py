"""What all requests share."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar, TypeVarTuple

from starlette.requests import ClientDisconnect, Request

from slotwise.core import effort
from slotwise.core.settings import ServerSettings, Settings
from slotwise.engine.client import EngineClient
from slotwise.protocols.responses.store import ResponseStore
from slotwise.web.access import AccessPolicy
from slotwise.web.metrics import Metrics
from slotwise.web.preprocessor import Preprocessor

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_threads = ThreadPoolExecutor(4, thread_name_prefix="prepare")


async def in_thread(function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """Run blocking work where it cannot hold up the streams."""
    return await asyncio.get_running_loop().run_in_executor(_threads, function, *arguments)


async def for_client(request: Request, function: Callable[[], T]) -> T:
    """The same for work that is given up when its client leaves. The body must have been read."""
    unwanted = threading.Event()

    def work() -> T:
        with effort.until(unwanted):
            return function()

    async def watch() -> None:
        await request.receive()  # all that can still be received is the connection's end
        unwanted.set()

    watcher = asyncio.create_task(watch())
    try:
        return await in_thread(work)
    except effort.GivenUp:
        if unwanted.is_set():
            raise ClientDisconnect from None
        raise
    finally:
        watcher.cancel()


class ServedModel:
    """One model: its settings, its vocabulary and template in this process, and its worker."""

    preprocessor: Preprocessor  # once it is loaded

    def __init__(self, settings: Settings, path: Path) -> None:
        self.settings, self.path = settings, path
        self.engine = EngineClient(settings, path, self._read)
        self.is_loaded = False
        self.queued_tokens = 0  # in the prompts of running and waiting replies

    async def load(self) -> None:
        await self.engine.start()
        self.is_loaded = True

    async def _read(self) -> None:
        self.preprocessor = await in_thread(Preprocessor, self.settings, self.path)


class AppState:
    def __init__(self, settings: Settings, model_path: Path) -> None:
        self.settings: ServerSettings = settings
        self.model = ServedModel(settings, model_path)
        self.access = AccessPolicy(settings)
        self.metrics = Metrics(self.model.engine)
        self.responses = ResponseStore()
        self.body_bytes = 0  # of the requests in progress
        self.large_body_lock = asyncio.Lock()

    @staticmethod
    def of(request: Request) -> "AppState":
        state: AppState = request.app.state.slotwise
        return state
