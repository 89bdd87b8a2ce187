"""How long a batch takes, by its width in tokens, as measured so far."""

import math

_FIXED = 6  # until a width is measured, reading the weights costs as much as this many tokens
_FIRST_GUESS = 1e-3  # seconds for a token
_BUCKETS = 2  # for each doubling of the width
_WARM = 3  # measurements; the first at any width are slow, so the least of so many counts
_WIDE = 16  # tokens; a batch of so many is taken for a chunk of prompt
# How much of an error one measurement corrects, and the largest error (a logarithm) believed.
_WIDE_STEP = 0.5, 1.0  # quick, since the next prompt is at another depth
_SCALE_STEP = 0.1, 0.5  # slow, since it moves every width
_SHAPE_STEP = 0.2, 0.5


class CostModel:
    """Seconds are scale x shape, in logarithms. The scale follows what moves all widths at once,
    such as depth and load, so a width that is seldom used does not go stale.
    """

    def __init__(self) -> None:
        self._scale = math.log(_FIRST_GUESS)
        self._shape: dict[int, float] = {}
        self._seen: dict[int, int] = {}
        self._last = 0

    def __call__(self, width: int) -> float:
        return (width + _FIXED) * math.exp(self._scale + self._shape_at(_bucket(width)))

    @property
    def is_warm(self) -> bool:
        return sum(self._seen.values()) >= _WARM

    def optimistic(self, width: int, proven: int) -> float:
        """Until a width is warm, it costs no more for each token than the `proven` one."""
        if self._seen.get(_bucket(width), 0) >= _WARM:
            return self(width)
        return min(self(width), self(proven) * (width + _FIXED) / (proven + _FIXED))

    def observe(self, width: int, seconds: float) -> None:
        bucket = _bucket(width)
        error = math.log(max(seconds, 1e-7) / self(width))
        self._shape[bucket] = self._shape_at(bucket)
        self._seen[bucket] = seen = self._seen.get(bucket, 0) + 1
        if seen <= _WARM:  # noise only ever adds time
            self._shape[bucket] += error if seen == 1 else min(error, 0)
        elif width >= _WIDE:  # it depends on one prompt's depth, and says little about the others
            self._shape[bucket] += _correction(error, *_WIDE_STEP)
        elif bucket == self._last:  # the width is the same, so the machine has changed
            self._scale += _correction(error, *_SCALE_STEP)
        else:
            self._shape[bucket] += _correction(error, *_SHAPE_STEP)
        self._last = bucket
        if width >= _WIDE:
            self._bound_neighbours(bucket)

    def _bound_neighbours(self, bucket: int) -> None:
        """Twice the tokens cost at most twice the time. Without this, a width that was once
        slow would be avoided, and so never be measured again.
        """
        here = self(_width(bucket))
        for other in range(bucket - _BUCKETS, bucket + _BUCKETS + 1):
            if other in self._shape:
                low, high = sorted([here, here * _width(other) / _width(bucket)])
                estimate = self(_width(other))
                self._shape[other] += math.log(max(low, min(estimate, high)) / estimate)

    def _shape_at(self, bucket: int) -> float:
        if bucket in self._shape or not self._shape:
            return self._shape.get(bucket, 0.0)
        return self._shape[min(self._shape, key=lambda other: abs(other - bucket))]


def _correction(error: float, share: float, largest: float) -> float:
    return share * max(-largest, min(error, largest))


def _width(bucket: int) -> int:
    return round(math.pow(2, bucket / _BUCKETS))


def _bucket(width: int) -> int:
    return round(_BUCKETS * math.log2(width))
