"""Multiplicative weekday and yearly seasonality."""

import numpy as np

from plants.arrays import Bools, Floats, Ints
from plants.jit import kernel, to_unsigned
from qcontrol.readers.sales.history import SalesHistory
from qcontrol.readers.sales.periods import get_weekdays

_WEEKDAY_WINDOW_WEEKS = 52
_CLOSURE_WINDOW_WEEKS = 4
_MIN_FACTOR = 0.05


def sum_ranges(values: Floats, starts: Ints, stops: Ints) -> Floats:
    """Sum each row over the half-open column ranges from `starts` to `stops`."""
    sums, prefix_sums = np.empty((len(values), len(starts))), np.zeros(values.shape[1] + 1)
    _fill_range_sums(np.ascontiguousarray(values), starts, stops, prefix_sums, sums)
    return sums


@kernel
def _fill_range_sums(
    values: Floats, starts: Ints, stops: Ints, prefix_sums: Floats, sums: Floats
) -> None:
    # Several times faster than np.cumsum, which would dominate the time of a forecast.
    for row in range(len(values)):
        total = 0.0
        for period in range(values.shape[1]):
            total += values[row, period]
            prefix_sums[period + 1] = total
        for index in range(len(starts)):
            start, stop = to_unsigned(starts[index]), to_unsigned(stops[index])
            sums[row, index] = prefix_sums[stop] - prefix_sums[start]


