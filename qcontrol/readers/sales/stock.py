"""The stock file: each item's inventory, and its overrides of the options."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from plants.arrays import Floats
from plants.errors import InputError
from qcontrol.readers.options import SalesReadOptions
from qcontrol.readers.roles import RoleResolver, is_conventional_name
from qcontrol.readers.sales.history import SalesHistory
from qcontrol.readers.sales.names import encode_keys, format_keys, match_keys, normalize_key
from qcontrol.readers.sales.overrides import OVERRIDES, find_overrides, read_override
from qcontrol.readers.sales.units import (
    find_unit_column,
    is_incompatible,
    normalize_unit,
    split_quantity_name,
)
from qcontrol.readers.tables.column import Column
from qcontrol.readers.tables.table import Table, read_table
from qcontrol.readers.tables.units import normalize_name
from qcontrol.reporting.text import format_list

MAX_COLUMN_NUMBER = 10_000  # of a due_ or expires_ column
_ON_HAND = re.compile(r"(qty|quantity|units|stock)?onhand")
_RESERVED = re.compile(r"(qty|quantity)?(reserved|committed|allocated|backordered)(qty|quantity)?")
_ON_ORDER = re.compile(
    r"(qty|quantity|units|stock)?(onorder|intransit|incoming|inbound|due|duein|ordered|pipeline"
    r"|onpo|open(order|po)s?|outstanding)(qty|quantity|units|stock)?"
)


@dataclass(frozen=True)
class StockRecord:
    """An item's row of a stock file. An invalid override is stored as its `InputError`."""

    on_hand: float
    due: tuple[float, ...]
    expires: tuple[float, ...]
    overrides: dict[str, Any]


def read_stock(history: SalesHistory, options: SalesReadOptions) -> list[StockRecord | None]:
    """Read `options.stock` for the items of `history`, and add its notes and path to `history`."""
    assert options.stock is not None
    table = read_table(options.stock, options.encoding)
    records = parse_stock(table, history, skip_unmatched=options.skip_unmatched)
    history.notes.extend(table.notes)
    history.paths.extend([table.path] if table.path else [])
    return records


def parse_stock(
    table: Table, history: SalesHistory, *, skip_unmatched: bool
) -> list[StockRecord | None]:
    """Return the record of each item of `history`, or None if `table` has no row for it."""
    resolver = RoleResolver(table, {})
    on_hand = table.find_column("on_hand") or next(iter(_match_names(table, _ON_HAND)), None)
    if on_hand is None:
        raise InputError(f"{table.name} must have a column on_hand; got {table.format_names()}.")
    rows = _match_items(resolver, history, skip_unmatched)
    levels = on_hand.parse_quantities()
    due_columns, due = _read_numbered_columns(table, "due")
    expiry_columns, expires = _read_numbered_columns(table, "expires")
    quantity_columns = [on_hand, *due_columns, *expiry_columns]
    _check_units(resolver, quantity_columns, rows, history)
    columns = find_overrides(table)
    units = {*history.item_units.values(), history.unit, normalize_unit(_get_unit(on_hand))}
    overrides = {name: read_override(name, columns[name], history, units) for name in columns}
    for column in _match_names(table, _ON_ORDER):
        if column.kind == "number" and (column.parse_numbers() > due.sum(axis=1) + 1e-9).any():
            raise InputError(
                f"The {column.label} of {table.name} does not state when the stock arrives. Name "
                "it due_1 if that is in one period, or split it into due_1, due_2, ..."
            )
    for column in _match_names(table, _RESERVED):
        if column.kind == "number" and (column.parse_numbers() > 0).any():
            raise InputError(
                f"The {column.label} of {table.name} is reserved stock, which on_hand may or may "
                "not include. Make on_hand the stock that is free to sell, and remove the column."
            )
    resolver.assign_role("stock", [*quantity_columns, *columns.values()])
    if unused := [column.name for column in resolver.free_columns]:
        table.notes.append(
            f"Unused columns of {table.name}: {format_list(unused, limit=10)}. It can have "
            f"on_hand, due_1, due_2, ..., expires_1, ..., {', '.join(OVERRIDES)}."
        )

    def build_record(row: int) -> StockRecord:
        values = {name: cells[row] for name, cells in overrides.items() if cells[row] is not None}
        schedules = (tuple(np.trim_zeros(array[row], "b").tolist()) for array in (due, expires))
        return StockRecord(float(levels[row]), next(schedules), next(schedules), values)

    return [None if row is None else build_record(row) for row in rows]


def _match_names(table: Table, pattern: re.Pattern[str]) -> list[Column]:
    stems = {
        column: normalize_name(split_quantity_name(column.name)[0]) for column in table.columns
    }
    return [column for column, stem in stems.items() if pattern.fullmatch(stem)]


def _get_unit(column: Column) -> str:
    return column.unit or split_quantity_name(column.name)[1]


