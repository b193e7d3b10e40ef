"""Forecast combination, with weights fitted by regularized non-negative least squares.

Each component is an exponentially smoothed level, with one half-life, times one seasonal profile.
The target is the total demand over the horizon: the lead time plus the review period.
"""

import numpy as np
lazy from scipy import optimize

from plants.arrays import Floats, Ints
from plants.jit import kernel
from qcontrol.forecasting.seasonality import sum_groups, sum_ranges

_PRIOR_WEIGHTS = (0.05, 0.15, 0.4, 0.4)  # from the shortest half-life to the longest
_LUMPY_PRIOR_WEIGHTS = (0.0, 0.0, 0.3, 0.7)  # a short half-life would only repeat the last sale
_PRIOR_STRENGTH = 3.0  # in forecasts that are one standard deviation apart
_MIN_VARIANCE_PERIODS = 8
_MIN_POOL_SIZE = 20
_MAX_FITTED_ITEMS = 2000
# The type of component that fits an item significantly better than its pool's combination.
NO_DOMINANT_COMPONENT, _SHORT_HALF_LIFE, _LONG_HALF_LIFE, _OTHER_PROFILE = range(4)
_LIKELIHOOD_RATIO_THRESHOLD = 10  # twice the log ratio: about three standard errors


class ForecastCombination:
    """Component forecasts, from rolling origins: each period from `first_period` to the present.

    Attributes
    ----------
    levels : list of ndarray, shape (items, evaluated periods + 1)
        Each component's level at each origin.
    profile_indices : ndarray of int
        Each component's seasonal profile. Profile 0 is constant.
    """

    def __init__(
        self,
        demand: Floats,
        exposure: Floats,
        first_period: int,
        horizon: int,
        forecast_length: int,
        half_lives: tuple[float, ...],
        yearly_profiles: list[Floats],
        groupings: list[Ints],
    ) -> None:
        item_count, period_count = demand.shape
        self.horizon, self.forecast_length = horizon, forecast_length
        self.evaluation_length = period_count - first_period
        profiles = np.ones((1, period_count + forecast_length)), *yearly_profiles
        self.profiles = [profile[:, first_period:] for profile in profiles]
        self.actual_totals = self._sum_horizons(demand[:, first_period:])
        self.demand, self.exposure = demand[:, first_period:], exposure[:, first_period:]
        levels: list[Floats] = []
        profile_indices: list[int] = []
        for profile_index, profile in enumerate(profiles):
            seasonal_exposure, first_component = exposure * profile[:, :period_count], len(levels)
            for index in range(len(half_lives)) if profile_index < 2 else (1, 3):
                levels.append(np.empty((item_count, self.evaluation_length + 1)))
                decay = 0.5 ** (1 / half_lives[index])
                _smooth_exponentially(demand, seasonal_exposure, decay, levels[-1])
            if profile_index == min(len(yearly_profiles), 1) and item_count >= 5:
                # An item's long-term level, scaled by the recent change of its group.
                short_level, long_level = levels[first_component], levels[-1]
                for grouping in (np.zeros(item_count, dtype=np.int64), *groupings):
                    group_level = np.maximum(sum_groups(long_level, grouping), 1e-300)
                    levels.append(long_level * sum_groups(short_level, grouping) / group_level)
            profile_indices += [profile_index] * (len(levels) - first_component)
        self.levels, self.profile_indices = levels, np.array(profile_indices)
        self.is_launched = np.logical_or.accumulate(demand > 0, axis=1)[:, first_period - 1 : -1]

    def _sum_horizons(self, values: Floats) -> Floats:
        """Sum over the horizon from each evaluated period, truncated at the end of the history."""
        starts = np.arange(self.evaluation_length)
        return sum_ranges(values, starts, np.minimum(starts + self.horizon, self.evaluation_length))

    def _get_profile(self, profile_index: int, rows: Ints) -> Floats:
        profile = self.profiles[profile_index]
        return profile if len(profile) == 1 else profile[rows]

    def _sum_seasonal_exposure(self, profile_index: int, rows: Ints) -> Floats:
        """Return the factors that convert a level to a forecast of `actual_totals`."""
        profile = self._get_profile(profile_index, rows)[:, : self.evaluation_length]
        return self._sum_horizons(self.exposure[rows] * profile)

    def fit_weights(self, rows: Ints, *, is_lumpy: bool) -> Floats:
        """Return the non-negative component weights that best fit the items in `rows`."""
        prior = np.zeros(len(self.levels))
        # A large pool's seasonality is assumed to recur, even before a second year confirms it.
        default_profile = len(self.profiles) > 1 and len(rows) >= _MIN_POOL_SIZE
        components = np.flatnonzero(self.profile_indices == default_profile)[: len(_PRIOR_WEIGHTS)]
        prior[components] = _LUMPY_PRIOR_WEIGHTS if is_lumpy else _PRIOR_WEIGHTS
        if self.evaluation_length < 2:
            return prior
        rows = rows[:: len(rows) // _MAX_FITTED_ITEMS + 1]
        exposures = [
            self._sum_seasonal_exposure(index, rows) for index in range(len(self.profiles))
        ]
        forecasts = np.empty((len(self.levels), len(rows), self.evaluation_length))
        for forecast, level, index in zip(
            forecasts, self.levels, self.profile_indices, strict=True
        ):
            np.multiply(level[rows, :-1], exposures[index], out=forecast)
        prior_forecast, is_launched = np.tensordot(prior, forecasts, 1), self.is_launched[rows]
        # Costs are linear in the error, not quadratic, so large items must not dominate the fit.
        item_means = prior_forecast.mean(axis=1, keepdims=True)
        scale = is_launched / np.sqrt(prior_forecast + item_means / 2 + 1e-300)
        forecasts *= scale
        design = forecasts.reshape(len(forecasts), -1)
        target = (self.actual_totals[rows] * scale).ravel()
        if is_launched.sum() < 2 * self.horizon or not design.any():
            return prior
        # Errors are correlated across overlapping horizons and across items.
        residuals = target - (prior_forecast * scale).ravel()
        variance = (residuals @ residuals + 1e-9 * (target @ target)) / is_launched.sum()
        penalty = _PRIOR_STRENGTH * self.horizon * variance * len(rows) ** 0.5
        ones = np.ones(len(prior))
        gram = design @ design.T + penalty * (np.diag(ones) + 100 * np.outer(ones, ones))
        moments = design @ target + penalty * (prior + 100 * ones)
        cholesky = np.linalg.cholesky(gram + 1e-12 * gram.max() * np.diag(ones))
        weights: Floats = optimize.nnls(cholesky.T, np.linalg.solve(cholesky, moments))[0]
        # Only a large pool can show a common bias, so a small pool's weights sum to 1.
        return weights if len(rows) >= _MIN_POOL_SIZE else weights / (weights.sum() or 1)

    def combine_components(self, weights: Floats, rows: Ints) -> tuple[Floats, Floats, Floats]:
        """Return the forecasts of each evaluated period, of `actual_totals` and of the future."""
        fitted, fitted_totals = np.zeros((2, len(rows), self.evaluation_length))
        future = np.zeros((len(rows), self.forecast_length))
        for profile_index in np.unique(self.profile_indices[weights > 0]):
            level = np.zeros((len(rows), self.evaluation_length + 1))
            for index in np.flatnonzero((weights > 0) & (self.profile_indices == profile_index)):
                level += weights[index] * self.levels[index][rows]
            profile = self._get_profile(profile_index, rows)
            fitted += level[:, :-1] * profile[:, : self.evaluation_length]
            fitted_totals += level[:, :-1] * self._sum_seasonal_exposure(profile_index, rows)
            future += level[:, -1:] * profile[:, self.evaluation_length :]
        return fitted * self.exposure[rows], fitted_totals, future

    def select_dominant_components(self, rows: Ints, fitted: Floats) -> Ints:
        """Return each item's type of component that beats `fitted` in a likelihood ratio test."""
        demand, exposure = self.demand[rows], (self.exposure * self.is_launched)[rows]
        errors = np.empty((len(self.levels), len(rows)))
        for sums, level, index in zip(errors, self.levels, self.profile_indices, strict=True):
            _sum_squared_errors(demand, exposure, level, self.profiles[index], rows, sums)
        pooled_errors = ((demand - fitted) ** 2 * (exposure > 0)).sum(axis=1)
        # A noise-free series has only rounding error.
        tolerance = 1e-6 * (demand**2).sum(axis=1) + 1e-300
        ratio = (pooled_errors + tolerance) / (errors.min(axis=0) + tolerance)
        component_types = np.where(self.profile_indices > 0, _OTHER_PROFILE, _SHORT_HALF_LIFE)
        component_types[2 : len(_PRIOR_WEIGHTS)] = _LONG_HALF_LIFE
        is_significant = (exposure > 0).sum(axis=1) * np.log(ratio) > _LIKELIHOOD_RATIO_THRESHOLD
        best_types = component_types[errors.argmin(axis=0)]
        return np.where(is_significant, best_types, NO_DOMINANT_COMPONENT)

    def estimate_error_model(
        self, rows: Ints, fitted: Floats, fitted_totals: Floats
    ) -> tuple[Floats, float]:
        """Return each item's dispersion, and the correlation between the errors of two periods."""
        demand, is_observed = self.demand[rows], self.exposure[rows] > 0
        is_included = self.is_launched[rows] & is_observed
        ages = np.arange(self.evaluation_length)[::-1]
        weights = is_included * 0.5 ** (ages / max(self.evaluation_length / 2, 20))
        squared_errors, count = (demand - fitted) ** 2, weights.sum(axis=1)
        level = (demand * weights).sum(axis=1) / np.maximum(count, 1e-9)
        unit_variance = (compute_unit_variance(fitted) * weights).sum(axis=1)
        unit_variance = np.maximum(unit_variance, compute_unit_variance(level) * count / 2)
        raw_dispersion = (squared_errors * weights).sum(axis=1) / np.maximum(unit_variance, 1e-300)
        # Shrink towards the pool's median dispersion or, in a small pool, towards Poisson variance.
        is_reliable = (unit_variance > 0) & (count >= _MIN_VARIANCE_PERIODS)
        prior = 1 / np.sqrt(1 + level)
        prior_weight = _MIN_VARIANCE_PERIODS / np.maximum(count, _MIN_VARIANCE_PERIODS)
        # Both priors assume unit sales, so a mean sale below 1 replaces the unit.
        sale_counts = np.count_nonzero(demand, axis=1)
        mean_sale = demand.sum(axis=1) / np.maximum(sale_counts, 1)
        unit = np.where(sale_counts, np.minimum(mean_sale, 1), 1)
        if is_reliable.sum() >= _MIN_POOL_SIZE:
            prior, prior_weight = np.median((raw_dispersion / unit)[is_reliable]), 6
        dispersion = (raw_dispersion * count + prior * unit * prior_weight) / (count + prior_weight)
        is_included &= raw_dispersion[:, np.newaxis] > 1e-12
        if not is_included.any():
            return dispersion, 0.0

        # The squared error of a total, less those of its periods, estimates their covariances.
        variances = self._sum_horizons(squared_errors * is_included)
        scale = is_included / np.sqrt(variances.mean(axis=1, keepdims=True) + 1e-300)
        pair_counts = np.maximum(self._sum_horizons(is_observed.astype(float)) - 1, 0)
        max_covariance = (variances * pair_counts * scale).sum()
        covariance = (((self.actual_totals[rows] - fitted_totals) ** 2 - variances) * scale).sum()
        return dispersion, covariance / max_covariance if max_covariance > 0 else 0.0


def compute_unit_variance(mean: Floats | float) -> Floats:
    """Return the variance at a dispersion of 1: Poisson for a small mean, then mean ** 1.5."""
    return np.asarray(mean * np.sqrt(1 + mean))


@kernel
def _smooth_exponentially(demand: Floats, exposure: Floats, decay: float, levels: Floats) -> None:
    """Fill `levels` with the smoothed demand per unit of exposure, for the last periods."""
    first_period = demand.shape[1] - levels.shape[1]
    for item in range(len(demand)):
        demand_sum = exposure_sum = 0.0
        for period in range(demand.shape[1]):
            if exposure[item, period] > 0:
                demand_sum = decay * demand_sum + demand[item, period]
                exposure_sum = decay * exposure_sum + exposure[item, period]
            if period >= first_period:
                level = demand_sum / exposure_sum if exposure_sum > 0 else 0.0
                levels[item, period - first_period] = level


@kernel
def _sum_squared_errors(
    demand: Floats, exposure: Floats, levels: Floats, profile: Floats, rows: Ints, sums: Floats
) -> None:
    """Sum each item's squared one-step errors. `rows` indexes `levels` and `profile` only."""
    for index, row in enumerate(rows):
        total, factors = 0.0, profile[min(row, len(profile) - 1)]
        for period in range(demand.shape[1]):
            period_exposure = exposure[index, period]
            error = demand[index, period] - levels[row, period] * factors[period] * period_exposure
            total += (period_exposure > 0) * error**2
        sums[index] = total
