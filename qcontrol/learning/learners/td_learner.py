"""The TD learner: it owns the arrays of the compiled loop, and runs that loop in chunks."""

import math
import time
from contextlib import suppress
from typing import Any

import numba
import numpy as np

from plants.arrays import Bools, Floats, Ints
from plants.base import ACTION_MASK_FUNCTION_TYPE, STEP_FUNCTION_TYPE, TRUNCATED, Plant
from plants.errors import InputError
from plants.jit import get_typed_entry_point
from qcontrol.discretizer.grid import Discretizer
from qcontrol.learning.dynamic_programming.tabulate import compute_action_mask, get_state_rows
from qcontrol.learning.learners import td_loop
from qcontrol.learning.learners.base import Checkpoint, Learner
from qcontrol.learning.learners.dyna import OUTCOME, OUTCOME_COUNT, PAIR, PAIR_COUNT, DynaModel
from qcontrol.learning.learners.learning_curve import EpisodeHistory, LearningCurve, create_history
from qcontrol.learning.learners.updates import (
    GREEDY_CACHE_ENTRY,
    NO_ACTION,
    TRANSITION,
    AgentConfig,
    QTables,
)
from qcontrol.learning.simulation.faults import SUCCESS, raise_fault, translate_index_error
from qcontrol.learning.simulation.random_blocks import (
    EXPLORATION_STREAM,
    TRAINING_STREAM,
    UNLIMITED,
)
from qcontrol.learning.simulation.state import (
    NO_STATE,
    DisturbanceSupplier,
    Records,
    copy_with_cache_padding,
)
from qcontrol.learning.simulation.stateful_plant import StatefulPlant, get_lane_count
from qcontrol.memory import require_memory, require_table_memory

_CHUNK_SECONDS, _MAX_CHUNK_UPDATES = 0.025, 3_000_000
_SEGMENT_STEPS = 1000  # replace an episode in the learning curve of a continuing task
MIN_MODEL_HEADROOM = 4096
_FIRST_PEAK_STEP = 1024
_EPISODE_TIMEOUT_STEPS = 10_000_000
_MAX_PRELOADED_PAIRS = 1_000_000
_MAX_MASK_STATE_VALUES = 2**22

# The record types of a checkpoint. Their field names are saved keys.
_SAVED_GREEDY_CACHE = [("value", "f8"), ("ceiling", "f8"), ("action", "i8"), ("arrivals", "i8")]
_SAVED_TRANSITION = [
    ("reward", "f8"),
    ("cell", "i8"),
    ("following", "i8"),
    ("action", "i4"),
    ("ending", "i4"),
]
_SAVED_PAIR = [("cell", "i8"), ("action", "i8"), ("count", "i8"), ("first", "i8")]
_SAVED_OUTCOME = [("following", "i8"), ("count", "i8"), ("reward", "f8"), ("next", "i8")]


