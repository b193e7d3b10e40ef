"""The compiled TD training loop: select an action, step the plant and update the table."""

import functools
import math
from collections.abc import Callable

from plants.arrays import Floats, Ints
from plants.base import TERMINATED, TRUNCATED, ActionMaskFunction, StepFunction
from plants.jit import inlined, kernel, to_unsigned
from qcontrol.discretizer.lookup import locate_and_count_clips
from qcontrol.learning.learners.dyna import DynaModel
from qcontrol.learning.learners.experience import Transition, learn_from_transition
from qcontrol.learning.learners.learning_curve import EpisodeHistory, record_episode
from qcontrol.learning.learners.updates import (
    NO_ACTION,
    Q_LEARNING,
    SARSA,
    AgentConfig,
    Clock,
    QTables,
    apply_one_step_update,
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
)
from qcontrol.learning.simulation.state import (
    NO_STATE,
    Records,
    SimulationState,
    is_state_cacheable,
    reset_plant,
    step_plant,
    sync_plant_state,
)

# Indices into `counters` and `segment_sums`, which hold the loop's variables between chunks and are
# saved in this order. A segment is an episode, or a fixed number of steps of a continuing task.
STEPS, EPISODES, STATE_INDEX, ACTION, EPISODE_STEP, SEGMENT_STEP, PENDING_UPDATES = range(7)
RETURN, EPSILON_SUM, START_VALUE = range(3)


@inlined
def _refresh_action_mask(
    config: AgentConfig,
    tables: QTables,
    allowed: ActionMaskFunction,
    simulation: SimulationState,
    mask_states: Floats,
    state_index: int,
) -> bool:
    """Update a row's mask unless it is from the same state. Return whether it allows an action."""
    state, row = simulation.state, to_unsigned(state_index)
    if len(mask_states):
        is_current = True
        for index in range(len(state)):
            is_current &= mask_states[row, index] == state[index]
            mask_states[row, index] = state[index]
        if is_current:
            return True
    return update_action_mask(config, tables, allowed, simulation.parameters, state, state_index)


def has_any_option(config: AgentConfig) -> bool:
    """Return whether `config` needs more than one unmasked update of one table in each step."""
    return bool(config.has_mask or config.replay_batch_size or _needs_general_loop(config))


def select_td_loop(config: AgentConfig) -> Callable[..., int]:
    """Return the fastest specialization of the loop that supports `config`."""
    has_options, is_q_learning = has_any_option(config), config.algorithm == Q_LEARNING
    if _needs_general_loop(config) or (has_options and not is_q_learning):
        return _build_td_loop(has_options=True, is_general=True, may_mask=True, is_q_learning=False)
    return _build_td_loop(has_options, False, config.has_mask, is_q_learning)


def _needs_general_loop(config: AgentConfig) -> bool:
    return bool(
        config.is_double or config.n_step > 1 or config.target_interval or config.planning_steps
    )


