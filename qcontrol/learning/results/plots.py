"""Plots of a training result: learning curves, values, policy and visit counts."""

from typing import Any

import numpy as np
lazy from matplotlib import colormaps
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from plants.arrays import Floats, Ints
from plants.grid_world import ACTION_OFFSETS
from qcontrol.learning.results.data import TrainingData
from qcontrol.reporting.figures import BLUE, GREEN, ORANGE, FigureSpec, escape_mathtext

_MAX_ANNOTATED_CELLS = 1500
_MAX_LABELLED_ACTIONS = 10


def create_overview(data: TrainingData, window: int) -> FigureSpec:
    """Return a figure with any learning curves above the maps of the table."""
    row_count = 1 + bool(len(data.curve))

    def draw_overview(figure: Figure) -> None:
        subfigures = figure.subfigures(row_count, 1, squeeze=False)[:, 0]
        if len(data.curve):
            _draw_curves(subfigures[0].subplots(1, 3), data, window)
        if data.has_map:
            _draw_map(subfigures[-1].subplots(1, 2), data)
        else:
            _draw_table(subfigures[-1], data)
        figure.suptitle(escape_mathtext(data.name), x=0.005, ha="left", fontweight="bold")

    return FigureSpec(draw_overview, size=(11.0, 3.1 * row_count + 0.3))


def _draw_curves(panels: Any, data: TrainingData, window: int) -> None:
    curve = data.curve
    effective_window = max(window, int(curve.episode[0]))
    for axes, column, title, colour in zip(
        panels,
        ("returns", "length", "epsilon"),
        (f"Return, mean of {effective_window:,} episodes", "Episode length", "Epsilon"),
        (BLUE, ORANGE, GREEN),
        strict=True,
    ):
        smoothed = curve.moving_average(column, window)
        axes.plot(curve.episode, smoothed, color=colour, marker="." if len(curve) < 3 else "")
        axes.set(title=title, xlabel="episode")
        axes.locator_params(axis="x", nbins=4)
        # The first episodes can be 100 times worse than the rest, and would dominate the scale.
        tail = smoothed[curve.episode >= min(2 * effective_window, curve.episode[-1] / 2)]
        if column == "epsilon":
            axes.set_ylim(bottom=0)
        elif np.ptp(smoothed) > 3 * np.ptp(tail) > 0:
            axes.set_ylim(tail.min() - 0.1 * np.ptp(tail), tail.max() + 0.1 * np.ptp(tail))
            axes.set_xlabel(f"episode (starts off scale, at {smoothed[0]:,.4g})")


def _draw_map(panels: Any, data: TrainingData) -> None:
    cells = np.array([list(row) for row in data.map_rows])
    visits = data.visits.sum(axis=1).astype(np.float64).reshape(cells.shape)
    _draw_heatmap(panels[0], data.values.reshape(cells.shape), "Value and policy")
    _draw_heatmap(panels[1], visits, "Visits", is_logarithmic=True)
    for axes in panels:
        walls = np.where(cells == "#", 0.25, np.nan)
        axes.imshow(walls, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        axes.set(xticks=[], yticks=[])
    if cells.size > _MAX_ANNOTATED_CELLS:
        return
    rows, columns = np.nonzero(visits)
    actions = data.greedy.reshape(cells.shape)[rows, columns]
    dy, dx = np.array(list(ACTION_OFFSETS.values()))[actions].T
    style = {"angles": "xy", "scale_units": "xy", "scale": 1.7, "units": "xy", "width": 0.08}
    panels[0].quiver(columns, rows, dx, dy, pivot="middle", fc="w", ec="k", lw=0.4, **style)
    for row, column in np.argwhere(np.isin(cells, ["G", "C", "H"])):
        for axes in panels:
            axes.text(column, row, cells[row, column], ha="center", va="center")


def _draw_table(figure: Any, data: TrainingData) -> None:
    grid = data.grid
    dimensions = sorted(np.argsort(grid.shape, kind="stable")[::-1][:2].tolist())
    states = _find_most_visited_states(data, dimensions)
    visits = data.visits.sum(axis=1)[states]
    layers = {
        "Value": data.values[states],
        "Policy": np.where(visits > 0, data.greedy[states], np.nan),
        "Visits": visits,
    }
    if len(dimensions) < len(grid.shape):
        figure.supxlabel("Each cell shows the most visited state along the other axes.", size=9)
    action_count = len(data.action_names)
    has_labels = action_count <= _MAX_LABELLED_ACTIONS
    labels = list(map(escape_mathtext, data.action_names))
    for axes, (title, layer) in zip(figure.subplots(1, 3), layers.items(), strict=True):
        axes.set(title=title, xlabel=escape_mathtext(grid.names[dimensions[0]]))
        if len(dimensions) == 1:
            edges = grid.edges[dimensions[0]]
            axes.stairs(layer, edges, baseline=None, color=BLUE, linewidth=1.8)
            axes.set_xlim(edges[0], edges[-1])
            axes.locator_params(axis="x", integer=bool(np.diff(edges).min() >= 1))
            if title == "Policy" and has_labels:
                axes.set_yticks(range(action_count), labels)
            continue
        axes.set_ylabel(escape_mathtext(grid.names[dimensions[1]]))
        bounds = [grid.edges[dimension] for dimension in dimensions]
        if title == "Policy":
            palette = colormaps["coolwarm" if action_count > 3 else "cividis"]
            cmap = palette.resampled(max(action_count, 2))
            mesh = axes.pcolormesh(*bounds, layer.T, cmap=cmap, vmin=-0.5, vmax=action_count - 0.5)
            colorbar = figure.colorbar(mesh, ax=axes)
            if has_labels:
                colorbar.set_ticks(range(action_count), labels=labels)
        else:
            norm = "log" if title == "Visits" else None
            image = np.where(visits > 0, layer, np.nan).T
            figure.colorbar(axes.pcolormesh(*bounds, image, norm=norm), ax=axes)
        axes.grid(False)


def _find_most_visited_states(data: TrainingData, dimensions: list[int]) -> Ints:
    """Return the most visited state in each bucket of the plotted `dimensions`."""
    states = np.arange(data.grid.size).reshape(data.grid.shape)
    states = np.moveaxis(states, dimensions, range(len(dimensions)))
    states = states.reshape(*states.shape[: len(dimensions)], -1)
    indices = data.visits.sum(axis=1)[states].argmax(axis=-1, keepdims=True)
    return np.take_along_axis(states, indices, axis=-1)[..., 0]


def _draw_heatmap(axes: Axes, values: Floats, title: str, is_logarithmic: bool = False) -> None:
    if is_logarithmic:
        values = np.where(values > 0, values, np.nan)
    image = axes.imshow(values, norm="log" if is_logarithmic else None, interpolation="nearest")
    axes.figure.colorbar(image, ax=axes, shrink=0.85)
    axes.set_title(title)
    axes.grid(False)
