import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

import plants
import qcontrol
from qcontrol import Discretizer, InputError, QLearning, resume, train


class ContextualBandit(gymnasium.Env):
    """The reward is 1 for the action that `get_optimal_action` returns for a random observation."""

    def __init__(self, observation_space, action_space, get_optimal_action):
        self.observation_space, self.action_space, self.get_optimal_action = (
            observation_space,
            action_space,
            get_optimal_action,
        )

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.observation = self.observation_space.sample()
        return self.observation, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return (
            self.observation,
            np.array_equal(action, self.get_optimal_action(self.observation)),
            True,
            False,
            {},
        )


@pytest.mark.parametrize(
    ("observations", "actions", "get_optimal_action"),
    [
        (
            spaces.Discrete(3, start=-1),
            spaces.Discrete(3, start=5),
            lambda observation: observation + 6,
        ),
        (
            spaces.MultiDiscrete([2, 3], start=[1, 0]),
            spaces.MultiDiscrete([3, 3]),
            lambda observation: observation,
        ),
        (
            spaces.Tuple([spaces.Discrete(2), spaces.Box(-9, 9, (1,))]),
            spaces.Discrete(3),
            lambda observation: observation[0] + (observation[1][0] >= 1),
        ),
        (
            spaces.Dict(z=spaces.MultiBinary(2), a=spaces.Discrete(3)),
            spaces.Discrete(4),
            lambda observation: observation["a"] + observation["z"][1],
        ),
    ],
)
def test_policy_returns_element_of_action_space(
    observations, actions, get_optimal_action, tmp_path
):
    result = train(ContextualBandit(observations, actions, get_optimal_action), steps=1000)
    loaded = qcontrol.load(result.save(tmp_path / "run.json"))
    for observation in (observations.sample() for _ in range(30)):
        assert actions.contains(loaded.policy(observation))
        assert np.array_equal(loaded.policy(observation), get_optimal_action(observation))


def test_train_solves_taxi_with_action_mask():
    result = train(
        gymnasium.make("Taxi-v4" if "Taxi-v4" in gymnasium.registry else "Taxi-v3"), steps=100_000
    )
    evaluation = result.evaluate(episodes=200)
    assert evaluation.terminated.all() and evaluation.mean > 7.5
    assert np.isneginf(result.q).any()


def test_train_solves_frozen_lake():
    environment = gymnasium.make("FrozenLake-v1")
    result = train(environment, steps=120_000)
    lake = plants.GridWorld(
        ["SFFF", "FHFH", "FFFH", "HFFG"], step_reward=0, goal_reward=1, fall_reward=0, slip=2 / 3
    )
    solution = qcontrol.solve(environment, 0.99)
    assert solution.value == pytest.approx(qcontrol.solve(lake, 0.99).value)
    assert solution.evaluate(result.greedy) > 0.97 * solution.value
    function_evaluation = qcontrol.evaluate(environment, result.policy, episodes=5)
    assert np.array_equal(function_evaluation.lengths, result.evaluate(episodes=5).lengths)
    with pytest.raises(InputError, match="wrapper"):
        qcontrol.solve(gymnasium.wrappers.TransformReward(environment, abs))
    with pytest.raises(InputError, match=r"integer state ranges.*got FrozenLake8x8-v1"):
        resume(result, gymnasium.make("FrozenLake8x8-v1"))
    assert result.arrows((4, 4), "<v>^").startswith("<")


def test_train_balances_cart_pole():
    environment = gymnasium.make("CartPole-v1")
    with pytest.raises(InputError, match=r"'observation\[1\]' is unbounded.*grid="):
        train(environment)
    grid = Discretizer.uniform([-2.4, -3, -0.21, -3], [2.4, 3, 0.21, 3], [1, 1, 6, 12])
    result = train(environment, steps=150_000, grid=grid)
    assert result.evaluate(episodes=20).mean >= 475
    assert "loop" not in result.diagnose().kinds


def test_resume_matches_uninterrupted_run_mid_episode(tmp_path):
    def create_lake():
        return gymnasium.make("FrozenLake8x8-v1")

    agent = QLearning(initial_value=1, n_step=3)
    uninterrupted = train(create_lake(), agent, steps=2000, seed=1)
    partial = train(create_lake(), agent, steps=777, seed=1)
    partial.evaluate(episodes=2)
    assert len(partial.checkpoint["episode"]) > 1
    loaded = qcontrol.load(partial.save(tmp_path / "run.json"))
    assert np.array_equal(resume(partial, steps=1223).q, uninterrupted.q)
    assert np.array_equal(resume(loaded, create_lake(), steps=1223).q, uninterrupted.q)
    assert np.array_equal(
        qcontrol.train_many(create_lake(), agent, seeds=2, steps=2000)[1].q, uninterrupted.q
    )