class TDLearner(Learner):
    """A Q table trained by temporal-difference learning along one trajectory."""

    def __init__(
        self,
        plant: Plant,
        grid: Discretizer,
        seed: int,
        config: AgentConfig,
        *,
        learning_rate: Floats,
        epsilon: Floats,
        initial_value: float,
        buffer_capacity: int,
    ) -> None:
        table_count, has_target = 1 + config.is_double, bool(config.target_interval)
        buffer_bytes = buffer_capacity * TRANSITION.itemsize
        require_memory(
            buffer_bytes, f"A replay buffer of {buffer_capacity:,} steps", "Lower `capacity`."
        )
        array_count = 2 + table_count * (2 + has_target) + bool(config.planning_steps)
        require_table_memory(
            grid.size, plant.action_count, 8 * array_count + 4, 64 * grid.size + buffer_bytes
        )
        super().__init__(plant, grid)
        self.config = config
        self._schedules = learning_rate, epsilon
        self._supplier = DisturbanceSupplier(plant, grid, TRAINING_STREAM, seed)
        self._compiled_loop: Any = None
        self._chunk_steps = 1
        self._is_continuing = plant.max_steps is None and not plant.terminates

        shape = table_count, *self.q.shape
        self.values: Floats = np.full(shape, float(initial_value))
        self.update_counts: Ints = np.zeros(shape, np.int64)
        if not td_loop.has_any_option(config):
            self.visits = self.update_counts[0]
        self.target_values: Floats = _allocate_if(has_target, shape, np.float64)
        self.target_sync_period: Ints = _allocate_if(has_target, (grid.size,), np.int64) - 1
        self.action_mask: Bools = ~_allocate_if(config.has_mask, self.q.shape, np.bool_)
        self.greedy_cache: Any = np.zeros(grid.size, GREEDY_CACHE_ENTRY)
        self.greedy_cache["value"] = self.greedy_cache["second_best_bound"] = initial_value
        self.warm_start_mask: Bools = np.zeros((0, 0), np.bool_)
        self.warm_start_steps = 0
        self.replay_buffer: Any = np.zeros(buffer_capacity, TRANSITION)
        self.model_pair_numbers: Ints = _allocate_if(
            bool(config.planning_steps), self.q.shape, np.int64
        )
        self.model_pairs: Records = np.zeros(0, PAIR)
        self.model_outcomes: Records = np.zeros(0, OUTCOME)
        self.model_sizes = np.zeros(2, dtype=np.int64)
        self.history_sums, self.history_counters = create_history()
        self.episode_record: Ints = np.zeros(0, dtype=np.int64)  # of a stateful plant
        seed_sequence = np.random.SeedSequence([EXPLORATION_STREAM, seed])
        self.rng_state = copy_with_cache_padding(seed_sequence.generate_state(1, "u8"))
        self.state = self._supplier.simulation.state
        self.clips = self._supplier.simulation.clip_counts
        self.counters = np.zeros(td_loop.PENDING_UPDATES + 1, dtype=np.int64)
        self.counters[[td_loop.STATE_INDEX, td_loop.ACTION]] = NO_STATE, NO_ACTION
        self.segment_sums = np.zeros(td_loop.START_VALUE + 1)
        # The state for which each row's mask was last computed. Only a finite plant repeats states.
        memo_shape = grid.size, len(self.state)
        has_memo = (
            config.has_mask
            and not isinstance(plant, StatefulPlant)
            and all(axis.whole for axis in plant.observed)
            and math.prod(memo_shape) <= _MAX_MASK_STATE_VALUES
        )
        self._mask_states: Floats = _allocate_if(has_memo, memo_shape, np.float64) + np.nan
        if config.has_mask:
            self._preload_action_mask()

    def run_chunk(self, steps: int, episodes: int) -> None:
        """Train for one chunk, or until the totals reach `steps` or `episodes`."""
        plant, config = self.plant, self.config
        if steps >= UNLIMITED and plant.max_steps is None:
            self._check_episode_timeout()
        next_peak_step = _FIRST_PEAK_STEP << len(self.peak_values)
        # The measured step rate overestimates the rate after replay starts.
        updates_per_step = (1 + config.replay_batch_size) * config.n_step + config.planning_steps
        chunk_steps = min(
            self._chunk_steps,
            self._reserve_model_capacity(),
            _MAX_CHUNK_UPDATES // updates_per_step + 1,
        )
        start_step, start_time = self.steps, time.perf_counter()
        self._run_steps(min(steps, next_peak_step, self.steps + chunk_steps), episodes)
        self.steps = int(self.counters[td_loop.STEPS])
        self.episodes = int(self.counters[td_loop.EPISODES])
        step_rate = (self.steps - start_step) / max(time.perf_counter() - start_time, 1e-6)
        self._chunk_steps = max(1, min(int(step_rate * _CHUNK_SECONDS), 16 * self._chunk_steps))
        if self.steps >= next_peak_step:
            peak_value = max(self.values.max(), -self.values.min())
            self.peak_values = np.append(self.peak_values, peak_value)

    def sync_q_table(self) -> None:
        """Set `q` to the mean of the tables, with minus infinity for masked actions."""
        self.q = self.values.mean(axis=0) if self.config.is_double else self.values[0].copy()
        if self.config.has_mask:
            self.q[~self.action_mask & (self.visits == 0)] = -np.inf
        if isinstance(self.plant, StatefulPlant):
            self.episode_record = self.plant.get_episode_record()

    def get_greedy_actions(self) -> Ints:
        """Return each state's first best visited action or, if none, its first allowed one."""
        is_visited = self.visits > 0
        if self.warm_start_mask.size:
            is_visited |= self.warm_start_mask
        best_visited = np.where(is_visited, self.q, -np.inf).argmax(axis=1)
        first_allowed = np.isfinite(self.q).argmax(axis=1)
        return np.asarray(np.where(is_visited.any(axis=1), best_visited, first_allowed))

    def load_table(self, q: Floats, visits: Ints | None) -> None:
        """Warm-start from `q`. `visits` marks the valid entries and advances the schedules."""
        self.warm_start_mask = np.isfinite(q) if visits is None else np.isfinite(q) & (visits > 0)
        np.copyto(self.values, q, where=self.warm_start_mask)
        self._reset_greedy_cache()
        if visits is not None:
            self.visits[:] = visits
            self.warm_start_steps = int(visits.sum())
            self.update_counts[:] = visits // len(self.values)
            self.greedy_cache["state_visit_count"] = visits.sum(axis=1)

    def get_curve(self) -> LearningCurve:
        """Return the learning curve."""
        return LearningCurve.from_history(EpisodeHistory(self.history_sums, self.history_counters))

    def get_checkpoint(self) -> Checkpoint:
        """Return the state needed to resume, by saved key. `q` is derived from it."""
        return super().get_checkpoint() | {
            "values": self.values,
            "updates": self.update_counts,
            "frozen": self.target_values,
            "frozen_in": self.target_sync_period,
            "permitted": self.action_mask,
            "leaders": self.greedy_cache.view(_SAVED_GREEDY_CACHE),
            "inherited": self.warm_start_mask,
            "inherited_steps": self.warm_start_steps,
            "log": self.replay_buffer.view(_SAVED_TRANSITION),
            "model_place": self.model_pair_numbers,
            "model_pairs": self.model_pairs.view(_SAVED_PAIR),
            "model_outcomes": self.model_outcomes.view(_SAVED_OUTCOME),
            "model_used": self.model_sizes,
            "history_sums": self.history_sums,
            "history_counters": self.history_counters,
            "peaks": self.peak_values,
            "episode": self.episode_record,
            "random": self.rng_state,
            "state": self.state,
            "place": self.counters,
            "sums": self.segment_sums,
        }

    def restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Restore `checkpoint`, and replay the unfinished episode of a stateful plant."""
        super().restore_checkpoint(checkpoint)
        self.warm_start_mask = np.array(checkpoint["inherited"], np.bool_)
        self.warm_start_steps = int(checkpoint["inherited_steps"])
        # NumPy converts records by field position, not by name.
        self.model_pairs = np.array(checkpoint["model_pairs"], PAIR)
        self.model_outcomes = np.array(checkpoint["model_outcomes"], OUTCOME)
        self.peak_values = np.array(checkpoint["peaks"], np.float64)
        self.episode_record = np.array(checkpoint["episode"], np.int64)
        self._reset_greedy_cache()  # earlier versions did not maintain it with options
        self._restore_episode()

    def _run_steps(self, max_steps: int, max_episodes: int) -> None:
        """Advance `counters` to at most `max_steps` and `max_episodes`."""
        plant = self.plant
        simulation, end_step, end_episode = self._supplier.load_blocks(self.steps, self.episodes)
        arguments = (
            simulation,
            *self._get_learning_arguments(),
            self._mask_states,
            self.segment_sums,
            plant.max_steps or UNLIMITED,
            _SEGMENT_STEPS if self._is_continuing else UNLIMITED,
            min(max_steps, end_step),
            min(max_episodes, end_episode),
        )
        if self._compiled_loop is None:
            argument_types = map(numba.typeof, arguments)
            self._compiled_loop = get_typed_entry_point(
                td_loop.select_td_loop(self.config),
                (STEP_FUNCTION_TYPE, ACTION_MASK_FUNCTION_TYPE, *argument_types),
            )
        with translate_index_error(plant, self._describe_location):
            status = self._compiled_loop(plant.step, plant.allowed, *arguments)
        if status != SUCCESS:
            step, episode = self.counters[[td_loop.STEPS, td_loop.EPISODES]] + 1
            raise_fault(plant, status, self.state, f"at step {step:,} (episode {episode:,})")

    def _get_learning_arguments(self) -> tuple[Any, ...]:
        """Return the arguments that every compiled loop takes, in order."""
        tables = QTables(
            self.values,
            self.update_counts,
            self.target_values,
            self.target_sync_period,
            self.action_mask,
            self.greedy_cache,
            *self._schedules,
            self.rng_state,
        )
        model = DynaModel(
            self.model_pair_numbers, self.model_pairs, self.model_outcomes, self.model_sizes
        )
        history = EpisodeHistory(self.history_sums, self.history_counters)
        return self.config, tables, self.visits, self.replay_buffer, model, history, self.counters

    def _restore_episode(self) -> None:
        if (
            not isinstance(self.plant, StatefulPlant)
            or self.counters[td_loop.STATE_INDEX] == NO_STATE
        ):
            return
        if not self.plant.replay_episode(self.episode_record, self.state):
            # The environment is not reproducible, so truncate the unfinished episode.
            self.replay_buffer[(self.steps - 1) % len(self.replay_buffer)]["done_flags"] |= (
                TRUNCATED
            )
            self.counters[td_loop.STATE_INDEX :] = NO_STATE, NO_ACTION, 0, 0, 0
            self.segment_sums[:] = 0

    def _reset_greedy_cache(self) -> None:
        values, cache = self.values[0], self.greedy_cache
        if self.config.has_mask:
            values = np.where(self.action_mask, values, -np.inf)
        cache["action"] = values.argmax(axis=1)
        cache["value"] = cache["second_best_bound"] = values.max(axis=1)

    def _check_episode_timeout(self) -> None:
        # Exploring the whole table can take a number of steps quadratic in its size.
        timeout = max(_EPISODE_TIMEOUT_STEPS, 0 if self._is_continuing else self.q.size**2)
        if self.counters[td_loop.EPISODE_STEP] > timeout:
            raise InputError(
                f"An episode of {self.plant.name} has not ended in {timeout:,} steps. Pass "
                "`steps` instead of `episodes`, or set the plant's max_steps."
            )

    def _describe_location(self) -> str:
        """Describe where an exception aborted a chunk, before `counters` was written."""
        step_count = int(self.greedy_cache["state_visit_count"].sum()) - self.warm_start_steps
        return f"at step {step_count + 1:,}, in state {self.state}"

    def _reserve_model_capacity(self) -> int:
        """Grow the Dyna-Q model if necessary, and return the number of steps that must fit."""
        if not self.config.planning_steps:
            return UNLIMITED
        pair_count = int(self.model_sizes[PAIR_COUNT])
        outcome_count = int(self.model_sizes[OUTCOME_COUNT])
        overshoot = get_lane_count(self.plant)  # the last vector step is completed
        pair_count, outcome_count = pair_count + overshoot, outcome_count + overshoot
        self.model_pairs = _grow_records(self.model_pairs, pair_count)
        self.model_outcomes = _grow_records(self.model_outcomes, outcome_count)
        return min(len(self.model_pairs) - pair_count, len(self.model_outcomes) - outcome_count)

    def _preload_action_mask(self) -> None:
        """Read a finite plant's mask, so that the policy respects it in unvisited states too."""
        if self.q.size > _MAX_PRELOADED_PAIRS or isinstance(self.plant, StatefulPlant):
            return
        state_count = np.prod([axis.high - axis.low + 1 for axis in self.plant.observed])
        if state_count <= _MAX_PRELOADED_PAIRS:
            with suppress(InputError):
                states = self.plant.enumerate_states()
                mask = compute_action_mask(self.plant, states)
                self.action_mask[get_state_rows(self.grid, states)] = mask
                self._reset_greedy_cache()


def _allocate_if(is_enabled: bool, shape: tuple[int, ...], dtype: Any) -> Any:
    """Return zeros or, for a disabled option, an empty array of the same numba type."""
    return np.zeros(shape if is_enabled else (0,) * len(shape), dtype)


def _grow_records(records: Records, used_count: int) -> Records:
    if len(records) - used_count >= MIN_MODEL_HEADROOM:
        return records
    capacity = 2 * (used_count + MIN_MODEL_HEADROOM)
    require_memory(capacity * records.itemsize, "The Dyna-Q model", "Use fewer buckets.")
    resized = np.zeros(capacity, records.dtype)
    resized[: len(records)] = records
    return resized
