"""Parse dates and times of day, detecting their format over a whole column."""

import datetime
import itertools
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from plants.arrays import Floats
from plants.errors import InputError
from qcontrol.readers.tables.swapped_dates import reject_swapped_dates

SECONDS_PER_DAY = 86400.0
EPOCH_SCALES = (1, 1e-3, 1e-6, 1e-9)  # seconds per count since 1970
DATE_ORDERS = ("dmy", "mdy", "ymd")

_EPOCH_ORDINAL = datetime.date(1970, 1, 1).toordinal()
SPREADSHEET_EPOCH = 25569  # 1970-01-01 as a spreadsheet's day number
_MONTHS = {
    name: number
    for number, names in enumerate(
        [
            "january januar janvier enero gennaio januari janeiro",
            "february februar fevrier febrero febbraio februari fevereiro",
            "march marz mrz mars marzo maart mrt marco",
            "april avril abril aprile",
            "may mai mayo maggio mei maio",
            "june juni juin junio giugno junho",
            "july juli juillet julio luglio julho",
            "august aout agosto augustus",
            "september septembre septiembre settembre setembro",
            "october oktober octobre octubre ottobre outubro",
            "november novembre noviembre novembro",
            "december dezember decembre diciembre dicembre dezembro",
        ],
        start=1,
    )
    for full_name in names.split()
    for name in (full_name, full_name[:3], full_name[:4], full_name[:5])
}
_WEEKDAY = re.compile(r"\b(?:mon|tue|wed|thu|fri|sat|sun)(?:s|r|rs|\w*day)?\b[.,]?")
_CLOCK = re.compile(
    r"(\d+):(\d\d?)(?::(\d\d?))?(?:[.,:](\d+))?\s*(?:([ap])\.?\s?m\.?)?"
    r"\s*(?:z|[a-z]{3,4})?\s*(?:([-+])(\d\d?):?(\d\d)?)?",
    re.IGNORECASE,
)
_THREE_NUMBERS = re.compile(r"(\d{1,4})([-/. ]) ?(\d\d?)\2 ?(\d{1,4})\.?")
_WEEK = re.compile(r"(\d{4})[-/ ]?k?w(?:eek|k)? ?(\d\d?)|k?w(?:eek|k)? ?(\d\d?)[-/ ,]+(\d{4})")
_SHORT_MONTH = re.compile(r"[^\W\d]+\.?[-' /]*\d\d|\d\d[- ][^\W\d]+")  # Jan-24, 24-Jan
_MONTH = re.compile(r"(\d{4})(?:[-/m]|\.(?=\d\d))(\d\d?)|(\d\d?)[-/.](\d{4})")
_QUARTER = re.compile(r"(\d{4})[-/ ]?q([1-4])|q([1-4])[-/ ']*(\d{4}|\d\d)")
_TIMESTAMP_REWRITES = {  # other timestamp formats
    re.compile(pattern): template
    for pattern, template in {
        r"(\d{4})(\d\d)(\d\d)[T _-](\d\d):?(\d\d):?(\d\d.*)": r"\1-\2-\3 \4:\5:\6",
        r"(\d+[-./]\d+[-./]\d+)[T _-](\d\d?)[-._](\d\d)[-._](\d\d.*)": r"\1 \2:\3:\4",
        r"(\d\d?/?[A-Za-z]{3}/?\d{2,4}):(.*)": r"\1 \2",
        r"(\D*\d\d? )?(\d\d?:[\d:.]+(?: [AP]M)?),? (?:[A-Z]{3,4} )?(\d.*\d{2})": r"\1\3 \2",
    }.items()
}
_DURATION = re.compile(r"(\d+) days?,? (\d\d?)(:.*)")  # as pandas and Python write one
_DOTTED_CLOCK = re.compile(r"[012]?\d\.[0-5]\d\.([0-5]\d)(?:[.,]\d+)?")
_YEAR_AND_NUMBER = re.compile(r"((?:19|20)\d\d)(?:[-/ ]|\.?(?=\d\d))(\d\d?)|(\d\d?)[-/.](\d{4})")
_YEAR_LAST = re.compile(r"[0-3]?\d[0-3]\d(19|20)\d\d")
_COMPACT_FORMATS = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}


@dataclass(frozen=True)
class Timestamps:
    """Date cells in parts: days since 1970, seconds into the day and seconds ahead of UTC.

    A part that a cell lacks is NaN, and an invalid cell lacks both day and clock.
    """

    day: Floats
    clock: Floats
    offset: Floats

    @property
    def local(self) -> Floats:
        """Seconds since 1970 in local time."""
        return self.day * SECONDS_PER_DAY + np.nan_to_num(self.clock)


