from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import qcontrol
from plants import Demand, InputError, Inventory, InventoryParameters
from plants.lanes import allocate_lanes
from qcontrol.inventory.budgets import FULL_BUDGET, HISTORY_BUDGET
from qcontrol.inventory.compact import (
    CompactSettings,
    build_constant_policy,
    optimize_constant_level,
)
from qcontrol.inventory.comparison import Comparison
from qcontrol.inventory.exact_state import FiniteTask
from qcontrol.inventory.optimization import (
    Plan,
    optimize_policy,
    select_best_policy,
)
from qcontrol.inventory.policies.baseline_search import find_lowest_feasible
from qcontrol.inventory.policies.baselines import Rule
from qcontrol.inventory.policies.lane_simulation import (
    simulate_projection_lanes,
    simulate_rule_lanes,
)
from qcontrol.inventory.policies.performance import DEMAND
from qcontrol.inventory.policies.simulation import Simulator

TEST_BUDGET = replace(
    FULL_BUDGET,
    sweep_updates=30_000_000,
    rollout_steps=1_500_000,
    tuning_periods=40_000,
    test_periods=200_000,
)
FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures"


def create_terms(**overrides):
    return InventoryParameters(**{"lead_time": 2, "holding": 1, "shortage": 9, **overrides})


def learn_plan(
    demand="poisson:5", budget=TEST_BUDGET, fill_rate=None, compact=None, **overrides
) -> Plan:
    terms = create_terms(**overrides)
    return optimize_policy(
        Demand.from_string(demand), terms, budget=budget, fill_rate=fill_rate, compact=compact
    )


@pytest.fixture(scope="module")
def default_plan():
    return learn_plan()


def test_rule_need_depends_on_inventory_position():
    assert Rule(30, 10).need(4 + 26) == 0
    assert [Rule(40, 6).need(position) for position in (6, 7)] == [34, 0]
    assert [Rule.from_options(0, 5).need(position) for position in (0, 1)] == [5, 0]
    assert Rule(10).need(-10) == 20


@pytest.mark.parametrize(("lead_time", "expected_inventory"), [(0, 7), (1, 2)])
def test_simulator_ends_with_level_minus_horizon_demand(lead_time, expected_inventory):
    simulator = Simulator(create_terms(lead_time=lead_time), [5] * 50, warm_up=10)
    assert simulator.simulate_policy(Rule(12)).mean_inventory == expected_inventory


def test_simulator_distinguishes_fill_rate_from_in_stock_rate():
    simulator = Simulator(create_terms(lead_time=0), [10] * 10)
    performance = simulator.simulate_policy(Rule(10, shifts=(0,)), start=[0, 0])
    assert (performance.fill_rate, performance.in_stock_rate) == (1, 1)
    simulator = Simulator(create_terms(lead_time=1), [10] * 10)
    performance = simulator.simulate_policy(Rule(99, cap=10), start=[0, 9])
    assert (performance.fill_rate, performance.in_stock_rate) == pytest.approx((0.99, 0.9))


@pytest.mark.parametrize(
    "overrides",
    [
        {"lead_time": 0, "pack": 2.5},
        {"lead_time": 1, "backorders": True, "order_cost": 9},
        {"lead_time": 2, "capacity": 25, "min_order": 4},
        {"lead_time": 7, "review": 2, "unit_cost": 1},
    ],
)
def test_simulate_lanes_matches_scalar_simulation(overrides):
    demand, terms = Demand.from_string("negbin:1,3/4,5/2,4"), create_terms(**overrides)
    demands, rng = allocate_lanes(300), np.random.default_rng(0)
    demands[:] = np.column_stack([demand.sample(rng, 300) for _ in demands.T])
    rule = Rule(9 + 2 * terms.lead_time, 5 + 2 * terms.lead_time, 8, (0.0, 2.0, -1.0))
    table = build_constant_policy(demand, terms, 1.7, 3.0)
    arguments = terms.to_vector(3), demands, 30, 7
    table_arguments = 3.0, table.table, table.grid.layout, demand.means, demand.variances
    results = {
        rule: simulate_rule_lanes(*arguments, rule.parameters, np.array(rule.shifts)),
        table: simulate_projection_lanes(*arguments, *table_arguments),
    }
    for policy, totals in results.items():
        for lane, lane_totals in enumerate(totals):
            simulator = Simulator(terms, demands[:, lane], 3, warm_up=30)
            expected = simulator.simulate_policy(policy, start=np.zeros(terms.state_size)).totals
            np.testing.assert_allclose(lane_totals, expected.sum(axis=0))


