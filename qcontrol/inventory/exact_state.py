"""Small problems: learn a table over the exact state by paired sweeps, and compute exact costs."""

import functools
import itertools
import math
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from plants.arrays import Floats, Ints
from plants.base import RUNNING, Axis, Plant
from plants.errors import InputError
from plants.inventory.demand import Demand
from plants.inventory.dynamics import (
    CYCLE_LENGTH,
    ON_HAND,
    ORDER_COST,
    PHASE,
    UNIT_COST,
    InventoryParameters,
)
from plants.inventory.plant import (
    MAX_BACKORDERS,
    MAX_ORDER_SIZES,
    Inventory,
    InventoryBounds,
    get_order_quantity,
    get_period_demand,
    simulate_bounded_period,
)
from plants.jit import kernel
from qcontrol.discretizer.grid import Discretizer
from qcontrol.inventory.budgets import TrainingBudget
from qcontrol.inventory.policies.baselines import Rule
from qcontrol.inventory.policies.order_rules import RULE_SIZE, apply_rule
from qcontrol.inventory.policies.table_policy import UNLEARNED, RestockPolicy
from qcontrol.learning.dynamic_programming.mdp import TabularMDP
from qcontrol.learning.dynamic_programming.solver import evaluate_policy, solve
from qcontrol.learning.learners.sweeps import PairedSweeps, SweepLearner

# The parameters that `_PositionPlant` appends to those of `Inventory`.
_POSITION_COUNT, _POSITION_COSTS = MAX_BACKORDERS + 1, MAX_BACKORDERS + 2
_OUTCOMES_PER_ENTRY = 60
_MAX_STORED_TRANSITIONS = 40_000_000
_MAX_RULE_TRANSITIONS, _MAX_SEARCH_TRANSITIONS = 2_000_000, 100_000
_MAX_DEMAND_UNITS = 1_000_000
_MAX_SOLVED_ORDER_CYCLE = 5000  # in periods
_UNITS_PER_SD = (8, 6, 4, 3, 2)


