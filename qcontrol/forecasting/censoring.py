"""Estimate demand from sales: product launches, censoring by stockouts, and outliers."""

import numpy as np
lazy from scipy import special

from plants.arrays import Bools, Floats
from qcontrol.readers.sales.history import SalesHistory

_LAUNCH_SIGNIFICANCE = 0.01
_EM_ITERATIONS = 25
_SPIKE_FACTOR = 3
_MIN_SALES_FOR_SPIKE = 10


def estimate_demand(history: SalesHistory) -> Floats:
    """Estimate demand, shape (items, periods), with NaN where it is unobserved.

    Zeros before an item's first sale are unobserved if so long a run is improbable. In a stockout,
    zero sales are unobserved, and positive sales are replaced by the conditional mean demand.
    """
    demand = np.where(history.is_stockout & ~(history.sales > 0), np.nan, history.sales)
    has_sales = demand > 0
    is_launched = np.logical_or.accumulate(has_sales, axis=1)
    is_observed = ~np.isnan(demand)
    zero_probability = 1 - has_sales.sum(axis=1) / ((is_observed & is_launched).sum(axis=1) + 2)
    leading_zero_counts = (is_observed & ~is_launched).sum(axis=1)
    has_late_launch = zero_probability**leading_zero_counts < _LAUNCH_SIGNIFICANCE
    demand[has_late_launch[:, np.newaxis] & ~is_launched] = np.nan
    is_censored = history.is_stockout & has_sales
    if len(rows := np.flatnonzero(is_censored.any(axis=1))):
        demand[rows] = _impute_censored_demand(demand[rows], is_censored[rows])
    return demand


def _impute_censored_demand(sales: Floats, is_censored: Bools) -> Floats:
    """Fit a right-censored normal distribution to each row by expectation-maximization (EM)."""
    rows, lower_bounds = np.nonzero(is_censored)[0], sales[is_censored]
    counts = (~np.isnan(sales)).sum(axis=1)
    uncensored = np.where(is_censored, 0, np.nan_to_num(sales))
    sums, square_sums = uncensored.sum(axis=1), (uncensored**2).sum(axis=1)
    # The estimate would diverge for a row in which every value is censored.
    upper_bounds = 2 * np.nanmax(sales, axis=1)[rows]
    imputed, imputed_variance = lower_bounds, np.zeros(len(rows))
    for _ in range(_EM_ITERATIONS):
        mean = (sums + np.bincount(rows, imputed)) / counts
        second_moment = (square_sums + np.bincount(rows, imputed**2 + imputed_variance)) / counts
        variance = second_moment - mean**2
        location, sd = mean[rows], np.sqrt(np.maximum(variance, 0.01 * mean**2))[rows]
        z_score = (lower_bounds - 0.5 * (lower_bounds % 1 == 0) - location) / sd
        hazard = np.sqrt(2 / np.pi) / special.erfcx(z_score / np.sqrt(2))
        imputed = np.clip(location + sd * hazard, lower_bounds, upper_bounds)
        imputed_variance = sd**2 * np.maximum(1 + z_score * hazard - hazard**2, 0)
    demand = sales.copy()
    demand[is_censored] = imputed
    return demand


def cap_spikes(demand: Floats) -> tuple[Floats, Bools]:
    """Winsorize isolated outliers. Return the capped demand and which items had one.

    A single bulk order would otherwise dominate both the level and the variance.
    """
    filled = np.nan_to_num(demand)
    sale_counts = np.count_nonzero(filled, axis=1)
    rank = np.minimum(sale_counts // 20 + 2, filled.shape[1])
    upper_quantile = np.sort(filled, axis=1)[np.arange(len(filled)), -rank]
    caps = _SPIKE_FACTOR * (upper_quantile + 1)[:, np.newaxis]
    is_spike = (filled > caps) & (sale_counts >= _MIN_SALES_FOR_SPIKE)[:, np.newaxis]
    padded = np.pad(is_spike, ((0, 0), (1, 1)))
    is_spike &= ~padded[:, :-2] & ~padded[:, 2:]
    return np.where(is_spike, caps, demand), np.count_nonzero(is_spike, axis=1) > 0


def compute_row_means(values: Floats) -> Floats:
    """Return the mean of each row, ignoring NaN. It is zero for a row that is all NaN."""
    return np.asarray(np.nansum(values, axis=1) / np.maximum((~np.isnan(values)).sum(axis=1), 1))
