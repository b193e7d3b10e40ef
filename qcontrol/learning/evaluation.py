"""Monte Carlo evaluation of a policy, on seeded episodes that are the same for every policy."""

import functools
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import ArrayLike

from plants.arrays import Bools, Floats, Ints, require_floats
from plants.base import (
    ACTION_MASK_FUNCTION_TYPE,
    STEP_FUNCTION_TYPE,
    TERMINATED,
    ActionMaskFunction,
    Plant,
    StepFunction,
)
from plants.errors import InputError, require_integer, require_number
from plants.jit import get_typed_entry_point, kernel
from qcontrol.discretizer.grid import Discretizer
from qcontrol.discretizer.lookup import locate_rows, locate_state
from qcontrol.intervals import compute_standard_error
from qcontrol.learning.simulation.faults import (
    INVALID_OBSERVATION,
    INVALID_REWARD,
    NO_ALLOWED_ACTION,
    SUCCESS,
    raise_fault,
    translate_index_error,
)
from qcontrol.learning.simulation.random_blocks import EVALUATION_STREAM
from qcontrol.learning.simulation.state import (
    NO_STATE,
    DisturbanceSupplier,
    SimulationState,
    reset_plant,
    step_plant,
)
from qcontrol.learning.simulation.stateful_plant import StatefulPlant
from qcontrol.learning.simulation.trajectories import (
    get_mask_size,
    select_lane_step,
    simulate_trajectories,
)
from qcontrol.learning.simulation.validation import require_grid, require_plant
from qcontrol.memory import require_memory
lazy from qcontrol.learning.vector_evaluation import run_vector_episodes

