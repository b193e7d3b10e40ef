"""The text summary and the HTML report of a granularity study."""

import re
from typing import NamedTuple

import numpy as np

from qcontrol.intervals import is_significantly_greater
from qcontrol.reporting.page import Block, Bullets, Callout, Details, Heading, Table, render_page
from qcontrol.reporting.text import format_count
from qcontrol.studies.formatting import (
    format_interval,
    format_percent,
    format_summary,
    split_header,
)
from qcontrol.studies.granularity.metrics import COST_TOLERANCE, GAP_COLUMNS, GranularityData
from qcontrol.studies.granularity.plots import build_figure_specs
from qcontrol.studies.granularity.runs import Setting
from qcontrol.studies.options import GranularityOptions

_ERROR_COLUMNS = {"Aggregation error": "bucket_loss", "Estimation error": "learning_loss"}
_FIGURE_HEADINGS = {"gap": "Optimality gap", "policies": "Policies"}
_TABLE_CAPTION = (
    "Confidence intervals are at 95%, over seeds and episodes. All runs use the same episodes, so "
    "the excess over the best has a narrower interval than the cost. Entries are states times "
    "actions, or a network's weights. Coverage is the fraction of states visited. Clipped is the "
    "fraction of out-of-range observations, on the worst axis. Converged is the median step from "
    "which the cost stayed within 2% of its final value. Seconds is the training time of one run."
)


class _Conclusion(NamedTuple):
    title: str
    findings: list[str]
    is_warning: bool


def render_summary(study: GranularityData) -> str:
    """Return the recommendation, and every setting at its largest budget."""
    conclusion = _build_conclusion(study)
    rows = [_format_row(study, setting) for setting in study.runs]
    return format_summary(conclusion.title, conclusion.findings, rows)


def render_report(study: GranularityData) -> str:
    """Return report.html."""
    conclusion, specs = _build_conclusion(study), build_figure_specs(study)
    # The report spells parameters as command-line options.
    findings = re.sub(r"`(steps|seeds|episodes)`", r"--\1", " ".join(conclusion.findings))
    # The error columns would not fit across the page, and have their own figure.
    final_rows = [
        {
            key: cell
            for key, cell in _format_row(study, setting).items()
            if key not in _ERROR_COLUMNS
        }
        for setting in study.runs
    ]
    budget_rows = [
        {"Budget": measurement.budget} | _format_row(study, setting, budget_index)
        for setting, runs in study.runs.items()
        for budget_index, measurement in enumerate(runs[0].measurements)
    ]
    recommended_index = list(study.runs).index(study.recommended)
    blocks: list[Block] = [
        Callout(conclusion.title, findings, warning=conclusion.is_warning),
        specs.pop("cost"),
        Table(*split_header(final_rows), _TABLE_CAPTION, highlight=recommended_index),
        Details("Every budget", [Table(*split_header(budget_rows))]),
    ]
    if study.baselines:
        baseline_rows = [[name, float(costs.mean())] for name, costs in study.baselines.items()]
        blocks.append(Table(["Baseline", "Cost"], baseline_rows))
    for kind, spec in specs.items():
        blocks += [Heading(_FIGURE_HEADINGS[kind]), spec]
    if study.report_notes:
        blocks += [Heading("Notes"), Bullets(study.report_notes)]
    subtitle = (
        f"{study.plant_name}; buckets over {', '.join(study.axis_names)}; "
        f"{format_count(len(study.seeds), 'seed')}. Cost is {study.cost_description}."
    )
    return render_page("Granularity study", blocks, subtitle, GranularityOptions)


def _build_conclusion(study: GranularityData) -> _Conclusion:
    recommended, best = study.compute_metrics(study.recommended), study.compute_metrics(study.best)
    title = (
        f"Use {study.format_label(study.recommended)}: "
        f"{format_count(recommended['states'], 'state')}, cost {recommended['cost']:.4g}."
    )
    if len(study.tabular_settings) == 1:
        findings = ["It is the only table in the study."]
    elif np.ptp([study.get_costs(setting).mean() for setting in study.tabular_settings]) == 0:
        findings = ["Every table has the same cost. If none has learned, increase `steps`."]
    elif recommended["cost"] > best["cost"]:
        findings = [
            "It is the smallest that is not significantly worse than the best, "
            f"{study.format_label(study.best)} at {best['cost']:.4g}."
        ]
    else:
        findings = ["No table in the study is better, and no smaller one is as good."]
    worst_costs = max(map(study.get_costs, study.tabular_settings), key=lambda costs: costs.mean())
    exceeds_tolerance = worst_costs.mean() - best["cost"] > COST_TOLERANCE * abs(best["cost"])
    if exceeds_tolerance and not is_significantly_greater(worst_costs, study.get_costs(study.best)):
        findings.append(
            "Even the worst table is not significantly worse: increase `seeds` or `episodes`."
        )
    if best["converged"] is None:
        findings.append("The best cost had not converged, so more `steps` may change the choice.")
    is_warning = False
    if study.baselines:
        comparison, beats_baseline = _compare_with_baseline(study)
        findings.append(comparison)
        is_warning = not beats_baseline
    if study.optimum:
        gap, aggregation_error, estimation_error = (
            format_percent(recommended[column] / study.optimum, 2) for column in GAP_COLUMNS
        )
        findings.append(
            f"It is {gap} above the exact optimum, {study.optimum:.5g}: {aggregation_error} is "
            f"aggregation error and {estimation_error} is estimation error."
        )
    return _Conclusion(title, findings, is_warning)


def _compare_with_baseline(study: GranularityData) -> tuple[str, bool]:
    """Return a sentence on the best baseline, and whether the recommendation beats it."""
    name = study.best_baseline
    costs, baseline_costs = study.get_costs(study.recommended), study.baselines[name]
    excess = costs.mean() - baseline_costs.mean()
    beats_baseline = is_significantly_greater(baseline_costs, costs)
    caveat = ""
    if beats_baseline or is_significantly_greater(costs, baseline_costs):
        outcome = "is better than" if beats_baseline else "is worse than"
    elif abs(excess) > COST_TOLERANCE * abs(baseline_costs.mean()):
        outcome = "appears worse than" if excess > 0 else "appears better than"
        caveat = " The difference is not significant; increase `seeds`."
    else:
        outcome = "ties with"
    baseline = f"the best baseline, {name}, which costs {baseline_costs.mean():.4g}"
    return f"Learning {outcome} {baseline}.{caveat}", beats_baseline


def _format_row(
    study: GranularityData, setting: Setting, budget_index: int = -1
) -> dict[str, object]:
    metrics = study.compute_metrics(setting, budget_index)
    row: dict[str, object] = {
        "Setting": study.format_label(setting),
        "Cost": format_interval(metrics["cost"], metrics["cost_high"] - metrics["cost"]),
        "Over best": format_interval(metrics["over_best"], metrics["over_best_margin"], 3),
        "States": metrics["states"],
        "Entries": metrics["entries"],
        "Coverage": format_percent(metrics["coverage"]),
        "Clipped": format_percent(metrics["clipped"], 1),
        "Converged": metrics["converged"],
        "Seconds": float(f"{metrics['seconds']:.2g}"),
    }
    if study.optimum:
        for title, column in _ERROR_COLUMNS.items():
            row[title] = format_percent(metrics[column] and metrics[column] / study.optimum, 2)
    return row
