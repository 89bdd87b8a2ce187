"""The options that a Responses request sets, and that an item of its input may change."""

from typing import Literal

from msgspec import Struct

from slotwise.core.messages import Constraint, Json
from slotwise.protocols.body import missing


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: Json | None = None
    strict: bool | None = None

    def read(self) -> Constraint:
        if self.type == "text":
            return Constraint()
        if self.schema is None and self.type == "json_schema":
            raise missing("text.format.schema")
        schema = self.schema or {"type": "object"}
        return Constraint(schema, param="text.format", strict=bool(self.strict))


class TextOptions(Struct):
    format: TextFormat | None = None


class ReasoningOptions(Struct):
    effort: str | None = None
