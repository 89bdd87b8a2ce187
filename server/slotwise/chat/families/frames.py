"""How a family of models lays out a reply, as data that the parser and the grammars share.

A frame is a sequence of literals, choices between literals, and holes. Literals are written as the
template writes them. The parser ignores the whitespace in them. A grammar reads a newline as "a
little whitespace, or none".
"""

import re
from collections.abc import Iterator
from enum import IntEnum
from typing import Literal

from msgspec import Struct, structs


class Hole(IntEnum):
    NAME = 1  # of a tool
    ARGUMENTS = 2
    WORD = 3  # something short that nobody needs, such as an id
    REST = 4  # whatever comes before the next literal
    KIND = 5  # a word that says whether a tagged value is a string
    SURE = 6  # no text: a reply that gets this far is making a call, so the grammar takes over
    ID = 7  # an "id" member of a JSON envelope, if there is one


FramePart = str | tuple[str, ...] | Hole
Frame = tuple[FramePart, ...]

Syntax = Literal["json", "python", "gemma"]

NAME_CHARACTER = r"[0-9A-Za-z_.\-]"
GEMMA_QUOTE = '<|"|>'
QUOTED = "quoted"  # in place of a tagged value's types: it is JSON, even if it is a string

_WORDS = re.compile(r"(\{|[^\s{]+)(\s*)")


class Span(Struct, frozen=True):
    """The markers around reasoning or an answer. An empty one does not exist."""

    open: str = ""
    close: str = ""
    variants: tuple[Frame, ...] = ()  # other ways in which models open it
    # The whitespace that a model writes after `open`, before `close` and after `close`.
    padding: tuple[str, str, str] = ("", "", "")

    @property
    def opening(self) -> str:
        return self.open + self.padding[0]

    @property
    def closing(self) -> str:
        return self.padding[1] + self.close + self.padding[2]


class Tags(Struct, frozen=True):
    """Arguments as `open` key `middle` value `close`. Strings have no quotes and no escapes."""

    open: str
    middle: Frame
    close: str
    pad: str = ""  # on each side of a value, and not part of it
    inline: bool = False  # the next tag need not start a line
    string_kind: str = ""  # what `Hole.KIND` says of a string
    wrapper: tuple[str, str] | None = None  # around some values, and not part of them


class Calls(Struct, frozen=True):
    """A group of calls: `before`, one call or several with `between`, then `after`."""

    frames: tuple[Frame, ...]  # the trained form first
    syntax: Syntax | Tags = "json"
    before: Frame = ()
    between: str | None = None  # None: each call is a group of its own
    after: str = ""

    @property
    def leading(self) -> tuple[Frame, ...]:
        """Each way to write a group, up to the end of its first call."""
        return tuple(self.before + frame for frame in self.frames)

    @property
    def end(self) -> str:
        """The marker that follows tagged arguments. Other syntaxes show where they end."""
        tail = head_and_tail(self.frames[0])[1]
        return first_word(tail) if isinstance(self.syntax, Tags) else ""


THINK = Span("<think>", "</think>")


class Format(Struct, frozen=True):
    name: str
    calls: Calls
    reasoning: Span = THINK
    text: Span = Span()
    # In channel formats a reply is several messages, and this starts each one after the first.
    resume: str = ""
    fillers: tuple[Frame, ...] = ()  # markup between regions that says nothing
    hint: str = ""  # marks a template of this format that prints no calls
    thinks: bool = True  # False: the template knows nothing of `reasoning`
    generic: bool = False  # the template teaches no known way to call a tool


def words(literal: str) -> list[tuple[str, str]]:
    """The markers in a literal, each with the whitespace after it."""
    return _WORDS.findall(literal)


def literals(record: object) -> Iterator[str]:
    """All the text in a format, or in any part of one."""
    if isinstance(record, str):
        yield GEMMA_QUOTE if record == "gemma" else record
    elif isinstance(record, tuple | Struct):
        for part in structs.astuple(record) if isinstance(record, Struct) else record:
            yield from literals(part)


def first_word(frame: Frame) -> str:
    """The marker that a frame starts with, or "" if it starts with something else."""
    return words(frame[0])[0][0] if frame and isinstance(frame[0], str) else ""


def head_and_tail(frame: Frame) -> tuple[Frame, Frame]:
    at = frame.index(Hole.ARGUMENTS)
    return frame[:at], frame[at + 1 :]
