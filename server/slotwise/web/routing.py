"""The router that all routes use, and the dependencies that their handlers can ask for.

A handler refuses by raising RequestError. Bodies and replies go through msgspec, not pydantic.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import cache
from typing import Annotated, Any, TypeVar, get_type_hints

from fastapi import APIRouter, Depends, Request, Response
from starlette.requests import ClientDisconnect

from slotwise.backend import library
from slotwise.core.errors import RequestError
from slotwise.protocols import limits
from slotwise.protocols.body import decode
from slotwise.protocols.errors import openai_error
from slotwise.protocols.writer import ErrorFormatter
from slotwise.web.access_log import record_of
from slotwise.web.replies import explain
from slotwise.web.state import AppState, ServedModel, in_thread

T = TypeVar("T")
Handler = Callable[..., Awaitable[Response]]

_SMALL_BODY = 1 << 16  # decoded in less time than it takes to reach a thread and come back
_LARGE_BODY = 1 << 20


class Router(APIRouter):
    """Routes with one error shape. Unless they are public, the access policy guards them."""

    def __init__(
        self, format_error: ErrorFormatter = openai_error, *, public: bool = False
    ) -> None:
        super().__init__(dependencies=[Depends(self._around_request)])
        self._format_error, self._public = format_error, public

    def on(self, method: str, path: str, *aliases: str) -> Callable[[Handler], Handler]:
        """`path` is the one in the docs and the metrics. Whatever answers GET answers HEAD."""
        methods = [method, "HEAD"] if method == "GET" else [method]

        def add(handler: Handler) -> Handler:
            security: list[Any] = [] if self._public else [{"key": []}, {}]
            extra, summary = {"security": security}, handler.__doc__
            documented = self.api_route(
                path, methods=[method], name=path, summary=summary, openapi_extra=extra
            )
            documented(handler)
            for each in (path, *aliases) if method == "GET" else aliases:
                self.api_route(each, methods=methods, name=path, include_in_schema=False)(handler)
            return handler

        return add

    async def _around_request(self, request: Request) -> AsyncIterator[None]:
        state, record = AppState.of(request), record_of(request.scope)
        record.route, record.format_error = request.scope["route"].name, self._format_error
        try:
            if not self._public:
                record.owner = state.access.authorize(request.headers)
            yield
        except ClientDisconnect:
            record.outcome = "cancelled"
            raise RequestError("the client has left", status=499) from None
        except Exception as error:
            raise explain(error, record) from None
        finally:
            state.body_bytes -= record.body_bytes


async def _loaded_model(request: Request) -> ServedModel:
    model = AppState.of(request).model
    if not model.is_loaded:
        raise RequestError("Loading model", status=503)
    if request.method == "POST" and model.engine.is_outdated:  # even to count tokens
        await model.engine.wake()
    return model


ModelDep = Annotated[ServedModel, Depends(_loaded_model)]


@cache
def body_type(handler: Handler) -> Any:
    """The T of the handler's `body: Body[T]`, or None."""
    return get_type_hints(handler).get("body")


async def _decoded_body(request: Request) -> AsyncIterator[Any]:
    raw, shape = await _read(request), body_type(request.scope["endpoint"])
    if len(raw) < _SMALL_BODY:
        yield decode(raw or b"{}", shape)
    elif len(raw) < _LARGE_BODY:
        yield await in_thread(decode, raw, shape)
    else:  # megabytes of text take hundreds to tokenize, so such bodies are prepared one by one
        async with AppState.of(request).large_body_lock:
            try:
                yield await in_thread(decode, raw, shape)
            finally:
                await in_thread(library.release_heap)


Body = Annotated[T, Depends(_decoded_body, scope="function")]


async def _read(request: Request) -> bytes:
    """What is made from a body lives as long as its request, so it counts for that long."""
    state, record = AppState.of(request), record_of(request.scope)
    announced = int(request.headers.get("content-length", 0))
    stream, chunks = request.stream(), list[bytes]()
    while max(announced, record.body_bytes) <= limits.BODY_BYTES:
        if record.body_bytes > _SMALL_BODY and state.body_bytes > limits.BODIES_BYTES:
            raise RequestError("too many large requests at once", status=503)
        try:
            async with asyncio.timeout(state.settings.timeout):
                chunk = await anext(stream, b"")
        except TimeoutError:
            raise RequestError("request body: it stopped arriving", status=408) from None
        if not chunk:
            return b"".join(chunks)
        chunks.append(chunk)
        record.body_bytes += len(chunk)
        state.body_bytes += len(chunk)
    raise RequestError(f"request body: over {limits.BODY_BYTES >> 20} MiB", status=413)