def _check_units(
    resolver: RoleResolver, columns: list[Column], rows: list[int | None], history: SalesHistory
) -> None:
    """Reject stock in a unit other than that of the sales, by header or by a column of units."""
    item_units = set(history.item_units.values())
    expected = item_units.pop() if len(item_units) == 1 else history.unit
    for column in columns:
        if is_incompatible(unit := _get_unit(column), expected):
            raise InputError(
                f"The {column.label} of {resolver.table.name} must be in {expected or 'units'}, "
                f"as the other quantities are; got {unit}. Convert it, and remove the unit."
            )
        expected = expected or normalize_unit(unit)
    unit_column = find_unit_column(resolver)
    if unit_column is None and not history.item_units:
        return
    labels = [""] * len(resolver.table) if unit_column is None else unit_column.get_texts()
    for key, row in zip(history.keys, rows, strict=True):
        if row is None:
            continue
        unit = (normalize_unit(labels[row]) or "pieces") if labels[row] else _get_unit(columns[0])
        expected = history.item_units.get(normalize_key(key), history.unit)
        if is_incompatible(unit, expected):
            raise InputError(
                f"The stock of {format_keys([key])} must be in {expected or 'units'}, as its sales "
                f"are; got {unit} ({columns[0].format_location(row)})."
            )


def _read_numbered_columns(table: Table, stem: str) -> tuple[list[Column], Floats]:
    """Return the columns stem_1, stem_2, ..., and their values with zeros for absent ones."""
    columns: dict[int, Column] = {}
    pattern = re.compile(rf"{stem}(?:in)?(?:period)?(\d+)(?:periods?)?")
    for column in table.columns:
        name, (quantity, unit) = normalize_name(column.name), split_quantity_name(column.name)
        match = pattern.fullmatch(normalize_name(quantity))
        if not match and not unit.isalpha():  # as in "Due (1)"
            match = pattern.fullmatch(name)
        if match and normalize_unit(unit) != "time":
            if not 1 <= int(match[1]) <= MAX_COLUMN_NUMBER or int(match[1]) in columns:
                raise InputError(
                    f"The {stem}_ columns of {table.name} must have distinct numbers from 1 to "
                    f"{MAX_COLUMN_NUMBER:,}; got {column.name!r}. Present stock is on_hand."
                )
            columns[int(match[1])] = column
        elif re.search(rf"(?<!over)(?<!past){stem}\D*\d", name) and column.kind == "number":
            raise InputError(
                f"The {column.label} of {table.name} must be named {stem}_N, where N counts the "
                f"history's periods, as in {stem}_1. Rename or remove it."
            )
    values = np.zeros((len(table), max(columns, default=0)))
    for number, column in columns.items():
        if column.kind != "empty":
            values[:, number - 1] = np.nan_to_num(column.parse_quantities(strict=True))
    return list(columns.values()), values


def _match_items(
    resolver: RoleResolver, history: SalesHistory, skip_unmatched: bool
) -> list[int | None]:
    """Return the stock file's row for each item of the history."""
    table = resolver.table
    columns = list(filter(None, map(table.find_column, history.key_names)))
    if not columns and len(history.key_names) == 1:
        if len(table) == len(history.keys) == 1 and table.find_column("item") is None:
            return [0]
        items = [column for column in table.columns if is_conventional_name(column.name, "item")]
        columns = [table.find_column("item", "sku", "product") or items[0]] if items else []
    if len(columns) < len(history.key_names):
        raise InputError(
            f"{table.name} must have the history's item columns ({', '.join(history.key_names)}); "
            f"got {table.format_names()}."
        )
    resolver.assign_role("item", columns)
    indices, keys = encode_keys(columns)
    rows, matches = match_keys(history.keys, keys), match_keys(keys, history.keys)
    identities = [-1 - index if match is None else match for index, match in enumerate(matches)]
    if (is_repeated := pd.Index(np.array(identities)[indices]).duplicated()).any():
        key = keys[indices[is_repeated.argmax()]]
        cause = f"lists {format_keys([key])} more than once" if any(key) else "has unnamed items"
        raise InputError(f"{table.name} {cause}. Give each item one row, summing any batches.")
    rows = [None if row is None or matches[row] != item else row for item, row in enumerate(rows)]
    absent = [key for key, row in zip(history.keys, rows, strict=True) if row is None]
    unknown = [key for key, match in zip(keys, matches, strict=True) if match is None]
    causes = [f"it lacks {format_keys(absent)}"] * bool(absent)
    causes += [f"the history lacks {format_keys(unknown)}"] * bool(unknown)
    if causes and (not skip_unmatched or len(unknown) == len(keys)):
        remedy = "Correct it, or pass `skip_unmatched=True` to order only the items in both."
        unpadded_absent, unpadded_unknown = (
            {tuple(part.lstrip("0").casefold() for part in key) for key in group}
            for group in (absent, unknown)
        )
        if unpadded_absent & unpadded_unknown:
            remedy = "They differ in leading zeros: keep the codes as text."
        raise InputError(
            f"The items of {table.name} do not match the history: {', and '.join(causes)}. {remedy}"
        )
    if causes:
        table.notes.append(f"Skipped unmatched items of {table.name}: {', and '.join(causes)}.")
    return rows
