"""The figures of a tuning: responses, the gain table and the learning curve."""

from itertools import product
from typing import Any

import numpy as np
lazy from matplotlib.figure import Figure

from plants.arrays import Floats
from qcontrol.pid import law
from qcontrol.pid.controller import Controller
from qcontrol.pid.gain_table import NO_TABLE, GainTable
from qcontrol.pid.simulation import closed_loop
from qcontrol.pid.tuning.data import TuningData
from qcontrol.pid.tuning.scenario import MAX_LOAD_FRACTION, Corner, Episodes
from qcontrol.pid.tuning.selection import MAX_STRESS_RATIO
from qcontrol.reporting.figures import BLUE, GREEN, GREY, ORANGE, FigureSpec, escape_mathtext

LABELS = {
    "simc": "SIMC PI",
    "fixed": "Best fixed PID",
    "scheduled": "Gain schedule",
    "adaptive": "Learned table",
}
_COLOURS = {"simc": GREY, "fixed": BLUE, "scheduled": GREEN, "adaptive": ORANGE}


def format_label(name: str, unit: str) -> str:
    """Append the unit to a name, if there is one."""
    return f"{name} ({unit})" if unit else name


def plot_responses(result: TuningData, corner: Corner | None = None) -> FigureSpec:
    """Plot every controller on one episode, on the nominal model or in a stress corner."""
    scenario, units = result.scenario, result.fixed.units
    initial, target = scenario.setpoints[0] + scenario.setpoint_span * np.array([0.25, 0.75])
    factors = (corner.gain, 1.0, corner.dead_time) if corner else (1.0, 1.0, 1.0)
    states = scenario.build_initial_states(initial, target, factors=factors)
    # The load's sign is the one for which the controller has more headroom.
    final_output = scenario.build_initial_states(target, target, factors=factors)[0, law.OUTPUT]
    is_near_upper_limit = final_output - scenario.limits[0] > scenario.limits[1] - final_output
    relative_load = 0.7 if is_near_upper_limit else -0.7
    states[:, closed_loop.LOAD] = relative_load * MAX_LOAD_FRACTION * scenario.input_span
    episode = Episodes(states, np.random.default_rng(0).standard_normal((1, scenario.step_count)))
    time = scenario.dt * np.arange(scenario.step_count)

    def draw_responses(figure: Figure) -> None:
        names = [name for name in LABELS if name in result.controllers]
        axes: Any = figure.subplots(2, len(names), sharex=True, sharey="row", height_ratios=[3, 2])
        for name, (output_axes, control_axes) in zip(names, axes.T, strict=True):
            gains, table = result.controllers[name].gains, result.controllers[name].table
            entries = closed_loop.TRUE_OUTPUT, law.OUTPUT
            trace = scenario.trace_episodes(episode, entries, gains, table or NO_TABLE)
            output, control = trace[:, 0]
            output_axes.axhline(target, color="black", linewidth=0.7, linestyle="--")
            output_axes.plot(time, output, color=_COLOURS[name])
            output_axes.set_title(LABELS[name])
            control_axes.plot(time - scenario.dt, control, color=_COLOURS[name], linewidth=0.8)
            control_axes.set_xlabel(escape_mathtext(format_label("time", units.time)))
        for shared_axes in axes[:, 0]:  # ticks take most of the drawing time
            shared_axes.locator_params(nbins=5)
        axes[0, 0].set_ylabel(escape_mathtext(format_label("process output", units.measurement)))
        axes[1, 0].set_ylabel(escape_mathtext(format_label("controller output", units.output)))

    condition = f"under stress ({corner.name})" if corner else "on the nominal model"
    caption = f"A step to the dashed setpoint, then a load step halfway, {condition}."
    return FigureSpec(draw_responses, caption, (9, 4.4))


