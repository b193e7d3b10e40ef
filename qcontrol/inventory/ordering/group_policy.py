"""The orders of a group of items in one period, by their learned tables or by a baseline."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from plants.arrays import Floats
from plants.errors import InputError
from plants.inventory.dynamics import HOLDING_COST, ON_HAND, PHASE, InventoryParameters
from qcontrol.forecasting.combination import compute_unit_variance
from qcontrol.inventory.optimization import Plan
from qcontrol.inventory.ordering.policy_assignment import PolicyAssignment
from qcontrol.inventory.policies.order_rules import CAP, RULE_SIZE, compute_rule_order
from qcontrol.inventory.policies.table_policy import (
    DemandForecast,
    RestockPolicy,
    compute_cover_periods,
    compute_delivery_credit,
)


class GroupOrderPolicy:
    """A group's tables and rules, rescaled to each item's forecast. Arrays have a row per item.

    Parameters
    ----------
    assignment : PolicyAssignment
    plans : sequence
        For each of `assignment.specs`: its plan, its error, or None if no demand is forecast.
    fixed_rules : ndarray, optional
        Each item's fixed base stock, as `Rule.parameters`.

    Attributes
    ----------
    group : ItemGroup
    has_error : ndarray of bool
        No table could be learned.
    scale : ndarray
        The mean demand that the order covers, divided by the table's mean training demand.
    """

    def __init__(
        self,
        assignment: PolicyAssignment,
        plans: Sequence[Plan | InputError | None],
        fixed_rules: Floats | None = None,
    ) -> None:
        self.group, self._plan_indices = assignment.group, assignment.spec_indices
        self._plans, self._fixed_rules = plans, fixed_rules
        self.has_error = np.array([isinstance(plan, InputError) for plan in plans])[
            self._plan_indices
        ]
        self._training_mean, training_sd, self._is_integer = self._gather_values(
            lambda plan: (plan.demand.mean, plan.demand.standard_deviation, plan.demand.is_integer),
            (1, 0, 1),
        )
        self.scale = np.where(self._plan_indices, assignment.covered_means / self._training_mean, 1)
        self._cover = compute_cover_periods(self.group.terms, self._training_mean)
        self._means = assignment.forecast_means
        unit_variance = compute_unit_variance(self._training_mean * self.scale)
        dispersion = (training_sd * self.scale) ** 2 / unit_variance
        self._variances = dispersion[:, np.newaxis] * compute_unit_variance(self._means)

    def _gather_values(self, get_values: Callable[[Plan], ArrayLike], default: ArrayLike) -> Floats:
        """Return values of each item's plan, shape (values, items)."""
        rows = [get_values(plan) if isinstance(plan, Plan) else default for plan in self._plans]
        return np.array(rows, dtype=np.float64)[self._plan_indices].T

    def get_plan(self, item_index: int) -> Plan | None:
        """Return an item's plan, or None if it has no forecast demand. Raise its error, if any."""
        if isinstance(plan := self._plans[int(self._plan_indices[item_index])], InputError):
            raise plan
        return plan

    def build_item_policy(
        self, item_index: int, plan: Plan, terms: InventoryParameters
    ) -> RestockPolicy:
        """Return the table of `plan` with an item's own terms and forecast."""
        forecast = DemandForecast(
            means=self._means[item_index],
            variances=self._variances[item_index],
            scale=float(self.scale[item_index]),
            cover=int(self._cover[item_index]),
        )
        return replace(plan.policy, terms=terms, forecast=forecast)

    def estimate_cost(self, item_index: int, plan: Plan, policy_name: str) -> float | None:
        """Return a policy's long-run cost per period, at an item's volume and costs."""
        if policy_name not in plan.performance:
            return None
        cost_factor = (
            self.group.item_terms[item_index, HOLDING_COST] / (plan.terms.holding or 1) or 1
        )
        cost = plan.performance[policy_name].cost * self.scale[item_index] * cost_factor
        return float(f"{cost:.4g}")

    def compute_rules(
        self, policy_name: str, states: Floats, credits: Floats | float = 0.0
    ) -> Floats:
        """Return the `Rule.parameters` that reproduce the orders of a policy in `states`."""
        if policy_name != "learned":
            return self.get_baseline_parameters(policy_name)
        rules = np.full((len(states), RULE_SIZE), np.inf)  # an unbounded level orders the cap
        rules[:, CAP] = self._compute_learned_quantities(states, credits)
        return rules

    def get_baseline_parameters(self, policy_name: str) -> Floats:
        """Return the `Rule.parameters` of a baseline, rescaled to each item's forecast."""
        if policy_name == "current":
            return self.group.current_rules
        if policy_name == "fixed_level":
            assert self._fixed_rules is not None
            return self._fixed_rules
        reorder_point, level, cap = self._gather_values(
            lambda plan: plan.rules[policy_name].parameters, (0, 0, 0)
        )
        horizon = self.group.terms.lead_time + self.group.terms.review
        # The reorder point scales with demand over the horizon; the lot size and the cap scale
        # with the demand that the order covers.
        trigger = np.minimum(reorder_point, level)
        horizon_demand = self._means[:, :horizon].sum(axis=1)
        scaled_trigger = trigger * horizon_demand / (horizon * self._training_mean)
        reorder_point = np.where(reorder_point < level, scaled_trigger, reorder_point)
        level = scaled_trigger + (level - trigger) * self.scale
        rules = np.column_stack([reorder_point, level, cap * self.scale])
        rules = np.where(self._is_integer[:, np.newaxis], rules.round(), rules.round(6))
        rules[(rules[:, CAP] == 0) & (cap > 0), CAP] = 1
        return rules

    def _compute_learned_quantities(self, states: Floats, credits: Floats | float) -> Floats:
        # After sorting by plan, the items of each plan are one slice.
        sorted_items = np.argsort(self._plan_indices, kind="stable")
        stops = np.bincount(self._plan_indices, minlength=len(self._plans)).cumsum().tolist()
        scale = self.scale[sorted_items, np.newaxis]
        states, credits = states[sorted_items] / scale, (credits / self.scale)[sorted_items]
        states[:, PHASE] = 0  # only the orders of review periods are placed
        horizon = self.group.terms.lead_time + self.group.terms.review
        means = self._means[sorted_items, :horizon] / scale
        variances = self._variances[sorted_items, :horizon] / scale**2
        quantities = np.zeros(len(sorted_items))
        for plan, start, stop in zip(self._plans, [0, *stops[:-1]], stops, strict=True):
            if isinstance(plan, Plan):
                rows = slice(start, stop)
                quantities[sorted_items[rows]] = plan.policy.compute_quantities(
                    states[rows], credits[rows], (means[rows], variances[rows])
                )
        return quantities * self.scale

    def compute_orders(
        self,
        policy_names: Sequence[str],
        states: Floats,
        late_deliveries: Sequence[Sequence[float]] = (),
    ) -> list[float]:
        """Return each item's order under its entry of `policy_names`.

        `late_deliveries` holds each item's deliveries from the arrival of this order on.
        """
        credits, late_totals = np.zeros((2, len(states)))
        for index, deliveries in enumerate(late_deliveries):
            if deliveries:
                demands = self._means[index, self.group.terms.lead_time :][: self._cover[index]]
                credits[index] = compute_delivery_credit(deliveries, demands)
                late_totals[index] = sum(deliveries)
        rules = {name: self.compute_rules(name, states, credits) for name in set(policy_names)}
        terms, positions = self.group.item_terms, states[:, ON_HAND:].sum(axis=1)
        effective, actual = positions + credits, positions + late_totals
        return [
            compute_rule_order(
                terms[index], rules[name][index], 0.0, effective[index], actual[index]
            )
            for index, name in enumerate(policy_names)
        ]
