"""The result of training: a Q table, its greedy policy and the training history."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
lazy import pandas as pd
lazy from matplotlib.figure import Figure

from plants.arrays import Floats, Ints
from plants.base import Plant
from plants.errors import InputError
from qcontrol.discretizer.grid import Discretizer
from qcontrol.discretizer.lookup import locate_state
from qcontrol.learning.evaluation import Evaluation, evaluate
from qcontrol.learning.learners.base import Agent, Learner
from qcontrol.learning.results.data import TrainingData, get_integer_ranges, get_map_rows
from qcontrol.learning.simulation.actions import ActionSet
from qcontrol.learning.simulation.stateful_plant import flatten_observation
from qcontrol.learning.simulation.validation import require_plant
from qcontrol.memory import require_table_memory
from qcontrol.reporting.text import format_list
from qcontrol.storage import PathLike, SavedFile, require_distinct_paths, write_file
lazy from qcontrol.learning.results.diagnosis import Diagnosis, diagnose_training
lazy from qcontrol.learning.results.plots import create_overview
lazy from qcontrol.learning.results.schema import decode_training, encode_training

_ARROWS = {"up": "^", "right": ">", "down": "v", "left": "<"}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TrainingResult(TrainingData):
    """A learned Q table.

    Attributes
    ----------
    q : ndarray, shape (states, actions)
        Action values, with minus infinity for masked actions.
    visits : ndarray, shape (states, actions)
        The visit count of each state-action pair.
    greedy : ndarray, shape (states,)
        The index of the policy's action: the best visited one, with ties resolved to the first.
    grid : Discretizer
    clips : ndarray, shape (axes, 2)
        The number of observations clipped below and above each axis.
    curve : LearningCurve
        Returns, episode lengths and epsilon over the run.
    peak_values : ndarray
        The largest absolute value at each doubling of the step count.
    steps, episodes, seed : int
    name : str
        The plant's name.
    action_names : tuple of str
    action_values : tuple
        Each action as the plant, environment or log represents it.
    action_dtype : str or None
        The dtype of an environment's action space.
    integer_ranges : tuple
        The bounds of each of the plant's integer axes.
    map_rows : tuple of str
        A grid world's map, and otherwise empty.
    source_path : Path or None
        The input log, which `save` never overwrites.
    agent, plant
        A loaded result has no plant.
    checkpoint : dict
        The learner's state, for `qcontrol.resume`. Empty if the result cannot be resumed.

    Examples
    --------
    >>> import plants, qcontrol
    >>> result = qcontrol.train(plants.GridWorld("S.G"), steps=5000)
    >>> result.policy(0), result.evaluate().mean
    (1, 9.0)
    >>> result.diagnose()
    No problem found.
    """

    @staticmethod
    def from_learner(learner: Learner, agent: Agent, seed: int) -> TrainingResult:
        """Create a result that takes ownership of the learner's arrays."""
        learner.sync_q_table()
        plant = learner.plant
        return TrainingResult(
            q=learner.q,
            visits=learner.visits,
            greedy=learner.get_greedy_actions(),
            grid=learner.grid,
            clips=learner.clips,
            steps=int(learner.steps),
            episodes=int(learner.episodes),
            name=plant.name,
            action_names=plant.action_names,
            action_values=tuple(plant.action_values),
            action_dtype=ActionSet.from_plant(plant).dtype,
            seed=int(seed),
            curve=learner.get_curve(),
            peak_values=learner.peak_values,
            integer_ranges=get_integer_ranges(plant),
            map_rows=get_map_rows(plant),
            agent=agent,
            plant=plant,
            checkpoint=learner.get_checkpoint(),
        )

    @classmethod
    def from_saved(cls, saved: SavedFile) -> TrainingResult:
        """Create a result from its saved file."""
        return decode_training(saved, TrainingResult)

    def get_state_index(self, observation: Any) -> int:
        """Return the row of the table for `observation`."""
        axis_count = len(self.grid.shape)
        values = flatten_observation(self.grid.order_by_axis_name(observation))
        if len(values) != axis_count:
            raise InputError(
                f"`observation` must have {axis_count} values ({', '.join(self.grid.names)}); "
                f"got {len(values)}."
            )
        state_index = locate_state(self.grid.layout, np.array(values, dtype=np.float64))
        if state_index < 0:
            name = self.grid.names[[math.isnan(value) for value in values].index(True)]
            raise InputError(f"`observation` must not contain NaN; got NaN on axis {name!r}.")
        return state_index

    def policy(self, observation: Any, allowed: Any = None) -> Any:
        """Return the greedy action, as the plant or environment represents it.

        Parameters
        ----------
        observation
            As the plant or environment returns it.
        allowed : array_like of bool or tuple of them, optional
            The current action mask, in any form that ``info["action_mask"]`` can have. Pass it if
            the mask depends on more than the bucket.
        """
        state_index = self.get_state_index(observation)
        action = self.greedy[state_index]
        if allowed is not None:
            mask = self._action_set.parse_mask(allowed, "`allowed`")
            if not mask.any():
                raise InputError(f"`allowed` must allow at least one action; got {allowed!r:.200}.")
            if not mask[action]:
                is_visited = mask & (self.visits[state_index] > 0)
                candidates = np.flatnonzero(is_visited if is_visited.any() else mask)
                action = candidates[self.q[state_index, candidates].argmax()]
        return self._action_set.get_action(action)

    def evaluate(
        self,
        plant: Any = None,
        *,
        episodes: int = 100,
        max_steps: int | None = None,
        discount: float = 1.0,
        seed: int = 0,
    ) -> Evaluation:
        """Run the greedy policy on held-out episodes. See `qcontrol.evaluate`."""
        return evaluate(
            self.resolve_plant(plant),
            self.q,
            grid=self.grid,
            actions=self.greedy,
            episodes=episodes,
            max_steps=max_steps,
            discount=discount,
            seed=seed,
        )

    def diagnose(self, plant: Any = None) -> Diagnosis:
        """List training problems, each with a remedy. Detecting policy cycles needs the plant."""
        has_plant = plant is not None or self.plant is not None
        return diagnose_training(self, self.resolve_plant(plant) if has_plant else None)

    def resolve_plant(self, plant: Any = None) -> Plant:
        """Return `plant`, or by default the training plant, validated against the table."""
        resolved = self.plant if plant is None else require_plant(plant, allow_vector=True)
        if resolved is None:
            raise InputError("`plant` is required, because this result holds no plant.")
        self.require_same_actions(resolved)
        if len(resolved.observed) != len(self.grid.shape):
            raise InputError(
                f"`plant` must have the table's {len(self.grid.shape)} axes; "
                f"got {resolved.name} with {len(resolved.observed)}."
            )
        if self.integer_ranges and self.integer_ranges != get_integer_ranges(resolved):
            raise InputError(
                f"`plant` must have the integer state ranges of the {self.name} used in training, "
                f"{self.integer_ranges}; got {resolved.name} with {get_integer_ranges(resolved)}. "
                "To transfer the table, pass it to train as `start_from`, or call "
                "qcontrol.evaluate(plant, result.q, grid=result.grid)."
            )
        return resolved

    def require_same_actions(self, plant: Plant) -> None:
        """Raise `InputError` unless the plant's actions are the table's columns, in order."""
        actual, expected = plant.action_names, self.action_names
        is_permuted = set(actual) == set(expected)
        if actual != expected and (is_permuted or tuple(plant.action_values) != self.action_values):
            raise InputError(
                f"`plant` must have the table's {len(expected)} actions "
                f"({format_list(expected, 8)}); got {plant.name} with {len(actual)} actions "
                f"({format_list(actual, 8)}). For a table from a log, pass `plant` to "
                "train_offline."
            )

    def resample_table(self, grid: Discretizer) -> tuple[Floats, Ints]:
        """Return the action values and visit counts on another grid over the same axes.

        Each bucket takes the values at its centre. Buckets with the same source divide its visits.
        """
        if len(grid.shape) != len(self.grid.shape):
            raise InputError(
                f"`grid` must have the table's {len(self.grid.shape)} axes; got {len(grid.shape)}."
            )
        require_table_memory(grid.size, self.q.shape[1], 32, 32 * len(grid.shape) * grid.size)
        sources = Discretizer(self.grid.edges).index(grid.centres())
        child_counts = np.bincount(sources)[sources, np.newaxis]
        return self.q[sources], -(-self.visits[sources] // child_counts)

    def arrows(self, shape: Sequence[int] | None = None, marks: Sequence[str] = ()) -> str:
        """Format a grid world's policy as text, with ``?`` for unvisited states.

        An environment has no map, so pass its `shape`, and one symbol for each action as `marks`,
        such as ``"<v>^"``.
        """
        rows = self.map_rows if shape is None else ("." * shape[1],) * shape[0]
        if sum(map(len, rows)) != self.grid.size:
            raise InputError(
                f"`shape` must be (rows, columns) with {self.grid.size} cells; got {shape}."
            )
        marks = marks or [_ARROWS.get(name, name[:1]) for name in self.action_names]
        if len(marks) != len(self.action_names):
            raise InputError(
                f"`marks` must have one symbol for each of {len(self.action_names)} actions; "
                f"got {len(marks)}."
            )
        cells = [
            (marks[self.greedy[index]] if self.visits[index].any() else "?")
            if symbol in "S."
            else symbol
            for index, symbol in enumerate("".join(rows))
        ]
        width = len(rows[0])
        return "\n".join(
            " ".join(cells[start : start + width]) for start in range(0, len(cells), width)
        )

    def to_pandas(self) -> pd.DataFrame:
        """Return one row for each state: its centre, action, value, visits and action values."""
        policy_columns = {
            "action": np.array(self.action_names)[self.greedy],
            "value": self.values,
            "visits": self.visits.sum(axis=1),
        }
        frames = [
            pd.DataFrame(self.grid.centres(), columns=self.grid.names),
            pd.DataFrame(policy_columns),
            pd.DataFrame(self.q, columns=[f"q_{name}" for name in self.action_names]),
        ]
        return pd.concat(frames, axis=1)

    def plot(self, window: int = 100) -> Figure:
        """Plot the learning curves, averaged over `window` episodes, and maps of the table."""
        return create_overview(self, window).create_figure()

    def summary(self) -> str:
        """Return a short text summary of the run."""
        is_visited = self.visits.any(axis=1)
        lines = [
            f"{self.name}: {self.steps:,} steps, {self.episodes:,} episodes",
            f"Visited {is_visited.sum():,} of {is_visited.size:,} states",
        ]
        if len(self.curve):
            final_return = self.curve.moving_average("returns", max(self.episodes // 10, 1))[-1]
            lines.append(
                f"Mean return in the last 10% of episodes, with exploration: {final_return:.4g}"
            )
        return "\n".join(lines)

    def save(self, path: PathLike, *, resumable: bool = True) -> Path:
        """Write a JSON file that `qcontrol.load` opens.

        Parameters
        ----------
        path : path
        resumable : bool, default True
            Include the checkpoint that `qcontrol.resume` needs, such as the replay buffer.
        """
        require_distinct_paths([Path(path)], filter(None, [self.source_path]))
        return write_file(path, encode_training(self, resumable))

    def __repr__(self) -> str:
        state_count, action_count = self.q.shape
        return (
            f"{type(self).__name__}({self.name!r}, states={state_count}, actions={action_count}, "
            f"steps={self.steps}, episodes={self.episodes})"
        )
