"""Local search, with the exact model, for the best policy under a state aggregation."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from plants.arrays import Floats, Ints
from qcontrol.learning.dynamic_programming.mdp import TabularMDP
from qcontrol.learning.dynamic_programming.solver import evaluate_policy, solve

_DISCOUNT = 1 - 1e-6  # approximates the average reward, and is defined for every chain
_MIN_STATE_WEIGHT = 1e-9  # for a state that the policy never reaches
_MAX_SINGLE_CHANGES = 12
_MAX_ITERATIONS = 200


def optimize_aggregated_policy(mdp: TabularMDP, buckets: Ints, initial_policy: Ints) -> float:
    """Return the best average reward found for a policy with one action in each bucket.

    The exact problem is NP-hard. Hill climbing starts from `initial_policy`, and from the optimal
    action values averaged over each bucket, so the result is the reward of an actual policy.

    Parameters
    ----------
    mdp : TabularMDP
        The model of a plant that never terminates and allows every action.
    buckets : ndarray
        The bucket of each row of `mdp`.
    initial_policy : ndarray
        An action for each bucket.
    """
    search = _PolicySearch(mdp, buckets, len(initial_policy))
    averaged_policy = search.evaluate_actions(solve(mdp).actions[mdp.rows])[1].argmax(axis=1)
    return max(
        evaluate_policy(mdp, search.improve_policy(policy)[buckets])
        for policy in (initial_policy, averaged_policy)
    )


class _PolicySearch:
    def __init__(self, mdp: TabularMDP, buckets: Ints, bucket_count: int) -> None:
        self._buckets, self._bucket_count = buckets[mdp.rows], bucket_count
        self._action_count = mdp.action_count
        state_count, pair_count = len(mdp.rows), len(mdp.pair_actions)
        state_indices = np.zeros(mdp.grid.size, dtype=np.int64)
        state_indices[mdp.rows] = np.arange(state_count)
        successors = state_indices[mdp.base_rows[:, np.newaxis] + mdp.offsets[mdp.pair_patterns]]
        probabilities = np.tile(mdp.probabilities, pair_count)
        row_pointers = np.arange(pair_count + 1) * successors.shape[1]
        self._transitions = sparse.csr_array(
            (probabilities, successors.ravel(), row_pointers), shape=(pair_count, state_count)
        )
        self._transitions.sum_duplicates()
        self._rewards = (mdp.rewards @ mdp.probabilities)[mdp.pair_patterns]
        self._first_pairs, self._start_distribution = (
            mdp.pair_starts[:-1],
            mdp.start_probabilities[mdp.rows],
        )

    def evaluate_actions(self, actions: Ints) -> tuple[float, Floats]:
        """Return a policy's reward, and the occupancy-weighted advantages in each bucket."""
        pairs = self._first_pairs + actions
        system = sparse.eye_array(len(pairs)) - _DISCOUNT * self._transitions[pairs]
        factorization: Any = splu(system.tocsc())
        values = factorization.solve(self._rewards[pairs])
        occupancy = (1 - _DISCOUNT) * factorization.solve(self._start_distribution, "T")
        q = self._rewards + _DISCOUNT * (self._transitions @ values)
        state_advantages = q.reshape(-1, self._action_count) - values[:, np.newaxis]
        advantages = np.zeros((self._bucket_count, self._action_count))
        weights = (occupancy + _MIN_STATE_WEIGHT)[:, np.newaxis]
        np.add.at(advantages, self._buckets, weights * state_advantages)
        return float(occupancy @ self._rewards[pairs]), advantages

    def improve_policy(self, policy: Ints) -> Ints:
        """Accept the first candidate that raises the reward, until none does."""
        reward, advantages = self.evaluate_actions(policy[self._buckets])
        for _ in range(_MAX_ITERATIONS):
            for candidate in self._generate_candidates(policy, advantages, 1e-7 * abs(reward)):
                new_reward, new_advantages = self.evaluate_actions(candidate[self._buckets])
                if new_reward > reward + 1e-8 * abs(reward):
                    policy, reward, advantages = candidate, new_reward, new_advantages
                    break
            else:
                break
        return policy

    def _generate_candidates(
        self, policy: Ints, advantages: Floats, min_advantage: float
    ) -> Iterator[Ints]:
        """Yield greedy changes to all improvable buckets, to the top half, ..., then to one."""
        max_advantages = advantages.max(axis=1)
        ranked_buckets = np.argsort(-max_advantages)[: (max_advantages > min_advantage).sum()]
        while len(ranked_buckets) > 1:
            candidate = policy.copy()
            candidate[ranked_buckets] = advantages[ranked_buckets].argmax(axis=1)
            yield candidate
            ranked_buckets = ranked_buckets[: len(ranked_buckets) // 2]
        change_count = min((advantages > min_advantage).sum(), _MAX_SINGLE_CHANGES)
        for flat_index in np.argsort(-advantages, axis=None)[:change_count]:
            candidate = policy.copy()
            candidate[flat_index // self._action_count] = flat_index % self._action_count
            yield candidate
