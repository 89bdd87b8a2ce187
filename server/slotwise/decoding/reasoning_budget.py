"""Counts the tokens of a reply's reasoning, and closes it when the model must not be left to."""

from collections import deque

from slotwise.chat.parsing.parser import Parser
from slotwise.chat.spec import Region, ReplySpec
from slotwise.decoding.token_text import TokenText

_GRACE = 8  # tokens past the budget, in which to finish a character


class ReasoningBudget:
    def __init__(self, spec: ReplySpec, parser: Parser, token_text: TokenText) -> None:
        assert spec.format
        self._spec = spec
        self._format = spec.format
        self._parser = parser
        self._token_text = token_text
        self.open = spec.start is Region.REASONING
        self._cuts = 0
        self.tokens = 0
        self.queue: deque[int] = deque()  # tokens that must come next
        self.banned: int | None = None
        self._watch_budget(mid_character=False)

    def refuses(self, token: int) -> bool:
        """Whether it must be closed, by `give_way`, in place of taking this token."""
        return self.open and (self._escapes(token) or bool(self._merging(token)))

    def give_way(self, refused: int) -> None:
        if self._escapes(refused):
            self._close()
            return
        text = self._merging(refused)
        self.tokens += 1
        self._cut(text if self._spec.budget_message else text.rstrip())  # as it is sent back

    def _merging(self, token: int) -> str:
        """The text of the budget's last token, if that merges with the closing when the reply is
        sent back. The two are then tokenized together now, or the cache would miss from there on.
        """
        if self.tokens + 1 != self._spec.budget:
            return ""
        piece_of = self._token_text.vocabulary.piece
        piece, closing = piece_of(token), self._spec.budget_message + self._format.reasoning.closing
        text = piece.decode(errors="ignore")
        if text.encode() != piece or self._parser.undecided:  # part of a character, or of a marker
            return ""
        first = piece_of(self._token_text.tokens(text + closing)[0])
        return text if first != piece and first.startswith(piece) else ""

    def _escapes(self, token: int) -> bool:
        """From the grammar that is waiting for the reasoning to end."""
        if not (self._spec.constrained or self._spec.strict):
            return False
        if token in self._token_text.vocabulary.end_tokens:
            return True
        closer, piece = self._format.reasoning.close, self._token_text.vocabulary.piece(token)
        after = (self._parser.undecided.encode() + piece).partition(closer.encode())[2]
        return bool(after.strip(b"\n")) and not self._token_text.is_token(closer)

    def _close(self, message: str = "", then: str = "") -> None:
        tags, begun = self._format.reasoning, self._parser.undecided
        closing = tags.closing
        spelled = not self._token_text.is_token(tags.close)
        if begun and spelled and not message and tags.close.startswith(begun):
            closing = closing.partition(begun)[2]
        self.queue = deque(self._token_text.tokens(message + closing + then))

    def follow(self, mid_character: bool) -> None:
        """After the parser has read a token."""
        region = self._parser.place.region
        was_open, self.open = self.open, region is Region.REASONING
        if self.queue:
            self.queue.popleft()
        elif was_open and self.open:
            self.tokens += 1
        if region is not Region.LEAD and not self.queue:
            self.banned = None
        self._watch_budget(mid_character)

    def _watch_budget(self, mid_character: bool) -> None:
        budget = self._spec.budget
        if budget is None or not self.open or self.queue:
            return
        if self.tokens >= budget + (_GRACE if mid_character else 0):
            self._cut()

    def _cut(self, last: str = "") -> None:
        # A model that starts reasoning yet again is left no choice but to answer.
        self._cuts += 1
        again, format = self._cuts > 1, self._format
        header = format.resume + format.text.open if again and not self._spec.constrained else ""
        self._close(last + ("" if again else self._spec.budget_message), header)
        if again and not header and not self._spec.constrained:
            self.banned = self._token_text.tokens(format.reasoning.open)[0]
