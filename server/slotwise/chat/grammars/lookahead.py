"""Reads ahead through the text that a grammar forces, to see that it ends.

llguidance spells out all of that text at once, and its limits do not count the work: for the
pattern `((a{1000}){1000}){1000}` that is a gigabyte. So this goes first, a byte at a time.
"""

import copy

from llguidance import LLMatcher

from slotwise.chat.grammars.lark import BYTES, LIMITS

LONGEST_RUN = 2**15  # bytes
TOO_LONG = f"it dictates more than {LONGEST_RUN} bytes in a row"

_NO_FORCING = '%llguidance {"no_forcing": true}\n'


def byte_matcher(grammar: str) -> LLMatcher:
    """It reads bytes, and never spells out forced text."""
    return LLMatcher(BYTES, _NO_FORCING + grammar, log_level=0, limits=LIMITS)


class Lookahead:
    def __init__(self, grammar: str) -> None:
        self.matcher = byte_matcher(grammar)
        self._ahead = 0  # bytes that the matcher has read, and the text has not reached

    def copy(self) -> "Lookahead":
        other = copy.copy(self)
        other.matcher = self.matcher.deep_copy()
        return other

    def follow(self, data: bytes) -> bool:
        """Takes more text. False if what must come after it is too long."""
        if len(data) < self._ahead:
            self._ahead -= len(data)
            return True
        self.matcher.consume_tokens(list(data[self._ahead :]))
        self._ahead = 0
        while self._ahead <= LONGEST_RUN:
            allowed = int.from_bytes(self.matcher.compute_bitmask(), "little")
            if allowed.bit_count() != 1 or allowed.bit_length() > 256:  # a choice, or the end
                return True
            self.matcher.consume_token(allowed.bit_length() - 1)
            self._ahead += 1
        return False
