import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qcontrol import InputError
from qcontrol.readers.tables import cells
from qcontrol.readers.tables.table import read_table
from qcontrol.reporting.spreadsheet import encode_csv

ROWS = [("0", "1.5", "20.25"), ("1", "-2.5", "1020.5"), ("2", "3.5", "22"), ("3", "0.125", "23")]
VALUES = np.array(ROWS, float)


def format_rows(delimiter=",", decimal_mark=".", end="\n"):
    return "".join(delimiter.join(row).replace(".", decimal_mark) + end for row in ROWS)


def stack_numbers(table):
    return np.column_stack([column.parse_numbers() for column in table.columns])


def read_column(read_content, *texts, name="x"):
    return read_content(f"{name}\tother\n" + "".join(f"{text}\t1\n" for text in texts)).get_column(
        1
    )


@pytest.mark.parametrize(
    "text",
    [
        "t,u,y\n" + format_rows(),
        "t;u;y\r\n" + format_rows(";", ",", "\r\n"),
        "t\tu\ty\r" + format_rows("\t", ",", "\r"),
        "t|u|y\n" + format_rows("|"),
        "  t   u   y\n" + format_rows("   "),
        "t u y\n" + format_rows(" ", ","),
        "# t u y\n" + format_rows(" "),
        "# made by a logger\n# t,u,y\n" + format_rows(),
        "t, u, y\n" + format_rows(", "),
        "t,u,y,\n" + format_rows(end=",\n") + ",,,\n",
        "t,u,y\n" + format_rows(end=",\n"),
        "sep=;\nt;u;y\n" + format_rows(";"),
        "Step test, heater 1\n\nt,u,y\n" + format_rows(),
        "Step test of heater one\nt u y\n" + format_rows(" "),
        "Rate,10\nGain,2,3\nBy,me\nt,u,y\n" + format_rows(),
        ",Heater,Heater\nt,u,y\n" + format_rows(),
        "t,u,y\ns,%,°C\n" + format_rows(),
        "t,u,y\n-,-,-\n" + format_rows(),
        "t,u,y\n[s],[-],[furlong]\n" + format_rows(),
        "t,u,y\n\n" + format_rows(end="\n \n"),
        "t,u,y\n" + format_rows() + "\nTotal,2.625,1085.75\nAverage,0.66,271\nEnd of the export\n",
        "t,u,y\n" + format_rows() + ",2.625,1085.75\n",
        "t,u,y\n" + format_rows().replace("2,3.5", "t,u,y\n# paused\n2,3.5"),
        '"t","u","y"\n' + format_rows().replace("1020.5", '"1,020.5"').replace("-2.5", "(2.5)"),
        "t;u;y\n" + format_rows(";", ",").replace("1020,5", "1.020,5").replace("-2,5", "2,5-"),
        "t;u;y\n" + format_rows(";", ",").replace("1020,5", "1\u00a0020,5").replace("-", "\u2212"),
        't,u,y\n"' + format_rows('"x"', ",", '"\n"').replace("x", ",")[:-1],
    ],
)
def test_read_table_accepts_untidy_syntax(read_content, text):
    table = read_content(text)
    assert table.names == ["t", "u", "y"]
    np.testing.assert_array_equal(stack_numbers(table), VALUES)


@pytest.mark.parametrize(
    "text",
    [
        format_rows(),
        format_rows(";", ","),
        format_rows("\t", ","),
        format_rows(" "),
        "A title\n" + format_rows(),
    ],
)
def test_read_table_keeps_first_row_without_header(read_content, text):
    table = read_content(text)
    assert not table.has_header
    np.testing.assert_array_equal(stack_numbers(table), VALUES)


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
)
def test_read_table_detects_encoding(read_content, encoding):
    table = read_content("Durée (s),Débit,T (°C)\n" + format_rows(), encoding)
    assert table.names == ["Durée (s)", "Débit", "T (°C)"]
    assert any("cp1252" in note for note in table.notes) == (encoding == "cp1252")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("names", [["Käse", "€5 voucher"], ["Äpfel", "Öl"], ["½ pint", "Café™"]])
def test_read_table_decodes_short_file(read_content, names, encoding):
    table = read_content("item,on_hand\n" + "".join(f"{name},3\n" for name in names), encoding)
    assert table.get_column("item").get_texts().tolist() == names


@pytest.mark.parametrize("ending", ["\0" * 4096, "\x1a"], ids=["zero-filled", "DOS"])
def test_read_table_ignores_trailing_padding(read_content, ending):
    np.testing.assert_array_equal(
        stack_numbers(read_content("t,u,y\n" + format_rows() + ending)), VALUES
    )


