"""Sort a log's rows by time, without duplicates or rows of another run."""

import numpy as np
import pandas as pd

from plants.arrays import Floats, Ints
from plants.errors import InputError
from qcontrol.readers.tables.column import Column
from qcontrol.reporting.text import format_count

MIN_ROWS = 10


def note_dropped_rows(notes: list[str], count: int | np.integer, reason: str) -> None:
    """Note that `count` rows were dropped, unless there are none."""
    if count:
        notes.append(f"Dropped {format_count(int(count), 'row')} {reason}.")


def sort_rows(times: Floats, signals: list[Floats], column: Column, notes: list[str]) -> Ints:
    """Return the rows in time order. Two rows with one time and different values are a step.

    The last of `signals` shows whether a row that is out of order belongs to the run.
    """
    rows = np.flatnonzero(np.isfinite(times))
    note_dropped_rows(notes, len(times) - len(rows), "with no time")
    steps = np.diff(times[rows])
    if (steps > 0).all():
        return rows
    if np.count_nonzero(steps < 0) > 20 * np.count_nonzero(steps > 0):
        rows = rows[::-1]
    is_duplicate = pd.DataFrame(np.column_stack([times, *signals])[rows]).duplicated().to_numpy()
    if len(np.unique(times[rows])) > 0.95 * (~is_duplicate).sum() or not is_coarse(times[rows]):
        note_dropped_rows(notes, is_duplicate.sum(), "identical to an earlier one")
        rows = rows[~is_duplicate]
    resets = np.flatnonzero(np.diff(times[rows]) < 0) + 1
    is_shuffled = len(resets) > max(1, len(rows) / 100)
    for start, stop in zip(resets[:20], [*resets[1:21], len(rows)], strict=False):
        # Among many resets, only an unbroken run shows that the clock restarted.
        before, after = times[rows[:start]], times[rows[start : stop if is_shuffled else None]]
        high = min(before[-1], after[-1]) if is_shuffled else before[-1]
        if all(((after[0] <= run) & (run <= high)).sum() >= MIN_ROWS for run in (before, after)):
            raise InputError(
                f"The time goes back at {column.format_location(rows[start])}. If the file has "
                "two runs, "
                "keep one. If a counter overflowed or the clock changed, export UTC times."
            )
    if not is_shuffled:
        foreign = _find_rows_of_other_runs(times[rows], signals[-1][rows], resets)
        note_dropped_rows(notes, len(foreign), "of another run")
        rows = np.delete(rows, foreign)
    rows = rows[np.argsort(times[rows], kind="stable")]
    if (np.diff(rows) < 0).any():
        notes.append("Sorted the rows by time.")
    return rows


def _find_rows_of_other_runs(times: Floats, values: Floats, resets: Ints) -> Ints:
    """Return the few rows beyond a reset at either end, if the run contradicts them."""
    start = max(resets[resets < MIN_ROWS], default=0)
    stop = min(resets[resets > len(times) - MIN_ROWS], default=len(times))
    run = start + np.flatnonzero(np.isfinite(values[start:stop]))
    foreign = np.empty(0, np.int64)
    for rows in (np.arange(start), np.arange(stop, len(times))) if len(run) >= 2 * MIN_ROWS else ():
        expected = np.interp(times[rows], times[run], values[run])
        if (np.abs(values[rows] - expected) > 0.2 * np.ptp(values[run])).any():
            foreign = np.append(foreign, rows)
    return foreign


def is_coarse(times: Floats) -> bool:
    """Return whether the time resolution is coarser than the sample period."""
    return len(np.unique(times)) < 0.7 * len(times)


def spread_equal_times(times: Floats, notes: list[str]) -> Floats:
    """Space the rows of each timestamp evenly, where the resolution is coarse."""
    ticks, starts, counts = np.unique(times, return_index=True, return_counts=True)
    if len(ticks) < 3 or not is_coarse(times):
        return times
    notes.append("Most timestamps are shared by several rows, which were spaced evenly.")
    offsets = np.arange(len(times)) - np.repeat(starts, counts)
    sizes = counts.astype(float)
    sizes[[0, -1]] = np.maximum(sizes[[0, -1]], np.median(counts))  # partial ticks
    offsets[: counts[0]] += int(sizes[0] - counts[0])
    return np.asarray(times + np.median(np.diff(ticks)) * offsets / np.repeat(sizes, counts))
