"""Training of the gain table and its grid, with checkpoint selection on validation episodes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from plants.arrays import Floats, Ints
from plants.processes.linear import LinearProcess
from qcontrol.discretizer.grid import Discretizer
from qcontrol.learning.learners.agents import QLearning
from qcontrol.learning.learners.base import Agent, Learner
from qcontrol.learning.learners.rollouts import PairedRollouts
from qcontrol.learning.refinement import iterate_refinements
from qcontrol.pid import law
from qcontrol.pid.gain_table import NO_TABLE, GainTable
from qcontrol.pid.gains import Gains
from qcontrol.pid.tuning import stability_check
from qcontrol.pid.tuning.gain_task import GainTask
from qcontrol.pid.tuning.scenario import NOMINAL_CORNER, OVERSHOOT_TOLERANCE, Scenario
from qcontrol.reporting.progress import open_progress_bar

MIN_SAMPLES = 30  # a state with fewer samples keeps the fixed gains
_CHECKPOINT_COUNT = 16
# Both are below the final test's limit of 1.25, because a few rare episodes dominate the ratio.
_TARGET_STRESS_RATIO, _MAX_VALIDATION_STRESS_RATIO = 1.08, 1.15


@dataclass(frozen=True)
class TrainingCheckpoint:
    """An intermediate table, with its nominal and worst stress cost relative to the fixed PID."""

    step_count: int
    table: GainTable
    cost_ratio: float
    stress_ratio: float


@dataclass(frozen=True)
class GainTrainingResult:
    """The checkpoints of a training run, and the selected one."""

    checkpoints: list[TrainingCheckpoint]
    selected: TrainingCheckpoint


def get_default_step_budget(scenario: Scenario) -> int:
    """Return a number of plant steps that takes about the same time on any process."""
    if isinstance(scenario.process, LinearProcess):
        return round(3.2e8 / (1 + len(scenario.process.a) ** 2 / 60))
    return 300_000_000


def create_rollout_agent(
    task: GainTask, initial_actions: Ints | None, workers: int | None
) -> PairedRollouts:
    """Return the paired-rollout agent, starting from `initial_actions` or the fixed gains."""
    return PairedRollouts(
        horizon=task.horizon,
        hold=True,
        min_samples=MIN_SAMPLES,
        initial=task.identity_action if initial_actions is None else initial_actions,
        neighbours=task.neighbours,
        workers=workers,
    )


def learn_table(
    task: GainTask,
    rng: np.random.Generator,
    step_budget: int,
    *,
    initial_actions: Ints | None = None,
    workers: int | None = None,
    progress: bool = False,
) -> GainTrainingResult:
    """Train a gain table, and select the best checkpoint.

    Each checkpoint is scored on validation episodes. The probability of a stress episode in
    training is then adjusted, to hold the worst stress ratio near its target.

    Parameters
    ----------
    task : GainTask
    rng : numpy.random.Generator
    step_budget : int
        The number of plant steps.
    initial_actions : ndarray of int, optional
        The initial action in each state.
    workers : int, optional
    progress : bool
    """
    scenario = task.scenario
    validate_table = _build_validator(task, rng, scenario.count_episodes(250_000, 12, 384))
    agent: Agent = create_rollout_agent(task, initial_actions, workers)
    if task.is_stepwise:
        agent = QLearning(discount=1 - 1 / task.horizon)
    learner = agent.create_learner(task, task.grid, int(rng.integers(2**32)))
    checkpoints: list[TrainingCheckpoint] = []
    schedule = np.linspace(0, step_budget, _CHECKPOINT_COUNT + 1, dtype=np.int64)[1:].tolist()
    with open_progress_bar("Learning the gain table", show=progress) as report_progress:
        for target_steps in schedule:
            if learner.steps >= target_steps and checkpoints:
                continue
            while learner.steps < max(target_steps, 1):
                learner.run_chunk(max(target_steps, 1), 2**62)
                report_progress(learner.steps / step_budget)
            learner.sync_q_table()
            has_enough_samples = learner.visits.max(axis=1) >= MIN_SAMPLES
            table = task.build_table(
                np.where(has_enough_samples, learner.get_greedy_actions(), task.identity_action)
            )
            checkpoints.append(TrainingCheckpoint(learner.steps, table, *validate_table(table)))
            factor = np.clip((checkpoints[-1].stress_ratio / _TARGET_STRESS_RATIO) ** 3, 0.8, 1.6)
            task.stress_probability = float(np.clip(task.stress_probability * factor, 0.08, 0.8))
    selected = _select_checkpoint(checkpoints, scenario, task.gains, rng)
    return GainTrainingResult(checkpoints, selected)


def learn_grid(
    task: GainTask, rng: np.random.Generator, step_budget: int, workers: int | None
) -> tuple[Discretizer, Ints]:
    """Select a subset of the task's bucket edges. Return that grid and its learned actions."""
    validate_table = _build_validator(task, rng, task.scenario.count_episodes(150_000, 12, 256))

    def compute_cost(learner: Learner) -> float:
        cost_ratio, stress_ratio = validate_table(
            task.build_table(learner.get_greedy_actions(), learner.grid)
        )
        return cost_ratio + max(stress_ratio - _MAX_VALIDATION_STRESS_RATIO, 0)

    # Errors beyond the training range stay in separate buckets, which keep the fixed gains.
    coarsest_edges = [
        edges[[0, 1, -2, -1] if axis == law.ERROR else [0, -1]]
        for axis, edges in enumerate(task.grid.edges)
    ]
    coarsest_grid = Discretizer(coarsest_edges, task.grid.names)
    agent, seed = create_rollout_agent(task, None, workers), int(rng.integers(2**32))
    *_, final = iterate_refinements(
        task, agent, task.grid, compute_cost, step_budget, seed, coarsest_grid
    )
    return final.learner.grid, final.learner.get_greedy_actions()