def test_read_table_uses_named_encoding(tmp_path):
    path = tmp_path / "table.csv"
    path.write_bytes("item,n\nщи,1\n".encode("cp1251"))
    assert read_table(path, "cp1251").get_column(1).get_texts().tolist() == ["щи"]
    for invalid in ("utf-8", "no-such"):
        with pytest.raises(InputError, match="`encoding`"):
            read_table(path, invalid)


@pytest.mark.parametrize(
    ("header", "delimiter"),
    [
        ("Time (ms),Heater [%],T / °C", ","),
        ("time_ms,heater %,temp °C", ","),
        ("time,heater,temp\nms,%,°C", ","),
        ("Time (ms) Heater 1 (%) Temp (°C)", " "),
    ],
)
def test_read_table_finds_units(read_content, header, delimiter):
    table = read_content(f"{header}\n{format_rows(delimiter)}")
    assert [column.unit for column in table.columns] == ["ms", "%", "°C"]


def test_get_column_matches_name_or_position(read_content):
    table = read_content("On Hand,due_1,x,x,1\n1,2,3,4,5\n1,2,3,4,5\n")
    actual = [table.get_column(key).position for key in ("on_hand", "DUE 1", 1, "1", "3")]
    assert actual == [1, 2, 1, 5, 3]
    assert table.find_column("absent") is None
    with pytest.raises(InputError, match="3 or 4"):
        table.get_column("x")
    for key in ("absent", 0, 6):
        with pytest.raises(InputError, match=r"for `item`.*'On Hand'"):
            table.get_column(key, "item")


def test_read_table_preserves_item_codes(read_content):
    codes = ["007", "7", "1E5", "NA", "Total Greek", "#12", "85123A", "Max"]
    table = read_content("item,on_hand\n" + "".join(f"{code},1\n" for code in codes))
    assert table.get_column("item").get_texts().tolist() == codes


@pytest.mark.parametrize(
    "rows",
    ["A,ten\nB,5\nC,6", "A,4\nB,x\nC,6", "A,4\nB,5\nC,ten", "1,4\n2,5\nC,", "a;b,1\nc;d,2\ne;f,3"],
)
def test_read_table_keeps_atypical_row(read_content, rows):
    table = read_content(f"item,on_hand\n{rows}\n")
    assert (table.names, len(table)) == (["item", "on_hand"], 3)


def test_read_table_aligns_one_name_above_date_and_time(read_content):
    table = read_content("time y\n2024-01-01 10:00:00 5\n2024-01-01 10:00:01 6\n")
    assert table.get_column("y").parse_numbers().tolist() == [5, 6]


def test_parse_dates_rejects_missing_year(read_content):
    with pytest.raises(InputError, match="no year"):
        read_column(read_content, "Jan 10", "Jan 17", "Jan 24").parse_dates()


def test_read_table_distinguishes_item_from_subtotal(read_content):
    table = read_content(
        "item,date,n\nTotal,2024-01-01,1\nA,2024-01-02,2\nA total,,2\nB,2024-01-03,3\n"
    )
    assert table.get_column("n").parse_numbers().tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "text",
    [
        "item,1,2,3\nA,5,0,2\nB,7,7,1\n",
        "item,1,2,3\n101,5,0,2\n102,7,7,1\n",
        "date,101,205,103\n2024-01-01,5,0,2\n2024-01-02,7,7,1\n",
        "item,Jan 2024,Feb 2024,Mar 2024\nA,5,0,2\nB,7,7,1\n",
        "item,a,b,c\nA,5,0,2\nB,7,7,1\nTotal,12,7,3\n\nWith thanks to the shop\n",
        "date,101,205,x\n,pcs,pcs,pcs\n2024-01-01,5,0,2\n2024-01-02,7,7,1\n",
    ],
)
def test_read_table_finds_wide_header(read_content, text):
    assert read_content(text).get_column(2).parse_numbers().tolist() == [5, 7]


@pytest.mark.parametrize(
    "names",
    [
        "2024-01-01,2024-02-01,2024-03-01",
        "Jan-24,Feb-24,Mar-24",
        "202401,202402,202403",
        "45292,45323,45352",
    ],
)
def test_parse_header_dates_accepts_format(read_content, names):
    dates = read_content(f"item,{names}\nA,5,0,2\nB,7,7,1\n").parse_header_dates()
    assert dates.astype("datetime64[D]").astype(str).tolist() == [
        "NaT",
        "2024-01-01",
        "2024-02-01",
        "2024-03-01",
    ]


