"""The reply of POST /v1/chat/completions."""

from slotwise.core.events import CallArguments, CallStart, Event, Reasoning, Text
from slotwise.core.messages import Json, Prompt
from slotwise.protocols.exchange import Serving, new_id
from slotwise.protocols.openai.chat_request import ChatBody
from slotwise.protocols.openai.choices import Choices
from slotwise.protocols.turn import Turn


class ChatCompletion(Choices):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, serving: Serving) -> None:
        super().__init__(body, serving, body.request(), body.alternatives())

    def _opening(self, index: int, prompt: Prompt) -> Json:
        return {"delta": {"role": "assistant", "content": None}}

    def _delta(self, event: Event | None) -> Json | None:
        match event:
            case None:
                return {"delta": {}}
            case Text(text):
                return {"delta": {"content": text}}
            case Reasoning(text):
                return {"delta": {"reasoning_content": text}}
            case CallStart(index, name):
                return {"delta": {"tool_calls": [{"index": index, **_call(name, "")}]}}
            case CallArguments(index, text):
                return {
                    "delta": {"tool_calls": [{"index": index, "function": {"arguments": text}}]}
                }
        return None

    def _complete(self, index: int, turn: Turn) -> Json:
        message: Json = {"role": "assistant", "content": turn.text}
        if reasoning := turn.reasoning:
            message["reasoning_content"] = reasoning
        if turn.calls:
            message["tool_calls"] = [_call(call.name, call.text) for call in turn.calls]
        return {"message": message, "logprobs": None}


def _call(name: str, arguments: str) -> Json:
    function = {"name": name, "arguments": arguments}
    return {"id": new_id("call_"), "type": "function", "function": function}
