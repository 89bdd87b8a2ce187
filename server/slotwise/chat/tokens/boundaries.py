"""Finds where messages start in a rendered prompt, by the header that each role gets.

A header starts with a special token. Clients' text is quoted and cannot spell one, and the tokens
in front of a special token do not depend on what follows it.
"""

import re
from itertools import product
from os.path import commonprefix

from slotwise.chat.templates.adapter import TemplateAdapter
from slotwise.chat.templates.probes import TOOL
from slotwise.core.messages import Role

# A role, outlines of what precedes its message, and ways to go on. What they all print in front
# of that message is a header of the role. Where two roles share one, the later role has it.
_TURNS = ("answer", "thought+answer", "call", "answer user")
SKETCHES: tuple[tuple[Role, tuple[str, ...], tuple[str, ...]], ...] = (
    ("system", ("user answer user",), ("system",)),
    ("tool", ("user call", "user call result call"), ("result",)),
    ("assistant", ("user call result",), _TURNS),
    ("assistant", ("user",), _TURNS),
    ("user", ("system",), ("user",)),
    ("user", ("user call result",), ("user",)),
    ("user", ("user answer",), ("user",)),
)
MARK = re.compile(r"(?:mark|thought|value)(\d)\d?")


class Boundaries:
    def __init__(self, adapter: TemplateAdapter, special: re.Pattern[str]) -> None:
        self._roles: dict[str, Role] = {}
        for role, starts, endings in SKETCHES:
            headers = (_header(adapter, *pair, special) for pair in product(starts, endings))
            if special.match(header := common_start(*filter(None, headers))):
                self._roles[header] = role
        longest_first = sorted(self._roles, key=len, reverse=True)
        self._header = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def find(self, rendered: str, end: int) -> list[tuple[int, Role]]:
        """The position and role of each message behind the system prompt, up to `end`."""
        found: list[tuple[int, Role]] = []
        for header in self._header.finditer(rendered, 0, end):
            role = self._roles[header[0]]
            # In channel formats, one assistant message has several headers.
            repeated = role == "assistant" and found and found[-1][1] == role
            if not repeated and (found or role != "system"):
                found.append((header.start(), role))
        return found


def common_start(*texts: str) -> str:
    return commonprefix(texts)  # noqa: RUF071 (these are not paths)


def _header(adapter: TemplateAdapter, start: str, sequel: str, special: re.Pattern[str]) -> str:
    at = len(start.split())
    ending = _behind(adapter.probe(start, closed=True), at - 1)
    rest = _behind(adapter.probe(f"{start} {sequel}", closed=True), at - 1)
    if not (text := MARK.search(rest)) or text[1] != str(at):
        return ""
    gap = rest[: text.start()].partition(TOOL.name)[0]
    ended = len(common_start(ending, gap))
    tokens = list(special.finditer(gap))
    # With no special token of its own, a header starts at the one that ended the message before.
    first = [token for token in tokens if token.end() > ended] or tokens[-1:]
    return gap[first[0].start() :] if first else ""


def _behind(rendered: str, place: int) -> str:
    """What follows the text of a sketch's message."""
    ends = [mark.end() for mark in MARK.finditer(rendered) if mark[1] == str(place)]
    return rendered[ends[-1] :] if ends else ""
