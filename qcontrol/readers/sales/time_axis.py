"""Find a sales table's time axis: its header, a date column, or columns such as year and week."""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from plants.arrays import Floats
from plants.errors import InputError
from qcontrol.readers.roles import RoleResolver, is_conventional_name
from qcontrol.readers.sales.names import combine_codes, has_row_per_key
from qcontrol.readers.tables.column import Column, Dates, convert_to_dates
from qcontrol.readers.tables.dates import (
    parse_compact_timestamps,
    parse_month_name,
    parse_numeric_dates,
    parse_timestamps,
)
from qcontrol.readers.tables.numbers import parse_floats
from qcontrol.readers.tables.table import Table
from qcontrol.readers.tables.units import normalize_name

_UNDATED_START = np.datetime64("2001-01-01", "ms")  # a Monday, for a file that gives no year
_NUMBERED_PERIOD = re.compile(r"(day|d|week|wk|w|kw|cw|month|m|period|p|t|)(\d{1,5})")
_DATE_PARTS = {
    part: re.compile(rf"(iso|calendar|cal|fiscal|order|sales?)?({names})(no|nr|num|number|ofyear)?")
    for part, names in {
        "year": "year|yr|yyyy|fy|jahr|année|año",
        "quarter": "quarter|qtr|quartal",
        "month": "month|mon|mth|monat|mois|mes",
        "week": "week|wk|kw|woche|semaine|semana",
        "day": "day|dayofmonth|tag|jour|día",
        "period": "period",
        "weekday": "weekday|dayofweek",
        "hour": "hour|hr|hourofday|time",
    }.items()
}
_DATE_FORMATS = {  # the finest first
    ("year", "month", "day"): "{}-{}-{}",
    ("year", "week"): "{}-w{}",
    ("year", "month"): "{}-{}",
    ("year", "quarter"): "{}-{}",
}


class TimeAxis(NamedTuple):
    """The time of each row, or of each column, and the columns that gave it.

    Unless `is_dated`, the periods are only numbered, and each is represented by a day.
    """

    times: Dates
    columns: list[Column]
    is_dated: bool = True
    has_year: bool = True


def get_date_part(column: Column) -> str | None:
    """Return the part of a date or time that a column is named for, such as "year"."""
    name = normalize_name(column.name)
    return next((part for part, pattern in _DATE_PARTS.items() if pattern.fullmatch(name)), None)


def read_header_axis(resolver: RoleResolver, date_order: str | None) -> TimeAxis | None:
    """Return the periods of a table that has a column for each, or None for any other table."""
    table, columns = resolver.table, resolver.named["quantity"] or resolver.free_columns
    if not table.has_header or resolver.named["date"] or len(columns) < 2:
        return None
    date_columns = [column for column in resolver.free_columns if column.kind == "date"]
    # Beside a date column, names such as 45001 and 45002 are item codes.
    has_codes = any(column.name.isdecimal() and len(column.name) > 4 for column in columns)
    if not resolver.named["item"] and any(
        has_codes or column.position == 1 or is_conventional_name(column.name, "date")
        for column in date_columns
    ):
        return None
    times = replace(table, columns=tuple(columns)).parse_header_dates(date_order)
    if np.count_nonzero(is_period := ~np.isnat(times)) >= 2:
        is_quarter = np.array([bool(re.search("[qQ][1-4]", column.name)) for column in columns])
        if np.count_nonzero(is_period & ~is_quarter) >= 2:  # quarters among months are subtotals
            is_period &= ~is_quarter
        columns = [columns[index] for index in np.flatnonzero(is_period)]
        if (is_repeated := pd.Index(times[is_period]).duplicated()).any():
            raise InputError(
                f"{table.name} has more than one column for {columns[is_repeated.argmax()].name!r}."
                " Exclude all but the units sold with `ignore`."
            )
        return TimeAxis(times[is_period], columns)
    if date_columns:
        return None
    if len(months := [column for column in columns if parse_month_name(column.name)]) >= 3:
        return _read_month_names(table, months)
    key = resolver.named["item"]
    if key and resolver.named["quantity"] and has_row_per_key(key):
        # With one row for each item, the columns are the periods, in the order of `quantity`.
        axis = _read_numbered_header(table, columns)
        return axis or _build_numbered_axis(np.arange(len(columns), dtype=np.float64), columns)
    first = table.columns[0]
    has_items = first.kind == "text" and not is_conventional_name(first.name, "date")
    if has_items or resolver.named["item"] or resolver.list_conventional("item"):
        return _read_numbered_header(table, [column for column in columns if column is not first])
    return None


