"""The one path from a request to its reply, for every protocol, streamed or whole."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from msgspec import structs
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from slotwise.core.errors import RequestError
from slotwise.engine.client import Stream
from slotwise.engine.messages import Job
from slotwise.protocols import limits
from slotwise.protocols.exchange import Exchange, Serving
from slotwise.protocols.turn import Turn
from slotwise.web.meter import Meter
from slotwise.web.replies import JsonReply, explain, refusal
from slotwise.web.route import Body, Call, Handler
from slotwise.web.service import Service

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]


def generating(protocol: Callable[[Body, Serving], Exchange]) -> Handler:
    """The handler for a protocol whose exchange needs nothing but the body."""

    async def handler(call: Call[Body]) -> Response:
        return await generate(call, lambda serving: protocol(call.body, serving))

    return handler


async def generate(call: Call[Any], open_exchange: Callable[[Serving], Exchange]) -> Response:
    """Prepare a reply. `open_exchange` runs in a thread."""
    service, model = call.service, call.service.model

    def prepare() -> tuple[Exchange, list[Job]]:
        n_ctx, n_batch = service.engine.served.n_ctx, service.settings.batch_size
        exchange = open_exchange(structs.replace(model.serving, n_ctx=n_ctx, n_batch=n_batch))
        return exchange, model.jobs(exchange.generation, service.engine.served, call.entry.owner)

    _require_room(service, replies=1, tokens=1)  # before the work of preparing
    exchange, jobs = await service.in_thread(prepare)
    return _Relay(call, exchange, jobs)


def _require_room(service: Service, replies: int, tokens: int) -> None:
    if service.engine.pending + replies > limits.QUEUE:
        raise RequestError(f"the queue is full ({limits.QUEUE} replies)", status=429)
    if service.queued_tokens and service.queued_tokens + tokens > limits.QUEUE_TOKENS:
        raise RequestError(f"the queue is full ({limits.QUEUE_TOKENS} tokens)", status=429)


@contextmanager
def _queued(service: Service, jobs: list[Job]) -> Iterator[Stream]:
    tokens = sum(len(job.prompt.tokens) for job in jobs)
    _require_room(service, len(jobs), tokens)
    service.queued_tokens += tokens
    try:
        with service.engine.submit(jobs) as stream:
            yield stream
    finally:
        service.queued_tokens -= tokens


class _Relay(Response):
    """Carries the engine's events to the client, for as long as the client is there."""

    def __init__(self, call: Call[Any], exchange: Exchange, jobs: list[Job]) -> None:
        self.background = None
        self._service = call.service
        self._entry = call.entry
        self._wording = call.wording
        self._exchange = exchange
        self._jobs = jobs
        self._meter = Meter(call.service.metrics, call.entry, len(jobs), exchange.generation.n)
        ping = exchange.generation.ping_seconds
        ping = call.service.settings.sse_ping_interval if ping is None else ping
        self._ping = max(ping, 0.05) if ping > 0 else None
        self._streaming = False
        self._most_tokens = limits.HELD_LOGPROBS // (1 + (jobs[0].options.logprobs or 0))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            opening = self._exchange.begin([job.prompt for job in self._jobs])
            with _queued(self._service, self._jobs) as stream:
                if self._exchange.generation.stream:
                    delivery = self._stream(stream, opening, send)
                else:
                    delivery = self._whole(stream, scope, receive, send)
                await self._supervise(asyncio.create_task(delivery), stream, receive)
        except Exception as caught:
            error = explain(caught, self._entry)
            if self._streaming:
                self._entry.refuse(error)
                await send({"type": "http.response.body", "body": self._exchange.fail(error)})
            else:
                await refusal(error, self._wording, self._entry)(scope, receive, send)

    async def _supervise(
        self, delivery: asyncio.Task[None], stream: Stream, receive: Receive
    ) -> None:
        """Wait for the delivery, unless the client hangs up or stops reading first."""
        # The body has been read, so all that can still be received is the connection's end.
        hang_up = asyncio.ensure_future(receive())
        both: set[asyncio.Future[Any]] = {delivery, hang_up}
        try:
            while not (delivery.done() or hang_up.done()):
                if stream.backlog > min(limits.UNREAD_EVENTS, self._most_tokens):
                    raise RequestError("the client stopped reading the stream", status=408)
                await asyncio.wait(both, timeout=1, return_when=asyncio.FIRST_COMPLETED)
            if delivery.done():
                delivery.result()
            else:
                self._entry.outcome = "cancelled"
        finally:
            delivery.cancel()
            hang_up.cancel()

    async def _whole(self, stream: Stream, scope: Scope, receive: Receive, send: Send) -> None:
        turns = [Turn() for _ in self._jobs]
        while not stream.done:
            events = await stream.read()
            self._meter.observe(events, time.monotonic())
            for index, event in events:
                turns[index].add(event)
            if sum(len(turn.tokens) for turn in turns) > self._most_tokens:
                message = f"stream: needed for more than {limits.HELD_LOGPROBS} log-probabilities"
                raise RequestError(message, param="stream")

        def write() -> Response:
            return JsonReply(self._exchange.whole(turns))

        slow = any(turn.tokens for turn in turns)
        reply = await self._service.in_thread(write) if slow else write()
        await reply(scope, receive, send)

    async def _stream(self, stream: Stream, opening: bytes, send: Send) -> None:
        """All that has arrived since the last write leaves in one."""
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._streaming = True
        frames, observe, ping = self._exchange.frames, self._meter.observe, self._ping
        data = opening
        now = written = time.monotonic()
        while not stream.done:
            # Events that yield no frames are silence to the client, too.
            if ping and not data and now - written >= ping:
                data = self._exchange.keep_alive()
            if data:
                await send({"type": "http.response.body", "body": data, "more_body": True})
                written = now
            events = await stream.read(ping and max(written + ping - now, 0.001))
            now = time.monotonic()
            observe(events, now)
            data = b"".join([frames(index, event) for index, event in events])
        await send({"type": "http.response.body", "body": data + self._exchange.end()})
