"""Rules for arguments written as tags, from the first tag through the word that ends the call."""

from typing import Any

from slotwise.chat.families.frames import QUOTED, Tags
from slotwise.chat.grammars.lark import ANY, GAP, Lark, either, exactly, lexeme, markup
from slotwise.chat.grammars.schemas import Schema, own_types
from slotwise.chat.grammars.values import Fields, Values
from slotwise.chat.tokens.boundaries import common_start

_ANY_KEY = r'[^\s<>"\x00-\x1f]{1,64}'
_NULL = "null|None"
_CONTAINERS = ({"object"}, {"array"}, {"object", "array"})


class Tagged:
    """A value is raw text, unless the schema asks for more than raw text can promise."""

    def __init__(self, lark: Lark, schema: Schema, tags: Tags, strict: bool) -> None:
        self._lark = lark
        self._schema = schema
        self._tags = tags
        self._strict = strict
        self.values = Values(lark, schema, "python", strict)
        self.types = schema.property_types()  # what the parser must know to read values back

    def arguments(self, end: str, *, padded: bool = False) -> str:
        """`padded` insists on the pad before a value, so that its start is known."""
        lark, tags = self._lark, self._tags
        fields = self.values.fields(self._schema.root)
        fields = fields._replace(others=fields.others is not False and not self._strict)
        opener, ender = lexeme(exactly(tags.open)), lexeme(exactly(end))
        if not fields.schemas and not fields.others:
            return ender
        member, raw, more = lark.name(), lark.name(), lark.name()
        members = []
        for name, node in fields.schemas.items():
            value = self._value(name, node)
            key = exactly(name) + self._middle(name)
            if value:
                closer = lexeme(either([exactly(tags.pad), ""]) + exactly(tags.close) + GAP)
                members.append((f"{lexeme(key + exactly(tags.pad))} {value} {closer}", more))
            else:
                members.append((lexeme(key + exactly(tags.pad if padded else "")), raw))
        if fields.others:
            members.append((lexeme(_ANY_KEY + markup(tags.middle)), raw))
        lark.define(f"{member}::_", fields.each_once(members))
        self._choice(more, fields, member, opener, ender)
        self._raw(raw, fields, member, end)
        return lark.rule(f"{opener} {member}::0x1", *([] if fields.required else [ender]))

    def _choice(
        self, name: str, fields: Fields, member: str, go: str, stop: str, *more: str
    ) -> None:
        alternatives = [f"{go} {member}::_ {fields.unfilled}", f"{stop} {fields.complete}", *more]
        self._lark.define(f"{name}::_", alternatives)

    def _raw(self, name: str, fields: Fields, member: str, end: str) -> None:
        """A closing tag is text unless another argument or the end of the call follows it.

        By then it would be too late to steer. So a tag that is laid out just as the model was
        taught counts as soon as any other tag begins after it.
        """
        lark, tags = self._lark, self._tags
        shared = common_start(tags.open, end)
        newline = r"\n?" if tags.inline else r"\n"
        taught = exactly(tags.pad + tags.close) + newline + exactly(shared)
        steered = lark.name()
        rests = (lexeme(exactly(word.removeprefix(shared))) for word in (tags.open, end))
        self._choice(steered, fields, member, *rests)
        closed = ANY + exactly(tags.close) + r"\s{0,32}"
        endings = [lark.shortest(closed + exactly(word)) for word in (tags.open, end)]
        early = f"{lark.shortest(ANY + taught)} {steered}::_"
        self._choice(name, fields, member, endings[0], endings[1], early)

    def _middle(self, name: str) -> str:
        if self._tags.string_kind and self.types.get(name) == frozenset({"string"}):
            return markup(self._tags.middle, kind=self._tags.string_kind)
        return markup(self._tags.middle)

    def _value(self, name: str, node: Any) -> str:
        """The rule for a parameter's value. Empty if it is raw text."""
        types = self.types.get(name, frozenset())
        if not self._strict:
            return self.values.value(node) if types - {"null"} in _CONTAINERS else ""
        options = self.values.options(node)
        strings = [each for each in options if own_types(each) != ["null"]]
        if len(strings) == 1 and types <= {"string", "null"}:
            if self.values.is_any_string(strings[0]):
                return ""
            listed = self.values.listed(strings[0])
            if listed and all(each is None or _is_word(each) for each in listed):
                nulls = [None] * (len(options) - 1)
                words = (_NULL if each is None else exactly(each) for each in listed + nulls)
                return lexeme(either(words))
        self.types[name] = frozenset({QUOTED})
        return self.values.value(node)


def _is_word(text: str) -> bool:
    """Whether a string reads back as itself when it stands between tags."""
    return bool(text) and text == text.strip() and "<" not in text and text not in ("null", "None")