DEFAULT_HORIZON = 1000
_STEP, _EPISODE, _EPISODE_STEP, _CALLBACK_ACTION = range(4)  # indices into the counters
# As an action, a Python function selects it. As a status, the loop has paused for that function.
_NEEDS_CALLBACK = -1
_CHUNK_STEPS, _STATEFUL_CHUNK_STEPS = 2**18, 256
_MIN_BATCH_EPISODES, _MAX_BATCH_VALUES = 64, 2**22  # a batch holds all of its disturbances


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The episodes of one policy evaluation.

    Attributes
    ----------
    returns, lengths, terminated : ndarray, shape (episodes,)
        For one seed, episode i has the same initial state and disturbances under every policy
        (common random numbers), so returns can be compared pairwise.
    """

    returns: Floats
    lengths: Ints
    terminated: Bools

    @property
    def mean(self) -> float:
        """The mean return."""
        return float(self.returns.mean())

    @property
    def standard_error(self) -> float:
        """The standard error of the mean return. NaN for one episode."""
        return float(compute_standard_error(self.returns))

    def __repr__(self) -> str:
        return (
            f"Evaluation(mean={self.mean:.6g}, standard_error={self.standard_error:.3g}, "
            f"episodes={len(self.returns)}, mean_length={self.lengths.mean():.4g})"
        )


class _EpisodeBuffers(NamedTuple):
    returns: Floats
    lengths: Ints
    terminated: Bools
    counters: Ints


def evaluate(
    plant: Any,
    table: ArrayLike | Callable[[Any], Any],
    *,
    grid: Discretizer | None = None,
    actions: ArrayLike | None = None,
    episodes: int = 100,
    max_steps: int | None = None,
    discount: float = 1.0,
    seed: int = 0,
) -> Evaluation:
    """Run a fixed policy, without exploration, on episodes that are independent of training.

    Parameters
    ----------
    plant : plants.Plant, gymnasium.Env or gymnasium.vector.VectorEnv
    table : array_like or callable
        Action values of shape (states, actions); one action for each state; or a function from an
        observation to an action, such as a baseline rule. The function runs in Python. It
        receives a scalar if there is one axis, and otherwise a flat array.
    grid : Discretizer, optional
    actions : array_like, optional
        The action in each state, if it is not the argmax of `table`. A masked action is replaced
        by the best allowed one.
    episodes : int, default 100
    max_steps : int, optional
        By default the plant's limit, or else 1,000; for a plant that can terminate, at least its
        number of states.
    discount : float, default 1
    seed : int, default 0

    Returns
    -------
    Evaluation

    Examples
    --------
    >>> import plants, qcontrol
    >>> qcontrol.evaluate(plants.GridWorld("S.G"), lambda state: "right", episodes=3)
    Evaluation(mean=9, standard_error=0, episodes=3, mean_length=2)
    """
    plant = require_plant(plant, allow_vector=True)
    if callable(table):
        grid = Discretizer.uniform(0, 1, np.ones(len(plant.observed)))
        q, policy = np.zeros((1, plant.action_count)), np.array([_NEEDS_CALLBACK])
    else:
        grid = require_grid(plant, grid)
        q, policy = _parse_table(table, actions, (grid.size, plant.action_count))
    episodes = require_integer("episodes", episodes, at_least=1)
    require_memory(17 * episodes, f"Evaluating {episodes:,} episodes", "Lower `episodes`.")
    max_steps = _get_default_horizon(plant) if max_steps is None else max_steps
    horizon = require_integer("max_steps", max_steps, at_least=1, at_most=2**62 // episodes)
    discount = require_number("discount", discount, at_least=0, at_most=1)
    require_integer("seed", seed)
    if isinstance(plant, StatefulPlant) and plant.lane_count:
        rule = functools.partial(_call_policy, table, plant) if callable(table) else policy
        return Evaluation(
            *run_vector_episodes(plant, grid, q, rule, episodes, horizon, discount, seed)
        )
    supplier = DisturbanceSupplier(plant, grid, EVALUATION_STREAM, int(seed))
    chunk_steps = _STATEFUL_CHUNK_STEPS if supplier.simulation.is_stateful else _CHUNK_STEPS
    counters = np.array([0, 0, 0, _NEEDS_CALLBACK])
    buffers = _EpisodeBuffers(
        np.zeros(episodes), np.zeros(episodes, np.int64), np.zeros(episodes, bool), counters
    )

    if not callable(table) and not get_mask_size(plant):
        # After a fault, the scalar loop repeats that batch, to report the step and the cause.
        with suppress(IndexError):
            _run_in_lanes(plant, supplier, policy, discount, horizon, buffers)

    def describe_location() -> str:
        step, episode = counters[_EPISODE_STEP] + 1, counters[_EPISODE] + 1
        return f"at step {step:,} of evaluation episode {episode:,}"

    run_policy: Any = None
    while counters[_EPISODE] < episodes:
        simulation, end_step, end_episode = supplier.load_blocks(
            int(counters[_STEP]), int(counters[_EPISODE])
        )
        limits = horizon, end_step, min(episodes, end_episode), chunk_steps
        arguments = simulation, q, policy, discount, buffers, *limits
        if run_policy is None:
            run_policy = get_typed_entry_point(
                _run_policy,
                (STEP_FUNCTION_TYPE, ACTION_MASK_FUNCTION_TYPE, *map(numba.typeof, arguments)),
            )
        with translate_index_error(plant, describe_location):
            status = run_policy(plant.step, plant.allowed, *arguments)
        if status == _NEEDS_CALLBACK and callable(table):
            counters[_CALLBACK_ACTION] = _call_policy(table, plant, simulation.state)
        elif status != SUCCESS:
            raise_fault(plant, status, simulation.state, describe_location())
    return Evaluation(buffers.returns, buffers.lengths, buffers.terminated)


def _run_in_lanes(
    plant: Plant,
    supplier: DisturbanceSupplier,
    policy: Ints,
    discount: float,
    horizon: int,
    buffers: _EpisodeBuffers,
) -> None:
    """Run batches of episodes until one has a fault, if the plant has a batched step."""
    simulation, episode_count = supplier.simulation, len(buffers.returns)
    sizes = len(simulation.state), simulation.disturbances.shape[1]
    batch_size = max(_MIN_BATCH_EPISODES, _CHUNK_STEPS // max(horizon, sizes[0]))
    if episode_count < _MIN_BATCH_EPISODES or batch_size * horizon * sizes[1] > _MAX_BATCH_VALUES:
        return
    if (lane_step := select_lane_step(plant, *sizes, episode_count * horizon)) is None:
        return
    for start in range(0, episode_count, batch_size):
        stop = min(start + batch_size, episode_count)
        initial_states = supplier.read_initial_states(start, stop)
        state_indices = np.empty(stop - start, np.int64)
        locate_rows(simulation.layout, initial_states, state_indices, simulation.clip_counts)
        if (state_indices == NO_STATE).any():
            return
        rows = horizon * np.arange(stop - start)
        episodes = simulate_trajectories(
            plant,
            lane_step,
            simulation.layout,
            policy,
            discount,
            initial_states=initial_states,
            schedules=np.column_stack([rows, rows + horizon, np.full_like(rows, NO_STATE)]),
            first_actions=policy[state_indices, np.newaxis],
            disturbances=supplier.read_disturbances(start * horizon, stop * horizon),
        )
        if episodes is None or not np.isfinite(episodes.returns).all():
            return
        buffers.returns[start:stop] = episodes.returns[:, 0]
        buffers.lengths[start:stop] = episodes.lengths[:, 0]
        buffers.terminated[start:stop] = episodes.done_flags[:, 0].astype(np.int64) & TERMINATED
        buffers.counters[_EPISODE], buffers.counters[_STEP] = stop, stop * horizon


def _call_policy(policy: Callable[[Any], Any], plant: Plant, state: Floats) -> int:
    """Return the index of the action that `policy` selects in `state`."""
    values = state[: len(plant.observed)].copy()
    observation = values.astype(np.int64) if all(axis.whole for axis in plant.observed) else values
    action = np.asarray(policy(observation.item() if len(values) == 1 else observation)).tolist()
    for identifiers in (plant.action_values, plant.action_names):
        if action in identifiers:
            return identifiers.index(action)
    raise InputError(
        f"The policy function must return one of the {plant.action_count} actions of "
        f"{plant.name}, by index from 0 or by name; got {action!r} at {values}."
    )


def _get_default_horizon(plant: Plant) -> int:
    if isinstance(plant, StatefulPlant):
        return plant.time_limit or DEFAULT_HORIZON
    state_count = math.prod(int(axis.high - axis.low) + 1 for axis in plant.observed if axis.whole)
    longest_path = min(state_count, 2**32) if plant.terminates else 0
    return plant.max_steps or max(DEFAULT_HORIZON, longest_path)


def _parse_table(
    table: ArrayLike, actions: ArrayLike | None, shape: tuple[int, int]
) -> tuple[Floats, Ints]:
    """Return validated action values and each state's action."""
    if hasattr(table, "policy"):
        raise InputError(
            f"`table` must be an array or a function; got a {type(table).__name__}. "
            "Pass its .q or .policy."
        )
    q = np.require(require_floats("table", table), requirements=["C", "W"])
    if q.ndim == 1:
        q, actions = np.zeros(shape), q
    if q.shape != shape or np.isnan(q).any():
        raise InputError(
            f"`table` must have shape {shape} and no NaN; got shape {q.shape} with "
            f"{np.isnan(q).sum():,} NaN."
        )
    policy = q.argmax(axis=1) if actions is None else np.asarray(actions)
    if policy.shape != shape[:1] or not np.isin(policy, np.arange(shape[1])).all():
        raise InputError(
            f"The policy must have one action in [0, {shape[1] - 1}] for each of {shape[0]} "
            f"states; got {np.array2string(policy, threshold=10)} of shape {policy.shape}."
        )
    return q, policy.astype(np.int64)


