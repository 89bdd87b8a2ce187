"""One worker process, as the web side sees it."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from typing import Self

import msgspec

from slotwise.engine import messages as m

_LARGE_PAGES = "glibc.malloc.hugetlb=1"  # for the KV pool and its copies


def environment(inherited: Mapping[str, str]) -> dict[str, str]:
    """The user's own values win: of two tunables with one name, glibc takes the last."""
    tunables = ":".join(filter(None, [_LARGE_PAGES, inherited.get("GLIBC_TUNABLES")]))
    # numpy's idle threads would spin on the cores that llama.cpp needs.
    return {"OPENBLAS_NUM_THREADS": "1", **inherited, "GLIBC_TUNABLES": tunables}


class Process(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self, child: subprocess.Popen[bytes], hear: Callable[[m.Report], None]) -> None:
        self._child, self._hear = child, hear
        self._reader: m.Reader[m.Report] = m.Reader(msgspec.msgpack.Decoder(m.Report))
        self._cause: str | None = None
        self.closed = asyncio.Event()
        self.heard = time.monotonic()

    @classmethod
    async def start(cls, hear: Callable[[m.Report], None]) -> Self:
        ours, theirs = socket.socketpair()
        with theirs:
            # -P: a folder named like a module must not be imported from where the user stands.
            command = [sys.executable, "-P", "-m", "slotwise.engine.worker"]
            child = subprocess.Popen(
                [*command, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,  # out of the way of Ctrl-C
                env=environment(os.environ),
            )
        process = cls(child, hear)
        await asyncio.get_running_loop().create_unix_connection(lambda: process, sock=ours)
        return process

    def send(self, *frames: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(b"".join(frames))

    def kill(self, cause: str | None = None) -> None:
        self._cause = self._cause or cause
        self._child.kill()

    async def ended(self) -> str:
        """Wait for its end, and say what caused it."""
        await self.closed.wait()
        with contextlib.suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self._child.wait, 5)
        self._child.kill()
        status = await asyncio.to_thread(self._child.wait)
        if self._cause:
            return self._cause
        if status == -signal.SIGKILL:
            return "the worker was killed (SIGKILL), which often means that memory ran out"
        if status < 0:
            return f"the worker died of {signal.Signals(-status).name}"
        return f"the worker exited with status {status}"

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        self.heard = time.monotonic()
        for report in self._reader.feed(data):
            if isinstance(report, m.Fatal):
                self._cause = report.cause
            else:
                self._hear(report)

    def connection_lost(self, _: Exception | None) -> None:
        self.closed.set()
