"""Rollout policy iteration with common random numbers.

At a visited state, every candidate action is simulated against the same disturbances, so the noise
cancels in the comparison. Monte Carlo returns avoid bootstrapping through aliased states.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numba
import numpy as np

from plants.arrays import Floats, Ints
from plants.base import (
    ACTION_MASK_FUNCTION_TYPE,
    STEP_FUNCTION_TYPE,
    ActionMaskFunction,
    Plant,
    StepFunction,
)
from plants.errors import InputError, require_integer, require_number
from plants.jit import (
    INT_MATRIX,
    INT_VECTOR,
    MATRIX,
    VECTOR,
    copy_values,
    get_typed_entry_point,
    kernel,
)
from qcontrol.discretizer.grid import Discretizer
from qcontrol.discretizer.lookup import count_clips, locate_state
from qcontrol.learning.learners.base import Checkpoint, Learner
from qcontrol.learning.simulation.faults import translate_index_error
from qcontrol.learning.simulation.trajectories import (
    END_ROW,
    HOLD_INDEX,
    SCHEDULE_SIZE,
    START_ROW,
    find_allowed_action,
    get_mask_size,
    select_lane_step,
    simulate_trajectories,
)
from qcontrol.parallel import map_in_threads

DEFAULT_ROUND_STEPS = 3_200_000
# A round is a fixed number of shards, each with its own random stream and the same policy, so the
# result does not depend on the thread count.
_SHARD_COUNT = 8
_MAX_SAMPLES_PER_EPISODE = 3  # per state; bounds a round in which a rare state becomes frequent
_SAMPLE_WINDOW = 20  # the maximum effective sample size of a mean, in units of `min_samples`
_COUNT, _SUM, _SUM_OF_SQUARES = range(3)  # indices into the advantage statistics
_MIN_BUFFERED_SAMPLES = 2048  # enough to make the time to empty the lanes negligible


@dataclass(frozen=True, eq=False)
class PairedRollouts:
    """Rollout policy iteration with common random numbers, at the states that the policy visits.

    The table holds advantages: an action's return minus that of the policy's action, averaged
    since the state's action last changed.

    Parameters
    ----------
    horizon : int, default 100
        The number of steps for which each branch follows the policy.
    discount : float, default 1
    hold : bool, default False
        Hold the candidate action until the state changes, instead of for one step. Use it when a
        step is short relative to the time spent in a bucket.
    min_samples : int, default 50
        The minimum sample count before a state changes its action.
    confidence : float, default 1.5
        The advantage that a new action must have, in standard errors.
    initial : int or array of int, default 0
        The initial action of all states, or of each. Rarely visited states keep it.
    neighbours : array of int, shape (actions, candidates), optional
        The candidates to compare with each action, padded with -1. By default all actions.
    round_steps : int, default 3,200,000
        The approximate number of plant steps between policy improvements. Lower it for a small
        budget.
    workers : int, optional
        The number of threads. By default one for each core.

    References
    ----------
    Tesauro and Galperin (1996), "On-line policy improvement using Monte-Carlo search", NIPS 9.

    Examples
    --------
    >>> import plants, qcontrol
    >>> corridor = plants.GridWorld("SG", max_steps=10)
    >>> result = qcontrol.train(corridor, qcontrol.PairedRollouts(horizon=5), episodes=200)
    >>> print(result.arrows())
    > G
    """

    horizon: int = 100
    discount: float = 1.0
    hold: bool = False
    min_samples: int = 50
    confidence: float = 1.5
    initial: int | Ints = 0
    neighbours: Ints | None = None
    round_steps: int = DEFAULT_ROUND_STEPS
    workers: int | None = None

    def __post_init__(self) -> None:
        require_integer("horizon", self.horizon, at_least=1)
        require_integer("min_samples", self.min_samples, at_least=2)
        require_integer("round_steps", self.round_steps, at_least=1)
        require_number("discount", self.discount, at_least=0, at_most=1)
        require_number("confidence", self.confidence, at_least=0)

    def create_learner(self, plant: Plant, grid: Discretizer, seed: int) -> RolloutLearner:
        """Validate the hyperparameters against `plant` and return a new learner."""
        return RolloutLearner(self, plant, grid, seed)


class _ShardResult(NamedTuple):
    advantage_sums: Floats
    state_visits: Ints
    clip_counts: Ints
    step_count: int  # -1 after a fault


class _SampleBuffer(NamedTuple):
    """The visited states at which the candidates are compared, with one row per sample."""

    states: Floats
    state_indices: Ints
    schedules: Ints
    first_actions: Ints  # one per candidate; -1 if it is masked or the policy's action
    policy_returns: Floats


class RolloutLearner(Learner):
    """A table trained by `PairedRollouts`, one round per chunk.

    Attributes
    ----------
    policy : ndarray of int
        Each state's current action.
    advantage_sums : ndarray, shape (states, candidates, 3)
        The count, sum and sum of squares of the sampled advantages.
    state_visits : ndarray of int
        Each state's visit count, excluding branches.
    """

    def __init__(self, agent: PairedRollouts, plant: Plant, grid: Discretizer, seed: int) -> None:
        super().__init__(plant, grid)
        if plant.max_steps is None:
            raise InputError("PairedRollouts requires a plant with `max_steps`; got None.")
        self.agent, self.seed, self.episode_length = agent, seed, plant.max_steps
        action_count = plant.action_count
        if agent.neighbours is None:
            self._neighbours = np.tile(np.arange(action_count), (action_count, 1))
        else:
            self._neighbours = np.array(agent.neighbours)
        initial = np.asarray(agent.initial)
        if initial.shape not in ((), (grid.size,)) or len(self._neighbours) != action_count:
            raise InputError(
                f"`initial` and `neighbours` must match {grid.size} states and {action_count} "
                f"actions; got shapes {initial.shape} and {self._neighbours.shape}."
            )
        min_action, max_action = initial.min(), max(initial.max(), self._neighbours.max())
        if not 0 <= min_action <= max_action < action_count:
            raise InputError(
                f"`initial` and `neighbours` must hold actions in [0, {action_count - 1}]; "
                f"got {min_action} to {max_action}."
            )
        self.policy = np.broadcast_to(initial, grid.size).astype(np.int64)
        self.advantage_sums = np.zeros((grid.size, self._neighbours.shape[1], 3))
        self.state_visits = np.zeros(grid.size, dtype=np.int64)

    def run_chunk(self, steps: int, episodes: int) -> None:
        """Run one round. The totals may exceed `steps` and `episodes` by part of it."""
        # Rounds at most double in size, because early ones estimate an episode's cost poorly.
        episode_budget = (
            self.agent.round_steps // _SHARD_COUNT * self.episodes // max(self.steps, 1)
        )
        episodes_per_shard = max(1, min(episode_budget, self.episodes // _SHARD_COUNT))
        # About one sample per episode from each state, regardless of its visit frequency.
        sampling_rates = np.minimum(1, (self.episodes + 0.5) / (self.state_visits + 1))
        candidates = np.ascontiguousarray(self._neighbours[self.policy], dtype=np.int64)
        location = f"in the round after step {self.steps:,}"
        run_shard = functools.partial(
            self._run_shard, episodes_per_shard, sampling_rates, candidates
        )
        with translate_index_error(self.plant, lambda: location):
            shards = map_in_threads(run_shard, range(_SHARD_COUNT), workers=self.agent.workers)
        round_sums = np.sum([shard.advantage_sums for shard in shards], axis=0)
        if min(shard.step_count for shard in shards) < 0 or not np.isfinite(round_sums).all():
            raise InputError(
                f"{self.plant.name} returned a NaN or infinite observation or reward, or allowed "
                f"no action, {location}. End the episode when its state leaves the valid range."
            )
        for shard in shards:
            self.state_visits += shard.state_visits
            self.clips += shard.clip_counts
            self.steps += shard.step_count
        self.episodes += _SHARD_COUNT * episodes_per_shard
        self._improve_policy(candidates, round_sums)

    def get_greedy_actions(self) -> Ints:
        """Return the learned policy's action in each state."""
        return self.policy.copy()

    def get_checkpoint(self) -> Checkpoint:
        """Return the state needed to resume, by saved key."""
        return {
            "q": self.q,
            **super().get_checkpoint(),
            "seed": self.seed,
            "length": self.episode_length,
            "_neighbours": self._neighbours,
            "policy": self.policy,
            "tallies": self.advantage_sums,
            "arrivals": self.state_visits,
        }

    def restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Restore `checkpoint`, including the original seed and episode length."""
        super().restore_checkpoint(checkpoint)
        self.seed, self.episode_length = int(checkpoint["seed"]), int(checkpoint["length"])

    def _run_shard(
        self, episode_count: int, sampling_rates: Floats, candidates: Ints, shard_index: int
    ) -> _ShardResult:
        plant, agent, layout = self.plant, self.agent, self.grid.layout
        rng = np.random.default_rng([self.seed, self.episodes, shard_index])
        initial_states = plant.draw_starts(rng, episode_count).copy()
        stride = self.episode_length + agent.horizon
        disturbances = plant.draw_disturbances(rng, episode_count * stride)
        sampling_credits = rng.random(self.grid.size)
        sample_quotas = np.full(self.grid.size, _MAX_SAMPLES_PER_EPISODE * episode_count, np.int64)
        capacity = _MIN_BUFFERED_SAMPLES + min(self.episode_length, int(sample_quotas.sum()))
        state_size, candidate_count = initial_states.shape[1], candidates.shape[1]
        buffer = _SampleBuffer(
            np.empty((capacity, state_size)),
            np.empty(capacity, np.int64),
            np.empty((capacity, SCHEDULE_SIZE), np.int64),
            np.empty((capacity, candidate_count), np.int64),
            np.empty(capacity),
        )
        lane_step = select_lane_step(plant, state_size, disturbances.shape[1], self.steps)
        advantage_sums = np.zeros_like(self.advantage_sums)
        visit_counts, clip_counts = np.zeros_like(self.state_visits), np.zeros_like(self.clips)
        collect_samples: Any = get_typed_entry_point(_collect_samples, _SIGNATURE)
        episode = step_count = 0
        while episode < episode_count:
            episode, sample_count, policy_step_count = collect_samples(
                *(plant.step, plant.allowed, get_mask_size(plant), plant.parameters, layout),
                *(self.policy, candidates, initial_states, disturbances, episode),
                *(self.episode_length, agent.discount, agent.hold),
                *(sampling_rates, sampling_credits, sample_quotas, visit_counts, clip_counts),
                np.empty(stride),
                *buffer,
            )
            samples = _SampleBuffer._make(values[:sample_count] for values in buffer)
            branches = simulate_trajectories(
                plant,
                lane_step,
                layout,
                self.policy,
                agent.discount,
                initial_states=samples.states,
                schedules=samples.schedules,
                first_actions=samples.first_actions,
                disturbances=disturbances,
            )
            if policy_step_count < 0 or branches is None:
                return _ShardResult(advantage_sums, visit_counts, clip_counts, -1)
            step_count += policy_step_count + int(branches.lengths.sum())
            _add_advantages(samples, branches.returns, advantage_sums)
        return _ShardResult(advantage_sums, visit_counts, clip_counts, step_count)

    def _improve_policy(self, candidates: Ints, round_sums: Floats) -> None:
        sums, min_samples = self.advantage_sums, self.agent.min_samples
        sums += round_sums
        counts = np.maximum(sums[..., _COUNT], 1)
        means = sums[..., _SUM] / counts
        sampled = np.nonzero(round_sums[..., _COUNT])
        sampled_pairs = sampled[0], candidates[sampled]
        self.q[sampled_pairs] = means[sampled]
        self.visits[sampled_pairs] += round_sums[..., _COUNT][sampled].astype(np.int64)

        variances = np.maximum(sums[..., _SUM_OF_SQUARES] / counts - means**2, 0)
        margins = self.agent.confidence * np.sqrt(variances / counts)
        lower_bounds = np.where(counts >= min_samples, means - margins, 0)
        improved = np.flatnonzero(lower_bounds.max(axis=1) > 0)
        self.policy[improved] = candidates[improved, lower_bounds[improved].argmax(axis=1)]
        self.q[improved] = 0
        sums[improved] = 0
        # The policy also changes in other states, so old samples are down-weighted.
        sums *= np.minimum(1, _SAMPLE_WINDOW * min_samples / counts)[..., np.newaxis]


def _add_advantages(samples: _SampleBuffer, returns: Floats, advantage_sums: Floats) -> None:
    rows, columns = np.nonzero(samples.first_actions >= 0)
    offsets = 3 * (samples.state_indices[rows] * returns.shape[1] + columns)
    with np.errstate(all="ignore"):  # the caller reports a sum that is not finite
        advantages = returns[rows, columns] - samples.policy_returns[rows]
        for entry, values in ((_COUNT, 1.0), (_SUM, advantages), (_SUM_OF_SQUARES, advantages**2)):
            np.add.at(advantage_sums.reshape(-1), offsets + entry, values)


@kernel
def _collect_samples(
    step: StepFunction,
    allowed: ActionMaskFunction,
    mask_size: int,
    parameters: Floats,
    layout: Floats,
    policy: Ints,
    candidates: Ints,
    initial_states: Floats,
    disturbances: Floats,
    episode: int,
    episode_length: int,
    discount: float,
    hold: bool,
    sampling_rates: Floats,
    sampling_credits: Floats,
    sample_quotas: Ints,
    visit_counts: Ints,
    clip_counts: Ints,
    rewards: Floats,
    sample_states: Floats,
    state_indices: Ints,
    schedules: Ints,
    first_actions: Ints,
    policy_returns: Floats,
) -> tuple[int, int, int]:
    """Follow the policy from each initial state, in place, and sample a fraction of the visits.

    A sample's branches end one horizon after the policy stops holding its action. The branch with
    the policy's action is the episode itself, continued if necessary, so it is not simulated again.

    Return the next episode, the sample count, and the step count of the episodes and of that
    branch. The step count is -1 after a NaN observation or a state with no allowed action.
    """
    stride, sample_count, step_count = len(rewards), 0, 0
    horizon = stride - episode_length
    while episode < len(initial_states) and sample_count <= _MIN_BUFFERED_SAMPLES:
        state, first_row, first_sample = initial_states[episode], episode * stride, sample_count
        time, end_time, previous_index, first_held_sample, done_flags = 0, 0, -1, sample_count, 0
        while True:
            state_index = -1 if done_flags else locate_state(layout, state)
            if state_index < 0 and not done_flags:
                return episode, 0, -1
            is_visit, previous_index = state_index != previous_index or not hold, state_index
            if first_held_sample < sample_count and (is_visit or time == stride):
                end_time = min(time + horizon, stride)
                for sample in range(first_held_sample, sample_count):
                    schedules[sample, END_ROW] = first_row + end_time
                first_held_sample = sample_count
            if done_flags or time >= max(episode_length, end_time):
                break
            action = policy[state_index]
            if mask_size:
                action = find_allowed_action(allowed, parameters, state, action, mask_size)
                if action < 0:
                    return episode, 0, -1
            if time < episode_length:
                step_count += 1
                count_clips(layout, state, clip_counts)
                if is_visit:
                    visit_counts[state_index] += 1
                    sampling_credits[state_index] += sampling_rates[state_index]
                if sampling_credits[state_index] >= 1 and sample_quotas[state_index]:
                    sampling_credits[state_index] -= 1
                    sample_quotas[state_index] -= 1
                    sample, sample_count, end_time = sample_count, sample_count + 1, stride
                    copy_values(state, sample_states[sample])
                    state_indices[sample] = state_index
                    schedules[sample, START_ROW] = first_row + time
                    schedules[sample, HOLD_INDEX] = state_index if hold else -1
                    for column in range(candidates.shape[1]):
                        candidate = candidates[state_index, column]
                        is_compared = 0 <= candidate != action and allowed(
                            parameters, state, candidate
                        )
                        first_actions[sample, column] = candidate if is_compared else -1
            rewards[time], done_flags = step(
                parameters, state, action, disturbances[first_row + time]
            )
            time += 1
        for sample in range(first_sample, sample_count):
            start, stop = schedules[sample, START_ROW], schedules[sample, END_ROW]
            total, weight = 0.0, 1.0
            for reward in rewards[start - first_row : min(stop - first_row, time)]:
                total, weight, step_count = (
                    total + weight * reward,
                    weight * discount,
                    step_count + 1,
                )
            policy_returns[sample] = total
        episode += 1
    return episode, sample_count, step_count


_SIGNATURE = (
    *(STEP_FUNCTION_TYPE, ACTION_MASK_FUNCTION_TYPE, numba.int64, VECTOR, MATRIX),
    *(INT_VECTOR, INT_MATRIX, MATRIX, MATRIX, numba.int64),
    *(numba.int64, numba.float64, numba.boolean),
    *(VECTOR, VECTOR, INT_VECTOR, INT_VECTOR, INT_MATRIX, VECTOR),
    *(MATRIX, INT_VECTOR, INT_MATRIX, INT_MATRIX, VECTOR),
)
