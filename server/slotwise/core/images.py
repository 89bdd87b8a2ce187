"""An image on its way from a request's body to the engine."""

from typing import Literal, Self

from msgspec import Struct

from slotwise.core.image_tokens import tile_ids
from slotwise.core.logs import log_once

MediaKind = Literal["image", "audio", "video", "file"]
Size = tuple[int, int]  # width and height, upright

MARKER = "<__media__>"  # llama.cpp's; where a raw prompt has an image


class Media(str):
    """A part of a message that is not text. As text, it is the note that stands in for it."""

    kind: MediaKind
    source: str  # a URL or bare base64; empty if the part gives neither
    at: str  # its place in the request, for errors to name

    def __new__(cls, kind: MediaKind, source: str = "", at: str = "") -> Self:
        media = super().__new__(cls, f"[{kind} omitted: this model reads text only]")
        media.kind, media.source, media.at = kind, source, at
        return media

    def log_omission(self) -> None:
        log_once("the model gets a note in place of each %r that it cannot read", self.kind)


class TileShape(Struct, frozen=True):
    n_cells: int
    n_positions: int


class ImageShape(Struct, frozen=True):
    """What one projector makes of any image of one size."""

    projector: str  # stands for its file, its settings and its model
    chunks: list[list[int] | TileShape]  # text tokens and tiles

    @property
    def n_tokens(self) -> int:
        return sum(len(it) if isinstance(it, list) else it.n_cells for it in self.chunks)

    def tokens(self, digest: bytes) -> list[int]:
        tokens: list[int] = []
        for index, chunk in enumerate(self.chunks):
            if isinstance(chunk, list):
                tokens += chunk
            else:
                seed = f"{self.projector}:{index}:".encode() + digest
                tokens += tile_ids(seed, chunk.n_cells, chunk.n_positions)
        return tokens


class Image(Struct, frozen=True):
    """A file that is known to decode."""

    data: bytes
    digest: bytes
    shape: ImageShape

    def append_to(self, tokens: list[int]) -> "PromptImage":
        start = len(tokens)
        tokens += self.shape.tokens(self.digest)
        return PromptImage(start, len(tokens), self.data, self.digest)


class PromptImage(Struct, frozen=True):
    """The range of a prompt that an image takes, with the text around its tiles."""

    start: int
    end: int
    data: bytes
    digest: bytes
