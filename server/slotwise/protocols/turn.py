"""A reply's events, folded."""

from typing import Literal

from msgspec import Struct

from slotwise.core.events import (
    CallArguments,
    CallEnd,
    CallStart,
    Event,
    Finished,
    Reasoning,
    Started,
    Text,
    Token,
)

Kind = Literal["thought", "text", "call"]


class Block(Struct):
    """A part of a reply that grows in pieces. The text of a call is its arguments."""

    kind: Kind
    name: str = ""  # of the tool
    pieces: list[str] = []
    complete: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Turn:
    def __init__(self) -> None:
        self.started: Started | None = None
        self.calls: list[Block] = []
        self.tokens: list[Token] = []
        self._thought, self._answer = Block("thought"), Block("text")
        self._finished: Finished | None = None

    def add(self, event: Event) -> None:
        match event:
            case Text():
                self._answer.pieces.append(event.text)
            case Reasoning():
                self._thought.pieces.append(event.text)
            case Token():
                self.tokens.append(event)
            case CallStart():
                self.calls.append(Block("call", event.name))
            case CallArguments():
                self.calls[event.index].pieces.append(event.text)
            case CallEnd():
                self.calls[event.index].complete = True
            case Started():
                self.started = event
            case Finished():
                self._finished = event

    @property
    def text(self) -> str:
        return self._answer.text

    @property
    def reasoning(self) -> str:
        return self._thought.text

    @property
    def blocks(self) -> list[Block]:
        return [block for block in (self._thought, self._answer) if block.pieces] + self.calls

    @property
    def finished(self) -> Finished:
        assert self._finished is not None, "the reply is still running"
        return self._finished
