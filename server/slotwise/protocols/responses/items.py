"""Input items, read into messages. What a model wrote in one turn is several items."""

from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from slotwise.core.errors import FieldError
from slotwise.core.messages import Json, Message
from slotwise.protocols import content
from slotwise.protocols.blocks import decode_reasoning
from slotwise.protocols.body import convert
from slotwise.protocols.fields import AnswerFormat, ThinkingOptions
from slotwise.protocols.openai.tools import CalledTool
from slotwise.protocols.responses.tools import TOOL_SEARCH, ResponsesTools, ToolUpdate, full_name

# Where the record of a hosted tool's call keeps what came of it.
_OUTCOME_FIELDS = ("status", "result", "results", "output", "outputs", "error")

ItemContent = str | list[Json] | None


class MessageItem(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: ItemContent = None


class AgentMessageItem(Struct):
    author: str = "another agent"
    recipient: str = "you"
    content: ItemContent = None


class ReasoningItem(Struct):
    content: ItemContent = None
    summary: ItemContent = None
    encrypted_content: str | None = None

    def read(self, at: str) -> str:
        text = content.parts_text(self.content, f"{at}.content")
        text = text or decode_reasoning(self.encrypted_content)
        return text or content.parts_text(self.summary, f"{at}.summary")


class CallItem(CalledTool):
    call_id: str | None = None
    namespace: str | None = None

    def message(self) -> Message:
        call = replace(self.read(self.call_id), name=full_name(self.name, self.namespace))
        return Message("assistant", calls=(call,))


class OutputItem(Struct):
    call_id: str | None = None
    output: ItemContent = None


class ToolsItem(Struct):
    tools: list[Json]
    call_id: str | None = None


class TextOptions(Struct):
    format: AnswerFormat | None = None


class ConfigurationItem(Struct):
    reasoning: ThinkingOptions | None = None
    text: TextOptions | None = None
    tools: ToolUpdate | None = None


class ItemReader:
    """Reads a conversation in order, since its items may change its tools and options."""

    def __init__(self, tools: ResponsesTools) -> None:
        self.reasoning: ThinkingOptions | None = None
        self.text: TextOptions | None = None
        self._tools = tools
        self._replied = False  # whether there is an earlier prompt, which the cache may hold

    def messages(self, items: Iterable[tuple[str, Json]]) -> list[Message]:
        """Each item comes with its place in the request, for errors to name."""
        turns: list[list[Message]] = []
        for at, item in items:
            for message in self._read(item, at):
                self._replied |= message.role == "assistant"
                if turns and _same_turn(turns[-1][-1], message):
                    turns[-1].append(message)
                else:
                    turns.append([message])
        return [_merged(turn) for turn in turns]

    def _read(self, item: Json, at: str) -> Iterator[Message]:
        match "message" if "role" in item and "content" in item else item.get("type"):
            case "message" | None:
                said = convert(item, MessageItem, at)
                yield Message(said.role, content.parts_text(said.content, f"{at}.content"))
            case "agent_message":
                sent = convert(item, AgentMessageItem, at)
                heading = f"Message from {sent.author} to {sent.recipient}:"
                text = content.parts_text(sent.content, f"{at}.content")
                yield Message("user", content.prefixed(f"{heading}\n", text) if text else heading)
            case "reasoning":
                if text := convert(item, ReasoningItem, at).read(at):
                    yield Message("assistant", reasoning=text)
            case "function_call" | "custom_tool_call":
                yield convert(item, CallItem, at).message()
            case "tool_search_call":
                yield convert(item | {"name": TOOL_SEARCH}, CallItem, at).message()
            case "function_call_output" | "custom_tool_call_output":
                result = convert(item, OutputItem, at)
                text = content.parts_text(result.output, f"{at}.output")
                yield Message("tool", text, call_id=result.call_id)
            case "computer_call_output" if isinstance(shot := item.get("output"), dict):
                screenshot = content.media(shot | {"type": "image"}, f"{at}.output")
                call_id = str(item.get("call_id") or "")
                yield Message("tool", content.join([screenshot]), call_id=call_id)
            case "tool_search_output":
                found = convert(item, ToolsItem, at)
                text = self._tools.add(found.tools, f"{at}.tools") or "No tool was found."
                yield Message("tool", text, call_id=found.call_id)
            case "additional_tools":
                yield from self._add_tools(convert(item, ToolsItem, at).tools, f"{at}.tools")
            case "configuration_update":
                yield from self._configure(convert(item, ConfigurationItem, at), at)
            case "compaction" | "compaction_trigger" as type:
                reason = f"{type} items need the server that writes them, which is OpenAI's"
                raise FieldError(at, reason)
            case "input_text" | "input_image" | "input_file" | "output_text" | "text":
                raise FieldError(at, "this part belongs in the content of a message")
            case type:
                yield from _other_item(str(type), item)

    def _add_tools(self, tools: list[Json], at: str) -> Iterator[Message]:
        if self._replied:
            yield Message("developer", self._tools.add(tools, at))
        else:
            self._tools.declare(tools, at)

    def _configure(self, update: ConfigurationItem, at: str) -> Iterator[Message]:
        self.reasoning = update.reasoning or self.reasoning
        self.text = update.text or self.text
        if update.tools:
            yield Message("developer", self._tools.update(update.tools, f"{at}.tools"))


def _other_item(type: str, item: Json) -> Iterator[Message]:
    """The calls of OpenAI's own tools stay calls, so that their results stay a tool's words."""
    id = str(item.get("call_id") or item.get("id") or "")
    if type.endswith("_output"):
        yield Message("tool", content.json_text(content.readable_fields(item)), call_id=id)
    elif type.endswith("_call") or "call_id" in item:
        arguments = content.readable_fields(item)
        outcome = {name: arguments.pop(name) for name in _OUTCOME_FIELDS if name in arguments}
        if type == "image_generation_call":
            outcome["result"] = content.media_note(type)
        yield CallItem(type.removesuffix("_call"), arguments, call_id=id).message()
        if "call_id" not in item:  # no output item will follow
            yield Message("tool", content.json_text(outcome), call_id=id)
    elif text := content.as_data(item):
        yield Message("user", text)


def _same_turn(last: Message, message: Message) -> bool:
    """Reasoning opens a turn, so any that follows an answer belongs to the next."""
    if last.role != "assistant" or message.role != "assistant":
        return False
    return bool(last.reasoning) or not message.reasoning


def _merged(turn: list[Message]) -> Message:
    if len(turn) == 1:  # its parts stay apart, for the template to join
        return turn[0]
    return replace(
        turn[0],
        content=_lines(message.content for message in turn),
        reasoning=_lines(message.reasoning for message in turn),
        calls=tuple(call for message in turn for call in message.calls),
    )


def _lines(texts: Iterable[str]) -> str:
    return "\n".join(filter(None, texts))
