"""A finite Markov decision process (MDP) in compressed form."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from plants.arrays import Bools, Floats, Ints
from plants.jit import kernel
from qcontrol.discretizer.grid import Discretizer

type Indices = NDArray[np.int32]
type Successors = tuple[Indices, Indices, Indices]


@dataclass(frozen=True)
class TabularMDP:
    """All transitions of a finite plant.

    A pair is a state with one of its allowed actions. Under outcome ``k``, pair ``i`` with
    ``p = pair_patterns[i]`` has reward ``rewards[p, k]`` and successor row
    ``base_rows[i] + offsets[p, k]``. Pairs that differ only by a row shift share a pattern, which
    compresses regular plants. Row ``grid.size`` is the terminal state.

    Attributes
    ----------
    grid : Discretizer
    action_count : int
    rows : ndarray, shape (states,)
        Each state's row in `grid`. Not every row is a state.
    pair_starts : ndarray, shape (states + 1,)
        The pairs of state ``s`` are ``range(pair_starts[s], pair_starts[s + 1])``.
    pair_actions, base_rows, pair_patterns : ndarray, shape (pairs,)
    offsets, rewards : ndarray, shape (patterns, outcomes)
    probabilities : ndarray, shape (outcomes,)
    start_probabilities : ndarray, shape (grid.size,)
        The initial state distribution.
    terminates : bool
        Whether any transition terminates.
    """

    grid: Discretizer
    action_count: int
    rows: Ints
    pair_starts: Ints
    pair_actions: Indices
    base_rows: Indices
    pair_patterns: Indices
    offsets: Indices
    rewards: Floats
    probabilities: Floats
    start_probabilities: Floats
    terminates: bool

    @property
    def successors(self) -> Successors:
        """`base_rows`, `pair_patterns` and `offsets`, as the kernels take them."""
        return self.base_rows, self.pair_patterns, self.offsets

    @property
    def pair_rows(self) -> Ints:
        """The row of each pair's state."""
        return np.repeat(self.rows, np.diff(self.pair_starts))

    def get_policy_pairs(self, policy: Ints) -> Ints:
        """Return the pair that `policy` selects in each row, or -1 if there is no such pair."""
        rows = self.pair_rows
        selected = np.flatnonzero(self.pair_actions == policy[rows])
        pairs = np.full(self.grid.size, -1)
        pairs[rows[selected]] = selected
        return pairs

    def get_policy_actions(self, pairs: Ints) -> Ints:
        """Return the action in each row, given the selected pair of each state."""
        policy = np.zeros(self.grid.size, dtype=np.int64)
        policy[self.rows] = self.pair_actions[pairs]
        return policy

    def find_reachable_rows(self, pairs: Ints) -> Ints:
        """Return the sorted rows that a policy reaches, given its `get_policy_pairs`."""
        return np.sort(self._search_breadth_first(pairs, pairs + (pairs >= 0)))

    def sort_states_by_distance(self) -> Ints:
        """Return the states by distance from the initial states, with unreachable ones last."""
        starts, ends = np.zeros((2, self.grid.size), dtype=np.int64)
        starts[self.rows], ends[self.rows] = self.pair_starts[:-1], self.pair_starts[1:]
        reachable = self._search_breadth_first(starts, ends)
        ranks = np.full(self.grid.size, len(reachable))
        ranks[reachable] = np.arange(len(reachable))
        return ranks[self.rows].argsort(kind="stable")

    def _search_breadth_first(self, starts: Ints, ends: Ints) -> Ints:
        """Return the rows reachable through the pairs ``range(starts[row], ends[row])``."""
        roots = np.flatnonzero(self.start_probabilities)
        is_visited, queue = (
            np.append(self.start_probabilities > 0, True),
            np.resize(roots, self.grid.size),
        )
        return queue[: _fill_queue(starts, ends, self.successors, is_visited, queue, len(roots))]


@kernel
def _fill_queue(
    starts: Ints, ends: Ints, successors: Successors, is_visited: Bools, queue: Ints, length: int
) -> int:
    base_rows, pair_patterns, offsets = successors
    head = 0
    while head < length:
        for pair in range(starts[queue[head]], ends[queue[head]]):
            for outcome in range(offsets.shape[1]):
                row = base_rows[pair] + offsets[pair_patterns[pair], outcome]
                if not is_visited[row]:
                    is_visited[row], queue[length] = True, row
                    length += 1
        head += 1
    return length
