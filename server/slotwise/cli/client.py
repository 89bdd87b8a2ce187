"""A client of an OpenAI-compatible server."""

import base64
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx

from slotwise.core import pixels
from slotwise.core.errors import StartupError
from slotwise.core.messages import Json


def http_client(url: str, keys: Sequence[str]) -> httpx.Client:
    """`url` may be the server's root, its /v1 or its chat route, with or without a scheme."""
    root = url.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
    headers = {"Authorization": f"Bearer {keys[-1]}"} if keys else {}
    try:
        return httpx.Client(base_url=root if "://" in root else f"http://{root}", headers=headers)
    except httpx.InvalidURL as error:
        raise StartupError(f"--url {url}: {error}") from None
    except UnicodeError:
        raise StartupError("--api-key: a key has ASCII characters only") from None


class ReplyFailed(StartupError):
    """The server gave no whole reply. The message says why."""


class ChatClient:
    def __init__(self, http: httpx.Client, system_prompt: str | None, fields: Json) -> None:
        self._http = http
        self._fields = fields  # of every request
        self._system = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self.history: list[Json] = []
        self.images: list[Json] = []  # for the next question
        self.timings: Json = {}  # of the last reply, if the server gave them
        self.finish_reason: str | None = None

    def attach(self, image: Json) -> None:
        """A server that reads text only would put a note in its place, without a word."""
        with suppress(httpx.HTTPError, ValueError, LookupError, TypeError):  # not llama's API
            query = {"model": self._fields.get("model", "")}
            if not self._http.get("/props", params=query).json()["modalities"]["vision"]:
                raise StartupError("this model reads text only; start it with --mmproj")
        self.images.append(image)

    def ask(self, text: str) -> Iterator[tuple[str, str]]:
        """Stream each delta's field and text. An answer that began is kept as far as it got."""
        images, self.images = self.images, []
        content = [*images, {"type": "text", "text": text}] if images else text
        question = {"role": "user", "content": content}
        answer = {"role": "assistant"}
        self.timings, self.finish_reason = {}, None
        try:
            for chunk in self._stream([*self._system, *self.history, question]):
                self.timings = chunk.get("timings") or self.timings
                for choice in chunk.get("choices") or ():
                    self.finish_reason = choice.get("finish_reason") or self.finish_reason
                    for field in "reasoning_content", "content":
                        if delta := choice.get("delta", {}).get(field):
                            answer[field] = answer.get(field, "") + delta
                            yield field, delta
        except (httpx.HTTPError, ValueError) as error:
            raise ReplyFailed(f"no reply from {self._http.base_url}: {error}") from None
        finally:
            if "content" in answer:
                self.history += [question, answer]
        if self.finish_reason is None:
            raise ReplyFailed("the server ended the reply before it was finished")

    def _stream(self, messages: list[Json]) -> Iterator[Json]:
        with self._http.stream(
            "POST",
            "/v1/chat/completions",
            # Not `json=`, which cannot write the surrogates that stand for undecodable input.
            content=json.dumps({**self._fields, "messages": messages, "stream": True}),
            headers={"Content-Type": "application/json"},
            timeout=httpx.Timeout(None, connect=10),
        ) as response:
            if not response.is_success:
                raise ReplyFailed(f"the server answered {_refusal(response)}")
            for chunk in _events(response):
                if error := chunk.get("error"):
                    raise ReplyFailed(_message(error))
                yield chunk


def image_part(path: Path) -> Json:
    try:
        data = path.read_bytes()
        url = f"data:{pixels.media_type(data)};base64,{base64.b64encode(data).decode()}"
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot use {path}: {getattr(error, 'strerror', error)}") from None
    return {"type": "image_url", "image_url": {"url": url}}


def _events(response: httpx.Response) -> Iterator[Json]:
    """Lines end at newlines only: `iter_lines` would also cut at a U+2028 in the model's text."""
    rest = b""
    for data in response.iter_bytes():
        *lines, rest = (rest + data).split(b"\n")
        payloads = (line[5:].strip() for line in lines if line.startswith(b"data:"))
        yield from (json.loads(payload) for payload in payloads if payload.startswith(b"{"))


def _refusal(response: httpx.Response) -> str:
    try:
        return f"{response.status_code}: {_message(json.loads(response.read())['error'])}"
    except (ValueError, LookupError, TypeError):  # a proxy's page, say
        return f"{response.status_code} {response.reason_phrase} at {response.url}"


def _message(error: Any) -> str:
    return str(error.get("message", error) if isinstance(error, dict) else error)
