"""Paired comparison of controllers on held-out episodes, and selection of one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from plants.arrays import Floats
from qcontrol.intervals import compute_ratio_half_width
from qcontrol.pid.controller import Controller
from qcontrol.pid.gain_table import NO_TABLE
from qcontrol.pid.tuning.scenario import OVERSHOOT_TOLERANCE, Scenario
from qcontrol.pid.tuning.stability_check import (
    GainSet,
    StabilityTestResult,
    analyze_gain_sets,
    run_stability_tests,
    sample_limit_cycle_states,
)

MAX_STRESS_RATIO = 1.25
_MIN_RELATIVE_SAVING = 0.005
_MAX_EXTRA_CYCLE_FRACTION = 0.01  # of the runs, beyond the fixed PID's limit cycles


class Estimate(NamedTuple):
    """A value and its 95% confidence interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Performance:
    """The metrics of one controller. Ratios are relative to the fixed PID on the same episodes.

    Attributes
    ----------
    cost, cost_ratio : Estimate
    iae, movement : float
        Means per episode.
    overshoot : float
        The maximum over the standard steps on the nominal model, as a fraction of the step size.
    stress_ratios : dict
        The cost ratio in each corner of the stress test.
    """

    cost: Estimate
    cost_ratio: Estimate
    iae: float
    movement: float
    overshoot: float
    stress_ratios: dict[str, float]

    @property
    def worst_stress_ratio(self) -> float:
        """The largest cost ratio in the stress test."""
        return max(self.stress_ratios.values())


@dataclass(frozen=True)
class ControllerSelection:
    """The comparison, the stability tests and the recommendation.

    Attributes
    ----------
    performance : dict
        By controller: "simc", "fixed", "adaptive" and, for a nonlinear process, "scheduled".
    episode_count : int
    stability_tests : dict
        For "fixed" and "adaptive".
    gain_sets : list of GainSet
    recommended : {"fixed", "adaptive"}
    reason : str
    """

    performance: dict[str, Performance]
    episode_count: int
    stability_tests: dict[str, StabilityTestResult]
    gain_sets: list[GainSet]
    recommended: Literal["fixed", "adaptive"]
    reason: str


def select_controller(
    scenario: Scenario, controllers: Mapping[str, Controller], rng: np.random.Generator
) -> ControllerSelection:
    """Compare the controllers, test their stability, and recommend "fixed" or "adaptive"."""
    episode_count = scenario.count_episodes(1_000_000, 24, 1000)
    performance = _compare_controllers(scenario, controllers, rng, episode_count)
    gains, table = controllers["fixed"].gains, controllers["adaptive"].table or NO_TABLE
    states, seed = sample_limit_cycle_states(scenario, rng), int(rng.integers(2**32))
    tests = {
        "fixed": run_stability_tests(scenario, states, seed, gains),
        "adaptive": run_stability_tests(scenario, states, seed, gains, table),
    }
    episodes = scenario.sample_episodes(rng, scenario.count_episodes(200_000, 4, 200))
    gain_sets = [] if table.stepwise else analyze_gain_sets(scenario, episodes, gains, table)
    adaptive = performance["adaptive"]
    rejection_reason = get_rejection_reason(adaptive, tests, scenario.overshoot_limit)
    reason = rejection_reason or (
        f"{_describe_cost_ratio(adaptive.cost_ratio)}, and at worst "
        f"{adaptive.worst_stress_ratio:.2f} times as much under stress."
    )
    if "scheduled" in performance:
        ratio = adaptive.cost.value / performance["scheduled"].cost.value
        reason += f" It costs {ratio:.2f} times as much as a classical gain schedule" + (
            ", which is therefore better: see scheduled.json." if ratio > 1 else "."
        )
    recommended: Literal["fixed", "adaptive"] = "fixed" if rejection_reason else "adaptive"
    return ControllerSelection(performance, episode_count, tests, gain_sets, recommended, reason)


def get_rejection_reason(
    adaptive: Performance,
    stability_tests: Mapping[str, StabilityTestResult],
    overshoot_limit: float,
) -> str:
    """Return why the learned table is rejected, or an empty string if it is accepted."""
    comparison = _describe_cost_ratio(adaptive.cost_ratio)
    if adaptive.cost_ratio.low > 1:
        return f"Learning increased the cost. {comparison}."
    if not adaptive.cost_ratio.high < 1:
        return f"The cost difference is not statistically significant. {comparison}."
    if adaptive.cost_ratio.value > 1 - _MIN_RELATIVE_SAVING:
        return f"The saving is below the minimum of {_MIN_RELATIVE_SAVING:.1%}. {comparison}."
    if not adaptive.worst_stress_ratio <= MAX_STRESS_RATIO:
        corner = max(adaptive.stress_ratios, key=lambda name: adaptive.stress_ratios[name])
        return (
            f"{comparison}, but {adaptive.worst_stress_ratio:.2f} times as much under "
            f"stress ({corner}), where the limit is {MAX_STRESS_RATIO}."
        )
    test = stability_tests["adaptive"]
    if (
        test.limit_cycle_count - stability_tests["fixed"].limit_cycle_count
        > _MAX_EXTRA_CYCLE_FRACTION * test.run_count
    ):
        return (
            f"{comparison}, but it has a limit cycle in {test.limit_cycle_count} of "
            f"{test.run_count} long runs."
        )
    if adaptive.overshoot > overshoot_limit + OVERSHOOT_TOLERANCE:
        return f"{comparison}, but its overshoot of {adaptive.overshoot:.1%} exceeds the limit."
    return ""


def _compare_controllers(
    scenario: Scenario,
    controllers: Mapping[str, Controller],
    rng: np.random.Generator,
    episode_count: int,
) -> dict[str, Performance]:
    """Evaluate controllers with common random numbers, relative to the one named "fixed"."""
    scenario = replace(scenario, overshoot_limit=math.inf)  # the penalty applies only in training
    laws = {
        name: (controller.gains, controller.table or NO_TABLE)
        for name, controller in controllers.items()
    }
    episodes = scenario.sample_episodes(rng, episode_count)
    scores = {name: scenario.score_episodes(episodes, *law) for name, law in laws.items()}
    stress_ratios: dict[str, dict[str, float]] = {name: {} for name in laws}
    for corner in scenario.stress_corners:
        episodes = scenario.sample_episodes(rng, episode_count, corner)
        costs = {
            name: scenario.score_episodes(episodes, *law).cost.mean() for name, law in laws.items()
        }
        for name, cost in costs.items():
            stress_ratios[name][corner.name] = float(cost / costs["fixed"])
    return {
        name: Performance(
            _estimate_ratio(score.cost, np.ones(episode_count)),
            _estimate_ratio(score.cost, scores["fixed"].cost),
            float(score.iae.mean()),
            float(score.movement.mean()),
            scenario.measure_overshoot(*laws[name]),
            stress_ratios[name],
        )
        for name, score in scores.items()
    }


def _estimate_ratio(costs: Floats, baseline_costs: Floats) -> Estimate:
    ratio = float(costs.mean() / baseline_costs.mean())
    half_width = compute_ratio_half_width(ratio, costs, baseline_costs)
    return Estimate(ratio, ratio - half_width, ratio + half_width)


def _describe_cost_ratio(ratio: Estimate) -> str:
    direction = "less" if ratio.value <= 1 else "more"
    return (
        f"The learned table costs {abs(1 - ratio.value):.1%} {direction} than the best fixed PID "
        f"on held-out episodes (95% interval of the ratio: {ratio.low:.3f} to {ratio.high:.3f})"
    )
