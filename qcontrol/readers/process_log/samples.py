"""Align a log's signals on one time axis, with a zero-order hold on the input and setpoint."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from plants.arrays import Bools, Floats, Ints
from plants.errors import InputError
from qcontrol.readers.process_log.quality import find_bad_rows
from qcontrol.readers.process_log.row_order import (
    MIN_ROWS,
    is_coarse,
    note_dropped_rows,
    sort_rows,
    spread_equal_times,
)
from qcontrol.readers.process_log.signals import Signal
from qcontrol.readers.process_log.times import Clock, TimeAxis, read_times
from qcontrol.reporting.text import format_count

_FAULT_CODES = (-999, -999.9, -999.25, -9999, -99999, -32768, 9999, 99999, 32767, 65535)


@dataclass(frozen=True)
class Samples:
    """Rows in time order, with NaN for a missing value. `rows` indexes the output's column."""

    times: Floats
    rows: Ints
    values: dict[str, Floats]

    def __getitem__(self, index: Bools | Ints) -> Samples:
        values = {role: array[index] for role, array in self.values.items()}
        return Samples(self.times[index], self.rows[index], values)


def read_samples(
    signals: dict[str, Signal], row_axis: TimeAxis | None, date_order: str | None, notes: list[str]
) -> tuple[Samples, TimeAxis]:
    """Return the samples from the input's first value on. `row_axis` replaces a time column."""
    values = {role: _read_values(signal, notes) for role, signal in signals.items()}
    if (
        len({signal.clock for signal in signals.values()}) == 1
    ):  # otherwise short columns are padded
        note_dropped_rows(notes, np.isnan(values["output"]).sum(), "with no output value")
    if row_axis:
        axis, samples = (
            row_axis,
            Samples(row_axis.times[0], np.arange(len(values["output"])), values),
        )
    else:
        samples, axis = _align_clocks(signals, values, date_order, notes)
    if "setpoint" in samples.values:
        samples.values["setpoint"] = np.array(pd.Series(samples.values["setpoint"]).ffill().bfill())
    if "input" not in values:
        return samples, axis
    inputs, outputs = samples.values["input"], samples.values["output"]
    is_zero = (inputs == 0) & (outputs == 0)
    others = outputs[~is_zero & np.isfinite(outputs)]
    if len(others) >= MIN_ROWS and np.abs(others).min() > 3 * np.abs(np.diff(others)).max() > 0:
        # The output never passes near zero, so such rows are logger dropouts.
        note_dropped_rows(notes, is_zero.sum(), "where both signals are zero")
        samples = samples[~is_zero]
    if signals["input"].clock == signals["output"].clock and (count := np.isnan(inputs).sum()):
        notes.append(f"Held the input over {format_count(count, 'row')} where it is missing.")
    # The input is held forwards only, since its first sample may be a step.
    samples.values["input"] = np.array(pd.Series(samples.values["input"]).ffill())
    has_input = np.isfinite(samples.values["input"])
    note_dropped_rows(notes, (~has_input).sum(), "before the input's first value")
    return samples[has_input], axis


def _read_values(signal: Signal, notes: list[str]) -> Floats:
    """Return a signal's numbers, with NaN for bad quality or a fault code far from the others."""
    values, label = signal.values.parse_numbers(), signal.values.label
    if signal.quality and (is_bad := find_bad_rows(signal.quality)).any():
        bad_values = format_count(int(is_bad.sum()), "value")
        notes.append(f"Treated {bad_values} of bad quality in {label} as missing.")
        values[is_bad] = np.nan
    is_fault = np.isin(values, _FAULT_CODES)
    if is_fault.any() and len(np.unique(others := values[~is_fault & np.isfinite(values)])) > 1:
        is_fault &= np.abs(values - np.median(others)) > 3 * np.ptp(others)
        if is_fault.any():
            notes.append(f"Treated {values[is_fault][0]:g} in {label} as a missing value.")
            values[is_fault] = np.nan
    if np.isnan(values).all():
        raise InputError(f"The {label} has no usable value.")
    return values


