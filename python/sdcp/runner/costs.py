"""How long a pass takes for a given number of rows, learnt from the passes themselves."""

import bisect
import math
from dataclasses import dataclass

_EXACT_ROWS = 32
_YOUNG_SAMPLES = 4
_UNKNOWN_GROWTH = 0.15


@dataclass
class _Point:
    shape: float
    samples: int
    seen_at: int


def _bucket(rows: int) -> int:
    """Keeps the four leading bits of a large count."""
    spare = rows.bit_length() - 4
    return rows if rows <= _EXACT_ROWS else rows >> spare << spare


class CostCurve:
    """Seconds as a function of rows: a level that follows load quickly, times a slow shape.

    So sizes measured at different moments can still be compared. A size that is not seen in
    `memory` observations is forgotten, so one that once looked dear gets another chance.
    """

    def __init__(self, memory: int = 200) -> None:
        self._memory = memory
        self._level = 1.0
        self._points: dict[int, _Point] = {}
        self._sizes: list[int] = []
        self._observations = 0

    def __bool__(self) -> bool:
        return bool(self._sizes)

    def observe(self, rows: int, seconds: float) -> None:
        size = _bucket(rows)
        seconds = max(seconds, 1e-7) * size / rows
        self._observations += 1
        point = self._points.get(size)
        if point is None:
            self._points[size] = _Point(
                self._plausible(size, seconds / self._level), 1, self._observations
            )
            bisect.insort(self._sizes, size)
        else:
            surprise = min(2.0, max(0.5, seconds / (self._level * point.shape)))
            point.samples += 1
            point.seen_at = self._observations
            # Noise only ever adds time, so of a size's first few samples the quickest is best.
            young = point.samples <= _YOUNG_SAMPLES and surprise < 1
            shape_share = 0.8 if young else max(0.05, 0.5 / point.samples)
            point.shape *= surprise**shape_share
            self._level *= surprise ** (0.5 * (1 - shape_share))
        for stale in self._sizes[1:-1]:
            if self._observations - self._points[stale].seen_at > self._memory:
                self._sizes.remove(stale)
                del self._points[stale]

    def _plausible(self, size: int, shape: float) -> float:
        """Bounds a size's first sample: more rows never cost less, nor more than in parts."""
        at = bisect.bisect(self._sizes, size)
        if at < len(self._sizes):
            shape = min(shape, self._points[self._sizes[at]].shape)
        if at > 0:
            lower = self._sizes[at - 1]
            floor = self._points[lower].shape
            shape = min(max(shape, floor), 1.25 * floor * size / lower)
        return shape

    def estimate(self, rows: int) -> float:
        """The seconds for `rows`, and never more than for a larger size.

        A size that once looked dear by chance would otherwise be avoided, and so stay dear.
        """
        larger = self._sizes[bisect.bisect(self._sizes, rows) :]
        ceiling = min((self._points[size].shape for size in larger), default=math.inf)
        return min(self._interpolate(rows), self._level * ceiling)

    def _interpolate(self, rows: int) -> float:
        """Between known sizes: as the smaller, or the larger pro rata."""
        size = _bucket(rows)
        if size in self._points:
            return self._level * self._points[size].shape * rows / size
        at = bisect.bisect(self._sizes, rows)
        if at == len(self._sizes):
            largest = self._sizes[-1]
            growth = 1.0 if largest >= _EXACT_ROWS else _UNKNOWN_GROWTH
            return float(self._level * self._points[largest].shape * (rows / largest) ** growth)
        upper = self._points[self._sizes[at]].shape
        if at == 0:
            return self._level * upper
        lower = self._points[self._sizes[at - 1]].shape
        return self._level * max(lower, upper * rows / self._sizes[at])
