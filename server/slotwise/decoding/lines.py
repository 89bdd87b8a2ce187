"""The two ways in which editors keep a code completion short. Both act between lines."""

import time

from slotwise.core.sampling import Lines


class LineLimits:
    """Ends a reply at a line that is indented too little, or at the first line end past a time."""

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
