"""Inventory tasks of a study: over the exact state if it is small, else over a compact state."""

import functools
import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from plants.arrays import Floats, Ints
from plants.base import RUNNING, Plant
from plants.inventory.demand import Demand
from plants.inventory.dynamics import (
    MIN_ORDER,
    PACK_SIZE,
    STRUCTURE_SIZE,
    InventoryParameters,
    compute_inventory_position,
    is_review_period,
)
from plants.inventory.plant import MAX_POSITION, Inventory, simulate_bounded_period
from plants.jit import inlined, to_unsigned
from plants.lanes import compile_lane_step, copy_to_stack
from plants.protocol import StepFunction
from qcontrol.discretizer.grid import Discretizer
from qcontrol.inventory.compact import (
    CompactSettings,
    CompactTask,
    compute_rollout_horizon,
    optimize_constant_level,
)
from qcontrol.inventory.exact_state import FiniteTask
from qcontrol.inventory.optimization import validate_objective
from qcontrol.inventory.policies.baselines import POLICY_NAMES, Rule, optimize_baselines
from qcontrol.inventory.policies.performance import COST, PERIODS
from qcontrol.inventory.policies.simulation import Policy, Simulator
from qcontrol.inventory.policies.table_policy import RestockPolicy
from qcontrol.learning.dynamic_programming.mdp import TabularMDP
from qcontrol.learning.dynamic_programming.solver import evaluate_policy, solve
from qcontrol.learning.dynamic_programming.tabulate import tabulate_plant
from qcontrol.learning.learners.base import Agent
from qcontrol.learning.learners.rollouts import PairedRollouts
from qcontrol.memory import require_memory
from qcontrol.studies.tasks.aggregation import optimize_aggregated_policy
from qcontrol.studies.tasks.axes import SweptAxis
from qcontrol.studies.tasks.base import Task

_MAX_EXACT_STATES, _MAX_EXACT_ENTRIES = 3000, 150_000
_TUNING_PERIODS = 200_000
_TRAINING_EPISODE_REVIEWS = 100
_TEST_EPISODE_PERIODS = 1000
_POSITION_BOUND_FACTOR = 2
_ORDER_SIZE_OFFSETS = np.array([-5, -2, -1, 1, 2, 5])
_ORDER_SIZES = MAX_POSITION + 2  # the offset of the order sizes in the plant's parameters


def create_inventory_task(demand: Demand, terms: InventoryParameters) -> Task:
    """Return the task over the exact state if exact costs are cheap, else the compact task."""
    validate_objective(terms, None)
    if FiniteTask.from_size_limit(demand, terms, _MAX_EXACT_ENTRIES):
        axes = Inventory(demand, terms).observed
        if np.prod([axis.high - axis.low + 1.0 for axis in axes]) <= _MAX_EXACT_STATES:
            return ExactInventoryTask(demand, terms)
    return CompactInventoryTask(demand, terms)


class _InventoryTask(Task):
    name = "inventory"
    cost_description = "the mean per period"
    network_discount = 0.95

    def __init__(self, demand: Demand, terms: InventoryParameters) -> None:
        self.demand, self.terms = demand, terms
        self._plants: dict[int | None, Plant] = {}

    def get_definition(self, resolutions: Sequence[int | None]) -> object:
        return self.demand, self.terms

    def get_plant(self, actions: int | None) -> Plant:
        if actions not in self._plants:
            self._plants[actions] = self._build_plant(actions)
        return self._plants[actions]

    @abstractmethod
    def _build_plant(self, action_count: int | None) -> Plant: ...

    @functools.cached_property
    def _tuning_simulator(self) -> Simulator:
        return Simulator.from_distribution(self.demand, self.terms, _TUNING_PERIODS, 0, stream=0)

    @functools.cached_property
    def _rules(self) -> dict[str, Rule]:
        rules = optimize_baselines(self.demand, self._tuning_simulator)
        return {POLICY_NAMES[name]: rule for name, rule in rules.items()}

    def _simulate_costs(self, policy: Policy, episodes: int, seed: int) -> Floats:
        """Return the batch means of the cost per period, on common random numbers."""
        totals = _create_test_simulator(self, episodes, seed).simulate_policy(policy).totals
        return totals[:, COST] / totals[:, PERIODS]


@functools.lru_cache(maxsize=8)
def _create_test_simulator(task: _InventoryTask, episodes: int, seed: int) -> Simulator:
    period_count = _TEST_EPISODE_PERIODS * episodes
    require_memory(24 * period_count, f"`episodes={episodes}`", "Reduce `episodes`.")
    return Simulator.from_distribution(task.demand, task.terms, period_count, seed, stream=1)


