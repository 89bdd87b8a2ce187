"""What chat completions and text completions share: choices in an envelope, with usage."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from msgspec import Struct
from msgspec.json import encode

from slotwise.core.events import Event, Finished, Progress, Reasoning, Text, Usage
from slotwise.core.messages import ChatRequest, Json, Prompt
from slotwise.protocols import reports
from slotwise.protocols.turn import AnyToken, Turn
from slotwise.protocols.writer import RawRequest, ServingConfig, frame, new_id

_REASONS = {"end": "stop", "stop": "stop", "length": "length", "tool_calls": "tool_calls"}
_DONE = b"data: [DONE]\n\n"


class StreamOptions(Struct):
    include_usage: bool | None = None


class ChoicesBody(reports.ReportFields, kw_only=True):
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    verbose: bool | None = None


class ChoicesWriter(reports.ReportingWriter, ABC):
    """A `ResponseWriter`, once a subclass says what one choice looks like."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    _body: ChoicesBody

    def __init__(
        self,
        body: ChoicesBody,
        serving: ServingConfig,
        request: ChatRequest | RawRequest,
        logprobs: int | None,
        prompt_logprobs: int | None = None,
    ) -> None:
        counts_tokens = body.timings_per_token and body.stream
        lists_tokens = body.return_token_ids or (body.verbose and body.return_tokens)
        scores = {"logprobs": logprobs, "prompt_logprobs": prompt_logprobs}
        needs_tokens = bool(counts_tokens or lists_tokens)
        super().__init__(body, serving, request, **scores, return_tokens=needs_tokens)
        self._plain = not (needs_tokens or body.verbose) and logprobs is None
        self._envelope = {
            "id": new_id(self.id_prefix),
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": serving.model,
            "system_fingerprint": serving.build,
        }
        self._usages: dict[int, Usage] = {}
        self._templates: dict[tuple[int, type], list[bytes]] = {}

    @abstractmethod
    def _opening(self, index: int) -> Json | None:
        """The fields of a choice's first chunk, if it needs one."""

    @abstractmethod
    def _delta(self, index: int, event: Event | None) -> Json | None:
        """The fields of the chunk for an event, if it has one; for None, of an empty chunk."""

    @abstractmethod
    def _complete(self, index: int, turn: Turn) -> Json:
        """The fields of a whole choice."""

    def _logprobs(self, index: int, tokens: Sequence[AnyToken]) -> Json | None:
        return {"content": self._probabilities(tokens)} if tokens else None

    def begin(self, prompts: Sequence[Prompt]) -> bytes:
        super().begin(prompts)
        openings = map(self._opening, range(len(prompts))) if self.generation.stream else ()
        return b"".join(self._chunk(i, fields) for i, fields in enumerate(openings) if fields)

    def frames(self, index: int, event: Event) -> bytes:
        if self._plain and isinstance(event, (Text, Reasoning)):
            return encode(event.text).join(self._template(index, type(event)))
        reply = self._track(index, event)
        match event:
            case Progress():
                progress = reports.prompt_progress(event)
                return self._chunk(index, self._delta(index, None), prompt_progress=progress)
            case Finished():
                self._usages[index] = event.usage
                extra = {"timings": reports.timings(event.usage)}
                if self._body.verbose:
                    extra["__verbose"] = self._result(index, reply)
                return self._chunk(index, self._delta(index, None), event, **extra)
        return self._chunk(index, self._delta(index, event))

    def keep_alive(self) -> bytes:
        index = next((i for i in range(len(self._prompts)) if i not in self._usages), 0)
        return self._chunk(index, self._delta(index, None))

    def end(self) -> bytes:
        options = self._body.stream_options
        if not (options and options.include_usage):
            return _DONE
        usages = [usage for _, usage in sorted(self._usages.items())]
        return frame(self._envelope | {"choices": []} | self._totals(usages)) + _DONE

    def whole(self, turns: Sequence[Turn]) -> Json:
        choices = [
            self._choice(index, self._complete(index, turn), turn.tokens, turn.finished)
            for index, turn in enumerate(turns)
        ]
        usages = [turn.finished.usage for turn in turns]
        reply = self._envelope | {"choices": choices} | self._totals(usages)
        if self._body.verbose:
            reply["__verbose"] = self._whole_result(0, turns[0])
        return reply

    def _template(self, index: int, kind: type[Text | Reasoning]) -> list[bytes]:
        """The bytes around the text of a chunk. Nearly all chunks differ in nothing else."""
        if (index, kind) not in self._templates:
            chunk = self._chunk(index, self._delta(index, kind("\0")))
            self._templates[index, kind] = chunk.split(encode("\0"))
        return self._templates[index, kind]

    def _chunk(
        self, index: int, fields: Json | None, finished: Finished | None = None, **extra: Json
    ) -> bytes:
        if fields is None:
            return b""
        reply = self._running.get(index)
        tokens = reply.take_tokens() if reply else []
        if reply and self._body.timings_per_token:
            extra.setdefault("timings", reply.timings())
        choice = self._choice(index, fields, tokens, finished)
        return frame(self._envelope | {"choices": [choice]} | extra)

    def _choice(
        self, index: int, fields: Json, tokens: Sequence[AnyToken], finished: Finished | None
    ) -> Json:
        choice = {"index": index, **fields, "finish_reason": finished and _REASONS[finished.reason]}
        wanted = self.generation.options.logprobs is not None
        if wanted and (logprobs := self._logprobs(index, tokens)):
            choice["logprobs"] = logprobs
        if self._body.return_token_ids:
            choice["token_ids"] = reports.generated_ids(tokens)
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