def _read_month_names(table: Table, columns: list[Column]) -> TimeAxis:
    months = np.array([parse_month_name(column.name) for column in columns])
    steps = (np.diff(months) + 6) % 12 - 6
    if set(steps) not in ({1}, {-1}):
        raise InputError(
            f"The months in the header of {table.name} have no year and are not consecutive. "
            f"Write the year in each, as in '{columns[0].name} 2024'."
        )
    counts = np.cumsum([months[0] - 1, *steps])
    counts -= counts.min() // 12 * 12
    times = _UNDATED_START.astype("datetime64[M]") + counts.astype("timedelta64[M]")
    return TimeAxis(times.astype(_UNDATED_START.dtype), columns, has_year=False)


def _read_numbered_header(table: Table, columns: list[Column]) -> TimeAxis | None:
    """Read Week 1, Week 2, ..."""
    matches = {
        column: match
        for column in columns
        if (match := _NUMBERED_PERIOD.fullmatch(normalize_name(column.name)))
    }
    if len(matches) < 3 or len({match[1] for match in matches.values()}) > 1:
        return None
    numbers = np.array([match[2] for match in matches.values()], float)
    steps = np.diff(numbers)
    if np.median(np.abs(steps)) != 1:
        return None
    # T-1 precedes T-0, but W-1 may be week 1; only an order that counts down is unambiguous.
    if all(re.search(r"-\s*\d+\W*$", column.name) for column in matches):
        if (steps > 0).all():
            return None
        numbers = -numbers
    if not ((steps > 0).all() or (steps < 0).all()):
        raise InputError(
            f"The period numbers in the header of {table.name} restart. Number the periods "
            "consecutively, or write the year in each, as in '2024-W01'."
        )
    return _build_numbered_axis(numbers, list(matches))


def add_row_years(axis: TimeAxis, year_column: Column, source: str) -> Dates:
    """Return a time for each period column and row, where Jan, Feb, ... have a column of years."""
    years = year_column.parse_numbers(strict=True)
    if (is_invalid := ~((years >= 1900) & (years < 2200))).any():
        raise InputError(
            f"Write the year in full in {year_column.format_location(int(is_invalid.argmax()))}."
        )
    months = axis.times.astype("datetime64[M]") - _UNDATED_START.astype("datetime64[M]")
    if months.astype(int).max() > 11:
        raise InputError(
            f"The months in the header of {source} run past December, so {year_column.name!r} "
            "could mean either of two years. Write the year in each month, as in 'Jan 2024'."
        )
    starts = (12 * (years - 1970)).astype(np.int64).astype("datetime64[M]")
    return np.asarray((months[:, np.newaxis] + starts).astype(axis.times.dtype).ravel())


