"""Sends one request, and folds its reply into a form that is the same for every protocol."""

import json
from dataclasses import dataclass, field

import httpx

from tests.soak.catalogue import Case

_SAID = {"content", "text", "delta", "reasoning_content", "thinking", "name", "arguments"}
_ENDED = {"finish_reason", "stop_reason", "stop_type", "status"}


class Restarting(Exception):
    """The request was refused or cut short because the worker had died."""


@dataclass
class Reply:
    status: int
    text: str = ""
    ends: list[str] = field(default_factory=list)
    errors: list = field(default_factory=list)

    def absorb(self, value, key=None):
        """Ids, times and cache counts differ from run to run, and so are left out."""
        if key == "error" and value:
            self.errors.append(value)
        elif isinstance(value, dict):
            for name, inner in value.items():
                self.absorb(inner, name)
        elif isinstance(value, list):
            for inner in value:
                self.absorb(inner, key)
        elif isinstance(value, str) and key in _SAID:
            self.text += value
        elif key in _ENDED and value not in (None, "in_progress"):  # that one is a keep-alive
            self.ends.append(value)


def send(http: httpx.Client, case: Case, extra=None, *, characters=None, seconds=300) -> Reply:
    """Hangs up after `characters` of a stream, or raises ReadTimeout after `seconds` of silence."""
    method, body = ("POST", case.body | (extra or {})) if case.body else ("GET", None)
    timeout = httpx.Timeout(300, read=seconds)
    with http.stream(method, case.path, json=body, timeout=timeout) as response:
        reply = Reply(response.status_code)
        if "event-stream" in response.headers["content-type"]:
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    reply.absorb(json.loads(line.removeprefix("data: ")))
                if characters and len(reply.text) >= characters:
                    break
        elif response.read() and body:
            reply.absorb(response.json())
    if reply.status == 503 or "is restarting" in str(reply.errors):
        raise Restarting(reply)
    return reply
