"""Adapt a Gymnasium environment to the plant interface, so that the compiled loops can run it."""

import array
import ctypes
from collections.abc import Callable
from typing import Any

import gymnasium
import numba
import numpy as np
from gymnasium import spaces
from llvmlite import ir
from numba.extending import intrinsic

from plants.arrays import Floats, Ints
from plants.base import TERMINATED, TRUNCATED, Plant
from plants.errors import InputError
from plants.gymnasium_adapter import PlantEnvironment
from plants.jit import kernel
from qcontrol.learning.simulation.actions import ActionSet
from qcontrol.learning.simulation.gymnasium_spaces import list_actions, list_axes
from qcontrol.learning.simulation.stateful_plant import (
    RESET_ACTION,
    StatefulPlant,
    flatten_observation,
)
from qcontrol.learning.simulation.tabular_environment import build_finite_plant

_MAX_RECORDED_ACTIONS = 1_000_000
_TRIAL_STEPS, _MIN_TRIAL_VISITS = 20_000, 50
_CALLBACK_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_int64)
# The parameters are a buffer shared with the callback: its address, the axis count, then its
# outputs. The state is the observation followed by any action mask; before a reset, the seed.
_ADDRESS, _AXIS_COUNT, _REWARD, _DONE_FLAGS, _STATE = range(5)


