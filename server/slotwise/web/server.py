"""The life of the web process: listen, load, serve, drain.

The first SIGINT, SIGTERM or SIGHUP stops intake, gives replies their grace period and saves the
cache. A second ends the process at once, unless it is SIGHUP: a closing terminal may send two.
"""

import asyncio
import gc
import logging
import os
import signal
import socket
import ssl
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import uvicorn
import uvloop

from slotwise.core.catalogue import Catalogue
from slotwise.core.errors import StartupError
from slotwise.core.settings import Settings
from slotwise.web import summary
from slotwise.web.app import create_app
from slotwise.web.connection import Connection, allow_connections
from slotwise.web.sockets import address, cannot_listen, listen
from slotwise.web.state import AppState

log = logging.getLogger("slotwise")

_LAST_WORDS_SECONDS = 1  # for replies that were cut short to say so
_RETRY_SECONDS = 60  # after a failed wake: a balancer that saw /health fail sends no request


def serve(
    settings: Settings, models: Path | Catalogue, sockets: Sequence[socket.socket] | None = None
) -> None:
    """Serve until a signal comes. Raises StartupError if an only model cannot load or stay up."""
    # While a thread renders a long history, streams wait this long for each turn with the GIL.
    sys.setswitchinterval(0.0005)
    allow_connections()
    uvloop.run(_run(settings, models, list(sockets or listen(settings))))


async def _run(settings: Settings, models: Path | Catalogue, sockets: list[socket.socket]) -> None:
    state = AppState(settings, models)
    server = _Server(_configure(state))
    for sock in sockets:
        try:
            sock.listen()
        except OSError as error:  # another server started on it while the model was fetched
            raise cannot_listen(address(sock), error) from None
    summary.warn_if_open(settings, sockets)
    signalled = asyncio.create_task(_first_signal(state).wait())
    serving = asyncio.create_task(server.serve(list(sockets)))
    watch = _route if state.registry.is_router else _load_and_watch
    running = asyncio.create_task(watch(state, sockets))
    try:
        tasks: list[asyncio.Task[Any]] = [signalled, serving, running]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        server.should_exit = True
        if running.done():
            raise StartupError(running.result())
        running.cancel()
        if state.registry.is_ready:
            await _drain(state, serving)
    finally:
        state.registry.kill()
        await asyncio.wait([serving], timeout=_LAST_WORDS_SECONDS)
        server.force_exit = True


async def _load_and_watch(state: AppState, sockets: Sequence[socket.socket]) -> str:
    """For an only model. Returns when it cannot start or stay up, with the cause."""
    registry, model = state.registry, state.registry.find(None)
    registry.load(model)
    await registry.until(lambda: model.status != "loading")
    if model.failure:
        return model.failure
    registry.is_ready = True
    gc.freeze()  # what was loaded stays: the collector need not walk it between two tokens
    summary.announce(state, sockets)
    while not await registry.until(lambda: model.status == "unloaded", _RETRY_SECONDS):
        if model.failure:
            registry.load(model)
    return model.failure or "it was unloaded"


async def _route(state: AppState, sockets: Sequence[socket.socket]) -> str:
    """For several models, none of which can end the server."""
    gc.freeze()
    summary.announce(state, sockets)
    for model in state.registry.models.values():
        if model.spec.load_on_startup:
            state.registry.load(model)
    return await asyncio.Future[str]()


async def _drain(state: AppState, serving: asyncio.Task[None]) -> None:
    grace = state.settings.shutdown_grace
    if pending := state.registry.pending:
        log.info("stopping: %d replies have %g s to finish; signal again to quit", pending, grace)
    await asyncio.wait([serving], timeout=grace)
    await state.registry.stop()
    log.info("stopped")


def _first_signal(state: AppState) -> asyncio.Event:
    signalled = asyncio.Event()

    def handle(number: int) -> None:
        if signalled.is_set():
            state.registry.kill()
            os._exit(128 + number)  # a normal exit would wait for threads that are tokenizing
        signalled.set()

    loop = asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, handle, number)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        loop.add_signal_handler(signal.SIGHUP, signalled.set)
    return signalled


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the engine has to outlast the last reply, so signals are handled above


def _configure(state: AppState) -> uvicorn.Config:
    key, certificate = state.settings.ssl_key_file, state.settings.ssl_cert_file
    if (key is None) != (certificate is None):
        raise StartupError("--ssl-key-file and --ssl-cert-file go together")
    config = uvicorn.Config(
        create_app(state),
        http=Connection,
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        # Longer than clients and proxies keep an idle connection, so they never reuse a dead one.
        timeout_keep_alive=min(state.settings.timeout, 120),
        ssl_keyfile=key,
        ssl_certfile=certificate,
    )
    try:
        config.load()
    except (OSError, ssl.SSLError) as error:
        raise StartupError(f"cannot use {certificate} with {key} for TLS: {error}") from None
    return config
