"""Which LoRA adapters apply to a request, and how strongly.

Cells do not record the adapters that computed them. So a request's adapters are spelled in its
cache salt, and the engine reads them from there: no tier and no saved slot can hold cells under
another mix's key. That spelling is thereby part of the format of saved slots.
"""

from collections import defaultdict
from collections.abc import Sequence

Mix = tuple[tuple[str, float], ...]  # the digests of adapter files with their scales, none 0

LARGEST_SCALE = 1000
_MARK = "+lora:"


def mix(digests: Sequence[str], scales: Sequence[float]) -> Mix:
    """It does not depend on the order of the flags, or on the files' names."""
    total = defaultdict[str, float](float)
    for digest, scale in zip(digests, scales, strict=True):
        total[digest] += scale
    return tuple(sorted(pair for pair in total.items() if pair[1]))


def salted(salt: str, adapters: Mix) -> str:
    return salt + "".join(f"{_MARK}{digest}:{scale!r}" for digest, scale in adapters)


def mix_in(salt: str) -> Mix:
    pairs = (part.partition(":") for part in salt.split(_MARK)[1:])
    return tuple((digest, float(scale)) for digest, _, scale in pairs)
