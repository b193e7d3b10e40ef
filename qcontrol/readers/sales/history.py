"""A sales history as one row for each item and one column for each period."""

import datetime
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from plants.arrays import Bools, Floats
from plants.errors import InputError
from qcontrol.readers.options import SalesReadOptions, TableSource
from qcontrol.readers.sales import cleaning, frequency
from qcontrol.readers.sales.duplicates import resolve_duplicates
from qcontrol.readers.sales.matrix import SalesMatrix
from qcontrol.readers.sales.names import ItemKey
from qcontrol.readers.sales.periods import Calendar, Period, get_weekdays
from qcontrol.readers.sales.records import read_records
from qcontrol.readers.sales.returns import find_returns
from qcontrol.readers.sales.stockouts import read_stockouts
from qcontrol.readers.tables.column import Dates
from qcontrol.readers.tables.table import read_table

_CHOICES = {
    "period": ("day", "week", "month"),
    "repeated_rows": ("drop", "sum"),
    "gaps": ("zero", "missing"),
}


@dataclass(frozen=True)
class SalesHistory:
    """The sales of each item in each period.

    Attributes
    ----------
    dates : ndarray, shape (periods,)
        The first day of each period.
    sales : ndarray, shape (items, periods)
        NaN where unknown: missing, closed, or before an item's first row.
    is_stockout : ndarray of bool, shape (items, periods)
        Demand was censored, so it was at least the sales.
    is_closed : ndarray of bool, shape (periods,)
    returned_quantities : ndarray, shape (items,)
        Units returned or written off, which are not subtracted from demand.
    matrix : SalesMatrix
        What the file states, in its own periods.
    as_of : numpy.datetime64 or None
        The day before which every period ended. None if the file has no calendar dates.
    unit : str
        The unit of the sales, such as "kg" or "cases", if the file states it.
    item_units : dict
        The same by normalized key, from a column of units.
    """

    key_names: tuple[str, ...]
    keys: list[ItemKey]
    calendar: Calendar
    dates: Dates
    sales: Floats = field(repr=False)
    is_stockout: Bools = field(repr=False)
    is_closed: Bools = field(repr=False)
    returned_quantities: Floats = field(repr=False)
    notes: list[str]
    paths: list[Path]
    matrix: SalesMatrix = field(repr=False)
    as_of: np.datetime64 | None = None
    unit: str = ""
    item_units: dict[ItemKey, str] = field(default_factory=dict, repr=False)

    @property
    def period(self) -> Period:
        """Day, week or month; or "period" if they are numbered, or several weeks or months."""
        return self.calendar.name

    @property
    def labels(self) -> list[str]:
        """Each item's key as one string."""
        return [" / ".join(key) for key in self.keys]

    @property
    def order_date(self) -> np.datetime64 | None:
        """The date that the orders are for: the first day after the history, if it has dates."""
        return None if self.as_of is None else _get_end_date(self.calendar, self.dates)[0]

    def truncate_periods(self, periods: int) -> SalesHistory:
        """Return the history as it was after its first `periods` periods.

        Gaps, closed periods and cancellations are inferred again, from those periods alone.
        """
        dates, is_aggregated = self.dates[:periods], self.calendar != self.matrix.calendar
        if is_aggregated:
            periods = int(self.matrix.get_column_indices(_get_end_date(self.calendar, dates))[0])
        matrix = self.matrix.truncate_periods(periods)
        sales, is_closed = matrix.infer_sales([], strict=False)
        history = replace(self, dates=dates, sales=sales, matrix=matrix)
        history = replace(history, is_stockout=matrix.is_stockout, is_closed=is_closed)
        return _aggregate_days(history) if is_aggregated else history


