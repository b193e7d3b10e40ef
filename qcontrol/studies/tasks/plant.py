"""A plant or Gymnasium environment as a task, and the evaluation of such a plant."""

import copy
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from plants.arrays import Floats, Ints
from plants.base import Outcomes, Plant
from plants.errors import InputError
from qcontrol.discretizer.grid import Discretizer
from qcontrol.learning.dynamic_programming.solver import solve
from qcontrol.learning.evaluation import DEFAULT_HORIZON, evaluate
from qcontrol.learning.learners.agents import QLearning, TDAgent
from qcontrol.learning.learners.base import Agent, Learner
from qcontrol.learning.learners.rollouts import PairedRollouts
from qcontrol.learning.refinement import copy_plant_for_evaluation
from qcontrol.learning.simulation.random_blocks import EVALUATION_STREAM
from qcontrol.learning.simulation.state import DisturbanceSupplier, reset_plant, step_plant
from qcontrol.learning.simulation.stateful_plant import StatefulPlant
from qcontrol.learning.simulation.validation import require_plant
from qcontrol.studies.tasks.axes import SweptAxis
from qcontrol.studies.tasks.base import BatchPolicy, Task

_MAX_DEFAULT_STATES = 1_000_000
_MIN_EVALUATION_STEPS = 20_000
_MAX_SOLVED_PAIRS = 100_000


class PlantTask(Task):
    """A plant or Gymnasium environment, or a function from an action count to one."""

    def __init__(
        self,
        source: Any,
        agent: Agent | None,
        ranges: Sequence[tuple[float, float]] | None,
        actions: int | None,
    ) -> None:
        self._source, self._agent, self._default_actions = source, agent or QLearning(), actions
        if not _is_agent(self._agent):
            raise InputError(
                f"`agent` must be an agent such as qcontrol.QLearning(); got {agent!r}."
            )
        if isinstance(self._agent, PairedRollouts):
            self._agent = replace(self._agent, workers=1)
        if isinstance(self._agent, TDAgent):
            self.agent_description = repr(self._agent)
        plant = self.get_plant(actions)
        self._swept_axes = _build_swept_axes(plant, ranges)
        is_compiled = not isinstance(plant, StatefulPlant)
        self.name, self.releases_gil = plant.name, is_compiled
        self.default_budgets = (
            (250_000, 1_000_000, 4_000_000) if is_compiled else (10_000, 30_000, 100_000)
        )
        self.default_episodes = count_evaluation_episodes(plant, 100 if is_compiled else 20)
        self.default_bins = self._select_default_bins()
        self.action_names = () if actions else plant.action_names

    def _select_default_bins(self) -> tuple[int, ...]:
        """Return bucket counts that give distinct tables of bounded size, up to the exact state."""
        is_finite = all(axis.is_integer for axis in self.swept_axes)
        max_bins = max(axis.limit_bins(_MAX_DEFAULT_STATES) for axis in self.swept_axes)
        candidates = {
            min(count, max_bins) for count in (*Task.default_bins, max_bins if is_finite else 1)
        }
        counts = tuple(
            count
            for count in sorted(candidates)
            if math.prod(self.limit_bins([count] * len(self.swept_axes))) <= _MAX_DEFAULT_STATES
        )
        return counts if len(counts) > 1 else (1, 2)

    @property
    def swept_axes(self) -> list[SweptAxis]:
        """Every observed axis."""
        return self._swept_axes

    def find_swept_indices(self, grid: Discretizer) -> list[int]:
        """Return the index of every axis."""
        return list(range(len(self.swept_axes)))

    def get_definition(self, resolutions: Sequence[int | None]) -> object:
        """Return the plant at each action resolution."""
        return [self.get_plant(actions) for actions in resolutions]

    def get_plant(self, actions: int | None) -> Plant:
        """Return the plant. If it was given as a function, call that with `actions`."""
        actions = actions or self._default_actions
        if actions is None:
            if callable(self._source):
                raise InputError(
                    "`actions` is required if `plant` is a function of the action count; got None. "
                    "Otherwise pass the plant itself, such as plants.MountainCar()."
                )
            return isolate_plant(self._source)
        if not callable(self._source):
            raise InputError(
                "`actions` requires `plant` to be a process, the inventory or, in Python, a "
                f"function from the action count to a plant; got {type(self._source).__name__}."
            )
        return require_plant(self._source(actions))

    def get_agent(self, plant: Plant) -> Agent:
        """Return the user's agent."""
        if isinstance(plant, StatefulPlant) and not isinstance(self._agent, TDAgent):
            raise InputError(
                "`agent` must be a QLearning, Sarsa or ExpectedSarsa, because an environment's "
                f"state cannot be copied; got {type(self._agent).__name__}."
            )
        return self._agent

    def compute_costs(
        self, plant: Plant, grid: Discretizer, policy: Ints, episodes: int, seed: int
    ) -> Floats:
        """Return the negative return of each episode."""
        max_steps = get_horizon(plant)
        return -evaluate(
            copy_plant_for_evaluation(plant),
            policy,
            grid=grid,
            episodes=episodes,
            seed=seed,
            max_steps=max_steps,
        ).returns

    def evaluate_learner(self, learner: Learner, episodes: int, seed: int) -> Floats:
        """Return the negative return of each episode. The Q-values decide under an action mask."""
        greedy_actions = learner.get_greedy_actions()
        return -evaluate(
            copy_plant_for_evaluation(learner.plant),
            learner.q,
            grid=learner.grid,
            actions=greedy_actions,
            episodes=episodes,
            seed=seed,
            max_steps=get_horizon(learner.plant),
        ).returns

    def evaluate_baselines(self, episodes: int, seed: int) -> dict[str, Floats]:
        """Return the costs of the optimal policy, if the plant is small and finite."""
        plant = self.get_plant(None)
        if self._default_actions:
            return {}
        returns = compute_optimal_returns(plant, episodes, seed, get_horizon(plant))
        return {} if returns is None else {"dynamic programming": -returns}

    def evaluate_network(
        self, plant: Plant, policy: BatchPolicy, episodes: int, seed: int
    ) -> Floats:
        """Simulate an arbitrary policy step by step, on the episodes that evaluate a table."""
        plant, horizon, axis_count = (
            copy_plant_for_evaluation(plant),
            get_horizon(plant),
            len(self.swept_axes),
        )
        supplier = DisturbanceSupplier(
            plant, self.build_grid([1] * axis_count), EVALUATION_STREAM, seed
        )
        costs = np.zeros(episodes)
        for episode in range(episodes):
            reset_plant(plant.step, supplier.load_blocks(episode * horizon, episode)[0], episode)
            for step in range(episode * horizon, (episode + 1) * horizon):
                simulation = supplier.load_blocks(step, episode)[0]
                requested_action = policy(simulation.state[np.newaxis, :axis_count])[0]
                action = _find_nearest_allowed_action(plant, simulation.state, requested_action)
                reward, done_flags, _, _ = step_plant(
                    plant.step, simulation, step, 0, action, False
                )
                costs[episode] -= reward
                if done_flags:
                    break
        return costs


