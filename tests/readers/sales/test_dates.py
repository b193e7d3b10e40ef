"""Date spellings, period lengths and the end of a history."""

import calendar
import datetime

import numpy as np
import pandas as pd
import pytest

from qcontrol import InputError


@pytest.mark.parametrize("shift", [-1, 0, 2])
@pytest.mark.parametrize("frequency", ["7D", "14D", "28D", "MS", "ME", "QS", "QE", "YS"])
def test_read_history_keeps_period_with_one_shifted_date(read_sales, build_sales, frequency, shift):
    table = build_sales(frequency, 16, items=["a"])
    table.loc[5, "date"] += pd.Timedelta(days=shift)
    assert read_sales(table, as_of="2040-01-01").sales.tolist() == [table["sales"].tolist()]


def test_read_history_keeps_rare_sales_daily(read_sales, build_sales):
    assert read_sales(build_sales("10D")).period == "day"
    assert read_sales(build_sales("14D"), period="day").period == "day"
    rng, table = np.random.default_rng(0), build_sales(period_count=365, items=["a"])
    for rate in (0.03, 0.07, 0.14) * 5:
        assert read_sales(table[rng.random(365) < rate]).period == "day"


@pytest.mark.parametrize(
    ("frequency", "formats"),
    [
        ("D", {"year": "%Y", "month": "%m", "day": "%d"}),
        ("7D", {"Year": "%G", "Week No": "W%V"}),
        ("MS", {"year": "%y", "month": "%b"}),
    ],
)
def test_read_history_combines_date_parts(read_sales, build_sales, frequency, formats):
    table = build_sales(frequency, 60, items=["a"])
    parts = {name: table["date"].dt.strftime(pattern) for name, pattern in formats.items()}
    for date in (None, list(formats)[-1]):
        history = read_sales(table.drop(columns="date").assign(**parts), date=date)
        np.testing.assert_array_equal(history.dates, table["date"])
        assert history.sales.tolist() == [table["sales"].tolist()]


@pytest.mark.parametrize(
    ("name", "frequency", "count", "pattern", "order"),
    [
        ("week", "7D", 60, "%G-%V", None),
        ("week", "7D", 10, "%G-%V", None),
        ("week", "7D", 10, "%G%V", None),
        ("date", "7D", 60, "%V/%G", None),
        ("date", "D", 40, "%d%m%Y", None),
        ("date", "D", 40, "%m%d%Y", None),
        ("BUDAT", "D", 40, "%Y%m%d", None),
        ("date", "D", 40, "%y%m%d", "ymd"),
        ("date", "D", 40, "%d%m%y", "dmy"),
        ("date", "MS", 20, "%d%m%y", "dmy"),
    ],
)
def test_read_history_parses_compact_dates(
    read_sales, build_sales, name, frequency, count, pattern, order
):
    table = build_sales(frequency, count, items=["a"])
    source = {name: table["date"].dt.strftime(pattern), "sales": table["sales"]}
    np.testing.assert_array_equal(read_sales(source, date_order=order).dates, table["date"])
    if order:
        with pytest.raises(InputError, match=r"date.order"):
            read_sales(source)


def test_read_history_parses_spreadsheet_day_numbers(read_sales, build_sales):
    table = build_sales(items=["a"])
    numbers = (table["date"] - pd.Timestamp("1899-12-30")).dt.days
    history = read_sales({"Posting Date": numbers, "sales": table["sales"]})
    np.testing.assert_array_equal(history.dates, table["date"])


@pytest.mark.parametrize(
    ("names", "period"),
    [
        ("Nov,Dec,Jan", "month"),
        ("Nov-23,Dec-23,Jan-24", "month"),
        ("23-Nov,23-Dec,24-Jan", "month"),
        ("Sales Nov23,Sales Dec23,Sales Jan24", "month"),
        ("11.2023,12.2023,01.2024", "month"),
        ("Q3 2023,Q4 2023,Q1 2024", "period"),
        ("Week 1,Week 2,Week 3", "period"),
        ("M-3,M-2,M-1", "period"),
        ("2022,2023,2024", "period"),
    ],
)
def test_read_history_parses_header_periods(read_sales, tmp_path, names, period):
    (tmp_path / "sales.csv").write_text(f"SKU,{names},Total\n007,1,2,3,6\n008,4,5,7,16\n")
    history = read_sales(tmp_path / "sales.csv")
    assert (history.labels, history.period) == (["007", "008"], period)
    assert history.sales.tolist() == [[1, 2, 3], [4, 5, 7]]


