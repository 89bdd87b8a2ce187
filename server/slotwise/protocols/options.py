"""The objects of options that the chat protocols share, each in every vendor's spelling."""

from typing import Literal

from msgspec import Struct

from slotwise.core.messages import Constraint, Json, Thinking
from slotwise.protocols.body import missing
from slotwise.protocols.knobs import Limit, first

_SWITCHES = {"enabled": True, "disabled": False}


class ThinkingOptions(Struct):
    """Anthropic's `thinking`, which others have adopted, or OpenAI's `reasoning`."""

    type: Literal["enabled", "disabled", "adaptive", "auto", "between_tools"] | None = None
    enabled: bool | None = None
    effort: str | None = None
    budget_tokens: Limit | None = None
    max_tokens: Limit | None = None  # OpenRouter's name for it
    display: str | None = None  # on Messages
    summary: str | None = None  # on Responses
    generate_summary: str | None = None  # its earlier name

    def read(self) -> Thinking:
        enabled = _SWITCHES.get(self.type or "", self.enabled)
        if enabled is False:
            return Thinking(enabled)
        return Thinking(enabled, self.effort or None, first(self.budget_tokens, self.max_tokens))


class NamedSchema(Struct):
    name: str | None = None
    schema: Json | None = None
    strict: bool | None = None


class AnswerFormat(NamedSchema, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"] | None = None
    json_schema: NamedSchema | None = None  # chat completions nest the fields in this

    def read(self, param: str, schema_at: str = "schema") -> Constraint:
        named = self.json_schema or self
        schema = first(named.schema, self.schema)
        if schema is None and self.type == "json_schema":
            raise missing(f"{param}.{schema_at}")
        if self.type == "text" or (self.type is None and schema is None):
            return Constraint()
        return Constraint(schema or {"type": "object"}, param=param, strict=bool(named.strict))
