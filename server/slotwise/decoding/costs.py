"""How long a pass takes, by its width in tokens, as measured so far.

Every figure is a median of recent measurements or lies between two such, so none can drift. No
shape is assumed: with experts on the CPU there is a cliff at 32 tokens, and little slope after it.
"""

import math
from collections import defaultdict, deque
from collections.abc import Hashable
from statistics import median_low

import numpy as np
from msgspec import Struct

_WEIGHTS_AS_TOKENS = 6  # what reading the weights is taken to cost, until two widths are measured
_FIRST_GUESS = 1e-3  # seconds for a token
_LEAST_SECONDS = 1e-7  # rates are divided by times
_BUCKETS = 4  # for each doubling of the width
_SAMPLES = 7  # of each width; their median ignores three outliers
_LIFETIME = 150  # times the seconds that went into a width's measurements
_REVIEW = 0.025  # seconds of passes between redrawings of the curve, each of which takes 50 µs
_CHUNK = 64  # tokens; a pass of so many is taken for a chunk of prompt
_NEGLIGIBLE = 0.05  # seconds; a smaller price for cutting a prompt is lost in the timings' noise
_TO_HOST = 5e9  # bytes a second, into pageable memory
_BEYOND_ANY = 2**20  # times the widest measured; np.interp is flat after its last point
_NARROW = np.arange(128.0)  # widths that are asked about in every step


class _Sample(Struct):
    width: int
    seconds: float
    switched: bool


class CostModel:
    """A width that looks dear is avoided, and so never measured again. Therefore measurements
    expire, after a time that makes one more try negligible, and a few that newer ones contradict
    are put down to a bad moment or another depth.
    """

    def __init__(self, converts: bool = False) -> None:
        """`converts`: a pass of more than a token or two converts the whole KV cache."""
        self.converts = converts
        self._samples = defaultdict[int, deque[_Sample]](lambda: deque(maxlen=_SAMPLES))
        self._measured_at: dict[int, float] = {}
        self._clock = self._reviewed_at = 0.0  # the seconds of all passes
        self._shape: Hashable = None
        self.last_width = 0
        self._run: list[float] = []  # the first few passes since the shape changed
        self._switches = deque([0.0], maxlen=2 * _SAMPLES)
        self.switch = 0.0  # seconds that a change of shape adds, since llama.cpp keeps one graph
        self._copies = deque([0.0], maxlen=_SAMPLES)
        self.copy = 0.0  # seconds to save a state, or to restore it
        self._draw({1: (1 + _WEIGHTS_AS_TOKENS) * _FIRST_GUESS})

    def __call__(self, width: int) -> float:
        if width < len(_NARROW):
            return self._narrow[width]
        return float(np.interp(width, self._widths, self._seconds))

    def checkpoint(self, size: int) -> int:
        """What a checkpoint's copy and its cut in the prompt cost, in tokens at full speed."""
        widest = max(self._widest, 2 * _CHUNK)
        slope = (self(widest) - self(_CHUNK)) / (widest - _CHUNK)
        cut = min(self(_CHUNK) - _CHUNK * slope, self(widest))
        seconds = size / _TO_HOST + (cut if cut > _NEGLIGIBLE else 0)
        return int(widest * seconds / self(widest))

    def observe(self, width: int, seconds: float, shape: Hashable = None) -> None:
        seconds = max(seconds, _LEAST_SECONDS)
        self._clock += seconds
        if switched := (width, shape) != (self.last_width, self._shape):
            self.last_width, self._shape, self._run = width, shape, [seconds]
        elif width < _CHUNK and 0 < len(self._run) < 3:
            self._follow_switch(seconds)
        bucket = int(_BUCKETS * math.log2(width))
        self._samples[bucket].append(_Sample(width, seconds, switched))
        self._measured_at[bucket] = self._clock
        if len(self._samples[bucket]) < _SAMPLES or self._clock - self._reviewed_at >= _REVIEW:
            self._review()

    def observe_copy(self, seconds: float) -> None:
        self._copies.append(seconds)
        self.copy = median_low(self._copies)

    def _follow_switch(self, seconds: float) -> None:
        """The first pass builds the graph, CUDA captures it in the second, the third only runs."""
        self._run.append(seconds)
        if len(self._run) == 3:
            self._switches.append(sum(self._run) - 3 * seconds)
            self.switch = max(0.0, median_low(self._switches))

    def _review(self) -> None:
        points: dict[int, float] = {}
        widest, self._reviewed_at = max(self._samples), self._clock
        for bucket in sorted(self._samples, key=self._measured_at.__getitem__, reverse=True):
            samples, age = self._samples[bucket], self._clock - self._measured_at[bucket]
            times = [max(it.seconds - it.switched * self.switch, it.seconds / 2) for it in samples]
            width, seconds = median_low([it.width for it in samples]), median_low(times)
            is_doubtful = len(samples) < _SAMPLES and width < _CHUNK
            if age > _LIFETIME * len(times) * min(times) and bucket != widest:
                del self._samples[bucket]
            elif not (is_doubtful and _contradicts(points, width, seconds)):
                points[width] = seconds
        if self.converts:  # wider passes say nothing of these, so they look cheap until tried
            points.setdefault(2, points.setdefault(1, _LEAST_SECONDS))
        self._draw(dict(sorted(points.items())))

    def _draw(self, points: dict[int, float]) -> None:
        """Straight lines from the origin through the points. Up to twice the widest, the last
        slope goes on. After that, time is proportional to width.
        """
        widths, seconds = [0, *points], [0.0, *points.values()]
        self._widest, longest = widths[-1], seconds[-1]
        slope = longest / (self._widest + _WEIGHTS_AS_TOKENS)
        if len(points) > 1:
            rise = longest - float(np.interp(self._widest / 2, widths, seconds))
            slope = min(slope, max(0.0, 2 * rise / self._widest))
        doubled = longest + slope * self._widest
        self._widths = [*widths, 2 * self._widest, 2 * self._widest * _BEYOND_ANY]
        self._seconds = [*seconds, doubled, doubled * _BEYOND_ANY]
        self._narrow: list[float] = np.interp(_NARROW, self._widths, self._seconds).tolist()


def _contradicts(points: dict[int, float], width: int, seconds: float) -> bool:
    """Whether that would make some pass dearer than a wider one."""
    return any((other - width) * (time - seconds) < 0 for other, time in points.items())
