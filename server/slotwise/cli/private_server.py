"""A server for this process alone: a child that listens on a socket in an owner-only folder."""

import contextlib
import logging
import os
import shutil
import signal
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import httpx

from slotwise.core import child
from slotwise.core.errors import StartupError
from slotwise.core.settings import Settings


@contextlib.contextmanager
def private_server(settings: Settings, model_path: Path) -> Iterator[httpx.Client]:
    """A client of the server, once the model is loaded."""
    with tempfile.TemporaryDirectory(prefix="slotwise-") as folder:
        address = f"{folder}/server.sock"
        http = httpx.Client(base_url="http://localhost", transport=httpx.HTTPTransport(uds=address))
        process, sock = child.start(__name__, stdout=2)  # standard output is for replies
        with process, http, Connection(sock.detach()) as connection:
            try:
                connection.send((settings.model_copy(update={"host": address}), model_path))
                while not _is_ready(http):
                    if connection.poll(0.05):
                        raise StartupError(_cause(connection))
                yield http
            finally:
                process.terminate()
                process.wait()


def _is_ready(http: httpx.Client) -> bool:
    try:
        return http.get("/health").is_success
    except httpx.TransportError:
        return False


def _cause(failure: Connection) -> str:
    try:
        return str(failure.recv())
    except (EOFError, ConnectionError):
        return "the server ended while it loaded the model"


def _serve() -> None:
    parent = Connection(child.attach(lambda: os.kill(os.getpid(), signal.SIGTERM)))
    settings, model_path = parent.recv()
    settings.start_logging()
    if not settings.verbose:
        logging.getLogger("slotwise").setLevel(logging.WARNING)

    from slotwise.web import server

    try:
        server.serve(settings, model_path)
    except StartupError as error:
        parent.send(str(error))
    finally:  # the parent may have been killed
        shutil.rmtree(Path(settings.host).parent, ignore_errors=True)


if __name__ == "__main__":
    _serve()
