"""The discretizer: a mapping between continuous observations and state indices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from plants.arrays import Floats, require_floats
from plants.base import Axis
from plants.errors import InputError, require_integer
from qcontrol.discretizer.lookup import build_layout, locate_rows

MAX_BUCKETS_PER_AXIS = 10_000_000
DEFAULT_BUCKET_COUNT = 9
# Gymnasium marks an unbounded axis with the float32 maximum, or half of it.
_UNBOUNDED = float(np.finfo(np.float32).max) / 4


@dataclass(frozen=True)
class SavedGrid:
    """The schema of a saved discretizer. Its field names are the saved keys."""

    names: list[str]
    edges: list[list[float]]


class Discretizer:
    """A rectilinear grid of buckets over any number of axes.

    A bucket includes its lower edge and excludes its upper edge. A value outside an axis's range
    is clipped to the nearest bucket. The bucket indices are then combined into one state index in
    row-major order (last axis fastest).

    Parameters
    ----------
    edges : sequence of array_like
        The strictly increasing edges of each axis, including both outer bounds.
    names : sequence of str, optional

    Attributes
    ----------
    shape : tuple of int
        The number of buckets on each axis.
    size : int
        The number of states.
    clips : ndarray, shape (axes, 2)
        The number of values that `index` has clipped below and above each axis.
    layout : ndarray
        The packed grid that the compiled `locate_state` reads.

    Examples
    --------
    >>> Discretizer([[0, 1, 10], [-1, 0, 1]], names=["level", "rate"])
    Discretizer(level: 2 buckets on [0, 10]; rate: 2 buckets on [-1, 1])
    """

    def __init__(self, edges: Sequence[ArrayLike], names: Sequence[str] | None = None) -> None:
        self.names = _require_axis_names(names, len(edges))
        self.edges = tuple(map(_require_edges, self.names, edges, strict=False))
        self.shape = tuple(len(axis_edges) - 1 for axis_edges in self.edges)
        self.size = math.prod(self.shape)
        if self.size >= 2**63:
            raise InputError(
                "The grid is too large: it must have fewer than 2**63 states; got about "
                f"1e{math.log10(self.size):.0f}. Use fewer axes or buckets."
            )
        self.clips = np.zeros((len(self.edges), 2), dtype=np.int64)
        self.layout = build_layout(self.edges)

    @classmethod
    def uniform(
        cls, low: ArrayLike, high: ArrayLike, bins: ArrayLike, names: Sequence[str] | None = None
    ) -> Self:
        """Create buckets of equal width.

        Parameters
        ----------
        low, high, bins : array_like
            One value per axis, or one for all.
        names : sequence of str, optional

        Examples
        --------
        >>> Discretizer.uniform(0, 1, 4).edges[0].tolist()
        [0.0, 0.25, 0.5, 0.75, 1.0]
        """
        axes = _broadcast_per_axis(names, low, high, bins)
        return cls([_compute_uniform_edges(*axis) for axis in axes], names)

    @classmethod
    def logarithmic(
        cls,
        smallest: ArrayLike,
        largest: ArrayLike,
        bins: ArrayLike,
        names: Sequence[str] | None = None,
    ) -> Self:
        """Create geometrically spaced buckets, symmetric about zero.

        Parameters
        ----------
        smallest : array_like
            The magnitude of the nonzero edges nearest to zero. Zero is a bucket centre if `bins` is
            odd, and an edge if it is even.
        largest : array_like
            The magnitude of the outer bounds.
        bins : array_like
        names : sequence of str, optional

        Examples
        --------
        >>> Discretizer.logarithmic(0.01, 1, 5).edges[0].round(6).tolist()
        [-1.0, -0.1, -0.01, 0.01, 0.1, 1.0]
        """
        axes = _broadcast_per_axis(names, smallest, largest, bins)
        return cls([_compute_logarithmic_edges(*axis) for axis in axes], names)

    @classmethod
    def quantile(cls, data: ArrayLike, bins: ArrayLike, names: Sequence[str] | None = None) -> Self:
        """Create equal-frequency buckets from `data`.

        A value that is frequent enough to fill a bucket gets one, and the other buckets divide the
        remaining samples. There are never more buckets than distinct values.

        Parameters
        ----------
        data : array_like, shape (samples,) or (samples, axes)
            The columns of a DataFrame are the default `names`.
        bins : array_like
        names : sequence of str, optional

        Examples
        --------
        >>> Discretizer.quantile([0, 1, 2, 10, 100], 2).edges[0].tolist()
        [0.0, 2.0, 100.0]
        """
        if names is None and hasattr(data, "columns"):
            names = [str(column) for column in data.columns]
        samples = require_floats("data", data)
        if samples.size == 0 or not np.isfinite(samples).all():
            raise InputError(
                f"`data` must be non-empty and finite; got {samples.size} values, of which "
                f"{np.count_nonzero(~np.isfinite(samples))} are NaN or infinite. Drop those rows."
            )
        columns = samples.reshape(len(samples), -1).T
        edges = [
            _compute_quantile_edges(columns[column], _require_bucket_count(name, count))
            for name, column, count in _broadcast_per_axis(names, np.arange(len(columns)), bins)
        ]
        return cls(edges, names)

    @classmethod
    def over(cls, axes: Sequence[Axis], bins: ArrayLike = DEFAULT_BUCKET_COUNT) -> Self:
        """Create a uniform grid from a plant's observation axes.

        Parameters
        ----------
        axes : sequence of plants.Axis
        bins : array_like, default 9
            The bucket count of each continuous axis. An integer axis has one bucket per value.

        Examples
        --------
        >>> Discretizer.over([Axis("stock", 0, 3, whole=True), Axis("level", 0, 1)]).shape
        (4, 9)
        """
        names = [axis.name for axis in axes]
        edges = [
            _compute_uniform_edges(name, axis.low - 0.5, axis.high + 0.5, axis.high - axis.low + 1)
            if axis.whole
            else _compute_uniform_edges(name, axis.low, axis.high, count)
            for name, axis, count in _broadcast_per_axis(names, np.array(axes, dtype=object), bins)
        ]
        return cls(edges, names)

    def index(self, values: Any) -> Any:
        """Return the state index of one observation, or of each observation in an array.

        Parameters
        ----------
        values : array_like, shape (axes,) or (..., axes)
            A grid with one axis also accepts a scalar or a flat sequence. A mapping or a DataFrame
            whose keys include the axis names is read by name.

        Returns
        -------
        int or ndarray of int

        Examples
        --------
        >>> grid = Discretizer.uniform(low=[-1, -5], high=[1, 5], bins=[9, 7])
        >>> grid.index([0.3, 99.0])
        41
        >>> grid.clips.tolist()
        [[0, 0], [0, 1]]
        """
        points = require_floats("An observation", self.order_by_axis_name(values))
        axis_count = len(self.shape)
        if axis_count == 1 and points.shape[-1:] != (1,):
            points = points[..., np.newaxis]
        if points.shape[-1:] != (axis_count,):
            raise InputError(
                f"An observation must have {axis_count} values ({', '.join(self.names)}); got "
                f"shape {points.shape}."
            )
        rows = np.ascontiguousarray(points.reshape(-1, axis_count))
        states = np.empty(len(rows), dtype=np.int64)
        locate_rows(self.layout, rows, states, self.clips)
        if len(states) and states.min() < 0:
            row, axis = np.argwhere(np.isnan(rows))[0]
            raise InputError(f"Observation {row} is NaN on axis {self.names[axis]!r}.")
        return int(states[0]) if points.ndim == 1 else states.reshape(points.shape[:-1])

    def order_by_axis_name(self, values: Any) -> Any:
        """Stack a mapping or a DataFrame in axis order. Return any other input unchanged."""
        if hasattr(values, "keys") and set(values.keys()) >= set(self.names):
            return np.stack([values[name] for name in self.names], axis=-1)
        return values

    def bounds(self, state: ArrayLike | None = None) -> tuple[Floats, Floats]:
        """Return the lower and upper edges, shape (..., axes), of `state` or of all states.

        Examples
        --------
        >>> Discretizer.uniform(0, 1, 4).bounds(1)
        (array([0.25]), array([0.5]))
        """
        states = np.arange(self.size) if state is None else np.asarray(state)
        if states.dtype.kind not in "iu" or ((states < 0) | (states >= self.size)).any():
            raise InputError(
                f"`state` must be an integer from 0 to {self.size - 1}; got "
                f"{np.array2string(states, threshold=10)}."
            )
        # Flatten first: np.unravel_index in NumPy 2.4 is wrong for a long column vector.
        flat_indices = np.unravel_index(states.ravel(), self.shape)
        bucket_indices = (indices.reshape(states.shape) for indices in flat_indices)
        buckets = list(zip(self.edges, bucket_indices, strict=True))
        return (
            np.stack([edges[indices] for edges, indices in buckets], axis=-1),
            np.stack([edges[indices + 1] for edges, indices in buckets], axis=-1),
        )

    def centres(self, state: ArrayLike | None = None) -> Floats:
        """Return the bucket centres, shape (..., axes), of `state` or of all states.

        Examples
        --------
        >>> Discretizer.uniform(0, 1, 2).centres().tolist()
        [[0.25], [0.75]]
        """
        low, high = self.bounds(state)
        return (low + high) / 2

    def to_saved(self) -> SavedGrid:
        """Convert the grid to its saved schema."""
        return SavedGrid(list(self.names), [axis_edges.tolist() for axis_edges in self.edges])

    @classmethod
    def from_saved(cls, saved: SavedGrid) -> Self:
        """Create a grid from its saved schema."""
        return cls(saved.edges, saved.names)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Discretizer) and self.to_saved() == other.to_saved()

    def __repr__(self) -> str:
        axes = (
            f"{name}: {len(edges) - 1} buckets on [{edges[0]:g}, {edges[-1]:g}]"
            for name, edges in zip(self.names, self.edges, strict=True)
        )
        return f"Discretizer({'; '.join(axes)})"


def _require_axis_names(names: Sequence[str] | None, count: int) -> tuple[str, ...]:
    if count == 0:
        raise InputError("A grid must have at least one axis; got 0.")
    if names is None:
        return tuple(f"x{axis}" for axis in range(count))
    if isinstance(names, str) or len(names) != count:
        raise InputError(f"`names` must be a list of {count} names, one per axis; got {names!r}.")
    return tuple(names)


def _broadcast_per_axis(names: Sequence[str] | None, *settings: ArrayLike) -> list[tuple[Any, ...]]:
    """Pair each axis's name with its value of each setting."""
    try:
        columns = np.broadcast_arrays(*(np.atleast_1d(setting) for setting in settings))
    except ValueError:
        lengths = " and ".join(str(np.size(setting)) for setting in settings)
        raise InputError(
            "Each argument must have one value per axis, or one for all axes; got lengths "
            f"{lengths}."
        ) from None
    return list(zip(_require_axis_names(names, len(columns[0])), *columns, strict=True))


