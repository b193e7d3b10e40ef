import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import qcontrol
from plants import Demand, InputError, Inventory, InventoryParameters
from plants.inventory.dynamics import round_order, simulate_period


def build_parameters(**settings):
    return InventoryParameters(**{"lead_time": 1, "holding": 1, "shortage": 4, **settings})


@pytest.mark.parametrize(
    ("text", "mean", "variance"),
    [
        ("poisson:5", 5, 5),
        ("geometric:5", 5, 30),
        ("negbin:5,3", 5, 9),
        ("gamma:40,8", 40, 64 + 1 / 12),
        ("poisson:0.01", 0.01, 0.01),
        ("negbin:1e6,2e5", 1e6, 4e10),
        ("poisson:2/0/7", 3, 3),
    ],
)
def test_demand_has_expected_moments(text, mean, variance):
    demand = Demand.from_string(text)
    assert (demand.mean, demand.standard_deviation**2) == pytest.approx((mean, variance), rel=1e-4)
    sample = demand.sample(np.random.default_rng(0), 30_000, stratified=True)
    assert sample.mean() == pytest.approx(mean, rel=0.01)
    outcomes = demand.to_outcomes(ceiling=mean + 1)
    np.testing.assert_allclose(outcomes.probabilities @ outcomes.values, demand.means, atol=1e-9)


@pytest.mark.parametrize("text", ["normal:5", "poisson", "poisson:-1", "negbin:5", "negbin:5,1"])
def test_demand_from_string_rejects_invalid_text(text):
    with pytest.raises(InputError, match=r"`demand`.*must be.*got"):
        Demand.from_string(text)


def test_demand_replay_repeats_history():
    assert Demand.replay([3, 0, 8]).sample(np.random.default_rng(0), 5).tolist() == [3, 0, 8, 3, 0]
    plant = Inventory(Demand.replay([3, 0, 8]), lead_time=1, holding=1, shortage=4)
    assert qcontrol.solve(plant).value == pytest.approx(0, abs=1e-6)


def test_round_order_respects_pack_size_and_limits():
    parameters = build_parameters(min_order=25, pack=12, max_order=70, capacity=100)
    orders = [
        round_order(parameters.to_vector(), quantity, 0.0)
        for quantity in (0.0, 1.0, 36.0, 37.0, 99.0)
    ]
    assert orders == [0, 36, 36, 48, 60]
    assert [
        round_order(parameters.to_vector(), 60.0, inventory_position)
        for inventory_position in (50.0, 70.0)
    ] == [48, 0]
    assert Inventory("poisson:30", parameters).quantities.tolist() == [0, 36, 48, 60]


@pytest.mark.parametrize(
    ("issue", "expired", "ending_inventory"), [("fifo", 16, 3), ("lifo", 19, 0)]
)
def test_simulate_period_expires_unsold_oldest_stock(issue, expired, ending_inventory):
    state = np.array([0.0, 20, 3])
    outcome = simulate_period(
        build_parameters(shelf_life=2, waste=10, issue=issue).to_vector(), state, 5.0, 4.0
    )
    assert outcome == (10 * expired + ending_inventory, 0, ending_inventory, expired)
    assert state.tolist() == [0, ending_inventory, 5]


@given(
    st.integers(0, 3),
    st.sampled_from([None, 1, 3]),
    st.booleans(),
    st.sampled_from(["fifo", "lifo"]),
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=20),
)
def test_simulate_period_conserves_units(lead_time, shelf_life, backorders, issue, periods):
    parameters = build_parameters(
        lead_time=lead_time, shelf_life=shelf_life, backorders=backorders, issue=issue
    )
    state, balance = np.zeros(parameters.state_size), 0
    for order, demand in periods:
        _, unmet, _, expired = simulate_period(
            parameters.to_vector(), state, float(order), float(demand)
        )
        balance += order - demand + unmet * (not backorders) - expired
        assert state[1:].sum() == balance


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"holding": -1}, "`holding` must be at least 0; got -1"),
        ({"pack": 12, "capacity": 10}, "`capacity` must be at least the smallest order.*got 10"),
        (
            {"min_order": 25, "pack": 12, "max_order": 30},
            "`max_order`.*smallest order, which is 36",
        ),
        ({"lead_time": 1.5}, "`lead_time` must be an integer"),
        ({"issue": "random"}, "'fifo' or 'lifo'; got 'random'"),
    ],
)
def test_inventory_parameters_reject_invalid_values(settings, message):
    with pytest.raises(InputError, match=message):
        build_parameters(**settings)


def test_solve_matches_reference_costs(shared):
    def load_reference_cases(name):
        return json.loads((shared / "reference" / f"{name}.json").read_text())

    def compute_optimal_cost(demand, **settings):
        return -qcontrol.solve(Inventory(demand, build_parameters(**settings))).value

    lost_sales_cases = [
        case for case in load_reference_cases("lost_sales") if case["states"] < 2000
    ]
    assert lost_sales_cases
    for case in lost_sales_cases:
        cost = compute_optimal_cost(
            f"{case['demand']}:5", lead_time=case["lead_time"], shortage=case["shortage"]
        )
        assert cost == pytest.approx(case["optimal"], abs=2e-4)
    for case in load_reference_cases("perishable"):
        case_settings = {key: case[key] for key in ("lead_time", "shelf_life", "waste", "issue")}
        cost = compute_optimal_cost(
            "gamma:4,2", shortage=5, unit_cost=3, max_order=10, **case_settings
        )
        assert cost == pytest.approx(case["optimal"], abs=2e-4)
    for case in load_reference_cases("s_S")[:6]:
        cost = compute_optimal_cost(
            f"poisson:{case['mean']}", lead_time=0, shortage=9, order_cost=64, backorders=True
        )
        assert cost == pytest.approx(case["cost"], abs=2e-4)


def test_paired_sweeps_converge_and_resume():
    plant, agent = Inventory("poisson:5", build_parameters(lead_time=2)), qcontrol.PairedSweeps()
    uninterrupted = qcontrol.train(plant, agent, episodes=3000)
    assert -qcontrol.solve(plant).evaluate(uninterrupted.greedy) == pytest.approx(4.3953, abs=1e-3)
    resumed = qcontrol.resume(qcontrol.train(plant, agent, episodes=1000), episodes=2000)
    np.testing.assert_array_equal(resumed.q, uninterrupted.q)
