"""Convert a serial monitor's output to CSV, line for line."""

import re
from collections import Counter
from collections.abc import Iterable

from qcontrol.readers.tables.cells import classify_cell
from qcontrol.readers.tables.units import is_unit

_TIMESTAMP_NAME = "received"
_COMMENT = "//message"  # dropped and noted like any comment
_TIME = r"(?:[\d./-]{8,10}[ T])?\d\d?:\d\d:\d\d(?:[.:]\d+)?"
_PREFIX = re.compile(rf"\s*(?:({_TIME}) ?-?>|\[({_TIME})\](?![,;|]))")
_ASSIGNMENT = re.compile(r"=|(?<!\d\d:\d\d):(?!\d\d:\d\d)")


def convert_serial_output(
    head: list[str], lines: Iterable[str]
) -> tuple[str, list[str] | None] | None:
    """Return `lines` as CSV with the names that they give, or None if `head` is a plain table.

    The recognized forms are ``12:58:00.123 -> 40,60.5`` and ``pwm:40 temp:60.5``.
    """
    parts = [_split_timestamp(line[:2000]) for line in head if line.strip()]
    has_timestamps = 2 * sum(bool(timestamp) for timestamp, _ in parts) > len(parts)
    body = [text for _, text in parts[len(parts) // 2 :][-30:] if text]
    keys = [
        tuple(record)
        for record in map(_parse_assignments, body)
        if sum(classify_cell(value) == "number" for name, value in record.items() if name) > 1
    ]
    is_keyed = 2 * max(Counter(keys).values(), default=0) > len(body)
    if not (is_keyed or (has_timestamps and body)):
        return None
    names = list(dict.fromkeys(name for key in keys for name in key))
    width = Counter(len(_split_values(text)) for text in body).most_common(1)[0][0]

    def convert_line(line: str) -> str:
        timestamp, text = _split_timestamp(line)
        if is_keyed:
            record = _parse_assignments(text)
            values = [record.get(name, "") for name in names]
            is_valid = any(values)
        else:
            values = _split_values(text)
            is_valid = bool(timestamp)  # otherwise the capture started within the line
            if not text[:1].isdigit() and "number" not in map(classify_cell, values):
                timestamp, is_valid = _TIMESTAMP_NAME, len(values) == width
        if not is_valid:
            return _COMMENT if text else ""
        return ",".join(f'"{value}"' for value in [timestamp] * has_timestamps + values)

    header = [_TIMESTAMP_NAME] * has_timestamps + names if is_keyed else None
    return "\n".join(map(convert_line, lines)), header


def _split_timestamp(line: str) -> tuple[str, str]:
    line = line.lstrip("\ufeff").replace("\0", "").replace('"', "")
    prefix = _PREFIX.match(line)
    return (prefix[1] or prefix[2], line[prefix.end() :].strip()) if prefix else ("", line.strip())


def _split_values(text: str) -> list[str]:
    return text.split(next((delimiter for delimiter in "\t;|," if delimiter in text), None))


def _parse_assignments(text: str) -> dict[str, str]:
    """Return a line's values by name, or nothing if it has other cells. The first may be bare."""
    name, *pieces = (piece.strip() for piece in _ASSIGNMENT.split(text.strip("{}")))
    if not pieces:
        return {}
    record = {}
    if leading := re.fullmatch(r"(\d[\d:./ T-]*)[\s,;|]+([^\W\d].*)", name):
        record[""], name = leading[1].strip(), leading[2]
    for piece in pieces[:-1]:  # a value and the next name, such as "60.5 °C Set point"
        if len(parts := re.split(r"\s*[,;|\t]\s*|\s{2,}", piece, maxsplit=1)) < 2:
            words = piece.split()
            length = 1 + (len(words) > 2 and is_unit(words[1]))
            parts = [" ".join(words[:length]), " ".join(words[length:])]
        record[name], name = parts
    record[name] = pieces[-1].rstrip(",;| ")
    return {} if re.search(r"[,;|\t]", "".join([*record, *record.values()])) else record
