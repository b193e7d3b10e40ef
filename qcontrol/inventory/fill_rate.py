"""Meet a fill-rate target at minimum cost, through a shortage penalty (a Lagrange multiplier)."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from plants.inventory.demand import Demand
from plants.inventory.dynamics import InventoryParameters
from qcontrol.inventory.budgets import TrainingBudget
from qcontrol.inventory.compact import (
    CompactSettings,
    build_constant_policy,
    compute_search_unit,
    learn_compact_policy,
)
from qcontrol.inventory.exact_state import FiniteTask, find_finite_task
from qcontrol.inventory.policies.baseline_search import (
    compute_initial_step,
    compute_penalized_cost,
    compute_search_resolution,
    find_lowest_feasible,
)
from qcontrol.inventory.policies.baselines import Rule
from qcontrol.inventory.policies.performance import UNMET, Performance
from qcontrol.inventory.policies.simulation import Simulator
from qcontrol.inventory.policies.table_policy import RestockPolicy

_MAX_PENALTY_ITERATIONS = 12
_MAX_PENALTY_RATIO = 300  # above this multiple of the estimate, the order limits are binding
_SIZING_PENALTY_RATIO = 1.5  # the state space grows with the penalty


def learn_constrained_policy(
    demand: Demand,
    simulator: Simulator,
    fill_rate: float,
    rules: dict[str, Rule],
    compact: CompactSettings | None,
    budget: TrainingBudget,
    seed: int,
) -> tuple[FiniteTask | None, RestockPolicy, float | None]:
    """Return the finite task, the cheapest policy that meets `fill_rate`, and a bound on its cost.

    `rules` are the baselines that were tuned for `fill_rate` on `simulator`.
    """
    terms, penalty = simulator.terms, _estimate_penalty(demand, simulator, fill_rate, rules["s_S"])
    sizing_budget = replace(budget, max_entries=budget.max_entries // (6 if budget.is_exact else 2))
    task = find_finite_task(
        demand, _apply_penalty(terms, _SIZING_PENALTY_RATIO * penalty), sizing_budget
    )
    task = task and replace(task, terms=terms)
    if task and compact is None:
        return task, *_learn_finite_policy(task, simulator, fill_rate, penalty, budget, seed)
    return (
        task,
        _learn_compact_policy(
            demand, simulator, fill_rate, rules["s_S"], penalty, compact, budget, seed
        ),
        None,
    )


def _learn_compact_policy(
    demand: Demand,
    simulator: Simulator,
    fill_rate: float,
    rule: Rule,
    penalty: float,
    settings: CompactSettings | None,
    budget: TrainingBudget,
    seed: int,
) -> RestockPolicy:
    """Learn from the projected form of the best (s, S) `rule`, and keep the cheaper of the two."""
    terms, trigger = simulator.terms, min(rule.reorder_point, rule.level)
    reorder_point = trigger - demand.mean * (terms.lead_time + terms.review)
    lot_size = (rule.level - trigger) * bool(terms.order_cost)

    def calibrate_policy(policy: RestockPolicy) -> tuple[RestockPolicy, float]:
        policy, performance = calibrate_levels(policy, demand, simulator, fill_rate, budget)
        return policy, compute_penalized_cost(performance, fill_rate)

    costs = dict(
        calibrate_policy(build_constant_policy(demand, terms, reorder_point, lot))
        for lot in dict.fromkeys(lot_size * factor for factor in budget.lot_size_factors)
    )
    initial_policy, training_terms = (
        min(costs, key=costs.__getitem__),
        _apply_penalty(terms, penalty),
    )
    policy = learn_compact_policy(
        demand,
        simulator.truncate_demands(1 if budget.is_exact else 4).replace_terms(training_terms),
        settings,
        budget,
        seed,
        replace(initial_policy, terms=training_terms),
    )
    policy = replace(policy, terms=terms)
    if (policy.table == initial_policy.table[0]).all():
        return policy
    policy, cost = calibrate_policy(policy)
    if cost <= costs[initial_policy]:
        return policy
    return replace(policy, table=np.full_like(policy.table, initial_policy.table[0]))


def _get_tolerance(budget: TrainingBudget) -> float:
    """Return the fraction of the allowed unmet demand by which a policy may exceed its target."""
    return 0.01 if budget.is_exact else 0.06


def _estimate_penalty(demand: Demand, simulator: Simulator, fill_rate: float, rule: Rule) -> float:
    """Return the marginal cost of meeting one more unit of demand, at the levels of `rule`."""
    terms = simulator.terms
    step = max(compute_search_resolution(demand, terms), terms.pack / 4)
    step = math.ceil(step) if demand.is_integer else step
    upper, lower = map(simulator.simulate_policy, (rule, rule.shift_levels(-step)))
    extra_sales = lower.compute_ratio(UNMET) - upper.compute_ratio(UNMET)
    if (
        extra_sales > 0
        and (
            penalty := (upper.cost - lower.cost) / extra_sales
            - terms.unit_cost * (not terms.backorders)
        )
        > 0
    ):
        return penalty
    overage_cost = terms.holding * terms.review + (terms.waste + terms.unit_cost) / (
        2 * terms.age_class_count
    )
    ordering_term = math.sqrt(terms.order_cost * terms.holding) / 4
    return (overage_cost or 1e-3) / (1 - fill_rate) / 3 + ordering_term


def _apply_penalty(terms: InventoryParameters, penalty: float) -> InventoryParameters:
    return replace(terms, shortage=penalty + (0 if terms.backorders else terms.unit_cost))


def _search_penalty(
    terms: InventoryParameters,
    fill_rate: float,
    penalty: float,
    budget: TrainingBudget,
    measure_fill_rate: Callable[[InventoryParameters], float],
) -> InventoryParameters:
    """Bisect for the lowest shortage cost (Lagrange multiplier) that meets `fill_rate`."""
    low, high, max_penalty = 0.0, math.inf, _MAX_PENALTY_RATIO * penalty
    tolerance = _get_tolerance(budget)
    for _ in range(_MAX_PENALTY_ITERATIONS):
        unmet_ratio = (1 - measure_fill_rate(_apply_penalty(terms, penalty))) / (1 - fill_rate)
        low, high = (low, penalty) if unmet_ratio <= 1 else (penalty, high)
        if (
            1 - tolerance <= unmet_ratio <= 1
            or high < low * (1 + 2 * tolerance)
            or low > max_penalty
        ):
            break
        if low and high < math.inf:
            penalty = math.sqrt(low * high)
        else:  # unmet demand is roughly inversely proportional to the penalty
            penalty *= min(max(unmet_ratio, 1.2), 8) if low else min(max(unmet_ratio, 1 / 8), 0.85)
    return _apply_penalty(terms, low if math.isinf(high) else high)


def _learn_finite_policy(
    task: FiniteTask,
    simulator: Simulator,
    fill_rate: float,
    penalty: float,
    budget: TrainingBudget,
    seed: int,
) -> tuple[RestockPolicy, float | None]:
    """Return the cheapest learned policy that meets `fill_rate`, and a Lagrangian lower bound."""
    costs: dict[RestockPolicy, float] = {}
    lower_bounds = []

    def measure_fill_rate(terms: InventoryParameters) -> float:
        trial_task = replace(task, terms=terms)
        if costs and not trial_task.is_within_limit(budget.max_entries):
            return 1.0  # the search continues below this penalty
        policy, learner = trial_task.learn_policy(budget.sweep_updates // 4, 0, seed)
        performance = simulator.simulate_policy(policy)
        costs[replace(policy, terms=task.terms)] = compute_penalized_cost(performance, fill_rate)
        if (
            budget.is_exact
            and not terms.backorders
            and (optimal_cost := trial_task.compute_optimal_cost(learner.mdp))
        ):
            allowed_penalty = terms.shortage * (1 - fill_rate) * task.demand.mean
            lower_bounds.append(max(optimal_cost - allowed_penalty, 0.0))
        return performance.fill_rate

    _search_penalty(task.terms, fill_rate, penalty, budget, measure_fill_rate)
    return min(costs, key=costs.__getitem__), max(lower_bounds, default=None)


def calibrate_levels[Levels: (Rule, RestockPolicy)](
    policy: Levels, demand: Demand, simulator: Simulator, fill_rate: float, budget: TrainingBudget
) -> tuple[Levels, Performance]:
    """Shift all levels by the least constant that meets `fill_rate`, and return the performance.

    A table of order quantities has no levels, so it is unchanged.
    """
    if isinstance(policy, Rule):
        unit = compute_search_resolution(demand, simulator.terms)
    elif policy.representation == "surplus":
        unit = compute_search_unit(demand, simulator.terms) / 4
    else:
        return policy, simulator.simulate_policy(policy)

    @functools.cache
    def simulate_shift(unit_count: int) -> tuple[Levels, Performance]:
        shifted = policy.shift_levels(unit_count * unit)
        return shifted, simulator.simulate_policy(shifted)

    def measure_unmet_ratio(unit_count: int) -> float:
        return (1 - simulate_shift(unit_count)[1].fill_rate) / (1 - fill_rate)

    step = int(compute_initial_step(demand, simulator.terms) / unit / 8)
    tolerance = _get_tolerance(budget) / 5
    return simulate_shift(find_lowest_feasible(measure_unmet_ratio, 0, step, tolerance))
