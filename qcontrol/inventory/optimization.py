"""Learn a policy for a known demand distribution, and compare it with the baselines."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from plants.errors import InputError, require_number
from plants.inventory.demand import Demand
from plants.inventory.dynamics import InventoryParameters
from qcontrol.inventory.budgets import FULL_BUDGET, TrainingBudget
from qcontrol.inventory.compact import (
    CompactSettings,
    learn_compact_policy,
)
from qcontrol.inventory.exact_state import FiniteTask, find_finite_task
from qcontrol.inventory.fill_rate import calibrate_levels, learn_constrained_policy
from qcontrol.inventory.policies.baselines import Rule, optimize_baselines
from qcontrol.inventory.policies.performance import Performance
from qcontrol.inventory.policies.simulation import Policy, Simulator
from qcontrol.inventory.policies.table_policy import RestockPolicy
from qcontrol.learning.dynamic_programming.solver import evaluate_policy

MAX_COST_RATIO = 1e9  # of `shortage` to `holding`
_EXACT_COST_TOLERANCE = 0.01
_FILL_RATE_TOLERANCE = 0.001  # a rule tuned on one sample may fall short by this on another


@dataclass(frozen=True)
class Plan:
    """A learned policy, its baselines and their costs.

    Attributes
    ----------
    demand : plants.Demand
    terms : plants.InventoryParameters
    fill_rate : float, optional
        The target, if any.
    policy : RestockPolicy
    rules : dict of Rule
        The best baseline of each type, and the current rule if there is one.
    cost : dict of float
        The long-run cost per period of "learned", "optimal" (None if too large) and each rule.
    exact : frozenset of str
        The keys of `cost` that are exact rather than simulated.
    performance : dict of Performance
        Each policy's metrics on common demands that were not used for tuning, except to set the
        levels for a fill-rate target.
    recommended : str
        "learned", unless a rule is significantly cheaper, or only a rule meets `fill_rate`.
    """

    demand: Demand
    terms: InventoryParameters
    fill_rate: float | None
    policy: RestockPolicy
    rules: dict[str, Rule]
    cost: dict[str, float | None]
    exact: frozenset[str]
    performance: dict[str, Performance] = field(repr=False)
    recommended: str

    @property
    def is_below_target(self) -> bool:
        """Whether order or capacity limits keep the recommended policy below `fill_rate`."""
        return self.performance[self.recommended].fill_rate < (self.fill_rate or 0) - 0.01


def validate_objective(terms: InventoryParameters, fill_rate: float | None) -> None:
    """Raise `InputError` if the target is infeasible or the optimal policy is degenerate."""
    if fill_rate is not None and require_number("fill_rate", fill_rate, above=0) >= 1:
        raise InputError(
            f"`fill_rate` must be a fraction below 1, such as 0.95; got {fill_rate:g}."
        )
    has_outdating_cost = terms.shelf_life is not None and terms.waste + terms.unit_cost > 0
    if not (terms.holding or has_outdating_cost or terms.capacity):
        raise InputError(
            "`holding` must be above 0, or the optimal stock is unbounded; got 0. Alternatively, "
            "pass `capacity`, or `shelf_life` with `waste`."
        )
    if terms.shortage > MAX_COST_RATIO * terms.holding and not (
        has_outdating_cost or terms.capacity
    ):
        raise InputError(
            f"`shortage` must be at most {MAX_COST_RATIO:g} times `holding`, {terms.holding:g}; "
            f"got {terms.shortage:g}."
        )
    if fill_rate and terms.shelf_life and terms.shelf_life < fill_rate * terms.review:
        raise InputError(
            f"`fill_rate` must be at most `shelf_life` / `review`, {terms.shelf_life} / "
            f"{terms.review}; got {fill_rate:g}. Reduce `review`."
        )
    if fill_rate is None and terms.shortage <= (0 if terms.backorders else terms.unit_cost):
        lower_bound = "0" if terms.backorders else f"`unit_cost`, {terms.unit_cost:g}"
        raise InputError(
            f"`shortage` must be above {lower_bound}, or it is optimal never to order; got "
            f"{terms.shortage:g}. Set it to the selling price plus any penalty."
        )


def optimize_policy(
    demand: Demand,
    terms: InventoryParameters,
    *,
    fill_rate: float | None = None,
    current_rule: Rule | None = None,
    compact: CompactSettings | None = None,
    budget: TrainingBudget = FULL_BUDGET,
    seed: int = 0,
) -> Plan:
    """Learn a policy and compare it with the baselines.

    Parameters
    ----------
    demand : plants.Demand
    terms : plants.InventoryParameters
    fill_rate : float, optional
        Minimize the cost subject to meeting this fraction of demand from stock.
    current_rule : Rule, optional
    compact : CompactSettings, optional
        Use a compact state even if the exact state is within the size limit.
    budget : TrainingBudget
    seed : int
    """
    validate_objective(terms, fill_rate)
    _validate_supply(demand, terms, fill_rate)
    tuning_simulator, test_simulator = _create_simulators(demand, terms, fill_rate, budget, seed)
    rules = optimize_baselines(demand, tuning_simulator, fill_rate)
    exact_costs: dict[str, float | None] = {}
    if fill_rate is not None:
        task, policy, exact_costs["optimal"] = learn_constrained_policy(
            demand, tuning_simulator, fill_rate, rules, compact, budget, seed
        )
    elif (task := find_finite_task(demand, terms, budget)) is None or compact is not None:
        policy = learn_compact_policy(demand, tuning_simulator, compact, budget, seed)
        if task and budget.is_exact:
            exact_costs["optimal"] = task.compute_optimal_cost()
    else:
        policy, learner = task.learn_policy(budget.sweep_updates, 2000 * budget.is_exact, seed)
        if budget.is_exact:
            learned_cost = -evaluate_policy(learner.mdp, learner.get_greedy_actions())
            optimal_cost = task.compute_optimal_cost(learner.mdp)
            optimal_cost = optimal_cost and min(optimal_cost, learned_cost or 0.0)
            exact_costs |= {"learned": learned_cost, "optimal": optimal_cost}

    if task and budget.is_exact and fill_rate is None:
        rules = _refine_baselines(task, rules, policy)
    if fill_rate is None:
        policies: dict[str, Policy] = {"learned": policy, **rules}
        performance = _map_distinct(test_simulator.simulate_policy, policies)
    else:
        # The longer sample sets the final levels, so that all policies meet the same target.
        arguments = demand, test_simulator, fill_rate, budget
        policy, learned_performance = calibrate_levels(policy, *arguments)
        calibrated = _map_distinct(lambda rule: calibrate_levels(rule, *arguments), rules)
        rules = {name: rule for name, (rule, _) in calibrated.items()}
        performance = {"learned": learned_performance}
        performance |= {name: metrics for name, (_, metrics) in calibrated.items()}
    if current_rule:
        rules["current"] = current_rule
        performance["current"] = test_simulator.simulate_policy(current_rule)
    if task and budget.is_exact:
        exact_costs |= _map_distinct(task.compute_rule_cost, rules)
    available_costs = {name: cost for name, cost in exact_costs.items() if cost is not None}
    # The learned policy is a control variate: all policies have nearly its sampling error.
    simulated_cost = performance["learned"].cost
    sampling_error = simulated_cost - available_costs.get("learned", simulated_cost)
    cost: dict[str, float | None] = {"learned": None, "optimal": None}
    cost |= {name: metrics.cost - sampling_error for name, metrics in performance.items()}
    cost |= available_costs
    recommended = select_best_policy(performance, fill_rate, budget.min_relative_saving)
    if fill_rate is None and recommended in available_costs:
        # A simulation misses stockouts that are rarer than its length, but exact costs do not.
        cheapest = min(
            filter(available_costs.__contains__, performance), key=available_costs.__getitem__
        )
        if available_costs[cheapest] < (1 - _EXACT_COST_TOLERANCE) * available_costs[recommended]:
            recommended = cheapest
    exact_names = frozenset(available_costs)
    return Plan(
        demand, terms, fill_rate, policy, rules, cost, exact_names, performance, recommended
    )


def select_best_policy(
    performance: dict[str, Performance], fill_rate: float | None, min_relative_saving: float
) -> str:
    """Return "learned", or the cheapest policy that significantly saves `min_relative_saving`.

    If only other policies meet `fill_rate`, return the cheapest of those.
    """
    learned, min_fill_rate = performance["learned"], (fill_rate or 0) - _FILL_RATE_TOLERANCE
    if learned.fill_rate < min_fill_rate:
        feasible = [name for name, run in performance.items() if run.fill_rate >= min_fill_rate]
        if feasible:
            return min(feasible, key=lambda name: performance[name].cost)
        min_fill_rate = learned.fill_rate - _FILL_RATE_TOLERANCE
    candidates = ["learned"]
    for name, metrics in performance.items():
        saving, half_width = learned.compute_cost_difference(metrics)
        is_cheaper = saving - half_width > min_relative_saving * learned.cost
        if is_cheaper and metrics.fill_rate >= min_fill_rate:
            candidates.append(name)
    return min(candidates, key=lambda name: performance[name].cost)


def _map_distinct[Value, Result](
    function: Callable[[Value], Result], values: dict[str, Value]
) -> dict[str, Result]:
    """Apply `function` once to each distinct value, as baselines often coincide."""
    results = {value: function(value) for value in dict.fromkeys(values.values())}
    return {name: results[value] for name, value in values.items()}


def _validate_supply(demand: Demand, terms: InventoryParameters, fill_rate: float | None) -> None:
    if demand.mean <= 0:
        raise InputError(f"`demand` must have a mean above 0; got {demand.mean:g}.")
    max_supply = terms.largest_order / terms.review
    if terms.backorders and max_supply <= demand.mean:
        raise InputError(
            f"`max_order` and `capacity` must allow more than the mean demand of {demand.mean:.4g} "
            f"per period, or backorders grow without bound; got {max_supply:g} per period."
        )
    if fill_rate and max_supply < fill_rate * demand.mean:
        raise InputError(
            f"`max_order` and `capacity` must allow {fill_rate * demand.mean:.4g} per period for a "
            f"fill rate of {fill_rate:g} at a mean demand of {demand.mean:.4g}; got {max_supply:g}."
        )


def _create_simulators(
    demand: Demand,
    terms: InventoryParameters,
    fill_rate: float | None,
    budget: TrainingBudget,
    seed: int,
) -> tuple[Simulator, Simulator]:
    """Return independent simulators for tuning and for testing."""
    # Rare orders, rare stockouts and heavy tails need longer runs for the same precision.
    stockout_factor = (
        terms.shortage_to_overage_ratio / 15 if fill_rate is None else 0.03 / (1 - fill_rate)
    )
    tail_factor = (demand.standard_deviation / demand.mean) ** 2 / 20
    length_factor = max(
        1.0, terms.compute_order_cycle(demand.mean) / 2, stockout_factor, tail_factor
    )
    length_factor = min(length_factor, 2 if budget.is_exact else 12)
    length_factor = round(length_factor)  # few distinct lengths, so that tables share variates
    length_factor /= 1 + (terms.state_size // 16) / 2
    return (
        Simulator.from_distribution(
            demand, terms, int(budget.tuning_periods * length_factor), seed, stream=0
        ),
        Simulator.from_distribution(
            demand, terms, int(budget.test_periods * length_factor), seed, stream=1
        ),
    )


def _refine_baselines(
    task: FiniteTask, rules: dict[str, Rule], policy: RestockPolicy
) -> dict[str, Rule]:
    rules = _map_distinct(task.refine_rule, rules)
    # Simulation noise can hide the lower of two local minima.
    if learned_rule := task.extract_rule(policy):
        candidates = rules["s_S"], learned_rule
        rules["s_S"] = min(candidates, key=lambda rule: task.compute_rule_cost(rule) or math.inf)
    return rules
