"""The input of one run of a granularity study, and the schemas of what it saves."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from qcontrol.discretizer.grid import SavedGrid
from qcontrol.studies.fingerprint import describe_value
from qcontrol.studies.tasks.registry import TaskSpec

AUTOMATIC = "auto"
NETWORKS = ("dqn", "ppo")
_AUTOMATIC_CANDIDATE_BINS = 17  # on each axis; the automatic grid selects among their edges
_CONVERGENCE_TOLERANCE = 0.02


class Setting(msgspec.Struct, frozen=True):
    """One discretization, or one network.

    Attributes
    ----------
    bins : int, tuple of int or str
        The bucket count for all axes or per axis; or "auto", "dqn" or "ppo".
    spacing : str or None
    clip : float
        The scale factor of the task's clipping range.
    actions : int or None
    """

    bins: int | tuple[int, ...] | str
    spacing: str | None
    clip: float
    actions: int | None

    @property
    def bins_label(self) -> int | str:
        """`bins` as it is written on the command line."""
        return "x".join(map(str, self.bins)) if isinstance(self.bins, tuple) else self.bins

    @property
    def is_tabular(self) -> bool:
        """Whether the policy is a table rather than a network."""
        return self.bins not in NETWORKS

    @property
    def canonical_text(self) -> str:
        """The text that represents the setting in a run's key, in saved format 1."""
        fields = {
            "actions": self.actions,
            "bins": self.bins,
            "clip": self.clip,
            "spacing": self.spacing,
        }
        return f"Setting({describe_value(fields)})"

    def get_bins_per_axis(self, axis_count: int) -> tuple[int, ...]:
        """Return each axis's bucket count; for an automatic grid, that of the candidate grid."""
        if isinstance(self.bins, tuple):
            return self.bins
        count = _AUTOMATIC_CANDIDATE_BINS if isinstance(self.bins, str) else self.bins
        return (count,) * axis_count

    def to_dict(self) -> dict[str, Any]:
        """Return the setting as the first columns of an output row."""
        return {
            "bins": self.bins_label,
            "spacing": self.spacing,
            "clip": self.clip,
            "actions": self.actions,
        }


@dataclass(frozen=True)
class Job:
    """The input of one run. `first_seed` also seeds the evaluation episodes."""

    task_spec: TaskSpec
    setting: Setting
    seed: int
    budgets: tuple[int, ...]
    episodes: int
    first_seed: int


class Measurement(msgspec.Struct, frozen=True):
    """A run at one budget. A network has no states, and its entries are its weights."""

    budget: int
    steps: int
    seconds: float
    costs: list[float]
    entry_count: int = msgspec.field(name="entries")
    convergence_step: int | None = msgspec.field(default=None, name="converged")
    state_count: int | None = msgspec.field(default=None, name="states")
    coverage: float | None = None
    clipped_fraction: float | None = msgspec.field(default=None, name="clipped")


class Run(msgspec.Struct, frozen=True):
    """The result of one job.

    Attributes
    ----------
    measurements : list of Measurement
        One for each budget.
    seconds : float
    grid : SavedGrid or None
        The final grid.
    best_grid_cost : float or None
        The lowest cost on `grid` that a search with the exact model found.
    policy_map : list of list or None
        For the first seed, the action over the first two axes. None marks an unvisited cell.
    """

    measurements: list[Measurement] = msgspec.field(name="measures")
    seconds: float
    grid: SavedGrid | None = None
    best_grid_cost: float | None = msgspec.field(default=None, name="best_possible")
    policy_map: list[list[float | None]] | None = msgspec.field(default=None, name="picture")


def find_convergence_step(curve: Sequence[tuple[int, float]]) -> int | None:
    """Return the step from which the cost stays within 2% of its final value.

    `curve` holds (steps, cost) pairs. If only the last one qualifies, the result is None.
    """
    final_cost, convergence_step = curve[-1][1], None
    for steps, cost in reversed(curve[:-1]):
        if abs(cost - final_cost) > _CONVERGENCE_TOLERANCE * abs(final_cost):
            break
        convergence_step = int(steps)
    return convergence_step
