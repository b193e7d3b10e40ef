"""Adaptive discretization: start coarse, and split a bucket whose sides prefer different actions.

Each round trains on the current grid, then probes one axis at a time at its finest resolution. A
probe estimates the advantage of every action in each slice of a bucket. The splits with the
largest gain are applied, and the new buckets are warm-started from their parents. Finally, edges
that contribute little are pruned.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from plants.arrays import Floats, Ints
from plants.base import Plant
from plants.errors import InputError, require_integer
from qcontrol.discretizer.grid import Discretizer
from qcontrol.learning.evaluation import evaluate
from qcontrol.learning.learners.agents import QLearning, TDAgent
from qcontrol.learning.learners.base import Agent, Learner
from qcontrol.learning.learners.rollouts import PairedRollouts, RolloutLearner
from qcontrol.learning.results.result import TrainingResult
from qcontrol.learning.simulation.random_blocks import UNLIMITED
from qcontrol.learning.simulation.stateful_plant import StatefulPlant
from qcontrol.learning.simulation.validation import require_grid, require_plant

SELECTION_SEED_OFFSET = 2**40  # separates the selection episodes from those that users evaluate on
_FINEST_BUCKETS = 32
_MAX_STATES = 1000  # a grid this large is not split again
_TRAINING_FRACTION, _PROBE_FRACTION = 0.05, 0.035  # of the step budget, per round
_SEARCH_FRACTION = 0.65  # of the step budget, after which no round starts
_GROWTH_FACTOR = 2.0  # of the state count, per round
_CONFIDENCE = 1.0  # standard errors subtracted from a gain
_MAX_STALLED_ROUNDS = 2  # rounds without improvement, on grids above _SMALL_GRID_STATES
_SMALL_GRID_STATES = 32
_PRUNING_TOLERANCE = 0.007  # the relative cost increase that pruning may cause
_PARENT_TOLERANCE = 0.05  # the relative excess cost up to which a table is used as a warm start
_FINAL_STAGE_COUNT = 6


@dataclass(frozen=True)
class TrainingStage:
    """An intermediate learner, and the total step count over all grids and probes."""

    learner: Learner
    steps: int


def refine(
    plant: Any,
    agent: Agent | None = None,
    *,
    steps: int = 4_000_000,
    finest: Discretizer | None = None,
    seed: int = 0,
) -> TrainingResult:
    """Learn a table and its grid together, starting from one bucket.

    Parameters
    ----------
    plant : plants.Plant or gymnasium.Env
    agent : QLearning, Sarsa, ExpectedSarsa or PairedRollouts, optional
    steps : int, default 4,000,000
        The total budget over all grids.
    finest : Discretizer, optional
        The candidate edges. By default 32 buckets on each continuous axis.
    seed : int, default 0

    Returns
    -------
    TrainingResult
        Its `grid` is the selected one. Its curve and visit counts cover only that grid.

    Examples
    --------
    >>> import plants, qcontrol
    >>> result = qcontrol.refine(plants.MountainCar(), steps=300_000)
    >>> result.grid.size < 32 * 32
    True
    """
    plant, agent = require_plant(plant), agent or QLearning()
    steps, seed = require_integer("steps", steps, at_least=1), require_integer("seed", seed)
    require_grid(plant, finest)
    if finest is None:
        finest = Discretizer.over(plant.observed, _FINEST_BUCKETS)
    evaluation_plant = copy_plant_for_evaluation(plant)

    def compute_cost(learner: Learner) -> float:
        return -evaluate(
            evaluation_plant,
            learner.q,
            grid=learner.grid,
            actions=learner.get_greedy_actions(),
            episodes=30,
            seed=seed + SELECTION_SEED_OFFSET,
        ).mean

    *_, final_stage = iterate_refinements(plant, agent, finest, compute_cost, steps, seed)
    result = TrainingResult.from_learner(final_stage.learner, agent, seed)
    return replace(result, steps=final_stage.steps, checkpoint={})


def iterate_refinements(
    plant: Plant,
    agent: Agent,
    finest: Discretizer,
    compute_cost: Callable[[Learner], float],
    steps: int,
    seed: int,
    coarsest: Discretizer | None = None,
) -> Iterator[TrainingStage]:
    """Yield the best learner so far after each round. The last one is the result.

    Parameters
    ----------
    plant : plants.Plant
    agent : QLearning, Sarsa, ExpectedSarsa or PairedRollouts
    finest : Discretizer
        The candidate edges.
    compute_cost : callable
        Scores a learner on episodes reserved for selection.
    steps, seed : int
    coarsest : Discretizer, optional
        The initial subset of the edges of `finest`. By default only the outer ones.
    """
    if not isinstance(agent, PairedRollouts | TDAgent):
        raise InputError(
            "For an automatic grid, `agent` must be QLearning, Sarsa, ExpectedSarsa or "
            f"PairedRollouts; got {agent!r}."
        )
    if isinstance(plant, StatefulPlant) and isinstance(agent, PairedRollouts):
        raise InputError(
            "For an environment, `agent` must be QLearning, Sarsa or ExpectedSarsa; got "
            "PairedRollouts, which copies the plant's state."
        )
    rng = np.random.default_rng(seed)
    total_steps = 0

    def create_child(agent: Agent, grid: Discretizer, parent: Learner | None) -> Learner:
        return _create_warm_learner(plant, agent, grid, parent, int(rng.integers(2**32)))

    def train_child(
        agent: Agent, grid: Discretizer, parent: Learner | None, fraction: float
    ) -> Learner:
        nonlocal total_steps
        child = create_child(agent, grid, parent)
        total_steps += train_until(child, max(int(fraction * steps), 1))
        return child

    coarsest = coarsest or Discretizer([edges[[0, -1]] for edges in finest.edges], finest.names)
    # A rollout probe only measures: it never has enough samples to change an action.
    probe_agent = replace(agent, min_samples=2**40) if isinstance(agent, PairedRollouts) else agent
    best = parent = learner = train_child(probe_agent, coarsest, None, _PROBE_FRACTION / 8)
    best_cost, stalled_rounds = compute_cost(best), 0
    while (
        stalled_rounds < _MAX_STALLED_ROUNDS
        and learner.grid.size < _MAX_STATES
        and total_steps < _SEARCH_FRACTION * steps
    ):
        yield TrainingStage(best, total_steps)
        axes = [axis for axis, count in enumerate(finest.shape) if count > learner.grid.shape[axis]]
        if not axes:
            break
        probes = {}
        for axis in axes:
            probe_grid = _replace_edges(learner.grid, axis, finest.edges[axis])
            probe = train_child(probe_agent, probe_grid, parent, _PROBE_FRACTION / len(axes))
            probes[axis] = _AxisProbe.from_learner(probe, parent, axis)
        learner = train_child(agent, _split_grid(learner.grid, probes), parent, _TRAINING_FRACTION)
        # A small grid may not improve until it has several more edges.
        stalled_rounds += learner.grid.size > _SMALL_GRID_STATES
        if (cost := compute_cost(learner)) < best_cost:
            best, best_cost, stalled_rounds = learner, cost, 0
        # Training can degrade on a coarse grid. Its edges are kept, but its table is discarded.
        parent = learner if cost <= best_cost + _PARENT_TOLERANCE * abs(best_cost) else best

    def compute_grid_cost(grid: Discretizer) -> float:
        return compute_cost(create_child(agent, grid, best))

    grid = _prune_grid(best.grid, coarsest, compute_grid_cost, best_cost)
    if grid != best.grid:
        if probe_agent is agent:
            best = create_child(agent, grid, best)
        else:
            best = train_child(probe_agent, grid, best, _PROBE_FRACTION / 8)
        best_cost = compute_cost(best)
    learner = create_child(agent, grid, best)
    for remaining_stages in range(_FINAL_STAGE_COUNT, 0, -1):
        stage_steps = -((total_steps - steps) // remaining_stages)
        total_steps += train_until(learner, learner.steps + stage_steps)
        if learner.steps and (cost := compute_cost(learner)) <= best_cost:
            best, best_cost = _copy_learner(learner), cost
        yield TrainingStage(best, total_steps)


def copy_plant_for_evaluation(plant: Any) -> Plant:
    """Return a plant for evaluation, copying an environment to preserve its training episode."""
    is_stateful = isinstance(plant, StatefulPlant)
    return require_plant(copy.deepcopy(plant.environment) if is_stateful else plant)


def get_state_visits(learner: Learner) -> Ints:
    """Return each state's visit count in training."""
    return (
        learner.state_visits if isinstance(learner, RolloutLearner) else learner.visits.sum(axis=1)
    )


