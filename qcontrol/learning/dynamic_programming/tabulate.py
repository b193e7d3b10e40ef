"""Build a tabular MDP by stepping a finite plant for every state, allowed action and outcome."""

import numba
import numpy as np

from plants.arrays import Bools, Floats, Ints
from plants.base import (
    ACTION_MASK_FUNCTION_TYPE,
    STEP_FUNCTION_TYPE,
    TERMINATED,
    ActionMaskFunction,
    Outcomes,
    Plant,
    StepFunction,
)
from plants.errors import InputError
from plants.jit import INT_MATRIX, MATRIX, VECTOR, get_typed_entry_point, kernel
from qcontrol.discretizer.grid import Discretizer
from qcontrol.discretizer.lookup import count_clips, locate_state
from qcontrol.learning.dynamic_programming.mdp import Indices, TabularMDP
from qcontrol.learning.simulation.faults import (
    INVALID_OBSERVATION,
    INVALID_REWARD,
    SUCCESS,
    translate_index_error,
)
from qcontrol.memory import require_table_memory

MAX_TABLE_ENTRIES = 100_000_000  # rows times actions
MAX_TRANSITIONS = 2_000_000_000
MAX_STORED_TRANSITIONS = 100_000_000
_INITIAL_STATE_SAMPLES = 4096
_CHUNK_TRANSITIONS = 4_000_000
_MAX_HASH_SLOTS = 2**20
_BYTES_PER_PAIR = 32  # its successors, and its value and row while solving


