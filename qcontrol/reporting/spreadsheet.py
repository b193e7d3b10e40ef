"""Write a table as CSV in which users' text stays text in a spreadsheet."""

import csv
import io
import math
from collections.abc import Iterable, Sequence

_FORMULA_PREFIXES = ("=", "+", "-", "@")


def encode_csv(header: Sequence[object], rows: Iterable[Sequence[object]]) -> bytes:
    """Return the content of a CSV file.

    Text that a spreadsheet would run as a formula gets a leading apostrophe. None and NaN are
    empty cells. The file is UTF-8, with a byte-order mark for Excel unless it is ASCII.
    """
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(map(_escape_cell, header))
    writer.writerows(map(_escape_cell, row) for row in rows)
    text = buffer.getvalue()
    return text.encode("ascii" if text.isascii() else "utf-8-sig", errors="replace")


def _escape_cell(value: object) -> object:
    if isinstance(value, str):
        return f"'{value}" if value.lstrip().startswith(_FORMULA_PREFIXES) else value
    return "" if isinstance(value, float) and math.isnan(value) else value
