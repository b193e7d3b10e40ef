"""Single updates with known results, then every agent and option against the exact solver."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import plants
from plants import TERMINATED, TRUNCATED, Axis, Plant
from qcontrol import (
    Discretizer,
    ExpectedSarsa,
    InputError,
    Linear,
    QLearning,
    Replay,
    Sarsa,
    VisitCount,
    solve,
    train,
    train_many,
)

AGENT_CLASSES = QLearning, Sarsa, ExpectedSarsa
OPTIONS = {"double": True, "n_step": 4, "replay": True, "target_every": 50, "planning": 3}
COMBINATIONS = [
    dict(subset) for count in range(6) for subset in itertools.combinations(OPTIONS.items(), count)
]


def step_script(script, state, action, disturbance):
    offset = 4 * int(state[0])
    state[0] = script[offset]
    return script[offset + 1], int(script[offset + 2])


def is_action_allowed(script, state, action):
    return action != script[4 * int(state[0]) + 3]


COMPILED_PLANT = Plant(step_script, start=[0], observed=[], actions=1, allowed=is_action_allowed)


def create_scripted_plant(*rows, actions=1, masked_actions=None, **options):
    """Create a plant from each state's next state, reward and done flags, for any action."""
    script = [(*row, (masked_actions or {}).get(state, -1)) for state, row in enumerate(rows)]
    return Plant(
        COMPILED_PLANT.step,
        start=[0],
        observed=[Axis("state", 0, len(rows) - 1, whole=True)],
        actions=actions,
        parameters=script,
        allowed=COMPILED_PLANT.allowed if masked_actions else None,
        **options,
    )


@pytest.mark.parametrize("agent_class", AGENT_CLASSES)
@pytest.mark.parametrize("options", [{}, OPTIONS])
def test_train_bootstraps_on_truncation_but_not_termination(agent_class, options):
    agent = agent_class(learning_rate=0.5, discount=0.9, **options)
    assert train(
        create_scripted_plant((0, 1, 0), max_steps=5), agent, steps=20_000
    ).q == pytest.approx(10)
    assert train(
        create_scripted_plant((0, 1, TERMINATED | TRUNCATED)), agent, steps=500
    ).q == pytest.approx(1)


@pytest.mark.parametrize("options", [{}, {"n_step": 2}])
def test_train_breaks_only_exact_ties_at_random(options):
    plant, agent = (
        create_scripted_plant((0, 0, 1), actions=3),
        QLearning(learning_rate=0, epsilon=0, **options),
    )
    result = train(plant, agent, steps=30_000)
    assert result.visits[0] == pytest.approx([10_000] * 3, rel=0.03)
    assert result.policy(0) == 0
    near_tie = train(plant, agent, steps=100, start_from=[[-100000.5, -100000, -100000.5]])
    assert near_tie.visits[0].tolist() == [0, 100, 0]


@pytest.mark.parametrize("agent_class", AGENT_CLASSES)
def test_n_step_return_stops_at_episode_end(agent_class):
    chain = create_scripted_plant((1, 0, 0), (2, 0, 0), (2, 1, TERMINATED))
    result = train(chain, agent_class(learning_rate=1, discount=0.9, n_step=5), episodes=1)
    assert result.q[:, 0] == pytest.approx([0.81, 0.9, 1])

    truncated_chain = create_scripted_plant((1, 1, 0), (2, 1, TRUNCATED), (2, 77, 0))
    for replay in (None, Replay(capacity=5, batch=3, warm_up=0)):
        agent = agent_class(learning_rate=1, discount=0.5, n_step=3, replay=replay)
        result = train(truncated_chain, agent, episodes=9, start_from=[[-3], [-5], [10]])
        assert result.q[:, 0].tolist() == [4, 6, 10]