@functools.cache
def _build_td_loop(
    has_options: bool, is_general: bool, may_mask: bool, is_q_learning: bool
) -> Callable[..., int]:
    """Specialize the loop. The flags are compile-time constants, so dead branches are removed."""

    @kernel
    def run_td_loop(
        step: StepFunction,
        allowed: ActionMaskFunction,
        simulation: SimulationState,
        agent_config: AgentConfig,
        tables: QTables,
        visits: Ints,
        replay_buffer: Records,
        model: DynaModel,
        history: EpisodeHistory,
        counters: Ints,
        mask_states: Floats,
        segment_sums: Floats,
        max_episode_steps: int,
        max_segment_steps: int,
        end_step: int,
        end_episode: int,
    ) -> int:
        config = AgentConfig(
            algorithm=Q_LEARNING if is_q_learning else agent_config.algorithm,
            discount=agent_config.discount,
            has_mask=may_mask and agent_config.has_mask,
            is_double=is_general and agent_config.is_double,
            n_step=agent_config.n_step if is_general else 1,
            target_interval=agent_config.target_interval if is_general else 0,
            replay_batch_size=agent_config.replay_batch_size,
            replay_start_step=agent_config.replay_start_step,
            planning_steps=agent_config.planning_steps if is_general else 0,
        )
        steps, episodes = counters[STEPS], counters[EPISODES]
        state_index, action = counters[STATE_INDEX], counters[ACTION]
        episode_step, segment_step = counters[EPISODE_STEP], counters[SEGMENT_STEP]
        pending_updates = counters[PENDING_UPDATES]
        segment_return, epsilon_sum = segment_sums[RETURN], segment_sums[EPSILON_SUM]
        start_value = segment_sums[START_VALUE]
        capacity = len(replay_buffer)
        newest_index = (steps - 1) % capacity
        is_cacheable = is_state_cacheable(simulation, state_index)
        status = SUCCESS

        while steps < end_step and episodes < end_episode:
            if state_index == NO_STATE:
                if math.isnan(reset_plant(step, simulation, episodes)):
                    status = INVALID_REWARD
                    break
                state_index = locate_and_count_clips(
                    simulation.layout, simulation.state, simulation.clip_counts
                )
                if state_index == NO_STATE:
                    status = INVALID_OBSERVATION
                    break
                is_cacheable = is_state_cacheable(simulation, state_index)
                if (
                    may_mask
                    and config.has_mask
                    and not _refresh_action_mask(
                        config, tables, allowed, simulation, mask_states, state_index
                    )
                ):
                    status = NO_ALLOWED_ACTION
                    break

            target_period = steps // config.target_interval if config.target_interval else 0
            clock = Clock(steps, episodes, target_period)
            epsilon = get_epsilon(tables, clock, state_index)
            if config.algorithm != SARSA or action == NO_ACTION:
                action = select_epsilon_greedy_action(config, tables, state_index, epsilon)
            if segment_step == 0:
                start_value = get_greedy_value(config, tables, state_index)

            reward, done_flags, next_state_index, is_cacheable = step_plant(
                step, simulation, steps, state_index, action, is_cacheable
            )
            if not math.isfinite(reward) or next_state_index == NO_STATE:
                status = INVALID_OBSERVATION if math.isfinite(reward) else INVALID_REWARD
                break
            tables.greedy_cache[to_unsigned(state_index)]["state_visit_count"] += 1
            episode_step += 1
            if episode_step == max_episode_steps:
                done_flags |= TRUNCATED
            next_action = NO_ACTION
            if not done_flags & TERMINATED:
                if may_mask and config.has_mask:
                    sync_plant_state(simulation, next_state_index, is_cacheable)
                    if not _refresh_action_mask(
                        config, tables, allowed, simulation, mask_states, next_state_index
                    ):
                        status = NO_ALLOWED_ACTION
                        break
                if config.algorithm == SARSA:
                    next_epsilon = get_epsilon(tables, clock, next_state_index)
                    next_action = select_epsilon_greedy_action(
                        config, tables, next_state_index, next_epsilon
                    )

            if has_options:
                # Without options, `visits` is a view of the update counts.
                visits[to_unsigned(state_index), to_unsigned(action)] += 1
                newest_index = newest_index + 1 if newest_index + 1 < capacity else 0
                pending_updates = learn_from_transition(
                    config,
                    tables,
                    clock,
                    model,
                    replay_buffer,
                    newest_index,
                    steps,
                    pending_updates,
                    Transition(
                        state_index, action, reward, next_state_index, done_flags, next_action
                    ),
                )
            else:
                apply_one_step_update(
                    config,
                    tables,
                    clock,
                    state_index,
                    action,
                    reward,
                    next_state_index,
                    done_flags,
                    next_action,
                )

            steps += 1
            segment_step += 1
            segment_return += reward
            epsilon_sum += epsilon
            state_index, action = next_state_index, next_action
            if done_flags or segment_step == max_segment_steps:
                terminated = done_flags & TERMINATED
                record_episode(
                    history, segment_step, segment_return, epsilon_sum, start_value, terminated
                )
                segment_step, segment_return, epsilon_sum = 0, 0.0, 0.0
                if done_flags:
                    episodes += 1
                    state_index, action, episode_step, is_cacheable = NO_STATE, NO_ACTION, 0, False

        sync_plant_state(simulation, state_index, is_cacheable and status == SUCCESS)
        counters[STEPS], counters[EPISODES] = steps, episodes
        counters[STATE_INDEX], counters[ACTION] = state_index, action
        counters[EPISODE_STEP], counters[SEGMENT_STEP] = episode_step, segment_step
        counters[PENDING_UPDATES] = pending_updates
        segment_sums[RETURN], segment_sums[EPSILON_SUM] = segment_return, epsilon_sum
        segment_sums[START_VALUE] = start_value
        return status

    return run_td_loop
