"""A plant as the compiled loops simulate it: its state, random inputs and transition cache."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from plants.arrays import Floats, Ints
from plants.base import Outcomes, Plant, StepFunction
from plants.jit import inlined, to_unsigned
from qcontrol.discretizer.grid import Discretizer
from qcontrol.discretizer.lookup import locate_and_count_clips
from qcontrol.learning.simulation.random_blocks import RandomBlockStream
from qcontrol.learning.simulation.stateful_plant import RESET_ACTION, StatefulPlant

type Records = NDArray[np.void]

NO_STATE = -1
_CACHE_ENTRY = np.dtype([("reward", "f8"), ("next_state_index", "i4"), ("done_flags", "i4")])
_MAX_CACHE_ENTRIES = 2**18  # beyond the CPU cache, a plant step is faster than a lookup


class SimulationState(NamedTuple):
    """A plant's arrays. Each random block has a power-of-two length and is indexed modulo it."""

    parameters: Floats
    state: Floats
    initial_states: Floats
    disturbances: Floats
    outcome_indices: Ints  # each step's row of `disturbances`, for a discrete distribution
    layout: Floats
    clip_counts: Ints
    centres: Floats
    transition_cache: Records  # by state, action and outcome; only for a small finite plant
    is_stateful: bool


class DisturbanceSupplier:
    """Supplies a `SimulationState` with blocks of initial states and disturbances."""

    def __init__(self, plant: Plant, grid: Discretizer, stream: int, seed: int) -> None:
        outcomes = plant.disturbance if isinstance(plant.disturbance, Outcomes) else None
        self._initial_states = RandomBlockStream(
            plant.start, plant.draw_starts, (stream, 1, seed), 2**13
        )
        sample_rows = outcomes.sample_indices if outcomes else plant.draw_disturbances
        self._disturbances = RandomBlockStream(
            plant.disturbance, sample_rows, (stream, 2, seed), 2**17
        )
        self._is_discrete = outcomes is not None
        state, is_stateful = self._initial_states.block[0], isinstance(plant, StatefulPlant)
        cache_shape = grid.size, plant.action_count, len(outcomes.values) if outcomes else 0
        is_finite = len(state) == len(grid.shape) and all(axis.whole for axis in plant.observed)
        has_cache = (
            is_finite and not is_stateful and 0 < math.prod(cache_shape) <= _MAX_CACHE_ENTRIES
        )
        transition_cache = np.zeros(cache_shape if has_cache else (0, 0, 0), _CACHE_ENTRY)
        transition_cache["next_state_index"] = NO_STATE
        self.simulation = SimulationState(
            parameters=plant.parameters,
            state=copy_with_cache_padding(state),
            initial_states=self._initial_states.block,
            disturbances=outcomes.values if outcomes else self._disturbances.block,
            outcome_indices=np.zeros(0, dtype=np.int64),
            layout=grid.layout,
            clip_counts=copy_with_cache_padding(np.zeros_like(grid.clips)),
            centres=grid.centres() if has_cache else np.zeros((0, 0)),
            transition_cache=transition_cache,
            is_stateful=is_stateful,
        )

    def load_blocks(self, step: int, episode: int) -> tuple[SimulationState, int, int]:
        """Return the simulation at `step` and `episode`, and the first of each after its blocks."""
        end_step = self._disturbances.load_block(step)
        end_episode = self._initial_states.load_block(episode)
        field = "outcome_indices" if self._is_discrete else "disturbances"
        blocks = {"initial_states": self._initial_states.block, field: self._disturbances.block}
        return self.simulation._replace(**blocks), end_step, end_episode

    def read_initial_states(self, start: int, stop: int) -> Floats:
        """Return the initial states of the episodes from `start` to `stop`."""
        return np.asarray(self._initial_states.read_rows(start, stop))

    def read_disturbances(self, start: int, stop: int) -> Floats:
        """Return the disturbances of the steps from `start` to `stop`."""
        rows = self._disturbances.read_rows(start, stop)
        return np.asarray(self.simulation.disturbances[rows] if self._is_discrete else rows)


def copy_with_cache_padding(values: Any) -> Any:
    """Copy a small, frequently written array with padding, to avoid false sharing."""
    padding = 16
    padded = np.zeros(values.size + 2 * padding, values.dtype)
    padded[padding:-padding] = values.ravel()
    return padded[padding:-padding].reshape(values.shape)


@inlined
def reset_plant(step: StepFunction, simulation: SimulationState, episode: int) -> float:
    """Set the initial state of `episode`. Return NaN if a stateful plant fails to reset."""
    state = simulation.state
    row = to_unsigned(episode & (len(simulation.initial_states) - 1))
    for index in range(len(state)):
        state[index] = simulation.initial_states[row, index]
    if simulation.is_stateful:
        return step(simulation.parameters, state, RESET_ACTION, simulation.disturbances[0])[0]
    return 0.0


@inlined
def is_state_cacheable(simulation: SimulationState, state_index: int) -> bool:
    """Return whether `state_index` identifies the plant's state exactly, as the cache requires."""
    if len(simulation.transition_cache) == 0 or state_index == NO_STATE:
        return False
    for index in range(len(simulation.state)):
        if simulation.state[index] != simulation.centres[to_unsigned(state_index), index]:
            return False
    return True


@inlined
def sync_plant_state(simulation: SimulationState, state_index: int, is_cacheable: bool) -> None:
    """Update the state vector, which a cache hit leaves stale."""
    if is_cacheable:
        for index in range(len(simulation.state)):
            simulation.state[index] = simulation.centres[to_unsigned(state_index), index]


@inlined
def step_plant(
    step: StepFunction,
    simulation: SimulationState,
    step_index: int,
    state_index: int,
    action: int,
    is_cacheable: bool,
) -> tuple[float, int, int, bool]:
    """Return one step's reward, done flags, next state index and whether that is cacheable."""
    row = to_unsigned(0)
    if len(simulation.disturbances) > 1:
        outcome_indices = simulation.outcome_indices
        if len(outcome_indices):
            row = to_unsigned(outcome_indices[to_unsigned(step_index & (len(outcome_indices) - 1))])
        else:
            row = to_unsigned(step_index & (len(simulation.disturbances) - 1))
    if is_cacheable:
        cached = simulation.transition_cache[to_unsigned(state_index), to_unsigned(action), row]
        if cached["next_state_index"] != NO_STATE:
            return cached["reward"], cached["done_flags"], cached["next_state_index"], True
    sync_plant_state(simulation, state_index, is_cacheable)
    reward, done_flags = step(
        simulation.parameters, simulation.state, action, simulation.disturbances[row]
    )
    next_state_index = locate_and_count_clips(
        simulation.layout, simulation.state, simulation.clip_counts
    )
    is_next_cacheable = is_state_cacheable(simulation, next_state_index)
    if is_cacheable and is_next_cacheable:
        entry = simulation.transition_cache[to_unsigned(state_index), to_unsigned(action), row]
        entry["reward"], entry["done_flags"] = reward, done_flags
        entry["next_state_index"] = next_state_index
    return reward, done_flags, next_state_index, is_next_cacheable
