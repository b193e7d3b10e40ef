"""What a column's waveform shows about its role in a process log."""

import itertools

import numpy as np
import pandas as pd

from qcontrol.readers.process_log.row_order import MIN_ROWS
from qcontrol.readers.tables.column import Column

_MAX_ASSIGNMENTS = 4
_MAX_RANKED_COLUMNS = 12
_MAX_RANKED_SAMPLES = 2000


def is_piecewise_constant(column: Column) -> bool:
    """Return whether a column is exactly constant apart from large steps, as no measurement is."""
    values = column.parse_finite_numbers()
    steps = np.abs(np.diff(values))
    if not len(changes := np.flatnonzero(steps)):
        return True
    is_held = len(changes) < max(len(values) / 2, 5) or changes[0] >= MIN_ROWS  # or has a baseline
    return bool(is_held and np.median(steps[changes]) > 0.12 * np.ptp(values))


def is_binary(column: Column) -> bool:
    """Return whether a column holds only 0 and 1, as both a flag and a relay do."""
    return bool(np.isin(column.parse_finite_numbers(), (0, 1)).all())


def is_tracked(column: Column, output: Column) -> bool:
    """Return whether `output` is mostly at the levels of `column`, as at a setpoint."""
    if column.row_count != output.row_count:
        return False
    errors = np.abs(column.parse_numbers() - output.parse_numbers())
    return bool(np.mean(errors < 0.1 * np.ptp(column.parse_finite_numbers())) > 0.5)


def is_quantized_response(column: Column, other: Column) -> bool:
    """Return whether a column moves by one quantum at a time, and lags `other` like a sensor."""
    values = column.parse_finite_numbers()
    steps = np.abs(np.diff(values))
    if (
        len(np.unique(values)) < 3
        or np.median(steps[steps > 0]) > 1.01 * np.diff(np.unique(values)).min()
    ):
        return False
    return _measure_lagged_correlation(other, column) > _measure_lagged_correlation(column, other)


def is_nearer(column: Column, other: Column, setpoint: Column | None) -> bool:
    """Return whether `column` is nearer to `setpoint` than `other` is, in most rows."""
    if setpoint is None or not column.row_count == other.row_count == setpoint.row_count:
        return False
    errors = [
        np.abs(signal.parse_numbers() - setpoint.parse_numbers()) for signal in (column, other)
    ]
    return bool(np.mean(errors[0] < errors[1]) > 0.5)


def rank_assignments(
    assigned_columns: dict[str, Column], missing: list[str], candidates: list[Column]
) -> list[dict[str, Column]]:
    """Return the likeliest assignments of `candidates` to the `missing` roles, for an error.

    An input is more abrupt than its output. Among such pairs, a closed loop comes first, then a
    stepped input, then the output that has least noise and best follows a lag of the input.
    """
    columns = candidates[:_MAX_RANKED_COLUMNS]
    inputs, outputs = (
        columns if role in missing else [assigned_columns.get(role, columns[0])]
        for role in ("input", "output")
    )
    if "input" not in (*missing, *assigned_columns):  # the step was not logged
        return [{"output": column} for column in columns[:_MAX_ASSIGNMENTS]]
    stepped = list(filter(is_piecewise_constant, columns))
    setpoints = [assigned_columns["setpoint"]] if "setpoint" in assigned_columns else stepped
    tracked = {
        output: [
            column for column in setpoints if column is not output and is_tracked(column, output)
        ]
        for output in outputs
    }
    smoothness = {column: _measure_smoothness(column) for column in {*inputs, *outputs}}
    noise = {column: _measure_noise(column) for column in outputs}
    ranked = []
    for input, output in itertools.product(inputs, outputs):
        roles = {"input": input, "output": output}
        if is_closed_loop := bool(tracked[output]) and input not in tracked[output]:
            roles["setpoint"] = tracked[output][0]
        rank = (
            is_quantized_response(input, output)
            or (
                smoothness[input] > smoothness[output] and not is_quantized_response(output, input)
            ),
            not is_closed_loop,
            is_binary(input) if is_closed_loop else input not in stepped,  # a flag of the mode
            noise[output] - _measure_lagged_correlation(input, output),
        )
        if input is not output:
            ranked.append(
                (
                    rank,
                    {
                        role: roles[role]
                        for role in roles
                        if role in missing or role not in assigned_columns
                    },
                )
            )
    ranked.sort(key=lambda pair: pair[0])
    setpoint = ranked[0][1].get("setpoint")  # suggested in no other role
    return [
        roles
        for _, roles in ranked
        if setpoint is None or setpoint not in (roles.get("input"), roles.get("output"))
    ][:_MAX_ASSIGNMENTS]


def _measure_smoothness(column: Column) -> float:
    """Return the mean step over the largest step, which is near 0 for a stepped signal."""
    steps = np.abs(np.diff(column.parse_finite_numbers()))
    return float(steps.mean() / steps.max()) if steps.any() else 0.0


def _measure_noise(column: Column) -> float:
    """Return the standard deviation of the steps over that of the values."""
    values = column.parse_finite_numbers()
    return float(np.diff(values).std() / values.std()) if len(np.unique(values)) > 1 else 0.0


def _measure_lagged_correlation(input: Column, output: Column) -> float:
    """Return the largest absolute correlation of `output` with `input` after a first-order lag."""
    if input.row_count != output.row_count:
        return 0.0
    stride = 1 + input.row_count // _MAX_RANKED_SAMPLES
    inputs, outputs = (pd.Series(column.parse_numbers()[::stride]) for column in (input, output))
    spans = np.geomspace(1, len(inputs), 32)
    lagged = pd.DataFrame({span: inputs.ewm(span=span, adjust=False).mean() for span in spans})
    return float(lagged.assign(y=outputs).corr()["y"].iloc[:-1].abs().fillna(0).max())
