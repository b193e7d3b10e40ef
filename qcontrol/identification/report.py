"""The terminal summary, the HTML report and the figure of a fit."""

import numpy as np
lazy from matplotlib.figure import Figure

from plants.arrays import Floats, Ints
from qcontrol.identification.models import FittedModel
from qcontrol.identification.nonlinear_model import NonlinearModel
from qcontrol.identification.result import FitData
from qcontrol.readers.process_log.log import ProcessLog
from qcontrol.reporting.figures import BLUE, GREEN, GREY, ORANGE, FigureSpec, escape_mathtext
from qcontrol.reporting.page import Block, Bullets, Callout, Heading, Table
from qcontrol.reporting.text import format_table

_TITLES = {
    "first_order": "first order",
    "second_order": "second order",
    "second_order_zero": "second order with a zero",
    "integrating": "integrating",
    "integrating_lag": "integrating with a lag",
    "integrating_zero": "integrating with a lag and a zero",
    "nonlinear": "nonlinear",
}
_TIME_PARAMETERS = ("time_constant", "lead", "dead_time", "fast_lag", "slow_lag")
_MAX_PLOTTED_POINTS = 4000


def format_summary(result: FitData) -> str:
    """Return a few lines for a terminal."""
    log, model = result.log, result.model
    rmse = f"{_format_quantity(model.rmse, log.output_unit)} (sensor noise {result.noise:.3g})"
    rows = [*_format_parameters(model, log), ("RMSE", rmse)]
    lines = [
        f"Model: {_TITLES[model.kind]}{' (POOR FIT)' if result.poor else ''}",
        f"  {model.formula()}",
        *([f"  {heading}:"] if (heading := _get_parameter_heading(model)) else []),
        *format_table(rows, align_right=False, indent=2),
    ]
    if model is not result.first_order and not model.kind.startswith("integrating"):
        first_order = result.first_order
        lines.append(
            f"As first order: {first_order.formula()}, RMSE {first_order.rmse:.4g}"
            + (" (poor)" if result.diagnose_model(first_order) else "")
        )
    lines += [f"Poor fit: {reason}" for reason in result.poor_reasons]
    return "\n".join(lines)


def build_page(result: FitData) -> list[Block]:
    """Return the blocks of fit.html."""
    notes = [*result.log.notes, *result.fit_notes]
    return build_blocks(result) + ([Heading("Notes"), Bullets(notes)] if notes else [])


def build_blocks(result: FitData) -> list[Block]:
    """Return the selected model, the warnings, the figure and the tables."""
    log, model = result.log, result.model
    description = (
        f"{model.formula()}. Simulated from the input alone, it has an RMSE of "
        f"{_format_quantity(model.rmse, log.output_unit)}; the sensor noise is {result.noise:.3g}."
    )
    rows = [
        [_TITLES[other.kind].capitalize(), other.formula(), other.rmse, _get_status(result, other)]
        for other in result.models
    ]
    blocks: list[Block] = [
        Callout(f"Model: {_TITLES[model.kind]}", description),
        *(
            Callout("Poor fit" if result.poor else "Nonlinear process", text, warning=True)
            for text in result.warnings
        ),
        build_figure(result),
        Table(
            [
                _get_parameter_heading(model) or "Parameter",
                "Value, with its 95% confidence interval",
            ],
            _format_parameters(model, log),
            "The intervals account for autocorrelated errors, but not for a wrong model structure.",
        ),
        *([_build_linearization_table(model, log)] if isinstance(model, NonlinearModel) else []),
        Table(
            ["Model", "Form", "RMSE", "Status"],
            rows,
            "The simplest model that the data does not reject is selected. A model whose RMSE is "
            "within 1.5 times the lowest is plausible.",
            highlight=result.models.index(model),
        ),
    ]
    if result.held_out_rmse:
        blocks.append(
            "On held-out segments of the log, the RMSE is "
            f"{result.held_out_rmse['nonlinear']:.3g} for a nonlinear model and "
            f"{result.held_out_rmse['linear']:.3g} for a linear one."
        )
    return blocks


