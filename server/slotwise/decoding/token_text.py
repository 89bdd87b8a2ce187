"""Tokens as text and text as tokens, for replies in one format."""

import functools
import re

from slotwise.backend.vocabulary import Vocabulary
from slotwise.chat.families.frames import Format, literals


def markers_of(vocabulary: Vocabulary, format: Format | None) -> frozenset[int]:
    """The control tokens that a format is written with."""
    text = "\0".join(literals(format))
    return frozenset(
        token
        for spelled, token in vocabulary.specials.items()
        if spelled in text and vocabulary.is_control(token) and token not in vocabulary.end_tokens
    )


class TokenText:
    """Control tokens stand for no text, except for the `markers`."""

    def __init__(self, vocabulary: Vocabulary, markers: frozenset[int]) -> None:
        self.vocabulary = vocabulary
        self.special = frozenset(vocabulary.specials.values())
        controls = frozenset(filter(vocabulary.is_control, self.special))
        self.silent = (controls - markers) | vocabulary.end_tokens
        self._tokens = {
            t: token for t, token in vocabulary.specials.items() if token not in self.silent
        }
        longest_first = sorted(filter(None, self._tokens), key=len, reverse=True)
        self._specials = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def is_token(self, text: str) -> bool:
        return text in self._tokens

    @functools.cached_property
    def pieces(self) -> list[bytes]:
        return self.vocabulary.pieces()

    @functools.cached_property
    def bytes_(self) -> dict[int, int]:
        """For each byte, a token that is just that."""
        return {piece[0]: token for token, piece in enumerate(self.pieces) if len(piece) == 1}

    def tokens(self, text: str) -> list[int]:
        """As the model would write the text in the middle of a reply."""
        tokens: list[int] = []
        for part in filter(None, self._specials.split(text)):
            tokens += [self._tokens[part]] if part in self._tokens else self._plain(part)
        return tokens

    def _plain(self, text: str) -> list[int]:
        tokens = self.vocabulary.tokenize_inner(text, parse_special=False)
        data = text.encode(errors="replace")
        if b"".join(map(self.vocabulary.piece, tokens)) == data and self.silent.isdisjoint(tokens):
            return tokens
        # Some tokenizers normalise text, or drop part of it.
        return [self.bytes_[byte] for byte in data if byte in self.bytes_]
