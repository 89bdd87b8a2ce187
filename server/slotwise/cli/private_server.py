"""A server for this process alone: a child that listens on a socket in an owner-only folder."""

import contextlib
import logging
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path

import httpx

from slotwise.core.errors import StartupError
from slotwise.core.settings import Settings


@contextlib.contextmanager
def private_server(settings: Settings, model_path: Path) -> Iterator[httpx.Client]:
    """A client of the server, once the model is loaded."""
    processes = multiprocessing.get_context("spawn")
    failure, report = processes.Pipe(duplex=False)
    with tempfile.TemporaryDirectory(prefix="slotwise-") as folder:
        socket = f"{folder}/server.sock"
        settings = settings.model_copy(update={"host": socket})
        child = processes.Process(target=_serve, args=(settings, model_path, report))
        child.start()
        report.close()
        transport = httpx.HTTPTransport(uds=socket)
        try:
            with httpx.Client(base_url="http://localhost", transport=transport) as http:
                while not _is_ready(http):
                    if failure.poll(0.05):
                        raise StartupError(_cause(failure))
                yield http
        finally:
            child.terminate()
            child.join()


def _is_ready(http: httpx.Client) -> bool:
    try:
        return http.get("/health").is_success
    except httpx.TransportError:
        return False


def _cause(failure: Connection) -> str:
    try:
        return str(failure.recv())
    except EOFError:
        return "the server ended while it loaded the model"


def _serve(settings: Settings, model_path: Path, report: Connection) -> None:
    os.setpgid(0, 0)  # Ctrl-C at the terminal stops a reply, not the server
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # and it may still warn there
    threading.Thread(
        target=_end_with_parent, args=[Path(settings.host).parent], daemon=True
    ).start()
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # standard output is for replies
    settings.start_logging()
    if not settings.verbose:
        logging.getLogger("slotwise").setLevel(logging.WARNING)

    from slotwise.web import server

    try:
        server.serve(settings, model_path)
    except StartupError as error:
        report.send(str(error))


def _end_with_parent(folder: Path) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    wait([parent.sentinel])
    shutil.rmtree(folder, ignore_errors=True)
    os.kill(os.getpid(), signal.SIGTERM)
