"""Offline reinforcement learning: learn a policy from logged transitions alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import ndimage

from plants.arrays import Bools, Ints
from plants.errors import InputError, require_integer, require_number
from qcontrol.discretizer.grid import DEFAULT_BUCKET_COUNT, Discretizer
from qcontrol.learning.offline.algorithms import Method, OfflineAgent, encode_one_hot
from qcontrol.learning.offline.empirical_mdp import EmpiricalMDP
from qcontrol.learning.results.data import get_integer_ranges, get_map_rows
from qcontrol.learning.results.result import TrainingResult
from qcontrol.learning.simulation.actions import ActionSet
from qcontrol.learning.simulation.validation import require_grid, require_plant
from qcontrol.memory import require_table_memory
from qcontrol.readers.options import ColumnKey, TableSource
from qcontrol.readers.roles import ColumnKeys
from qcontrol.readers.transitions.columns import TransitionReadOptions
from qcontrol.readers.transitions.log import TransitionLog, read_transition_log

_LOW_COUNT_THRESHOLD = 30  # logged transitions


@dataclass(frozen=True)
class Coverage:
    """How much of the table a log covers.

    Attributes
    ----------
    transition_count : int
    state_fraction, pair_fraction : float
        The fraction of the grid's states, and of its state-action pairs, that occur in the log.
    actions_per_state : float
        The mean number of distinct actions in a logged state. Near 1, the policy has little choice.
    thin : float
        The fraction of logged states in which the policy's action was logged fewer than 30 times.
        There, an outcome with probability 0.1 may be absent, and no estimate can include it.
    """

    transition_count: int
    state_fraction: float
    pair_fraction: float
    actions_per_state: float
    thin: float


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OfflineResult(TrainingResult):
    """A table learned from a log. Its `visits` are the log's counts.

    The three values are discounted returns from the log's initial states, by fitted Q evaluation.

    Attributes
    ----------
    coverage : Coverage
    estimated_value : float
        The policy's value on the whole log, which is optimistic by selection bias. NaN if the
        policy takes actions that are not in the log.
    held_out_value : float
        The two-fold cross-validated value, which has no selection bias. Where the held-out half
        lacks the policy's action, the behaviour policy is used.
    logged_value : float
        The behaviour policy's value.
    notes : tuple of str
        The assumptions made in reading the log.
    """

    coverage: Coverage
    estimated_value: float
    held_out_value: float
    logged_value: float
    notes: tuple[str, ...]

    @property
    def action_mask(self) -> Bools:
        """All true, because a log does not record which actions were masked."""
        return np.ones(self.q.shape, dtype=bool)

    def summary(self) -> str:
        """Return the coverage and the value estimates as text."""
        coverage = self.coverage
        lines = [
            f"{self.name}: {coverage.transition_count:,} transitions, covering "
            f"{coverage.state_fraction:.0%} of states and {coverage.pair_fraction:.0%} of "
            "state-action pairs",
            f"Actions per logged state: {coverage.actions_per_state:.1f} of {self.q.shape[1]}",
            f"States with fewer than {_LOW_COUNT_THRESHOLD} transitions for the policy's action: "
            f"{coverage.thin:.0%}"
            + (" (the values below may omit rare outcomes there)" if coverage.thin else ""),
            f"Value of the behaviour policy: {self.logged_value:.4g}",
            f"Value of the learned policy: {self.estimated_value:.4g}; "
            f"on held-out data, {self.held_out_value:.4g}",
        ]
        if np.isnan(self.estimated_value):
            lines[-1] = "The policy takes actions that are not in the log, so its value is unknown."
        elif not self.held_out_value > self.logged_value:
            lines.append("The log does not show that the policy improves on the behaviour policy.")
        return "\n".join([*lines, *(f"note: {note}" for note in self.notes)])


def train_offline(
    log: TableSource,
    method: Method = "cql",
    *,
    discount: float = 0.99,
    expectile: float = 0.9,
    penalty: float = 0.5,
    only_tried: bool = True,
    observation: ColumnKeys = None,
    next_observation: ColumnKeys = None,
    action: ColumnKey | None = None,
    reward: ColumnKey | None = None,
    cost: ColumnKey | None = None,
    terminated: ColumnKey | None = None,
    truncated: ColumnKey | None = None,
    episode: ColumnKeys = None,
    step: ColumnKey | None = None,
    grid: Discretizer | None = None,
    bins: int = DEFAULT_BUCKET_COUNT,
    actions: int | Sequence[Any] | None = None,
    plant: Any = None,
    encoding: str | None = None,
    seed: int = 0,
) -> OfflineResult:
    """Learn from a table with one transition in each row.

    Parameters
    ----------
    log : path, DataFrame or mapping of columns
        In a mapping, an array of shape (rows, d) is expanded to d columns.
    method : {"cql", "iql", "q"}, default "cql"
        Conservative Q-learning, implicit Q-learning or batch Q-learning.
    discount : float, default 0.99
    expectile : float, default 0.9
        For IQL: 0.5 evaluates the behaviour policy, and values near 1 the best logged action.
    penalty : float, default 0.5
        The penalty on rare actions in CQL and in IQL's policy extraction, in standard deviations
        of the TD targets. Its effect decreases as counts grow.
    only_tried : bool, default True
        Support constraint: select only actions that were logged in that state. False, with method
        "q", is unconstrained Q-learning, in which unlogged actions keep the value 0. In an unlogged
        state, the policy takes the action of the nearest logged state.
    observation, next_observation : column or list of columns, optional
        A column is a name, or a position from 1. By default the observation is every column ``x``
        that has a ``next_x``. Without next-observation columns, the next row is the successor.
    action, reward, terminated, truncated : column, optional
        By default the columns with these or other conventional names. The last two may be absent.
    cost : column, optional
        A column to minimize, instead of `reward`. The values are then negated costs.
    episode : column or list of columns, optional
        The episode key, such as an environment number and an episode number.
    step : column, optional
        The sort key of an episode's rows.
    grid : Discretizer, optional
        By default one bucket for each value of an integer column, and otherwise quantile buckets.
    bins : int, default 9
        The number of quantile buckets.
    actions : int or sequence, optional
        All actions, in the table's column order. By default the logged actions, sorted.
    plant : plants.Plant or gymnasium.Env, optional
        The source of the log. It supplies the grid and actions, and is not simulated in training.
    encoding : str, optional
    seed : int, default 0
        The seed of the held-out split. The policy does not depend on it.

    Returns
    -------
    OfflineResult

    References
    ----------
    Kumar, Zhou, Tucker and Levine (2020), "Conservative Q-learning for offline reinforcement
    learning", NeurIPS 33.

    Kostrikov, Nair and Levine (2022), "Offline reinforcement learning with implicit Q-learning",
    ICLR.

    Examples
    --------
    >>> import qcontrol
    >>> log = {
    ...     "state": [0, 0, 1],
    ...     "action": ["wait", "go", "go"],
    ...     "reward": [-1, -1, 10],
    ...     "next_state": [0, 1, 1],
    ...     "terminated": [False, False, True],
    ... }
    >>> qcontrol.train_offline(log, "q").policy(0)
    'go'
    """
    if method not in ("q", "iql", "cql"):
        raise InputError(f'`method` must be "cql", "iql" or "q"; got {method!r}.')
    if not only_tried and method != "q":
        raise InputError(
            f'`only_tried=False` requires `method="q"`; got {method!r}, which assigns no value to '
            "unlogged actions."
        )
    agent = OfflineAgent(
        method,
        require_number("expectile", expectile, at_least=0.5, at_most=0.9999),
        require_number("penalty", penalty, at_least=0),
        only_tried,
    )
    discount = require_number("discount", discount, at_least=0, at_most=1)
    rng = np.random.default_rng(require_integer("seed", seed))
    if isinstance(actions, int | np.integer):
        actions = range(require_integer("actions", actions, at_least=1, at_most=100_000))
    has_plant_actions = plant is not None and actions is None
    if plant is not None:
        plant = require_plant(plant, allow_vector=True)
        grid = require_grid(plant, grid)
        actions = plant.action_values if actions is None else actions
        if len(actions) != plant.action_count:
            raise InputError(
                f"`actions` must list the {plant.action_count} actions of {plant.name}; "
                f"got {len(actions)}."
            )
    options = TransitionReadOptions(
        observation=observation,
        next_observation=next_observation,
        action=action,
        reward=reward,
        cost=cost,
        terminated=terminated,
        truncated=truncated,
        episode=episode,
        step=step,
        encoding=encoding,
    )
    names = plant.action_names if plant else ()
    data = read_transition_log(
        log, options, grid, require_integer("bins", bins, at_least=1), actions, names
    )
    if discount == 1 and not data.terminated.any():
        raise InputError(
            "`discount` must be below 1, such as 0.99, because no episode in the log terminates "
            "and the values would diverge; got 1."
        )
    shape = data.grid.size, len(data.action_values)
    require_table_memory(*shape, 24, 8 * (4 + len(data.grid.shape)) * data.grid.size)

    mdp = EmpiricalMDP(data, discount)
    logged_q, policy = agent.fit_policy(mdp)
    q = np.full(shape, -np.inf if only_tried else 0.0)
    visits = np.zeros(shape, dtype=np.int64)
    q[mdp.states], visits[mdp.states] = logged_q, mdp.counts
    policy_counts = mdp.counts[np.arange(len(policy)), policy]
    estimated_value = held_out_value = np.nan
    if policy_counts.all():
        estimated_value = mdp.evaluate_policy(encode_one_hot(policy, shape[1]))
        held_out_value = _cross_validate_agent(data, discount, agent, rng)
    return OfflineResult(
        q=q,
        visits=visits,
        greedy=_extend_policy(data.grid, mdp.states, policy),
        grid=data.grid,
        clips=data.grid.clips.copy(),
        steps=len(data.state),
        episodes=int(data.is_episode_start.sum()),
        name=data.name,
        action_names=names or tuple(map(str, data.action_values)),
        action_values=tuple(np.asarray(value).tolist() for value in data.action_values),
        action_dtype=ActionSet.from_plant(plant).dtype if has_plant_actions else None,
        seed=int(seed),
        integer_ranges=get_integer_ranges(plant) if plant else (),
        map_rows=get_map_rows(plant),
        plant=plant,
        source_path=data.path,
        coverage=Coverage(
            transition_count=len(data.state),
            state_fraction=len(mdp.states) / shape[0],
            pair_fraction=float(mdp.support.sum() / visits.size),
            actions_per_state=float(mdp.support.sum(axis=1).mean()),
            thin=float((policy_counts < _LOW_COUNT_THRESHOLD).mean()),
        ),
        estimated_value=estimated_value,
        held_out_value=held_out_value,
        logged_value=mdp.evaluate_policy(mdp.behaviour_policy),
        notes=data.notes,
    )


def _cross_validate_agent(
    log: TransitionLog, discount: float, agent: OfflineAgent, rng: np.random.Generator
) -> float:
    """Return the two-fold cross-validated value of the agent's policy."""
    if len(log.state) < 2:
        return np.nan
    is_first_fold = rng.permutation(len(log.state)) % 2 == 0
    folds = EmpiricalMDP(log, discount, is_first_fold), EmpiricalMDP(log, discount, ~is_first_fold)
    estimates = []
    for training, held_out in (folds, folds[::-1]):
        policy = encode_one_hot(agent.fit_policy(training)[1], len(log.action_values))
        has_data = ((policy > 0) & training.support & held_out.support).any(axis=1, keepdims=True)
        policy = np.where(has_data, policy, held_out.behaviour_policy)
        estimates.append(held_out.evaluate_policy(policy))
    return float(np.mean(estimates))


def _extend_policy(grid: Discretizer, states: Ints, actions: Ints) -> Ints:
    """Extend a policy from the logged `states` to the whole grid, by nearest neighbour."""
    policy = np.full(grid.shape, -1)
    policy.ravel()[states] = actions
    nearest: Any = ndimage.distance_transform_edt(
        policy < 0, return_distances=False, return_indices=True
    )
    return np.asarray(policy[tuple(nearest)].ravel())