def _require_bucket_count(name: str, bins: float) -> int:
    return require_integer(
        f"`bins` of axis {name!r}", bins, at_least=1, at_most=MAX_BUCKETS_PER_AXIS
    )


def _compute_uniform_edges(name: str, low: float, high: float, bins: float) -> Floats:
    low, high = _require_edges(name, [low, high])
    edges = np.linspace(low, high, _require_bucket_count(name, bins) + 1)
    # An edge computed as 0.30000000000000004 would put 0.3 in the lower bucket.
    magnitude = max(abs(low), abs(high))
    rounded = edges.round(min(10 - math.ceil(math.log10(magnitude)), 22))
    return np.where(
        (rounded < edges) & (edges - rounded < 4 * np.spacing(magnitude)), rounded, edges
    )


def _compute_quantile_edges(samples: Floats, bins: int) -> Floats:
    values, counts = np.unique(samples, return_counts=True)
    if len(values) == 1:
        return np.array([values[0] - 0.5, values[0] + 0.5])
    if counts.max() * bins < len(samples):
        return np.unique(np.quantile(samples, np.linspace(0, 1, bins + 1)))
    # The target count per bucket, after each of the most frequent values gets its own bucket.
    top_counts = np.sort(counts)[::-1][:bins]
    target_counts = (len(samples) - top_counts.cumsum() + top_counts) / (
        bins - np.arange(len(top_counts))
    )
    weights = np.minimum(counts, target_counts.min())
    bucket_indices = (weights.cumsum() - weights / 2) * bins // weights.sum()
    bucket_starts = np.flatnonzero(np.diff(bucket_indices)) + 1
    return np.unique(
        [values[0], *(values[bucket_starts - 1] + values[bucket_starts]) / 2, values[-1]]
    )


