"""Dyna-Q planning, on a stochastic model that counts every observed outcome of every pair.

Sutton (1990), "Integrated architectures for learning, planning, and reacting based on
approximating dynamic programming".
"""

from typing import NamedTuple

import numpy as np

from plants.arrays import Ints
from plants.base import TERMINATED
from plants.jit import inlined, to_unsigned
from qcontrol.learning.learners.updates import (
    NO_ACTION,
    AgentConfig,
    Clock,
    QTables,
    apply_one_step_update,
    draw_uniform,
)
from qcontrol.learning.simulation.state import Records

PAIR = np.dtype([("state_index", "i8"), ("action", "i8"), ("count", "i8"), ("head", "i8")])
OUTCOME = np.dtype([("next_state_index", "i8"), ("count", "i8"), ("reward", "f8"), ("next", "i8")])
PAIR_COUNT, OUTCOME_COUNT = 0, 1  # indices into `DynaModel.sizes`
_END_OF_LIST = _TERMINAL_STATE = -1


class DynaModel(NamedTuple):
    """The visited state-action pairs, each with a linked list of its outcomes."""

    pair_numbers: Ints  # by state and action: the index into `pairs` plus 1, or 0 if unvisited
    pairs: Records
    outcomes: Records
    sizes: Ints


@inlined
def record_transition(
    model: DynaModel,
    state_index: int,
    action: int,
    reward: float,
    next_state_index: int,
    done_flags: int,
) -> None:
    """Count a transition. The model must have capacity for one more pair and outcome."""
    if model.pair_numbers[state_index, action] == 0:
        new_pair = model.pairs[model.sizes[PAIR_COUNT]]
        new_pair["state_index"], new_pair["action"] = state_index, action
        new_pair["count"], new_pair["head"] = 0, _END_OF_LIST
        model.sizes[PAIR_COUNT] += 1
        model.pair_numbers[state_index, action] = model.sizes[PAIR_COUNT]
    pair = model.pairs[model.pair_numbers[state_index, action] - 1]
    pair["count"] += 1
    if done_flags & TERMINATED:
        next_state_index = _TERMINAL_STATE
    index = pair["head"]
    while index != _END_OF_LIST and model.outcomes[index]["next_state_index"] != next_state_index:
        index = model.outcomes[index]["next"]
    if index == _END_OF_LIST:
        index = model.sizes[OUTCOME_COUNT]
        model.sizes[OUTCOME_COUNT] += 1
        model.outcomes[index]["next_state_index"] = next_state_index
        model.outcomes[index]["next"] = pair["head"]
        pair["head"] = index
    outcome = model.outcomes[index]
    outcome["count"] += 1
    outcome["reward"] += (reward - outcome["reward"]) / outcome["count"]


@inlined
def apply_planning_update(
    config: AgentConfig, tables: QTables, clock: Clock, model: DynaModel
) -> None:
    """Update a uniformly sampled visited pair, from an outcome sampled by its frequency."""
    pair = model.pairs[to_unsigned(int(draw_uniform(tables.rng_state) * model.sizes[PAIR_COUNT]))]
    outcome = model.outcomes[to_unsigned(pair["head"])]
    if outcome["next"] != _END_OF_LIST:
        skip_count = int(draw_uniform(tables.rng_state) * pair["count"])
        while skip_count >= outcome["count"]:
            skip_count -= outcome["count"]
            outcome = model.outcomes[to_unsigned(outcome["next"])]
    state_index, action, reward = pair["state_index"], pair["action"], outcome["reward"]
    next_state_index = outcome["next_state_index"]
    done_flags = TERMINATED if next_state_index == _TERMINAL_STATE else 0
    apply_one_step_update(
        config, tables, clock, state_index, action, reward, next_state_index, done_flags, NO_ACTION
    )
