"""The body of POST /v1/messages, mapped to a `ChatRequest`."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from slotwise.core.messages import ChatRequest, Constraint, Json, Message, Thinking, ToolChoice
from slotwise.protocols import limits
from slotwise.protocols.anthropic.history import BlockReader, Content
from slotwise.protocols.anthropic.tools import AnthropicChoice, AnthropicTool, declare_tools
from slotwise.protocols.blocks import REASONING_FORMAT
from slotwise.protocols.body import missing
from slotwise.protocols.knobs import Knobs, Limit, Stops


class ThinkingOptions(Struct):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Limit | None = None
    display: str | None = None


class OutputFormat(Struct):
    schema: Json

    def read(self) -> Constraint:
        return Constraint(self.schema, param="output_config.format", strict=False)


class OutputConfig(Struct):
    effort: str | None = None
    format: OutputFormat | None = None


class AnthropicMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: Content = None
    output_config: OutputConfig | None = None  # on a system message: the effort from here on


class MessagesBody(Knobs, kw_only=True):
    model: str | None = None  # any name is accepted
    messages: Annotated[list[AnthropicMessage], Meta(min_length=1, max_length=limits.MESSAGES)]
    system: Content = None
    stop_sequences: Stops | None = None
    tools: Annotated[list[AnthropicTool], Meta(max_length=limits.TOOLS)] | None = None
    tool_choice: AnthropicChoice | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the earlier name of output_config.format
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
        format = (self.output_config and self.output_config.format) or self.output_format
        return ChatRequest(
            tuple(messages),
            toolset.offer(choice),
            choice,
            format.read() if format else Constraint(),
            self._thinking(),
            self.stop_sequences or (),
            self.chat_template_kwargs or {},
        )

    def _thinking(self) -> Thinking:
        """Here an effort is about the whole reply: it sizes a thought, but asks for none."""
        configs = [self.output_config, *(message.output_config for message in self.messages)]
        efforts = [config.effort for config in configs if config and config.effort]
        effort = efforts[-1] if efforts else None
        enabled = budget = None  # as the server's flags say
        match self.thinking:
            case ThinkingOptions(type="enabled"):
                enabled, budget = True, self.thinking.budget_tokens
            case ThinkingOptions(type="disabled"):
                enabled = False
            case None if effort:  # a client that knows of efforts turns thinking off in this way
                enabled = False
        return Thinking(enabled, None, budget, REASONING_FORMAT, default_effort=effort)
