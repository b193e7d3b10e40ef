import csv
import json

import numpy as np
import pandas as pd
import pytest

import qcontrol
from plants import InventoryParameters
from qcontrol import InputError
from qcontrol.inventory.ordering.planner import Planner
from qcontrol.inventory.ordering.replay import optimize_fixed_levels
from qcontrol.inventory.policies.baselines import Rule
from qcontrol.inventory.policies.simulation import Simulator
from qcontrol.inventory.settings import ItemSettings
from qcontrol.readers.options import SalesReadOptions
from qcontrol.readers.sales.history import read_history


def create_daily_sales(**sales):
    day_count = len(next(iter(sales.values())))
    return pd.DataFrame({"date": pd.date_range("2024-01-01", periods=day_count), **sales})


def run_restock(history, **options):
    defaults = {"lead_time": 1, "holding": 1, "shortage": 19, "backtest": False, "workers": 1}
    defaults |= {} if "stock" in options else {"on_hand": 0}
    return qcontrol.restock(history, **defaults | options)


def get_orders(history, **options):
    return {item.item: item.order for item in run_restock(history, **options).items}


def sample_poisson(mean, size=200):
    return np.random.default_rng(0).poisson(mean, size)


def test_restock_orders_near_optimum_with_long_history():
    sales, stock = create_daily_sales(a=sample_poisson(5, 700)), {"on_hand": [7], "due_1": [5]}
    (item,) = run_restock(sales, lead_time=2, stock=stock).items
    assert item.policy == "learned"
    assert item.order == pytest.approx(7, abs=1)  # the optimum is 6 at a mean of 4.7


def test_restock_widens_forecast_sd_with_short_history():
    short, long = (
        run_restock(create_daily_sales(a=[4, 6] * repeats), lead_time=3).items[0]
        for repeats in (3, 100)
    )
    assert short.forecast_sd > long.forecast_sd


def test_restock_raises_safety_stock_with_lead_time_variance():
    def get_order(peak_mean):  # the stock equals today's mean demand, and tomorrow's is 10
        means = np.resize([peak_mean, 10, 10, 10, 10, 10, 10], 700)
        sales = create_daily_sales(a=sample_poisson(means, 700))
        return get_orders(sales, backorders=True, stock={"on_hand": [peak_mean]})["a"]

    assert get_order(200) >= get_order(10) + 6


def test_optimize_fixed_rules_caps_orders_at_maximum_demand():
    sales = sample_poisson(100)
    planner = Planner([ItemSettings(InventoryParameters(lead_time=2, holding=0.05, shortage=1))])
    history = read_history(create_daily_sales(a=sales), SalesReadOptions())
    ((_, level, cap),) = planner.optimize_fixed_rules(history, cap_orders=True)
    assert level > 300
    assert cap == sales.max()


def test_restock_flags_items_with_insufficient_data():
    sales = create_daily_sales(unsold=[0] * 7, single=[0, 0, 0, 0, 2, 0, 0], constant=[5] * 7)
    unsold, single, constant = run_restock(sales).items
    assert (unsold.order, single.mean_demand) == (0, pytest.approx(2 / 7))
    assert "thin data" in unsold.note
    assert "thin data" in single.note
    assert 5 <= constant.order <= 8


def test_restock_covers_one_sale_with_lumpy_demand():
    assert get_orders(create_daily_sales(a=([0] * 9 + [10]) * 20), lead_time=0) == {"a": 10}


def test_restock_orders_fractional_packs():
    kilograms = create_daily_sales(a=np.random.default_rng(0).gamma(25, 0.02, 100))
    assert 0.55 < get_orders(kilograms, lead_time=0, pack=0.01)["a"] < 0.8


def test_restock_orders_for_closed_day_only_if_non_perishable():
    is_open = np.arange(68) % 7 != 6  # ends on a Friday
    sales = create_daily_sales(a=(sample_poisson(20, 68) + 1) * is_open)
    assert get_orders(sales, shelf_life=1, waste=1) == {"a": 0}
    assert get_orders(sales)["a"] > 21


