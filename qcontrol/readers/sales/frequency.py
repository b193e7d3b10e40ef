"""Infer the length of a history's periods from its dates, and exclude incomplete periods."""

import re
from dataclasses import replace

import numpy as np

from plants.arrays import Ints
from plants.errors import InputError
from qcontrol.readers.sales.periods import PERIODS_PER_YEAR, Calendar, has_time_of_day
from qcontrol.readers.sales.records import Records
from qcontrol.readers.tables.column import Dates

_MIN_DATE_COUNT = 5  # fewer dates can be evenly spaced by chance
_DAILY_REMEDY = 'If each row is the sales of one day, pass `period="day"`.'
_END_DATE_NAME = re.compile(r"(?<![a-z])(week)?end(ing|ed|date)?(?![a-z])|^w/e\b")


def infer_calendar(records: Records, period: str | None) -> Calendar:
    """Return the periods that the quantities are totals of. `period` is the option's value."""
    if not records.is_dated:
        return Calendar("period")
    days = _count_days(records.times)[0]
    gaps = np.diff(days).astype(int)
    if not len(gaps):
        return Calendar("day")
    if 28 <= gaps.min() <= 31 and np.ptp(_get_days_of_month(days)) <= 3:
        return Calendar("month")
    is_weekly = gaps.min() == 7 and not (gaps % 7).any()
    if not is_weekly and (period == "day" or has_time_of_day(records.times)):
        return Calendar("day")
    calendar = Calendar("week", int(days[0].astype(int) % 7)) if is_weekly else None
    if calendar := calendar or _fit_months(days) or _fit_weeks(days):
        if calendar.period == "week" and _END_DATE_NAME.search(records.date_name.casefold()):
            calendar = replace(calendar, anchor=(calendar.anchor + 1) % 7, offset=-calendar.offset)
        return calendar if is_weekly else _fit_step(calendar, records, period)
    is_semimonthly = 12 <= gaps.min() <= gaps.max() <= 19 and len(set(_get_days_of_month(days))) < 6
    if is_semimonthly and len(days) > _MIN_DATE_COUNT and period is None:
        raise InputError(f'The dates are twice a month. Pass `period="month"`. {_DAILY_REMEDY}')
    return Calendar("day")


def _count_days(times: Dates) -> tuple[Dates, Ints]:
    """Return the distinct days and their frequencies. Counting is faster than sorting."""
    numbers = times.astype("datetime64[D]").view(np.int64)
    counts = np.bincount(numbers - numbers.min())
    return (np.flatnonzero(counts) + numbers.min()).astype("datetime64[D]"), counts[counts > 0]


def _get_days_of_month(days: Dates) -> Ints:
    return np.asarray(days - days.astype("datetime64[M]")).astype(np.int64)


def _get_modal_gap(numbers: Ints) -> tuple[int, float]:
    """Return the most frequent gap between periods, and its fraction of all gaps."""
    counts = np.bincount(np.diff(np.unique(numbers)).astype(np.int64), minlength=1)
    return int(counts.argmax()), float(counts.max() / max(int(counts.sum()), 1))


