"""Restocking on real histories: the VN2 rules on ten windows, and the Yaz restaurant.

Run: python benchmarks/inventory_histories.py [vn2] [yaz]
"""

import numpy as np
import pandas as pd
from common import SHARED, has_public_data, print_table, run_parts

import qcontrol
from plants import InventoryParameters
from plants.inventory.dynamics import simulate_period
from qcontrol.inventory.ordering.planner import Planner
from qcontrol.inventory.policies.baselines import BASELINE_NAMES, POLICY_NAMES, Rule
from qcontrol.inventory.policies.performance import COST
from qcontrol.inventory.policies.simulation import Simulator
from qcontrol.inventory.settings import ItemSettings
from qcontrol.readers.options import SalesReadOptions
from qcontrol.readers.sales.history import read_history as read_history_with_options

DATA = SHARED / "data" / "demand"
VN2 = InventoryParameters(lead_time=2, holding=0.2, shortage=1)
WINDOWS = range(95, 150, 6)
YAZ = {"lead_time": 1, "shelf_life": 2, "holding": 0.1, "waste": 2}
YAZ_ITEMS = ["calamari", "fish", "shrimp", "chicken", "koefte", "lamb", "steak"]


def read_history(source, **options):
    return read_history_with_options(source, SalesReadOptions(**options))


def compute_organisers_orders(history, week, states):
    """Order up to four weeks of a seasonal 13-week mean."""
    sales = pd.DataFrame(np.where(history.is_stockout, np.nan, history.sales)[:, :week])
    iso_weeks = (
        pd.DatetimeIndex(history.dates[0] + 7 * np.arange(week + 4)).isocalendar().week.to_numpy()
    )
    season = sales.mean().groupby(iso_weeks[:week]).mean()
    factors = (season / season.mean()).reindex(iso_weeks).fillna(1).to_numpy()
    level = (sales / factors[:week]).iloc[:, -13:].mean(axis=1).fillna(0).to_numpy()
    return np.maximum(np.round(level * factors[week:].sum() - states[:, 1:].sum(axis=1)), 0)


def simulate_weeks(history, compute_orders, states, weeks, order_week_count):
    """Return each week's cost. Only the first `order_week_count` weeks place an order."""
    costs, terms = [], VN2.to_vector()
    for week in weeks:
        order_quantities = (
            compute_orders(week, states) if len(costs) < order_week_count else np.zeros(len(states))
        )
        rows = zip(states, order_quantities, history.sales[:, week], strict=True)
        costs.append(sum(simulate_period(terms, *row)[0] for row in rows))
    return costs


def compute_vn2_scores():
    history = read_history(DATA / "vn2_sales_weekly.csv", in_stock=DATA / "vn2_in_stock.csv")
    planner = Planner([ItemSettings(VN2)] * len(history.keys))
    group_policies = {}

    def build_order_function(name):
        def compute_orders(week, states):
            if week not in group_policies:
                forecast = planner.compute_forecast(history.truncate_periods(week))
                (group_policies[week],) = planner.build_group_policies(
                    planner.assign_policies(forecast)
                )
            tables = map(group_policies[week].get_plan, range(len(states)))
            names = [name or (policy.recommended if policy else "learned") for policy in tables]
            return group_policies[week].compute_orders(names, states)

        return compute_orders

    policies = {
        "organisers' rule": lambda week, states: compute_organisers_orders(history, week, states),
        "default orders": build_order_function(None),
        **{POLICY_NAMES[name]: build_order_function(name) for name in ("learned", *BASELINE_NAMES)},
    }
    scores = {name: [] for name in policies}
    for first_period in WINDOWS:
        start = np.zeros((len(history.keys), VN2.state_size))
        simulate_weeks(
            history, policies["organisers' rule"], start, range(first_period - 6, first_period), 6
        )
        for name, compute_orders in policies.items():
            scores[name].append(
                sum(
                    simulate_weeks(
                        history,
                        compute_orders,
                        start.copy(),
                        range(first_period, first_period + 8),
                        6,
                    )[2:]
                )
            )
    return {name: np.array(costs) for name, costs in scores.items()}


def compute_refitted_base_stock_cost(sales, first_period, terms):
    """Return the cost from `first_period` on of the best base-stock level on past data."""
    levels = np.arange(3 * sales.max())
    daily_costs = np.empty((len(levels), len(sales)))
    vector = terms.to_vector()
    for level, costs in zip(levels, daily_costs, strict=True):
        state = np.zeros(terms.state_size)
        for day, demand in enumerate(sales):
            costs[day] = simulate_period(vector, state, max(level - state[1:].sum(), 0), demand)[0]
    best = levels[daily_costs.cumsum(axis=1).argmin(axis=0)]
    state, total = np.zeros(terms.state_size), 0.0
    for day in range(first_period - 7, len(sales)):
        cost = simulate_period(vector, state, max(best[day - 1] - state[1:].sum(), 0), sales[day])[
            0
        ]
        total += cost * (day >= first_period)
    return total


def compute_yaz_costs():
    result = qcontrol.restock(DATA / "yaz_daily.csv", quantity=YAZ_ITEMS, shortage=4, **YAZ)
    backtest, terms = result.backtest, InventoryParameters(shortage=4, **YAZ)
    sales = np.nan_to_num(result.history.sales)
    first_period = sales.shape[1] - len(backtest.dates)
    costs = {POLICY_NAMES[name]: totals[:, COST].sum() for name, totals in backtest.by_item.items()}
    costs["one base-stock level, refitted daily on the past"] = sum(
        compute_refitted_base_stock_cost(row, first_period, terms) for row in sales
    )
    costs["one base-stock level, chosen with hindsight"] = sum(
        min(
            Simulator(terms, row[first_period - 7 :], warm_up=7).simulate_policy(Rule(level)).cost
            * len(backtest.dates)
            for level in np.arange(3 * row.max())
        )
        for row in sales
    )
    return costs


def measure_vn2():
    scores = compute_vn2_scores()
    rule = scores["organisers' rule"]
    rows = []
    for name, costs in scores.items():
        ratios = costs.sum() / rule.sum(), (costs / rule).min(), (costs / rule).max()
        rows.append([name, costs.sum(), *(f"{ratio:.3f}" for ratio in ratios)])
    print_table(
        ["VN2, ten windows", "Cost", "Over the organisers' rule", "Best window", "Worst"], rows
    )


def measure_yaz():
    costs = compute_yaz_costs()
    print_table(
        ["Yaz, last 20%", "Cost", "Over Q-learned"],
        ([name, cost, f"{cost / costs['Q-learned']:.3f}"] for name, cost in costs.items()),
    )
    backtest = qcontrol.restock(
        DATA / "yaz_daily.csv", quantity=YAZ_ITEMS, fill_rate=0.95, **YAZ
    ).backtest
    print_table(
        ["Yaz fill rate target", "Achieved"],
        [["95.0%", f"{backtest.performance['learned'].fill_rate:.1%}"]],
    )


if __name__ == "__main__" and has_public_data():
    run_parts(__doc__, measure_vn2, measure_yaz)
