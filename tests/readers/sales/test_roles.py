"""Which columns are the date, the item and the quantity."""

import ast
import re
import shlex
import string
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qcontrol import InputError
from qcontrol.readers.roles import CONVENTIONAL_NAMES

DAYS = pd.date_range("2024-02-05", periods=60)
RNG_SEEDS = st.integers(0, 2**32)
EXTRA_KINDS = [
    *("row_id", "receipt_id", "customer_id", "text_id", "item_code"),
    *("flag", "yes_no", "row_label", "item_label", "event_label"),
    *("row_price", "item_price", "integer_price", "revenue"),
]


def get_suggested_options(error):
    """Return the first suggestion of each remedy in an error message."""
    pairs = re.findall(r"Pass `(\w+)=([^`]+)`", str(error.value))
    return {name: ast.literal_eval(literal) for name, literal in pairs}


def draw_sales(*means, seed=0):
    return np.random.default_rng(seed).poisson(means, (len(DAYS), len(means))).T


def build_extra_column(kind, items, days, quantities, rng):
    count = len(items)
    prices = rng.integers(150, 900, items.max() + 1)[items] / 100
    return {
        "row_id": lambda: np.arange(count) + rng.integers(10_000),
        "receipt_id": lambda: 5000 + np.cumsum(rng.random(count) < 0.6),
        "customer_id": lambda: rng.integers(10_000, 99_999, count),
        "text_id": lambda: [f"T{number}" for number in rng.permutation(count)],
        "item_code": lambda: 1001 + items,
        "flag": lambda: (rng.random(count) < rng.uniform(0.2, 0.8)).astype(int),
        "yes_no": lambda: rng.choice(["yes", "no"], count),
        "row_label": lambda: rng.choice(["cash", "card", "voucher"], count),
        "item_label": lambda: [f"group {item // 2}" for item in items],
        "event_label": lambda: np.where(days % 17 == 5, "fair", ""),
        "row_price": lambda: rng.integers(150, 900, count) / 100,
        "item_price": lambda: prices,
        "integer_price": lambda: np.ceil(5 * prices) - 2 * (days // 10 % 3 == 1),
        "revenue": lambda: np.round(quantities * rng.integers(150, 900, count) / 100, 2),
    }[kind]()


@settings(max_examples=250)
@given(
    seed=RNG_SEEDS,
    layout=st.sampled_from(["long", "sparse", "transactions", "units", "items", "periods"]),
    item_count=st.integers(1, 4),
    kinds=st.lists(st.sampled_from(EXTRA_KINDS), max_size=4),
    is_item_conventional=st.booleans(),
    is_quantity_conventional=st.booleans(),
)
def test_read_history_returns_true_demand_or_raises_with_extra_columns(
    read_sales, seed, layout, item_count, kinds, is_item_conventional, is_quantity_conventional
):
    rng = np.random.default_rng(seed)
    names = ["".join(rng.choice(list(string.ascii_lowercase), 7)) for _ in range(len(kinds) + 2)]
    item_name = "item" if is_item_conventional else names[-1]
    quantity_name = "quantity" if is_quantity_conventional else names[-2]
    labels = np.array([f"tea {index}" for index in range(item_count)])
    demand = rng.poisson(rng.uniform(3, 12, (item_count, 1)), (item_count, len(DAYS)))
    demand *= rng.random(demand.shape) < (0.6 if layout == "sparse" else 1)
    demand[:, [0, -1]] += 4
    days, items = np.nonzero((demand > 0).T | (layout == "long"))
    quantities = demand[items, days]
    if layout in ("transactions", "units"):
        line_counts = quantities if layout == "units" else (quantities + 1) // 2
        last_lines = np.cumsum(line_counts) - 1
        remainders = quantities % 2 * (layout == "transactions")
        days, items = np.repeat(days, line_counts), np.repeat(items, line_counts)
        quantities = np.full(len(days), 1 if layout == "units" else 2)
        quantities[last_lines] -= remainders
    columns = {"date": DAYS[days], item_name: labels[items], quantity_name: quantities}
    if layout == "units":
        del columns[quantity_name]
    elif layout == "items":
        days, items, quantities = np.arange(len(DAYS)), np.zeros(len(DAYS), int), demand[0]
        columns = {"date": DAYS, **dict(zip(labels, demand, strict=True))}
    elif layout == "periods":
        days, items, quantities = np.arange(item_count), np.arange(item_count), demand[:, 0]
        columns = {item_name: labels}
    for name, kind in zip(names, kinds, strict=False):
        columns[name] = build_extra_column(kind, items, days, quantities, rng)
    table = pd.DataFrame(columns).sample(frac=1, axis=1, random_state=rng)
    if layout == "periods":
        table = table.join(pd.DataFrame(demand, columns=DAYS))
    try:
        history = read_sales(table)
    except InputError:
        return
    assert layout != "units"
    assert sorted(np.nan_to_num(history.sales).tolist()) == sorted(demand.tolist())


@pytest.mark.parametrize("has_header", [True, False])
@pytest.mark.parametrize("first_receipt", [1, 70_001])
def test_read_history_suggests_count_rows_for_receipt_lines(read_sales, has_header, first_receipt):
    rng, demand = np.random.default_rng(first_receipt), draw_sales(7, 12)
    days, items = (np.repeat(indices, demand.T.ravel()) for indices in np.nonzero(demand.T >= 0))
    receipts = first_receipt + np.cumsum(rng.random(len(days)) < 0.7)
    table = pd.DataFrame(
        {"Date": DAYS[days], "Transaction": receipts, "Item": np.array(["pie", "tea"])[items]}
    )
    table = table if has_header else table.set_axis(range(3), axis=1)
    with pytest.raises(InputError, match=str(receipts[0])) as error:
        read_sales(table)
    assert get_suggested_options(error) == {"count_rows": True}
    np.testing.assert_array_equal(read_sales(table, count_rows=True).sales, demand)


def test_read_history_reports_item_and_quantity_in_one_error(read_sales):
    rng = np.random.default_rng(0)
    drinks = rng.integers(0, 3, 900)
    table = {
        "date": np.sort(rng.choice(DAYS, 900)),
        "cash_type": rng.choice(["card", "cash"], 900),
        "money": np.array([38.75, 28.95, 33.85])[drinks],
        "coffee_name": np.array(["latte", "mocha", "cocoa"])[drinks],
    }
    with pytest.raises(InputError) as error:
        read_sales(table)
    options = get_suggested_options(error)
    assert options == {"item": "coffee_name", "count_rows": True}
    assert np.nansum(read_sales(table, **options).sales) == 900


@pytest.mark.parametrize("brands", [(1, 2, 3), (40, 7), ("x", "z")])
def test_read_history_extends_key_until_rows_are_unique(read_sales, build_sales, brands):
    stores = [build_sales(items=brands, seed=store).assign(store=store) for store in (1, 2)]
    table = pd.concat(stores).rename(columns={"item": "brand"})
    history = read_sales(table.assign(deal=np.resize([0, 0, 0, 0, 0, 0, 1], len(table))))
    assert history.key_names == ("brand", "store")
    assert history.sales.ravel().tolist() == table["sales"].tolist()


def test_read_history_rejects_extra_key_beside_item_column(read_sales, build_sales):
    table = pd.concat([build_sales(seed=seed).assign(region=f"r{seed}") for seed in (1, 2)])
    with pytest.raises(InputError) as error:
        read_sales(table)
    assert get_suggested_options(error) == {"item": ["item", "region"]}
    assert len(read_sales(table, item=["item", "region"]).keys) == 4
    assert read_sales(table, item="item").sales.sum() == table["sales"].sum()


def test_read_history_rejects_line_number_named_item(read_sales):
    rng = np.random.default_rng(0)
    table = {"Date": rng.choice(DAYS, 600), "Item": rng.integers(1, 4, 600), "Qty": 1}
    with pytest.raises(InputError) as error:
        read_sales(table | {"Description": rng.choice(["pie", "tea", "jam"], 600)})
    assert get_suggested_options(error) == {"item": "Description"}


def test_read_history_selects_block_of_period_columns_by_pattern(read_sales):
    months = ["Jan-24", "Feb-24", "Mar-24"]
    table = {"SKU": ["a", "b"]} | {f"Revenue {month}": [90, 70] for month in months}
    table |= {f"Units {month}": [9, 7] for month in months}
    with pytest.raises(InputError, match="may not be the units"):
        read_sales(table)
    for options in ({"quantity": "Units *"}, {"ignore": "Revenue *"}):
        assert read_sales(table, **options).sales.tolist() == [[9] * 3, [7] * 3]


def test_read_history_omits_event_label_from_key(read_sales, build_sales):
    table = build_sales().rename(columns={"item": "Store"})
    table["Event Type"] = np.resize(["", "fair", *[""] * 7, "race"], len(table))
    assert read_sales(table).labels == ["a", "b"]


def test_read_history_sums_hours_of_one_series(read_sales, build_sales):
    table = build_sales(items=range(8, 14)).rename(columns={"item": "Hour"})
    assert read_sales(table).sales.tolist() == [table.groupby("date")["sales"].sum().tolist()]


def test_read_history_selects_item_columns_by_pattern(read_sales):
    demand, flags = draw_sales(9, 14), np.random.default_rng(0).integers(0, 2, (2, len(DAYS)))
    table = {"date": DAYS, "QTY_a": demand[0], "PROMO_a": flags[0], "QTY_b": demand[1]}
    table |= {"PROMO_b": flags[1], "Hour": 310}
    with pytest.raises(InputError, match="PROMO_a") as error:
        read_sales(table)
    for options in (
        get_suggested_options(error),
        {"quantity": "qty_*"},
        {"quantity": [2, 4]},
        {"ignore": ["PROMO_*", "Hour"]},
        {"quantity": "*", "ignore": ["PROMO_*", "Hour"]},
    ):
        np.testing.assert_array_equal(read_sales(table, **options).sales, demand)


@pytest.mark.parametrize(
    "names",
    [("X", "Y", "Z"), ("Colgate", "Total"), ("Gift card $25", "tea"), (45001, 45002, 45003)],
)
def test_read_history_keeps_every_item_column(read_sales, names):
    demand = draw_sales(*(25, 6, 11)[: len(names)])
    history = read_sales({"date": DAYS, **dict(zip(names, demand, strict=True))})
    assert history.labels == list(map(str, names))
    np.testing.assert_array_equal(history.sales, demand)


@pytest.mark.parametrize("name", ["Rain", "Price", "available", "Variant ID"])
def test_read_history_never_drops_item_column_by_name(read_sales, name):
    tea, other = draw_sales(25, 6)
    table = {"date": DAYS, "tea": tea, name: other}
    with pytest.raises(InputError, match=name):
        read_sales(table)
    assert read_sales(table, quantity="*").labels == ["tea", name]


def test_read_history_keeps_item_column_with_mostly_text(read_sales):
    tea, pie = draw_sales(25, 6)
    history = read_sales({"date": DAYS, "pie": ["not stocked"] * 45 + [*pie[45:]], "tea": tea})
    np.testing.assert_array_equal(history.sales, [[np.nan] * 45 + [*pie[45:]], tea])


def test_read_history_excludes_verified_total_and_date_parts(read_sales):
    tea, pie = draw_sales(25, 6)
    table = pd.DataFrame({"date": DAYS, "month": DAYS.month, "weekday": DAYS.day_name()})
    table = table.assign(tea=tea, pie=pie, Total=tea + pie)
    assert read_sales(table).labels == ["tea", "pie"]
    table.loc[7, "Total"] += 1
    with pytest.raises(InputError, match="Total"):
        read_sales(table)


def test_read_history_rejects_two_unconventional_quantities(read_sales, build_sales):
    table = build_sales().rename(columns={"sales": "shipped"})
    assert read_sales(table).sales.sum() == table["shipped"].sum()
    with pytest.raises(InputError) as error:
        read_sales(table.assign(available=np.random.default_rng(1).poisson(70, 80)))
    assert get_suggested_options(error) == {"quantity": "shipped"}


@pytest.mark.parametrize("name", ["open", "stock"])
def test_read_history_ignores_unconventional_flag(read_sales, build_sales, name):
    table = build_sales(mean=0.7)
    table[name] = np.sign(table["sales"])
    history = read_sales(table, date="date", item="item", quantity="sales")
    assert history.sales.ravel().tolist() == table["sales"].tolist()
    assert not history.is_stockout.any()


@pytest.mark.parametrize(
    "columns",
    [
        {"Payment": np.resize(["Cash", "Bank transfer", "Credit"], 80)},
        {"Customer": np.resize(["New", "Returning"], 80)},
        {"Description": np.repeat(["Bottle return", "Loaf"], 40)},
        {"id": np.arange(80), "Sales ($)": 9.99, "Sales ID": np.arange(80)},
        {"Product Name": np.repeat(["Milk", "Loaf"], 40), "Price/Item": np.resize([2, 3, 4], 80)},
    ],
)
def test_read_history_ignores_descriptive_columns(read_sales, build_sales, columns):
    history = read_sales(build_sales().assign(**columns))
    assert history.labels == ["a", "b"]
    assert history.sales.ravel().tolist() == build_sales()["sales"].tolist()


@pytest.mark.parametrize(
    "columns",
    [
        {"Sales (EUR)": np.arange(80) % 7},
        {"sales": "$5"},
        {"Revenue": np.arange(80) % 7},
        {"sales": np.arange(80) % 7 + 0.95},
        {"sales": 12 * (np.arange(80) % 7 + 2), "n": np.arange(80) % 7 + 2},
        {"sales": np.arange(80) % 7, "Order Qty": np.arange(80) % 5},
        {"Quantity": np.arange(80) % 7, "Total sold": np.arange(80) % 5},
        {"Units": np.repeat([6, 12], 40), "Ordered": np.arange(80) % 5},
    ],
)
def test_read_history_rejects_money_or_pack_size_as_quantity(read_sales, build_sales, columns):
    with pytest.raises(InputError, match="clearly the units sold"):
        read_sales(build_sales().drop(columns="sales").assign(**columns))


@pytest.mark.parametrize(("name", "codes"), [("Variant ID", [1, 2]), ("Vare", [1001, 1002])])
def test_read_history_rejects_item_codes_as_sales(read_sales, name, codes):
    table = {"Date": DAYS, name: np.resize(codes, len(DAYS)), "Shipped": draw_sales(20)[0]}
    with pytest.raises(InputError, match="item codes"):
        read_sales(table)
    assert read_sales(table, item=name).labels == list(map(str, codes))


@pytest.mark.parametrize(
    ("column", "sale", "other"),
    [
        ("Status", "Completed", "Cancelled"),
        ("post_status", "wc-completed", "wc-refunded"),
        ("Type", "Sale", "Purchase"),
        ("Movement type", "Issue", "Transfer"),
        ("Document", "Invoice", "CreditNote"),
        ("Voided", "No", "Yes"),
        ("is_cancelled", 0, 1),
    ],
)
def test_read_history_suggests_only_for_non_sale_rows(read_sales, build_sales, column, sale, other):
    clean = build_sales()
    table = pd.concat(
        [clean.assign(**{column: sale}), clean[::5].assign(sales=99, **{column: other})]
    )
    with pytest.raises(InputError) as error:
        read_sales(table)
    assert get_suggested_options(error) == {"only": [f"{column}={sale}"]}
    assert read_sales(table, **get_suggested_options(error)).sales.sum() == clean["sales"].sum()
    assert read_sales(table, only={column: sale}).sales.ravel().tolist() == clean["sales"].tolist()
    assert read_sales(table, only={column: [sale, other]}).sales.sum() == table["sales"].sum()


def test_read_history_accepts_negative_refunds_among_purchases(read_sales, build_sales):
    clean = build_sales()
    table = pd.concat([clean.assign(Type="Purchase"), clean[::5].assign(sales=-99, Type="Refund")])
    assert read_sales(table).sales.ravel().tolist() == clean["sales"].tolist()


def test_read_history_applies_only_in_every_layout(read_sales, build_sales):
    clean = build_sales()
    table = pd.concat([clean.assign(Channel="A"), clean.assign(Channel="B", sales=1)])
    by_date = table.pivot(index=["date", "Channel"], columns="item", values="sales")
    by_item = table.pivot(index=["Channel", "item"], columns="date", values="sales")
    for source in (table, by_date, by_item):
        history = read_sales(source, only={"Channel": "a"})
        assert history.sales.ravel().tolist() == clean["sales"].tolist()
    with pytest.raises(InputError, match=r"\('A', 'B'\); got 'c'"):
        read_sales(table, only={"Channel": "C"})


def test_read_history_combines_location_with_item_columns(read_sales, build_sales):
    table = build_sales().rename(columns={"item": "store", "sales": "tea"}).assign(pie=3)
    history = read_sales(table, quantity=["tea", "pie"])
    assert history.labels == ["a / tea", "a / pie", "b / tea", "b / pie"]
    assert history.sales[2].tolist() == table["tea"][40:].tolist()


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ({"ordered": DAYS[:2], "shipped": DAYS[:2], "n": [1, 2]}, {}, 'date="ordered"'),
        ({"Launch": DAYS[0], "Week": range(9), "Qty": 5}, {}, 'date="Week"'),
        ({"Flavour": ["a", "b"] * 9, "Qty": 5}, {}, "no dates"),
        ({"store": [1, 2] * 9, "Qty": 5}, {}, "no dates"),
        ({"code": [1001, 1002] * 9, "Qty": 5}, {}, "no dates"),
        ({"date": DAYS, "Code": [11, 12, 13] * 20, "Qty": 5}, {}, 'Pass `item="Code"'),
        ({"SKU": ["a"], "Jan-24": "$1.50", "Feb-24": "$2.50"}, {}, "may not be the units"),
        ({"name": ["a", "b"], "1-Jan": 1, "8-Jan": 2}, {}, "no dates"),
        ({"": list("abcde"), "current": 4, "prior -1": 6, "prior -2": 3}, {}, "no dates"),
        ({"SKU": "a", "Kind": ["Sales", "Stock"], "Jan-24": 1, "Feb-24": 2}, {}, "`only`"),
        ({"date": DAYS[0], "item": np.arange(100_001), "sales": 1}, {}, "at most 100,000"),
        ({"date": DAYS, "item": ["a", *[""] * 59], "sales": 1}, {}, "fill the column down"),
        ({"date": DAYS, "item": "1.23457E+12", "sales": 1}, {}, "rounded the item codes"),
        ({"date": DAYS, "sales": 1, "Stock Out": range(60)}, {}, "only yes and no"),
        ({"date": DAYS, "sales": 1}, {"count_rows": True, "quantity": "sales"}, "excludes"),
        ({"date": DAYS, "sales": 1}, {"quantity": "QTY_*"}, "no column"),
        ({"date": DAYS, "sales": 1}, {"quantity": "sales", "ignore": "sales"}, "`ignore`"),
    ],
)
def test_read_history_rejects_ambiguous_roles(read_sales, table, options, message):
    with pytest.raises(InputError, match=message):
        read_sales(table, **options)


