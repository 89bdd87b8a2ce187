"""The body of POST /v1/messages, mapped to a `ChatRequest`."""

import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from slotwise.core.messages import (
    ChatRequest,
    Constraint,
    Json,
    Message,
    Thinking,
    Tool,
    ToolCall,
    ToolChoice,
)
from slotwise.protocols import content, limits
from slotwise.protocols.blocks import REASONING_FORMAT, unseal
from slotwise.protocols.body import convert, missing
from slotwise.protocols.knobs import Knobs, Limit, Stops


class Source(Struct):
    type: str | None = None
    data: str | None = None
    content: "str | list[Block] | None" = None


class Block(Struct):
    """Any content block. `type` says which of the other fields count."""

    type: str
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    tool_name: str | None = None
    is_error: bool | None = None
    content: Any = None  # the results of Anthropic's own tools come in many shapes
    source: str | Source | None = None

    def parts(self, at: str) -> Iterator["str | content.Media"]:
        """What the model reads of this block as text."""
        match self.type, self.source:
            case "text", _:
                yield self.text or ""
            case "image", _:
                yield content.Media("image")
            case "document", Source(type="text", data=data):
                yield data or ""
            case "document", Source(type="content", content=blocks):
                yield from _parts(_blocks(blocks), f"{at}.source.content")
            case "document" | "container_upload", _:
                yield content.Media("file")
            case "search_result", source:
                yield f"From {source}:"
                yield from self._inner(at)
            case "tool_reference", _:
                yield self.tool_name or ""

    def call(self, at: str) -> ToolCall:
        name = convert(self.name, str, f"{at}.name")
        return ToolCall(self.id or "", name, json.dumps(self.input or {}, ensure_ascii=False))

    def result(self, at: str) -> Message:
        text = content.join(self._inner(at), newest=False, param=at)
        return Message(
            "tool", f"Error: {text}" if self.is_error else text, call_id=self.tool_use_id
        )

    def _inner(self, at: str) -> Iterator["str | content.Media"]:
        given: Any = convert(self.content, _Content, f"{at}.content")  # type: ignore[arg-type]
        return _parts(_blocks(given), f"{at}.content")


_Content = str | list[Block] | None


def _blocks(given: _Content) -> list[Block]:
    return [Block("text", given)] if isinstance(given, str) else given or []


def _parts(blocks: Iterable[Block], at: str) -> Iterator[str | content.Media]:
    for i, block in enumerate(blocks):
        yield from block.parts(f"{at}[{i}]")


class AnthropicMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]

    def read(self, at: str, newest: bool) -> list[Message]:
        """Tool results travel in a user message. Each becomes a message, before the user's."""
        blocks = _blocks(self.content)
        results = [b.result(f"{at}[{i}]") for i, b in enumerate(blocks) if b.type == "tool_result"]
        calls = tuple(b.call(f"{at}[{i}]") for i, b in enumerate(blocks) if b.type == "tool_use")
        thoughts = [b.thinking or unseal(b.signature) for b in blocks if b.type == "thinking"]
        text = content.join(filter(None, _parts(blocks, at)), newest=newest, param=at)
        if results and not text and not calls:
            return results
        return [*results, Message(self.role, text, "\n".join(thoughts), calls)]


class AnthropicTool(Struct):
    name: str | None = None
    type: str | None = None
    description: str | None = None
    input_schema: Any = None  # however odd, a schema does not fail the request
    strict: bool | None = None

    def read(self, at: str) -> Tool:
        if not self.name:
            raise missing(f"{at}.name")
        schema = self.input_schema if isinstance(self.input_schema, dict) else None
        return Tool(self.name, self.description or "", schema, bool(self.strict))


class AnthropicChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def read(self) -> ToolChoice:
        parallel = not self.disable_parallel_tool_use
        if self.type == "auto" or self.type == "none":
            return ToolChoice(self.type, None, parallel)
        name = convert(self.name, str, "tool_choice.name") if self.type == "tool" else None
        return ToolChoice("required", name, parallel)


class ThinkingOptions(Struct):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Limit | None = None
    display: str | None = None


class OutputFormat(Struct):
    schema: Json


class OutputConfig(Struct):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesBody(Knobs, kw_only=True):
    model: str | None = None  # any name is accepted
    messages: Annotated[list[AnthropicMessage], Meta(min_length=1, max_length=limits.MESSAGES)]
    system: str | list[Block] | None = None
    stop_sequences: Stops | None = None
    tools: Annotated[list[AnthropicTool], Meta(max_length=limits.TOOLS)] | None = None
    tool_choice: AnthropicChoice | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the earlier name of output_config.format
    chat_template_kwargs: Json | None = None

    def request(self) -> ChatRequest:
        system = content.join(_parts(_blocks(self.system), "system"), newest=False, param="system")
        messages = [Message("system", system)] if system else []
        newest = content.newest_user_message([message.role for message in self.messages])
        for i, message in enumerate(self.messages):
            messages += message.read(f"messages[{i}].content", i == newest)
        config = self.output_config or OutputConfig()
        format = config.format or self.output_format
        return ChatRequest(
            tuple(messages),
            tuple(
                tool.read(f"tools[{i}]")
                for i, tool in enumerate(self.tools or ())
                # The other types are Anthropic's own, which come without a schema.
                if tool.type in (None, "custom") or tool.input_schema
            ),
            self.tool_choice.read() if self.tool_choice else ToolChoice(),
            Constraint(format.schema, param="output_config.format") if format else Constraint(),
            self._thinking(config.effort or None),
            self.stop_sequences or (),
            self.chat_template_kwargs or {},
        )

    def _thinking(self, effort: str | None) -> Thinking:
        """Adaptive thinking leaves it to the model and the server's flags."""
        asked = self.thinking or ThinkingOptions("adaptive")
        enabled = {"enabled": True, "disabled": False}.get(asked.type)
        return Thinking(enabled, effort, asked.budget_tokens if enabled else None, REASONING_FORMAT)
