"""The body of POST /v1/messages, mapped to a `ChatRequest`."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from slotwise.core.messages import ChatRequest, Json, Message, Thinking, ToolChoice
from slotwise.protocols import limits
from slotwise.protocols.anthropic.history import BlockReader, Content
from slotwise.protocols.anthropic.tools import AnthropicChoice, AnthropicTool, declare_tools
from slotwise.protocols.blocks import REASONING_FORMAT
from slotwise.protocols.body import missing
from slotwise.protocols.fields import AnswerFormat, GenerationFields, StopStrings, ThinkingOptions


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
        """Here an effort is about the whole reply: it sizes a thought, but asks for none."""
        configs = [self.output_config, *(message.output_config for message in self.messages)]
        efforts = [config.effort for config in configs if config and config.effort]
        effort = efforts[-1] if efforts else None
        if self.thinking:
            asked = self.thinking.read()
        else:  # a client that knows of efforts turns thinking off in this way
            asked = Thinking(enabled=False if effort else None)
        return replace(asked, format=REASONING_FORMAT, default_effort=effort)
