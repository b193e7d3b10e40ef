"""The stock file: its units and its overrides."""

import numpy as np
import pytest

from qcontrol import InputError
from qcontrol.inventory.ordering.items import build_items
from qcontrol.readers.options import SalesReadOptions
from qcontrol.readers.sales.stock import read_stock


@pytest.fixture
def read_items(read_sales, build_sales):
    def read_stock_columns(columns, frequency="7D", sales=None):
        history = read_sales(build_sales(frequency) if sales is None else sales)
        records = read_stock(history, SalesReadOptions(stock={"item": ["a", "b"], **columns}))
        return build_items(records, history.labels, {"lead_time": 1, "holding": 0.1, "shortage": 2})

    return read_stock_columns


@pytest.mark.parametrize(
    ("frequency", "name", "cells", "expected"),
    [
        ("7D", "Lead time (days)", [14, 21], [2, 3]),
        ("D", "lead_time_weeks", [2, 1], [14, 7]),
        ("7D", "lead_time", ["14 days", "3"], [2, 3]),
        ("MS", "Lead time in days", [30, 90], [1, 3]),
        ("14D", "Lead time (weeks)", [2, 4], [1, 2]),
    ],
)
def test_read_stock_converts_durations_to_periods(read_items, frequency, name, cells, expected):
    items = read_items({"on_hand": 0, name: cells}, frequency)
    assert [item.settings.terms.lead_time for item in items] == expected


def test_read_stock_accepts_common_spellings(read_items):
    columns = {"item": ["A", " B"], "Qty on hand": 0, "fill_rate": ["95%", "0.9"]}
    first, second = (item.settings for item in read_items(columns | {"Pack Size": 12, "MOQ": 25}))
    assert (first.fill_rate, second.fill_rate) == (0.95, 0.9)
    assert (first.terms.pack, first.terms.min_order) == (12, 25)


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("holding", ["$.25", "US$ 1,200.50"]),
        ("holding", ["0,25 €", "EUR 1.200,50"]),
        ("holding", ["£0.25/week", "£1200.50 per unit"]),
        ("holding_cost_usd", [0.25, 1200.5]),
        ("Holding cost in € per unit per week", [0.25, 1200.5]),
    ],
)
def test_read_stock_parses_money(read_items, name, cells):
    items = read_items({"on_hand": 0, name: cells})
    assert [item.settings.terms.holding for item in items] == [0.25, 1200.5]


@pytest.mark.parametrize("cell", ["$2", "10 days", "soon", "-1", "2.5", "#VALUE!"])
def test_read_stock_skips_only_item_with_invalid_override(read_items, cell):
    invalid, valid = read_items({"on_hand": 0, "lead_time": [cell, "2"]})
    assert (invalid.settings, bool(invalid.error_message)) == (None, True)
    assert valid.settings.terms.lead_time == 2


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"On order": [50, 0]}, "due_1"),
        ({"due_1": ["#REF!", 5]}, "#REF!"),
        ({"Reserved": 2}, "reserved stock"),
        ({"pack": [12, 1], "capacity": 10}, "capacity"),
        ({"Holding (per year)": 5}, "per week"),
        ({"Holding (per year)": "$5"}, "per week"),
        ({"holding": ["$1", "€1"]}, "one currency"),
        ({"Holding (cents)": 5}, "in cents"),
        ({"item": ["a", "A"]}, "more than once"),
        ({"Pack Size": "500 g"}, "product's size"),
        ({"Capacity": "16 GB"}, "product's size"),
        ({"Backorders": 12}, "not yes or no"),
        ({"MOQ (cases)": 2}, "is in cases"),
        ({"Due in 2 weeks": 1}, "named due_N"),
    ],
)
def test_read_stock_rejects_ambiguous_columns(read_items, columns, message):
    with pytest.raises(InputError, match=message):
        read_items({"on_hand": 0, **columns})


@pytest.mark.parametrize(
    "template", ["{} (pcs)", "{} [units]", "{}_pcs", "{} pieces", "{} (kg)", "{} qty"]
)
def test_read_stock_accepts_units_in_names(read_items, template):
    columns = {"On hand": 30, "Due 2": 60, "expires_1": 5, "MOQ": 12}
    item = read_items({template.format(name): value for name, value in columns.items()})[0]
    assert (item.on_hand, item.due, item.expires) == (30, (0, 60), (5,))
    assert item.settings.terms.min_order == 12


@pytest.mark.parametrize(
    ("sales_name", "columns", "message"),
    [
        ("sales", {"on_hand (cases)": 8}, "got cases"),
        ("sales", {"on_hand": "8 cases"}, "got cases"),
        ("sales", {"on_hand ($)": 8}, r"got \$"),
        ("sales", {"on_hand": 8, "due_1_pallets": 1}, "got pallets"),
        ("sales", {"on_hand": 8, "MOQ cases": 1}, "is in cases"),
        ("sales", {"on_hand (kg)": 8, "expires 1 (g)": 1}, "got g"),
        ("Cases sold", {"on_hand (pcs)": 8}, "must be in cases"),
    ],
)
def test_read_stock_rejects_other_unit(read_items, build_sales, sales_name, columns, message):
    with pytest.raises(InputError, match=message):
        read_items(columns, sales=build_sales().rename(columns={"sales": sales_name}))


def test_read_stock_accepts_unit_of_sales(read_items, build_sales):
    sales = build_sales().rename(columns={"sales": "sales (cases)"})
    assert read_items({"on_hand (cases)": 8, "MOQ (cases)": 2}, sales=sales)[0].on_hand == 8


def test_read_stock_compares_unit_columns_by_item(read_items, read_sales, build_sales):
    def read_levels(sales, units):
        return [item.on_hand for item in read_items({"on_hand": [3, 4], "UOM": units}, sales=sales)]

    unitless = build_sales()
    by_item = unitless.assign(Unit=np.repeat(["kg", "case"], 40))
    assert (
        read_levels(by_item, ["KG", "cases"]) == read_levels(unitless, ["each", "loaf"]) == [3, 4]
    )
    for sales, units in ((by_item, ["kg", "loaf"]), (unitless, ["each", "case"])):
        with pytest.raises(InputError, match="The stock of 'b' must be in"):
            read_levels(sales, units)
    with pytest.raises(InputError, match="'a' in both kg and g"):
        read_sales(unitless.assign(UOM=np.resize(["kg", "g"], 80)))
