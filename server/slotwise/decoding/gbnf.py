"""GBNF, followed in a sandbox.

llama.cpp keeps a stack for every way to read the text so far. A few lines of grammar can double
them with each character, and nothing tells beforehand whether they will.
"""

import functools
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar, TypeVarTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from slotwise.backend.grammar import Gbnf
from slotwise.backend.overrides import KvOverride
from slotwise.backend.vocabulary import Vocabulary
from slotwise.chat.spec import Grammar
from slotwise.core import effort, sandbox
from slotwise.core.errors import FieldError, RequestError, StartupError
from slotwise.decoding.token_text import TokenText
from slotwise.decoding.token_tree import TokenTree

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# In CPU seconds. A reply starts with all of its credit, and each token earns some of it back.
START_SECONDS = 1.0
CREDIT = 1.0
CREDIT_A_TOKEN = 0.25

_LOAD_SECONDS = 60
_WALKED = 256  # bytes at the start
_TOO_COSTLY = "it takes too much time or memory, as when many of its alternatives start alike"
_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*+"|\[(?:[^]\\]|\\.)*+]|#[^\r\n]*')  # or commented out

_origins: WeakKeyDictionary[Vocabulary, sandbox.Origin] = WeakKeyDictionary()


class GbnfMatcher:
    """Accepted tokens travel with the next question, so most tokens cost one round trip."""

    def __init__(self, process: sandbox.Sandbox) -> None:
        self._sandbox = process
        self._credit = CREDIT
        self._unsent: list[int] = []
        self._approved: int | None = None

    def allows(self, token: int) -> bool:
        if token != self._approved and self._ask(_allows, token):
            self._approved = token
        return token == self._approved

    def allowed(self) -> NDArray[np.bool_]:
        return self._ask(_allowed)

    def accept(self, token: int) -> bool:
        if not self.allows(token):
            return False
        self._unsent.append(token)
        self._approved = None
        self._credit = min(self._credit + CREDIT_A_TOKEN, CREDIT)
        return True

    def forced(self) -> list[int]:
        return []  # only a pass over the whole vocabulary could tell

    def _ask(self, question: Callable[[list[int], *Arguments], T], *given: *Arguments) -> T:
        before, accepted = effort.spent(), self._unsent
        self._unsent = []
        try:
            return self._sandbox.call(self._credit, question, accepted, *given)
        except sandbox.Exhausted:
            raise FieldError("grammar", _TOO_COSTLY) from None
        finally:
            self._credit -= effort.spent() - before


def compile_gbnf(grammar: Grammar, vocabulary: Vocabulary) -> Callable[[], GbnfMatcher]:
    """Returns a source of matchers that have read the grammar's prefill."""
    origin = sandbox.Origin(lambda: _started(grammar, vocabulary)[0])
    origin.fork().close()  # parses it now, and not in the step that needs the first matcher
    return lambda: GbnfMatcher(origin.fork())


def fits_prefill(grammar: Grammar, vocabulary: Vocabulary) -> bool:
    """Refuses a grammar that cannot be parsed, or whose start is too costly."""
    process, fits = _started(grammar, vocabulary)
    process.close()
    return fits


def _started(grammar: Grammar, vocabulary: Vocabulary) -> tuple[sandbox.Sandbox, bool]:
    load = functools.partial(_loaded, vocabulary.path, vocabulary.overrides, _identity(vocabulary))
    process = _origins.setdefault(vocabulary, sandbox.Origin(load)).fork()
    try:
        return process, process.call(START_SECONDS, _start, grammar)
    except ValueError as error:
        process.close()  # the error's traceback would keep it until the next collection
        raise FieldError("grammar", str(error)) from None
    except sandbox.Exhausted:
        raise FieldError("grammar", _TOO_COSTLY) from None


def _loaded(path: Path, overrides: tuple[KvOverride, ...], identity: object) -> sandbox.Sandbox:
    process = sandbox.new(__name__)
    with suppress(StartupError, sandbox.Exhausted):
        if process.call(_LOAD_SECONDS, _load, path, overrides) == identity:
            return process
    raise RequestError("GBNF needs the model's file, which is gone or has changed", status=503)


def _identity(vocabulary: Vocabulary) -> object:
    return vocabulary.size, [vocabulary.piece(token) for token in range(0, vocabulary.size, 997)]


# All below runs in a sandbox, which holds one vocabulary and one grammar.

_token_text: TokenText
_byte_tokens: NDArray[np.int64]
_tree: TokenTree
_gbnf: Gbnf
_names_tokens: bool  # as in <think>, which may fit where its prefixes do not


def _load(path: Path, overrides: tuple[KvOverride, ...]) -> object:
    global _token_text, _byte_tokens, _tree
    _token_text = TokenText(Vocabulary.load(path, overrides), frozenset())
    _byte_tokens = np.array(list(_token_text.bytes_.values()), np.int64)
    _tree = TokenTree(_token_text)
    return _identity(_token_text.vocabulary)


def _start(grammar: Grammar) -> bool:
    global _gbnf, _names_tokens
    _gbnf = Gbnf.parse(_token_text.vocabulary, grammar.text, grammar.root or "root")
    _names_tokens = "<" in _QUOTED.sub("", grammar.text)
    fits = all(map(_gbnf.accept, _token_text.tokens(grammar.prefill)))
    # What every reply must pass through is tried now, while that holds up no step.
    ahead = _gbnf.copy()
    for _ in range(_WALKED):
        choices = _byte_tokens[ahead.allowed(_byte_tokens)].tolist()
        if len(choices) != 1:
            break
        ahead.accept(choices[0])
    return fits


def _allows(accepted: list[int], token: int) -> bool:
    return _after(accepted).allows(token)


def _allowed(accepted: list[int]) -> NDArray[np.bool_]:
    judge = _after(accepted).allowed
    return judge(np.arange(_token_text.vocabulary.size)) if _names_tokens else _tree.allowed(judge)


def _after(accepted: list[int]) -> Gbnf:
    for token in accepted:
        _gbnf.accept(token)
    return _gbnf
