"""One worker process, as the web side sees it."""

import asyncio
import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping
from typing import Self

from slotwise.core import child
from slotwise.core.errors import StartupError
from slotwise.core.stats import Served
from slotwise.engine import messages as m

_LARGE_PAGES = "glibc.malloc.hugetlb=1"  # for the KV pool and its copies


def environment(inherited: Mapping[str, str]) -> dict[str, str]:
    """The user's own values win: of two tunables with one name, glibc takes the last."""
    tunables = ":".join(filter(None, [_LARGE_PAGES, inherited.get("GLIBC_TUNABLES")]))
    # numpy's idle threads would spin on the cores that llama.cpp needs.
    return {"OPENBLAS_NUM_THREADS": "1", **inherited, "GLIBC_TUNABLES": tunables}


class WorkerProcess(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(
        self, popen: subprocess.Popen[bytes], on_report: Callable[[m.WorkerReport], None]
    ) -> None:
        self._popen, self._on_report = popen, on_report
        self._reader: m.FrameReader[m.WorkerReport] = m.FrameReader(m.WorkerReport)
        self._cause: str | None = None
        self._served: Served | None = None
        self._loading_over = asyncio.Event()
        self.closed = asyncio.Event()
        self.last_report = time.monotonic()

    @classmethod
    async def start(cls, on_report: Callable[[m.WorkerReport], None]) -> Self:
        popen, ours = child.start("slotwise.engine.worker", env=environment(os.environ))
        process = cls(popen, on_report)
        await asyncio.get_running_loop().create_unix_connection(lambda: process, sock=ours)
        return process

    def send(self, *frames: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(b"".join(frames))

    def kill(self, cause: str | None = None) -> None:
        self._cause = self._cause or cause
        self._popen.kill()

    async def loaded(self) -> Served:
        await self._loading_over.wait()
        if self._served is None:
            raise StartupError(await self.ended())
        return self._served

    async def ended(self) -> str:
        """Wait for its end, and say what caused it."""
        await self.closed.wait()
        with contextlib.suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self._popen.wait, 5)
        self._popen.kill()
        await asyncio.to_thread(self._popen.communicate)
        status = self._popen.returncode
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
        self.last_report = time.monotonic()
        for report in self._reader.feed(data):
            if isinstance(report, m.Fatal):
                self._cause = report.cause
            elif isinstance(report, m.Loaded):
                self._served = report.served
                self._loading_over.set()
            else:
                self._on_report(report)

    def connection_lost(self, _: Exception | None) -> None:
        self.closed.set()
        self._loading_over.set()