@intrinsic  # type: ignore[untyped-decorator]
def _call_function_pointer(context: Any, address: Any, argument: Any) -> Any:
    """Call a C function by its address. Unlike numba's object mode, this can be cached."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer_type = ir.FunctionType(ir.VoidType(), [ir.IntType(64)]).as_pointer()
        builder.call(builder.inttoptr(arguments[0], pointer_type), [arguments[1]])
        return context.get_dummy_value()

    return numba.void(numba.int64, numba.int64), generate_code


@kernel
def _step_environment(
    buffer: Floats, state: Floats, action: int, disturbance: Floats
) -> tuple[float, int]:
    buffer[_STATE] = state[0]
    buffer[_REWARD] = np.nan  # stops the loop unless the callback completes
    _call_function_pointer(int(buffer[_ADDRESS]), action)
    for index in range(len(state)):
        state[index] = buffer[_STATE + index]
    return buffer[_REWARD], int(buffer[_DONE_FLAGS])


@kernel
def _is_action_allowed(buffer: Floats, state: Floats, action: int) -> bool:
    return bool(state[int(buffer[_AXIS_COUNT]) + action] != 0)


class EnvironmentPlant(StatefulPlant):
    """A Gymnasium environment with discrete actions.

    Each episode is reset with its own seed. ``info["action_mask"]`` restricts the actions.
    """

    def __init__(self, environment: gymnasium.Env[Any, Any]) -> None:
        self.environment = environment
        self._actions = list_actions(environment.action_space)
        self.action_dtype = np.dtype(environment.action_space.dtype).name
        observed = list_axes(environment.observation_space, "observation")
        self._has_mask = "action_mask" in environment.reset(seed=0)[1]
        state_size = len(observed) + self._has_mask * len(self._actions)
        super().__init__(
            _step_environment,
            start=lambda rng, count: np.tile(rng.integers(2**31, size=(count, 1)), state_size),
            observed=observed,
            actions=[str(value) for value in self._actions],
            parameters=np.zeros(_STATE + state_size),
            allowed=_is_action_allowed if self._has_mask else None,
            terminates=not isinstance(environment, PlantEnvironment)
            or environment.plant.terminates,
            name=environment.spec.id if environment.spec else type(environment.unwrapped).__name__,
        )
        self.time_limit = environment.spec.max_episode_steps if environment.spec else None
        self._pending_error: BaseException | None = None
        self._episode_record = array.array("q")
        self._apply_action = self._create_callback()
        self._c_callback = _CALLBACK_TYPE(self._apply_action)
        address = ctypes.cast(self._c_callback, ctypes.c_void_p).value
        self.parameters[[_ADDRESS, _AXIS_COUNT]] = address, len(observed)

    @property
    def action_values(self) -> list[Any]:
        """Each action as an element of the environment's action space."""
        return self._actions

    def to_finite_plant(self) -> Plant:
        """Return the plant defined by the environment's transition table."""
        return build_finite_plant(self.environment, self.name, self._actions)

    def can_terminate(self) -> bool:
        """Return False only if a trial repeats every pair that it reaches without terminating."""
        if not self.terminates:
            return False
        buffer, rng = self.parameters, np.random.default_rng(0)
        visits: dict[bytes, Ints] = {}
        done_flags = TRUNCATED
        for _ in range(_TRIAL_STEPS):
            if done_flags:
                buffer[_STATE] = rng.integers(2**31)
                self._apply_action(RESET_ACTION)
            mask = (
                buffer[_STATE + len(self.observed) :]
                if self._has_mask
                else np.ones(self.action_count)
            )
            counts = visits.setdefault(buffer[_STATE:].tobytes(), np.where(mask, 0, _TRIAL_STEPS))
            action = int(np.argmin(counts + _MIN_TRIAL_VISITS * rng.random(self.action_count)))
            counts[action] += 1
            self._apply_action(action)
            self.raise_pending_error()
            done_flags = int(buffer[_DONE_FLAGS])
            if done_flags == TERMINATED or len(visits) * _MIN_TRIAL_VISITS > _TRIAL_STEPS:
                return True
        return any(counts.min() < _MIN_TRIAL_VISITS for counts in visits.values())

    def raise_pending_error(self) -> None:
        """Raise the exception that aborted the last step, if any."""
        error, self._pending_error = self._pending_error, None
        if error:
            raise error

    def get_episode_record(self) -> Ints:
        """Return the current episode's seed, followed by its actions."""
        return np.array(self._episode_record, dtype=np.int64)

    def replay_episode(self, episode_record: Ints, expected_state: Floats) -> bool:
        """Replay `episode_record`, and return whether it ends in `expected_state`."""
        if not 0 < len(episode_record) < _MAX_RECORDED_ACTIONS:
            return False
        self.parameters[_STATE] = episode_record[0]
        for action in (RESET_ACTION, *episode_record[1:].tolist()):
            self._apply_action(action)
            self.raise_pending_error()
            if self.parameters[_DONE_FLAGS]:
                return False
        return np.array_equal(self.parameters[_STATE:], expected_state)

    def _create_callback(self) -> Callable[[int], None]:
        """Return the function called at every step. It binds local names to avoid lookups."""
        environment, buffer, record = self.environment, self.parameters, self._episode_record
        mask_start, has_mask = _STATE + len(self.observed), self._has_mask
        action_set, mask_name = ActionSet.from_plant(self), f"The action_mask of {self.name}"
        actions = [action_set.get_action(index) for index in range(self.action_count)]
        # With scalar actions, an array of this shape needs no parsing.
        flat_mask_shape = None if np.ndim(actions[0]) else (self.action_count,)
        memory: Any = buffer.data
        observation_view, mask_view = buffer[_STATE:mask_start], buffer[mask_start:]
        space = environment.observation_space
        is_scalar = isinstance(space, spaces.Discrete)
        is_flat = isinstance(space, spaces.Box | spaces.MultiDiscrete) and len(space.shape) == 1

        def apply_action(action: int) -> None:
            output: Any = None
            try:
                if action == RESET_ACTION:
                    record[:] = array.array("q", [int(memory[_STATE])])
                    observation, info = output = environment.reset(seed=record[0])
                    reward, terminated, truncated = 0.0, False, False
                else:
                    output = environment.step(actions[action])
                    observation, reward, terminated, truncated, info = output
                    if len(record) < _MAX_RECORDED_ACTIONS:
                        record.append(action)
                if is_scalar:
                    memory[_STATE] = float(observation)
                else:
                    observation_view[:] = (
                        observation if is_flat else flatten_observation(observation)
                    )
                if has_mask:
                    mask = info.get("action_mask")
                    if getattr(mask, "shape", ()) != flat_mask_shape:
                        mask = 1 if mask is None else action_set.parse_mask(mask, mask_name)
                    mask_view[:] = mask
                memory[_DONE_FLAGS] = TERMINATED if terminated else TRUNCATED if truncated else 0
                memory[_REWARD] = float(reward)
            except BaseException as error:  # exceptions cannot propagate through compiled code
                self._pending_error = error
                if output is not None and type(error) in (TypeError, ValueError):
                    self._pending_error = _create_output_error(self.name, output, error)

        return apply_action


def _create_output_error(name: str, output: Any, cause: BaseException) -> InputError:
    return InputError(
        f"A step of {name} must return an observation in its space, one number as the reward, "
        f"terminated, truncated and info; got {repr(output)[:200]} ({cause})."
    )
