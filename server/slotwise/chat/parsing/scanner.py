"""Reads text that arrives in pieces. Each read is a generator that waits until it can decide.

Only undecided text is kept, and that is bounded by the length of a marker or of a header, so the
work is linear in the length of the reply.
"""

import re
from collections.abc import Collection, Generator, Iterable
from typing import TypeVar

from slotwise.chat.families.frames import NAME_CHARACTER, Frame, Hole, first_word, words

T = TypeVar("T")
Wait = Generator[None, None, T]

LONGEST_RUN = 128  # of whitespace or filler inside markup
SPACE = re.compile(r"\s*")
_WORD = re.compile(r'[^\s<"\[,}]*')
_ANY_NAME = re.compile(f"{NAME_CHARACTER}*")
_NAME_GOES_ON = re.compile(r"[\w-]")


class Mismatch(Exception):
    """The text is not what the format says."""


class Markers:
    """Literals to look for in running text."""

    def __init__(self, literals: Iterable[str]) -> None:
        self._literals = sorted(set(literals) - {""}, key=len, reverse=True)
        never = "(?!)"
        self._whole = re.compile("|".join(map(re.escape, self._literals)) or never)
        self._start = re.compile("|".join({re.escape(m[0]) for m in self._literals}) or never)

    def find(self, text: str, start: int = 0) -> tuple[int, str]:
        """Where the first marker is, and which. Else where one may yet begin, and ""."""
        if not (first := self._start.search(text, start)):
            return len(text), ""
        if found := self._whole.search(text, first.start()):
            return found.start(), found.group()
        for maybe in self._start.finditer(text, max(start, len(text) - len(self._literals[0]))):
            tail = text[maybe.start() :]
            if any(literal.startswith(tail) for literal in self._literals):
                return maybe.start(), ""
        return len(text), ""


class Scanner:
    def __init__(self, exact: Collection[str] = ()) -> None:
        """Markers in `exact` are tokens of their own: spelled out, they are only text."""
        self._exact = exact
        self._last_token = -1  # the offset of the latest special token
        self._text = ""
        self._base = 0  # the offset of `_text` in the reply
        self._at = 0
        self.pinned: int | None = None  # an offset to which a caller may go back
        self.ended = False

    def feed(self, piece: str, *, special: bool = False) -> None:
        drop = self._at if self.pinned is None else self.pinned - self._base
        self._text = self._text[drop:] + piece
        self._base += drop
        self._at -= drop
        if special:
            self._last_token = self._base + len(self._text) - len(piece)

    @property
    def offset(self) -> int:
        return self._base + self._at

    @property
    def unread(self) -> str:
        return self._text[self._at :]

    @property
    def in_markup(self) -> bool:
        """Whether a read is under way that has got past a special token."""
        return self.pinned is not None and self._last_token >= self.pinned

    def seek(self, offset: int) -> None:
        self._at = offset - self._base

    def since(self, offset: int) -> str:
        """All that has arrived from an offset that is pinned or lies in the latest piece."""
        return self._text[max(offset - self._base, 0) :]

    def take(self, length: int) -> str:
        text = self._text[self._at : self._at + length]
        self._at += len(text)
        return text

    def peek(self, length: int = 1) -> Wait[str]:
        """The next characters; fewer only at the end."""
        while len(self._text) - self._at < length and not self.ended:
            yield
        return self._text[self._at : self._at + length]

    def until(self, markers: Markers) -> Wait[tuple[str, str]]:
        """Read some text, and say which marker follows it, if any. Both are empty at the end."""
        while True:
            at, marker = markers.find(self._text, self._at)
            if marker in self._exact and self._base + at != self._last_token:
                at, marker = at + 1, ""
            if not marker and self.ended and at == self._at:
                at = len(self._text)
            if marker or at > self._at or self.ended:
                text, self._at = self._text[self._at : at], at
                return text, marker
            yield

    def ahead(self, options: Collection[str]) -> Wait[str | None]:
        """The longest option that comes next, left unread."""
        while not self.ended and any(self._may_become(option) for option in options):
            yield
        found = (option for option in options if self._text.startswith(option, self._at))
        return max(found, key=len, default=None)

    def _may_become(self, option: str) -> bool:
        return len(self._text) - self._at < len(option) and option.startswith(self.unread)

    def run(self, pattern: re.Pattern[str]) -> Wait[str]:
        """Read a short run of characters, which may be empty."""
        while True:
            found = pattern.match(self._text, self._at, self._at + LONGEST_RUN)
            assert found
            if found.end() < len(self._text) or self.ended:
                return self.take(len(found.group()))
            yield

    def before(self, marker: str) -> Wait[str]:
        """Read the short text that comes before a marker."""
        while (at := self._text.find(marker, self._at, self._at + 2 * LONGEST_RUN)) < 0:
            if self.ended or len(self._text) - self._at >= 2 * LONGEST_RUN:
                raise Mismatch
            yield
        return self.take(at - self._at)

    def expect(self, literal: str) -> Wait[None]:
        for word, _ in words(literal):
            yield from self.run(SPACE)
            if (yield from self.ahead((word,))) is None:
                raise Mismatch
            self.take(len(word))

    def read(self, frame: Frame, names: Collection[str] = (), *, others: bool = False) -> Wait[str]:
        """Read a frame that holds no arguments. Returns its name or its kind, if it has one.

        With `others`, the name need not be one of `names`.
        """
        found = ""
        for at, part in enumerate(frame):
            if isinstance(part, str):
                yield from self.expect(part)
            elif isinstance(part, tuple):
                self.take(len((yield from self.ahead(part)) or ""))
            elif part is Hole.NAME:
                found = yield from self._name(names, others)
            elif part is Hole.KIND:
                found = yield from self.run(_WORD)
            elif part is Hole.WORD:
                yield from self.run(_WORD)
            elif part is Hole.ID:
                yield from self.attempt(self.read((', "id": "', Hole.WORD, '"')))
            elif part is Hole.REST:
                yield from self.before(first_word(frame[at + 1 :]))
        return found

    def _name(self, names: Collection[str], others: bool) -> Wait[str]:
        yield from self.run(SPACE)
        name = self.take(len((yield from self.ahead(names)) or ""))
        if others:
            name += yield from self.run(_ANY_NAME)
        if not name or _NAME_GOES_ON.match((yield from self.peek())):
            raise Mismatch
        return name

    def attempt(self, reading: Wait[T]) -> Wait[tuple[T] | None]:
        """Run a read and return its result in a tuple. If it does not match, nothing is read."""
        start, pinned = self.offset, self.pinned
        self.pinned = start if pinned is None else pinned
        try:
            return ((yield from reading),)
        except Mismatch:
            self.seek(start)
            return None
        finally:
            self.pinned = pinned