def read_history(source: TableSource, options: SalesReadOptions) -> SalesHistory:
    """Read sales in a long, wide or transaction layout."""
    for option, choices in _CHOICES.items():
        if (value := getattr(options, option)) not in (None, *choices):
            raise InputError(f"`{option}` must be {' or '.join(choices)}; got {value!r}.")
    as_of = _parse_as_of(options.as_of)
    table = read_table(source, options.encoding)
    records = read_records(table, options)
    notes, name, paths = table.notes, table.name, [table.path]
    del table  # its text is most of the memory
    records = cleaning.drop_unlabeled(records, name, notes)
    records = cleaning.merge_spellings(cleaning.drop_subtotals(records, name, notes), notes)
    if options.as_of is None:
        frequency.reject_outlying_dates(records)
    calendar = frequency.infer_calendar(records, options.period)
    if records.has_year:
        records = frequency.drop_incomplete_periods(records, calendar, as_of, notes)
    if options.as_of is not None:
        frequency.reject_outlying_dates(records)
    records = resolve_duplicates(records, calendar, options.repeated_rows, name, notes)
    records = cleaning.difference_running_totals(records, options.cumulative, name)
    cancellations, returned_quantities = find_returns(records, name, notes)
    matrix = SalesMatrix.from_records(records, cancellations, calendar, options.gaps)
    if options.in_stock is not None:
        flags = read_table(options.in_stock, options.encoding)
        is_stockout = matrix.is_stockout | read_stockouts(flags, records, matrix, options)
        matrix = replace(matrix, is_stockout=is_stockout)
        notes += flags.notes
        paths.append(flags.path)
    is_checked = options.period in (None, calendar.name) and not matrix.is_stockout[:, -1].any()
    if records.has_year and options.as_of is None and is_checked:
        frequency.reject_partial_last_period(records, calendar, name)
    if matrix.sum_counts.any():
        notes.append(f"Summed the rows of {name} that share an item and a {calendar.name}.")
    sales, is_closed = matrix.infer_sales(notes, strict=True)
    if count := matrix.is_stockout.sum():
        notes.append(
            f"{count:,} item-{calendar.name}s had a stockout: demand was at least the sales."
        )
    history = SalesHistory(
        *(records.key_names, records.keys, calendar, matrix.dates, sales, matrix.is_stockout),
        *(is_closed, returned_quantities, notes, list(filter(None, paths)), matrix),
        *(as_of if records.has_year else None, records.unit, records.item_units),
    )
    if records.is_dated and options.period is None:
        notes.append(f"A period is {calendar.length}: lead times and costs are per period.")
    elif records.is_dated and options.period != calendar.name:
        if calendar.period != "day":
            raise InputError(
                f"`period` must be omitted, since a period of {name} is {calendar.length}; got "
                f"{options.period!r}."
            )
        calendar = Calendar("week" if options.period == "week" else "month")
        dates = _select_whole_periods(history, calendar)
        history = _aggregate_days(replace(history, calendar=calendar, dates=dates))
    if history.order_date is not None:
        note = f"The orders are for {history.order_date}, the first day after the history."
        if np.diff(calendar.get_period_numbers(np.array([history.order_date, as_of])))[0] > 0:
            note += f" That is before {as_of} (`as_of`): sales since then are unknown."
        notes.append(note)
    return history


def _parse_as_of(value: str | datetime.date | None) -> np.datetime64:
    try:
        moment = datetime.datetime.fromisoformat(str(value or datetime.date.today()))
    except ValueError:
        raise InputError(f"`as_of` must be a date such as 2024-01-31; got {value!r}.") from None
    return np.datetime64(moment.date())


def _get_end_date(calendar: Calendar, dates: Dates) -> Dates:
    """Return the day after the period that starts on the last of `dates`, as an array of one."""
    return calendar.get_start_dates(replace(calendar, offset=0).get_period_numbers(dates[-1:]) + 1)


def _select_whole_periods(history: SalesHistory, calendar: Calendar) -> Dates:
    """Return the weeks or months of a daily history, without a partial one at either end."""
    numbers = np.unique(calendar.get_period_numbers(history.dates))
    weekdays = get_weekdays(history.dates)
    closed_weekdays = np.setdiff1d(weekdays, weekdays[~history.is_closed])
    starts, ends = calendar.get_start_dates(numbers), calendar.get_start_dates(numbers + 1)
    days_before = np.arange(starts[0], history.dates[0])
    days_after = np.arange(history.dates[-1] + np.timedelta64(1, "D"), ends[-1])
    is_whole = np.ones(len(numbers), dtype=np.bool_)
    for index, days in ((0, days_before), (-1, days_after)):
        if is_whole[index] and not np.isin(get_weekdays(days), closed_weekdays).all():
            is_whole[index] = False
            history.notes.append(f"Excluded the partial {calendar.period} from {starts[index]}.")
    if not is_whole.any():
        raise InputError(f"The history has no whole {calendar.period}. Pass a shorter `period`.")
    return starts[is_whole]


def _aggregate_days(history: SalesHistory) -> SalesHistory:
    """Sum daily arrays into the weeks or months of `history.dates`."""
    get_numbers = history.calendar.get_period_numbers
    numbers, starts = np.unique(get_numbers(history.matrix.dates), return_index=True)
    is_whole = np.isin(numbers, get_numbers(history.dates))

    def sum_days(values: Floats | Bools) -> Floats:
        return np.asarray(np.add.reduceat(values, starts, axis=-1, dtype=np.float64)[..., is_whole])

    open_counts, totals = sum_days(~history.is_closed), sum_days(np.nan_to_num(history.sales))
    is_missing = np.isnan(history.sales) & ~history.is_closed
    # Days before a launch are unknown too, but scaling up a first sale would inflate it.
    is_launched = np.logical_or.accumulate(~np.isnan(history.sales), axis=1)
    gap_counts = sum_days(is_missing & is_launched)
    sales = np.where(
        (sum_days(is_missing) < open_counts) & (gap_counts <= open_counts / 2),
        totals * open_counts / np.maximum(open_counts - gap_counts, 1),
        np.nan,
    )
    is_stockout = sum_days(history.is_stockout & ~history.is_closed) > 0
    return replace(history, sales=sales, is_stockout=is_stockout, is_closed=open_counts == 0)
