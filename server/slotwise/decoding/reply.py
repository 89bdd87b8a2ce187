"""One reply, token by token: what may come next, and what each token means.

The engine samples first and asks `allows`. Only after a refusal does it call `mask`, and then it
must accept the token that it draws. Every token passes through `accept`, in order, and none is
ever taken back.
"""

import codecs
import functools
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from slotwise.backend.library import release_heap
from slotwise.backend.vocabulary import Vocabulary
from slotwise.chat.grammars.lookahead import byte_matcher
from slotwise.chat.parsing.parser import Echo, Parsed, Parser
from slotwise.chat.spec import Grammar, ReplySpec
from slotwise.core.events import CallStart, Event, FinishReason, Text
from slotwise.decoding.grammar_state import GrammarState
from slotwise.decoding.matchers import Compiled, compile_grammar, new_tokenizer
from slotwise.decoding.reasoning_budget import ReasoningBudget
from slotwise.decoding.stops import LineLimits, Stops
from slotwise.decoding.token_text import TokenText, markers_of

_Utf8 = codecs.getincrementaldecoder("utf-8")


class ReplyDecoderFactory:
    """What the replies of one model share. Close it before the model."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        # Most formats have no control tokens, and so share one `TokenText`.
        shared = functools.cache(functools.partial(TokenText, vocabulary))
        self._token_text = functools.cache(lambda format: shared(markers_of(vocabulary, format)))
        self._thread = ThreadPoolExecutor(1, "grammars")  # so that compiling holds up no step
        self._tokenizer = functools.cache(new_tokenizer)
        self._indexing = self._thread.submit(self._tokenizer, self._token_text(None))
        self._compile = functools.lru_cache(32)(self._submit)
        self._compile_input = functools.lru_cache(32)(self._submit_input)

    def start(self, spec: ReplySpec) -> "ReplyDecoder":
        token_text = self._token_text(spec.format)
        compiled = {region: self._compile(it, token_text) for region, it in spec.grammars.items()}
        inputs = {name: self._compile_input(it) for name, it in spec.inputs.items()}
        grammar = GrammarState(spec, token_text, compiled, inputs) if compiled else None
        return ReplyDecoder(spec, token_text, grammar)

    def forget_grammars(self) -> None:
        """A grammar's lexer grows with its replies, and one that failed may have left it huge."""
        self._compile.cache_clear()
        self._compile_input.cache_clear()
        release_heap()

    def wait(self) -> None:
        """Until the vocabulary is indexed for grammars, which would slow the first replies."""
        wait([self._indexing])

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _submit(self, grammar: Grammar, token_text: TokenText) -> Future[Compiled]:
        return self._thread.submit(compile_grammar, grammar, token_text, self._tokenizer)

    def _submit_input(self, grammar: str) -> Future[LLMatcher]:
        return self._thread.submit(byte_matcher, grammar)


