"""What all requests share."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from cachetools import LRUCache
from starlette.requests import ClientDisconnect, Request

from slotwise.core.catalogue import Catalogue
from slotwise.core.images import Size
from slotwise.core.settings import ServerSettings, Settings
from slotwise.protocols.responses.store import ResponseStore
from slotwise.web.access import AccessPolicy
from slotwise.web.metrics import Metrics
from slotwise.web.registry import Registry
from slotwise.web.served_model import Lease, ServedModel


class AppState:
    def __init__(self, settings: Settings, models: Path | Catalogue) -> None:
        self.settings: ServerSettings = settings
        self.registry = Registry(settings, models)
        self.access = AccessPolicy(settings)
        self.metrics = Metrics(self.registry)
        self.responses = ResponseStore()
        self.image_sizes = LRUCache[tuple[str, bytes], Size](4096)  # by owner and digest
        self.body_bytes = 0  # of the requests in progress
        self.large_body_lock = asyncio.Lock()

    @staticmethod
    def of(request: Request) -> "AppState":
        state: AppState = request.app.state.slotwise
        return state


@asynccontextmanager
async def loaded(request: Request, model: ServedModel) -> AsyncIterator[None]:
    """The model's worker runs, and is not evicted, for the length of the block."""
    with AppState.of(request).registry.lease(model) as lease:
        await granted(request, lease)
        yield


async def granted(request: Request, lease: Lease, seconds: float | None = None) -> bool:
    """False if the time runs out. Raises if the client leaves or the model cannot be loaded."""

    async def hang_up() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    if not lease.done():
        watcher = asyncio.create_task(hang_up())
        both: set[asyncio.Future[Any]] = {lease, watcher}
        try:
            await asyncio.wait(both, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            if watcher.done():
                raise ClientDisconnect
        finally:
            watcher.cancel()
    if lease.done():
        lease.result()
    return lease.done()
