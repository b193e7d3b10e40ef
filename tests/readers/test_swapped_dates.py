import datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest

from qcontrol import InputError
from qcontrol.readers.tables.table import read_table

CALENDARS = {
    "weeks of days": pd.date_range("2024-02-05", periods=56),
    "newest first": pd.date_range("2024-02-05", periods=56)[::-1],
    "a whole year": pd.date_range("2023-01-01", "2023-12-31"),
    "into January": pd.date_range("2023-12-15", "2024-01-12"),
    "working days": pd.bdate_range("2024-02-05", periods=60),
    "weekly": pd.date_range("2024-02-05", periods=30, freq="7D"),
}


def parse_dates(texts):
    return read_table({"date": list(texts)}).get_column(1).parse_dates()


def simulate_import(day, text_format, converted):
    if day.day > 12:
        return f"{day:{text_format}}"
    swapped = datetime.datetime(day.year, day.day, day.month)
    if converted == "number":
        return str((swapped - datetime.datetime(1899, 12, 30)).days)
    return f"{swapped:{converted}}" if converted else swapped


@pytest.mark.parametrize("days", CALENDARS.values(), ids=CALENDARS)
@pytest.mark.parametrize("text_format", ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%Y-%m-%d"])
@pytest.mark.parametrize("converted", ["%Y-%m-%d", "%d-%b-%y", "number"])
def test_parse_dates_rejects_swapped_fields(days, text_format, converted):
    with pytest.raises(InputError, match=r"day and month swapped.*original export"):
        parse_dates(simulate_import(day, text_format, converted) for day in days)


def test_parse_dates_rejects_swapped_fields_in_workbook_and_header(tmp_path, read_content):
    days = CALENDARS["weeks of days"]
    book = openpyxl.Workbook()
    for row in [("date", "n"), *((simulate_import(day, "%d/%m/%Y", None), 1) for day in days)]:
        book.active.append(row)
    book.save(tmp_path / "sales.xlsx")
    with pytest.raises(InputError, match="'2024-05-02' appears to mean 2024-02-05"):
        read_table(tmp_path / "sales.xlsx").get_column("date").parse_dates()
    names = ",".join(simulate_import(day, "%d/%m/%Y", "%Y-%m-%d") for day in days)
    with pytest.raises(InputError, match="swapped"):
        read_content(f"item,{names}\nA{',1' * len(days)}\n").parse_header_dates()


@pytest.mark.parametrize("days", CALENDARS.values(), ids=CALENDARS)
@pytest.mark.parametrize(
    "is_iso",
    [lambda index, day: index < 8, lambda index, day: index % 2, lambda index, day: day.day <= 12],
    ids=["at first", "in turn", "up to the 12th"],
)
def test_parse_dates_accepts_mixed_formats(days, is_iso):
    texts = [
        f"{day:%Y-%m-%d}" if is_iso(index, day) else f"{day:%d/%m/%Y}"
        for index, day in enumerate(days)
    ]
    np.testing.assert_array_equal(parse_dates(texts), days.to_numpy())


def test_parse_dates_accepts_month_starts_after_month_ends():
    texts = ["31/10/2023", "30/11/2023", "31/12/2023", "2024-02-01", "2024-03-01", "2024-04-01"]
    assert parse_dates(texts)[-1] == np.datetime64("2024-04-01")


def test_parse_dates_accepts_serial_dates_among_text():
    actual = parse_dates(["45334", "13/02/2024", "14/02/2024", "45337"])
    np.testing.assert_array_equal(actual, pd.date_range("2024-02-12", periods=4).to_numpy())
