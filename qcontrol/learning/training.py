"""Train any agent on any plant or Gymnasium environment."""

import copy
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from plants.arrays import Floats, Ints, require_floats
from plants.base import Plant
from plants.errors import InputError, require_integer
from qcontrol.discretizer.grid import Discretizer
from qcontrol.learning.learners.agents import QLearning, TDAgent
from qcontrol.learning.learners.base import Agent, Learner
from qcontrol.learning.results.result import TrainingResult
from qcontrol.learning.simulation.random_blocks import UNLIMITED
from qcontrol.learning.simulation.stateful_plant import StatefulPlant, get_lane_count
from qcontrol.learning.simulation.validation import require_grid, require_plant
from qcontrol.memory import require_memory
from qcontrol.parallel import get_worker_count, map_in_threads, run_in_background
from qcontrol.reporting.progress import open_progress_bar

DEFAULT_STEPS = 1_000_000
_POLL_SECONDS = 0.05
_MIN_RESULT_BYTES = 10_000

type WarmStart = TrainingResult | tuple[ArrayLike, ArrayLike] | ArrayLike


class TrainingInterrupted(KeyboardInterrupt):
    """Ctrl-C interrupted training.

    Attributes
    ----------
    result : TrainingResult
        The partial result, which can be saved and resumed.
    """

    def __init__(self, result: TrainingResult) -> None:
        super().__init__(
            f"Interrupted after {result.steps:,} steps. The partial result is in .result."
        )
        self.result = result


def train(
    plant: Any,
    agent: Agent | None = None,
    *,
    steps: int | None = None,
    episodes: int | None = None,
    grid: Discretizer | None = None,
    seed: int = 0,
    progress: bool = True,
    start_from: WarmStart | None = None,
) -> TrainingResult:
    """Learn a table of action values.

    Parameters
    ----------
    plant : plants.Plant, gymnasium.Env or gymnasium.vector.VectorEnv
    agent : QLearning, Sarsa, ExpectedSarsa, PairedRollouts or PairedSweeps, optional
        By default ``QLearning()``.
    steps, episodes : int, optional
        Training stops at the first limit reached. The default is 1,000,000 steps. On a vector
        environment, both count all sub-environments, and the last vector step is completed.
    grid : Discretizer, optional
        By default one bucket for each value of an integer axis, and 9 on a continuous axis.
    seed : int, default 0
    progress : bool, default True
        Show a progress bar on a terminal.
    start_from : TrainingResult, array_like or tuple of two, optional
        A warm start: an earlier result, on any grid over the same axes; action values of shape
        (states, actions); or such values and their visit counts.

    Returns
    -------
    TrainingResult

    Raises
    ------
    TrainingInterrupted
        On Ctrl-C. It is a `KeyboardInterrupt` that holds the partial result.

    Examples
    --------
    >>> import plants, qcontrol
    >>> result = qcontrol.train(plants.GridWorld("S..G"), steps=5000)
    >>> print(result.arrows())
    > > > G
    """
    agent = QLearning() if agent is None else agent
    limits = _parse_limits(steps, episodes)
    learner = _create_learner(require_plant(plant, allow_vector=True), agent, grid, seed)
    if start_from is not None:
        learner.load_table(*_parse_warm_start(start_from, learner))
    return _run_training(learner, agent, seed, limits, progress)


