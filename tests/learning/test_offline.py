import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import plants
import qcontrol
from qcontrol import InputError, train_offline

METHODS = "q", "iql", "cql"
COLUMNS = ["state", "action", "reward", "next_state", "terminated"]


def create_log(*rows):
    return pd.DataFrame(rows, columns=COLUMNS)


def collect_random_log(plant, steps):
    environment, rng, rows = plant.to_gymnasium(), np.random.default_rng(0), []
    state, _ = environment.reset(seed=0)
    for action in rng.integers(plant.action_count, size=steps):
        next_state, reward, terminated, _, _ = environment.step(action)
        rows.append((state, action, reward, next_state, terminated))
        state = environment.reset()[0] if terminated else next_state
    return create_log(*rows)


@pytest.fixture(scope="module")
def random_policy_log():
    return collect_random_log(plants.GridWorld(), 5000)


@pytest.mark.parametrize("discount", [0.9, 1])
@pytest.mark.parametrize("method", METHODS)
def test_train_offline_finds_optimum_with_full_coverage(random_policy_log, method, discount):
    grid = plants.GridWorld()
    result = train_offline(random_policy_log, method, discount=discount, plant=grid)
    solution = qcontrol.solve(grid, discount)
    assert result.evaluate().mean == 3
    assert result.estimated_value == pytest.approx(solution.value)
    assert result.held_out_value == pytest.approx(solution.value)
    assert result.logged_value < solution.value - 5
    assert (result.coverage.state_fraction, result.coverage.actions_per_state) == (20 / 25, 4)
    if method == "q":
        assert result.q[result.visits > 0] == pytest.approx(solution.q[result.visits > 0])


def test_train_offline_fails_on_narrow_log_only_without_support_constraint():
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "offline_narrow_log.py")
    solution, log = example["best"], example["simulate_operator_log"](seed=1)
    for name, settings in example["LEARNERS"].items():
        result = train_offline(log, plant=example["cliff"], **settings)
        is_logged = result.visits.any(axis=1)
        is_supported = result.visits[is_logged, result.greedy[is_logged]].all()
        if name == "plain Q-learning":
            assert not is_supported and np.isnan(result.estimated_value)
            assert solution.evaluate(result.greedy) < 3 * solution.value
        else:
            assert is_supported
        if name in ("IQL", "CQL"):
            assert solution.evaluate(result.greedy) > 1.25 * solution.value


def test_train_offline_selects_single_outlier_only_with_batch_q():
    typical_rows = [
        (0, "hold", reward, 0, True) for reward in np.random.default_rng(0).normal(0, 1, 400)
    ]
    log = create_log(*typical_rows, (0, "gamble", 2.0, 0, True))
    assert [train_offline(log, method).policy(0) for method in METHODS] == [
        "gamble",
        "hold",
        "hold",
    ]


def test_iql_state_value_equals_expectile():
    rewards = [0, 0, 0, 1, 5, 5, -3]
    log = create_log((0, 0, 0, 1, False), *[(1, reward + 3, reward, 1, True) for reward in rewards])
    result = train_offline(log, "iql", expectile=0.8, discount=1)
    assert result.q[0, 0] == pytest.approx(stats.expectile(rewards, 0.8))


def test_cql_minimizes_its_loss():
    actions, rewards = np.array([0] * 6 + [1, 1, 2]), np.array([0, 2, 0, 2, 0, 2, 1, 3, 4.0])
    result = train_offline(
        create_log(*[(0, *row, 0, 1) for row in zip(actions, rewards, strict=True)])
    )
    weight = 0.5 * np.sqrt(8 / 6) / 3

    def compute_loss(q):
        return weight * (q.max() - q[actions].mean()) + np.mean((q[actions] - rewards) ** 2) / 2

    minimum = optimize.minimize(compute_loss, [1, 2, 4], method="Nelder-Mead", tol=1e-10)
    assert result.q[0] == pytest.approx(minimum.x, abs=1e-4)


def test_train_offline_bootstraps_on_truncation_and_penalizes_unlogged_states():
    log = pd.DataFrame({"s": 0, "a": 0, "r": 1, "s'": 0, "done": [0, 1], "timeout": [0, 1]})
    assert train_offline(log, discount=0.9).q.item() == pytest.approx(10)
    costs = create_log((0, 0, -1, 1, False), (1, 0, -1, 1, True), (0, 1, -1.5, 2, False))
    assert train_offline(costs, "q").policy(0) == 0
    with pytest.raises(InputError, match="`discount` must be below 1"):
        train_offline(log, discount=1)


