"""One HTTP connection: uvicorn's fast protocol, with the limits that it lacks."""

import asyncio
import logging
import re
import resource
from http import HTTPStatus

import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from slotwise.core.errors import RequestError
from slotwise.protocols import limits
from slotwise.protocols.errors import openai_error

log = logging.getLogger("slotwise")

_OWN_FILES = 64  # descriptors for the log, the worker, imports and the like
_REFUSED_FILES = 32  # for connections that stay open until their refusal has been read

# Java's HttpClient and `curl --http2` offer an upgrade, and the parser then skips their body.
_UPGRADE = re.compile(rb"\r\nupgrade:[^\r\n]*", re.IGNORECASE)


def allow_connections() -> None:
    """The usual soft limit of 1,024 open files is less than a full queue needs."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = max(soft, min(hard, 10_240))  # the most that macOS grants
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    if (most := files - _OWN_FILES - _REFUSED_FILES) < limits.QUEUE:
        log.warning("only %d clients can be connected at once: raise `ulimit -Hn`", most)


class Connection(HttpToolsProtocol):
    _head_bytes: int | None = 0  # None while a body is being read
    _head_tail = b""  # the blank line that ends a head may straddle two reads
    _refused = False
    _head_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_head()
        if self._spare_files() < _REFUSED_FILES:
            self._refuse(RequestError("too many connections", status=429))

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._refused:
            return
        if self._head_bytes is not None:
            seen = self._head_tail + data
            head, gap, body = seen.partition(b"\r\n\r\n")
            head = (head + gap)[len(self._head_tail) :]
            self._head_tail = b"" if gap else seen[-3:]
            self._head_bytes += len(head)
            if self._head_bytes > limits.HEAD_BYTES:
                message = f"request headers: over {limits.HEAD_BYTES >> 10} KiB"
                self._refuse(RequestError(message, status=431))
                return
            self._await_head()
            data = _UPGRADE.sub(b"", head) + body
        super().data_received(data)

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        self._stop_waiting()
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()

    def _spare_files(self) -> int:
        return resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _OWN_FILES - len(self.connections)

    def _refuse(self, error: RequestError) -> None:
        self._refused, body = True, msgspec.json.encode(openai_error(error))
        head = (
            f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\n"
            "connection: close\r\nretry-after: 2\r\n"
            f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        )
        self.transport.write(head.encode() + body)
        if self._spare_files() > 0:  # closing at once would reset a client that is still sending
            self.loop.call_later(1, self.transport.close)
        else:
            self.transport.close()

    def _await_head(self) -> None:
        if self._head_timer is None:
            self._head_timer = self.loop.call_later(self.timeout_keep_alive, self.shutdown)

    def _stop_waiting(self) -> None:
        if self._head_timer is not None:
            self._head_timer.cancel()
            self._head_timer = None