def resume(
    result: TrainingResult,
    plant: Any = None,
    *,
    steps: int | None = None,
    episodes: int | None = None,
    progress: bool = True,
) -> TrainingResult:
    """Continue training. The table equals that of an uninterrupted run.

    On a vector environment it differs, because the unfinished episodes are truncated.

    Parameters
    ----------
    result : TrainingResult
        It is not modified.
    plant : plants.Plant, gymnasium.Env or gymnasium.vector.VectorEnv, optional
        Required for a loaded result, because a saved file contains no code.
    steps, episodes : int, optional
        The additional number.
    progress : bool, default True

    Returns
    -------
    TrainingResult

    Examples
    --------
    >>> import plants, qcontrol
    >>> partial = qcontrol.train(plants.CliffWalk(), steps=1000)
    >>> qcontrol.resume(partial, steps=500).steps
    1500
    """
    extra_steps, extra_episodes = _parse_limits(steps, episodes)
    if result.agent is None or not result.checkpoint:
        raise InputError("`result` has no checkpoint to resume. Pass it to train as `start_from`.")
    learner = _create_learner(result.resolve_plant(plant), result.agent, result.grid, result.seed)
    learner.restore_checkpoint(result.checkpoint)
    limits = (
        min(learner.steps + extra_steps, UNLIMITED),
        min(learner.episodes + extra_episodes, UNLIMITED),
    )
    return _run_training(learner, result.agent, result.seed, limits, progress)


