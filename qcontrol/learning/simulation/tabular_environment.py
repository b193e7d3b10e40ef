"""Convert a Gymnasium environment with a transition table to a finite plant."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import wrappers

from plants.arrays import Floats
from plants.base import Axis, Outcomes, Plant
from plants.errors import InputError
from plants.gymnasium_adapter import PlantEnvironment
from plants.jit import kernel

_TRANSPARENT_WRAPPERS = (
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.TimeLimit,
)
# Indices into the parameters. Each transition is (next state, reward, terminated).
_ACTION_COUNT, _OUTCOME_COUNT, _TRANSITIONS = range(3)


def build_finite_plant(environment: Any, name: str, actions: Sequence[Any]) -> Plant:
    """Return the plant defined by the transition table ``P`` of a toy-text environment."""
    while isinstance(environment, _TRANSPARENT_WRAPPERS):
        environment = environment.env
    if isinstance(environment, PlantEnvironment):
        plant: Plant = environment.plant
        return plant
    has_table = {"P", "initial_state_distrib"} <= vars(environment).keys()
    # Taxi's fickle_passenger option changes the destination outside P.
    if not has_table or getattr(environment, "fickle_passenger", False):
        raise InputError(
            "For an exact solution, `plant` must list all its transitions in P and have no "
            f"wrapper that may change them; got {name}. Write it as a plants.Plant."
        )
    state_count, action_count = len(environment.P), len(environment.P[0])
    # P is keyed by the actions of the space or, failing that, by their indices.
    is_keyed_by_value = isinstance(environment.P[0], Mapping) and all(
        isinstance(action, int) and action in environment.P[0] for action in actions
    )
    keys = actions if is_keyed_by_value else range(action_count)
    pairs = [
        np.array(environment.P[state][key], dtype=np.float64)
        for state in range(state_count)
        for key in keys
    ]
    # All pairs share one disturbance, so partition [0, 1] at the breakpoints of every pair's CDF.
    cdfs = [(pair[:, 0].cumsum() / pair[:, 0].sum()).round(12) for pair in pairs]
    breakpoints = np.unique(np.concatenate(cdfs))
    transitions = [
        pair[cdf.searchsorted(breakpoints), 1:] for pair, cdf in zip(pairs, cdfs, strict=True)
    ]
    return Plant(
        _look_up_transition,
        start=Outcomes(np.arange(state_count), environment.initial_state_distrib),
        observed=[Axis("observation", 0, state_count - 1, whole=True)],
        actions=action_count,
        parameters=np.append([action_count, len(breakpoints)], transitions),
        disturbance=Outcomes(np.arange(len(breakpoints)), np.diff(breakpoints, prepend=0)),
        name=name,
    )


@kernel
def _look_up_transition(
    parameters: Floats, state: Floats, action: int, outcome: Floats
) -> tuple[float, int]:
    pair = state[0] * parameters[_ACTION_COUNT] + action
    offset = _TRANSITIONS + 3 * int(pair * parameters[_OUTCOME_COUNT] + outcome[0])
    state[0] = parameters[offset]
    return parameters[offset + 1], int(parameters[offset + 2])
