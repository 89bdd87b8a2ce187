"""How long a call of the model takes, by its number of tokens, as measured so far."""

import math

# Until a width is measured: reading the weights costs as much as this many tokens.
_FIXED = 6
_STEPS_PER_DOUBLING = 2
_WIDE = 16  # tokens


class Costs:
    """Seconds are scale x shape, in logarithms. The scale follows what moves all widths at once,
    such as depth and load, so a width that is seldom used does not go stale.
    """

    def __init__(self) -> None:
        self._scale = math.log(1e-3)
        self._shape: dict[int, float] = {}
        self._seen: dict[int, int] = {}
        self._last = 0

    def __call__(self, width: int) -> float:
        return (width + _FIXED) * math.exp(self._scale + self._shape_at(_bucket(width)))

    def hopeful(self, width: int, proven: int) -> float:
        """A first call at any width is slow, so doubt a high cost until it has been repeated."""
        if self._seen.get(_bucket(width), 0) >= 3:
            return self(width)
        return min(self(width), self(proven) * (width + _FIXED) / (proven + _FIXED))

    def observe(self, width: int, seconds: float) -> None:
        bucket = _bucket(width)
        error = math.log(max(seconds, 1e-7) / self(width))
        self._shape[bucket] = self._shape_at(bucket)
        self._seen[bucket] = seen = self._seen.get(bucket, 0) + 1
        if seen <= 3:  # noise only ever adds time
            self._shape[bucket] += error if seen == 1 else min(error, 0)
        elif width >= _WIDE:  # it depends on one prompt's depth, and says little about the others
            self._shape[bucket] += 0.5 * max(-1, min(error, 1))
        elif bucket == self._last:
            self._scale += 0.1 * max(-0.5, min(error, 0.5))
        else:
            self._shape[bucket] += 0.2 * max(-0.5, min(error, 0.5))
        self._last = bucket
        if width >= _WIDE:
            self._bound_neighbours(bucket)

    def _bound_neighbours(self, bucket: int) -> None:
        """Twice the tokens cost at most twice the time. Without this, a width that was once
        slow would be avoided, and so never be measured again.
        """
        here = self(_width(bucket))
        for other in range(bucket - _STEPS_PER_DOUBLING, bucket + _STEPS_PER_DOUBLING + 1):
            if other in self._shape:
                low, high = sorted([here, here * _width(other) / _width(bucket)])
                estimate = self(_width(other))
                self._shape[other] += math.log(max(low, min(estimate, high)) / estimate)

    def _shape_at(self, bucket: int) -> float:
        if bucket in self._shape or not self._shape:
            return self._shape.get(bucket, 0.0)
        return self._shape[min(self._shape, key=lambda other: abs(other - bucket))]


def _width(bucket: int) -> int:
    return round(math.pow(2, bucket / _STEPS_PER_DOUBLING))


def _bucket(width: int) -> int:
    return round(_STEPS_PER_DOUBLING * math.log2(width))