def test_n_step_return_corrects_off_policy_action_per_algorithm():
    plant = create_scripted_plant((1, 0, 0), (1, 100, TERMINATED), actions=2)

    def collect_first_targets(agent_class):
        agent = agent_class(learning_rate=1, discount=1, epsilon=1, n_step=2)
        table = [[0, 0], [1, 7]]
        runs = [train(plant, agent, episodes=1, seed=seed, start_from=table) for seed in range(12)]
        return {int(run.visits[1].argmax()): run.q[0].max() for run in runs}

    assert collect_first_targets(QLearning) == {0: 7, 1: 100}
    assert collect_first_targets(Sarsa) == {0: 100, 1: 100}
    assert collect_first_targets(ExpectedSarsa) == {0: (100 + 7) / 2, 1: (100 + 1) / 2}


def test_double_q_selects_and_evaluates_with_different_tables():
    plant = create_scripted_plant((1, 0, 0), (1, 0, TERMINATED), actions=2)
    agent = QLearning(learning_rate=1, discount=1, epsilon=0, double=True)
    outcomes = set()
    for seed in range(8):
        learner = agent.create_learner(plant, Discretizer.over(plant.observed), seed)
        learner.values[:] = [[9, 0], [1, 2]], [[8, 0], [7, 3]]
        learner.update_counts[:] = 1
        learner.run_chunk(1, 1)
        outcomes.add(tuple(learner.values[:, 0, 0]))
    assert outcomes == {(3, 8), (9, 1)}


def test_target_table_lags_by_update_interval():
    agent = QLearning(learning_rate=1, discount=0.5, target_every=10)
    values = [
        train(create_scripted_plant((0, 1, 0)), agent, steps=steps).q.item()
        for steps in (10, 11, 20, 21)
    ]
    assert values == [1, 1.5, 1.5, 1.75]


def test_replay_applies_batch_after_warm_up():
    agent = QLearning(learning_rate=0.5, replay=Replay(batch=2, warm_up=3))
    values = [
        train(create_scripted_plant((0, 1, 1)), agent, steps=steps).q.item() for steps in (2, 3)
    ]
    assert values == [1 - 0.5**2, 1 - 0.5**5]


def test_train_excludes_masked_action_from_policy_and_bootstrap():
    plant = create_scripted_plant((1, -1, 0), (1, -5, TERMINATED), actions=3, masked_actions={1: 0})
    agent = QLearning(learning_rate=1, discount=1, epsilon=0)
    one_step = train(plant, agent, steps=1, start_from=[[0, -9, -9], [0, -5, -7]])
    assert one_step.q[0, 0] == -6
    result = train(plant, QLearning(epsilon=1), steps=500)
    assert (result.visits[1, 0], result.q[1, 0], result.policy(1)) == (0, -np.inf, 1)
    with pytest.raises(InputError, match="allows no action"):
        train(create_scripted_plant((1, 0, 0), (1, 0, 0), masked_actions={1: 0}))


def test_policy_ignores_unvisited_actions():
    result = train(create_scripted_plant((0, -1, TERMINATED), actions=5), steps=1)
    assert result.policy(0) == result.visits[0].argmax() != result.q[0].argmax()


def test_train_explores_with_optimistic_initial_value():
    agent = QLearning(epsilon=0, learning_rate=1, initial_value=20)
    assert train(plants.GridWorld(), agent, steps=5000).evaluate().mean == 3


def test_train_rejects_discount_one_for_continuing_task():
    for plant in (plants.GridWorld("S."), create_scripted_plant((0, 1, 0), max_steps=5)):
        with pytest.raises(InputError, match="never terminates"):
            train(plant, QLearning(discount=1))
        with pytest.raises(InputError, match="never terminates"):
            train(plant.to_gymnasium(), QLearning(discount=1))
    assert train(plants.CliffWalk().to_gymnasium(), QLearning(discount=1), steps=9).steps == 9


@pytest.mark.parametrize("agent_class", AGENT_CLASSES)
def test_train_solves_grid_world_with_all_option_combinations(agent_class):
    grid = plants.GridWorld()
    solution = solve(grid, 0.99)
    for options in COMBINATIONS:
        result = train(grid, agent_class(**options), steps=50_000)
        assert solution.evaluate(result.greedy) == pytest.approx(solution.value), options


