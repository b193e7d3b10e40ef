import csv
import itertools
import json
import math
from copy import replace

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import pyplot
from scipy import stats

import plants
import qcontrol
from qcontrol.intervals import compute_two_way_half_width
from qcontrol.learning.dynamic_programming.solver import evaluate_policy
from qcontrol.learning.dynamic_programming.tabulate import tabulate_plant
from qcontrol.studies.granularity.runs import find_convergence_step
from qcontrol.studies.tasks.aggregation import optimize_aggregated_policy
from qcontrol.studies.tasks.axes import SweptAxis
from qcontrol.studies.tasks.registry import TaskSpec


@pytest.fixture(scope="module")
def car_study():
    options = {"bins": [1, 12], "steps": [20_000, 200_000], "seeds": 2, "episodes": 10}
    return qcontrol.granularity("mountain-car", **options)


def create_runs(study, setting, costs):
    """Return one run for each cost, with a single budget and a single episode."""
    run = study.runs[setting][0]
    measurement = run.measurements[0]
    return [replace(run, measurements=[replace(measurement, costs=[cost])]) for cost in costs]


def test_granularity_recommends_fine_grid_over_one_bucket(car_study):
    coarse, fine = map(car_study.compute_metrics, car_study.tabular_settings)
    assert [coarse[key] for key in ("cost", "states", "entries", "coverage")] == [1000, 1, 3, 1]
    assert fine["cost_low"] < fine["cost"] < 600
    assert car_study.grid.shape == (12, 12)


def test_granularity_run_matches_train_at_each_budget(car_study):
    rows = car_study.to_pandas().query("bins == 12")
    assert len(rows) == 4
    for row in rows.itertuples():
        plant, grid = plants.MountainCar(), car_study.grid
        expected = qcontrol.train(plant, grid=grid, steps=row.budget, seed=row.seed)
        assert row.cost == pytest.approx(-expected.evaluate(episodes=10).mean)
        assert row.coverage == expected.visits.any(axis=1).mean()


@pytest.mark.parametrize(
    ("coarse_costs", "expected_bins"),
    [([100.4, 99.9, 100.3], 1), ([101.4, 101.5, 101.6], 12), ([90, 400, 100], 12)],
    ids=["equivalent", "significantly worse", "beyond tolerance but not significant"],
)
def test_recommended_is_smallest_equivalent_table(car_study, coarse_costs, expected_bins):
    pairs = zip(car_study.tabular_settings, [coarse_costs, [99.8, 100.3, 99.9]], strict=True)
    setting_runs = [(setting, create_runs(car_study, setting, costs)) for setting, costs in pairs]
    study = replace(car_study, setting_runs=setting_runs, seeds=[0, 1, 2])
    assert study.recommended.bins == expected_bins


@pytest.mark.parametrize(
    ("baseline_cost", "outcome"),
    [
        (50, "is worse"),
        (95, "appears worse"),
        (100, "ties"),
        (105, "appears better"),
        (150, "is better"),
    ],
)
def test_summary_distinguishes_tie_from_insignificant_difference(car_study, baseline_cost, outcome):
    setting_runs = [(car_study.best, create_runs(car_study, car_study.best, [97, 103]))]
    baselines = {"rule": np.array([baseline_cost])}
    study = replace(car_study, setting_runs=setting_runs, baselines=baselines)
    assert f"Learning {outcome}" in study.summary()


def test_default_bins_extend_to_exact_state_on_finite_plant():
    study = qcontrol.granularity("cliff-walk", steps=30_000, seeds=1)
    assert study.to_pandas().states.tolist() == [1, 3, 5, 9, 15, 25, 48]
    assert study.baselines["dynamic programming"].tolist() == [13]
    assert TaskSpec("maximisation-bias").get_task().default_bins == (1, 2)
    assert TaskSpec(gymnasium.make("Acrobot-v1")).get_task().default_bins == (1, 3, 5, 9)


def test_granularity_sweeps_spacing_and_clip_with_bins_per_axis():
    spacings = ["uniform", "log", "quantile"]
    options = {"spacing": spacings, "clip": [0.1, 1], "steps": 5000, "seeds": 1, "episodes": 2}
    study = qcontrol.granularity("mountain-car", bins=[(4, 7)], **options)
    grids = {repr(runs[0].grid) for runs in study.runs.values()}
    rows = study.to_pandas()
    assert len(grids) == 6 and (rows.states == 28).all()
    assert rows.query("clip == 0.1").clipped.min() > 0.3 > rows.query("clip == 1").clipped.max()


