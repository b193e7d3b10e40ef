"""Read the cells of an Excel or OpenDocument workbook."""

import io
import re
import zipfile
import zlib
from collections import Counter
from xml.parsers import expat

import numpy as np
from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    SheetVisibleEnum,
)

from plants.errors import InputError
from qcontrol.readers.tables.cells import (
    HEAD_ROW_COUNT,
    LIMITS,
    CellGrid,
    format_cell,
    require_within_limit,
)


def read_workbook_cells(raw: bytes, name: str, notes: list[str]) -> CellGrid:
    """Read the largest visible sheet. An error cell is its text, such as ``#REF!``."""
    sheets, cell_count = [], 0
    try:
        if raw.startswith(b"PK"):
            archive = zipfile.ZipFile(io.BytesIO(raw))
            if not _is_clearly_within_limits(archive):
                _SizeScanner(name).scan_archive(archive)
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(raw))
        for metadata in workbook.sheets_metadata:
            if metadata.visible == SheetVisibleEnum.Visible:
                sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=False)
                cell_count += sheet.total_height * sheet.total_width  # binary formats have no scan
                require_within_limit(cell_count, "workbook cells", name)
                sheets += [sheet] * (sheet.start is not None)
    except InputError:
        raise
    except (
        *(CalamineError, zipfile.BadZipFile, zlib.error, expat.ExpatError),
        *(EOFError, LookupError, RuntimeError, ValueError),
    ) as error:
        raise InputError(
            f"{name} is damaged or not a workbook ({str(error)[:200]!r}). Save the table as CSV."
        ) from None
    if not sheets:
        raise InputError(f"{name} is empty.")
    sheet, *others = sorted(sheets, key=lambda sheet: -sheet.height * sheet.width)
    for other in others:
        if (header := _find_header(other)) and header == _find_header(sheet):
            raise InputError(
                f"The sheets {sheet.name!r} and {other.name!r} of {name} have the same columns. "
                "Put their rows on one sheet, or hide the sheets to exclude."
            )
    if others:
        notes.append(f"Read the sheet {sheet.name!r}, the largest of {len(sheets)} in {name}.")
    rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    columns = [
        np.array(
            [cell.value if isinstance(cell, CellError) else format_cell(cell) for cell in cells],
            object,
        )
        for cells in zip(*rows, strict=True)
    ]
    return CellGrid(columns, "", [len(columns)] * HEAD_ROW_COUNT)


def _find_header(sheet: CalamineSheet) -> list[str]:
    rows = ([str(cell) for cell in row if cell != ""] for row in sheet.to_python(nrows=10))
    return next((row for row in rows if 2 * len(row) > sheet.width), [])


def _is_clearly_within_limits(archive: zipfile.ZipFile) -> bool:
    """Bound the size of an xlsx file in Excel's own notation, much faster than `_SizeScanner`."""
    if sum(part.file_size for part in archive.infolist()) > 2**28:
        return False
    cell_count = shared_count = max_length = 0
    for part in archive.infolist():
        data = archive.read(part) if part.filename.casefold().endswith(".xml") else b""
        if "sharedstrings" in part.filename.casefold():
            max_length = max(max_length, *map(len, data.split(b"</si>")))
        elif b"sheetData" in data or b"table-cell" in data:
            rows = re.findall(rb'<c r="[A-Z]+(\d+)"', data)
            if (
                not rows
                or len(rows) != data.count(b"<c ")
                or re.search(rb"c(?<=[<:]c)(?:[>\t\r\n]|(?<=:c) )", data)
            ):
                return False
            columns = set(re.findall(rb'<c r="([A-Z]+)', data))
            cell_count += max(map(int, rows)) * max(
                _parse_column_letters(letters.decode()) for letters in columns
            )
            shared_count += data.count(b'"s"') + data.count(b"'s'")
    is_text_small = shared_count * max_length <= LIMITS["characters in workbook cells"]
    return is_text_small and cell_count <= LIMITS["workbook cells"]


def _parse_column_letters(letters: str) -> int:
    return sum((ord(letter) - ord("@")) * 26**power for power, letter in enumerate(letters[:-9:-1]))


class _SizeScanner:
    """Measures the XML of an xlsx or ods file as a stream, before calamine allocates its cells.

    Calamine stores each sheet as a dense array, with a copy of a string in every cell that
    shares or repeats it, so a few kilobytes can demand gigabytes.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.cell_count = self.character_count = self.text_length = 0
        self.row = self.column = self.height = self.width = 0
        self.row_repeats = self.column_repeats = 1
        self.shared_lengths: list[int] = []
        self.shared_uses: Counter[int] = Counter()
        self.text, self.is_shared, self.has_value = "", False, False

    def scan_archive(self, archive: zipfile.ZipFile) -> None:
        require_within_limit(sum(part.file_size for part in archive.infolist()), "bytes", self.name)
        for part in archive.infolist():
            if part.file_size and part.filename.casefold().endswith(".xml"):
                parser = expat.ParserCreate()
                parser.StartElementHandler = self.start_element
                parser.EndElementHandler = self.end_element
                parser.CharacterDataHandler = self.add_text
                with archive.open(part) as stream:
                    parser.ParseFile(stream)
        for index, length in enumerate(self.shared_lengths):
            self.character_count += length * self.shared_uses[index]
        require_within_limit(self.character_count, "characters in workbook cells", self.name)

    def add_text(self, text: str) -> None:
        self.text_length += len(text)
        self.text = (self.text + text).strip()[:20]

    def start_element(self, tag: str, attributes: dict[str, str]) -> None:
        match tag.rpartition(":")[2]:
            case "c" | "si" | "table-cell" | "covered-table-cell":
                self.text, self.text_length = "", len(attributes.get("office:string-value", ""))
                self.is_shared = attributes.get("t") == "s"
                self.has_value = "office:value-type" in attributes
                self.column_repeats = int(attributes.get("table:number-columns-repeated", 1))
                self.column += self.column_repeats
                reference = attributes.get("r", "").upper()
                if letters := reference.rstrip("0123456789"):
                    self.row = int(reference[len(letters) :])
                    self.column = _parse_column_letters(letters)
            case "row" | "table-row":
                self.row_repeats = int(attributes.get("table:number-rows-repeated", 1))
                self.row, self.column = int(attributes.get("r", self.row + self.row_repeats)), 0
            case "s":  # a run of spaces
                self.text_length += int(attributes.get("text:c", 0))
            case "sheetData" | "table":
                self.cell_count += self.height * self.width
                self.row = self.height = self.width = 0

    def end_element(self, tag: str) -> None:
        match tag.rpartition(":")[2]:
            case "si":
                self.shared_lengths.append(self.text_length)
                require_within_limit(len(self.shared_lengths), "workbook cells", self.name)
            case "c" | "table-cell" | "covered-table-cell" if self.text_length or self.has_value:
                if self.is_shared:
                    self.shared_uses[int(self.text)] += 1
                self.character_count += self.text_length * self.row_repeats * self.column_repeats
                self.height, self.width = max(self.height, self.row), max(self.width, self.column)
                cell_count = self.cell_count + self.height * self.width
                require_within_limit(cell_count, "workbook cells", self.name)
