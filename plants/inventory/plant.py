"""A single-item inventory as a finite plant, whose action is the order quantity."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from plants.arrays import Floats
from plants.base import RUNNING, Axis, Plant
from plants.errors import InputError
from plants.inventory.demand import Demand
from plants.inventory.dynamics import (
    AGE_CLASS_COUNT,
    INVENTORY_PARAMETER_COUNT,
    MIN_ORDER,
    PACK_SIZE,
    PHASE,
    InventoryParameters,
    compute_inventory_position,
    is_review_period,
    simulate_period,
)
from plants.jit import inlined, kernel

MAX_ORDER_SIZES = 100_000
_MAX_STATE_ENTRIES = 200_000_000
_MAX_CONVOLUTION_UNITS = 3000  # above this, quantiles are approximated from the mean and variance
MAX_POSITION, MAX_BACKORDERS = INVENTORY_PARAMETER_COUNT, INVENTORY_PARAMETER_COUNT + 1


@dataclass(frozen=True)
class InventoryBounds:
    """The bounds that make an inventory's state and action spaces finite.

    Attributes
    ----------
    max_order : int
        The maximum order quantity.
    position : int
        The maximum inventory position.
    max_backorders : int
        The maximum number of backorders; any excess is dropped from the state.
    """

    max_order: int
    position: int
    max_backorders: int

    @classmethod
    def from_demand(cls, demand: Demand, terms: InventoryParameters) -> InventoryBounds:
        """Return bounds that do not constrain the optimal policy.

        With lost sales, the optimal inventory position is at most the newsvendor quantile of the
        demand until the next order arrives, and the optimal order is at most that quantile for one
        review period (Morton, 1969). Order costs, packs and backorders add margins.
        """
        overage_cost = terms.holding
        if terms.shelf_life is not None and terms.shelf_life <= terms.review:
            overage_cost = min(overage_cost, terms.waste + terms.unit_cost)
        stockout_probability = overage_cost / ((terms.shortage * terms.review + overage_cost) or 1)
        critical_ratio = 1 - max(stockout_probability or 1e-6, 1e-10)
        horizon = terms.lead_time + terms.review
        lot_size = (
            1.3 * terms.compute_economic_order_quantity(float(demand.means.max()))
            + terms.smallest_order
            - 1
        )
        max_order = _compute_demand_quantile(demand, terms.review, critical_ratio) + lot_size
        max_position = _compute_demand_quantile(demand, horizon, critical_ratio) + lot_size
        max_backorders = 0.0
        if terms.backorders:
            max_order = max(
                max_order, _compute_demand_quantile(demand, terms.review, 1 - 1e-7) + lot_size
            )
            max_backorders = _compute_demand_quantile(demand, horizon, 1 - 1e-9) + lot_size
        if max_order > terms.largest_order:
            # The order limit binds, so stock is built up in advance and backlogs clear slowly.
            excess = max_order - terms.largest_order
            max_position, max_backorders = (
                max_position + 3 * excess,
                max_backorders and max_backorders + 10 * excess,
            )
        max_order = min(max(max_order, terms.smallest_order), terms.largest_order)
        max_position = max(max_position, max_order)
        if terms.backorders and terms.shelf_life is None:  # one order can clear any backlog
            max_order = min(max_position + max_backorders, terms.largest_order)
        if terms.shelf_life is not None:  # nearly expired stock may not replace an order
            max_position = max(
                max_position, max_order * math.ceil((terms.state_size + 1) / terms.review)
            )
        return cls(
            int(max_order), int(min(max_position, terms.capacity or math.inf)), int(max_backorders)
        )

    def compute_demand_ceiling(self, terms: InventoryParameters) -> float:
        """Return the demand above which all excess is lost, so that only the tail mean matters."""
        on_hand = (
            self.position if terms.shelf_life is None else terms.age_class_count * self.max_order
        )
        return math.inf if terms.backorders else min(on_hand, self.position) + 1

    def build_axes(self, terms: InventoryParameters, season: int) -> list[Axis]:
        """Return the range of each entry of the state."""
        cycle_length = math.lcm(season, terms.review)
        if terms.shelf_life is None:
            ranges = [("on hand", -self.max_backorders, self.position)]
        else:
            ranges = [
                (f"expires in {remaining_life}", 0, self.max_order)
                for remaining_life in range(1, terms.age_class_count + 1)
            ]
            # With zero lead time, the newest age class is empty until the order arrives.
            ranges[-1] = (
                ranges[-1][0],
                -self.max_backorders,
                self.max_order * (terms.lead_time > 0),
            )
        ranges += [
            (f"due in {periods_until_due}", 0, self.max_order)
            for periods_until_due in range(1, terms.lead_time)
        ]
        return [
            Axis(*axis_range, whole=True)
            for axis_range in [("period", 0, cycle_length - 1), *ranges]
        ]


def _compute_demand_quantile(demand: Demand, periods: int, probability: float) -> float:
    """Return the maximum, over all phases, of a quantile of the total demand in `periods`."""
    mean, variance = demand.means.max() * periods, demand.variances.max() * periods
    approximation = float(mean + (-2 * variance * math.log(1 - probability)) ** 0.5)
    if mean > _MAX_CONVOLUTION_UNITS:
        return approximation
    totals = (
        demand.compute_total_pmf(first_period, periods, _MAX_CONVOLUTION_UNITS)
        for first_period in range(demand.season_length)
    )
    quantile = float(max(np.searchsorted(total.cumsum(), probability) for total in totals))
    return quantile if quantile <= _MAX_CONVOLUTION_UNITS else max(quantile, approximation)


class Inventory(Plant):
    """A single-item inventory. The reward is the negated period cost; episodes never terminate.

    The observation is the phase, the on-hand inventory (by remaining shelf life, if perishable)
    and the pipeline orders.

    Parameters
    ----------
    demand : Demand or str
        An integer-valued distribution, such as ``"poisson:5"``.
    terms : InventoryParameters, optional
    bounds : InventoryBounds, optional
        By default, wide enough for the optimal policy.
    max_steps : int, optional
    **settings
        The fields of `InventoryParameters`, as an alternative to `terms`.

    Attributes
    ----------
    quantities : ndarray
        The order quantity of each action.

    Examples
    --------
    >>> Inventory("poisson:5", lead_time=2, holding=1, shortage=4).quantities.max()
    np.float64(7.0)
    """

    def __init__(
        self,
        demand: Demand | str,
        terms: InventoryParameters | None = None,
        *,
        bounds: InventoryBounds | None = None,
        max_steps: int | None = None,
        **settings: Any,
    ) -> None:
        if terms is not None and settings:
            raise InputError(
                "Pass either `terms` or its fields, not both; got `terms` and "
                f"{', '.join(settings)}."
            )
        self.demand = Demand.from_string(demand) if isinstance(demand, str) else demand
        self.terms = terms or InventoryParameters(**settings)
        if not self.demand.is_integer or self.terms.pack % 1:
            raise InputError(
                "`demand` and `pack` must be integer-valued in a finite inventory; got "
                f"{self.demand.name} and `pack={self.terms.pack:g}`. Use a smaller unit."
            )
        self.bounds = bounds or InventoryBounds.from_demand(self.demand, self.terms)
        if self.bounds.max_order / self.terms.pack > MAX_ORDER_SIZES:
            raise InputError(
                f"The number of order quantities must be at most {MAX_ORDER_SIZES:,}; got "
                f"{self.bounds.max_order / self.terms.pack:,.0f}. Increase `pack`."
            )
        sizes = np.arange(self.terms.smallest_order, self.bounds.max_order + 1, self.terms.pack)
        self.quantities = np.append(0.0, sizes)
        super().__init__(
            _step_inventory,
            start=np.zeros(self.terms.state_size),
            observed=self.bounds.build_axes(self.terms, self.demand.season_length),
            actions=[f"{quantity:.0f}" for quantity in self.quantities],
            parameters=[
                *self.terms.to_vector(self.demand.season_length),
                *(self.bounds.position, self.bounds.max_backorders),
            ],
            disturbance=self.demand.to_outcomes(self.bounds.compute_demand_ceiling(self.terms)),
            allowed=is_order_allowed,
            max_steps=max_steps,
            terminates=False,
        )

    def enumerate_states(self) -> Floats:
        """Enumerate the states whose inventory position is within the bounds."""
        states, positions = np.zeros((1, 0)), np.zeros(1)
        for index, axis in enumerate(self.observed):
            values = np.arange(axis.low, axis.high + 1.0)
            if len(states) * len(values) * len(self.observed) > _MAX_STATE_ENTRIES:
                raise InputError(
                    "The inventory has too many states to enumerate: the limit is "
                    f"{_MAX_STATE_ENTRIES:,} array entries. Use qcontrol.restock."
                )
            totals = positions[:, np.newaxis] + (values if index != PHASE else 0 * values)
            backorder_allowance = (
                self.bounds.max_backorders if index < self.terms.age_class_count else 0
            )
            rows, columns = np.nonzero(totals <= self.bounds.position + backorder_allowance)
            states, positions = (
                np.column_stack([states[rows], values[columns]]),
                totals[rows, columns],
            )
        return np.ascontiguousarray(states)


@kernel
def get_order_quantity(parameters: Floats, action: int) -> float:
    """Return the order quantity of an action."""
    return float(parameters[MIN_ORDER] + (action - 1) * parameters[PACK_SIZE]) if action else 0.0


@kernel
def is_order_allowed(parameters: Floats, state: Floats, action: int) -> bool:
    """Allow a nonzero order only in a review period and within the inventory position bound."""
    inventory_position = compute_inventory_position(parameters, state) + get_order_quantity(
        parameters, action
    )
    return action == 0 or (
        is_review_period(parameters, state) and inventory_position <= parameters[MAX_POSITION]
    )


@inlined
def get_period_demand(phase: float, disturbance: Floats) -> float:
    """Return the demand at `phase` from a row of `Demand.to_outcomes`."""
    return float(disturbance[int(phase) % len(disturbance) if len(disturbance) > 1 else 0])


@inlined
def simulate_bounded_period(
    parameters: Floats, state: Floats, order: float, disturbance: Floats
) -> float:
    """Simulate one period, drop backorders beyond the bound, and return the cost."""
    cost = simulate_period(parameters, state, order, get_period_demand(state[PHASE], disturbance))[
        0
    ]
    newest_index = int(parameters[AGE_CLASS_COUNT])
    state[newest_index] = max(state[newest_index], -parameters[MAX_BACKORDERS])
    return cost


@kernel
def _step_inventory(
    parameters: Floats, state: Floats, action: int, disturbance: Floats
) -> tuple[float, int]:
    return -simulate_bounded_period(
        parameters, state, get_order_quantity(parameters, action), disturbance
    ), RUNNING
