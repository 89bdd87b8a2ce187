"""The outermost middleware: an id, a log line and a count for every request.

It logs sizes, times and outcomes. Prompts, replies and keys never reach it, nor do the messages
of refusals, which may quote them.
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

from slotwise.core.errors import RequestError
from slotwise.core.events import Usage
from slotwise.protocols.reports import timings
from slotwise.web.metrics import Metrics

log = logging.getLogger("slotwise.requests")

_PLAIN_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)


@dataclass(slots=True)
class Entry:
    """What is known of one request. It travels in the ASGI scope."""

    id: str
    start: float = field(default_factory=time.monotonic)
    route: str = "other"  # a path from the route table: clients must not choose a metric's labels
    status: int = 499  # the client left before any reply
    outcome: str | None = None  # where the status does not tell it
    param: str | None = None
    body_bytes: int = 0
    usage: Usage | None = None
    reasons: str = ""
    owner: str = ""  # a digest of the API key
    headers: list[tuple[bytes, bytes]] = field(default_factory=list)  # added to the response

    def refuse(self, error: RequestError) -> None:
        self.outcome = self.outcome or ("error" if error.status in (500, 507) else "refused")
        self.param = error.param


def entry_of(scope: Scope) -> Entry:
    entry: Entry = scope["slotwise.entry"]
    return entry


class Journal:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get("x-request-id", "")
        entry = Entry(given if _PLAIN_ID.fullmatch(given) else secrets.token_hex(6))
        entry.headers.append((b"x-request-id", entry.id.encode()))
        scope["slotwise.entry"] = entry

        # Not a coroutine itself: it is on the path of every token.
        def sending(message: Message) -> Awaitable[None]:
            if "status" in message:
                entry.status = message["status"]
                message["headers"] = [*message.get("headers", ()), *entry.headers]
            return send(message)

        try:
            await self._app(scope, receive, sending)
        finally:
            self._close(entry, scope["method"], scope["raw_path"])

    def _close(self, entry: Entry, method: str, path: bytes) -> None:
        outcome = entry.outcome or ("ok" if entry.status < 400 else "refused")
        self._metrics.requests.labels(entry.route, outcome).inc()
        # Health checks and scrapes would drown everything else.
        polled = method in ("GET", "HEAD") and entry.status in (200, 304, 503)
        level = logging.DEBUG if polled else logging.INFO
        if not log.isEnabledFor(level):
            return
        seconds = time.monotonic() - entry.start
        shown = repr(path[:200])[2:-1]
        fields = {
            "request_id": entry.id,
            "method": method,
            "path": shown,
            "status": entry.status,
            "outcome": outcome,
            "seconds": round(seconds, 4),
        }
        line = f"{entry.id} {method} {shown} {entry.status} {outcome} in {seconds:.2f} s"
        if entry.param:
            fields["param"] = entry.param
            line += f" ({entry.param})"
        if entry.usage:
            fields |= structs.asdict(entry.usage) | {"finish_reason": entry.reasons}
            line += f": {_describe(entry.usage)}, {entry.reasons}"
        log.log(level, "%s", line, extra={"fields": fields})


def _describe(usage: Usage) -> str:
    speed = timings(usage)
    drafts = f", {usage.draft_accepted} of {usage.draft_tokens} drafts" * bool(usage.draft_tokens)
    return (
        f"prompt {usage.prompt_tokens} ({usage.cached_tokens} cached, "
        f"{speed['prompt_per_second']:.0f}/s), "
        f"reply {usage.completion_tokens} ({speed['predicted_per_second']:.1f}/s{drafts})"
    )
