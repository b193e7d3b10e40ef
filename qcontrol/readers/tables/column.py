"""One column of a table, parsed as text, numbers or dates."""

import contextlib
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from plants.arrays import Floats, Ints
from plants.errors import InputError
from qcontrol.readers.tables.cells import classify_cell, escape_controls, format_cell
from qcontrol.readers.tables.dates import (
    SECONDS_PER_DAY,
    Timestamps,
    expand_compact_days,
    expand_serial_days,
    expand_weeks,
    parse_numeric_dates,
    parse_timestamps,
)
from qcontrol.readers.tables.numbers import (
    AMBIGUOUS_THOUSANDS,
    BOOLEANS,
    CURRENCY,
    MISSING_MARKERS,
    Texts,
    find_ambiguous_dot,
    find_decimal_marks,
    has_sap_padding,
    match_number,
    parse_floats,
    parse_number,
)
from qcontrol.readers.tables.units import normalize_name, normalize_unit, split_unit

Dates = NDArray[np.datetime64]

_SAMPLE_SIZE = 200
_REMEDIES = {
    "number": "Correct it",
    "date": "Write days as 2024-01-31, weeks as 2024-W05 and months as 2024-01,",
    "time": "Write it as 2024-01-31 23:59:58, as 23:59:58 or in seconds,",
}
_WEEK_NAME = re.compile(r"(iso|cal|calendar|fiscal|year|yr)?(week|wk|kw|woche)(no|nr|number|id)?")


@dataclass
class SourceInfo:
    """What the columns of one table share.

    `decimal_mark` is empty if unknown, and the delimiter's default unless `is_mark_proven`.
    """

    name: str
    path: Path | None = None
    decimal_mark: str = "."
    is_mark_proven: bool = False
    delimiter: str = ""
    notes: list[str] = field(default_factory=list)