class ExactInventoryTask(_InventoryTask):
    """Order quantities by the stock on hand and each pipeline order. Every cost is exact.

    The action resolution is the number of order sizes.
    """

    default_bins = (1, 3, 5, 9, 15, 40)
    default_budgets = (2_000_000, 8_000_000, 32_000_000)
    action_label = "order"
    notes = (
        "Every grid is learned by paired rollouts. The restock command learns the exact state by "
        "sweeps, which have a much smaller estimation error but need a bucket for each state.",
    )

    def __init__(self, demand: Demand, terms: InventoryParameters) -> None:
        super().__init__(demand, terms)
        self._default_plant = Inventory(demand, terms)
        # With the default bound, even one bucket would act as a good base-stock rule.
        bounds = self._default_plant.bounds
        max_position = int(
            min(_POSITION_BOUND_FACTOR * bounds.position, terms.capacity or math.inf)
        )
        self._wide_plant = Inventory(demand, terms, bounds=replace(bounds, position=max_position))
        self._mdps: dict[Plant, TabularMDP] = {}

    @functools.cached_property
    def swept_axes(self) -> list[SweptAxis]:
        """The stock and the pipeline orders. The period always has a bucket for each value."""
        return [SweptAxis.from_axis(axis) for axis in self._default_plant.observed[1:]]

    def complete_grid(self, edges: Sequence[Floats]) -> Discretizer:
        """Return the grid, with the period first."""
        exact_grid = Discretizer.over(self._wide_plant.observed)
        return Discretizer([exact_grid.edges[0], *edges], exact_grid.names)

    def _build_plant(self, action_count: int | None) -> Plant:
        plant = self._wide_plant
        action_count = min(action_count or plant.action_count, plant.action_count)
        indices = np.linspace(0, plant.action_count - 1, action_count).round().astype(int)
        order_sizes = plant.quantities[indices]
        return _ClippedOrderPlant(plant, order_sizes)

    def get_action_quantities(self, plant: Plant) -> Floats:
        """Return the order sizes."""
        return plant.parameters[_ORDER_SIZES:]

    def get_agent(self, plant: Plant) -> Agent:
        """Return paired rollouts that start by ordering about the mean demand in every state."""
        terms = self.terms
        initial_order = 0.9 * self.demand.mean * terms.review
        neighbours = np.arange(plant.action_count)[:, np.newaxis] + _ORDER_SIZE_OFFSETS
        neighbours[(neighbours < 0) | (neighbours >= plant.action_count)] = -1
        cycle_horizon = min(6 * terms.compute_order_cycle(self.demand.mean), 400)
        return PairedRollouts(
            horizon=int(2 * terms.lead_time + terms.age_class_count + cycle_horizon),
            min_samples=30,
            initial=int(np.abs(self.get_action_quantities(plant) - initial_order).argmin()),
            # With an order cost, a small order is worse than both no order and a large one.
            neighbours=None if terms.order_cost else neighbours,
            workers=1,
        )

    def compute_costs(
        self, plant: Plant, grid: Discretizer, policy: Ints, episodes: int, seed: int
    ) -> Floats:
        """Return the exact long-run cost."""
        mdp = self._get_mdp(plant)
        return np.array([-evaluate_policy(mdp, policy[_map_states_to_buckets(mdp, grid)])])

    def search_best_cost(self, plant: Plant, grid: Discretizer, policy: Ints) -> float:
        """Return the lowest cost on `grid` that a search of the exact MDP finds."""
        mdp = self._get_mdp(plant)
        return -optimize_aggregated_policy(mdp, _map_states_to_buckets(mdp, grid), policy)

    def compute_optimal_cost(self) -> float:
        """Return the exact optimal cost."""
        return -solve(self._default_plant).value

    def evaluate_baselines(self, episodes: int, seed: int) -> dict[str, Floats]:
        """Return the cost of the best rule of each type, exactly where that is feasible."""
        task, costs = FiniteTask(self.demand, self.terms), {}
        for name, rule in self._rules.items():
            exact_cost = task.compute_rule_cost(task.refine_rule(rule))
            costs[name] = np.array([exact_cost or self._simulate_costs(rule, 2000, seed).mean()])
        return costs

    def _get_mdp(self, plant: Plant) -> TabularMDP:
        if plant not in self._mdps:
            self._mdps[plant] = tabulate_plant(plant)
        return self._mdps[plant]


