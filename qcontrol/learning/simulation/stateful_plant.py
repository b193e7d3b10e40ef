"""The interface of a plant that holds its own state, such as a Gymnasium environment."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from plants.arrays import Floats, Ints
from plants.base import Plant
from plants.errors import InputError

RESET_ACTION = -1  # starts a new episode of a stateful plant


class StatefulPlant(Plant, ABC):
    """A plant whose state is internal and cannot be copied. Its initial state is a reset seed."""

    time_limit: int | None = None  # the step count at which it truncates an episode
    lane_count: int = 0  # the number of sub-environments, if it is a vector environment

    @abstractmethod
    def can_terminate(self) -> bool:
        """Return True unless a trial run shows that no episode terminates."""

    @abstractmethod
    def to_finite_plant(self) -> Plant:
        """Return the same problem as a finite plant, or raise `InputError`."""

    @abstractmethod
    def raise_pending_error(self) -> None:
        """Raise the exception that aborted the last step, if any."""

    @abstractmethod
    def get_episode_record(self) -> Ints:
        """Return the current episode's seed, followed by its actions."""

    @abstractmethod
    def replay_episode(self, episode_record: Ints, expected_state: Floats) -> bool:
        """Replay `episode_record`, and return whether it ends in `expected_state`."""


def get_lane_count(plant: Plant) -> int:
    """Return the number of sub-environments of a vector environment, and 0 for any other plant."""
    return plant.lane_count if isinstance(plant, StatefulPlant) else 0


def flatten_observation(observation: Any) -> list[float]:
    """Return the values of a nested observation in order, with mappings sorted by key."""
    if isinstance(observation, int | float | np.number):
        return [float(observation)]
    if isinstance(observation, Mapping):
        observation = [observation[key] for key in sorted(observation)]
    if isinstance(observation, tuple | list):
        return [value for component in observation for value in flatten_observation(component)]
    try:
        return list(np.asarray(observation, dtype=np.float64).ravel().tolist())
    except TypeError, ValueError:
        raise InputError(f"`observation` must be numeric; got {observation!r}.") from None
