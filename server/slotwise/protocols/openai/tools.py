"""A tool as both of OpenAI's APIs define it.

A custom tool takes free text. The model sees it as a function with one string, `input`.
"""

import json
import re
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from slotwise.core.messages import Tool, ToolCall
from slotwise.core.text import well_formed
from slotwise.protocols.content import json_text

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# Whole characters of a JSON string. The first half of a surrogate pair waits for the second.
_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?i:(?!d[89ab])[0-9a-f]{4})'
    r"|\\u[0-9a-fA-F]{4}(?:\\u[0-9a-fA-F]{4}|(?=[^\\]|\\[^u])))*+"
)


class InputGrammar(Struct):
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None
    grammar: "InputGrammar | None" = None  # chat completions nest the fields in this

    def lark(self) -> str | None:
        if self.grammar:
            return self.grammar.lark()
        if self.definition is None or self.syntax != "regex":
            return self.definition
        escapes = {"/": r"\/", "\n": r"\n"}
        pattern = re.sub(r"\\.|[/\n]", lambda m: escapes.get(m[0], m[0]), self.definition)
        return f"start: /{pattern}/"


class ToolDefinition(Struct, kw_only=True):
    name: Annotated[str, Meta(min_length=1)]
    description: str | None = None
    parameters: Any = None  # however odd, a schema does not fail the request
    strict: bool | None = None
    format: InputGrammar | None = None

    def as_function(self) -> Tool:
        parameters = self.parameters if isinstance(self.parameters, dict) else None
        return Tool(self.name, self.description or "", parameters, bool(self.strict))

    def as_custom(self) -> Tool:
        lark = self.format.lark() if self.format else None
        text = {"type": "string"}
        if lark:
            text["description"] = f"Plain text that matches this Lark grammar:\n{lark}"
        schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return Tool(self.name, self.description or "", schema, input_grammar=lark)


class CalledTool(Struct):
    name: str
    arguments: Any = None  # JSON text, but some clients send the object itself
    input: str | None = None  # of a custom tool

    def read(self, id: str | None) -> ToolCall:
        arguments = self.arguments if self.input is None else {"input": self.input}
        return ToolCall(id or "", self.name, json_text(arguments))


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