def test_simulator_segments_match_sequential_run_with_long_order_cycle():
    terms = create_terms(order_cost=2000)
    simulator = Simulator.from_distribution(Demand.poisson(5), terms, 20_000, seed=0, stream=0)
    segmented = simulator.simulate_policy(Rule(150, 5))
    sequential = simulator.simulate_policy(Rule(150, 5), start=np.zeros(terms.state_size))
    assert segmented.cost == pytest.approx(sequential.cost, rel=0.005)
    assert segmented.fill_rate == pytest.approx(sequential.fill_rate, abs=0.003)


@pytest.mark.parametrize("start", [-(10**6), 0, 37, 5000])
def test_find_lowest_feasible_finds_threshold_from_any_start(start):
    assert (
        find_lowest_feasible(
            lambda level: 20.0 if level < 0 else 2 ** ((37 - level) / 10), start, 3
        )
        == 37
    )


def test_simulator_interleaving_matches_sequential_run():
    demand, terms = (
        Demand.from_string("poisson:2/9/4"),
        create_terms(lead_time=2, review=2, shelf_life=2),
    )
    simulator = Simulator.from_distribution(demand, terms, 5003, seed=0, stream=0)
    policy = optimize_constant_level(demand, simulator)
    in_lanes, sequential = (
        simulator.simulate_policy(policy),
        simulator.simulate_policy(policy, start=np.zeros(4)),
    )
    np.testing.assert_array_equal(in_lanes.totals[:, DEMAND], sequential.totals[:, DEMAND])
    assert in_lanes.cost == pytest.approx(sequential.cost, rel=1e-3)


def test_optimize_policy_matches_reference_costs(default_plan):
    expected = {
        "learned": 6.09364,
        "optimal": 6.09364,
        "base_stock": 6.3163,
        "capped_base_stock": 6.1191,
    }
    assert {name: default_plan.cost[name] for name in expected} == pytest.approx(expected, rel=2e-4)
    assert default_plan.performance["learned"].cost == pytest.approx(6.09364, rel=0.01)
    assert default_plan.recommended == "learned"


def test_optimize_policy_finds_s_s_rule_with_order_cost():
    result = learn_plan(shortage=14, order_cost=5)
    assert result.cost["learned"] == pytest.approx(11.4631, rel=1e-3)
    assert result.rules["s_S"] == Rule(23, 17)


@pytest.mark.parametrize(("mean", "cost"), [(10, 35.02156), (22, 51.6323), (23, 52.75674)])
def test_optimize_policy_matches_reference_costs_with_backorders(mean, cost):
    result = learn_plan(f"poisson:{mean}", lead_time=0, order_cost=64, backorders=True)
    assert [result.cost[name] for name in ("learned", "s_S")] == pytest.approx([cost] * 2, rel=1e-3)


def test_position_plant_matches_full_state_with_backorders():
    demand = Demand.from_string("poisson:1/2")
    terms = create_terms(backorders=True, order_cost=3, unit_cost=1)
    value = qcontrol.solve(FiniteTask(demand, terms).build_plant()).value
    assert value == pytest.approx(qcontrol.solve(Inventory(demand, terms)).value, rel=1e-6)


@pytest.mark.parametrize(
    "overrides",
    [
        {"review": 3},
        {"pack": 10},
        {"shelf_life": 2, "waste": 3, "lead_time": 0},
        {"demand": "poisson:2/2/9", "capacity": 15},
    ],
)
def test_optimize_policy_reaches_optimum(overrides):
    result = learn_plan(**overrides)
    assert result.cost["learned"] == pytest.approx(result.cost["optimal"], rel=1e-3)
    assert min(result.cost.values()) >= result.cost["optimal"] * (1 - 1e-6)
    assert result.policy.order(0) > 0


