import signal
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import pyplot

import plants
import qcontrol
from qcontrol import Discretizer, InputError, QLearning, Replay, Sarsa, evaluate, resume, train

CAR = plants.MountainCar()
ALL_OPTIONS = {"double": True, "n_step": 3, "replay": Replay(50), "target_every": 7, "planning": 2}


def assert_results_equal(first, second):
    assert np.array_equal(first.q, second.q)
    assert np.array_equal(first.visits, second.visits)
    assert np.array_equal(first.greedy, second.greedy)
    assert np.array_equal(first.curve.returns, second.curve.returns)
    assert (first.steps, first.episodes) == (second.steps, second.episodes)


@given(
    st.sampled_from([plants.GridWorld(slip=0.3), CAR, plants.MaximisationBias()]),
    st.sampled_from([QLearning(), Sarsa(), Sarsa(**ALL_OPTIONS)]),
    st.integers(1, 19_999),
)
def test_resume_matches_uninterrupted_run(plant, agent, split_step):
    partial = train(plant, agent, steps=split_step, seed=3)
    original = partial.q.copy(), partial.visits.copy()
    assert_results_equal(
        resume(partial, steps=20_000 - split_step), train(plant, agent, steps=20_000, seed=3)
    )
    assert np.array_equal(original[0], partial.q) and np.array_equal(original[1], partial.visits)


@pytest.mark.parametrize(
    "agent",
    [
        QLearning(epsilon=qcontrol.Linear(1, 0, episodes=50)),
        Sarsa(**ALL_OPTIONS),
        qcontrol.PairedSweeps(),
        qcontrol.PairedRollouts(horizon=10, neighbours=np.tile(np.arange(4), (4, 1))),
    ],
)
def test_resume_matches_uninterrupted_run_after_load(agent, tmp_path):
    plant = plants.GridWorld(slip=0.2, max_steps=30)
    partial = train(plant, agent, episodes=5)
    loaded = qcontrol.load(partial.save(tmp_path / "run.json"))
    assert_results_equal(loaded, partial)
    uninterrupted = train(plant, agent, episodes=partial.episodes + 20)
    assert_results_equal(resume(loaded, plant, episodes=20), uninterrupted)
    with pytest.raises(InputError, match="no plant"):
        resume(loaded)
    with pytest.raises(InputError, match="3 actions"):
        resume(loaded, CAR)
    with pytest.raises(InputError, match="start_from"):
        resume(qcontrol.load(partial.save(tmp_path / "run.json", resumable=False)), plant)


def test_load_opens_format_1_result():
    result = qcontrol.load(Path(__file__).parents[1] / "fixtures" / "training.json")
    assert result.arrows() == "> > G"
    assert result.policy(0) == 1
    assert result.q[1, 1] == pytest.approx(10)
    assert resume(result, plants.GridWorld("S.G"), steps=10).steps == result.steps + 10


def test_save_round_trips_compressed_table(tmp_path):
    result = train(CAR, steps=5000, grid=Discretizer.over(CAR.observed, 200))
    assert_results_equal(qcontrol.load(result.save(tmp_path / "run.json")), result)


def test_result_rejects_plant_with_other_states(tmp_path):
    result = qcontrol.load(train(plants.CliffWalk(), steps=10).save(tmp_path / "run.json"))
    for operation in (resume, type(result).evaluate):
        with pytest.raises(InputError, match=r"integer state ranges.*got GridWorld"):
            operation(result, plants.GridWorld())


def test_train_many_matches_train_for_each_seed():
    results = qcontrol.train_many(CAR, seeds=[4, 5, 6], steps=30_000, workers=2)
    for seed, result in zip([4, 5, 6], results, strict=True):
        assert_results_equal(result, train(CAR, steps=30_000, seed=seed))
    assert not np.array_equal(results[0].q, results[1].q)


def test_train_keeps_partial_result_on_interrupt():
    train(CAR, steps=1)
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt) as interrupt:
        train(CAR, steps=10**12)
    partial = interrupt.value.result
    assert_results_equal(resume(partial, steps=5), train(CAR, steps=partial.steps + 5))


