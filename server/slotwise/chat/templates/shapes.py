"""Messages and tools as the plain objects that a template reads."""

import json
from typing import Any, NamedTuple

from slotwise.core.messages import Json, Message, Tool, ToolCall

# Where templates look for past reasoning, the most usual first. "content" is a typed part of it.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "tool_plan", "content")
_TYPES = ("string", "number", "integer", "boolean", "object", "array")


class Shape(NamedTuple):
    """The ways in which templates differ about one message. The defaults are the usual ones."""

    parts: bool = False  # content is a list of typed parts
    text_arguments: bool = False  # arguments are JSON text, not an object
    reasoning_key: str = REASONING_KEYS[0]
    reasoning_always: bool = False  # the key must be there even if it is empty

    def message(self, message: Message) -> Json:
        parts = [{"type": "text", "text": message.content}]
        shaped: Json = {"role": message.role, "content": parts if self.parts else message.content}
        if message.reasoning and self.reasoning_key == "content":
            shaped["content"] = [{"type": "thinking", "thinking": message.reasoning}, *parts]
        elif message.reasoning or (self.reasoning_always and message.role == "assistant"):
            shaped[self.reasoning_key] = message.reasoning
        if message.name:
            shaped["name"] = message.name
        if message.call_id:
            shaped["tool_call_id"] = message.call_id
        if message.calls:
            shaped["tool_calls"] = [self._call(call) for call in message.calls]
        return shaped

    def _call(self, call: ToolCall) -> Json:
        arguments = call.arguments if self.text_arguments else arguments_of(call)
        function = {"name": call.name, "arguments": arguments}
        return {"type": "function", "function": function, "id": call.id}


def arguments_of(call: ToolCall) -> Json:
    """A past call's arguments as an object. What is no object is kept, as text."""
    try:
        value: Any = json.loads(call.arguments.strip() or "null")
    except (ValueError, RecursionError):
        value = call.arguments
    if value is None:
        return {}
    return value if isinstance(value, dict) else {"invalid_arguments": call.arguments}


def declaration(tool: Tool) -> Json:
    parameters = tool.parameters or {}
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def simplified(tool: Tool) -> Tool:
    """The tool with a schema that any template can walk, and the real one in its description."""
    schema = tool.parameters or {}
    given, required = schema.get("properties"), schema.get("required")
    properties = {
        name: {"type": _first_type(value), "description": ""}
        for name, value in (given.items() if isinstance(given, dict) else ())
    }
    needed = [name for name in properties if isinstance(required, list) and name in required]
    plain = {"type": "object", "properties": properties, "required": needed}
    note = f"\nParameters, as JSON Schema: {json.dumps(schema, ensure_ascii=False)}"
    return Tool(tool.name, tool.description + note if schema else tool.description, plain)


def _first_type(schema: Any) -> str:
    named = schema.get("type") if isinstance(schema, dict) else None
    types = named if isinstance(named, list) else [named]
    return next((type for type in types if type in _TYPES), "string")