def test_q_learning_solves_cliff_with_all_option_combinations():
    cliff = plants.CliffWalk()
    for options in COMBINATIONS:
        agent = QLearning(epsilon=Linear(1, 0.05, steps=150_000), **options)
        assert train(cliff, agent, steps=200_000).evaluate(episodes=1).mean == -13, options


@pytest.mark.parametrize("n_step", [1, 5])
def test_double_q_finds_optimal_cliff_path_despite_early_penalties(n_step):
    agent = QLearning(learning_rate=0.1, discount=0.95, epsilon=0.1, double=True, n_step=n_step)
    runs = train_many(plants.CliffWalk(), agent, seeds=8, steps=300_000, workers=1)
    assert [run.evaluate(episodes=1).mean for run in runs] == [-13] * 8


@pytest.mark.parametrize("agent_class", [Sarsa, ExpectedSarsa])
def test_on_policy_agents_learn_safe_cliff_path(agent_class):
    on_policy, off_policy = (
        train(plants.CliffWalk(), algorithm(epsilon=0.1), steps=300_000)
        for algorithm in (agent_class, QLearning)
    )
    assert on_policy.evaluate(episodes=1).mean in (-15, -17)
    assert off_policy.evaluate(episodes=1).mean == -13
    assert on_policy.curve.returns[-200:].mean() > off_policy.curve.returns[-200:].mean() + 15


def test_double_q_removes_maximization_bias():
    def measure_suboptimal_fraction(double):
        agent = QLearning(learning_rate=0.1, discount=1, epsilon=0.1, double=double)
        runs = train_many(plants.MaximisationBias(), agent, seeds=60, episodes=300, workers=1)
        return np.mean([run.visits[0, 1] for run in runs]) / 300

    assert (
        measure_suboptimal_fraction(double=True)
        < 0.2
        < 0.3
        < measure_suboptimal_fraction(double=False)
    )


def test_dyna_q_learns_stochastic_values_in_fewer_steps():
    lake = plants.GridWorld("S.H\n..G", slip=0.4, fall_reward=-10)
    exact = solve(lake, 0.9).q
    result = train(lake, QLearning(discount=0.9, epsilon=1, planning=5), steps=200_000)
    assert result.q == pytest.approx(exact, abs=0.3)
    maze = plants.GridWorld.maze(6, 6)
    dyna, model_free = (train(maze, QLearning(planning=count), steps=12_000) for count in (50, 0))
    assert (
        dyna.evaluate(episodes=1).mean == solve(maze).value > model_free.evaluate(episodes=1).mean
    )


@given(st.sampled_from(AGENT_CLASSES), st.integers(0, 10**6), st.sampled_from([0.5, VisitCount(5)]))
def test_basic_loop_matches_general_loop(agent_class, seed, learning_rate):
    plant = plants.GridWorld(slip=0.3, max_steps=20)
    basic_agent = agent_class(learning_rate=learning_rate, epsilon=0.2)
    general_agent = agent_class(
        learning_rate=learning_rate, epsilon=0.2, replay=Replay(1, warm_up=10**9)
    )
    results = [train(plant, agent, steps=3000, seed=seed) for agent in (basic_agent, general_agent)]
    assert np.array_equal(results[0].q, results[1].q)
    assert np.array_equal(results[0].visits, results[1].visits)


@pytest.mark.parametrize("options", [{}, {"replay": True}, {"n_step": 3, "planning": 2}])
def test_greedy_cache_matches_table_when_mask_varies_within_bucket(options):
    plant = plants.Inventory("poisson:5", lead_time=2, holding=1, shortage=9)
    grid = Discretizer.uniform([-0.5] * 3, [0.5, 20.5, 8.5], [1, 4, 3])
    learner = QLearning(**options).create_learner(plant, grid, seed=0)
    for steps in range(1, 300):
        learner.run_chunk(steps, steps)
        expected = np.where(learner.action_mask, learner.values[0], -np.inf).max(axis=1)
        assert np.array_equal(learner.greedy_cache["value"], expected)
