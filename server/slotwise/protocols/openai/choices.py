"""What chat completions and text completions share: choices in an envelope, with usage."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from msgspec import Struct
from msgspec.json import encode

from slotwise.core.errors import RequestError
from slotwise.core.events import (
    Event,
    Finished,
    Progress,
    Reasoning,
    Started,
    Text,
    Token,
    Usage,
)
from slotwise.core.messages import ChatRequest, Json, Prompt
from slotwise.protocols import reports
from slotwise.protocols.exchange import RawRequest, Serving, frame, new_id
from slotwise.protocols.knobs import Knobs
from slotwise.protocols.openai.errors import word
from slotwise.protocols.turn import Turn

_REASONS = {"end": "stop", "stop": "stop", "length": "length", "tool_calls": "tool_calls"}
_DONE = b"data: [DONE]\n\n"


class StreamOptions(Struct):
    include_usage: bool | None = None


class ChoicesBody(Knobs, kw_only=True):
    model: str | None = None  # any name is accepted
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    timings_per_token: bool | None = None


class Choices(ABC):
    """An `Exchange`, once a subclass says what one choice looks like."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self,
        body: ChoicesBody,
        serving: Serving,
        request: ChatRequest | RawRequest,
        logprobs: int | None,
    ) -> None:
        self._token_ids = bool(body.return_token_ids)
        self._running_timings = bool(body.timings_per_token and body.stream)
        self._include_usage = bool(body.stream_options and body.stream_options.include_usage)
        self.generation = body.generation(
            request,
            serving,
            logprobs=logprobs,
            return_tokens=self._token_ids or self._running_timings,
        )
        self._vocabulary = serving.vocabulary
        self._envelope = {
            "id": new_id(self.id_prefix),
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": serving.model,
            "system_fingerprint": serving.build,
        }
        self._unsent: list[list[Token]] = []  # tokens ride on the next chunk of their choice
        self._stopwatches: dict[int, reports.Stopwatch] = {}
        self._usages: dict[int, Usage] = {}
        self._templates: dict[tuple[int, type], list[bytes]] = {}

    @abstractmethod
    def _opening(self, index: int, prompt: Prompt) -> Json | None:
        """The fields of a choice's first chunk, if it needs one."""

    @abstractmethod
    def _delta(self, event: Event | None) -> Json | None:
        """The fields of the chunk for an event, if it has one; for None, of an empty chunk."""

    @abstractmethod
    def _complete(self, index: int, turn: Turn) -> Json:
        """The fields of a whole choice."""

    def _logprobs(self, index: int, tokens: Sequence[Token]) -> Json:
        post_sampling = self.generation.options.post_sampling_probs
        return {
            "content": [reports.probabilities(t, self._vocabulary, post_sampling) for t in tokens]
        }

    def begin(self, prompts: Sequence[Prompt]) -> bytes:
        self._unsent = [[] for _ in prompts]
        openings = [self._opening(index, prompt) for index, prompt in enumerate(prompts)]
        return b"".join(self._chunk(i, fields) for i, fields in enumerate(openings) if fields)

    def frames(self, index: int, event: Event) -> bytes:
        # Nearly every event is bare text, whose chunk differs from the last in one string.
        template = self._templates.get((index, type(event)))
        if template is not None:
            return encode(event.text).join(template)  # type: ignore[union-attr]
        match event:
            case Text() | Reasoning() if not self._reports_tokens:
                blank = self._chunk(index, self._delta(type(event)("\0")))
                self._templates[index, type(event)] = blank.split(encode("\0"))
                return self.frames(index, event)
            case Started() if self._running_timings:
                self._stopwatches[index] = reports.Stopwatch(event)
            case Token():
                self._unsent[index].append(event)
                if self._running_timings:
                    self._stopwatches[index].count_token()
            case Progress():
                progress = reports.prompt_progress(event)
                return self._chunk(index, self._delta(None), prompt_progress=progress)
            case Finished():
                self._usages[index] = event.usage
                timings = reports.timings(event.usage)
                return self._chunk(index, self._delta(None), event, timings=timings)
        return self._chunk(index, self._delta(event))

    def keep_alive(self) -> bytes:
        running = (index for index in range(len(self._unsent)) if index not in self._usages)
        return self._chunk(next(running, 0), self._delta(None))

    def end(self) -> bytes:
        if not self._include_usage:
            return _DONE
        usages = [usage for _, usage in sorted(self._usages.items())]
        return frame(self._envelope | {"choices": []} | self._totals(usages)) + _DONE

    def fail(self, error: RequestError) -> bytes:
        return frame(word(error))

    def whole(self, turns: Sequence[Turn]) -> Json:
        choices = [
            self._choice(index, self._complete(index, turn), turn.tokens, turn.finished)
            for index, turn in enumerate(turns)
        ]
        usages = [turn.finished.usage for turn in turns]
        return self._envelope | {"choices": choices} | self._totals(usages)

    @property
    def _reports_tokens(self) -> bool:
        options = self.generation.options
        return options.return_tokens or options.logprobs is not None

    def _chunk(
        self, index: int, fields: Json | None, finished: Finished | None = None, **extra: Json
    ) -> bytes:
        if fields is None:
            return b""
        tokens, self._unsent[index] = self._unsent[index], []
        if index in self._stopwatches:
            extra.setdefault("timings", reports.timings(self._stopwatches[index].usage()))
        choice = self._choice(index, fields, tokens, finished)
        return frame(self._envelope | {"choices": [choice]} | extra)

    def _choice(
        self, index: int, fields: Json, tokens: Sequence[Token], finished: Finished | None
    ) -> Json:
        choice = {"index": index, **fields, "finish_reason": finished and _REASONS[finished.reason]}
        if tokens and self.generation.options.logprobs is not None:
            choice["logprobs"] = self._logprobs(index, tokens)
        if self._token_ids:
            choice["token_ids"] = [token.id for token in tokens]
        return choice

    def _totals(self, usages: Sequence[Usage]) -> Json:
        usage = reports.total(usages, self.generation.n)
        return {
            "usage": {
                "prompt_tokens": usage.prompt_tokens,
                "completion_tokens": usage.completion_tokens,
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
                "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
                "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            },
            "timings": reports.timings(usage),
        }