def test_optimize_policy_uses_compact_state_with_long_lead_time():
    result = learn_plan(lead_time=7, max_order=20)
    assert result.cost["optimal"] is None
    assert result.cost["learned"] < result.cost["capped_base_stock"]
    assert "compact state" in Comparison(result).notes[0]


def test_optimize_policy_applies_compact_settings():
    grid = qcontrol.Discretizer.uniform(-5, 5, 4)
    result = learn_plan(compact=CompactSettings(grid, action_step=0.5, actions=9))
    assert result.policy.grid.shape == (1, 4)
    assert not (np.diff(result.policy.table) % 0.5).round(9).any()
    assert result.cost["learned"] == pytest.approx(result.cost["optimal"], rel=0.01)


def test_optimize_policy_stays_near_optimum_with_coarse_units():
    medium = learn_plan("negbin:30,10", HISTORY_BUDGET, lead_time=1)
    assert np.diff(medium.policy.grid.edges[1])[0] >= 1
    optimum = -qcontrol.solve(Inventory("negbin:30,10", create_terms(lead_time=1))).value
    assert medium.cost["learned"] == pytest.approx(optimum, rel=0.02)
    large = learn_plan("negbin:3000,1000", HISTORY_BUDGET, lead_time=1)
    assert large.policy.representation == "state"
    assert np.diff(large.policy.grid.edges[1])[0] > 1
    assert large.cost["learned"] == pytest.approx(100 * optimum, rel=0.03)


@pytest.mark.parametrize("lead_time", [2, 8])
def test_optimize_policy_meets_fill_rate_without_overshoot(lead_time):
    result = learn_plan(fill_rate=0.95, shortage=0, lead_time=lead_time)
    assert result.performance["learned"].fill_rate == pytest.approx(0.95, abs=0.005)
    assert result.cost["learned"] < result.cost["base_stock"]


def test_select_best_policy_prefers_cheaper_rule_unless_fill_rate_is_lower(default_plan):
    runs = default_plan.performance
    swapped = {"learned": runs["base_stock"], "s_S": runs["learned"]}
    assert select_best_policy(swapped, None, 0) == "s_S"
    assert select_best_policy(swapped, 0.99, 0) == "learned"


def test_select_best_policy_prefers_rule_that_alone_meets_fill_rate():
    simulator = Simulator(create_terms(lead_time=0, shortage=0), [4, 10] * 50)
    runs = {"learned": Rule(8), "base_stock": Rule(12), "s_S": Rule(10)}
    runs = {name: simulator.simulate_policy(rule) for name, rule in runs.items()}
    assert select_best_policy(runs, 0.95, 0) == "s_S"


@pytest.mark.parametrize(
    ("demand", "overrides"),
    [
        ("negbin:0.014,0.26", {"lead_time": 1, "holding": 0.02}),
        ("gamma:3,200", {"lead_time": 5, "backorders": True}),
    ],
)
def test_optimize_policy_meets_fill_rate_with_rare_demand(demand, overrides):
    plan = learn_plan(demand, HISTORY_BUDGET, fill_rate=0.95, shortage=0, **overrides)
    assert plan.performance[plan.recommended].fill_rate > 0.94


@pytest.mark.parametrize("overrides", [{"shelf_life": 400}, {"lead_time": 365}])
def test_from_size_limit_returns_none_with_astronomical_state_count(overrides):
    assert FiniteTask.from_size_limit(Demand.poisson(5), create_terms(**overrides), 10**7) is None


@pytest.mark.parametrize("demand", ["negbin:5,1e6", "gamma:5,2e5"])
def test_optimize_policy_counts_lost_sales_in_heavy_tail(demand):
    assert learn_plan(demand, HISTORY_BUDGET).cost["learned"] == pytest.approx(45, rel=0.01)


