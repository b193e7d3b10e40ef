"""The interfaces shared by the TD, rollout and sweep learners."""

from abc import ABC, abstractmethod
from typing import Any, Protocol, runtime_checkable

import numpy as np

from plants.arrays import Floats, Ints
from plants.base import Plant
from plants.errors import InputError
from qcontrol.discretizer.grid import Discretizer
from qcontrol.learning.learners.learning_curve import LearningCurve
from qcontrol.memory import require_table_memory

type Checkpoint = dict[str, Any]  # arrays and integers, by saved key


class Learner(ABC):
    """A Q table in training. All its state is in arrays, so it can stop after any chunk.

    Attributes
    ----------
    q : ndarray, shape (states, actions)
        Action values. Larger is better.
    visits : ndarray, shape (states, actions)
        The sample count of each state-action pair.
    clips : ndarray, shape (axes, 2)
        The number of observations clipped below and above each axis.
    peak_values : ndarray
        The largest absolute value at each doubling of the step count, if the learner records it.
    steps, episodes : int
        The number of plant steps, including rollout branches, and of completed episodes.
    """

    def __init__(self, plant: Plant, grid: Discretizer) -> None:
        require_table_memory(grid.size, plant.action_count, 16)
        self.plant = plant
        self.grid = grid
        self.q = np.zeros((grid.size, plant.action_count))
        self.visits = np.zeros((grid.size, plant.action_count), dtype=np.int64)
        self.clips = np.zeros_like(grid.clips)
        self.peak_values: Floats = np.zeros(0)
        self.steps = 0
        self.episodes = 0

    @abstractmethod
    def run_chunk(self, steps: int, episodes: int) -> None:
        """Train for about 50 ms, or until the totals reach `steps` or `episodes`.

        The table must not depend on the chunk boundaries.
        """

    @abstractmethod
    def get_greedy_actions(self) -> Ints:
        """Return the learned policy's action in each state."""

    def sync_q_table(self) -> None:  # noqa: B027
        """Update `q` from the working arrays, if the learner has any."""

    def get_curve(self) -> LearningCurve:
        """Return the learning curve, which is empty unless the learner records one."""
        return LearningCurve()

    def load_table(self, q: Floats, visits: Ints | None) -> None:
        """Warm-start from the action values `q`."""
        raise InputError("`start_from` requires a QLearning, Sarsa or ExpectedSarsa `agent`.")

    def get_checkpoint(self) -> Checkpoint:
        """Return the state needed to resume, without copying. The keys are the file format."""
        return {
            "visits": self.visits,
            "clips": self.clips,
            "steps": self.steps,
            "episodes": self.episodes,
        }

    def restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Restore a new learner's fixed-size arrays in place, and its totals.

        A subclass restores its own scalars, and the arrays that start empty and grow.
        """
        for key, destination in self.get_checkpoint().items():
            saved = checkpoint.get(key)
            if saved is None or (np.size(destination) and np.shape(destination) != np.shape(saved)):
                raise InputError(
                    f"Cannot resume on {self.plant.name}: the checkpoint's {key!r} must have shape "
                    f"{np.shape(destination)}; got {None if saved is None else np.shape(saved)}. "
                    "Use the original plant and version, or pass the result as `start_from`."
                )
            if isinstance(destination, np.ndarray) and destination.size:
                destination[...] = saved
        self.steps, self.episodes = int(checkpoint["steps"]), int(checkpoint["episodes"])


@runtime_checkable
class Agent(Protocol):
    """The hyperparameters of a learning algorithm."""

    def create_learner(self, plant: Plant, grid: Discretizer, seed: int) -> Learner:
        """Validate the hyperparameters against `plant` and return a new learner."""
