"""The grammar of a group of calls: the format's frames around each tool's arguments."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from slotwise.chat.families.frames import Format, Frame, Hole, Tags, around_arguments
from slotwise.chat.grammars.faults import check
from slotwise.chat.grammars.lark import ANY_NAME, GAP, Lark, either, exactly, fault, lexeme, markup
from slotwise.chat.grammars.schemas import Schema
from slotwise.chat.grammars.tagged import Tagged
from slotwise.chat.grammars.values import Values
from slotwise.chat.spec import ToolTypes
from slotwise.core.errors import FieldError
from slotwise.core.messages import Tool


class CallGrammar(NamedTuple):
    text: str
    types: ToolTypes


def call_grammar(
    format: Format, tools: Sequence[Tool], *, several: bool, whole: bool, others: bool = False
) -> CallGrammar:
    """`whole` asks for all that follows the thought, and not one group from its first marker.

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
        tail = around_arguments(format.calls.frames[0])[1]
        # Tagged arguments take the tail's first word with them: only it shows where a value ends.
        self._end = format.calls.end
        if self._end:
            tail = (str(tail[0]).removeprefix(self._end), *tail[1:])
        self._tail = lexeme(markup(tail).replace(exactly("}"), GAP + exactly("}")) + GAP)

    def write(self, tools: Sequence[Tool], several: bool, whole: bool, others: bool) -> CallGrammar:
        format, calls = self._format, self._format.calls
        heads = [around_arguments(frame)[0] for frame in calls.frames]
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
            tagged = Tagged(self._lark, schema, syntax, tool.strict)
            rule = tagged.arguments(self._end, padded=tool.input_grammar is not None)
            values, types = tagged.values, tagged.types
        else:
            values = Values(self._lark, schema, syntax, tool.strict)
            rule, types = values.arguments(), {}
        needs_plain_object = tool.strict and syntax not in ("json", "gemma")
        if needs_plain_object and not values.is_plain_object(schema.root):
            raise FieldError(
                _param(tool),
                f"in the {self._format.name} format, a strict schema must be an "
                "object with properties, and have no combinator or size limit at its top",
            )
        return rule, types


def _before_sure(head: Frame) -> Frame:
    return head[: head.index(Hole.SURE)] if Hole.SURE in head else ()


def _is_sure_before_name(head: Frame) -> bool:
    return Hole.SURE in head and Hole.NAME not in _before_sure(head)


def _marker(literal: str) -> str:
    """Markup after a call, whose tail has taken the whitespace before it."""
    return lexeme(markup((literal.strip(),)) + GAP if literal.strip() else "")
