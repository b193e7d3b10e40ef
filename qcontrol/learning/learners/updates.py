"""Epsilon-greedy action selection and the TD update (Q update), for each TD algorithm.

Every algorithm applies ``Q(s, a) += learning_rate * (target - Q(s, a))``, in `_apply_td_update`.
They differ only in the value of the next state, for which each has one ``_compute_*_terms``
function. It returns two tree-backup terms: the state's value excluding the action taken there,
and the weight of the return that follows that action. With `NO_ACTION`, the first term is the
one-step bootstrap value.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from plants.arrays import Bools, Floats, Ints
from plants.base import TERMINATED, ActionMaskFunction
from plants.jit import inlined, to_unsigned
from qcontrol.learning.learners.schedules import evaluate_schedule
from qcontrol.learning.simulation.state import Records

Q_LEARNING, SARSA, EXPECTED_SARSA = range(3)
NO_ACTION = -1
_SPLITMIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)

type RngState = NDArray[np.uint64]

TRANSITION = np.dtype(
    [
        ("reward", "f8"),
        ("state_index", "i8"),
        ("next_state_index", "i8"),
        ("action", "i4"),
        ("done_flags", "i4"),
    ]
)
# A state's greedy action and value, and an upper bound on its other allowed values. Most updates
# maintain these without scanning the row, so the cost of a step does not depend on the action
# count. With two tables, only the visit count is maintained.
GREEDY_CACHE_ENTRY = np.dtype(
    [("value", "f8"), ("second_best_bound", "f8"), ("action", "i8"), ("state_visit_count", "i8")]
)


class AgentConfig(NamedTuple):
    """An agent's hyperparameters for the compiled loop. A disabled option is zero."""

    algorithm: int
    discount: float
    has_mask: bool
    is_double: bool
    n_step: int
    target_interval: int
    replay_batch_size: int
    replay_start_step: int
    planning_steps: int


class QTables(NamedTuple):
    """The learned arrays. The first three have shape (tables, states, actions)."""

    values: Floats  # one table, or two for Double Q-learning
    update_counts: Ints
    target_values: Floats
    target_sync_period: Ints  # the period in which each state's target row was last copied
    action_mask: Bools  # as of each state's last visit
    greedy_cache: Records
    learning_rate: Floats
    epsilon: Floats
    rng_state: RngState


class Clock(NamedTuple):
    """The counters that drive the schedules and the target tables."""

    steps: int
    episodes: int
    target_period: int


@inlined
def draw_uniform(rng_state: RngState) -> float:
    """Draw from [0, 1) with SplitMix64, whose state is one integer and so easy to checkpoint."""
    rng_state[0] += _SPLITMIX_INCREMENT
    return peek_uniform(rng_state, 0)


@inlined
def peek_uniform(rng_state: RngState, offset: int) -> float:
    """Return the value of the draw that is `offset` draws after the last one."""
    bits = rng_state[0] + np.uint64(offset) * _SPLITMIX_INCREMENT
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return float(np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(11))) * 2.0**-53


@inlined
def _is_allowed(config: AgentConfig, tables: QTables, state_index: int, action: int) -> bool:
    return not config.has_mask or tables.action_mask[to_unsigned(state_index), action]


@inlined
def _sum_tables(config: AgentConfig, tables: QTables, state_index: int, action: int) -> float:
    total: float = tables.values[0, to_unsigned(state_index), action]
    if config.is_double:
        total += tables.values[1, to_unsigned(state_index), action]
    return total


@inlined
def get_greedy_value(config: AgentConfig, tables: QTables, state_index: int) -> float:
    """Return the maximum over the allowed actions of the mean of the tables."""
    if not config.is_double:
        return float(tables.greedy_cache[to_unsigned(state_index)]["value"])
    max_total = -np.inf
    for action in range(tables.values.shape[2]):
        if _is_allowed(config, tables, state_index, action):
            max_total = max(max_total, _sum_tables(config, tables, state_index, action))
    return max_total / len(tables.values)


@inlined
def get_epsilon(tables: QTables, clock: Clock, state_index: int) -> float:
    """Return the exploration rate in a state."""
    visit_count = tables.greedy_cache[to_unsigned(state_index)]["state_visit_count"]
    return evaluate_schedule(tables.epsilon, clock.steps, clock.episodes, visit_count)


