"""Holds a custom tool's input to the tool's own grammar.

That grammar speaks of the text itself, while the model writes it escaped, or between tags. So each
token is decoded first, and the grammar sees what the client will get.
"""

import re
from typing import NamedTuple

from llguidance import LLMatcher

from slotwise.chat.families.frames import GEMMA_QUOTE, Calls, Tags
from slotwise.chat.grammars.lark import BYTES
from slotwise.core import effort

_ESCAPES = dict(zip(b"\"'\\/bfnrt", b"\"'\\/\b\f\n\r\t", strict=True))
_QUOTES = (b'"', b"'")


class _Decoded(NamedTuple):
    text: bytes = b""  # surely part of the input
    held: bytes = b""  # what comes before or after it, or may: half an escape, or half a closer
    closer: bytes = b""  # empty before the input starts
    over: bool = False


class InputMatcher:
    """Made as the call's arguments open, and fed every token until they close."""

    def __init__(self, compiled: LLMatcher, calls: Calls) -> None:
        self._matcher = compiled.deep_copy()
        self._decoded = _Decoded()
        self._end = calls.end.encode()
        self._pad = b""
        self._closer = b""  # if it is not the opening quote
        opener = f"[:=]\\s*({re.escape(GEMMA_QUOTE)}|[\"'])"
        if isinstance(tags := calls.syntax, Tags):
            opener = f"({re.escape(str(tags.middle[-1]).split()[-1] + tags.pad)})"
            self._pad, self._closer = tags.pad.encode(), tags.close.encode()
        self._opener = re.compile(opener.encode())

    def allows(self, piece: bytes) -> bool:
        if (decoded := self._read(piece)) is None:
            return False
        text, held, closer, over = decoded
        if not closer:
            return True
        if over:
            # The parser takes a closing tag for text unless the end of the call follows it.
            ends = self._end.startswith(held.removeprefix(b"\n")[: len(self._end)])
            return ends and self._fits(text, whole=True)
        if closer in _QUOTES:
            endings = [bytes([byte]) for byte in _ESCAPES.values()] if held else [b""]
            return any(self._fits(text + ending) for ending in endings)
        return self._fits(text + held) or (bool(held) and self._fits(text, whole=True))

    def accept(self, piece: bytes) -> None:
        self._decoded = self._read(piece) or self._decoded
        self._matcher.try_consume_tokens(list(self._decoded.text))

    def _fits(self, text: bytes, *, whole: bool = False) -> bool:
        effort.check()
        if self._matcher.is_stopped():
            return self._matcher.is_error() or (whole and not text)
        tokens = [*text, BYTES.eos_token] if whole else list(text)
        return self._matcher.validate_tokens(tokens) == len(tokens)

    def _read(self, piece: bytes) -> _Decoded | None:
        data, closer = self._decoded.held + piece, self._decoded.closer
        if self._decoded.over:
            return _Decoded(b"", data, closer, over=True)
        if not closer:
            if not (opened := self._opener.search(data)):
                return _Decoded(held=data)
            data, closer = data[opened.end() :], self._closer or opened[1]
        return _unescaped(data, closer) if closer in _QUOTES else self._raw(data, closer)

    def _raw(self, data: bytes, closer: bytes) -> _Decoded:
        text, found, rest = data.partition(closer)
        if found and self._fits(text.removesuffix(self._pad), whole=True):
            return _Decoded(text.removesuffix(self._pad), rest, closer, over=True)
        endings = (self._pad + closer[:-1], closer[:-1])
        tails = range(max(0, len(data) - len(endings[0])), len(data) + 1)
        at = next(at for at in tails if any(each.startswith(data[at:]) for each in endings))
        return _Decoded(data[:at], data[at:], closer)


def _unescaped(data: bytes, quote: bytes) -> _Decoded | None:
    """None for an escape by number: any character that needs one can be written as itself."""
    text, escaped = bytearray(), False
    for byte in data:
        if escaped and byte not in _ESCAPES:
            return None
        if not escaped and byte == quote[0]:
            return _Decoded(bytes(text), b"", quote, over=True)
        if escaped or byte != ord("\\"):
            text.append(_ESCAPES[byte] if escaped else byte)
        escaped = not escaped and byte == ord("\\")
    return _Decoded(bytes(text), b"\\" if escaped else b"", quote)
