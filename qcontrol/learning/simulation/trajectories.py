"""Returns of many trajectories under a tabular policy, simulated in lanes.

A lane that ends its trajectory starts the next, so trajectories of any lengths keep the batch full.
"""

from typing import NamedTuple

import numba
import numpy as np

from plants.arrays import Floats, Ints
from plants.base import Plant
from plants.jit import (
    INT_MATRIX,
    INT_VECTOR,
    MATRIX,
    VECTOR,
    copy_values,
    get_typed_entry_point,
    inlined,
    is_built_in,
    kernel,
    to_unsigned,
)
from plants.lanes import (
    LANE_COUNT,
    allocate_lanes,
    compile_copying_lane_step,
    has_nonzero,
    load_lane,
    map_lanes,
)
from plants.protocol import (
    ACTION_MASK_FUNCTION_TYPE,
    LANE_STEP_FUNCTION_TYPE,
    STEP_FUNCTION_TYPE,
    ActionMaskFunction,
    LaneStepFunction,
    StepFunction,
    allow_all_actions,
)
from qcontrol.discretizer.lookup import locate_lanes

# Compiling a user's step for lanes takes about as long as this many scalar steps.
MIN_STEPS_TO_COMPILE = 10_000_000
_MAX_COPIED_SIZE = 16  # of a user's state and disturbance, which each step copies
# The columns of a schedule. The action is held while the state index equals HOLD_INDEX, if not -1.
START_ROW, END_ROW, HOLD_INDEX, SCHEDULE_SIZE = range(4)
# The integer and float fields of a lane. The first integer fields are a schedule.
_ROW, _HELD_ENTRY, _TRAJECTORY, _ACTION = START_ROW, *range(SCHEDULE_SIZE, SCHEDULE_SIZE + 3)
_STATE_INDEX, _DONE_FLAGS, _HAS_ENDED, _INTEGER_FIELD_COUNT = range(_ACTION + 1, _ACTION + 5)
_REWARD, _RETURN, _WEIGHT, _FLOAT_FIELD_COUNT = range(4)
_SIGNATURE = (
    *(STEP_FUNCTION_TYPE, LANE_STEP_FUNCTION_TYPE, ACTION_MASK_FUNCTION_TYPE, numba.int64),
    *(VECTOR, MATRIX, INT_VECTOR, numba.int64, numba.float64, numba.boolean),
    *(MATRIX, INT_MATRIX, INT_VECTOR, numba.int64, MATRIX, MATRIX, MATRIX, INT_MATRIX, MATRIX),
)


class Trajectories(NamedTuple):
    """The outcome of each trajectory. A skipped trajectory has length 0."""

    returns: Floats
    lengths: Floats
    done_flags: Floats


def select_lane_step(
    plant: Plant, state_size: int, disturbance_size: int, step_count: int
) -> LaneStepFunction | None:
    """Return the plant's batched step, or None if its scalar step is better for `step_count`."""
    is_copyable = state_size + disturbance_size <= _MAX_COPIED_SIZE and not is_built_in(plant.step)
    if plant.lane_step is None and is_copyable and step_count >= MIN_STEPS_TO_COMPILE:
        sizes = len(plant.parameters), state_size, disturbance_size
        return compile_copying_lane_step(plant.step, *sizes)
    return plant.lane_step


def get_mask_size(plant: Plant) -> int:
    """Return the action count, or 0 if the plant has no action mask."""
    return 0 if plant.allowed is allow_all_actions else plant.action_count


def simulate_trajectories(
    plant: Plant,
    lane_step: LaneStepFunction | None,
    layout: Floats,
    policy: Ints,
    discount: float,
    *,
    initial_states: Floats,
    schedules: Ints,
    first_actions: Ints,
    disturbances: Floats,
) -> Trajectories | None:
    """Take each first action from its initial state, then follow `policy`.

    Parameters
    ----------
    plant : plants.Plant
    lane_step : kernel or None
        From `select_lane_step`. It changes only the speed.
    layout, policy : ndarray
        The grid, and each state's action. A masked action is replaced by the first allowed one.
    discount : float
    initial_states : ndarray, shape (starts, state size)
    schedules : ndarray, shape (starts, SCHEDULE_SIZE)
    first_actions : ndarray, shape (starts, trajectories per start)
        A trajectory is skipped if its action is -1.
    disturbances : ndarray
        The rows that `schedules` refers to.

    Returns
    -------
    Trajectories or None
        Arrays of the shape of `first_actions`. None after a NaN observation or a state with no
        allowed action.
    """
    state_size = initial_states.shape[1]
    field_count = len(layout) if lane_step is None else disturbances.shape[1] + state_size
    outcomes = np.zeros((len(Trajectories._fields), first_actions.size))
    is_valid = get_typed_entry_point(_run_trajectories, _SIGNATURE)(
        plant.step,
        lane_step or _skip_lanes,
        plant.allowed,
        get_mask_size(plant),
        plant.parameters,
        layout,
        # A held action is looked up in the appended entries, so a lane needs no branch.
        np.concatenate([policy, np.arange(plant.action_count)]),
        len(policy),
        discount,
        lane_step is not None,
        initial_states,
        schedules,
        first_actions.ravel(),
        first_actions.shape[1],
        disturbances,
        np.empty((LANE_COUNT, state_size)),
        allocate_lanes(_FLOAT_FIELD_COUNT + field_count),
        allocate_lanes(_INTEGER_FIELD_COUNT, dtype=np.int64),
        outcomes,
    )
    shape = len(outcomes), *first_actions.shape
    return Trajectories(*outcomes.reshape(shape)) if is_valid else None


