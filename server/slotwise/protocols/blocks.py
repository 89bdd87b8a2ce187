"""A reply as a row of blocks: thoughts, texts and calls, of which one at a time is open.

Responses calls them output items, and Messages content blocks. A whole reply replays the stream.
"""

import base64
import binascii
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Final

import msgspec

from slotwise.core.errors import RequestError
from slotwise.core.events import (
    CallArguments,
    CallEnd,
    CallStart,
    Event,
    Finished,
    Reasoning,
    Started,
    Text,
)
from slotwise.core.messages import Json
from slotwise.protocols.exchange import Generation
from slotwise.protocols.turn import Block, Kind, Turn

# Thoughts have blocks of their own. Echoed in the text too, each token would open two new blocks.
REASONING_FORMAT: Final = "deepseek"

_SEAL = "slotwise."


def seal(thought: str) -> str:
    """A thought for the opaque field that clients echo even when they drop its text.

    Encoded, not encrypted: a client may write any thought into its history anyway.
    """
    return _SEAL + base64.b64encode(thought.encode()).decode()


def unseal(sealed: str | None) -> str:
    """Nothing, where another server made the value."""
    if not sealed or not sealed.startswith(_SEAL):
        return ""
    try:
        return base64.b64decode(sealed.removeprefix(_SEAL).encode()).decode(errors="replace")
    except binascii.Error:
        return ""


def arguments_object(arguments: str) -> dict[str, msgspec.Raw]:
    """Values keep the model's spelling. A call that was cut off has no arguments."""
    try:
        return msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError):
        return {}


class Blocks(ABC):
    """Most of an `Exchange`, once a subclass says how a block opens, grows and closes."""

    def __init__(self, generation: Generation) -> None:
        if generation.n > 1:
            raise RequestError("n: this API has room for one reply only", param="n")
        self.generation = generation
        self._block: Block | None = None
        self._index = -1  # of the latest block

    @abstractmethod
    def _started(self, event: Started) -> bytes: ...

    @abstractmethod
    def _opened(self, block: Block) -> bytes: ...

    @abstractmethod
    def _grew(self, block: Block, piece: str) -> bytes: ...

    @abstractmethod
    def _closed(self, block: Block) -> bytes: ...

    @abstractmethod
    def _document(self, finished: Finished) -> Json:
        """The whole reply, once every block has closed."""

    def frames(self, index: int, event: Event) -> bytes:
        match event:
            case Text():
                return self._extend("text", event.text)
            case Reasoning():
                return self._extend("thought", event.text)
            case CallArguments():
                return self._extend("call", event.text)
            case CallStart():
                return self._open("call", event.name)
            case CallEnd():
                return self._close(complete=True)
            case Started():
                return self._started(event)
            case Finished():
                self._finished = event
                return self._close(complete=event.reason != "length" and not self._in_call)
        return b""

    def whole(self, turns: Sequence[Turn]) -> Json:
        [turn] = turns
        for block in turn.blocks:
            self._open(block.kind, block.name)
            self._extend(block.kind, block.text)
            if block.complete:
                self._close(complete=True)
        self.frames(0, turn.finished)
        return self._document(turn.finished)

    @property
    def _in_call(self) -> bool:
        return self._block is not None and self._block.kind == "call"

    def _extend(self, kind: Kind, piece: str) -> bytes:
        opening = b"" if self._block and self._block.kind == kind else self._open(kind)
        assert self._block is not None
        self._block.pieces.append(piece)
        return opening + self._grew(self._block, piece)

    def _open(self, kind: Kind, name: str = "") -> bytes:
        closing = self._close(complete=not self._in_call)
        self._block = Block(kind, name)
        self._index += 1
        return closing + self._opened(self._block)

    def _close(self, *, complete: bool) -> bytes:
        block, self._block = self._block, None
        if block is None:
            return b""
        block.complete = complete
        return self._closed(block)
