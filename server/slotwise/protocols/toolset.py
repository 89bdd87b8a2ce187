"""The tools of a conversation, which its history may add to and take from.

Templates list tools at the top of the prompt, so listing a late one would change every token after
it. Such a tool stays deferred, and the history gets its definition as text, where it was loaded.
For the same reason a removed tool stays listed, unless a call is required.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from slotwise.core.errors import FieldError, RequestError
from slotwise.core.logs import log_once
from slotwise.core.messages import Tool, ToolChoice
from slotwise.protocols import limits
from slotwise.protocols.content import json_text


class Toolset:
    def __init__(self) -> None:
        self._tools: dict[str, Tool] = {}
        self._loaded: set[str] = set()  # deferred, and defined in the history
        self._removed: set[str] = set()
        self._hosted: dict[str, str] = {}  # the type of each, by name
        self._changes = 0

    @property
    def names(self) -> list[str]:
        return [name for name in self._tools if name not in self._removed]

    def declare(self, tool: Tool) -> None:
        self._tools[tool.name] = tool
        if len(self._tools) > limits.TOOLS:
            raise FieldError("tools", f"over {limits.TOOLS} tools")

    def skip_hosted(self, type: str, name: str | None = None) -> None:
        """For a tool that only its vendor can run, or whose schema only its vendor has."""
        log_once("tools of type %r are their vendor's own: the model is not offered them", type)
        self._hosted[name or type] = type

    def add(self, tool: Tool) -> str:
        """Adds a tool that the history defines, and returns the text that stands there."""
        known = self._tools.get(tool.name)
        if known is None or replace(known, deferred=tool.deferred) != tool:
            self.declare(replace(tool, deferred=known is None or known.deferred))
            self._loaded.discard(tool.name)
        return self.load(tool.name)

    def load(self, name: str) -> str:
        """The text for a reference to a tool. Only the first one spells its definition out."""
        self._count_change()
        self._removed.discard(name)
        tool = self._tools.get(name)
        if tool is None:
            return name
        if not tool.deferred or name in self._loaded:
            return f"You can call the tool {name}."
        self._loaded.add(name)
        fields = {"name": name, "description": tool.description, "parameters": tool.parameters}
        return f"You can now call this tool, like any other:\n{json_text(fields)}"

    def remove(self, name: str) -> str:
        self._count_change()
        self._removed.add(name)
        return f"You can no longer call the tool {name}."

    def offer(self, choice: ToolChoice, allowed: Iterable[str] | None = None) -> tuple[Tool, ...]:
        """The tools for the next turn. Refuses a request that depends on a hosted one."""
        names = self.names
        if choice.name in self._hosted and choice.name not in names:
            raise hosted_tool_error(self._hosted[choice.name], "tool_choice")
        if self._hosted and not names and choice.mode != "none":
            # The client would present the model's guess as that tool's result.
            raise hosted_tool_error(next(iter(self._hosted.values())), "tools")
        if choice.name in names and choice.name not in self._loaded:
            self.declare(replace(self._tools[choice.name], deferred=False))
        if allowed is None and choice.mode != "required":
            return tuple(self._tools.values())
        kept = set(names if allowed is None else allowed)
        return tuple(self._tools[name] for name in names if name in kept)

    def _count_change(self) -> None:
        """One short reference can name a thousand tools, and each change is a line of text."""
        self._changes += 1
        if self._changes > limits.MESSAGES:
            reason = f"the history loads or removes them over {limits.MESSAGES} times"
            raise FieldError("tools", reason)


def hosted_tool_error(type: str, param: str) -> RequestError:
    need = f"this request needs {type[:80]!r}, which only its vendor's servers provide"
    return FieldError(param, f"{need}; declare a tool with a schema, and run it in the client")
