"""Finds where messages start in a rendered prompt, by the header that each role gets.

A header starts with a special token. Clients' text is quoted and cannot spell one, and the tokens
in front of a special token do not depend on what follows it.
"""

import re
from os.path import commonprefix

from slotwise.chat.history import TOOL, History
from slotwise.core.messages import Role

# Groups of sketches, with one message of the role in small letters. What a group prints alike in
# front of that message is a header of the role. Where two roles share one, the later role has it.
SKETCHES: tuple[tuple[Role, str], ...] = (
    ("system", "UAUs"),
    ("tool", "UCt UCTCt"),
    ("assistant", "UCTa UCTr UCTc UCTaU"),
    ("assistant", "Ua Ur Uc UaU"),
    ("user", "Su"),
    ("user", "UCTu"),
    ("user", "UAu"),
)
MARK = re.compile(r"(?:mark|thought|value)(\d)\d?")


class Boundaries:
    def __init__(self, history: History, special: re.Pattern[str]) -> None:
        self._roles: dict[str, Role] = {}
        for role, sketches in SKETCHES:
            headers = [header for s in sketches.split() if (header := _header(history, s, special))]
            if special.match(header := common_start(*headers)):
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


def _header(history: History, letters: str, special: re.Pattern[str]) -> str:
    at = next(place for place, letter in enumerate(letters) if letter.islower())
    ending = _behind(history.probe(letters[:at], closed=True), at - 1)
    rest = _behind(history.probe(letters.upper(), closed=True), at - 1)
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
