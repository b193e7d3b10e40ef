"""Adapt a Gymnasium vector environment, with one interface for all of its autoreset modes.

A lane is one sub-environment. The mode determines where an episode's end is reported:

- ``NEXT_STEP``: the step returns the final observation. The lane's next step ignores the action
  and returns the first observation of a new episode, so it is not a transition.
- ``SAME_STEP``: the step returns the new episode's first observation, and the final one is in
  ``info["final_obs"]``, with its info in ``info["final_info"]``.
- ``DISABLED``: the step returns the final observation, and the caller resets the lane.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from plants.arrays import Bools, Floats, Ints
from plants.base import Plant
from plants.errors import InputError
from plants.jit import kernel
from qcontrol.learning.simulation.actions import ActionSet
from qcontrol.learning.simulation.gymnasium_spaces import list_actions, list_axes
from qcontrol.learning.simulation.stateful_plant import StatefulPlant, flatten_observation


class LaneBatch(NamedTuple):
    """The output of the last vector step or reset, with one row for each lane.

    A state is an observation, followed by any action mask. In a lane that was reset in the same
    step, `next_states` has the old episode's final state, and `states` the new episode's first.
    """

    states: Floats
    next_states: Floats
    rewards: Floats
    terminated: Bools
    truncated: Bools
    resets_on_next_step: bool


@kernel
def _reject_scalar_step(
    parameters: Floats, state: Floats, action: int, disturbance: Floats
) -> tuple[float, int]:
    return np.nan, 0


@kernel
def is_action_allowed(parameters: Floats, state: Floats, action: int) -> bool:
    """Read an action's flag from a lane's state. The one parameter is the axis count."""
    return bool(state[int(parameters[0]) + action] != 0)


class VectorPlant(StatefulPlant):
    """A Gymnasium vector environment with discrete actions. All of its lanes step together.

    Attributes
    ----------
    lane_count : int
    batch : LaneBatch
        `reset_lanes` and `step_lanes` update its arrays in place.
    """

    def __init__(self, environment: VectorEnv[Any, Any, Any]) -> None:
        self.environment, self.lane_count = environment, int(environment.num_envs)
        self._mode = _get_autoreset_mode(environment)
        self._actions = list_actions(environment.single_action_space)
        self.action_dtype = np.dtype(environment.single_action_space.dtype).name
        self._action_set = ActionSet(self._actions, self.action_dtype)
        self._action_array = np.array(self._actions, self.action_dtype)
        observed = list_axes(environment.single_observation_space, "observation")
        self.has_mask = "action_mask" in environment.reset(seed=0)[1]
        state_size = len(observed) + self.has_mask * len(self._actions)
        name, self.time_limit = _get_name_and_time_limit(environment)
        super().__init__(
            _reject_scalar_step,
            start=np.zeros(state_size),
            observed=observed,
            actions=[str(value) for value in self._actions],
            parameters=[len(observed)],
            allowed=is_action_allowed if self.has_mask else None,
            name=name,
        )
        states = np.zeros((self.lane_count, state_size))
        resets_on_next_step = self._mode is AutoresetMode.NEXT_STEP
        self.batch = LaneBatch(
            states=states,
            next_states=states if resets_on_next_step else states.copy(),
            rewards=np.zeros(self.lane_count),
            terminated=np.zeros(self.lane_count, np.bool_),
            truncated=np.zeros(self.lane_count, np.bool_),
            resets_on_next_step=resets_on_next_step,
        )

    @property
    def action_values(self) -> list[Any]:
        """Each action as an element of one lane's action space."""
        return self._actions

    def reset_lanes(self, seed_key: tuple[int, ...]) -> None:
        """Start an episode in every lane, with a seed that is derived from `seed_key`."""
        seed = int(np.random.default_rng(seed_key).integers(2**30))
        self._write_states(self.batch.states, *self.environment.reset(seed=seed))

    def step_lanes(self, actions: Ints) -> None:
        """Apply one action index in each lane."""
        batch = self.batch
        output = self.environment.step(self._action_array[actions])
        try:
            observations, rewards, terminated, truncated, info = output
            batch.rewards[:], batch.terminated[:] = rewards, terminated
            batch.truncated[:] = truncated
        except (TypeError, ValueError) as error:
            raise InputError(
                f"A step of {self.name} must return observations, then {self.lane_count} rewards, "
                f"terminated flags and truncated flags, and info; got {output!r:.200} ({error})."
            ) from None
        self._write_states(batch.states, observations, info)
        if batch.resets_on_next_step:
            return
        batch.next_states[:] = batch.states
        if not (is_done := batch.terminated | batch.truncated).any():
            return
        if self._mode is AutoresetMode.SAME_STEP:
            self._write_final_states(np.flatnonzero(is_done), info)
        else:
            reset_output = self.environment.reset(options={"reset_mask": is_done.copy()})
            self._write_states(batch.states, *reset_output)
            batch.states[~is_done] = batch.next_states[~is_done]

    def can_terminate(self) -> bool:
        """Return True, because no trial is run."""
        return True

    def to_finite_plant(self) -> Plant:
        """Raise `InputError`, because a vector environment has no transition table."""
        raise InputError(f"`plant` must be one environment; got {self.environment!r}.")

    def raise_pending_error(self) -> None:
        """Do nothing: `step_lanes` raises its exceptions directly."""

    def get_episode_record(self) -> Ints:
        """Return an empty record, because a lane's episode has no seed of its own."""
        return np.zeros(0, np.int64)

    def replay_episode(self, episode_record: Ints, expected_state: Floats) -> bool:
        """Return False, because a lane's episode cannot be replayed."""
        return False

    def _write_states(self, states: Floats, observations: Any, info: Mapping[str, Any]) -> None:
        axis_count, space = len(self.observed), self.environment.single_observation_space
        try:
            columns = _flatten_batch(space, observations, self.lane_count)
            states[:, :axis_count] = columns.reshape(self.lane_count, axis_count)
        except (TypeError, ValueError, KeyError) as error:
            raise InputError(
                f"{self.name} must return {self.lane_count} observations in {space}; got "
                f"{observations!r:.200} ({error})."
            ) from None
        if self.has_mask:
            states[:, axis_count:] = self._parse_masks(info)

    def _write_final_states(self, lanes: Ints, info: Mapping[str, Any]) -> None:
        if "final_obs" not in info:
            raise InputError(
                f'{self.name} has the autoreset mode SAME_STEP, so info["final_obs"] must hold the '
                f"final observation of each episode; got the keys {list(info)}."
            )
        next_states, axis_count = self.batch.next_states, len(self.observed)
        for lane in lanes:
            next_states[lane, :axis_count] = flatten_observation(info["final_obs"][lane])
        if self.has_mask:
            next_states[lanes, axis_count:] = self._parse_masks(info.get("final_info", {}))[lanes]

    def _parse_masks(self, info: Mapping[str, Any]) -> Bools:
        """Return each lane's flags. A lane without a mask allows every action."""
        flags = np.ones((self.lane_count, self.action_count), np.bool_)
        if (masks := info.get("action_mask")) is None:
            return flags
        if isinstance(masks, tuple):  # one batch for each component
            masks = list(zip(*masks, strict=True))
        lanes = np.flatnonzero(info.get("_action_mask", flags[:, 0]))
        is_flat = isinstance(masks, np.ndarray) and masks.shape == flags.shape
        if is_flat and self._action_array.ndim == 1:
            flags[lanes] = masks[lanes]
            return flags
        for lane in lanes:
            flags[lane] = self._action_set.parse_mask(
                masks[lane], f"The action_mask of {self.name}"
            )
        return flags


def _get_autoreset_mode(environment: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    # Gymnasium's own wrappers assume NEXT_STEP where the metadata has no mode.
    mode = environment.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise InputError(
            'metadata["autoreset_mode"] of `plant` must be a gymnasium.vector.AutoresetMode; '
            f"got {mode!r}."
        ) from None


def _get_name_and_time_limit(environment: VectorEnv[Any, Any, Any]) -> tuple[str, int | None]:
    base: Any = environment.unwrapped
    spec = base.get_attr("spec")[0] if hasattr(base, "get_attr") else environment.spec
    if spec is None:
        return type(base).__name__, None
    return spec.id, spec.kwargs.get("max_episode_steps", spec.max_episode_steps)


def _flatten_batch(space: spaces.Space[Any], observations: Any, lane_count: int) -> Any:
    """Return one row for each lane, in the order of `flatten_observation`."""
    if not isinstance(space, spaces.Tuple | spaces.Dict):
        return np.asarray(observations).reshape(lane_count, -1)
    keys: Any = sorted(space.spaces) if isinstance(space, spaces.Dict) else range(len(space))
    return np.hstack([_flatten_batch(space[key], observations[key], lane_count) for key in keys])
