"""Structural tests on the rows and columns of a table that has a time for each row."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from plants.arrays import Bools, Floats, Ints
from qcontrol.readers.sales.names import combine_codes
from qcontrol.readers.sales.periods import has_time_of_day
from qcontrol.readers.sales.time_axis import TimeAxis
from qcontrol.readers.tables.column import Column
from qcontrol.readers.tables.numbers import CURRENCY, parse_floats

MIN_EVIDENCE_ROWS = 10  # fewer rows show any pattern by chance
_MAX_SEARCH_ROWS = 100_000


class KeyStatistics(NamedTuple):
    """How a candidate item key partitions the rows.

    Attributes
    ----------
    item_count : int
    collision_count : int
        The rows whose item and day are those of an earlier row.
    density : float
        The fraction of the table's days, between each item's first and last, that have a row.
        It is 0 if the items average fewer than 3 days, as receipt numbers do.
    """

    item_count: int
    collision_count: int
    density: float


class RowStructure:
    """The rows of a table that are selected, have a date and are not duplicates.

    Attributes
    ----------
    is_aggregated : bool
        False if times of day, or many identical rows, show that the rows are transactions.
    """

    def __init__(self, axis: TimeAxis, is_selected: Bools, row_codes: Ints | None) -> None:
        is_used = is_selected & ~np.isnat(axis.times)
        selected_count = np.count_nonzero(is_used)
        if row_codes is not None:
            is_used &= ~pd.Index(row_codes).duplicated()
        self.rows = np.flatnonzero(is_used)
        self.is_dated, self.times = axis.is_dated, axis.times[self.rows]
        day_numbers = self.times.astype("datetime64[D]").astype(np.int64)
        self.day_indices, self.days = pd.factorize(day_numbers, sort=True)
        self.has_unique_days = len(self.days) == len(self.rows)
        is_doubled = 2 * len(self.rows) == selected_count
        self.has_many_duplicates = len(self.rows) < 0.8 * selected_count and not is_doubled
        self.is_aggregated = not (self.has_many_duplicates or has_time_of_day(self.times))
        self._statistics: dict[frozenset[Column], KeyStatistics] = {}

    def get_codes(self, columns: Sequence[Column]) -> Ints:
        """Return an index for each row's combination of values in `columns`."""
        if not columns:
            return np.zeros(len(self.rows), np.int64)
        codes = combine_codes(column.factorize()[0] for column in columns)
        return pd.factorize(codes[self.rows])[0]

    def count_values(self, *columns: Column) -> int:
        """Return the number of distinct combinations of values in `columns`."""
        return int(self.get_codes(columns).max()) + 1

    def get_numbers(self, column: Column) -> Floats:
        """Return a column's values, with NaN for text. This adds no note to the table."""
        return column.parse_numbers_and_units()[0][self.rows]

    def list_receipt_fields(self, columns: Sequence[Column]) -> tuple[set[Column], set[Column]]:
        """Return those of `columns` that a receipt determines, and those that number its lines.

        A receipt's identifier is one of `columns` whose values repeat, but only within a day.
        """
        codes = {column: self.get_codes([column]) for column in columns}
        fields, line_numbers = set[Column](), set[Column]()
        for receipts in codes.values():
            is_repeated = len(self.days) <= receipts.max() < len(receipts) - MIN_EVIDENCE_ROWS
            if is_repeated and is_determined(self.day_indices, receipts):
                lines = np.asarray(pd.Series(receipts).groupby(receipts).cumcount(), np.int64)
                fields |= {column for column in columns if is_determined(codes[column], receipts)}
                line_numbers |= {
                    column for column in columns if is_determined(codes[column], lines)
                }
        return fields, line_numbers - fields

    def measure_key(self, columns: Sequence[Column]) -> KeyStatistics:
        """Return the statistics of `columns` as the item key."""
        if (key := frozenset(columns)) not in self._statistics:
            self._statistics[key] = _measure_codes(self.get_codes(columns), self.day_indices)
        return self._statistics[key]

    def is_panel(self, key: Sequence[Column], min_density: float = 0.5) -> bool:
        """Return whether `key` gives one row for each item and period, in most periods."""
        _, collision_count, density = self.measure_key(key)
        is_unique = collision_count <= min(5, len(self.rows) // 30)  # apart from stray rows
        return self.is_aggregated and is_unique and density >= min_density

    def find_key_extensions(
        self, key: list[Column], candidates: list[Column]
    ) -> list[list[Column]]:
        """Return the smallest sets of `candidates` that extend `key` to nearly that of a panel.

        They are sorted by item count. A large table is sampled by its last days.
        """
        if self.has_many_duplicates:
            return []
        row_counts = np.bincount(self.day_indices).cumsum()
        first_day = int(np.searchsorted(row_counts, len(self.rows) - _MAX_SEARCH_ROWS))
        is_sampled = self.day_indices >= min(first_day, len(self.days) - 6)
        days, key_codes = self.day_indices[is_sampled], self.get_codes(key)[is_sampled]
        codes = {column: self.get_codes([column])[is_sampled] for column in candidates}
        tolerance = _measure_codes(pd.factorize(key_codes)[0], days).collision_count // 20
        for size in (1, 2, 3):
            item_counts, viable = {}, set[Column]()
            for columns in itertools.islice(itertools.combinations(candidates, size), 200):
                combined = combine_codes([key_codes, *(codes[column] for column in columns)])
                statistics = _measure_codes(pd.factorize(combined)[0], days)
                if statistics.density >= 0.3:
                    viable.update(columns)
                    if statistics.collision_count <= tolerance:
                        item_counts[columns] = statistics.item_count
            if item_counts:
                return list(map(list, sorted(item_counts, key=item_counts.__getitem__)))
            candidates = [column for column in candidates if column in viable]
        return []


def is_determined(codes: Ints, by: Ints) -> bool:
    """Return whether rows that agree in `by` always agree in `codes`."""
    return len(pd.unique(combine_codes([by, codes]))) == len(pd.unique(by))


def _measure_codes(item_indices: Ints, day_indices: Ints) -> KeyStatistics:
    item_count, day_count = int(item_indices.max()) + 1, int(day_indices.max()) + 1
    cells = np.sort(item_indices * day_count + day_indices)
    cell_count = 1 + int(np.count_nonzero(np.diff(cells)))
    bounds = np.searchsorted(cells, np.arange(item_count + 1) * day_count)
    span = int(np.sum(cells[bounds[1:] - 1] - cells[bounds[:-1]] + 1))
    is_recurring = cell_count >= min(3, day_count) * item_count
    return KeyStatistics(item_count, len(cells) - cell_count, is_recurring * cell_count / span)


def is_serial_number(values: Floats) -> bool:
    """Return whether values change often and in one direction, as receipt numbers do."""
    steps = np.diff(values[~np.isnan(values)])
    minority, majority = sorted((int(np.sum(steps < 0)), int(np.sum(steps > 0))))
    return bool(majority >= max(MIN_EVIDENCE_ROWS, len(steps) / 10, 50 * minority))


def is_numeric(column: Column) -> bool:
    """Return whether a column holds numbers, even among many cells such as "not stocked"."""
    if column.kind != "text":
        return column.kind == "number"
    labels = column.factorize()[1]
    return bool(np.isnan(parse_floats(labels)).sum() <= min(3, len(labels) - 3))


def is_money(column: Column) -> bool:
    """Return whether a column's unit or cells name a currency. "Gift card $25" does not."""
    suffix = re.split("[ _]", column.name)[-1]
    return bool(CURRENCY.search(column.unit) or CURRENCY.fullmatch(suffix)) or column.has_currency
