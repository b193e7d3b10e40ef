"""The parameters of a single-item, periodic-review inventory, and its one-period dynamics.

The state vector contains the phase (the period within the cycle); the on-hand inventory, with one
entry per period of remaining shelf life, oldest first, or one entry for a non-perishable item; and
the pipeline orders due in 1 to ``lead_time - 1`` periods. Backorders are negative inventory in the
newest on-hand entry.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from plants.arrays import Floats
from plants.errors import InputError, require_integer, require_number
from plants.jit import inlined, to_unsigned

MAX_PERIODS = 400  # of a lead time, a review period or a shelf life

# Indices in the parameter vector that the kernels read.
LEAD_TIME, REVIEW_PERIOD, CYCLE_LENGTH, AGE_CLASS_COUNT, IS_PERISHABLE, IS_LIFO, HAS_BACKORDERS = (
    range(7)
)
HOLDING_COST, SHORTAGE_COST, ORDER_COST, UNIT_COST, WASTE_COST = range(7, 12)
PACK_SIZE, MIN_ORDER, MAX_ORDER, CAPACITY = range(12, 16)
INVENTORY_PARAMETER_COUNT = 16
STRUCTURE_SIZE = HOLDING_COST  # the leading parameters, which set the trip counts and branches
PHASE, ON_HAND = 0, 1
_ROUNDING_TOLERANCE = 1e-9  # so that 0.3 is exactly three packs of 0.1


@dataclass(frozen=True, kw_only=True)
class InventoryParameters:
    """The costs, delays and order constraints of one item.

    The sequence of events in a period is: receive deliveries, order, serve demand, incur costs.

    Attributes
    ----------
    lead_time : int
        An order placed in period t serves demand in period t + lead_time.
    holding : float
        The holding cost per unit of unexpired ending inventory.
    shortage : float
        The shortage cost per lost sale or, with backorders, per backordered unit per period.
    order_cost, unit_cost, waste : float
        The fixed cost per order, the purchase cost per unit and the outdating cost per unit.
    backorders : bool
        Whether unmet demand is backordered. By default it is lost.
    review : int
        The review period: the number of periods between order opportunities.
    pack, min_order, max_order : float
        An order is zero, or a multiple of the batch size `pack` between the two limits.
    capacity : float, optional
        The maximum inventory position (on hand plus on order).
    shelf_life : int, optional
        The number of periods in which a delivered unit can be sold.
    issue : {"fifo", "lifo"}
        The issuing policy: oldest or newest units first.
    """

    lead_time: int
    holding: float
    shortage: float
    order_cost: float = 0.0
    unit_cost: float = 0.0
    waste: float = 0.0
    backorders: bool = False
    review: int = 1
    pack: float = 1.0
    min_order: float = 0.0
    max_order: float | None = None
    capacity: float | None = None
    shelf_life: int | None = None
    issue: Literal["fifo", "lifo"] = "fifo"

    def __post_init__(self) -> None:
        for name, minimum in (("lead_time", 0), ("review", 1), ("shelf_life", 1)):
            if (value := getattr(self, name)) is not None or name != "shelf_life":
                integer = require_integer(name, value, at_least=minimum, at_most=MAX_PERIODS)
                object.__setattr__(self, name, integer)
        for name in ("holding", "shortage", "order_cost", "unit_cost", "waste", "min_order"):
            value = require_number(name, getattr(self, name), at_least=0)
            object.__setattr__(self, name, value)
        object.__setattr__(self, "pack", require_number("pack", self.pack, above=0))
        if self.issue not in ("fifo", "lifo"):
            raise InputError(f"`issue` must be 'fifo' or 'lifo'; got {self.issue!r}.")
        for name in ("max_order", "capacity"):
            if (value := getattr(self, name)) is None:
                continue
            object.__setattr__(self, name, require_number(name, value, above=0))
            if self.smallest_order > value + _ROUNDING_TOLERANCE:
                raise InputError(
                    f"`{name}` must be at least the smallest order, which is "
                    f"{self.smallest_order:g} for `pack={self.pack:g}` and "
                    f"`min_order={self.min_order:g}`; got {value:g}."
                )

    @property
    def smallest_order(self) -> float:
        """The smallest nonzero order quantity."""
        return self.pack * max(1, math.ceil(self.min_order / self.pack - _ROUNDING_TOLERANCE))

    @property
    def largest_order(self) -> float:
        """The largest order quantity, which may be infinite."""
        limit = min(self.max_order or math.inf, self.capacity or math.inf)
        return float(self.pack * np.floor(limit / self.pack + _ROUNDING_TOLERANCE))

    @property
    def age_class_count(self) -> int:
        """The number of age classes of the on-hand inventory."""
        return self.shelf_life or 1

    @property
    def state_size(self) -> int:
        """The number of entries in a state."""
        return ON_HAND + self.age_class_count + max(self.lead_time - 1, 0)

    def compute_economic_order_quantity(self, mean: float) -> float:
        """Return the economic order quantity (EOQ), capped by the shelf life and order limit."""
        effective_holding_cost = self.holding or 1e-9
        if self.backorders and self.shortage:
            effective_holding_cost *= self.shortage / (effective_holding_cost + self.shortage)
        quantity = math.sqrt(2 * self.order_cost * mean / effective_holding_cost)
        shelf_life_demand = mean * self.shelf_life if self.shelf_life else math.inf
        return min(quantity, shelf_life_demand, self.largest_order)

    def compute_order_cycle(self, mean: float) -> float:
        """Return the typical number of periods between two orders, at a mean demand of `mean`."""
        lot_size = max(self.compute_economic_order_quantity(mean), self.smallest_order)
        return max(self.review, lot_size / mean)

    @property
    def shortage_to_overage_ratio(self) -> float:
        """Shortage over overage cost, at most 1000: about the periods between stockouts."""
        return min(self.shortage / ((self.holding + self.waste / self.age_class_count) or 1), 1000)

    def to_vector(self, season: int = 1) -> Floats:
        """Return the kernels' parameter vector, for a demand cycle of `season` periods."""
        timing = [self.lead_time, self.review, math.lcm(season, self.review), self.age_class_count]
        flags = [self.shelf_life is not None, self.issue == "lifo", self.backorders]
        costs = [self.holding, self.shortage, self.order_cost, self.unit_cost, self.waste]
        limits = [self.pack, self.smallest_order, self.largest_order, self.capacity or math.inf]
        return np.array([*timing, *flags, *costs, *limits], dtype=np.float64)


