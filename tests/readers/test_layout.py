import openpyxl
import pytest

from qcontrol import InputError
from qcontrol.readers.tables.table import read_table

WIDE = "item,2024-01-01,2024-01-02,2024-01-03\n"
ITEMS = "Milk,7,3,4\nBread,18,22,12\n"


def list_items(table):
    return table.get_column("item").get_texts().tolist()


@pytest.mark.parametrize("name", ["Total", "Gesamtausgabe", "Sum"])
@pytest.mark.parametrize("total", ["", "Total,33,39,25\n", "Grand Total,33,39,25\n"])
def test_read_table_keeps_item_named_total(read_content, name, total):
    item_row = f"{name},8,14,9\n"
    assert list_items(read_content(WIDE + ITEMS + item_row + total)) == ["Milk", "Bread", name]
    assert list_items(read_content(WIDE + item_row + ITEMS + total)) == [name, "Milk", "Bread"]


@pytest.mark.parametrize("first", [1, 20240101])
def test_read_table_keeps_item_equal_to_sum_on_one_day(read_content, first):
    sold = dict(enumerate([(2, 3, 5), (4, 6, 1), (7, 2, 2), (3, 3, 1)], start=first))
    rows = "".join(
        f"{day},{item},{n}\n"
        for day, quantities in sold.items()
        for item, n in zip(["BP", "Esso", "Total"], quantities, strict=True)
    )
    assert (
        list_items(read_content(f"date,item,n\n{rows}Total,,39\n")) == ["BP", "Esso", "Total"] * 4
    )


@pytest.mark.parametrize(
    "rows",
    [
        ITEMS + "Total,25,25,16\n",
        "Total,25,25,16\n" + ITEMS,
        ITEMS + "Total  ,25,25,17\n",
        ITEMS + "Total,,,\n",
        ITEMS + "Subtotal,1,1,1\n",
        "Milk,7,3,4\nTotal,7,3,4\nBread,18,22,12\nTotal,18,22,12\nTotal,25,25,16\n",
        "Summe,7,3,4\nMilk,7,3,4\nSumme,18,22,12\nBread,18,22,12\n",
        ITEMS + "Gesamt,25,25,16\nMin,7,3,4\nMax,18,22,12\n",
        ITEMS + "\nMin,7,3,4\nMax,18,22,12\nAverage,12.5,12.5,8\n",
    ],
)
def test_read_table_drops_totals(read_content, rows):
    assert list_items(read_content(WIDE + rows)) == ["Milk", "Bread"]


def test_read_table_drops_daily_totals(read_content):
    rows = "".join(
        f"2024010{day},A,{day}\n2024010{day},B,2\n2024010{day},Totale,{day + 2}\n" for day in (1, 2)
    )
    assert list_items(read_content(f"date,item,n\n{rows}")) == ["A", "B"] * 2


def test_read_table_keeps_rows_with_repeated_week(read_content):
    rows = "".join(f"{week},BP,{week + 8}\n{week},Total,2\n" for week in range(1, 5))
    assert list_items(read_content(f"week,item,n\n{rows}")) == ["BP", "Total"] * 4


def test_read_table_drops_total_of_some_columns(read_content):
    table = read_content(
        "item;on_hand;price;lead_time\nA;1.200;1,5;2\nB;900;2,5;2\nTotal;2.100;1,9;2\n"
    )
    assert list_items(table) == ["A", "B"]


def test_read_table_rejects_inconsistent_total(read_content):
    with pytest.raises(InputError, match=r"'Total' in line 4 .* not the sum.*rename"):
        read_content(WIDE + ITEMS + "Total,31,28,20\n")


def test_read_table_keeps_row_with_empty_cell(read_content):
    assert (
        list_items(read_content("item,note,n\nA,,9\nColgate Total,,2\nB,new,3\nC,,4\n"))[1]
        == "Colgate Total"
    )
    assert list_items(read_content(",item,n\n,A,1\n,B,2\n,C,0\n,D,3\n")) == ["A", "B", "C", "D"]


