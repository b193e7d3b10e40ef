"""The summary, figures and HTML report of the orders for a history."""

import math
from collections import Counter

import numpy as np
lazy from matplotlib import dates
lazy from matplotlib.figure import Figure

from qcontrol.forecasting.censoring import estimate_demand
from qcontrol.inventory.formatting import (
    POLICY_COLOURS,
    SERVICE_LEVEL_CAPTION,
    format_metrics,
    format_summary_table,
)
from qcontrol.inventory.options import RestockOptions
from qcontrol.inventory.ordering.backtest import Backtest
from qcontrol.inventory.ordering.order_data import ItemOrder, OrderData
from qcontrol.inventory.policies.baselines import POLICY_NAMES
from qcontrol.inventory.policies.performance import COST
from qcontrol.readers.sales.periods import PERIODS_PER_YEAR, Calendar
from qcontrol.reporting.figures import BLUE, GREY, ORANGE, FigureSpec, escape_mathtext
from qcontrol.reporting.page import Block, Bullets, Callout, Heading, Table, render_page
from qcontrol.reporting.text import format_count

_MAX_SUMMARY_ITEMS, _MAX_PLOTTED_ITEMS, _MAX_REPORT_ITEMS = 10, 6, 3000


def format_summary(result: OrderData) -> str:
    """Return a few lines for a terminal."""
    items = _sort_items(result)[:_MAX_SUMMARY_ITEMS]
    header = [*_list_item_headings(result), ""]
    rows = [[*_list_item_cells(result, item), item.note] for item in items]
    lines = [_format_headline(result), *format_summary_table(header, rows)]
    if len(result.items) > len(items):
        lines.append(f"  and {len(result.items) - len(items):,} more in orders.csv")
    lines += [*_describe_item_terms(result), _describe_policies(result), *_describe_costs(result)]
    if backtest := result.backtest:
        title = (
            f"Back-test on {_describe_test_periods(result, backtest)}, per item and "
            f"{result.history.period}, with 95% intervals:"
        )
        lines += ["", title, *format_summary_table(*_build_backtest_table(backtest))]
    return "\n".join(lines)


def render_report(result: OrderData) -> str:
    """Return report.html."""
    history, title = result.history, "Orders" if result.has_stock else "Stock levels"
    overview = " ".join([_describe_policies(result), *_describe_costs(result)])
    blocks: list[Block] = [Callout(_format_headline(result), overview)]
    if skipped_count := sum(item.is_skipped for item in result.items):
        blocks.append(Callout(f"{skipped_count:,} skipped", "See the notes below.", warning=True))
    blocks += [
        Heading(title),
        " ".join(_describe_item_terms(result)),
        _build_order_table(result),
    ]
    if backtest := result.backtest:
        caption = f"Per item and {history.period}, with 95% intervals. {SERVICE_LEVEL_CAPTION}"
        blocks += [
            Heading("Back-test"),
            f"Each policy ran over {_describe_test_periods(result, backtest)}, ordering from "
            "earlier periods only. The fixed base stock is the best constant level on those "
            "periods. The other baselines use the same forecasts as the learned policy.",
            Table(*_build_backtest_table(backtest), caption),
            _build_backtest_figure(result, backtest),
        ]
    blocks += [Heading("Demand"), build_forecast_figure(result)]
    if weight := result.forecast.seasonal_weight:
        blocks.append(
            f"Components with yearly seasonality have {weight:.0%} of the forecast weight."
        )
    blocks += [Heading("Assumptions and exclusions"), Bullets(result.notes)]
    source = f" of {history.paths[0].name}" if history.paths else ""
    last_date = "" if history.period == "period" else f", the last on {history.dates[-1]}"
    subtitle = f"From {format_count(len(history.dates), history.period)}{source}{last_date}"
    return render_page(title, blocks, subtitle, RestockOptions)


def _format_headline(result: OrderData) -> str:
    date = f" on {result.order_date}" if result.order_date else ""
    if not result.has_stock:
        return (
            f"Levels for {format_count(len(result.items), 'item')}{date}. No order quantities: "
            "the stock is unknown."
        )
    orders = [item.order for item in result.items if item.order]
    return (
        f"Order {len(orders):,} of {len(result.items):,} items{date}: {sum(orders):,.10g} units "
        "in total."
    )


def _format_cost(cost: float) -> str:
    return f"{cost:,.0f}" if cost >= 100 else f"{cost:.3g}"


def _round_demand(demand: float | None) -> float | None:
    return demand and (round(demand) if demand >= 100 else float(f"{demand:.3g}"))


