"""The reply of POST /v1/chat/completions."""

from slotwise.core.events import CallArguments, CallEnd, CallStart, Event, Reasoning, Text
from slotwise.core.messages import Json
from slotwise.protocols.openai.chat_request import ChatBody
from slotwise.protocols.openai.choices import ChoicesWriter
from slotwise.protocols.openai.tools import InputReader
from slotwise.protocols.turn import Turn
from slotwise.protocols.writer import ServingConfig, new_id


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, serving: ServingConfig) -> None:
        super().__init__(body, serving, body.request(), body.alternatives())
        self._custom_tools = {tool.custom.name for tool in body.tools or () if tool.custom}
        self._readers: dict[int, InputReader] = {}  # of the choices that are in a custom call

    def _opening(self, index: int) -> Json:
        return {"delta": {"role": "assistant", "content": None}}

    def _delta(self, index: int, event: Event | None) -> Json | None:
        match event:
            case None:
                return {"delta": {}}
            case Text(text):
                return {"delta": {"content": text}}
            case Reasoning(text):
                return {"delta": {"reasoning_content": text}}
            case CallStart() | CallArguments() | CallEnd():
                if call := self._call_delta(index, event):
                    return {"delta": {"tool_calls": [{"index": event.index, **call}]}}
        return None

    def _call_delta(self, index: int, event: CallStart | CallArguments | CallEnd) -> Json | None:
        if isinstance(event, CallStart):
            self._readers.pop(index, None)
            if event.name in self._custom_tools:
                self._readers[index] = InputReader()
            return self._call(event.name, "")
        if reader := self._readers.get(index):
            text = reader.feed(event.text) if isinstance(event, CallArguments) else reader.rest()
            return {"custom": {"input": text}} if text else None
        return {"function": {"arguments": event.text}} if isinstance(event, CallArguments) else None

    def _complete(self, index: int, turn: Turn) -> Json:
        message: Json = {"role": "assistant", "content": turn.text}
        if reasoning := turn.reasoning:
            message["reasoning_content"] = reasoning
        if calls := turn.calls:
            message["tool_calls"] = [self._call(call.name, call.text) for call in calls]
        return {"message": message, "logprobs": None}

    def _call(self, name: str, arguments: str) -> Json:
        if name in self._custom_tools:
            reader = InputReader()
            type, fields = "custom", {"input": reader.feed(arguments) + reader.rest()}
        else:
            type, fields = "function", {"arguments": arguments}
        return {"id": new_id("call_"), "type": type, type: {"name": name, **fields}}
