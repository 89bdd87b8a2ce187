"""TQ3_4S, a tensor type of the fork llama.cpp-tq3.

A block holds 32 weights, rotated by a Hadamard matrix, in 16 bytes: a scale for each group of
eight, and then each group's eight 3-bit indexes of a level, lowest first.
"""

import functools
import os
import re
import shlex
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from slotwise.core.errors import StartupError
from slotwise.models.header import SPLIT_NAME, GgufHeader

TYPE = 46  # which other forks give to other formats
BLOCK, BLOCK_BYTES = 32, 16

_LEVELS = np.array(
    [-1.996684, -1.291398, -0.740341, -0.247508, 0.230106, 0.725222, 1.277503, 1.988943], np.float32
)
_SIGNS = [1 if sign == "+" else -1 for sign in "+-+-++-+--+-++-+--+-+--+-++-+--+"]
_HADAMARD = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 5)
_UNROTATE = (_HADAMARD * _SIGNS / BLOCK**0.5).astype(np.float32)
# A scale has three bits of exponent and five of mantissa.
_SCALES = np.array([b and (1 + b % 32 / 32) * 2 ** (b // 32 - 9) for b in range(256)], np.float32)


def dequantize(data: bytes) -> NDArray[np.float32]:
    blocks = np.frombuffer(data, np.uint8).reshape(-1, BLOCK_BYTES)
    low, middle, high = blocks[:, 4:].reshape(-1, 3).astype(np.uint32).T
    groups = low | middle << 8 | high << 16
    indexes = groups[:, None] >> np.arange(0, 24, 3, dtype=np.uint32) & 7
    rotated = _LEVELS[indexes] * _SCALES[blocks[:, :4]].reshape(-1, 1)
    weights: NDArray[np.float32] = rotated.reshape(-1, BLOCK) @ _UNROTATE
    return weights.ravel()


def refuse(path: Path, header: GgufHeader) -> None:
    """To run such a file, unless the library may be the fork's own."""
    if os.environ.get("LLAMA_CPP_LIB_PATH") or all(it.type != TYPE for it in header.tensors):
        return
    split = SPLIT_NAME.fullmatch(path.name)
    stem = re.sub(r"[-._]?TQ3_4S", "", split[1] if split else path.stem, flags=re.IGNORECASE)
    command = shlex.join(["slotwise", "quantize", str(path), f"{stem}-Q4_K_M.gguf", "Q4_K_M"])
    raise StartupError(
        f"{path.name} has tensors of type {TYPE} (TQ3_4S in the fork llama.cpp-tq3), which this "
        f"llama.cpp cannot run; convert it with `{command}`, or set LLAMA_CPP_LIB_PATH to the "
        "folder of the fork's libllama"
    )