def test_train_propagates_environment_errors():
    calls = iter(range(1, 100))
    faulty_environment = gymnasium.wrappers.TransformReward(
        plants.CliffWalk().to_gymnasium(), lambda reward: np.nan if next(calls) == 42 else reward
    )
    with pytest.raises(InputError, match=r"NaN.* step 42 "):
        train(faulty_environment)
    with pytest.raises(InputError, match="one number as the reward"):
        train(gymnasium.wrappers.TransformReward(gymnasium.make("FrozenLake-v1"), lambda _: None))
    with pytest.raises(ZeroDivisionError):
        train(ContextualBandit(spaces.Discrete(2), spaces.Discrete(2), lambda observation: 1 // 0))
    with pytest.raises(InputError, match="Discrete"):
        train(gymnasium.make("Pendulum-v1"))
    with pytest.raises(InputError, match="copies"):
        train(gymnasium.make("FrozenLake-v1"), qcontrol.PairedSweeps())


@pytest.mark.parametrize(
    "create_plant",
    [
        plants.CliffWalk,
        lambda: plants.GridWorld(slip=0.2),
        plants.MountainCar,
        plants.MaximisationBias,
        lambda: plants.Inventory("poisson:5", lead_time=2, holding=1, shortage=4),
    ],
)
def test_to_gymnasium_passes_environment_checks(create_plant):
    check_env(create_plant().to_gymnasium(), skip_render_check=True)
    plants.check_plant(create_plant(), steps=200)


def test_to_gymnasium_truncates_and_replaces_masked_action():
    environment = plants.MaximisationBias().to_gymnasium(max_steps=1)
    assert environment.reset(seed=0)[1]["action_mask"].tolist() == [1, 1] + [0] * 8
    observation, _, terminated, truncated, info = environment.step(7)
    assert (observation, terminated, truncated, info["action"]) == (1, False, True, 1)


class MaskedBandit(gymnasium.Env):
    """The reward is the sum of the action's components. Only `allowed_actions` may be taken."""

    observation_space = spaces.Discrete(1)

    def __init__(self, action_space, mask, allowed_actions):
        self.action_space, self.mask, self.allowed_actions = action_space, mask, allowed_actions

    def reset(self, *, seed=None, options=None):
        return 0, {"action_mask": self.mask}

    def step(self, action):
        assert action.dtype == self.action_space.dtype and action.tolist() in self.allowed_actions
        return 0, float(action.sum()), True, False, {"action_mask": self.mask}


@pytest.mark.parametrize(
    ("space", "mask", "allowed_actions"),
    [
        (spaces.MultiDiscrete([2, 2], np.int32), (np.int8([1, 0]), np.int8([0, 1])), [[0, 1]]),
        (spaces.MultiDiscrete([2, 3], np.uint8), np.int8([1, 0, 1, 1, 0]), [[0, 0], [0, 1]]),
        (spaces.MultiDiscrete([2, 3], start=[4, -1]), [0, 1, 0, 1, 0, 0], [[4, 0], [5, -1]]),
        (spaces.MultiDiscrete([[2], [3]]), (([0, 1],), ([1, 0, 0],)), [[[1], [0]]]),
        (spaces.MultiBinary(2), ([1, 1], [1, 0]), [[0, 0], [1, 0]]),
        (spaces.Discrete(3, start=2, dtype=np.int16), (1, 1, 0), [2, 3]),
    ],
)
def test_train_respects_action_dtype_and_mask(space, mask, allowed_actions, tmp_path):
    result = train(MaskedBandit(space, mask, allowed_actions), steps=100)
    loaded = qcontrol.load(result.save(tmp_path / "run.json"))
    assert np.isfinite(result.q).sum() == len(allowed_actions)
    for action in (loaded.policy(0), loaded.policy(0, allowed=mask)):
        assert action.dtype == space.dtype and action.tolist() in allowed_actions


@pytest.mark.parametrize(
    ("sizes", "mask", "message"),
    [
        ([2, 2], np.int8([1, 0, 0, 1]), "ambiguous"),
        ([1, 2, 3], [1, 1, 0, 0, 0, 1], "ambiguous"),
        ([2, 2], np.eye(2), "must have 4 flags"),
        ([2, 3], ([1, 1, 0], [1, 0]), r"sizes \[2, 3\]"),
        ([2, 3], [1], "must have 6 flags"),
    ],
)
def test_train_rejects_ambiguous_or_misshapen_mask(sizes, mask, message):
    with pytest.raises(InputError, match=message):
        train(MaskedBandit(spaces.MultiDiscrete(sizes), mask, []), steps=10)


@pytest.mark.parametrize("keys", [(-1, 0, 1), (0, 1, 2)])
def test_solution_policy_returns_element_of_action_space(keys):
    environment = ContextualBandit(spaces.Discrete(1), spaces.Discrete(3, start=-1), abs)
    environment.P = {0: {key: [(1.0, 0, float(key == keys[2]), True)] for key in keys}}
    environment.initial_state_distrib = np.ones(1)
    assert qcontrol.solve(environment).policy(0) == 1
