"""Checksummed records, of which cache files and saved slots are made. All little-endian:

    u32 n, then n sizes as u64, then n parts, then the CRC-32 of all of that as u32

The first part is JSON that describes the others. Reading, writing and checksums release the GIL.
"""

import os
import struct
import zlib
from typing import Any, BinaryIO

import numpy as np

from slotwise.cache.tree import Blob

_MOST_PARTS = 16


class Damaged(ValueError):
    pass


def write(file: BinaryIO, description: bytes, blob: Blob = ()) -> None:
    parts: list[Any] = [description, *blob]
    checksum = 0
    for part in (struct.pack(f"<I{len(parts)}Q", len(parts), *map(len, parts)), *parts):
        file.write(part)
        checksum = zlib.crc32(part, checksum)
    file.write(struct.pack("<I", checksum))


def peek(file: BinaryIO) -> bytes:
    """The description alone, unchecked."""
    _, sizes = _head(file)
    return file.read(sizes[0])


def skip(file: BinaryIO) -> None:
    _, sizes = _head(file)
    file.seek(sum(sizes) + 4, os.SEEK_CUR)


def read(file: BinaryIO) -> tuple[bytes, Blob]:
    head, sizes = _head(file)
    parts = [np.empty(size, np.uint8) for size in sizes]
    checksum = zlib.crc32(head)
    for part in parts:
        file.readinto(part)  # type: ignore[attr-defined]
        checksum = zlib.crc32(part.data, checksum)
    if file.read(4) != struct.pack("<I", checksum):
        raise Damaged("its checksum is wrong")
    return parts[0].tobytes(), tuple(parts[1:])


def _head(file: BinaryIO) -> tuple[bytes, tuple[int, ...]]:
    head = file.read(4)
    count = int.from_bytes(head, "little")
    if not 0 < count <= _MOST_PARTS:
        raise Damaged("a record is missing")
    head += file.read(8 * count)
    sizes = struct.unpack_from(f"<{count}Q", head.ljust(4 + 8 * count, b"\xff"), 4)
    if sum(sizes) + 4 > os.fstat(file.fileno()).st_size - file.tell():
        raise Damaged("it is cut short")
    return head, sizes
