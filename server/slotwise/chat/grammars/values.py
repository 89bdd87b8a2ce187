"""Rules for the values of one tool's schema, written as in JSON, Python or Gemma.

llguidance compiles schemas to JSON alone, with keys in the schema's order. So plain objects and
lists are spelled out here, and all else is left to it. Every call syntax can read JSON.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from slotwise.chat.families.frames import GEMMA_QUOTE, Syntax
from slotwise.chat.grammars.faults import schema_fault
from slotwise.chat.grammars.lark import ANY, GAP, Lark, either, exactly, json_value, lexeme
from slotwise.chat.grammars.schemas import Schema, constants, descendants, keyword, own_types
from slotwise.core import effort
from slotwise.core.messages import TYPE_NAMES, Json
from slotwise.core.text import compact_json

TRACKED = 63  # keys of one object: a rule's parameter has 64 bits, and the first is always set
_DEEPEST = 24
_MOST_NODES = 5000  # of one tool, after which its values are relaxed
_NODES_A_COMPILE = 10
_MOST_COUNTED = 10_000  # items of a list

_HEX = "[0-9a-fA-F]"
# Half of a surrogate pair is no character, and many JSON readers refuse it.
_PAIR = rf"[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_UNICODE = f"u([0-9a-cefA-CEF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}|{_PAIR})"
_JSON_STRING = rf'"([^"\\\x00-\x1f]|\\(["\\\/bfnrt]|{_UNICODE}))*"'
_PYTHON_STRING = r""""([^"\\]|\\(?s:.))*"|'([^'\\]|\\(?s:.))*\x27"""
_INTEGER = "-?(0|[1-9][0-9]{0,39})"
_NUMBER = _INTEGER + r"(\.[0-9]{1,40})?([eE][+\-]?[0-9]{1,2})?"
_BARE_KEY = r"[A-Za-z_][0-9A-Za-z_.\-]*"
_COMMA = lexeme("," + GAP)

_ANY_TYPE = ("object", "array", "string", "number", "boolean", "null")
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
# The keywords that are left to llguidance, for each type.
_LEFT = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": _BOUNDS,
    "integer": _BOUNDS,
    "array": {"prefixItems", "additionalItems", "minItems", "maxItems"},
    "object": {"patternProperties", "minProperties", "maxProperties"},
}
_SHAPING = {"type", "properties", "required", "additionalProperties", "items"}
_WHOLE = {"$ref", "anyOf", "oneOf", "allOf", "enum", "const"}
_RESTRICTING = _SHAPING.union(_WHOLE, *_LEFT.values())


class Fields(NamedTuple):
    """The keys of an object. The required ones come first."""

    schemas: Json
    required: int
    others: Any  # the schema of undeclared keys, or False

    @property
    def complete(self) -> str:
        return f"%if is_ones([0:{min(self.required, TRACKED) + 1}])"

    @property
    def unfilled(self) -> str:
        if self.others is not False or len(self.schemas) > TRACKED:
            return "%if bit_set(0)"
        return f"%if not(is_ones([0:{len(self.schemas) + 1}]))"

    def each_once(self, members: Sequence[tuple[str, str]]) -> Iterator[str]:
        """Alternatives made of a member and the rule that follows it, which learns of its key."""
        for bit, (member, then) in enumerate(members, 1):
            if bit <= min(len(self.schemas), TRACKED):
                yield f"{member} {then}::set_bit({bit}) %if bit_clear({bit})"
            else:
                yield f"{member} {then}::_"


