"""A route, and what happens around every handler: the body is read, and errors are worded."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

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


class Dispatcher:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._held_bytes = 0

    def endpoint(self, route: Route) -> Callable[[Request], Awaitable[Response]]:
        async def respond(request: Request) -> Response:
            entry = entry_of(request.scope)
            entry.route = route.paths[0]
            try:
                reply = await self._handle(route, request, entry)
                return reply if isinstance(reply, Response) else JsonReply(reply)
            except ClientDisconnect:
                entry.outcome = "cancelled"
                return Response(status_code=499)
            except Exception as error:
                return refusal(explain(error, entry), route.wording, entry)

        return respond

    async def _handle(self, route: Route, request: Request, entry: Entry) -> Any:
        service = self._service
        if not route.public:
            service.require_loaded()
        if route.body is None:
            return await route.handler(Call(service, request, None, entry, route.wording))
        async with self._read(request) as raw:
            if len(raw) < _SMALL_BODY:
                body: Any = decode(raw or b"{}", route.body)
            else:
                body = await service.in_thread(decode, raw, route.body)
            return await route.handler(Call(service, request, body, entry, route.wording))

    @asynccontextmanager
    async def _read(self, request: Request) -> AsyncIterator[bytes]:
        """The body, which counts against the total of all bodies until the block ends."""
        too_large = RequestError(f"request body: over {limits.BODY_BYTES >> 20} MiB", status=413)
        if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
            raise too_large
        chunks: list[bytes] = []
        size = 0
        try:
            stream = request.stream()
            while chunk := await self._next_chunk(stream):
                chunks.append(chunk)
                size += len(chunk)
                self._held_bytes += len(chunk)
                if size > limits.BODY_BYTES:
                    raise too_large
                if self._held_bytes > limits.BODIES_BYTES and size > _SMALL_BODY:
                    raise RequestError("too many large requests at once", status=503)
            body = b"".join(chunks)
            chunks.clear()
            yield body
        finally:
            self._held_bytes -= size

    async def _next_chunk(self, stream: AsyncIterator[bytes]) -> bytes:
        try:
            async with asyncio.timeout(self._service.settings.timeout):
                return await anext(stream, b"")
        except TimeoutError:
            raise RequestError("request body: it stopped arriving", status=408) from None
