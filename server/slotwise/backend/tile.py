"""A tile of an image as the model reads it: embeddings in place of tokens."""

import ctypes
from typing import Any, NamedTuple

import llama_cpp
import numpy as np
from numpy.typing import NDArray


class Tile(NamedTuple):
    """A row for each cell. Positions have one plane, or four under M-RoPE."""

    rows: NDArray[np.float32]
    origin: NDArray[np.int32]  # the positions of a tile that starts at 0
    slope: NDArray[np.int32]  # 1 for those that move with its start
    is_causal: bool

    def part(self, start: int, end: int) -> "Tile":
        if not self.is_causal and end - start != len(self.rows):
            raise ValueError("cells that attend to each other cannot be computed apart")
        cut = np.s_[:, start:end]
        return Tile(self.rows[start:end], self.origin[cut], self.slope[cut], self.is_causal)

    def batch(self, seq_id: int, position: int, outputs: int) -> Any:
        """A llama_batch. `position` is the whole tile's."""
        count, ints = len(self.rows), ctypes.POINTER(ctypes.c_int32)
        positions = np.ascontiguousarray(self.origin + position * self.slope, np.int32)
        wanted = (np.arange(count) >= count - outputs).astype(np.int8)
        ones = np.ones(count, np.int32)
        batch: Any = llama_cpp.llama_batch(
            n_tokens=count,
            embd=self.rows.ctypes.data_as(ctypes.POINTER(ctypes.c_float)),
            pos=positions.ctypes.data_as(ints),
            n_seq_id=ones.ctypes.data_as(ints),
            seq_id=(ints * count)(*[ctypes.pointer(ctypes.c_int32(seq_id))] * count),
            logits=wanted.ctypes.data_as(ctypes.POINTER(ctypes.c_int8)),
        )
        batch.arrays = self.rows, positions, ones, wanted  # its pointers alone would not keep them
        return batch
