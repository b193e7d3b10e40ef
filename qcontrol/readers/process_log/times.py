"""Convert a log's time columns to numbers, across the discontinuities of a running clock."""

import contextlib
import re
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from plants.arrays import Floats, Ints
from plants.errors import InputError
from qcontrol.readers.options import TimeBound
from qcontrol.readers.tables.column import Column
from qcontrol.readers.tables.dates import (
    EPOCH_SCALES,
    SECONDS_PER_DAY,
    SPREADSHEET_EPOCH,
    parse_compact_timestamps,
    parse_timestamps,
)
from qcontrol.readers.tables.units import get_seconds_per_unit, split_unit

_HOUR = 3600.0
_UNIX_TIME_RANGE = (1.4e9, 2.2e9)  # 2014 to 2039
_OVERFLOWS = (2.0**16, 2.0**31, 2.0**32, 2.0**32 / 1e3, 2.0**32 / 1e6)  # the last two in seconds


@dataclass(frozen=True)
class Clock:
    """A column of times, with the column of dates if they are times of day."""

    column: Column
    date_column: Column | None = None

    def select_rows(self, rows: Ints) -> Self:
        """Return the clock of the ascending indices `rows`."""
        date_column = self.date_column and self.date_column.select_rows(rows)
        return type(self)(self.column.select_rows(rows), date_column)


@dataclass(frozen=True)
class TimeAxis:
    """The times of one or more clocks, and how to interpret a bound on them.

    A number x is the time ``origin + x * scale``. `scale` is None where the unit is unknown.
    `local_times` has the first clock's times as written, if they are timestamps.
    """

    times: list[Floats]
    scale: float | None
    origin: float = 0.0
    local_times: Floats | None = None
    is_minutes_and_seconds: bool = False

    def parse_bound(self, name: str, value: TimeBound, date_order: str | None) -> float:
        """Convert `start` or `end`, a number or a timestamp, to a time on this axis."""
        text = str(value).strip()
        with contextlib.suppress(ValueError):
            return self.origin + float(text) * (self.scale or 1)
        if self.is_minutes_and_seconds and text.count(":") == 1:
            text = f"0:{text}"
        parts, local = parse_timestamps([text], date_order, f"`{name}`", []), self.local_times
        if local is not None:
            first, last = np.nanmin(local), np.nanmax(local)
            bound = float(parts.local[0])
            if np.isnan(bound) and ":" in text[:3]:  # the time of day nearest to the log
                days = np.round(((first + last) / 2 - parts.clock[0]) / SECONDS_PER_DAY)
                bound = float(days * SECONDS_PER_DAY + parts.clock[0])
            elif first < 10 * SECONDS_PER_DAY:  # the log has no dates
                bound = np.nan
            elif np.isfinite(bound) and re.search(r":.*(Z|[-+][\d:]+)$", text):
                return bound - float(parts.offset[0])
            if np.isfinite(bound):
                nearest = np.nanargmin(np.abs(local - bound))
                return bound + float(self.times[0][nearest] - local[nearest])
        raise InputError(
            f"`{name}` must be a number, or a timestamp of the kind that the log has; got {text!r}."
        )


def get_time_scale(column: Column) -> float | None:
    """Return the seconds per count that a column's unit or name, such as ``millis``, states."""
    stem = split_unit(column.name)[0]
    return get_seconds_per_unit(column.unit) or get_seconds_per_unit(stem * (len(stem) > 1))


def read_times(clocks: list[Clock], date_order: str | None, notes: list[str]) -> TimeAxis:
    """Parse `clocks` as one column, so that they share a format and an origin."""
    first, *others = columns = [clock.column for clock in clocks]
    scales = {get_time_scale(column) for column in columns} - {None}
    if len(scales) > 1 or len({(clock.column.kind, not clock.date_column) for clock in clocks}) > 1:
        raise InputError(
            f"{first.label} and {others[0].label} give the time in different formats. "
            "Write all time columns in one unit, or all as timestamps."
        )
    column, origin, period = first.append_columns(others), None, None
    scale: float | None = 1.0
    if first.kind in ("date", "clock"):
        parts = column.parse_times(date_order)
        local = parts.local
        if dates := [clock.date_column for clock in clocks if clock.date_column]:
            days = dates[0].append_columns(dates[1:]).parse_times(date_order).day
            local = local + days * SECONDS_PER_DAY
        elif first.kind == "clock":
            local, period = _scale_clock(column, local, notes)
        times = local - parts.offset * (period is None)
    else:
        times, scale, origin, period = _scale_counts(column, notes)
        local = times
    edges = np.cumsum([column.row_count for column in columns])[:-1]
    clock_times, local = np.split(times, edges), local[: first.row_count]
    if period:
        clock_times = [_unwrap_clock(times, period) for times in clock_times]
        local = clock_times[0]
        for times in clock_times[1:]:
            times += period * np.round((np.nanmin(local) - np.nanmin(times)) / period)
    shifts = []
    for clock, times in zip(clocks, clock_times, strict=True):
        shifts.append(_find_shifts(times, clock, scale or 1, notes))
        _reject_outlier(times + shifts[-1], clock.column)
        if not np.isclose(shifts[0][-1], shifts[-1][-1]):
            raise InputError(
                f"The time in {first.label} jumps, as at a clock change or a counter overflow, and "
                "the other signal's times do not show where. Export 24-hour times in UTC."
            )
    has_timestamps = origin is None or (scale and np.nanmax(local, initial=0) > _UNIX_TIME_RANGE[0])
    origin = float(np.nanmin(clock_times[0] + shifts[0])) if origin is None else origin
    clock_times = [times + shift for times, shift in zip(clock_times, shifts, strict=True)]
    return TimeAxis(clock_times, scale, origin, local if has_timestamps else None, period == _HOUR)


