"""What the web layer needs of a protocol.

A protocol is a Struct for its body, a `ResponseWriter` made from that body, and an
`ErrorFormatter`. It does no I/O: the web layer runs the generation and sends what is written.
"""

import secrets
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import msgspec
from msgspec import Struct

from slotwise.core.errors import RequestError
from slotwise.core.events import Event
from slotwise.core.images import Image
from slotwise.core.messages import ChatRequest, Constraint, Json, Prompt
from slotwise.core.sampling import Lines, Options, Sampling
from slotwise.core.vocabulary import Vocabulary
from slotwise.protocols.turn import Turn

# Text, `Media` and token ids in any order. A prompt that starts with text gets the model's BOS.
RawPrompt = Sequence[str | int]
ErrorFormatter = Callable[[RequestError], Json]


class ServingConfig(Struct, frozen=True):
    """The model, and the defaults that the server's flags give to requests."""

    model: str
    build: str
    vocabulary: Vocabulary
    sampling: Sampling = Sampling()
    options: Options = Options()
    constraint: Constraint = Constraint()
    stop: tuple[str, ...] = ()
    n_ctx: int = 0
    n_batch: int = 0
    adapter_scales: tuple[float, ...] = ()


class RawRequest(Struct, frozen=True):
    """Prompts to continue as they are, with no chat template."""

    prompts: tuple[RawPrompt, ...]
    constraint: Constraint = Constraint()
    stop: tuple[str, ...] = ()
    lines: Lines | None = None
    images: dict[str, Image] = {}  # by the `at` of each `Media`


class GenerationRequest(Struct, frozen=True):
    """What a request asks for. Reply `i` continues prompt `i // n`."""

    request: ChatRequest | RawRequest
    sampling: Sampling
    options: Options
    stream: bool = False
    n: int = 1
    ping_seconds: float | None = None  # None: as the flag says; 0 or less: no keep-alives
    adapter_scales: tuple[float, ...] = ()


class ResponseWriter(Protocol):
    """Turns the events of one request into its response.

    After `begin`, a stream is `frames` for each event, `keep_alive` in each silence, and then
    `end` or `fail`. A reply that is not streamed is one call of `whole`.
    """

    @property
    def generation(self) -> GenerationRequest: ...

    def begin(self, prompts: Sequence[Prompt]) -> bytes:
        """Takes each reply's prompt, and returns the frames that open a stream."""

    def frames(self, index: int, event: Event) -> bytes:
        """What an event of reply `index` adds to the stream. Never given a `Failed`."""

    def keep_alive(self) -> bytes:
        """An event that changes nothing. Clients do not count comments as signs of life."""

    def end(self) -> bytes: ...

    def fail(self, error: RequestError) -> bytes: ...

    def whole(self, turns: Sequence[Turn]) -> Any:
        """The reply as a JSON value."""


def frame(data: Any, event: str | None = None) -> bytes:
    """One server-sent event. JSON has no raw line breaks, so no text can end it early."""
    name = b"event: %b\n" % event.encode() if event else b""
    return b"%bdata: %b\n\n" % (name, msgspec.json.encode(data))


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
