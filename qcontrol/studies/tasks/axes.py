"""The axes that a study discretizes, and the bucket edges for each spacing."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from plants.arrays import Floats
from plants.base import Axis

SPACINGS = ("uniform", "log", "quantile")
_RESOLUTION_FRACTION = 0.02


@dataclass(frozen=True)
class SweptAxis:
    """The range of an observed axis.

    Attributes
    ----------
    name : str
    low, high : float
    center : float
        Logarithmic buckets widen away from it, and the clipping range is scaled about it.
    resolution : float
        The distance from `center` to the nearest logarithmic edge. With 0, buckets are uniform.
    is_integer : bool
        Edges lie halfway between integers.
    """

    name: str
    low: float
    high: float
    center: float
    resolution: float
    is_integer: bool = False

    @classmethod
    def from_axis(cls, axis: Axis) -> Self:
        """Center `axis` on zero if that is inside; else on its start if integer, or its middle."""
        low, high = axis.low - axis.whole / 2, axis.high + axis.whole / 2
        center = 0.0 if axis.low < 0 < axis.high else low if axis.whole else (low + high) / 2
        resolution = max(_RESOLUTION_FRACTION * max(high - center, center - low), axis.whole)
        return cls(axis.name, low, high, center, resolution, axis.whole)

    @property
    def bounds(self) -> tuple[float, float]:
        """The clipping range."""
        return self.low, self.high

    def limit_bins(self, bins: int) -> int:
        """Return `bins`, limited to the number of values of an integer axis."""
        return min(bins, round(self.high - self.low)) if self.is_integer else bins

    def scale_bounds(self, factor: float) -> Self:
        """Return the axis with its clipping range multiplied by `factor`."""
        low, high = (self.center + factor * (bound - self.center) for bound in self.bounds)
        if self.is_integer:
            low = max(low // 1 + 0.5, self.low)
            high = min(max(high // 1 + 0.5, low + 1), self.high)
        return replace(self, low=low, high=high)

    def compute_uniform_edges(self, bins: int) -> Floats:
        """Return the edges of buckets of equal width."""
        return self._normalize_edges(np.linspace(self.low, self.high, self.limit_bins(bins) + 1))

    def compute_logarithmic_edges(self, bins: int) -> Floats:
        """Return the edges of buckets that widen by a constant factor away from `center`."""
        bins = self.limit_bins(bins)

        def compute_offsets(radius: float, count: int) -> Floats:
            return np.geomspace(radius, min(self.resolution, radius / 2), count)[::-1]

        if self.center <= self.low:
            offsets = np.append(0, compute_offsets(self.high - self.low, bins))
            return self._normalize_edges(self.low + offsets)
        if self.center >= self.high or not self.resolution:
            return self.compute_uniform_edges(bins)
        below, above = (
            compute_offsets(abs(bound - self.center), (bins + 1) // 2) for bound in self.bounds
        )
        offsets = np.concatenate([-below, [] if bins % 2 else [0], above])
        return self._normalize_edges(self.center + offsets)

    def compute_quantile_edges(self, bins: int, edges: Floats, visits: Floats) -> Floats:
        """Return the edges of equal-frequency buckets, from a histogram of `visits` on `edges`."""
        cumulative_visits = np.append(0, np.cumsum(visits + 1e-6 * visits.sum() / len(visits)))
        first, last = np.interp(self.bounds, edges, cumulative_visits)
        levels = np.linspace(first, last, self.limit_bins(bins) + 1)
        return self._normalize_edges(np.interp(levels, cumulative_visits, edges))

    def _normalize_edges(self, edges: Floats) -> Floats:
        interior = np.sort(edges)[1:-1]
        interior = np.floor(interior + 1e-9) + 0.5 if self.is_integer else interior
        return np.unique(np.clip(np.append(interior, self.bounds), *self.bounds))
