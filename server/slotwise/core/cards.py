"""The graphics cards that have a driver, as the operating system sees them.

The build script imports this before any package is installed: keep to the standard library.
"""

import contextlib
import subprocess
from pathlib import Path
from typing import NamedTuple

VENDORS = {"0x1002": "AMD", "0x8086": "Intel"}
INTEL_INTEGRATED = "0000:00:02.0"  # always in this slot, and seldom faster than its CPU


class Card(NamedTuple):
    name: str
    backend: str  # the one to build for it
    architecture: str = ""  # CUDA's, such as 121


def cards(root: Path = Path("/")) -> list[Card]:
    return _nvidia() + _others(root)


def _nvidia() -> list[Card]:
    """nvidia-smi comes with the driver, in containers and under WSL too."""
    query = ["nvidia-smi", "--query-gpu=name,compute_cap", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, check=True, timeout=20)
    except (OSError, subprocess.SubprocessError):
        return []
    rows = (line.rpartition(", ") for line in listing.stdout.splitlines())
    return [Card(name, "cuda", level.replace(".", "")) for name, _, level in rows if name]


def _others(root: Path) -> list[Card]:
    found = []
    for node in sorted(root.glob("dev/dri/renderD*")):
        device = (root / "sys/class/drm" / node.name / "device").resolve()
        with contextlib.suppress(OSError):
            vendor = VENDORS.get((device / "vendor").read_text().strip())
            if vendor and device.name != INTEL_INTEGRATED:
                found.append(Card(f"{vendor} GPU at {device.name}", "vulkan"))
    return found
