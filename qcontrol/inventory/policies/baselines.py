"""The classical baselines: base stock, capped base stock and (s, S)."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from plants.arrays import Floats
from plants.errors import InputError, require_number
from plants.inventory.demand import Demand
from plants.inventory.dynamics import InventoryParameters
from qcontrol.inventory.policies.baseline_search import (
    compute_initial_step,
    compute_penalized_cost,
    compute_search_resolution,
    minimize_level_and_shape,
    minimize_unimodal,
)
from qcontrol.inventory.policies.order_rules import compute_rule_quantity
from qcontrol.inventory.policies.simulation import RULE, PolicyArrays, Simulator

POLICY_NAMES = {
    "learned": "Q-learned",
    "optimal": "exact optimum",
    "base_stock": "base stock",
    "capped_base_stock": "capped base stock",
    "s_S": "(s, S)",
    "current": "current rule",
    "fixed_level": "fixed base stock",
}
BASELINE_NAMES = ("base_stock", "capped_base_stock", "s_S")
_COARSE_TRUNCATION_FACTOR = 8


@dataclass(frozen=True)
class Rule:
    """Order up to a level when the inventory position is at or below a reorder point.

    Attributes
    ----------
    level : float
        The order-up-to level.
    reorder_point : float, optional
        By default unbounded, which gives a base-stock rule.
    cap : float, optional
        The maximum order quantity, before order rounding.
    shifts : tuple of float
        Added to the level and the reorder point, one for each period of a cycle.

    Examples
    --------
    >>> rule = Rule(level=40, reorder_point=6)
    >>> rule.need(6), rule.need(7)
    (34.0, 0.0)
    """

    level: float
    reorder_point: float = math.inf
    cap: float = math.inf
    shifts: tuple[float, ...] = (0.0,)

    @classmethod
    def from_options(cls, reorder_point: float | None, order_up_to: float | None) -> Rule | None:
        """Return the user's current rule, or None if both options are None."""
        if order_up_to is None:
            if reorder_point is not None:
                raise InputError(
                    f"`reorder_point` requires `order_up_to`; got only a reorder point of "
                    f"{reorder_point!r}."
                )
            return None
        level = require_number("order_up_to", order_up_to, at_least=0)
        if reorder_point is None:
            return cls(level)
        return cls(level, require_number("reorder_point", reorder_point, at_most=level))

    def need(self, position: float) -> float:
        """Return the order quantity before order rounding, in the first period of the cycle."""
        shift = float(self.shifts[0])
        return max(0.0, compute_rule_quantity(self.parameters, shift, float(position)))

    @property
    def parameters(self) -> Floats:
        """The reorder point, the level and the cap, as `apply_rule` reads them."""
        return np.array([self.reorder_point, self.level, self.cap], dtype=np.float64)

    def shift_levels(self, offset: float) -> Rule:
        """Return the rule with `offset` added to its level and its reorder point."""
        return replace(self, level=self.level + offset, reorder_point=self.reorder_point + offset)

    def to_arrays(self) -> PolicyArrays:
        """Return the rule as the simulator reads it."""
        return PolicyArrays(RULE, self.parameters, np.array(self.shifts))

    def to_dict(self) -> dict[str, object]:
        """Return the parameters as plain data."""
        return {
            "level": self.level,
            "reorder_point": self.reorder_point,
            "cap": self.cap,
            "shifts": self.shifts,
        }

    def __str__(self) -> str:
        trigger = f"at {self.reorder_point:g} or less, " if self.reorder_point < self.level else ""
        cap = f", at most {self.cap:g}" if self.cap < self.level else ""
        seasonality = ", with seasonal shifts" if any(self.shifts) else ""
        return f"{trigger}up to {self.level:g}{cap}{seasonality}"


def list_lot_sizes(demand: Demand, terms: InventoryParameters) -> Floats:
    """Return candidates for S - s that bracket every local minimum of the cost."""
    economic_quantity = terms.compute_economic_order_quantity(demand.mean)
    small_lots = demand.standard_deviation * terms.review**0.5 * np.array([0, 0.25, 0.5])
    return np.append(small_lots, economic_quantity * np.arange(0.2, 1.5, 0.15))


def optimize_baselines(
    demand: Demand, simulator: Simulator, fill_rate: float | None = None
) -> dict[str, Rule]:
    """Return the best rule of each type on the demands of `simulator`.

    Under seasonal demand, the levels follow the mean demand over the lead time and review period.
    """
    terms, unit = simulator.terms, compute_search_resolution(demand, simulator.terms)
    horizon = terms.lead_time + terms.review
    phases = (np.arange(demand.season_length)[:, None] + np.arange(horizon)) % demand.season_length
    horizon_means = demand.means[phases].sum(axis=1)
    shifts = tuple(np.round((horizon_means - horizon * demand.mean) / unit) * unit)
    coarse_simulator = simulator.truncate_demands(_COARSE_TRUNCATION_FACTOR)
    step = int(compute_initial_step(demand, terms) / unit)

    def build_base_stock(level: int) -> Rule:
        return Rule(level * unit, shifts=shifts)

    def build_capped_base_stock(level: int, cap: int) -> Rule:
        return Rule(level * unit, cap=cap * unit, shifts=shifts)

    def build_reorder_rule(reorder_point: int, lot_size: int) -> Rule:
        return Rule((reorder_point + lot_size) * unit, reorder_point * unit, shifts=shifts)

    def compute_cost(rule: Rule) -> float:
        return compute_penalized_cost(simulator.simulate_policy(rule), fill_rate)

    def compute_coarse_cost(rule: Rule) -> float:
        return compute_penalized_cost(coarse_simulator.simulate_policy(rule), fill_rate)

    start = round(min(demand.mean * horizon, terms.capacity or math.inf) / unit)
    start = minimize_unimodal(
        lambda level: compute_coarse_cost(build_base_stock(level)), start, 2 * step
    )
    base_level = minimize_unimodal(
        lambda level: compute_cost(build_base_stock(level)), start, step // 4
    )
    base_stock = build_base_stock(base_level)

    def optimize_rule(build_rule: Callable[[int, int], Rule], shapes: Floats) -> Rule:
        parameters = minimize_level_and_shape(
            lambda level, shape: compute_coarse_cost(build_rule(level, shape)),
            lambda level, shape: compute_cost(build_rule(level, shape)),
            base_level,
            step // 2,
            map(int, shapes),
        )
        return min(base_stock, build_rule(*parameters), key=compute_cost)

    offsets = (
        demand.standard_deviation
        * terms.review**0.5
        * np.array([-0.6, -0.3, 0, 0.3, 0.7, 1.2, 2, 3.5])
    )
    caps = np.maximum(np.round((demand.mean * terms.review + offsets) / unit), 1)
    if demand.season_length > 1:
        caps = np.append(caps, np.round((demand.means.max() * terms.review + offsets[2:]) / unit))
    lot_sizes = np.maximum(np.round(list_lot_sizes(demand, terms) / unit), 1)
    return {
        "base_stock": base_stock,
        "capped_base_stock": optimize_rule(build_capped_base_stock, caps),
        "s_S": optimize_rule(build_reorder_rule, lot_sizes),
    }
