"""Runs native code that cannot be interrupted, in a process with limits on its time and memory.

A sandbox is a fork of another, so it starts in milliseconds and holds all that the other does. The
first is started afresh and runs no client's input: the server itself has threads, and cannot fork.
Each ends when its connection closes. This guards against cost and crashes, not against exploits.
"""

import importlib
import os
import resource
import select
import signal
import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import Any, TypeVar, TypeVarTuple

import psutil

from slotwise.core import child, effort

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

MEMORY = 512 << 20  # bytes that a sandbox may add to what it was forked with

_CHECK_MILLISECONDS = 50
_LIGHT_SECONDS = 0.2  # a longer call may leave much memory behind


class Exhausted(Exception):
    """A call ran out of time, memory or stack, and that ended its sandbox."""


class Sandbox:
    def __init__(self, sock: socket.socket, pid: int) -> None:
        self._connection, self._pid = Connection(sock.detach()), pid
        self.close = weakref.finalize(self, self._connection.close)
        self._answer = select.poll()  # the connection's own poll takes longer than most calls
        self._answer.register(self._connection, select.POLLIN)

    @property
    def has_ended(self) -> bool:
        return bool(self._answer.poll(0))

    def fork(self, module: str = "") -> "Sandbox":
        """`module` is imported first, for all forks."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._connection.send(module)
            send_handle(self._connection, theirs.fileno(), self._pid)
            return Sandbox(ours, self._connection.recv())

    def call(self, seconds: float, function: Callable[[*Arguments], T], *given: *Arguments) -> T:
        """Returns or raises what the function does, if it takes less CPU time than `seconds`."""
        seconds = max(seconds, 0.001)  # 0 would be no limit
        try:
            self._connection.send((seconds, function, given))
            while not self._answer.poll(_CHECK_MILLISECONDS):
                effort.check()
            result, used = self._connection.recv()
        except (EOFError, OSError):
            effort.charge(seconds)
            raise Exhausted from None
        except effort.GivenUp:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
            raise
        effort.charge(used)
        if isinstance(result, Exception):
            raise result
        return result  # type: ignore[no-any-return]


class Origin:
    """A sandbox that is only forked. It is made at first need, and again if it has been killed."""

    def __init__(self, make: Callable[[], Sandbox]) -> None:
        self._make = make
        self._sandbox: Sandbox | None = None
        self._lock = threading.Lock()

    def fork(self, module: str = "") -> Sandbox:
        with self._lock:
            if self._sandbox:
                with suppress(EOFError, OSError):
                    return self._sandbox.fork(module)
            self._sandbox = self._make()
            return self._sandbox.fork(module)


def _start() -> Sandbox:
    # numpy's threads would not survive a fork, and large pages would make each one costly.
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "GLIBC_TUNABLES": ""}
    process, sock = child.start(__name__, env=environment, stdout=2)
    threading.Thread(target=process.wait, name="sandbox", daemon=True).start()
    return Sandbox(sock, process.pid)


new = Origin(_start).fork
_idle: list[Sandbox] = []


def call(seconds: float, function: Callable[[*Arguments], T], *given: *Arguments) -> T:
    """For a function that keeps no state, so that a sandbox can be used again."""
    sandbox = None
    with suppress(IndexError):
        sandbox = _idle.pop()
    if not sandbox or sandbox.has_ended:
        sandbox = new(function.__module__)
    before = effort.spent()
    result = sandbox.call(seconds, function, *given)
    if effort.spent() - before < _LIGHT_SECONDS:
        _idle.append(sandbox)
    return result


def _serve(connection: Connection) -> None:
    while True:
        message = connection.recv()
        if not isinstance(message, str):  # a call, and not a fork
            connection.send(_run(*message))
            continue
        if message:
            importlib.import_module(message)
        descriptor = recv_handle(connection)
        if pid := os.fork():
            os.close(descriptor)
            connection.send(pid)
        else:
            connection.close()
            connection = Connection(descriptor)
            _confine()


def _confine() -> None:
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)  # a library's last words may quote the client's text
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _, hard = resource.getrlimit(resource.RLIMIT_AS)
    with suppress(ValueError):  # the system's own limit is lower
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MEMORY, hard))


def _run(seconds: float, function: Any, given: Any) -> tuple[Any, float]:
    started = time.thread_time()
    signal.setitimer(signal.ITIMER_PROF, seconds)  # with no handler, it ends even native code
    try:
        result = function(*given)
    except MemoryError:
        os._exit(1)
    except Exception as error:
        result = error
    signal.setitimer(signal.ITIMER_PROF, 0)
    return result, time.thread_time() - started


if __name__ == "__main__":
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # forks are not waited for
    try:
        _serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        os._exit(0)
