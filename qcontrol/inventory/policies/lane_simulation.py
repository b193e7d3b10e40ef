"""Simulate a non-perishable item on segments of a demand sequence, with a segment in each lane.

The pipeline is a ring buffer, so a period takes constant time. `simulate_period` sees only its
oldest order, as at a lead time of 2, and so has constant trip counts.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from plants.arrays import Floats, Ints
from plants.inventory.dynamics import (
    AGE_CLASS_COUNT,
    CYCLE_LENGTH,
    INVENTORY_PARAMETER_COUNT,
    IS_PERISHABLE,
    LEAD_TIME,
    ON_HAND,
    PHASE,
    REVIEW_PERIOD,
    round_order,
    simulate_period,
)
from plants.jit import inlined, kernel, to_unsigned
from plants.lanes import LANE_COUNT, allocate_lanes, copy_to_stack, map_lanes
from qcontrol.discretizer.lookup import find_bucket, get_edges
from qcontrol.inventory.policies.order_rules import (
    RULE_SIZE,
    compute_order_up_to_quantity,
    compute_rule_quantity,
)
from qcontrol.inventory.policies.performance import METRIC_COUNT, accumulate_metrics
from qcontrol.inventory.policies.projection import (
    EXPECTED_STOCK,
    PROJECTED_INVENTORY,
    project_inventory,
)

# The fields of a lane. The metrics and the ring buffer follow them.
_ARRIVING, _ON_ORDER, _POSITION, _QUANTITY, _FIELD_COUNT = range(ON_HAND + 1, ON_HAND + 6)
_IDLE_CACHE_SIZE = 256
_PIPELINE = _FIELD_COUNT + METRIC_COUNT


def simulate_rule_lanes(
    terms: Floats, demands: Floats, warm_up: int, lane_count: int, rule: Floats, shifts: Floats
) -> Floats:
    """Return the totals of each lane of `demands`, shape (periods, LANE_COUNT), under a rule."""
    return _run_lanes(_fill_rule_quantities, (rule, shifts), terms, demands, warm_up, lane_count)


def simulate_projection_lanes(
    terms: Floats,
    demands: Floats,
    warm_up: int,
    lane_count: int,
    threshold: float,
    levels: Floats,
    layout: Floats,
    means: Floats,
    variances: Floats,
) -> Floats:
    """Return the totals of each lane under a table over the projected inventory level."""
    upper_edges = np.append(get_edges(layout, 1)[1:-1], np.inf)
    triggers = np.minimum(levels.reshape(-1, len(upper_edges)) - threshold, upper_edges).max(axis=1)
    # The projected inventory is at least the position less the mean demand over the horizon. So
    # above this position nothing is ordered, and the projection is skipped.
    periods = np.arange(len(triggers))[:, np.newaxis] + np.arange(
        terms[LEAD_TIME] + terms[REVIEW_PERIOD], dtype=int
    )
    max_positions = triggers + means.take(periods, mode="wrap").sum(axis=1)
    states = np.zeros((LANE_COUNT, ON_HAND + max(int(terms[LEAD_TIME]), 1)))
    # A cache of the positions at which nothing is ordered if the pipeline is empty.
    idle_positions = np.full((len(triggers), _IDLE_CACHE_SIZE), np.nan)
    buffers = (
        idle_positions,
        states,
        np.empty((LANE_COUNT, EXPECTED_STOCK + 1)),
        np.empty(LANE_COUNT, np.int64),
    )
    policy = (
        float(threshold),
        levels,
        layout,
        max_positions,
        means[None],
        variances[None],
        *buffers,
    )
    return _run_lanes(_fill_projection_quantities, policy, terms, demands, warm_up, lane_count)


def _run_lanes(
    fill_quantities: Callable[..., None],
    policy: tuple[Any, ...],
    terms: Floats,
    demands: Floats,
    warm_up: int,
    lane_count: int,
) -> Floats:
    lanes = allocate_lanes(_PIPELINE + max(int(terms[LEAD_TIME]) - 1, 1))
    _build_kernel(fill_quantities)(policy, terms, demands, warm_up, lane_count, lanes)
    return lanes[_FIELD_COUNT:_PIPELINE, :lane_count].T


@functools.cache
def _build_kernel(fill_quantities: Callable[..., None]) -> Callable[..., None]:
    @kernel
    def simulate_lanes(
        policy: tuple[Any, ...],
        terms: Floats,
        demands: Floats,
        warm_up: int,
        lane_count: int,
        lanes: Floats,
    ) -> None:
        step_terms = copy_to_stack(terms, INVENTORY_PARAMETER_COUNT)
        step_terms[LEAD_TIME], step_terms[AGE_CLASS_COUNT], step_terms[IS_PERISHABLE] = 2, 1, 0
        totals, pipeline = lanes[_FIELD_COUNT:_PIPELINE], lanes[_PIPELINE:]
        shared = step_terms, terms[LEAD_TIME]
        phase = slot = next_review = 0
        for period in range(len(demands)):
            if period == warm_up:
                for metric in range(METRIC_COUNT):
                    for lane in range(LANE_COUNT):
                        totals[metric, lane] = 0.0
            if period == next_review:
                fill_quantities(policy, terms, phase, slot, lane_count, lanes)
                next_review += int(terms[REVIEW_PERIOD])
            inputs = lanes, totals, pipeline[slot], demands[period]
            map_lanes(_step_lane, lane_count, shared, inputs, (pipeline[slot],))
            slot = slot + 1 if slot + 1 < len(pipeline) else 0
            phase = phase + 1 if phase + 1 < terms[CYCLE_LENGTH] else 0

    return simulate_lanes


@inlined
def _step_lane(
    terms: Floats,
    lead_time: float,
    lane: Floats,
    totals: Floats,
    oldest_order: float,
    demand: float,
) -> float:
    """Order the lane's quantity, simulate one period and return the order."""
    order = round_order(terms, lane[_QUANTITY], lane[_POSITION])
    state = copy_to_stack(lane, _ON_ORDER)
    state[ON_HAND] += order if lead_time == 0 else 0.0
    arriving = oldest_order if lead_time > 1 else order
    state[_ARRIVING] = arriving if lead_time > 0 else 0.0
    accumulate_metrics(totals, order, demand, simulate_period(terms, state, order, demand))
    on_order = lane[_ON_ORDER] + (order - arriving)
    lane[ON_HAND], lane[_ON_ORDER] = state[ON_HAND], on_order
    lane[_POSITION], lane[_QUANTITY] = state[ON_HAND] + on_order, 0.0
    return order


