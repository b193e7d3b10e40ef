"""The gain table of `tune`, as a task."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from plants.arrays import Floats, Ints
from plants.base import Plant
from plants.processes.linear import LinearProcess
from qcontrol.discretizer.grid import Discretizer
from qcontrol.learning.learners.base import Agent
from qcontrol.memory import require_memory
from qcontrol.pid import law
from qcontrol.pid.gains import Gains
from qcontrol.pid.tuning import sources
from qcontrol.pid.tuning.fixed_search import (
    PidStructure,
    optimize_fixed_pid,
    optimize_gain_schedule,
)
from qcontrol.pid.tuning.gain_learning import create_rollout_agent
from qcontrol.pid.tuning.gain_task import SCALE_BOUNDS, SCALE_STEP, GainTask
from qcontrol.pid.tuning.options import DEFAULT_MS
from qcontrol.pid.tuning.scenario import Episodes, Scenario
from qcontrol.pid.tuning.scenario_design import design_scenario
from qcontrol.studies.tasks.axes import SweptAxis
from qcontrol.studies.tasks.base import Task

_FIXED_PID_SEED, _TRAINING_SEED, _SCHEDULE_SEED, _EVALUATION_SEED = range(4)
_STEADY_OUTPUT_CHANGE = 0.04  # as a fraction of the input span
_STATISTICS_BYTES_PER_STATE = 4000  # over all lanes


class PidTask(Task):
    """Multipliers on the best fixed PID, by error, error rate and a third axis.

    The third axis is the filtered output change for a linear process, and otherwise the
    measurement. The action resolution is the number of multipliers on kp; those on ki and kd have
    the same ratio.
    """

    default_bins = (1, 3, 5, 9, 15)
    default_budgets = (4_000_000, 16_000_000, 64_000_000)
    default_spacing = "log"
    default_episodes = 400
    cost_description = "error plus control movement in an episode"
    action_label = "log2 of the multiplier on kp"
    notes = ("The stress test of the tune command was not applied to these tables.",)
    network_actions = 4

    def __init__(self, model: Any) -> None:
        self._source = sources.build_model_source(model, None, {})
        self.name = self._source.models[0].name
        self._is_linear = isinstance(self._source.models[0], LinearProcess)
        self._plant_cache: dict[int | None, GainTask] = {}
        self._episode_cache: dict[tuple[int, int], Episodes] = {}

    @functools.cached_property
    def scenario(self) -> Scenario:
        """The tuning scenario."""
        return design_scenario(self._source.models, self._source.conditions)

    @functools.cached_property
    def gains(self) -> Gains:
        """The best fixed PID."""
        return optimize_fixed_pid(
            self.scenario, DEFAULT_MS, np.random.default_rng(_FIXED_PID_SEED), PidStructure()
        )

    @property
    def axis_names(self) -> list[str]:
        """The names of the swept axes, without the slow search for the fixed gains."""
        return [
            *law.AXIS_NAMES[:2],
            law.AXIS_NAMES[law.FILTERED_OUTPUT_CHANGE if self._is_linear else law.MEASUREMENT],
        ]

    def limit_bins(self, bins: Sequence[int]) -> list[int]:
        """Return `bins` unchanged, as no axis is an integer."""
        return list(bins)

    @functools.cached_property
    def swept_axes(self) -> list[SweptAxis]:
        """The swept axes, with the ranges that `tune` uses."""
        plant, scenario = self.get_plant(None), self.scenario
        radii = plant.grid.edges[law.ERROR][-2], plant.max_rate, scenario.input_span
        resolutions = (
            plant.steady_error_band,
            plant.steady_rate_band,
            _STEADY_OUTPUT_CHANGE * scenario.input_span,
        )
        axes = [
            SweptAxis(name, -radius, radius, 0, resolution)
            for name, radius, resolution in zip(self.axis_names, radii, resolutions, strict=True)
        ]
        if not self._is_linear:  # the measurement has no natural zero, so its buckets are uniform
            low, high = scenario.setpoints
            axes[2] = SweptAxis(axes[2].name, low, high, (low + high) / 2, 0)
        return axes

    def complete_grid(self, edges: Sequence[Floats]) -> Discretizer:
        """Return the full grid, with one bucket on an axis that is not swept."""
        unswept = [] if self._is_linear else [self.scenario.input_span * np.array([-1.0, 1.0])]
        return Discretizer([*edges[:2], *unswept, edges[2]], law.AXIS_NAMES[: 3 + len(unswept)])

    def get_definition(self, resolutions: Sequence[int | None]) -> object:
        """Return the process."""
        return self._source.models[0]

    def get_plant(self, actions: int | None) -> GainTask:
        """Return the closed loop as a plant whose actions are gain multipliers."""
        if actions not in self._plant_cache:
            rng, ratio = np.random.default_rng(_TRAINING_SEED), _compute_multiplier_ratio(actions)
            self._plant_cache[actions] = GainTask(self.scenario, self.gains, rng, scale_step=ratio)
        return self._plant_cache[actions]

    def get_agent(self, plant: Plant) -> Agent:
        """Return the agent of `tune`."""
        assert isinstance(plant, GainTask)
        return create_rollout_agent(plant, None, workers=1)

    def estimate_table_bytes(self, bins: Sequence[int], actions: int | None) -> int:
        """Return the size of a table in which all three gains have multipliers."""
        ratio = _compute_multiplier_ratio(actions)
        counts = (round(math.log(high / low, ratio)) + 1 for low, high in SCALE_BOUNDS)
        return (math.prod(bins) + 20) * (16 * math.prod(counts) + _STATISTICS_BYTES_PER_STATE)

    def compute_costs(
        self, plant: Plant, grid: Discretizer, policy: Ints, episodes: int, seed: int
    ) -> Floats:
        """Return the cost of each held-out episode."""
        assert isinstance(plant, GainTask)
        neutral_table = plant.build_table(np.full(plant.grid.size, plant.identity_action))
        table = replace(neutral_table, grid=grid, scales=plant.scales[policy])
        return self.scenario.score_episodes(
            self._get_test_episodes(episodes, seed), self.gains, table
        ).cost

    def evaluate_baselines(self, episodes: int, seed: int) -> dict[str, Floats]:
        """Return the costs of the best fixed PID and, if nonlinear, of a gain schedule."""
        scenario, test_episodes = self.scenario, self._get_test_episodes(episodes, seed)
        costs = {"best fixed PID": scenario.score_episodes(test_episodes, self.gains).cost}
        if not self._is_linear:
            rng = np.random.default_rng(_SCHEDULE_SEED)
            schedule = optimize_gain_schedule(scenario, DEFAULT_MS, rng, PidStructure(), self.gains)
            costs["gain schedule"] = scenario.score_episodes(test_episodes, *schedule).cost
        return costs

    def get_action_quantities(self, plant: Plant) -> Floats:
        """Return log2 of each action's multiplier on kp."""
        assert isinstance(plant, GainTask)
        return np.asarray(np.log2(plant.scales[:, 0]))

    def _get_test_episodes(self, episodes: int, seed: int) -> Episodes:
        if (episodes, seed) not in self._episode_cache:
            byte_count = 8 * episodes * (self.scenario.step_count + 200)
            require_memory(byte_count, f"`episodes={episodes}`", "Reduce `episodes`.")
            rng = np.random.default_rng([_EVALUATION_SEED, seed, 1])
            self._episode_cache[episodes, seed] = self.scenario.sample_episodes(rng, episodes)
        return self._episode_cache[episodes, seed]


def _compute_multiplier_ratio(actions: int | None) -> float:
    """Return the ratio of adjacent multipliers for which kp has `actions` of them."""
    low, high = SCALE_BOUNDS[0]
    return SCALE_STEP if actions is None else float((high / low) ** (1 / (actions - 1)))
