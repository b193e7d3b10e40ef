"""Numbers, lists and tables as plain text."""

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import TypeIs


def is_number(value: object) -> TypeIs[numbers.Real]:
    """Return whether `value` is a real number other than a bool."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def format_value(value: object) -> str:
    """Format a number with four significant digits, None or NaN as a dash, and text unchanged."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "-"
    if not is_number(value):
        return str(value)
    return f"{float(value):,.0f}" if 1000 <= abs(float(value)) < 1e12 else f"{float(value):.4g}"


def format_count(count: float, noun: str) -> str:
    """Format a count with its noun, singular or plural.

    >>> format_count(1, "row"), format_count(1200, "row")
    ('1 row', '1,200 rows')
    """
    return f"{count:,.0f} {noun}{'s' * (round(count) != 1)}"


def format_list(items: Sequence[object], limit: int = 5) -> str:
    """Join the first `limit` items with commas, and count the rest.

    >>> format_list(["a", "b", "c", "d"], limit=2)
    'a, b and 2 more'
    """
    suffix = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(map(str, items[:limit])) + suffix


def format_table(
    rows: Iterable[Sequence[object]], *, align_right: bool = True, indent: int = 0
) -> list[str]:
    """Format rows as aligned lines. A header is the first row.

    The first column is left-aligned, and the others are right-aligned if `align_right` is set.

    >>> format_table([["policy", "cost"], ["learned", 8.5]])
    ['policy   cost', 'learned   8.5']
    """
    cells = [list(map(format_value, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    justify = str.rjust if align_right else str.ljust
    return [
        " " * indent
        + "  ".join(
            [row[0].ljust(widths[0]), *map(justify, row[1:], widths[1:], strict=True)]
        ).rstrip()
        for row in cells
    ]
