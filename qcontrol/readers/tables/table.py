"""The one table reader for logs, histories, stock files and transitions."""

import os
import re
import statistics
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from plants.arrays import Ints
from plants.errors import InputError, format_parameter
from qcontrol.readers.options import ColumnKey, TableSource
from qcontrol.readers.tables.cells import LIMITS, escape_controls, format_cell, require_within_limit
from qcontrol.readers.tables.column import Column, Dates, SourceInfo, convert_to_dates
from qcontrol.readers.tables.dates import is_dotted_clock, parse_numeric_dates, parse_timestamps
from qcontrol.readers.tables.layout import find_layout
from qcontrol.readers.tables.numbers import find_decimal_marks, match_number, parse_floats
from qcontrol.readers.tables.text_file import read_text_cells
from qcontrol.readers.tables.units import normalize_name, split_unit
from qcontrol.reporting.text import format_list
lazy from qcontrol.readers.tables.workbook import read_workbook_cells

_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_DOTTED_MONTH = re.compile(r"\d\d?\.(19|20)\d\d|(19|20)\d\d\.\d\d")  # not a decimal point


@dataclass(frozen=True)
class Table:
    """Columns in the source's order. Without a header, they are named "1", "2", ..."""

    columns: tuple[Column, ...]
    has_header: bool
    _source: SourceInfo = field(repr=False)

    def __len__(self) -> int:
        return self.columns[0].row_count

    @property
    def names(self) -> list[str]:
        """The name of each column."""
        return [column.name for column in self.columns]

    @property
    def name(self) -> str:
        """The source's name, for messages."""
        return self._source.name

    @property
    def path(self) -> Path | None:
        """The file that was read, if any."""
        return self._source.path

    @property
    def notes(self) -> list[str]:
        """What was assumed or dropped. Parsing a column appends to it."""
        return self._source.notes

    def get_column(self, key: ColumnKey, option: str = "") -> Column:
        """Return a column by name or by position from 1. An error names `option`.

        Case, spacing and the unit may differ. A string is tried as a name first.
        """
        matches = self._match_name(key) if isinstance(key, str) else []
        if not matches and str(key).strip().isdecimal() and 1 <= int(key) <= len(self.columns):
            matches = [self.columns[int(key) - 1]]
        if len(matches) == 1:
            return matches[0]
        purpose = f" for {format_parameter(option)}" if option else ""
        if matches:
            raise InputError(
                f"{self.name} has {len(matches)} columns named {key!r}. Pass the position"
                f"{purpose}: {' or '.join(str(column.position) for column in matches)}."
            )
        raise InputError(
            f"{self.name} has no column {key!r}{purpose}. Its columns are {self.format_names()}."
        )

    def find_column(self, *names: str) -> Column | None:
        """Return the column that has the first of `names` to be present, or None."""
        return next((self.get_column(name) for name in names if self._match_name(name)), None)

    def format_names(self) -> str:
        """List the column names for a message."""
        return format_list([repr(name[:40]) for name in self.names], limit=12)

    def parse_header_dates(self, order: str | None = None) -> Dates:
        """Parse each column's name as a date, with NaT where it is none."""
        label = f"the header of {self.name}"
        seconds = parse_timestamps(self.names, order, label, self.notes).local
        if self.has_header and np.isnan(seconds).all():
            values = parse_floats(np.array(self.names, object))
            steps = np.diff(values[np.isfinite(values)])
            if len(steps) > 1 and (steps > 0).all():  # item codes can resemble dates too
                seconds = parse_numeric_dates(values, label, self.notes)
        if self.has_header and np.isnan(seconds).all():  # as in "Sales Jan-24"
            parts = [re.split(r"[ _:-]+", name, maxsplit=1) for name in self.names]
            prefix = statistics.mode(words[0] for words in parts)
            suffixes = [words[-1] if words[0] == prefix else "" for words in parts]
            seconds = parse_timestamps(suffixes, order, label, self.notes).local
        return convert_to_dates(seconds)

    def _match_name(self, key: str) -> list[Column]:
        normalized = normalize_name(key) or None
        return (
            [column for column in self.columns if column.name == key]
            or [column for column in self.columns if normalize_name(column.name) == normalized]
            or [
                column
                for column in self.columns
                if normalize_name(split_unit(column.name)[0]) == normalized
            ]
        )