def test_restock_caps_isolated_spike():
    sales = create_daily_sales(a=np.where(np.arange(200) == 190, 5000, sample_poisson(5)))
    (item,) = run_restock(sales).items
    assert 7 <= item.order <= 16
    assert item.note == "spike capped"


def test_restock_holds_no_safety_stock_with_constant_demand():
    assert get_orders(create_daily_sales(a=[5] * 60)) == {"a": 5}


def test_restock_applies_stock_file_per_item():
    sales = create_daily_sales(**dict.fromkeys("abcdef", sample_poisson(5)))
    stock = pd.DataFrame(
        {
            "Item": list("abcdef"),
            "On hand": [0, 100, 0, 0, 20, -3],
            "due_60": [0, 0, 100, 0, 0, 0],
            "expires_1": [0, 0, 0, 0, 20, 0],
            "pack": [None, None, None, 12, None, None],
            "shelf_life": [None, None, None, None, 9, None],
        }
    )
    result = run_restock(sales, stock=stock)
    empty, overstocked, late, packed, expiring, negative = (item.order for item in result.items)
    assert (overstocked, late, packed, negative) == (0, empty, 12, None)
    assert abs(expiring - empty) <= 1
    assert any("Item f was skipped" in note for note in result.notes)


@pytest.mark.parametrize(
    ("stock", "message"),
    [
        ({"item": ["7", "b"], "on_hand": [1, 1]}, "leading zeros"),
        ({"item": ["007"], "on_hand": [1]}, "it lacks 'b'"),
        ({"item": ["007", "b", "b"], "on_hand": [1, 1, 1]}, "more than once"),
        ({"item": ["007", "", ""], "on_hand": [1, 1, 1]}, "unnamed items"),
        ({"item": ["007", "b"], "stock": [1, 1]}, "on_hand"),
        ({"item": ["007", "b"], "on_hand": [1, 1], "holding": [1, -1]}, "Item b: `?holding"),
        ({"item": ["007", "b"], "on_hand": [-1, -1]}, "`backorders=True`"),
    ],
)
def test_restock_rejects_invalid_stock_file(stock, message):
    with pytest.raises(InputError, match=message):
        run_restock(create_daily_sales(**{"007": [5] * 9, "b": [5] * 9}), stock=stock)


def test_restock_shares_table_with_proportional_costs():
    stock = {"item": ["a", "b"], "on_hand": 0, "holding": [0.1, 3], "shortage": [1.9, 57.2]}
    result = run_restock(create_daily_sales(a=sample_poisson(5), b=sample_poisson(5)), stock=stock)
    cheap, expensive = result.items
    assert (result.table_count, cheap.order) == (1, expensive.order)
    assert expensive.expected_cost == pytest.approx(30 * cheap.expected_cost, rel=1e-3)


def test_restock_skips_unmatched_items_on_request():
    sales = create_daily_sales(a=[5] * 9, b=[5] * 9)
    stock = {"item": ["b", "new"], "on_hand": [50, 1]}
    assert get_orders(sales, stock=stock, skip_unmatched=True) == {"b": 0}


def test_backtest_uses_no_future_sales():
    sales = sample_poisson(6, 100)
    original, surged = (
        run_restock(create_daily_sales(a=series), backtest=True, order_up_to=15).backtest
        for series in (sales, np.append(sales[:92], [60] * 8))
    )
    assert {"learned", "s_S", "fixed_level", "current"} < set(original.by_period)
    for name, totals in original.by_period.items():
        np.testing.assert_array_equal(totals[:12], surged.by_period[name][:12])
    assert surged.performance["learned"].fill_rate < 0.8 < original.performance["learned"].fill_rate


@pytest.mark.parametrize("other_sales", [{}, {"regular": sample_poisson(6, 120)}])
def test_backtest_selects_no_baseline_with_few_sales(other_sales):
    lumps = np.isin(np.arange(120), [10, 31, 70]) * 200  # all before the back-test
    sales = create_daily_sales(lumpy=lumps, **other_sales)
    result = run_restock(sales, backtest=True, holding=0.1, shortage=4)
    assert (result.items[0].policy, result.items[0].order) == ("learned", 0)
    assert any("too few sales" in note for note in result.notes)