def train_until(learner: Learner, steps: int) -> int:
    """Train `learner` to a total of `steps`, and return the number of steps added."""
    start_step = learner.steps
    while learner.steps < steps:
        learner.run_chunk(steps, UNLIMITED)
    learner.sync_q_table()
    return int(learner.steps - start_step)


def _prune_grid(
    grid: Discretizer,
    coarsest: Discretizer,
    compute_cost: Callable[[Discretizer], float],
    best_cost: float,
) -> Discretizer:
    """Remove edges, least useful first, while the cost stays within tolerance of `best_cost`."""

    def remove_edge(grid: Discretizer, axis: int, edge: float) -> Discretizer:
        return _replace_edges(grid, axis, np.setdiff1d(grid.edges[axis], edge))

    splits = [
        (axis, edge)
        for axis, edges in enumerate(grid.edges)
        for edge in np.setdiff1d(edges, coarsest.edges[axis])
    ]
    max_cost = best_cost + _PRUNING_TOLERANCE * abs(best_cost)
    costs = {split: compute_cost(remove_edge(grid, *split)) for split in splits}
    splits.sort(key=lambda split: (costs[split] - best_cost) * grid.shape[split[0]])
    for split in splits:
        if costs[split] <= max_cost and (
            compute_cost(coarser := remove_edge(grid, *split)) <= max_cost
        ):
            grid = coarser
    return grid