def tabulate_plant(plant: Plant, grid: Discretizer | None = None) -> TabularMDP:
    """Enumerate the transitions of a plant with finitely many states and disturbances.

    Parameters
    ----------
    plant : plants.Plant
    grid : Discretizer, optional
        It must map each state to a distinct row. By default, the grid over the observed axes.
    """
    grid = grid or Discretizer.over(plant.observed)
    outcomes = plant.get_outcomes()
    _require_size(plant, "table entries", grid.size * plant.action_count, MAX_TABLE_ENTRIES)
    require_table_memory(grid.size, plant.action_count, 1, 8 * (4 + len(grid.shape)) * grid.size)
    states = plant.enumerate_states()
    rows = get_state_rows(grid, states)
    is_state = np.zeros(grid.size + 1, dtype=np.bool_)
    is_state[rows] = True
    if is_state.sum() < len(rows):
        raise InputError(
            f"Each state of {plant.name} must have its own row of the table; got {len(rows):,} "
            f"states in {is_state.sum():,} rows. Observe the full state, with a bucket for each "
            "value."
        )
    pair_starts, pair_actions = _list_allowed_pairs(plant, states)
    is_possible = outcomes.probabilities > 0
    disturbances = np.ascontiguousarray(outcomes.values[is_possible])
    _require_size(plant, "transitions", len(pair_actions) * len(disturbances), MAX_TRANSITIONS)
    require_table_memory(grid.size, plant.action_count, 8, _BYTES_PER_PAIR * len(pair_actions))

    patterns = _PatternTable(plant, len(pair_actions), len(disturbances))
    base_rows, pair_patterns = np.empty_like(pair_actions), np.empty_like(pair_actions)
    pair_states = np.repeat(np.arange(len(states)), np.diff(pair_starts))
    chunk_size = max(1, _CHUNK_TRANSITIONS // len(disturbances))
    terminates = False
    for chunk_start in range(0, len(pair_actions), chunk_size):
        pairs = slice(chunk_start, chunk_start + chunk_size)
        next_rows, rewards = _simulate_pairs(
            plant, grid, states[pair_states[pairs]], pair_actions[pairs], disturbances, is_state
        )
        terminates |= bool(next_rows.max() == grid.size)
        base_rows[pairs] = next_rows[:, 0]
        next_rows -= base_rows[pairs, np.newaxis]
        pair_patterns[pairs] = patterns.add_patterns(next_rows, rewards)
    probabilities = outcomes.probabilities[is_possible]
    return TabularMDP(
        grid,
        plant.action_count,
        rows,
        pair_starts,
        pair_actions,
        base_rows,
        pair_patterns,
        *patterns.get_arrays(),
        probabilities / probabilities.sum(),
        _compute_start_probabilities(plant, grid, is_state),
        terminates,
    )


def compute_action_mask(plant: Plant, states: Floats) -> Bools:
    """Return which actions `plant` allows in each of `states`."""
    mask = np.empty((len(states), plant.action_count), dtype=np.bool_)
    signature = (ACTION_MASK_FUNCTION_TYPE, VECTOR, MATRIX, numba.boolean[:, ::1])
    with translate_index_error(plant, lambda: "in one of its states"):
        get_typed_entry_point(_fill_mask, signature)(plant.allowed, plant.parameters, states, mask)
    return mask


def get_state_rows(grid: Discretizer, states: Floats) -> Ints:
    """Return the row of `grid` for each of a plant's `states`."""
    grid_copy = Discretizer(grid.edges, grid.names)  # leaves the clip counts of `grid` unchanged
    return np.asarray(grid_copy.index(states[:, : len(grid.shape)]))


def _require_size(plant: Plant, noun: str, count: int, limit: int) -> None:
    if count > limit:
        raise InputError(
            f"To be tabulated, {plant.name} must have at most {limit:,} {noun}; got {count:,}. "
            "Use fewer states, actions or outcomes, or train with QLearning."
        )


def _compute_start_probabilities(plant: Plant, grid: Discretizer, is_state: Bools) -> Floats:
    distribution = plant.start
    if not isinstance(distribution, Outcomes):
        samples = plant.draw_starts(np.random.default_rng(0), _INITIAL_STATE_SAMPLES)
        distribution = Outcomes(samples)
    rows = get_state_rows(grid, distribution.values)
    if not is_state[rows].all():
        state = distribution.values[is_state[rows].argmin()].tolist()
        raise InputError(f"`start` must be among the states of {plant.name}; got {state}.")
    return np.bincount(rows, distribution.probabilities, grid.size).astype(np.float64)


def _list_allowed_pairs(plant: Plant, states: Floats) -> tuple[Ints, Indices]:
    mask = compute_action_mask(plant, states)
    counts = mask.sum(axis=1)
    if not counts.all():
        state = states[counts.argmin()].tolist()
        raise InputError(f"{plant.name} allows no action in state {state}. Allow at least one.")
    return np.concatenate([[0], counts.cumsum()]), np.nonzero(mask)[1].astype(np.int32)


@kernel
def _fill_mask(
    allowed: ActionMaskFunction, parameters: Floats, states: Floats, mask: Bools
) -> None:
    for state in range(len(states)):
        for action in range(mask.shape[1]):
            mask[state, action] = allowed(parameters, states[state], action)


def _simulate_pairs(
    plant: Plant,
    grid: Discretizer,
    states: Floats,
    actions: Indices,
    disturbances: Floats,
    is_state: Bools,
) -> tuple[Indices, Floats]:
    """Return the successor row and reward of each pair under each disturbance."""
    next_rows = np.empty((len(states), len(disturbances)), dtype=np.int32)
    rewards = np.empty(next_rows.shape)
    state, clip_counts = np.empty(states.shape[1]), np.zeros_like(grid.clips)
    signature = (
        *(STEP_FUNCTION_TYPE, VECTOR, MATRIX, MATRIX, numba.int32[::1], MATRIX, numba.boolean[::1]),
        *(VECTOR, INT_MATRIX, numba.int32[:, ::1], MATRIX),
    )
    with translate_index_error(plant, lambda: f"in state {state}"):
        status, pair = get_typed_entry_point(_step_pairs, signature)(
            *(plant.step, plant.parameters, grid.layout, states, actions, disturbances, is_state),
            *(state, clip_counts, next_rows, rewards),
        )
    if status != SUCCESS:
        problem = (
            "returns a non-finite reward"
            if status == INVALID_REWARD
            else f"leads to {state.tolist()}, which is not among its states"
        )
        raise InputError(
            f"In state {states[pair].tolist()}, action {actions[pair]} of {plant.name} {problem}."
        )
    return next_rows, rewards


@kernel
def _step_pairs(
    step: StepFunction,
    parameters: Floats,
    layout: Floats,
    states: Floats,
    actions: Indices,
    disturbances: Floats,
    is_state: Bools,
    state: Floats,
    clip_counts: Ints,
    next_rows: Indices,
    rewards: Floats,
) -> tuple[int, int]:
    for pair in range(len(states)):
        for outcome in range(len(disturbances)):
            for index in range(len(state)):
                state[index] = states[pair, index]
            reward, done_flags = step(parameters, state, actions[pair], disturbances[outcome])
            if not np.isfinite(reward):
                return INVALID_REWARD, pair
            row = len(is_state) - 1
            if not done_flags & TERMINATED:
                row = locate_state(layout, state)
                count_clips(layout, state, clip_counts)
                clip_count = 0
                for axis in range(len(clip_counts)):
                    clip_count += clip_counts[axis, 0] + clip_counts[axis, 1]
                if row < 0 or clip_count or not is_state[row]:
                    return INVALID_OBSERVATION, pair
            next_rows[pair, outcome] = row
            rewards[pair, outcome] = reward
    return SUCCESS, 0


class _PatternTable:
    """A hash table of the distinct rows of offsets and rewards."""

    def __init__(self, plant: Plant, pair_count: int, outcome_count: int) -> None:
        self._plant = plant
        self._count = 0
        self._slots = np.full(min(4 * pair_count + 1, _MAX_HASH_SLOTS), -1)
        self._offsets = np.empty((0, outcome_count), dtype=np.int32)
        self._rewards = np.empty((0, outcome_count))

    def add_patterns(self, offsets: Indices, rewards: Floats) -> Indices:
        """Return the pattern index of each row, inserting new patterns."""
        outcome_count = offsets.shape[1]
        _require_size(
            self._plant, "distinct transitions", self._count * outcome_count, MAX_STORED_TRANSITIONS
        )
        if self._count + len(offsets) > len(self._offsets):
            shape = (self._count * 3 // 2 + len(offsets), outcome_count)
            self._offsets.resize(shape, refcheck=False)
            self._rewards.resize(shape, refcheck=False)
        indices = np.empty(len(offsets), dtype=np.int32)
        stored = (self._slots, self._offsets, self._rewards.view(np.int64), self._count)
        self._count = _intern_patterns(offsets, rewards.view(np.int64), indices, *stored)
        return indices

    def get_arrays(self) -> tuple[Indices, Floats]:
        """Return the offsets and the rewards of every pattern."""
        return self._offsets[: self._count].copy(), self._rewards[: self._count].copy()


@kernel
def _intern_patterns(
    offsets: Indices,
    reward_bits: Ints,
    indices: Indices,
    slots: Ints,
    stored_offsets: Indices,
    stored_bits: Ints,
    count: int,
) -> int:
    outcome_count = offsets.shape[1]
    for row in range(len(offsets)):
        digest = 0
        for outcome in range(outcome_count):
            bits = reward_bits[row, outcome]
            digest = digest * 1_000_003 + (bits ^ bits >> 32) + offsets[row, outcome] * 8191
        slot = (digest ^ digest >> 29) % len(slots)
        index = slots[slot]
        is_match = index >= 0
        for outcome in range(outcome_count if is_match else 0):
            is_match &= stored_offsets[index, outcome] == offsets[row, outcome]
            is_match &= stored_bits[index, outcome] == reward_bits[row, outcome]
        if not is_match:  # a hash collision only stores a pattern twice
            index = slots[slot] = count
            count += 1
            for outcome in range(outcome_count):
                stored_offsets[index, outcome] = offsets[row, outcome]
                stored_bits[index, outcome] = reward_bits[row, outcome]
        indices[row] = index
    return count
