"""Convert a long, wide or transaction table to one record for each quantity."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from plants.arrays import Bools, Floats, Ints
from plants.errors import InputError
from qcontrol.readers.options import SalesReadOptions
from qcontrol.readers.roles import (
    RoleResolver,
    build_ambiguity_error,
    format_option,
    is_conventional_name,
)
from qcontrol.readers.sales.key_columns import resolve_key, resolve_row_key
from qcontrol.readers.sales.names import ItemKey, combine_codes, encode_keys
from qcontrol.readers.sales.quantity_columns import (
    list_conventional_quantities,
    reject_ambiguous_period_columns,
    resolve_quantities,
)
from qcontrol.readers.sales.row_filter import reject_non_sale_rows, select_rows
from qcontrol.readers.sales.structure import RowStructure, is_numeric
from qcontrol.readers.sales.time_axis import (
    TimeAxis,
    add_row_years,
    get_date_part,
    read_header_axis,
    read_row_axis,
    reject_restarting_numbers,
)
from qcontrol.readers.sales.undated import (
    has_saved_index,
    reject_undated_header,
    reject_unread_periods,
)
from qcontrol.readers.sales.units import get_sales_unit, read_item_units
from qcontrol.readers.tables.column import Column, Dates
from qcontrol.readers.tables.table import Table
from qcontrol.reporting.text import format_list


@dataclass(frozen=True)
class Records:
    """A table's quantities, each with its item and time.

    Attributes
    ----------
    item_indices, times, quantities : ndarray
        One entry for each record. A quantity is NaN where its cell is empty.
    is_wide : bool
        A row holds several records.
    is_dated, has_year : bool
        As in `TimeAxis`.
    row_codes : ndarray, optional
        A code that only the records of identical rows share. None if no row is repeated.
    is_closed, is_stockout : ndarray, optional
        The table's flags for each record.
    unit : str
        The unit of the quantities, such as "kg", if the table states it.
    item_units : dict
        The same by normalized key, from a column of units.
    date_name, quantity_name : str
        The name of the column, if there is exactly one.
    """

    key_names: tuple[str, ...]
    keys: list[ItemKey]
    item_indices: Ints
    times: Dates
    quantities: Floats
    is_wide: bool
    is_dated: bool
    has_year: bool
    row_codes: Ints | None = None
    is_closed: Bools | None = None
    is_stockout: Bools | None = None
    unit: str = ""
    item_units: dict[ItemKey, str] = field(default_factory=dict)
    date_name: str = ""
    quantity_name: str = ""

    def select_rows(self, mask: Bools) -> Records:
        """Return the records in `mask`, and the items that still have one."""
        if mask.all():
            return self
        arrays = {
            name: array[mask] for name, array in vars(self).items() if isinstance(array, np.ndarray)
        }
        arrays["item_indices"], used = pd.factorize(arrays["item_indices"], sort=True)
        return replace(self, keys=[self.keys[index] for index in used], **arrays)  # type: ignore[arg-type]


def read_records(table: Table, options: SalesReadOptions) -> Records:
    """Read a history's table. The roles of its columns are added to the table's notes."""
    if options.count_rows and options.quantity:
        raise InputError(f"`count_rows` excludes `quantity`; got {options.quantity!r}.")
    named = {"date": options.date, "item": options.item}
    resolver = RoleResolver(table, named | {"quantity": None}, options.ignore)
    is_selected, filter_columns = select_rows(table, options.only or {})
    _assign_quantity_option(resolver, options)
    if axis := None if options.count_rows else read_header_axis(resolver, options.date_order):
        records, mask = read_period_columns(resolver, axis, is_selected)
    else:
        records, mask = _read_period_rows(resolver, options, is_selected, filter_columns)
    if unused := [column for column in resolver.free_columns if column not in filter_columns]:
        table.notes.append(f"Unused columns of {table.name}: {_format_names(unused)}.")
    return records.select_rows(mask)


def _assign_quantity_option(resolver: RoleResolver, options: SalesReadOptions) -> None:
    """Assign `quantity`. A pattern matches only numeric columns that have no other role."""
    columns = RoleResolver(resolver.table, {"quantity": options.quantity}).named["quantity"]
    keys = [options.quantity] if isinstance(options.quantity, str | int) else options.quantity
    if any("*" in str(key) and key not in resolver.table.names for key in keys):
        roles = ("date", "item", "location", "closed", "in_stock", "out_of_stock")
        free = set(resolver.free_columns).difference(*map(resolver.list_conventional, roles))
        columns = [column for column in columns if column in free and is_numeric(column)]
        if not columns:
            raise InputError(f"`quantity` must match a numeric column; got {options.quantity!r}.")
    elif assigned := [column for column in columns if column not in resolver.free_columns]:
        raise InputError(
            f"`quantity` must not name a column of `date`, `item` or `ignore`; got "
            f"{assigned[0].name!r}."
        )
    resolver.named["quantity"] = columns
    resolver.assign_role("quantity", columns)


def _format_names(columns: list[Column]) -> str:
    return format_list([repr(column.name) for column in columns], limit=10)


def _assign_row_numbers(resolver: RoleResolver) -> None:
    """Exclude a first column that numbers the rows, as a spreadsheet or pandas writes it."""
    table, column = resolver.table, resolver.table.columns[0]
    if not table.has_header or column.kind != "number" or column not in resolver.free_columns:
        return
    if len(table) < 3 or len(resolver.free_columns) < 2:
        return
    is_named = any(
        is_conventional_name(column.name, role) for role in ("item", "location", "quantity")
    )
    if has_saved_index(table) or (not is_named and (np.diff(column.parse_numbers()) == 1).all()):
        resolver.assign_role("row number", [column])


def _encode_duplicate_rows(table: Table) -> Ints | None:
    """Return a code that only identical rows share, or None if no row is repeated."""
    # Unlike a transaction's identifier, an unnamed index numbers pasted rows too.
    columns = table.columns[has_saved_index(table) :]
    codes = combine_codes(column.factorize()[0] for column in columns)
    return None if np.diff(np.sort(codes)).all() else pd.factorize(codes)[0]


def _encode_row_keys(
    table: Table, key: list[Column], default: ItemKey
) -> tuple[Ints, list[ItemKey]]:
    return encode_keys(key) if key else (np.zeros(len(table), np.int64), [default])


def _tile_row_codes(row_codes: Ints | None, column_count: int) -> Ints | None:
    if row_codes is None or column_count == 1:
        return row_codes
    return (np.arange(column_count)[:, np.newaxis] * len(row_codes) + row_codes).ravel()


def _read_period_rows(
    resolver: RoleResolver,
    options: SalesReadOptions,
    is_selected: Bools,
    filter_columns: list[Column],
) -> tuple[Records, Bools]:
    table = resolver.table
    axis = read_row_axis(resolver, options.date_order)
    if not (is_selected & ~np.isnat(axis.times)).any():
        raise InputError(f"No selected row of {table.name} has a date.")
    if not axis.columns:
        reject_undated_header(resolver)
    _assign_row_numbers(resolver)
    flags = {role: read_flag(resolver, role) for role in ("closed", "in_stock", "out_of_stock")}
    if not axis.columns:
        reject_unread_periods(resolver, options)
    row_codes = _encode_duplicate_rows(table) if pd.Index(axis.times).has_duplicates else None
    structure = RowStructure(axis, is_selected, row_codes)
    on_hand = None
    if len(list(filter(is_numeric, resolver.free_columns))) > (not resolver.named["quantity"]):
        on_hand = resolver.find_column("on_hand", is_eligible=is_numeric)
    status_columns = [column for column in resolver.free_columns if column not in filter_columns]
    key, columns = _resolve_columns(resolver, structure, count_rows=options.count_rows)
    _reject_unfilled_labels([*key, *axis.columns], columns[:1])
    records = build_row_records(table, axis, key, columns)
    column_count = max(len(columns), 1)
    if not axis.is_dated and axis.columns:
        numbers = axis.columns[0].parse_numbers()
        rows = pd.DataFrame({"item": records.item_indices[: len(table)], "number": numbers})
        reject_restarting_numbers(rows[is_selected].dropna(), table.name)
    if key and not resolver.named["item"]:
        table.notes.append(f"The item is {_format_names(key)} of {table.name}.")
    if not resolver.named["quantity"] and columns:
        subject = "The quantity is" if len(columns) == 1 else "The items are"
        table.notes.append(f"{subject} {_format_names(columns)} of {table.name}.")

    is_stockout = flags["out_of_stock"] == 1 if flags["out_of_stock"] is not None else None
    if is_stockout is None and flags["in_stock"] is not None:
        is_stockout = flags["in_stock"] == 0
    if column_count == 1:
        items, is_sale = records.item_indices, is_selected & (records.quantities > 0)
        status_columns = [column for column in status_columns if column not in (*key, *columns)]
        reject_non_sale_rows(status_columns, items, is_sale, table.name)
        item_units = read_item_units(resolver, items, records.keys, is_sale)
        records = replace(records, item_units=item_units)
        if on_hand is not None and is_stockout is None:
            levels = on_hand.parse_numbers()
            is_tracked = np.bincount(items, levels > 0)[items] > 0  # some items are never counted
            is_stockout = is_tracked & (levels <= 0) & (records.quantities == 0)
    return replace(
        records,
        row_codes=_tile_row_codes(row_codes, column_count),
        is_closed=None if flags["closed"] is None else np.tile(flags["closed"] == 1, column_count),
        is_stockout=None if is_stockout is None else np.tile(is_stockout, column_count),
    ), np.tile(is_selected, column_count)


def _resolve_columns(
    resolver: RoleResolver, structure: RowStructure, *, count_rows: bool
) -> tuple[list[Column], list[Column]]:
    """Return the key columns and the quantity columns, or raise one error for both roles."""
    quantities, errors = resolver.named["quantity"], []
    conventional = [] if count_rows else list_conventional_quantities(resolver)
    try:
        key = resolver.named["item"] or resolve_key(resolver, structure, quantities or conventional)
    except InputError as error:
        key, errors = None, [error]
    resolver.assign_role("item", key or [])
    try:
        if not (quantities or count_rows):
            quantities = resolve_quantities(resolver, structure, key)
    except InputError as error:
        errors.append(error)
    if key is None or errors:
        raise InputError("\n".join(map(str, errors)))
    resolver.assign_role("quantity", quantities)
    return key, quantities


def build_row_records(
    table: Table, axis: TimeAxis, key: list[Column], columns: list[Column]
) -> Records:
    """Return the records of a table with a time for each row. With no `columns`, each row is 1."""
    names = [column.name for column in columns] or ["sales"]
    key_names = tuple(column.name for column in key)
    indices, keys = _encode_row_keys(table, key, default=())
    if len(set(names)) < len(names):
        raise InputError(f"{table.name} has two columns named {max(names, key=names.count)!r}.")
    if len(names) > 1 and any(is_conventional_name(name, "item") for name in key_names):
        raise InputError(
            f"With an item column, `quantity` must name one column; got {_format_names(columns)}."
        )
    if len(names) > 1 or not key:
        indices = (indices * len(names) + np.arange(len(names))[:, np.newaxis]).ravel()
        key_names, keys = (*key_names, "item"), [(*parts, name) for parts in keys for name in names]
    quantities = [column.parse_quantities() for column in columns] or [np.ones(len(table))]
    return Records(
        key_names,
        keys,
        indices,
        np.tile(axis.times, len(names)),
        np.concatenate(quantities),
        is_wide=len(names) > 1,
        is_dated=axis.is_dated,
        has_year=axis.has_year,
        unit=get_sales_unit(columns[0]) if len(columns) == 1 else "",
        date_name=axis.columns[0].name if len(axis.columns) == 1 else "",
        quantity_name=names[0] if len(names) == 1 else "",
    )


def read_flag(resolver: RoleResolver, role: str) -> Floats | None:
    """Return the conventional yes-or-no column of `role` as 1, 0 or NaN, if there is one."""
    column = resolver.find_column(
        role, is_eligible=lambda column: column.kind not in ("empty", "date", "clock")
    )
    if column is None:
        return None
    # A stock level shows a stockout too, but Stock Out can be a quantity issued.
    is_flag = column.kind == "number" and (
        role == "in_stock" or not (column.parse_numbers() > 1).any()
    )
    if not (is_flag or column.is_boolean):
        problem = f"The {role} column of {resolver.table.name} must hold only yes and no; got:"
        remedy = f"Correct it, or pass {format_option('ignore', column)}."
        raise build_ambiguity_error(problem, [column], remedy)
    return np.sign(np.maximum(column.parse_numbers(), 0))


def _reject_unfilled_labels(label_columns: list[Column], quantities: list[Column]) -> None:
    """Reject a report that states each item or date only on the first of its rows."""
    for column in label_columns:
        codes, labels = column.factorize()
        if labels[0] and "" in labels:
            is_blank = (labels == "")[codes]
            for quantity in quantities:
                is_blank &= ~np.isnan(quantity.parse_numbers())
            if is_blank.mean() > 0.3:
                raise InputError(
                    f"{is_blank.sum():,} quantities have no label, as in "
                    f"{column.format_location(int(is_blank.argmax()))}. If an empty cell repeats "
                    "the one above, fill the column down. Otherwise remove those rows."
                )


def read_period_columns(
    resolver: RoleResolver, axis: TimeAxis, is_selected: Bools
) -> tuple[Records, Bools]:
    """Return the records of a table with a column for each period, and a mask of the selected."""
    table, period_count = resolver.table, len(axis.columns)
    resolver.assign_role("period", axis.columns)
    years = [column for column in resolver.free_columns if get_date_part(column) == "year"]
    years = years[: axis.is_dated and not axis.has_year]
    resolver.assign_role("date", years)
    row_codes = _encode_duplicate_rows(table)
    is_used = is_selected & (True if row_codes is None else ~pd.Index(row_codes).duplicated())
    if any(column.kind == "text" for column in resolver.free_columns):
        _assign_row_numbers(resolver)
    key = resolver.named["item"] or resolve_row_key(resolver, axis, years, is_used)
    resolver.assign_role("item", key)
    if not resolver.named["quantity"]:
        reject_ambiguous_period_columns(resolver, axis.columns)
    _reject_unfilled_labels(key, axis.columns[:1])
    table.notes.append(f"{table.name} has a column for each period, by {_format_names(key)}.")
    if axis.is_dated and not (axis.has_year or years):
        table.notes.append(f"The months in {table.name} have no year: they are counted from 2001.")
    indices, keys = _encode_row_keys(table, key, default=("sales",))
    return Records(
        tuple(column.name for column in key) or ("item",),
        keys,
        np.tile(indices, period_count),
        add_row_years(axis, years[0], table.name) if years else np.repeat(axis.times, len(table)),
        np.concatenate([column.parse_quantities() for column in axis.columns]),
        is_wide=True,
        is_dated=axis.is_dated,
        has_year=axis.has_year or bool(years),
        row_codes=_tile_row_codes(row_codes, period_count),
    ), np.tile(is_selected, period_count)
