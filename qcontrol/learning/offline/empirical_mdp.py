"""The empirical MDP of a transition log, and its fixed points.

A table needs no gradient steps: repeating the batch update is value iteration on this MDP.
"""

from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from plants.arrays import Bools, Floats
from plants.errors import InputError
from qcontrol.memory import require_table_memory
from qcontrol.readers.transitions.log import TransitionLog

# Maps action values to weights and an offset: V(s) = sum_a weights(s, a) * Q(s, a) + offset(s).
type ValueOperator = Callable[[Floats], tuple[Floats, Floats | float]]

_TOLERANCE = 1e-10
_EVALUATION_SWEEPS = 50  # with fixed weights, in each iteration
_MAX_ITERATIONS = 5000
_BYTES_PER_PAIR = 200


class EmpiricalMDP:
    """The counts, mean rewards and transition frequencies of a subset of a log.

    Only logged states have a row. One extra column of `transition_matrix` represents all other
    states, which are assigned the value of the worst logged state.

    Attributes
    ----------
    states : ndarray
        The grid state of each row.
    counts, rewards : ndarray, shape (rows, actions)
    support : ndarray of bool, shape (rows, actions)
        The pairs that occur in the subset.
    behaviour_policy : ndarray, shape (rows, actions)
        The logged action frequencies.
    """

    def __init__(
        self, log: TransitionLog, discount: float, subset: Bools | slice = slice(None)
    ) -> None:
        self.discount = discount
        self.states = np.unique(log.state)
        self._shape = state_count, action_count = len(self.states), len(log.action_values)
        require_table_memory(state_count, action_count, _BYTES_PER_PAIR)
        state_rows = np.full(log.grid.size, state_count)
        state_rows[self.states] = np.arange(state_count)
        self._pairs = state_rows[log.state[subset]] * action_count + log.action[subset]
        self._sample_rewards, self._is_nonterminal = log.reward[subset], ~log.terminated[subset]
        self._next_rows = state_rows[log.next_state[subset]]
        self.counts = self._sum_by_pair(None).astype(np.int64)
        self.support = self.counts > 0
        self.behaviour_policy = self.counts / np.maximum(self.counts.sum(axis=1, keepdims=True), 1)
        self.rewards = self._sum_by_pair(self._sample_rewards) / np.maximum(self.counts, 1)
        self._has_termination = self._sum_by_pair(~self._is_nonterminal) > 0
        pairs, next_rows = self._pairs[self._is_nonterminal], self._next_rows[self._is_nonterminal]
        self.transition_matrix = sparse.csr_array(
            (1 / self.counts.ravel()[pairs], (pairs, next_rows)),
            shape=(state_count * action_count, state_count + 1),
        )
        start_counts = np.bincount(
            state_rows[log.state[log.is_episode_start]], minlength=state_count
        )
        self.start_probabilities = start_counts / log.is_episode_start.sum()

    def solve_fixed_point(
        self, operator: ValueOperator, action_mask: Bools, *, is_pessimistic: bool = True
    ) -> tuple[Floats, Floats]:
        """Return the action values and state values at the fixed point of `operator`.

        Parameters
        ----------
        operator : callable
        action_mask : ndarray of bool, shape (rows, actions)
            The pairs to which `operator` may assign weight.
        is_pessimistic : bool, default True
            If False, unlogged states and actions have the value 0, as in a new table.
        """
        state_count, action_count = self._shape
        has_data = np.ones(state_count, dtype=bool)
        if is_pessimistic:
            has_data = (action_mask & self.support).any(axis=1)
            if self.discount == 1:
                has_data &= self._find_terminating_states(action_mask & self.support)
        is_unknown = np.append(~has_data, True)
        # Without discounting, the minimum value could decrease without limit, so a bound is used.
        fixed_bound = min(self.rewards.min(), 0) * state_count if is_pessimistic else 0.0
        uses_minimum = is_pessimistic and self.discount < 1 and has_data.any()
        values = np.zeros(state_count + 1)
        for _ in range(_MAX_ITERATIONS):
            next_values = (self.transition_matrix @ values).reshape(self._shape)
            q = self.rewards + self.discount * next_values
            weights, offset = operator(q)
            pairs = np.flatnonzero(weights)
            policy_matrix = sparse.csr_array(
                (weights.ravel()[pairs], (pairs // action_count, pairs)),
                shape=(state_count + 1, q.size),
            )
            discounted_matrix = self.discount * (policy_matrix @ self.transition_matrix)
            state_rewards = np.append((weights * self.rewards).sum(axis=1) + offset, 0)
            old_values = values
            for _ in range(_EVALUATION_SWEEPS):
                values = state_rewards + discounted_matrix @ values
                values[is_unknown] = values[~is_unknown].min() if uses_minimum else fixed_bound
            if np.abs(values - old_values).max() <= _TOLERANCE * np.abs(values).max():
                return q, values
        raise InputError(
            f"The values do not converge with `discount={self.discount:g}`, because the log has a "
            "cycle with nonzero reward. Use a lower value, such as `discount=0.99`."
        )

    def evaluate_policy(self, probabilities: Floats) -> float:
        """Return the initial-state value of a stochastic policy, by fitted Q evaluation."""
        _, values = self.solve_fixed_point(lambda q: (probabilities, 0.0), probabilities > 0)
        return float(self.start_probabilities @ values[:-1])

    def compute_target_std(self, values: Floats) -> float:
        """Return the pooled within-pair standard deviation of the TD targets."""
        next_values = values[self._next_rows]
        targets = self._sample_rewards + self.discount * self._is_nonterminal * next_values
        means = self._sum_by_pair(targets) / np.maximum(self.counts, 1)
        degrees_of_freedom = len(targets) - self.support.sum()
        if not degrees_of_freedom:
            return float(self._sample_rewards.std())
        sum_of_squares = ((targets - means.ravel()[self._pairs]) ** 2).sum()
        return float(np.sqrt(sum_of_squares / degrees_of_freedom))

    def _sum_by_pair(self, weights: Floats | Bools | None) -> Floats:
        sums = np.bincount(self._pairs, weights, minlength=self._shape[0] * self._shape[1])
        return sums.reshape(self._shape).astype(np.float64)

    def _find_terminating_states(self, action_mask: Bools) -> Bools:
        """Mark the states from which the pairs in `action_mask` can reach termination."""
        state_count, action_count = self._shape
        pairs, next_rows = self.transition_matrix.nonzero()
        is_edge = action_mask.ravel()[pairs] & (next_rows < state_count)
        final_rows = np.flatnonzero((self._has_termination & action_mask).any(axis=1))
        heads = np.append(next_rows[is_edge], np.full(len(final_rows), state_count))
        tails = np.append(pairs[is_edge] // action_count, final_rows)
        reversed_graph = sparse.csr_array(
            (np.ones(len(heads)), (heads, tails)), shape=(state_count + 1,) * 2
        )
        rows = csgraph.breadth_first_order(reversed_graph, state_count, return_predecessors=False)
        return np.isin(np.arange(state_count), rows)
