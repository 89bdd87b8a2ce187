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
from slotwise.core.catalogue import Kind
from slotwise.core.errors import FieldError, RequestError
from slotwise.core.settings.flag import NO
from slotwise.protocols import limits
from slotwise.protocols.body import decode
from slotwise.protocols.errors import openai_error
from slotwise.protocols.writer import ErrorFormatter
from slotwise.web.access_log import record_of
from slotwise.web.replies import explain
from slotwise.web.served_model import ServedModel
from slotwise.web.state import AppState, loaded
from slotwise.web.threads import in_thread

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


def named_model(request: Request, name: str | None = None, kind: Kind = "text") -> ServedModel:
    """By this name, or else by the query's. A router's log and metrics then tell which it is."""
    registry = AppState.of(request).registry
    if not registry.is_ready:
        raise RequestError("Loading model", status=503)
    model = registry.find(name or request.query_params.get("model"), kind)
    record_of(request.scope).model = model.label
    return model


async def usable_model(request: Request, name: str | None, kind: Kind = "text") -> ServedModel:
    """With its vocabulary read. Its worker takes a lease."""
    model, settings = named_model(request, name, kind), AppState.of(request).settings
    asked = request.query_params.get("autoload", str(settings.models_autoload))
    if settings.is_router and model.status == "unloaded" and asked.lower() in NO:
        raise FieldError("model", f"{model.name} is not loaded; POST /models/load does that")
    await model.read()
    return model


async def described_model(request: Request) -> ServedModel:
    """The query's model. It is loaded if it never was, since only a worker knows its context."""
    model = named_model(request)
    if not model.engine.file or not model.is_read:
        await usable_model(request, None)
    if not model.engine.file:
        async with loaded(request, model):
            pass
    return model


def _model_of_body(kind: Kind) -> Any:
    async def dependency(request: Request, body: Body[Any]) -> ServedModel:
        return await usable_model(request, body.model, kind)

    return Depends(dependency)


# For a handler with a body. The kind only decides which model serves a request that names none.
ModelDep = Annotated[ServedModel, _model_of_body("text")]
EmbedderDep = Annotated[ServedModel, _model_of_body("embedding")]
RerankerDep = Annotated[ServedModel, _model_of_body("reranking")]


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
