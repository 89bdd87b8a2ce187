"""Responses has several kinds of tool; a model knows one, the function.

A tool in a namespace gets a longer name. A custom tool and the client's tool search become
functions too, and their calls are turned back on the way out.
"""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from slotwise.core.errors import RequestError
from slotwise.core.messages import Json, Tool, ToolChoice
from slotwise.protocols.body import convert
from slotwise.protocols.custom_tools import InputGrammar, custom_tool
from slotwise.protocols.toolset import Toolset, hosted_tool_error

TOOL_SEARCH = "tool_search"  # the tool's type, and the name that the model calls it by


class ResponsesTool(Struct):
    type: str
    name: Annotated[str, Meta(min_length=1)]
    description: str | None = None
    parameters: Any = None  # however odd, a schema does not fail the request
    strict: bool | None = None
    format: InputGrammar | None = None
    tools: list[Json] | None = None
    namespace: str | None = None
    defer_loading: bool | None = None
    execution: str | None = None

    def read(self) -> Tool:
        name, description = full_name(self.name, self.namespace), self.description or ""
        if self.type == "custom":
            tool = custom_tool(name, description, self.format)
        else:
            parameters = self.parameters if isinstance(self.parameters, dict) else None
            tool = Tool(name, description, parameters, bool(self.strict))
        return replace(tool, deferred=bool(self.defer_loading))


class ToolReference(Struct):
    type: str
    name: str | None = None
    namespace: str | None = None

    @property
    def full_name(self) -> str:
        return full_name(self.name or self.type, self.namespace)


class ResponsesChoice(ToolReference):
    mode: Literal["auto", "required"] = "auto"
    tools: list[ToolReference] = []


class ToolEntry(Struct):
    definition: Json | None = None
    reference: ToolReference | None = None


class ToolUpdate(Struct):
    add: list[ToolEntry] | None = None
    remove: list[ToolReference] | None = None
    replace: list[ToolEntry] | None = None


def full_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def served(tools: Iterable[Json]) -> list[Json]:
    return [tool for tool in tools if _is_served(tool)]


def _is_served(tool: Json) -> bool:
    if tool.get("type") == TOOL_SEARCH:
        return tool.get("execution") == "client"
    return tool.get("type", "function") in ("function", "custom", "namespace")


class ResponsesTools:
    """A request's tools, by the names that the model sees."""

    def __init__(self) -> None:
        self._toolset = Toolset()
        self._declared: dict[str, ResponsesTool] = {}

    def declare(self, tools: Iterable[Json], at: str) -> None:
        """For the tools that a conversation starts with."""
        for tool in self._read(tools, at):
            self._toolset.declare(tool)
        if self.find(TOOL_SEARCH).type != TOOL_SEARCH:
            self._toolset.list_deferred()

    def add(self, tools: Iterable[Json], at: str) -> str:
        """For tools that come later. Returns the text that defines them."""
        return "\n".join(self._toolset.add(tool) for tool in self._read(tools, at))

    def update(self, update: ToolUpdate, at: str) -> str:
        """Returns the text that tells the model of the change."""
        toolset = self._toolset
        before = toolset.names
        if update.replace is not None:
            for name in before:
                toolset.remove(name)
        lines = []
        for entry in update.replace or update.add or ():
            if entry.definition:
                lines.append(self.add([entry.definition], at))
            elif entry.reference:
                lines += map(toolset.load, self._names(entry.reference))
        for reference in update.remove or ():
            for name in self._names(reference):
                toolset.remove(name)
        after = set(toolset.names)
        lines += (toolset.remove(name) for name in before if name not in after)
        return "\n".join(filter(None, lines))

    def find(self, name: str) -> ResponsesTool:
        """The tool that the model means. A made-up one is for the client to refuse."""
        return self._declared.get(name) or ResponsesTool("function", name)

    def offer(
        self, given: Literal["auto", "none", "required"] | ResponsesChoice, parallel: bool
    ) -> tuple[tuple[Tool, ...], ToolChoice]:
        allowed = None
        if isinstance(given, str):
            choice = ToolChoice(given, None, parallel)
        elif given.type == "allowed_tools":
            choice = ToolChoice(given.mode, None, parallel)
            allowed = [name for reference in given.tools for name in self._names(reference)]
        elif given.type not in ("function", "custom"):
            raise hosted_tool_error(given.type, "tool_choice")
        elif not given.name:
            raise RequestError("tool_choice: the tool's name is missing", param="tool_choice")
        else:
            choice = ToolChoice("required", given.full_name, parallel)
        return self._toolset.offer(choice, allowed), choice

    def _names(self, reference: ToolReference) -> list[str]:
        if reference.type == "namespace":
            return [name for name, t in self._declared.items() if t.namespace == reference.name]
        return [reference.full_name] if reference.full_name in self._declared else []

    def _read(
        self, tools: Iterable[Json], at: str, group: ResponsesTool | None = None
    ) -> Iterator[Tool]:
        for i, entry in enumerate(tools):
            if not _is_served(entry):
                self._toolset.skip_hosted(str(entry["type"]))
                continue
            unnamed = {"name": TOOL_SEARCH} if entry.get("type") == TOOL_SEARCH else {}
            tool = convert(entry | unnamed, ResponsesTool, f"{at}[{i}]")
            if group:
                tool.namespace = group.name
                if i == 0 and group.description:  # what holds for the whole group is said once
                    tool.description = f"{group.description}\n\n{tool.description or ''}".strip()
            if tool.type == "namespace":
                yield from self._read(tool.tools or (), f"{at}[{i}].tools", tool)
            else:
                self._declared[full_name(tool.name, tool.namespace)] = tool
                yield tool.read()