@kernel
def _run_policy(
    step: StepFunction,
    allowed: ActionMaskFunction,
    simulation: SimulationState,
    q: Floats,
    policy: Ints,
    discount: float,
    buffers: _EpisodeBuffers,
    horizon: int,
    end_step: int,
    end_episode: int,
    chunk_steps: int,
) -> int:
    counters, parameters, state = buffers.counters, simulation.parameters, simulation.state
    weight = discount ** counters[_EPISODE_STEP]
    for _iteration in range(chunk_steps):
        episode = counters[_EPISODE]
        if episode >= end_episode or counters[_STEP] >= end_step:
            break
        needs_reset = counters[_EPISODE_STEP] == 0 and counters[_CALLBACK_ACTION] == _NEEDS_CALLBACK
        if needs_reset and math.isnan(reset_plant(step, simulation, episode)):
            return INVALID_REWARD
        state_index = locate_state(simulation.layout, state)
        if state_index == NO_STATE:
            return INVALID_OBSERVATION
        action = policy[state_index]
        if action == _NEEDS_CALLBACK:
            action, counters[_CALLBACK_ACTION] = counters[_CALLBACK_ACTION], _NEEDS_CALLBACK
            if action == _NEEDS_CALLBACK:
                return _NEEDS_CALLBACK
        if not allowed(parameters, state, action):
            action = -1
            for candidate in range(q.shape[1]):
                is_better = action < 0 or q[state_index, candidate] > q[state_index, action]
                if is_better and allowed(parameters, state, candidate):
                    action = candidate
            if action < 0:
                return NO_ALLOWED_ACTION
        reward, done_flags, _, _ = step_plant(
            step, simulation, counters[_STEP], state_index, action, False
        )
        if not math.isfinite(reward):
            return INVALID_REWARD
        buffers.returns[episode] += weight * reward
        weight *= discount
        counters[_STEP] += 1
        counters[_EPISODE_STEP] += 1
        if done_flags or counters[_EPISODE_STEP] == horizon:
            buffers.lengths[episode] = counters[_EPISODE_STEP]
            buffers.terminated[episode] = done_flags & TERMINATED
            # Each episode has fixed disturbance rows, regardless of the previous episode's length.
            counters[_STEP] = (episode + 1) * horizon
            counters[_EPISODE], counters[_EPISODE_STEP], weight = episode + 1, 0, 1.0
    return SUCCESS
