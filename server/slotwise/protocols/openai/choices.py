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
    PromptToken,
    Reasoning,
    Started,
    Text,
    Token,
    Usage,
)
from slotwise.core.messages import ChatRequest, Json, Prompt
from slotwise.protocols import reports
from slotwise.protocols.exchange import RawRequest, Serving, frame, new_id
from slotwise.protocols.openai.errors import word
from slotwise.protocols.turn import Turn

_REASONS = {"end": "stop", "stop": "stop", "length": "length", "tool_calls": "tool_calls"}
_DONE = b"data: [DONE]\n\n"


class StreamOptions(Struct):
    include_usage: bool | None = None


class ChoicesBody(reports.ReportFields, kw_only=True):
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    verbose: bool | None = None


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
        prompt_logprobs: int | None = None,
    ) -> None:
        counts_tokens = body.timings_per_token and body.stream
        lists_tokens = body.return_token_ids or (body.verbose and body.return_tokens)
        self.generation = body.generation(
            request,
            serving,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
            return_tokens=bool(counts_tokens or lists_tokens),
        )
        self._body = body
        self._serving = serving
        self._plain = not (counts_tokens or lists_tokens or body.verbose) and logprobs is None
        self._envelope = {
            "id": new_id(self.id_prefix),
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": serving.model,
            "system_fingerprint": serving.build,
        }
        self._running: dict[int, reports.RunningReply] = {}
        self._usages: dict[int, Usage] = {}
        self._templates: dict[tuple[int, type], list[bytes]] = {}

    @abstractmethod
    def _opening(self, index: int, prompt: Prompt) -> Json | None:
        """The fields of a choice's first chunk, if it needs one."""

    @abstractmethod
    def _delta(self, index: int, event: Event | None) -> Json | None:
        """The fields of the chunk for an event, if it has one; for None, of an empty chunk."""

    @abstractmethod
    def _complete(self, index: int, turn: Turn) -> Json:
        """The fields of a whole choice."""

    def _logprobs(self, index: int, tokens: Sequence[Token | PromptToken]) -> Json:
        vocabulary, after = self._serving.vocabulary, self.generation.options.post_sampling_probs
        return {"content": [reports.probabilities(token, vocabulary, after) for token in tokens]}

    def begin(self, prompts: Sequence[Prompt]) -> bytes:
        self._prompts = prompts
        self._results = reports.NativeResults(self._body, self._serving, self.generation, prompts)
        openings = [self._opening(index, prompt) for index, prompt in enumerate(prompts)]
        return b"".join(self._chunk(i, fields) for i, fields in enumerate(openings) if fields)

    def frames(self, index: int, event: Event) -> bytes:
        if self._plain and isinstance(event, (Text, Reasoning)):
            return encode(event.text).join(self._template(index, type(event)))
        if isinstance(event, Started):
            self._running[index] = reports.RunningReply(event)
        reply = self._running[index]
        reply.add(event)
        match event:
            case Progress():
                progress = reports.prompt_progress(event)
                return self._chunk(index, self._delta(index, None), prompt_progress=progress)
            case Finished():
                self._usages[index] = event.usage
                extra = {"timings": reports.timings(event.usage)}
                if self._body.verbose:
                    extra["__verbose"] = self._results.last_event(
                        index, reply.started, event, reply.has_new_line
                    )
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

    def fail(self, error: RequestError) -> bytes:
        return frame(word(error))

    def whole(self, turns: Sequence[Turn]) -> Json:
        choices = [
            self._choice(index, self._complete(index, turn), turn.tokens, turn.finished)
            for index, turn in enumerate(turns)
        ]
        usages = [turn.finished.usage for turn in turns]
        reply = self._envelope | {"choices": choices} | self._totals(usages)
        if self._body.verbose:
            reply["__verbose"] = self._results.whole(0, turns[0])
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
        self,
        index: int,
        fields: Json,
        tokens: Sequence[Token | PromptToken],
        finished: Finished | None,
    ) -> Json:
        choice = {"index": index, **fields, "finish_reason": finished and _REASONS[finished.reason]}
        if tokens and self.generation.options.logprobs is not None:
            choice["logprobs"] = self._logprobs(index, tokens)
        if self._body.return_token_ids:
            choice["token_ids"] = reports.ids(tokens)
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