def train_many(
    plant: Any,
    agent: Agent | None = None,
    *,
    seeds: int | Iterable[int],
    steps: int | None = None,
    episodes: int | None = None,
    grid: Discretizer | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> list[TrainingResult]:
    """Train once for each seed, in parallel. Each result equals that of `train` with its seed.

    Parameters
    ----------
    plant, agent, steps, episodes, grid, progress
        As for `train`. An environment is copied for each seed, and runs on one core. A vector
        environment is reset for each seed instead.
    seeds : int or iterable of int
        The seeds, or their count, starting from 0.
    workers : int, optional
        The number of threads. By default one for each core.

    Returns
    -------
    list of TrainingResult

    Examples
    --------
    >>> import plants, qcontrol
    >>> runs = qcontrol.train_many(plants.CliffWalk(), seeds=3, steps=1000)
    >>> [run.seed for run in runs]
    [0, 1, 2]
    """
    agent = QLearning() if agent is None else agent
    if not isinstance(seeds, Iterable):
        seed_count = require_integer("seeds", seeds)
        require_memory(seed_count * _MIN_RESULT_BYTES, f"`seeds={seed_count}`", "Reduce `seeds`.")
        seeds = range(seed_count)
    seeds = list(seeds)
    limits = _parse_limits(steps, episodes)
    shared_plant = require_plant(plant, allow_vector=True)
    is_stateful = isinstance(shared_plant, StatefulPlant)
    needs_copy = is_stateful and not get_lane_count(shared_plant)  # a process cannot be copied
    workers = get_worker_count(workers)
    fractions = [0.0] * len(seeds)
    stop_event, allocation_lock = threading.Event(), threading.Lock()

    def train_seed(index: int) -> TrainingResult:
        seed_plant = require_plant(copy.deepcopy(plant)) if needs_copy else shared_plant
        with allocation_lock:  # each free-memory check must see the earlier allocations
            learner = _create_learner(seed_plant, agent, grid, seeds[index])
        for fraction in _run_chunks(learner, limits):
            fractions[index] = fraction
            if stop_event.is_set():
                raise InterruptedError  # also cancels the seeds that have not started
        return TrainingResult.from_learner(learner, agent, seeds[index])

    def train_all_seeds() -> list[TrainingResult]:
        try:
            thread_count = 1 if is_stateful else workers
            return map_in_threads(train_seed, range(len(seeds)), workers=thread_count)
        finally:
            stop_event.set()

    with open_progress_bar("Training", show=progress) as report_progress:
        try:
            get_results = run_in_background(train_all_seeds)
            # An untimed wait would miss a SIGINT that is delivered to another thread.
            while not stop_event.wait(_POLL_SECONDS):
                report_progress(sum(fractions) / max(len(fractions), 1))
        finally:
            stop_event.set()
    return get_results()


def _parse_limits(steps: int | None, episodes: int | None) -> tuple[int, int]:
    if steps is None and episodes is None:
        return DEFAULT_STEPS, UNLIMITED
    max_steps = UNLIMITED if steps is None else require_integer("steps", steps, at_least=1)
    max_episodes = (
        UNLIMITED if episodes is None else require_integer("episodes", episodes, at_least=1)
    )
    return min(max_steps, UNLIMITED), min(max_episodes, UNLIMITED)


def _create_learner(plant: Plant, agent: Agent, grid: Discretizer | None, seed: int) -> Learner:
    if isinstance(agent, type) or not isinstance(agent, Agent):
        raise InputError(
            f"`agent` must be an agent instance, such as qcontrol.QLearning(); got {agent!r}."
        )
    if isinstance(plant, StatefulPlant) and not isinstance(agent, TDAgent):
        raise InputError(
            "For an environment, `agent` must be QLearning, Sarsa or ExpectedSarsa; got "
            f"{type(agent).__name__}, which copies the plant's state."
        )
    require_integer("seed", seed, at_most=2**63 - 1)
    return agent.create_learner(plant, require_grid(plant, grid), int(seed))


def _parse_warm_start(start_from: WarmStart, learner: Learner) -> tuple[Floats, Ints | None]:
    if isinstance(start_from, TrainingResult):
        start_from.require_same_actions(learner.plant)
        start_from = start_from.resample_table(learner.grid)
    has_visits = (
        isinstance(start_from, tuple) and len(start_from) == 2 and np.ndim(start_from[0]) == 2
    )
    arrays: Any = start_from if has_visits else (start_from, None)
    q = require_floats("start_from", arrays[0])
    visits = None if arrays[1] is None else np.asarray(arrays[1], dtype=np.int64)
    for array in (q, visits):
        if array is not None and array.shape != learner.q.shape:
            raise InputError(f"`start_from` must have shape {learner.q.shape}; got {array.shape}.")
    if np.isnan(q).any():
        raise InputError(f"`start_from` must have no NaN values; got {np.isnan(q).sum():,}.")
    if visits is not None and (visits < 0).any():
        raise InputError(f"Visit counts in `start_from` must be at least 0; got {visits.min()}.")
    return q, visits


def _run_chunks(learner: Learner, limits: tuple[int, int]) -> Iterator[float]:
    """Train to the step and episode `limits`, yielding the completed fraction after each chunk."""
    max_steps, max_episodes = limits
    start_step, start_episode = learner.steps, learner.episodes
    while learner.steps < max_steps and learner.episodes < max_episodes:
        learner.run_chunk(max_steps, max_episodes)
        yield max(
            (learner.steps - start_step) / (max_steps - start_step),
            (learner.episodes - start_episode) / (max_episodes - start_episode),
        )


def _run_training(
    learner: Learner, agent: Agent, seed: int, limits: tuple[int, int], progress: bool
) -> TrainingResult:
    with (
        open_progress_bar("Training", show=progress) as report_progress,
        _defer_interrupt(learner) as is_interrupted,
    ):
        for fraction in _run_chunks(learner, limits):
            report_progress(fraction)
            if is_interrupted():
                break
    result = TrainingResult.from_learner(learner, agent, seed)
    if is_interrupted():
        raise TrainingInterrupted(result)
    return result


@contextmanager
def _defer_interrupt(learner: Learner) -> Iterator[Callable[[], bool]]:
    """Defer the first Ctrl-C to a chunk boundary, where the learner's state is consistent.

    It yields a function that returns whether Ctrl-C was pressed.
    """
    interrupt_count = 0

    def handle_interrupt(*_: object) -> None:
        nonlocal interrupt_count
        interrupt_count += 1
        if interrupt_count > 1 or learner.steps == 0:  # a repeated Ctrl-C, or still compiling
            raise KeyboardInterrupt

    can_install_handler = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    if can_install_handler:
        signal.signal(signal.SIGINT, handle_interrupt)
    try:
        yield lambda: interrupt_count > 0
    finally:
        if can_install_handler:
            signal.signal(signal.SIGINT, signal.default_int_handler)
