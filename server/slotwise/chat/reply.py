"""All that the worker needs to read and steer one reply. The web side plans it."""

from enum import IntEnum
from typing import Literal

from msgspec import Struct

from slotwise.chat.frames import Format


class Region(IntEnum):
    LEAD = 0  # before or between the others: anything may come
    THOUGHT = 1
    ANSWER = 2
    CALLS = 3


class Grammar(Struct, frozen=True):
    text: str
    syntax: Literal["lark", "gbnf"] = "lark"


class Grammars(Struct, frozen=True):
    thought: Grammar | None = None  # the opening of a thought
    entry: Grammar | None = None  # the opening of an answer
    answer: Grammar | None = None
    calls: Grammar | None = None


class ReplySpec(Struct, frozen=True):
    stop: tuple[str, ...] = ()
    format: Format | None = None  # None: the reply is plain text

    # Where the prompt leaves off.
    start: Region = Region.LEAD
    after_thought: bool = False
    prefill: str = ""

    # "none" and "deepseek-legacy" keep the thought in the text, tags and all.
    reasoning_format: Literal["none", "deepseek", "deepseek-legacy"] = "deepseek"
    opened_with: str = ""  # the opening tag, where the prompt holds it
    budget: int | None = None
    budget_message: str = ""

    # For each tool, the JSON types of each parameter.
    tools: dict[str, dict[str, frozenset[str]]] = {}
    grammars: Grammars = Grammars()
    verbatim: bool = False  # the answer follows a grammar of the user's, so it holds no markers
    call_required: bool = False
    calls_end_reply: bool = False  # once calls begin, their grammar holds to the end
    strict: bool = False  # a call that its grammar cannot follow must fail
