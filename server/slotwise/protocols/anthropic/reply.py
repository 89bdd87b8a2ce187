"""The reply of POST /v1/messages."""

import time
from collections.abc import Sequence

from slotwise.core.errors import RequestError
from slotwise.core.events import Event, Finished, Started, Text
from slotwise.core.messages import Json, Prompt
from slotwise.protocols import reports
from slotwise.protocols.anthropic.request import MessagesBody
from slotwise.protocols.blocks import BlockWriter, arguments_object, encode_reasoning
from slotwise.protocols.errors import anthropic_error
from slotwise.protocols.turn import Block
from slotwise.protocols.writer import ServingConfig, frame, new_id

_REASONS = {
    "end": "end_turn",
    "stop": "stop_sequence",
    "length": "max_tokens",
    "tool_calls": "tool_use",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
# The SDKs swallow pings, so a client that watches for silence needs a delta, and a delta needs a
# block. An empty one may end up in the reply, so it is opened only when the wait gets this long.
EMPTY_BLOCK_SECONDS = 60


class MessagesWriter(BlockWriter):
    def __init__(self, body: MessagesBody, serving: ServingConfig) -> None:
        super().__init__(body.generation(body.request(), serving))
        self._omits_reasoning = body.thinking is not None and body.thinking.display == "omitted"
        self._content: list[Json] = []
        self._message: Json = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": serving.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }
        self._announced = False

    def begin(self, prompts: Sequence[Prompt]) -> bytes:
        """`message_start` waits until the engine says how much of the prompt was cached."""
        self._prompt_tokens = len(prompts[0].tokens)
        self._began = time.monotonic()
        return b""

    def frames(self, index: int, event: Event) -> bytes:
        if isinstance(event, Started):
            return self._announce(event.cached_tokens)
        return super().frames(index, event)

    def keep_alive(self) -> bytes:
        frames = self._announce(cached=0) + _event("ping")
        if block := self._turn.open_block:
            return frames + self._delta(block, "")
        if time.monotonic() - self._began >= EMPTY_BLOCK_SECONDS:
            return frames + self.frames(0, Text(""))
        return frames

    def end(self) -> bytes:
        message = self._document(self._turn.finished)
        delta = {name: message[name] for name in ("stop_reason", "stop_sequence")}
        costs = {name: message[name] for name in ("usage", "timings")}
        return _event("message_delta", delta=delta, **costs) + _event("message_stop")

    def fail(self, error: RequestError) -> bytes:
        return frame(anthropic_error(error), "error")

    def _announce(self, cached: int) -> bytes:
        if self._announced:
            return b""
        self._announced = True
        usage = _usage(self._prompt_tokens, cached, 0)
        return _event("message_start", message=self._message | {"usage": usage})

    def _opened(self, block: Block) -> bytes:
        if block.kind == "call":
            id = new_id("toolu_")
            content: Json = {"type": "tool_use", "id": id, "name": block.name, "input": {}}
        elif block.kind == "reasoning":
            content = {"type": "thinking", "thinking": "", "signature": ""}
        else:
            content = {"type": "text", "text": ""}
        self._content.append(content)
        return _event("content_block_start", index=self._index, content_block=content)

    def _grew(self, block: Block, piece: str) -> bytes:
        omitted = self._omits_reasoning and block.kind == "reasoning"
        return b"" if omitted else self._delta(block, piece)

    def _delta(self, block: Block, piece: str) -> bytes:
        type, field = _DELTAS[block.kind]
        return _event("content_block_delta", index=self._index, delta={"type": type, field: piece})

    def _closed(self, block: Block) -> bytes:
        content, frames = self._content[-1], b""
        if block.kind == "call":
            content["input"] = arguments_object(block.text)
        elif block.kind == "reasoning":
            content["thinking"] = "" if self._omits_reasoning else block.text
            content["signature"] = encode_reasoning(block.text)
            delta = {"type": "signature_delta", "signature": content["signature"]}
            frames = _event("content_block_delta", index=self._index, delta=delta)
        else:
            content["text"] = block.text
        return frames + _event("content_block_stop", index=self._index)

    def _document(self, finished: Finished) -> Json:
        usage = finished.usage
        full = finished.reason == "length" and finished.context_full
        return self._message | {
            "content": self._content,
            "stop_reason": "model_context_window_exceeded" if full else _REASONS[finished.reason],
            "stop_sequence": finished.stop,
            "usage": _usage(usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens),
            "timings": reports.timings(usage),
        }


def _event(type: str, /, **fields: object) -> bytes:
    return frame({"type": type, **fields}, type)


def _usage(prompt: int, cached: int, output: int) -> Json:
    """Here the three counts of input are parts of the prompt, which clients add up."""
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": output,
    }
