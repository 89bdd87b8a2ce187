"""What passes between the web process and the worker: MessagePack, each after its length."""

from typing import Any, Generic, Literal, TypeVar

import msgspec
from msgspec import Struct

from slotwise.cache.conversation import Conversation
from slotwise.cache.tokens import Tokens, pack
from slotwise.chat.spec import ReplySpec
from slotwise.core.adapters import Mix
from slotwise.core.events import Event, Failed
from slotwise.core.images import ImageShape, Size
from slotwise.core.messages import Prompt
from slotwise.core.sampling import Options, Sampling
from slotwise.core.stats import Served, SlotReport, Stats

T = TypeVar("T")
Action = Literal["save", "restore", "erase"]

SAVING_SECONDS = 10  # for the cache to reach the disk after a Stop


class Job(Struct, frozen=True):
    """One reply to generate."""

    prompt: Prompt
    sampling: Sampling = Sampling()
    options: Options = Options()
    reply: ReplySpec = ReplySpec()


class _MessageBase(Struct, tag=True, array_like=True):
    pass


class _AboutModel(_MessageBase):
    settings: str  # JSON
    path: bytes
    label: str = ""  # for the log
    reserved: int = 0  # bytes of RAM that look free, but hold the weights of other models


class PlanMemory(_AboutModel):
    """Before a Load, any number of times: is there room?"""


class Load(_AboutModel):
    slots: dict[int, Conversation] = {}  # as earlier workers left them


class ShareRam(_MessageBase):
    shares: int  # the models that divide --cache-ram


class Submit(_MessageBase):
    id: int
    job: Job


class Cancel(_MessageBase):
    id: int


class SlotAction(_MessageBase):
    id: int
    action: Action
    slot: int
    path: bytes = b""


class Embed(_MessageBase):
    id: int
    inputs: list[list[int]]
    splits: list[int] = []  # for a reranker: where each pair's document starts
    adapters: Mix = ()


class Measure(_MessageBase):
    """What would the projector make of images of these sizes?"""

    id: int
    sizes: list[Size]


class Stop(_MessageBase):
    """Save the cache and exit."""


Command = PlanMemory | Load | ShareRam | Submit | Cancel | SlotAction | Embed | Measure | Stop


class Planned(_MessageBase):
    lacking: list[str]  # the places that are too full


class Loaded(_MessageBase):
    served: Served


class Fatal(_MessageBase):
    """The worker's last words."""

    cause: str


class Update(_MessageBase):
    events: list[tuple[int, Event]]
    stats: Stats
    slots: dict[int, Conversation] = {}  # those that have changed


class Answer(_MessageBase):
    id: int
    failure: Failed | None = None
    report: SlotReport | None = None
    matrices: list[tuple[int, bytes]] = []
    shapes: list[ImageShape | str] = []  # or why one is refused


WorkerReport = Planned | Loaded | Fatal | Update | Answer

_encode = msgspec.msgpack.Encoder(enc_hook=Tokens.tobytes).encode


def frame(message: Command | WorkerReport) -> bytes:
    data = _encode(message)
    return len(data).to_bytes(4, "little") + data


class FrameReader(Generic[T]):
    def __init__(self, union: Any) -> None:
        self._decode = msgspec.msgpack.Decoder(union, dec_hook=lambda _, data: pack(data)).decode
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[T]:
        buffer, messages = self._buffer, []
        buffer += data
        while len(buffer) >= (end := 4 + int.from_bytes(buffer[:4], "little")):
            messages.append(self._decode(buffer[4:end]))
            del buffer[:end]
        return messages
