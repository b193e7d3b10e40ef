import numpy as np
import pytest

import plants
import qcontrol
from qcontrol import InputError, PairedRollouts


def step_noisy_plant(parameters, state, action, disturbance):
    # The noise is a thousand times the difference between the actions.
    reward = 100 * disturbance[0] - 0.1 * abs(action - state[0])
    state[0] = (state[0] + 1) % 3
    return reward, False


@pytest.fixture(scope="module")
def plant():
    return plants.Plant(
        step_noisy_plant,
        start=[0],
        observed=[plants.Axis("turn", 0, 2, whole=True)],
        actions=3,
        disturbance=lambda rng, count: rng.standard_normal(count),
        max_steps=9,
        terminates=False,
    )


def test_paired_rollouts_cancel_common_noise(plant):
    result = qcontrol.train(plant, PairedRollouts(horizon=4, min_samples=5), episodes=300)
    assert [result.policy([turn]) for turn in range(3)] == [0, 1, 2]
    assert result.q == pytest.approx(-0.1 * np.abs(np.subtract.outer(range(3), range(3))))


def test_paired_rollouts_match_across_worker_counts_and_resume(plant):
    def train_rollouts(workers, episodes):
        return qcontrol.train(plant, PairedRollouts(horizon=4, workers=workers), episodes=episodes)

    uninterrupted, resumed = (
        train_rollouts(1, 256),
        qcontrol.resume(train_rollouts(3, 128), episodes=128),
    )
    assert (uninterrupted.q == resumed.q).all()
    assert (uninterrupted.visits == resumed.visits).all()


def test_paired_rollouts_keep_initial_action_below_min_samples(plant):
    result = qcontrol.train(
        plant, PairedRollouts(horizon=4, min_samples=10**6, initial=2), episodes=50
    )
    assert [result.policy([turn]) for turn in range(3)] == [2, 2, 2]


def test_paired_rollouts_report_state_without_allowed_action(plant):
    def is_action_allowed(parameters, state, action):
        return state[1] < 600

    def step_counter(parameters, state, action, disturbance):
        state[1] += 1
        return 0.0, False

    blocked_plant = plants.Plant(
        step_counter,
        start=[0, 0],
        observed=plant.observed,
        actions=2,
        allowed=is_action_allowed,
        max_steps=700,
    )
    with pytest.raises(InputError, match="allowed no action"):
        qcontrol.train(blocked_plant, PairedRollouts(), episodes=1)


def test_paired_rollouts_reject_mismatched_initial_actions(plant):
    with pytest.raises(InputError, match="3 states and 3 actions"):
        qcontrol.train(plant, PairedRollouts(initial=np.zeros(2, int)))
    with pytest.raises(InputError, match=r"in \[0, 2\]; got 3"):
        qcontrol.train(plant, PairedRollouts(initial=3))