def _copy_learner(learner: Learner) -> Learner:
    """Return a copy for reading only, whose arrays further training does not change."""
    duplicate = copy.copy(learner)
    for name, value in vars(learner).items():
        if isinstance(value, np.ndarray):
            setattr(duplicate, name, value.copy())
    return duplicate


def _replace_edges(grid: Discretizer, axis: int, edges: Floats) -> Discretizer:
    return Discretizer([*grid.edges[:axis], edges, *grid.edges[axis + 1 :]], grid.names)


def _find_parent_states(grid: Discretizer, parent: Learner) -> Ints:
    """Map each state to the one it was split from, or the most visited of those merged into it."""
    parent_states = np.reshape(Discretizer(parent.grid.edges).index(grid.centres()), grid.size)
    if grid.size < parent.grid.size:
        order = np.argsort(get_state_visits(parent), kind="stable")
        parent_states[Discretizer(grid.edges).index(parent.grid.centres(order))] = order
    return np.asarray(parent_states)


def _create_warm_learner(
    plant: Plant, agent: Agent, grid: Discretizer, parent: Learner | None, seed: int
) -> Learner:
    if parent is None:
        return agent.create_learner(plant, grid, seed)
    if isinstance(agent, PairedRollouts):
        initial = parent.get_greedy_actions()[_find_parent_states(grid, parent)]
        return replace(agent, initial=initial).create_learner(plant, grid, seed)
    learner = agent.create_learner(plant, grid, seed)
    parent_states = _find_parent_states(grid, parent)
    # One visit marks a value as valid, and keeps the learning rate high enough to correct it.
    learner.load_table(parent.q[parent_states], np.minimum(parent.visits[parent_states], 1))
    learner.sync_q_table()
    return learner


