"""Random request bodies, grown from the server's own OpenAPI schemas.

Most values fit their schema, so that a body gets past validation and reaches templates, grammars
and samplers. A few do not, and the strings and numbers are those that tend to break things.
"""

import json
import re

TEXTS = [
    *("", " ", "a", "f", "Hi there", "\n\n", "\0", "é🦙", "\ud83e", "\ue000", "\u2028", "a" * 300),
    *("<|im_end|>", "<think>", "</think>", "<tool_call>", "{{ 7*7 }}", "%s{0}", "../x", "\\", '"'),
    *("{}", '{"a": 1}', '{"a": "\\ud83e"}', '{"a', "[]", "null", "0", "65", "nan", "1e999", "²"),
    *("auto", "any", "tool", "thinking", "image", "json_schema", "enabled"),
    *("user", "assistant", "system", "none", "low", "high", "top_k", "kt", "base64"),
    *('root ::= "a"', 'root ::= [a-z]+ "."', "root ::= root", 'root ::= "a"{9999}', 'start: "a"'),
]
INTEGERS = [0, 1, 1, 2, 2, 3, 5, 64, 100, -1, -2, 2**31 - 1, 2**31, 2**32, 2**64, -(2**63)]
NUMBERS = [0, 0.5, 0.9, 1, 1.5, 2, -1, 1e-45, 1e-300, 1e9, -1e9, 1e39, 1e308]
TYPES = ["object", "string", "integer", "number", "boolean", "array", "null"]
KEYWORDS = [
    *("type", "properties", "required", "items", "enum", "const", "anyOf", "oneOf", "allOf", "not"),
    *("$ref", "$defs", "pattern", "format", "minimum", "maximum", "minLength", "maxLength"),
    *("minItems", "maxItems", "additionalProperties", "description", "default", "multipleOf"),
    *("enable_thinking", "reasoning_effort", "messages", "tools", "bos_token"),
]
ITEM_KEYS = ["name", "content", "text", "arguments", "call_id", "id", "output", "input", "thinking"]
ITEM_TYPES = [
    *("message", "function_call", "function_call_output", "custom_tool_call", "reasoning"),
    *("function", "custom", "namespace", "text", "input_text", "tool_use", "tool_result"),
]
DAMAGE = [b"", b'"', b"\\", b"{", b"]", b",", b"\xff", b"\0", b"\\u", b"\\ud83e", b"NaN", b"-"]
COSTLY = {"n", "n_cmpl", "n_predict", "max_tokens", "max_completion_tokens", "max_output_tokens"}


def _shorten(value):
    """A valid request for a great deal of output finds nothing that a short one does not."""
    return (
        5
        if type(value) in (int, float, str) and value in (64, 100, "65", 1e9, 2**31 - 1)
        else value
    )


class Bodies:
    def __init__(self, random, schema, components):
        self._random = random
        self._components = components
        self._schema = schema
        self._last = None

    def next(self, blamed=None):
        """The bytes of a request; now and then they are not even JSON.

        Where the last one was refused for the field `blamed`, only that field is drawn anew.
        """
        name = re.match(r"\w*", blamed or "")[0]
        fresh = self._value(self._schema, 0)
        if isinstance(self._last, dict) and name in self._last and isinstance(fresh, dict):
            fresh = self._last | {name: fresh.get(name)}
        self._last, data = fresh, json.dumps(fresh).encode()
        if self._random.random() < 0.05:
            at, choice = self._random.randrange(len(data)), self._random.choice
            data = data[:at] + choice(DAMAGE) + data[at + choice([0, 1, 10_000]) :]
        return data

    def _value(self, schema, depth):
        random = self._random
        if depth > 12 or random.random() < 0.01:
            return self._anything(2)
        if "$ref" in schema:
            return self._value(self._components[schema["$ref"].rpartition("/")[2]], depth)
        if options := schema.get("anyOf"):
            given = [option for option in options if option.get("type") != "null"]
            return self._value(random.choice(given), depth)
        if "enum" in schema:
            return random.choice(schema["enum"])
        match schema.get("type"):
            case "object" if "properties" in schema:
                return self._record(schema, depth + 1)
            case "object" if values := schema.get("additionalProperties"):
                return {random.choice(TEXTS): self._value(values, depth + 1) for _ in self._few()}
            case "array":
                items = schema.get("prefixItems") or [schema.get("items", {}) for _ in self._few()]
                return [self._value(item, depth + 1) for item in items]
            case "string":
                return random.choice(TEXTS if random.random() < 0.9 else ITEM_TYPES)
            case "boolean":
                return random.random() < 0.5
            case "integer" | "number" as kind:
                low, high = schema.get("minimum", -1e400), schema.get("maximum", 1e400)
                numbers = INTEGERS if kind == "integer" else NUMBERS
                return random.choice([number for number in numbers if low <= number <= high])
        return random.choice([self._json_schema, self._item, self._item, self._anything])(3)

    def _record(self, schema, depth):
        fields, required = schema["properties"], schema.get("required", ())
        wanted = ("messages", "input", "prompt", "content", "tools", "function", "stream")
        share = min(0.6, 4 / max(len(fields), 1))
        record = {
            name: self._value(field, depth)
            for name, field in fields.items()
            if name in required or self._random.random() < (0.7 if name in wanted else share)
        }
        return {
            name: _shorten(value) if name in COSTLY else value for name, value in record.items()
        }

    def _item(self, depth):
        """An object that is told apart by its `type`, which OpenAPI shows as any object."""
        random = self._random
        item = {key: random.choice(TEXTS) for key in ITEM_KEYS if random.random() < 0.9}
        item |= {"type": random.choice(ITEM_TYPES), "role": random.choice(["user", "assistant"])}
        return item | {random.choice(["parameters", "input_schema"]): self._json_schema(depth)}

    def _json_schema(self, depth):
        """A schema as clients send for tools and answers, with an odd keyword here and there."""
        random = self._random
        schema = {"type": random.choice(TYPES if depth < 3 else TYPES[:1])}
        if depth and schema["type"] == "object":
            fields = {random.choice(TEXTS): self._json_schema(depth - 1) for _ in self._few()}
            schema |= {"properties": fields, "required": list(fields)[:1]}
        if random.random() < 0.4:
            odd = [self._anything(2), "#", "#/$defs/a", [{"$ref": "#"}], "(a*)*\\1", TYPES[1:]]
            schema[random.choice(KEYWORDS)] = random.choice(odd)
        return schema

    def _anything(self, depth):
        random = self._random
        match random.randrange(6 if depth else 4):
            case 4:
                return [self._anything(depth - 1) for _ in self._few()]
            case 5:
                return {random.choice(KEYWORDS): self._anything(depth - 1) for _ in self._few()}
            case kind:
                return random.choice([TEXTS, INTEGERS, NUMBERS, [None, True, False]][kind])

    def _few(self):
        return range(self._random.choice([0, 1, 1, 1, 1, 2, 2, 3, 4]))
