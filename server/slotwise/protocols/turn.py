"""A reply's events, folded."""

from msgspec import Struct, field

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


class Call(Struct):
    name: str
    id: str | None  # set where the model writes its own ids
    pieces: list[str] = []
    complete: bool = False

    @property
    def arguments(self) -> str:
        return "".join(self.pieces)


class Turn(Struct):
    started: Started | None = None
    calls: dict[int, Call] = {}
    tokens: list[Token] = []
    _reasoning: list[str] = field(default_factory=list)
    _text: list[str] = field(default_factory=list)
    _finished: Finished | None = None

    def add(self, event: Event) -> None:
        match event:
            case Text():
                self._text.append(event.text)
            case Reasoning():
                self._reasoning.append(event.text)
            case Token():
                self.tokens.append(event)
            case CallStart():
                self.calls[event.index] = Call(event.name, event.id)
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
        return "".join(self._text)

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning)

    @property
    def finished(self) -> Finished:
        assert self._finished is not None, "the reply is still running"
        return self._finished