def test_read_history_ends_at_last_quantity_with_row_per_year(read_sales):
    names = calendar.month_abbr[1:]
    months = {name: [1, 2 if index < 2 else None] for index, name in enumerate(names)}
    history = read_sales({"item": "a", "Year": [2023, 2024], **months})
    assert history.sales.tolist() == [[1] * 12 + [2, 2]]
    assert str(history.order_date) == "2024-03-01"


def test_read_history_excludes_quarter_among_months(read_sales):
    table = {"item": ["a"], "Feb-24": 1, "Mar-24": 2, "Q1 2024": 9, "Apr-24": 3}
    assert read_sales(table).sales.tolist() == [[1, 2, 3]]


def test_read_history_sorts_shuffled_period_numbers(read_sales):
    weeks = np.random.default_rng(0).permutation(np.arange(1, 53))
    history = read_sales({"Week": weeks, "Qty": weeks})
    assert (history.sales.tolist(), history.order_date) == ([list(range(1, 53))], None)


@pytest.mark.parametrize(
    "weeks",
    [
        *(np.r_[27:53, 1:27], np.r_[40:53, 1:10], np.r_[1:10, 40:53]),
        *(np.r_[6:0:-1, 12:6:-1], np.r_[1:53, 1:53]),
    ],
)
def test_read_history_rejects_restarting_period_numbers(read_sales, weeks):
    with pytest.raises(InputError, match="year column"):
        read_sales({"Week": weeks, "Qty": np.arange(len(weeks)) % 9})


@pytest.mark.parametrize(("name", "pattern"), [("Fiscal Year", "%b"), ("Year", "%m")])
def test_read_history_rejects_fiscal_years(read_sales, name, pattern):
    months = pd.date_range("2021-04-01", periods=36, freq="MS")
    table = {name: months.year + (months.month > 3), "Month": months.strftime(pattern), "Qty": 5}
    with pytest.raises(InputError, match="fiscal years"):
        read_sales(table)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ({"item": ["a"], "Jan": 1, "Feb": 2, "May": 3}, {}, "Jan 2024"),
        ({"item": "a", "Jan": [1, 2], "Feb": 2, "Mar": 3}, {}, "named year"),
        ({"item": ["a"], "year": 2024, "Nov": 1, "Dec": 2, "Jan": 3}, {}, "past December"),
        ({"item": ["a"], "W51": 1, "W52": 2, "W1": 3, "W2": 4}, {}, "restart"),
        ({"item": ["a"], "M-1": 1, "M-2": 2, "M-3": 3}, {}, "order of periods"),
        ({"item": ["a"], "Jan-24": 1, "Feb-24": 2, "2024-02": 3}, {}, "more than one column"),
        ({"year": 2023, "week": [52, 53], "sales": 1}, {}, "week 53"),
        ({"date": ["1900-01-01", "2024-01-01", "2024-01-02"], "n": [1, 2, 3]}, {}, "before"),
        ({"date": pd.date_range("2024", periods=9, freq="SMS"), "n": 1}, {}, "twice a month"),
        ({"date": ["2024-01-01", "2024-01-08"], "n": 1}, {"period": "day"}, "one week"),
        ({"date": ["2024-01-01"], "n": 1}, {"as_of": "2024-01-01"}, "`as_of` must follow"),
        ({"date": ["2024-01-01"], "n": 1}, {"as_of": "soon"}, "`as_of` must be a date"),
    ],
)
def test_read_history_rejects_ambiguous_dates(read_sales, table, options, message):
    with pytest.raises(InputError, match=message):
        read_sales(table, **options)


def test_read_history_rejects_two_dates_in_one_week(read_sales, build_sales):
    with pytest.raises(InputError, match='period="week"'):
        read_sales(pd.concat([build_sales("7D"), build_sales()[1:2]]))


