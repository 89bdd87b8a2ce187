"""The sizes that llama.cpp logs while it loads a model or makes a context.

They are true for a `no_alloc` model too, and the log is the only portable place to read them:
llama.cpp's own breakdown is a C++ map.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from slotwise.backend import ggml
from slotwise.backend.library import Transcript

_LAYER = re.compile(r"llama_(?:kv_cache:|memory_recurrent,) layer +(\d+): dev = ")
_CACHE = re.compile(r"llama_(kv_cache|memory_recurrent): size = +([\d.]+) MiB \( *(\d+) cells")
_ROLLBACK = re.compile(r"(\d+) rs_seq")


class CacheSize(NamedTuple):
    """Attention cells or recurrent states, taken to be spread evenly over their layers."""

    recurrent: bool
    size: int
    cells: int  # tokens, or states
    layers: list[int]


def caches(log: Transcript) -> Iterator[CacheSize]:
    layers: list[int] = []
    for line in log.lines:
        if layer := _LAYER.match(line):
            layers.append(int(layer[1]))
        elif cache := _CACHE.match(line):
            copies = 1 + int(rollback[1]) if (rollback := _ROLLBACK.search(line)) else 1
            if layers:
                yield CacheSize(bool(rollback), _bytes(cache[2]), int(cache[3]) * copies, layers)
            layers = []


def buffers(log: Transcript, purpose: str) -> dict[str, int]:
    """Bytes by buffer name. Of the purposes, a `no_alloc` model knows only `compute`."""
    found: dict[str, int] = {}
    for line in log.lines:
        if match := re.search(rf": +(\S+) +{purpose} buffer size = +([\d.]+) MiB", line):
            found[match[1]] = _bytes(match[2])
    return found


def loaded_tensors(log: Transcript) -> list[str]:
    """Their names. An embedding table that is also the output head comes twice."""
    text = "".join(log.lines)
    unused = set(re.findall(r"model has unused tensor (\S+)", text))
    return [name for name in re.findall(r"loading tensor (\S+)", text) if name not in unused]


def tensor(kind: int, elements: int) -> int:
    """`kind` must be a type that the library has loaded: it aborts on others."""
    return int(ggml.row_size(kind, elements))


def _bytes(mebibytes: str) -> int:
    return round(float(mebibytes) * 2**20)
