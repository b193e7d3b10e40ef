import datetime
import zipfile

import numpy as np
import openpyxl
import pytest

from qcontrol import InputError
from qcontrol.readers.tables import workbook
from qcontrol.readers.tables.table import read_table


@pytest.fixture
def path(tmp_path):
    return tmp_path / "table.xlsx"


@pytest.fixture
def forbid_loading(monkeypatch):
    monkeypatch.setattr(workbook, "CalamineWorkbook", None)


def save_sheets(path, *sheets, hidden_index=None):
    book = openpyxl.Workbook()
    for index, rows in enumerate(sheets):
        sheet = book.create_sheet() if index else book.active
        sheet.sheet_state = "hidden" if index == hidden_index else "visible"
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def save_archive(path, parts):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return path


def save_ods(path, rows):
    media_type = "application/vnd.oasis.opendocument.spreadsheet"
    content = (
        "<office:document-content><office:body><office:spreadsheet>"
        f'<table:table table:name="a">{rows}</table:table>'
        "</office:spreadsheet></office:body></office:document-content>"
    )
    parts = {"mimetype": media_type, "META-INF/manifest.xml": "<manifest/>", "content.xml": content}
    return save_archive(path, parts | {"Configurations2/accelerator/current.xml": ""})


def format_ods_row(text, row_repeats, column_repeats):
    cell = (
        f' office:value-type="string"><text:p>{text}</text:p></table:table-cell>' if text else "/>"
    )
    return (
        f'<table:table-row table:number-rows-repeated="{row_repeats}"><table:table-cell '
        f'table:number-columns-repeated="{column_repeats}"{cell}</table:table-row>'
    )


def test_read_table_reads_largest_sheet(path):
    rows = [
        ["Sales"],
        [],
        [None, "date", "item", "n"],
        [None, datetime.date(2024, 1, 2), "007", 1.234],
        [None, datetime.datetime(2024, 1, 3, 12), 8, 2],
        [None, "Total", None, 3.234],
    ]
    table = read_table(save_sheets(path, [["Read me"]], rows))
    assert table.get_column("item").get_texts().tolist() == ["007", "8"]
    assert table.get_column("n").parse_numbers().tolist() == [1.234, 2]
    assert table.get_column(1).parse_dates()[1] == np.datetime64("2024-01-03T12")


def test_read_table_rejects_table_split_across_sheets(path):
    sheets = [[[f"Part {count}"], ["t", "u", "y"], *[[1, 2, 3]] * count] for count in (3, 2)]
    with pytest.raises(InputError, match="the same columns"):
        read_table(save_sheets(path, *sheets))
    assert len(read_table(save_sheets(path, *sheets, hidden_index=1))) == 3


@pytest.mark.parametrize("error", ["#REF!", "#VALUE!", "#DIV/0!", "#NAME?"])
def test_read_table_reads_error_cell_as_in_csv(path, read_content, error):
    rows = [["item", "n"], ["A", 3], ["B", error], ["C", 5]]
    csv_table = read_content("".join(f"{item},{value}\n" for item, value in rows))
    for table in (read_table(save_sheets(path, rows)), csv_table):
        assert table.get_column("n").get_texts().tolist() == ["3", error, "5"]
        with pytest.raises(InputError, match="line 3"):
            table.get_column("n").parse_numbers(strict=True)


@pytest.mark.usefixtures("forbid_loading")
@pytest.mark.parametrize(("sheet_count", "corner"), [(1, "XFD1048576"), (12, "ALL19000")])
def test_read_table_rejects_sparse_sheets_before_loading(path, sheet_count, corner):
    book = openpyxl.Workbook()
    for _ in range(sheet_count):
        sheet = book.create_sheet()
        sheet["A1"], sheet[corner] = 1, 2
    book.save(path)
    with pytest.raises(InputError, match="at most 20,000,000 workbook cells"):
        read_table(path)


@pytest.mark.usefixtures("forbid_loading")
@pytest.mark.parametrize(("length", "use_count"), [(32_000, 10_000), (3_000_000, 100)])
def test_read_table_rejects_repeated_shared_string_before_loading(path, length, use_count):
    rows = "".join(f'<row><c r="A{row + 1}" t="s"><v>1</v></c></row>' for row in range(use_count))
    parts = {
        "xl/worksheets/sheet1.xml": f"<worksheet><sheetData>{rows}</sheetData></worksheet>",
        "xl/sharedStrings.xml": f"<sst><si><t>a</t></si><si><t>{'x' * length}</t></si></sst>",
    }
    with pytest.raises(InputError, match="characters in workbook cells"):
        read_table(save_archive(path, parts))


@pytest.mark.usefixtures("forbid_loading")
@pytest.mark.parametrize(("length", "row_repeats"), [(1, 1_000_000), (30_000, 100)])
def test_read_table_rejects_repeated_ods_cells_before_loading(path, length, row_repeats):
    with pytest.raises(InputError, match="workbook cells"):
        read_table(save_ods(path, format_ods_row("x" * length, row_repeats, 100)))


def test_read_table_accepts_empty_ods_padding(path):
    rows = [("item", 1, 1), ("tea", 3, 1), ("", 1_000_000, 1024)]
    table = read_table(save_ods(path, "".join(format_ods_row(*row) for row in rows)))
    assert table.get_column("item").get_texts().tolist() == ["tea"] * 3