def build_figure(result: FitData) -> FigureSpec:
    """Return the figure of the log, the simulated outputs and the residuals."""
    log, model = result.log, result.model
    curves = [(model, BLUE, "-")]
    if model is not result.first_order:
        curves.append((result.first_order, ORANGE, "--"))

    def draw_figure(figure: Figure) -> None:
        output_axes, error_axes, input_axes = figure.subplots(
            3, sharex=True, height_ratios=[3, 1, 1]
        )
        rows = _decimate_min_max(log.output)
        time = log.time[rows]
        output_axes.plot(time, log.output[rows], ".", color=GREY, markersize=2.5, label="measured")
        for curve, color, style in curves:
            label = _TITLES[curve.kind]
            output_axes.plot(time, curve.simulated[rows], style, color=color, label=label)
        output_axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, markerscale=3)
        output_axes.set_ylabel(_format_label(log.output_name or "output", log.output_unit))
        residual = log.output - model.simulated
        rows = _decimate_min_max(residual)
        error_axes.plot(log.time[rows], residual[rows], color=BLUE, linewidth=0.7)
        error_axes.set_ylabel("error")
        rows = _decimate_min_max(log.input)
        input_axes.step(log.time[rows], log.input[rows], where="post", color=GREEN)
        input_axes.set_ylabel(_format_label(log.input_name or "input", log.input_unit))
        input_axes.set_xlabel(_format_label("time", log.time_unit))
        figure.align_ylabels()

    return FigureSpec(
        draw_figure,
        "The log, the models' response to its input, and the selected model's error.",
        (9.0, 5.4),
    )


def _decimate_min_max(values: Floats) -> Ints:
    """Return the rows to plot: the minimum and the maximum of each block."""
    block_size = 2 * len(values) // _MAX_PLOTTED_POINTS
    if block_size < 3:
        return np.arange(len(values))
    blocks = values[: len(values) // block_size * block_size].reshape(-1, block_size)
    starts = np.arange(len(blocks)) * block_size
    return np.unique([starts + blocks.argmin(axis=1), starts + blocks.argmax(axis=1)])


def _format_label(name: str, unit: str) -> str:
    return escape_mathtext(name[:40] if not unit or unit in name else f"{name[:40]} ({unit})")


def _format_quantity(value: float, unit: str) -> str:
    return f"{value:.4g} {unit}".rstrip()


def _format_parameters(model: FittedModel, log: ProcessLog) -> list[tuple[str, str]]:
    has_units = log.output_unit and log.input_unit
    gain_unit = f"{log.output_unit} per {log.input_unit}" if has_units else ""
    units = dict.fromkeys(_TIME_PARAMETERS, log.time_unit) | {
        "gain": gain_unit,
        "slope": f"{gain_unit} per {log.time_unit}" if gain_unit and log.time_unit else "",
    }

    def format_interval(name: str) -> str:
        half_width = float(f"{model.uncertainty[name]:.2g}")
        return f"{model.parameters[name]:.4g} +/- {half_width:g} {units.get(name, '')}".rstrip()

    labels = {"time_constant": "T"} if "damping" in model.parameters else {}
    return [
        (labels.get(name, name.replace("_", " ")), format_interval(name))
        for name in model.parameters
    ]


def _get_parameter_heading(model: FittedModel) -> str:
    """Return what the parameters refer to, if the formula does not show them."""
    if isinstance(model, NonlinearModel):
        return "In the middle of the range"
    return "With lags of T^2 s^2 + 2 damping T s + 1" if "damping" in model.parameters else ""


def _build_linearization_table(model: NonlinearModel, log: ProcessLog) -> Table:
    outputs = np.linspace(*model.working_range, 5).tolist()
    names = ("gain", "slow_lag", "fast_lag")
    return Table(
        [log.output_name or "Output", "Gain", "Slow lag", "Fast lag"],
        [[output, *map(model.at(output).get, names)] for output in outputs],
        "The linearization at each operating point.",
    )


def _get_status(result: FitData, model: FittedModel) -> str:
    if model not in result.plausible:
        return "rejected"
    status = "selected" if model is result.model else "plausible"
    return f"{status}, poor" if result.diagnose_model(model) else status
