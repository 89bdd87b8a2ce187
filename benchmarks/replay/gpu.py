"""The host's side of the simulated GPU: it builds device.cpp, and writes its input."""

import operator
import os
import random
import struct
import subprocess
import sys
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass
from functools import cache
from pathlib import Path

from benchmarks import inputs
from benchmarks.client import RunFailed
from benchmarks.replay import qwen
from benchmarks.replay.recordings import Turn

SOURCE = Path(__file__).with_name("device.cpp")
FLAGS = "-fa on -t 1 -dev none"  # the device writes logits to the host's memory
WIDTHS = (1, 2, 4, 8, 16, 32, 512, 2048)
# Assumed. MTP then pays about 1.3x on the MoE, where users report 1.2x to 1.7x.
HEAD_LAYER, HEAD_OUTPUT = 1 / 40, 0.13  # shares of a pass, and of a pass of one token
HEAD_COPYING, HEAD_GUESSING = 0.95, 0.72  # how often the MTP head is right
LANDMARK = 256  # a prompt is known by its length and by so many of its last tokens
COUNTERS = struct.Struct("3d")


@dataclass(frozen=True)
class Profile:
    """What a pass costs."""

    milliseconds: Sequence[float]  # for each of WIDTHS
    read: float  # nanoseconds for each cached token that a sequence reads
    pair: float  # and for each pair of a new and a cached token
    speed: float  # divides every cost

    def table(self) -> str:
        seconds = [each / 1e3 / self.speed for each in self.milliseconds]
        depth = f"{self.read / 1e9 / self.speed} {self.pair / 1e9 / self.speed}"
        head = f"{HEAD_LAYER} {HEAD_OUTPUT * seconds[0]}"
        return f"{depth} {head} {_listed(WIDTHS)} {_listed(seconds)}"


# Widths 1 and 512 and both depth terms are llama-bench's for Qwen3.5-35B-A3B Q6_K on a DGX Spark,
# from NVIDIA's forum thread "Vulkan as alternative backend for llama.cpp". The other widths are
# assumed, from how many experts a pass touches. A speed of 4 stands for a fast desktop card.
MOE = Profile((16.7, 20.9, 27.6, 39.2, 58.5, 83.5, 279, 900), read=103, pair=3.05, speed=4)
# Qwen2.5-Coder-7B Q8_0 in llama.cpp's benches/dgx-spark, with the depth terms scaled.
DENSE = Profile((34.4, 37.0, 38.4, 41.2, 48.2, 54.3, 212, 910), read=180, pair=3.05, speed=4)
# 29 tokens a second, from a model card. The rest is assumed: from 32 tokens on, a pass uploads its
# experts at 12 GB/s.
OFFLOAD = Profile((34, 55, 95, 170, 300, 980, 1640, 1930), read=103, pair=3.05, speed=1)


@dataclass(frozen=True)
class Counters:
    busy: float  # seconds
    passes: float
    head_passes: float

    def __sub__(self, earlier: "Counters") -> "Counters":
        return Counters(*map(operator.sub, astuple(self), astuple(earlier)))

    def __str__(self) -> str:
        return f"{self.passes:.0f} passes and {self.head_passes:.0f} of the head, {self.busy:.3g} s"


def install(folder: Path, profile: Profile, model: Path, turns: Iterable[Turn]) -> dict[str, str]:
    """Set up a device that knows these turns. Returns the variables that put a server on it."""
    (folder / "costs").write_text(profile.table())
    (folder / "script").write_text("\n".join(_script_line(model, turn) for turn in turns))
    (folder / "counters").write_bytes(bytes(COUNTERS.size))
    return {"LD_PRELOAD": str(_library()), "REPLAY_DIR": str(folder)}


def counters(folder: Path) -> Counters:
    return Counters(*COUNTERS.unpack((folder / "counters").read_bytes()))


@cache
def _library() -> Path:
    if sys.platform != "linux":
        raise RunFailed("the simulated GPU needs Linux; --model FILE runs on a real one")
    tree = inputs.llama_cpp_tree()

    def build(path: Path) -> None:
        includes = [f"-I{tree / each}" for each in ("src", "include", "ggml/include")]
        compiler = [os.environ.get("CXX", "c++"), "-std=c++17", "-O2", "-shared", "-fPIC"]
        subprocess.run([*compiler, *includes, SOURCE, "-o", path, "-ldl"], check=True)

    version = inputs.digest(SOURCE.read_text(encoding="utf-8"), str(tree))
    return inputs.cached(f"device-{version}.so", build)


@cache
def _script_line(model: Path, turn: Turn) -> str:
    """What the device says after a prompt, and how well the MTP head guesses each token of it."""
    prompt, reply = qwen.tokens(model, turn)
    dice = random.Random(len(prompt))
    text = prompt + reply
    known = set(zip(prompt, prompt[1:], prompt[2:], prompt[3:], strict=False))
    confidence = []
    for end in range(len(prompt) + 1, len(text) + 1):
        run = tuple(text[end - 4 : end])
        mean = HEAD_COPYING if run in known else HEAD_GUESSING
        drawn = dice.random() ** (1 / mean - 1)  # between 0 and 1, with that mean
        confidence.append(round(min(0.999, max(0.12, drawn)), 3))
        known.add(run)
    luck = [round(dice.random(), 3) for _ in reply]
    lists = (prompt[-LANDMARK:], reply, confidence, luck)
    return " ".join([str(len(prompt)), *map(_listed, lists)])


def _listed(values: Sequence[float]) -> str:
    return " ".join(map(str, [len(values), *values]))