def read_row_axis(resolver: RoleResolver, date_order: str | None) -> TimeAxis:
    """Return the time of each row. In a table with no dates, each row is the next period."""
    table, named = resolver.table, resolver.named["date"]
    columns = named or resolver.free_columns
    dated = [column for column in columns if column.kind == "date"]
    if not dated and (parts := _find_date_parts(resolver)):
        resolver.assign_role("date", parts.values())
        return TimeAxis(_combine_date_parts(table, parts), list(parts.values()))
    dated = dated or [column for column in columns if _has_numeric_dates(column, table)]
    dated = [column for column in dated if normalize_name(column.name) == "date"] or dated
    # A conventional name does not decide between a month column and a finer date column.
    rivals = [column for column in columns if dated and _is_other_period(column, dated[0])]
    if len(dated) > 1 or rivals:
        raise resolver.build_error("date", rivals + dated)
    column = resolver.find_column(
        "date", dated, is_eligible=lambda column: column in dated or not dated
    )
    if column is None:
        table.notes.append(f"{table.name} has no dates: each row is read as the next period.")
        return _build_numbered_axis(np.arange(len(table), dtype=np.float64), [])
    if not named:
        table.notes.append(f"The date is {column.label} of {table.name}.")
    if column.kind == "number":
        numbers = column.parse_numbers()
        is_short_date = np.nanmin(numbers) > 10_100 and len(column.factorize()[1][0]) == 6  # 010124
        if np.nanmax(numbers) < 20_000 and not (numbers % 1 > 0).any() and not is_short_date:
            return _build_numbered_axis(numbers, [column])
    return TimeAxis(column.parse_dates(date_order), [column])


def _is_other_period(column: Column, dates: Column) -> bool:
    """Return whether a column such as Week varies within the dates, as beside a launch date."""
    if column.kind == "date" or get_date_part(column) not in ("day", "week", "month"):
        return False
    if is_conventional_name(dates.name, "date"):
        return False
    codes, labels = dates.factorize()
    return len(pd.unique(combine_codes([codes, column.factorize()[0]]))) > 2 * len(labels)


def _build_numbered_axis(numbers: Floats, columns: list[Column]) -> TimeAxis:
    offsets = (numbers - np.nanmin(numbers)) * np.timedelta64(86_400_000, "ms")
    return TimeAxis(np.asarray(_UNDATED_START + offsets), columns, is_dated=False, has_year=False)


def _has_numeric_dates(column: Column, table: Table) -> bool:
    """Recognize 20240131 under any name, and a day number or 202401 under a date's name."""
    if column.kind != "number" or len(table.columns) < 2:
        return False
    if any(is_conventional_name(column.name, role) for role in ("item", "location", "quantity")):
        return False
    numbers = parse_floats(np.array([text for text in column.factorize()[1][:200] if text], object))
    if not (numbers > 20_000).all():
        return False
    if re.search("date|week|month|period", column.name.casefold()):
        return bool(np.isfinite(parse_numeric_dates(numbers, "", [])).all())
    return bool((numbers > 1e7).all() and np.isfinite(parse_compact_timestamps(numbers)).all())


def _find_date_parts(resolver: RoleResolver) -> dict[str, Column]:
    """Return the columns that give the date only in combination."""
    named = resolver.named["date"]
    parts = {
        part: column
        for column in (*resolver.free_columns, *named)
        if column.kind in ("number", "text")
        and (part := get_date_part(column))
        and part not in ("weekday", "hour")
    }
    if not set(named) <= set(parts.values()) or (not named and resolver.table.find_column("date")):
        return {}
    if "year" not in parts and not ("day" in parts and ("month" in parts or "week" in parts)):
        return {}
    for part, column in parts.items():  # 202401, or a running count, needs no other column
        is_count = column.kind == "number" and part != "year"
        if is_count and np.nanmax(column.parse_numbers()) > (366 if part == "day" else 53):
            return {}
    return parts if len(parts) > 1 else {}


