"""The projected inventory level: the expected stock when a new order arrives, less its demand.

That demand is the mean over the review period that the order covers. One number summarizes the
stock and the pipeline. Unlike the inventory position, it accounts for lost sales and outdating
during the lead time. Saved files and table columns call it "surplus".
"""

import math

import numpy as np

from plants.arrays import Floats
from plants.inventory.dynamics import (
    AGE_CLASS_COUNT,
    HAS_BACKORDERS,
    IS_LIFO,
    IS_PERISHABLE,
    LEAD_TIME,
    ON_HAND,
    PHASE,
    REVIEW_PERIOD,
    compute_inventory_position,
)
from plants.jit import inlined, kernel, to_unsigned

# The columns of a workspace. From EXPECTED_STOCK on, there is one for each age.
PROJECTED_INVENTORY, _CYCLE_PHASE, _VARIANCE, _ARRIVAL_VARIANCE, EXPECTED_STOCK = range(5)
_MAX_Z_SCORE, _KNOTS_PER_SD = 6, 32


def _tabulate_loss_moments() -> Floats:
    """Tabulate the mean and variance of max(z - Z, 0), for a standard normal Z, piecewise linearly.

    Row n holds the two intercepts and the two slopes between knots n and n + 1.
    """
    max_knot = _MAX_Z_SCORE * _KNOTS_PER_SD
    z_scores = np.arange(-max_knot, max_knot + 2) / _KNOTS_PER_SD
    cdf = np.array([math.erfc(-z_score / math.sqrt(2)) / 2 for z_score in z_scores])
    density = np.exp(-z_scores * z_scores / 2) / math.sqrt(2 * math.pi)
    mean = z_scores * cdf + density
    variance = (z_scores * z_scores + 1) * cdf + z_scores * density - mean**2
    moments = np.column_stack([mean, variance])
    slopes = np.diff(moments, axis=0)
    return np.hstack([moments[:-1] - slopes * np.arange(len(slopes))[:, np.newaxis], slopes])


_LOSS_MOMENTS = _tabulate_loss_moments()


@inlined
def _compute_residual_moments(stock: float, demand: float, variance: float) -> tuple[float, float]:
    """Return the mean and variance of max(stock - D, 0), for a normal D with mean `demand`."""
    excess, sd = stock - demand, math.sqrt(variance)
    if abs(excess) >= _MAX_Z_SCORE * sd:
        return max(excess, 0.0), variance if excess > 0 else 0.0
    # In this form, the division and the square root execute concurrently.
    knot = excess * (_KNOTS_PER_SD / variance) * sd + _MAX_Z_SCORE * _KNOTS_PER_SD
    segment = _LOSS_MOMENTS[np.uint64(knot)]
    mean = sd * (segment[0] + knot * segment[2])
    residual_variance = variance * (segment[1] + knot * segment[3])
    # A normal variable can be negative, but demand never adds stock.
    if mean <= stock:
        return mean, residual_variance
    return stock, residual_variance * (stock / mean) ** 2


def compute_projected_inventory(
    terms: Floats, states: Floats, means: Floats, variances: Floats
) -> tuple[Floats, Floats]:
    """Return each state's projected inventory, and its stock variance at the order's arrival."""
    workspace = np.empty((len(states), EXPECTED_STOCK + int(terms[AGE_CLASS_COUNT])))
    project_inventory(terms, states, *np.atleast_2d(means, variances), workspace)
    return workspace[:, PROJECTED_INVENTORY].copy(), workspace[:, _ARRIVAL_VARIANCE]


@kernel
def project_inventory(
    terms: Floats, states: Floats, means: Floats, variances: Floats, workspace: Floats
) -> None:
    """Write the projected inventory of each row of `states` to the same row of `workspace`.

    `means` and `variances` are cycles indexed by a state's phase, in one row for all states or one
    for each. The periods are sequential, so the rows are interleaved for instruction-level
    parallelism.
    """
    lead_time, age_count = int(terms[LEAD_TIME]), int(terms[AGE_CLASS_COUNT])
    horizon, cycle_length = lead_time + int(terms[REVIEW_PERIOD]), means.shape[1]
    is_perishable, has_backorders = terms[IS_PERISHABLE] != 0, terms[HAS_BACKORDERS] != 0
    for row in range(len(states)):
        workspace[row, PROJECTED_INVENTORY] = compute_inventory_position(terms, states[row])
        workspace[row, _VARIANCE] = 0.0
        phase = int(states[row, PHASE]) % cycle_length if cycle_length > 1 else 0
        workspace[row, _CYCLE_PHASE] = phase
        for age in range(age_count):
            workspace[row, EXPECTED_STOCK + age] = max(states[row, ON_HAND + age], 0.0)
    for period in range(horizon):
        is_before_arrival = period < lead_time
        for row in range(len(states)):
            values, demand_row = workspace[row], to_unsigned(row if len(means) > 1 else 0)
            phase = 0
            if cycle_length > 1:
                phase = int(values[_CYCLE_PHASE])
                values[_CYCLE_PHASE] = phase + 1 if phase + 1 < cycle_length else 0
            demand = means[demand_row, phase]
            variance = variances[demand_row, phase] + values[_VARIANCE]
            due = (
                states[row, to_unsigned(age_count + 1 + period)] if period < lead_time - 1 else 0.0
            )
            if period == lead_time:
                values[_ARRIVAL_VARIANCE] = values[_VARIANCE]
            sold = expired = 0.0
            if is_perishable and period < horizon - 1:
                stock = values[EXPECTED_STOCK:]
                sold, expired, values[_VARIANCE] = _issue_and_age(terms, stock, demand, variance)
                values[EXPECTED_STOCK + age_count - 1] = due
            elif is_before_arrival and not has_backorders:
                on_hand = values[EXPECTED_STOCK]
                residual, values[_VARIANCE] = _compute_residual_moments(on_hand, demand, variance)
                sold, values[EXPECTED_STOCK] = on_hand - residual, residual + due
            if is_before_arrival and has_backorders:
                values[_VARIANCE] = variance
            depletion = sold if is_before_arrival and not has_backorders else demand
            values[PROJECTED_INVENTORY] -= expired + depletion


@kernel
def _issue_and_age(
    terms: Floats, stock: Floats, demand: float, variance: float
) -> tuple[float, float, float]:
    """Issue and age the expected `stock`. Return sales, outdating and the variance of the rest."""
    age_count = int(terms[AGE_CLASS_COUNT])
    cumulative_stock = remaining = remaining_variance = 0.0
    for issue_index in range(age_count):
        age = age_count - 1 - issue_index if terms[IS_LIFO] else issue_index
        if stock[age] > 0:
            cumulative_stock += stock[age]
            residual, remaining_variance = _compute_residual_moments(
                cumulative_stock, demand, variance
            )
            stock[age], remaining = residual - remaining, residual
    expired = stock[0]
    for age in range(age_count - 1):
        stock[age] = stock[age + 1]
    unexpired = remaining - expired
    ending_variance = remaining_variance * (unexpired / remaining) ** 2 if remaining > 0 else 0.0
    return cumulative_stock - remaining, expired, ending_variance
