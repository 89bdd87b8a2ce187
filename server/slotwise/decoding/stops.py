"""What ends a reply by its text: a stop string, or an editor's limits on lines."""

import time
from collections.abc import Iterable

from slotwise.chat.parsing.scanner import Markers
from slotwise.core.sampling import Lines


class Stops:
    """Stop strings, found in text that arrives in pieces."""

    def __init__(self, strings: Iterable[str]) -> None:
        self._markers = Markers(strings)
        self._held = ""
        self.found: str | None = None

    def feed(self, text: str) -> str:
        """The text that is surely before any stop string."""
        text = self._held + text
        at, found = self._markers.find(text)
        self.found = found or None
        self._held = "" if found else text[at:]
        return text[:at]

    def release(self) -> str:
        held, self._held = self._held, ""
        return held


class LineLimits:
    """Ends a code completion at a line indented too little, or at a line's end past a time."""

    def __init__(self, lines: Lines) -> None:
        self._min_indent = lines.min_indent
        self._seconds = lines.seconds
        self._first_text: float | None = None
        self._indent: int | None = None  # counted while a line has shown only white space
        self.reached = False

    def feed(self, text: str) -> str:
        """The part of `text` that belongs to the reply."""
        now = time.monotonic()
        self._first_text = self._first_text or now
        late = self._seconds is not None and now - self._first_text > self._seconds
        for position, char in enumerate(text):
            if self._indent is not None and char in " \t":
                self._indent += 1
            elif self._indent is not None and self._indent < self._min_indent:
                self.reached = True  # at an empty line too, as in llama-server
                return text[:position]
            elif char == "\n" and late:
                self.reached = True
                return text[: position + 1]
            else:
                self._indent = 0 if char == "\n" else None
        return text
