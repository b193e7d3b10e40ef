"""Formatting that the reports of both studies share."""

from collections.abc import Mapping, Sequence

from qcontrol.reporting.figures import PALETTE
from qcontrol.reporting.text import format_table, format_value

type Row = Mapping[str, object]


def get_color(index: int) -> str:
    """Return the color of the series at `index`."""
    return PALETTE[index % len(PALETTE)]


def split_header(rows: Sequence[Row]) -> tuple[list[str], list[list[object]]]:
    """Return the column names and the cells of `rows`."""
    return list(rows[0]), [list(row.values()) for row in rows]


def format_summary(title: str, findings: Sequence[str], rows: Sequence[Row]) -> str:
    """Format a title and its findings above a table."""
    header, body = split_header(rows)
    return "\n".join([title, *findings, "", *format_table([header, *body])])


def format_interval(value: float, half_width: float, digits: int = 4) -> str:
    """Format a value with the half-width of its confidence interval, unless that is 0 or NaN."""
    text = format_value(float(f"{value:.{digits}g}"))
    return f"{text} +/- {format_value(float(f'{half_width:.2g}'))}" if half_width > 1e-12 else text


def format_percent(fraction: float | None, digits: int = 0) -> str:
    """Format a fraction as a percentage, and None as a dash."""
    return "-" if fraction is None else f"{fraction:.{digits}%}"
