"""The one path from a request to its reply, for every protocol, streamed or whole."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from msgspec import structs
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from slotwise.core.errors import FieldError, RequestError
from slotwise.core.events import Event, Failed, Finished, Progress, PromptToken, Started
from slotwise.core.stats import Bounds
from slotwise.engine.client import MODEL_REPLACED
from slotwise.engine.messages import Job
from slotwise.engine.stream import EventStream
from slotwise.protocols import limits
from slotwise.protocols.reports import total
from slotwise.protocols.turn import Turn
from slotwise.protocols.writer import GenerationRequest, ResponseWriter, ServingConfig
from slotwise.web.access_log import record_of
from slotwise.web.images import Asked, prepared
from slotwise.web.preprocessor import Preprocessor
from slotwise.web.replies import JsonResponse, explain
from slotwise.web.served_model import Lease, ServedModel
from slotwise.web.state import AppState, granted
from slotwise.web.threads import in_thread

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]
_TOKEN_BYTES = 40  # what a token takes in the queue, where the files of images count too
_NOT_OUTPUT = frozenset({Started, Progress, PromptToken, Finished, Failed})


async def generate(
    request: Request, model: ServedModel, open_writer: Callable[[ServingConfig], ResponseWriter]
) -> Response:
    """Prepare a reply. `open_writer` runs in a thread."""
    model.require("text")
    _require_room(model, replies=1, tokens=1)  # before the work of preparing
    preprocessor, bounds = model.preprocessor, model.bounds

    writer: ResponseWriter

    def read() -> Asked:
        nonlocal writer
        serving = structs.replace(
            preprocessor.serving,
            n_ctx=bounds.n_ctx,
            n_batch=model.settings.n_batch,
            adapter_scales=model.adapter_scales,
        )
        writer = open_writer(serving)
        return writer.generation.request

    def prepare(asked: Asked) -> _GenerationResponse:
        generation = structs.replace(writer.generation, request=asked)
        return _GenerationResponse(request, model, writer, generation, preprocessor, bounds)

    return await prepared(request, model, read, prepare)


def _require_room(model: ServedModel, replies: int, tokens: int) -> None:
    if model.pending + replies > limits.QUEUE:
        raise RequestError(f"the queue is full ({limits.QUEUE} replies)", status=429)
    if model.queued_tokens and model.queued_tokens + tokens > limits.QUEUE_TOKENS:
        raise RequestError(f"the queue is full ({limits.QUEUE_TOKENS} tokens)", status=429)


@contextmanager
def _queued(model: ServedModel, jobs: list[Job]) -> Iterator[None]:
    tokens = sum(len(job.prompt.tokens) + job.prompt.image_bytes // _TOKEN_BYTES for job in jobs)
    _require_room(model, len(jobs), tokens)
    model.queued_tokens += tokens
    try:
        yield
    finally:
        model.queued_tokens -= tokens


class _GenerationResponse(Response):
    """Carries the engine's events to the client, for as long as the client is there."""

    def __init__(
        self,
        request: Request,
        model: ServedModel,
        writer: ResponseWriter,
        generation: GenerationRequest,
        preprocessor: Preprocessor,
        bounds: Bounds,
    ) -> None:
        """It blocks while it makes the jobs."""
        state = AppState.of(request)
        self.background = None
        self._request, self._record = request, record_of(request.scope)
        self._registry = state.registry
        self._model, self._writer, self._metrics = model, writer, state.metrics.of(model.label)
        self._generation, self._preprocessor, self._bounds = generation, preprocessor, bounds
        self._jobs = jobs = self._make_jobs()
        self._last_output = [0.0] * len(jobs)
        self._finished: dict[int, Finished] = {}
        ping = writer.generation.ping_seconds
        ping = state.settings.sse_ping_interval if ping is None else ping
        self._ping = max(ping, 0.05) if ping > 0 else None
        self._streaming = False
        self._most_tokens = limits.HELD_LOGPROBS // (1 + (jobs[0].options.logprobs or 0))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            opening = self._writer.begin([job.prompt for job in self._jobs])
            with _queued(self._model, self._jobs), self._registry.lease(self._model) as lease:
                opening = await self._wait_for_model(lease, opening, send)
                with self._model.engine.submit(self._jobs) as stream:
                    if self._writer.generation.stream:
                        delivery = self._stream(stream, opening, send)
                    else:
                        delivery = self._whole(stream, scope, receive, send)
                    await self._supervise(asyncio.create_task(delivery), stream, receive)
        except ClientDisconnect:
            self._record.outcome = "cancelled"
            if not self._streaming:
                raise
        except Exception as caught:
            if not self._streaming:
                raise
            error = explain(caught, self._record)
            self._record.refuse(error)
            await send({"type": "http.response.body", "body": self._writer.fail(error)})

    def _make_jobs(self) -> list[Job]:
        return self._preprocessor.jobs(self._generation, self._bounds, self._record.owner)

    async def _wait_for_model(self, lease: Lease, opening: bytes, send: Send) -> bytes:
        """Returns what is left to send of the opening.

        A stream starts with its first keep-alive, so that a quick failure is still a status.
        """
        model = self._model
        ping = self._ping if self._writer.generation.stream and self._registry.is_router else None
        while not await granted(self._request, lease, ping):
            await self._start_stream(send)
            data, opening = opening or self._writer.keep_alive(), b""
            await send({"type": "http.response.body", "body": data, "more_body": True})
        if model.preprocessor is not self._preprocessor:
            raise RequestError(MODEL_REPLACED, status=503)
        if model.bounds != self._bounds:  # only a worker knows its context and adapters
            self._bounds = model.bounds
            self._jobs = await in_thread(self._make_jobs)
        return opening

    async def _start_stream(self, send: Send) -> None:
        if not self._streaming:
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            self._streaming = True

    async def _supervise(
        self, delivery: asyncio.Task[None], stream: EventStream, receive: Receive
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
                self._record.outcome = "cancelled"
        finally:
            delivery.cancel()
            hang_up.cancel()

    async def _whole(self, stream: EventStream, scope: Scope, receive: Receive, send: Send) -> None:
        turns = [Turn() for _ in self._jobs]
        while not stream.done:
            events = await stream.read()
            self._observe(events, time.monotonic())
            for index, event in events:
                turns[index].add(event)
            if sum(len(turn.tokens) for turn in turns) > self._most_tokens:
                reason = f"needed for more than {limits.HELD_LOGPROBS} log-probabilities"
                raise FieldError("stream", reason)

        def write() -> Response:
            return JsonResponse(self._writer.whole(turns))

        scores_prompt = self._jobs[0].options.prompt_logprobs is not None
        slow = scores_prompt or any(turn.tokens for turn in turns)
        reply = await in_thread(write) if slow else write()
        await reply(scope, receive, send)

    async def _stream(self, stream: EventStream, opening: bytes, send: Send) -> None:
        """All that has arrived since the last write leaves in one."""
        await self._start_stream(send)
        frames, observe, ping = self._writer.frames, self._observe, self._ping
        data = opening
        now = written = time.monotonic()
        while not stream.done:
            # Events that yield no frames are silence to the client, too.
            if ping and not data and now - written >= ping:
                data = self._writer.keep_alive()
            if data:
                await send({"type": "http.response.body", "body": data, "more_body": True})
                written = now
            events = await stream.read(ping and max(written + ping - now, 0.001))
            now = time.monotonic()
            observe(events, now)
            data = b"".join([frames(index, event) for index, event in events])
        await send({"type": "http.response.body", "body": data + self._writer.end()})

    def _observe(self, events: Sequence[tuple[int, Event]], now: float) -> None:
        """Measure the events. The failure of any reply is raised, as that of the request."""
        for index, event in events:
            if type(event) in _NOT_OUTPUT:
                self._observe_status(index, event)
            elif (last := self._last_output[index]) != now:
                self._last_output[index] = now
                if last:
                    self._metrics.between_tokens.observe(now - last)
                else:
                    self._metrics.first_token.observe(now - self._record.start)

    def _observe_status(self, index: int, event: Event) -> None:
        match event:
            case Started():
                self._metrics.queue.observe(event.queue_seconds)
            case Failed():
                if event.status >= 500:  # a 503 from here is a fault, not a polite refusal
                    self._record.outcome = "error"
                raise RequestError(event.message, status=event.status)
            case Finished():
                self._metrics.finish(event)
                self._finished[index] = event
                if len(self._finished) == len(self._jobs):
                    ends = [end for _, end in sorted(self._finished.items())]
                    n = self._writer.generation.n
                    self._record.usage = total([end.usage for end in ends], n)
                    self._record.finish_reason = "+".join(sorted({end.reason for end in ends}))
