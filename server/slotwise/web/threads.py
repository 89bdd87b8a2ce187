"""Blocking work, kept off the event loop."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

from starlette.requests import ClientDisconnect, Request

from slotwise.core import effort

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


async def detached(function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """In a thread of its own that no exit waits for: a download may take hours."""
    outcome = Future[T]()
    outcome.set_running_or_notify_cancel()

    def work() -> None:
        try:
            outcome.set_result(function(*arguments))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True).start()
    return await asyncio.wrap_future(outcome)
