"""Replies that are one JSON document."""

import logging
from typing import Any

import msgspec
from starlette.responses import Response

from slotwise.core.errors import RequestError
from slotwise.protocols.exchange import Wording
from slotwise.web.journal import Entry

log = logging.getLogger("slotwise.requests")

_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "2"},
    503: {"retry-after": "2"},
}


class JsonReply(Response):
    media_type = "application/json; charset=utf-8"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


def refusal(error: RequestError, wording: Wording, entry: Entry) -> Response:
    entry.refuse(error)
    return JsonReply(wording(error), error.status, _HEADERS.get(error.status))


def explain(error: Exception, entry: Entry) -> RequestError:
    """What to tell the client of any exception. A bug's traceback goes to the log alone."""
    if isinstance(error, RequestError):
        return error
    log.error("%s failed", entry.id, exc_info=error, extra={"fields": {"request_id": entry.id}})
    return RequestError(f"internal error; the log has it under {entry.id}", status=500)