def test_parse_numbers_notes_text_as_missing(read_content):
    table = read_content("t,y\n0,Bad\n1,2.5\n2,I/O Timeout\n3,\n4,3\n5,4\n6,inf\n7,5\n")
    np.testing.assert_array_equal(
        table.get_column("y").parse_numbers(), [np.nan, 2.5, np.nan, np.nan, 3, 4, np.nan, 5]
    )
    assert "'Bad' in line 2, column 'y'" in table.notes[0]
    with pytest.raises(InputError, match="line 2"):
        table.get_column("y").parse_numbers(strict=True)


def test_parse_numbers_accepts_units_and_booleans(read_content):
    column = read_column(read_content, "12.5 kg", "3 kg")
    assert (column.parse_numbers().tolist(), column.unit) == ([12.5, 3], "kg")
    assert read_column(read_content, "True", "FALSE", "yes").parse_numbers().tolist() == [1, 0, 1]
    assert read_content("demand\n1,5\n2\n3,25\n").get_column(1).parse_numbers().tolist() == [
        1.5,
        2,
        3.25,
    ]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["1,234", "12"], "decimal mark or a thousands mark"),
        (["1,5", "2.5"], "mix decimal points"),
        (["1 kg", "200 g"], "mixes the units"),
        (["red", "green"], "'red' in line 2"),
    ],
)
def test_parse_numbers_rejects_ambiguous_column(read_content, texts, message):
    with pytest.raises(InputError, match=message):
        read_column(read_content, *texts).parse_numbers()


@pytest.mark.parametrize(
    "date_format",
    [
        *("%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%m-%d-%y", "%Y/%m/%d", "%Y%m%d"),
        *("%d %b %Y", "%d-%b-%y", "%B %d, %Y", "%a, %d %b %Y", "%A %d %B %Y", "%y-%m-%d"),
        *("%Y-%m-%dT%H:%M:%S+05:30", "%m/%d/%Y %I:%M %p", "%d.%m.%Y %H:%M:%S,%f", "%Y年%m月%d日"),
        *("%a %b %d %H:%M:%S %Y", "%Y%m%d%H%M%S", "%Y%m%dT%H%M%S", "%d%b%Y:%H:%M:%S"),
    ],
)
def test_parse_dates_accepts_strftime_format(read_content, date_format):
    days = pd.date_range("2024-03-01", periods=31)
    dates = read_column(
        read_content, *(f"{day:{date_format}}" for day in days.to_pydatetime())
    ).parse_dates()
    np.testing.assert_array_equal(dates, days.to_numpy())


@pytest.mark.parametrize("text", ["4. März 2024", "4 mars 2024", "2024-W10", "45355", "1709510400"])
def test_parse_dates_accepts_other_format(read_content, text):
    assert read_column(read_content, text, text).parse_dates()[0] == np.datetime64("2024-03-04")


def test_parse_dates_requires_order_if_ambiguous(read_content):
    column = read_column(read_content, "01/02/2024", "03/02/2024")
    with pytest.raises(InputError, match="date_order"):
        column.parse_dates()
    assert column.parse_dates("dmy")[0] == np.datetime64("2024-02-01")
    assert column.parse_dates("mdy")[0] == np.datetime64("2024-01-02")
    with pytest.raises(InputError, match="one order"):
        read_column(read_content, "13/02/2024", "02/13/2024").parse_dates()


def test_read_table_accepts_in_memory_sources():
    times = pd.date_range("2024-03-31 01:00", periods=2, freq="h", tz="Europe/Paris")
    frame = pd.DataFrame({"n": pd.array([1, None], "Int64"), "item": ["007", None]}, index=times)
    table = read_table(frame)
    assert np.diff((parts := table.get_column(1).parse_times()).local - parts.offset) == 3600
    np.testing.assert_array_equal(table.get_column("n").parse_numbers(), [1, np.nan])
    assert table.get_column("item").get_texts().tolist() == ["007", ""]
    assert read_table({"item": [7.0, 8.0]}).get_column("item").get_texts().tolist() == ["7", "8"]
    np.testing.assert_array_equal(stack_numbers(read_table(VALUES)), VALUES)
    with pytest.raises(InputError, match="one length"):
        read_table({"a": [1], "b": [1, 2]})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (",,\n,,\n", "is empty"),
        ("t,u,y\n", "no rows"),
        ("t,u,y\n" + format_rows() + "4,1,234,5\n", "Line 6"),
        ("t,u,y\n" + format_rows() * 100 + "4,1,234,5,6\n", "line 402"),
        ('t,u,y\n0,"1,2\n' + format_rows(), "quote"),
        ("t u y\n" + format_rows(" ") + "4 5\n" + format_rows(" "), "Line 6"),
        (b"PK\x03\x04 cut short", "damaged"),
        (b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "neither a workbook"),
    ],
)
def test_read_table_rejects_malformed_file(read_content, content, message):
    with pytest.raises(InputError, match=message):
        read_content(content)


