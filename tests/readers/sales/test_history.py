"""Layouts, gaps, stockouts, returns and duplicates."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qcontrol import InputError
from qcontrol.forecasting.censoring import compute_row_means, estimate_demand

NAN = np.nan


def list_days(count):
    return pd.date_range("2024-01-01", periods=count)  # from a Monday


def build_rows(*rows):
    return pd.DataFrame(rows, columns=["date", "item", "quantity"])


def has_note(history, text):
    return any(text in note for note in history.notes)


@given(st.integers(0, 100), st.sampled_from(["D", "7D", "MS"]))
def test_read_history_returns_same_sales_for_every_layout(read_sales, seed, frequency):
    sales = np.random.default_rng(seed).poisson(3, (2, 9)) + np.eye(1, 9, dtype=int)
    sales[:, -1] += 1
    dates = pd.Index(pd.date_range("2024-01-03", periods=9, freq=frequency), name="date")
    wide = pd.DataFrame(sales.T, dates, pd.Index(["007", "b"], name="item"))
    long = wide.stack().rename("sales").reset_index()
    transactions = long.loc[long.index.repeat(long["sales"])].assign(sales=1)
    for table in (wide, wide.T, long, transactions):
        history = read_sales(table)
        assert history.keys == [("007",), ("b",)]
        assert history.period == {"D": "day", "7D": "week", "MS": "month"}[frequency]
        np.testing.assert_array_equal(history.sales, sales)


def test_read_history_reads_array_rows_as_periods(read_sales):
    history = read_sales(np.array([3, 0, 4]))
    assert (history.period, history.sales.tolist()) == ("period", [[3, 0, 4]])
    sales = np.random.default_rng(0).poisson([2, 5, 9], (30, 3))
    np.testing.assert_array_equal(read_sales(sales).sales, sales.T)


def test_read_history_reads_titles_totals_and_two_keys(read_sales, tmp_path):
    (tmp_path / "sales.csv").write_text(
        "Sales report\n\nStore;Product;Description;15.01.2024;22.01.2024;29.01.2024;Total\n"
        "01;007;Tea;1,5;2;3;6,5\n02;007;Tea;4;5;6;15\nTotal;;;5,5;7;9;21,5\n"
    )
    history = read_sales(tmp_path / "sales.csv")
    assert history.keys == [("01", "007"), ("02", "007")]
    assert history.sales.tolist() == [[1.5, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize(
    ("before", "after"),
    [({}, {"Flavour": list("abc")}), ({"#": [1, 2, 3], "Name": list("abc")}, {})],
)
def test_read_history_finds_item_beside_period_columns(read_sales, before, after):
    periods = {"2024-01-01": [1, 4, 2], "2024-01-02": [2, 5, 2], "2024-01-03": [3, 6, 9]}
    assert read_sales(before | periods | after).labels == list("abc")


def test_read_history_fills_zeros_from_launch_to_last_date(read_sales):
    rows = ("2024-01-01", "a", 2), ("2024-01-02", "b", 1), ("2024-01-04", "b", 3)
    np.testing.assert_array_equal(
        read_sales(build_rows(*rows)).sales, [[2, 0, 0, 0], [NAN, 1, 0, 3]]
    )


def test_read_history_marks_gap_missing_if_zeros_are_written(read_sales):
    table = pd.DataFrame({"date": list_days(10), "item": "a", "sales": [0, 4] * 5}).drop(index=4)
    assert np.isnan(read_sales(table).sales[0, 4])
    assert read_sales(table, gaps="zero").sales[0, 4] == 0


@pytest.mark.parametrize("gap_count", [1, 5, 13, 22])
def test_read_history_never_flips_gaps_on_one_written_zero(read_sales, build_sales, gap_count):
    table = build_sales(period_count=170, items=["a"], mean=12).drop(range(3, 3 + 5 * gap_count, 5))
    outcomes = ""
    for row in range(120, 132):
        try:
            outcomes += "m" if np.isnan(read_sales(table).sales[0, 3]) else "z"
        except InputError as error:
            assert 'gaps="zero"' in str(error)
            outcomes += "?"
        table.loc[row, "sales"] = 0
    assert outcomes.startswith("zz")
    assert outcomes.endswith("m")
    assert "zm" not in outcomes


def test_read_history_fills_zeros_in_pivot_table(read_sales, build_sales):
    table = build_sales(mean=0.8).pivot(index="item", columns="date", values="sales")
    table.iloc[:, [0, -1]] = 2
    np.testing.assert_array_equal(read_sales(table.replace(0, NAN)).sales, table)


@pytest.mark.parametrize("stray_count", [0, 1])
def test_read_history_excludes_closed_days(read_sales, stray_count):
    days = [
        day for day in list_days(57) if day.day_of_week != 6 and str(day.date()) != "2024-01-17"
    ]
    rows = [(day, item, 4) for day in days for item in "abc"]
    history = read_sales(build_rows(*rows, *[(pd.Timestamp("2024-01-21"), "a", 4)] * stray_count))
    assert compute_row_means(history.sales)[0] == 4
    assert history.is_closed.sum() == 9 - stray_count
    assert has_note(history, "Sundays")
    assert has_note(history, "1 closed")


def test_read_history_excludes_closed_flag_of_one_store(read_sales, build_sales):
    table = build_sales().rename(columns={"item": "store"})
    is_closed = table.index.isin([3, 4, 44])
    history = read_sales(table.assign(sales=table["sales"].mask(is_closed, 0), closed=is_closed))
    np.testing.assert_array_equal(np.isnan(history.sales).ravel(), is_closed)
    assert np.flatnonzero(history.is_closed).tolist() == [4]


def test_estimate_demand_excludes_zeros_before_improbably_late_launch(read_sales):
    table = {"date": list_days(40), "new": [0] * 20 + [6] * 20, "rare": ([0] * 9 + [10]) * 4}
    assert compute_row_means(estimate_demand(read_sales(table))).tolist() == [6, 1]


def test_estimate_demand_excludes_stockouts_without_sales(read_sales):
    table = pd.DataFrame({"date": list_days(5), "a": [5, 5, 0, 0, 5]})
    history = read_sales(table, in_stock=table.assign(a=[True, True, False, False, True]))
    assert compute_row_means(estimate_demand(history)) == [5]


def test_estimate_demand_raises_censored_sales(read_sales):
    expected = np.random.default_rng(0).poisson(5, 600)
    table = {"date": list_days(600), "sales": np.minimum(expected, 6), "in_stock": expected < 6}
    demand = estimate_demand(read_sales(table))[0]
    assert (demand[expected >= 6] >= 6).all()
    assert demand.mean() == pytest.approx(expected.mean(), abs=0.2)


@pytest.mark.parametrize(
    ("name", "labels"), [("In Stock?", "NY"), ("in_stock", ("no", "yes")), ("OOS", "YN")]
)
def test_read_history_parses_stockout_flags(read_sales, build_sales, name, labels):
    table = build_sales().assign(**{name: np.where(np.arange(80) % 10, labels[1], labels[0])})
    flags = table.drop(columns="sales").assign(item=table["item"].str.upper())
    for history in (read_sales(table), read_sales(build_sales(), in_stock=flags)):
        assert np.flatnonzero(history.is_stockout).tolist() == list(range(0, 80, 10))


def test_read_history_reads_stockouts_from_on_hand(read_sales, build_sales):
    table = build_sales()
    is_stockout = table.index.isin(range(30, 37))
    table["sales"] = table["sales"].mask(is_stockout, 0)
    history = read_sales(table.assign(on_hand=25 * ~is_stockout))
    np.testing.assert_array_equal(history.is_stockout.ravel(), is_stockout)
    assert not read_sales(table.assign(on_hand=0)).is_stockout.any()
    with pytest.raises(InputError, match="out_of_stock"):
        read_sales(table, in_stock=table[["date", "item"]].assign(Unavailable=is_stockout))
    with pytest.raises(InputError, match="lacks 'b'"):
        read_sales(table, in_stock=table.replace({"item": {"b": "c"}}))


def test_read_history_reports_returns_without_netting(read_sales):
    history = read_sales(
        build_rows(
            ("2024-01-01 09:00", "a", 10),
            ("2024-01-02 09:00", "a", 7000),
            ("2024-01-02 09:16", "a", -7000),
            ("2024-01-04 09:00", "a", -4),
        )
    )
    assert history.sales.tolist() == [[10, 0, 0, 0]]
    assert history.returned_quantities == [4]
    assert has_note(history, "cancelled")


def test_read_history_rejects_mostly_negative_quantities(read_sales, build_sales):
    with pytest.raises(InputError, match="negative"):
        read_sales(build_sales().assign(sales=-3))


@pytest.mark.parametrize("period", [None, "week"])
def test_truncate_periods_uses_no_later_rows(read_sales, period):
    """A cancellation, Sunday sales and an item's launch come after the truncation."""
    days = list_days(42)
    rows = [(day, "a", 5) for day in days if day.day_of_week != 6 or day.month == 2]
    rows += [(day, "b", day.day % 2 * 3) for day in days if day.day_of_week != 6 and day.day != 9]
    rows += [(pd.Timestamp("2024-02-10"), "b", 1), (pd.Timestamp("2024-01-27 15:00"), "c", 900)]
    table = build_rows(*rows, (pd.Timestamp("2024-01-28 09:00"), "c", -900))
    full = read_sales(table, period=period)
    count, end = (4, "2024-01-29") if period else (27, "2024-01-28")
    truncated = full.truncate_periods(count)
    expected = read_sales(table[table["date"] < end], period=period, as_of=end)
    np.testing.assert_array_equal(truncated.sales[: len(expected.keys)], expected.sales)
    np.testing.assert_array_equal(truncated.is_closed, expected.is_closed)
    assert truncated.order_date == expected.order_date
    assert not np.array_equal(truncated.sales, full.sales[:, :count], equal_nan=True)


