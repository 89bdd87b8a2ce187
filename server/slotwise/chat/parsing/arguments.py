"""Streaming readers that turn a call's arguments, in any syntax, into JSON text."""

import json
import re
from collections.abc import Callable, Collection, Mapping

import msgspec

from slotwise.chat.families.frames import GEMMA_QUOTE, QUOTED, Frame, Hole, Tags, first_word
from slotwise.chat.parsing.scanner import SPACE, Markers, Mismatch, Scanner, Wait
from slotwise.core.messages import TYPE_NAMES, ToolCall

Sink = Callable[[str], None]
Types = frozenset[str]  # JSON Schema's names, with "number" for integers too; empty: any

_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_BARE = re.compile(r"[\w.+-]*")
_QUOTES = ('"', "'", GEMMA_QUOTE)
_STRING_ENDS = {quote: Markers((quote, "\\")) for quote in "\"'"}
_STRING_ENDS[GEMMA_QUOTE] = Markers((GEMMA_QUOTE,))
_KEY_ENDS = Markers(":=")
_UNICODE_ESCAPE = re.compile(r"u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}")
_HIGH_HALF = re.compile(r"\\u[dD][89abAB][0-9a-fA-F]{2}")  # of a surrogate pair
_LOW_HALF = re.compile(r"\\u[dD][c-fC-F][0-9a-fA-F]{2}")
_LONGEST_SCALAR = 64
_BARE_HEAD: Frame = ('{"name" : "', Hole.NAME, '" , "', ("arguments", "parameters"), '" :')


