"""Replies that are one JSON document."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from slotwise.core.errors import RequestError
from slotwise.web.access_log import RequestRecord

log = logging.getLogger("slotwise.requests")

_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "2"},
    503: {"retry-after": "2"},
}


class JsonResponse(Response):
    media_type = "application/json; charset=utf-8"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


class DeferredResponse(Response):
    """Made after its handler has returned, when the next large body may already be prepared."""

    def __init__(self, make: Callable[[], Awaitable[Response]]) -> None:
        self.background, self._make = None, make

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self._make()
        await response(scope, receive, send)


def refusal(error: RequestError, record: RequestRecord) -> Response:
    record.refuse(error)
    return JsonResponse(record.format_error(error), error.status, _HEADERS.get(error.status))


def explain(error: Exception, record: RequestRecord) -> RequestError:
    """What to tell the client of any exception. A bug's traceback goes to the log alone."""
    if isinstance(error, RequestError):
        return error
    log.error("%s failed", record.id, exc_info=error, extra={"fields": {"request_id": record.id}})
    return RequestError(f"internal error; the log has it under {record.id}", status=500)
