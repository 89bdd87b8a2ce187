"""From rendered text to token ids: those of the whole text, except that quoted markers are text."""

import re
from array import array
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise, product

from slotwise.chat.memo import memoized
from slotwise.chat.templates.adapter import TemplateAdapter
from slotwise.chat.templates.probes import TOOL
from slotwise.chat.tokens.quoting import Quoter, any_of, unquote
from slotwise.core.errors import ContextOverflow
from slotwise.core.images import Image
from slotwise.core.messages import Message, Prompt, Role
from slotwise.core.text import common_start
from slotwise.core.vocabulary import Vocabulary

CHUNK = 2**15  # characters
# Ordinary text has 3 to 5 characters a token. Text with more than this for each token of context
# is counted a chunk at a time first, so that refusing it costs no more than a prompt that fits.
SUSPECT = 6
_SHORTEST = 128  # characters; less is tokenized about as fast as it is looked up
_REMEMBERED = 2**21  # tokens; the key and the objects around an entry weigh as much as 64
_TAG = re.compile(r"""(['"])([<\[][^\s'"]+[>\]])\1""")  # such as '<|think_off|>'
# A role, outlines of what precedes its message, and ways to go on. What they all print in front
# of that message is a header of the role. Where two roles share one, the later role has it.
_TURNS = ("answer", "thought+answer", "call", "answer user")
SKETCHES: tuple[tuple[Role, tuple[str, ...], tuple[str, ...]], ...] = (
    ("system", ("user answer user",), ("system",)),
    ("tool", ("user call", "user call result call"), ("result",)),
    ("assistant", ("user call result",), _TURNS),
    ("assistant", ("user",), _TURNS),
    ("user", ("system",), ("user",)),
    ("user", ("user call result",), ("user",)),
    ("user", ("user answer",), ("user",)),
)
MARK = re.compile(r"(?:mark|thought|value)(\d)\d?")


class Encoder:
    def __init__(
        self, vocabulary: Vocabulary, adapter: TemplateAdapter, known: Iterable[str]
    ) -> None:
        """`known` is the markup that the model or the server writes, beside the template's."""
        self._vocabulary = vocabulary
        # Other user-defined tokens, such as runs of spaces or <table>, are how a model reads text.
        printed = adapter.probe("system user thought+answer+call result thought+answer user")
        markup = "\0".join([printed, *known])
        used = adapter.template.source + markup
        markers = [
            text
            for text, token in vocabulary.specials.items()
            if text.strip() and (vocabulary.is_control(token) or "|" in text or text in used)
        ]
        tags = {tag for _, tag in _TAG.findall(adapter.template.source)}
        self.quoter = Quoter(markers, switches=sorted(tag for tag in tags if tag not in markup))
        self._special = re.compile(any_of(markers))
        self._boundaries = Boundaries(adapter, self._special)
        # As in the prompt cache, a salt keeps one client from timing what another has sent.
        self._remembered = memoized(
            lambda text, salt: array("i", self._tokenize(text)),
            _REMEMBERED,
            lambda it: len(it) + 64,
        )

    def encode(
        self,
        rendered: str,
        reply_at: int,
        first: Role,
        n_ctx: int,
        salt: str | None,
        images: Mapping[str, Image],
    ) -> Prompt:
        """`reply_at` is a position in `rendered`, and `first` the role of the first message."""
        refuse_hopeless(unquote(rendered), self._vocabulary, n_ctx)
        starts = self._boundaries.find(rendered, reply_at)
        cuts = {0, len(rendered), *(position for position, _ in starts)}
        if self._special.match(rendered, reply_at):
            cuts.add(reply_at)
        if images:
            words = list(re.finditer(any_of(images), rendered))
            refuse_images([images[word[0]] for word in words], n_ctx)
            cuts.update(edge for word in words for edge in word.span())
        tokens: list[int] = []
        offsets, placed = {}, []
        for start, end in pairwise(sorted(cuts)):
            text = rendered[start:end]
            if text not in images:
                fresh = salt is None or len(text) < _SHORTEST
                tokens += self._tokenize(text) if fresh else self._remembered(text, salt)
            if start == 0:
                tokens = self._with_one_bos(tokens)
            if text in images:
                placed.append(images[text].append_to(tokens))
            offsets[end] = len(tokens)
        if len(tokens) >= n_ctx:
            raise ContextOverflow(len(tokens), n_ctx)
        if reply_at not in offsets:  # one token early, in case the text around it joins up
            offsets[reply_at] = max(0, len(tokens) - len(self._tokenize(rendered[reply_at:])) - 1)
        messages = [(offsets.get(position, 0), role) for position, role in starts]
        if first == "system" and (not messages or messages[0][0] > 0):
            messages.insert(0, (0, first))
        return Prompt(tokens, tuple(messages), offsets[reply_at], tuple(placed))

    def _tokenize(self, rendered: str) -> list[int]:
        pieces = self.quoter.pieces(rendered)
        tokens = self._vocabulary.tokenize(next(pieces))
        for piece in pieces:
            tokens += self._vocabulary.tokenize_inner(piece)
        return tokens

    def _with_one_bos(self, tokens: list[int]) -> list[int]:
        bos = self._vocabulary.bos
        written = next((at for at, token in enumerate(tokens) if token != bos), len(tokens))
        wanted = written > 0 or self._vocabulary.adds_bos
        return [bos, *tokens[written:]] if wanted and bos is not None else tokens

    def refuse_by_length(self, messages: Sequence[Message], n_ctx: int) -> None:
        """Refuses, unrendered, what cannot fit. Reasoning is not counted: templates may drop it."""
        characters = sum(len(message.content) for message in messages)
        if characters > n_ctx and characters > n_ctx * self._vocabulary.longest_piece:
            raise ContextOverflow(max(n_ctx + 1, characters // 4), n_ctx)


def refuse_hopeless(text: str, vocabulary: Vocabulary, n_ctx: int) -> None:
    """Counts in chunks, and stops early: tokenizing 10 MB at once takes seconds and 700 MB."""
    if len(text) <= max(CHUNK, SUSPECT * n_ctx):
        return
    count = 0
    for start in range(0, len(text), CHUNK):
        # A cut costs a few tokens that the whole text would not have.
        count += len(vocabulary.tokenize(text[start : start + CHUNK])) - 16
        if count > n_ctx:
            raise ContextOverflow(count * len(text) // min(start + CHUNK, len(text)), n_ctx)


def refuse_images(images: Iterable[Image], n_ctx: int) -> None:
    """Before an id is made for each of their cells."""
    if (count := sum(image.shape.n_tokens for image in images)) >= n_ctx:
        raise ContextOverflow(count, n_ctx)


class Boundaries:
    """Finds where messages start in a rendered prompt, by the header that each role gets.

    A header starts with a special token. Clients' text is quoted and cannot spell one, and the
    tokens in front of a special token do not depend on what follows it.
    """

    def __init__(self, adapter: TemplateAdapter, special: re.Pattern[str]) -> None:
        self._roles: dict[str, Role] = {}
        for role, starts, endings in SKETCHES:
            headers = (_header(adapter, *pair, special) for pair in product(starts, endings))
            if special.match(header := common_start(*filter(None, headers))):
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


def _header(adapter: TemplateAdapter, start: str, sequel: str, special: re.Pattern[str]) -> str:
    at = len(start.split())
    ending = _behind(adapter.probe(start, closed=True), at - 1)
    rest = _behind(adapter.probe(f"{start} {sequel}", closed=True), at - 1)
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
