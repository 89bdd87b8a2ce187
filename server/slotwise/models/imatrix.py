"""An importance matrix, as llama-imatrix writes it: how much each column of a weight matters."""

import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slotwise.core.errors import StartupError
from slotwise.models import rewrite

Floats = NDArray[np.float32]


class Imatrix(NamedTuple):
    columns: dict[str, Floats]  # for each tensor, a weight for each column of each expert
    chunks: int | None  # of text that it was measured on


def read(path: Path) -> Imatrix:
    try:
        with path.open("rb") as file:
            is_gguf = file.read(4) == b"GGUF"
        matrix = _from_gguf(rewrite.read(path)) if is_gguf else _from_dat(path)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except (struct.error, ValueError, KeyError):
        matrix = Imatrix({}, None)
    if not matrix.columns or not all(np.isfinite(each).all() for each in matrix.columns.values()):
        raise StartupError(f"{path} is not an importance matrix, or is damaged")
    return matrix


def _from_gguf(file: rewrite.Gguf) -> Imatrix:
    def floats(name: str) -> Floats:
        return np.frombuffer(b"".join(file.tensors[name].pieces(rewrite.PIECE)), np.float32)

    columns = {}
    for name in (key.removesuffix(".in_sum2") for key in file.tensors if key.endswith(".in_sum2")):
        counts = floats(f"{name}.counts").round()[:, None]  # an unused expert has none
        sums = floats(f"{name}.in_sum2").reshape(len(counts), -1)
        columns[name] = np.divide(sums, counts, out=np.ones_like(sums), where=counts > 0).ravel()
    chunks = file.metadata.get("imatrix.chunk_count")
    return Imatrix(columns, chunks if isinstance(chunks, int) else None)


def _from_dat(path: Path) -> Imatrix:
    """The format before GGUF, in which many repositories still have theirs."""
    with path.open("rb") as file:

        def take(size: int) -> bytes:
            if size > path.stat().st_size - file.tell():
                raise ValueError("cut short")
            return file.read(size)

        def number() -> int:
            return int.from_bytes(take(4), "little")

        columns = {}
        for _ in range(number()):
            name, calls = take(number()).decode(), number()
            columns[name] = np.frombuffer(take(4 * number()), np.float32) / np.float32(calls or 1)
        return Imatrix(columns, int.from_bytes(file.read(4), "little") or None)