def test_read_history_excludes_duplicates_subtotals_and_spellings(read_sales, build_sales):
    clean = build_sales()
    total = clean.groupby("date", as_index=False)["sales"].sum()
    for table in (
        pd.concat([clean, clean[-14:]]),
        pd.concat([clean, clean[-1:]]),
        pd.concat([clean, clean]).sort_values("date", kind="stable"),
        pd.concat([clean, total.assign(item="All items")]),
        pd.concat([clean, total.assign(item="ALL")]),
        clean.assign(item=["a"] * 30 + ["A ", "a.", "\uff41", "A", "A"] * 2 + ["b"] * 40),
        clean.rename(columns={"sales": "Pcs"}).assign(**{"Sales ($)": 9.99}),
    ):
        history = read_sales(table)
        assert history.labels == ["a", "b"]
        assert history.sales.ravel().tolist() == clean["sales"].tolist()
    total.loc[3, "sales"] += 9
    with pytest.raises(InputError, match="may be their total"):
        read_sales(pd.concat([clean, total.assign(item="ALL")]))


def test_read_history_excludes_pasted_rows_and_index(read_sales, build_sales, tmp_path):
    clean = build_sales().pivot(index="date", columns="item", values="sales").reset_index()
    pd.concat([clean, clean[-3:]]).to_csv(tmp_path / "sales.csv")
    np.testing.assert_array_equal(read_sales(tmp_path / "sales.csv").sales.T, clean[["a", "b"]])


