"""Input items, read into messages. What a model wrote in one turn is several items."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from slotwise.core.errors import RequestError
from slotwise.core.messages import Json, Message, ToolCall
from slotwise.protocols import content
from slotwise.protocols.blocks import unseal
from slotwise.protocols.body import convert
from slotwise.protocols.responses.tools import full_name


class Part(Struct):
    type: str = "input_text"
    text: str | None = None
    refusal: str | None = None

    def read(self) -> str | content.Media:
        if self.text is not None or self.refusal is not None or self.type.endswith("text"):
            return self.text or self.refusal or ""
        return content.Media(next((k for k in ("image", "audio") if k in self.type), "file"))


Content = str | list[Part] | None


class Said(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content = None


class Thought(Struct):
    content: Content = None
    summary: Content = None
    encrypted_content: str | None = None


class Called(Struct):
    name: str
    call_id: str | None = None
    namespace: str | None = None
    arguments: Any = None  # JSON text, but some clients send the object itself
    input: str | None = None

    def read(self) -> ToolCall:
        arguments = self.arguments if self.input is None else {"input": self.input}
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        return ToolCall(self.call_id or "", full_name(self.name, self.namespace), arguments)


class Result(Struct):
    call_id: str | None = None
    output: Content = None


def messages(items: Sequence[tuple[str, Json]]) -> list[Message]:
    """Each item comes with its place in the request, for errors to name."""
    roles = [str(item.get("role", _implied_role(item))) for _, item in items]
    newest = content.newest_user_message(roles)
    runs: list[list[Message]] = []
    for position, (at, item) in enumerate(items):
        if message := _read(item, at, position == newest):
            if runs and _same_turn(runs[-1][-1], message):
                runs[-1].append(message)
            else:
                runs.append([message])
    return [_merged(run) for run in runs]


def _implied_role(item: Json) -> str:
    return "assistant" if item.get("type") in ("function_call", "custom_tool_call") else ""


def _read(item: Json, at: str, newest: bool) -> Message | None:
    match "message" if "role" in item and "content" in item else item.get("type"):
        case "message" | None:
            said = convert(item, Said, at)
            return Message(said.role, _text(said.content, newest, f"{at}.content"))
        case "reasoning":
            thought = convert(item, Thought, at)
            text = _text(thought.content) or unseal(thought.encrypted_content)
            text = text or _text(thought.summary)
            return Message("assistant", reasoning=text) if text else None
        case "function_call" | "custom_tool_call":
            return Message("assistant", calls=(convert(item, Called, at).read(),))
        case "function_call_output" | "custom_tool_call_output":
            result = convert(item, Result, at)
            return Message("tool", _text(result.output), call_id=result.call_id)
        case "compaction":
            message = f"{at}: only the server that compacted this history can read it"
            raise RequestError(message, param=at)
        case "input_text" | "input_image" | "input_file" | "output_text" | "text":
            message = f"{at}: this part belongs in the content of a message"
            raise RequestError(message, param=at)
    return None  # the record of a hosted tool, or a client's own bookkeeping


def _text(given: Content, newest: bool = False, param: str = "input") -> str:
    if isinstance(given, str):
        return given
    return content.join((part.read() for part in given or ()), newest=newest, param=param)


def _same_turn(last: Message, message: Message) -> bool:
    """A thought opens a turn, so one that follows an answer belongs to the next."""
    both = last.role == message.role == "assistant"
    return both and not (message.reasoning and not last.reasoning)


def _merged(run: list[Message]) -> Message:
    if len(run) == 1:  # its parts stay apart, for the template to join
        return run[0]
    return replace(
        run[0],
        content=_lines(message.content for message in run),
        reasoning=_lines(message.reasoning for message in run),
        calls=tuple(call for message in run for call in message.calls),
    )


def _lines(texts: Iterable[str]) -> str:
    return "\n".join(filter(None, texts))
