"""Select each item's policy and compute its order for the first period after a history."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from plants.arrays import Bools
from plants.errors import InputError
from qcontrol.inventory.formatting import describe_terms
from qcontrol.inventory.ordering.backtest import run_backtest
from qcontrol.inventory.ordering.group_policy import GroupOrderPolicy
from qcontrol.inventory.ordering.items import Item
from qcontrol.inventory.ordering.order_data import ItemOrder
from qcontrol.inventory.ordering.orders import Orders
from qcontrol.inventory.ordering.planner import Planner
from qcontrol.inventory.outputs import build_policy_path
from qcontrol.inventory.policies.order_rules import LEVEL, REORDER_POINT
from qcontrol.inventory.policies.table_policy import RestockPolicy, build_state
from qcontrol.readers.sales.history import SalesHistory
from qcontrol.reporting.text import format_count

# The flags in the `note` column of orders.csv.
_INSUFFICIENT_DATA = "thin data"
_NO_DEMAND = "no demand expected on arrival"
_STALE_DATA = "no recent figures"
_INFEASIBLE_TARGET = "fill rate out of reach"
_CAPPED_SPIKE = "spike capped"
_NEVER_ORDERED = "never ordered"
_SKIPPED_PREFIX = "skipped: "
_FLAG_EXPLANATIONS = {
    _INSUFFICIENT_DATA: "check their orders",
    _STALE_DATA: "none is ordered",
    _NEVER_ORDERED: "at these costs, losing every sale is cheaper than the minimum order",
    _INFEASIBLE_TARGET: "raise their order or capacity limits",
    _CAPPED_SPIKE: "an isolated outlier was capped for the forecast",
}
_STALE_PERIODS = {"day": 60, "week": 13, "month": 6, "period": 30}
_MAX_SKIP_NOTES = 5


class _Decision(NamedTuple):
    values: dict[str, Any]  # fields of ItemOrder
    flags: list[str]
    policy: RestockPolicy | None = None

    @classmethod
    def from_error(cls, error: object) -> _Decision:
        return cls({"order": None, "policy": ""}, [f"{_SKIPPED_PREFIX}{error}"])


def compute_orders(
    history: SalesHistory, items: list[Item | None], planner: Planner, *, with_backtest: bool
) -> Orders:
    """Compute every item's order. An item with an error is skipped, unless all have one."""
    notes = list(history.notes)
    backtest = run_backtest(history, planner) if with_backtest else None
    if with_backtest and backtest is None:
        notes.append("The history is too short for a back-test.")
    if backtest and (untested_count := sum(map(bool, planner.settings)) - backtest.item_count):
        notes.append(
            f"The back-test excludes {format_count(untested_count, 'item')} with a lead time too "
            "long for the history."
        )
    item_settings = [item.settings for item in items if item and item.settings]
    has_current_rule = any(settings.current_rule for settings in item_settings)
    if has_current_rule and not (backtest and "current" in backtest.by_item):
        notes.append(
            "The current rule was not compared: that requires a back-test and every item's rule."
        )
    forecast = planner.compute_forecast(history)
    selected = backtest.selected_policies if backtest else ["learned"] * len(items)
    fixed_rules = None
    if "fixed_level" in selected:
        fixed_rules = planner.optimize_fixed_rules(history, cap_orders=True)
    recent_sales = history.sales[:, -_STALE_PERIODS[history.period] :]
    is_stale = np.isnan(recent_sales).all(axis=1) & (forecast.usable_period_counts > 0)
    decisions = {
        row: _Decision.from_error(item.error_message)
        for row, item in enumerate(items)
        if item and not item.settings
    }
    for group_policy in planner.build_group_policies(
        planner.assign_policies(forecast), fixed_rules
    ):
        decisions |= _decide_group_orders(group_policy, items, selected, is_stale)

    data_flags = {
        _STALE_DATA: is_stale,
        _INSUFFICIENT_DATA: forecast.has_insufficient_data,
        _CAPPED_SPIKE: forecast.has_capped_spike,
    }
    orders, policies, rows, labels = [], {}, sorted(decisions), history.labels
    order_date = None if history.order_date is None else str(history.order_date)
    for row in rows:
        item, (values, flags, policy) = items[row], decisions[row]
        assert item is not None
        if values["policy"]:
            flags = [*(flag for flag, mask in data_flags.items() if mask[row]), *flags]
        if policy:
            policies[labels[row]] = policy
        if item.on_hand is None:
            values |= {"order": None, "on_hand": None, "on_order": None}
        else:
            values["on_hand"] = _round_significant(item.on_hand)
            values["on_order"] = _round_significant(sum(item.due))
        orders.append(
            ItemOrder(
                labels[row],
                note="; ".join(flags),
                order_date=order_date,
                mean_demand=float(forecast.historical_means[row]),
                usable_periods=int(forecast.usable_period_counts[row]),
                returned=_round_significant(history.returned_quantities[row]),
                policy_file=build_policy_path(history.keys[row]) if policy else "",
                **values,
            )
        )
    if all(order.is_skipped for order in orders):
        raise InputError(f"Item {orders[0].item}: {orders[0].note.removeprefix(_SKIPPED_PREFIX)}")
    notes += _build_item_notes(orders, policies)
    if backtest and (inconclusive_count := backtest.is_inconclusive[rows].sum()):
        notes.append(
            f"For {inconclusive_count:,} of {len(orders):,} items a baseline was cheaper in the "
            "back-test, but on too few sales to be significant, so it was not used."
        )
    fill_rates = {settings.fill_rate for settings in item_settings}
    item_counts: Counter[str] = Counter()
    for settings, count in Counter(item_settings).items():
        item_counts[describe_terms(settings.terms, settings.fill_rate)] += count
    return Orders(
        items=orders,
        policies=policies,
        backtest=backtest,
        history=history,
        forecast=forecast,
        rows=rows,
        fill_rate=fill_rates.pop() if len(fill_rates) == 1 else None,
        table_count=len({id(policy.table) for policy in policies.values()}),
        notes=notes,
        item_counts_by_terms=dict(item_counts.most_common()),
    )


