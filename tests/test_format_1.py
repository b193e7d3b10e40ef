"""Compatibility with files saved in format 1, tested through the documented API only.

Everything in fixtures/format_1 was saved by commit 5107908 and is never rewritten. expected.json
holds what that commit returned from the `measure_*` functions below. An unfinished study directory
holds the initial study.json and the first half of runs.jsonl, as after an interruption.

A study's fingerprint covers the names and source of `step_tank` and `TankPlant`. They represent
user code: editing them invalidates the fixtures.
"""

import json
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import plants
import qcontrol
from qcontrol import pid

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures" / "format_1"


def step_tank(parameters, state, action, disturbance):
    level = state[0]
    state[0] = max(level + 0.1 * action - parameters[0] * level + disturbance[0], 0.0)
    return -abs(state[0] - 1.0), False


class TankPlant(plants.Plant):
    def __init__(self, leak_rate=0.1):
        self.leak_rate = leak_rate
        super().__init__(
            step_tank,
            start=[0.0],
            observed=[plants.Axis("level", 0, 2)],
            actions=["shut", "half", "open"],
            parameters=[leak_rate],
            disturbance=lambda rng, count: rng.normal(0, 0.02, count),
            max_steps=30,
            terminates=False,
        )


def step_corridor(parameters, state, action, disturbance):
    state[0] = min(max(state[0] + (action - 1) * disturbance[0], 0.0), 5.0)
    return -1.0, state[0] == 5.0


def is_action_allowed(parameters, state, action):
    return action != 0 or state[0] > 0


def create_masked_plant():
    return plants.Plant(
        step_corridor,
        start=[0.0],
        observed=[plants.Axis("position", 0, 5, whole=True)],
        actions=["left", "stay", "right"],
        disturbance=plants.Outcomes([0.0, 1.0], [0.2, 0.8]),
        allowed=is_action_allowed,
        max_steps=50,
    )


def create_grid_world():
    return plants.GridWorld(slip=0.2, max_steps=50)


GRID_OBSERVATIONS = [0, 2, 12, 20, 23]
CAR_OBSERVATIONS = [[-0.5, 0.0], [-0.9, -0.02], [-0.3, 0.03], [0.2, 0.01]]
GRID_FIXTURES = [
    "q_learning",
    "sarsa",
    "expected_sarsa",
    "double",
    "n_step",
    "replay",
    "target_table",
    "planning",
    "all_switches",
    "constant_schedule",
    "linear_schedule",
    "exponential_schedule",
    "visit_count_schedule",
    "paired_sweeps",
    "paired_rollouts",
]
# Fixture name: (plant factory, observations passed to the policy).
TRAINING_CASES = dict.fromkeys(GRID_FIXTURES, (create_grid_world, GRID_OBSERVATIONS)) | {
    "action_mask": (create_masked_plant, [0, 1, 4]),
    "continuous": (plants.MountainCar, CAR_OBSERVATIONS),
    "gymnasium": (lambda: gymnasium.make("FrozenLake-v1"), [0, 4, 9, 14]),
    "refine": (plants.MountainCar, CAR_OBSERVATIONS),
    "offline": (create_grid_world, GRID_OBSERVATIONS),
}
POLICY_FIXTURES = ["exact", "perishable", "seasonal", "compact", "history"]
CONTROLLER_FIXTURES = ["fixed", "adaptive", "scheduled", "textbook", "online"]

STUDY_CASES = {
    "granularity_plant": lambda **options: qcontrol.granularity(
        "mountain-car", bins=[3, (4, 2)], steps=2000, episodes=3, **options
    ),
    "granularity_plant_object": lambda **options: qcontrol.granularity(
        plants.MountainCar(max_steps=200),
        bins=[3, "auto"],
        steps=2000,
        episodes=3,
        agent=qcontrol.Sarsa(n_step=2, epsilon=qcontrol.Linear(1, 0.1, steps=1000)),
        **options,
    ),
    "granularity_pid": lambda **options: qcontrol.granularity(
        "first-order", bins=[3], steps=20_000, episodes=4, **options
    ),
    "granularity_linear_process": lambda **options: qcontrol.granularity(
        plants.LinearProcess.first_order(gain=2, time_constant=5, dead_time=1),
        bins=[3],
        steps=20_000,
        episodes=4,
        **options,
    ),
    "granularity_nonlinear_process": lambda **options: qcontrol.granularity(
        plants.named_process("conical-tank"), bins=[3], steps=20_000, episodes=4, **options
    ),
    "granularity_inventory": lambda **options: qcontrol.granularity(
        "inventory",
        demand=plants.Demand.poisson(2),
        terms=plants.InventoryParameters(lead_time=1, holding=1, shortage=4, order_cost=1),
        bins=[2, 4],
        steps=5000,
        **options,
    ),
    "ablation_plant": lambda **options: qcontrol.ablation("cliff-walk", episodes=20, **options),
    "ablation_plant_object": lambda **options: qcontrol.ablation(
        create_grid_world(),
        agents=[
            qcontrol.QLearning(double=True, replay=qcontrol.Replay(capacity=200)),
            qcontrol.ExpectedSarsa(epsilon=qcontrol.Exponential(1, 0.1, episodes=10)),
        ],
        episodes=20,
        **options,
    ),
    "ablation_user_class": lambda **options: qcontrol.ablation(
        TankPlant(), agents=[qcontrol.QLearning(discount=0.9)], episodes=20, **options
    ),
    "ablation_gymnasium": lambda **options: qcontrol.ablation(
        gymnasium.make("FrozenLake-v1"), agents=[qcontrol.Sarsa()], episodes=10, **options
    ),
}