def _escape(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def read_literal(scan: Scanner, emit: Sink) -> Wait[None]:
    """Read an object or a list, written as in JSON, Python or Gemma. JSON passes unchanged.

    Keyword arguments in parentheses count as an object.
    """
    closers: list[str] = []
    wants_key = False
    while char := (yield from scan.peek()):
        if char in "{[(":
            wants_key = char == "{" or (char == "(" and not closers)
            closers.append("}" if wants_key else "]")
            scan.take(1)
            emit("{" if wants_key else "[")
        elif not closers:
            break
        elif char in "}])":
            scan.take(1)
            emit(closers.pop())
            if not closers:
                return
        elif char in ",:=":
            wants_key = char == "," and closers[-1] == "}"
            emit(scan.take(1).replace("=", ":"))
        elif char.isspace():
            emit(scan.take(1))
        elif quote := (yield from scan.ahead(_QUOTES)):
            yield from _read_string(scan, quote, emit)
        elif wants_key:
            yield from _read_bare_key(scan, emit)
        elif word := (yield from scan.run(_BARE)):
            emit(_CONSTANTS.get(word, word))
        else:
            break
    raise Mismatch


def _read_bare_key(scan: Scanner, emit: Sink) -> Wait[None]:
    pieces, marker = [], ""
    while not marker:
        text, marker = yield from _more(scan, _KEY_ENDS)
        pieces.append(text)
    emit(f'"{_escape("".join(pieces).strip())}"')


def _read_string(scan: Scanner, quote: str, emit: Sink) -> Wait[None]:
    scan.take(len(quote))
    emit('"')
    marker = ""
    while marker != quote:
        text, marker = yield from _more(scan, _STRING_ENDS[quote])
        emit(_escape(text))
        scan.take(len(marker))
        if marker == "\\":
            emit((yield from _read_escape(scan)))
    emit('"')


def _read_escape(scan: Scanner) -> Wait[str]:
    char = yield from scan.peek()
    if char == "'":
        return scan.take(1)
    if char and char in '"\\/bfnrt':
        return "\\" + scan.take(1)
    length = {"u": 5, "x": 3}.get(char, 0)
    if not _UNICODE_ESCAPE.fullmatch((yield from scan.peek(length))):
        return "\\\\"  # not an escape, so the backslash is text
    escape = "\\u" + scan.take(length)[1:].zfill(4)
    if _HIGH_HALF.fullmatch(escape) and _LOW_HALF.fullmatch((yield from scan.peek(6))):
        return escape + scan.take(6)
    is_half = _HIGH_HALF.fullmatch(escape) or _LOW_HALF.fullmatch(escape)
    return "\\ufffd" if is_half else escape  # strict readers of JSON refuse half a character


def _more(scan: Scanner, markers: Markers) -> Wait[tuple[str, str]]:
    text, marker = yield from scan.until(markers)
    if not text and not marker:
        raise Mismatch
    return text, marker


def read_bare_calls(scan: Scanner, tools: Collection[str]) -> Wait[list[ToolCall]]:
    """Read to the end of a reply that is only calls as plain JSON, perhaps listed or fenced."""
    closers = []
    for openers, closer in ((("```json", "```"), "```"), (("[",), "]")):
        if opener := (yield from scan.ahead(openers)):
            scan.take(len(opener))
            yield from scan.run(SPACE)
            closers.append(closer)
    calls = []
    while found := (yield from scan.attempt(_read_bare_call(scan, tools))):
        calls.append(found[0])
        yield from scan.attempt(scan.expect(","))
    if not calls:
        raise Mismatch
    yield from scan.expect(" ".join(reversed(closers)))
    yield from scan.run(SPACE)
    if (yield from scan.peek()):
        raise Mismatch
    return calls


def _read_bare_call(scan: Scanner, tools: Collection[str]) -> Wait[ToolCall]:
    name = yield from scan.read(_BARE_HEAD, tools)
    yield from scan.run(SPACE)
    if (yield from scan.peek()) != "{":
        raise Mismatch
    pieces: list[str] = []
    yield from read_literal(scan, pieces.append)
    yield from scan.expect("}")
    return ToolCall("", name, checked_json(pieces))


def checked_json(pieces: list[str]) -> str:
    """For arguments that no grammar may have seen."""
    text = "".join(pieces)
    try:
        msgspec.json.decode(text, type=msgspec.Raw)  # json would let NaN pass
    except (ValueError, RecursionError):
        raise Mismatch from None
    return text


def read_tagged(
    scan: Scanner, tags: Tags, end: str, types: Mapping[str, Types], emit: Sink
) -> Wait[None]:
    """Read tagged arguments, from the first one's tag up to `end`, which is left unread."""
    separator = ""
    emit("{")
    while (yield from scan.ahead((tags.open, end))) == tags.open:
        scan.take(len(tags.open))
        key = (yield from scan.before(first_word(tags.middle))).strip()
        kind = yield from scan.read(tags.middle)
        allowed = types.get(key, frozenset())
        if kind and kind == tags.string_kind and (not allowed or "string" in allowed):
            allowed = frozenset({"string"})
        emit(f'{separator}"{_escape(key)}":')
        value = _Value(allowed, emit)
        yield from _read_raw(scan, tags, end, value.add)
        value.close()
        separator = ","
    emit("}")


def _read_raw(scan: Scanner, tags: Tags, end: str, emit: Sink) -> Wait[None]:
    """A closing tag ends the value only if another argument or the end of the call follows."""
    if tags.pad and (yield from scan.peek()) == tags.pad:
        scan.take(1)
    closer = Markers((tags.close,))
    if tags.wrapper and (yield from scan.ahead(tags.wrapper[:1])):
        scan.take(len(tags.wrapper[0]))
        closer = Markers((tags.wrapper[1] + tags.close, tags.close))
    held = ""  # what may be the pad before the closing tag
    while True:
        text, marker = yield from _more(scan, closer)
        text = held + text
        held = tags.pad if text.endswith(tags.pad) else ""
        emit(text.removesuffix(held))
        if marker:
            text = scan.take(len(marker)) + (yield from scan.run(SPACE))
            if (yield from scan.ahead((tags.open, end))):
                return
            text, held = held + text, tags.pad if text.endswith(tags.pad) else ""
            emit(text.removesuffix(held))


class _Value:
    """A raw value, which is a string unless it reads as another type that the schema allows.

    It streams from the moment that it can only be a string.
    """

    def __init__(self, allowed: Types, emit: Sink) -> None:
        self._allowed = allowed
        self._emit = emit
        self._held: list[str] | None = []
        self._head = ""
        if allowed == {"string"}:
            self._stream()

    def add(self, text: str) -> None:
        if self._held is None:
            self._emit(_escape(text))
            return
        self._held.append(text)
        if len(self._head) < _LONGEST_SCALAR and QUOTED not in self._allowed:
            self._head = (self._head + text).lstrip()
            if len(self._head) >= _LONGEST_SCALAR and self._head[0] not in "{[(-0123456789":
                self._stream()

    def close(self) -> None:
        if self._held is not None and (text := self._typed("".join(self._held))):
            self._emit(text)
            return
        if self._held is not None:
            self._stream()
        self._emit('"')

    def _stream(self) -> None:
        self._emit('"' + _escape("".join(self._held or ())))
        self._held = None

    def _typed(self, raw: str) -> str | None:
        text = _as_json(raw.strip())
        try:
            value = json.loads(text, parse_constant=int)  # `int` refuses NaN and Infinity
        except (ValueError, RecursionError):
            return None
        if isinstance(value, str):
            return text if QUOTED in self._allowed else None
        fits = "string" not in self._allowed or TYPE_NAMES[type(value)] in self._allowed
        return text if fits else None


def _as_json(literal: str) -> str:
    """The JSON spelling of a Python or JSON literal. Other text stays as it is."""
    if not literal.startswith(("{", "[")):
        return _CONSTANTS.get(literal, literal)
    scan = Scanner()
    scan.feed(literal)
    scan.ended = True
    pieces: list[str] = []
    try:
        next(read_literal(scan, pieces.append), None)
    except Mismatch:
        return literal
    return "".join(pieces) + scan.unread
