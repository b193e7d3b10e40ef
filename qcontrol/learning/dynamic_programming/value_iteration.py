"""Value iteration on a tabular MDP. See Puterman (1994), "Markov Decision Processes"."""

import itertools

import numpy as np

from plants.arrays import Bools, Floats, Ints
from plants.errors import InputError
from plants.jit import inlined, kernel, to_unsigned
from qcontrol.learning.dynamic_programming.mdp import Successors, TabularMDP

_RELATIVE_TOLERANCE = 1e-11  # of the largest reward
_DAMPING = 0.8  # undamped iteration does not converge on a periodic chain
_FULL_BACKUP_INTERVAL = 12  # other backups use only the greedy action (modified policy iteration)
_MAX_SWEEPS = 100_000


class ValueIteration:
    """The working arrays of value iteration.

    Attributes
    ----------
    values : ndarray, shape (rows + 1,)
        The last entry is the terminal state's.
    q : ndarray, shape (pairs,)
    greedy_pairs : ndarray, shape (states,)
    """

    def __init__(self, mdp: TabularMDP, discount: float) -> None:
        self.mdp = mdp
        self.discount = discount
        self.rewards = mdp.rewards @ mdp.probabilities
        self.tolerance = _RELATIVE_TOLERANCE * float(np.abs(self.rewards).max())
        self.values = np.zeros(mdp.grid.size + 1)
        self.q = np.zeros(len(mdp.pair_actions))
        self.greedy_pairs = mdp.pair_starts[:-1].copy()
        self._model = mdp.successors, mdp.probabilities, self.rewards, discount

    def apply_bellman_operator(self, *, is_full: bool = True) -> Floats:
        """Return each state's backed-up value, over all actions or only the greedy one."""
        pair_starts, greedy_pairs = self.mdp.pair_starts, self.greedy_pairs
        if is_full:
            _back_up_pairs(pair_starts[:-1], pair_starts[1:], *self._model, self.values, self.q)
            _improve_policy(pair_starts, self.q, self.tolerance, greedy_pairs)
        else:
            _back_up_pairs(greedy_pairs, greedy_pairs + 1, *self._model, self.values, self.q)
        return self.q[greedy_pairs]

    def run_relative_value_iteration(self) -> float:
        """Compute the values relative to the initial state, and return the gain per step."""
        rows, reference_row = self.mdp.rows, self.mdp.start_probabilities.argmax()
        for sweep in range(_MAX_SWEEPS):
            is_full = sweep % _FULL_BACKUP_INTERVAL == 0
            residuals = self.apply_bellman_operator(is_full=is_full) - self.values[rows]
            if is_full and (
                np.ptp(residuals) <= 10 * self.tolerance + 1e-14 * np.abs(self.values).max()
            ):
                return float(residuals.min() + residuals.max()) / 2
            self.values[rows] += _DAMPING * residuals
            self.values[rows] -= self.values[reference_row]
        raise self._create_convergence_error(
            "the average reward depends on the initial state, or the plant mixes very slowly"
        )

    def run_gauss_seidel_iteration(self) -> None:
        """Compute the values of a plant that can terminate.

        States are updated in place, alternately towards the initial state and away from it. From
        pessimistic values, one such sweep propagates a terminal reward along a whole path.
        """
        mdp = self.mdp
        forward_order = mdp.sort_states_by_distance()
        orders = forward_order[::-1].copy(), forward_order
        self.values[mdp.rows] = self._compute_initial_value()
        if self.discount == 1:
            self.values[mdp.rows[self._find_divergent_states(orders)]] = -np.inf
        for order in itertools.islice(itertools.cycle(orders), _MAX_SWEEPS):
            arguments = order, mdp.rows, mdp.pair_starts, *self._model, self.values, self.q
            if not _run_gauss_seidel_sweep(*arguments, self.greedy_pairs, self.tolerance):
                return
        raise self._create_convergence_error("the total reward is unbounded")

    def _create_convergence_error(self, cause: str) -> InputError:
        return InputError(
            f"Value iteration did not converge in {_MAX_SWEEPS:,} sweeps with "
            f"`discount={self.discount:g}`: {cause}. Lower `discount`."
        )

    def _compute_initial_value(self) -> float:
        """Return a pessimistic value, or zero if the fixed point could depend on it."""
        mdp = self.mdp
        rewards = self.rewards[mdp.pair_patterns]
        maximin_reward = min(float(np.maximum.reduceat(rewards, mdp.pair_starts[:-1]).min()), 0.0)
        if self.discount < 1:
            return maximin_reward / (1 - self.discount)
        is_terminating = mdp.base_rows + mdp.offsets.max(axis=1)[mdp.pair_patterns] == mdp.grid.size
        has_only_negative_cycles = (rewards[~is_terminating] < 0).all()
        return maximin_reward * len(mdp.rows) if has_only_negative_cycles else 0.0

    def _find_divergent_states(self, orders: tuple[Ints, Ints]) -> Bools:
        """Mark the states from which no path terminates and every reward is negative."""
        mdp = self.mdp
        has_finite_value = np.zeros(mdp.grid.size + 1, dtype=np.bool_)
        has_finite_value[mdp.pair_rows[self.rewards[mdp.pair_patterns] >= 0]] = True
        has_finite_value[-1] = True
        for order in itertools.cycle(orders):
            if not _mark_predecessors(
                order, mdp.rows, mdp.pair_starts, mdp.successors, has_finite_value
            ):
                break
        return ~has_finite_value[mdp.rows]


