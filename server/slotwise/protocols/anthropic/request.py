"""The body of POST /v1/messages, mapped to a `ChatRequest`."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import replace

from slotwise.core.logs import log_once
from slotwise.core.messages import ChatRequest, Json, Message, Role, Thinking, ToolCall, ToolChoice
from slotwise.protocols import content, limits
from slotwise.protocols.anthropic.tools import (
    AnthropicChoice,
    AnthropicTool,
    ChangedTool,
    declare_tools,
)
from slotwise.protocols.blocks import REASONING_FORMAT, decode_reasoning
from slotwise.protocols.body import convert, missing
from slotwise.protocols.fields import AnswerFormat, GenerationFields, StopStrings, ThinkingOptions
from slotwise.protocols.toolset import Toolset

Content = str | list[Json] | None


class DocumentSource(Struct):
    type: str | None = None
    data: str | None = None
    content: Content = None


class ContentBlock(Struct):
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
    source: str | DocumentSource | None = None
    title: str | None = None
    context: str | None = None
    tool: ChangedTool | None = None
    tool_changes: list[Json] | None = None


class _LocatedBlock(NamedTuple):
    block: ContentBlock
    raw: Json
    at: str  # its place in the request, for errors to name


class BlockReader:
    """Reads content blocks into messages, in order, since they may load and remove tools."""

    def __init__(self, toolset: Toolset) -> None:
        self._toolset = toolset

    def messages(self, role: Role, given: Content, at: str) -> Iterator[Message]:
        """Tool results and summaries are blocks there, and messages of their own here."""
        pending: list[_LocatedBlock] = []
        apart = False
        for located in _blocks(given, at):
            if not (message := self._own_message(located)):
                pending.append(located)
                continue
            # A hosted tool's result follows its call within one assistant message.
            if role == "assistant" and pending:
                yield self._message(role, pending)
                pending = []
            apart = True
            yield message
        rest = self._message(role, pending)
        if rest != Message(role) or not apart:
            yield rest

    def text(self, given: Content, at: str) -> str:
        return content.join(self._inner(given, at))

    def _own_message(self, located: _LocatedBlock) -> Message | None:
        block, raw, at = located
        if block.type == "compaction" and block.content:
            summary = self.text(block.content, f"{at}.content")
            changes = self._inner(block.tool_changes, f"{at}.tool_changes")
            lines = ["A summary of the conversation so far:", summary, *changes]
            return Message("user", "\n".join(lines))
        if block.type in ("tool_result", "mcp_tool_result"):
            text = self.text(block.content, f"{at}.content")
        elif block.type.endswith("_tool_result"):
            text = content.json_text(content.readable_fields(raw).get("content", ""))
        else:
            return None
        text = content.prefixed("Error: ", text) if block.is_error else text
        return Message("tool", text, call_id=block.tool_use_id)

    def _message(self, role: Role, blocks: list[_LocatedBlock]) -> Message:
        texts: list[str] = []
        reasoning, calls = [], []
        for located in blocks:
            block = located.block
            if block.type == "thinking":
                reasoning.append(block.thinking or decode_reasoning(block.signature))
            elif block.type.endswith("tool_use"):
                name = convert(block.name, str, f"{located.at}.name")
                calls.append(ToolCall(block.id or "", name, content.json_text(block.input or {})))
            else:
                texts += filter(None, self._texts(located))
        return Message(role, content.join(texts), "\n".join(reasoning), tuple(calls))

    def _inner(self, given: Any, at: str) -> Iterator[str]:
        for located in _blocks(given, at):
            yield from self._texts(located)

    def _texts(self, located: _LocatedBlock) -> Iterator[str]:
        block, raw, at = located
        match block.type:
            case "text":
                yield block.text or ""
            case "image" | "audio" | "video":
                yield content.media(raw, at)
            case "container_upload":
                yield content.media_note(block.type)
            case "document":
                yield from filter(None, (block.title, block.context))
                yield from self._document(block.source, f"{at}.source")
            case "search_result":
                yield f"From {block.source}:"
                yield from filter(None, (block.title,))
                yield from self._inner(block.content, f"{at}.content")
            case "tool_reference":
                yield self._toolset.load(block.tool_name or "")
            case "tool_addition" | "tool_removal" if block.tool:
                yield block.tool.apply(block.type, self._toolset, f"{at}.tool")
            case "redacted_thinking" | "fallback" | "compaction":
                log_once("blocks of type %r hold nothing that this model can read", block.type)
            case _:
                yield content.as_data(raw)

    def _document(self, source: str | DocumentSource | None, at: str) -> Iterator[str]:
        match source:
            case DocumentSource(type="text"):
                yield source.data or ""
            case DocumentSource(type="content"):
                yield from self._inner(source.content, f"{at}.content")
            case _:
                yield content.media_note("file")


def _blocks(given: Any, at: str) -> Iterator[_LocatedBlock]:
    if isinstance(given, str):
        yield _LocatedBlock(ContentBlock("text", given), {}, at)
    elif given is not None:
        for i, raw in enumerate(convert(given, list[Json], at)):
            yield _LocatedBlock(convert(raw, ContentBlock, f"{at}[{i}]"), raw, f"{at}[{i}]")


class OutputConfig(Struct):
    effort: str | None = None
    format: AnswerFormat | None = None


class AnthropicMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: Content = None
    output_config: OutputConfig | None = None  # on a system message: the effort from here on


class MessagesBody(GenerationFields, kw_only=True):
    unsupported: ClassVar = GenerationFields.unsupported | {
        "mcp_servers": "run the tools in the client",
        "container": "run the tools in the client",
        "thread": "send the whole conversation",
        "compaction": "ask for a summary in a message",
    }

    messages: Annotated[list[AnthropicMessage], Meta(min_length=1, max_length=limits.MESSAGES)]
    system: Content = None
    stop_sequences: StopStrings | None = None
    tools: Annotated[list[AnthropicTool], Meta(max_length=limits.TOOLS)] | None = None
    tool_choice: AnthropicChoice | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig | None = None
    output_format: AnswerFormat | None = None  # the earlier name of output_config.format
    chat_template_kwargs: Json | None = None

    def request(self) -> ChatRequest:
        toolset = declare_tools(self.tools or [])
        reader = BlockReader(toolset)
        system = reader.text(self.system, "system")
        messages = [Message("system", system)] if system else []
        for i, message in enumerate(self.messages):
            if message.content is None and message.output_config is None:
                raise missing(f"messages[{i}].content")
            messages += reader.messages(message.role, message.content, f"messages[{i}].content")
        choice = self.tool_choice.read() if self.tool_choice else ToolChoice()
        config = self.output_config or OutputConfig()
        format = config.format or self.output_format or AnswerFormat()
        return ChatRequest(
            tuple(messages),
            toolset.offer(choice),
            choice,
            format.read("output_config.format"),
            self._thinking(),
            self.stop_sequences or (),
            self.chat_template_kwargs or {},
        )

    def _thinking(self) -> Thinking:
        """Here an effort is about the whole reply: it sizes reasoning, but asks for none."""
        configs = [self.output_config, *(message.output_config for message in self.messages)]
        efforts = [config.effort for config in configs if config and config.effort]
        effort = efforts[-1] if efforts else None
        if self.thinking:
            asked = self.thinking.read()
        else:  # a client that knows of efforts turns thinking off in this way
            asked = Thinking(enabled=False if effort else None)
        return replace(asked, format=REASONING_FORMAT, default_effort=effort)