def _decide_group_orders(
    policy: GroupOrderPolicy, items: list[Item | None], selected: list[str], is_stale: Bools
) -> dict[int, _Decision]:
    """Return the decision for each item of a group, by its row in the history."""
    rows, terms = policy.group.rows.tolist(), policy.group.terms
    states, names = np.zeros((len(rows), terms.state_size)), ["learned"] * len(rows)
    late_deliveries: list[list[float]] = [[]] * len(rows)
    decisions, active_items = {}, []
    for index, row in enumerate(rows):
        item = items[row]
        assert item is not None
        assert item.settings is not None
        try:
            plan = None if is_stale[row] else policy.get_plan(index)
            on_hand = item.on_hand or 0.0  # without a known stock, the order is discarded
            if np.isnan(on_hand):
                raise InputError("`on_hand` must be a number, 0 for no stock; got an empty value.")
            states[index], late_deliveries[index] = build_state(
                terms, on_hand, item.due, item.expires
            )
        except InputError as error:
            decisions[row] = _Decision.from_error(error)
            continue
        if plan is None:
            decisions[row] = _Decision({"order": 0, "policy": "none"}, [_NO_DEMAND])
        else:
            names[index] = plan.recommended if selected[row] == "learned" else selected[row]
            active_items.append((index, plan, item.settings.terms))

    orders = policy.compute_orders(names, states, late_deliveries)
    min_level = -np.inf if terms.backorders else 0.0
    levels = {}
    for name in {"base_stock", "s_S", *names} - {"learned", "capped_base_stock"}:
        rules = policy.get_baseline_parameters(name)
        rules = np.maximum(rules, [-np.inf, min_level, 0])
        levels[name] = np.minimum(rules[:, REORDER_POINT], rules[:, LEVEL]), rules[:, LEVEL]
    for index, plan, item_terms in active_items:
        reorder_points, order_up_to_levels = levels.get(names[index], levels["s_S"])
        performance = plan.performance.get(names[index])
        fill_rate = performance and round(performance.fill_rate, 3)
        values = {
            "order": _round_significant(orders[index]),
            "policy": names[index],
            "forecast": _round_significant(plan.demand.mean * policy.scale[index], 5),
            "forecast_sd": _round_significant(
                plan.demand.standard_deviation * policy.scale[index], 3
            ),
            "expected_cost": policy.estimate_cost(index, plan, names[index]),
            "expected_fill_rate": fill_rate,
            "base_stock_level": _round_significant(levels["base_stock"][1][index]),
            "reorder_point": _round_significant(reorder_points[index]),
            "order_up_to": _round_significant(order_up_to_levels[index]),
            "base_stock_cost": policy.estimate_cost(index, plan, "base_stock"),
        }
        is_never_ordered = fill_rate == 0 and not orders[index] and not terms.backorders
        flags = [_NEVER_ORDERED] * is_never_ordered + [_INFEASIBLE_TARGET] * plan.is_below_target
        item_policy = policy.build_item_policy(index, plan, item_terms)
        decisions[rows[index]] = _Decision(values, flags, item_policy)
    return decisions


def _round_significant(value: float, digits: int = 12) -> float:
    rounded = float(f"{value:.{digits}g}")
    return int(rounded) if rounded.is_integer() else rounded


def _build_item_notes(orders: list[ItemOrder], policies: dict[str, RestockPolicy]) -> list[str]:
    skipped = [order for order in orders if order.is_skipped]
    notes = [f"Item {order.item} was {order.note}" for order in skipped[:_MAX_SKIP_NOTES]]
    if len(skipped) > _MAX_SKIP_NOTES:
        remainder = format_count(len(skipped) - _MAX_SKIP_NOTES, "more item")
        notes.append(f"Skipped {remainder}; orders.csv gives the causes.")
    flag_counts = Counter(flag for order in orders for flag in order.note.split("; "))
    for flag, explanation in _FLAG_EXPLANATIONS.items():
        if count := flag_counts[flag]:
            notes.append(f'Marked {count:,} of {len(orders):,} items "{flag}": {explanation}.')
    if compact_count := sum(policy.representation == "surplus" for policy in policies.values()):
        notes.append(
            f"{compact_count:,} of {len(orders):,} items use a compact state: the projected "
            "inventory level at the order's arrival. Such a table starts from a rule tuned by "
            "simulation, and learning changes it only where the improvement is significant."
        )
    return notes
