"""Text and tables shared by the reports for a demand distribution and for a history."""

import math
from collections.abc import Mapping, Sequence

from plants.inventory.dynamics import InventoryParameters
from qcontrol.inventory.policies.baselines import POLICY_NAMES
from qcontrol.inventory.policies.performance import (
    COST,
    DEMAND,
    ENDING_INVENTORY,
    EXPIRED,
    UNMET,
    Performance,
)
from qcontrol.reporting.figures import BLUE, GREEN, GREY, ORANGE, PINK, SKY, YELLOW
from qcontrol.reporting.text import format_table

POLICY_COLOURS = dict(
    zip(POLICY_NAMES, (BLUE, GREY, ORANGE, GREEN, PINK, YELLOW, SKY), strict=True)
)
SERVICE_LEVEL_CAPTION = (
    "The fill rate is the fraction of demand met immediately from stock. Periods in stock is the "
    "fraction of periods with no unmet demand."
)


def describe_terms(terms: InventoryParameters, fill_rate: float | None) -> str:
    """Return the terms in one line, omitting those that have no effect."""
    values = {
        "holding": terms.holding,
        "shortage": terms.shortage,
        "order cost": terms.order_cost,
        "unit cost": terms.unit_cost,
        "fill rate": fill_rate,
        "review every": terms.review > 1 and terms.review,
        "pack": terms.pack != 1 and terms.pack,
        "minimum order": terms.min_order,
        "maximum order": terms.max_order,
        "capacity": terms.capacity,
        f"{terms.issue.upper()} shelf life": terms.shelf_life,
        "waste": terms.waste,
    }
    parts = ["backorders" if terms.backorders else "lost sales", f"lead time {terms.lead_time}"]
    return ", ".join(parts + [f"{name} {value:g}" for name, value in values.items() if value])


def format_metrics(
    performance: Mapping[str, Performance], *, include_half_widths: bool
) -> dict[str, dict[str, str]]:
    """Return each policy's cost, service levels, stock and waste as text, by column heading."""
    runs = performance.values()

    def format_half_width(half_width: float, decimals: int) -> str:
        return f" ± {half_width:,.{decimals}f}" if include_half_widths and half_width > 0 else ""

    def format_column(metric: int) -> list[str]:
        values = [run.compute_ratio(metric) for run in runs]
        # One precision for the column, which gives the largest value three significant digits.
        decimals = max(0, 2 - math.floor(math.log10(max(values) or 100)))
        return [
            f"{value:,.{decimals}f}" + format_half_width(run.compute_half_width(metric), decimals)
            for value, run in zip(values, runs, strict=True)
        ]

    columns = {
        "Cost": format_column(COST),
        "Fill rate": [
            f"{run.fill_rate:.1%}"
            + format_half_width(100 * run.compute_half_width(UNMET, DEMAND), 1)
            for run in runs
        ],
        "Periods in stock": [f"{run.in_stock_rate:.1%}" for run in runs],
        "Stock": format_column(ENDING_INVENTORY),
        "Waste": format_column(EXPIRED),
    }
    return {
        name: {heading: cells[index] for heading, cells in columns.items()}
        for index, name in enumerate(performance)
    }


def format_summary_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    """Return the lines of a table in the style of both summaries."""
    return format_table([header, *rows], align_right=False, indent=2)