@inlined
def select_epsilon_greedy_action(
    config: AgentConfig, tables: QTables, state_index: int, epsilon: float
) -> int:
    """Return a random allowed action with probability `epsilon`, else a random greedy one."""
    action_count = tables.values.shape[2]
    is_exploring = draw_uniform(tables.rng_state) < epsilon
    if is_exploring and not config.has_mask:
        return int(draw_uniform(tables.rng_state) * action_count)
    cached = tables.greedy_cache[to_unsigned(state_index)]
    if not (config.is_double or is_exploring) and cached["value"] > cached["second_best_bound"]:
        return int(cached["action"])
    greedy_action, max_total, candidate_count = 0, -np.inf, 0
    for action in range(action_count):
        if _is_allowed(config, tables, state_index, action):
            total = _sum_tables(config, tables, state_index, action)
            if is_exploring or total == max_total:
                candidate_count += 1
            elif total > max_total:
                greedy_action, max_total, candidate_count = action, total, 1
    if is_exploring or candidate_count > 1:
        skip_count = int(draw_uniform(tables.rng_state) * candidate_count)
        for action in range(action_count):
            if _is_allowed(config, tables, state_index, action) and (
                is_exploring or _sum_tables(config, tables, state_index, action) == max_total
            ):
                if skip_count == 0:
                    return action
                skip_count -= 1
    return greedy_action


@inlined
def _sync_target_row(config: AgentConfig, tables: QTables, clock: Clock, state_index: int) -> None:
    # A row is copied on first access in a period, so the cost does not depend on the table size.
    if config.target_interval and tables.target_sync_period[state_index] != clock.target_period:
        tables.target_sync_period[state_index] = clock.target_period
        for table_index in range(len(tables.values)):
            for action in range(tables.values.shape[2]):
                index = table_index, state_index, action
                tables.target_values[index] = tables.values[index]


@inlined
def _get_evaluation_value(
    config: AgentConfig, tables: QTables, table_index: int, state_index: int, action: int
) -> float:
    """Return the action value from which table `table_index` bootstraps."""
    evaluation_values = tables.target_values if config.target_interval else tables.values
    evaluation_table = to_unsigned(1 - table_index if config.is_double else 0)
    return float(evaluation_values[evaluation_table, to_unsigned(state_index), action])


@inlined
def _find_greedy_action(
    config: AgentConfig, tables: QTables, values: Floats, table_index: int, state_index: int
) -> tuple[int, float]:
    """Return the argmax and maximum of one row of `values`, over the allowed actions."""
    greedy_action, max_value = 0, -np.inf
    for action in range(values.shape[2]):
        if _is_allowed(config, tables, state_index, action):
            value = values[to_unsigned(table_index), to_unsigned(state_index), action]
            if value > max_value:
                greedy_action, max_value = action, value
    return greedy_action, max_value


@inlined
def _compute_q_learning_terms(
    config: AgentConfig, tables: QTables, state_index: int, taken_action: int
) -> tuple[float, float]:
    """Return the terms of the Q-learning update, whose target is ``r + discount * max Q(s', .)``.

    Watkins and Dayan (1992), "Q-learning", Machine Learning 8.
    """
    row = to_unsigned(state_index)
    values, max_value = tables.values, tables.greedy_cache[row]["value"]
    if config.target_interval:
        values = tables.target_values
        _, max_value = _find_greedy_action(config, tables, values, 0, state_index)
    if taken_action != NO_ACTION and values[0, row, taken_action] == max_value:
        return 0.0, 1.0
    return max_value, 0.0


@inlined
def _compute_double_q_terms(
    config: AgentConfig, tables: QTables, table_index: int, state_index: int, taken_action: int
) -> tuple[float, float]:
    """Return the terms of Double Q-learning: ``r + discount * Q_B(s', argmax Q_A(s', .))``.

    van Hasselt (2010), "Double Q-learning", NIPS 23.
    """
    table, row = to_unsigned(table_index), to_unsigned(state_index)
    greedy_action, max_value = _find_greedy_action(
        config, tables, tables.values, table_index, state_index
    )
    if taken_action != NO_ACTION and tables.values[table, row, taken_action] == max_value:
        # The return continues only if this table has updated the action, and it is also greedy
        # under the mean of both tables.
        mean_value = _sum_tables(config, tables, state_index, taken_action) / 2
        is_updated = tables.update_counts[table, row, taken_action] != 0
        if is_updated and mean_value == get_greedy_value(config, tables, state_index):
            return 0.0, 1.0
    # An action that is greedy only by its initial value has no maximization bias. A large penalty
    # for it in the other table would make both tables avoid the state permanently.
    if tables.update_counts[table, row, greedy_action] > 0:
        return _get_evaluation_value(config, tables, table_index, state_index, greedy_action), 0.0
    return max_value, 0.0


