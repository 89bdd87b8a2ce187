"""The reply of POST /v1/responses."""

import time
from collections.abc import Sequence
from itertools import count

from slotwise.core.errors import RequestError
from slotwise.core.events import Event, Finished, Progress, Usage
from slotwise.core.messages import Json, Prompt
from slotwise.protocols import reports
from slotwise.protocols.blocks import BlockWriter, arguments_object, encode_reasoning
from slotwise.protocols.fields import ThinkingOptions
from slotwise.protocols.openai.tools import InputReader
from slotwise.protocols.responses.request import ResponsesBody
from slotwise.protocols.responses.store import ResponseStore, item_id
from slotwise.protocols.responses.tools import TOOL_SEARCH, served
from slotwise.protocols.turn import Block
from slotwise.protocols.writer import ServingConfig, frame, new_id

# For each type of item: how its id starts, the name of its events, and the field that they fill.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
    "tool_search_call": ("tsc", "", "arguments"),  # it has no events of its own
}


class _Item:
    """An output item that is being written."""

    def __init__(self, response_id: str, index: int, type: str, /, **fields: object) -> None:
        prefix, self.events, self.field = _ITEMS[type]
        self.fields: Json = {"id": item_id(prefix, response_id, index), "type": type, **fields}
        self.has_part = self.field == "text"
        self.reader = InputReader() if self.field == "input" else None
        self.pieces: list[str] = []
        self.place: Json = {"item_id": self.fields["id"], "output_index": index}
        if self.has_part:
            self.place["content_index"] = 0
        self.extra: Json = {"logprobs": []} if type == "message" else {}

    def part(self, text: str) -> Json:
        annotations: Json = {"annotations": []} if self.extra else {}
        return {"type": self.events, "text": text, **annotations, **self.extra}

    def json(self, status: str, text: str | None) -> Json:
        if self.has_part:
            filled: Json = {"content": [] if text is None else [self.part(text)]}
        elif self.fields["type"] == "tool_search_call":
            filled = {self.field: arguments_object(text or "")}
        else:
            filled = {self.field: text or ""}
        return self.fields | filled | {"status": status}