@kernel
def find_allowed_action(
    allowed: ActionMaskFunction, parameters: Floats, state: Floats, action: int, action_count: int
) -> int:
    """Return `action` if it is allowed, else the first allowed action, or -1 if there is none."""
    if allowed(parameters, state, action):
        return action
    for candidate in range(action_count):
        if allowed(parameters, state, candidate):
            return candidate
    return -1


@kernel
def _skip_lanes(
    parameters: Floats,
    states: Floats,
    actions: Ints,
    disturbances: Floats,
    rewards: Floats,
    done_flags: Ints,
    lane_count: int,
) -> None:
    """Stand in for a missing lane step, as a function pointer cannot be None."""


@inlined
def _record_step(discount: float, floats: Floats, integers: Ints) -> None:
    """Add a lane's reward to its return, and set its action to the next entry to look up."""
    floats[_RETURN] += floats[_WEIGHT] * floats[_REWARD]
    floats[_WEIGHT] *= discount
    integers[_ROW] += 1
    state_index, held_entry = integers[_STATE_INDEX], integers[_HELD_ENTRY]
    is_holding = state_index == integers[HOLD_INDEX]
    integers[HOLD_INDEX] = state_index if is_holding else -1
    integers[_ACTION] = max(held_entry if is_holding else state_index, 0)
    is_complete = integers[_ROW] >= integers[END_ROW]
    integers[_HAS_ENDED] = integers[_DONE_FLAGS] | is_complete | (state_index < 0)


@kernel
def _move_lane(lanes: Floats | Ints, source: int, destination: int) -> None:
    for field in range(len(lanes)):
        lanes[field, destination] = lanes[field, source]


@kernel
def _run_trajectories(
    step: StepFunction,
    step_lanes: LaneStepFunction,
    allowed: ActionMaskFunction,
    mask_size: int,
    parameters: Floats,
    layout: Floats,
    action_table: Ints,
    state_count: int,
    discount: float,
    is_batched: bool,
    initial_states: Floats,
    schedules: Ints,
    first_actions: Ints,
    width: int,
    disturbances: Floats,
    state_rows: Floats,
    floats: Floats,
    integers: Ints,
    outcomes: Floats,
) -> bool:
    """Fill `outcomes`, and return False after a fault.

    If `is_batched`, `floats` ends with the disturbances and the states. Otherwise it ends with the
    observations, and `step` advances `state_rows`.
    """
    state_offset = _FLOAT_FIELD_COUNT + is_batched * disturbances.shape[1]
    lane_disturbances, states = floats[_FLOAT_FIELD_COUNT:state_offset], floats[state_offset:]
    rows, actions, state_indices = integers[_ROW], integers[_ACTION], integers[_STATE_INDEX]
    rewards, done_flags, has_ended = floats[_REWARD], integers[_DONE_FLAGS], integers[_HAS_ENDED]
    lane_count, next_trajectory, is_first_pass = LANE_COUNT, 0, True
    while True:
        needs_scan = is_first_pass or has_nonzero(has_ended, lane_count)
        for lane in range(lane_count - 1 if needs_scan else -1, -1, -1):
            if has_ended[lane]:
                if state_indices[lane] < 0 and not done_flags[lane]:
                    return False
                trajectory = integers[_TRAJECTORY, lane]
                outcomes[0, trajectory] = floats[_RETURN, lane]
                outcomes[1, trajectory] += rows[lane]
                outcomes[2, trajectory] = done_flags[lane]
            elif not is_first_pass:
                continue
            while next_trajectory < first_actions.size and first_actions[next_trajectory] < 0:
                next_trajectory += 1
            if next_trajectory == first_actions.size:  # keep the active lanes contiguous
                lane_count -= 1
                _move_lane(floats, lane_count, lane)
                _move_lane(integers, lane_count, lane)
                copy_values(state_rows[lane_count], state_rows[lane])
                continue
            start, action = next_trajectory // width, first_actions[next_trajectory]
            if is_batched:
                load_lane(states, lane, initial_states[start])
            else:
                copy_values(initial_states[start], state_rows[lane])
            for field in range(SCHEDULE_SIZE):
                integers[field, lane] = schedules[start, field]
            actions[lane], integers[_HELD_ENTRY, lane] = action, state_count + action
            floats[_RETURN, lane], floats[_WEIGHT, lane] = 0.0, 1.0
            integers[_TRAJECTORY, lane], outcomes[1, next_trajectory] = next_trajectory, -rows[lane]
            next_trajectory += 1
        if not lane_count:
            return True

        lanes, is_first_pass = range(to_unsigned(lane_count)), False
        if is_batched:
            for entry in range(to_unsigned(len(lane_disturbances))):
                for index in lanes:
                    lane_disturbances[entry, index] = disturbances[to_unsigned(rows[index]), entry]
            step_lanes(
                parameters, states, actions, lane_disturbances, rewards, done_flags, lane_count
            )
        else:
            for index in lanes:
                state, disturbance = state_rows[index], disturbances[to_unsigned(rows[index])]
                rewards[index], done_flags[index] = step(
                    parameters, state, actions[index], disturbance
                )
            for entry in range(to_unsigned(len(layout))):
                for index in lanes:
                    states[entry, index] = state_rows[index, entry]
        locate_lanes(layout, states, state_indices, lane_count)
        map_lanes(_record_step, lane_count, (discount,), (floats, integers), ())
        for index in lanes:
            actions[index] = action_table[to_unsigned(actions[index])]
        for lane in range(lane_count if mask_size else 0):
            if not has_ended[lane]:
                state = state_rows[lane]
                for field in range(len(states) if is_batched else 0):
                    state[field] = states[field, lane]
                actions[lane] = find_allowed_action(
                    allowed, parameters, state, actions[lane], mask_size
                )
                if actions[lane] < 0:
                    return False