@inlined
def _compute_sarsa_terms(
    config: AgentConfig,
    tables: QTables,
    clock: Clock,
    table_index: int,
    state_index: int,
    taken_action: int,
    is_on_policy: bool,
) -> tuple[float, float]:
    """Return the terms of the SARSA update, whose target is ``r + discount * Q(s', a')``.

    Rummery and Niranjan (1994), "On-line Q-learning using connectionist systems".
    """
    action = taken_action
    if not is_on_policy:  # a replayed action counts only if the current policy samples it again
        epsilon = get_epsilon(tables, clock, state_index)
        action = select_epsilon_greedy_action(config, tables, state_index, epsilon)
    if action == taken_action:
        return 0.0, 1.0
    return _get_evaluation_value(config, tables, table_index, state_index, action), 0.0


@inlined
def _compute_expected_sarsa_terms(
    config: AgentConfig,
    tables: QTables,
    clock: Clock,
    table_index: int,
    state_index: int,
    taken_action: int,
) -> tuple[float, float]:
    """Return the terms of Expected SARSA: ``r + discount * sum_a policy(a | s') * Q(s', a)``.

    van Seijen, van Hasselt, Whiteson and Wiering (2009), "A theoretical and empirical analysis of
    Expected Sarsa".
    """
    table, row = to_unsigned(table_index), to_unsigned(state_index)
    selection_values = tables.values
    evaluation_values = tables.target_values if config.target_interval else tables.values
    evaluation_table = to_unsigned(1 - table_index if config.is_double else 0)
    _, max_value = _find_greedy_action(config, tables, selection_values, table_index, state_index)
    epsilon = get_epsilon(tables, clock, state_index)
    allowed_count, allowed_sum, greedy_count, greedy_sum = 0, 0.0, 0, 0.0
    for action in range(evaluation_values.shape[2]):
        if _is_allowed(config, tables, state_index, action):
            is_taken = action == taken_action
            value = 0.0 if is_taken else evaluation_values[evaluation_table, row, action]
            allowed_count, allowed_sum = allowed_count + 1, allowed_sum + value
            if selection_values[table, row, action] == max_value:
                greedy_count, greedy_sum = greedy_count + 1, greedy_sum + value
    random_probability, greedy_probability = epsilon / allowed_count, (1 - epsilon) / greedy_count
    taken_probability = 0.0
    if taken_action != NO_ACTION and _is_allowed(config, tables, state_index, taken_action):
        is_greedy = selection_values[table, row, taken_action] == max_value
        taken_probability = random_probability + greedy_probability * is_greedy
    return random_probability * allowed_sum + greedy_probability * greedy_sum, taken_probability


@inlined
def _compute_tree_backup_terms(
    config: AgentConfig,
    tables: QTables,
    clock: Clock,
    table_index: int,
    state_index: int,
    taken_action: int,
    is_on_policy: bool,
) -> tuple[float, float]:
    """Return a state's value excluding `taken_action`, and the weight of that action's return."""
    _sync_target_row(config, tables, clock, state_index)
    if config.algorithm == Q_LEARNING:
        if config.is_double:
            return _compute_double_q_terms(config, tables, table_index, state_index, taken_action)
        return _compute_q_learning_terms(config, tables, state_index, taken_action)
    if config.algorithm == SARSA:
        return _compute_sarsa_terms(
            config, tables, clock, table_index, state_index, taken_action, is_on_policy
        )
    return _compute_expected_sarsa_terms(
        config, tables, clock, table_index, state_index, taken_action
    )


@inlined
def _compute_bootstrap_value(
    config: AgentConfig,
    tables: QTables,
    clock: Clock,
    table_index: int,
    state_index: int,
    next_action: int,
) -> float:
    if config.algorithm == SARSA and next_action != NO_ACTION:
        _sync_target_row(config, tables, clock, state_index)
        return _get_evaluation_value(config, tables, table_index, state_index, next_action)
    return _compute_tree_backup_terms(
        config, tables, clock, table_index, state_index, NO_ACTION, False
    )[0]


@inlined
def _draw_table_index(config: AgentConfig, tables: QTables) -> int:
    return int(draw_uniform(tables.rng_state) < 0.5) if config.is_double else 0


