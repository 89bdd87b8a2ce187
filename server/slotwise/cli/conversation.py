"""One conversation with an OpenAI-compatible server."""

import json
from collections.abc import Iterator
from typing import Any, Literal

import httpx

from slotwise.core.messages import Json

Part = Literal["reasoning_content", "content"]
PARTS: tuple[Part, ...] = ("reasoning_content", "content")


class ReplyFailed(Exception):
    """The server gave no whole reply. The message says why."""


class Conversation:
    def __init__(self, http: httpx.Client, system_prompt: str | None, options: Json) -> None:
        self._http = http
        self._options = options
        self._opening = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self._turns: list[Json] = []
        self.timings: Json = {}  # of the last reply, if the server gave them
        self.finish_reason: str | None = None

    def clear(self) -> None:
        self._turns.clear()

    def ask(self, text: str) -> Iterator[tuple[Part, str]]:
        """Stream the reply. The turn is remembered as far as it got, if an answer began."""
        question = {"role": "user", "content": text}
        answer = {"role": "assistant", "reasoning_content": "", "content": ""}
        self.timings, self.finish_reason = {}, None
        try:
            for chunk in self._chunks([*self._opening, *self._turns, question]):
                self.timings = chunk.get("timings") or self.timings
                for choice in chunk.get("choices") or ():
                    self.finish_reason = choice.get("finish_reason") or self.finish_reason
                    for part in PARTS:
                        if piece := choice.get("delta", {}).get(part):
                            answer[part] += piece
                            yield part, piece
        finally:
            if answer["content"]:
                self._turns += [question, {key: text for key, text in answer.items() if text}]
        if self.finish_reason is None:
            raise ReplyFailed("the server ended the reply before it was finished")

    def _chunks(self, messages: list[Json]) -> Iterator[Json]:
        body = json.dumps({**self._options, "messages": messages, "stream": True})
        try:
            with self._http.stream(
                "POST",
                "/v1/chat/completions",
                content=body,
                headers={"Content-Type": "application/json"},
                timeout=httpx.Timeout(None, connect=10),
            ) as response:
                if not response.is_success:
                    response.read()
                    raise ReplyFailed(f"the server answered {_refusal(response)}")
                for chunk in _events(response):
                    if error := chunk.get("error"):
                        raise ReplyFailed(_message(error))
                    yield chunk
        except (httpx.HTTPError, ValueError) as error:
            raise ReplyFailed(f"no reply from {self._http.base_url}: {error}") from None


def _events(response: httpx.Response) -> Iterator[Json]:
    """Lines end at newlines only: `iter_lines` would also cut at a U+2028 in the model's text."""
    rest = b""
    for data in response.iter_bytes():
        *lines, rest = (rest + data).split(b"\n")
        payloads = (line[5:].strip() for line in lines if line.startswith(b"data:"))
        yield from (json.loads(payload) for payload in payloads if payload.startswith(b"{"))


def _refusal(response: httpx.Response) -> str:
    try:
        return f"{response.status_code}: {_message(response.json()['error'])}"
    except (ValueError, LookupError, TypeError):
        return f"{response.status_code} {response.reason_phrase} at {response.url}"


def _message(error: Any) -> str:
    return str(error.get("message", error) if isinstance(error, dict) else error)
