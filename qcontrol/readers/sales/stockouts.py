"""The in-stock file: the periods in which each item's demand was censored."""

import numpy as np

from plants.arrays import Bools
from plants.errors import InputError
from qcontrol.readers.options import SalesReadOptions
from qcontrol.readers.roles import RoleResolver, is_conventional_name
from qcontrol.readers.sales.key_columns import list_conventional_keys, sort_columns
from qcontrol.readers.sales.matrix import SalesMatrix
from qcontrol.readers.sales.names import format_keys, match_keys
from qcontrol.readers.sales.records import Records, build_row_records, read_period_columns
from qcontrol.readers.sales.time_axis import read_header_axis, read_row_axis
from qcontrol.readers.tables.table import Table


def read_stockouts(
    table: Table, sales: Records, matrix: SalesMatrix, options: SalesReadOptions
) -> Bools:
    """Return a mask of the cells of `matrix` that a table, laid out like a history, marks."""
    flags = _read_flag_records(table, sales, options)
    is_single = len(flags.keys) == len(sales.keys) == 1
    matches = [0] if is_single else match_keys(flags.keys, sales.keys)
    items = np.array([-1 if match is None else match for match in matches])[flags.item_indices]
    pairs = zip(flags.keys, matches, strict=True)
    unknown = [key for key, match in pairs if match is None and any(key)]
    absent = [sales.keys[index] for index in np.setdiff1d(np.arange(len(sales.keys)), items)]
    if unknown and absent:
        raise InputError(
            f"{table.name} has {format_keys(unknown)}, which the history lacks, and lacks "
            f"{format_keys(absent)}. Use the same item columns and spellings in both."
        )
    if unknown:
        table.notes.append(f"Excluded {format_keys(unknown)} of {table.name}: not in the history.")
    if absent:
        table.notes.append(f"{table.name} lacks {format_keys(absent)}: assumed always in stock.")
    columns = matrix.get_column_indices(flags.times)
    is_inside = (items >= 0) & ~np.isnat(flags.times) & (columns >= 0)
    is_inside &= columns < len(matrix.dates)
    if not is_inside.any():
        raise InputError(f"No date of {table.name} is within the history.")
    is_inverted = is_conventional_name(flags.quantity_name, "out_of_stock")
    is_marked = is_inside & (flags.quantities > 0 if is_inverted else flags.quantities <= 0)
    is_stockout = np.zeros_like(matrix.is_stockout)
    is_stockout[items[is_marked], columns[is_marked]] = True
    is_declared = is_inverted or is_conventional_name(flags.quantity_name, "in_stock")
    if not is_declared and 0.5 < is_stockout.mean() < 1:
        marked_mean, other_mean = (
            np.nansum(matrix.quantities[mask]) / mask.sum() for mask in (is_stockout, ~is_stockout)
        )
        if marked_mean > (0.5 if flags.quantity_name else 4) * other_mean:
            raise InputError(
                f"{table.name} marks most periods as stockouts, yet they have sales. Write 0 or no "
                "for a stockout, or name the column in_stock or out_of_stock."
            )
    return is_stockout


def _read_flag_records(table: Table, sales: Records, options: SalesReadOptions) -> Records:
    date = (
        options.date if isinstance(options.date, str) and table.find_column(options.date) else None
    )
    key_names = [name for name in sales.key_names if table.find_column(name)]
    resolver = RoleResolver(table, {"date": date, "item": key_names, "quantity": None})
    if axis := read_header_axis(resolver, options.date_order):
        return read_period_columns(resolver, axis, np.ones(len(table), np.bool_))[0]
    axis = read_row_axis(resolver, options.date_order)
    locations, items = list_conventional_keys(resolver)
    key = resolver.named["item"] or sort_columns(locations + items)
    columns = resolver.list_conventional("in_stock") or resolver.list_conventional("out_of_stock")
    columns = columns[:1] or [
        column
        for column in resolver.free_columns
        if column not in key and (column.kind == "number" or column.is_boolean)
    ]
    if not columns or (len(columns) > 1 and key and not sales.is_wide):
        raise InputError(f"{table.name} must have a yes-or-no column in_stock or out_of_stock.")
    return build_row_records(table, axis, key, columns)