def _sum_windows(values: Floats, width: int) -> Floats:
    """Return centred moving sums of `width` periods. At either end the window shifts inward."""
    period_count = values.shape[1]
    starts = np.clip(np.arange(period_count) - width // 2, 0, max(period_count - width, 0))
    return sum_ranges(values, starts, np.minimum(starts + width, period_count))


def estimate_weekday_factors(history: SalesHistory, demand: Floats, is_observed: Bools) -> Floats:
    """Return each item's factors for Monday to Sunday, with 0 for a closed weekday.

    An item's factors are shrunk towards the pooled factors of all items, and those towards 1.
    """
    recent = slice(-7 * _WEEKDAY_WINDOW_WEEKS, None)
    weekday, is_closed = get_weekdays(history.dates)[recent], history.is_closed[recent]
    demand, is_observed = demand[:, recent], is_observed[:, recent]
    indicators = (weekday[:, np.newaxis] == np.arange(7)).astype(np.float64)
    counts = is_observed @ indicators
    mean = demand.sum(axis=1, keepdims=True) / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    relative_demand = demand / np.maximum(mean, 1e-300)
    item_factors = relative_demand @ indicators / np.maximum(counts, 1)
    degrees_of_freedom = (counts.sum(axis=1) - (counts > 0).sum(axis=1))[:, np.newaxis]
    variance = _estimate_daily_variance(
        relative_demand, is_observed * item_factors[:, weekday], degrees_of_freedom
    )
    # A single week gives no estimate of the variance.
    precision = counts / variance * (mean > 0) * (degrees_of_freedom >= 5)
    pooled_precision = precision.sum(axis=0)
    pooled_factors = (item_factors * precision).sum(axis=0) / np.maximum(pooled_precision, 1e-300)
    prior = _shrink_james_stein(pooled_factors, pooled_precision, np.ones(7))
    factors = _shrink_james_stein(item_factors, precision, prior)
    is_closed_weekday = [
        day in weekday and is_closed[weekday == day][-_CLOSURE_WINDOW_WEEKS:].mean() > 0.7
        for day in range(7)
    ]
    return np.asarray(np.where(is_closed_weekday, 0, np.maximum(factors, _MIN_FACTOR)))


def _estimate_daily_variance(demand: Floats, factors: Floats, degrees_of_freedom: Floats) -> Floats:
    """Return the residual variance about a moving weekly level, which excludes level shifts."""
    leverage = factors / np.maximum(_sum_windows(factors, 7), 1e-9)
    residuals = demand - leverage * _sum_windows(demand, 7)
    square_sum = (residuals**2).sum(axis=1, keepdims=True)
    parameter_count = leverage.sum(axis=1, keepdims=True)  # the effective number of levels
    residual_degrees_of_freedom = np.maximum(degrees_of_freedom + 1 - parameter_count, 0)
    return np.asarray((square_sum + 1) / (residual_degrees_of_freedom + 1))


def _shrink_james_stein(estimate: Floats, precision: Floats, prior: Floats) -> Floats:
    """Shrink `estimate` towards `prior`, by a positive-part James-Stein estimator."""
    chi_square = ((estimate - prior) ** 2 * precision).sum(axis=-1, keepdims=True)
    degrees_of_freedom = (precision > 0).sum(axis=-1, keepdims=True)
    weight = np.maximum(1 - (degrees_of_freedom + 2) / np.maximum(chi_square, 1e-300), 0)
    return np.asarray(prior + weight * (estimate - prior) * (precision > 0))


def find_item_groupings(history: SalesHistory) -> list[Ints]:
    """Return each item's group index under each key column, such as store and product."""
    if len(history.key_names) < 2:
        return []
    groupings = [np.unique(column, return_inverse=True)[1] for column in np.array(history.keys).T]
    return [grouping for grouping in groupings if 0 < grouping.max() < len(grouping) - 1]


def sum_groups(values: Floats, grouping: Ints) -> Floats:
    """Return, for each row, the sum of the rows in its group."""
    sorted_rows = np.argsort(grouping, kind="stable")
    starts = np.flatnonzero(np.diff(grouping[sorted_rows], prepend=-1))
    return np.asarray(np.add.reduceat(values[sorted_rows], starts, axis=0)[grouping])


def estimate_yearly_profiles(
    demand: Floats, exposure: Floats, year_length: int, forecast_length: int, groupings: list[Ints]
) -> list[Floats]:
    """Return profiles of seasonal factors, from the most pooled to the least.

    Each extends `forecast_length` periods beyond the history. After the first year a factor depends
    on earlier years only, so that forecasts of the past are out of sample.
    """
    yearly_exposure = np.maximum(_sum_windows(exposure, year_length), 1e-9)
    trend = exposure * _sum_windows(demand, year_length) / yearly_exposure
    # Down-weight large items, so that the noise of one item does not dominate the pool.
    weight = 1 / np.sqrt(1 + trend.mean(axis=1, keepdims=True))
    demand, trend = demand * weight, trend * weight
    narrow_width, wide_width = max(year_length // 52, 1), max(year_length // 20 * 2 + 1, 1)
    prior_weight = (float(trend.mean()) or 1.0) * narrow_width

    def estimate_index(actual: Floats, expected: Floats, width: int) -> Floats:
        numerator = _sum_windows(actual, width) + prior_weight
        return np.asarray(numerator / (_sum_windows(expected, width) + prior_weight))

    totals = demand.sum(axis=0, keepdims=True), trend.sum(axis=0, keepdims=True)
    pooled_index = estimate_index(*totals, narrow_width)
    indices = [pooled_index, estimate_index(*totals, wide_width)]
    # A smaller pool is too noisy for single periods, so it gives only a smooth correction.
    for grouping in groupings:
        group_totals = sum_groups(demand, grouping), sum_groups(trend * pooled_index, grouping)
        indices.append(pooled_index * estimate_index(*group_totals, wide_width))
    if len(demand) > 1:
        indices.append(pooled_index * estimate_index(demand, trend * pooled_index, wide_width))
    return [_average_earlier_years(index, year_length, forecast_length) for index in indices]


def _average_earlier_years(index: Floats, year_length: int, forecast_length: int) -> Floats:
    period_count = index.shape[1]
    total_length = period_count + forecast_length
    sums, counts = np.zeros((len(index), total_length)), np.zeros(total_length)
    sums[:, :year_length], counts[:year_length] = index[:, :year_length], 1
    for lag in range(year_length, total_length, year_length):
        sums[:, lag : lag + period_count] += index[:, : total_length - lag]
        counts[lag : lag + period_count] += 1
    return np.maximum(sums / counts, _MIN_FACTOR)
