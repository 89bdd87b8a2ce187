"""The tools of a Messages request."""

from typing import Any, Literal

from msgspec import Struct

from slotwise.core.messages import Tool, ToolChoice
from slotwise.protocols.body import convert, missing
from slotwise.protocols.content import json_text
from slotwise.protocols.toolset import Toolset


class AnthropicTool(Struct):
    name: str | None = None
    type: str | None = None
    description: str | None = None
    input_schema: Any = None  # however odd, a schema does not fail the request
    input_examples: list[Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    @property
    def hosted(self) -> bool:
        """Anthropic's own tools have a type in place of a schema."""
        return self.type not in (None, "custom") and not self.input_schema

    def read(self, at: str, *, may_defer: bool = True) -> Tool:
        if not self.name:
            raise missing(f"{at}.name")
        examples = [f"Example input: {json_text(each)}" for each in self.input_examples or ()]
        return Tool(
            self.name,
            "\n".join(filter(None, [self.description, *examples])),
            self.input_schema if isinstance(self.input_schema, dict) else None,
            bool(self.strict),
            deferred=may_defer and bool(self.defer_loading),
        )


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


class ChangedTool(Struct):
    """What a `tool_addition` or `tool_removal` block is about."""

    type: str
    name: str | None = None
    definition: AnthropicTool | None = None

    def apply(self, change: str, toolset: Toolset, at: str) -> str:
        """Returns the text that tells the model of the change."""
        if self.type == "tool_reference":
            name = convert(self.name, str, f"{at}.name")
            return toolset.load(name) if change == "tool_addition" else toolset.remove(name)
        if self.definition and not self.definition.hosted:
            return toolset.add(self.definition.read(f"{at}.definition"))
        toolset.skip_hosted(str(self.definition.type) if self.definition else self.type)
        return ""


def declare_tools(tools: list[AnthropicTool]) -> Toolset:
    """Where only Anthropic's own search would find the deferred tools, they are listed."""
    hosted_search = any(tool.hosted and str(tool.type).startswith("tool_search") for tool in tools)
    toolset = Toolset()
    for i, tool in enumerate(tools):
        if tool.hosted:
            toolset.skip_hosted(str(tool.type), tool.name)
        else:
            toolset.declare(tool.read(f"tools[{i}]", may_defer=not hosted_search))
    return toolset
