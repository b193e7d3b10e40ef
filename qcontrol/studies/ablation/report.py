"""The text summary, the figure and the HTML report of an ablation."""

import math
from functools import partial
from typing import Any

import numpy as np
lazy from matplotlib.figure import Figure

from qcontrol.intervals import compute_mean_half_width, is_significantly_greater
from qcontrol.reporting.figures import PALETTE, FigureSpec, escape_mathtext
from qcontrol.reporting.page import Block, Bullets, Callout, Details, Heading, Table, render_page
from qcontrol.reporting.text import format_count
from qcontrol.studies.ablation.metrics import RETURN_COLUMNS, AblationData
from qcontrol.studies.formatting import format_interval, format_summary, get_color, split_header
from qcontrol.studies.options import AblationOptions

_LEGEND_WIDTH = 120  # characters that fit across the figure


def render_summary(study: AblationData) -> str:
    """Return the best agent, and the metrics of every agent."""
    return format_summary(*_build_conclusion(study), _format_rows(study))


def render_report(study: AblationData) -> str:
    """Return report.html."""
    title, findings = _build_conclusion(study)
    target = "the best agent's median final" if study.optimum is None else "the optimal"
    unit = study.time_unit
    caption = (
        "Mean returns with 95% intervals over seeds: while exploring, over the whole run and its "
        f"last tenth, and of the final greedy policy. Settled is the median {unit} at which the "
        f"smoothed return reached its final level. Converged is the median {unit} from which the "
        f"greedy policy stayed within 2% of {target} return; Seeds is the number that converged. "
        "Seconds is the training time of one run."
    )
    blocks: list[Block] = [
        Callout(title, " ".join(findings)),
        build_figure_spec(study),
        Table(*split_header(_format_rows(study)), caption, list(study.runs).index(study.best)),
        Details("Agent settings", [Table(["Agent", "Settings"], list(study.agents.items()))]),
    ]
    if study.report_notes:
        blocks += [Heading("Notes"), Bullets(study.report_notes)]
    seeds = format_count(len(study.seeds), "seed")
    run_length = format_count(study.sample_points[-1], unit)
    return render_page(
        "Ablation", blocks, f"{study.plant_name}; {seeds} of {run_length}", AblationOptions
    )


def build_figure_spec(study: AblationData) -> FigureSpec:
    """Return the figure of learning curves and convergence."""
    caption = "Moving averages over a thirtieth of the run, with 95% bands over seeds."
    return FigureSpec(partial(_draw_curves, study), caption, (9.0, 3.6 + 0.1 * len(study.runs)))


def _build_conclusion(study: AblationData) -> tuple[str, list[str]]:
    best_returns = study.get_column(study.best, "mean_return")
    tied_agents = "; ".join(
        agent
        for agent in study.runs
        if agent != study.best
        and not is_significantly_greater(best_returns, study.get_column(agent, "mean_return"))
    )
    findings = [f"Its advantage over {tied_agents} is not significant."] if tied_agents else []
    if study.optimum is not None:
        findings.append(f"The optimal policy returns {study.optimum:.4g}.")
    if study.has_no_improvement:
        findings.append("No greedy policy improved. Increase the run length.")
    if len(study.runs) == 1:
        title = f"{study.best} had a mean return of {best_returns.mean():.4g} during training."
        return title, findings
    return f"Highest mean return during training: {study.best}.", findings


def _format_rows(study: AblationData) -> list[dict[str, object]]:
    rows = []
    for agent, runs in study.runs.items():
        metrics = study.compute_metrics(agent)
        row: dict[str, object] = {"Agent": agent}
        for title, column in zip(
            ("Whole run", "Last tenth", "Greedy"), RETURN_COLUMNS, strict=True
        ):
            row[title] = format_interval(metrics[column], metrics[f"{column}_margin"])
        row |= {
            "Settled": metrics["settled"],
            "Converged": metrics["converged"] or "never",
            "Seeds": f"{metrics['seeds_converged']}/{len(runs)}",
            "Seconds": float(f"{metrics['seconds']:.2g}"),
        }
        rows.append(row)
    return rows


def _draw_curves(study: AblationData, figure: Figure) -> None:
    return_axes, convergence_axes = figure.subplots(1, 2)
    mean_curves = []
    for index, (agent, runs) in enumerate(study.runs.items()):
        color, linestyle = get_color(index), ("-", "--", ":")[index // len(PALETTE) % 3]
        style: dict[str, Any] = {"color": color, "linestyle": linestyle}
        curves = np.array([run.smoothed_returns for run in runs])
        mean, half_width = curves.mean(axis=0), compute_mean_half_width(curves)
        return_axes.plot(study.sample_points, mean, label=escape_mathtext(f" {agent}"), **style)
        return_axes.fill_between(
            study.sample_points, mean - half_width, mean + half_width, alpha=0.18, fc=color
        )
        mean_curves.append(mean)
        times = np.array([study.find_convergence_time(run) or math.inf for run in runs])
        percentages = [100 * (times <= checkpoint).mean() for checkpoint in study.checkpoints]
        convergence_axes.step(study.checkpoints, percentages, where="post", **style)
    # The very low returns of the first episodes would flatten the rest of the curves.
    low, high = np.quantile(np.array(mean_curves), [0.06, 1])
    if study.optimum is not None:
        return_axes.axhline(study.optimum, color="black", lw=0.8, label=" optimal policy")
        high = max(high, study.optimum)
    if high > low:
        return_axes.set_ylim(low - 0.1 * (high - low), high + 0.05 * (high - low))
    return_axes.set(title="Return while exploring", xlabel=study.time_unit)
    convergence_axes.set(
        title="Seeds converged, %", xlabel=study.time_unit, xscale="log", ylim=(-2, 102)
    )
    convergence_axes.xaxis.set_major_formatter("{x:,.10g}")  # powers of ten are slow to typeset
    convergence_axes.minorticks_off()
    column_count = max(_LEGEND_WIDTH // (max(map(len, study.runs)) + 8), 1)
    figure.legend(loc="outside lower center", ncols=min(column_count, 3))