class ResponsesWriter(BlockWriter):
    def __init__(
        self, body: ResponsesBody, serving: ServingConfig, store: ResponseStore, owner: str
    ) -> None:
        request, self._tools, self._input, self._previous = body.read(store, owner)
        limit, progress = body.max_output_tokens, body.return_progress and body.stream
        generation = body.generation(request, serving, max_tokens=limit, return_progress=progress)
        super().__init__(generation)
        self._store, self._owner = store, owner
        # A client that keeps its own history may keep nothing of the reasoning but this field.
        asked = "reasoning.encrypted_content" in (body.include or ())
        self._sends_encrypted_content = asked or body.store is False
        # Some clients show only the summary, so one that is asked for holds all the reasoning.
        reasoning = body.reasoning or ThinkingOptions()
        self._summary = reasoning.summary or reasoning.generate_summary
        self._numbers = count()
        self._output: list[Json] = []
        self._response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": serving.model,
            "output": self._output,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "instructions": body.instructions,
            "max_output_tokens": self.generation.options.max_tokens,
            "metadata": body.metadata or {},
            "parallel_tool_calls": request.tool_choice.parallel,
            "previous_response_id": body.previous_response_id,
            "reasoning": {"effort": reasoning.effort or None, "summary": self._summary},
            "store": body.store is not False,
            "temperature": self.generation.sampling.temperature,
            "text": {"format": body.format},
            "tool_choice": body.tool_choice or "auto",
            "tools": served(body.tools or ()),
            "top_p": self.generation.sampling.top_p,
            "truncation": "disabled",
        }

    def begin(self, prompts: Sequence[Prompt]) -> bytes:
        return self._event("created", response=self._response) + self.keep_alive()

    def frames(self, index: int, event: Event) -> bytes:
        if isinstance(event, Progress):
            progress = reports.prompt_progress(event)
            return self._event("in_progress", response=self._response, prompt_progress=progress)
        return super().frames(index, event)

    def keep_alive(self) -> bytes:
        return self._event("in_progress", response=self._response)

    def end(self) -> bytes:
        response = self._document(self._turn.finished)
        return self._event(response["status"], response=response)

    def fail(self, error: RequestError) -> bytes:
        problem = {"code": "server_error", "message": error.message}
        response = self._response | {"status": "failed", "error": problem}
        return self._event("failed", response=response)

    def _opened(self, block: Block) -> bytes:
        item = self._item = self._new_item(block)
        added = item.json("in_progress", None)
        frames = self._event("output_item.added", output_index=self._index, item=added)
        if item.has_part:
            frames += self._event("content_part.added", **item.place, part=item.part(""))
        return frames + self._summary_event("part.added", part=_summary_part(""))

    def _new_item(self, block: Block) -> _Item:
        place = self._response["id"], self._index
        if block.kind == "reasoning":
            return _Item(*place, "reasoning", summary=[])
        if block.kind == "text":
            return _Item(*place, "message", role="assistant")
        tool = self._tools.find(block.name)
        if tool.type == TOOL_SEARCH:
            return _Item(*place, "tool_search_call", call_id=new_id("call_"), execution="client")
        type = "custom_tool_call" if tool.type == "custom" else "function_call"
        namespace = {"namespace": tool.namespace} if tool.namespace else {}
        return _Item(*place, type, call_id=new_id("call_"), name=tool.name, **namespace)

    def _grew(self, block: Block, piece: str) -> bytes:
        reader = self._item.reader
        return self._delta(reader.feed(piece) if reader else piece)

    def _delta(self, piece: str) -> bytes:
        if not piece:
            return b""
        item = self._item
        item.pieces.append(piece)
        if not item.events:
            return b""
        frames = self._event(f"{item.events}.delta", **item.place, delta=piece, **item.extra)
        return frames + self._summary_event("text.delta", delta=piece)

    def _closed(self, block: Block) -> bytes:
        item = self._item
        frames = self._delta(item.reader.rest()) if item.reader else b""
        text = "".join(item.pieces)
        if item.events:
            whole = {item.field: text} | item.extra
            frames += self._event(f"{item.events}.done", **item.place, **whole)
        if item.has_part:
            frames += self._event("content_part.done", **item.place, part=item.part(text))
        done = item.json(block.status, text)
        if block.kind == "reasoning" and self._summary:
            done["summary"] = [_summary_part(text)]
            frames += self._summary_event("text.done", text=text)
            frames += self._summary_event("part.done", part=_summary_part(text))
        if block.kind == "reasoning" and self._sends_encrypted_content:
            done["encrypted_content"] = encode_reasoning(text)
        self._output.append(done)
        return frames + self._event("output_item.done", output_index=self._index, item=done)

    def _document(self, finished: Finished) -> Json:
        if finished.reason == "length":
            details = {"reason": "max_output_tokens"}
            outcome: Json = {"status": "incomplete", "incomplete_details": details}
        else:
            outcome = {"status": "completed", "completed_at": int(time.time())}
        costs = {"usage": _usage(finished.usage), "timings": reports.timings(finished.usage)}
        response = self._response | outcome | costs
        if response["store"]:
            self._store.keep(self._owner, response, self._input, self._previous)
        return response

    def _summary_event(self, name: str, /, **fields: object) -> bytes:
        item = self._item.fields
        if not self._summary or item["type"] != "reasoning":
            return b""
        place = {"item_id": item["id"], "output_index": self._index, "summary_index": 0}
        return self._event(f"reasoning_summary_{name}", **place, **fields)

    def _event(self, name: str, /, **fields: object) -> bytes:
        type = f"response.{name}"
        return frame({"type": type, "sequence_number": next(self._numbers), **fields}, type)


def _summary_part(text: str) -> Json:
    return {"type": "summary_text", "text": text}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