def test_read_history_reads_public_files(read_sales, shared):
    directory = shared / "data" / "demand"
    with pytest.raises(InputError) as error:
        read_sales(directory / "yaz_daily.csv")
    yaz = read_sales(directory / "yaz_daily.csv", **get_suggested_options(error))
    assert (len(yaz.keys), yaz.is_closed.sum(), np.nansum(yaz.sales[-1])) == (7, 5, 17_085)
    vn2 = read_sales(directory / "vn2_sales_weekly.csv", in_stock=directory / "vn2_in_stock.csv")
    assert (vn2.sales.shape, vn2.key_names) == ((599, 157), ("Store", "Product"))
    assert vn2.is_stockout.any()
    retail = read_sales(directory / "online_retail_transactions.csv")
    totals = dict(zip(retail.labels, np.nansum(retail.sales, axis=1), strict=True))
    assert (len(totals), totals["23166"] < 5000) == (13, True)
    assert 38_830 < totals["85123A"] <= 41_664
    juice = read_sales(directory / "orange_juice_weekly.csv")
    assert (juice.sales.shape, juice.sales.sum()) == ((55, 121), 1_061_227)
    parts = read_sales(directory / "car_parts_monthly.csv")
    assert (parts.sales.shape, np.nansum(parts.sales)) == ((1255, 51), 32_477)


