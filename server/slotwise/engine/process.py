"""One worker process, as the web side sees it."""

import asyncio
import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, Self, TypeVar

from slotwise.core import child
from slotwise.core.errors import StartupError
from slotwise.engine import messages as m

T = TypeVar("T", m.Planned, m.Loaded)

_LARGE_PAGES = "glibc.malloc.hugetlb=1"  # for the KV pool and its copies
_SPINS = 2**17  # for each level of --poll, as in ggml's own threads


def environment(inherited: Mapping[str, str], poll: int | None = None) -> dict[str, str]:
    """The user's own values win: of two tunables with one name, glibc takes the last."""
    tunables = ":".join(filter(None, [_LARGE_PAGES, inherited.get("GLIBC_TUNABLES")]))
    # Built with OpenMP, ggml leaves polling to its runtime, which reads this as it is loaded.
    spins = {} if poll is None else {"GOMP_SPINCOUNT": str(poll * _SPINS)}
    # numpy's idle threads would spin on the cores that llama.cpp needs.
    return {"OPENBLAS_NUM_THREADS": "1", **inherited, "GLIBC_TUNABLES": tunables, **spins}


class WorkerProcess(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(
        self, popen: subprocess.Popen[bytes], on_report: Callable[[m.WorkerReport], None]
    ) -> None:
        self._popen, self._on_report = popen, on_report
        self._reader: m.FrameReader[m.WorkerReport] = m.FrameReader(m.WorkerReport)
        self._cause: str | None = None
        self._answers: asyncio.Queue[m.Planned | m.Loaded | None] = asyncio.Queue()
        self.closed = asyncio.Event()
        self.last_report = time.monotonic()

    @classmethod
    async def start(cls, on_report: Callable[[m.WorkerReport], None], poll: int | None) -> Self:
        popen, ours = child.start("slotwise.engine.worker", env=environment(os.environ, poll))
        process = cls(popen, on_report)
        await asyncio.get_running_loop().create_unix_connection(lambda: process, sock=ours)
        return process

    def send(self, *frames: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(b"".join(frames))

    def kill(self, cause: str | None = None) -> None:
        self._cause = self._cause or cause
        self._popen.kill()

    def ask(self, order: m.PlanMemory | m.Load, kind: type[T]) -> Coroutine[Any, Any, T]:
        """The order leaves at once. Awaiting raises StartupError if the worker ends instead."""

        async def answer() -> T:
            if isinstance(report := await self._answers.get(), kind):
                return report
            raise StartupError(await self.ended())

        self.send(m.frame(order))
        return answer()

    async def ended(self) -> str:
        """Wait for its end, and say what caused it."""
        await self.closed.wait()
        with contextlib.suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self._popen.wait, 5)
        self._popen.kill()
        await asyncio.to_thread(self._popen.wait)
        assert self._popen.stdin is not None
        self._popen.stdin.close()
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
            elif isinstance(report, m.Planned | m.Loaded):
                self._answers.put_nowait(report)
            else:
                self._on_report(report)

    def connection_lost(self, _: Exception | None) -> None:
        self.closed.set()
        self._answers.put_nowait(None)
