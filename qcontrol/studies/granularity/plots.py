"""The figures of a granularity study."""

import math
from functools import partial
from typing import Any

import numpy as np
lazy from matplotlib import colormaps
lazy from matplotlib.figure import Figure

from qcontrol.intervals import compute_two_way_half_width
from qcontrol.reporting.figures import BLUE, GREY, ORANGE, FigureSpec, escape_mathtext
from qcontrol.studies.formatting import get_color
from qcontrol.studies.granularity.metrics import GranularityData
from qcontrol.studies.granularity.runs import Setting

_MAX_POLICY_MAPS, _POLICY_MAP_COLUMNS = 12, 3
_MAX_VARIANTS = 6
_MAX_NAMED_ACTIONS = 12


def build_figure_specs(study: GranularityData) -> dict[str, FigureSpec]:
    """Return the figures that apply to `study`, by kind."""
    variants = _group_by_variant(study)
    caption = (
        "Cost and the fraction of states visited, for each training budget. Bands are 95% "
        "intervals without the variance of the episodes that all runs share. The ring marks the "
        "recommendation."
    )
    size = 9.0, 0.6 + 3.0 * len(variants)
    specs = {"cost": FigureSpec(partial(_draw_costs, study, variants), caption, size)}
    if study.optimum:
        caption = (
            "The aggregation error is the gap of the best table that the exact model finds on the "
            "same buckets and actions. The remainder is estimation error."
        )
        size = 9.0, 1.2 + 0.3 * len(study.tabular_settings)
        specs["gap"] = FigureSpec(partial(_draw_gaps, study), caption, size)
    mapped = [setting for setting in study.tabular_settings if study.runs[setting][0].policy_map]
    selected = sorted(mapped, key=lambda setting: setting != study.recommended)[:_MAX_POLICY_MAPS]
    if settings := [setting for setting in mapped if setting in selected]:
        caption = (
            "The first seed's policy. Buckets are drawn with equal widths, and unvisited ones are "
            "blank. Any further axis is at its most visited bucket."
        )
        size = 9.0, 2.5 * math.ceil(len(settings) / _POLICY_MAP_COLUMNS) + 0.2
        specs["policies"] = FigureSpec(partial(_draw_policies, study, settings), caption, size)
    return specs


def _group_by_variant(study: GranularityData) -> dict[str, list[Setting]]:
    """Group the tables that differ only in `bins`, starting with the recommended table's group."""
    groups: dict[str, list[Setting]] = {study.format_variant(study.recommended): []}
    for setting in study.tabular_settings:
        groups.setdefault(study.format_variant(setting), []).append(setting)
    return dict(list(groups.items())[:_MAX_VARIANTS])


def _draw_costs(study: GranularityData, variants: dict[str, list[Setting]], figure: Figure) -> None:
    panels = figure.subplots(len(variants), 2, squeeze=False, sharey="col", width_ratios=[3, 2])
    for (variant, settings), (cost_axes, coverage_axes) in zip(
        variants.items(), panels, strict=True
    ):
        _draw_variant(study, settings, cost_axes, coverage_axes)
        cost_axes.set(title=", ".join(filter(None, ["Cost", variant])))
        coverage_axes.set(title="Coverage, %", ylim=(0, 104))
    _limit_cost_axis(study, panels[0, 0])
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4)


def _draw_variant(
    study: GranularityData, settings: list[Setting], cost_axes: Any, coverage_axes: Any
) -> None:
    episode_means = study.get_costs(study.best).mean(axis=0)
    fixed_settings = [setting for setting in settings if not isinstance(setting.bins, str)]
    fixed_settings.sort(key=lambda setting: study.compute_metrics(setting)["states"])
    for budget_index in study.get_budget_indices(fixed_settings[0]) if fixed_settings else ():
        rows = [study.compute_metrics(setting, budget_index) for setting in fixed_settings]
        state_counts, means, coverage = (
            np.array([row[column] for row in rows]) for column in ("states", "cost", "coverage")
        )
        half_widths = np.array(
            [
                compute_two_way_half_width(study.get_costs(setting, budget_index) - episode_means)
                for setting in fixed_settings
            ]
        )
        color, label = get_color(budget_index), f"{rows[0]['budget']:,} steps"
        cost_axes.plot(state_counts, means, "o-", ms=3.5, color=color, label=label)
        cost_axes.fill_between(
            state_counts, means - half_widths, means + half_widths, color=color, alpha=0.12, lw=0
        )
        coverage_axes.plot(state_counts, 100 * coverage, "o-", ms=3.5, color=color)
    for setting in settings:
        row = study.compute_metrics(setting)
        if setting not in fixed_settings:
            cost_axes.plot(row["states"], row["cost"], "k*", ms=9, label="automatic grid")
            coverage_axes.plot(row["states"], 100 * row["coverage"], "k*", ms=9)
        if setting == study.recommended:
            cost_axes.plot(row["states"], row["cost"], "ko", ms=13, mfc="none")
    _draw_reference_lines(study, cost_axes)
    ticks = {
        study.compute_metrics(setting)["states"]: setting.bins_label
        for setting in reversed(fixed_settings)
    }
    for axes in (cost_axes, coverage_axes):
        axes.set(xscale="log", xlabel="buckets on each axis (states)" if ticks else "states")
        if ticks:
            labels = [f"{bins}\n({state_count:,.0f})" for state_count, bins in ticks.items()]
            axes.set_xticks(list(ticks), labels)
            axes.minorticks_off()


