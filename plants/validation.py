"""Validation of user-defined plants, by static checks and a random rollout."""

import dis
import itertools
import math
import weakref

import numpy as np

from plants.arrays import Floats
from plants.errors import InputError, require_integer, require_number
from plants.jit import is_built_in
from plants.outcomes import Outcomes
from plants.protocol import TERMINATED, TRUNCATED, Axis, PlantProtocol
from plants.user_code import iterate_user_code

_RANDOM_NAMES = {"random", "default_rng"}
_MAX_TRANSITIONS = 50_000
_validated_plants: weakref.WeakSet[PlantProtocol] = weakref.WeakSet()


def check_plant(plant: PlantProtocol, *, steps: int = 2000, seed: int = 0) -> None:
    """Run a plant with random actions, and raise an error that describes the first defect.

    Training calls this once for each plant that is not built in.

    Parameters
    ----------
    plant : Plant
    steps : int, default 2000
    seed : int, default 0

    Raises
    ------
    InputError
        If the plant indexes out of range, draws random numbers in its step, modifies anything but
        its state, never modifies its state, returns NaN, has a non-integer value on an integer
        axis, allows no action, or terminates despite ``terminates=False``.

    Examples
    --------
    >>> from plants import MountainCar
    >>> check_plant(MountainCar(), steps=100)
    """
    if not isinstance(plant, PlantProtocol):
        raise InputError(f"`plant` must be a plants.Plant; got {plant!r}.")
    steps = require_integer("steps", steps, at_least=1)
    _check_definition(plant)
    rng = np.random.default_rng(seed)
    starts = _sample_reproducibly(plant, "start", min(steps, 64), seed)
    disturbances = _sample_reproducibly(plant, "disturbance", steps, seed)
    if starts.shape[1] < len(plant.observed):
        raise InputError(
            f"`start` of {plant.name} must have at least {len(plant.observed)} entries, one per "
            f"axis of `observed`; got {starts.shape[1]}. The observation is a prefix of the state."
        )
    parameters = plant.parameters.copy()
    episode_index, episode_length, has_state_changed, is_state_rebound = (
        0,
        0,
        False,
        _is_state_rebound(plant),
    )
    state = starts[0].copy()
    for step_number, disturbance in enumerate(disturbances, 1):
        context = f"at step {step_number} of validation, from state {_format_state(state)}"
        previous_state = state.copy()
        try:
            action = _sample_allowed_action(plant, parameters, state, rng, context)
            context += f" with action {plant.action_names[action]!r}"
            done_flags = _run_checked_step(plant, parameters, state, action, disturbance, context)
        except IndexError:
            raise InputError(
                f"{plant.name} indexed an array out of range {context}. The lengths are: "
                f"parameters {len(parameters)}, state {len(state)}, disturbance "
                f"{len(disturbance)}. Action indices are 0 to {plant.action_count - 1}."
            ) from None
        _check_observation(plant, state, context)
        has_state_changed = has_state_changed or not np.array_equal(previous_state, state)
        episode_length += 1
        if done_flags or episode_length == plant.max_steps:
            episode_index, episode_length = episode_index + 1, 0
            state = starts[episode_index % len(starts)].copy()
    if is_state_rebound and not has_state_changed:
        raise InputError(
            f"`step` of {plant.name} never modifies its state. Write state[0] = ... or state[:] = "
            "...; state = ... only rebinds the local variable."
        )
    if not np.array_equal(parameters, plant.parameters, equal_nan=True):
        raise InputError(f"{plant.name} modifies `parameters`. Store mutable values in the state.")
    _validated_plants.add(plant)


def check_plant_once(plant: PlantProtocol) -> None:
    """Run `check_plant`, unless the plant is built in or has already passed."""
    if plant not in _validated_plants and not (
        is_built_in(plant.step) and is_built_in(plant.allowed)
    ):
        check_plant(plant, steps=500)


def can_terminate(plant: PlantProtocol) -> bool:
    """Return whether an episode can terminate. A small finite user plant is searched in full."""
    outcomes = plant.disturbance
    if not plant.terminates or is_built_in(plant.step) or not isinstance(outcomes, Outcomes):
        return plant.terminates
    starts = plant.start
    if not isinstance(starts, Outcomes):
        return True
    visited = {state.tobytes() for state in starts.values}
    stack, transition_count = list(starts.values), 0
    while stack:
        state = stack.pop()
        for action, disturbance in itertools.product(range(plant.action_count), outcomes.values):
            if (transition_count := transition_count + 1) > _MAX_TRANSITIONS:
                return True
            if plant.allowed(plant.parameters, state, action):
                next_state = state.copy()
                done_flags = plant.step(plant.parameters, next_state, action, disturbance)[1]
                if done_flags & TERMINATED:
                    return True
                if not done_flags and next_state.tobytes() not in visited:
                    visited.add(next_state.tobytes())
                    stack.append(next_state)
    return False


