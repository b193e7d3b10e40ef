from dataclasses import replace

import gymnasium
import numpy as np
import pytest

import plants
import qcontrol
from qcontrol.inventory.budgets import HISTORY_BUDGET
from qcontrol.inventory.compact import CompactSettings
from qcontrol.inventory.optimization import optimize_policy


def step_threshold(parameters, state, action, disturbance):
    is_correct = action == int(state[0] >= 0.75)
    state[0], state[1] = disturbance[0], disturbance[1]
    return 1.0 if is_correct else 0.0, False


@pytest.fixture(scope="module")
def threshold_plant():
    """The optimal action depends on one edge of one axis."""
    return plants.Plant(
        step_threshold,
        start=lambda rng, count: rng.random((count, 2)),
        observed=[plants.Axis("signal", 0, 1), plants.Axis("noise", 0, 1)],
        actions=2,
        disturbance=lambda rng, count: rng.random((count, 2)),
        max_steps=50,
        terminates=False,
    )


@pytest.mark.parametrize(
    "agent", [qcontrol.QLearning(discount=0.5), qcontrol.PairedRollouts(horizon=2, workers=1)]
)
def test_refine_finds_only_useful_edge(threshold_plant, agent):
    result = qcontrol.refine(threshold_plant, agent, steps=500_000)
    assert [edges.tolist() for edges in result.grid.edges] == [[0, 0.75, 1], [0, 1]]
    assert result.evaluate().mean == 50
    assert 500_000 <= result.steps < 750_000


def test_refine_solves_mountain_car_reproducibly():
    first, second = (qcontrol.refine(plants.MountainCar(), steps=2_000_000) for _ in range(2))
    assert first.evaluate().mean > -200 and first.grid.size < 200
    assert first.grid == second.grid and np.array_equal(first.q, second.q)


def test_restock_uses_few_states_with_automatic_grid():
    demand, terms = (
        plants.Demand.from_string("poisson:50"),
        plants.InventoryParameters(lead_time=4, holding=1, shortage=9),
    )
    settings, budget = (
        CompactSettings(automatic=True),
        replace(HISTORY_BUDGET, rollout_steps=4_000_000),
    )
    result = optimize_policy(demand, terms, compact=settings, budget=budget)
    assert result.policy.grid.size <= 6
    assert result.cost["learned"] < 1.02 * result.cost["capped_base_stock"]


def test_refine_preserves_training_episode_of_environment():
    class RequireReset(gymnasium.Wrapper):
        def reset(self, **options):
            self.is_done = False
            return super().reset(**options)

        def step(self, action):
            assert not self.is_done
            outcome = super().step(action)
            self.is_done = outcome[2] or outcome[3]
            return outcome

    lake = RequireReset(gymnasium.make("FrozenLake-v1"))
    assert qcontrol.refine(lake, steps=2000).steps >= 2000
    with pytest.raises(qcontrol.InputError, match="copies the plant"):
        qcontrol.refine(lake, qcontrol.PairedRollouts(horizon=2))


def test_refine_rejects_paired_sweeps():
    with pytest.raises(qcontrol.InputError, match=r"automatic grid.*got PairedSweeps"):
        qcontrol.refine(plants.GridWorld(), qcontrol.PairedSweeps())


def test_tune_keeps_fixed_gains_outside_automatic_grid():
    table = qcontrol.tune(plant="first-order", auto_grid=True, effort=0.04).adaptive.table
    assert table.grid.size < 15 * 7 * 3 / 2
    assert (table.scales != 1).any()
    assert (table.scales[table.grid.index([[-9, 0, 0], [9, 0, 0]])] == 1).all()
