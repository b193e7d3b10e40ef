import runpy
import shutil
from copy import replace
from pathlib import Path

import control
import gymnasium
import pytest

import plants
import qcontrol
from qcontrol.learning.simulation.validation import require_plant
from qcontrol.studies import directory
from qcontrol.studies.directory import MANIFEST_FILE, RUNS_FILE, StudyManifest
from qcontrol.studies.fingerprint import compute_fingerprint, describe_value
from qcontrol.studies.granularity import runner
from qcontrol.studies.tasks import plant as plant_task

CAR_OPTIONS = {"bins": [3, 6], "steps": 20_000, "seeds": 3, "episodes": 5}
FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "studies"
# The fingerprint in the saved ablation covers this source, so its names cannot change.
USER_PLANT_SOURCE = """
import plants

PRICE = 0.5

def charge(action):
    return PRICE * action

def step(parameters, state, action, disturbance):
    state[0] = min(state[0] + action + disturbance[0], 9)
    return -charge(action) + 7 * (state[0] == 123), False  # never reached

plant = plants.Plant(
    step,
    start=[0],
    observed=[plants.Axis("x", 0, 9)],
    actions=2,
    parameters=[3],
    disturbance=lambda rng, count: rng.normal(0, 1, count),
    max_steps=5,
)
"""


def format_results(study):
    return study.to_pandas().drop(columns="seconds").to_csv()


def load_user_plant(path, source=USER_PLANT_SOURCE):
    path.write_text(source, encoding="utf-8")
    return runpy.run_path(str(path))["plant"]


def truncate_study(path, run_count):
    """Return a finished directory to its state after `run_count` runs."""
    manifest = replace(StudyManifest.from_file(path / MANIFEST_FILE), result=None)
    (path / MANIFEST_FILE).write_bytes(manifest.to_bytes())
    lines = (path / RUNS_FILE).read_bytes().splitlines(keepends=True)
    (path / RUNS_FILE).write_bytes(b"".join(lines[:run_count]))


def test_granularity_runs_each_job_once_after_interrupt(tmp_path, monkeypatch):
    expected = qcontrol.granularity("mountain-car", **CAR_OPTIONS)
    train_table, calls = runner.train_table, []

    def interrupt_fifth_job(job):
        if len(calls) == 4:
            calls.append("interrupted")
            raise KeyboardInterrupt
        calls.append((job.setting.bins, job.seed))
        return train_table(job)

    monkeypatch.setattr(runner, "train_table", interrupt_fifth_job)
    with pytest.raises(KeyboardInterrupt):
        qcontrol.granularity("mountain-car", out=tmp_path, workers=1, **CAR_OPTIONS)
    with (tmp_path / RUNS_FILE).open("ab") as file:
        file.write(b'["4",{"measures":[{"bud')  # a line truncated by SIGKILL
    with pytest.raises(qcontrol.InputError, match="not finished"):
        qcontrol.load(tmp_path)
    for reused_count in (4, 6):
        resumed = qcontrol.granularity("mountain-car", out=tmp_path, workers=1, **CAR_OPTIONS)
        assert calls == [(3, 0), (3, 1), (3, 2), (6, 0), "interrupted", (6, 1), (6, 2)]
        assert format_results(resumed) == format_results(expected)
        assert f"{reused_count} of 6" in resumed.notes[0]
    assert qcontrol.load(tmp_path).summary() == resumed.summary()


def test_study_rejects_and_preserves_directory_with_other_settings(tmp_path):
    qcontrol.granularity(plants.MountainCar(), out=tmp_path, **CAR_OPTIONS)
    original_files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for plant, changes, message in [
        (plants.MountainCar(), {"bins": [3, 7]}, r"`bins` was \[3, 6\], and is now \[3, 7\]"),
        (plants.MountainCar(), {"agent": qcontrol.Sarsa()}, "`agent` was the default.*Sarsa"),
        (plants.MountainCar(max_steps=500), {}, "code or constants have changed"),
    ]:
        with pytest.raises(qcontrol.InputError, match=message):
            qcontrol.granularity(plant, out=tmp_path, **CAR_OPTIONS | changes)
    with pytest.raises(qcontrol.InputError, match="study was granularity"):
        qcontrol.ablation("grid-world", episodes=3, seeds=1).save(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == original_files


def test_granularity_excludes_saved_runs_when_default_agent_changes(tmp_path, monkeypatch):
    def run_study():
        return qcontrol.granularity(plants.MountainCar(), out=tmp_path, **CAR_OPTIONS)

    original_results = format_results(run_study())
    monkeypatch.setattr(plant_task, "QLearning", lambda: qcontrol.QLearning(discount=0.5))
    assert format_results(run_study()) == original_results
    truncate_study(tmp_path, 2)
    resumed, expected = run_study(), qcontrol.granularity("mountain-car", **CAR_OPTIONS)
    assert format_results(resumed) == format_results(expected) != original_results
    assert "2 earlier runs" in resumed.notes[0]


def test_saved_directories_load_and_resume(tmp_path, monkeypatch):
    saved = shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "saved")
    ablation = qcontrol.load(saved / "ablation")
    assert ablation.best == "QLearning" and ablation.seeds == [0, 1]
    plant = load_user_plant(tmp_path / "user_plant.py")
    reopened = qcontrol.ablation(plant, ["q"], episodes=3, seeds=2, out=saved / "ablation")
    assert reopened.to_pandas().equals(ablation.to_pandas())

    inventory = qcontrol.load(saved / "granularity")
    assert inventory.grid.names[1:] == ("on hand",) and "aggregation error" in inventory.summary()
    truncate_study(saved / "granularity", 1)
    monkeypatch.setattr(directory, "get_version", lambda: "99")
    options = {"demand": "poisson:1", "terms": {"lead_time": 1}, "bins": [1, 2], "steps": 9}
    notes = qcontrol.granularity("inventory", out=saved / "granularity", seeds=1, **options).notes
    assert "1 of 2" in notes[0] and "from qcontrol 0.1.0" in " ".join(notes)


