"""Decode a text file and split it into cells."""

import csv
import io
import itertools
import re
from collections import Counter

import pandas as pd
lazy import chardet

from plants.errors import InputError
from qcontrol.readers.tables.cells import HEAD_ROW_COUNT, LIMITS, CellGrid, require_within_limit
from qcontrol.readers.tables.numbers import Texts
from qcontrol.readers.tables.serial_monitor import convert_serial_output

_CODE_PAGES = ["cp1252", "cp1250", "cp1251", "gb18030"]
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", *_CODE_PAGES]
_PRIOR_WEIGHTS = {"cp1252": 2}  # a lone symbol, such as the pound sign, is a letter elsewhere
_DELIMITERS = "\t;|,"  # in order of preference: commas also occur inside values
_DECIMAL_COMMA_ROW = re.compile(r"[-+]?\d+(,[\deE+-]+)?( [-+]?\d+(,[\deE+-]+)?)*")


def open_text(raw: bytes, name: str, encoding: str | None, notes: list[str]) -> io.TextIOWrapper:
    """Check the limits on lines, and return a stream that decodes `raw`."""
    start, max_length = 0, LIMITS["bytes in one line"]
    end = len(raw.rstrip(b"\0"))  # loggers preallocate their files
    while end - start > max_length:
        newline = max(raw.rfind(byte, start, start + max_length + 1) for byte in b"\r\n")
        if newline < 0:
            require_within_limit(max_length + 1, "bytes in one line", name)
        start = newline + 1
    if encoding is None:
        encoding = _detect_encoding(raw)
        if encoding in _CODE_PAGES:
            notes.append(f"Decoded {name} as {encoding}. If names look wrong, pass `encoding`.")
    try:
        return io.TextIOWrapper(io.BytesIO(raw), encoding)
    except LookupError:
        raise InputError(f"`encoding` must name a text encoding; got {encoding!r}.") from None


def read_text_cells(raw: bytes, name: str, encoding: str | None, notes: list[str]) -> CellGrid:
    """Read delimited text or a serial monitor's output."""
    row_count = max(raw.count(b"\n"), raw.count(b"\r"))
    require_within_limit(row_count, "rows", name)
    stream = open_text(raw, name, encoding, notes)
    try:
        return _split_cells(stream, row_count, name)
    except UnicodeError:
        raise InputError(
            f"{name} is neither a workbook nor {stream.encoding} text. Pass its `encoding`."
        ) from None
    except (csv.Error, pd.errors.ParserError) as error:
        cause = str(error).rpartition("error: ")[2].strip()
        raise InputError(
            f"{name} is not a regular table ({cause}). Check for a stray delimiter or quote."
        ) from None


def _detect_encoding(raw: bytes) -> str:
    sample = raw[:1000]
    if b"\0" not in sample and (first := not raw.isascii() and re.search(rb"[\x80-\xff]", raw)):
        # The distinct words are the evidence, which rows of digits would dilute.
        start = max(0, first.start() - 100)
        stop = raw.find(b"\n", start + 2**20) + 1 or len(raw)
        words = re.split(rb"[,;\t\r\n]", raw[start : min(stop, start + 2**22)])
        sample = b"".join(word + b"\n" for word in dict.fromkeys(words) if not word.isascii())
    results = chardet.detect_all(
        sample, ignore_threshold=True, include_encodings=_ENCODINGS, compat_names=False
    )
    scores = {result["encoding"] or "utf-8": result["confidence"] for result in results}
    return max(scores, key=lambda encoding: scores[encoding] * _PRIOR_WEIGHTS.get(encoding, 1))


def _detect_delimiter(lines: list[str]) -> str:
    if declared := re.fullmatch(r'"?sep=([,;|\t])"?\s*', lines[0]):
        return declared[1]
    sniffer = csv.Sniffer()
    sniffer.preferred = [*_DELIMITERS, " "]
    try:
        return sniffer.sniff(_select_sample(lines), _DELIMITERS + " ").delimiter
    except csv.Error:  # a single column
        return "\t"


def _select_sample(lines: list[str]) -> str:
    """Return a typical row and its header, since the sniffer needs lines that agree."""
    lines = [re.sub(r'"[^"]*"|["\']', "x", line[:2000]) for line in lines if line.strip()]
    lines = [re.sub(" +", " ", line.strip(" \n")) for line in lines]
    counts = [tuple(map(line.count, _DELIMITERS)) for line in lines]
    weights: Counter[tuple[int, ...]] = Counter()  # in a short file, titles outnumber the rows
    for line, count in zip(reversed(lines), reversed(counts), strict=True):
        weights[count] += 1 + any(count) + bool(re.search(r"\d", line))
    modal = weights.most_common(1)[0][0]
    rows = [row for row, count in enumerate(counts) if count == modal]
    typical, header = lines[rows[len(rows) // 2]], max(rows[0] - 1, 0)
    if _DECIMAL_COMMA_ROW.fullmatch(typical) and (" " in typical or "," not in lines[header]):
        return typical.replace(",", ".")
    is_aligned = any(0 < count == other for count, other in zip(modal, counts[header], strict=True))
    return f"{lines[header]}\n{typical}" if is_aligned else typical


def _split_cells(stream: io.TextIOWrapper, row_count: int, name: str) -> CellGrid:
    def read_head() -> list[str]:
        lines = list(itertools.islice(stream, HEAD_ROW_COUNT))
        stream.seek(0)
        return [line.lstrip("\ufeff").replace("\0", "") for line in lines]

    lines, names = read_head(), None
    if not any(line.strip() for line in lines):
        raise InputError(f"{name} is empty.")
    if converted := convert_serial_output(lines, stream):
        text, names = converted
        stream = io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8")
        lines = read_head()
    delimiter = "," if converted else _detect_delimiter(lines)
    head = [" ".join(line.split()) for line in lines] if delimiter == " " else lines
    field_counts = list(map(len, csv.reader(head, delimiter=delimiter, skipinitialspace=True)))
    require_within_limit(max(field_counts), "columns", name)
    require_within_limit(max(field_counts) * row_count, "cells", name)
    frame = pd.read_csv(
        stream,
        sep=r"\s+" if delimiter == " " else delimiter,
        header=None,
        names=range(max(field_counts) + 1),  # a spare column takes a late trailing delimiter
        dtype=object,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    columns = [column.to_numpy(copy=True) for _, column in frame.items()]
    if delimiter == " ":
        _rejoin_names(columns, lines, field_counts)
    return CellGrid(columns, delimiter, field_counts, names)


def _rejoin_names(columns: list[Texts], lines: list[str], field_counts: list[int]) -> None:
    """Undo the splitting of names such as ``Time (s)`` in a space-delimited file."""
    width = Counter(filter(None, field_counts)).most_common(1)[0][0]
    has_clock = ":" in columns[min(1, width - 1)][len(field_counts) - 1]
    for row, (line, field_count) in enumerate(zip(lines, field_counts, strict=False)):
        text = line.strip().lstrip("#% ")
        if field_count in (0, width) or text[:1].isdigit():
            continue
        for names in (
            ["date"] * (has_clock and field_count == width - 1) + text.split(),
            re.split(r"\s{2,}|\t", text),
            re.split(r"\s+(?![\s(\[])", text),
            re.findall(r"[^\s(\[][^(\[]*[(\[][^)\]]*[)\]]", text),
        ):
            if len(names) == width:
                for index, column in enumerate(columns):
                    column[row] = names[index] if index < width else ""
                field_counts[row] = width
                break