def read_table(source: TableSource, encoding: str | None = None) -> Table:
    """Read delimited text, a workbook, a DataFrame, a mapping of columns or a 2-D array.

    A DataFrame's index is the first column, unless it is unnamed row numbers.
    """
    if isinstance(source, str | os.PathLike):
        return parse_table(read_file(Path(source)), Path(source), encoding)
    try:
        frame = pd.DataFrame(dict(source) if isinstance(source, Mapping) else source)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"Expected a path, a DataFrame, a 2-D array or columns of one length: {error}."
        ) from None
    return _convert_frame(frame)


def read_file(path: Path) -> bytes:
    """Return the content of a file or a pipe that is within the size limit."""
    name = escape_controls(path.name)
    try:
        require_within_limit(path.stat().st_size, "bytes", name)
        with path.open("rb") as stream:
            raw = stream.read(LIMITS["bytes"] + 1)
    except OSError as error:
        raise InputError(f"Cannot read {escape_controls(str(path))}: {error.strerror}.") from None
    require_within_limit(len(raw), "bytes", name)
    return raw


def parse_table(raw: bytes, path: Path, encoding: str | None) -> Table:
    """Parse the content of a text file or a workbook."""
    source = SourceInfo(escape_controls(path.name), path)
    if raw.startswith(_WORKBOOK_SIGNATURES):
        grid = read_workbook_cells(raw, source.name, source.notes)
    else:
        grid = read_text_cells(raw, source.name, encoding, source.notes)
    del raw  # lowers the peak memory
    layout = find_layout(grid, source.name, source.notes)
    sample_rows = layout.rows[:: max(1, len(layout.rows) // 100)]
    samples = [column[sample_rows] for column in grid.columns[:30]]
    samples = [cells for cells in samples if not all(map(_DOTTED_MONTH.fullmatch, cells))]
    marks = find_decimal_marks(match_number(cell) for cells in samples for cell in cells)
    source.delimiter, source.is_mark_proven = grid.delimiter, len(marks) == 1
    default_mark = "." if grid.delimiter in ("", ",") else ""
    source.decimal_mark = next(iter(marks)) if source.is_mark_proven else default_mark
    columns, line_numbers = [], layout.rows + 1
    for position, index in enumerate(layout.columns, start=1):
        name = layout.names[index] if layout.names else ""
        cells, grid.columns[index] = grid.columns[index][layout.rows], np.empty(0, object)
        columns.append(
            _build_column(name, position, layout.units[index], cells, source, line_numbers)
        )
    return Table(tuple(columns), layout.names is not None, source)


def _convert_frame(frame: pd.DataFrame) -> Table:
    source = SourceInfo("the table")
    if frame.empty:
        raise InputError("The table has no rows of data.")
    require_within_limit(len(frame), "rows", "The table")
    require_within_limit(frame.shape[1], "columns", "The table")
    has_header = not frame.columns.equals(pd.RangeIndex(frame.shape[1]))
    items: list[tuple[Any, Any]] = [
        (name if has_header else "", cells) for name, cells in frame.items()
    ]
    if any(name is not None for name in frame.index.names) or frame.index.dtype.kind not in "iu":
        levels = map(frame.index.get_level_values, range(frame.index.nlevels))
        items[:0] = [(level.name or "index", level.to_series()) for level in levels]
    columns, row_numbers = [], np.arange(1, len(frame) + 1)
    for position, (name, series) in enumerate(items, start=1):
        if isinstance(series.dtype, pd.PeriodDtype):
            series = series.dt.to_timestamp()
        # As objects, zoned times keep their UTC offsets.
        cells = (series if isinstance(series.dtype, np.dtype) else series.astype(object)).to_numpy()
        columns.append(_build_column(format_cell(name), position, "", cells, source, row_numbers))
    return Table(tuple(columns), has_header, source)


def _build_column(
    name: str, position: int, unit: str, cells: NDArray[Any], source: SourceInfo, numbers: Ints
) -> Column:
    name = escape_controls(" ".join(unicodedata.normalize("NFC", name).split())) or str(position)
    if cells.dtype == object and is_dotted_clock(cells[:100]):
        cells = np.array([str(cell).replace(".", ":", 2) for cell in cells], object)
    unit = escape_controls(unit) or split_unit(name)[1]
    return Column(name, position, unit, cells, source, numbers)