def _fit_months(days: Dates) -> Calendar | None:
    """Recognize dates that stay in one part of the month, even across its end."""
    median_day = np.sort(_get_days_of_month(days))[len(days) // 2]
    calendar = Calendar("month", offset=10 if median_day < 7 else -10 if median_day > 22 else 0)
    day_range = np.ptp(_get_days_of_month(days + np.timedelta64(calendar.offset, "D")))
    step, fraction = _get_modal_gap(calendar.get_period_numbers(days))
    if (np.diff(days).astype(int) == 28).all() or step not in (1, 2, 3, 4, 6, 12):
        return None
    is_exact = day_range <= 3 and fraction == 1 and len(days) >= 3
    is_close = day_range <= 7 and fraction >= 0.6 and len(days) >= _MIN_DATE_COUNT
    return calendar if is_exact or is_close else None


def _fit_weeks(days: Dates) -> Calendar | None:
    """Recognize dates that stay on one weekday, apart from holidays."""
    numbers = days.astype(np.int64)
    anchor = int(np.bincount(numbers % 7).argmax())
    deviations = np.abs((numbers - anchor + 3) % 7 - 3)
    calendar = Calendar("week", anchor, offset=3 if deviations.any() else 0)
    weeks = np.unique(calendar.get_period_numbers(days))
    step, fraction = _get_modal_gap(weeks)
    is_exact = not deviations.any() and fraction == 1 and len(days) >= 4
    is_aligned = len(days) >= _MIN_DATE_COUNT and np.mean(deviations == 0) >= 0.75
    # A shop that opens on two or three consecutive days has several dates in each week.
    is_close = len(days) >= 10 and np.mean(deviations <= 1) >= 0.9 and len(weeks) >= 0.9 * len(days)
    is_regular = fraction >= 0.6 or (step == 1 and len(days) >= 10)
    return calendar if is_exact or (is_regular and (is_aligned or is_close)) else None


def _fit_step(calendar: Calendar, records: Records, period: str | None) -> Calendar:
    """Add the number of weeks or months in a period, and reject dates that break the pattern."""
    days, unit = records.times.astype("datetime64[D]"), calendar.period
    numbers = calendar.get_period_numbers(days)
    step, fraction = _get_modal_gap(numbers)
    if step > 1 and fraction >= 0.6:
        phase = int(np.bincount(numbers % step).argmax())
        if (is_misaligned := numbers % step != phase).any():
            raise InputError(
                f"The dates are {step} {unit}s apart, except {days[is_misaligned][0]}. Correct it. "
                f"{_DAILY_REMEDY}"
            )
        calendar = replace(calendar, step=step, phase=phase)
    order = np.lexsort((days, records.item_indices))
    is_split = (np.diff(records.item_indices[order]) == 0) & (np.diff(numbers[order]) == 0)
    is_split &= np.diff(days[order]).astype(int) > 0
    if is_split.any() and period is None:
        first, second = days[order][is_split.argmax() :][:2]
        remedy = f', or pass `period="{unit}"` to sum them' * (calendar.step == 1)
        raise InputError(
            f"Most dates are {calendar.length} apart, but an item has both {first} and {second}. "
            f"Correct that{remedy}. {_DAILY_REMEDY}"
        )
    return calendar


def reject_outlying_dates(records: Records) -> None:
    """Reject a few dates beyond an improbable gap, which would add periods of zero demand."""
    days, counts = _count_days(records.times)
    gaps = np.diff(days).astype(int)
    for direction, side in ((-1, "after"), (1, "before")):
        if count := _count_outliers(gaps[::direction], counts[::direction], is_end=direction < 0):
            outlier, nearest = days[::direction][count - 1 : count + 1]
            distance = f"{gaps[::direction][count - 1]:,}"
            problem = f"A period number is {distance} {side} the rest of the history."
            remedy = "Correct or remove it. If it is right, add the periods between, with 0 sales."
            if records.is_dated:
                problem = (
                    f"{outlier} is {distance} days {side} the rest of the history ({nearest})."
                )
            raise InputError(f"{problem} {remedy}")


def _count_outliers(gaps: Ints, record_counts: Ints, *, is_end: bool) -> int:
    """Return how many leading dates are separated by a gap unlike any among the others."""
    if not len(gaps):
        return 0
    largest = int(gaps.argmax())
    if gaps[largest] > max(3 * 366, gaps.sum() / 2) and 2 * largest < len(gaps):
        return largest + 1
    if len(gaps) < 7:
        return 0
    edge_count = max(1, min(5, len(gaps) // 10))
    inner = gaps[edge_count:-edge_count]
    for index in reversed(range(edge_count)):
        # The tail probability of the gap, if sales were a Poisson process.
        excess = (gaps[index] - inner.min()) / (np.sum(inner - inner.min()) + 1)
        if gaps[index] <= 1.5 * inner.max() or (1 + excess) ** -len(inner) > 1e-4:
            continue
        threshold = max(27 if index else 14, 5 * np.quantile(inner, 0.9))
        if 2 * record_counts[: index + 1].sum() <= np.median(record_counts):
            threshold = 0 if is_end else 7  # one row, where a date usually has several
        elif is_end and not index and record_counts[0] == 1:
            threshold = 3 * int(inner.min())
        if gaps[index] > threshold:
            return index + 1
    return 0


def drop_incomplete_periods(
    records: Records, calendar: Calendar, as_of: np.datetime64, notes: list[str]
) -> Records:
    """Return the records of the periods that ended before `as_of`."""
    numbers = calendar.get_period_numbers(records.times)
    current = replace(calendar, offset=0).get_period_numbers(np.array([as_of]))[0]
    is_complete = numbers < current
    if not is_complete.all():
        first = calendar.get_start_dates(numbers[~is_complete].min(keepdims=True))[0]
        if not is_complete.any():
            raise InputError(
                f"`as_of` must follow the history's first {calendar.name}, which starts on {first};"
                f" got {as_of}."
            )
        notes.append(
            f"Excluded the {calendar.name}s from {first}, which had not ended on {as_of} (`as_of`)."
        )
    return records.select_rows(is_complete)


def reject_partial_last_period(records: Records, calendar: Calendar, source: str) -> None:
    """Reject a last period that sold far less than any in a year: the export may end within it."""
    numbers = calendar.get_period_numbers(records.times)
    ages = numbers.max() - numbers
    is_recent = (ages <= (PERIODS_PER_YEAR[calendar.name] or 12) + 1) & (records.quantities > 0)
    latest, *earlier = np.bincount(ages[is_recent], records.quantities[is_recent], minlength=1)
    earlier = [total for total in earlier if total]
    if len(earlier) < 6 or np.count_nonzero(is_recent) < 2.5 * len(earlier):
        return
    minimum, is_sudden = min(earlier), earlier[0] >= 0.5 * np.median(earlier[:4])
    if is_sudden and 0 < latest < min(minimum / 2, minimum - 3 * np.sqrt(minimum)):
        start, end = calendar.get_start_dates(numbers.max() + np.arange(2))
        raise InputError(
            f"The last {calendar.name} of {source}, from {start}, may be incomplete: it sold "
            f"{latest:,.10g}, and every other recent one at least {minimum:,.10g}. Pass "
            f'`as_of="{start}"` to exclude it or `as_of="{end}"` to keep it.'
        )