def _combine_date_parts(table: Table, parts: dict[str, Column]) -> Dates:
    """Return each row's date. Weeks are ISO weeks."""
    used = next((names for names in _DATE_FORMATS if set(names) <= set(parts)), ())
    is_week_of_month = False
    if "week" in used and "month" in parts:
        weeks, months = (_parse_date_part(parts[part], part) for part in ("week", "month"))
        is_week_of_month = bool(((weeks <= 6) & (months > 2) & (months < 12)).any())
    if not used or is_week_of_month or ("day" in parts and "day" not in used):
        raise InputError(
            f"The dates of {table.name} must be in one column, or be a year with a month, a month "
            f"and day, an ISO week or a quarter; got {', '.join(parts)}."
        )
    numbers = pd.DataFrame({part: _parse_date_part(parts[part], part) for part in used})
    is_complete = numbers.notna().all(axis=1).to_numpy()
    codes, distinct = pd.MultiIndex.from_frame(numbers[is_complete].astype(int)).factorize()
    texts = [_DATE_FORMATS[used].format(*values) for values in distinct]
    seconds = np.full(len(table), np.nan)
    seconds[is_complete] = parse_timestamps(texts, "ymd", table.name, table.notes).local[codes]
    if (is_invalid := is_complete & np.isnan(seconds)).any():
        row = int(is_invalid.argmax())
        values = ", ".join(f"{part} {parts[part].get_texts()[row]}" for part in used)
        raise InputError(
            f"The ISO calendar has no {values} ({parts[used[-1]].format_location(row)})."
        )
    if "month" in used:
        # In a fiscal year, the rows reach January before the year changes.
        steps = set(np.diff([12 * year + month for year, month, *_ in distinct]).tolist()) - {0}
        is_fiscal = re.match("fiscal|fy", normalize_name(parts["year"].name))
        if steps in ({1, -11, 13}, {-1, 11, -13}) or (is_fiscal and parts["month"].kind == "text"):
            raise InputError(
                f"The {parts['year'].label} of {table.name} appears to hold fiscal years, which "
                "need not start in January. Give the calendar year, or add a column of dates."
            )
    names = " and ".join(repr(parts[part].name) for part in used)
    table.notes.append(f"The date is {names} of {table.name} combined.")
    return convert_to_dates(seconds)


def _parse_date_part(column: Column, part: str) -> Floats:
    """Read 3, W03, Q3 or March. A quarter is returned as its first month."""
    codes, labels = column.factorize()
    values = np.full(len(labels), np.nan)
    for index, text in enumerate(labels):
        if digits := re.fullmatch(r"[^\W\d]*[ .]*(\d{1,4})(\.0+)?", text):
            values[index] = int(digits[1])
        elif part == "month" and (month := parse_month_name(text)):
            values[index] = month
        elif text:
            location = column.format_location(int(np.argmax(codes == index)))
            raise InputError(f"{text[:40]!r} in {location} is not a {part}.")
    if part == "year":
        values = np.where(values < 100, values + 2000, values)
    return (3 * values - 2 if part == "quarter" else values)[codes]


def reject_restarting_numbers(rows: pd.DataFrame, source: str) -> None:
    """Reject period numbers that restart. `rows` has the columns "item" and "number"."""
    by_item = rows.groupby("item")["number"]
    steps, numbers = by_item.diff(), np.unique(rows["number"])
    decreases, increases = (steps < 0).sum(), (steps > 0).sum()
    is_restarting = False
    if 0 < 3 * min(decreases, increases) <= max(decreases, increases):  # not shuffled
        is_reversed = (by_item.last() - by_item.first()) * np.sign(increases - decreases) < 0
        is_restarting = is_reversed.any() and numbers[-1] <= 366
        is_restarting |= rows[steps != 0].duplicated().any()
    if len(numbers) >= 4 and numbers[0] == 1 and numbers[-1] in (12, 52, 53):
        second_gap, largest_gap = np.sort(np.diff(numbers))[-2:]  # weeks 40 to 10, once sorted
        is_restarting |= largest_gap > 3 * second_gap
    if is_restarting:
        raise InputError(
            f"The period numbers of {source} restart, as week numbers do each year. Add a year "
            "column, number the periods consecutively, or pass every `item` column."
        )
