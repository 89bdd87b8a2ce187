"""One reply, token by token: what may come next, and what each token means."""

import codecs

import numpy as np
from numpy.typing import NDArray

from slotwise.chat.parser import Echo, Parser, Piece
from slotwise.chat.reply import Region, ReplySpec
from slotwise.core.events import Event, FinishReason, Text
from slotwise.core.vocabulary import Vocabulary
from slotwise.decoding.stops import Stops

_Utf8 = codecs.getincrementaldecoder("utf-8")


class Replies:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def start(self, spec: ReplySpec) -> "Reply":
        return Reply(self._vocabulary, spec)


class Reply:
    ready = True

    def __init__(self, vocabulary: Vocabulary, spec: ReplySpec) -> None:
        self._vocabulary = vocabulary
        self._utf8 = _Utf8("replace")
        self._parser = Parser(spec) if spec.format else None
        self._stops = Stops(spec.stop)
        self.reason: FinishReason | None = None
        self.stop: str | None = None
        self.reasoning_tokens = 0

    def forced(self) -> list[int]:
        return []

    def allows(self, token: int) -> bool:
        return True

    def mask(self, logits: NDArray[np.float32]) -> None:
        pass

    def accept(self, token: int) -> list[Event]:
        if token in self._vocabulary.end_tokens:
            events = self._close(cut=False)
            self.reason = self.reason or "end"
            return events
        text = self._utf8.decode(self._vocabulary.piece(token))
        if not self._parser:
            return self._events([Text(text)])
        self.reasoning_tokens += self._parser.place.region is Region.THOUGHT
        return self._events(self._parser.feed(text))

    def flush(self) -> list[Event]:
        return self._close(cut=True)

    def _close(self, *, cut: bool) -> list[Event]:
        events = self._events(self._parser.finish(cut=cut) if self._parser else [])
        held = self._stops.release()
        return [*events, Text(held)] if held else events

    def _events(self, pieces: list[Piece]) -> list[Event]:
        events: list[Event] = []
        for piece in pieces:
            if isinstance(piece, Echo):
                events.append(Text(piece.text))
            elif not isinstance(piece, Text):
                events.append(piece)
            else:
                if text := self._stops.feed(piece.text):
                    events.append(Text(text))
                if self._stops.found:
                    self.reason, self.stop = "stop", self._stops.found
                    break
        return events
