"""Saved slots. They are users' data: every version below must open in every later release.

A file is MAGIC, a record that holds the `Header`, then a record for each of `Header.parts`.
The tokens are the content. The parts only save computing them, and are used only by a server with
the same `identity`, so a slot outlives a change of library, quantization or KV type.
"""

from typing import BinaryIO, Literal

import msgspec

from slotwise.cache import records

MAGIC = b"slotwise slot\n"
VERSION = 1


class Part(msgspec.Struct, frozen=True):
    kind: Literal["cells", "state"]
    start: int
    end: int


class Header(msgspec.Struct, frozen=True):
    version: int
    vocabulary: str
    identity: str
    salt: str
    tokens: list[int]
    marks: dict[int, bool]
    parts: list[Part]  # the cells in order, then the states; the last state is at the end


class _Versioned(msgspec.Struct):
    version: int


def write_header(file: BinaryIO, header: Header) -> None:
    file.write(MAGIC)
    records.write(file, msgspec.json.encode(header))


def read_header(file: BinaryIO) -> Header:
    if file.read(len(MAGIC)) != MAGIC:
        raise records.Damaged("it is not a slot that slotwise saved")
    text, _ = records.read(file)
    try:
        if (version := msgspec.json.decode(text, type=_Versioned).version) > VERSION:
            raise records.Damaged(f"its format, version {version}, needs a newer slotwise")
        return msgspec.json.decode(text, type=Header)
    except msgspec.DecodeError as error:
        raise records.Damaged(f"its header is invalid: {error}") from None