@pytest.mark.parametrize("rate", [0.2, 1, 2, 5])
@pytest.mark.parametrize("maximum", [1, 3])
def test_read_history_sums_identical_transactions(read_sales, build_sales, rate, maximum):
    rng = np.random.default_rng(0)
    rows = np.repeat(np.arange(60), rng.poisson(rate, 60))
    table = build_sales(period_count=60, items=["a"]).loc[rows]
    table["sales"] = rng.integers(1, maximum + 1, len(table))
    assert np.nansum(read_sales(table).sales) == table["sales"].sum()


@pytest.mark.parametrize(
    ("layout", "pasted_count", "is_sorted"),
    [("short", 1, False), ("sparse", 2, True), ("list", 12, False), ("list", 200, True)],
)
def test_read_history_rejects_ambiguous_duplicates(
    read_sales, build_sales, layout, pasted_count, is_sorted
):
    rng, rows = np.random.default_rng(0), build_sales().sort_values("date", kind="stable")
    rows = rows.loc[rows.index.repeat(rng.poisson(1.5, 80))]
    clean = {
        "short": build_sales(period_count=5, items=["a"]),
        "sparse": build_sales(items=["a"])[np.arange(40) % 5 < 2],
        "list": rows.assign(sales=rng.integers(1, 4, len(rows))),
    }[layout]
    table = pd.concat([clean, clean[-pasted_count:]])
    table = table.sort_values("date", kind="stable") if is_sorted else table
    with pytest.raises(InputError, match='repeated_rows="drop"'):
        read_sales(table)
    for action, expected in (("sum", table), ("drop", clean.drop_duplicates())):
        assert np.nansum(read_sales(table, repeated_rows=action).sales) == expected["sales"].sum()
    with pytest.raises(InputError, match="drop or sum; got 'keep'"):
        read_sales(table, repeated_rows="keep")


