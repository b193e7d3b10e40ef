"""A file's quantities by item and period, and the meaning of its gaps and closed periods."""

from calendar import day_name
from dataclasses import dataclass, replace

import numpy as np

from plants.arrays import Bools, Floats, Ints
from plants.errors import InputError
from qcontrol.readers.sales.periods import Calendar, get_weekdays
from qcontrol.readers.sales.records import Records
from qcontrol.readers.sales.returns import Cancellations
from qcontrol.readers.tables.column import Dates

MAX_PERIODS = 20_000
MAX_CELLS = 40_000_000  # items times periods


@dataclass(frozen=True)
class SalesMatrix:
    """What the file states, before any inference, so that a back-test can truncate it.

    Attributes
    ----------
    first_period : int
        The calendar's number for the first column.
    gaps : {"zero", "missing"} or None
        The option's value.
    quantities : ndarray, shape (items, periods)
        NaN where there is none. Cancelled sales are not included.
    is_listed, is_stockout : ndarray of bool, shape (items, periods)
        The file has a row or a cell; it marks a stockout.
    is_marked_closed : ndarray of bool, shape (periods,)
    zero_counts, sum_counts : ndarray, shape (periods,)
        The number of zeros that the file writes, and of items that have several rows.
    """

    calendar: Calendar
    first_period: int
    is_wide: bool
    gaps: str | None
    quantities: Floats
    is_listed: Bools
    is_stockout: Bools
    is_marked_closed: Bools
    zero_counts: Ints
    sum_counts: Ints
    cancellations: Cancellations

    @classmethod
    def from_records(
        cls, records: Records, cancellations: Cancellations, calendar: Calendar, gaps: str | None
    ) -> SalesMatrix:
        """Sum the records of each item and period. A negative quantity counts as no sale."""
        periods = calendar.get_period_numbers(records.times)
        first_period, period_count = int(periods.min()), int(np.ptp(periods)) + 1
        shape, size = (len(records.keys), period_count), len(records.keys) * period_count
        if period_count > MAX_PERIODS or size > MAX_CELLS:
            raise InputError(
                f"A history must have at most {MAX_PERIODS:,} periods and {MAX_CELLS:,} "
                f"item-periods; got {shape[0]:,} items and {period_count:,} {calendar.name}s."
            )
        periods -= first_period
        cells = records.item_indices * period_count + periods

        def sum_cells(weights: Floats | Bools | None) -> Floats:
            return np.asarray(np.bincount(cells, weights, size), np.float64).reshape(shape)

        def mark_cells(mask: Bools | None) -> Bools:
            is_marked = np.zeros(size, np.bool_)
            is_marked[cells[:0] if mask is None else cells[mask]] = True
            return is_marked.reshape(shape)

        sales = np.fmax(records.quantities, 0)
        sales[cancellations.record_indices] = 0
        quantities, row_counts = sum_cells(sales), sum_cells(None)
        quantities[~mark_cells(~np.isnan(records.quantities))] = np.nan
        is_closed = mark_cells(records.is_closed) & ~(quantities > 0)
        quantities[is_closed] = np.nan
        is_listed = row_counts > 0
        return cls(
            calendar,
            first_period,
            records.is_wide,
            gaps,
            quantities,
            is_listed,
            is_stockout=mark_cells(records.is_stockout),
            is_marked_closed=np.asarray(
                is_closed.any(axis=0) & (is_closed == is_listed).all(axis=0)
            ),
            zero_counts=np.bincount(periods[records.quantities == 0], minlength=period_count),
            sum_counts=np.count_nonzero(row_counts > 1, axis=0),
            cancellations=cancellations,
        )

    @property
    def dates(self) -> Dates:
        """The first day of each period."""
        return self.calendar.get_start_dates(self.first_period + np.arange(len(self.zero_counts)))

    def get_column_indices(self, times: Dates) -> Ints:
        """Return the column that contains each time, which may be out of range."""
        return self.calendar.get_period_numbers(times) - self.first_period

    def truncate_periods(self, count: int) -> SalesMatrix:
        """Return the matrix as it was after its first `count` periods."""
        quantities, sales = self.quantities[:, :count].copy(), self.cancellations
        columns = self.get_column_indices(sales.sale_times)
        is_valid = (columns < count) & (self.get_column_indices(sales.reversal_times) >= count)
        cells = sales.item_indices[is_valid], columns[is_valid]
        np.add.at(quantities, cells, sales.quantities[is_valid])
        return replace(
            self,
            quantities=quantities,
            is_listed=self.is_listed[:, :count],
            is_stockout=self.is_stockout[:, :count],
            is_marked_closed=self.is_marked_closed[:count],
            zero_counts=self.zero_counts[:count],
            sum_counts=self.sum_counts[:count],
        )

    def infer_sales(self, notes: list[str], *, strict: bool) -> tuple[Floats, Bools]:
        """Return the sales, with NaN where they are unknown, and a mask of the closed periods.

        Ambiguous gaps raise `InputError` if `strict`, and are missing otherwise.
        """
        has_quantity = ~np.isnan(self.quantities)
        is_launched = np.logical_or.accumulate(has_quantity, axis=1)
        is_gap = is_launched & ~has_quantity & (self.is_listed == self.is_wide)
        sales = np.where(is_gap, 0.0, self.quantities)
        is_regular = self._find_closed_weekdays(sales, notes)
        is_gap &= ~(is_regular | self.is_marked_closed)
        if is_gap.any():
            if (self.gaps or self._infer_gap_meaning(is_gap, has_quantity, strict)) == "zero":
                notes.append(
                    f"{is_gap.sum():,} item-periods after an item's first row have no quantity, "
                    'and count as zero. `gaps="missing"` excludes them.'
                )
            else:
                sales[is_gap] = np.nan
        is_closed = self._find_closed_periods(sales, is_regular)
        if count := np.count_nonzero(is_closed & ~is_regular):
            notes.append(f"Excluded {count:,} closed {self.calendar.name}s, which have no sales.")
        if count := np.count_nonzero(is_launched & np.isnan(sales) & ~is_closed):
            notes.append(f"{count:,} item-periods have no quantity, and are missing, not zero.")
        sales[:, is_closed] = np.nan
        return sales, is_closed

    def _infer_gap_meaning(self, is_gap: Bools, has_quantity: Bools, strict: bool) -> str:
        """Return "zero" or "missing". A margin separates them, so no one value changes it."""
        is_active = np.logical_or.accumulate(has_quantity[:, ::-1], axis=1)[:, ::-1]
        gap_count = np.count_nonzero(is_gap & is_active)
        zero_count, cell_count = self.zero_counts.sum(), gap_count + np.count_nonzero(has_quantity)
        writes_zeros = zero_count >= max(4, gap_count / 4)
        omits_zeros = zero_count <= max(2, gap_count / 10)
        is_sparse, is_dense = gap_count >= 0.2 * cell_count, gap_count <= 0.15 * cell_count
        if self.is_wide:  # a pivot table leaves its zeros blank
            is_zero, is_missing = omits_zeros and is_sparse, writes_zeros or is_dense
        else:
            sum_fraction = self.sum_counts.sum() / cell_count
            is_zero = omits_zeros or is_sparse or sum_fraction >= 0.1
            is_missing = writes_zeros and is_dense and sum_fraction <= 0.05
        if strict and not (is_zero or is_missing):
            raise InputError(
                f"The history has {is_gap.sum():,} item-periods with no quantity and "
                f"{zero_count:,} written zeros, so a gap is ambiguous. "
                'Pass `gaps="zero"` if nothing was sold or '
                '`gaps="missing"` if nothing was recorded.'
            )
        return "zero" if is_zero else "missing"

    def _find_closed_weekdays(self, sales: Floats, notes: list[str]) -> Bools:
        """Return a mask of the days without sales, on the weekdays that almost never sell."""
        is_idle = np.asarray(~(sales > 0).any(axis=0))
        weekdays, week_count = get_weekdays(self.dates), len(is_idle) // 7
        sale_counts = np.bincount(weekdays[~is_idle], minlength=7)
        # One misdated row does not open a weekday.
        closed = np.flatnonzero(sale_counts <= (week_count >= 6 and sale_counts.max() > 5))
        is_candidate = np.isin(weekdays, closed)
        if self.calendar.period != "day" or not 0 < len(closed) <= 3 <= week_count:
            return np.zeros_like(is_idle)
        exponent = (week_count - 4 * sale_counts[closed].max()) * len(closed)
        if is_idle[~is_candidate].mean() ** exponent >= 1e-3:  # chance explains it
            return np.zeros_like(is_idle)
        names = " and ".join(f"{day_name[weekday]}s" for weekday in closed.tolist())
        notes.append(f"{names} have no sales, and are interpreted as closed.")
        return is_candidate & is_idle

    def _find_closed_periods(self, sales: Floats, is_regular: Bools) -> Bools:
        """Add the periods that are marked as closed, or in which no sale is improbable."""
        has_sale = sales > 0
        is_idle = np.asarray(~has_sale.any(axis=0))
        is_closed = is_regular | self.is_marked_closed
        is_observed = ~np.isnan(sales) & ~self.is_stockout & ~is_closed
        if is_idle.any() and is_observed.any(axis=1).sum() >= 3:
            zero_rates = 1 - (has_sale & is_observed).sum(axis=1) / (is_observed.sum(axis=1) + 1)
            expected_counts = np.exp(np.log(zero_rates) @ is_observed) * len(is_idle)
            is_closed |= is_idle & (expected_counts < 0.1 * np.count_nonzero(is_idle & ~is_closed))
        return is_closed
