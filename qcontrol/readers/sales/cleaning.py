"""Normalize records: unlabeled rows, subtotals, item spellings and running totals."""

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pandas as pd

from plants.errors import InputError
from qcontrol.readers.sales.names import ItemKey, format_keys, normalize_key
from qcontrol.readers.sales.records import Records
from qcontrol.readers.tables.units import normalize_name

_CASE_SENSITIVE_CODE = re.compile(r"\d{4,}[A-Za-z]{1,2}")
_CERTAIN_TOTAL = re.compile(
    r"(total )?\(?all[ _-]?(item|product|sku|article|store|shop|location|branche)s\)?( total)?"
    r"|(grand|sub)[ _-]?total|total (items|products|sales)"
)
_TOTAL = re.compile(r"\W*(all|alle|totals?|totale|totaal|sum|summe|somme|suma|gesamt|overall)\W*")
_GROUP_TOTAL = re.compile(r"(all|total) .*|.* total")
_RUNNING_TOTAL_NAME = re.compile(r"[ymqw]td|todate|^cum(?!in)|cumul|kumul|running")


def drop_unlabeled(records: Records, source: str, notes: list[str]) -> Records:
    """Exclude the records that have no date or no item, and the empty periods at the end."""
    has_key = np.array([any(key) for key in records.keys])
    is_labeled = has_key[records.item_indices] & ~np.isnat(records.times)
    has_quantity = ~np.isnan(records.quantities)
    if not (is_labeled & has_quantity).any():
        raise InputError(f"{source} has no quantity with both a date and an item.")
    if count := np.count_nonzero(~is_labeled & has_quantity):
        notes.append(f"Excluded {count:,} quantities of {source} that have no date or no item.")
    is_pending = records.times > records.times[is_labeled & has_quantity].max()
    if (is_labeled & is_pending).any():
        notes.append(f"Excluded the empty periods at the end of {source}.")
    return records.select_rows(is_labeled & ~is_pending)


def drop_subtotals(records: Records, source: str, notes: list[str]) -> Records:
    """Exclude the items that are named as totals and are sums of the others."""
    for pattern in (_CERTAIN_TOTAL, _TOTAL, _GROUP_TOTAL):
        is_named = np.array(
            [any(pattern.fullmatch(part.casefold()) for part in key) for key in records.keys]
        )
        if not is_named.any() or is_named.all():
            continue
        totals = np.bincount(records.item_indices, np.nan_to_num(records.quantities), len(is_named))
        ratio = totals[is_named].sum() / (totals[~is_named].sum() or np.inf)  # 1 for each level
        deviation = abs(ratio - max(1, round(ratio))) if (~is_named).sum() > 1 else np.inf
        names = format_keys([records.keys[index] for index in np.flatnonzero(is_named)])
        if deviation < 1e-3 or pattern is _CERTAIN_TOTAL:
            notes.append(f"Excluded {names}: a total of other items.")
            records = records.select_rows(~is_named[records.item_indices])
        elif deviation < 0.05 and not records.is_wide:
            raise InputError(
                f"{names} in {source} is {ratio:.1%} of the other items' sum, so it may be their "
                "total. Remove it if so; otherwise rename it."
            )
    return records


def merge_spellings(records: Records, notes: list[str]) -> Records:
    """Merge the items whose keys differ only in letter case or spacing."""
    groups: dict[ItemKey, list[int]] = defaultdict(list)
    for index, key in enumerate(records.keys):
        groups[normalize_key(key)].append(index)
    if len(groups) == len(records.keys):
        return records
    rows = pd.Series(records.item_indices).groupby(records.item_indices).indices
    targets = np.arange(len(records.keys))
    merged: list[ItemKey] = []
    separate: list[ItemKey] = []
    for group in (group for group in groups.values() if len(group) > 1):
        keys = [records.keys[index] for index in group]
        times = [records.times[rows[index]] for index in group]
        counts = [len(np.unique(item_times)) for item_times in times]
        shared_count = sum(counts) - len(np.unique(np.concatenate(times)))
        # Two items have a row each in the same periods, but two spellings alternate.
        is_distinct = sum(counts) == sum(map(len, times)) and shared_count > max(counts) / 2
        codes = {part for key in keys for part in key if _CASE_SENSITIVE_CODE.fullmatch(part)}
        if len(codes) > len({code.casefold() for code in codes}):
            days = [np.unique(item_times.astype("datetime64[D]")) for item_times in times]
            is_distinct |= pd.Index(np.concatenate(days)).has_duplicates
        (separate if is_distinct else merged).extend(keys)
        if not is_distinct:
            targets[group] = group[int(np.argmax(counts))]
    if merged:
        notes.append(f"Merged items that differ only in case or spacing: {format_keys(merged)}.")
    if separate:
        notes.append(f"Kept {format_keys(separate)} separate: they have rows for the same dates.")
    indices, used = pd.factorize(targets[records.item_indices], sort=True)
    return replace(records, keys=[records.keys[index] for index in used], item_indices=indices)


def difference_running_totals(records: Records, cumulative: bool | None, source: str) -> Records:
    """Convert running totals to sales if `cumulative`, and reject apparent ones if it is None."""
    if cumulative is None and _is_cumulative(records):
        raise InputError(
            f"The quantities of {source} rarely decrease. Pass `cumulative=True` if they are "
            "running totals or `cumulative=False` if each is the sales of one period."
        )
    if not cumulative:
        return records
    rows = _compute_steps(records, len(records.keys))
    # A total that falls by half has restarted; a smaller decrease is a correction.
    steps = rows["step"].mask(rows["step"] < -rows["quantity"], rows["quantity"])
    return replace(records, quantities=steps.reindex(range(len(records.times))).to_numpy())


def _compute_steps(records: Records, item_count: int) -> pd.DataFrame:
    indices = np.flatnonzero(~np.isnan(records.quantities) & (records.item_indices < item_count))
    arrays = {"item": records.item_indices, "time": records.times, "quantity": records.quantities}
    rows = pd.DataFrame({name: array[indices] for name, array in arrays.items()}, indices)
    rows = rows.sort_values(["item", "time"])
    return rows.assign(step=rows.groupby("item")["quantity"].diff())


def _is_cumulative(records: Records) -> bool:
    rows = _compute_steps(records, item_count=100)
    steps, items = rows["step"], rows["item"]
    increases, decreases = (steps > 0).sum(), (steps < 0).sum()
    if _RUNNING_TOTAL_NAME.search(normalize_name(records.quantity_name)):
        return bool(increases > 2 * decreases)
    if increases < max(12, 8 * decreases, 7 * items.nunique()):
        return False
    # A smooth trend never decreases either, but its steps are less noisy than sales.
    curvatures = steps.mask(steps < 0).groupby(items).diff()
    reversal_count = ((curvatures * curvatures.shift() < 0) & (curvatures.abs() > 1)).sum()
    mean_steps = steps.where(steps > 0).groupby(items).transform("mean")
    starts_near_zero = (rows["quantity"] / mean_steps)[~(steps >= 0)].median() <= 3
    is_noisy = (steps == 0).sum() > increases or reversal_count > increases / 5
    return bool(starts_near_zero and is_noisy)
