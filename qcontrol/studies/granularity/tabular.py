"""Train and measure one table of a granularity study."""

import math
import time
from collections.abc import Iterator

import numpy as np

from plants.arrays import Floats
from plants.base import Plant
from qcontrol.learning.learners.base import Learner
from qcontrol.learning.learners.rollouts import RolloutLearner
from qcontrol.learning.refinement import (
    SELECTION_SEED_OFFSET,
    TrainingStage,
    get_state_visits,
    iterate_refinements,
    train_until,
)
from qcontrol.studies.granularity.runs import (
    AUTOMATIC,
    Job,
    Measurement,
    Run,
    find_convergence_step,
)
from qcontrol.studies.tasks.base import Task

_CHECKPOINT_FRACTIONS = (1 / 64, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4)  # of the budget
_MAX_POLICY_MAP_CELLS = 100_000


def train_table(job: Job) -> Run:
    """Train one setting with one seed. Smaller budgets are checkpoints of the largest."""
    start_time, task = time.perf_counter(), job.task_spec.get_task()
    plant = task.get_plant(job.setting.actions)
    measurements: list[Measurement] = []
    curve: list[tuple[int, float]] = []
    training_seconds, resume_time = 0.0, time.perf_counter()
    for checkpoint in _generate_checkpoints(task, plant, job):
        training_seconds += time.perf_counter() - resume_time
        learner = checkpoint.learner
        costs = task.evaluate_learner(learner, job.episodes, job.first_seed)
        curve.append((checkpoint.steps, float(costs.mean())))
        measurements += [
            Measurement(
                budget,
                int(checkpoint.steps),
                training_seconds,
                costs.tolist(),
                entry_count=learner.q.size,
                convergence_step=find_convergence_step(curve),
                state_count=learner.grid.size,
                coverage=float((get_state_visits(learner) > 0).mean()),
                clipped_fraction=_compute_clipped_fraction(learner),
            )
            for budget in job.budgets[len(measurements) :]
            if budget <= checkpoint.steps
        ]
        if len(measurements) == len(job.budgets):
            break
        resume_time = time.perf_counter()
    is_first_seed, best_grid_cost = job.seed == job.first_seed, None
    if is_first_seed or job.setting.bins == AUTOMATIC:  # other seeds share the first seed's grid
        best_grid_cost = task.search_best_cost(plant, learner.grid, learner.get_greedy_actions())
    policy_map = _build_policy_map(task, learner) if is_first_seed else None
    seconds = time.perf_counter() - start_time
    return Run(measurements, seconds, learner.grid.to_saved(), best_grid_cost, policy_map)


def _generate_checkpoints(task: Task, plant: Plant, job: Job) -> Iterator[TrainingStage]:
    setting, agent, budget = job.setting, task.get_agent(plant), job.budgets[-1]
    bins = setting.get_bins_per_axis(len(task.swept_axes))
    grid = task.build_grid(bins, setting.spacing, setting.clip)
    if setting.bins == AUTOMATIC:

        def compute_selection_cost(learner: Learner) -> float:
            seed = job.first_seed + SELECTION_SEED_OFFSET
            return float(task.evaluate_learner(learner, job.episodes, seed).mean())

        bounds = [grid.edges[axis][[0, -1]] for axis in task.find_swept_indices(grid)]
        initial_grid = task.complete_grid(bounds)
        yield from iterate_refinements(
            plant, agent, grid, compute_selection_cost, budget, job.seed, initial_grid
        )
        return
    learner = agent.create_learner(plant, grid, job.seed)
    checkpoint_steps = (math.ceil(fraction * budget) for fraction in _CHECKPOINT_FRACTIONS)
    for steps in sorted({*job.budgets, *checkpoint_steps}):
        if train_until(learner, steps):
            yield TrainingStage(learner, learner.steps)


def _compute_clipped_fraction(learner: Learner) -> float:
    """Return the fraction of out-of-range observations, on the axis where it is largest."""
    observation_count = learner.steps + learner.episodes
    if isinstance(learner, RolloutLearner):  # rollout branches are not counted
        observation_count = (
            learner.episodes * learner.episode_length
            if learner.agent.hold
            else int(learner.state_visits.sum())
        )
    return min(float(learner.clips.sum(axis=1).max() / max(observation_count, 1)), 1.0)


def _build_policy_map(task: Task, learner: Learner) -> list[list[float | None]] | None:
    """Return the action over the first two swept axes, with the others at their most visited."""
    axes = task.find_swept_indices(learner.grid)[:2]

    def reshape_to_map(values: Floats) -> Floats:
        reordered = np.moveaxis(values.reshape(learner.grid.shape), axes, range(len(axes)))
        return reordered.reshape(len(reordered), reordered.shape[1] if len(axes) > 1 else 1, -1)

    visits = reshape_to_map(get_state_visits(learner).astype(np.float64))
    if visits[..., 0].size > _MAX_POLICY_MAP_CELLS:
        return None
    actions = reshape_to_map(
        task.get_action_quantities(learner.plant)[learner.get_greedy_actions()]
    )
    modal_actions = np.take_along_axis(actions, visits.argmax(axis=2, keepdims=True), axis=2)
    return [
        [None if math.isnan(action) else action for action in row]
        for row in np.where(visits.any(axis=2), modal_actions[..., 0], np.nan).tolist()
    ]
