"""The table and the settings of a controller as CSV."""

import numpy as np

from qcontrol.pid import law
from qcontrol.pid.controller import Controller
from qcontrol.pid.export.options import ExportOptions
from qcontrol.pid.export.poor_fit import encode_csv_with_warning
from qcontrol.pid.export.rendering import TargetOutput
from qcontrol.pid.gain_table import NO_TABLE
from qcontrol.reporting.spreadsheet import encode_csv

_GAIN_NAMES = ("kp", "ki", "kd")


def render_csv(controller: Controller, options: ExportOptions) -> TargetOutput:
    """Return one file with a row for each bucket, and one with the other settings."""
    files: dict[str, str | bytes] = {
        f"{options.prefix}_table.csv": _encode_table(controller),
        f"{options.prefix}_settings.csv": encode_csv(
            ["setting", "value"], _collect_settings(controller).items()
        ),
    }
    notes = []
    if (table := controller.table) is None:
        notes.append("This controller has fixed gains, so its table has one row.")
    elif table.stepwise:
        notes.append(
            "The table is stepwise: at each sample a row multiplies the current gains, which stay "
            f"within a factor of {law.STEPWISE_RANGE:g} of the fixed ones."
        )
    if table and table.steady_error_band and table.steady_rate_band:
        notes.append(
            f"While the error is within {table.steady_error_band:.4g} and its rate within "
            f"{table.steady_rate_band:.4g}, the fixed gains apply, regardless of the table."
        )
    return TargetOutput(controller, files, {"rows": (table or NO_TABLE).grid.size}, notes)


def _encode_table(controller: Controller) -> bytes:
    table, gains = controller.table or NO_TABLE, controller.gains
    lows, highs = table.grid.bounds()
    columns = {}
    for name, edges, low, high in zip(
        law.AXIS_NAMES, table.grid.edges, lows.T, highs.T, strict=False
    ):
        if len(edges) > 2:  # the outer buckets are unbounded, shown as an empty cell
            columns[f"{name} from"] = np.where(low == edges[0], np.nan, low)
            columns[f"{name} below"] = np.where(high == edges[-1], np.nan, high)
    scales = dict(zip(_GAIN_NAMES, table.scales.T, strict=True))
    columns |= {f"{name} multiplier": multipliers for name, multipliers in scales.items()}
    if not table.stepwise:
        columns |= {
            name: getattr(gains, name) * multipliers for name, multipliers in scales.items()
        }
    rows = np.column_stack(list(columns.values())).tolist()
    return encode_csv_with_warning(controller, list(columns), rows)


def _collect_settings(controller: Controller) -> dict[str, object]:
    gains, units, table = controller.gains, controller.units, controller.table
    low, high = (limit if np.isfinite(limit) else None for limit in controller.limits)
    warning, timeout = controller.poor_fit_warning, controller.fault_timeout
    settings = {
        **({"warning": warning} if warning else {}),
        "form": "parallel, with the derivative on the measurement",
        **{name: getattr(gains, name) for name in _GAIN_NAMES},
        "setpoint weight": gains.setpoint_weight,
        "filter time": gains.filter_time,
        "clamped integral": gains.clamped_integral,
        "dt": controller.dt,
        "lowest output": low,
        "highest output": high,
        "fault timeout": timeout if np.isfinite(timeout) else None,
        "fault output": controller.fault_output,
        "time unit": units.time,
        "output unit": units.output,
        "measurement unit": units.measurement,
    }
    if table:
        settings |= {
            "rest error": table.steady_error_band,
            "rest rate": table.steady_rate_band,
            "time constant of recent output change": table.output_change_time,
            "stepwise": table.stepwise,
        }
    return settings
