"""Writes a reply block by block: as output items on Responses, as content blocks on Messages.

A whole reply takes the path of a stream whose events all came at once, so the two cannot differ.
"""

import base64
import binascii
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Final

import msgspec

from slotwise.core.errors import FieldError
from slotwise.core.events import Event, Finished
from slotwise.core.logs import log_once
from slotwise.core.messages import Json
from slotwise.protocols.turn import Block, Turn
from slotwise.protocols.writer import GenerationRequest

# Reasoning has blocks of its own. Echoed in the text too, each token would open two new blocks.
REASONING_FORMAT: Final = "deepseek"

_PREFIX = "slotwise."


def encode_reasoning(text: str) -> str:
    """For `signature` and `encrypted_content`, which clients echo even when they drop the text.

    Not encrypted: a client may write any reasoning into its history anyway.
    """
    return _PREFIX + base64.b64encode(text.encode()).decode()


def decode_reasoning(opaque: str | None) -> str:
    """Nothing, where another server made the value."""
    if opaque and opaque.startswith(_PREFIX):
        with suppress(binascii.Error):
            return base64.b64decode(opaque.removeprefix(_PREFIX).encode()).decode(errors="replace")
    if opaque:
        log_once("%r that another server encrypted is left out of the history", "reasoning")
    return ""


def arguments_object(arguments: str) -> dict[str, msgspec.Raw]:
    """Values keep the model's spelling. A call that was cut off has no arguments."""
    try:
        return msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError):
        return {}


class BlockWriter(ABC):
    """Most of a `ResponseWriter`, once a subclass says how a block opens, grows and closes."""

    def __init__(self, generation: GenerationRequest) -> None:
        if generation.n > 1:
            raise FieldError("n", "this API has room for one reply only")
        self.generation = generation
        self._turn = Turn()
        self._index = 0  # of the block that is being written
        self._written = 0  # of its pieces
        self._is_open = False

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
        self._turn.add(event)
        return self._catch_up()

    def whole(self, turns: Sequence[Turn]) -> Json:
        [self._turn] = turns
        self._catch_up()
        return self._document(self._turn.finished)

    def _catch_up(self) -> bytes:
        """The frames for all that the turn has gained since the last call."""
        frames = []
        for block in self._turn.blocks[self._index :]:
            if not self._is_open:
                self._is_open, self._written = True, 0
                frames.append(self._opened(block))
            if pieces := block.pieces[self._written :]:
                self._written += len(pieces)
                frames.append(self._grew(block, "".join(pieces)))
            if block.status != "in_progress":
                frames.append(self._closed(block))
                self._is_open = False
                self._index += 1
        return b"".join(frames)
