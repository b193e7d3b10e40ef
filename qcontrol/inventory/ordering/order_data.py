"""The data of the orders for a history, which its report reads."""

from dataclasses import dataclass, field

import numpy as np

from qcontrol.forecasting.forecaster import Forecast
from qcontrol.inventory.ordering.backtest import Backtest
from qcontrol.inventory.policies.performance import Performance
from qcontrol.inventory.policies.table_policy import RestockPolicy
from qcontrol.readers.sales.history import SalesHistory


@dataclass(frozen=True)
class ItemOrder:
    """The schema of a row of orders.csv and of an item in `Orders.to_dict`.

    Renaming a field changes those formats. Demand and costs are per period.

    Attributes
    ----------
    item : str
    order : float or None
        None if the stock is unknown, or if the item was skipped; `note` then gives the cause.
    policy : str
        "learned", or the baseline that was significantly cheaper. Empty if the item was skipped.
    note : str
    on_hand, on_order : float or None
    mean_demand : float
        Over the usable periods of the history.
    forecast, forecast_sd : float
        For the periods that the order covers.
    expected_cost, expected_fill_rate : float
        Long-run values, if demand stays at the forecast.
    base_stock_level, base_stock_cost : float
        The best base-stock rule, and its cost.
    usable_periods : int
    returned : float
    policy_file : str
    reorder_point, order_up_to : float
        The levels of the best (s, S) rule or, if `policy` is a rule without a cap, of that rule.
    order_date : str or None
        The first day after the history, if it has calendar dates.
    """

    item: str
    order: float | None
    policy: str
    note: str
    on_hand: float | None
    on_order: float | None
    mean_demand: float
    forecast: float | None = None
    forecast_sd: float | None = None
    expected_cost: float | None = None
    expected_fill_rate: float | None = None
    base_stock_level: float | None = None
    base_stock_cost: float | None = None
    usable_periods: int = 0
    returned: float = 0.0
    policy_file: str = ""
    reorder_point: float | None = None
    order_up_to: float | None = None
    order_date: str | None = None

    @property
    def is_skipped(self) -> bool:
        """Whether an error left the item without a policy."""
        return not self.policy


@dataclass(frozen=True)
class OrderData:
    """The fields of `Orders`, which documents them."""

    items: list[ItemOrder] = field(repr=False)
    policies: dict[str, RestockPolicy] = field(repr=False)
    backtest: Backtest | None = field(repr=False)
    history: SalesHistory = field(repr=False)
    forecast: Forecast = field(repr=False)
    rows: list[int] = field(repr=False)
    fill_rate: float | None
    table_count: int
    notes: list[str]
    item_counts_by_terms: dict[str, int]

    @property
    def has_stock(self) -> bool:
        """Whether the stock is known, so that the items have order quantities."""
        return self.items[0].on_hand is not None

    @property
    def order_date(self) -> str | None:
        """The date that the orders and levels are for, if the history has calendar dates."""
        return self.items[0].order_date

    @property
    def expected_fill_rate(self) -> float:
        """The fraction of all forecast demand that is expected to be met from stock."""
        items = [item for item in self.items if item.expected_fill_rate is not None]
        met_demand = sum((item.forecast or 0) * (item.expected_fill_rate or 0) for item in items)
        return met_demand / (sum(item.forecast or 0 for item in items) or np.nan)

    @property
    def backtest_fill_rate(self) -> float:
        """The fill rate of the selected policies in the back-test, or NaN without one."""
        if self.backtest is None:
            return np.nan
        by_item = self.backtest.by_item
        totals = [
            by_item.get(item.policy, by_item["learned"])[row]
            for item, row in zip(self.items, self.rows, strict=True)
        ]
        return Performance(np.array(totals)).fill_rate
