"""Resolve the columns that identify an item."""

import itertools
import re

import numpy as np
import pandas as pd

from plants.arrays import Bools
from qcontrol.readers.roles import RoleResolver, build_ambiguity_error, format_option
from qcontrol.readers.sales.names import combine_codes
from qcontrol.readers.sales.row_filter import list_sale_statuses
from qcontrol.readers.sales.structure import (
    MIN_EVIDENCE_ROWS,
    RowStructure,
    is_determined,
    is_money,
    is_numeric,
    is_serial_number,
)
from qcontrol.readers.sales.time_axis import TimeAxis, get_date_part
from qcontrol.readers.tables.column import Column
from qcontrol.readers.tables.numbers import parse_floats
from qcontrol.readers.tables.units import normalize_name

# These words only cause an error, or order its suggestions.
_ITEM_WORD = re.compile(r"item|product|sku|arti|material|description")
_IDENTIFIER_WORD = re.compile(rf"{_ITEM_WORD.pattern}|(code|id|name)$")


def list_conventional_keys(resolver: RoleResolver) -> tuple[list[Column], list[Column]]:
    """Return the conventional location columns and item columns, without redundant ones."""

    def select_finest(role: str) -> list[Column]:
        columns = resolver.list_conventional(role)
        filled = [column for column in columns if column.kind != "empty"]
        columns = filled or columns * (role == "item")
        is_code = [not normalize_name(column.name).endswith("name") for column in columns]
        columns = list(itertools.compress(columns, is_code)) or columns
        if len(columns) > 1:
            count = len(pd.unique(combine_codes(column.factorize()[0] for column in columns)))
            finest = [column for column in columns if len(column.factorize()[1]) == count]
            return finest[:1] or columns
        return columns

    return select_finest("location"), select_finest("item")


def sort_columns(columns: list[Column]) -> list[Column]:
    """Return columns in the table's order."""
    return sorted(columns, key=lambda column: column.position)


def resolve_key(
    resolver: RoleResolver, structure: RowStructure, quantities: list[Column]
) -> list[Column]:
    """Return the key of a table with a time for each row. It is empty if no column names items.

    The conventional columns are extended to the smallest set that makes (item, period) unique.
    `quantities` are the columns that are known to hold sales.
    """
    table = resolver.table
    locations, items = list_conventional_keys(resolver)
    key = sort_columns(locations + items)
    is_unique = not structure.measure_key(key).collision_count
    is_suspect = _is_key_contradicted(structure, locations, items)
    if key and not is_suspect and is_unique and (items or structure.is_panel(key)):
        return key
    free = [column for column in resolver.free_columns if column not in (*key, *quantities)]
    candidates = _list_key_candidates(free, structure, has_quantity=bool(quantities))
    line_numbers = set[Column]()
    if items and not structure.is_panel(key):  # Item can number the lines of an order
        is_suspect |= any(_is_rival_item(column, items, structure) for column in candidates)
        if any(column.kind == "number" for column in items):
            line_numbers = structure.list_receipt_fields(resolver.free_columns)[1]
            is_suspect |= not line_numbers.isdisjoint(items)
    if items:  # a status column has its own error
        candidates = [column for column in candidates if list_sale_statuses(column) is None]
    extensions = [] if is_unique else structure.find_key_extensions(key, candidates)
    if not (is_unique or items or candidates):  # a key can resemble a flag or a price
        candidates = [
            column
            for column in free
            if column.kind != "clock"
            and not get_date_part(column)
            and structure.is_panel([*key, column], min_density=0.9)
        ]
        is_suspect |= bool(candidates)
    is_suspect |= any(map(list_sale_statuses, itertools.chain(*extensions[:1])))
    if not is_suspect:
        if key and not (extensions if items else candidates):
            return key
        if not candidates:  # one series takes its name from a constant label
            labels = [column for column in free if column.kind == "text" and not column.is_boolean]
            is_series = len(quantities) + sum(map(is_numeric, free)) <= 1
            return labels * (is_series and len(labels) == structure.count_values(*labels) == 1)
        if extensions and not items and structure.is_panel(key + extensions[0], min_density=0.9):
            counts = [structure.count_values(*key, *columns) for columns in extensions[:2]]
            if len(set(counts)) == len(counts):
                return sort_columns(key + extensions[0])
        kinds = [column.kind for column in candidates]
        is_sole_label = not (key or is_unique) and kinds == ["text"]
        if is_sole_label and (structure.is_panel(candidates, 0.3) or not table.has_header):
            return candidates

    def rank_candidate(column: Column) -> tuple[bool, ...]:
        is_distinct = 3 * structure.count_values(column) > len(structure.rows)
        name = column.name.casefold()
        is_named = _ITEM_WORD.search(name) or name.endswith("name") or "name_" in name
        return column in line_numbers, is_distinct, not is_named, column.kind != "text"

    choices = [key + columns for columns in extensions[:3]]
    ranked = sorted(items + candidates, key=rank_candidate)[:4]
    if is_suspect:
        choices += [[column] for column in ranked]
    elif not items:
        choices += [[*locations, column] for column in ranked]
    options = [format_option("item", sort_columns(choice)) for choice in [*choices, key] if choice]
    remedy = f"Pass {' or '.join(dict.fromkeys(options))}."
    if not items:
        remedy += f" If no column names an item, use {format_option('ignore', key + candidates)}."
    problem = f"The item column of {table.name} is ambiguous. The candidates are:"
    raise build_ambiguity_error(problem, key + candidates, remedy)