class Values:
    """If `strict`, only values that fit are accepted. Otherwise what cannot compile is relaxed."""

    def __init__(self, lark: Lark, schema: Schema, syntax: Syntax, strict: bool) -> None:
        self._lark = lark
        self._schema = schema
        self._syntax = syntax
        self._strict = strict
        self._references: dict[str, str] = {}
        self._anything = ""
        self._nodes = 0

    def arguments(self) -> str:
        root = self._schema.root
        if self._syntax == "python":
            return self._object(self.fields(root), 0, "(=)")
        if not self.is_plain_object(root) and (whole := self._left(root | {"type": "object"})):
            return whole
        return self._object(self.fields(root), 0)

    def is_plain_object(self, node: Json) -> bool:
        """Whether its `fields` say all that the schema does."""
        if node.keys() & _RESTRICTING == {"$ref"}:
            node = self._schema.parts(node)[:2][-1]
        few = len(keyword(node, "required", list)) <= TRACKED
        return few and not node.keys() & (_WHOLE | _LEFT["object"])

    def fields(self, node: Json) -> Fields:
        parts, declared = self._schema.parts(node), self._schema.properties(node)
        others: Any = not any("properties" in part for part in parts)
        for part in parts:
            others = "patternProperties" in part or part.get("additionalProperties", others)
        names = self._schema.required(node)
        required = {name: declared.get(name, others or True) for name in names}
        optional = {name: each for name, each in declared.items() if each is not False}
        return Fields(required | optional, len(required), others)

    def value(self, node: Any, depth: int = 0) -> str:
        effort.check()
        self._nodes += 1
        keys = node.keys() & _RESTRICTING if isinstance(node, dict) else None
        if not keys:
            return self._any_value()
        if depth > _DEEPEST or self._nodes > _MOST_NODES:
            return (self._strict and self._left(node)) or self._any_value()
        if keys == {"$ref"}:
            return self._reference(node["$ref"], depth)
        if listed := self.listed(node):
            return lexeme(either(map(self._constant, listed)))
        if keys == {"allOf"} and len(only := keyword(node, "allOf", list)) == 1:
            return self.value(only[0], depth + 1)
        branches = keyword(node, "anyOf", list) or keyword(node, "oneOf", list)
        if branches and (keys == {"anyOf"} or (keys == {"oneOf"} and not self._strict)):
            options = [self.value(each, depth + 1) for each in branches if each is not False]
            return self._lark.rule(*options or [self._any_value()])
        if keys & _WHOLE and (whole := self._left(node)):
            return whole
        types = own_types(node) or sorted(self._schema.types(node)) or _implied_types(node)
        types += ["null"] if node.get("nullable") is True and not self._strict else []
        return self._lark.rule(*(self._typed(node, name, depth + 1) for name in types))

    def listed(self, node: Json) -> list[Any]:
        """The values of a schema that is only a list of scalars."""
        values = constants(node)
        if node.keys() & _RESTRICTING - {"type"} not in ({"enum"}, {"const"}):
            return []
        if self._strict and (types := self._schema.types(node)):
            values = [each for each in values if TYPE_NAMES[type(each)] in types]
        return [] if any(isinstance(each, dict | list) for each in values) else values

    def options(self, node: Any) -> list[Json]:
        """The schemas that one offers a choice of, through references and `anyOf`."""
        pointers = ({"$ref"}, {"anyOf"})
        parts = self._schema.parts(node, ("anyOf",))
        return [each for each in parts if each.keys() & _RESTRICTING not in pointers]

    def is_any_string(self, node: Json) -> bool:
        return "string" in own_types(node) and not node.keys() & (_WHOLE | _LEFT["string"])

    def _reference(self, reference: Any, depth: int) -> str:
        if (key := str(reference)) not in self._references:
            name = self._references[key] = self._lark.name()
            rule = self.value(self._schema.target(reference), depth + 1)
            circular = rule in self._references.values() and not self._schema.types({"$ref": key})
            self._lark.define(name, [self._any_value() if circular else rule])
        return self._references[key]

    def _left(self, node: Json) -> str:
        """The rule that llguidance makes of a schema, if it can."""
        if not self._strict and self._syntax != "json" and self._schema.types(node) != {"number"}:
            return ""  # the model's own syntax matters more
        try:
            schema = self._schema.standalone(node)
        except RecursionError:
            return ""
        self._nodes += sum(1 for _ in descendants(schema)) + _NODES_A_COMPILE
        return "" if schema_fault(schema) else self._lark.rule(json_value(schema))

    def _typed(self, node: Json, name: str, depth: int) -> str:
        if name == "object":
            plain = self.is_plain_object(node)
        elif name == "array":
            plain = _length(node) is not None
        else:
            plain = not node.keys() & _LEFT.get(name, ())
        if not plain and (rule := self._left(node | {"type": name})):
            return rule
        if name == "object":
            fields = self.fields(node)
            # At the top, empty `properties` mean no arguments. A value like that is free-form.
            if not (fields.schemas or any(map(_limits_keys, self._schema.parts(node)))):
                fields = fields._replace(others=True)
            return self._object(fields, depth)
        if name == "array":
            items = node.get("items")
            item = "" if items is False else self.value(items, depth)
            return self._list("[]", item, *_length(node) or ())
        if name == "string":
            return self._string()
        options = {"boolean": (True, False), "null": (None,)}.get(name)
        number = _INTEGER if name == "integer" else _NUMBER
        return lexeme(either(map(self._constant, options)) if options else number)

    def _any_value(self) -> str:
        if not self._anything:
            self._anything = self._lark.name()
            self._lark.define(self._anything, [self._typed({}, name, 0) for name in _ANY_TYPE])
        return self._anything

    def _list(self, brackets: str, item: str, least: int = 0, most: int | None = None) -> str:
        times = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        more = "" if most == 1 else f"({_COMMA} {item}){times}"
        items = f"({item} {more}){'' if least else '?'}" if item else ""
        opener, closer = exactly(brackets[0]) + GAP, GAP + exactly(brackets[-1])
        return self._lark.rule(f"{lexeme(opener)} {items} {lexeme(closer)}")

    def _object(self, fields: Fields, depth: int, marks: str = "{:}") -> str:
        bare = marks == "(=)" or self._syntax == "gemma"
        colon = exactly(marks[1]) + GAP
        keys = [self._key(name, bare) + colon for name in fields.schemas]
        members = [
            f"{lexeme(key)} {self.value(node, depth)}"
            for key, node in zip(keys, fields.schemas.values(), strict=True)
        ]
        if fields.others is not False and not (self._strict and members):
            quoted = _JSON_STRING if self._syntax == "json" else _PYTHON_STRING
            key = either([quoted, _BARE_KEY] if bare else [quoted]) + colon
            members.append(f"{lexeme(key)} {self.value(fields.others, depth)}")
        else:
            fields = fields._replace(others=False)
        if not fields.schemas:
            return self._list(marks, "".join(members))
        member, more = self._lark.name(), self._lark.name()
        opener, closer = lexeme(exactly(marks[0]) + GAP), lexeme(GAP + exactly(marks[2]))
        self._lark.define(f"{member}::_", fields.each_once([(each, more) for each in members]))
        endings = [f"{_COMMA} {member}::_ {fields.unfilled}", f"{closer} {fields.complete}"]
        self._lark.define(f"{more}::_", endings)
        empty = [] if fields.required else [f"{opener} {closer}"]
        return self._lark.rule(f"{opener} {member}::0x1", *empty)

    def _key(self, name: str, bare: bool) -> str:
        return exactly(name) if bare and re.fullmatch(_BARE_KEY, name) else self._constant(name)

    def _string(self) -> str:
        if self._syntax == "gemma":
            return self._lark.shortest(exactly(GEMMA_QUOTE) + ANY + exactly(GEMMA_QUOTE))
        return lexeme(_JSON_STRING if self._syntax == "json" else _PYTHON_STRING)

    def _constant(self, value: Any) -> str:
        spellings = {compact_json(value)}
        if self._syntax == "python" and (not isinstance(value, str) or value.isprintable()):
            spellings.add(repr(value))
        elif self._syntax == "gemma" and isinstance(value, str):
            spellings.add(GEMMA_QUOTE + value + GEMMA_QUOTE)
        return either(map(exactly, sorted(spellings)))


def _limits_keys(node: Json) -> bool:
    return "additionalProperties" in node or bool(keyword(node, "properties", dict))


def _length(node: Json) -> tuple[int, int | None] | None:
    """The least and most items of a list, unless its schema is one for llguidance."""
    least, most = node.get("minItems", 0), node.get("maxItems", _MOST_COUNTED)
    alike = isinstance(node.get("items", {}), dict) and "prefixItems" not in node
    if alike and type(least) is type(most) is int and 0 <= least <= most <= _MOST_COUNTED and most:
        return least, node.get("maxItems")
    return None


def _implied_types(node: Json) -> list[str]:
    """Whoever declares properties or items means an object or a list."""
    return ["object"] if "properties" in node else ["array"] if "items" in node else [*_ANY_TYPE]