def _check_definition(plant: PlantProtocol) -> None:
    if not plant.observed or not all(isinstance(axis, Axis) for axis in plant.observed):
        raise InputError(
            f"`observed` must be a non-empty list of Axis(name, low, high); got {plant.observed!r}."
        )
    for axis in plant.observed:
        for bound in (axis.low, axis.high) if axis.whole else ():
            if not require_number(f"Each bound of axis {axis.name!r}", bound).is_integer():
                raise InputError(
                    f"Axis {axis.name!r} has whole=True, so its bounds must be integers; got "
                    f"{bound:g}."
                )
    for function in (plant.step, plant.allowed):
        for code in iterate_user_code(function):
            if _RANDOM_NAMES & set(code.co_names):
                raise _build_randomness_error(plant, code.co_name)
            if used_names := [name for name in plant.action_names if name in code.co_consts]:
                raise InputError(
                    f"{code.co_name} of {plant.name} uses the action name {used_names[0]!r}, but "
                    "receives an action index. Compare with "
                    f"{plant.action_names.index(used_names[0])}."
                )


def _build_randomness_error(plant: PlantProtocol, location: str) -> InputError:
    return InputError(
        f"{plant.name} draws random numbers in {location}, so runs are not reproducible. Draw them "
        "in disturbance=lambda rng, count: ..., and read them from the step's last argument."
    )


def _sample_reproducibly(plant: PlantProtocol, sampler_name: str, count: int, seed: int) -> Floats:
    sampler = plant.draw_starts if sampler_name == "start" else plant.draw_disturbances
    first, second = (sampler(np.random.default_rng(seed), count) for _ in range(2))
    if np.isnan(first).any():
        raise InputError(f"`{sampler_name}` of {plant.name} must not contain NaN.")
    if not np.array_equal(first, second):
        raise InputError(
            f"`{sampler_name}` of {plant.name} returned different values for the same seed. Sample "
            "only from its rng argument."
        )
    return first


def _is_state_rebound(plant: PlantProtocol) -> bool:
    code = next(iterate_user_code(plant.step), None)
    return code is not None and any(
        instruction.opname.startswith("STORE_FAST")
        and code.co_varnames[1] in np.atleast_1d(instruction.argval)
        for instruction in dis.get_instructions(code)
    )


def _sample_allowed_action(
    plant: PlantProtocol, parameters: Floats, state: Floats, rng: np.random.Generator, context: str
) -> int:
    state_copy = state.copy()
    for action in rng.permutation(plant.action_count).tolist():
        if plant.allowed(parameters, state_copy, action):
            if state_copy.tobytes() != state.tobytes():
                raise InputError(
                    f"`allowed` of {plant.name} modifies the state {context}. Only `step` may "
                    "modify it."
                )
            return int(action)
    raise InputError(
        f"{plant.name} allows no action {context}. Allow at least one, or terminate on entering "
        "that state."
    )


def _run_checked_step(
    plant: PlantProtocol,
    parameters: Floats,
    state: Floats,
    action: int,
    disturbance: Floats,
    context: str,
) -> int:
    state_copy, disturbance_copy = state.copy(), disturbance.copy()
    reward, done_flags = plant.step(parameters, state, action, disturbance_copy)
    if disturbance_copy.tobytes() != disturbance.tobytes():
        raise InputError(
            f"`step` of {plant.name} modifies its disturbance. It may modify only the state."
        )
    if not math.isfinite(reward):
        raise InputError(f"The reward of {plant.name} must be finite; got {reward} {context}.")
    if np.isnan(state[: len(plant.observed)]).any():
        raise InputError(f"The observation of {plant.name} is NaN {context}.")
    repeated_result = plant.step(parameters, state_copy, action, disturbance_copy)
    has_same_parameters = np.array_equal(parameters, plant.parameters, equal_nan=True)
    if has_same_parameters and (
        repeated_result != (reward, done_flags) or state_copy.tobytes() != state.tobytes()
    ):
        raise _build_randomness_error(plant, "`step`")
    if not 0 <= done_flags <= TERMINATED | TRUNCATED:
        raise InputError(
            f"The second return value of {plant.name} must be a bool or plants.TRUNCATED; got "
            f"{done_flags} {context}. Return (reward, terminated)."
        )
    if done_flags & TERMINATED and not plant.terminates:
        raise InputError(f"{plant.name} has terminates=False, but terminated {context}.")
    return int(done_flags)


def _check_observation(plant: PlantProtocol, state: Floats, context: str) -> None:
    for axis, value in zip(plant.observed, state.tolist(), strict=False):
        if axis.whole and not value.is_integer():
            raise InputError(
                f"Axis {axis.name!r} of {plant.name} has whole=True, so it must be an integer; got "
                f"{value:g} {context}. Round the value, or remove whole=True."
            )


def _format_state(state: Floats) -> str:
    return f"[{', '.join(f'{value:g}' for value in state[:8])}{', ...' * (len(state) > 8)}]"