@pytest.mark.parametrize("years", [-1, 1])
@pytest.mark.parametrize(("frequency", "rows"), [("D", [9]), ("D", [9, 10, 30]), ("7D", [20])])
def test_read_history_rejects_mistyped_year(read_sales, build_sales, frequency, rows, years):
    table = build_sales(frequency)
    table.loc[rows, "date"] += pd.DateOffset(years=years)
    with pytest.raises(InputError, match=f"{2021 + years}-.* (before|after) the rest"):
        read_sales(table)


@pytest.mark.parametrize("delay", [1, 2, 4, 9, 40])
def test_read_history_rejects_one_late_transaction(read_sales, delay):
    rng = np.random.default_rng(delay)
    times = pd.Timestamp("2024-03-04") + pd.to_timedelta(np.sort(rng.uniform(0, 70, 1500)), "D")
    table = pd.DataFrame({"date": times, "item": rng.choice(["pie", "tea"], 1500), "qty": 2})
    late = table[-1:].assign(date=times[-1] + pd.Timedelta(days=delay))
    with pytest.raises(InputError, match=r"after the rest|may be incomplete"):
        read_sales(pd.concat([table, late]))
    history = read_sales(pd.concat([table, late]), as_of="2024-05-13")
    np.testing.assert_array_equal(history.sales, read_sales(table).sales)


def test_read_history_accepts_reopening(read_sales, build_sales):
    table = build_sales(period_count=732, items=["a"])
    assert len(read_sales(table[table.index % 365 < 120]).dates) == 732
    assert len(read_sales(table[:90].drop(range(66, 88))).dates) == 90


@pytest.mark.parametrize(
    ("frequency", "as_of", "period_count", "order_date"),
    [
        ("D", "2021-01-27", 23, "2021-01-27"),
        ("D", "2021-01-28", 24, "2021-01-28"),
        ("D", datetime.date(2021, 1, 10), 6, "2021-01-10"),
        ("7D", "2021-06-20", 23, "2021-06-14"),
        ("7D", "2021-06-21", 24, "2021-06-21"),
        ("MS", "2023-01-31", 23, "2023-01-01"),
        ("ME", "2023-01-01", 24, "2023-01-01"),
        ("MS", "2024-06-01", 24, "2023-02-01"),
    ],
)
def test_read_history_excludes_periods_not_ended_on_as_of(
    read_sales, build_sales, frequency, as_of, period_count, order_date
):
    history = read_sales(build_sales(frequency, 24), as_of=as_of)
    assert (len(history.dates), str(history.order_date)) == (period_count, order_date)
    assert any(f"orders are for {order_date}" in note for note in history.notes)


def test_read_history_excludes_today_by_default(read_sales):
    dates = pd.date_range(end=datetime.date.today(), periods=20)
    history = read_sales({"date": dates, "sales": 30})
    assert (len(history.dates), history.order_date) == (19, dates[-1])


def test_read_history_ends_week_on_week_ending_date(read_sales):
    table = {"Week Ending": pd.date_range("2024-01-07", periods=9, freq="7D"), "sales": 30}
    history = read_sales(table, as_of="2024-03-04")
    assert (str(history.dates[0]), str(history.order_date)) == ("2024-01-01", "2024-03-04")


def test_read_history_requires_as_of_for_collapsed_last_period(read_sales, build_sales):
    table = build_sales("MS", 24, items=list("abc"), mean=100)
    table.loc[table["date"] == "2023-01-01", "sales"] = 10
    with pytest.raises(InputError, match=r'as_of="2023-01-01".*as_of="2023-02-01"'):
        read_sales(table)
    assert len(read_sales(table, as_of="2023-01-01").dates) == 23
    assert len(read_sales(table, as_of="2023-02-01").dates) == 24


def test_read_history_excludes_partial_week(read_sales):
    table = {"date": pd.date_range("2024-01-01", periods=15), "sales": 10}
    history = read_sales(table, period="week")
    assert history.sales.tolist() == [[70, 70]]
    assert "Excluded the partial week from 2024-01-15." in history.notes