class ReplyDecoder:
    def __init__(
        self, spec: ReplySpec, token_text: TokenText, grammar: GrammarState | None
    ) -> None:
        self._spec = spec
        self._token_text = token_text
        self._vocabulary = token_text.vocabulary
        self._grammar = grammar
        self._utf8 = _Utf8("replace")
        self._stops = Stops(spec.stop) if spec.stop else None
        self._lines = LineLimits(spec.lines) if spec.lines else None
        self._parser: Parser | None = None
        self._budget: ReasoningBudget | None = None
        if spec.format:
            closer = spec.format.reasoning.close
            exact = [closer] if token_text.is_token(closer) else []
            fits = grammar.fits_calls if grammar and spec.strict else None
            self._parser = Parser(spec, exact, fits)
            self._budget = ReasoningBudget(spec, self._parser, token_text)
        self.reason: FinishReason | None = None
        self.stop: str | None = None

    @property
    def ready(self) -> bool:
        """False while its grammars are being compiled."""
        return not self._grammar or self._grammar.ready

    @property
    def reasoning_tokens(self) -> int:
        return self._budget.tokens if self._budget else 0

    def forced(self) -> list[int]:
        """Tokens that must come next. A reply that can only end is forced to."""
        if self._budget and self._budget.queue:
            return list(self._budget.queue)
        return self._grammar.forced() if self._grammar else []

    def allows(self, token: int) -> bool:
        if budget := self._budget:
            if budget.queue:
                return token == budget.queue[0]
            if token == budget.banned or budget.refuses(token):
                return token in self._vocabulary.end_tokens and self._ends_on_calls()
        return not self._grammar or self._grammar.allows(token)

    def _ends_on_calls(self) -> bool:
        """Reasoning that must be closed may stay open if it ends on calls that fit the grammar."""
        text = self._parser.tried_calls if self._parser else ""
        return bool(text and self._grammar and self._grammar.fits_calls(text))

    def mask(self, logits: NDArray[np.float32], refused: int) -> None:
        budget = self._budget
        if budget and not budget.queue and budget.refuses(refused):
            budget.give_way(refused)
        if budget and budget.queue:
            logits[:] = -np.inf
            logits[budget.queue[0]] = 0
            return
        if budget and budget.banned is not None:
            logits[budget.banned] = -np.inf
        if self._grammar:
            self._grammar.mask(logits)

    def accept(self, token: int) -> list[Event]:
        grammar, parser = self._grammar, self._parser
        if grammar:
            grammar.accept(token)
        special = token in self._token_text.special
        if token in self._vocabulary.end_tokens:
            return self._end()
        # GBNF may match any token by its text, which is then part of the answer.
        silent = special and token in self._token_text.silent and not (grammar and grammar.live)
        broken = self._utf8.decode(b"", final=True) if special else ""
        text = "" if silent else self._utf8.decode(self._vocabulary.piece(token))
        if not parser:
            return self._plain(broken + text)
        pieces = parser.feed(broken) if broken else []
        pieces += parser.feed(text, special=special)
        partial = self._utf8.getstate()[0]
        if self._budget:
            self._budget.follow(bool(partial))
        if grammar:
            grammar.follow(parser, pieces, partial)
        return self._events(pieces)

    def flush(self) -> list[Event]:
        """What is held back, when the reply is cut off. Half a character is dropped."""
        return self._events(self._parser.finish(cut=True) if self._parser else []) + self._held()

    def _plain(self, text: str) -> list[Event]:
        text = self._lines.feed(text) if self._lines else text
        events = self._events([Text(text)] if text else [])
        if self._lines and self._lines.reached and not self.reason:
            self.reason = "length"
            events += self._held()
        return events

    def _end(self) -> list[Event]:
        parser, broken = self._parser, self._utf8.decode(b"", final=True)
        if parser:
            pieces = parser.feed(broken) + parser.finish()
        else:
            pieces = [Text(broken)] if broken else []
        events = self._events(pieces) + self._held()
        if parser and parser.calls_started and not self.reason:
            self.reason = "tool_calls" if parser.calls_ended == parser.calls_started else "length"
        self.reason = self.reason or "end"
        return events

    def _held(self) -> list[Event]:
        held = self._stops.release() if self._stops else ""
        return [Text(held)] if held else []

    def _events(self, pieces: Sequence[Parsed]) -> list[Event]:
        """Stop strings apply to the answer alone."""
        events: list[Event] = []
        for piece in pieces:
            if isinstance(piece, Echo):
                events.append(Text(piece.text))
            elif isinstance(piece, CallStart):
                if piece.index and self._spec.single_call:
                    self.reason = "tool_calls"
                    break
                events += [*self._held(), piece]
            elif not (self._stops and isinstance(piece, Text)):
                events.append(piece)
            else:
                if text := self._stops.feed(piece.text):
                    events.append(Text(text))
                if self._stops.found:
                    self.reason, self.stop = "stop", self._stops.found
                    break
        return events