def _sort_items(result: OrderData) -> list[ItemOrder]:
    """Return the items by decreasing order quantity or, without a stock, order-up-to level."""
    key = "order" if result.has_stock else "order_up_to"
    return sorted(result.items, key=lambda item: -(getattr(item, key) or 0))


def _list_item_headings(result: OrderData) -> list[str]:
    headings = ["Order", "On hand", "Due"] if result.has_stock else ["Reorder point", "Order up to"]
    return ["Item", *headings, "Forecast"]


def _list_item_cells(result: OrderData, item: ItemOrder) -> list[object]:
    """Return the cells that both tables start with. A fractional order keeps all its digits."""
    if not result.has_stock:
        return [item.item, item.reorder_point, item.order_up_to, _round_demand(item.forecast)]
    order = f"{item.order:.12g}" if isinstance(item.order, float) else item.order
    return [item.item, order, item.on_hand, item.on_order, _round_demand(item.forecast)]


def _describe_item_terms(result: OrderData) -> list[str]:
    """Describe the terms that all items share, and then the most common differences."""
    variants = [(text.split(", "), count) for text, count in result.item_counts_by_terms.items()]
    shared = [part for part in variants[0][0] if all(part in parts for parts, _ in variants)]
    variants = [
        ([part for part in parts if part not in shared], count) for parts, count in variants
    ]
    variants = [(parts, count) for parts, count in variants if parts]
    sentences = [f"Terms: {', '.join(shared)}."] if shared else []
    if result.history.calendar.period != "period":
        sentences.append(f"A period is {result.history.calendar.length}.")
    differences = [
        f"{', '.join(parts)} ({format_count(count, 'item')})" for parts, count in variants[:3]
    ]
    if remaining_count := sum(count for _, count in variants[3:]):
        differences.append(f"other terms ({format_count(remaining_count, 'item')})")
    return [" ".join(sentences)] + [f"By item: {'; '.join(differences)}."] * bool(differences)


def _describe_policies(result: OrderData) -> str:
    counts = Counter(item.policy for item in result.items if item.policy in POLICY_NAMES)
    total_count, learned_count = counts.total(), counts.pop("learned", 0)
    verb = "decided" if result.has_stock else "are recommended for"
    text = f"Q-learned tables {verb} {learned_count:,} of {total_count:,} items with demand."
    if not counts:
        return text
    baselines = ", ".join(f"{count:,} by {POLICY_NAMES[name]}" for name, count in counts.items())
    return f"{text} A baseline was better for the rest: {baselines}."


def _describe_costs(result: OrderData) -> list[str]:
    items = [item for item in result.items if item.expected_cost is not None]
    cost = sum(item.expected_cost or 0 for item in items)
    base_stock_cost = sum(item.base_stock_cost or 0 for item in items)
    lines = []
    if cost:
        lines.append(
            f"If demand stays at the forecast, all items together cost {_format_cost(cost)} per "
            f"{result.history.period}. Base stock, the simplest rule, would cost "
            f"{_format_cost(base_stock_cost)} ({base_stock_cost / cost - 1:+.1%})."
        )
    if result.fill_rate:
        rates = {
            "target": result.fill_rate,
            "expected": result.expected_fill_rate,
            "achieved in the back-test": result.backtest_fill_rate,
        }
        parts = (f"{rate:.1%} {name}" for name, rate in rates.items() if not np.isnan(rate))
        lines.append(f"Fill rate: {', '.join(parts)}.")
    return lines


def _describe_test_periods(result: OrderData, backtest: Backtest) -> str:
    period = result.history.period
    start = "" if period == "period" else f" (from {backtest.dates[0]})"
    return f"the last {format_count(len(backtest.dates), period)}{start}"


def _build_backtest_table(backtest: Backtest) -> tuple[list[str], list[list[object]]]:
    performance = backtest.performance
    learned = performance["learned"]
    has_waste = any(run.mean_waste for run in performance.values())
    metrics, rows = format_metrics(performance, include_half_widths=True), []
    for name, run in performance.items():
        change, half_width = (
            value / (learned.cost or np.nan) for value in run.compute_cost_difference(learned)
        )
        is_comparable = name != "learned" and not np.isnan(change)
        row = {
            "Policy": POLICY_NAMES[name],
            "Cost": metrics[name]["Cost"],
            "Cost against learned": f"{change:+.1%} ± {100 * half_width:.1f}"
            if is_comparable
            else "",
        }
        cells = {key: text for key, text in metrics[name].items() if has_waste or key != "Waste"}
        rows.append(row | cells)
    return list(rows[0]), [list(row.values()) for row in rows]


