"""The grammar of a group of calls: the format's frames around each tool's arguments."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from slotwise.chat.families.frames import QUOTED, Format, Frame, Hole, Tags, head_and_tail
from slotwise.chat.grammars.faults import check, fault
from slotwise.chat.grammars.lark import ANY, ANY_NAME, GAP, Lark, either, exactly, lexeme, markup
from slotwise.chat.grammars.schemas import Schema, own_types
from slotwise.chat.grammars.values import Fields, Values
from slotwise.chat.spec import ToolTypes
from slotwise.core.errors import FieldError
from slotwise.core.messages import Tool
from slotwise.core.text import common_start

_ANY_KEY = r'[^\s<>"\x00-\x1f]{1,64}'
_NULL = "null|None"
_CONTAINERS = ({"object"}, {"array"}, {"object", "array"})


class CallGrammar(NamedTuple):
    text: str
    types: ToolTypes


def call_grammar(
    format: Format, tools: Sequence[Tool], *, several: bool, whole: bool, others: bool = False
) -> CallGrammar:
    """`whole` asks for all that follows the reasoning, and not one group from its first marker.

    `others` admits calls to tools that are not given, with any arguments.
    """
    for tool in tools:
        if tool.strict:
            check(Schema(tool.parameters), _param(tool))
    grammar = _Writer(format, relaxed=False).write(tools, several, whole, others)
    if fault(grammar.text):
        grammar = _Writer(format, relaxed=True).write(tools, several, whole, others)
    if cause := fault(grammar.text):
        raise FieldError("tools", f"calls to them cannot be enforced: {cause}")
    return grammar


def _param(tool: Tool) -> str:
    return f"tools.{tool.name}.parameters"


class _Writer:
    def __init__(self, format: Format, *, relaxed: bool) -> None:
        """If `relaxed`, tools that are not strict take any arguments."""
        self._format = format
        self._relaxed = relaxed
        self._lark = Lark()
        self._types: ToolTypes = {}
        tail = head_and_tail(format.calls.frames[0])[1]
        # Tagged arguments take the tail's first word with them: only it shows where a value ends.
        self._end = format.calls.end
        if self._end:
            tail = (str(tail[0]).removeprefix(self._end), *tail[1:])
        self._tail = lexeme(markup(tail).replace(exactly("}"), GAP + exactly("}")) + GAP)

    def write(self, tools: Sequence[Tool], several: bool, whole: bool, others: bool) -> CallGrammar:
        format, calls = self._format, self._format.calls
        heads = [head_and_tail(frame)[0] for frame in calls.frames]
        if whole:  # leave no room for a model that would rather not call
            heads = [head for head in heads if Hole.WORD not in _before_sure(head)] or heads
        choices = [self._call(tool, heads) for tool in tools]
        # Only markup that is surely a call can tell an unknown name from prose.
        sure = [head for head in heads if _is_sure_before_name(calls.before + head)]
        if others and sure:
            known = either(exactly(tool.name) for tool in tools)
            head = self._lark.without(self._head(sure, ANY_NAME), self._head(sure, known))
            choices.append(f"{head} {self._any_arguments}")
        call = self._lark.rule(*choices)
        group = f"{lexeme(markup(calls.before))} {call} {self._tail}"
        if several and calls.between is not None:
            group += f" ({_marker(calls.between)} {call} {self._tail})*"
        group = self._lark.rule(f"{group} {_marker(calls.after)}")
        if not whole:
            return CallGrammar(self._lark.text(group), self._types)
        closers = [format.text.close, *(str(each[0]) for each in format.fillers if len(each) == 1)]
        closer = self._lark.rule('""', *(_marker(each) for each in closers if each))
        turn = f"({closer} | {_marker(format.resume)}){{0,3}} {group}"
        again = "+" if several and calls.between is None else ""
        start = f"{lexeme(GAP)} ({turn}){again} {closer}"
        return CallGrammar(self._lark.text(start), self._types)

    def _head(self, heads: Sequence[Frame], name: str) -> str:
        tagged = isinstance(self._format.calls.syntax, Tags)
        return either(markup(head, name) for head in heads) + (GAP if tagged else "")

    def _call(self, tool: Tool, heads: Sequence[Frame]) -> str:
        # A tool with no schema at all takes no arguments.
        schema = Schema(tool.parameters or {"properties": {}})
        if self._relaxed and not tool.strict:
            arguments, self._types[tool.name] = self._any_arguments, schema.property_types()
        else:
            arguments, self._types[tool.name] = self._arguments(tool, schema)
        return f"{lexeme(self._head(heads, exactly(tool.name)))} {arguments}"

    @functools.cached_property
    def _any_arguments(self) -> str:
        return self._arguments(Tool(""), Schema({}))[0]

    def _arguments(self, tool: Tool, schema: Schema) -> tuple[str, dict[str, frozenset[str]]]:
        """Their rule, and the types of those that are written as raw text."""
        syntax = self._format.calls.syntax
        if isinstance(syntax, Tags):
            tagged = _TaggedArguments(self._lark, schema, syntax, tool.strict)
            rule = tagged.arguments(self._end, padded=tool.input_grammar is not None)
            values, types = tagged.values, tagged.types
        else:
            values = Values(self._lark, schema, syntax, tool.strict)
            rule, types = values.arguments(), {}
        needs_plain_object = tool.strict and syntax not in ("json", "gemma")
        if needs_plain_object and not values.is_plain_object(schema.root):
            reason = f"in the {self._format.name} format, a strict schema must be an object with "
            reason += "properties, and have no combinator or size limit at its top"
            raise FieldError(_param(tool), reason)
        return rule, types


def _before_sure(head: Frame) -> Frame:
    return head[: head.index(Hole.SURE)] if Hole.SURE in head else ()


def _is_sure_before_name(head: Frame) -> bool:
    return Hole.SURE in head and Hole.NAME not in _before_sure(head)


def _marker(literal: str) -> str:
    """Markup after a call, whose tail has taken the whitespace before it."""
    return lexeme(markup((literal.strip(),)) + GAP if literal.strip() else "")


class _TaggedArguments:
    """Rules for arguments written as tags, from the first tag through the word that ends the call.

    A value is raw text, unless the schema asks for more than raw text can promise.
    """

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
