"""The outermost middleware: an id, a log line and a count for every request.

It logs sizes, times and outcomes. Prompts, replies and keys never reach it, nor does the message
of a 400, which may quote them.
"""

import logging
import re
import secrets
import time
from collections.abc import Awaitable
from dataclasses import dataclass, field

from msgspec import structs
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from slotwise.core import logs
from slotwise.core.errors import ContextOverflow, RequestError
from slotwise.core.events import Usage
from slotwise.protocols.errors import openai_error
from slotwise.protocols.reports import timings
from slotwise.protocols.writer import ErrorFormatter
from slotwise.web.metrics import Metrics

log = logging.getLogger("slotwise.requests")

_PLAIN_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)


@dataclass(slots=True)
class RequestRecord:
    """What is known of one request. It travels in the ASGI scope."""

    id: str
    start: float = field(default_factory=time.monotonic)
    route: str = "other"  # a route's own path: clients must not choose a metric's labels
    status: int = 499  # the client left before any reply
    outcome: str | None = None  # where the status does not tell it
    why: dict[str, str] = field(default_factory=dict)  # what the log may say of a refusal
    body_bytes: int = 0
    format_error: ErrorFormatter = openai_error
    usage: Usage | None = None
    finish_reason: str = ""
    model: str = ""  # where there are several
    owner: str = ""  # a digest of the API key

    def refuse(self, error: RequestError) -> None:
        self.outcome = self.outcome or ("error" if error.status in (500, 507) else "refused")
        self.why = _why(error)


def record_of(scope: Scope) -> RequestRecord:
    record: RequestRecord = scope["slotwise.record"]
    return record


class AccessLog:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get("x-request-id", "")
        record = RequestRecord(given if _PLAIN_ID.fullmatch(given) else secrets.token_hex(6))
        scope["slotwise.record"] = record
        id_header = b"x-request-id", record.id.encode()

        # Not a coroutine itself: it is on the path of every token.
        def sending(message: Message) -> Awaitable[None]:
            if "status" in message:
                record.status = message["status"]
                message["headers"] = [*message.get("headers", ()), id_header]
            return send(message)

        try:
            await self._app(scope, receive, sending)
        finally:
            self._log(record, scope["method"], scope["raw_path"])

    def _log(self, record: RequestRecord, method: str, path: bytes) -> None:
        outcome = record.outcome or ("ok" if record.status < 400 else "refused")
        self._metrics.count(record.model, record.route, outcome)
        # Health checks and scrapes would drown everything else.
        polled = method in ("GET", "HEAD") and record.status in (200, 304, 503)
        level = logging.DEBUG if polled else logging.INFO
        if not log.isEnabledFor(level):
            return
        seconds = time.monotonic() - record.start
        shown = repr(path[:200])[2:-1]
        fields = {
            "request_id": record.id,
            "method": method,
            "path": shown,
            "status": record.status,
            "outcome": outcome,
            "seconds": round(seconds, 4),
        }
        line = f"{record.id} {method} {shown} {record.status} {outcome} in {seconds:.2f} s"
        if record.why:
            fields |= record.why
            line += f" ({'; '.join(record.why.values())})"
        if record.usage:
            fields |= structs.asdict(record.usage) | {"finish_reason": record.finish_reason}
            line += f": {_describe(record.usage)}, {record.finish_reason}"
        with logs.about(record.model):
            log.log(level, "%s", line, extra={"fields": fields})


def _why(error: RequestError) -> dict[str, str]:
    why = {"param": error.param[:200]} if error.param else {}
    if isinstance(error, ContextOverflow):
        why["reason"] = f"the prompt has {error.n_prompt_tokens} tokens, the context {error.n_ctx}"
    elif error.status != 400:
        why["reason"] = error.message[:400]
    return why


def _describe(usage: Usage) -> str:
    speed = timings(usage)
    drafts = ""
    if usage.draft_tokens:
        drafts = f", {usage.draft_accepted} of {usage.draft_tokens} drafts"
    return (
        f"prompt {usage.prompt_tokens} ({usage.cached_tokens} cached, "
        f"{speed['prompt_per_second']:.0f}/s), "
        f"reply {usage.completion_tokens} ({speed['predicted_per_second']:.1f}/s{drafts})"
    )
