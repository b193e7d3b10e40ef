"""Learn from one transition with any options: n-step windows, replay and planning."""

from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable

from plants.jit import inlined, to_unsigned
from qcontrol.learning.learners.dyna import DynaModel, apply_planning_update, record_transition
from qcontrol.learning.learners.updates import (
    NO_ACTION,
    AgentConfig,
    Clock,
    QTables,
    apply_n_step_update,
    draw_uniform,
    peek_uniform,
)
from qcontrol.learning.simulation.state import Records


class Transition(NamedTuple):
    """One step of a trajectory. `next_action` is SARSA's next action, or `NO_ACTION`."""

    state_index: int
    action: int
    reward: float
    next_state_index: int
    done_flags: int
    next_action: int


def _prefetch_record(records: Records, index: int) -> None:
    """Start loading ``records[index]`` into the CPU cache. Only compiled code does so."""


@type_callable(_prefetch_record)  # type: ignore[untyped-decorator]
def _type_prefetch(context: Any) -> Any:
    return lambda records, index: numba.void


@lower_builtin(_prefetch_record, numba.types.Array, numba.types.Integer)  # type: ignore[untyped-decorator]
def _lower_prefetch(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
    function_type = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
    function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
    builder.call(function, [address, *map(cgutils.int32_t, (0, 3, 1))])  # read, keep, data cache
    return context.get_dummy_value()


@inlined
def _get_ring_index(newest_index: int, lag: int, capacity: int) -> int:
    return newest_index - lag + capacity * (lag > newest_index)


@inlined
def learn_from_transition(
    config: AgentConfig,
    tables: QTables,
    clock: Clock,
    model: DynaModel,
    replay_buffer: Records,
    newest_index: int,
    trajectory_steps: int,
    pending_updates: int,
    transition: Transition,
) -> int:
    """Store `transition` at `newest_index`, apply the due updates, and return the pending count.

    `replay_buffer` is the ring buffer of one trajectory, which had `trajectory_steps` steps before
    this one. The n-step windows of its last `pending_updates` transitions are incomplete.
    """
    state_index, action, reward, next_state_index, done_flags, next_action = transition
    capacity, entry = len(replay_buffer), replay_buffer[to_unsigned(newest_index)]
    entry["state_index"], entry["action"], entry["reward"] = state_index, action, reward
    entry["next_state_index"], entry["done_flags"] = next_state_index, done_flags
    is_one_step = config.n_step == 1  # a constant in a specialized loop
    pending_updates = 1 if is_one_step else pending_updates + 1
    # Completed n-step windows are applied first, then replayed ones.
    due_count = pending_updates if done_flags else int(pending_updates == config.n_step)
    batch_size = config.replay_batch_size if clock.steps + 1 >= config.replay_start_step else 0
    stored_count = min(trajectory_steps + 1, capacity)
    for update_index in range(due_count + batch_size):
        is_on_policy = update_index < due_count
        if is_on_policy:
            pending_updates -= 1
            lag = pending_updates
        else:
            lag = int(draw_uniform(tables.rng_state) * stored_count)
            # The next step usually takes one draw for its action, so its samples are predictable.
            next_lag = int(peek_uniform(tables.rng_state, batch_size + 1) * stored_count)
            _prefetch_record(replay_buffer, _get_ring_index(newest_index + 1, next_lag, capacity))
        apply_n_step_update(
            config,
            tables,
            clock,
            replay_buffer,
            _get_ring_index(newest_index, lag, capacity),
            1 if is_one_step else min(lag + 1, config.n_step),
            is_on_policy,
            next_action if is_on_policy else NO_ACTION,
        )
    if config.planning_steps:
        record_transition(model, state_index, action, reward, next_state_index, done_flags)
        for _ in range(config.planning_steps):
            apply_planning_update(config, tables, clock, model)
    return pending_updates
