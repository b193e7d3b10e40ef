"""Read a process log: one input and one output over time."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from plants.arrays import Bools, Floats
from plants.errors import InputError, require_number
from qcontrol.readers.options import LogReadOptions, TableSource
from qcontrol.readers.process_log.firmware import read_firmware_signals, reject_firmware_log
from qcontrol.readers.process_log.identification_data import IdentificationData
from qcontrol.readers.process_log.row_order import MIN_ROWS, note_dropped_rows
from qcontrol.readers.process_log.samples import Samples, read_samples
from qcontrol.readers.process_log.signals import Signal, find_period_column, resolve_signals
from qcontrol.readers.process_log.times import TimeAxis, get_time_scale
from qcontrol.readers.roles import build_ambiguity_error
from qcontrol.readers.tables.cells import escape_controls
from qcontrol.readers.tables.column import Column, SourceInfo
from qcontrol.readers.tables.table import Table, parse_table, read_file, read_table
from qcontrol.readers.tables.units import normalize_unit

MAX_LOG_ROWS = 5_000_000


@dataclass(frozen=True, eq=False)
class ProcessLog:
    """A log in time order, from time 0, with the input held between samples.

    Attributes
    ----------
    time, input, output : ndarray
        One entry for each usable output sample.
    input_name, output_name, input_unit, output_unit, time_unit : str
        Empty where unknown. Percent is "%". `time_unit` is "s" wherever the file states a unit.
    dt : float
        The median sample period.
    path : Path or None
    notes : tuple of str
        What was assumed or dropped.
    identification_data
        The samples as a fit uses them, with the input's steps on rows that have no output.
    setpoint : ndarray or None
        Aligned with `time`, if the log has one.
    seconds_per_file_unit : float or None
        The unit in which the file counts time, if it is known.
    """

    time: Floats
    input: Floats
    output: Floats
    input_name: str
    output_name: str
    input_unit: str
    output_unit: str
    time_unit: str
    dt: float
    path: Path | None
    notes: tuple[str, ...]
    identification_data: IdentificationData
    setpoint: Floats | None = None
    seconds_per_file_unit: float | None = None


def read_process_log(
    source: TableSource, options: LogReadOptions, initial_input: float | None = None
) -> ProcessLog:
    """Read the input, the output and any setpoint of a process log.

    `initial_input` is the input before the first row, if it is known.
    """
    if options.dt is not None:
        require_number("dt", options.dt, above=0)
    if options.step is not None and not require_number("step", options.step):
        raise InputError("`step` must not be 0.")
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    signals, row_axis, notes = _read_signals(source, path, options)
    output_column = signals["output"].values
    input_column = signals["input"].values if "input" in signals else None
    samples, axis = read_samples(signals, row_axis, options.date_order, notes)
    samples = _select_window(samples, axis, options, notes)
    is_usable = np.isfinite(samples.values["output"])
    if len(np.unique(samples.times[is_usable])) < MIN_ROWS:
        raise InputError(
            f"The output, {output_column.label}, has values at fewer than {MIN_ROWS} distinct "
            "times. Check the columns, or log for longer."
        )
    if options.step:
        samples = _prepend_step(samples, options.step, initial_input or 0.0)
        is_usable = np.append(False, is_usable)
    elif initial_input is not None:
        samples = samples[np.append(0, np.arange(len(is_usable)))]
        samples.values["input"][0] = initial_input
        is_usable = np.append(False, is_usable)
    times, inputs, outputs = samples.times, samples.values["input"], samples.values["output"]
    if len(
        spikes := np.flatnonzero(is_usable)[_find_spikes(inputs[is_usable], outputs[is_usable])]
    ):
        is_usable[spikes] = False
        location = output_column.format_location(samples.rows[spikes[0]])
        reason = f"with an isolated outlier, such as {outputs[spikes[0]]:g} in {location}"
        note_dropped_rows(notes, len(spikes), reason)
    origin = times[is_usable][0]
    times = times - origin
    if axis.local_times is not None:
        times = times.round(6)  # seconds since 1970 have no finer resolution
    _require_excitation(times, inputs, outputs, is_usable, input_column, output_column)
    data = IdentificationData.from_samples(times[is_usable], outputs[is_usable], times, inputs)
    setpoint = samples.values.get("setpoint")
    input_unit = input_column.unit if input_column else ""
    return ProcessLog(
        data.time,
        inputs[is_usable],
        data.output,
        input_name=_get_name(input_column),
        output_name=_get_name(output_column),
        input_unit="%" if normalize_unit(input_unit) == "%" else input_unit,
        output_unit=output_column.unit,
        time_unit="s" if axis.scale else "",
        dt=data.dt,
        path=path,
        notes=tuple(dict.fromkeys(notes)),
        identification_data=data,
        setpoint=None if setpoint is None or np.isnan(setpoint).any() else setpoint[is_usable],
        seconds_per_file_unit=axis.scale,
    )


def _read_signals(
    source: TableSource, path: Path | None, options: LogReadOptions
) -> tuple[dict[str, Signal], TimeAxis | None, list[str]]:
    """Return the signals by role, the time axis if they have no time column, and the notes."""
    if options.format is not None:
        if path is None:
            raise InputError(f"`format` needs a file; got a {type(source).__name__}.")
        info = SourceInfo(escape_controls(path.name), path)
        return read_firmware_signals(read_file(path), info, options), None, info.notes
    if path:
        reject_firmware_log(raw := read_file(path), path)
    table = parse_table(raw, path, options.encoding) if path else read_table(source)
    if not MIN_ROWS <= len(table) <= MAX_LOG_ROWS:
        raise InputError(
            f"{table.name} must have {MIN_ROWS} to {MAX_LOG_ROWS:,} rows; got {len(table):,}."
        )
    signals = resolve_signals(table, options)
    return (
        signals,
        None if signals["output"].clock else _build_row_axis(table, options.dt),
        table.notes,
    )


def _build_row_axis(table: Table, dt: float | None) -> TimeAxis:
    if dt:
        return TimeAxis([np.arange(len(table), dtype=np.float64) * dt], None)
    if not (column := find_period_column(table)):
        raise build_ambiguity_error(
            f"{table.name} has no time column. Its columns are:",
            table.columns,
            "Pass the sample period as `dt=T`, or the column as `time=COLUMN`.",
        )
    period, scale = column.parse_finite_numbers()[0], get_time_scale(column)
    table.notes.append(f"Used {period:g} in {column.label} as the sample period.")
    return TimeAxis([np.arange(len(table)) * period * (scale or 1)], scale)


def _select_window(
    samples: Samples, axis: TimeAxis, options: LogReadOptions, notes: list[str]
) -> Samples:
    """Return the samples from `start` to `end`, after one row for the input before them."""
    if (options.start is None and options.end is None) or not len(times := samples.times):
        return samples
    start, end = (
        default if value is None else axis.parse_bound(name, value, options.date_order)
        for name, value, default in (
            ("start", options.start, -np.inf),
            ("end", options.end, np.inf),
        )
    )
    tolerance = 1e-4 * np.ptp(times) / len(times)  # for rounding in the unit conversion
    rows = np.flatnonzero((times >= start - tolerance) & (times <= end + tolerance))
    if len(rows) < MIN_ROWS:
        first, last = (times[[0, -1]] - axis.origin) / (axis.scale or 1)
        raise InputError(
            f"`start` and `end` must span at least {MIN_ROWS} rows of the log, which runs from "
            f"{first:.12g} to {last:.12g}; got {options.start} to {options.end}."
        )
    note_dropped_rows(notes, len(times) - len(rows), "outside `start` and `end`")
    if not rows[0] or options.step:
        return samples[rows]
    window = samples[np.append(rows[0] - 1, rows)]
    window.values["output"][0] = np.nan
    return window


def _prepend_step(samples: Samples, step: float, initial_input: float) -> Samples:
    """Add a row for the input before an unlogged step at the first sample."""
    inputs = samples.values.setdefault("input", np.full(len(samples.times), initial_input + step))
    if np.ptp(inputs):
        raise InputError(
            f"`step` is for a log whose input is absent or constant; got {step:g} with an input "
            f"from {inputs.min():g} to {inputs.max():g}."
        )
    samples = samples[np.append(0, np.arange(len(inputs)))]
    samples.values["input"][0] -= step
    return samples


def _get_name(column: Column | None) -> str:
    return column.name if column and column.name != str(column.position) else ""


def _find_spikes(inputs: Floats, outputs: Floats) -> Bools:
    """Find isolated outliers from a running median that no response to the input explains."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(outputs, 3, mode="reflect"), 7)
    trend = np.partition(windows, 3, axis=1)[:, 3]
    distance = np.abs(outputs - trend)
    is_spike = distance > max(0.3 * np.ptp(trend), 6 * np.quantile(distance, 0.9))
    is_extreme = distance > 2 * np.ptp(trend)
    is_spike[[0, -1]] &= is_extreme[[0, -1]]  # a fast response is steep at the log's ends
    pulse_count = np.count_nonzero(np.diff(np.flatnonzero(np.diff(inputs))) < 7)
    if pulse_count:  # a short pulse has a short response
        is_spike &= is_extreme & (np.count_nonzero(is_spike & is_extreme) < pulse_count / 4)
    return np.asarray(is_spike & (np.ptp(trend) > 0) & (np.mean(is_spike) < 0.05))


def _require_excitation(
    times: Floats,
    inputs: Floats,
    outputs: Floats,
    is_usable: Bools,
    input_column: Column | None,
    output_column: Column,
) -> None:
    changes = np.flatnonzero(np.diff(inputs)) + 1
    if input_column and not len(changes):
        raise InputError(
            f"The input, {input_column.label}, never moves from {inputs[0]:g}. Start logging "
            "before the step, or pass `step=SIZE` if it was stepped at the first sample."
        )
    if not np.ptp(outputs[is_usable]):
        raise InputError(
            f"The output, {output_column.label}, never moves from {outputs[is_usable][0]:g}. "
            "Check the sensor and the column, or make a larger step."
        )
    if np.count_nonzero(times[is_usable] > times[changes[0]]) < MIN_ROWS // 2:
        raise InputError("The log ends just after the input first moves. Log the response too.")
