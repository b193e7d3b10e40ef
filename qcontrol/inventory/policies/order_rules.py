"""Apply an inventory rule: the only implementation, for simulation, exact costs and orders.

A rule is an array of reorder point, order-up-to level and cap. That covers base-stock, capped
base-stock and (s, S) rules. Order rounding, to packs and limits, is in `plants.inventory.dynamics`.
"""

import numpy as np

from plants.arrays import Floats
from plants.inventory.dynamics import (
    PHASE,
    compute_inventory_position,
    is_review_period,
    round_order,
)
from plants.jit import inlined

REORDER_POINT, LEVEL, CAP = range(3)
RULE_SIZE = 3
NO_SHIFTS = np.zeros(1)


@inlined
def apply_rule(terms: Floats, rule: Floats, shifts: Floats, state: Floats) -> float:
    """Return the order that `rule` places in `state`. It is 0 outside a review period.

    `shifts` is added to the reorder point and the level, with one value for each period of a cycle.
    """
    if not is_review_period(terms, state):
        return 0.0
    shift = shifts[int(state[PHASE]) % len(shifts)] if len(shifts) > 1 else shifts[0]
    inventory_position = compute_inventory_position(terms, state)
    return compute_rule_order(terms, rule, shift, inventory_position, inventory_position)


@inlined
def compute_rule_order(
    terms: Floats, rule: Floats, shift: float, effective_position: float, inventory_position: float
) -> float:
    """Return the order of `rule` in a review period, after order rounding.

    The rule reads `effective_position`, which may discount deliveries that arrive after the new
    order. The capacity applies to `inventory_position`.
    """
    quantity = compute_rule_quantity(rule, shift, effective_position)
    return round_order(terms, quantity, inventory_position)


@inlined
def compute_rule_quantity(rule: Floats, shift: float, inventory_position: float) -> float:
    """Return the order quantity of `rule`, before order rounding."""
    reorder_point, level, cap = rule[REORDER_POINT] + shift, rule[LEVEL] + shift, rule[CAP]
    quantity: float = min(level - inventory_position, cap)
    return quantity if inventory_position <= reorder_point else 0.0


@inlined
def compute_order_up_to_quantity(level: float, threshold: float, projected: float) -> float:
    """Return the quantity that raises `projected` to `level`, or 0 if it is at most `threshold`."""
    return level - projected if level - projected > threshold else 0.0
