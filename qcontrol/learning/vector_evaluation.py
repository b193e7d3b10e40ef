"""Monte Carlo evaluation of a policy on a vector environment."""

from collections.abc import Callable
from typing import Any

import numpy as np

from plants.arrays import Bools, Floats, Ints
from qcontrol.discretizer.grid import Discretizer
from qcontrol.discretizer.lookup import locate_rows
from qcontrol.learning.simulation.faults import (
    INVALID_OBSERVATION,
    INVALID_REWARD,
    NO_ALLOWED_ACTION,
    raise_fault,
)
from qcontrol.learning.simulation.random_blocks import EVALUATION_STREAM
from qcontrol.learning.simulation.state import NO_STATE
from qcontrol.learning.simulation.vector_plant import VectorPlant

type Policy = Ints | Callable[[Floats], int]  # an action index by state index, or from the state


def run_vector_episodes(
    plant: Any,
    grid: Discretizer,
    q: Floats,
    policy: Policy,
    episode_count: int,
    horizon: int,
    discount: float,
    seed: int,
) -> tuple[Floats, Ints, Bools]:
    """Return each episode's return, length and termination flag on the `VectorPlant` `plant`.

    Each round resets every lane and counts only its first episode. Counting the first episodes to
    finish would favour short ones, and their initial states would depend on the policy.
    """
    batch, lane_count = plant.batch, plant.lane_count
    shape = -(-episode_count // lane_count), lane_count
    returns, lengths = np.zeros(shape), np.zeros(shape, np.int64)
    terminated = np.zeros(shape, np.bool_)
    for round_index in range(shape[0]):
        plant.reset_lanes((EVALUATION_STREAM, seed, round_index))
        is_running = np.arange(lane_count) < episode_count - round_index * lane_count
        is_resetting = np.zeros(lane_count, np.bool_)
        for step in range(horizon):
            plant.step_lanes(_select_actions(plant, grid, q, policy, is_resetting, step))
            is_invalid = ~np.isfinite(batch.rewards)
            _check_lanes(plant, is_invalid, INVALID_REWARD, batch.next_states, step)
            returns[round_index, is_running] += discount**step * batch.rewards[is_running]
            lengths[round_index] += is_running
            terminated[round_index] |= is_running & batch.terminated
            is_done = batch.terminated | batch.truncated
            is_running &= ~is_done
            is_resetting = is_done & batch.resets_on_next_step
            if not is_running.any():
                break
    counted = slice(episode_count)
    return returns.ravel()[counted], lengths.ravel()[counted], terminated.ravel()[counted]


def _select_actions(
    plant: VectorPlant, grid: Discretizer, q: Floats, policy: Policy, is_resetting: Bools, step: int
) -> Ints:
    """Return each lane's action, with a masked one replaced by the best allowed one."""
    states = plant.batch.states
    state_indices, actions = np.zeros((2, len(states)), np.int64)
    locate_rows(grid.layout, states, state_indices, np.zeros_like(grid.clips))
    _check_lanes(plant, state_indices == NO_STATE, INVALID_OBSERVATION, states, step)
    lanes = np.flatnonzero(~is_resetting)  # the others ignore their action
    if callable(policy):
        actions[lanes] = [policy(state) for state in states[lanes]]
    else:
        actions[lanes] = policy[state_indices[lanes]]
    if plant.has_mask:
        masks = states[:, len(plant.observed) :] != 0
        _check_lanes(plant, ~masks.any(axis=1) & ~is_resetting, NO_ALLOWED_ACTION, states, step)
        for lane in lanes[~masks[lanes, actions[lanes]]]:
            candidates = np.flatnonzero(masks[lane])
            actions[lane] = candidates[q[state_indices[lane], candidates].argmax()]
    return actions


def _check_lanes(
    plant: VectorPlant, is_faulty: Bools, status: int, states: Floats, step: int
) -> None:
    if is_faulty.any():
        lane = int(is_faulty.argmax())
        location = f"at step {step + 1:,} of an evaluation, in sub-environment {lane}"
        raise_fault(plant, status, states[lane], location)