@pytest.mark.parametrize(("name", "initial"), [("Qty", 0), ("Sold to date", 5000)])
def test_read_history_requires_cumulative_for_running_totals(
    read_sales, build_sales, name, initial
):
    clean = build_sales()
    totals = initial + clean.groupby("item")["sales"].cumsum()
    table = clean.drop(columns="sales").assign(**{name: totals})[::-1]
    with pytest.raises(InputError, match="cumulative=True"):
        read_sales(table, quantity=name)
    sales = read_sales(table, quantity=name, cumulative=True).sales[::-1]
    np.testing.assert_array_equal(sales[:, 1:], clean["sales"].to_numpy().reshape(2, -1)[:, 1:])
    assert read_sales(table, quantity=name, cumulative=False).sales.sum() == totals.sum()


def test_read_history_differences_totals_that_restart_yearly(read_sales):
    months, sales = pd.date_range("2022-01-01", periods=42, freq="MS"), np.arange(42) % 5 * 3 + 14
    table = pd.DataFrame({"Qty": sales}, months).groupby(months.year).cumsum()
    with pytest.raises(InputError, match="running totals"):
        read_sales(table)
    np.testing.assert_array_equal(read_sales(table, cumulative=True).sales[0, 1:], sales[1:])


def test_read_history_accepts_growth(read_sales):
    time, rng = np.arange(42), np.random.default_rng(0)
    noisy = [rng.poisson(slope * time) for slope in (0.05, 0.3, 2, 10)]
    trends = [time, np.round(0.7 * time), np.round(1.2**time), 20 * time + rng.poisson(120, 42)]
    for sales in (*trends, *noisy):
        history = read_sales({"Date": list_days(42), "Qty": sales})
        np.testing.assert_array_equal(history.sales[0], sales)


def test_read_history_rejects_dotted_thousands(read_sales, build_sales, tmp_path):
    table, path = build_sales("MS", items=["a"]), tmp_path / "sales.txt"
    table["sales"] = 1.001 + table["sales"] / 100
    for pattern in ("%Y-%m-%d", "%m.%Y"):
        table.to_csv(path, sep="\t", index=False, float_format="%.3f", date_format=pattern)
        with pytest.raises(InputError, match="thousands"):
            read_sales(path)
    table.to_csv(path, index=False, float_format="%.3f")
    assert read_sales(path).sales[0] == pytest.approx(table["sales"])
