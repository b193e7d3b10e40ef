"""Simulate an ordering policy on a sequence of demands."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from plants.arrays import Floats
from plants.inventory.demand import Demand, draw_stratified_uniforms
from plants.inventory.dynamics import (
    CYCLE_LENGTH,
    PHASE,
    InventoryParameters,
    compute_inventory_position,
    is_review_period,
    round_order,
    simulate_period,
)
from plants.jit import kernel
from plants.lanes import LANE_COUNT, allocate_lanes
from qcontrol.discretizer.lookup import find_bucket, locate_state
from qcontrol.inventory.policies.lane_simulation import (
    simulate_projection_lanes,
    simulate_rule_lanes,
)
from qcontrol.inventory.policies.order_rules import apply_rule, compute_order_up_to_quantity
from qcontrol.inventory.policies.performance import (
    MAX_BATCHES,
    METRIC_COUNT,
    Performance,
    accumulate_metrics,
)
from qcontrol.inventory.policies.projection import (
    EXPECTED_STOCK,
    PROJECTED_INVENTORY,
    project_inventory,
)

RULE, STATE_TABLE, POSITION_TABLE, PROJECTION_TABLE = range(4)
MAX_TRACED_PERIODS = 30_000  # a traced period has up to 800 values
_MAX_CACHED_PERIODS = 400_000
_LANE_MULTIPLE = 4  # the width of an AVX2 vector
_MIN_SEGMENT_TO_WARM_UP_RATIO = 2
_MAX_LANES = 8
_MIN_LANE_TO_WARM_UP_RATIO = 10
_EMPTY_MATRIX = np.zeros((0, 0))


class PolicyArrays(NamedTuple):
    """A policy as the simulation kernels read it.

    ==================  =========================  ===================================
    kind                parameters                 table
    ==================  =========================  ===================================
    RULE                reorder point, level, cap  a shift for each period of a cycle
    PROJECTION_TABLE    order threshold            order-up-to levels
    other tables        unused                     order quantities
    ==================  =========================  ===================================
    """

    kind: int
    parameters: Floats
    table: Floats
    layout: Floats = _EMPTY_MATRIX
    means: Floats = np.zeros(1)
    variances: Floats = np.zeros(1)


class Policy(Protocol):
    """A policy that can be simulated."""

    def to_arrays(self) -> PolicyArrays:
        """Return the policy as the simulator reads it."""


class Simulator:
    """Simulates policies on one sequence of demands (common random numbers).

    Parameters
    ----------
    terms : plants.InventoryParameters
    demands : array_like
    season_length : int, default 1
        The number of periods in the demand's cycle.
    warm_up : int, default 0
        The number of initial periods that are excluded from the metrics.
    order_cycle : float, optional
        The typical number of periods between orders. If given, a long run is split into segments
        that are simulated in lanes, each after its own warm-up.
    """

    def __init__(
        self,
        terms: InventoryParameters,
        demands: ArrayLike,
        season_length: int = 1,
        warm_up: int = 0,
        order_cycle: float | None = None,
    ) -> None:
        self.terms = terms
        self.demands = np.require(demands, np.float64, ["C", "W"])
        # A tuple cannot alias the state, so the compiled loop keeps the terms in registers.
        self._terms_tuple: Any = tuple(terms.to_vector(season_length).tolist())
        self._season_length, self._warm_up, self._order_cycle = season_length, warm_up, order_cycle

    @classmethod
    def from_distribution(
        cls, demand: Demand, terms: InventoryParameters, period_count: int, seed: int, stream: int
    ) -> Simulator:
        """Sample the demands. Each `stream` of a `seed` is independent of the others."""
        warm_up = 5 * (terms.lead_time + terms.review + terms.age_class_count)
        uniforms = _draw_uniforms(seed, stream, period_count, demand.season_length)
        # Under a binding order limit, the stock forgets its start too slowly for short segments.
        has_slack = terms.largest_order >= (demand.mean + demand.standard_deviation) * terms.review
        order_cycle = terms.compute_order_cycle(demand.mean) if has_slack else None
        demands = demand.invert_stratified(uniforms)
        # The warm-up repeats the first cycles, so that every stratum is scored exactly once.
        warm_up += -warm_up % demand.season_length
        cycle_count = max(min(warm_up, period_count) // demand.season_length, 1)
        demands = np.append(
            np.resize(demands[: cycle_count * demand.season_length], warm_up), demands
        )
        return cls(terms, demands, demand.season_length, warm_up, order_cycle)

    def replace_terms(self, terms: InventoryParameters) -> Simulator:
        """Return a simulator with the same demands and other `terms`."""
        return Simulator(terms, self.demands, self._season_length, self._warm_up, self._order_cycle)

    def truncate_demands(self, factor: int) -> Simulator:
        """Return a simulator of the first 1 / `factor` of the demands, and at least 1,000."""
        period_count = self._warm_up + max((len(self.demands) - self._warm_up) // factor, 1000)
        demands = self.demands[:period_count]
        return Simulator(self.terms, demands, self._season_length, self._warm_up, self._order_cycle)

    def trace_policy(self, policy: Policy) -> Floats:
        """Return the state and the order of each period after the warm-up."""
        trace = np.empty((len(self.demands) - self._warm_up, self.terms.state_size + 1))
        self.simulate_policy(policy, trace=trace)
        return trace

    def simulate_policy(
        self, policy: Policy, start: ArrayLike | None = None, trace: Floats = _EMPTY_MATRIX
    ) -> Performance:
        """Simulate `policy` from the state `start`, by default with no stock.

        Each row of `trace` receives the state and the order of one period after the warm-up.
        """
        arrays = policy.to_arrays()
        if start is None and not len(trace) and self._segments is not None:
            return Performance(self._simulate_segments(arrays, *self._segments))
        state = np.zeros(self.terms.state_size) if start is None else np.array(start, np.float64)
        scored_count = len(self.demands) - self._warm_up
        totals = np.zeros((max(1, min(MAX_BATCHES, scored_count)), METRIC_COUNT))
        kind, parameters, table, layout, means, variances = arrays
        run_arguments = self.demands, self._warm_up, totals, trace
        if kind != PROJECTION_TABLE:
            _build_kernel(kind)(self._terms_tuple, parameters, table, layout, state, *run_arguments)
            return Performance(totals)
        lane_count = 1
        if start is None and not len(trace) and self._warm_up:
            min_lane_length = _MIN_LANE_TO_WARM_UP_RATIO * self._warm_up
            lane_count = min(max(scored_count // min_lane_length, 1), _MAX_LANES)
        states = np.tile(state, (lane_count, 1))
        workspace = np.empty((lane_count, EXPECTED_STOCK + self.terms.age_class_count))
        terms, means, variances = np.array(self._terms_tuple), means[None], variances[None]
        _simulate_interleaved(
            terms, parameters, table, layout, means, variances, states, workspace, *run_arguments
        )
        return Performance(totals)

    @functools.cached_property
    def _segments(self) -> tuple[Floats, int, int] | None:
        """The demands with a segment in each lane, their warm-up length and the lane count."""
        if self._order_cycle is None or self.terms.shelf_life is not None:
            return None
        cycle_length = int(self._terms_tuple[CYCLE_LENGTH])
        warm_up = math.ceil((self._warm_up + 2 * self._order_cycle) / cycle_length) * cycle_length
        scored_count = len(self.demands) - self._warm_up
        lane_count = min(scored_count // (_MIN_SEGMENT_TO_WARM_UP_RATIO * warm_up), LANE_COUNT)
        if not (lane_count := lane_count - lane_count % _LANE_MULTIPLE):
            return None
        length = scored_count // lane_count // cycle_length * cycle_length
        segments = (
            self.demands[self._warm_up :][: lane_count * length].reshape(lane_count, length).T
        )
        lanes = allocate_lanes(warm_up + length)
        lanes[:warm_up, :lane_count] = np.roll(segments[-warm_up:], 1, axis=1)
        lanes[warm_up:, :lane_count] = segments
        # Staggered starts spread the lanes evenly over the order cycle, as in the steady state.
        delays = np.arange(LANE_COUNT) * self._order_cycle / lane_count
        lanes[:warm_up] *= np.arange(warm_up)[:, np.newaxis] >= delays
        return lanes, warm_up, lane_count

    def _simulate_segments(
        self, arrays: PolicyArrays, demands: Floats, warm_up: int, lane_count: int
    ) -> Floats:
        """Return the totals of each segment."""
        kind, parameters, table, layout, means, variances = arrays
        run_arguments = np.array(self._terms_tuple), demands, warm_up, lane_count
        if kind == RULE:
            return simulate_rule_lanes(*run_arguments, parameters, table)
        if kind == PROJECTION_TABLE:
            return simulate_projection_lanes(
                *run_arguments, parameters[0], table, layout, means, variances
            )
        totals = np.zeros((lane_count, 1, METRIC_COUNT))
        for lane, lane_totals in enumerate(totals):  # a table look-up does not vectorize
            state, segment = np.zeros(self.terms.state_size), demands[:, lane].copy()
            _build_kernel(kind)(
                self._terms_tuple,
                parameters,
                table,
                layout,
                state,
                segment,
                warm_up,
                lane_totals,
                _EMPTY_MATRIX,
            )
        return totals[:, 0]


def _draw_uniforms(seed: int, stream: int, period_count: int, season_length: int) -> Floats:
    """Return stratified uniform variates. Short runs share theirs between tables."""
    draw = (
        _draw_cached_uniforms
        if period_count <= _MAX_CACHED_PERIODS
        else _draw_cached_uniforms.__wrapped__
    )
    return draw(seed, stream, period_count, season_length)


@functools.lru_cache(maxsize=32)
def _draw_cached_uniforms(seed: int, stream: int, period_count: int, season_length: int) -> Floats:
    return draw_stratified_uniforms(
        np.random.default_rng([seed, stream]), period_count, season_length
    )


@functools.cache
def _build_kernel(kind: int) -> Callable[..., None]:
    """Return the simulation loop, specialized at compile time for one `kind` of policy."""

    @kernel
    def simulate_policy(
        terms: Floats,
        parameters: Floats,
        table: Floats,
        layout: Floats,
        state: Floats,
        demands: Floats,
        warm_up: int,
        totals: Floats,
        trace: Floats,
    ) -> None:
        scored_count, start = len(demands) - warm_up, 0
        for batch in range(len(totals)):
            stop, batch_totals = warm_up + scored_count * (batch + 1) // len(totals), totals[batch]
            for period in range(start, stop):
                order = 0.0
                if kind == RULE:
                    order = apply_rule(terms, parameters, table, state)
                elif is_review_period(terms, state):
                    inventory_position = compute_inventory_position(terms, state)
                    if kind == STATE_TABLE:
                        quantity = table[locate_state(layout, state)]
                    else:
                        first_row = int(state[PHASE]) * int(layout[1, 0])
                        quantity = table[first_row + find_bucket(layout, 1, inventory_position)]
                    order = round_order(terms, quantity, inventory_position)
                if 0 <= period - warm_up < len(trace):
                    _write_trace_row(trace[period - warm_up], state, order)
                outcome = simulate_period(terms, state, order, demands[period])
                if period >= warm_up:
                    accumulate_metrics(batch_totals, order, demands[period], outcome)
            start = stop

    return simulate_policy


@kernel
def _simulate_interleaved(
    terms: Floats,
    parameters: Floats,
    table: Floats,
    layout: Floats,
    means: Floats,
    variances: Floats,
    states: Floats,
    workspace: Floats,
    demands: Floats,
    warm_up: int,
    totals: Floats,
    trace: Floats,
) -> None:
    """Simulate a projection table on several segments of `demands` in lockstep.

    `project_inventory` is fastest on several states at once. Each lane warms up on the demands
    that precede its segment.
    """
    scored_count = len(demands) - warm_up
    # A multiple of the cycle, so that all lanes have the same phase.
    lane_length = math.ceil(scored_count / len(states) / terms[CYCLE_LENGTH]) * int(
        terms[CYCLE_LENGTH]
    )
    for offset in range(-warm_up, lane_length):
        is_review = is_review_period(terms, states[0])
        if is_review:
            project_inventory(terms, states, means, variances, workspace)
        for lane in range(len(states)):
            state, period, order = states[lane], lane * lane_length + offset, 0.0
            if period >= scored_count:
                break
            if is_review:
                projected = workspace[lane, PROJECTED_INVENTORY]
                row = int(state[PHASE]) * int(layout[1, 0]) + find_bucket(layout, 1, projected)
                quantity = compute_order_up_to_quantity(table[row], parameters[0], projected)
                order = round_order(terms, quantity, compute_inventory_position(terms, state))
            if 0 <= period < len(trace):
                _write_trace_row(trace[period], state, order)
            demand = demands[warm_up + period]
            outcome = simulate_period(terms, state, order, demand)
            if offset >= 0:
                batch = ((period + 1) * len(totals) - 1) // scored_count
                accumulate_metrics(totals[batch], order, demand, outcome)


@kernel
def _write_trace_row(row: Floats, state: Floats, order: float) -> None:
    for index in range(len(state)):
        row[index] = state[index]
    row[len(state)] = order