class CompactInventoryTask(_InventoryTask):
    """The `CompactTask` of `restock` and its agent: order-up-to levels by projected inventory.

    The action resolution is the number of levels, over a fixed range.
    """

    default_bins = (1, 3, 5, 9, 15, 25, 50)
    default_budgets = (2_000_000, 8_000_000, 32_000_000)
    default_episodes = 200
    action_label = "level"
    notes = (
        "The exact state is too large to solve for each run, so the buckets are over the projected "
        "inventory level, as in the restock command, and the optimality gap is not decomposed.",
    )

    def __init__(self, demand: Demand, terms: InventoryParameters) -> None:
        super().__init__(demand, terms)
        # Part of each run's key, so that a resumed study discards runs with another horizon.
        horizon = compute_rollout_horizon(demand, terms)
        self.agent_description = f"PairedRollouts(horizon={horizon})"

    @functools.cached_property
    def _initial_policy(self) -> RestockPolicy:
        return optimize_constant_level(self.demand, self._tuning_simulator.truncate_demands(2))

    @functools.cached_property
    def swept_axes(self) -> list[SweptAxis]:
        """The projected inventory level, over its visited range."""
        return [SweptAxis.from_axis(self.get_plant(None).observed[1])]

    def complete_grid(self, edges: Sequence[Floats]) -> Discretizer:
        """Return the grid, with the period first."""
        grid = self._initial_policy.grid
        return Discretizer([grid.edges[0], *edges], grid.names)

    def _build_plant(self, action_count: int | None) -> Plant:
        if action_count is None:
            return CompactTask(self.demand, self._initial_policy)
        step = float(np.ptp(self.get_action_quantities(self.get_plant(None)))) / (action_count - 1)
        settings = CompactSettings(action_step=step, actions=action_count)
        return CompactTask(self.demand, self._initial_policy, settings)

    def get_action_quantities(self, plant: Plant) -> Floats:
        """Return the order-up-to levels."""
        assert isinstance(plant, CompactTask)
        return np.asarray(plant.levels)

    def get_agent(self, plant: Plant) -> Agent:
        """Return the agent of `restock` for the middle default budget, whatever the budgets."""
        assert isinstance(plant, CompactTask)
        return plant.create_agent(self.default_budgets[1], workers=1)

    def compute_costs(
        self, plant: Plant, grid: Discretizer, policy: Ints, episodes: int, seed: int
    ) -> Floats:
        """Return batch means of the cost per period, over 1,000 periods for each episode."""
        assert isinstance(plant, CompactTask)
        return self._simulate_costs(plant.build_policy(policy, grid), episodes, seed)

    def evaluate_baselines(self, episodes: int, seed: int) -> dict[str, Floats]:
        """Return the cost of the best rule of each type on the same demands."""
        return {
            name: self._simulate_costs(rule, episodes, seed) for name, rule in self._rules.items()
        }


class _ClippedOrderPlant(Plant):
    """An inventory whose actions are `order_sizes`, each allowed in every state."""

    def __init__(self, inventory: Inventory, order_sizes: Floats) -> None:
        self._demand = inventory.demand
        structure = tuple(inventory.parameters[:STRUCTURE_SIZE].tolist())
        step = _build_step(structure, self._demand.season_length)
        super().__init__(
            step,
            start=inventory.start,
            observed=inventory.observed,
            actions=[f"{size:g}" for size in order_sizes],
            parameters=[*inventory.parameters, *order_sizes],
            disturbance=inventory.disturbance,
            max_steps=_TRAINING_EPISODE_REVIEWS * inventory.terms.review,
            terminates=False,
            states=inventory.enumerate_states(),
            name=_InventoryTask.name,
        )
        self.lane_step = compile_lane_step(step)

    def draw_disturbances(self, rng: np.random.Generator, count: int) -> Floats:
        """Sample by the demand's guide table, which is faster than a search of the outcomes."""
        return self._demand.sample(rng, count * self._demand.season_length).reshape(count, -1)


def _map_states_to_buckets(mdp: TabularMDP, grid: Discretizer) -> Ints:
    return np.asarray(Discretizer(grid.edges).index(mdp.grid.centres()))


@functools.cache
def _build_step(structure: tuple[float, ...], season_length: int) -> StepFunction:
    """Return the step for one `structure`, whose constant trip counts let it vectorize."""

    @inlined
    def step_with_clipped_order(
        parameters: Floats, state: Floats, action: int, disturbance: Floats
    ) -> tuple[float, int]:
        terms = copy_to_stack(parameters, _ORDER_SIZES)
        for index in range(STRUCTURE_SIZE):
            terms[index] = structure[index]
        # One action applies to a whole bucket, so the order is clipped to the position bound.
        free_capacity = terms[MAX_POSITION] - compute_inventory_position(terms, state)
        max_order = np.floor(free_capacity / terms[PACK_SIZE]) * terms[PACK_SIZE]
        order = min(parameters[to_unsigned(_ORDER_SIZES + action)], max_order)
        order = order if is_review_period(terms, state) and order >= terms[MIN_ORDER] else 0.0
        demands = copy_to_stack(disturbance, season_length)
        return -simulate_bounded_period(terms, state, order, demands), RUNNING

    return step_with_clipped_order
