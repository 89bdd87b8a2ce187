"""Responses has several kinds of tool; a model knows one, the function.

A tool in a namespace gets a longer name. A custom tool, which takes free text, becomes a function
with one string parameter. Hosted tools, such as web search, need OpenAI's servers and are skipped.
"""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from slotwise.core.errors import RequestError
from slotwise.core.messages import Json, Tool, ToolChoice
from slotwise.core.text import well_formed
from slotwise.protocols import limits
from slotwise.protocols.body import convert

_SERVED = ("function", "custom", "namespace")
_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# Whole characters of a JSON string. The first half of a surrogate pair waits for the second.
_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?i:(?!d[89ab])[0-9a-f]{4})'
    r"|\\u[0-9a-fA-F]{4}(?:\\u[0-9a-fA-F]{4}|(?=[^\\]|\\[^u])))*+"
)


class Format(Struct):
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None

    def lark(self) -> str | None:
        if self.definition is None or self.syntax != "regex":
            return self.definition
        escapes = {"/": r"\/", "\n": r"\n"}
        pattern = re.sub(r"\\.|[/\n]", lambda m: escapes.get(m[0], m[0]), self.definition)
        return f"start: /{pattern}/"


class Declared(Struct):
    type: str
    name: Annotated[str, Meta(min_length=1)]
    description: str | None = None
    parameters: Any = None  # however odd, a schema does not fail the request
    strict: bool | None = None
    format: Format | None = None
    tools: list[Json] | None = None
    namespace: str | None = None

    def read(self) -> Tool:
        name, description = full_name(self.name, self.namespace), self.description or ""
        if self.type == "function":
            parameters = self.parameters if isinstance(self.parameters, dict) else None
            return Tool(name, description, parameters, bool(self.strict))
        grammar = self.format.lark() if self.format else None
        text = {"type": "string"}
        if grammar:
            text["description"] = f"Plain text that matches this Lark grammar:\n{grammar}"
        schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return Tool(name, description, schema, input_grammar=grammar)


class Choice(Struct):
    type: str
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: list["Choice"] = []

    @property
    def full_name(self) -> str:
        return full_name(self.name or "", self.namespace)


def full_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def served(tools: Iterable[Json]) -> list[Json]:
    return [tool for tool in tools if tool.get("type") in _SERVED]


class Toolbox:
    """A request's tools, by the names that the model sees."""

    def __init__(self) -> None:
        self._tools: dict[str, Declared] = {}

    def add(self, tools: Iterable[Json], at: str) -> None:
        for tool in _declared(tools, at, None):
            self._tools[full_name(tool.name, tool.namespace)] = tool
            if len(self._tools) > limits.TOOLS:
                raise RequestError(f"tools: over {limits.TOOLS} tools", param="tools")

    def find(self, name: str) -> Declared:
        """The tool that the model means. A made-up one is for the client to refuse."""
        return self._tools.get(name) or Declared("function", name)

    def offer(
        self, choice: Literal["auto", "none", "required"] | Choice, parallel: bool
    ) -> tuple[tuple[Tool, ...], ToolChoice]:
        tools = tuple(tool.read() for tool in self._tools.values())
        if isinstance(choice, str):
            return tools, ToolChoice(choice, None, parallel)
        if choice.type == "allowed_tools":
            names = {each.full_name for each in choice.tools}
            allowed = tuple(tool for tool in tools if tool.name in names)
            return allowed, ToolChoice(choice.mode, None, parallel)
        if choice.type not in ("function", "custom") or not choice.name:
            message = "tool_choice: only a function or a custom tool can be chosen, by its name"
            raise RequestError(message, param="tool_choice")
        return tools, ToolChoice("required", choice.full_name, parallel)


def _declared(tools: Iterable[Json], at: str, group: Declared | None) -> Iterator[Declared]:
    for i, entry in enumerate(tools):
        if "type" not in entry or entry["type"] in _SERVED:
            tool = convert(entry, Declared, f"{at}[{i}]")
            if group:
                tool.namespace = group.name
                if i == 0 and group.description:  # what holds for the whole group is said once
                    tool.description = f"{group.description}\n\n{tool.description or ''}".strip()
            if tool.type == "namespace":
                yield from _declared(tool.tools or (), f"{at}[{i}].tools", tool)
            else:
                yield tool


class InputReader:
    """A custom tool's text, read out of `{"input": "..."}` while that is being written."""

    def __init__(self) -> None:
        self._unread = ""
        self._inside = False

    def feed(self, piece: str) -> str:
        self._unread += piece
        if not self._inside:
            if not (opening := _OPENING.match(self._unread)):
                return ""
            self._inside, self._unread = True, self._unread[opening.end() :]
        found = _CHARACTERS.match(self._unread)
        assert found is not None
        self._unread = self._unread[found.end() :]
        return well_formed(json.loads(f'"{found[0]}"', strict=False))

    def rest(self) -> str:
        """Where the model chose another shape: its only string, or else all that it wrote."""
        if self._inside:
            return ""
        try:
            (only,) = json.loads(self._unread).values()
        except (ValueError, AttributeError, RecursionError):
            return self._unread
        return well_formed(only) if isinstance(only, str) else self._unread