def test_train_offline_agrees_across_log_layouts(random_policy_log, tmp_path):
    random_policy_log = random_policy_log[
        : random_policy_log.index[random_policy_log.terminated][-1] + 1
    ]
    expected = train_offline(random_policy_log)
    path = tmp_path / "log.csv"
    random_policy_log.rename(columns=lambda name: name.replace("_", " ").title()).to_csv(
        path, sep=";", index=False
    )
    from_file = train_offline(path)
    assert np.array_equal(from_file.q, expected.q)
    with pytest.raises(InputError, match="overwrite"):
        from_file.save(path)
    assert np.array_equal(qcontrol.load(from_file.save(tmp_path / "q.json")).q, expected.q)

    episode = random_policy_log.terminated.shift(fill_value=False).cumsum()
    interleaved = random_policy_log.assign(
        episode=episode, step=random_policy_log.groupby(episode).cumcount()
    )
    without_next_state = interleaved.sort_values("step", kind="stable").drop(columns="next_state")
    result = train_offline(without_next_state)
    assert result.q == pytest.approx(expected.q)
    assert result.episodes == expected.episodes == random_policy_log.terminated.sum()
    shuffled = train_offline(without_next_state.sample(frac=1, random_state=0))
    assert shuffled.estimated_value == pytest.approx(expected.estimated_value)
    assert (
        "all logged states"
        in train_offline(random_policy_log.sample(frac=1, random_state=0)).summary()
    )


def test_train_offline_matches_action_names_to_plant(random_policy_log):
    grid = plants.GridWorld()
    named_log = random_policy_log.assign(
        action=np.array(grid.action_names)[random_policy_log.action]
    )
    assert train_offline(named_log, plant=grid).evaluate().mean == 3
    without_plant = train_offline(named_log)
    with pytest.raises(InputError, match="`plant` to train_offline"):
        without_plant.evaluate(grid)
    with pytest.raises(InputError, match="`plant` to train_offline"):
        qcontrol.train(grid, start_from=without_plant)


def test_train_offline_terminates_on_goal_at_time_limit():
    log = {"s": [0, 0], "a": [0, 0], "r": [1, 1], "s'": [1, 1], "done": [1, 1], "timeout": [0, 1]}
    assert train_offline(log, discount=0.9).q[0, 0] == pytest.approx(1)


def test_train_offline_accepts_two_dimensional_arrays():
    observations = np.array([[0, 0], [0, 1], [0, 0], [0, 1]])
    log = {
        "observations": observations,
        "next_observations": observations[::-1],
        "actions": [0, 0, 1, 1],
    }
    result = train_offline(log | {"rewards": [1, 0, 0, 1]}, "q", discount=0.5)
    assert [result.policy(observation) for observation in observations[:2]] == [0, 1]


def test_train_offline_discretizes_continuous_columns():
    rng = np.random.default_rng(0)
    level, action = rng.uniform(-1, 1, 4000), rng.choice([-0.2, 0.0, 0.2], 4000)
    log = {
        "level": level,
        "action": action,
        "reward": -np.abs(level + action),
        "level_next": level + action,
    }
    result = train_offline(log, discount=0.9)
    assert [result.policy(value) for value in (-0.7, 0, 0.7, 50)] == [0.2, 0, -0.2, -0.2]
    assert "9 buckets" in result.summary()


@pytest.mark.parametrize(
    ("modify_log", "message"),
    [
        (lambda log: log.drop(columns="reward"), "reward="),
        (lambda log: log.assign(reward=[1, np.nan]), "row 2, column 'reward'"),
        (lambda log: log.assign(terminated=[0, 2]), "true or false"),
        (lambda log: log.rename(columns={"state": "x"}), "observation="),
        (lambda log: log.assign(action=[0, 9]), "action 9"),
    ],
)
def test_train_offline_rejects_invalid_log(modify_log, message):
    with pytest.raises(InputError, match=message):
        train_offline(modify_log(create_log((0, 0, 1, 1, False), (1, 1, 1, 0, True))), actions=2)


def test_train_offline_merges_action_spellings_and_rejects_duplicate_steps():
    log = create_log((0, "left", 1, 1, False), (1, "Left.", 0, 0, False), (0, "up", 0, 1, True))
    assert train_offline(log).q.shape == (2, 2)
    steps = log.assign(episode=1, step=range(3))
    with pytest.raises(InputError, match="pasted twice"):
        train_offline(pd.concat([steps, steps[1:]]))
