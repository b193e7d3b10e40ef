"""The complete controller, table included, as C99 or IEC 61131-3 Structured Text."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from plants.errors import InputError
from qcontrol.pid import law, runtime
from qcontrol.pid.controller import Controller
from qcontrol.pid.export.options import ExportOptions
from qcontrol.pid.export.poor_fit import encode_csv_with_warning
from qcontrol.pid.export.rendering import TargetOutput, escape_comment, format_unit, render_template
from qcontrol.pid.export.vectors import (
    MAX_TESTED_HOLD_SAMPLES,
    MODES,
    VerificationVector,
    generate_vectors,
)
from qcontrol.pid.gain_table import GainTable

_AXIS_NAMES = ("error", "rate", "push", "measurement")
_FLOAT32 = np.finfo(np.float32)
_MIN_RESOLUTION_STEPS = (
    500  # across a signal's range; with fewer, rounding error exceeds a table's rest band
)


@dataclass(frozen=True)
class _CompressedTable:
    """A gain table, compressed to its distinct rows and each bucket's index into them."""

    edges: dict[str, list[float]]  # the interior edges of each axis that has any
    distinct_rows: list[list[float]]
    row_indices: list[int]
    index_bytes: int

    @classmethod
    def from_table(cls, table: GainTable) -> _CompressedTable:
        axes = zip(_AXIS_NAMES, table.grid.edges, strict=False)
        distinct_rows, row_indices = np.unique(table.scales, axis=0, return_inverse=True)
        return cls(
            {name: edges[1:-1].tolist() for name, edges in axes if len(edges) > 2},
            distinct_rows.tolist(),
            row_indices.ravel().tolist(),
            np.min_scalar_type(len(distinct_rows) - 1).itemsize,
        )


def render_c(controller: Controller, options: ExportOptions) -> TargetOutput:
    """Return a header and a source file."""
    suffix = "f" if options.float32 else ""
    number_type = "float" if options.float32 else "double"
    values = _build_template_values(
        controller, options, lambda value: _format_float(value, options) + suffix
    )
    files: dict[str, str | bytes] = {
        f"{options.prefix}_{name}": render_template(
            name, options.prefix, real=number_type, **values
        )
        for name in ("controller.h", "controller.c")
    }
    return TargetOutput(
        controller, files, {"number_type": number_type} | _describe_faults(controller)
    )


def render_structured_text(controller: Controller, options: ExportOptions) -> TargetOutput:
    """Return a function block, a program that tests it, and that program's vectors."""

    def format_literal(value: float) -> str:
        mantissa, separator, exponent = _format_float(value, options).upper().partition("E")
        return mantissa + ("" if "." in mantissa else ".0") + separator + exponent

    number_type, prefix = "REAL" if options.float32 else "LREAL", options.prefix
    values = _build_template_values(controller, options, format_literal) | {"real": number_type}
    vectors, largest_term = generate_vectors(controller, options.seed)
    tolerance = float(f"{largest_term * (1e-5 if options.float32 else 1e-10):.1g}")
    runs = [(vector, len(list(repeats))) for vector, repeats in itertools.groupby(vectors)]
    test_values = {
        "vectors": [vector for vector, _ in runs],
        "repeat_counts": [count for _, count in runs],
        "modes": [MODES.index(vector.mode) for vector, _ in runs],
        "tolerance": tolerance,
    }
    files: dict[str, str | bytes] = {
        f"{prefix}_controller.st": render_template("controller.st", prefix, **values),
        f"{prefix}_controller_test.st": render_template(
            "controller_test.st", prefix, **values | test_values
        ),
        f"{prefix}_vectors.csv": encode_csv_with_warning(
            controller, VerificationVector._fields, vectors
        ),
    }
    notes = [
        f"Run the program {prefix.upper()}_CONTROLLER_TEST on your PLC before you use the block: "
        "qcontrol's own tests parse and interpret this code, but use no vendor's compiler."
    ]
    if MAX_TESTED_HOLD_SAMPLES < controller.packed_settings[runtime.HOLD_SAMPLES] < math.inf:
        notes.append(
            f"The test vectors do not reach a `fault_timeout` above {MAX_TESTED_HOLD_SAMPLES:,} "
            "samples."
        )
    settings = {"number_type": number_type, "test_vectors": len(vectors), "tolerance": tolerance}
    return TargetOutput(controller, files, settings | _describe_faults(controller), notes)


def _describe_faults(controller: Controller) -> dict[str, object]:
    output = controller.fault_output
    return {
        "fault_timeout": controller.fault_timeout,
        "fault_output": "the last steady-state output" if output is None else output,
    }


def _build_template_values(
    controller: Controller, options: ExportOptions, format_literal: Callable[[float], str]
) -> dict[str, Any]:
    if options.float32:
        _require_resolution(controller)
    gains, table, units = controller.gains, controller.table, controller.units
    settings = controller.packed_settings
    hold_samples = settings[runtime.HOLD_SAMPLES]
    low, high = (limit if math.isfinite(limit) else None for limit in controller.limits)
    return {
        "number": format_literal,
        "float32": options.float32,
        "gains": gains,
        "dt": controller.dt,
        "low": low,
        "high": high,
        "rate_decay": settings[law.RATE_DECAY],
        "rate_gain": settings[law.RATE_GAIN],
        "push_decay": settings[law.OUTPUT_CHANGE_DECAY],
        "largest_reading": runtime.MAX_INPUT_MAGNITUDE,
        "hold_samples": int(hold_samples) if math.isfinite(hold_samples) else None,
        "fault_output": controller.fault_output,
        "window_samples": int(settings[runtime.WINDOW_SAMPLES]),
        "max_drift_ratio": runtime.MAX_DRIFT_RATIO,
        "can_saturate_low": low not in (None, settings[runtime.IDLE_OUTPUT]),
        "can_saturate_high": high not in (None, settings[runtime.IDLE_OUTPUT]),
        "stepwise_range": law.STEPWISE_RANGE,
        "table": table,
        "has_rest_band": bool(table and table.steady_error_band and table.steady_rate_band),
        "lookup": _CompressedTable.from_table(table) if table else None,
        "time_unit": escape_comment(units.time) or "(in the time unit that it was tuned in)",
        "output_unit": format_unit(units.output),
        "measurement_unit": format_unit(units.measurement),
    }


def _require_resolution(controller: Controller) -> None:
    """Reject a signal whose range float32 cannot resolve at its magnitude."""
    ranges = {"output": controller.limits}
    if controller.tuned_for:
        ranges["measurement"] = controller.tuned_for.setpoints
    for name, (low, high) in ranges.items():
        magnitude = max(low, high, key=abs)
        if abs(magnitude) >= float(_FLOAT32.max):
            continue
        resolution = float(np.spacing(np.float32(abs(magnitude))))
        if high - low < _MIN_RESOLUTION_STEPS * resolution:
            raise InputError(
                f"Near {magnitude:.6g}, float32 has a resolution of {resolution:.2g}: too "
                "coarse for the "
                f"{name}'s range of {high - low:.3g}. Omit `float32`, or tune and run with the "
                f"{name} as an offset from {low:.6g}."
            )


def _format_float(value: float, options: ExportOptions) -> str:
    """Return the shortest decimal that round-trips to the same number."""
    if not options.float32:
        return repr(float(value))
    if abs(value) > float(_FLOAT32.max):
        raise InputError(f"The controller holds {value:g}, too large for float32. Omit `float32`.")
    return str(np.float32(value if abs(value) >= float(_FLOAT32.tiny) else 0))