def test_inventory_gap_splits_into_aggregation_and_estimation_error():
    inventory = {"demand": "poisson:5", "terms": {"lead_time": 2, "shortage": 4}}
    study = qcontrol.granularity("inventory", bins=[1, 3, 99], steps=300_000, seeds=2, **inventory)
    assert study.optimum == pytest.approx(4.40, abs=0.005)  # Zipkin (2008)
    one_bucket, three_buckets, exact = map(study.compute_metrics, study.tabular_settings)
    # With one bucket, the best table is the best constant order, which can be enumerated.
    mdp = tabulate_plant(TaskSpec("inventory", **inventory).get_task().get_plant(None))
    best_constant_cost = min(
        -evaluate_policy(mdp, np.full(mdp.grid.size, action)) for action in range(mdp.action_count)
    )
    assert one_bucket["bucket_loss"] == pytest.approx(best_constant_cost - study.optimum)
    assert one_bucket["bucket_loss"] > three_buckets["bucket_loss"] > 0.01
    # With the exact state, the entire gap is estimation error.
    assert exact["bucket_loss"] == pytest.approx(0, abs=1e-4)
    assert exact["learning_loss"] == pytest.approx(exact["cost"] - study.optimum, abs=1e-4)
    assert exact["learning_loss"] > 0.001
    assert "aggregation error" in study.summary()
    for kind in ("cost", "gap", "policies"):
        assert study.plot(kind).axes
    pyplot.close("all")


def test_aggregated_policy_search_matches_exhaustive_search():
    task = TaskSpec("inventory", demand="poisson:2", terms={"lead_time": 1}).get_task()
    mdp, grid = tabulate_plant(task.get_plant(None)), task.build_grid([3])
    buckets = grid.index(mdp.grid.centres())
    policies = itertools.product(range(mdp.action_count), repeat=3)
    expected = max(evaluate_policy(mdp, np.array(policy)[buckets]) for policy in policies)
    assert optimize_aggregated_policy(mdp, buckets, np.zeros(3, int)) == pytest.approx(expected)


def test_granularity_uses_projected_inventory_when_state_is_large():
    options = {"bins": [1, 4], "actions": [5, 9], "steps": 20_000, "seeds": 1, "episodes": 20}
    study = qcontrol.granularity(
        "inventory", demand="poisson:30", terms={"lead_time": 5}, **options
    )
    assert study.optimum is None
    assert study.to_pandas().entries.tolist() == [5, 9, 20, 36]
    assert study.get_costs(study.best).mean() < study.baselines["base stock"].mean()


def test_gain_table_matches_fixed_pid_when_untrained():
    options = {"bins": [1, (5, 3, 1)], "actions": 3, "steps": 1, "seeds": 1, "episodes": 20}
    study = qcontrol.granularity("first-order", **options)
    assert study.to_pandas().states.tolist() == [1, 15]
    assert np.allclose(
        study.get_costs(study.tabular_settings[1]), study.baselines["best fixed PID"]
    )
    assert "Learning ties" in study.summary()


def test_granularity_accepts_environment_factory_and_ranges():
    def create_pendulum(action_count):
        environment = gymnasium.make("Pendulum-v1")
        torques = np.linspace(-2, 2, action_count, dtype=np.float32)[:, np.newaxis]
        space = gymnasium.spaces.Discrete(action_count)
        return gymnasium.wrappers.TransformAction(environment, torques.__getitem__, space)

    options = {"bins": 2, "steps": 300, "seeds": 1, "episodes": 1, "workers": 1}
    study = qcontrol.granularity(create_pendulum, actions=[2, 5], **options)
    assert study.to_pandas().entries.tolist() == [16, 40]
    with pytest.raises(qcontrol.InputError, match=r"unbounded.*ranges="):
        qcontrol.granularity(gymnasium.make("CartPole-v1"), **options)
    ranges = [(-2, 2), (-2, 2), (-0.2, 0.2), (-2, 2)]
    study = qcontrol.granularity(gymnasium.make("CartPole-v1"), ranges=ranges, **options)
    assert study.grid.size == 16