@inlined
def _fill_rule_quantities(
    policy: tuple[Floats, Floats],
    terms: Floats,
    phase: int,
    slot: int,
    lane_count: int,
    lanes: Floats,
) -> None:
    rule, shifts = policy
    shared = copy_to_stack(rule, RULE_SIZE), shifts[phase % len(shifts) if phase else 0]
    map_lanes(compute_rule_quantity, lane_count, shared, (lanes[_POSITION],), (lanes[_QUANTITY],))


@kernel
def _fill_projection_quantities(
    policy: tuple[float, Floats, Floats, Floats, Floats, Floats, Floats, Floats, Floats, Ints],
    terms: Floats,
    phase: int,
    slot: int,
    lane_count: int,
    lanes: Floats,
) -> None:
    threshold, levels, layout, max_positions, means, variances = policy[:6]
    idle_positions, states, workspace, selected = policy[6:]
    count, pipeline_length = 0, states.shape[1] - _ARRIVING
    for lane in range(lane_count):
        selected[to_unsigned(count)] = lane
        position, on_order = (
            lanes[_POSITION, to_unsigned(lane)],
            lanes[_ON_ORDER, to_unsigned(lane)],
        )
        is_idle = (on_order == 0) & (position == idle_positions[phase, _hash_position(position)])
        count += (position <= max_positions[phase]) & (not is_idle)
    for row in range(count):
        state, column = states[row], to_unsigned(selected[row])
        state[PHASE], state[ON_HAND] = phase, lanes[ON_HAND, column]
        for due in range(pipeline_length):
            entry = slot + due - pipeline_length * (slot + due >= pipeline_length)
            state[to_unsigned(_ARRIVING + due)] = lanes[to_unsigned(_PIPELINE + entry), column]
    project_inventory(terms, states[:count], means, variances, workspace)
    for row in range(count):
        projected = workspace[row, PROJECTED_INVENTORY]
        level = levels[phase * int(layout[1, 0]) + find_bucket(layout, 1, projected)]
        column, quantity = selected[row], compute_order_up_to_quantity(level, threshold, projected)
        lanes[_QUANTITY, column] = quantity
        if quantity == 0 and lanes[_ON_ORDER, column] == 0:
            idle_positions[phase, _hash_position(lanes[_POSITION, column])] = lanes[
                _POSITION, column
            ]


@inlined
def _hash_position(position: float) -> int:
    return int(position) & (_IDLE_CACHE_SIZE - 1)