@inlined
def _apply_td_update(
    config: AgentConfig,
    tables: QTables,
    clock: Clock,
    table_index: int,
    state_index: int,
    action: int,
    target: float,
) -> None:
    """Apply the TD update: ``Q(s, a) += learning_rate * (target - Q(s, a))``.

    This is the Q update of each TD algorithm. With the target from `_compute_q_learning_terms`, it
    is the Q-learning update.
    """
    _sync_target_row(config, tables, clock, state_index)
    index = to_unsigned(table_index), to_unsigned(state_index), to_unsigned(action)
    learning_rate = evaluate_schedule(
        tables.learning_rate, clock.steps, clock.episodes, tables.update_counts[index]
    )
    tables.update_counts[index] += 1
    value = tables.values[index] + learning_rate * (target - tables.values[index])
    tables.values[index] = value
    if not config.is_double and _is_allowed(config, tables, state_index, action):
        cached = tables.greedy_cache[to_unsigned(state_index)]
        if action == cached["action"] and value > cached["second_best_bound"]:
            cached["value"] = value
        elif action != cached["action"] and value < cached["value"]:
            cached["second_best_bound"] = max(cached["second_best_bound"], value)
        else:
            _rebuild_greedy_cache(config, tables, state_index)


@inlined
def _rebuild_greedy_cache(config: AgentConfig, tables: QTables, state_index: int) -> None:
    greedy_action, max_value, second_value = 0, -np.inf, -np.inf
    for action in range(tables.values.shape[2]):
        if _is_allowed(config, tables, state_index, action):
            value = tables.values[0, to_unsigned(state_index), action]
            second_value = max(second_value, min(max_value, value))
            if value > max_value:
                greedy_action, max_value = action, value
    cached = tables.greedy_cache[to_unsigned(state_index)]
    cached["action"], cached["value"] = greedy_action, max_value
    cached["second_best_bound"] = second_value


@inlined
def update_action_mask(
    config: AgentConfig,
    tables: QTables,
    allowed: ActionMaskFunction,
    parameters: Floats,
    state: Floats,
    state_index: int,
) -> bool:
    """Store the action mask of the plant's `state`, and return whether it allows any action."""
    has_allowed_action = has_changed = False
    for action in range(tables.action_mask.shape[1]):
        is_allowed = allowed(parameters, state, action)
        has_changed |= tables.action_mask[to_unsigned(state_index), action] != is_allowed
        tables.action_mask[to_unsigned(state_index), action] = is_allowed
        has_allowed_action |= is_allowed
    if has_changed and not config.is_double:
        _rebuild_greedy_cache(config, tables, state_index)
    return has_allowed_action


@inlined
def apply_one_step_update(
    config: AgentConfig,
    tables: QTables,
    clock: Clock,
    state_index: int,
    action: int,
    reward: float,
    next_state_index: int,
    done_flags: int,
    next_action: int,
) -> None:
    """Update from one transition. `next_action` is SARSA's next action, or `NO_ACTION`."""
    table_index = _draw_table_index(config, tables)
    target = reward
    if not done_flags & TERMINATED:
        target += config.discount * _compute_bootstrap_value(
            config, tables, clock, table_index, next_state_index, next_action
        )
    _apply_td_update(config, tables, clock, table_index, state_index, action, target)


@inlined
def apply_n_step_update(
    config: AgentConfig,
    tables: QTables,
    clock: Clock,
    replay_buffer: Records,
    start_index: int,
    length: int,
    is_on_policy: bool,
    next_action: int,
) -> None:
    """Update from up to `length` transitions of one episode, by n-step tree backup.

    An on-policy window ends at the newest transition, after which SARSA takes `next_action`.
    See Precup, Sutton and Singh (2000), "Eligibility traces for off-policy policy evaluation".
    """
    table_index = _draw_table_index(config, tables)
    target, weight, index = 0.0, 1.0, start_index
    for remaining in range(length - 1, -1, -1):
        transition = replay_buffer[to_unsigned(index)]
        target += weight * transition["reward"]
        if transition["done_flags"] & TERMINATED:
            break
        weight *= config.discount
        next_state_index = transition["next_state_index"]
        if remaining == 0 or transition["done_flags"]:
            target += weight * _compute_bootstrap_value(
                config, tables, clock, table_index, next_state_index, next_action
            )
            break
        index = index + 1 if index + 1 < len(replay_buffer) else 0
        taken_action = np.int64(replay_buffer[to_unsigned(index)]["action"])
        leaf_value, taken_weight = _compute_tree_backup_terms(
            config, tables, clock, table_index, next_state_index, int(taken_action), is_on_policy
        )
        target += weight * leaf_value
        weight *= taken_weight
        if taken_weight == 0:
            break
    head = replay_buffer[to_unsigned(start_index)]
    _apply_td_update(
        config, tables, clock, table_index, head["state_index"], head["action"], target
    )