def assert_new_threads_exit(existing_threads):
    for thread in set(threading.enumerate()) - existing_threads:
        thread.join(timeout=60)
    assert set(threading.enumerate()) <= existing_threads


@pytest.mark.parametrize("workers", [1, 2])
def test_train_many_stops_on_interrupt(workers):
    train(CAR, steps=1)
    existing_threads = set(threading.enumerate())
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        qcontrol.train_many(CAR, seeds=3, steps=10**12, workers=workers)
    assert_new_threads_exit(existing_threads)


def test_train_many_stops_other_seeds_on_error():
    existing_threads = set(threading.enumerate())
    with pytest.raises(InputError, match="`seed`"):
        qcontrol.train_many(CAR, seeds=[0, -1], steps=10**12, workers=2)
    assert_new_threads_exit(existing_threads)


def test_curve_is_bounded_and_matches_totals():
    result = train(plants.GridWorld(), QLearning(epsilon=0.25), episodes=50_000)
    curve = result.curve
    assert len(curve) <= 2048
    assert (curve.episode[-1], curve.step[-1]) == (50_000, result.steps)
    assert result.visits.sum() == result.steps
    assert curve.returns == pytest.approx(11 - curve.length)
    assert curve.epsilon == pytest.approx(0.25)
    assert curve.moving_average("length", 10**9)[-1] == pytest.approx(result.steps / 50_000)
    assert curve.moving_average("length", 1) == pytest.approx(curve.length)


def test_train_records_segments_for_continuing_task():
    assert len(train(plants.GridWorld("S."), steps=5000).curve) == 5
    for layout in ("S.", "S#G"):
        with pytest.raises(InputError, match="`steps` instead"):
            train(plants.GridWorld(layout), episodes=1)


def test_evaluate_uses_same_episodes_for_function_and_table():
    grid = Discretizer([[-2, 2], [-1, 0, 1]])
    baseline = evaluate(
        CAR, lambda observation: "forward" if observation[1] >= 0 else "back", episodes=5
    )
    assert np.array_equal(baseline.returns, evaluate(CAR, [0, 2], grid=grid, episodes=5).returns)
    with pytest.raises(InputError, match="got 7"):
        evaluate(CAR, lambda observation: 7)


def test_paired_sweeps_mark_masked_actions():
    inventory = plants.Inventory("poisson:1", lead_time=1, holding=1, shortage=4)
    result = train(inventory, qcontrol.PairedSweeps(), episodes=3)
    assert np.array_equal(np.isneginf(result.q), np.isneginf(qcontrol.solve(inventory).q))


def test_evaluate_matches_exact_value_without_side_effects():
    plant = plants.GridWorld(slip=0.3)
    result = train(plant, steps=50_000)
    q = result.q.copy()
    evaluation = result.evaluate(episodes=3000, max_steps=100, discount=0.9)
    exact = qcontrol.solve(plant, 0.9).evaluate(result.greedy)
    assert evaluation.mean == pytest.approx(exact, abs=4 * evaluation.standard_error)
    assert np.array_equal(q, result.q)


def test_evaluate_uses_common_random_numbers():
    plant = plants.MaximisationBias()
    returns = [evaluate(plant, [1, action], episodes=300).returns for action in (2, 7)]
    assert np.array_equal(*returns)
    cliff = plants.CliffWalk(slip=0.2)
    table = train(cliff, steps=100_000).q
    # Each episode has fixed disturbance rows, so the short evaluation is a prefix of the long one.
    short, long = (evaluate(cliff, table, episodes=count).returns for count in (50, 400))
    assert np.array_equal(short, long[:50])
    assert not np.array_equal(short, evaluate(cliff, table, episodes=50, seed=1).returns)


def test_start_from_preserves_policy_on_finer_grid():
    coarse = train(CAR, steps=300_000, grid=Discretizer.over(CAR.observed, 12))
    fine = train(
        CAR,
        QLearning(learning_rate=0),
        steps=1,
        grid=Discretizer.over(CAR.observed, 24),
        start_from=coarse,
    )
    assert np.array_equal(fine.evaluate().returns, coarse.evaluate().returns)


