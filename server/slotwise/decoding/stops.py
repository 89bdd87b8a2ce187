"""Stop strings, found in text that arrives in pieces."""

from collections.abc import Iterable

from slotwise.chat.parsing.scanner import Markers


class Stops:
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
