"""Discrete distributions of the demand per period, optionally seasonal."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy import special

from plants.arrays import Floats, Ints
from plants.errors import InputError, require_number
from plants.jit import kernel
from plants.outcomes import Outcomes

MAX_MEAN = 1e12
MIN_MEAN = 1e-12
MAX_VARIATION = 1e6  # the standard deviation over the mean
_TAIL_PROBABILITY = 1e-12
_MAX_VALUES = 40_000  # a wider distribution is tabulated in steps of several units
_GUIDE_SIZE = 1024
_MAX_STRATA = 2**18


class Demand:
    """The distribution of demand in each period. Periods are independent.

    Create one with `poisson`, `negative_binomial`, `geometric`, `gamma`, `lumpy`, `empirical`,
    `seasonal`, `replay` or `from_string`.

    Attributes
    ----------
    values : ndarray
        The support, in increasing order.
    probabilities : ndarray, shape (season_length, values)
        One probability mass function per period of the cycle.
    means, variances : ndarray, shape (season_length,)
    name : str

    Examples
    --------
    >>> round(Demand.poisson(5).mean, 6)
    5.0
    """

    def __init__(self, values: ArrayLike, probabilities: ArrayLike, name: str) -> None:
        self.values: Floats = np.asarray(values, dtype=np.float64)
        if not len(self.values) or not (np.isfinite(self.values) & (self.values >= 0)).all():
            raise InputError(
                "Demand values must be non-empty, finite and non-negative; got "
                f"{np.array2string(self.values, threshold=10)}."
            )
        weights = np.atleast_2d(np.asarray(probabilities, dtype=np.float64))
        self.probabilities: Floats = weights / weights.sum(axis=1, keepdims=True)
        self.means: Floats = self.probabilities @ self.values
        deviations = self.values - self.means[:, np.newaxis]
        self.variances: Floats = (self.probabilities * deviations**2).sum(axis=1)
        self.name = name

    @classmethod
    def poisson(cls, mean: float) -> Self:
        """Create Poisson demand."""
        mean = _require_mean(mean)
        return cls._from_survival(
            lambda k: special.pdtrc(k // 1, mean), mean, mean**0.5, f"Poisson({mean:g})"
        )

    @classmethod
    def negative_binomial(cls, mean: float, sd: float) -> Self:
        """Create negative binomial demand, which is overdispersed relative to Poisson."""
        mean, variance = (
            _require_mean(mean),
            _require_sd(sd, mean) ** 2,
        )
        if np.isclose(variance, mean, rtol=1e-6, atol=0):
            return cls.poisson(mean)
        if variance < mean:
            raise InputError(
                f"The standard deviation of negative binomial `demand` with mean {mean:g} must be "
                f"at least {mean**0.5:.4g}; got {sd:g}. Use gamma for a lower variance."
            )
        size, success_probability = mean**2 / (variance - mean), mean / variance
        name = f"negative binomial(mean {mean:g}, sd {sd:g})"
        return cls._from_survival(
            lambda k: special.betaincc(size, k // 1 + 1, success_probability), mean, sd, name
        )

    @classmethod
    def geometric(cls, mean: float) -> Self:
        """Create geometric demand with support 0, 1, 2, ..."""
        mean = _require_mean(mean)
        failure_probability, sd = mean / (1 + mean), (mean * (1 + mean)) ** 0.5
        return cls._from_survival(
            lambda k: failure_probability ** (k // 1 + 1), mean, sd, f"geometric({mean:g})"
        )

    @classmethod
    def gamma(cls, mean: float, sd: float, unit: float = 1.0) -> Self:
        """Create gamma demand, rounded to the nearest multiple of `unit`."""
        mean, sd = (
            _require_mean(mean),
            _require_sd(sd, mean),
        )
        name = f"gamma(mean {mean:g}, sd {sd:g})"
        if sd < 1e-9 * mean:
            return cls([round(mean / unit) * unit], [1.0], name)
        shape, scale = (mean / sd) ** 2, sd**2 / mean
        return cls._from_survival(
            lambda x: special.gammaincc(shape, x / scale), mean, sd, name, unit
        )

    @classmethod
    def lumpy(cls, chance: float, size: Demand) -> Self:
        """Create intermittent demand: a sample of `size` with probability `chance`, otherwise 0.

        Examples
        --------
        >>> round(Demand.lumpy(0.25, Demand.poisson(8)).mean, 6)
        2.0
        """
        chance = require_number("chance", chance, above=0, at_most=1)
        values, inverse_indices = np.unique(np.append(size.values, 0.0), return_inverse=True)
        weights = [
            np.bincount(inverse_indices, np.append(chance * pmf, 1 - chance))
            for pmf in size.probabilities
        ]
        return cls(values, weights, f"{size.name} in {chance:.0%} of periods")

    @classmethod
    def empirical(cls, samples: ArrayLike) -> Self:
        """Create the empirical distribution of `samples`.

        Examples
        --------
        >>> Demand.empirical([0, 0, 2, 6]).probabilities.tolist()
        [[0.5, 0.25, 0.25]]
        """
        values, counts = np.unique(np.asarray(samples, dtype=np.float64), return_counts=True)
        return cls(values, counts, f"empirical({counts.sum()} periods)")

    @classmethod
    def seasonal(cls, cycle: Sequence[Demand]) -> Self:
        """Create demand that repeats `cycle`, such as the days of a week, from its first entry.

        Examples
        --------
        >>> Demand.seasonal([Demand.poisson(4), Demand.poisson(9)]).means.round(6).tolist()
        [4.0, 9.0]
        """
        if not cycle:
            raise InputError(f"`cycle` must have at least one period; got {cycle!r}.")
        values = np.unique(np.concatenate([demand.values for demand in cycle]))
        weights = np.zeros((sum(demand.season_length for demand in cycle), len(values)))
        row = 0
        for demand in cycle:
            weights[row : row + demand.season_length, values.searchsorted(demand.values)] = (
                demand.probabilities
            )
            row += demand.season_length
        return cls(values, weights, f"a cycle of {len(weights)} periods")

    @classmethod
    def replay(cls, history: ArrayLike) -> Self:
        """Create deterministic demand that repeats `history`, from its first period.

        Examples
        --------
        >>> Demand.replay([3, 0, 8]).means.tolist()
        [3.0, 0.0, 8.0]
        """
        values, inverse_indices = np.unique(
            np.asarray(history, dtype=np.float64), return_inverse=True
        )
        return cls(
            values,
            inverse_indices[:, None] == np.arange(len(values)),
            f"replay({len(inverse_indices)})",
        )

    @classmethod
    def from_string(cls, text: str) -> Self:
        """Parse ``poisson:5``, ``geometric:5``, ``negbin:5,3`` or ``gamma:4,2``.

        Slashes separate the periods of a cycle, as in ``poisson:4/4/4/5/8/9/3``.
        """
        factories: dict[str, tuple[Callable[..., Self], int]] = {
            "poisson": (cls.poisson, 1),
            "geometric": (cls.geometric, 1),
            "negbin": (cls.negative_binomial, 2),
            "gamma": (cls.gamma, 2),
        }
        family, _, argument_text = text.lower().partition(":")
        factory, argument_count = factories.get(family.strip(), (cls.poisson, 0))
        try:
            periods = [
                [float(number) for number in part.split(",")] for part in argument_text.split("/")
            ]
        except ValueError:
            periods = [[0.0] * (argument_count + 1)]
        if any(len(numbers) != argument_count for numbers in periods):
            raise InputError(
                "`demand` must be poisson:MEAN, geometric:MEAN, negbin:MEAN,SD or gamma:MEAN,SD; "
                f"got {text!r}."
            )
        if len(periods) == 1:
            return factory(*periods[0])
        return cls.seasonal(
            [factory(*arguments) if arguments[0] else cls.empirical([0]) for arguments in periods]
        )

    @classmethod
    def _from_survival(
        cls, survival: Callable[[Floats], Any], mean: float, sd: float, name: str, unit: float = 1.0
    ) -> Self:
        """Tabulate a distribution from its survival function, truncating the negligible tails."""
        # In a heavy tail, a much smaller probability carries the same fraction of the mean.
        tail_probability = _TAIL_PROBABILITY * min(1, (mean / sd) ** 2)
        tail_values = mean + sd * 2.0 ** np.arange(2, 40, 0.25)
        high = tail_values[np.argmax(survival(tail_values) <= tail_probability)] // unit + 1
        low = max(0.0, mean - 8 * sd) // unit
        if high - low <= _MAX_VALUES:
            values = np.arange(low, high + 1)
        else:  # a constant relative step resolves both the body and a heavy tail
            values = np.unique(np.append(low, np.geomspace(low + 1, high, _MAX_VALUES).round()))
        boundaries = ((values[:-1] + values[1:]) // 2 + 0.5) * unit
        values, weights = values * unit, -np.diff(survival(boundaries), prepend=1.0, append=0.0)
        return cls(values, np.maximum(weights, 0), name)

    @property
    def season_length(self) -> int:
        """The number of periods in the cycle."""
        return len(self.means)

    @functools.cached_property
    def mean(self) -> float:
        """The mean per period."""
        return float(self.means.mean())

    @functools.cached_property
    def standard_deviation(self) -> float:
        """The root of the mean per-period variance, which excludes seasonal variation."""
        return float(self.variances.mean() ** 0.5)

    @functools.cached_property
    def is_integer(self) -> bool:
        """Whether all demand values are integers."""
        return not (self.values % 1).any()

    def compute_total_pmf(
        self, first_period: int, period_count: int, max_total: float = np.inf
    ) -> Floats:
        """Return the PMF, on 0, 1, 2, ..., of the total integer demand in consecutive periods.

        Totals above `max_total` are omitted.
        """
        is_included = self.values <= max_total
        values, probabilities = (
            self.values[is_included].astype(int),
            self.probabilities[:, is_included],
        )
        pmf = np.ones(1)
        for period in range(first_period, first_period + period_count):
            pmf = np.convolve(pmf, np.bincount(values, probabilities[period % self.season_length]))
            last_total = min(int(pmf.cumsum().searchsorted(1 - _TAIL_PROBABILITY)), max_total)
            pmf = pmf[: int(last_total) + 1]
        return pmf

    def to_outcomes(self, ceiling: float = np.inf) -> Outcomes:
        """Return the demand as a plant's disturbance, with one column per period of the cycle.

        Parameters
        ----------
        ceiling : float, optional
            Values at or above it are replaced by their conditional mean.
        """
        is_below_ceiling = self.values < ceiling
        tail = self.probabilities[:, ~is_below_ceiling]
        tail_means = tail @ self.values[~is_below_ceiling] / np.maximum(tail.sum(axis=1), 1e-300)
        # All phases use the same quantile (comonotonic coupling), so every column is sorted.
        breakpoints = np.unique(np.append(self._cumulative[:, is_below_ceiling], [0.0, 1.0]))
        values = np.column_stack(
            [
                self.values[row.searchsorted(breakpoints[:-1], side="right")]
                for row in self._cumulative
            ]
        )
        merged = np.where(values < ceiling, values, np.maximum(tail_means, ceiling))
        return Outcomes(merged, np.diff(breakpoints))

    def sample(self, rng: np.random.Generator, periods: int, *, stratified: bool = False) -> Floats:
        """Sample consecutive periods. If `stratified`, use stratified sampling in each phase."""
        if stratified:
            return self.invert_stratified(
                draw_stratified_uniforms(rng, periods, self.season_length)
            )
        samples = rng.random(periods)
        _invert_cdf(self._cumulative, self._guide_table, self.values, samples)
        return samples

    def invert_stratified(self, uniforms: Floats) -> Floats:
        """Return the demands for the result of `draw_stratified_uniforms`.

        Each phase's top stratum contributes its conditional mean, so that no heavy tail is missed.
        """
        samples = uniforms.copy()
        _invert_cdf(self._cumulative, self._guide_table, self.values, samples)
        for phase in range(min(self.season_length, len(samples))):
            periods = slice(phase, None, self.season_length)
            tail_mean = self._compute_tail_mean(phase, 1 / len(samples[periods]))
            samples[periods][uniforms[periods].argmax()] = tail_mean
        return samples

    def _compute_tail_mean(self, phase: int, probability: float) -> float:
        """Return the mean of the highest `probability` of the demand, rounded if it is integer."""
        tail = np.minimum(self.probabilities[phase, ::-1].cumsum(), probability)
        mean = float(np.diff(tail, prepend=0) @ self.values[::-1] / tail[-1])
        return round(mean, 0) if self.is_integer else mean

    @functools.cached_property
    def _cumulative(self) -> Floats:
        cumulative = self.probabilities.cumsum(axis=1)
        return np.asarray(cumulative / cumulative[:, -1:])

    @functools.cached_property
    def _guide_table(self) -> Ints:
        uniforms = np.arange(_GUIDE_SIZE + 1) / _GUIDE_SIZE
        start_indices = [row[:-1].searchsorted(uniforms, side="right") for row in self._cumulative]
        return np.array(start_indices, dtype=np.int64)

    def __repr__(self) -> str:
        return f"Demand({self.name})"


def draw_stratified_uniforms(rng: np.random.Generator, periods: int, season_length: int) -> Floats:
    """Return uniform variates, with one in each of the highest equal strata of each phase."""
    samples = rng.random(periods)
    for phase in range(min(season_length, periods)):
        uniforms = samples[phase::season_length]
        count = len(uniforms)
        indices = rng.choice(count, min(count, _MAX_STRATA), replace=False)
        tail = 1 - (np.arange(len(indices)) + 1 - uniforms[indices]) / count
        uniforms *= 1 - len(indices) / count
        uniforms[indices] = tail
    return samples


def _require_mean(mean: float) -> float:
    return require_number("The `demand` mean", mean, at_least=MIN_MEAN, at_most=MAX_MEAN)


def _require_sd(sd: float, mean: float) -> float:
    max_sd = min(MAX_VARIATION * mean, MAX_MEAN)
    return require_number("The `demand` standard deviation", sd, at_least=0, at_most=max_sd)


@kernel
def _invert_cdf(cumulative: Floats, guide_table: Ints, values: Floats, uniforms: Floats) -> None:
    """Replace each uniform variate by its quantile (inverse transform with a guide table)."""
    phase = 0
    for period in range(len(uniforms)):
        index = guide_table[phase, int(uniforms[period] * _GUIDE_SIZE)]
        while cumulative[phase, index] <= uniforms[period] and index < len(values) - 1:
            index += 1
        uniforms[period] = values[index]
        phase = phase + 1 if phase + 1 < len(cumulative) else 0
