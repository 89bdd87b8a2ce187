"""Replies that are one JSON document."""

import logging
from typing import Any

import msgspec
from starlette.responses import Response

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


def refusal(error: RequestError, record: RequestRecord) -> Response:
    record.refuse(error)
    return JsonResponse(record.format_error(error), error.status, _HEADERS.get(error.status))


def explain(error: Exception, record: RequestRecord) -> RequestError:
    """What to tell the client of any exception. A bug's traceback goes to the log alone."""
    if isinstance(error, RequestError):
        return error
    log.error("%s failed", record.id, exc_info=error, extra={"fields": {"request_id": record.id}})
    return RequestError(f"internal error; the log has it under {record.id}", status=500)
