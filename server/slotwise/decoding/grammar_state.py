"""Which grammars a reply is following. The parser's place in the reply starts and ends them.

Free text costs nothing: in reasoning no grammar runs, and unless the reply is constrained, none
does until a call opens. Before a constrained reply has shown what it is, several run side by side.
"""

from collections.abc import Mapping
from concurrent.futures import Future
from itertools import takewhile

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from slotwise.chat.parsing.parser import Parsed, Parser, Place
from slotwise.chat.spec import Region, ReplySpec
from slotwise.core import effort
from slotwise.core.errors import RequestError
from slotwise.core.events import CallEnd, CallStart
from slotwise.decoding.inputs import InputMatcher
from slotwise.decoding.matchers import Compiled, Matcher
from slotwise.decoding.token_text import TokenText

_TRIED = 256  # of the likeliest tokens, where each must be decoded to be judged
_INPUT_SECONDS = 1  # for judging those
_STRAYED = "the reply could not be held to its grammar: it has a dead end, or is too complex"


class GrammarState:
    def __init__(
        self,
        spec: ReplySpec,
        token_text: TokenText,
        compiled: Mapping[Region, Future[Compiled]],
        inputs: Mapping[str, Future[LLMatcher]],
    ) -> None:
        self._spec = spec
        self._token_text = token_text
        self._vocabulary = token_text.vocabulary
        self._compiled = compiled
        self._inputs = inputs
        self._place = Place(spec.start, 0)
        self._live: dict[Region, Matcher] = {}
        self._input: InputMatcher | None = None
        self._due = spec.constrained and spec.start is not Region.REASONING

    @property
    def ready(self) -> bool:
        grammars_done = all(future.done() for future in self._compiled.values())
        return grammars_done and all(future.done() for future in self._inputs.values())

    @property
    def live(self) -> dict[Region, Matcher]:
        if self._due:
            self._due = False
            self._live = {region: self._start(region) for region in self._compiled}
        return self._live

    def forced(self) -> list[int]:
        runs = [matcher.forced() for matcher in self.live.values()]
        if len(runs) == 1:
            return runs[0]
        agreed = takewhile(lambda tokens: len(set(tokens)) == 1, zip(*runs, strict=False))
        return [tokens[0] for tokens in agreed]

    def allows(self, token: int) -> bool:
        if self._input and not self._input.allows(self._vocabulary.piece(token)):
            return False
        if not self.live or any(matcher.allows(token) for matcher in self._live.values()):
            return True
        return token in self._vocabulary.end_tokens and self._in_raw_value()

    def _in_raw_value(self) -> bool:
        """Whether the model is in a raw value. Refused the end there, it would never stop."""
        nul = self._token_text.bytes_.get(0)
        return not self._spec.constrained and nul is not None and self.allows(nul)

    def fits_calls(self, text: str) -> bool:
        """Whether text that was written under no grammar is whole calls that follow theirs."""
        end = min(self._vocabulary.end_tokens)
        matcher = self._start(Region.CALLS)
        for token in self._token_text.tokens(text.rstrip()):
            if not self._spec.constrained and not matcher.allows(token) and matcher.allows(end):
                matcher = self._start(Region.CALLS)  # the grammar is that of one group
            if not matcher.accept(token):
                return False
        return matcher.allows(end)

    def mask(self, logits: NDArray[np.float32]) -> None:
        if self.live:
            allowed = np.logical_or.reduce([matcher.allowed() for matcher in self._live.values()])
            ends = list(self._vocabulary.end_tokens)
            # A model that turns to prose after its calls is done: a mask would make it call again.
            done = Region.ANSWER not in self._live and allowed[ends].any()
            if done or not allowed.any():  # or at a dead end, which `accept` will report
                allowed[:] = False
                allowed[ends] = True
            np.putmask(logits, ~allowed, -np.inf)
            if logits.max() == -np.inf:  # the grammar outranks a bias
                logits[allowed] = 0
        if self._input:
            likeliest = np.argpartition(-logits, min(_TRIED, len(logits) - 1))[:_TRIED].tolist()
            pieces = self._token_text.pieces
            tokens = {*likeliest, *self._token_text.bytes_.values()}
            with effort.limited(_INPUT_SECONDS, _STRAYED):
                kept = [t for t in tokens if logits[t] > -np.inf and self._input.allows(pieces[t])]
            if kept:
                values = logits[kept]
                logits[:] = -np.inf
                logits[kept] = values

    def accept(self, token: int) -> None:
        if self._input:
            self._input.accept(self._vocabulary.piece(token))
        if self.live:
            self._live = {region: each for region, each in self._live.items() if each.accept(token)}
            ends = token in self._vocabulary.end_tokens
            if not self._live and (self._spec.constrained or (self._spec.strict and not ends)):
                raise RequestError(_STRAYED)

    def follow(self, parser: Parser, pieces: list[Parsed], partial: bytes) -> None:
        """After the parser has read a token. `partial` is the start of a character."""
        if parser.place != self._place:
            left, self._place = self._place.region, parser.place
            if self._spec.constrained:
                self._narrow(left, parser.place.region)
            elif parser.place.region is Region.CALLS:
                self._join(parser.recent, partial)
            elif not (self._spec.single_call and parser.calls_started):
                self._leave(parser)
        for piece in pieces:
            if isinstance(piece, CallStart):
                self._begin_call(piece.name)
            elif isinstance(piece, CallEnd):
                self._input = None

    def _start(self, region: Region) -> Matcher:
        new_matcher = self._compiled[region].result()
        return new_matcher()

    def _narrow(self, left: Region, region: Region) -> None:
        if region is Region.REASONING:
            self._live = {}
        elif left is Region.REASONING:
            self._compiled = {
                r: it for r, it in self._compiled.items() if r is not Region.REASONING
            }
            self._due = True
        elif region in self._live:
            self._live = {region: self._live[region]}

    def _join(self, text: str, partial: bytes) -> None:
        """Starts the grammar of calls on what the model has written of one, if that fits."""
        matcher = self._start(Region.CALLS)
        tokens = self._token_text.tokens(text.lstrip())
        tokens += [self._token_text.bytes_.get(byte, 0) for byte in partial]
        self._live = {Region.CALLS: matcher} if all(map(matcher.accept, tokens)) else {}

    def _leave(self, parser: Parser) -> None:
        end = min(self._vocabulary.end_tokens)
        whole = all(matcher.allows(end) for matcher in self._live.values())
        if self._spec.strict and parser.calls_started and not whole:
            raise RequestError(_STRAYED)
        self._live, self._input = {}, None

    def _begin_call(self, name: str) -> None:
        if self._spec.strict and not self._live:
            raise RequestError(_STRAYED)
        if self._live and self._spec.format and name in self._inputs:
            self._input = InputMatcher(self._inputs[name].result(), self._spec.format.calls)
