"""The interface that a granularity study requires of a task."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from plants.arrays import Floats, Ints
from plants.base import Plant
from qcontrol.discretizer.grid import Discretizer
from qcontrol.learning.learners.base import Agent, Learner
from qcontrol.learning.learners.rollouts import PairedRollouts
from qcontrol.learning.refinement import get_state_visits, train_until
from qcontrol.studies.tasks.axes import SweptAxis

# Maps observations, one per row, to actions.
type BatchPolicy = Callable[[Floats], Ints]

_PILOT_STATE_COUNT = 4096
_NETWORK_STATE_COUNT = 250_000


class Task(ABC):
    """A plant, an agent and a set of evaluation episodes, on which grids are compared.

    A parameter named `actions` is the action resolution; None selects the task's default.

    Attributes
    ----------
    name : str
    default_bins, default_budgets : tuple of int
    default_spacing : str
    default_episodes : int
        The number of evaluation episodes.
    agent_description : str
        The agent's settings, if the user can choose them.
    cost_description : str
    action_label : str
        The quantity that a policy map shows.
    action_names : tuple of str
        Empty if the actions are quantities.
    releases_gil : bool
        Whether runs can be threads of one process.
    notes : tuple of str
    network_actions : int or None
        The default action resolution of a network.
    network_discount : float
    """

    name: str
    default_bins: tuple[int, ...] = (1, 3, 5, 9, 15, 25)
    default_budgets: tuple[int, ...]
    default_spacing = "uniform"
    default_episodes = 100
    agent_description = ""
    cost_description = "the negative return of an episode"
    action_label = "action"
    action_names: tuple[str, ...] = ()
    releases_gil = True
    notes: tuple[str, ...] = ()
    network_actions: int | None = None
    network_discount = 0.99

    @property
    @abstractmethod
    def swept_axes(self) -> list[SweptAxis]:
        """The swept axes."""

    @property
    def axis_names(self) -> list[str]:
        """The names of the swept axes."""
        return [axis.name for axis in self.swept_axes]

    def limit_bins(self, bins: Sequence[int]) -> list[int]:
        """Return `bins`, limited to the number of values of each integer axis."""
        return [axis.limit_bins(count) for axis, count in zip(self.swept_axes, bins, strict=True)]

    @abstractmethod
    def get_definition(self, resolutions: Sequence[int | None]) -> object:
        """Return the values that define the user's plant, for `compute_fingerprint`."""

    @abstractmethod
    def get_plant(self, actions: int | None) -> Plant:
        """Return the plant to train on."""

    @abstractmethod
    def get_agent(self, plant: Plant) -> Agent:
        """Return the agent to train."""

    @abstractmethod
    def compute_costs(
        self, plant: Plant, grid: Discretizer, policy: Ints, episodes: int, seed: int
    ) -> Floats:
        """Return the cost of each evaluation episode, or one exact cost."""

    def evaluate_learner(self, learner: Learner, episodes: int, seed: int) -> Floats:
        """Return the costs of the greedy policy of `learner`."""
        return self.compute_costs(
            learner.plant, learner.grid, learner.get_greedy_actions(), episodes, seed
        )

    def evaluate_network(
        self, plant: Plant, policy: BatchPolicy, episodes: int, seed: int
    ) -> Floats:
        """Return the costs of an arbitrary policy, tabulated on a very fine grid."""
        axis_count = len(self.swept_axes)
        grid = self.build_grid([round(_NETWORK_STATE_COUNT ** (1 / axis_count))] * axis_count)
        return self.compute_costs(plant, grid, policy(grid.centres()), episodes, seed)

    def estimate_table_bytes(self, bins: Sequence[int], actions: int | None) -> int:
        """Return an upper bound on the memory of one run's table, without allocating it."""
        plant = self.get_plant(actions)
        agent = self.get_agent(plant)
        is_double = getattr(agent, "double", False)
        array_count = 32 if isinstance(agent, PairedRollouts) else 6 + 4 * is_double
        return math.prod(bins) * (8 * array_count * plant.action_count + 100)

    def evaluate_baselines(self, episodes: int, seed: int) -> dict[str, Floats]:
        """Return the costs of each classical baseline."""
        return {}

    def compute_optimal_cost(self) -> float | None:
        """Return the exact optimal cost, or None if it is unknown."""
        return None

    def search_best_cost(self, plant: Plant, grid: Discretizer, policy: Ints) -> float | None:
        """Return the lowest cost on `grid` that a model-based search from `policy` finds."""
        return None

    def get_action_quantities(self, plant: Plant) -> Floats:
        """Return the quantity that represents each action in a policy map."""
        return np.arange(plant.action_count, dtype=np.float64)

    def complete_grid(self, edges: Sequence[Floats]) -> Discretizer:
        """Return the full grid that has `edges` on the swept axes."""
        return Discretizer(edges, self.axis_names)

    def find_swept_indices(self, grid: Discretizer) -> list[int]:
        """Return the index in `grid` of each swept axis."""
        return [grid.names.index(axis.name) for axis in self.swept_axes]

    def build_grid(
        self, bins: Sequence[int], spacing: str | None = None, clip: float = 1
    ) -> Discretizer:
        """Return the grid that has `bins` buckets on the swept axes."""
        edges = []
        for index, (unscaled_axis, count) in enumerate(zip(self.swept_axes, bins, strict=True)):
            axis = unscaled_axis.scale_bounds(clip)
            match spacing or self.default_spacing:
                case "quantile":
                    edges.append(axis.compute_quantile_edges(count, *self._pilot_histograms[index]))
                case "log":
                    edges.append(axis.compute_logarithmic_edges(count))
                case _:
                    edges.append(axis.compute_uniform_edges(count))
        return self.complete_grid(edges)

    @functools.cached_property
    def _pilot_histograms(self) -> list[tuple[Floats, Floats]]:
        """The edges and marginal visit counts of each swept axis, in a short pilot run."""
        axis_count, plant = len(self.swept_axes), self.get_plant(None)
        grid = self.build_grid([max(round(_PILOT_STATE_COUNT ** (1 / axis_count)), 2)] * axis_count)
        learner = self.get_agent(plant).create_learner(plant, grid, 0)
        train_until(learner, self.default_budgets[0])
        visits = get_state_visits(learner).reshape(grid.shape).astype(np.float64)
        return [
            (grid.edges[axis], np.moveaxis(visits, axis, 0).reshape(grid.shape[axis], -1).sum(1))
            for axis in self.find_swept_indices(grid)
        ]
