"""TD learning on a vector environment: one table, and one trajectory in each lane.

After each vector step, the lanes update the table one after another, so no update is lost when
several visit the same state.
"""

import math
from typing import Any

import numba
import numpy as np

from plants.arrays import Floats, Ints
from plants.base import TERMINATED, TRUNCATED, Plant
from plants.errors import InputError
from plants.jit import get_typed_entry_point, inlined, kernel
from qcontrol.discretizer.grid import Discretizer
from qcontrol.discretizer.lookup import locate_and_count_clips
from qcontrol.learning.learners.base import Checkpoint
from qcontrol.learning.learners.dyna import DynaModel
from qcontrol.learning.learners.experience import Transition, learn_from_transition
from qcontrol.learning.learners.learning_curve import EpisodeHistory, record_episode
from qcontrol.learning.learners.td_learner import TDLearner
from qcontrol.learning.learners.td_loop import EPISODE_STEP, EPISODES, STEPS
from qcontrol.learning.learners.updates import (
    NO_ACTION,
    SARSA,
    AgentConfig,
    Clock,
    QTables,
    get_epsilon,
    get_greedy_value,
    select_epsilon_greedy_action,
    update_action_mask,
)
from qcontrol.learning.simulation.faults import (
    INVALID_OBSERVATION,
    INVALID_REWARD,
    NO_ALLOWED_ACTION,
    SUCCESS,
    raise_fault,
)
from qcontrol.learning.simulation.random_blocks import TRAINING_STREAM
from qcontrol.learning.simulation.state import NO_STATE, Records
from qcontrol.learning.simulation.stateful_plant import get_lane_count
from qcontrol.learning.simulation.vector_plant import LaneBatch, VectorPlant, is_action_allowed

# The current episode of a lane. Between two episodes, the state index is NO_STATE.
_EPISODE = np.dtype(
    [
        ("state_index", "i8"),
        ("step_count", "i8"),
        ("pending_updates", "i8"),
        ("total_reward", "f8"),
        ("epsilon_sum", "f8"),
        ("start_value", "f8"),
    ]
)