@pytest.mark.parametrize("quantity", ["bytes", "rows", "columns", "bytes in one line", "cells"])
def test_read_table_enforces_limit(read_content, monkeypatch, quantity):
    monkeypatch.setitem(cells.LIMITS, quantity, 2)
    with pytest.raises(InputError, match=f"at most 2 {quantity};"):
        read_content(format_rows())


@pytest.mark.parametrize("newline", ["\n", "\r"])
@pytest.mark.parametrize("trailing_count", [0, 200])
def test_read_table_rejects_long_line_anywhere(read_content, newline, trailing_count):
    rows = format_rows(end=newline)
    with pytest.raises(InputError, match="bytes in one line"):
        read_content(rows * 200 + "1,2," + "3" * 2_000_000 + (newline + rows) * trailing_count)


@given(
    rows=st.lists(st.tuples(*[st.floats(-1e9, 1e9)] * 3), min_size=1, max_size=8),
    style=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", " ."]),
)
def test_read_table_round_trips_floats(tmp_path_factory, rows, style):
    delimiter, decimal_mark = style
    rows = [(0.5, 1.5, 2.5), *rows]
    lines = [
        delimiter.join(repr(value).replace(".", decimal_mark) for value in row) for row in rows
    ]
    path = tmp_path_factory.mktemp("numbers") / "table.txt"
    path.write_text("\n".join([delimiter.join("abc"), *lines]))
    np.testing.assert_array_equal(stack_numbers(read_table(path)), rows)


NOISE = st.lists(
    st.sampled_from([*',;\t \n\n"#-.:/', "1", "23", "2024", "a", "Total", "s", "é", "\0", "\x1b"])
).map("".join)


@given(prefix=NOISE, suffix=NOISE, has_table=st.booleans())
def test_read_table_returns_consistent_columns_or_input_error(
    tmp_path_factory, prefix, suffix, has_table
):
    path = tmp_path_factory.mktemp("fuzz") / "table.csv"
    path.write_text(prefix + f"\nt,u,y\n{format_rows() * 5}" * has_table + suffix, encoding="utf-8")
    try:
        table = read_table(path)
    except InputError as error:
        assert "table.csv" in str(error)
        return
    for column in table.columns:
        assert len(column.get_texts()) == len(table) > 0
        assert "".join([column.name, *column.get_texts()]).isprintable()
        # Most columns are valid for one parser at most, so each is checked separately.
        for parse in (column.parse_numbers, column.parse_dates):
            try:
                assert len(parse()) == len(table)
            except InputError as error:
                assert column.label in str(error)


@given(noise=NOISE, row=st.integers(0, 19))
def test_read_table_preserves_other_cells_around_quoted_noise(tmp_path_factory, noise, row):
    notes = ["ok"] * 20
    notes[row] = '"x' + noise.replace('"', '""').replace("\0", "") + '"'
    path = tmp_path_factory.mktemp("fuzz") / "table.csv"
    lines = [f"{index},{index}.5,{note}\n" for index, note in enumerate(notes)]
    path.write_text("t,y,note\n" + "".join(lines), encoding="utf-8")
    np.testing.assert_array_equal(
        read_table(path).get_column("y").parse_numbers(), np.arange(20) + 0.5
    )


def test_encode_csv_escapes_formulas(read_content):
    rows = [["=1+1", -2], ["@cmd", None], ["-x", np.float64(1.5)], ["é,\n", float("nan")]]
    encoded = encode_csv(["+item", "n"], rows)
    assert (
        encoded.decode("utf-8-sig") == "'+item,n\r\n'=1+1,-2\r\n'@cmd,\r\n'-x,1.5\r\n\"é,\n\",\r\n"
    )
    assert encode_csv(["item"], [["007"]]) == b"item\r\n007\r\n"


@pytest.mark.parametrize("delimiter", [",", "\t", "|", " "])
def test_parse_numbers_rejects_ambiguous_dot(read_content, delimiter):
    def read_texts(*texts):
        return read_content(
            f"x{delimiter}y\n" + "".join(f"{text}{delimiter}1\n" for text in texts)
        ).get_column(1)

    for texts in (["969", "1.002", "983"], ["5", "1.200", "8"], ["7"] * 999 + ["70", "1.002"]):
        with pytest.raises(InputError, match="thousands mark"):
            read_texts(*texts).parse_numbers()
    for texts in (["0.969", "1.002"], ["969", "1.002", "12.5"], ["0", "20.125"], ["2", "3.125"]):
        assert read_texts(*texts).parse_numbers().tolist() == list(map(float, texts))


