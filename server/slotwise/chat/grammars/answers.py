"""Grammars for the answer, and for the reasoning that may come first."""

from slotwise.chat.families.frames import Format, Frame, Hole
from slotwise.chat.grammars.faults import check, fault, schema_fault
from slotwise.chat.grammars.lark import ANY, GAP, Lark, either, exactly, json_value, lexeme, markup
from slotwise.chat.grammars.schemas import Schema, descendants, keyword, rewritten
from slotwise.chat.grammars.values import Values
from slotwise.chat.spec import Grammar
from slotwise.core.errors import FieldError
from slotwise.core.logs import log_once
from slotwise.core.messages import Constraint, Json
from slotwise.core.text import compact_json

_BLANK_LINES = r"\n{0,2}"
_ROOT = "slotwise-root"
_POINTERS = {"anyOf", "oneOf", "$ref"}
_KEYS = {"properties", "required", "items", "minProperties"}


def reasoning_grammar(format: Format) -> Grammar:
    opening = _BLANK_LINES + _optional(format.resume) + markup((format.reasoning.open,))
    return Grammar(f"start: {lexeme(opening + ANY)}")


def answer_grammar(
    constraint: Constraint, format: Format | None = None, prefill: str = ""
) -> Grammar:
    """With a `format`, the answer is preceded by whatever that puts between it and reasoning."""
    if constraint.gbnf is not None:
        if not format:
            return Grammar(constraint.gbnf, root="root", prefill=prefill)
        resume, opener = compact_json(format.resume), compact_json(format.text.open)
        rule = f'{_ROOT} ::= "\\n"{{0,2}} ({resume} | "") {opener} root'
        return Grammar(f"{rule}\n{constraint.gbnf}", root=_ROOT)
    schema = Schema(constraint.schema)
    lark = Lark()
    if not constraint.strict and (cause := schema_fault(schema.root)) and not _dangles(schema):
        log_once("part of a response schema is not enforced, since it is not strict: %r", cause)
        value = Values(lark, schema, "json", strict=False).value(schema.root)
    else:
        check(schema, constraint.param)
        # With no choice of whitespace, each key is forced whole, and read in one pass.
        closed, spaces = _closed(schema.root), [GAP] if prefill else [" ", ""]
        value = lark.rule(*(lark.rule(json_value(closed, space=space)) for space in spaces))
    text = lark.text(f"{lexeme(_entry(format))} {value}" if format else value)
    if cause := fault(text):
        raise FieldError(constraint.param, f"the schema cannot be enforced as a whole: {cause}")
    return Grammar(text, prefill=prefill)


def prose_grammar(format: Format, entered: bool) -> Grammar:
    """Any answer that opens no call. `entered` says that the prompt holds its header."""
    starts = [_up_to_hole(frame) for frame in format.calls.leading]
    openers = either(markup(start) for start in starts if start)
    entry = _entry(format) if format.resume and not entered else ""
    without = "" if openers == "()" else f" & ~{lexeme(ANY + openers + ANY)}"
    return Grammar(f"start: {lexeme(entry)} TEXT\nTEXT: {lexeme(ANY)}{without}")


def _dangles(schema: Schema) -> bool:
    """A reference that leads nowhere is a mistake in the schema, and no limit of the grammar's."""
    references = (keyword(node, "$ref", str) for node in descendants(schema.root))
    return any(each and schema.target(each) is None for each in references)


def _entry(format: Format) -> str:
    return _BLANK_LINES + _optional(format.resume) + exactly(format.text.open)


def _optional(literal: str) -> str:
    return f"({exactly(literal)})?" if literal else ""


def _up_to_hole(frame: Frame) -> Frame:
    """The markup that commits a model to a call, if the frame starts with any."""
    end = frame.index(Hole.SURE if Hole.SURE in frame else Hole.NAME)
    return () if Hole.NAME in frame[:end] else frame[:end]


def _closed(root: Json) -> Json:
    """Keeps objects to the properties that they declare, which is what their authors expect.

    Not where schemas are combined, since each would then forbid the properties of the others.
    """
    for node in descendants(root):
        if "allOf" in node or len(node.keys() & _POINTERS) + bool(node.keys() & _KEYS) > 1:
            return root

    def close(node: Json) -> Json:
        declared = keyword(node, "properties", dict)
        undeclared = set(keyword(node, "required", list)) - declared.keys()
        needs_more = undeclared or "minProperties" in node
        if not declared or needs_more or node.keys() & {"enum", "const"}:
            return node
        return {"type": "object", "additionalProperties": False} | node

    closed: Json = rewritten(root, close)
    return closed
