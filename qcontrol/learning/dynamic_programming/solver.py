"""Dynamic programming and exact policy evaluation for any finite plant."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy import sparse

from plants.arrays import Floats, Ints
from plants.base import Plant
from plants.errors import InputError, require_number
from qcontrol.learning.dynamic_programming.mdp import TabularMDP
from qcontrol.learning.dynamic_programming.tabulate import tabulate_plant
from qcontrol.learning.dynamic_programming.value_iteration import ValueIteration
from qcontrol.learning.simulation.actions import ActionSet
from qcontrol.learning.simulation.stateful_plant import StatefulPlant
from qcontrol.learning.simulation.validation import require_plant
lazy from qcontrol.learning.dynamic_programming.markov_chain import (
    compute_average_rewards,
    compute_discounted_values,
    compute_total_reward,
)


@dataclass(frozen=True, eq=False)
class Solution:
    """The optimal policy of a finite plant. Rows are the states of `transitions.grid`.

    Attributes
    ----------
    value : float
        The optimal expected return from the initial state, or the optimal average reward per step.
    values : ndarray, shape (states,)
        Each state's value, relative to the initial state if `is_average_reward`. NaN in rows that
        are not states of the plant.
    q : ndarray, shape (states, actions)
        Optimal action values, with minus infinity for masked actions.
    actions : ndarray, shape (states,)
        The index of the optimal action in each state.
    discount : float
    is_average_reward : bool
    transitions : TabularMDP
    """

    value: float
    values: Floats = field(repr=False)
    q: Floats = field(repr=False)
    actions: Ints = field(repr=False)
    discount: float
    is_average_reward: bool
    transitions: TabularMDP = field(repr=False)
    _action_set: ActionSet = field(repr=False)

    def policy(self, observation: ArrayLike) -> Any:
        """Return the optimal action, as the plant or environment represents it."""
        state_index = self.transitions.grid.index(np.atleast_1d(observation))
        return self._action_set.get_action(int(self.actions[state_index]))

    def evaluate(self, policy: ArrayLike) -> float:
        """Return the exact value of `policy`, one action per state, on the scale of `value`."""
        return evaluate_policy(self.transitions, policy, self.discount)


def solve(plant: Any, discount: float = 1.0) -> Solution:
    """Find the optimal policy of a finite plant by value iteration.

    Truncation, including `max_steps`, is not part of the MDP: values continue past it.

    Parameters
    ----------
    plant : plants.Plant or gymnasium.Env
        An environment must list its transitions in ``P``, as Gymnasium's toy-text ones do.
    discount : float, default 1
        With 1, the objective is the total reward if the plant terminates, and otherwise the
        long-run average reward per step.

    Returns
    -------
    Solution

    References
    ----------
    Puterman (1994), "Markov Decision Processes: Discrete Stochastic Dynamic Programming", Wiley.

    Examples
    --------
    >>> import plants, qcontrol
    >>> solution = qcontrol.solve(plants.CliffWalk())
    >>> solution.value, solution.policy(36)
    (-13.0, 0)
    """
    discount = require_number("discount", discount, at_least=0, at_most=1)
    source = plant if isinstance(plant, TabularMDP) else require_plant(plant)
    mdp = _convert_to_mdp(source)
    action_set = (
        ActionSet.from_plant(source)
        if isinstance(source, Plant)
        else ActionSet(range(mdp.action_count))
    )
    iteration, gain = ValueIteration(mdp, discount), 0.0
    if mdp.terminates:
        iteration.run_gauss_seidel_iteration()
    else:
        gain = iteration.run_relative_value_iteration()
    is_average_reward = discount == 1 and not mdp.terminates
    if not is_average_reward and gain:
        iteration.values += gain / (1 - discount)
    iteration.apply_bellman_operator()
    q = np.full((mdp.grid.size, mdp.action_count), -np.inf)
    q[mdp.pair_rows, mdp.pair_actions] = iteration.q - (gain if is_average_reward else 0)
    values = np.full(mdp.grid.size, np.nan)
    values[mdp.rows] = q[mdp.rows].max(axis=1)
    is_initial = mdp.start_probabilities > 0
    value = (
        gain
        if is_average_reward
        else float(mdp.start_probabilities[is_initial] @ values[is_initial])
    )
    actions = mdp.get_policy_actions(iteration.greedy_pairs)
    return Solution(value, values, q, actions, discount, is_average_reward, mdp, action_set)


def evaluate_policy(plant: Plant | TabularMDP, policy: ArrayLike, discount: float = 1.0) -> float:
    """Return the exact value of a policy from the initial state, on the scale of `solve`.

    Parameters
    ----------
    plant : plants.Plant or TabularMDP
    policy : array_like, shape (states,)
        The action in each row of the table.
    discount : float, default 1

    Returns
    -------
    float
        Minus infinity if an undiscounted policy can incur costs indefinitely without terminating.
    """
    discount = require_number("discount", discount, at_least=0, at_most=1)
    mdp = _convert_to_mdp(plant)
    actions = np.asarray(policy)
    if actions.shape != (mdp.grid.size,):
        raise InputError(
            f"`policy` must have one action for each of {mdp.grid.size} states; "
            f"got shape {actions.shape}."
        )
    pairs = mdp.get_policy_pairs(actions)
    rows = mdp.find_reachable_rows(pairs)
    if (pairs[rows] < 0).any():
        row = rows[pairs[rows].argmin()]
        raise InputError(
            f"`policy` must take an allowed action in reachable state {row}; got {actions[row]}."
        )
    patterns = mdp.pair_patterns[pairs[rows]]
    successors = np.searchsorted(rows, mdp.base_rows[pairs[rows], None] + mdp.offsets[patterns])
    rewards, start_probabilities = (
        (mdp.rewards @ mdp.probabilities)[patterns],
        mdp.start_probabilities[rows],
    )
    if mdp.terminates:  # add an absorbing terminal state with zero reward
        successors = np.vstack([successors, np.full(successors.shape[1], len(rows))])
        rewards, start_probabilities = np.append(rewards, 0.0), np.append(start_probabilities, 0.0)
    state_count, outcome_count = successors.shape
    row_pointers = np.arange(state_count + 1) * outcome_count
    matrix = sparse.csr_array(
        (np.tile(mdp.probabilities, state_count), successors.ravel(), row_pointers),
        shape=(state_count, state_count),
    )
    matrix.sum_duplicates()
    if discount < 1:
        return float(start_probabilities @ compute_discounted_values(matrix, rewards, discount))
    if mdp.terminates:
        return compute_total_reward(matrix, rewards, start_probabilities)
    return float(start_probabilities @ compute_average_rewards(matrix, rewards))


def _convert_to_mdp(source: Any) -> TabularMDP:
    if isinstance(source, TabularMDP):
        return source
    plant = require_plant(source)
    return tabulate_plant(plant.to_finite_plant() if isinstance(plant, StatefulPlant) else plant)
