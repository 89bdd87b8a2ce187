"""What the engine reports about one reply. A whole reply is these events, folded.

A reply is `Started`, any number of others, then exactly one `Finished` or `Failed`. One that fails
in the queue has no `Started`.
"""

from typing import Literal

from msgspec import Struct

# "end" is the model's own end of turn, "stop" a stop string.
FinishReason = Literal["end", "stop", "length", "tool_calls"]


class _EventBase(Struct, frozen=True, tag=True, array_like=True, gc=False):
    pass


class Started(_EventBase, frozen=True):
    """The request has left the queue."""

    slot: int
    prompt_tokens: int
    cached_tokens: int
    queue_seconds: float


class Progress(_EventBase, frozen=True):
    """How much of the prompt has been read. Sent on request."""

    total: int
    cached: int
    processed: int
    seconds: float


class Reasoning(_EventBase, frozen=True):
    text: str


class Text(_EventBase, frozen=True):
    text: str


class CallStart(_EventBase, frozen=True):
    index: int
    name: str


class CallArguments(_EventBase, frozen=True):
    """A piece of the JSON text of a call's arguments."""

    index: int
    text: str


class CallEnd(_EventBase, frozen=True):
    """The call is complete. One that was cut off has no end."""

    index: int


class Token(_EventBase, frozen=True):
    """One generated token, before the text that it yields. Sent on request."""

    id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()


class PromptToken(_EventBase, frozen=True):
    """One token of the prompt, from the second on, before any `Token`. Sent on request."""

    id: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()


class Usage(Struct, frozen=True, array_like=True, gc=False):
    prompt_tokens: int  # the whole prompt, its cached part included
    cached_tokens: int
    completion_tokens: int  # reasoning included
    reasoning_tokens: int
    prompt_seconds: float
    completion_seconds: float
    draft_tokens: int = 0
    draft_accepted: int = 0


class Finished(_EventBase, frozen=True):
    reason: FinishReason
    usage: Usage
    stop: str | None = None  # the stop string that matched
    context_full: bool = False


class Failed(_EventBase, frozen=True):
    message: str
    status: int = 500


Delta = Reasoning | Text | CallStart | CallArguments | CallEnd
Event = Started | Progress | Delta | Token | PromptToken | Finished | Failed
