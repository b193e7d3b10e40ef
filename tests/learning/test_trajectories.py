"""Batched simulation must give the results of the scalar step."""

import numpy as np
import pytest

import plants
import qcontrol
from qcontrol.discretizer.lookup import locate_state
from qcontrol.learning.simulation import trajectories

# One axis is scanned in lanes and the other is searched.
GRID = qcontrol.Discretizer([np.sinh(np.linspace(-1, 1, 8)), np.linspace(-1, 1, 61)])


def step_cart(parameters, state, action, disturbance):
    state[1] += 0.2 * (action - 1 - state[0] + disturbance[0])
    state[0] += 0.2 * state[1] + (np.nan if disturbance[0] > parameters[0] else 0.0)
    return -abs(state[1]), state[0] > 1.5


def is_allowed(parameters, state, action):
    return action == 1 or state[1] * (action - 1) < 0.5


def create_cart(step=step_cart, nan_threshold=np.inf, **options):
    defaults = {
        "start": lambda rng, count: rng.uniform(-1, 1, (count, 2)),
        "disturbance": lambda rng, count: rng.standard_normal(count),
        "observed": [plants.Axis("x", -1, 1), plants.Axis("v", -1, 1)],
        "parameters": [nan_threshold],
    }
    return plants.Plant(step, actions=3, max_steps=50, **defaults | options)


@pytest.fixture(scope="module")
def step():
    return create_cart().step


def run_scalar_and_batched(monkeypatch, run):
    scalar_result = run()
    monkeypatch.setattr(trajectories, "MIN_STEPS_TO_COMPILE", 0)
    return scalar_result, run()


@pytest.mark.parametrize(("hold", "allowed"), [(False, None), (True, None), (False, is_allowed)])
def test_rollouts_are_identical_in_lanes(monkeypatch, step, hold, allowed):
    plant = create_cart(step, allowed=allowed)
    agent = qcontrol.PairedRollouts(horizon=9, discount=0.9, hold=hold, min_samples=5)
    scalar, batched = run_scalar_and_batched(
        monkeypatch, lambda: qcontrol.train(plant, agent, grid=GRID, episodes=200)
    )
    assert scalar.q.any()
    np.testing.assert_array_equal(batched.q, scalar.q)


@pytest.mark.parametrize(
    "options",
    [{}, {"disturbance": plants.Outcomes([-1, 0.5, 2])}, {"disturbance": None, "start": [0, 1]}],
)
def test_evaluate_is_identical_in_lanes(monkeypatch, step, options):
    plant, policy = (
        create_cart(step, **options),
        np.random.default_rng(0).integers(3, size=GRID.size),
    )
    scalar, batched = run_scalar_and_batched(
        monkeypatch, lambda: qcontrol.evaluate(plant, policy, grid=GRID, episodes=9000, seed=3)
    )
    for name in ("returns", "lengths", "terminated"):
        np.testing.assert_array_equal(getattr(batched, name), getattr(scalar, name))


def test_evaluate_reports_same_fault_in_lanes(monkeypatch, step):
    def get_message():
        with pytest.raises(plants.InputError, match="NaN") as error:
            qcontrol.evaluate(create_cart(step, 3.5), np.ones(GRID.size), grid=GRID, episodes=900)
        return str(error.value)

    assert len(set(run_scalar_and_batched(monkeypatch, get_message))) == 1


def test_simulate_trajectories_matches_python_loop(step):
    plant, rng = create_cart(step), np.random.default_rng(1)
    policy, disturbances = rng.integers(3, size=GRID.size), rng.standard_normal((90, 1))
    states, first_actions = plant.draw_starts(rng, 40), rng.integers(-1, 3, (40, 2))
    start_rows = rng.integers(50, size=40)
    hold_indices = [locate_state(GRID.layout, state) for state in states]
    schedules = np.column_stack([start_rows, start_rows + rng.integers(1, 40, 40), hold_indices])
    result = trajectories.simulate_trajectories(
        *(plant, None, GRID.layout, policy, 1.0),
        initial_states=states,
        schedules=schedules,
        first_actions=first_actions,
        disturbances=disturbances,
    )
    for (start, column), action in np.ndenumerate(first_actions):
        state, total, (start_row, end_row, hold_index) = states[start].copy(), 0.0, schedules[start]
        for disturbance in disturbances[start_row:end_row] if action >= 0 else ():
            reward, is_done = step(plant.parameters, state, action, disturbance)
            total += reward
            if is_done:
                break
            if (state_index := locate_state(GRID.layout, state)) != hold_index:
                action, hold_index = policy[state_index], -1
        assert result.returns[start, column] == total