@pytest.mark.parametrize("values", [[1] * 5, [3, 1, 4, 1, 5], [0, 1, 0, 2, 0], [1] * 12])
def test_read_table_keeps_last_row_equal_to_sum(read_content, values):
    series = [*values, sum(values)]
    table = read_content("sales\n" + "".join(f"{value}\n" for value in series))
    assert table.get_column(1).parse_numbers().tolist() == series


@pytest.mark.parametrize("row_count", [40, 2000])
def test_read_table_rejects_unlabeled_sum_of_long_series(read_content, row_count):
    with pytest.raises(InputError, match=f"Line {row_count + 2} .* is the sum"):
        read_content("sales\n" + "2\n" * row_count + f"{2 * row_count}\n")


@pytest.mark.parametrize(("indent", "delimiter"), [(1, "\t"), (3, "\t"), (2, ";")])
def test_read_table_aligns_indented_header(read_content, indent, delimiter):
    table = read_content(delimiter * indent + delimiter.join("tuy") + "\n" + format_rows(delimiter))
    assert table.names == ["t", "u", "y"]
    np.testing.assert_array_equal(stack_numbers(table), VALUES)


def test_read_table_keeps_unnamed_index_column(read_content):
    assert read_content(",u,y\n" + format_rows()).names == ["1", "u", "y"]


@pytest.mark.parametrize("repeat_count", [1, 300])
@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1251", ["Молоко", "Хлеб"]),
        ("cp1251", ["Чай"]),
        ("cp1250", ["Żółty ser", "Masło"]),
        ("cp1250", ["Mléko", "Čaj", "Rohlík"]),
        ("gbk", ["牛奶", "面包"]),
        ("gbk", ["可乐 330ml"]),
        ("cp1252", ["£5 card"]),
        ("cp1252", ["Caffè"]),
    ],
)
def test_read_table_detects_code_page(read_content, encoding, names, repeat_count):
    rows = "".join(f"2024-01-31,{name},3\n" for name in names * repeat_count)
    table = read_content(f"date,item,sold\n{rows}", encoding)
    assert table.get_column("item").factorize()[1].tolist() == names
    assert "`encoding`" in table.notes[0]


@pytest.mark.parametrize("control", ["\x1b[2J", "\x07", "\x9b31m", "\u202e"])
def test_read_table_escapes_control_characters(read_content, control):
    table = read_content(f"item{control},n ({control})\nA{control},1\nA,2\nB,3\nC,x{control}\n")
    table.get_column(2).parse_numbers()
    texts = [*table.names, table.get_column(2).unit, *table.get_column(1).get_texts(), *table.notes]
    assert all(text.isprintable() for text in texts)
    assert len(table.get_column(1).factorize()[1]) == 4


@pytest.mark.parametrize(
    "texts",
    [("1 pc", "2 pcs", "3 PCS"), ("1 box", "2 boxes", "3 Boxes"), ("1 kg", "2 KG", "3 kgs")],
)
def test_parse_numbers_merges_unit_spellings(read_content, texts):
    column = read_column(read_content, *texts)
    assert (column.kind, column.parse_numbers().tolist()) == ("number", [1, 2, 3])


@pytest.mark.parametrize("texts", [("1 m", "2 ms"), ("1 mW", "2 MW"), ("1 pc", "2 boxes")])
def test_parse_numbers_rejects_mixed_units(read_content, texts):
    with pytest.raises(InputError, match="mixes the units"):
        read_column(read_content, *texts).parse_numbers()


@pytest.mark.parametrize("delimiter", [";", "\t", ","])
def test_parse_quantities_accepts_sap_decimals(read_content, delimiter):
    def parse_texts(*texts):
        rows = "".join(f'A{delimiter}"{text}"\n' for text in texts)
        column = read_content(f"Artikel{delimiter}Menge\n{rows}").get_column("Menge")
        assert column.kind == "number"
        return column.parse_quantities().tolist()

    assert parse_texts("5,000 ST", "18,000 ST", "2,000- ST") == [5, 18, -2]
    assert parse_texts("5,000 ST", "1.200,000 ST") == [5, 1200]
    if delimiter == ",":
        assert parse_texts("5,000 ST", "950 ST") == [5000, 950]
    else:
        with pytest.raises(InputError, match="thousands mark"):
            parse_texts("5,000 ST", "950 ST")