def _is_key_contradicted(
    structure: RowStructure, locations: list[Column], items: list[Column]
) -> bool:
    """Return whether the table contradicts the conventional names of its key columns."""
    key, row_count = locations + items, len(structure.rows)
    if any(column.kind == "boolean" for column in key):
        return True
    if not structure.is_panel(key) and (
        len(items) > 1 or any("" in column.factorize()[1] for column in locations)
    ):
        return True
    if row_count < MIN_EVIDENCE_ROWS or len(structure.days) < 3:
        return False
    # Beside unique dates, a numeric column named Shop may be that shop's sales.
    is_series = structure.has_unique_days and any(
        column.kind == "number" and structure.count_values(column) > 5 for column in key
    )
    return is_series or structure.measure_key(key).item_count > row_count / 2


def _is_rival_item(column: Column, items: list[Column], structure: RowStructure) -> bool:
    """Return whether a column is named for items, and varies within those of `items`."""
    if column.kind != "text" or not _ITEM_WORD.search(column.name.casefold()):
        return False
    rows = pd.DataFrame(
        {"item": structure.get_codes(items), "label": structure.get_codes([column])}
    )
    return bool(rows.value_counts().groupby("item").max().sum() < 0.7 * len(rows))


def _list_key_candidates(
    columns: list[Column], structure: RowStructure, *, has_quantity: bool
) -> list[Column]:
    """Return the columns of labels or integer codes that vary and do not restate the date."""
    gaps = np.diff(structure.days)
    is_panel = structure.is_panel([])
    is_series = is_panel and 2 * np.bincount(gaps, minlength=1).max() >= len(gaps)

    def is_candidate(column: Column) -> bool:
        if column.kind not in ("text", "number") or column.is_boolean or get_date_part(column):
            return False
        is_named = _IDENTIFIER_WORD.search(column.name.casefold())
        if is_numeric(column) and (is_series and not is_named if has_quantity else is_panel):
            return False
        if structure.count_values(column) < 2:
            return False
        if column.kind == "number":
            codes, labels = column.factorize()
            values = parse_floats(labels)[codes][structure.rows]
            is_receipt = is_serial_number(values) and not structure.measure_key([column]).density
            return not ((values % 1 > 0).any() or is_money(column) or is_receipt)
        if is_series and np.mean(column.get_texts() == "") > 0.5:  # an event label
            return False
        if not structure.is_dated:
            return True
        codes, dates = structure.get_codes([column]), pd.DatetimeIndex(structure.times)
        return not any(
            len(pd.unique(part)) <= len(gaps) / 3 and is_determined(codes, part)
            for part in (dates.day_of_week.to_numpy(), dates.month.to_numpy())
        )

    return list(filter(is_candidate, columns))


def resolve_row_key(
    resolver: RoleResolver, axis: TimeAxis, years: list[Column], is_used: Bools
) -> list[Column]:
    """Return the smallest key that identifies each row of a table with a column for each period."""
    table = resolver.table
    locations, items = list_conventional_keys(resolver)
    key = sort_columns(locations + items)
    candidates = [
        column
        for column in resolver.free_columns
        if column not in key
        and (column.kind == "text" or column.position < axis.columns[0].position)
    ][:12]

    def is_unique(columns: list[Column]) -> bool:
        codes = [column.factorize()[0] for column in (*columns, *years)]
        # A row with no label, such as a row of averages, is excluded later, with a note.
        is_labeled = np.any([column.get_texts() != "" for column in columns] or [True], axis=0)
        combined = combine_codes([np.zeros(len(table), np.int64), *codes])[is_used & is_labeled]
        return len(combined) > int(is_used.sum()) / 2 and not pd.Index(combined).has_duplicates

    if (key or (years and not candidates)) and is_unique(key):
        return key
    subsets = (itertools.combinations(candidates, size) for size in (1, 2, 3))
    smallest = next(filter(is_unique, ([*key, *added] for added in itertools.chain(*subsets))), [])
    if smallest and not items and smallest == [*key, candidates[0]]:
        return sort_columns(smallest)
    choices = (sort_columns(smallest), key or candidates[:1])
    options = " or ".join(format_option("item", columns) for columns in choices if columns)
    remedy = f"Pass {options}. Rows with one key are summed; `only` selects among them."
    if axis.is_dated and not (axis.has_year or years):
        remedy += " If the rows are different years, add a column named year."
    problem = f"{table.name} has a column for each period, but no unique item column."
    raise build_ambiguity_error(problem, key + candidates, remedy if options else "Add one.")