def _build_order_table(result: OrderData) -> Table:
    items = _sort_items(result)
    header = [*_list_item_headings(result), "SD", "Fill rate", "Policy"]
    has_notes = any(item.note for item in items)
    rows = [
        [
            *_list_item_cells(result, item),
            _round_demand(item.forecast_sd),
            "" if item.expected_fill_rate is None else f"{item.expected_fill_rate:.1%}",
            POLICY_NAMES.get(item.policy, ""),
            *[item.note] * has_notes,
        ]
        for item in items[:_MAX_REPORT_ITEMS]
    ]
    truncation = f" These are the {len(rows):,} largest." if len(items) > len(rows) else ""
    caption = (
        f"The forecast and its standard deviation (SD) are per {result.history.period}, for the "
        f"periods that the order covers. The fill rate is the expected one.{truncation} "
        "orders.csv has more."
    )
    if not result.has_stock:
        caption += (
            " When the stock on hand and on order is at most the reorder point, a rule raises it "
            "to the order-up-to level."
        )
    return Table(header + ["Note"] * has_notes, rows, caption)


def build_forecast_figure(result: OrderData) -> FigureSpec:
    """Return the recent demand and the forecast of the items with the highest demand."""
    history, forecast = result.history, result.forecast
    rows = sorted(result.rows, key=lambda row: -forecast.means[row].mean())[:_MAX_PLOTTED_ITEMS]
    recent = slice(
        -(120 if history.period == "day" else 3 * PERIODS_PER_YEAR[history.period] or 150), None
    )
    forecast_length = {"day": 21, "month": 6}.get(history.period, 13)
    calendar = Calendar(history.period, int(history.dates[0].astype(int) % 7))
    past: np.ndarray = history.dates
    future: np.ndarray = calendar.get_start_dates(
        calendar.get_period_numbers(past[-1:]) + 1 + np.arange(forecast_length)
    )
    if history.period == "period":
        past, future = np.arange(len(past)) + 1, len(past) + 1 + np.arange(forecast_length)
    column_count = min(len(rows), 2)
    row_count = math.ceil(len(rows) / column_count)

    def draw_figure(figure: Figure) -> None:
        demand, labels = estimate_demand(history), history.labels
        for subplot_number, row in enumerate(rows, start=1):
            axes = figure.add_subplot(row_count, column_count, subplot_number)
            axes.plot(past[recent], demand[row, recent], ".-", color=GREY, lw=0.7, ms=2)
            is_stockout = history.is_stockout[row, recent]
            censored_sales = history.sales[row, recent][is_stockout]
            axes.plot(past[recent][is_stockout], censored_sales, "x", c=ORANGE, ms=4)
            means = forecast.means[row, :forecast_length]
            sd = np.sqrt(forecast.compute_variance(row, means, 1))
            axes.fill_between(future, np.maximum(means - sd, 0), means + sd, fc=BLUE, alpha=0.2)
            axes.plot(future, means, color=BLUE)
            axes.set(title=escape_mathtext(labels[row][:50]), ylabel=f"units per {history.period}")
            axes.set_ylim(bottom=0)
            if history.period != "period":
                locator = dates.AutoDateLocator(minticks=3, maxticks=7)  # type: ignore[no-untyped-call]
                axes.xaxis.set_major_locator(locator)
                axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]

    caption = (
        "Demand (grey), sales in stockouts (orange) and the forecast with one standard deviation "
        "(blue), for the items with the highest demand."
    )
    return FigureSpec(draw_figure, caption, (9.0, 0.6 + 2.1 * row_count))


def _build_backtest_figure(result: OrderData, backtest: Backtest) -> FigureSpec:
    def draw_figure(figure: Figure) -> None:
        axes = figure.subplots()
        learned_costs = backtest.by_period["learned"][:, COST]
        for name, totals in backtest.by_period.items():
            difference = np.append(0, np.cumsum(totals[:, COST] - learned_costs))
            line_style = "--" if name == "s_S" else "-"
            axes.plot(difference, line_style, color=POLICY_COLOURS[name], label=POLICY_NAMES[name])
        axes.set_xlabel(f"{result.history.period}s into the back-test")
        axes.set_ylabel("cumulative cost difference")
        figure.legend(loc="outside right upper")

    caption = (
        "Each rule's cumulative cost minus the learned policy's, over all items. Below zero, the "
        "rule was cheaper."
    )
    return FigureSpec(draw_figure, caption)