@pytest.mark.parametrize(
    "title",
    [
        "Shop Ltd\nFrom,05.02.2024,To,30.04.2024\n\n",
        "From,05.02.2024,To,30.04.2024\n",
        "Date,05.02.2024,Time,10:22\n",
        "Store,12,Till,3\n\n",
        "Sales,Shop Ltd,Main Street\n",
        "Sales,Shop Ltd,Main Street,All tills\n\n",
    ],
)
@pytest.mark.parametrize("index", [False, True])
def test_read_table_skips_title_above_numeric_header(read_content, title, index):
    rows = ["Fecha,2024,1999,77", *(f"2024-02-{day},3,4,5" for day in range(10, 20))]
    if index:
        rows = [f"{index or '#'},{row}" for index, row in enumerate(rows)]
    table = read_content(title + "\n".join(rows))
    assert (table.names[-4:], len(table)) == (["Fecha", "2024", "1999", "77"], 10)


@pytest.mark.parametrize("rows", ["Date,3\nFig,4\nPrune,5", "\nA12,3\n1001,4\n1002,5"])
def test_read_table_keeps_header_above_atypical_item(read_content, rows):
    table = read_content(f"Articolo,Giacenza\n{rows}\n")
    assert (table.names, len(table)) == (["Articolo", "Giacenza"], 3)


@pytest.mark.parametrize("title", ["Stand,05.02.2024\nArtikel,Bestand", "Store,Main\nitem,on_hand"])
def test_read_table_skips_title_above_two_names(read_content, title):
    assert read_content(f"{title}\nA,1\nB,2\n").get_column(1).get_texts().tolist() == ["A", "B"]


FOOTERS = [
    "\nPrinted 01/05/2024 10:22,Page 1 of 1",
    "Printed 01/05/2024 10:22,Page 1 of 1",
    "\nPrinted by,admin",
    "\nShop Ltd,Confidential",
    "\nGedruckt am,01.05.2024",
    "\nPrinted by,admin\nPage,1",
    "\nRows:,3\n\nThank you for your order\nShop Ltd",
]


@pytest.mark.parametrize("footer", FOOTERS)
@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("count", [1, 2, 3, 8])
def test_read_table_drops_footer_of_short_table(read_content, footer, delimiter, count):
    rows = "".join(f"Tea {index},{index + 3}\n" for index in range(count))
    table = read_content(f"Item,On hand\n{rows}{footer}\n".replace(",", delimiter))
    assert table.get_column("on_hand").parse_numbers().tolist() == list(range(3, count + 3))


def test_read_table_drops_footer_in_workbook_margin(tmp_path):
    book = openpyxl.Workbook()
    for row in [[None, "item", "n"], [None, "A", 3], [None, "B", 4], [], ["Printed", "Page 1"]]:
        book.active.append(row)
    book.save(tmp_path / "stock.xlsx")
    table = read_table(tmp_path / "stock.xlsx")
    assert (table.names, list_items(table)) == (["item", "n"], ["A", "B"])


@pytest.mark.parametrize(
    "rows", ["A,4\nB,5\n\nPrinted mug,6", "A,4\nB,5\n\nC,", "\nA,4\n\nB,5\n\nC,ten"]
)
def test_read_table_keeps_item_after_empty_line(read_content, rows):
    assert len(read_content(f"item,on_hand\n{rows}\n")) == 3


@pytest.mark.parametrize(
    "timestamp", ["2024-03-04 11:59:{}", "3/4/2024 11:59:{} AM", "3/4/24 1:59:{} "]
)
@pytest.mark.parametrize("ending", ["{},7", "End of log"])
@pytest.mark.parametrize("comma", [",", "  ,", ", "])
def test_read_table_detects_comma_despite_spaces(read_content, timestamp, ending, comma):
    rows = [f"{timestamp.format(index)},{index}.5,40" for index in range(10, 30)]
    lines = ["t,y,u", ",degC,%", *rows, ending.format(timestamp.format(30))]
    table = read_content("\n".join(lines).replace(",", comma))
    assert table.names == ["t", "y", "u"]
    assert table.get_column("y").parse_numbers()[:20].tolist() == [
        index + 0.5 for index in range(10, 30)
    ]
