"""Saved slots. They are users' data: every version below must open in every later release.

A file is MAGIC, a record that holds the `SlotHeader`, then a record for each of its parts.
Its tokens and images are the content. The parts only save computing them, and are used only by a
server with the same `identity`, so a slot outlives a change of library, quantization or KV type.
"""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Literal

import msgspec

from slotwise.cache import records
from slotwise.cache.tree import Blob
from slotwise.core.vocabulary import Vocabulary

MAGIC = b"slotwise slot\n"
TEXT_VERSION = 1  # still written for text, so that earlier releases can open it
VERSION = 2  # has images


class SlotPart(msgspec.Struct, frozen=True):
    kind: Literal["cells", "state"]
    start: int
    end: int


class SlotImage(msgspec.Struct, frozen=True):
    """A range of the tokens, and the file that they stand for."""

    start: int
    end: int
    data: bytes


class SlotHeader(msgspec.Struct, frozen=True):
    version: int
    vocabulary: str
    identity: str
    salt: str
    tokens: list[int]
    checkpoints: dict[int, bool] = msgspec.field(default_factory=dict, name="marks")  # if pinned
    parts: list[SlotPart] = []  # the cells in order, then the states; the last state is at the end
    opening: int = 0  # as in `Conversation`
    images: list[SlotImage] = []


class _Versioned(msgspec.Struct):
    version: int


def fingerprint(vocabulary: Vocabulary) -> str:
    """Part of the format: it must give the same result in every release."""
    step = max(1, vocabulary.size // 1024)
    pieces = [vocabulary.piece(token) for token in range(0, vocabulary.size, step)]
    return hashlib.sha256(b"\0".join([b"%d" % vocabulary.size, *pieces])).hexdigest()[:32]


def write_header(file: BinaryIO, header: SlotHeader, size: int = 0) -> int:
    """Returns its size. Given that size, a header with fewer parts can be written over it."""
    text = msgspec.json.encode(header).ljust(size)
    file.seek(0)
    file.write(MAGIC)
    records.write(file, text)
    return len(text)


def read_header(file: BinaryIO) -> SlotHeader:
    if file.read(len(MAGIC)) != MAGIC:
        raise records.Damaged("it is not a slot that slotwise saved")
    text, _ = records.read(file)
    try:
        if (version := msgspec.json.decode(text, type=_Versioned).version) > VERSION:
            raise records.Damaged(f"its format, version {version}, needs a newer slotwise")
        return msgspec.json.decode(text, type=SlotHeader)
    except msgspec.DecodeError as error:
        raise records.Damaged(f"its header is invalid: {error}") from None


def is_empty(path: Path) -> bool:
    """Whether replacing it would lose nothing."""
    try:
        with path.open("rb") as file:
            return not read_header(file).tokens
    except FileNotFoundError:
        return True
    except records.Damaged:
        return not path.stat().st_size


def locate_parts(file: BinaryIO, header: SlotHeader) -> dict[SlotPart, int]:
    """Where each begins, in a file that has been read up to them. None, if it is cut short."""
    offsets = {}
    with suppress(records.Damaged):
        for part in header.parts:
            offsets[part] = file.tell()
            records.skip(file)
        return offsets
    return {}


def read_part(file: BinaryIO, offset: int) -> Blob:
    file.seek(offset)
    return records.read(file)[1]