def classify_timestamp(text: str) -> str:
    """Return "date", "clock" or, for any other text, nothing."""
    day, clock = _split_timestamp(_normalize_timestamp(text))
    if clock and math.isnan(_parse_clock(clock)[0]):
        return ""
    if not day:
        return "clock" if clock else ""
    return "" if all(math.isnan(_parse_day(day, order)) for order in DATE_ORDERS) else "date"


def is_dotted_clock(cells: Iterable[object]) -> bool:
    """Distinguish times such as 10.05.24 from dates, by a last field that counts up to 59."""
    matches = [_DOTTED_CLOCK.fullmatch(str(cell)) for cell in cells]
    seconds = [match[1] for match in matches if match]
    changes = sum(before != after for before, after in itertools.pairwise(seconds))
    return len(seconds) >= 10 and changes > len(matches) / 2 and max(seconds) > "45"


def parse_month_name(text: str) -> int | None:
    """Return the number of a month from its name, such as "Mar" or "März"."""
    return _MONTHS.get(_strip_accents(text).rstrip("."))


def parse_timestamps(
    texts: Sequence[str], order: str | None, label: str, notes: list[str], *, is_log: bool = False
) -> Timestamps:
    """Parse dates, with or without times. If `is_log`, only their differences matter."""
    if order not in (None, *DATE_ORDERS):
        raise InputError(f"`date_order` must be dmy, mdy or ymd; got {order!r}.")
    if any(_normalize_timestamp(text) != text for text in texts[:: max(1, len(texts) // 50)]):
        texts = list(map(_normalize_timestamp, texts))
    # A million timestamps have few distinct halves, and each is parsed once.
    prefix_codes, hours = pd.factorize(np.array([text.partition(":")[0] for text in texts], object))
    suffix_codes, suffixes = pd.factorize(
        np.array([text.partition(":")[2] for text in texts], object)
    )
    has_clock = np.zeros(len(hours), np.bool_)
    has_clock[prefix_codes[(suffixes != "")[suffix_codes]]] = True
    halves = [
        _split_timestamp(text + ":" * is_timed)
        for text, is_timed in zip(hours, has_clock.tolist(), strict=True)
    ]
    day_codes, days = pd.factorize(np.array([day for day, _ in halves], object))
    hour_codes, hours = pd.factorize(np.array([hour for _, hour in halves], object))
    clock_codes, pairs = pd.factorize(hour_codes[prefix_codes] * len(suffixes) + suffix_codes)
    clocks = hours[pairs // len(suffixes)] + suffixes[pairs % len(suffixes)]
    clock, offset = np.array(list(map(_parse_clock, clocks))).reshape(-1, 2)[clock_codes].T
    day = _parse_days(days.tolist(), order, label, notes, is_log)
    reject_swapped_dates(days.tolist(), day, label)
    day = day[day_codes[prefix_codes]]
    day[np.isnan(offset)] = np.nan  # an invalid time invalidates its date
    return Timestamps(day, clock, offset)


def expand_weeks(texts: Sequence[str], *, is_weekly: bool = False) -> list[str] | None:
    """Rewrite 2023-13 as 2023-W13, if the column `is_weekly` or its numbers go well past 12."""
    matches = [_YEAR_AND_NUMBER.fullmatch(text) for text in texts]
    numbers = {int(match[2] or match[3]) for match in matches if match}
    if not numbers or max(numbers) > 53:
        return None
    if not is_weekly and sum(number > 12 for number in numbers) < 3:
        return None
    return [
        f"{match[1] or match[4]}-W{match[2] or match[3]}" if match else text
        for match, text in zip(matches, texts, strict=True)
    ]


def expand_compact_days(texts: Sequence[str], order: str | None, label: str) -> list[str] | None:
    """Rewrite days such as 31012024 or 240131, which may have lost a leading zero."""
    digits = [text for text in texts if text.isdecimal()]
    if 2 * len(digits) < len(texts) or not digits:
        return None
    width = max(map(len, digits))
    if width == 6 and _are_six_digit_days(digits):
        if order is None:
            raise InputError(
                f"The dates in {label}, such as {digits[0]!r}, do not show which part is the year. "
                'Pass `date_order="ymd"` or `date_order="dmy"` or `date_order="mdy"`.'
            )
    elif 2 * sum(bool(_YEAR_LAST.fullmatch(text)) for text in digits) <= len(digits):
        return None
    padded = (text.zfill(6 if width == 6 else 8) if text.isdecimal() else "" for text in texts)
    return [
        f"{day[:2]}/{day[2:4]}/{day[4:]}" if day else text
        for day, text in zip(padded, texts, strict=True)
    ]


def expand_serial_days(texts: Sequence[str]) -> list[str] | None:
    """Rewrite a spreadsheet's serial dates, such as 45322, where they occur among text dates."""
    numbers = {text for text in texts if len(text) == 5 and text.isdecimal() and "3" < text < "6"}
    if not numbers or not any(
        classify_timestamp(text) == "date" for text in texts if text not in numbers
    ):
        return None
    return [
        str(np.datetime64(int(text) - SPREADSHEET_EPOCH, "D")) if text in numbers else text
        for text in texts
    ]


def _are_six_digit_days(digits: list[str]) -> bool:
    """Distinguish 240131 from 202401, which is a year with its month or week."""
    numbers = np.array(digits, float)
    years, last = numbers // 100, (numbers % 100).max()
    if 1950 <= np.median(years) < 2100:
        # The days of 2020 look like the years 2001 to 2012, each truncated at week 31.
        return bool(years.min() > 2000 and years.min() < years.max() <= 2012 and 28 <= last <= 31)
    return bool(np.median(years % 100) <= 31 and not 20_000 < np.median(numbers) < 80_000)


def parse_numeric_dates(values: Floats, label: str, notes: list[str]) -> Floats:
    """Return seconds since 1970 for dates held as numbers, and NaN where they are none."""
    if np.isnan(values).all():
        return values
    median = float(np.nanmedian(values))
    if scale := next((scale for scale in EPOCH_SCALES if 9e8 < median * scale < 4.2e9), None):
        notes.append(f"Read {label} as time since 1970, in UTC.")
        return values * scale
    if 20_000 < median < 80_000:
        notes.append(f"Read {label} as a spreadsheet's serial dates.")
        return np.round((values - SPREADSHEET_EPOCH) * SECONDS_PER_DAY, 3)
    if not 19e4 < median < 22e4:
        return parse_compact_timestamps(values)
    is_weekly = np.nanmax(values % 100) > 12
    notes.append(f"Read {label} as a year and a {'week' if is_weekly else 'month'} number.")
    texts = [f"{value // 100:.0f}-{'w' * bool(is_weekly)}{value % 100:g}" for value in values]
    return np.array([_parse_day(text, "ymd") * SECONDS_PER_DAY for text in texts])


def parse_compact_timestamps(values: Floats) -> Floats:
    """Return seconds since 1970 for numbers such as 20240131 or 20240131235959, or else NaN."""
    digits = f"{np.nanmedian(values):.0f}"
    if len(digits) not in _COMPACT_FORMATS or not "19" < digits < "22":
        return np.full(len(values), np.nan)
    texts = [text if len(text := f"{value:.15g}") == len(digits) else "" for value in values]
    timestamps = pd.to_datetime(texts, format=_COMPACT_FORMATS[len(digits)], errors="coerce")
    return np.asarray((timestamps - pd.Timestamp(0)).total_seconds())


def _strip_accents(text: str) -> str:
    return re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text)).casefold()


def _normalize_timestamp(text: str) -> str:
    if duration := _DURATION.fullmatch(text):
        return f"{24 * int(duration[1]) + int(duration[2])}{duration[3]}"
    for pattern, template in _TIMESTAMP_REWRITES.items():
        if match := pattern.fullmatch(text):
            return match.expand(template)
    return text


def _split_timestamp(text: str) -> tuple[str, str]:
    """Split a cell into its date and its time."""
    colon = text.find(":")
    if colon < 0:
        return text, ""
    day = text[:colon].rstrip("0123456789")
    return day.rstrip(" T,_@-"), text[len(day) :]


def _parse_clock(text: str) -> tuple[float, float]:
    """Return seconds into the day and seconds ahead of UTC."""
    if not text:
        return math.nan, 0.0
    match = _CLOCK.fullmatch(text)
    if match is None or int(match[2]) > 59 or int(match[3] or 0) > 60:
        return math.nan, math.nan
    hours, minutes, seconds, fraction, meridiem, sign, zone_hours, zone_minutes = match.groups("")
    hour = int(hours) % 12 + 12 * (meridiem in "pP") if meridiem else int(hours)
    if fraction and not seconds:  # 12:34.5 is minutes and seconds
        hour, minutes, seconds = 0, hours, minutes
    offset = int(sign + zone_hours) * 3600 + int(sign + (zone_minutes or "0")) * 60 if sign else 0
    return hour * 3600 + int(minutes) * 60 + float(f"{seconds or 0}.{fraction}"), offset


def _parse_days(
    texts: list[str], order: str | None, label: str, notes: list[str], is_log: bool
) -> Floats:
    def parse_in_order(order: str) -> Floats:
        return np.array([_parse_day(text, order) for text in texts], float)

    def measure_span(order: str) -> float:
        return float(np.ptp(days_by_order[order][np.isfinite(days_by_order[order])]))

    # Bare numbers in a header may be item codes.
    if not any(map(str.isdecimal, texts)) and (weeks := expand_weeks(texts)):
        notes.append(f"Read {label} as a year and a week number.")
        texts = weeks
    days_by_order = {candidate: parse_in_order(candidate) for candidate in DATE_ORDERS}
    is_date = np.asarray(np.isfinite(list(days_by_order.values())).any(axis=0))
    if not is_date.any():
        return days_by_order["dmy"]
    yearless = [
        index for index, text in enumerate(texts) if is_date[index] and _SHORT_MONTH.fullmatch(text)
    ]
    # Jan-24, Feb-24 are months, but Jan-24, Jan-25 are days.
    if len(yearless) > 1 and np.median(np.diff(np.sort(days_by_order["dmy"][yearless]))) > 300:
        raise InputError(
            f"The dates in {label}, such as {texts[yearless[0]]!r}, have no year. Add it."
        )
    is_invalid = {key: is_date & np.isnan(days) for key, days in days_by_order.items()}
    valid_orders = [key for key in ([order] if order else DATE_ORDERS) if not is_invalid[key].any()]
    if not valid_orders:
        tried = [order] if order else ["dmy", "mdy"]
        causes = [f"{texts[int(np.argmax(is_invalid[key]))]!r} is not {key}" for key in tried]
        raise InputError(
            f"The dates in {label} do not follow one order: {' and '.join(causes)}. "
            "Correct them or `date_order`."
        )
    if len(valid_orders) > 1 and "ymd" in valid_orders:
        # Two-digit years come last unless that scatters the dates over many years.
        is_scattered = min(map(measure_span, valid_orders[:-1])) > 5 * max(measure_span("ymd"), 30)
        valid_orders = ["ymd"] if is_scattered else valid_orders[:-1]
    first, last = days_by_order[valid_orders[0]], days_by_order[valid_orders[-1]]
    is_different = is_date & (first != last)
    if not is_different.any() or (is_log and len(np.unique(first[is_date])) == 1):
        return first
    example = texts[int(np.argmax(is_different))]
    if "." in example:  # no country writes the month first with dots
        return days_by_order["dmy"]
    if is_log and measure_span(shortest := min(valid_orders, key=measure_span)) < np.count_nonzero(
        is_date
    ):
        notes.append(f"Read the dates in {label} as {shortest}, which makes the days consecutive.")
        return days_by_order[shortest]
    raise InputError(
        f"The dates in {label}, such as {example!r}, could be day-first or month-first. "
        'Pass `date_order="dmy"` or `date_order="mdy"`.'
    )


def _parse_day(text: str, order: str) -> float:
    """Return days since 1970. A week or a month is its first day."""
    if len(text) > 40:
        return math.nan
    text = _WEEKDAY.sub("", re.sub("[年月]", "-", _strip_accents(text))).strip(" ,-日")
    try:
        if week := _WEEK.fullmatch(text):
            date = datetime.date.fromisocalendar(
                int(week[1] or week[4]), int(week[2] or week[3]), 1
            )
        else:
            year, month, day = _split_date_fields(text, order)
            century = {2: 1900 if int(year) > 68 else 2000, 4: 0}[len(year)]
            date = datetime.date(century + int(year), int(month), int(day))
    except ValueError, KeyError, OverflowError:
        return math.nan
    return date.toordinal() - _EPOCH_ORDINAL if 1900 <= date.year < 2200 else math.nan


def _split_date_fields(text: str, order: str) -> tuple[str, str, str]:
    """Return year, month and day. Raises ValueError or KeyError for other text."""
    if triple := _THREE_NUMBERS.fullmatch(text):
        if len(triple[1]) == 4:
            order = "ymd"
        fields = dict(zip(order, triple.group(1, 3, 4), strict=True))
        return fields["y"], fields["m"], fields["d"]
    if month := _MONTH.fullmatch(text):
        return month[1] or month[4], month[2] or month[3], "1"
    if quarter := _QUARTER.fullmatch(text):
        return quarter[1] or quarter[4], str(3 * int(quarter[2] or quarter[3]) - 2), "1"
    text = re.sub(r"(?<=\d)(st|nd|rd|th|er)\b|\b(of|de)\b", "", text)
    (name,) = re.findall(r"[^\W\d_]+", text)
    numbers = re.findall(r"\d+", text)
    if len(numbers) == 1 and (len(numbers[0]) == 4 or _SHORT_MONTH.fullmatch(text)):
        return numbers[0], str(_MONTHS[name]), "1"
    day, year = reversed(numbers) if numbers and len(numbers[0]) == 4 else numbers
    return year, str(_MONTHS[name]), day
