"""Train and measure one agent with one seed."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from plants.arrays import Floats, Ints
from plants.base import Plant
from plants.errors import InputError
from qcontrol.discretizer.grid import Discretizer
from qcontrol.learning.evaluation import evaluate
from qcontrol.learning.learners.agents import TDAgent
from qcontrol.learning.learners.base import Learner
from qcontrol.learning.learners.learning_curve import LearningCurve
from qcontrol.learning.refinement import copy_plant_for_evaluation
from qcontrol.learning.simulation.random_blocks import UNLIMITED
from qcontrol.studies.ablation.metrics import Run, is_below_target
from qcontrol.studies.tasks.plant import isolate_plant
from qcontrol.studies.tasks.registry import get_named_plant

_WINDOWS_PER_RUN = 30  # of the moving average
_MAX_MEAN_EPISODE_STEPS = 100_000


@dataclass(frozen=True)
class Job:
    """The input of one run. `checkpoints` and `sample_points` are in steps or in episodes."""

    plant_source: Any
    grid: Discretizer
    agent: TDAgent
    seed: int
    checkpoints: list[int]
    sample_points: list[int]
    is_step_based: bool
    evaluation_episodes: int
    evaluation_seed: int
    optimum: float | None


def resolve_plant(source: Any) -> Plant:
    """Return the plant that `source` names, or one that is safe to use in a single run."""
    return get_named_plant(source) if isinstance(source, str) else isolate_plant(source)


def run_job(job: Job) -> Run:
    """Train the agent of `job`, and evaluate its greedy policy at the checkpoints."""
    start_time, plant = time.perf_counter(), resolve_plant(job.plant_source)
    learner, training_seconds = job.agent.create_learner(plant, job.grid, job.seed), 0.0

    def generate_tables() -> Iterator[tuple[Floats, Ints]]:
        nonlocal training_seconds
        for checkpoint in job.checkpoints:
            resume_time = time.perf_counter()
            _train_until(learner, checkpoint, job)
            training_seconds += time.perf_counter() - resume_time
            yield learner.q.copy(), learner.get_greedy_actions()

    greedy_returns = _evaluate_tables(generate_tables(), copy_plant_for_evaluation(plant), job)
    curve = learner.get_curve()
    if not len(curve):
        raise InputError(
            f"`steps` must cover at least one episode of {plant.name}; got {learner.steps:,}."
        )
    times = curve.step if job.is_step_based else curve.episode
    window = max(int(curve.episode[-1]) // _WINDOWS_PER_RUN, 1)
    smoothed_returns = curve.moving_average("returns", window)
    return Run(
        smoothed_returns=np.interp(job.sample_points, times, smoothed_returns).tolist(),
        greedy_returns=greedy_returns,
        mean_return=float(curve.moving_average("returns", int(curve.episode[-1]))[-1]),
        final_return=float(curve.moving_average("returns", 3 * window)[-1]),
        settling_time=int(times[_find_settling_index(curve, smoothed_returns, window)]),
        steps=int(learner.steps),
        training_seconds=training_seconds,
        total_seconds=time.perf_counter() - start_time,
    )


def _evaluate_tables(tables: Iterator[tuple[Floats, Ints]], plant: Plant, job: Job) -> list[float]:
    """Return each table's greedy return; with a known optimum, from the last suboptimal one on."""

    def evaluate_table(q: Floats, policy: Ints) -> float:
        episodes, seed = job.evaluation_episodes, job.evaluation_seed
        return evaluate(plant, q, actions=policy, grid=job.grid, episodes=episodes, seed=seed).mean

    if job.optimum is None:
        return [evaluate_table(*table) for table in tables]
    returns: list[float] = []
    for table in reversed(list(tables)):
        returns.insert(0, evaluate_table(*table))
        if is_below_target(returns[0], job.optimum):
            break
    return returns


def _train_until(learner: Learner, checkpoint: int, job: Job) -> None:
    max_steps, max_episodes = (
        (checkpoint, UNLIMITED) if job.is_step_based else (UNLIMITED, checkpoint)
    )
    while learner.steps < max_steps and learner.episodes < max_episodes:
        learner.run_chunk(max_steps, max_episodes)
        step_limit = _MAX_MEAN_EPISODE_STEPS * (learner.episodes + 1000)
        if not job.is_step_based and learner.steps > step_limit:
            raise InputError(
                f"The episodes of {learner.plant.name} average over {_MAX_MEAN_EPISODE_STEPS:,} "
                f"steps under {job.agent}. Pass `steps`, or set the plant's max_steps."
            )
    learner.sync_q_table()


def _find_settling_index(curve: LearningCurve, smoothed_returns: Floats, window: int) -> int:
    """Return the first row whose moving average is within one standard error of the last tenth."""
    is_final = curve.episode > curve.episode[-1] - 3 * window
    final_returns = curve.returns[is_final]
    standard_deviation = math.sqrt(final_returns.var() + (curve.return_std[is_final] ** 2).mean())
    threshold = final_returns.mean() - standard_deviation / math.sqrt(window) - 1e-12
    is_settled = smoothed_returns >= threshold
    is_settled[: np.searchsorted(curve.episode, window)], is_settled[-1] = False, True
    return int(is_settled.argmax())