@inlined
def get_state_size(parameters: Floats) -> int:
    """Return the number of entries in a state."""
    return ON_HAND + int(parameters[AGE_CLASS_COUNT]) + max(int(parameters[LEAD_TIME]) - 1, 0)


@inlined
def compute_inventory_position(parameters: Floats, state: Floats) -> float:
    """Return the inventory position: on hand plus on order, minus backorders."""
    total: float = state[ON_HAND]
    for index in range(to_unsigned(ON_HAND + 1), to_unsigned(get_state_size(parameters))):
        total += state[index]
    return total


@inlined
def is_review_period(parameters: Floats, state: Floats) -> bool:
    """Return whether this is a review period."""
    return bool(
        parameters[REVIEW_PERIOD] == 1 or int(state[PHASE]) % int(parameters[REVIEW_PERIOD]) == 0
    )


@inlined
def round_order(parameters: Floats, quantity: float, inventory_position: float) -> float:
    """Apply order rounding: round `quantity` up to a multiple of the pack size.

    A positive quantity is raised to the minimum order. The result is then capped by the maximum
    order and by the capacity above `inventory_position`; it is 0 if no feasible order remains.
    """
    pack = parameters[PACK_SIZE]
    rounded_quantity = (
        np.ceil(quantity - _ROUNDING_TOLERANCE)
        if pack == 1
        else np.ceil(quantity / pack - _ROUNDING_TOLERANCE) * pack
    )
    order = max(rounded_quantity, parameters[MIN_ORDER]) if quantity > _ROUNDING_TOLERANCE else 0.0
    if parameters[MAX_ORDER] == np.inf:  # implies an infinite capacity
        return float(order)
    order = min(order, parameters[MAX_ORDER])
    if inventory_position + order > parameters[CAPACITY]:
        order = (
            np.floor((parameters[CAPACITY] - inventory_position) / pack + _ROUNDING_TOLERANCE)
            * pack
        )
        if order < parameters[MIN_ORDER] - _ROUNDING_TOLERANCE:
            return 0.0
    return float(order)


@inlined
def simulate_period(
    parameters: Floats, state: Floats, order: float, demand: float
) -> tuple[float, float, float, float]:
    """Place `order`, serve `demand` and receive the next delivery, updating `state` in place.

    Returns the cost, the demand not served from stock, the ending inventory and the expired units.
    """
    newest_index, state_size = (
        to_unsigned(parameters[AGE_CLASS_COUNT]),
        to_unsigned(get_state_size(parameters)),
    )
    one = to_unsigned(1)
    if parameters[LEAD_TIME] == 0:
        state[newest_index] += order
    if parameters[IS_PERISHABLE]:
        unmet_demand, ending_inventory, expired = _issue_and_age_stock(parameters, state, demand)
    else:
        unmet_demand, ending_inventory, expired = (
            max(demand - state[ON_HAND], 0.0),
            max(state[ON_HAND] - demand, 0.0),
            0.0,
        )
        state[ON_HAND] = ending_inventory
    if parameters[HAS_BACKORDERS]:
        state[newest_index] -= unmet_demand
    if parameters[LEAD_TIME] > 0:
        arriving = order
        for index in range(one, state_size - newest_index):
            arriving, state[state_size - index] = state[state_size - index], arriving
        state[newest_index] += arriving
    state[PHASE] = state[PHASE] + 1 if state[PHASE] + 1 < parameters[CYCLE_LENGTH] else 0.0
    cost = (
        parameters[HOLDING_COST] * ending_inventory
        + parameters[SHORTAGE_COST] * unmet_demand
        + parameters[WASTE_COST] * expired
    )
    cost += parameters[UNIT_COST] * order + parameters[ORDER_COST] * (order > 0)
    return cost, min(unmet_demand, demand), ending_inventory, expired


@inlined
def _issue_and_age_stock(
    parameters: Floats, state: Floats, demand: float
) -> tuple[float, float, float]:
    age_count = int(parameters[AGE_CLASS_COUNT])
    unmet_demand = demand - min(state[age_count], 0.0)
    state[age_count] = max(state[age_count], 0.0)
    for issue_rank in range(age_count):
        index = age_count - issue_rank if parameters[IS_LIFO] else ON_HAND + issue_rank
        sold = min(state[index], unmet_demand)
        state[index] -= sold
        unmet_demand -= sold
    expired, ending_inventory = state[ON_HAND], 0.0
    for index in range(ON_HAND, age_count):
        state[index] = state[index + 1]
        ending_inventory += state[index]
    state[age_count] = 0.0
    return unmet_demand, ending_inventory, expired
