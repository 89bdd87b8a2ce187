"""One HTTP connection: uvicorn's fast protocol, with the care for request heads that it lacks."""

import asyncio
import re

import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from slotwise.core.errors import RequestError
from slotwise.protocols import limits
from slotwise.protocols.errors import openai_error

# Java's HttpClient and `curl --http2` offer an upgrade, and the parser then skips their body.
_UPGRADE = re.compile(rb"\r\nupgrade:[^\r\n]*", re.IGNORECASE)
_ERROR = msgspec.json.encode(
    openai_error(RequestError(f"request headers: over {limits.HEAD_BYTES >> 10} KiB", status=431))
)
_TOO_LARGE = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\n"
    b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (len(_ERROR), _ERROR)
)


class Connection(HttpToolsProtocol):
    _head_bytes: int | None = 0  # None while a body is being read
    _head_tail = b""  # the blank line that ends a head may straddle two reads
    _head_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            seen = self._head_tail + data
            head, gap, body = seen.partition(b"\r\n\r\n")
            head = (head + gap)[len(self._head_tail) :]
            self._head_tail = b"" if gap else seen[-3:]
            self._head_bytes += len(head)
            if self._head_bytes > limits.HEAD_BYTES:
                self.transport.write(_TOO_LARGE)
                self.transport.close()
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

    def _await_head(self) -> None:
        if self._head_timer is None:
            self._head_timer = self.loop.call_later(self.timeout_keep_alive, self.shutdown)

    def _stop_waiting(self) -> None:
        if self._head_timer is not None:
            self._head_timer.cancel()
            self._head_timer = None