def test_backtest_selects_cheaper_baseline_with_many_sales():
    # Sales never exceed 12, which the rule exploits and a fitted distribution does not.
    sales = create_daily_sales(a=np.resize([8, 12, 10, 12, 8, 10, 12, 8], 160))
    (item,) = run_restock(sales, backtest=True, lead_time=0, shortage=99, order_up_to=12).items
    assert item.policy in ("fixed_level", "current")
    assert item.order == 12


def test_optimize_fixed_levels_matches_exhaustive_search():
    demands = sample_poisson([[1], [7], [30]], (3, 80)).astype(float)
    demands[1, 5:30] = np.nan
    terms = InventoryParameters(lead_time=2, holding=1, shortage=9)
    (group,) = Planner([ItemSettings(terms)] * 3).groups
    for row, level in zip(demands, optimize_fixed_levels(group, demands), strict=True):
        observed = row[~np.isnan(row)]
        simulator = Simulator(terms, np.append(observed[:3], observed), warm_up=3)
        best_cost = min(simulator.simulate_policy(Rule(candidate)).cost for candidate in range(130))
        assert simulator.simulate_policy(Rule(level)).cost == best_cost


def test_restock_orders_match_item_policies():
    stock = {"item": ["a", "b"], "on_hand": [3, 0], "due_1": [4, 0], "due_3": [9, 1]}
    sales = create_daily_sales(a=sample_poisson(5, 40), b=sample_poisson(0.7, 40))
    result = run_restock(sales, stock=stock, review=2, backtest=True)
    expected = [result.policies["a"].order(3, [4, 0, 9]), result.policies["b"].order(0, [0, 0, 1])]
    assert [item.order for item in result.items] == expected


def test_save_deletes_only_policies_of_removed_items(tmp_path, monkeypatch):
    monkeypatch.setattr("qcontrol.inventory.ordering.orders.render_report", lambda result: "")
    first = run_restock(create_daily_sales(a=[5] * 9, b=[5] * 9))
    first.save(tmp_path)
    user_paths = [
        first.policies["a"].save(tmp_path / name) for name in ("policy.json", "policies/a.json")
    ]
    written_paths = run_restock(create_daily_sales(a=[5] * 9)).save(tmp_path)
    assert set(tmp_path.rglob("[!.]*.*")) == {*written_paths, *user_paths}


def test_restock_is_independent_of_worker_count():
    sales = create_daily_sales(**{f"item {mean}": sample_poisson(mean) for mean in (1, 3, 8)})
    assert run_restock(sales, workers=2).items == run_restock(sales).items