def _limit_cost_axis(study: GranularityData, axes: Any) -> None:
    """Crop wide bands and the one-bucket cost if they would flatten the other curves."""
    rows = [
        study.compute_metrics(setting, budget_index)
        for setting in study.runs
        for budget_index in study.get_budget_indices(setting)
    ]
    one_bucket_costs = [row["cost"] for row in rows if row["states"] == 1]
    other_costs = [row["cost"] for row in rows if row["states"] != 1]
    if study.baselines:
        other_costs.append(study.baselines[study.best_baseline].mean())
    low = min([*one_bucket_costs, *other_costs, study.optimum or math.inf])
    extent = max(other_costs, default=low) - low
    if extent > 0 and one_bucket_costs and max(one_bucket_costs) > low + 2.5 * extent:
        axes.set_ylim(low - 0.1 * extent, low + 1.3 * extent)
        axes.set_title(f"1 bucket: {one_bucket_costs[-1]:.4g}", loc="right", fontsize=9, color=GREY)
    elif (extent := max([low + extent, *one_bucket_costs]) - low) > 0:
        bottom, top = axes.get_ylim()
        axes.set_ylim(max(bottom, low - 0.3 * extent), min(top, low + 1.3 * extent))


def _draw_reference_lines(study: GranularityData, axes: Any) -> None:
    """Draw the costs of the best baseline, the optimum and each network."""
    if study.baselines:
        name = study.best_baseline
        axes.axhline(study.baselines[name].mean(), color=GREY, ls="--", label=name)
    if study.optimum is not None:
        axes.axhline(study.optimum, color="black", lw=0.8, label="exact optimum")
    for index, network in enumerate(setting for setting in study.runs if not setting.is_tabular):
        cost = study.get_costs(network).mean()
        axes.axhline(cost, color=get_color(3 + index), ls=":", label=study.format_label(network))


def _draw_gaps(study: GranularityData, figure: Figure) -> None:
    rows = [study.compute_metrics(setting) for setting in study.tabular_settings]
    aggregation, estimation = (
        np.array([100 * row[column] / study.optimum for row in rows])
        for column in ("bucket_loss", "learning_loss")
    )
    axes, labels = (
        figure.subplots(),
        [study.format_label(setting) for setting in study.tabular_settings],
    )
    axes.barh(labels, aggregation, color=BLUE, label="aggregation error")
    bars = axes.barh(labels, estimation, left=aggregation, color=ORANGE, label="estimation error")
    bar_labels = list(map("{:.2f} + {:.2f}".format, aggregation, estimation, strict=True))
    axes.bar_label(bars, bar_labels, padding=4)
    max_gap = (aggregation + estimation).max()
    axes.set(xlabel="% above the exact optimum", xlim=(0, 1.2 * max_gap + 0.01))
    axes.invert_yaxis()
    axes.legend(loc="lower right")


def _draw_policies(study: GranularityData, settings: list[Setting], figure: Figure) -> None:
    maps = [np.array(study.runs[setting][0].policy_map, dtype=np.float64) for setting in settings]
    low, high = float(min(map(np.nanmin, maps))), float(max(map(np.nanmax, maps)))
    colormap, action_names = colormaps["viridis"], study.action_names
    has_named_actions = 0 < len(action_names) <= _MAX_NAMED_ACTIONS
    if has_named_actions:
        low, high = -0.5, len(action_names) - 0.5
        colormap = colormap.resampled(len(action_names))
    column_count = min(len(maps), _POLICY_MAP_COLUMNS)
    panels = figure.subplots(math.ceil(len(maps) / column_count), column_count, squeeze=False)
    for axes, setting, policy_map in zip(panels.flat, settings, maps, strict=False):
        mesh = axes.pcolormesh(policy_map.T, vmin=low, vmax=high, cmap=colormap)
        axes.set(title=study.format_label(setting), yticks=[])
        axes.grid(False)
        grid = study.runs[setting][0].grid
        assert grid is not None
        for axis, name in zip((axes.xaxis, axes.yaxis), study.axis_names, strict=False):
            edges = grid.edges[grid.names.index(name)]
            edges = [0 if abs(edge) < 1e-12 * (edges[-1] - edges[0]) else edge for edge in edges]
            last_index = len(edges) - 1
            ticks = sorted({0, last_index // 3, last_index - last_index // 3, last_index})
            axis.set_ticks(ticks, [f"{edges[index]:.3g}" for index in ticks], fontsize=8)
            axis.set_label_text(escape_mathtext(name))
    for axes in panels.flat[len(maps) :]:
        axes.set_visible(False)
    colorbar = figure.colorbar(mesh, ax=panels, label=study.action_label, shrink=0.8)
    if has_named_actions:
        colorbar.set_ticks(
            range(len(action_names)), labels=list(map(escape_mathtext, action_names))
        )
