"""Take a GGUF apart and write another, without holding a tensor in memory.

Values are carried as the bytes that the file has, so whatever is not changed stays exactly as it
was, also where its type is unknown here.
"""

import contextlib
import functools
import os
import signal
import struct
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from gguf.constants import GGUF_DEFAULT_ALIGNMENT, GGUFValueType

from slotwise.core.errors import StartupError
from slotwise.core.files import remove_leftovers, replacing, require_space
from slotwise.core.progress import progress
from slotwise.models.header import SCALARS, SPLIT_NAME, part_paths, read_header
from slotwise.models.source import checked

PIECE = 4 * 2**20


class Tensor(NamedTuple):
    shape: tuple[int, ...]  # the length of a row comes first
    type: int
    size: int
    pieces: Callable[[int], Iterable[bytes]]  # its bytes, at most so many at a time


class Gguf(NamedTuple):
    metadata: dict[str, Any]
    encoded: dict[str, bytes]  # each key's type and value
    tensors: dict[str, Tensor]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))

    @property
    def size(self) -> int:
        return len(_header(self)) + sum(self.padded(t.size) for t in self.tensors.values())

    def padded(self, size: int) -> int:
        alignment: int = self.metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        return size + -size % alignment

    def with_values(self, values: Mapping[str, Any]) -> "Gguf":
        """None removes a key. A new one is a string or a uint32; an old one keeps its type."""
        metadata = {k: v for k, v in {**self.metadata, **values}.items() if v is not None}
        encoded = {
            key: _encode(value, self.encoded.get(key)) if key in values else self.encoded[key]
            for key, value in metadata.items()
        }
        return Gguf(metadata, encoded, self.tensors)


def read(path: Path) -> Gguf:
    """All parts of a model, as one."""
    path = checked(path)
    first, tensors = read_header(path), {}
    is_split = first.metadata.get("split.count", 0) > 1
    for file in part_paths(path) if is_split else [path]:
        header = read_header(file)
        listed = sorted(header.tensors, key=lambda tensor: tensor.offset)
        bounds = [*(header.start + tensor.offset for tensor in listed), file.stat().st_size]
        for tensor, start, stop in zip(listed, bounds, bounds[1:], strict=False):
            size = tensor.size or stop - start  # an unknown type ends where the next tensor starts
            pieces = functools.partial(_pieces, file, start, start + size)
            tensors[tensor.name] = Tensor(tensor.shape, tensor.type, size, pieces)
    encoded = {key: b"".join(_pieces(path, *span, PIECE)) for key, span in first.spans.items()}
    unsplit = dict.fromkeys(["split.no", "split.count", "split.tensors.count"])
    return Gguf(first.metadata, encoded, tensors).with_values(unsplit)


def check_target(path: Path) -> None:
    """No file is ever replaced, so no input can be."""
    if os.path.lexists(path):
        raise StartupError(f"{path} exists; remove it, or choose another name")
    if not path.parent.is_dir():
        raise StartupError(f"there is no folder {path.parent}")
    if SPLIT_NAME.fullmatch(path.name):
        raise StartupError(f"{path} is named like a part, but the result is one file")


def write(model: Gguf, path: Path) -> None:
    """Whole, or not at all."""
    check_target(path)
    try:
        remove_leftovers(path.parent)
        require_space(path.parent, model.size)
        with (
            _unwinding_if_stopped(),
            replacing(path) as file,
            progress(f"Writing {path}", model.size) as advance,
        ):
            _write(model, file, advance)
            with contextlib.suppress(PermissionError):  # a drive without modes, such as FAT
                os.fchmod(file.fileno(), 0o644)  # a service reads it as another user
            check_target(path)
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}") from None


@contextlib.contextmanager
def _unwinding_if_stopped() -> Iterator[None]:
    """These signals would end the process at once, and leave gigabytes under a hidden name."""
    fatal = [it for it in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(it) == signal.SIG_DFL]
    for each in fatal:
        signal.signal(each, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for each in fatal:
            signal.signal(each, signal.SIG_DFL)


def _write(model: Gguf, file: BinaryIO, advance: Callable[[int], None]) -> None:
    advance(file.write(_header(model)))
    for name, tensor in model.tensors.items():
        try:
            for piece in tensor.pieces(PIECE):
                advance(file.write(piece))
        except ValueError as error:
            raise StartupError(f"{name}: {error}") from None
        advance(file.write(bytes(model.padded(tensor.size) - tensor.size)))
    file.flush()
    os.fsync(file.fileno())


@contextlib.contextmanager
def hollow(model: Gguf) -> Iterator[Path]:
    """A sparse file with the header alone, which llama.cpp can judge before anything is written."""
    with tempfile.NamedTemporaryFile(prefix="slotwise-", suffix=".gguf", buffering=0) as file:
        file.write(_header(model))
        file.truncate(model.size)
        yield Path(file.name)


def _pieces(path: Path, start: int, stop: int, most: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(start)
        for position in range(start, stop, most):
            piece = file.read(size := min(most, stop - position))
            if len(piece) < size:
                raise StartupError(f"{path} is truncated")
            yield piece


def _header(model: Gguf) -> bytes:
    out = [struct.pack("<4sIQQ", b"GGUF", 3, len(model.tensors), len(model.encoded))]
    out += [_string(key) + value for key, value in model.encoded.items()]
    offset = 0
    for name, (shape, kind, size, _) in model.tensors.items():
        out += [_string(name), struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)]
        offset += model.padded(size)
    header = b"".join(out)
    return header.ljust(model.padded(len(header)), b"\0")


def _encode(value: Any, old: bytes | None) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", GGUFValueType.STRING) + _string(value)
    if isinstance(value, tuple):
        assert old
        kind, item = struct.unpack_from("<II", old)
        return struct.pack(f"<IIQ{len(value)}{SCALARS[item]}", kind, item, len(value), *value)
    (kind,) = struct.unpack_from("<I", old) if old else (GGUFValueType.UINT32,)
    kind = kind if kind in SCALARS else GGUFValueType.UINT32
    return struct.pack(f"<I{SCALARS[kind]}", kind, value)


def _string(text: str) -> bytes:
    data = text.encode(errors="replace")
    return struct.pack("<Q", len(data)) + data