def _build_validator(
    task: GainTask, rng: np.random.Generator, episode_count: int
) -> Callable[[GainTable], tuple[float, float]]:
    """Return a function from a table to its nominal and worst stress cost over the fixed PID's."""
    scenario = task.scenario
    episode_sets = [
        scenario.sample_episodes(rng, episode_count, corner)
        for corner in (NOMINAL_CORNER, *scenario.stress_corners)
    ]

    def compute_costs(table: GainTable) -> Floats:
        return np.array(
            [
                scenario.score_episodes(episodes, task.gains, table).cost.mean()
                for episodes in episode_sets
            ]
        )

    fixed_costs = compute_costs(NO_TABLE)

    def validate_table(table: GainTable) -> tuple[float, float]:
        nominal_ratio, *stress_ratios = (compute_costs(table) / fixed_costs).tolist()
        return nominal_ratio, max(stress_ratios)

    return validate_table


def _select_checkpoint(
    checkpoints: list[TrainingCheckpoint],
    scenario: Scenario,
    gains: Gains,
    rng: np.random.Generator,
) -> TrainingCheckpoint:
    """Return the lowest-cost checkpoint that passes the stress, overshoot and limit-cycle tests."""
    states = stability_check.sample_limit_cycle_states(scenario, rng)

    def count_limit_cycles(table: GainTable) -> int:
        return len(stability_check.find_limit_cycles(scenario, states, gains, table))

    fixed_cycle_count = count_limit_cycles(NO_TABLE)
    max_overshoot = scenario.overshoot_limit + OVERSHOOT_TOLERANCE
    robust_checkpoints = [
        checkpoint
        for checkpoint in checkpoints
        if checkpoint.stress_ratio <= _MAX_VALIDATION_STRESS_RATIO
    ]
    for checkpoint in sorted(robust_checkpoints, key=lambda checkpoint: checkpoint.cost_ratio):
        if scenario.measure_overshoot(gains, checkpoint.table) > max_overshoot:
            continue
        if count_limit_cycles(checkpoint.table) <= fixed_cycle_count:
            return checkpoint
    return min(
        checkpoints,
        key=lambda checkpoint: (
            max(checkpoint.stress_ratio, _MAX_VALIDATION_STRESS_RATIO),
            checkpoint.cost_ratio,
        ),
    )