def run_study(name, output_directory):
    return STUDY_CASES[name](seeds=2, out=output_directory, workers=1, progress=False)


def load_fixture(kind, name):
    return qcontrol.load(FIXTURE_DIRECTORY / kind / f"{name}.json")


def measure_table(result):
    """Return one sum per state, weighted by action index. Masked entries count as -1000."""
    q = np.where(np.isneginf(result.q), -1000.0, result.q)
    weights = np.arange(1, q.shape[1] + 1)
    return {"q": (q @ weights).tolist(), "visits": (result.visits @ weights).tolist()}


def measure_training(name):
    create_plant, observations = TRAINING_CASES[name]
    result = load_fixture("training", name)
    return measure_table(result) | {
        "greedy": result.greedy.tolist(),
        "actions": [int(result.policy(observation)) for observation in observations],
        "mean_return": [float(result.evaluate(create_plant(), episodes=3).mean)],
    }


def measure_resumed_training(name):
    plant = TRAINING_CASES[name][0]()
    step_count = 20_000 if name.startswith("paired") else 700
    result = load_fixture("training", name)
    options = {"steps": step_count, "progress": False}
    if name in ("refine", "offline"):  # These results have no checkpoint, so resume rejects them.
        return measure_table(qcontrol.train(plant, grid=result.grid, start_from=result, **options))
    return measure_table(qcontrol.resume(result, plant, **options))


def measure_policy(name):
    policy = load_fixture("policies", name)
    return {
        f"period={period},due={due}": [
            policy.order(on_hand=on_hand, due=[due], period=period)
            for on_hand in (0, 1, 2, 4, 7, 12, 20, 40)
        ]
        for period in (0, 1)
        for due in (0, 3)
    }


def measure_controller(name):
    """Return every fifth output of a closed loop with a first-order lag and two setpoint steps."""
    controller = load_fixture("controllers", name)
    measurement, outputs = 0.3, []
    controller.reset(measurement=measurement, output=0.3)
    for setpoint in [0.6] * 75 + [0.4] * 75:
        outputs.append(controller.update(setpoint=setpoint, measurement=measurement))
        measurement += controller.dt * (outputs[-1] - measurement) / 10
    return {"outputs": outputs[::5]}


def measure_study(study):
    """Return the numeric columns, with None for an empty cell."""
    rows = study.to_pandas().select_dtypes("number").astype(float)
    return {column: [None if np.isnan(cell) else cell for cell in rows[column]] for column in rows}


def assert_matches(actual, expected):
    for key, values in expected.items():
        assert actual[key] == pytest.approx(values, rel=1e-9, abs=1e-12), key


@pytest.fixture(scope="module")
def expected():
    return json.loads((FIXTURE_DIRECTORY / "expected.json").read_bytes())


@pytest.mark.parametrize("name", TRAINING_CASES)
def test_load_restores_table_and_policy_for_training_result(expected, name):
    assert_matches(measure_training(name), expected["training"][name])


@pytest.mark.parametrize("name", TRAINING_CASES)
def test_resume_reaches_recorded_table_after_load(expected, name):
    assert_matches(measure_resumed_training(name), expected["resumed"][name])


@pytest.mark.parametrize("name", POLICY_FIXTURES)
def test_order_returns_recorded_quantities_after_load(expected, name):
    assert_matches(measure_policy(name), expected["policies"][name])


@pytest.mark.parametrize("name", CONTROLLER_FIXTURES)
def test_update_returns_recorded_outputs_after_load(expected, name):
    assert isinstance(load_fixture("controllers", name), pid.Controller)
    assert_matches(measure_controller(name), expected["controllers"][name])


@pytest.mark.parametrize("name", STUDY_CASES)
def test_load_restores_rows_for_finished_study(expected, name):
    study = qcontrol.load(FIXTURE_DIRECTORY / "finished" / name)
    assert_matches(measure_study(study), expected["studies"][name])
    assert study.summary()


@pytest.mark.parametrize("name", STUDY_CASES)
def test_study_reuses_all_runs_when_finished(expected, tmp_path, name):
    directory = shutil.copytree(FIXTURE_DIRECTORY / "finished" / name, tmp_path / name)
    # The comparison includes the seconds column, which a recomputed run cannot reproduce.
    assert_matches(measure_study(run_study(name, directory)), expected["studies"][name])


@pytest.mark.parametrize("name", STUDY_CASES)
def test_study_computes_only_missing_runs_when_unfinished(expected, tmp_path, name):
    directory = shutil.copytree(FIXTURE_DIRECTORY / "unfinished" / name, tmp_path / name)
    saved_run_count = len((directory / "runs.jsonl").read_bytes().splitlines())
    expected_columns = dict(expected["studies"][name])
    saved_seconds = expected_columns.pop("seconds")[:saved_run_count]

    columns = measure_study(run_study(name, directory))

    assert_matches(columns, expected_columns)
    assert columns["seconds"][:saved_run_count] == saved_seconds
    assert len((directory / "runs.jsonl").read_bytes().splitlines()) == 2 * saved_run_count
