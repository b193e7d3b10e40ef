import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import qcontrol
from qcontrol import Discretizer, ExpectedSarsa, InputError, QLearning, Sarsa, resume, train

ALL_OPTIONS = {"double": True, "n_step": 3, "replay": True, "target_every": 20, "planning": 2}
CART_POLE_GRID = Discretizer.uniform([-2.4, -3, -0.21, -3], [2.4, 3, 0.21, 3], [1, 1, 6, 12])


class Corridor(gymnasium.Env):
    """Each step moves right, with reward 1 for the parity of the position. Action 2 is masked.

    Position 3 terminates. With `random_start`, episodes differ in length; with `time_limit`, some
    are truncated.
    """

    observation_space = spaces.Dict(position=spaces.Discrete(4), constant=spaces.MultiBinary(1))
    action_space = spaces.MultiDiscrete([3, 1], np.int32)

    def __init__(self, random_start=True, time_limit=2, reward_scale=1.0):
        self.random_start, self.time_limit = random_start, time_limit
        self.reward_scale = reward_scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = int(self.np_random.integers(3)) if self.random_start else 0
        self.step_count = 0
        return self.get_output()

    def step(self, action):
        assert action.dtype == np.int32 and action[0] != 2 and self.position < 3
        reward = self.reward_scale * (action[0] == self.position % 2)
        self.position, self.step_count = self.position + 1, self.step_count + 1
        observation, info = self.get_output()
        return observation, reward, self.position == 3, self.step_count == self.time_limit, info

    def get_output(self):
        mask = np.int8([1, 1, 0]) * (self.position < 3), np.int8([1])
        return {"position": self.position, "constant": np.int8([0])}, {"action_mask": mask}


def create_corridors(lane_count=5, mode=AutoresetMode.NEXT_STEP, **options):
    return SyncVectorEnv([lambda: Corridor(**options)] * lane_count, autoreset_mode=mode)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    "agent",
    [
        QLearning(discount=0.5, learning_rate=1),
        QLearning(discount=0.5, learning_rate=1, **ALL_OPTIONS),
        Sarsa(discount=0.5, learning_rate=1, epsilon=0, initial_value=9, n_step=2),
        ExpectedSarsa(discount=0.5, learning_rate=1, epsilon=0, initial_value=9, replay=True),
    ],
)
def test_train_finds_exact_values_in_each_autoreset_mode(mode, agent):
    result = train(create_corridors(mode=mode), agent, steps=400)
    position_rows = [result.get_state_index([0, position]) for position in range(4)]
    assert result.values[position_rows[:3]].tolist() == [1.75, 1.5, 1]
    assert not result.visits[position_rows[3]].any()
    assert 400 <= result.steps == result.visits.sum() < 405
    assert result.curve.length.max() == 2 and result.curve.episode[-1] == result.episodes
    evaluation = result.evaluate(episodes=23)
    assert np.array_equal(evaluation.returns, evaluation.lengths) and len(evaluation.lengths) == 23
    assert set(evaluation.terminated) == {False, True}


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("agent_class", [QLearning, Sarsa, ExpectedSarsa])
def test_train_matches_single_environment_with_one_lane(mode, agent_class):
    agent, options = agent_class(**ALL_OPTIONS), {"random_start": False, "time_limit": 3}
    expected = train(Corridor(**options), agent, steps=200, seed=4)
    result = train(create_corridors(1, mode, **options), agent, steps=200, seed=4)
    assert np.array_equal(result.q, expected.q)
    assert np.array_equal(result.curve.returns, expected.curve.returns)


def test_train_depends_only_on_seed():
    environment = create_corridors()
    runs = qcontrol.train_many(environment, seeds=2, steps=100)
    assert not np.array_equal(runs[0].visits, runs[1].visits)
    assert np.array_equal(train(environment, steps=100, seed=1).q, runs[1].q)
    processes = AsyncVectorEnv([lambda: gymnasium.make("FrozenLake-v1")] * 2, context="spawn")
    agent = QLearning(initial_value=1)
    try:
        result = train(processes, agent, episodes=20)
    finally:
        processes.close()
    expected = train(gymnasium.make_vec("FrozenLake-v1", 2), agent, episodes=20)
    assert result.name == "FrozenLake-v1" and np.array_equal(result.q, expected.q)


def test_train_balances_native_cart_pole():
    result = train(gymnasium.make_vec("CartPole-v1", 64), steps=1_000_000, grid=CART_POLE_GRID)
    assert result.evaluate().mean >= 475
    assert result.evaluate(gymnasium.make("CartPole-v1"), episodes=5).mean >= 475
    longer = gymnasium.make_vec("CartPole-v1", 8, max_episode_steps=600)
    assert result.evaluate(longer, episodes=8).lengths.max() == 600


def test_evaluate_uses_same_episodes_for_each_policy():
    environment = create_corridors(4)
    masked, constant = (
        qcontrol.evaluate(environment, lambda _, action=action: [action, 0], episodes=30)
        for action in (2, 1)
    )
    assert np.array_equal(masked.lengths, constant.lengths)
    assert np.array_equal(masked.returns + constant.returns, masked.lengths)
    assert qcontrol.evaluate(environment, lambda _: [0, 0], max_steps=1).lengths.max() == 1


def test_resume_continues_saved_training_with_same_lane_count(tmp_path):
    partial = train(create_corridors(), QLearning(**ALL_OPTIONS), steps=50)
    loaded = qcontrol.load(partial.save(tmp_path / "run.json"))
    resumed = resume(loaded, create_corridors(), steps=100)
    assert resumed.steps == resumed.visits.sum() >= partial.steps + 100
    assert np.array_equal(resumed.q, resume(partial, steps=100).q)
    with pytest.raises(InputError, match="num_envs=5; got num_envs=3"):
        resume(loaded, create_corridors(3))
    with pytest.raises(InputError, match="Cannot resume"):
        resume(loaded, Corridor())


def test_train_rejects_invalid_vector_environment():
    with pytest.raises(InputError, match="NaN or infinite at step 1, in sub-environment 0"):
        train(create_corridors(reward_scale=np.nan))
    environment = create_corridors()
    environment.metadata["autoreset_mode"] = AutoresetMode.SAME_STEP
    with pytest.raises(InputError, match="final_obs"):
        train(environment)
    with pytest.raises(InputError, match="copies"):
        train(create_corridors(), qcontrol.PairedSweeps())
    for function in (qcontrol.solve, qcontrol.refine, qcontrol.ablation, qcontrol.granularity):
        with pytest.raises(InputError, match="vector environment"):
            function(create_corridors())
