"""A client that leaves the cores to the server: it stamps bytes, and parses them afterwards."""

import http.client
import json
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

Json = dict[str, Any]
HOST = "127.0.0.1"
TIMEOUT = 300


class RunFailed(Exception):
    """This run has no valid figures."""


@dataclass
class Reply:
    """One streamed chat completion."""

    request: Json
    sent: float = field(default_factory=time.perf_counter)
    chunks: list[tuple[float, bytes]] = field(default_factory=list)

    @cached_property
    def events(self) -> list[tuple[float, Json]]:
        events, rest = [], b""
        for arrived, chunk in self.chunks:
            *lines, rest = (rest + chunk).split(b"\n")
            events += [(arrived, json.loads(line[5:])) for line in lines if line[:7] == b"data: {"]
        if not events or "usage" not in events[-1][1]:
            raise RunFailed(f"a stream ended without its usage: {events[-1:]}")
        return events

    @cached_property
    def deltas(self) -> list[tuple[float, Json]]:
        """What the model said, with the time it arrived. Keep-alive events say nothing."""
        return [
            (arrived, choice["delta"])
            for arrived, event in self.events
            for choice in event["choices"]
            if any(map(choice["delta"].get, ("content", "reasoning_content", "tool_calls")))
        ]

    @cached_property
    def pieces(self) -> list[tuple[float, str]]:
        """Generated text, with the time it arrived."""
        return [
            (arrived, text)
            for arrived, delta in self.deltas
            if (text := delta.get("content") or delta.get("reasoning_content"))
        ]

    @property
    def text(self) -> str:
        return "".join(text for _, text in self.pieces)

    @property
    def first_token(self) -> float:
        return self.pieces[0][0]

    @property
    def longest_gap(self) -> float:
        times = [arrived for arrived, _ in self.deltas]
        return max((after - before for before, after in pairwise(times)), default=0)

    @property
    def ended(self) -> float:
        return self.events[-1][0]

    @property
    def prompt_tokens(self) -> int:
        return self.events[-1][1]["usage"]["prompt_tokens"]

    @property
    def generated(self) -> int:
        return self.events[-1][1]["usage"]["completion_tokens"]

    def timing(self, name: str) -> int:
        """A count from the server's own `timings`."""
        return self.events[-1][1]["timings"].get(name, 0)


class Client:
    def __init__(self, port: int) -> None:
        self.port = port
        self.replies: list[Reply] = []

    def chat(self, request: Json) -> Reply:
        return self._receive(self._new(request))

    def together(self, requests: list[Json]) -> list[Reply]:
        """Send all requests at once, and wait for all replies."""
        replies = [self._new(request) for request in requests]
        with ThreadPoolExecutor(len(replies)) as pool:
            return list(pool.map(self._receive, replies))

    @contextmanager
    def meanwhile(self, request: Json, *, after_chunks: int) -> Iterator[Reply]:
        """Run the block once a reply is under way. The reply is whole after the block."""
        reply = self._new(request)
        with ThreadPoolExecutor(1) as pool:
            done: Future[Reply] = pool.submit(self._receive, reply)
            while len(reply.chunks) < after_chunks and not done.done():
                time.sleep(0.005)
            yield reply
            done.result()

    def total(self, timing: str) -> int:
        """One of the server's own counts, over all replies so far."""
        return sum(reply.timing(timing) for reply in self.replies)

    def tokenize(self, text: str) -> list[int]:
        return self.call("/tokenize", {"content": text, "parse_special": True})["tokens"]

    def cut(self, text: str, tokens: int) -> str:
        """The first `tokens` tokens of `text`."""
        return self.call("/detokenize", {"tokens": self.tokenize(text)[:tokens]})["content"]

    def call(self, path: str, body: Json | None = None) -> Json:
        with self._open(path, body) as response:
            return json.load(response)

    def _new(self, request: Json) -> Reply:
        reply = Reply(request)
        self.replies.append(reply)
        return reply

    def _receive(self, reply: Reply) -> Reply:
        body = reply.request | {"stream": True, "stream_options": {"include_usage": True}}
        with self._open("/v1/chat/completions", body) as response:
            while chunk := response.read1():
                reply.chunks.append((time.perf_counter(), chunk))
        return reply

    @contextmanager
    def _open(self, path: str, body: Json | None) -> Iterator[http.client.HTTPResponse]:
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        try:
            with closing(http.client.HTTPConnection(HOST, self.port, timeout=TIMEOUT)) as link:
                link.request(method, path, data, {"Content-Type": "application/json"})
                response = link.getresponse()
                if response.status != 200:
                    raise RunFailed(f"{path} answered {response.status}: {response.read(300)!r}")
                yield response
        except (OSError, http.client.HTTPException) as error:
            raise RunFailed(f"{path}: {error!r}") from error
