"""Global optimization of fixed PID gains under a limit on the peak sensitivity Ms."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import optimize
from scipy.stats import qmc

from plants.arrays import Floats
from plants.blas import limit_blas_threads
from plants.errors import InputError
from qcontrol.discretizer.grid import Discretizer
from qcontrol.pid import law, rules
from qcontrol.pid.gain_table import NO_TABLE, GainTable
from qcontrol.pid.gains import Gains
from qcontrol.pid.stability import FrequencyResponse
from qcontrol.pid.tuning.scenario import Episodes, Scenario

type CostFunction = Callable[[Gains], float]

_POPULATION_SIZE = 32
_SCREENED_POINT_COUNT = 192
_INFEASIBLE_PENALTY = 1e3  # above the logarithm of any cost
_SCHEDULE_POINT_COUNT = 9
_SETPOINT_WEIGHT_STEP = 0.03


class PidStructure(NamedTuple):
    """The features of the PID that is tuned."""

    has_derivative: bool = True
    has_setpoint_weight: bool = True
    has_clamped_integral: bool = False


def optimize_fixed_pid(
    scenario: Scenario, ms: float, rng: np.random.Generator, structure: PidStructure
) -> Gains:
    """Return the gains of minimum training cost whose worst-case Ms is at most `ms`."""
    gains = _search_on_episodes(scenario, ms, rng, structure, effort=1.0)
    return _refine_setpoint_weight(scenario, rng, gains) if structure.has_setpoint_weight else gains


def optimize_clamped_pid(
    scenario: Scenario, ms: float, rng: np.random.Generator, structure: PidStructure
) -> Gains | None:
    """Optimize a PID with a clamped integral and no derivative filter or setpoint weight.

    Return None if no such PID meets the Ms limit.
    """
    clamped = PidStructure(
        structure.has_derivative, has_setpoint_weight=False, has_clamped_integral=True
    )
    try:
        return optimize_fixed_pid(replace(scenario, filter_time=0.0), ms, rng, clamped)
    except InputError:
        return None


def optimize_gain_schedule(
    scenario: Scenario,
    ms: float,
    rng: np.random.Generator,
    structure: PidStructure,
    fixed_gains: Gains,
) -> tuple[Gains, GainTable]:
    """Return a classical gain schedule: the optimal PID at each operating point.

    The gains are interpolated over the measurement, and one setpoint weight is optimized for all.
    """
    operating_points = np.linspace(*scenario.setpoints, _SCHEDULE_POINT_COUNT)
    radius = scenario.setpoint_span / 10
    local_gains = []
    for point in operating_points:
        local_scenario = replace(
            scenario,
            models=[scenario.process.linearized(point)],
            setpoints=(point - radius, point + radius),
        )
        gains = _search_on_episodes(local_scenario, ms, rng, structure, effort=0.25)
        local_gains.append([abs(gains.kp), abs(gains.ki), abs(gains.kd)])
    grid = Discretizer([[-1, 1]] * 3 + [np.linspace(*scenario.setpoints, 41)], law.AXIS_NAMES)
    base_gains = np.median(local_gains, axis=0)
    # The median of kd is 0 if only a few operating points have a derivative term.
    base_gains = np.where(base_gains > 0, base_gains, np.max(local_gains, axis=0))
    ratios = np.divide(local_gains, base_gains, out=np.ones_like(local_gains), where=base_gains > 0)
    measurements = grid.centres()[:, law.MEASUREMENT]
    scales = [
        np.exp(np.interp(measurements, operating_points, np.log(column + 1e-9)))
        for column in ratios.T
    ]
    table = GainTable(grid, np.column_stack(scales))
    kp, ki, kd = np.copysign(base_gains, fixed_gains.kp)
    gains = Gains(kp, ki, kd, 1.0, fixed_gains.filter_time)
    if not structure.has_setpoint_weight:
        return gains, table
    episodes = scenario.sample_episodes(rng, scenario.count_episodes(100_000, 8, 128))
    candidates = [replace(gains, setpoint_weight=weight) for weight in np.linspace(0, 1, 11)]
    gains = min(candidates, key=_build_cost_function(scenario, episodes, table))
    return _refine_setpoint_weight(scenario, rng, gains, table), table


def _build_cost_function(
    scenario: Scenario, episodes: Episodes, table: GainTable = NO_TABLE
) -> CostFunction:
    def compute_cost(gains: Gains) -> float:
        mean_cost = float(scenario.score_episodes(episodes, gains, table).cost.mean())
        if math.isinf(scenario.overshoot_limit):
            return mean_cost
        excess = scenario.measure_overshoot(gains, table) - scenario.overshoot_limit
        return mean_cost * (1 + 100 * max(excess, 0))

    return compute_cost


def _search_on_episodes(
    scenario: Scenario, ms: float, rng: np.random.Generator, structure: PidStructure, effort: float
) -> Gains:
    episodes = scenario.sample_episodes(rng, scenario.count_episodes(effort * 200_000, 8, 192))
    subset_size = scenario.count_episodes(effort * 30_000, 4, 32)
    subset = Episodes(episodes.initial_states[:subset_size], episodes.noise[:subset_size])
    simc_gains = [rules.simc(model, scenario.dt) for model in scenario.linearizations]
    return search_gains(
        scenario.frequency_response,
        ms,
        _build_cost_function(scenario, episodes),
        rng,
        surrogate_cost=_build_cost_function(scenario, subset),
        reference_gains=min(simc_gains, key=lambda gains: abs(gains.kp)),
        time_scale=scenario.dead_time,
        filter_time=scenario.filter_time,
        structure=structure,
    )


def _refine_setpoint_weight(
    scenario: Scenario, rng: np.random.Generator, gains: Gains, table: GainTable = NO_TABLE
) -> Gains:
    """Hill-climb the setpoint weight, which does not affect Ms, on a larger set of episodes.

    The few episodes of the search can miss a rare, costly event, such as a thermal runaway.
    """
    episodes = scenario.sample_episodes(rng, scenario.count_episodes(1_000_000, 8, 2048))
    compute_cost = functools.cache(_build_cost_function(scenario, episodes, table))
    offsets = np.array([0, -_SETPOINT_WEIGHT_STEP, _SETPOINT_WEIGHT_STEP])
    while True:
        weights = np.clip(gains.setpoint_weight + offsets, 0, 1).round(9)
        candidates = [replace(gains, setpoint_weight=weight) for weight in weights]
        if (best_gains := min(candidates, key=compute_cost)) == gains:
            return gains
        gains = best_gains


@limit_blas_threads()
def search_gains(
    response: FrequencyResponse,
    ms: float,
    cost: CostFunction,
    rng: np.random.Generator,
    *,
    surrogate_cost: CostFunction,
    reference_gains: Gains,
    time_scale: float,
    filter_time: float,
    structure: PidStructure,
) -> Gains:
    """Minimize `cost` over the stabilizing gains whose Ms is at most `ms`.

    A Sobol sample locates the feasible region, differential evolution on `surrogate_cost` selects
    a basin, and SLSQP on `cost` refines the result.
    """
    ms = min(ms, 1e3)  # without a limit, the loop must still be stable
    reference_kp = math.copysign(
        max(abs(reference_gains.kp), abs(reference_gains.ki) * time_scale / 2), reference_gains.kp
    )
    # A point is (log kp, log ki, derivative time, setpoint weight), relative to the reference
    # gains. The derivative time has an asinh scale, linear near zero, so that PI is no plateau.
    lower_bounds = np.array([math.log(1e-4), math.log(1e-5), 0, 0])
    upper_bounds = np.array([math.log(300), math.log(3000), 6, 1])

    def decode_rows(points: Floats) -> Floats:
        kp = reference_kp * np.exp(points[..., 0])
        has_derivative = structure.has_derivative & (points[..., 2] > 1e-6)
        kd = kp * time_scale * 0.2 * np.sinh(points[..., 2]) * has_derivative
        return np.array([kp, reference_gains.ki * np.exp(points[..., 1]), kd + 0.0]).T

    def decode_gains(point: Floats) -> Gains:
        kp, ki, kd = decode_rows(point).tolist()
        weight = min(max(point[3], 0), 1) if structure.has_setpoint_weight else 1.0
        return Gains(kp, ki, kd, weight, filter_time, structure.has_clamped_integral)

    def compute_ms(point: Floats) -> float:
        return float(response.compute_ms(decode_rows(point))[0])

    def compute_global_objective(point: Floats) -> float:
        if (peak := compute_ms(point)) > ms:
            return _INFEASIBLE_PENALTY + 1 - 1 / peak
        return math.log(surrogate_cost(decode_gains(point)))

    points = qmc.scale(qmc.Sobol(4, rng=rng).random(8192), lower_bounds, upper_bounds)
    peaks = response.compute_ms(decode_rows(points))
    feasible = np.flatnonzero(peaks <= ms)
    # Nearly all feasible gains are sluggish, so screen those with the most integral action.
    screened = np.union1d(
        feasible[np.argsort(-points[feasible, :2].sum(axis=1))[: _SCREENED_POINT_COUNT // 2]],
        feasible[np.argsort(-points[feasible, 1])[: _SCREENED_POINT_COUNT // 2]],
    )
    ranked = sorted(screened, key=lambda index: compute_global_objective(points[index]))
    infeasible = np.setdiff1d(np.arange(len(points)), feasible)
    infeasible = infeasible[np.argsort(peaks[infeasible], kind="stable")]
    is_population_feasible = len(feasible) >= _POPULATION_SIZE
    solution = optimize.differential_evolution(
        compute_global_objective,
        optimize.Bounds(lower_bounds, upper_bounds),
        init=points[np.concatenate([ranked, infeasible]).astype(int)[:_POPULATION_SIZE]],
        maxiter=30 if is_population_feasible else 150,
        tol=0,
        atol=2e-3 if is_population_feasible else 0,
        polish=False,
        rng=rng,
    )
    if solution.fun >= _INFEASIBLE_PENALTY:
        min_ms = compute_ms(solution.x)
        raise InputError(
            f"No PID meets `ms={ms:g}` on this process: "
            + (
                f"the lowest Ms found is {min_ms:.3f}. Raise `ms` above that."
                if math.isfinite(min_ms)
                else "no stabilizing gains were found. Check the model, or reduce `dt`."
            )
        )

    # SLSQP can end at an infeasible point, so the best feasible evaluation is returned.
    feasible_evaluations = [(math.inf, solution.x)]

    def compute_local_objective(point: Floats) -> float:
        value = math.log(cost(decode_gains(point)))
        if compute_ms(point) <= ms:
            feasible_evaluations.append((value, point.copy()))
        return value

    optimize.minimize(
        compute_local_objective,
        solution.x,
        method="SLSQP",
        bounds=optimize.Bounds(lower_bounds, upper_bounds),
        constraints=optimize.NonlinearConstraint(
            lambda point: [1 / compute_ms(point)], 1.0002 / ms, np.inf
        ),
        options={"maxiter": 20, "eps": 2e-3, "ftol": 1e-5},
    )
    return decode_gains(min(feasible_evaluations, key=lambda evaluation: evaluation[0])[1])