@pytest.mark.parametrize(
    ("plant", "options", "message"),
    [
        ("first-order", {"bins": [3, 5000]}, "`bins` 5000 .* GB"),
        ("first-order", {"bins": 9, "actions": 1000}, "`bins` 9 and `actions` 1000 .* GB"),
        ("mountain-car", {"bins": [(10**6, 10**6)]}, "`bins` 1000000x1000000 .* GB"),
        ("mountain-car", {"seeds": 10**10}, "`seeds=10000000000` .* GB"),
        ("mountain-car", {"bins": [(3, 3, 3)]}, "one count for each axis"),
        ("mountain-car", {"bins": 0}, "`bins` must be at least 1"),
        ("mountain-car", {"bins": []}, "at least one value"),
        ("mountain-car", {"spacing": "even"}, "uniform, log, quantile"),
        ("mountain-car", {"actions": 5}, "a function"),
        ("mountain-car", {"demand": "poisson:5"}, '`plant="inventory"`'),
        ("mountain-car", {"deep_steps": 5}, "`deep_steps` requires `deep`"),
        ("mountain-car", {"agent": "sarsa"}, "an agent such as qcontrol.QLearning"),
        ("tank", {}, "conical-tank.*inventory"),
    ],
)
def test_granularity_rejects_invalid_options_before_writing(plant, options, message, tmp_path):
    with pytest.raises(qcontrol.InputError, match=message):
        qcontrol.granularity(plant, out=tmp_path / "study", **options)
    assert not (tmp_path / "study").exists()


def test_granularity_command_writes_one_row_per_run(run, tmp_path):
    command = "study granularity --plant mountain-car --bins 3,5x7,auto --steps 1e3,1e4 --seeds 2"
    process = run(*command.split(), "--json", "--out", "study")
    assert len(json.loads(process.stdout)["settings"]) == 6
    with (tmp_path / "study" / "results.csv").open() as file:
        rows = [(row["bins"], row["seed"]) for row in csv.DictReader(file) if float(row["cost"])]
    assert rows == list(itertools.product(["3", "5x7", "auto"], "01"))
    assert (tmp_path / "study" / "report.html").read_text(encoding="utf-8").count("image/png") == 2


@given(
    st.integers(-50, 50),
    st.integers(1, 100),
    st.booleans(),
    st.integers(1, 60),
    st.floats(0.01, 4),
)
def test_edges_increase_between_bounds_for_each_spacing(low, width, is_integer, bins, clip):
    axis = SweptAxis.from_axis(plants.Axis("x", low, low + width, is_integer)).scale_bounds(clip)
    histogram = np.linspace(low - 1, low + width + 1, 6), np.array([0.0, 9, 1, 0, 2])
    for edges in (
        axis.compute_uniform_edges(bins),
        axis.compute_logarithmic_edges(bins),
        axis.compute_quantile_edges(bins, *histogram),
    ):
        assert (edges[0], edges[-1]) == axis.bounds and (np.diff(edges) > 0).all()
        assert len(edges) <= bins + 1 and (not is_integer or (edges % 1 == 0.5).all())
    assert len(axis.compute_uniform_edges(bins)) == axis.limit_bins(bins) + 1


def test_two_way_half_width_covers_seed_and_episode_variance():
    rng = np.random.default_rng(0)
    seed_costs = rng.normal(size=(7, 1))
    expected = stats.t.ppf(0.975, 6) * stats.sem(seed_costs[:, 0])
    assert compute_two_way_half_width(seed_costs) == pytest.approx(expected)
    assert math.isnan(compute_two_way_half_width(np.ones((1, 1))))
    for seed_count in (2, 5):
        samples = rng.normal(size=(1000, seed_count, 1)) + 2 * rng.normal(size=(1000, 1, 30))
        is_covered = [abs(costs.mean()) < compute_two_way_half_width(costs) for costs in samples]
        assert 0.94 < np.mean(is_covered) < 0.995
    # In a paired difference, most of the variance is in the seed-episode interaction.
    half_widths = list(map(compute_two_way_half_width, rng.normal(size=(50, 30, 400))))
    assert np.median(half_widths) < 1.15 * 1.96 / math.sqrt(30 * 400)


def test_find_convergence_step_requires_cost_to_stay_within_tolerance():
    assert find_convergence_step([(1, 100), (2, 150), (3, 101), (4, 99), (5, 100)]) == 3
    assert find_convergence_step([(1, 100), (2, 150), (3, 100)]) is None
