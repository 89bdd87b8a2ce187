"""How much RAM and disk the cache may take, by its flags or else by what is free."""

import math
import shutil
from pathlib import Path

MIB = 2**20
MOST = 8192 * MIB


def ram(mebibytes: int | None, free: int) -> float:
    if mebibytes is not None:
        return math.inf if mebibytes < 0 else mebibytes * MIB
    return max(0, min(MOST, free // 2 // MIB * MIB))


def disk(mebibytes: int | None, folder: Path) -> int:
    if mebibytes is not None:
        return mebibytes * MIB
    return min(MOST, shutil.disk_usage(folder).free // 10 // MIB * MIB)