def _compute_logarithmic_edges(name: str, smallest: float, largest: float, bins: float) -> Floats:
    _require_edges(name, [0, smallest, largest])
    count = _require_bucket_count(name, bins)
    positive_edges = np.geomspace(largest, smallest, (count + 1) // 2)[::-1]
    return np.concatenate([-positive_edges[::-1], [] if count % 2 else [0.0], positive_edges])


def _require_edges(name: str, values: ArrayLike) -> Floats:
    edges = require_floats(f"The edges of axis {name!r}", values).copy()
    if edges.ndim != 1 or len(edges) < 2 or np.isnan(edges[1:-1]).any():
        raise InputError(
            f"Axis {name!r} must have a list of at least two edges, none of them NaN; got "
            f"{np.array2string(edges, threshold=10)}."
        )
    if not (np.abs(edges) < _UNBOUNDED).all():
        raise InputError(
            f"Axis {name!r} is unbounded ({edges[0]:g} to {edges[-1]:g}). Specify a finite nominal "
            "range; values outside it are clipped."
        )
    if not (np.diff(edges) > 0).all():
        raise InputError(
            f"The bounds and edges of axis {name!r} must be strictly increasing; got "
            f"{np.array2string(edges, threshold=10)}."
        )
    edges.flags.writeable = False
    return edges
