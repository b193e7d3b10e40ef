"""Discrete distributions of disturbances and initial states."""

import numpy as np
from numpy.typing import ArrayLike

from plants.arrays import Floats, Ints, require_rows
from plants.errors import InputError
from plants.jit import kernel


class Outcomes:
    """A discrete distribution over finitely many values, sampled by inverse transform.

    Parameters
    ----------
    values : array_like, shape (outcomes,) or (outcomes, width)
        Sort them by their effect, if they have an order, so that stratified sampling is effective.
    probabilities : array_like, optional
        Uniform by default.

    Examples
    --------
    >>> wind = Outcomes([-1, 0, 1], [0.25, 0.5, 0.25])
    >>> wind(np.random.default_rng(0), 4).shape
    (4, 1)
    """

    def __init__(self, values: ArrayLike, probabilities: ArrayLike | None = None) -> None:
        self.values = require_rows("values", values, len(np.asarray(values)))
        count = len(self.values)
        self.probabilities: Floats = np.asarray(
            np.full(count, 1 / count) if probabilities is None else probabilities, dtype=np.float64
        )
        if (
            self.probabilities.shape != (count,)
            or (self.probabilities < 0).any()
            or not np.isclose(self.probabilities.sum(), 1)
        ):
            raise InputError(
                f"`probabilities` must be {count} non-negative numbers that sum to 1; "
                f"got {np.array2string(self.probabilities, threshold=10)}."
            )

    def __call__(self, rng: np.random.Generator, count: int) -> Floats:
        """Sample `count` rows of `values`."""
        return self.values.take(self.sample_indices(rng, count), axis=0)

    def sample_indices(self, rng: np.random.Generator, count: int) -> Ints:
        """Sample `count` row indices."""
        indices = np.zeros(count, dtype=np.int64)
        if len(self.values) > 1:
            cumulative = self.probabilities.cumsum()
            _search_sorted(cumulative / cumulative[-1], rng.random(count), indices)
        return indices


@kernel
def _search_sorted(edges: Floats, values: Floats, indices: Ints) -> None:
    # Branchless binary search: several times faster than np.searchsorted on random values.
    for value_index in range(len(values)):
        first, length = np.uint64(0), np.uint64(len(edges))
        while length > 1:
            half = length >> np.uint64(1)
            first += half * np.uint64(edges[first + half - np.uint64(1)] <= values[value_index])
            length -= half
        indices[value_index] = first