@dataclass(frozen=True)
class FiniteTask:
    """An inventory problem as a finite MDP, in multiples of `unit`. A unit of 1 is exact."""

    demand: Demand
    terms: InventoryParameters
    unit: float = 1.0

    @classmethod
    def from_size_limit(
        cls,
        demand: Demand,
        terms: InventoryParameters,
        max_entries: int,
        *,
        allow_coarse_units: bool = False,
    ) -> FiniteTask | None:
        """Return the finest task whose Q-table has at most `max_entries`, or None."""
        units = [1.0] if demand.is_integer and terms.pack % 1 == 0 else []
        for units_per_sd in (
            _UNITS_PER_SD if allow_coarse_units and demand.standard_deviation else ()
        ):
            packs = demand.standard_deviation * terms.review**0.5 / units_per_sd / terms.pack
            unit = terms.pack * (packs // 1 if packs >= 1 else 1 / math.ceil(1 / packs))
            if (unit > 1 or units[:1] != [1]) and terms.largest_order >= 8 * unit:
                units.append(unit)
        tasks = (cls(demand, terms, unit) for unit in dict.fromkeys(units))
        return next((task for task in tasks if task.is_within_limit(max_entries)), None)

    @property
    def is_position_sufficient(self) -> bool:
        """Whether the inventory position is a sufficient statistic, as it is with backorders."""
        return self.terms.backorders and self.terms.shelf_life is None and self.terms.lead_time > 0

    def _rescale_to_units(self) -> tuple[Demand, InventoryParameters]:
        demand, terms, unit = self.demand, self.terms, self.unit
        if unit == 1 and demand.is_integer and terms.pack % 1 == 0:
            return demand, terms
        # Splitting each probability between the two adjacent integers preserves the mean.
        floors, fractions = np.divmod(demand.values / unit, 1)
        indices = np.append(floors, floors + 1).astype(int) - int(floors[0])
        weights = [
            np.bincount(indices, np.append(pmf - pmf * fractions, pmf * fractions))
            for pmf in demand.probabilities
        ]
        max_order = None if math.isinf(terms.largest_order) else terms.largest_order / unit
        scaled_terms = replace(
            terms,
            holding=terms.holding * unit,
            shortage=terms.shortage * unit,
            unit_cost=terms.unit_cost * unit,
            waste=terms.waste * unit,
            pack=max(1, round(terms.pack / unit)),
            min_order=min(terms.min_order / unit, (max_order or math.inf) // 1),
            max_order=max_order,
            capacity=terms.capacity and terms.capacity / unit,
        )
        return Demand(floors[0] + np.arange(len(weights[0])), weights, demand.name), scaled_terms

    def is_within_limit(self, max_entries: int) -> bool:
        """Return whether the Q-table, weighted by the work per entry, has at most `max_entries`."""
        if (
            self.demand.mean / self.unit > max_entries**0.5
            or self.demand.values[-1] / self.unit > _MAX_DEMAND_UNITS
        ):
            return False
        demand, terms = self._rescale_to_units()
        bounds = InventoryBounds.from_demand(demand, terms)
        # As floats, since a product of up to 800 sizes may be infinite.
        axis_sizes = [
            axis.high - axis.low + 1.0 for axis in bounds.build_axes(terms, demand.season_length)
        ]
        on_hand_states = math.prod(axis_sizes[: ON_HAND + terms.age_class_count])
        action_count = bounds.max_order / terms.pack + 1
        outcome_count = len(demand.to_outcomes(bounds.compute_demand_ceiling(terms)).values)
        state_count = on_hand_states if self.is_position_sufficient else math.prod(axis_sizes)
        # Without a unit cost or a shelf life, the transitions of orders differ only by a shift.
        distinct_actions = action_count if terms.unit_cost or terms.shelf_life else 2
        transition_count = on_hand_states * distinct_actions * outcome_count
        weighted_entries = state_count * action_count * max(1, outcome_count / _OUTCOMES_PER_ENTRY)
        weighted_entries *= 2 if terms.shelf_life else 1
        return weighted_entries <= max_entries and transition_count <= _MAX_STORED_TRANSITIONS

    @property
    def _plant_class(self) -> type[Inventory]:
        return _PositionPlant if self.is_position_sufficient else Inventory

    def build_plant(self) -> Inventory:
        """Return the task as a finite plant."""
        return self._plant_class(*self._rescale_to_units())

    def learn_policy(
        self, update_count: int, min_sweeps: int, seed: int
    ) -> tuple[RestockPolicy, SweepLearner]:
        """Learn from a zero table, with about `update_count` updates and at least `min_sweeps`."""
        plant = self.build_plant()
        demand, terms = plant.demand, plant.terms
        # Values propagate one period per sweep, so a long order cycle needs a long memory.
        lot_size = max(terms.compute_economic_order_quantity(demand.mean), terms.smallest_order)
        memory = (
            3 + min(lot_size / demand.mean, 500) + math.lcm(demand.season_length, terms.review) / 2
        )
        learner = PairedSweeps(memory=memory).create_learner(
            plant, Discretizer.over(plant.observed), seed
        )
        # Rare but costly stockouts must be sampled often enough.
        lower_bound = max(min_sweeps, 200 * memory, 20 * terms.shortage_to_overage_ratio)
        budget_sweeps = update_count / len(learner.mdp.pair_actions)
        sweep_count = int(np.clip(budget_sweeps, lower_bound, 10_000 * memory))
        while learner.episodes < sweep_count:
            learner.run_chunk(2**62, sweep_count)
        return self._build_policy(
            learner.mdp, plant.quantities[learner.get_greedy_actions()]
        ), learner

    def compute_optimal_cost(self, mdp: TabularMDP | None = None) -> float | None:
        """Return the exact optimum, or None if the inventory mixes too slowly for the solver."""
        if self.terms.compute_order_cycle(self.demand.mean) > _MAX_SOLVED_ORDER_CYCLE:
            return None
        with suppress(InputError):
            return max(0.0, -solve(mdp or self.build_plant()).value)
        return None

    def _build_policy(self, mdp: TabularMDP, orders: Floats | Ints) -> RestockPolicy:
        """Return the policy that places `orders`, counted in `unit`, in the states of `mdp`."""
        grid = mdp.grid
        table = np.full(grid.size, UNLEARNED)
        table[mdp.rows] = orders[mdp.rows] * self.unit
        if self.unit != 1:
            scaled_edges = (edges * self.unit for edges in grid.edges[ON_HAND:])
            grid = Discretizer([grid.edges[PHASE], *scaled_edges], grid.names)
        moments = self.demand.means, self.demand.variances
        return RestockPolicy(
            self.terms,
            "position" if self.is_position_sufficient else "state",
            grid,
            table,
            *moments,
        )

    def extract_rule(self, policy: RestockPolicy) -> Rule | None:
        """With backorders, return the (s, S) rule that matches `policy` at its reorder point."""
        _, rows = policy.list_rows()
        if not self.terms.backorders or rows.shape[1] != 2 or not rows[:, 1].any():
            return None
        reorder_point, order = rows[rows[:, 1] > 0][-1].tolist()
        return Rule(reorder_point + order, reorder_point)

    def refine_rule(self, rule: Rule) -> Rule:
        """Improve `rule` by local search on exact costs, if its Markov chain is small."""

        @functools.cache
        def compute_cost(candidate: Rule) -> float:
            return self.compute_rule_cost(candidate, _MAX_SEARCH_TRANSITIONS) or math.inf

        is_capped = rule.cap < math.inf

        def perturb_rule(rule: Rule, level_step: int, shape_step: int) -> Rule:
            rule = replace(rule, level=rule.level + level_step)
            if is_capped:
                return replace(rule, cap=rule.cap + shape_step)
            return replace(rule, reorder_point=rule.reorder_point + shape_step)

        while compute_cost(rule) < math.inf:
            steps = itertools.product((0, -1, 1), repeat=2)
            neighbours = [perturb_rule(rule, *step) for step in steps]
            best = min(
                (neighbour for neighbour in neighbours if neighbour.cap > 0), key=compute_cost
            )
            if compute_cost(best) > compute_cost(rule) * (1 - 1e-9):
                break
            rule = best
        return rule

    def compute_rule_cost(
        self, rule: Rule, max_transitions: int = _MAX_RULE_TRANSITIONS
    ) -> float | None:
        """Return the exact average cost of `rule`, or None if its Markov chain is too large."""
        demand, terms = self.demand, self.terms
        max_position = math.ceil(rule.level + max(rule.shifts) + terms.smallest_order)
        default_bounds = InventoryBounds.from_demand(demand, terms)
        planned_backlog = max(0, -int(min(rule.reorder_point, rule.level)))
        max_backlog = (
            default_bounds.max_backorders and default_bounds.max_backorders + planned_backlog
        )
        if terms.backorders and rule.cap < default_bounds.max_order:
            return None  # the backlog has a long tail
        max_order = min(
            max_position + max_backlog, rule.cap + terms.smallest_order - 1, terms.largest_order
        )
        bounds = InventoryBounds(max(int(max_order), 0), max(max_position, 0), max_backlog)
        axes = bounds.build_axes(terms, demand.season_length)
        axes = axes[: ON_HAND + 1] if self.is_position_sufficient else axes
        row_count = math.prod(axis.high - axis.low + 1.0 for axis in axes)
        if row_count > 2 * max_transitions or bounds.max_order / terms.pack > MAX_ORDER_SIZES:
            return None
        plant = self._plant_class(demand, terms, bounds=bounds)
        states = plant.enumerate_states()
        if len(states) * len(plant.get_outcomes().values) > max_transitions:
            return None
        closed_loop = Plant(
            _step_position_with_rule if self.is_position_sufficient else _step_with_rule,
            start=plant.start,
            observed=plant.observed,
            actions=1,
            parameters=[*plant.parameters, *rule.parameters, *rule.shifts, len(plant.parameters)],
            disturbance=plant.disturbance,
            terminates=False,
            states=states,
        )
        return -evaluate_policy(closed_loop, np.zeros(Discretizer.over(plant.observed).size, int))


def find_finite_task(
    demand: Demand, terms: InventoryParameters, budget: TrainingBudget
) -> FiniteTask | None:
    """Return the finest task within the size limit of `budget`, or None."""
    return FiniteTask.from_size_limit(
        demand, terms, budget.max_entries, allow_coarse_units=not budget.is_exact
    )


class _PositionPlant(Inventory):
    """With backorders, the inventory position determines the expected cost one lead time later."""

    def __init__(
        self, demand: Demand, terms: InventoryParameters, *, bounds: InventoryBounds | None = None
    ) -> None:
        bounds = bounds or InventoryBounds.from_demand(demand, terms)
        super().__init__(demand, replace(terms, lead_time=0), bounds=bounds)
        levels = np.arange(-bounds.max_backorders, bounds.position + 1)
        costs = []
        for phase in range(math.lcm(demand.season_length, terms.review)):
            pmf = demand.compute_total_pmf(phase, terms.lead_time + 1)
            cdf = np.append(pmf.cumsum(), np.ones(bounds.position))
            expected_stock = np.append(0, cdf.cumsum())[np.maximum(levels, 0)]
            expected_backlog = expected_stock - levels + pmf @ np.arange(len(pmf))
            costs.append(terms.holding * expected_stock + terms.shortage * expected_backlog)
        self.parameters = np.concatenate([self.parameters, [len(levels)], *costs])
        self.observed = (self.observed[PHASE], Axis("position", levels[0], levels[-1], whole=True))
        self.step = _step_position


@kernel
def _simulate_position_period(
    parameters: Floats, state: Floats, order: float, disturbance: Floats
) -> float:
    level, min_level = state[ON_HAND] + order, -parameters[MAX_BACKORDERS]
    cost_index = int(state[PHASE] * parameters[_POSITION_COUNT] + level - min_level)
    cost = parameters[_POSITION_COSTS + cost_index]
    state[ON_HAND] = max(level - get_period_demand(state[PHASE], disturbance), min_level)
    state[PHASE] = (state[PHASE] + 1) % parameters[CYCLE_LENGTH]
    return float(cost + parameters[UNIT_COST] * order + parameters[ORDER_COST] * (order > 0))


@kernel
def _step_position(
    parameters: Floats, state: Floats, action: int, disturbance: Floats
) -> tuple[float, int]:
    order = get_order_quantity(parameters, action)
    return -_simulate_position_period(parameters, state, order, disturbance), RUNNING


@kernel
def _apply_appended_rule(parameters: Floats, state: Floats) -> float:
    """Apply the rule and shifts at the end of `parameters`, whose last value is their offset."""
    rule = parameters[int(parameters[-1]) : -1]
    return apply_rule(parameters, rule, rule[RULE_SIZE:], state)


@kernel
def _step_with_rule(
    parameters: Floats, state: Floats, _: int, disturbance: Floats
) -> tuple[float, int]:
    order = _apply_appended_rule(parameters, state)
    return -simulate_bounded_period(parameters, state, order, disturbance), RUNNING


@kernel
def _step_position_with_rule(
    parameters: Floats, state: Floats, _: int, disturbance: Floats
) -> tuple[float, int]:
    order = _apply_appended_rule(parameters, state)
    return -_simulate_position_period(parameters, state, order, disturbance), RUNNING
