import importlib.util
import tempfile

import gymnasium
import numpy as np
import pytest

import plants
import qcontrol
from qcontrol.studies.tasks.registry import TaskSpec

TABLE_OPTIONS = {"bins": 3, "steps": 2000, "seeds": 1, "workers": 1}


@pytest.mark.deep
@pytest.mark.parametrize(("network", "steps"), [("dqn", 30_000), ("ppo", 80_000)])
def test_network_approaches_optimum_on_inventory(network, steps, tmp_path):
    options = {"demand": "poisson:5", "terms": {"lead_time": 2, "shortage": 4}, **TABLE_OPTIONS}
    study = qcontrol.granularity("inventory", deep=network, deep_steps=[8, steps], **options)
    initial_cost, final_cost = study.to_pandas().set_index("bins").cost[network]
    assert study.optimum <= final_cost < min(initial_cost, 1.15 * study.optimum)
    study.save(tmp_path)
    assert network.upper() in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.deep
@pytest.mark.parametrize("plant", ["conical-tank", "mountain-car", "MountainCar-v0"])
def test_network_is_reproducible_on_each_kind_of_task(plant, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    plant = gymnasium.make(plant) if plant.endswith("v0") else plant
    options = {"deep": "dqn", "deep_steps": 400, "episodes": 2, **TABLE_OPTIONS}
    first, second = (qcontrol.granularity(plant, **options).to_pandas() for _ in range(2))
    assert first.bins.tolist() == [3, "dqn"]
    assert (first.cost > 0).all() and first.cost.equals(second.cost)
    assert not list(tmp_path.glob("SB3-*"))


def test_evaluate_network_uses_same_episodes_as_table():
    task = TaskSpec(plants.MountainCar()).get_task()
    plant, grid, policy = task.get_plant(None), task.build_grid([1, 2]), np.array([0, 2])
    costs = task.evaluate_network(plant, lambda states: policy[grid.index(states)], 5, 1)
    assert costs.tolist() == task.compute_costs(plant, grid, policy, 5, 1).tolist()
    assert len(set(costs)) > 1


@pytest.mark.skipif(
    bool(importlib.util.find_spec("stable_baselines3")), reason="the deep extra is installed"
)
def test_granularity_names_deep_extra_when_missing():
    with pytest.raises(qcontrol.InputError, match="deep extra"):
        qcontrol.granularity("mountain-car", deep="dqn")
