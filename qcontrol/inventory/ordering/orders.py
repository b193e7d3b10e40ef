"""The result of `restock` for a sales history."""

from dataclasses import dataclass, fields
from pathlib import Path

lazy import pandas as pd
lazy from matplotlib.figure import Figure

from qcontrol.inventory.ordering.order_data import ItemOrder, OrderData
from qcontrol.inventory.ordering.report import build_forecast_figure, format_summary, render_report
from qcontrol.inventory.outputs import ORDERS_FILE, POLICY_PATTERN, REPORT_FILE
from qcontrol.output_directory import write_outputs
from qcontrol.reporting.spreadsheet import encode_csv
from qcontrol.storage import PathLike

_ITEM_KEYS = [field.name for field in fields(ItemOrder)]


@dataclass(frozen=True)
class Orders(OrderData):
    """The result of `restock` for a sales history.

    Attributes
    ----------
    items : list of ItemOrder
    policies : dict of RestockPolicy
        Each item's learned table with its forecast, by `ItemOrder.item`.
    backtest : Backtest, optional
    history : SalesHistory
    forecast : Forecast
    rows : list of int
        The row of `history` for each of `items`.
    fill_rate : float, optional
        The target, if all items have the same one.
    table_count : int
        The number of distinct tables in `policies`.
    notes : list of str
    item_counts_by_terms : dict of int
        The number of items with each distinct set of terms, by its description.

    Examples
    --------
    >>> import qcontrol
    >>> sales, stock = {"sales": [5] * 60}, {"on_hand": [7]}
    >>> costs = {"holding": 1, "shortage": 9}
    >>> orders = qcontrol.restock(sales, stock=stock, lead_time=1, backtest=False, **costs)
    >>> orders.items[0].order
    3
    """

    def summary(self) -> str:
        """Return a few lines for a terminal."""
        return format_summary(self)

    def to_dict(self) -> dict[str, object]:
        """Return the result as plain data."""
        backtest = self.backtest and {
            "first": str(self.backtest.dates[0]),
            "periods": len(self.backtest.dates),
            "policies": {name: run.to_dict() for name, run in self.backtest.performance.items()},
        }
        fill_rate = self.fill_rate and {
            "asked": self.fill_rate,
            "expected": self.expected_fill_rate,
            "achieved": self.backtest and self.backtest_fill_rate,
        }
        return {
            "items": [{key: getattr(item, key) for key in _ITEM_KEYS} for item in self.items],
            "order_date": self.order_date,
            "period": self.history.period,
            "terms": self.item_counts_by_terms,
            "tables": self.table_count,
            "fill_rate": fill_rate,
            "backtest": backtest,
            "notes": self.notes,
        }

    def _build_table(self) -> tuple[list[str], list[list[object]]]:
        value_keys = _ITEM_KEYS[1:]  # the history's key columns replace the item's label
        rows = [
            [*self.history.keys[row], *(getattr(item, key) for key in value_keys)]
            for row, item in zip(self.rows, self.items, strict=True)
        ]
        return [*self.history.key_names, *value_keys], rows

    def to_pandas(self) -> pd.DataFrame:
        """Return the content of orders.csv."""
        header, rows = self._build_table()
        return pd.DataFrame(rows, columns=header)

    def plot(self) -> Figure:
        """Plot the history and forecast of the items with the highest demand."""
        return build_forecast_figure(self).create_figure()

    def save(self, directory: PathLike, *, force: bool = False) -> list[Path]:
        """Write orders.csv, report.html and each item's policy, replacing an earlier run's."""
        files: dict[str, str | bytes] = {
            ORDERS_FILE: encode_csv(*self._build_table()),
            REPORT_FILE: render_report(self),
        }
        for item in self.items:
            if item.policy_file:
                files[item.policy_file] = self.policies[item.item].encode_file()
        inputs, stale_patterns = self.history.paths, [POLICY_PATTERN]
        return write_outputs(
            directory, files, inputs=inputs, supersedes=stale_patterns, force=force
        )
