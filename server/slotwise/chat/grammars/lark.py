"""Writing grammars in llguidance's dialect of Lark.

Its lexer is greedy and never goes back. So a run of markup is one lexeme, and whitespace belongs
to the lexeme before it: two lexemes that both began with whitespace would shadow each other.
"""

import json
import re
from collections.abc import Iterable

from llguidance import LLParserLimits, LLTokenizer

from slotwise.chat.families.frames import NAME_CHARACTER, Frame, FramePart, Hole, words
from slotwise.core.messages import Json

ANY = "(?s:.*)"
GAP = r"( |\n{1,3}[ \t]{0,32})?"  # bounded, so that a weak model cannot loop on it

# Room for the most tools that a request may have, all open at once. The errors are for clients.
LIMITS = LLParserLimits(
    max_items_in_row=20_000,
    initial_lexer_fuel=10**7,
    step_lexer_fuel=5 * 10**6,
    step_max_items=500_000,
    verbose_errors=False,
)
# llguidance recurses through references without a limit, and overflows the stack of its process at
# about twice this many levels.
DEEPEST = 1000
BYTES = LLTokenizer("byte", slices=[])

ANY_NAME = NAME_CHARACTER + "{1,64}"
_WORD = NAME_CHARACTER + "{0,32}"
_HOLES = {Hole.WORD: _WORD, Hole.ID: f'(, ?"id": ?"{_WORD}")?', Hole.SURE: ""}
_META = re.compile(r"[\\.+*?()|\[\]{}^$/\0-\x1f\x7f]")


class Lark:
    """A grammar in the making. Equal definitions share one name."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def name(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, alternatives: Iterable[str]) -> None:
        self._lines.append(f"{name}: " + "\n  | ".join(alternatives))

    def rule(self, *alternatives: str, option: str = "") -> str:
        key = (" | ".join(alternatives), option)
        if key not in self._names:
            self._names[key] = self.name()
            self.define(self._names[key] + option, alternatives)
        return self._names[key]

    def shortest(self, regex: str) -> str:
        """A lexeme that ends as soon as it can."""
        return self.rule(lexeme(regex), option="[lazy]")

    def without(self, regex: str, excluded: str) -> str:
        """A lexeme for the texts that match one regex and not the other."""
        name = self.name().upper()
        self.define(name, [f"{lexeme(regex)} & ~{lexeme(excluded)}"])
        return name

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines, ""])


def lexeme(regex: str) -> str:
    return f"/{regex}/" if regex else '""'


def exactly(text: str) -> str:
    return _META.sub(lambda char: f"\\x{ord(char[0]):02x}", text)


def either(regexes: Iterable[str]) -> str:
    return f"({'|'.join(regexes)})"


def markup(frame: Frame, name: str = "", kind: str = "[a-z]{1,8}") -> str:
    """A regex for a frame that holds no arguments. `name` and `kind` are regexes too."""
    holes = _HOLES | {Hole.NAME: name, Hole.KIND: kind}

    def regex(part: FramePart) -> str:
        if isinstance(part, tuple):
            return either(map(exactly, part))
        return holes[part] if isinstance(part, Hole) else _literal(part)

    return "".join(map(regex, frame))


def _literal(text: str) -> str:
    regex = GAP if text[:1].isspace() else ""
    for word, space in words(text):
        if word == "{" or "\n" in space or (space and word[-1] in ",:"):
            regex += exactly(word) + GAP
        else:
            regex += exactly(word + space)
    return regex


def json_value(schema: Json, *, space: str = GAP) -> str:
    """JSON that fits a schema, with `space` after each comma and colon and nowhere else."""
    options = {
        "whitespace_flexible": False,
        "item_separator": "," + space,
        "key_separator": ":" + space,
        "json_allow_general_unicode_escapes": True,
    }
    return "%json " + json.dumps(schema | {"x-guidance": options})
