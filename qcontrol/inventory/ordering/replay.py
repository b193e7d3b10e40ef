"""Simulate many items on their historical demand, each under its own rule."""

import numpy as np

from plants.arrays import Floats, Ints
from plants.inventory.dynamics import simulate_period
from plants.jit import kernel
from qcontrol.inventory.ordering.policy_assignment import ItemGroup
from qcontrol.inventory.policies.baseline_search import FILL_RATE_PENALTY, MAX_SEARCH_ITERATIONS
from qcontrol.inventory.policies.order_rules import NO_SHIFTS, apply_rule
from qcontrol.inventory.policies.performance import (
    COST,
    DEMAND,
    METRIC_COUNT,
    UNMET,
    accumulate_metrics,
)

_LEVEL_COUNT = 256  # distinct levels up to the mean demand over the lead time and review period


def build_base_stock_rules(levels: Floats) -> Floats:
    """Return a row of `Rule.parameters` for each base-stock level."""
    unbounded = np.full_like(levels, np.inf)
    return np.column_stack([unbounded, levels, unbounded])


def replay_demands(terms: Floats, rules: Floats, states: Floats, demands: Floats) -> Floats:
    """Advance each item's state in place through its `demands`, up to a NaN. Return its totals."""
    totals = np.zeros((len(states), METRIC_COUNT))
    _replay_items(terms, rules, states, np.ascontiguousarray(demands), totals)
    return totals


def optimize_fixed_levels(group: ItemGroup, demands: Floats) -> Floats:
    """Return each item's best constant base-stock level on its observed `demands`."""
    is_missing, horizon = np.isnan(demands), group.terms.lead_time + group.terms.review
    demands = np.take_along_axis(demands, np.argsort(is_missing, axis=1, kind="stable"), axis=1)
    observed_counts = np.maximum((~is_missing).sum(axis=1), 1)
    warm_up = np.take_along_axis(
        demands, np.arange(horizon) % observed_counts[:, np.newaxis], axis=1
    )
    horizon_means = np.nansum(demands, axis=1) / observed_counts * horizon
    is_fractional = (demands > np.floor(demands)).any(axis=1)
    integer_units = np.maximum(1, horizon_means // _LEVEL_COUNT)
    units = np.where(is_fractional, horizon_means / _LEVEL_COUNT, integer_units)

    def compute_costs(rows: Ints, unit_counts: Floats) -> Floats:
        terms, rules = group.item_terms[rows], build_base_stock_rules(unit_counts * units[rows])
        states = np.zeros((len(rows), group.terms.state_size))
        replay_demands(terms, rules, states, warm_up[rows])
        totals = replay_demands(terms, rules, states, demands[rows])
        shortfall = (group.fill_rate or -1) - (1 - totals[:, UNMET] / totals[:, DEMAND])
        return np.where(shortfall > 0, FILL_RATE_PENALTY * (1 + shortfall), totals[:, COST])

    # The pattern search of `minimize_unimodal`, vectorized over items.
    levels, active_rows = (horizon_means / units).round(), np.flatnonzero(horizon_means)
    steps, best_costs = np.maximum(levels // 2, 1), np.zeros(len(demands))
    best_costs[active_rows] = compute_costs(active_rows, levels[active_rows])
    for _ in range(MAX_SEARCH_ITERATIONS):
        stalled_rows = active_rows
        for _direction in range(2):
            costs = compute_costs(stalled_rows, levels[stalled_rows] + steps[stalled_rows])
            is_lower = costs < best_costs[stalled_rows]
            improved_rows, stalled_rows = stalled_rows[is_lower], stalled_rows[~is_lower]
            levels[improved_rows] += steps[improved_rows]
            best_costs[improved_rows] = costs[is_lower]
            steps[stalled_rows] *= -1
        steps[stalled_rows] = np.trunc(steps[stalled_rows] / 2)
        if not len(active_rows := active_rows[steps[active_rows] != 0]):
            break
    return np.asarray(levels * units)


@kernel
def _replay_items(
    terms: Floats, rules: Floats, states: Floats, demands: Floats, totals: Floats
) -> None:
    for item in range(len(states)):
        item_terms, rule, state = terms[item], rules[item], states[item]
        for demand in demands[item]:
            if np.isnan(demand):
                break
            order = apply_rule(item_terms, rule, NO_SHIFTS, state)
            outcome = simulate_period(item_terms, state, order, demand)
            accumulate_metrics(totals[item], order, demand, outcome)
