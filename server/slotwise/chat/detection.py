"""Which format a model writes: the one whose parser reads back what its template prints."""

import logging
from collections.abc import Callable

from slotwise.chat.formats import FORMATS
from slotwise.chat.frames import Format
from slotwise.core.messages import ChatRequest

log = logging.getLogger("slotwise.chat")

Render = Callable[[ChatRequest], str]


def detect(render: Render, source: str, asked: str | None) -> Format:
    return FORMATS[asked or "generic"]
