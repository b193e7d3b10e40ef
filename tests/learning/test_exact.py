import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from plants import CliffWalk
from plants.base import Axis, Outcomes, Plant
from plants.user_code import compile_user_function
from qcontrol import Discretizer, InputError, PairedSweeps, solve
from qcontrol.learning.dynamic_programming.solver import evaluate_policy
from qcontrol.learning.learners.base import Learner

TERMINAL = -1


@compile_user_function
def look_up_transition(parameters, state, action, disturbance):
    offset = 2 + 2 * int((state[0] * parameters[0] + action) * parameters[1] + disturbance[0])
    state[0] = parameters[offset]
    return parameters[offset + 1], int(parameters[offset] == TERMINAL)


def create_tabular_plant(next_states, rewards, probabilities=None):
    """Create a plant from arrays of shape (states, actions, outcomes)."""
    next_states = np.asarray(next_states, dtype=float)
    states, actions, outcomes = next_states.shape
    table = np.stack([next_states, np.broadcast_to(rewards, next_states.shape)], axis=-1)
    return Plant(
        look_up_transition,
        start=[0],
        observed=[Axis("state", 0, states - 1, whole=True)],
        actions=actions,
        parameters=[actions, outcomes, *table.ravel()],
        disturbance=Outcomes(np.arange(outcomes), probabilities),
        terminates=bool((next_states == TERMINAL).any()),
    )


def create_random_plant(seed, can_terminate):
    rng = np.random.default_rng(seed)
    next_states = rng.integers(0, 4, (4, 2, 3))
    next_states[..., 0] = TERMINAL if can_terminate else 0
    return create_tabular_plant(next_states, rng.normal(size=next_states.shape), [0.2, 0.3, 0.5])


def train_sweeps(plant, agent: PairedSweeps, sweep_count, chunk_count=1) -> Learner:
    learner = agent.create_learner(plant, Discretizer.over(plant.observed), 0)
    for end_episode in np.linspace(0, sweep_count, chunk_count + 1)[1:].astype(int):
        while learner.episodes < end_episode:
            learner.run_chunk(2**62, end_episode)
    return learner


def test_solve_sums_geometric_series_for_one_state():
    plant = create_tabular_plant([[[0]]], 1.0)
    assert solve(plant, 0.9).value == pytest.approx(10)
    assert evaluate_policy(plant, [0], 0.9) == pytest.approx(10)
    assert train_sweeps(plant, PairedSweeps(0.9), 2000).q[0, 0] == pytest.approx(10, rel=1e-3)


def test_solve_finds_average_reward_of_periodic_chain():
    solution = solve(create_tabular_plant([[[1], [0]], [[0], [0]]], [[[0], [1]], [[4], [3]]]))
    assert solution.is_average_reward
    assert solution.value == pytest.approx(2)
    assert solution.policy(0) == 0
    assert solution.evaluate([1, 0]) == pytest.approx(1)


def test_evaluate_policy_averages_gains_of_recurrent_classes():
    plant = create_tabular_plant(
        [[[1, 2]], [[1, 1]], [[2, 2]]], [[[0]], [[4]], [[8]]], [0.25, 0.75]
    )
    assert evaluate_policy(plant, [0, 0, 0]) == pytest.approx(7)


def test_solve_returns_minus_infinity_for_divergent_states():
    solution = solve(create_tabular_plant([[[1], [2]], [[1], [1]], [[0], [TERMINAL]]], -1.0))
    assert solution.values.tolist() == [-2, -np.inf, -1]
    assert solution.evaluate([1, 0, 0]) == -np.inf


def test_solve_prefers_zero_reward_cycle_to_costly_termination():
    assert solve(create_tabular_plant([[[TERMINAL], [0]]], [[[-1], [0]]])).value == 0


def test_solve_prefers_goal_to_tied_zero_reward_cycle():
    solution = solve(
        create_tabular_plant([[[0], [1]], [[1], [TERMINAL]]], [[[0], [0]], [[0], [1]]])
    )
    assert solution.evaluate(solution.actions) == solution.value == 1
    assert solution.evaluate([0, 0]) == 0


@given(st.integers(0, 1000), st.booleans(), st.sampled_from([0.0, 0.5, 0.999, 1.0]))
def test_solve_matches_best_enumerated_policy(seed, can_terminate, discount):
    solution = solve(create_random_plant(seed, can_terminate), discount)
    best_value = max(map(solution.evaluate, itertools.product(range(2), repeat=4)))
    assert solution.value == pytest.approx(best_value, abs=1e-6)
    assert solution.evaluate(solution.actions) == pytest.approx(best_value, abs=1e-6)


@given(st.integers(0, 1000), st.booleans(), st.sampled_from([0.9, 1.0]))
def test_paired_sweeps_converge_to_optimum(seed, can_terminate, discount):
    plant = create_random_plant(seed, can_terminate)
    solution = solve(plant, discount)
    learner = train_sweeps(plant, PairedSweeps(discount), 20_000)
    assert solution.evaluate(learner.get_greedy_actions()) == pytest.approx(
        solution.value, abs=0.02
    )
    if not solution.is_average_reward:
        np.testing.assert_allclose(learner.q, solution.q, atol=0.25)


def test_paired_sweeps_solve_undiscounted_cliff():
    solution = solve(CliffWalk())
    assert solution.value == -13
    assert (
        solution.evaluate(train_sweeps(CliffWalk(), PairedSweeps(), 30).get_greedy_actions()) == -13
    )


@pytest.mark.parametrize("stratified", [True, False])
def test_paired_sweeps_ignore_chunk_boundaries(stratified):
    plant, agent = create_random_plant(1, False), PairedSweeps(stratified=stratified)
    np.testing.assert_array_equal(
        train_sweeps(plant, agent, 101).q, train_sweeps(plant, agent, 101, 7).q
    )


@pytest.mark.parametrize(
    ("next_states", "rewards", "message"),
    [([[[5]]], 0.0, "out of range"), ([[[0]]], np.nan, "must be finite; got nan")],
)
def test_solve_reports_invalid_step(next_states, rewards, message):
    with pytest.raises(InputError, match=message):
        solve(create_tabular_plant(next_states, rewards))
