"""A file's cells as text, the type of a cell, and the size limits."""

import datetime
import re
from dataclasses import dataclass

from plants.errors import InputError
from qcontrol.readers.tables.dates import classify_timestamp
from qcontrol.readers.tables.numbers import BOOLEANS, CURRENCY, MISSING_MARKERS, Texts, match_number
from qcontrol.readers.tables.units import is_count_unit, is_unit

LIMITS = {
    "bytes": 2**30,
    "rows": 20_000_000,
    "columns": 20_000,
    "bytes in one line": 2_000_000,
    "cells": 200_000_000,
    "workbook cells": 20_000_000,
    "characters in workbook cells": 2**28,
}
HEAD_ROW_COUNT = 300  # the delimiter and the header are detected from these

_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


@dataclass(frozen=True)
class CellGrid:
    """Every cell of a file as text, column by column. Row i is line i + 1.

    `delimiter` is empty for a workbook. `field_counts` covers the first lines. `names` replaces
    the header where each line names its own values.
    """

    columns: list[Texts]
    delimiter: str
    field_counts: list[int]
    names: list[str] | None = None

    def get_row(self, row: int, limit: int | None = None) -> list[str]:
        """Return a row's cells, or its first `limit`, without surrounding spaces."""
        return [column[row].strip().lstrip("\ufeff") for column in self.columns[:limit]]


def require_within_limit(count: int, quantity: str, source_name: str) -> None:
    """Raise `InputError` if `count` exceeds ``LIMITS[quantity]``."""
    if count > LIMITS[quantity]:
        raise InputError(
            f"{source_name} must have at most {LIMITS[quantity]:,} {quantity}; got at least "
            f"{count:,}. Export a part of it."
        )


def format_cell(value: object) -> str:
    """Return a workbook's or a DataFrame's value as a text file would hold it."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e16:
        return str(int(value))
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(value.total_seconds(), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}"
    return str(value)


def escape_controls(text: str) -> str:
    """Replace control characters, which a terminal would execute, by spaces or visible escapes."""
    if text.isprintable():
        return text
    text = re.sub("[\t\r\n]+", " ", text)
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def classify_cell(text: str) -> str:
    """Return "empty", "number", "date", "clock", "boolean" or "text"."""
    folded = text.strip().casefold()
    if folded in MISSING_MARKERS:
        return "empty"
    if len(folded) > 1 and folded in BOOLEANS:
        return "boolean"
    if kind := (not folded.replace(".", "", 1).isdigit() and classify_timestamp(text.strip())):
        return kind
    if not (number := match_number(folded)):
        return "text"
    unit = number["unit"]
    if not unit or CURRENCY.match(unit) or (is_count_unit(unit) and " " in number[0]):
        return "number"
    is_code = len(unit) == 1 and number[0][:-1].isdigit() and unit not in "%s"  # such as 85123A
    return "number" if is_unit(unit) and not is_code else "text"
