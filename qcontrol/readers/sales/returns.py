"""Negative quantities: cancelled sales and returns."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from plants.arrays import Floats, Ints
from plants.errors import InputError
from qcontrol.readers.sales.records import Records
from qcontrol.readers.tables.column import Dates

_CANCELLATION_WINDOW = pd.Timedelta(hours=23, minutes=59)


class Cancellations(NamedTuple):
    """The sales that were reversed in full within a day."""

    record_indices: Ints
    item_indices: Ints
    quantities: Floats
    sale_times: Dates
    reversal_times: Dates


def find_returns(records: Records, source: str, notes: list[str]) -> tuple[Cancellations, Floats]:
    """Return the cancelled sales, and each item's total of other negative quantities."""
    items, times, quantities = records.item_indices, records.times, records.quantities
    returns = np.flatnonzero(quantities < 0)
    sales = reversals = returns[:0]
    if len(returns) and not records.is_wide:
        sales, reversals = _match_reversals(records, returns)
    if len(sales):
        notes.append(
            f"Excluded {len(sales):,} sales, of {quantities[sales].sum():,.10g} units in total, "
            "that were cancelled in full within a day."
        )
    returns = np.setdiff1d(returns, reversals)
    sale_count = int(np.count_nonzero(quantities > 0)) - len(sales)
    if len(returns) > max(2, sale_count):
        raise InputError(
            f"{source} has {len(returns):,} negative quantities and only {sale_count:,} positive. "
            "If it lists stock movements, keep only the sales, as positive numbers."
        )
    totals = np.bincount(items[returns], -quantities[returns], len(records.keys)).astype(np.float64)
    if len(returns):
        notes.append(
            f"Excluded {len(returns):,} returns or write-offs, of {totals.sum():,.10g} units in "
            "total. They are not subtracted from demand."
        )
    cancellations = sales, items[sales], quantities[sales], times[sales], times[reversals]
    return Cancellations(*cancellations), totals


def _match_reversals(records: Records, negatives: Ints) -> tuple[Ints, Ints]:
    def build_frame(indices: Ints) -> pd.DataFrame:
        columns = {"item": records.item_indices[indices], "time": records.times[indices]}
        frame = pd.DataFrame({**columns, "size": np.abs(records.quantities[indices])})
        return frame.assign(row=indices).sort_values("time", kind="stable")

    sizes = np.unique(-records.quantities[negatives])
    frames = build_frame(negatives), build_frame(np.flatnonzero(np.isin(records.quantities, sizes)))
    pairs = pd.merge_asof(*frames, on="time", by=["item", "size"], tolerance=_CANCELLATION_WINDOW)
    pairs = pairs.dropna().drop_duplicates("row_y")
    return pairs["row_y"].to_numpy(np.int64), pairs["row_x"].to_numpy(np.int64)
