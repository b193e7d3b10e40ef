import itertools

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from plants import CliffWalk, GridWorld, InputError, Outcomes
from qcontrol import evaluate, solve


def test_solve_finds_known_optimal_returns():
    solution = solve(GridWorld())
    assert solution.value == pytest.approx(3)
    assert evaluate(GridWorld(), solution.q, episodes=1).lengths == 8
    assert solve(CliffWalk()).value == pytest.approx(-13)
    assert solve(CliffWalk(goal_reward=10, fall_ends_episode=True)).value == pytest.approx(-2)


def test_cliff_walk_matches_gymnasium_transitions():
    cliff, transitions = CliffWalk(), gymnasium.make("CliffWalking-v1").unwrapped.P
    for cell, action in itertools.product(range(37), range(4)):
        state = np.array([cell], dtype=float)
        reward, done_flags = cliff.step(cliff.parameters, state, action, np.zeros(1))
        assert [(1, state[0], reward, done_flags)] == transitions[cell][action]


def test_cliff_walk_terminates_on_fall():
    evaluation = evaluate(CliffWalk(fall_ends_episode=True), np.ones(48), episodes=1)
    assert (evaluation.mean, evaluation.terminated) == (-100, True)


@given(st.integers(1, 7), st.integers(2, 7), st.integers(0, 99))
def test_maze_is_reproducible_spanning_tree(rows, columns, seed):
    maze = GridWorld.maze(rows, columns, seed=seed)
    assert sum(cell != "#" for cell in "".join(maze.rows)) == 2 * rows * columns - 1
    assert solve(maze, 0.999).value > -100
    assert maze.rows == GridWorld.maze(rows, columns, seed=seed).rows


@pytest.mark.parametrize(
    ("text", "message"), [("", "no start"), ("S.\n.", "Row 2"), ("S.X", "'X'"), ("..G", "no start")]
)
def test_grid_world_rejects_invalid_map(text, message):
    with pytest.raises(InputError, match=message):
        GridWorld(text)


@given(st.lists(st.integers(0, 5), min_size=2, max_size=40).filter(any))
def test_outcomes_sampling_matches_numpy_choice(weights):
    probabilities = np.array(weights) / sum(weights)
    samples = Outcomes(range(len(probabilities)), probabilities)(np.random.default_rng(0), 500)
    assert np.array_equal(
        samples[:, 0], np.random.default_rng(0).choice(len(probabilities), 500, p=probabilities)
    )


def test_solve_handles_large_maps():
    open_grid = GridWorld(["S" + "." * 119, *["." * 120] * 98, "." * 119 + "G"])
    assert solve(open_grid).value == 10 - (119 + 99 - 1)
    solution = solve(GridWorld.maze(50, 50, slip=0.2))
    assert solution.evaluate(solution.actions) == pytest.approx(solution.value)