@dataclass(frozen=True)
class _AxisProbe:
    """Visit-weighted advantages and their variances, accumulated along one axis up to each edge.

    Both have shape (edges, buckets of the other axes, actions).
    """

    edges: Floats
    cumulative_gains: Floats
    cumulative_variances: Floats

    @classmethod
    def from_learner(cls, probe: Learner, parent: Learner, axis: int) -> _AxisProbe:
        grid = probe.grid
        if isinstance(probe, RolloutLearner):
            counts, sums, sums_of_squares = np.moveaxis(probe.advantage_sums, -1, 0)
            weights = probe.state_visits[:, np.newaxis] / np.maximum(counts, 1) / probe.episodes
            gains, variances = weights * sums, weights**2 * sums_of_squares
        else:
            parent_actions = parent.get_greedy_actions()[_find_parent_states(grid, parent)]
            q = np.where(np.isfinite(probe.q) & (probe.visits > 1), probe.q, np.nan)
            advantages = np.nan_to_num(q - q[np.arange(grid.size), parent_actions, np.newaxis])
            gains = advantages * probe.visits.sum(axis=1, keepdims=True) / probe.steps
            variances = np.zeros_like(gains)

        def accumulate_slices(values: Floats) -> Floats:
            transposed = np.moveaxis(values.reshape(*grid.shape, -1), axis, 0)
            slices = transposed.reshape(len(transposed), -1, values.shape[1])
            return np.concatenate([np.zeros_like(slices[:1]), slices.cumsum(axis=0)])

        return cls(grid.edges[axis], accumulate_slices(gains), accumulate_slices(variances))

    def find_best_split(self, edges: Floats) -> tuple[float, float]:
        """Return the largest gain from adding one edge to `edges`, and that edge."""
        existing = np.searchsorted(self.edges, edges)
        candidates = np.setdiff1d(np.arange(len(self.edges)), existing)
        if not len(candidates):
            return 0.0, 0.0
        insertion_indices = np.searchsorted(existing, candidates)
        low, high = existing[insertion_indices - 1], existing[insertion_indices]
        gains = (
            self._compute_gain(low, candidates)
            + self._compute_gain(candidates, high)
            - self._compute_gain(low, high)
        )
        return float(gains.max()), float(self.edges[candidates[gains.argmax()]])

    def _compute_gain(self, low: Ints, high: Ints) -> Floats:
        """Return the lower confidence bound on the gain of the best action between two edges."""
        variances = self.cumulative_variances[high] - self.cumulative_variances[low]
        gains = self.cumulative_gains[high] - self.cumulative_gains[low]
        lower_bounds = gains - _CONFIDENCE * np.sqrt(np.maximum(variances, 0))
        return np.asarray(lower_bounds.max(axis=2, initial=0).sum(axis=1))


def _split_grid(grid: Discretizer, probes: dict[int, _AxisProbe]) -> Discretizer:
    """Add the edges with the largest gain per added state, until the state count has doubled."""
    initial_size = grid.size
    while grid.size < _GROWTH_FACTOR * initial_size:
        splits = {axis: probe.find_best_split(grid.edges[axis]) for axis, probe in probes.items()}
        scores = {axis: gain * grid.shape[axis] for axis, (gain, _) in splits.items()}
        axis = max(scores, key=scores.__getitem__)
        if scores[axis] <= 0:
            break
        grid = _replace_edges(grid, axis, np.union1d(grid.edges[axis], splits[axis][1]))
    if grid.size > initial_size:
        return grid
    # No single edge has a gain, but two may. Bisect the widest bucket of the coarsest axis.
    axis = min(probes, key=grid.shape.__getitem__)
    existing = np.searchsorted(probes[axis].edges, grid.edges[axis])
    widest = int(np.diff(existing).argmax())
    midpoint = probes[axis].edges[(existing[widest] + existing[widest + 1]) // 2]
    return _replace_edges(grid, axis, np.union1d(grid.edges[axis], midpoint))
