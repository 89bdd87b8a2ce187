"""A reply's events, folded into a list of blocks: reasoning, text and tool calls."""

from typing import Literal

from msgspec import Struct

from slotwise.core import events

AnyToken = events.Token | events.PromptToken
BlockKind = Literal["reasoning", "text", "call"]


class Block(Struct):
    """A part of a reply that grows in pieces. The text of a call is its arguments."""

    kind: BlockKind
    name: str = ""  # of the tool
    pieces: list[str] = []
    status: Literal["in_progress", "completed", "incomplete"] = "in_progress"

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def complete(self) -> bool:
        return self.status == "completed"


class Turn:
    """Blocks keep the order in which the model wrote them. Only the last can be in progress."""

    started: events.Started  # these two are set by their events
    finished: events.Finished

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.tokens: list[AnyToken] = []

    def add(self, event: events.Event) -> None:
        match event:
            case events.Text():
                self._extend("text", event.text)
            case events.Reasoning():
                self._extend("reasoning", event.text)
            case events.Token() | events.PromptToken():
                self.tokens.append(event)
            case events.CallStart():
                self._open("call", event.name)
            case events.CallArguments():
                self._extend("call", event.text)
            case events.CallEnd():
                self.blocks[-1].status = "completed"
            case events.Started():
                self.started = event
            case events.Finished():
                self.finished = event
                self._close(cut_off=event.reason == "length")

    @property
    def text(self) -> str:
        return "".join(block.text for block in self.blocks if block.kind == "text")

    @property
    def reasoning(self) -> str:
        return "".join(block.text for block in self.blocks if block.kind == "reasoning")

    @property
    def calls(self) -> list[Block]:
        return [block for block in self.blocks if block.kind == "call"]

    @property
    def open_block(self) -> Block | None:
        return self.blocks[-1] if self.blocks and self.blocks[-1].status == "in_progress" else None

    def _extend(self, kind: BlockKind, piece: str) -> None:
        block = self.open_block
        if block is None or block.kind != kind:
            self._open(kind)
        self.blocks[-1].pieces.append(piece)

    def _open(self, kind: BlockKind, name: str = "") -> None:
        self._close(cut_off=False)
        self.blocks.append(Block(kind, name))

    def _close(self, *, cut_off: bool) -> None:
        """Only its own `CallEnd` completes a call."""
        if block := self.open_block:
            block.status = "incomplete" if cut_off or block.kind == "call" else "completed"
