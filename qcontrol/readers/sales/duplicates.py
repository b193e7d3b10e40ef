"""Distinguish rows that were pasted twice from separate sales that are identical."""

import math

import numpy as np
import pandas as pd

from plants.arrays import Bools, Ints
from plants.errors import InputError
from qcontrol.readers.sales.names import format_keys
from qcontrol.readers.sales.periods import Calendar, has_time_of_day
from qcontrol.readers.sales.records import Records

_SIGNIFICANCE = 1e-4


def resolve_duplicates(
    records: Records, calendar: Calendar, action: str | None, source: str, notes: list[str]
) -> Records:
    """Drop or keep the rows that repeat another exactly. `action` is the user's choice, if any."""
    row_codes = records.row_codes
    if row_codes is None or not (is_copy := pd.Index(row_codes).duplicated()).any():
        return records
    action = action or _infer_action(records, row_codes, is_copy, calendar)
    index = int(is_copy.argmax())
    day = f" on {records.times[index].astype('datetime64[D]')}" * records.is_dated
    description = (
        f"{is_copy.sum():,} quantities in rows that repeat another exactly, such as "
        f"{format_keys([records.keys[records.item_indices[index]]])}{day}"
    )
    if action == "drop":
        notes.append(f"Excluded {description}.")
        return records.select_rows(~is_copy)
    if action == "sum":
        notes.append(
            f'Kept {description}, as separate sales. `repeated_rows="drop"` excludes them.'
        )
        return records
    raise InputError(
        f'{source} has {description}. Pass `repeated_rows="drop"` if they were pasted twice or '
        '`repeated_rows="sum"` if each is a separate sale.'
    )


def _infer_action(
    records: Records, row_codes: Ints, is_copy: Bools, calendar: Calendar
) -> str | None:
    periods = calendar.get_period_numbers(records.times)
    rows = pd.DataFrame(
        {"item": records.item_indices, "period": periods, "quantity": records.quantities}
    )
    is_collision = rows.duplicated(["item", "period"]).to_numpy()
    firsts, copy_count = rows[~is_collision], is_copy.sum()
    conflict_count, is_timed = (is_collision & ~is_copy).sum(), has_time_of_day(records.times)
    if not is_timed and conflict_count <= max(1, copy_count / 4):  # about one row in each period
        spans = firsts.groupby("item")["period"].agg(["min", "max", "size"])
        density = len(firsts) / (spans["max"] - spans["min"] + 1).sum()
        # The probability that separate sales would agree in every case.
        counts = firsts.groupby(["item", "quantity"], dropna=False).size()
        pairs = (counts * (counts - 1)).groupby("item").sum()
        possible = spans["size"] * (spans["size"] - 1)
        agreement = (pairs + (pairs.sum() + 0.1) / (possible.sum() + 1)) / (possible + 1)
        probability = np.prod(agreement.to_numpy()[records.item_indices[is_copy]])
        # A transaction list that reaches nearly every period has several rows in most.
        is_full = density >= 0.95 and len(firsts) >= 20 and copy_count <= 0.35 * len(firsts)
        is_dense = density >= 0.7 and spans["size"].max() >= 8
        is_aggregated = records.is_wide or np.mean(records.quantities == 0) > 0.1
        if is_aggregated or is_full or (is_dense and probability < _SIGNIFICANCE):
            return None if conflict_count else "drop"
        if probability < 0.5 and not conflict_count:
            return None
    return None if _has_pasted_block(records, row_codes, is_copy, is_timed) else "sum"


def _has_pasted_block(records: Records, row_codes: Ints, is_copy: Bools, is_timed: bool) -> bool:
    """Return whether consecutive rows are repeated more often than chance explains."""
    for size in range(3, min(len(row_codes) // 2, 50) + 1):
        tail = row_codes[-size:]
        if (tail == row_codes[-2 * size : -size]).all() and len(set(tail)) >= 3:
            return True
    items, times = records.item_indices[~is_copy], records.times[~is_copy]
    # Pasted rows can be the only ones that are out of time order.
    all_times = pd.Series(records.times.astype(np.int64))
    by_item = all_times.groupby(records.item_indices)
    for extremes in (by_item.cummax(), by_item.cummin()) * (len(items) >= 2 * len(records.keys)):
        is_unordered = (all_times != extremes).to_numpy()
        if not is_unordered[~is_copy].any():
            if is_unordered.any():
                return True
            break
    is_paired = np.bincount(row_codes)[row_codes[~is_copy]] % 2 == 0
    runs = np.flatnonzero(np.diff(is_paired, prepend=False, append=False)).reshape(-1, 2)
    if is_paired.all() or not len(runs):
        return bool(is_paired.sum() >= 5)
    block = np.arange(*runs[np.diff(runs).argmax()])
    if is_timed and not np.ptp(times[block]):  # one receipt can have every line twice
        return False
    others, item_count = np.delete(items, block), len(records.keys)
    pair_counts = np.bincount(others, np.delete(is_paired, block), item_count)
    rates = np.minimum((pair_counts + 1) / (np.bincount(others, minlength=item_count) + 2), 0.5)
    return bool(np.log(rates[items[block]]).sum() < math.log(_SIGNIFICANCE / len(items)))
