"""Responses has several kinds of tool; a model knows one, the function.

A tool in a namespace gets a longer name. A custom tool and the client's tool search become
functions too, and their calls are turned back on the way out.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from slotwise.core.errors import FieldError
from slotwise.core.messages import Json, Tool, ToolChoice
from slotwise.protocols import limits
from slotwise.protocols.body import convert
from slotwise.protocols.openai.tools import ToolDefinition
from slotwise.protocols.toolset import Toolset, hosted_tool_error

TOOL_SEARCH = "tool_search"  # the tool's type, and the name that the model calls it by


class ResponsesTool(ToolDefinition, kw_only=True):
    type: str
    tools: list[Json] | None = None
    namespace: str | None = None
    defer_loading: bool | None = None

    def read(self) -> Tool:
        tool = self.as_custom() if self.type == "custom" else self.as_function()
        name = full_name(self.name, self.namespace)
        return replace(tool, name=name, deferred=bool(self.defer_loading))


class ToolReference(Struct):
    type: str
    name: str | None = None
    namespace: str | None = None

    @property
    def full_name(self) -> str:
        return full_name(self.name or self.type, self.namespace)


class ResponsesChoice(ToolReference):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[ToolReference], Meta(max_length=limits.TOOLS)] = []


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
        self._namespaces = defaultdict[str | None, set[str]](set)

    def declare(self, tools: Iterable[Json], at: str) -> None:
        """For the tools that a conversation starts with. With no search, none can be deferred."""
        declared = list(self._read(tools, at))
        searchable = self.find(TOOL_SEARCH).type == TOOL_SEARCH
        for tool in declared:
            self._toolset.declare(tool if searchable else replace(tool, deferred=False))

    def add(self, tools: Iterable[Json], at: str) -> str:
        """For tools that come later. Returns the text that defines them."""
        return "\n".join(self._toolset.add(tool) for tool in self._read(tools, at))

    def update(self, update: ToolUpdate, at: str) -> str:
        """Returns the text that tells the model of the change."""
        lines, kept = [], set()
        for entry in update.replace or update.add or ():
            for tool in self._read([entry.definition] if entry.definition else [], at):
                lines.append(self._toolset.add(tool))
                kept.add(tool.name)
            for name in self._names(entry.reference) if entry.reference else []:
                lines.append(self._toolset.load(name))
                kept.add(name)
        if update.replace is not None:
            lines += [self._toolset.remove(n) for n in self._toolset.names if n not in kept]
        for reference in update.remove or ():
            lines += map(self._toolset.remove, self._names(reference))
        return "\n".join(lines)

    def find(self, name: str) -> ResponsesTool:
        """The tool that the model means. A made-up one is for the client to refuse."""
        return self._declared.get(name) or ResponsesTool(type="function", name=name)

    def offer(
        self, given: Literal["auto", "none", "required"] | ResponsesChoice, parallel: bool
    ) -> tuple[tuple[Tool, ...], ToolChoice]:
        allowed = None
        if isinstance(given, str):
            choice = ToolChoice(given, None, parallel)
        elif given.type == "allowed_tools":
            choice = ToolChoice(given.mode, None, parallel, restricted=True)
            allowed = [name for reference in given.tools for name in self._names(reference)]
        elif given.type not in ("function", "custom"):
            raise hosted_tool_error(given.type, "tool_choice")
        elif not given.name:
            raise FieldError("tool_choice", "the tool's name is missing")
        else:
            choice = ToolChoice("required", given.full_name, parallel)
        return self._toolset.offer(choice, allowed), choice

    def _names(self, reference: ToolReference) -> list[str]:
        if reference.type == "namespace":
            return sorted(self._namespaces[reference.name])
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
                name = full_name(tool.name, tool.namespace)
                self._declared[name] = tool
                self._namespaces[tool.namespace].add(name)
                yield tool.read()
