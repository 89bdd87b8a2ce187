"""A route, and what happens around every handler: the body is read, and errors are worded."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from slotwise.core.errors import RequestError
from slotwise.protocols import limits
from slotwise.protocols.body import decode
from slotwise.protocols.exchange import Wording
from slotwise.protocols.openai.errors import word
from slotwise.web.journal import Entry, entry_of
from slotwise.web.replies import JsonReply, explain, refusal
from slotwise.web.service import Service

Body = TypeVar("Body")

_SMALL_BODY = 1 << 16  # decoded in less time than it takes to reach a thread and come back


@dataclass(frozen=True, slots=True)
class Call(Generic[Body]):
    service: Service
    request: Request
    body: Body
    entry: Entry
    wording: Wording


# Returns a Response, or a value to send as JSON. Refuses by raising RequestError.
Handler = Callable[[Call[Any]], Awaitable[Any]]


@dataclass(frozen=True)
class Route:
    method: str
    paths: tuple[str, ...]  # the first is the one in the docs and the metrics
    summary: str
    handler: Handler
    body: type | None = None
    wording: Wording = word
    public: bool = False  # needs neither a key nor a loaded model


class Endpoint:
    """A route as an ASGI application. It keeps nothing between requests."""

    def __init__(self, service: Service, route: Route) -> None:
        self._service = service
        self._route = route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        entry = entry_of(scope)
        try:
            reply = await self._reply(Request(scope, receive), entry)
            await reply(scope, receive, send)
        except ClientDisconnect:
            entry.outcome = "cancelled"
        finally:
            self._service.body_bytes -= entry.body_bytes

    async def _reply(self, request: Request, entry: Entry) -> Response:
        service, route = self._service, self._route
        try:
            if not route.public:
                service.require_loaded()
            raw = await self._read(request, entry) if route.body else b""
            async with service.turn_for(len(raw)):
                body = await self._decode(raw, route.body) if route.body else None
                reply = await route.handler(Call(service, request, body, entry, route.wording))
            return reply if isinstance(reply, Response) else JsonReply(reply)
        except ClientDisconnect:
            raise
        except Exception as error:
            return refusal(explain(error, entry), route.wording, entry)

    async def _decode(self, raw: bytes, shape: type) -> Any:
        if len(raw) < _SMALL_BODY:
            return decode(raw or b"{}", shape)
        return await self._service.in_thread(decode, raw, shape)

    async def _read(self, request: Request, entry: Entry) -> bytes:
        """What is made from a body lives as long as its request, so it counts for that long."""
        service, stream = self._service, request.stream()
        announced = int(request.headers.get("content-length", 0))
        chunks: list[bytes] = []
        while max(announced, entry.body_bytes) <= limits.BODY_BYTES:
            if entry.body_bytes > _SMALL_BODY and service.body_bytes > limits.BODIES_BYTES:
                raise RequestError("too many large requests at once", status=503)
            if not (chunk := await self._next_chunk(stream)):
                return b"".join(chunks)
            chunks.append(chunk)
            entry.body_bytes += len(chunk)
            service.body_bytes += len(chunk)
        raise RequestError(f"request body: over {limits.BODY_BYTES >> 20} MiB", status=413)

    async def _next_chunk(self, stream: AsyncIterator[bytes]) -> bytes:
        try:
            async with asyncio.timeout(self._service.settings.timeout):
                return await anext(stream, b"")
        except TimeoutError:
            raise RequestError("request body: it stopped arriving", status=408) from None
