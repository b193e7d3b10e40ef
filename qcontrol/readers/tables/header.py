"""Find the header and the units row below any titles and export metadata."""

import itertools
import re
import statistics
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from qcontrol.readers.tables.cells import HEAD_ROW_COUNT, CellGrid, classify_cell
from qcontrol.readers.tables.numbers import find_decimal_marks, match_number
from qcontrol.readers.tables.units import is_unit, normalize_name

SAMPLE_COLUMN_COUNT = 30
MAX_FOOTER_ROWS = 10
FOOTER_TEXT = re.compile(
    r"```|:|^\W+$|^end\b|\b(exported|generated|printed|page|records|rows)\b", re.IGNORECASE
)
_KEY_NAME = re.compile(
    r"date|datum|day|week|month|year|period|time(stamp)?|(item|sku|product|article)(code|id|no)?"
)


@dataclass(frozen=True)
class HeadSample:
    """The first non-empty rows of a file, by index, and the types of its columns.

    `column_kinds` covers the columns that do not hold text, and `text_columns` the others.
    `date_columns` includes dates such as 20240131. `margin` counts the empty columns on the left.
    """

    texts: dict[int, list[str]]
    kinds: dict[int, list[str]]
    column_kinds: dict[int, str]
    text_columns: list[int]
    date_columns: list[int]
    margin: int

    @cached_property
    def decimal_mark(self) -> str:
        """The first decimal mark that a number proves, or the point."""
        matches = (match_number(cell) for cells in self.texts.values() for cell in cells)
        return next(iter(find_decimal_marks(matches)), ".")

    @classmethod
    def from_grid(cls, grid: CellGrid) -> Self | None:
        """Sample `grid`, or return None if it is empty."""
        rows = range(min(HEAD_ROW_COUNT, len(grid.columns[0])))
        texts = {row: cells for row in rows if any(cells := grid.get_row(row, SAMPLE_COLUMN_COUNT))}
        if not texts:
            return None
        kinds = {row: list(map(classify_cell, cells)) for row, cells in texts.items()}
        # A footer after an empty row would outvote the data of a short table.
        for above, row in reversed(list(itertools.pairwise(texts))[-MAX_FOOTER_ROWS:]):
            label = next(filter(None, texts[row]))
            if classify_cell(label) != "text" or (
                "number" in kinds[row] and not FOOTER_TEXT.search(label)
            ):
                break
            if row > above + 1 and any("number" in kinds[i] for i in list(texts)[1:] if i < row):
                texts = {index: cells for index, cells in texts.items() if index < row}
        body = list(texts)[len(texts) // 2 :]  # titles come first
        column_kinds, text_columns = {}, []
        for column, cell_kinds in enumerate(zip(*(kinds[row] for row in body), strict=True)):
            counts = Counter(kind for kind in cell_kinds if kind not in ("empty", "text"))
            if counts and counts.total() >= cell_kinds.count("text"):
                column_kinds[column] = counts.most_common(1)[0][0]
            elif cell_kinds.count("text") >= 0.6 * len(body):
                text_columns.append(column)
        date_columns = [
            column
            for column, kind in column_kinds.items()
            if kind == "date" or re.fullmatch(r"(19|20)\d\d[01]\d[0-3]\d", texts[body[0]][column])
        ]
        margin = min(_list_filled(texts[row])[0] for row in body)
        return cls(texts, kinds, column_kinds, text_columns, date_columns, margin)


def count_filled(cells: list[str]) -> int:
    """Count the non-empty cells."""
    return sum(map(bool, cells))


def find_header(head: HeadSample) -> tuple[int | None, int | None, int]:
    """Return the header row and the units row, if any, and the first data row."""
    texts, kinds, column_kinds = head.texts, head.kinds, head.column_kinds
    widths = {row: count_filled(cells) for row, cells in texts.items()}
    median_width = statistics.median(widths.values())
    full_rows = [row for row in texts if widths[row] > median_width / 2]
    if not column_kinds:
        return full_rows[0], None, full_rows[0] + 1

    def count_cells(row: int, *, matching: bool) -> int:
        pairs = ((kinds[row][column], kind) for column, kind in column_kinds.items())
        return sum((actual == kind) == matching for actual, kind in pairs if actual != "empty")

    data_rows: list[int] = []  # those since the last candidate for the header
    candidates: list[int] = []
    for row in texts:
        matches, mismatches = count_cells(row, matching=True), count_cells(row, matching=False)
        is_full = row in full_rows
        if is_full and not data_rows and _has_key_name([texts[row][i] for i in column_kinds]):
            candidates.append(row)  # the other names may be numbers, as in date,1001,1002
        elif is_full and matches > mismatches and widths[row] >= min(median_width, 3):
            data_rows.append(row)
            if len(data_rows) == 5:
                break
        elif mismatches > 3 * matches and (is_full or row - 1 in candidates):
            is_metadata = row - 1 not in texts or any(texts[i][0].endswith(":") for i in data_rows)
            is_repeat = any(texts[row] == texts[candidate] for candidate in candidates)
            is_narrower = bool(candidates) and widths[candidates[-1]] >= widths[row]
            if data_rows and (is_repeat or (is_narrower and not is_metadata)):
                break
            candidates.append(row)
            data_rows = []
    matching_rows = (row for row in full_rows if count_cells(row, matching=True))
    first = candidates[-1] if candidates else next(matching_rows, full_rows[0])
    if data_rows and first < data_rows[0] and _is_title(head, first, data_rows[0]):
        first, candidates = data_rows[0], []
    if not candidates:
        if _is_numeric_header(head, first):
            return first, None, first + 1
        return None, None, first + _is_array_header(texts[first], texts.get(first + 1, []))

    units_row = None
    cells = [cell for column in column_kinds if (cell := texts[first][column])]
    is_units = not count_cells(first, matching=True) and 2 * sum(map(is_unit, cells)) >= len(cells)
    if len(candidates) > 1 and cells and is_units:
        units_row = candidates.pop()
        if candidates[-1] < units_row - 1 or widths[candidates[-1]] < widths[units_row]:
            return units_row, None, units_row + 1  # names such as s, a, r under a title
    while len(candidates) > 1 and _is_placeholder_row(head, *candidates[-2:]):
        candidates.pop()
    header = max(reversed(candidates), key=lambda row: widths[row] >= median_width - 1)
    if units_row is None and header + 1 in texts and set("".join(texts[header + 1])) <= set("-="):
        units_row = header + 1
    return header, units_row, max(units_row or 0, candidates[-1]) + 1


def _list_filled(cells: list[str]) -> list[int]:
    return [column for column, cell in enumerate(cells) if cell]


def _has_key_name(cells: list[str]) -> bool:
    return any(_KEY_NAME.fullmatch(normalize_name(cell)) for cell in cells)


def _is_title(head: HeadSample, row: int, data_row: int) -> bool:
    """Return whether a candidate for the header is a title above a header of numbers."""
    kinds = [kind for kind in head.kinds[row] if kind != "empty"]
    keys, values = kinds[::2], kinds[1::2]
    is_key_value = set(keys) == {"text"} and "text" not in values and len(keys) == len(values)
    if is_key_value and len(values) > 1 and "date" in values:  # From, 05.02.2024, To, 30.04.2024
        return True
    if not _is_numeric_header(head, data_row):
        return False
    if is_key_value or _list_filled(head.texts[row])[-1] < _list_filled(head.texts[data_row])[-1]:
        return True
    # An item code may be text among numbers, but only a name is text among dates.
    names_dates = any(head.kinds[data_row][column] == "text" for column in head.date_columns)
    is_detached = data_row > row + 1 and not _has_key_name(head.texts[row])
    return is_detached and (names_dates or _has_key_name(head.texts[data_row]))


def _is_placeholder_row(head: HeadSample, above: int, row: int) -> bool:
    """Recognize text in place of the first values, such as a historian's "Bad"."""
    names, cells = head.texts[above], head.texts[row]
    if _has_key_name(cells) or (count_filled(names) == 2 and "date" in head.kinds[above]):
        return False  # a header under a title
    is_uniform = len({cells[column] for column in head.column_kinds}) == 1
    has_names = len(set(names) - {""}) >= count_filled(cells)
    return is_uniform and has_names and min(head.texts) == above == row - 1


def _is_array_header(cells: list[str], next_cells: list[str]) -> bool:
    """Recognize the ``0,1,2`` that pandas writes above an array of decimals."""
    names, values = list(filter(None, cells)), list(filter(None, next_cells))
    is_range = names == [str(column) for column in range(len(names))]
    return is_range and bool(values) and all("." in value for value in values)


def _is_numeric_header(head: HeadSample, row: int) -> bool:
    """Recognize a header such as ``date,1001,1002`` or ``item,1,2,3``."""
    cells, kinds = head.texts[row], head.kinds[row]
    key_columns = {head.margin, *head.date_columns} & head.column_kinds.keys()
    if any(kinds[column] == "text" for column in key_columns) or _has_key_name(
        [cells[head.margin]]
    ):
        return True
    numbers = [float(cell) for cell in cells if cell.isdecimal()]
    steps = np.diff(numbers)
    is_periodic = len(steps) >= 2 and (steps > 0).all() and np.median(steps) in (1, 7, 30, 31)
    is_complete = len(numbers) >= len(head.column_kinds)
    return kinds[head.margin] != "number" and is_complete and bool(is_periodic)
