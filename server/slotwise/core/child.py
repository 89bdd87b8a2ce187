"""The one way to start a child process: a module of ours, with a socket to its parent.

A child ends with its parent, however that ends, and never gets the terminal's Ctrl-C.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any


class Died(Exception):
    """A child ended without an answer. The message is its exit status."""


def start(module: str, **options: Any) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Run a module that calls `attach`. The options are Popen's."""
    ours, theirs = socket.socketpair()
    with theirs:
        # -P: a folder named like a module must not be imported from where the user stands.
        command = [sys.executable, "-P", "-m", module, str(theirs.fileno())]
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], process_group=0, **options
        )
    return process, ours


def attach(on_orphaned: Callable[[], object] = lambda: os._exit(1)) -> int:
    """In the child: returns the socket's descriptor."""

    def watch_parent() -> None:
        os.read(sys.stdin.fileno(), 1)  # nothing is ever written, so this waits for the pipe's end
        on_orphaned()

    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # it may still write to the terminal
    threading.Thread(target=watch_parent, daemon=True).start()
    return int(sys.argv[1])


def call(module: str, *arguments: object) -> Any:
    """Run a module that calls `answer`, and return or raise what its function does."""
    process, sock = start(module, stdout=2)
    with process, Connection(sock.detach()) as connection:
        try:
            connection.send(arguments)
            result = connection.recv()
        except (EOFError, ConnectionError):
            raise Died(process.wait()) from None
    if isinstance(result, Exception):
        raise result
    return result


def answer(function: Callable[..., object]) -> None:
    """In the child. Without its parent the function is unwound, so that it can tidy up."""

    def give_up() -> None:
        os.kill(os.getpid(), signal.SIGTERM)
        signal.alarm(3)  # in case native code does not return

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with Connection(attach(give_up)) as parent:
        try:
            result = function(*parent.recv())
        except Exception as error:
            result = error
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the parent lets go once it has the result
        parent.send(result)
