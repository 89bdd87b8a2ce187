"""All that the worker needs to read and steer one reply. The web side plans it."""

from enum import IntEnum

from msgspec import Struct

from slotwise.chat.families.frames import Format
from slotwise.core.messages import ReasoningFormat
from slotwise.core.sampling import Lines


class Region(IntEnum):
    LEAD = 0  # before or between the others: anything may come
    REASONING = 1
    ANSWER = 2
    CALLS = 3


# For each tool, the JSON types of each parameter.
ToolTypes = dict[str, dict[str, frozenset[str]]]


class Grammar(Struct, frozen=True):
    text: str
    root: str | None = None  # set for GBNF, and not for Lark
    prefill: str = ""  # the start of the text, which the prompt holds


class ReplySpec(Struct, frozen=True):
    stop: tuple[str, ...] = ()
    format: Format | None = None  # None: the reply is plain text

    # Where the prompt leaves off.
    start: Region = Region.LEAD
    preceding: str = "\n"  # the character before the reply
    trim: bool = False  # blank lines before the answer are markup

    thinks: bool = True  # reasoning may open
    # "none" and "deepseek-legacy" keep the reasoning in the text, tags and all.
    reasoning_format: ReasoningFormat = "deepseek"
    opened_with: str = ""  # the opening tag, where the prompt holds it
    budget: int | None = None
    budget_message: str = ""

    tools: ToolTypes = {}
    other_tools: bool = False  # a call may name a tool that is not among them
    inputs: dict[str, str] = {}  # the Lark grammar of a tool's only argument
    single_call: bool = False
    strict: bool = False  # a call that its grammar cannot follow must fail

    # The grammar of each region. That of reasoning covers only its opening.
    grammars: dict[Region, Grammar] = {}
    constrained: bool = (
        False  # all that is not reasoning follows one of them, and not only calls do
    )
    verbatim: bool = False  # the answer follows a grammar of the user's, so it holds no markers

    lines: Lines | None = None  # for plain text
