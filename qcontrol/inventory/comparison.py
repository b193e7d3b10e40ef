"""The result for a known demand distribution: the learned policy and its baselines."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
lazy from matplotlib.figure import Figure

from plants.inventory.dynamics import ON_HAND, PHASE
from plants.inventory.plant import InventoryBounds
from qcontrol.inventory.formatting import (
    POLICY_COLOURS,
    SERVICE_LEVEL_CAPTION,
    describe_terms,
    format_metrics,
    format_summary_table,
)
from qcontrol.inventory.optimization import Plan
from qcontrol.inventory.options import RestockOptions
from qcontrol.inventory.outputs import POLICY_FILE, REPORT_FILE
from qcontrol.inventory.policies.baselines import POLICY_NAMES
from qcontrol.inventory.policies.performance import PERIODS
from qcontrol.inventory.policies.simulation import MAX_TRACED_PERIODS, Simulator
from qcontrol.inventory.policies.table_policy import RestockPolicy
from qcontrol.output_directory import write_outputs
from qcontrol.reporting.figures import FigureSpec
from qcontrol.reporting.page import Block, Bullets, Callout, Details, Heading, Table, render_page
from qcontrol.storage import PathLike

_TRACED_REVIEWS, _PLOTTED_PERIODS, _MAX_REPORT_ROWS = 3000, 60, 3000


@dataclass(frozen=True)
class Comparison:
    """The result of `restock` for a demand distribution.

    Attributes
    ----------
    plan : Plan
        The policy, the baselines and all their metrics.

    Examples
    --------
    >>> import qcontrol
    >>> result = qcontrol.restock(demand="poisson:2", lead_time=0, holding=1, shortage=9)
    >>> print(result.plan.rules["base_stock"])
    up to 4
    """

    plan: Plan

    @property
    def policy(self) -> RestockPolicy:
        """The Q-learned policy."""
        return self.plan.policy

    @property
    def cost(self) -> dict[str, float | None]:
        """The long-run cost per period of the learned policy, the optimum and each rule."""
        return self.plan.cost

    @property
    def notes(self) -> list[str]:
        """The assumptions and approximations."""
        plan, notes = self.plan, []
        if plan.policy.representation == "surplus":
            bounds = InventoryBounds.from_demand(plan.demand, plan.terms)
            axes = bounds.build_axes(plan.terms, plan.demand.season_length)
            exponent = sum(math.log10(axis.high - axis.low + 1) for axis in axes)
            state_count = f"{10**exponent:.2g}" if exponent < 300 else f"1e+{exponent:.0f}"
            notes.append(
                f"The exact state has about {state_count} values. Used a compact state: the "
                "projected inventory level at the order's arrival."
            )
        if plan.fill_rate:
            notes.append("With a fill-rate target, costs exclude shortages.")
            if plan.cost["optimal"] is not None:
                notes.append("The optimum is a lower bound that only a randomized policy attains.")
            if plan.is_below_target:
                notes.append("The fill-rate target is infeasible under the order and stock limits.")
        return notes

    def summary(self) -> str:
        """Return a few lines for a terminal."""
        title, lines = _describe_recommendation(self.plan)
        table = format_summary_table(*_build_cost_table(self.plan))
        return "\n".join([title, *lines, *table, *_list_footnotes(self.plan)])

    def to_dict(self) -> dict[str, object]:
        """Return the result as plain data."""
        plan = self.plan
        achieved_fill_rate = plan.performance[plan.recommended].fill_rate
        return {
            "cost": plan.cost,
            "exact": sorted(plan.exact),
            "recommended": plan.recommended,
            "state": "compact" if plan.policy.representation == "surplus" else "exact",
            "fill_rate": {"asked": plan.fill_rate, "achieved": achieved_fill_rate},
            "rules": {name: rule.to_dict() for name, rule in plan.rules.items()},
            "simulated": {name: metrics.to_dict() for name, metrics in plan.performance.items()},
            "notes": self.notes,
        }

    def plot(self) -> Figure:
        """Plot the orders of the policy and of the rules, and a simulated trajectory."""
        return _build_policy_figure(self.plan).create_figure()

    def save(self, directory: PathLike, *, force: bool = False) -> list[Path]:
        """Write policy.json and report.html, replacing those of an earlier run."""
        report = _render_report(self.plan, self.notes)
        return write_outputs(
            directory, {POLICY_FILE: self.policy.encode_file(), REPORT_FILE: report}, force=force
        )


def _describe_recommendation(plan: Plan) -> tuple[str, list[str]]:
    """Return a title and supporting sentences."""
    learned_cost, optimal_cost = plan.cost["learned"] or 0.0, plan.cost["optimal"]
    if plan.recommended == "learned":
        gap = ""
        if optimal_cost and learned_cost < optimal_cost * (1 + 5e-6) and "learned" in plan.exact:
            gap = ", the exact optimum"
        elif optimal_cost:
            gap = f", {max(learned_cost / optimal_cost - 1, 0):.3%} above the optimum"
        title = f"Use the learned policy: it costs {learned_cost:,.5g} per period{gap}."
    else:
        name, rule = POLICY_NAMES[plan.recommended], plan.rules[plan.recommended]
        reason = "it is significantly cheaper than the learned policy"
        if (plan.cost[plan.recommended] or 0) >= learned_cost:
            reason = "it meets the fill-rate target, and the learned policy does not"
        title = f"Use {name} ({rule}): {reason}."
    lines = []
    if learned_cost:
        difference = (plan.cost["base_stock"] or 0) / learned_cost - 1
        lines.append(
            f"The simplest rule, base stock ({plan.rules['base_stock']}), would cost "
            f"{abs(difference):.1%} {'more' if round(difference, 3) >= 0 else 'less'}."
        )
    if plan.fill_rate:
        achieved = plan.performance[plan.recommended].fill_rate
        lines.append(f"Fill rate: {plan.fill_rate:.1%} target, {achieved:.1%} achieved.")
    return title, lines


def _build_cost_table(plan: Plan) -> tuple[list[str], list[list[object]]]:
    headings = ["Fill rate", "Periods in stock", "Stock"] + ["Waste"] * bool(plan.terms.shelf_life)
    metrics = format_metrics(plan.performance, include_half_widths=False)
    rows: list[list[object]] = []
    for name, cost in plan.cost.items():
        if cost is not None:
            cells = [metrics.get(name, {}).get(heading, "") for heading in headings]
            cost_text = f"{cost:,.6g}" + ("" if name in plan.exact else " *")
            rows.append([POLICY_NAMES[name], cost_text, *cells, str(plan.rules.get(name, ""))])
    return ["Policy", "Cost", *headings, "Rule"], rows


def _list_footnotes(plan: Plan) -> list[str]:
    if plan.exact.issuperset(plan.performance):
        return []
    period_count = plan.performance["learned"].totals[:, PERIODS].sum()
    return [f"* Simulated on the same {period_count:,.0f} held-out periods. Other costs are exact."]


def _build_policy_figure(plan: Plan) -> FigureSpec:
    terms, colour = plan.terms, POLICY_COLOURS["learned"]

    def draw_figure(figure: Figure) -> None:
        period_count = min(_TRACED_REVIEWS * terms.review, MAX_TRACED_PERIODS)
        simulator = Simulator.from_distribution(plan.demand, terms, period_count, seed=0, stream=3)
        policy_axes, trajectory_axes = figure.subplots(1, 2)
        trace = simulator.trace_policy(plan.policy)
        reviews = trace[trace[:, PHASE] % terms.review == 0]
        points = np.column_stack([reviews[:, ON_HAND:-1].sum(axis=1), reviews[:, -1]])
        points, counts = np.unique(points, axis=0, return_counts=True)
        areas = 4 + 90 * (counts - 1) / counts.max()
        policy_axes.scatter(*points.T, s=areas, c=colour, label="Q-learned", zorder=3, lw=0)
        positions = np.unique(points[:, 0])
        drawn_rules = []
        for name, rule in plan.rules.items():
            if rule not in drawn_rules and not any(rule.shifts):
                quantities = list(map(rule.need, positions))
                label = POLICY_NAMES[name]
                policy_axes.plot(positions, quantities, color=POLICY_COLOURS[name], label=label)
                drawn_rules.append(rule)
        policy_axes.set(title="Order quantity", xlabel="inventory position", ylabel="order")
        policy_axes.legend()
        trace = trace[:_PLOTTED_PERIODS]
        trajectory_axes.bar(range(len(trace)), trace[:, -1], color=colour, alpha=0.5, label="order")
        on_hand = trace[:, ON_HAND : ON_HAND + terms.age_class_count].sum(axis=1)
        trajectory_axes.plot(on_hand, color="black", drawstyle="steps-mid", label="on hand")
        trajectory_axes.set(title="A simulated trajectory", xlabel="period", ylabel="units")
        trajectory_axes.margins(y=0.15)
        trajectory_axes.legend(ncols=2, loc="upper right")

    caption = (
        "Larger dots are more frequent. A rule depends only on the inventory position (stock on "
        "hand and on order); the table distinguishes states with the same position."
    )
    return FigureSpec(draw_figure, caption)


def _render_report(plan: Plan, notes: list[str]) -> str:
    title, lines = _describe_recommendation(plan)
    header, rows = _build_cost_table(plan)
    recommended_row = [row[0] for row in rows].index(POLICY_NAMES[plan.recommended])
    caption = ["Long-run averages per period.", *_list_footnotes(plan), SERVICE_LEVEL_CAPTION]
    blocks: list[Block] = [
        Callout(title, " ".join(lines), warning=plan.recommended != "learned"),
        Table(header, rows, " ".join(caption), highlight=recommended_row),
        Heading("The learned policy"),
        _build_policy_figure(plan),
    ]
    columns, table = plan.policy.list_rows()
    if len(table) <= _MAX_REPORT_ROWS:
        blocks.append(Details(f"All {len(table):,} rows", [Table(columns, table.tolist())]))
    if notes:
        blocks += [Heading("Notes"), Bullets(notes)]
    subtitle = f"Demand {plan.demand.name}; {describe_terms(plan.terms, plan.fill_rate)}"
    return render_page("Restocking policy", blocks, subtitle, RestockOptions)