def _scale_clock(column: Column, seconds: Floats, notes: list[str]) -> tuple[Floats, float]:
    """Return the seconds and the wrap-around period of hh:mm:ss, hh:mm or mm:ss."""
    first_row = np.isfinite(seconds).argmax(keepdims=True)
    example, heading = column.select_rows(first_row).get_texts()[0], f"{column.name} {column.unit}"
    if not re.fullmatch(r"\d+:\d\d", example) or "h:m" in heading.casefold():
        return seconds, _HOUR if re.fullmatch(r"\d+:\d\d[.,]\d+", example) else SECONDS_PER_DAY
    if "m:s" in heading.casefold() or np.nanmax(seconds) > SECONDS_PER_DAY:
        return seconds / 60, _HOUR
    if seconds[first_row] > 60:  # a stopwatch would start at zero
        notes.append(f"Interpreted {column.label} as hh:mm. If not, add (mm:ss) to its name.")
        return seconds, SECONDS_PER_DAY
    raise InputError(
        f"The times in {column.label}, such as {example!r}, could be hours or minutes. "
        "Add (hh:mm) or (mm:ss) to the column's name."
    )


def _scale_counts(
    column: Column, notes: list[str]
) -> tuple[Floats, float | None, float | None, float | None]:
    """Return the times, `TimeAxis.scale`, the origin unless they are timestamps, and any period."""
    values = column.parse_numbers()
    distinct = np.unique(values[np.isfinite(values)])
    if not len(distinct):
        raise InputError(f"`time` must name a column of times; got the empty {column.label}.")
    if scale := get_time_scale(column):
        return values * scale, scale, 0.0, None
    if distinct[0] > 1e11 and np.isfinite(parse_compact_timestamps(distinct)).all():
        return parse_compact_timestamps(values), 1.0, None, None
    if _is_compact_clock(distinct):
        notes.append(f"Interpreted {column.label} as hhmmss.")
        seconds = values // 10_000 * _HOUR + values // 100 % 100 * 60 + values % 100
        return seconds, 1.0 if distinct[-1] >= 10_000 else None, None, SECONDS_PER_DAY
    # A 32-bit counter has the magnitude of epoch seconds, so those need the name too.
    is_named = re.search("stamp|epoch|unix|date", column.name.casefold())
    for scale in EPOCH_SCALES[not is_named :]:
        if _UNIX_TIME_RANGE[0] < distinct[len(distinct) // 2] * scale < _UNIX_TIME_RANGE[1]:
            notes.append(f"Interpreted {column.label} as Unix time, in units of {scale:g} s.")
            return values * scale, scale, 0.0, None
    if len(distinct) > 2 and 32_000 < distinct[0] < distinct[-1] < 66_000:
        step = float(np.median(np.diff(distinct)))
        is_round = abs(float(f"{step:.1e}") / step - 1) <= 1e-4
        if step < 1e-4 or (
            step < 0.05 and not is_round and (step * SECONDS_PER_DAY + 0.01) % 1 < 0.02
        ):
            notes.append(f"Interpreted {column.label} as a spreadsheet's serial dates.")
            origin = -SPREADSHEET_EPOCH * SECONDS_PER_DAY
            seconds = (origin + values * SECONDS_PER_DAY).round(3)  # a spreadsheet's resolution
            return seconds, SECONDS_PER_DAY, origin, None
    notes.append(f"No unit is stated for {column.label}, so every time is in its unit.")
    return values, None, 0.0, None


def _is_compact_clock(distinct: Floats) -> bool:
    """Recognize times such as 235959, whose steps are regular only in base 60."""
    is_valid = (distinct % 100 < 60) & (distinct % 10_000 < 6000) & (distinct < 240_000)
    if len(distinct) <= 10 or distinct[0] < 0 or not is_valid.all():
        return False
    seconds = distinct // 10_000 * _HOUR + distinct // 100 % 100 * 60 + distinct % 100
    as_clock, as_count = (
        np.isclose(steps, np.median(steps), rtol=0.6).sum()
        for steps in (np.diff(seconds), np.diff(distinct))
    )
    return bool(as_clock > as_count)


def _unwrap_clock(times: Floats, period: float) -> Floats:
    """Continue times of day across midnight, in any row order."""
    is_finite, result = np.isfinite(times), times.copy()
    if len(times := times[is_finite]) > 1 and times.max() < period:
        result[is_finite] = np.unwrap(times, period=period)
        steps = np.diff(result[is_finite])
        if (
            min(np.mean(steps > 0), np.mean(steps < 0)) > 0.05
        ):  # shuffled: start after the longest gap
            ordered = np.sort(times)
            start = ordered[np.argmax(np.diff(ordered, prepend=ordered[-1] - period))]
            result[is_finite] = np.where(times < start, times + period, times)
    return result


def _find_shifts(times: Floats, clock: Clock, scale: float, notes: list[str]) -> Floats:
    """Return what to add to each time, where undoing a known jump leaves an ordinary step."""
    shifts, rows = np.zeros(len(times)), np.flatnonzero(np.isfinite(times))
    steps = np.diff(times[rows])
    direction = 1 if np.sign(steps).sum() >= 0 else -1
    steps *= direction
    is_counter = clock.column.kind == "number"
    is_jump = (steps < 0) | ((steps > _HOUR) & (not is_counter))
    if not is_jump.any() or is_jump.mean() > 0.2:
        return shifts
    low, high = np.quantile(steps[~is_jump], [0.02, 0.98])
    high = max(high, steps.min(where=steps > 0, initial=np.inf))
    clock_jumps = [-SECONDS_PER_DAY / 2, SECONDS_PER_DAY, -_HOUR, _HOUR]
    for jump in [-scale * size for size in _OVERFLOWS] if is_counter else clock_jumps:
        is_match = is_jump & (0.8 * low <= steps - jump) & (steps - jump <= 1.2 * high)
        for index in np.flatnonzero(is_match)[:1000]:
            pair = rows[index : index + 2]
            cause = (
                "a counter overflow"
                if is_counter
                else _explain_jump(clock.select_rows(pair), jump, direction)
            )
            if cause and not any(cause in note for note in notes):
                notes.append(
                    f"Continued the time across {cause} at {clock.column.format_location(pair[1])}."
                )
            shifts[pair[1]] -= direction * jump * bool(cause)
    return np.cumsum(shifts)


def _explain_jump(pair: Clock, jump: float, direction: int) -> str:
    """Return the cause of a jump between two timestamps, or nothing if they contradict it."""
    matches = (re.search(r"(\d+):", text) for text in pair.column.get_texts()[::direction])
    hours = [int(match[1]) if match else 0 for match in matches]
    if abs(jump) > _HOUR:  # a written date advances between 11:59 and 12:00
        return "the wrap-around of a 12-hour clock" * (hours == ([12, 1] if jump < 0 else [11, 12]))
    for order in ("dmy", "mdy"):
        with contextlib.suppress(InputError):
            day = pd.Timestamp((pair.date_column or pair.column).parse_dates(order)[1])
            if day.weekday() == 6 and day.month in (3, 4, 9, 10, 11) and max(hours) <= 4:
                return "a daylight-saving change"
    return ""


def _reject_outlier(times: Floats, column: Column) -> None:
    """Reject a time that is far from the others, unless the row order confirms it."""
    rows = np.flatnonzero(np.isfinite(times))
    steps, count = np.diff(times[rows]), min(5, len(rows) // 10)
    if not count or (steps >= 0).all() or (steps <= 0).all():
        return
    order = np.argsort(times[rows], kind="stable")
    gaps = np.diff(times[rows[order]])
    for direction in (1, -1):
        wide = np.flatnonzero(gaps[::direction][:count] > 20 * (gaps[count:-count].max() or np.inf))
        outliers = order[::direction][: wide.max(initial=-1) + 1]
        ranks = outliers if direction * np.sign(steps).sum() > 0 else len(rows) - 1 - outliers
        if ranks.max(initial=-1) >= len(outliers):
            location = column.format_location(rows[outliers[ranks.argmax()]])
            raise InputError(
                f"The time in {location} is far from all the others, and out of order. "
                "Correct it, or remove the row."
            )
