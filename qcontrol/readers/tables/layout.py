"""Locate the table in a grid of cells: its names, its units and its data rows."""

import statistics
from dataclasses import dataclass

import numpy as np

from plants.arrays import Bools, Ints
from plants.errors import InputError
from qcontrol.readers.tables.cells import CellGrid
from qcontrol.readers.tables.header import HeadSample, count_filled, find_header
from qcontrol.readers.tables.non_data_rows import find_non_data_rows
from qcontrol.reporting.text import format_list


@dataclass(frozen=True)
class Layout:
    """A table's position. `names` is None without a header; `rows` and `columns` are indices."""

    names: list[str] | None
    units: list[str]
    rows: Ints
    columns: list[int]


def find_layout(grid: CellGrid, source_name: str, notes: list[str]) -> Layout:
    """Separate the data from titles, header, units, totals and empty rows."""
    _remove_indentation(grid)
    if (head := HeadSample.from_grid(grid)) is None:
        raise InputError(f"{source_name} is empty.")
    header, units_row, start = (None, None, 0) if grid.names else find_header(head)
    blanks = [""] * len(grid.columns)
    names = (grid.names and grid.names + blanks) if header is None else grid.get_row(header)
    units = blanks if units_row is None else grid.get_row(units_row)
    titles = [row for row in head.texts if row < start and row not in (header, units_row)]

    is_data = ~_is_empty_from(grid, np.arange(len(grid.columns[0])), 0)
    is_data[:start] = False
    dropped = find_non_data_rows(grid, np.flatnonzero(is_data), head, names, source_name)
    is_data[dropped] = False
    for rows, reason in ((titles, "above the data"), (dropped, "totals, comments or headers")):
        if lines := format_list([row + 1 for row in rows]):
            notes.append(f"Dropped line{'s' * (len(rows) > 1)} {lines} of {source_name}: {reason}.")
    data_rows = np.flatnonzero(is_data)
    if not len(data_rows):
        raise InputError(f"{source_name} has no rows of data.")
    counts = [grid.field_counts[row] for row in data_rows[data_rows < len(grid.field_counts)]]
    width = (
        statistics.mode(counts or grid.field_counts)
        if header is None
        else grid.field_counts[header]
    )
    _reject_ragged_rows(grid, data_rows, width, source_name)

    def is_used(column: int) -> bool:
        return bool(names and names[column]) or bool((grid.columns[column][data_rows] != "").any())

    first, last = (next(filter(is_used, range(width)[::direction])) for direction in (1, -1))
    if names and header is not None:
        names[0] = names[0].removeprefix("# ")
        if count_filled(head.texts.get(header - 1, [])) > 1:  # cells merged over two rows
            upper_names = grid.get_row(header - 1)
            names = [name or upper for name, upper in zip(names, upper_names, strict=True)]
    units = [unit.strip("()[]{} ") if unit.strip("()[]{} -") else "" for unit in units]
    return Layout(names, units, data_rows, list(range(first, last + 1)))


def _remove_indentation(grid: CellGrid) -> None:
    """Shift a header left where leading delimiters make it wider than the data rows."""
    width = statistics.mode(filter(None, reversed(grid.field_counts)))
    for row, field_count in enumerate(grid.field_counts[: len(grid.columns[0])]):
        cells = grid.get_row(row) if field_count > width else [""]
        indent = next((index for index, cell in enumerate(cells) if cell), 0)
        if indent and count_filled(cells) == width:
            for column, cell in zip(grid.columns, cells[indent:] + [""] * indent, strict=True):
                column[row] = cell
            grid.field_counts[row] -= indent
        if field_count == width:
            break


def _is_empty_from(grid: CellGrid, rows: Ints, first_column: int) -> Bools:
    is_empty = np.ones(len(rows), bool)
    for column in grid.columns[first_column:]:
        if not is_empty.any():
            break
        is_empty[is_empty] = column[rows[is_empty]] == ""
    return is_empty


def _reject_ragged_rows(grid: CellGrid, rows: Ints, width: int, source_name: str) -> None:
    """Reject rows whose values may be under the wrong names."""
    if len(long_rows := rows[~_is_empty_from(grid, rows, width)]):
        raise InputError(
            f"Line {long_rows[0] + 1} of {source_name} has more than the table's {width} values. "
            f"Quote a value that contains the delimiter {grid.delimiter!r}, and name all columns."
        )
    if grid.delimiter == " " and (is_short := _is_empty_from(grid, rows[:-1], width - 1)).any():
        raise InputError(
            f"Line {rows[is_short.argmax()] + 1} of {source_name} has fewer than {width} values, "
            "and spaces do not show which is missing. Write NaN for it, or use commas."
        )
