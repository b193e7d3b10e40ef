"""Large problems: learn a table over the projected inventory level, by paired rollouts."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from plants.arrays import Floats, Ints
from plants.base import RUNNING, Axis, Outcomes, Plant
from plants.errors import InputError, require_integer, require_number
from plants.inventory.demand import Demand
from plants.inventory.dynamics import (
    INVENTORY_PARAMETER_COUNT,
    PHASE,
    InventoryParameters,
    compute_inventory_position,
    get_state_size,
    is_review_period,
    round_order,
    simulate_period,
)
from plants.inventory.plant import get_period_demand
from plants.jit import kernel
from qcontrol.discretizer.grid import Discretizer
from qcontrol.inventory.budgets import TrainingBudget
from qcontrol.inventory.policies.baseline_search import (
    compute_demand_spread,
    compute_initial_step,
    compute_search_resolution,
    minimize_level_and_shape,
)
from qcontrol.inventory.policies.baselines import list_lot_sizes
from qcontrol.inventory.policies.order_rules import compute_order_up_to_quantity
from qcontrol.inventory.policies.projection import (
    EXPECTED_STOCK,
    PROJECTED_INVENTORY,
    compute_projected_inventory,
    project_inventory,
)
from qcontrol.inventory.policies.simulation import MAX_TRACED_PERIODS, Simulator
from qcontrol.inventory.policies.table_policy import RestockPolicy
from qcontrol.learning.learners.base import Learner
from qcontrol.learning.learners.rollouts import DEFAULT_ROUND_STEPS, PairedRollouts
from qcontrol.learning.refinement import iterate_refinements, train_until

_FIRST_LEVEL, _LEVEL_STEP, _ORDER_THRESHOLD, _SEASON_LENGTH, _MEANS = range(
    INVENTORY_PARAMETER_COUNT, INVENTORY_PARAMETER_COUNT + 5
)
_OBSERVATION_SIZE = 2  # the period and the projected inventory, which precede the inventory state
_PILOT_REVIEWS = 4000
_MIN_RELATIVE_WIDTH = 1e-9  # of the grid, so that its edges are distinct floats
_MIN_ROUNDS = 7
_SMALL_BUDGET_STEPS = 500_000
_NEIGHBOUR_OFFSETS = np.array([-3, -1, 1, 3])


@dataclass(frozen=True)
class CompactSettings:
    """The state aggregation and the actions of a table over the projected inventory level.

    Parameters
    ----------
    buckets : int or Discretizer, default 24
        The number of equal buckets over the visited range, or a grid with that one axis.
    action_step : float, optional
        The spacing of the order-up-to levels. By default a tenth of the standard deviation of
        demand over a review period, and at least a quarter of a pack.
    actions : int, default 61
        The number of levels, centred on the best constant level.
    automatic : bool, default False
        Keep only the bucket edges that reduce the cost.

    Examples
    --------
    Pass the settings to `qcontrol.restock` as `compact`.

    >>> CompactSettings(buckets=8, action_step=0.5, actions=21)
    CompactSettings(buckets=8, action_step=0.5, actions=21, automatic=False)
    """

    buckets: int | Discretizer = 24
    action_step: float | None = None
    actions: int = 61
    automatic: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.buckets, Discretizer):
            require_integer("buckets", self.buckets, at_least=1, at_most=10_000)
        elif len(self.buckets.shape) != 1:
            raise InputError(
                "`buckets` must have one axis, the projected inventory level; got "
                f"{len(self.buckets.shape)} axes."
            )
        if self.action_step is not None:
            require_number("action_step", self.action_step, above=0)
        require_integer("actions", self.actions, at_least=2, at_most=1001)


def build_constant_policy(
    demand: Demand, terms: InventoryParameters, reorder_point: float, lot_size: float
) -> RestockPolicy:
    """Return the (s, S) rule on the projected inventory level, as a table with one bucket."""
    period_edges = np.arange(math.lcm(demand.season_length, terms.review) + 1.0) - 0.5
    grid = Discretizer([period_edges, [-1, 1]], ["period", "surplus"])
    table = np.full(grid.size, reorder_point + lot_size, dtype=np.float64)
    return RestockPolicy(terms, "surplus", grid, table, demand.means, demand.variances, lot_size)


def optimize_constant_level(demand: Demand, simulator: Simulator) -> RestockPolicy:
    """Return the best policy that raises the projected inventory to one constant level."""
    terms, unit = simulator.terms, compute_search_unit(demand, simulator.terms)

    def build_policy(reorder_point: int, lot_size: int) -> RestockPolicy:
        return build_constant_policy(demand, terms, reorder_point * unit, lot_size * unit)

    coarse_simulator = simulator.truncate_demands(8)
    lot_sizes = np.round(list_lot_sizes(demand, terms) / unit) if terms.order_cost else [0]
    parameters = minimize_level_and_shape(
        lambda level, lot_size: (
            coarse_simulator.simulate_policy(build_policy(level, lot_size)).cost
        ),
        lambda level, lot_size: simulator.simulate_policy(build_policy(level, lot_size)).cost,
        round(demand.standard_deviation / unit),
        int(compute_initial_step(demand, terms) / unit),
        map(int, lot_sizes),
    )
    return build_policy(*parameters)


def learn_compact_policy(
    demand: Demand,
    simulator: Simulator,
    settings: CompactSettings | None,
    budget: TrainingBudget,
    seed: int,
    initial_policy: RestockPolicy | None = None,
) -> RestockPolicy:
    """Learn a table over the projected inventory level, for the terms of `simulator`.

    It starts from `initial_policy`, by default the best constant level.
    """
    terms, simulator = simulator.terms, simulator.truncate_demands(8 if budget.is_exact else 1)
    initial_policy = initial_policy or optimize_constant_level(demand, simulator)
    settings = settings or CompactSettings(budget.bucket_count)
    task = CompactTask(demand, initial_policy, settings, seed)
    steps = int(budget.rollout_steps / (1 + terms.age_class_count * terms.lead_time / 30))
    if settings.automatic:
        return task.learn_with_refinement(steps, seed, budget.workers, simulator)
    steps //= 1 if budget.is_exact else 3  # a small budget gains little over the tuned start
    return task.learn_policy(steps, seed, budget.workers, task.optimize_linear_levels(simulator))


def compute_rollout_horizon(demand: Demand, terms: InventoryParameters) -> int:
    """Return the number of periods over which `CompactTask` compares two actions."""
    # The effect of an order persists for longer in a long pipeline.
    pipeline_horizon = 1.3 * terms.lead_time + 2 * max(terms.lead_time - 10, 0)
    cycle_horizon = min(4 * terms.compute_order_cycle(demand.mean), 400)
    return int(pipeline_horizon + min(terms.age_class_count, 20) + cycle_horizon)


def compute_search_unit(demand: Demand, terms: InventoryParameters) -> float:
    """Return the smallest step by which a search changes a level of projected inventory."""
    return min(
        compute_search_resolution(demand, terms),
        compute_demand_spread(demand) / 16,
    )


class CompactTask(Plant):
    """An inventory observed through its projected level. An action is an order-up-to level.

    Parameters
    ----------
    demand : plants.Demand
    initial_policy : RestockPolicy
        From `optimize_constant_level`. Episodes start in the states that it visits.
    settings : CompactSettings, optional
    seed : int, default 0

    Attributes
    ----------
    grid : Discretizer
    levels : ndarray
        The order-up-to level of each action.
    """

    def __init__(
        self,
        demand: Demand,
        initial_policy: RestockPolicy,
        settings: CompactSettings | None = None,
        seed: int = 0,
    ) -> None:
        settings, terms = settings or CompactSettings(), initial_policy.terms
        self.demand, self._initial_policy = demand, initial_policy
        initial_level, order_threshold = initial_policy.table[0], initial_policy.order_threshold
        start_states = self._sample_start_states(seed)
        self._projected_sample = start_states[:, 1]
        buckets = settings.buckets
        if not isinstance(buckets, Discretizer):
            low, high = np.quantile(self._projected_sample, [0.001, 0.99])
            # Far above the reorder point nothing is ordered, so the last bucket suffices.
            high = min(high, initial_level - order_threshold + demand.standard_deviation / 2)
            min_width = max(terms.pack, _MIN_RELATIVE_WIDTH * abs(low))
            buckets = Discretizer.uniform(low, max(high, low + min_width), buckets)
        period_edges = initial_policy.grid.edges[PHASE]
        self.grid = Discretizer([period_edges, *buckets.edges], initial_policy.grid.names)
        low, high = buckets.edges[0][[0, -1]]
        step = settings.action_step or max(
            demand.standard_deviation * terms.review**0.5 / 10, terms.pack / 4
        )
        self.levels = initial_level + step * (np.arange(settings.actions) - settings.actions // 2)
        super().__init__(
            _step_compact,
            start=Outcomes(start_states),
            observed=[Axis("period", 0, self.grid.shape[0] - 1, True), Axis("surplus", low, high)],
            actions=[f"{level:.6g}" for level in self.levels],
            parameters=[
                *terms.to_vector(demand.season_length),
                *(self.levels[0], step, order_threshold, demand.season_length),
                *(*demand.means, *demand.variances),
            ],
            disturbance=demand.to_outcomes(),
            allowed=_is_action_allowed if terms.review > 1 else None,
            max_steps=2 * self.grid.size,
            terminates=False,
        )

    def _sample_start_states(self, seed: int) -> Floats:
        """Return the plant states of the review periods of a pilot run."""
        demand, terms = self.demand, self._initial_policy.terms
        period_count = min(_PILOT_REVIEWS * terms.review, MAX_TRACED_PERIODS)
        simulator = Simulator.from_distribution(demand, terms, period_count, seed, stream=2)
        trace = simulator.trace_policy(self._initial_policy)
        states = np.ascontiguousarray(trace[trace[:, PHASE] % terms.review == 0, :-1])
        projected, _ = compute_projected_inventory(
            terms.to_vector(demand.season_length), states, demand.means, demand.variances
        )
        workspace = np.zeros((len(states), EXPECTED_STOCK + terms.age_class_count))
        return np.column_stack([states[:, PHASE], projected, states, workspace])

    def build_policy(self, actions: Ints, grid: Discretizer | None = None) -> RestockPolicy:
        """Return the policy that takes `actions` in the rows of `grid`, by default the task's."""
        grid = self.grid if grid is None else grid
        return replace(self._initial_policy, grid=grid, table=self.levels[actions])

    def optimize_linear_levels(self, simulator: Simulator) -> Ints:
        """Return the best actions whose levels are linear in the projected inventory.

        With lost sales, it is cheaper to correct only part of each deviation.
        """
        step = self.levels[1] - self.levels[0]
        deviations = (self.grid.centres()[:, 1] - np.median(self._projected_sample)) / step

        def compute_actions(offset_quarters: int, slope_tenths: int) -> Ints:
            line = (
                self.action_count // 2
                + offset_quarters / 4
                + deviations * min(slope_tenths, 10) / 10
            )
            return np.asarray(np.clip(line.round(), 0, self.action_count - 1), dtype=np.int64)

        @functools.cache
        def compute_cost(offset_quarters: int, slope_tenths: int) -> float:
            return simulator.simulate_policy(
                self.build_policy(compute_actions(offset_quarters, slope_tenths))
            ).cost

        if self._initial_policy.order_threshold or self._initial_policy.terms.backorders:
            return compute_actions(0, 0)
        return compute_actions(
            *minimize_level_and_shape(compute_cost, compute_cost, 0, 2, (0, 4, 7))
        )

    def learn_policy(
        self, steps: int, seed: int, workers: int | None, initial_actions: Ints
    ) -> RestockPolicy:
        """Learn for about `steps` simulated periods, starting from `initial_actions`."""
        agent = self.create_agent(steps, workers, initial_actions)
        # An action changes only after `min_samples` comparisons, each a rollout per neighbour.
        if (
            steps
            < agent.min_samples * agent.horizon * len(_NEIGHBOUR_OFFSETS) * self.grid.shape[1] / 2
        ):
            return self.build_policy(initial_actions)
        learner = agent.create_learner(self, self.grid, seed)
        train_until(learner, steps)
        return self.build_policy(learner.get_greedy_actions())

    def learn_with_refinement(
        self, steps: int, seed: int, workers: int | None, simulator: Simulator
    ) -> RestockPolicy:
        """Learn on only those edges of the grid that reduce the cost on `simulator`."""

        def extract_policy(learner: Learner) -> RestockPolicy:
            return self.build_policy(learner.get_greedy_actions(), learner.grid)

        def compute_cost(learner: Learner) -> float:
            return simulator.simulate_policy(extract_policy(learner)).cost

        period_edges, edges = self.grid.edges
        coarsest_grid = Discretizer([period_edges, edges[[0, -1]]], self.grid.names)
        agent = self.create_agent(steps // 10, workers)
        *_, last = iterate_refinements(
            self, agent, self.grid, compute_cost, steps, seed, coarsest_grid
        )
        return extract_policy(last.learner)

    def create_agent(
        self, steps: int, workers: int | None, initial_actions: Ints | None = None
    ) -> PairedRollouts:
        """Return the agent for a budget of `steps`. By default it starts at the constant level."""
        terms = self._initial_policy.terms
        neighbours = np.arange(self.action_count)[:, np.newaxis] + _NEIGHBOUR_OFFSETS
        neighbours[neighbours >= self.action_count] = -1
        # A change needs more evidence if the initial policy has the optimal structure, or if it is
        # tuned and the budget is so small that changes would mostly follow noise.
        has_optimal_structure = terms.backorders and terms.shelf_life is None
        has_small_budget = initial_actions is not None and steps < _SMALL_BUDGET_STEPS
        return PairedRollouts(
            horizon=compute_rollout_horizon(self.demand, terms),
            # Until a stockout is sampled, less stock always appears cheaper.
            min_samples=int(
                max(np.clip(math.sqrt(steps) / 15, 50, 500), 5 * terms.shortage_to_overage_ratio)
            ),
            confidence=3.0 if has_optimal_structure else 2.5 if has_small_budget else 1.5,
            initial=self.action_count // 2 if initial_actions is None else initial_actions,
            neighbours=np.maximum(neighbours, -1),
            round_steps=min(DEFAULT_ROUND_STEPS, 1 + steps // _MIN_ROUNDS),
            workers=workers,
        )


@kernel
def _is_action_allowed(parameters: Floats, state: Floats, action: int) -> bool:
    return action == 0 or is_review_period(parameters, state)


@kernel
def _step_compact(
    parameters: Floats, state: Floats, action: int, disturbance: Floats
) -> tuple[float, int]:
    workspace_start = _OBSERVATION_SIZE + get_state_size(parameters)
    inventory, workspace = state[_OBSERVATION_SIZE:workspace_start], state[workspace_start:]
    order = 0.0
    if is_review_period(parameters, inventory):
        level = parameters[_FIRST_LEVEL] + action * parameters[_LEVEL_STEP]
        quantity = compute_order_up_to_quantity(level, parameters[_ORDER_THRESHOLD], state[1])
        order = round_order(parameters, quantity, compute_inventory_position(parameters, inventory))
    cost = simulate_period(
        parameters, inventory, order, get_period_demand(inventory[PHASE], disturbance)
    )[0]
    state[PHASE] = inventory[PHASE]
    if is_review_period(parameters, inventory):
        variances_start = _MEANS + int(parameters[_SEASON_LENGTH])
        means, variances = parameters[_MEANS:variances_start], parameters[variances_start:]
        project_inventory(
            parameters, inventory[None], means[None], variances[None], workspace[None]
        )
        state[1] = workspace[PROJECTED_INVENTORY]
    return -cost, RUNNING
