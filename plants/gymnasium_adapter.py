"""The adapter from a plant to a Gymnasium environment."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from plants.arrays import Floats
from plants.errors import InputError, require_integer
from plants.protocol import TERMINATED, TRUNCATED, PlantProtocol, allow_all_actions
from plants.validation import check_plant_once

_BLOCK_SIZE = 256  # disturbances sampled per call


class PlantEnvironment[PlantType: PlantProtocol](gymnasium.Env[Any, Any]):
    """A plant with Gymnasium's interface, as returned by `Plant.to_gymnasium`.

    The observation space is ``Discrete`` for one integer axis, ``MultiDiscrete`` for several, and
    otherwise ``Box``. The observation is clipped to the axes; the state is not. If the plant
    restricts its actions, ``info["action_mask"]`` marks those allowed. A masked action is replaced
    by the allowed action with the nearest index, which is reported in ``info["action"]``.

    Attributes
    ----------
    plant : Plant
    state : ndarray
        The full state of the plant, including hidden entries.
    """

    def __init__(self, plant: PlantType, max_steps: int | None = None) -> None:
        check_plant_once(plant)
        self.plant = plant
        self.max_steps = (
            plant.max_steps
            if max_steps is None
            else require_integer("max_steps", max_steps, at_least=1)
        )
        self.action_space = spaces.Discrete(plant.action_count)
        self._low = np.array([axis.low for axis in plant.observed], dtype=np.float64)
        self._high = np.array([axis.high for axis in plant.observed], dtype=np.float64)
        self._is_discrete = all(axis.whole for axis in plant.observed)
        if not self._is_discrete:
            padding = 0.5 * (self._low == self._high)  # Gymnasium warns about a zero-width axis
            self.observation_space = spaces.Box(
                self._low - padding, self._high + padding, dtype=np.float64
            )
        elif len(plant.observed) == 1:
            count = int(self._high[0] - self._low[0]) + 1
            self.observation_space = spaces.Discrete(count, start=int(self._low[0]))
        else:
            counts = (self._high - self._low + 1).astype(np.int64)
            self.observation_space = spaces.MultiDiscrete(counts, start=self._low.astype(np.int64))
        self.state: Floats = np.zeros(0)
        self._disturbances: Floats = np.zeros((0, 0))
        self._step_count = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Start an episode."""
        super().reset(seed=seed)
        self.state = self.plant.draw_starts(self.np_random, 1)[0].copy()
        self._step_count = 0
        return self._build_observation(), self._build_info()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Apply an action."""
        plant = self.plant
        if not len(self.state):
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        applied_action = require_integer(
            "action", np.asarray(action).item(), at_most=plant.action_count - 1
        )
        if not plant.allowed(plant.parameters, self.state, applied_action):
            allowed_actions = np.flatnonzero(self.action_masks())
            if not len(allowed_actions):
                raise InputError(f"{plant.name} allows no action in state {self.state}.")
            applied_action = int(allowed_actions[np.abs(allowed_actions - applied_action).argmin()])
        if self._step_count % _BLOCK_SIZE == 0:
            self._disturbances = plant.draw_disturbances(self.np_random, _BLOCK_SIZE)
        disturbance = self._disturbances[self._step_count % _BLOCK_SIZE]
        reward, done_flags = plant.step(plant.parameters, self.state, applied_action, disturbance)
        self._step_count += 1
        is_truncated = bool(done_flags & TRUNCATED) or self._step_count == self.max_steps
        info = self._build_info()
        if info:
            info["action"] = applied_action
        return (
            self._build_observation(),
            float(reward),
            bool(done_flags & TERMINATED),
            is_truncated,
            info,
        )

    def action_masks(self) -> np.ndarray:
        """Return the action mask. Maskable RL algorithms look this method up by name."""
        plant = self.plant
        mask = [
            plant.allowed(plant.parameters, self.state, action)
            for action in range(plant.action_count)
        ]
        return np.array(mask, dtype=np.int8)

    def _build_info(self) -> dict[str, Any]:
        return (
            {} if self.plant.allowed is allow_all_actions else {"action_mask": self.action_masks()}
        )

    def _build_observation(self) -> Any:
        observation = np.minimum(np.maximum(self.state[: len(self._low)], self._low), self._high)
        if not self._is_discrete:
            return observation
        return int(observation[0]) if len(observation) == 1 else observation.astype(np.int64)
