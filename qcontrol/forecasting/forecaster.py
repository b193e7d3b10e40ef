"""Forecast the mean and variance of each item's demand from a sales history."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from plants.arrays import Bools, Floats, Ints
from qcontrol.forecasting.censoring import cap_spikes, compute_row_means, estimate_demand
from qcontrol.forecasting.combination import (
    NO_DOMINANT_COMPONENT,
    ForecastCombination,
    compute_unit_variance,
)
from qcontrol.forecasting.seasonality import (
    estimate_weekday_factors,
    estimate_yearly_profiles,
    find_item_groupings,
)
from qcontrol.readers.sales.history import SalesHistory
from qcontrol.readers.sales.periods import PERIODS_PER_YEAR, Period, get_weekdays

_HALF_LIVES: dict[Period, tuple[float, ...]] = {
    "day": (3, 10, 35, 180),
    "week": (1.5, 4, 12, 50),
    "month": (1, 2.5, 6, 24),
    "period": (2, 6, 20, 100),
}
_EVALUATION_LENGTHS = {"day": 182, "week": 52, "month": 24, "period": 100}
_MAX_YEARS = 4
_MIN_SEGMENT_SIZE = 100  # items for which separate combination weights are fitted
_MAX_SPLIT_DEPTH = 3
_MIN_USABLE_PERIODS, _MIN_SALE_COUNT = 8, 3


@dataclass(frozen=True)
class Forecast:
    """The demand forecast of each item of a history.

    Attributes
    ----------
    means : ndarray, shape (items, forecast_length)
        From the first period after the history.
    dispersion : ndarray, shape (items,)
        The factor on `compute_unit_variance` that gives the error variance of one period.
    error_correlation : ndarray, shape (items,)
        The correlation between the errors of two periods, caused by uncertainty in the level.
    lump_moments : ndarray, shape (items, 2)
        The mean and standard deviation of a sale for an item with lumpy demand, otherwise 0.
    is_integer : ndarray of bool
        All sales are integers.
    usable_period_counts : ndarray of int
        The number of periods in which demand was observed.
    historical_means : ndarray
        The mean demand over those periods.
    has_insufficient_data : ndarray of bool
    has_capped_spike : ndarray of bool
    seasonal_weight : float
        The mean fraction of the combination weight on components with yearly seasonality.
    """

    means: Floats
    dispersion: Floats
    error_correlation: Floats
    lump_moments: Floats
    is_integer: Bools
    usable_period_counts: Ints
    historical_means: Floats
    has_insufficient_data: Bools
    has_capped_spike: Bools
    seasonal_weight: float

    def compute_variance(self, rows: Ints | int, means: Floats, horizon: int) -> Floats:
        """Return the variance of the total error over `horizon` periods, divided by `horizon`."""
        period_variance = self.dispersion[rows] * compute_unit_variance(means)
        return np.asarray(period_variance * (1 + (horizon - 1) * self.error_correlation[rows]))


def forecast_demand(history: SalesHistory, horizon: int, forecast_length: int) -> Forecast:
    """Forecast `forecast_length` periods, minimizing the error of the total over `horizon`."""
    demand = estimate_demand(history)
    historical_means, usable_counts = compute_row_means(demand), (~np.isnan(demand)).sum(axis=1)
    year_length = PERIODS_PER_YEAR[history.period]
    demand, has_capped_spike = cap_spikes(demand[:, -_MAX_YEARS * (year_length or 500) :])
    is_observed = ~np.isnan(demand)
    demand = np.where(is_observed, demand, 0)
    period_count = demand.shape[1]
    weekday_factors = np.ones((1, period_count + forecast_length))
    if history.period == "day":
        days = get_weekdays(
            history.dates[-period_count] + np.arange(period_count + forecast_length)
        )
        weekday_factors = estimate_weekday_factors(history, demand, is_observed)[:, days]
    exposure = is_observed * np.maximum(weekday_factors[:, :period_count], 0.05)

    lump_moments = _estimate_lump_moments(demand, is_observed)
    pool = _Pool(demand, exposure, lump_moments[:, 0] > 0, find_item_groupings(history))
    means, (dispersion, correlation, seasonal_weights) = _forecast_pool(
        pool, history.period, horizon, forecast_length, _MAX_SPLIT_DEPTH
    )

    # A level estimated from few periods is uncertain, whatever the pool's correlation.
    min_correlation = 1 / np.maximum(usable_counts, 1)
    has_few_sales = (demand > 0).sum(axis=1) < _MIN_SALE_COUNT
    sales = history.sales[:, -period_count:]
    return Forecast(
        means=means * weekday_factors[:, period_count:],
        dispersion=dispersion,
        error_correlation=np.minimum(np.maximum(correlation, min_correlation), 1),
        lump_moments=lump_moments,
        is_integer=np.asarray(~(sales > np.floor(sales)).any(axis=1)),
        usable_period_counts=usable_counts,
        historical_means=historical_means,
        has_insufficient_data=(usable_counts < _MIN_USABLE_PERIODS) | has_few_sales,
        has_capped_spike=has_capped_spike,
        seasonal_weight=float(seasonal_weights.mean()),
    )


class _Pool(NamedTuple):
    """Items that share seasonal profiles and combination weights."""

    demand: Floats
    exposure: Floats
    is_lumpy: Bools
    groupings: list[Ints]

    def select_items(self, rows: Ints) -> _Pool:
        groupings = [np.unique(groups[rows], return_inverse=True)[1] for groups in self.groupings]
        return _Pool(self.demand[rows], self.exposure[rows], self.is_lumpy[rows], groupings)


def _forecast_pool(
    pool: _Pool, period: Period, horizon: int, forecast_length: int, max_depth: int
) -> tuple[Floats, Floats]:
    """Return the means, and three rows: dispersion, error correlation and seasonal weight.

    Pooling reduces the variance of most forecasts. Items that the pooled model fits significantly
    worse than one component are forecast again as a pool of their own, up to `max_depth` times.
    """
    demand, exposure, is_lumpy, groupings = pool
    item_count, period_count = demand.shape
    year_length, profiles = PERIODS_PER_YEAR[period], []
    first_period = max(1, period_count - _EVALUATION_LENGTHS[period])
    if year_length and period_count >= year_length + year_length // 6 + horizon:
        profiles = estimate_yearly_profiles(
            demand, exposure, year_length, forecast_length, groupings
        )
        # A seasonal profile must be evaluated over a full year.
        first_period = max(min(first_period, period_count - year_length), year_length)
    half_lives = _HALF_LIVES[period]
    combination = ForecastCombination(
        demand, exposure, first_period, horizon, forecast_length, half_lives, profiles, groupings
    )
    volume = compute_row_means(np.where(exposure > 0, demand, np.nan)[:, first_period - 1 :])
    means, statistics = np.zeros((item_count, forecast_length)), np.zeros((3, item_count))
    dispersion, correlation, seasonal_weights = statistics
    dominant_types = np.full(item_count, NO_DOMINANT_COMPONENT)
    for rows in _segment_items(volume, is_lumpy):
        weights = combination.fit_weights(rows, is_lumpy=bool(is_lumpy[rows[0]]))
        fitted, totals, means[rows] = combination.combine_components(weights, rows)
        dispersion[rows], correlation[rows] = combination.estimate_error_model(rows, fitted, totals)
        seasonal_weights[rows] = weights[combination.profile_indices > 0].sum() / (
            weights.sum() or 1
        )
        if max_depth and item_count > 1:
            dominant_types[rows] = combination.select_dominant_components(rows, fitted)
    for component_type in np.unique(dominant_types[dominant_types != NO_DOMINANT_COMPONENT]):
        members = np.flatnonzero(dominant_types == component_type)
        for rows in [members] if len(members) < item_count else np.array_split(members, 2):
            means[rows], statistics[:, rows] = _forecast_pool(
                pool.select_items(rows), period, horizon, forecast_length, max_depth - 1
            )
    return means, statistics


def _estimate_lump_moments(demand: Floats, is_observed: Bools) -> Floats:
    """Return the mean and standard deviation of a sale for each lumpy item, and otherwise 0.

    Lumpy demand is intermittent, with sales too uniform in size for a negative binomial.
    """
    sale_counts = (demand > 0).sum(axis=1)
    mean = demand.sum(axis=1) / np.maximum(sale_counts, 1)
    sd = np.sqrt(np.maximum((demand**2).sum(axis=1) / np.maximum(sale_counts, 1) - mean**2, 0))
    is_intermittent = (sale_counts >= 2) & (sale_counts <= 0.6 * is_observed.sum(axis=1))
    is_lumpy = is_intermittent & (mean >= 3) & (sd <= 0.45 * mean)
    return np.asarray(np.column_stack([mean, sd]) * is_lumpy[:, np.newaxis])


def _segment_items(volume: Floats, is_lumpy: Bools) -> list[Ints]:
    """Return the sets of rows that share weights: up to three by volume, and the lumpy items."""
    regular_rows = np.flatnonzero(~is_lumpy)
    sorted_rows = regular_rows[np.argsort(volume[regular_rows], kind="stable")]
    segments = np.array_split(sorted_rows, np.clip(len(regular_rows) // _MIN_SEGMENT_SIZE, 1, 3))
    return [rows for rows in (*segments, np.flatnonzero(is_lumpy)) if len(rows)]
