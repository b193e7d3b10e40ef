"""Reject a table without dates whose rows may be items rather than periods."""

import itertools
import re

import pandas as pd

from qcontrol.readers.options import SalesReadOptions
from qcontrol.readers.roles import (
    RoleResolver,
    build_ambiguity_error,
    format_option,
)
from qcontrol.readers.sales.key_columns import list_conventional_keys
from qcontrol.readers.sales.names import has_row_per_key
from qcontrol.readers.sales.quantity_columns import (
    list_conventional_quantities,
)
from qcontrol.readers.sales.structure import is_numeric, is_serial_number
from qcontrol.readers.sales.time_axis import (
    get_date_part,
)
from qcontrol.readers.tables.table import Table

_MAX_SUGGESTED_PERIODS = 120


def has_saved_index(table: Table) -> bool:
    """Return whether the first column is the unnamed index that pandas writes."""
    column = table.columns[0]
    is_unnamed = table.has_header and column.name in ("1", "Unnamed: 0")
    return is_unnamed and column.kind == "number" and len(column.factorize()[1]) > 0.6 * len(table)


def reject_undated_header(resolver: RoleResolver) -> None:
    """Reject a table without dates whose rows are labeled, since they may be items."""
    table, named = resolver.table, resolver.named
    free = [column for column in resolver.free_columns if get_date_part(column) != "weekday"]
    labels = named["item"] or [column for column in free if not is_numeric(column)]
    if not labels and free and free[0].position == 1 and not has_saved_index(table):
        labels = free[: is_serial_number(free[0].parse_numbers())]
    labels = labels or list_conventional_keys(resolver)[1]
    periods = named["quantity"] or [
        column for column in free if is_numeric(column) and column not in labels
    ]
    if len(periods) < 2 or not (labels and has_row_per_key(labels)):
        return
    key = next(([column] for column in labels if has_row_per_key([column])), labels)
    is_newest_first = re.search(r"-\s*\d+\W*$", periods[-1].name)  # as in M-11
    orders = [periods[::-1], periods] if is_newest_first else [periods, periods[::-1]]
    choices = [
        f"{format_option('item', key)} and {format_option('quantity', order)}" for order in orders
    ]
    remedy = f"\nPass {' or '.join(choices)}." if len(periods) <= _MAX_SUGGESTED_PERIODS else ""
    raise build_ambiguity_error(
        f"{table.name} has no dates, and its header does not show the order of periods. Its "
        "columns are:",
        table.columns,
        "If each row is an item, write the header as dates, such as 2024-01, or list the periods "
        f"in `quantity` from the earliest. If each row is a period, add a column of dates.{remedy}",
    )


def reject_unread_periods(resolver: RoleResolver, options: SalesReadOptions) -> None:
    """Reject a table without dates unless its rows can only be consecutive periods."""
    table, columns = resolver.table, resolver.free_columns
    key = resolver.named["item"] or list(itertools.chain(*list_conventional_keys(resolver)))
    has_labels = options.count_rows or any(len(column.factorize()[1]) > 1 for column in key)
    if not resolver.named["quantity"] and list_conventional_quantities(resolver):
        has_labels = has_labels or sum(map(is_numeric, columns)) > 1
    for column in columns:
        value_count = len(column.factorize()[1])
        if column.kind == "text" and not column.is_boolean and not is_numeric(column):
            is_row_label = value_count == len(table) and resolver.named["quantity"]
            is_weekday = get_date_part(column) == "weekday"
            has_labels = has_labels or not (value_count == 1 or is_row_label or is_weekday)
        elif column.kind == "number" and 3 <= value_count <= len(table) / 2:
            has_labels = has_labels or pd.Index(column.parse_numbers()).is_monotonic_increasing
    is_unoriented = len(columns) > len(table) or table.path is not None
    if has_labels or (is_unoriented and len(columns) > 1 and not resolver.named["quantity"]):
        raise build_ambiguity_error(
            f"{table.name} has no dates, in a column or in its header. Its columns are:",
            table.columns,
            "If a column holds dates, name it with `date`, and write them with their year, as in "
            "2024-01-31. If each row is an item, name its column with `item`. If each row is the "
            "next period, name the sales with `quantity` and other columns with `ignore`.",
        )