class VectorTDLearner(TDLearner):
    """A `TDLearner` with an equal part of the replay buffer for each lane."""

    plant: VectorPlant

    def __init__(
        self,
        plant: Plant,
        grid: Discretizer,
        seed: int,
        config: AgentConfig,
        *,
        buffer_capacity: int,
        **options: Any,
    ) -> None:
        lane_count = get_lane_count(plant)
        lane_capacity = max(config.n_step, -(-buffer_capacity // lane_count))
        super().__init__(
            plant, grid, seed, config, buffer_capacity=lane_count * lane_capacity, **options
        )
        self.replay_buffer = self.replay_buffer.reshape(lane_count, lane_capacity)
        self.visits = np.zeros_like(self.visits)  # never a view of the update counts
        self._seed = seed
        self._lane_steps = np.zeros(lane_count, np.int64)
        self._actions = np.zeros(lane_count, np.int64)
        self._episodes = np.zeros(lane_count, _EPISODE)
        self._episodes["state_index"] = NO_STATE

    def get_checkpoint(self) -> Checkpoint:
        """Return the state needed to resume, which excludes the unfinished episodes."""
        return super().get_checkpoint() | {"lane_steps": self._lane_steps}

    def restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Restore `checkpoint`, which must have the same number of lanes."""
        if (saved_count := len(checkpoint.get("lane_steps", ()))) != self.plant.lane_count:
            expected = f"num_envs={saved_count}" if saved_count else "a single environment"
            raise InputError(
                f"To resume, `plant` must match the training, which used {expected}; got "
                f"num_envs={self.plant.lane_count}. To transfer the table, pass the result to "
                "train as `start_from`."
            )
        super().restore_checkpoint(checkpoint)

    def _restore_episode(self) -> None:
        lane_count, capacity = self.replay_buffer.shape
        newest = np.arange(lane_count), (self._lane_steps - 1) % capacity
        self.replay_buffer["done_flags"][newest] |= TRUNCATED

    def _run_steps(self, max_steps: int, max_episodes: int) -> None:
        plant, counters = self.plant, self.counters
        arguments = (
            *self._get_learning_arguments(),
            self.grid.layout,
            self.clips,
            plant.parameters,
            plant.batch,
            self._episodes,
            self._lane_steps,
            self._actions,
        )
        if self._compiled_loop is None:
            signature = tuple(map(numba.typeof, arguments))
            self._compiled_loop = get_typed_entry_point(_advance_lanes, signature)
            plant.reset_lanes((TRAINING_STREAM, self._seed, self.steps))
            self._check_status(*self._compiled_loop(*arguments))
        while counters[STEPS] < max_steps and counters[EPISODES] < max_episodes:
            plant.step_lanes(self._actions)
            self._check_status(*self._compiled_loop(*arguments))
        counters[EPISODE_STEP] = self._episodes["step_count"].min()

    def _check_status(self, status: int, lane: int) -> None:
        if status != SUCCESS:
            batch, is_starting = self.plant.batch, self._episodes[lane]["state_index"] == NO_STATE
            state = (batch.states if is_starting else batch.next_states)[lane]
            location = f"at step {self.counters[STEPS] + 1:,}, in sub-environment {lane}"
            raise_fault(self.plant, status, state, location)


@inlined
def _get_clock(config: AgentConfig, counters: Ints) -> Clock:
    period = counters[STEPS] // config.target_interval if config.target_interval else 0
    return Clock(counters[STEPS], counters[EPISODES], period)


@kernel
def _select_action(config: AgentConfig, tables: QTables, clock: Clock, state_index: int) -> int:
    epsilon = get_epsilon(tables, clock, state_index)
    return select_epsilon_greedy_action(config, tables, state_index, epsilon)


@kernel
def _store_mask(
    config: AgentConfig, tables: QTables, parameters: Floats, state: Floats, state_index: int
) -> bool:
    return not config.has_mask or update_action_mask(
        config, tables, is_action_allowed, parameters, state, state_index
    )


@kernel
def _advance_lanes(
    config: AgentConfig,
    tables: QTables,
    visits: Ints,
    replay_buffers: Records,
    model: DynaModel,
    history: EpisodeHistory,
    counters: Ints,
    layout: Floats,
    clip_counts: Ints,
    parameters: Floats,
    batch: LaneBatch,
    episodes: Records,
    lane_steps: Ints,
    actions: Ints,
) -> tuple[int, int]:
    """Learn from `batch` and write the next `actions`. Return a status, and the lane at fault."""
    for lane in range(len(actions)):
        episode, action = episodes[lane], NO_ACTION
        state_index = episode["state_index"]
        if state_index != NO_STATE:
            reward, next_state = batch.rewards[lane], batch.next_states[lane]
            next_state_index = locate_and_count_clips(layout, next_state, clip_counts)
            if not math.isfinite(reward) or next_state_index == NO_STATE:
                return INVALID_OBSERVATION if math.isfinite(reward) else INVALID_REWARD, lane
            done_flags = TERMINATED if batch.terminated[lane] else TRUNCATED * batch.truncated[lane]
            clock = _get_clock(config, counters)
            tables.greedy_cache[state_index]["state_visit_count"] += 1
            visits[state_index, actions[lane]] += 1
            if done_flags != TERMINATED:
                if not _store_mask(config, tables, parameters, next_state, next_state_index):
                    return NO_ALLOWED_ACTION, lane
                if config.algorithm == SARSA:
                    action = _select_action(config, tables, clock, next_state_index)
            episode["pending_updates"] = learn_from_transition(
                config,
                tables,
                clock,
                model,
                replay_buffers[lane],
                lane_steps[lane] % replay_buffers.shape[1],
                lane_steps[lane],
                episode["pending_updates"],
                Transition(
                    state_index, actions[lane], reward, next_state_index, done_flags, action
                ),
            )
            counters[STEPS] += 1
            lane_steps[lane] += 1
            episode["step_count"] += 1
            episode["total_reward"] += reward
            episode["state_index"] = state_index = NO_STATE if done_flags else next_state_index
            if done_flags:
                record_episode(
                    history,
                    episode["step_count"],
                    episode["total_reward"],
                    episode["epsilon_sum"],
                    episode["start_value"],
                    done_flags & TERMINATED,
                )
                counters[EPISODES] += 1
                if batch.resets_on_next_step:
                    continue

        if state_index == NO_STATE:
            state_index = locate_and_count_clips(layout, batch.states[lane], clip_counts)
            if state_index == NO_STATE:
                return INVALID_OBSERVATION, lane
            if not _store_mask(config, tables, parameters, batch.states[lane], state_index):
                return NO_ALLOWED_ACTION, lane
            episode["state_index"], episode["step_count"], action = state_index, 0, NO_ACTION
            episode["total_reward"] = episode["epsilon_sum"] = 0.0
            episode["start_value"] = get_greedy_value(config, tables, state_index)
        clock = _get_clock(config, counters)
        episode["epsilon_sum"] += get_epsilon(tables, clock, state_index)
        if action == NO_ACTION:
            action = _select_action(config, tables, clock, state_index)
        actions[lane] = action
    return SUCCESS, 0