@pytest.mark.parametrize("kind", ["ablation", "granularity"])
def test_to_manifest_reproduces_format_1_file(kind):
    path = FIXTURE_DIRECTORY / kind / MANIFEST_FILE
    assert qcontrol.load(path).to_manifest().to_bytes().split() == path.read_bytes().split()


def test_fingerprint_depends_on_code_and_constants_but_not_comments(tmp_path):
    edits = [
        ("# never reached", "# a comment\nnormal = 1  # only named like an attribute"),
        ("PRICE = 0.5", "PRICE = 0.6"),
        ("PRICE * action", "PRICE + action"),
        ("7 * (", "8 * ("),
        ("normal(0, 1", "normal(0, 2"),
        ("[3]", "[4]"),
    ]
    sources = [USER_PLANT_SOURCE, *(USER_PLANT_SOURCE.replace(*edit) for edit in edits)]
    fingerprints = [
        compute_fingerprint(load_user_plant(tmp_path / f"user_plant_{index}.py", source))
        for index, source in enumerate(sources)
    ]
    assert fingerprints[0] == fingerprints[1] and len(set(fingerprints)) == len(edits)


def test_fingerprint_depends_on_constants_but_not_state():
    def create_cart_pole(gravity, seed):
        environment = gymnasium.make("CartPole-v1")
        environment.unwrapped.gravity = gravity
        environment.reset(seed=seed)
        return require_plant(environment)

    def create_tank(leak_rate, seed):
        system = control.nlsys(
            lambda t, x, u, p: u - p["leak"] * x,
            inputs=1,
            outputs=1,
            states=1,
            params={"leak": leak_rate},
        )
        return plants.NonlinearProcess.from_control(system)

    def create_first_order(time_constant, seed):
        return plants.LinearProcess.first_order(1, time_constant)

    for create_plant in (create_cart_pole, create_tank, create_first_order):
        original, reseeded, changed = (
            compute_fingerprint(create_plant(constant, seed))
            for constant, seed in [(9, 0), (9, 1), (8, 0)]
        )
        assert original == reseeded != changed


class UserInventory(plants.Inventory):
    pass


class UserGridWorld(plants.GridWorld):
    pass


def test_fingerprint_matches_format_1_for_built_in_types():
    terms = plants.InventoryParameters(lead_time=1, holding=1, shortage=4, pack=2)
    assert describe_value(terms) == "Terms(holding=1, lead_time=1, pack=2, shortage=4)"
    values = {
        "inventory": UserInventory("poisson:2", terms),
        "grid_world": UserGridWorld(),
        "masked_plant": plants.MaximisationBias(),
        "process": plants.LinearProcess.first_order(1, 2, 3, rest_input=4, rest_output=5, period=1),
        "grid": qcontrol.Discretizer.uniform(0, 1, 3, ["x"]),
        "rollouts": qcontrol.PairedRollouts(5, 0.5, True, 6, 2, 1, [[0]], 100, 1),
        "sweeps": qcontrol.PairedSweeps(0.5, 2, False),
    }
    assert {name: compute_fingerprint(value) for name, value in values.items()} == {
        "inventory": "3c22bd84dbb97d25",
        "grid_world": "6270c308682ec262",
        "masked_plant": "1948dae50fc14494",
        "process": "f301042681421a9f",
        "grid": "7e5465a0a86ca960",
        "rollouts": "0143582d83a483bd",
        "sweeps": "33fbb9a73d91dc85",
    }