@pytest.mark.parametrize("mean", [1e9, 3e11])
def test_optimize_policy_tunes_base_stock_with_huge_demand(mean):
    cost = learn_plan(f"poisson:{mean}", HISTORY_BUDGET, lead_time=1).cost
    assert cost["base_stock"] == pytest.approx(cost["learned"], rel=0.03)


def test_lumpy_keeps_every_phase_of_seasonal_size():
    demand = Demand.lumpy(0.5, Demand.from_string("poisson:2/10"))
    assert demand.means.tolist() == pytest.approx([1, 5])


def test_order_covers_periods_before_late_delivery(default_plan):
    policy = default_plan.policy
    assert policy.order(0, [0] * 59 + [100]) == policy.order(0) > 0
    assert policy.order(0, [0, 100]) == policy.order(0, [100]) == 0
    weekly_policy = learn_plan(review=7, lead_time=1).policy
    assert 10 <= weekly_policy.order(0, [0, 0, 0, 100]) < weekly_policy.order(0) - 10
    assert weekly_policy.order(0, period=3) == 0


def test_order_is_monotonic_outside_table(default_plan):
    orders = [default_plan.policy.order(0, [due]) for due in range(30)]
    assert orders == sorted(orders, reverse=True)
    assert orders[12] < orders[8]
    assert default_plan.policy.order(1e9) == 0


def test_order_ignores_stock_that_expires_before_arrival():
    policy = learn_plan("poisson:4", lead_time=1, shelf_life=3, waste=2).policy
    assert policy.order(20, expires=[20]) == policy.order(0) > policy.order(20) == 0


def test_order_accepts_negative_stock_only_with_backorders(default_plan):
    policy = learn_plan(lead_time=0, backorders=True).policy
    assert policy.order(-10) == policy.order(0) + 10
    assert policy.order(-500) == policy.order(0) + 500
    with pytest.raises(InputError, match=r"got -10.*`backorders=True`"):
        default_plan.policy.order(-10)


def test_save_preserves_orders(default_plan, tmp_path):
    Comparison(default_plan).save(tmp_path)
    loaded = qcontrol.load(tmp_path / "policy.json")
    assert loaded.terms == default_plan.terms
    for on_hand in range(25):
        assert loaded.order(on_hand, [3]) == default_plan.policy.order(on_hand, [3])
    assert "Periods in stock" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_load_opens_first_released_policy():
    policy = qcontrol.load(FIXTURE_DIRECTORY / "restock-policy.json")
    assert [policy.order(on_hand) for on_hand in (0, 9, 20)] == [7, 5, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "one of `shortage` and `fill_rate` is required; got neither"),
        ({"fill_rate": 95}, "`fill_rate` must be a fraction below 1.*got 95"),
        ({"shortage": 2, "unit_cost": 3}, "`shortage` must be above `unit_cost`, 3.*got 2"),
        ({"shortage": 1e24}, r"at most 1e\+09 times `holding`"),
        ({"shortage": 4, "on_hand": 0}, "`on_hand` requires a sales history"),
        ({"shortage": 4, "waste": 1}, "require `shelf_life`"),
        ({"shortage": 4, "backorders": True, "max_order": 5}, "grow without bound; got 5"),
        ({"shortage": 4, "reorder_point": 5}, "requires `order_up_to`"),
        ({"shortage": 4, "period": "week"}, "`period` requires a sales history"),
    ],
)
def test_restock_rejects_invalid_options(options, message):
    with pytest.raises(InputError, match=message):
        qcontrol.restock(demand="poisson:5", lead_time=1, holding=1, **options)


@pytest.mark.parametrize(
    ("demand", "overrides"),
    [
        ("poisson:1e-9", {"fill_rate": 0.95, "shortage": 0, "review": 7, "backorders": True}),
        ("gamma:1e9,10", {"pack": 1e-6, "capacity": 20}),
    ],
)
def test_optimize_policy_gives_finite_cost_at_limits(demand, overrides):
    budget = replace(HISTORY_BUDGET, is_exact=True)
    assert 0 <= learn_plan(demand, budget, **overrides).cost["learned"] < np.inf
