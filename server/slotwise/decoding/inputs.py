"""Holds a custom tool's input to the tool's own grammar.

That grammar speaks of the text itself, while the model writes it escaped, or between tags. So each
token is decoded first, and the grammar sees what the client will get.
"""

import re
from typing import NamedTuple

from llguidance import LLMatcher

from slotwise.chat.frames import GEMMA_QUOTE, Syntax, Tags
from slotwise.chat.grammars.lark import BYTES, LIMITS

_ESCAPES = dict(zip(b"\"'\\/bfnrt", b"\"'\\/\b\f\n\r\t", strict=True))
_QUOTES = (b'"', b"'")


class _Reading(NamedTuple):
    text: bytes = b""  # surely part of the input
    held: bytes = b""  # the start of an escape, or of what may be the closer
    closer: bytes = b""  # empty before the input starts
    over: bool = False


class Input:
    """Made as the call's arguments open, and fed every token from there on."""

    def __init__(self, grammar: str, syntax: Syntax | Tags) -> None:
        self._matcher = LLMatcher(BYTES, grammar, log_level=0, limits=LIMITS)
        self._reading = _Reading()
        self._pad = b""
        self._closer = b""  # if it is not the opening quote
        opener = f"[:=]\\s*({re.escape(GEMMA_QUOTE)}|[\"'])"
        if isinstance(syntax, Tags):
            opener = f"({re.escape(str(syntax.middle[-1]).split()[-1] + syntax.pad)})"
            self._pad, self._closer = syntax.pad.encode(), syntax.close.encode()
        self._opener = re.compile(opener.encode())

    def allows(self, piece: bytes) -> bool:
        if self._reading.over:
            return True
        if (reading := self._read(piece)) is None:
            return False
        if reading.over or not reading.closer:
            return not reading.closer or self._fits(reading.text, whole=True)
        if reading.closer in _QUOTES:
            endings = [bytes([byte]) for byte in _ESCAPES.values()] if reading.held else [b""]
            return any(self._fits(reading.text + ending) for ending in endings)
        return self._fits(reading.text + reading.held) or (
            bool(reading.held) and self._fits(reading.text, whole=True)
        )

    def accept(self, piece: bytes) -> None:
        if not self._reading.over:
            self._reading = self._read(piece) or _Reading(over=True)
            self._matcher.try_consume_tokens(list(self._reading.text))

    def _fits(self, text: bytes, *, whole: bool = False) -> bool:
        if self._matcher.is_stopped():
            return self._matcher.is_error() or (whole and not text)
        tokens = [*text, BYTES.eos_token] if whole else list(text)
        return self._matcher.validate_tokens(tokens) == len(tokens)

    def _read(self, piece: bytes) -> _Reading | None:
        data, closer = self._reading.held + piece, self._reading.closer
        if not closer:
            if not (opened := self._opener.search(data)):
                return _Reading(held=data)
            data, closer = data[opened.end() :], self._closer or opened[1]
        return _unescaped(data, closer) if closer in _QUOTES else self._raw(data, closer)

    def _raw(self, data: bytes, closer: bytes) -> _Reading:
        text, found, _ = data.partition(closer)
        if found and self._fits(text.removesuffix(self._pad), whole=True):
            return _Reading(text.removesuffix(self._pad), b"", closer, over=True)
        endings = (self._pad + closer[:-1], closer[:-1])
        tails = range(max(0, len(data) - len(endings[0])), len(data) + 1)
        at = next(at for at in tails if any(each.startswith(data[at:]) for each in endings))
        return _Reading(data[:at], data[at:], closer)


def _unescaped(data: bytes, quote: bytes) -> _Reading | None:
    """None for an escape by number: any character that needs one can be written as itself."""
    text, escaped = bytearray(), False
    for byte in data:
        if escaped and byte not in _ESCAPES:
            return None
        if not escaped and byte == quote[0]:
            return _Reading(bytes(text), b"", quote, over=True)
        if escaped or byte != ord("\\"):
            text.append(_ESCAPES[byte] if escaped else byte)
        escaped = not escaped and byte == ord("\\")
    return _Reading(bytes(text), b"\\" * escaped, quote)
