"""Read a GGUF's header, so that a bad file is named before llama.cpp sees it.

gguf's own reader builds an array for each token, which takes seconds and hundreds of megabytes.
"""

import contextlib
import math
import mmap
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

from gguf.constants import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGUFValueType

from slotwise.core.errors import StartupError

# The struct format of each GGUF value type but 8 and 9, which are strings and arrays.
SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?"}
SCALARS |= {10: "Q", 11: "q", 12: "d"}
SPLIT_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
LOOKALIKES = {
    rb"version https://git-lfs": "it is a Git LFS pointer; run `git lfs pull`",
    rb"\s*<(!doctype|html)": "it is a web page; download the file, not the page about it",
    rb'.{8}\{"': "it holds safetensors; name its repository with -hf",
    rb"lmgg|fmgg|tjgg": "it has the older GGML format",
}
# The values that slotwise computes with before llama.cpp has checked them.
_TYPES = {
    "general.architecture": str,
    "general.alignment": int,
    "split.count": int,
    "tokenizer.ggml.tokens": tuple,
    "{}.context_length": int,
    "{}.block_count": int,
    "{}.nextn_predict_layers": int,
}


class TensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type: int
    offset: int

    @property
    def size(self) -> int:
        """In bytes; 0 for a type that is unknown here."""
        sizes: dict[Any, tuple[int, int]] = GGML_QUANT_SIZES
        block, block_size = sizes.get(self.type, (1, 0))
        return math.prod(self.shape) // block * block_size


class GgufHeader(NamedTuple):
    metadata: dict[str, Any]  # an array of strings has its length, but None for each string
    tensors: list[TensorInfo]
    size: int  # of the whole file
    start: int  # of the tensors' data
    spans: dict[str, tuple[int, int]]  # where each key's type and value lie


class _HeaderReader:
    def __init__(self, data: mmap.mmap | bytearray) -> None:
        self.data = data
        self.offset = 0

    def unpack(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self.data, self.offset)
        self.offset += struct.calcsize(f"<{layout}")
        return values

    def string(self) -> str:
        (length,) = self.unpack("Q")
        return str(self.unpack(f"{length}s")[0], "utf-8", "replace")

    def value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self.string()
        if kind != GGUFValueType.ARRAY:
            return self.unpack(SCALARS[kind])[0]
        kind, count = self.unpack("IQ")
        if kind != GGUFValueType.STRING:
            return self.unpack(f"{count}{SCALARS[kind]}")
        for _ in range(count):  # a vocabulary: skip each string
            self.offset += 8 + struct.unpack_from("<Q", self.data, self.offset)[0]
        return (None,) * count

    def tensor(self) -> TensorInfo:
        name = self.string()
        (rank,) = self.unpack("I")
        return TensorInfo(name, self.unpack(f"{rank}Q"), *self.unpack("IQ"))

    def header(self) -> GgufHeader:
        _magic, _version, n_tensors, n_keys = self.unpack("4sIQQ")
        metadata, spans = {}, {}
        for _ in range(n_keys):
            key, start = self.string(), self.offset
            metadata[key] = self.value(*self.unpack("I"))
            spans[key] = start, self.offset
        tensors = [self.tensor() for _ in range(n_tensors)]
        padding = -self.offset % metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        ends = (padding + tensor.offset + tensor.size for tensor in tensors)
        size = self.offset + max(ends, default=0)
        return GgufHeader(metadata, tensors, size, self.offset + padding, spans)


def is_cut_short(start: bytearray) -> bool:
    """Whether these first bytes of a file are a part of a header, whose length is not stored."""
    with contextlib.suppress(ArithmeticError, KeyError, TypeError):  # more would not help
        try:
            _HeaderReader(start).header()
        except struct.error:
            return b"GGUF".startswith(start[:4])
    return False


def read_header(path: Path) -> GgufHeader:
    """The header of one file, which is checked to be a whole GGUF."""
    try:
        with path.open("rb") as file:
            _check_start(path, file.read(64))
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                header, size = _HeaderReader(data).header(), len(data)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except (struct.error, ArithmeticError, KeyError, TypeError):
        raise StartupError(f"{path} is truncated or damaged; download it again") from None
    if size < header.size:
        raise StartupError(
            f"{path} is truncated: it has {size:,} of {header.size:,} bytes; download it again"
        )
    _check_types(path, header.metadata)
    return header


def _check_types(path: Path, metadata: dict[str, Any]) -> None:
    architecture = metadata.get("general.architecture")
    for pattern, kind in _TYPES.items():
        key = pattern.format(architecture)
        if key in metadata and not isinstance(metadata[key], kind):
            raise StartupError(f"{path} is damaged: {key!r} has a value of the wrong type")


def _check_start(path: Path, start: bytes) -> None:
    if not start.startswith(b"GGUF"):
        hints = (hint for sign, hint in LOOKALIKES.items() if re.match(sign, start, re.I | re.S))
        hint = next(hints, "it does not start with GGUF") if start else "it is empty"
        raise StartupError(f"{path} is not a GGUF file: {hint}")
    (version,) = struct.unpack_from("<I", start, 4)
    if version not in (2, 3):
        raise StartupError(f"{path} has GGUF version {version}; versions 2 and 3 can be read")


def parts(name: str) -> list[str]:
    """The names of all files of a model, given that of any one."""
    if not (match := SPLIT_NAME.fullmatch(name)):
        return [name]
    stem, _, count = match.groups()
    return [f"{stem}-{i:05}-of-{count}.gguf" for i in range(1, int(count) + 1)] or [name]


def part_paths(path: Path) -> list[Path]:
    return [path.with_name(name) for name in parts(path.name)]


def read_headers(path: Path) -> list[GgufHeader]:
    """Of all files of a model. The first has the metadata."""
    return [read_header(part) for part in part_paths(path)]