def test_read_history_sums_one_repeated_date_of_item_columns(read_sales):
    table = pd.DataFrame({"date": DAYS, **dict(zip("ab", draw_sales(25, 6), strict=True))})
    table = pd.concat([table, table[9:10].assign(a=1, b=2)])
    assert read_sales(table).sales.sum(axis=1).tolist() == table[["a", "b"]].sum().tolist()


def test_manual_lists_conventional_names():
    page = (Path(__file__).parents[3] / "docs" / "sales-files.md").read_text(encoding="utf-8")
    for role in list(CONVENTIONAL_NAMES)[: list(CONVENTIONAL_NAMES).index("unit") + 1]:
        assert ", ".join(f"`{name}`" for name in CONVENTIONAL_NAMES[role]) in page


def test_restock_command_accepts_suggested_options(run, tmp_path):
    demand = draw_sales(6)[0]
    rows = pd.DataFrame({"Date": np.repeat(DAYS, demand), "Item": "pie", "Order Status": "Paid"})
    rows = pd.concat([rows, rows[::9].assign(**{"Order Status": "Void"})], ignore_index=True)
    rows.assign(Receipt=rows.index + 5000).to_csv(tmp_path / "sales.csv", index=False)
    arguments = shlex.split(
        "restock sales.csv --lead-time 1 --holding 1 --shortage 9 --no-backtest"
    )
    for suggestion in ("--count-rows", "--only 'Order Status=Paid'"):
        process = run(*arguments)
        assert (process.returncode, suggestion in process.stderr) == (2, True)
        arguments += shlex.split(suggestion)
    process = run(*arguments, "--as-of", DAYS[-1].date(), "--workers", 1)
    assert f"The orders are for {DAYS[-1].date()}" in process.stderr
    orders = pd.read_csv(tmp_path / "out" / "orders.csv")
    assert orders["mean_demand"][0] == pytest.approx(demand[:-1].mean(), rel=1e-3)