def _align_clocks(
    signals: dict[str, Signal], values: dict[str, Floats], date_order: str | None, notes: list[str]
) -> tuple[Samples, TimeAxis]:
    groups: dict[Clock, dict[str, Floats]] = {}
    for role in sorted(signals, key=lambda role: role != "output"):
        if clock := signals[role].clock:
            groups.setdefault(clock, {})[role] = values[role]
    selections = [_select_written_rows(clock, group, notes) for clock, group in groups.items()]
    clocks = [clock.select_rows(rows) for clock, rows in zip(groups, selections, strict=True)]
    axis = read_times(clocks, date_order, notes)
    parts: list[Samples] = []
    for clock, group, rows, times in zip(
        clocks, groups.values(), selections, axis.times, strict=True
    ):
        group = {role: array[rows] for role, array in group.items()}
        compared = [group[role] for role in ("setpoint", "input", "output") if role in group]
        if (
            parts
            and len(times) == len(axis.times[0])
            and np.array_equal(times, axis.times[0], True)
        ):
            order = np.searchsorted(selections[0], parts[0].rows)  # the same times, row for row
            parts[0].values.update({role: array[order] for role, array in group.items()})
            continue
        # Only a signal that is sampled throughout can be placed within coarse timestamps.
        is_sampled = not parts or 2 * len(np.unique(times)) > len(np.unique(axis.times[0]))
        if not is_sampled and "input" in group and is_coarse(axis.times[0]):
            _reject_coarse_steps(axis.times[0], times, clock)
        if parts and is_coarse(times):
            compared.insert(0, rows.astype(float))  # equal values are not duplicates
        part = Samples(times, rows, group)[sort_rows(times, compared, clock.column, notes)]
        parts.append(
            replace(part, times=spread_equal_times(part.times, notes)) if is_sampled else part
        )
    samples = parts[0]
    for part in parts[1:]:
        samples = _merge_samples(samples, part, notes)
    return samples, axis


def _select_written_rows(clock: Clock, values: dict[str, Floats], notes: list[str]) -> Ints:
    """Return the rows other than padding: empty cells, or a buffer's zeros at time 0."""
    is_empty = np.isnan(list(values.values())).all(axis=0)
    is_padding = np.zeros(len(is_empty), bool)
    if clock.column.kind == "number":
        times = clock.column.parse_numbers()
        is_padding = (times == 0) & ~np.any(list(values.values()), axis=0)
        is_padding[0 if np.nansum(np.sign(np.diff(times))) >= 0 else -1] = False  # a run's start
        note_dropped_rows(notes, is_padding.sum(), "of zeros")
    return np.flatnonzero(~is_padding & ~is_empty)


def _reject_coarse_steps(times: Floats, step_times: Floats, clock: Clock) -> None:
    """Reject steps that could be anywhere in a tick, unless a tick is a tiny part of the log."""
    ticks = np.unique(times[np.isfinite(times)])
    inner = step_times[(step_times > ticks[0]) & (step_times < ticks[-1])]
    if len(ticks) < 200 and np.isin(inner, ticks).all():
        raise InputError(
            f"The timestamps in {clock.column.label} are too coarse to show when the input changed."
            " Export them with seconds or fractions, or log the input at the output's rate."
        )


def _merge_samples(samples: Samples, other: Samples, notes: list[str]) -> Samples:
    """Interleave the samples of another clock, for as long as both are known."""
    steps = np.diff(np.unique(other.times))
    is_regular = len(steps) >= MIN_ROWS and np.quantile(steps, 0.9) < 2 * np.quantile(steps, 0.1)
    if "input" in other.values:
        # An input logged on change keeps its value; one logged at a steady rate was truncated.
        end = other.times[-1] + 5 * np.median(steps) if is_regular else np.inf
        is_covered = samples.times <= end
        overlap = (is_covered & (samples.times >= other.times.min(initial=np.inf))).sum()
        if overlap < MIN_ROWS <= len(samples.times):
            raise InputError(
                "The times of the input and the output hardly overlap. Export both for the same "
                "period, on the same clock."
            )
        note_dropped_rows(notes, (~is_covered).sum(), "after the input's last value")
        samples = samples[is_covered]
    other = other[other.times <= samples.times.max(initial=-np.inf)]
    parts = (other, samples)
    values = {
        role: np.concatenate([part.values.get(role, part.times * np.nan) for part in parts])
        for role in samples.values | other.values
    }
    times = np.concatenate([other.times, samples.times])
    merged = Samples(times, np.concatenate([other.rows, samples.rows]), values)
    return merged[np.argsort(times, kind="stable")]