def test_save_escapes_item_names(tmp_path):
    names = ["=1+1", "<script>x</script>", "../up", "$\\frac$", "007", "a", "A"]
    sales = create_daily_sales(**dict.fromkeys(names, sample_poisson(3, 40)))
    output_directory = tmp_path / "out"
    written_paths = run_restock(sales, backtest=True).save(output_directory)
    assert len({path.name.lower() for path in written_paths}) == len(names) + 2
    assert all(output_directory in path.resolve().parents for path in written_paths)
    with (output_directory / "orders.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["item"] for row in rows] == ["'=1+1", *names[1:]]
    assert "<script>x" not in (output_directory / "report.html").read_text(encoding="utf-8")
    policy = qcontrol.load(output_directory / rows[0]["policy_file"])
    assert policy.order(0) == int(rows[0]["order"])


def test_save_rejects_overwriting_input(tmp_path):
    create_daily_sales(a=[5] * 9).to_csv(tmp_path / "orders.csv", index=False)
    with pytest.raises(InputError, match="overwrite"):
        run_restock(tmp_path / "orders.csv").save(tmp_path)


def test_restock_command_prints_json_and_names_options(run, tmp_path):
    create_daily_sales(a=[5, 5, 4, 6] * 5).to_csv(tmp_path / "sales.csv", index=False)
    terms = ["--lead-time", 1, "--holding", 1, "--shortage", 9]
    process = run("restock", "sales.csv", *terms, "--no-backtest", "--json", "--on-hand", 0)
    (item,) = json.loads(process.stdout)["items"]
    assert (item["item"], item["mean_demand"], item["order"]) == ("a", 5, 6)
    process = run("restock", "--demand", "poisson:5", *terms, "--pack", 12, "--capacity", 10)
    assert (process.returncode, process.stdout) == (2, "")
    assert "capacity" in process.stderr


def test_summary_states_shared_and_item_terms():
    stock = {"item": list("abc"), "on_hand": 0, "pack": [1000, 1, "box"], "order_cost": [0, 50, 0]}
    sales = create_daily_sales(**dict.fromkeys("abc", [5] * 60))
    result = run_restock(sales, stock=stock, holding=0.1, shortage=2)
    large_pack, fixed_cost, invalid = result.items
    assert (large_pack.note, invalid.order) == ("never ordered", None)
    assert fixed_cost.base_stock_level >= 0
    assert "Terms: lost sales, lead time 1, holding 0.1, shortage 2." in result.summary()
    assert "By item: pack 1000 (1 item); order cost 50 (1 item)." in result.summary()


def test_restock_gives_levels_and_no_orders_without_stock(tmp_path):
    sales = create_daily_sales(a=sample_poisson(5, 40), unsold=[0] * 40)
    result = run_restock(sales, on_hand=None, backtest=True, order_cost=20)
    item, unsold = result.items
    assert (item.order, item.on_hand, unsold.order, result.has_stock) == (None, None, None, False)
    assert 5 < item.reorder_point < item.order_up_to - 5
    assert result.backtest is not None
    assert result.to_dict()["order_date"] == item.order_date == "2024-02-10"
    assert result.summary().startswith("Levels for 2 items on 2024-02-10.")
    result.save(tmp_path)
    assert pd.read_csv(tmp_path / "orders.csv")["order"].isna().all()
    assert "skipped" not in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_restock_applies_on_hand_to_every_item():
    sales = create_daily_sales(a=[5] * 60, b=[9] * 60)
    assert get_orders(sales, lead_time=0, on_hand=3) == {"a": 2, "b": 6}
    with pytest.raises(InputError, match="`on_hand` must be at least 0"):
        run_restock(sales, on_hand=-1)
    with pytest.raises(InputError, match="`stock` and `on_hand`"):
        run_restock(sales, on_hand=1, stock={"item": ["a", "b"], "on_hand": 0})


@pytest.mark.parametrize(("lead_time", "size"), [(4, 40), (7, 150)])
def test_restock_meets_fill_rate_with_rare_lumps(lead_time, size):
    sales = create_daily_sales(a=np.isin(np.arange(130), [4, 50, 111]) * size)
    (item,) = run_restock(sales, lead_time=lead_time, shortage=None, fill_rate=0.95).items
    assert item.expected_fill_rate >= 0.94


def test_backtest_excludes_only_item_with_long_lead_time():
    stock = {"item": ["a", "b"], "on_hand": 0, "lead_time": [1, 30]}
    result = run_restock(create_daily_sales(a=[5] * 40, b=[5] * 40), stock=stock, backtest=True)
    assert result.backtest.item_count == 1
    assert all(item.order for item in result.items)


def test_order_follows_forecast_in_later_periods(tmp_path):
    sales = create_daily_sales(a=sample_poisson(np.resize([10, 10, 10, 40, 10, 10, 10], 350), 350))
    path = run_restock(sales, lead_time=0).policies["a"].save(tmp_path / "policy.json")
    orders = [qcontrol.load(path).order(0, period=period) for period in (0, 3, 4, 1000)]
    assert orders[1] > 2 * max(orders[0], orders[2])
    assert orders[0] < orders[3] < orders[1]
