"""Grammars compiled for one vocabulary."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from slotwise.backend.vocabulary import Vocabulary
from slotwise.chat.grammars.faults import fault
from slotwise.chat.grammars.lark import LIMITS
from slotwise.chat.grammars.lookahead import TOO_LONG, Lookahead
from slotwise.chat.spec import Grammar, Region, ReplySpec
from slotwise.core.errors import FieldError, RequestError
from slotwise.decoding.gbnf import compile_gbnf, fits_prefill
from slotwise.decoding.token_text import TokenText

TokenizerOf = Callable[[TokenText], LLTokenizer]

_SPECIAL = b"\xff"  # llguidance's mark on tokens that match no text


class Matcher(Protocol):
    def allows(self, token: int) -> bool: ...

    def allowed(self) -> NDArray[np.bool_]: ...

    def accept(self, token: int) -> bool:
        """After False, the matcher is of no more use."""

    def forced(self) -> list[int]: ...


Compiled = Callable[[], Matcher]  # makes a matcher at the grammar's start


class LarkMatcher:
    def __init__(self, matcher: LLMatcher, lookahead: Lookahead, token_text: TokenText) -> None:
        self._matcher = matcher
        self._lookahead = lookahead
        self._token_text = token_text
        self._vocabulary = token_text.vocabulary

    def copy(self) -> "LarkMatcher":
        return LarkMatcher(self._matcher.deep_copy(), self._lookahead.copy(), self._token_text)

    def allows(self, token: int) -> bool:
        if token in self._token_text.silent:
            return token in self._vocabulary.end_tokens and self.complete
        if self._matcher.is_stopped():
            return False
        return self._matcher.validate_tokens([token]) == 1

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(bits, count=self._vocabulary.size, bitorder="little").view(np.bool_)

    def accept(self, token: int) -> bool:
        if token in self._vocabulary.end_tokens:
            return self.complete
        if not self._matcher.consume_token(token):
            return False
        if not self._lookahead.follow(self._vocabulary.piece(token)):
            raise RequestError(f"the reply could not be held to its grammar: {TOO_LONG}")
        return not self._lookahead.matcher.is_error()

    def forced(self) -> list[int]:
        if self._matcher.is_stopped():
            return _ends(self._token_text)[:1] if self.complete else []
        return self._matcher.compute_ff_tokens()

    @property
    def complete(self) -> bool:
        return not self._matcher.is_error() and self._matcher.is_accepting()


def compile_grammar(grammar: Grammar, token_text: TokenText, tokenizer: TokenizerOf) -> Compiled:
    if grammar.root:
        return compile_gbnf(grammar, token_text.vocabulary)
    made = LLMatcher(tokenizer(token_text), grammar.text, log_level=0, limits=LIMITS)
    matcher = LarkMatcher(made, Lookahead(grammar.text), token_text)
    for token in token_text.tokens(grammar.prefill):
        matcher.accept(token)
    return matcher.copy


def validate_grammar(spec: ReplySpec, vocabulary: Vocabulary) -> None:
    """The web side's last word on an answer's grammar, since GBNF needs llama.cpp to read it."""
    if spec.grammars and not vocabulary.end_tokens:
        raise RequestError("this model has no end token, so it cannot follow a grammar")
    if not (grammar := spec.grammars.get(Region.ANSWER)):
        return
    if grammar.root:
        fits = fits_prefill(grammar, vocabulary)
    else:
        fits = not (grammar.prefill and fault(grammar.text, grammar.prefill))
    if not fits:
        reason = "no answer that starts with the last message has the required form"
        raise FieldError("messages", reason)


def _ends(token_text: TokenText) -> list[int]:
    vocabulary = token_text.vocabulary
    return sorted(vocabulary.end_tokens, key=lambda token: token != vocabulary.eos)


class _GuidanceVocabulary:
    """A vocabulary as llguidance wants it. Markers are text, however the model spells them."""

    bos_token_id = None

    def __init__(self, token_text: TokenText) -> None:
        self._token_text = token_text
        self.eos_token_id = _ends(token_text)[0]
        self.tokens = list(token_text.pieces)
        for token in token_text.silent:
            self.tokens[token] = _SPECIAL + self.tokens[token]

    def __call__(self, data: bytes) -> list[int]:
        return self._token_text.tokens(data.decode())


def new_tokenizer(token_text: TokenText) -> LLTokenizer:
    return LLTokenizer(
        TokenizerWrapper(_GuidanceVocabulary(token_text)), eos_token=_ends(token_text)
    )