@dataclass(eq=False)
class Column:
    """A column of a `Table`, at a `position` from 1. Parsing it appends to the table's notes.

    `unit` is from the header, a units row or, once parsed as numbers, the cells.
    """

    name: str
    position: int
    unit: str
    _cells: NDArray[Any] = field(repr=False)
    _source: SourceInfo = field(repr=False)
    _line_numbers: Ints = field(repr=False)

    @property
    def row_count(self) -> int:
        """The number of cells."""
        return len(self._cells)

    @property
    def label(self) -> str:
        """The column's name, for messages."""
        return f"column {self.name if self.name == str(self.position) else repr(self.name)}"

    @cached_property
    def kind(self) -> str:
        """The modal cell type: "number", "date", "clock", "boolean", "text" or "empty"."""
        if self._cells.dtype.kind in "mM":
            return "date" if self._cells.dtype.kind == "M" else "clock"
        counts = Counter(map(classify_cell, self._sample))
        if set(counts) <= {"empty"}:
            counts = Counter(map(classify_cell, self._distinct[1][:_SAMPLE_SIZE]))
        del counts["empty"]
        return counts.most_common(1)[0][0] if counts else "empty"

    @property
    def has_currency(self) -> bool:
        """Whether the numbers have a currency, as $2.50 does."""
        matches = filter(None, map(match_number, self._sample))
        return any(CURRENCY.match(match["unit"] or "") for match in matches)

    @cached_property
    def is_boolean(self) -> bool:
        """Whether the cells are true or false in any spelling, Y and N included."""
        if self.kind != "text":
            return self.kind == "boolean"
        return {text.casefold() for text in self._distinct[1]} <= BOOLEANS.keys() | MISSING_MARKERS

    def format_location(self, row: int | np.integer) -> str:
        """Describe the location of a cell, for a message. `row` counts from 0."""
        noun = "line" if self._source.path else "row"
        return f"{noun} {self._line_numbers[row]}, {self.label} of {self._source.name}"

    def select_rows(self, rows: Ints) -> Self:
        """Return the column of the cells at the ascending indices `rows`."""
        if len(rows) == self.row_count:
            return self  # keeps what has been parsed
        return replace(self, _cells=self._cells[rows], _line_numbers=self._line_numbers[rows])

    def append_columns(self, others: Sequence[Column]) -> Self:
        """Return this column followed by the cells of `others`."""
        if not others:
            return self
        columns: list[Column] = [self, *others]
        cells = np.concatenate([column._cells for column in columns])
        line_numbers = np.concatenate([column._line_numbers for column in columns])
        return replace(self, _cells=cells, _line_numbers=line_numbers)

    def get_texts(self) -> Texts:
        """Return the cells as written, leading zeros included, without surrounding spaces."""
        codes, labels = self.factorize()
        return labels[codes]

    def factorize(self) -> tuple[Ints, Texts]:
        """Return a code for each row, and the distinct texts in order of first appearance."""
        codes, texts = self._distinct
        normalized = np.array([unicodedata.normalize("NFC", text) for text in texts], object)
        merged_codes, labels = pd.factorize(normalized)
        return merged_codes[codes], labels

    def parse_numbers(self, *, strict: bool = False) -> Floats:
        """Parse the cells as numbers, with NaN for an empty one, 1 for true and 0 for false.

        Other text, such as "Bad", is NaN and noted. It is an error if `strict`, or if the
        column has no number at all.
        """
        is_infinite = np.abs(self._values) > 1e300  # historians mark a fault by the largest float
        values = np.where(is_infinite, np.nan, self._values)
        self._reject_ambiguous_dot(is_always_ambiguous=False)
        if self._cells.dtype.kind not in "biuf" or is_infinite.any():
            self._report_unparsed(values, "number", strict)
        return values

    def parse_finite_numbers(self) -> Floats:
        """Parse the cells as numbers, without the missing ones."""
        values = self.parse_numbers()
        return values[np.isfinite(values)]

    def parse_quantities(self, *, strict: bool = False) -> Floats:
        """Parse counts of goods, where 1.200 is as likely to be 1200 as 1.2."""
        self.reject_ambiguous_thousands()
        return self.parse_numbers(strict=strict)

    def reject_ambiguous_thousands(self) -> None:
        """Reject 1.200 where nothing shows what the dot means, not even a comma delimiter."""
        self._reject_ambiguous_dot(is_always_ambiguous=self._source.delimiter != ",")

    def parse_numbers_and_units(self) -> tuple[Floats, Texts]:
        """Return each cell's number, or NaN, and the unit written after it, which may vary."""
        codes, texts = self._distinct
        matches = list(map(match_number, texts))
        units = np.array([(match and match["unit"]) or "" for match in matches], object)
        magnitudes = [
            match[0][: match.start("unit")].strip() if match and match["unit"] else text
            for match, text in zip(matches, texts, strict=True)
        ]
        return self._parse_texts(np.array(magnitudes, object))[codes], units[codes]

    def parse_dates(self, order: str | None = None, *, strict: bool = False) -> Dates:
        """Parse the cells as local ``datetime64[ms]``, with NaT for an empty one.

        `order` is "dmy", "mdy" or "ymd"; without it, an ambiguous column is an error. A week
        or a month is its first day. Other text is treated as among numbers.
        """
        if self._cells.dtype.kind == "M":
            return self._cells.astype("datetime64[ms]")
        codes, texts = self._distinct[0], self._distinct[1].tolist()
        notes, seconds = self._source.notes, np.full(len(codes), np.nan)
        is_weekly = _WEEK_NAME.fullmatch(normalize_name(split_unit(self.name)[0]))
        expanded = expand_weeks(texts, is_weekly=True) if is_weekly else None
        expanded = expanded or expand_compact_days(texts, order, self.label)
        expanded = expanded or expand_serial_days(texts)
        if not expanded and self.kind == "number":
            numbers = self._parse_texts(self._distinct[1])
            seconds = parse_numeric_dates(numbers, self.label, notes)[codes]
        if np.isnan(seconds).all():  # 01.2024 resembles a number
            seconds = parse_timestamps(expanded or texts, order, self.label, notes).local[codes]
        self._report_unparsed(seconds, "date", strict)
        return convert_to_dates(seconds)

    def parse_times(self, order: str | None = None) -> Timestamps:
        """Parse a log's timestamps or times of day, of which only the differences matter."""
        if self._cells.dtype.kind in "mM":
            is_dated = self.kind == "date"
            durations = self._cells - np.datetime64(0, "s") if is_dated else self._cells
            seconds = durations / np.timedelta64(1, "s")
            day = np.floor(seconds / SECONDS_PER_DAY) * is_dated
            return Timestamps(day, seconds - day * SECONDS_PER_DAY, np.zeros(len(day)))
        codes, texts = self._distinct
        parts = parse_timestamps(texts.tolist(), order, self.label, self._source.notes, is_log=True)
        day = parts.day[codes] if self.kind == "date" else parts.clock[codes] * 0
        self._report_unparsed(day, "time", strict=False)
        return Timestamps(day, parts.clock[codes], parts.offset[codes])

    @cached_property
    def _sample(self) -> list[str]:
        cells = self._cells[~pd.isna(self._cells)] if self._cells.dtype != object else self._cells
        return list(map(format_cell, cells[:: max(1, len(cells) // _SAMPLE_SIZE)]))

    @cached_property
    def _distinct(self) -> tuple[Ints, Texts]:
        """Each row's code and each code's text, so that a value is parsed only once."""
        codes, values = pd.factorize(self._cells)
        texts = [(value if type(value) is str else format_cell(value)).strip() for value in values]
        if not "".join(texts).isprintable():
            texts = list(map(escape_controls, texts))
        return codes, np.array(texts + [""] * bool((codes < 0).any()), object)

    @cached_property
    def _values(self) -> Floats:
        if self._cells.dtype.kind in "biuf":
            return self._cells.astype(float)
        if self._source.decimal_mark == "." and self._source.path and "_distinct" not in vars(self):
            with contextlib.suppress(ValueError):  # the fast path for plain numbers
                return self._cells.astype(float)
        codes, texts = self._distinct
        return self._parse_texts(texts)[codes]

    def _parse_texts(self, texts: Texts) -> Floats:
        sample = map(match_number, texts[:: max(1, len(texts) // _SAMPLE_SIZE)])
        if find_decimal_marks(sample).keys() == {","} and "." not in "".join(texts):
            texts = np.array([text.replace(",", ".") for text in texts], object)  # the fast path
        values = parse_floats(texts)
        is_float = np.isfinite(values)
        matches = list(map(match_number, texts[~is_float]))
        mark = self._select_decimal_mark(texts[is_float], matches)
        if mark == ",":
            values[is_float] = [float(text.replace(".", "")) for text in texts[is_float]]
        counts = Counter(match["unit"] for match in matches if match and match["unit"])
        has_unit = 2 * counts.total() > is_float.sum()
        self.unit = counts.most_common(1)[0][0] if has_unit else self.unit
        others = [unit for unit in counts if normalize_unit(unit) != normalize_unit(self.unit)]
        if has_unit and others:
            raise InputError(
                f"The {self.label} of {self._source.name} mixes the units {self.unit} and "
                f"{others[0]}. Convert it to one."
            )
        values[~is_float] = [
            parse_number(match, mark)
            if match and match["unit"] not in others
            else BOOLEANS.get(text.casefold(), np.nan)
            for match, text in zip(matches, texts[~is_float], strict=True)
        ]
        return values

    def _select_decimal_mark(self, floats: Texts, matches: list[re.Match[str] | None]) -> str:
        """Decide between 1,234.5 and 1.234,5 from the column, then from the rest of the file."""
        source, marks = self._source, find_decimal_marks(matches)
        decimals = (
            text for text in floats if "." in text and not AMBIGUOUS_THOUSANDS.fullmatch(text)
        )
        if example := next(decimals, None):
            marks["."] = example
        if len(marks) > 1:
            raise InputError(
                f"The numbers in {self.label} of {source.name} mix decimal points ({marks['.']}) "
                f"and decimal commas ({marks[',']}). Use one."
            )
        has_evidence = marks or source.is_mark_proven or len(floats)
        if not has_evidence and has_sap_padding(matches, source.delimiter):
            return ","
        if marks or source.decimal_mark:
            return next(iter(marks), source.decimal_mark)
        ambiguous = [match[0] for match in matches if match and "," in match["digits"]]
        if source.delimiter == ";":
            ambiguous += [text for text in floats if "." in text]
        if ambiguous:
            raise self._build_mark_error(ambiguous[0])
        return "."

    def _reject_ambiguous_dot(self, *, is_always_ambiguous: bool) -> None:
        if self._source.is_mark_proven or not self._source.delimiter:
            return
        if any("." in text for text in self._sample):  # the sample decides most columns
            if not find_ambiguous_dot(self._sample, is_always_ambiguous=True):
                return
        elif "." not in "".join(self._cells):
            return
        if example := find_ambiguous_dot(
            self._distinct[1], is_always_ambiguous=is_always_ambiguous
        ):
            raise self._build_mark_error(example)

    def _build_mark_error(self, example: str) -> InputError:
        return InputError(
            f"In {self.label} of {self._source.name}, {example} could have a decimal mark or a "
            "thousands mark. Save the file without thousands marks, or as xlsx."
        )

    def _report_unparsed(self, values: Floats, expected: str, strict: bool) -> None:
        """Note or reject the cells that are not empty, yet gave no value."""
        rows = np.flatnonzero(~np.isfinite(values))
        parsed_count = len(values) - len(rows)
        if not len(rows):
            return
        codes, texts = self._distinct
        missing = [
            code for code in np.unique(codes[rows]) if texts[code].casefold() in MISSING_MARKERS
        ]
        if not len(rows := rows[~np.isin(codes[rows], missing)]):
            return
        problem = (
            f"{texts[codes[rows[0]]][:40]!r} in {self.format_location(rows[0])} is not a {expected}"
        )
        # A sensor can fail for most of a log, but mostly invalid dates are misread ones.
        if strict or not parsed_count or (expected != "number" and len(rows) > parsed_count / 2):
            raise InputError(f"{problem}. {_REMEDIES[expected]} or choose another column.")
        others = f", nor are {len(rows) - 1:,} more cells there" if len(rows) > 1 else ""
        if (note := f"{problem}{others}: treated as missing.") not in self._source.notes:
            self._source.notes.append(note)


def convert_to_dates(seconds: Floats) -> Dates:
    """Convert seconds since 1970 to dates, with NaT for NaN."""
    is_valid = np.abs(seconds) < 1e11
    milliseconds = np.round(np.where(is_valid, seconds, 0) * 1000).astype(np.int64)
    return np.where(is_valid, milliseconds.astype("datetime64[ms]"), np.datetime64("NaT", "ms"))