def plot_gain_table(controller: Controller) -> FigureSpec:
    """Plot the multipliers as heat maps over the error and its rate."""
    table, units = controller.table or NO_TABLE, controller.units
    error_count, rate_count = table.grid.shape[:2]
    names = ["kp", "ki", "kd"][: 2 + (controller.gains.kd != 0)]
    log_scales = np.log2(table.scales).reshape(error_count, rate_count, -1, 3)[..., : len(names)]
    colour_limit = max(float(np.abs(log_scales).max()), 0.25)
    # One column of maps per gain, and one row per bucket of the remaining axes. All share one
    # Axes object, which halves the drawing time.
    x_origins = np.arange(len(names)) * 1.06 * error_count
    y_origins = np.arange(log_scales.shape[2])[::-1] * 1.25 * rate_count
    rate_unit = f"{units.measurement}/{units.time}" if units.measurement and units.time else ""

    def draw_heat_maps(figure: Figure) -> None:
        axes = figure.subplots()
        for (row, y), (column, x) in product(enumerate(y_origins), enumerate(x_origins)):
            mesh = axes.pcolormesh(
                x + np.arange(error_count + 1),
                y + np.arange(rate_count + 1),
                log_scales[:, :, row, column].T,
                cmap="RdBu_r",
                vmin=-colour_limit,
                vmax=colour_limit,
                edgecolor="white",
                linewidth=0.3,
            )
            title = escape_mathtext(names[column] + _describe_slice(table, row, units.measurement))
            axes.text(x, y + 1.02 * rate_count, title, fontsize=9, va="bottom")
        axes.set_xticks(*_build_edge_ticks(table.grid.edges[law.ERROR], x_origins), rotation=90)
        axes.set_yticks(*_build_edge_ticks(table.grid.edges[law.RATE], y_origins))
        error_label = format_label("error, setpoint minus measurement", units.measurement)
        axes.set_xlabel(escape_mathtext(error_label))
        axes.set_ylabel(escape_mathtext(format_label("error rate", rate_unit)))
        axes.spines[:].set_visible(False)
        axes.grid(False)
        ticks = (
            np.arange(-int(colour_limit), int(colour_limit) + 1)
            if colour_limit >= 1
            else [-colour_limit, 0, colour_limit]
        )
        colour_bar = figure.colorbar(mesh, ticks=ticks, aspect=15 + 8 * len(y_origins), pad=0.02)
        colour_bar.set_ticklabels([f"x{2.0**tick:.3g}" for tick in ticks])

    scaled_gain = "the current gain at each sample" if table.stepwise else "the fixed gain"
    caption = (
        f"The multiplier on {scaled_gain}: red is above 1, blue is below 1, near-white is 1. The "
        "error's magnitude decreases at the upper left and lower right of each map, and increases "
        "at the other two corners."
    )
    return FigureSpec(draw_heat_maps, caption, (9, 1.3 + 1.5 * len(y_origins)))


def plot_learning_curve(result: TuningData) -> FigureSpec:
    """Plot the validation cost of each training checkpoint."""
    checkpoints = result.checkpoints
    steps = np.array([checkpoint.step_count for checkpoint in checkpoints]) / 1e6
    cost_ratios = [checkpoint.cost_ratio for checkpoint in checkpoints]
    stress_ratios = [checkpoint.stress_ratio for checkpoint in checkpoints]
    index = [checkpoint.table is result.adaptive.table for checkpoint in checkpoints].index(True)

    def draw_curve(figure: Figure) -> None:
        axes = figure.subplots()
        axes.axhline(1, color=BLUE, label=LABELS["fixed"])
        axes.plot(steps, cost_ratios, ".-", color=ORANGE, label=LABELS["adaptive"])
        axes.plot(steps, stress_ratios, ".:", color=ORANGE, label="Learned table, worst stress")
        axes.axhline(MAX_STRESS_RATIO, color=GREY, linestyle="--", label="Limit under stress")
        axes.plot(
            steps[index], cost_ratios[index], "o", color="black", fillstyle="none", label="Selected"
        )
        axes.set(xlabel="plant steps (millions)", ylabel="cost relative to the fixed PID")
        axes.set_xlim(left=0)
        figure.legend(loc="outside right center")

    return FigureSpec(draw_curve, "The learning curve, on validation episodes.", (9, 2.8))


def _build_edge_ticks(edges: Floats, origins: Floats) -> tuple[Floats, list[str]]:
    """Return the positions and labels of a few interior edges, for a map at each origin."""
    interior = np.arange(1, len(edges) - 1)
    stride = max(1, len(interior) // 4)
    indices = interior[np.minimum(interior - 1, interior[::-1] - 1) % stride == 0]
    labels = [f"{edge:.2g}" if abs(edge) < 99 else f"{edge:.0f}" for edge in edges[indices]]
    return np.add.outer(origins, indices).ravel(), labels * len(origins)


def _describe_slice(table: GainTable, slice_index: int, unit: str) -> str:
    grid = table.grid
    labels = []
    buckets = np.unravel_index(slice_index, grid.shape[2:]) if grid.shape[2:] else ()
    for axis, bucket in enumerate(buckets, start=law.FILTERED_OUTPUT_CHANGE):
        low, high = grid.edges[axis][bucket : bucket + 2]
        if axis == law.FILTERED_OUTPUT_CHANGE and grid.shape[axis] == 3:
            labels.append(("output decreased", "output steady", "output increased")[bucket])
        elif grid.shape[axis] > 1:
            bounds = f"{low:.4g} to {high:.4g}"
            labels.append(
                f"output change {bounds}"
                if axis == law.FILTERED_OUTPUT_CHANGE
                else f"at {bounds} {unit}"
            )
    return "".join(f", {label}" for label in labels)