def test_train_solves_mountain_car_with_defaults():
    result = train(CAR, grid=Discretizer.over(CAR.observed, 20))
    assert result.evaluate().mean > -200
    assert result.policy({"speed": 0.03, "position": -0.5}) == 2
    assert len(result.to_pandas()) == 400
    with pytest.raises(InputError, match="NaN on axis 'speed'"):
        result.policy([0, np.nan])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"grid": Discretizer.uniform(0, 1, [10**6, 10**6])}, r"1,000,000,000,000 states.* GB"),
        ({"agent": QLearning(replay=Replay(10**13))}, r"replay buffer.* GB"),
        ({"grid": Discretizer.uniform(0, 1, 3)}, "2 axes"),
        ({"agent": QLearning}, r"QLearning\(\)"),
        ({"steps": 0}, "steps"),
        ({"seed": -1}, "seed"),
        ({"start_from": np.zeros((2, 2))}, "shape"),
    ],
)
def test_train_rejects_invalid_input(arguments, message):
    with pytest.raises(InputError, match=message):
        train(CAR, **arguments)


def test_train_reports_step_of_late_fault():
    def step_with_fault(parameters, state, action, disturbance):
        state[1] += 1
        if state[1] == 7000:
            state[0] = parameters[0]
            return parameters[1] + parameters[int(parameters[2])] * 0, False
        return 0.0, False

    step = step_with_fault
    for parameters, message in (
        ([0, np.nan, 0], "reward.* NaN.* step 7,000"),
        ([np.nan, 0, 1], "NaN on axis 'x' at step 7,000"),
        ([0, 0, 99], "out of range.* step 7,000"),
    ):
        plant = plants.Plant(
            step, start=[0, 0], observed=[plants.Axis("x", 0, 1)], actions=1, parameters=parameters
        )
        step = plant.step
        with pytest.raises(InputError, match=message):
            train(plant)


@pytest.mark.parametrize("plant", [plants.CliffWalk(), CAR, plants.MaximisationBias()])
def test_plot_shows_curve_and_table(plant):
    result = train(plant, steps=20_000)
    figure = result.plot(window=10)
    assert figure.axes[0].lines[0].get_ydata() == pytest.approx(
        result.curve.moving_average(episodes=10)
    )
    assert "Visits" in [axes.get_title("left") for axes in figure.axes]
    pyplot.close(figure)


@given(st.floats(-1e9, 1e9), st.floats(1e-3, 1e6), st.integers(1, 300))
def test_index_matches_searchsorted_at_uniform_edges(low, width, bins):
    grid = Discretizer.uniform(low, low + width, bins)
    (edges,) = grid.edges
    values = np.concatenate(
        [edges, np.nextafter(edges, -np.inf), np.nextafter(edges, np.inf), grid.centres()[:, 0]]
    )
    assert np.array_equal(grid.index(values), np.searchsorted(edges[1:-1], values, side="right"))
    assert grid.clips.tolist() == [[1, 1]]


class TestDiagnosis:
    def test_diagnose_finds_nothing_after_convergence(self):
        assert not train(plants.CliffWalk(), steps=200_000).diagnose()
        assert not train(plants.GridWorld(slip=0.2), QLearning(discount=1)).diagnose()

    def test_diagnose_detects_divergence(self):
        positive_cycle_plant = plants.GridWorld(step_reward=1, max_steps=50)
        assert "growth" in train(positive_cycle_plant, QLearning(discount=1)).diagnose().kinds

    def test_diagnose_detects_unvisited_pairs_and_cycle(self):
        diagnosis = train(plants.GridWorld.maze(9, 9), steps=300).diagnose()
        assert diagnosis.kinds == {"unvisited", "loop"}
        assert all(finding.remedy for finding in diagnosis)

    def test_diagnose_detects_oscillation(self):
        agent = Sarsa(learning_rate=1, epsilon=0.02)
        result = train(plants.CliffWalk(slip=0.1, max_steps=200), agent, episodes=1000)
        assert "oscillation" in result.diagnose().kinds

    def test_diagnose_detects_clipping(self):
        result = train(CAR, steps=20_000, grid=Discretizer.uniform([-0.5, -1], [0, 1], 5))
        (finding,) = (finding for finding in result.diagnose() if finding.kind == "clipping")
        assert "'x0'" in finding.problem