@kernel
def _back_up_pairs(
    starts: Ints,
    ends: Ints,
    successors: Successors,
    probabilities: Floats,
    rewards: Floats,
    discount: float,
    values: Floats,
    q: Floats,
) -> None:
    base_rows, pair_patterns, offsets = successors
    for state in range(len(starts)):
        for pair in range(to_unsigned(starts[state]), to_unsigned(ends[state])):
            pair_offsets, base_row = offsets[to_unsigned(pair_patterns[pair])], base_rows[pair]
            expected_next_value = 0.0
            for outcome in range(len(pair_offsets)):
                next_row = to_unsigned(base_row + pair_offsets[outcome])
                expected_next_value += probabilities[outcome] * values[next_row]
            q[pair] = rewards[pair_patterns[pair]] + discount * expected_next_value


@kernel
def _run_gauss_seidel_sweep(
    order: Ints,
    rows: Ints,
    pair_starts: Ints,
    successors: Successors,
    probabilities: Floats,
    rewards: Floats,
    discount: float,
    values: Floats,
    q: Floats,
    greedy_pairs: Ints,
    tolerance: float,
) -> bool:
    """Update the states in `order`, and return whether any value changed."""
    base_rows, pair_patterns, offsets = successors
    has_changed = False
    for state in order:
        row, old_value = rows[state], values[rows[state]]
        values[row] = 0  # excludes self-transitions from the expectation
        for pair in range(to_unsigned(pair_starts[state]), to_unsigned(pair_starts[state + 1])):
            pattern, expected_next_value, self_probability = (
                to_unsigned(pair_patterns[pair]),
                0.0,
                0.0,
            )
            for outcome in range(offsets.shape[1]):
                next_row = base_rows[pair] + offsets[pattern, outcome]
                expected_next_value += probabilities[outcome] * values[to_unsigned(next_row)]
                self_probability += probabilities[outcome] * (next_row == row)
            target = rewards[pattern] + discount * expected_next_value
            # Solve for the self-transitions: the action repeats until the state changes.
            denominator = 1 - discount * self_probability
            q[pair] = target / denominator if denominator > 1e-12 else target + old_value
        values[row] = _update_greedy_pair(pair_starts, q, tolerance, greedy_pairs, state)
        has_changed |= abs(values[row] - old_value) > tolerance + 1e-15 * abs(old_value)
    return has_changed


@kernel
def _improve_policy(pair_starts: Ints, q: Floats, tolerance: float, greedy_pairs: Ints) -> None:
    for state in range(len(greedy_pairs)):
        _update_greedy_pair(pair_starts, q, tolerance, greedy_pairs, state)


@inlined
def _update_greedy_pair(
    pair_starts: Ints, q: Floats, tolerance: float, greedy_pairs: Ints, state: int
) -> float:
    """Update a state's greedy pair, and return its value."""
    # Ties keep the current action. Without discounting, a tied action may form a cycle that never
    # collects the reward.
    max_value: float = q[greedy_pairs[state]]
    for pair in range(to_unsigned(pair_starts[state]), to_unsigned(pair_starts[state + 1])):
        if q[pair] > max_value + tolerance:
            greedy_pairs[state], max_value = pair, q[pair]
    return max_value


@kernel
def _mark_predecessors(
    order: Ints, rows: Ints, pair_starts: Ints, successors: Successors, is_marked: Bools
) -> bool:
    """Mark the rows with a marked successor, and return whether any row was newly marked."""
    base_rows, pair_patterns, offsets = successors
    has_changed = False
    for state in order:
        for pair in range(pair_starts[state], pair_starts[state + 1]):
            for outcome in range(0 if is_marked[rows[state]] else offsets.shape[1]):
                if is_marked[base_rows[pair] + offsets[pair_patterns[pair], outcome]]:
                    is_marked[rows[state]] = has_changed = True
    return has_changed