def isolate_plant(source: Any) -> Plant:
    """Return a plant for one run. An environment is stateful, so it is copied."""
    return require_plant(source if isinstance(source, Plant) else copy.deepcopy(source))


def count_evaluation_episodes(plant: Plant, default_count: int) -> int:
    """Return 1 for a deterministic plant, and more than `default_count` for short episodes."""
    samplers = plant.start, plant.disturbance
    if all(isinstance(sampler, Outcomes) and len(sampler.values) == 1 for sampler in samplers):
        return 1
    if isinstance(plant, StatefulPlant):
        return default_count
    return max(default_count, _MIN_EVALUATION_STEPS // get_horizon(plant))


def compute_optimal_returns(
    plant: Plant, episodes: int, seed: int, max_steps: int | None = None
) -> Floats | None:
    """Return the optimal policy's return in each episode, or None unless the plant is small."""
    pair_count = math.prod(axis.high - axis.low + 1 for axis in plant.observed) * plant.action_count
    is_finite = all(axis.whole for axis in plant.observed) and not isinstance(plant, StatefulPlant)
    with suppress(InputError):  # the disturbances are not enumerable, or the state is partly hidden
        if is_finite and pair_count <= _MAX_SOLVED_PAIRS:
            solution = solve(plant)
            return evaluate(
                plant,
                solution.q,
                actions=solution.actions,
                episodes=episodes,
                seed=seed,
                max_steps=max_steps,
            ).returns
    return None


def get_horizon(plant: Plant) -> int:
    """Return the length of an evaluation episode, which must not depend on the grid."""
    limit = plant.time_limit if isinstance(plant, StatefulPlant) else plant.max_steps
    return limit or DEFAULT_HORIZON


def _is_agent(candidate: Agent) -> bool:
    try:
        return callable(candidate.create_learner) and not isinstance(candidate, type)
    except AttributeError:
        return False


def _build_swept_axes(
    plant: Plant, ranges: Sequence[tuple[float, float]] | None
) -> list[SweptAxis]:
    axes, names = list(plant.observed), [axis.name for axis in plant.observed]
    if ranges is not None:
        if np.array(ranges, dtype=object).shape != (len(axes), 2):
            raise InputError(
                f"`ranges` must have one (low, high) for each of {', '.join(names)}; "
                f"got {ranges!r}."
            )
        axes = [
            replace(axis, low=low, high=high)
            for axis, (low, high) in zip(axes, ranges, strict=True)
        ]
    try:
        Discretizer([[axis.low, axis.high + axis.whole] for axis in axes], names)
    except InputError as error:
        raise InputError(f"{error} Pass `ranges=[(low, high), ...]`.") from None
    return [SweptAxis.from_axis(axis) for axis in axes]


def _find_nearest_allowed_action(plant: Plant, state: Floats, requested_action: int) -> int:
    actions = sorted(range(plant.action_count), key=lambda action: abs(action - requested_action))
    return next(action for action in actions if plant.allowed(plant.parameters, state, action))
