"""The data of a training result, which its schema, plots and diagnosis read."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from plants.arrays import Bools, Floats, Ints
from plants.base import Plant
from qcontrol.discretizer.grid import Discretizer
from qcontrol.learning.learners.base import Agent, Checkpoint
from qcontrol.learning.learners.learning_curve import LearningCurve
from qcontrol.learning.simulation.actions import ActionSet


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TrainingData:
    """The fields of `TrainingResult`, which documents them."""

    q: Floats
    visits: Ints
    greedy: Ints
    grid: Discretizer
    clips: Ints
    steps: int
    episodes: int
    name: str
    action_names: tuple[str, ...]
    action_values: tuple[Any, ...]
    action_dtype: str | None = None
    seed: int = 0
    curve: LearningCurve = field(default_factory=LearningCurve)
    peak_values: Floats = field(default_factory=lambda: np.zeros(0))
    integer_ranges: tuple[tuple[float, float], ...] = ()
    map_rows: tuple[str, ...] = ()
    source_path: Path | None = None
    agent: Agent | None = None
    plant: Plant | None = None
    checkpoint: Checkpoint = field(default_factory=dict)

    @property
    def values(self) -> Floats:
        """The value of the policy's action in each state; NaN in unvisited states."""
        greedy_values = np.take_along_axis(self.q, self.greedy[:, np.newaxis], axis=1)[:, 0]
        return np.where(self.visits.any(axis=1), greedy_values, np.nan)

    @property
    def action_mask(self) -> Bools:
        """The state-action pairs that are not known to be masked."""
        return np.asarray(self.q != -np.inf)

    @cached_property
    def _action_set(self) -> ActionSet:
        return ActionSet(self.action_values, self.action_dtype)

    @property
    def has_map(self) -> bool:
        """Whether the states are the cells of a grid world's map."""
        return sum(map(len, self.map_rows)) == self.grid.size


def get_integer_ranges(plant: Plant) -> tuple[tuple[float, float], ...]:
    """Return the bounds of the plant's integer axes, which determine its state numbering."""
    return tuple((float(axis.low), float(axis.high)) for axis in plant.observed if axis.whole)


def get_map_rows(plant: Plant | None) -> tuple[str, ...]:
    """Return a grid world's map, or an empty tuple for any other plant."""
    return getattr(plant, "rows", ())
