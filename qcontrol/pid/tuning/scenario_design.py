"""The rules that derive a tuning scenario from a process. They are the same for every process."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from plants.errors import InputError, require_number
from plants.processes.base import OperatingConditions, Process, Range, require_range
from plants.processes.linear import LinearProcess
from qcontrol.pid import rules
from qcontrol.pid.controller import UNLIMITED
from qcontrol.pid.gains import Gains
from qcontrol.pid.simulation import closed_loop
from qcontrol.pid.simulation.closed_loop import Nonidealities
from qcontrol.pid.stability import FrequencyResponse
from qcontrol.pid.tuning.options import DEFAULT_MOVEMENT_WEIGHT
from qcontrol.pid.tuning.scenario import MAX_LOAD_FRACTION, Scenario, linearize_over_range

MAX_EPISODE_SAMPLES = 200_000
# Both are fractions of the effective dead time.
_FILTER_TIME_FRACTION = 0.1
_SAMPLE_TIME_FRACTION = 1 / 8
_DEFAULT_NOISE_FRACTION = 1 / 300  # of the setpoint span
_MAX_SIMC_MS = 2.1  # the published SIMC examples reach 2.0


def design_scenario(
    models: Sequence[Process],
    conditions: OperatingConditions,
    *,
    movement_weight: float = DEFAULT_MOVEMENT_WEIGHT,
    filter_time: float | None = None,
    overshoot: float | None = None,
    hardware: Nonidealities | None = None,
) -> Scenario:
    """Derive defaults for the unspecified conditions, and reject infeasible ones.

    Parameters
    ----------
    models : sequence of Process
        The nominal process, then any other models on which the Ms limit must hold.
    conditions : OperatingConditions
    movement_weight : float
        In effective dead times, on signals normalized by their spans.
    filter_time : float, optional
        The time constant of the derivative filter.
    overshoot : float, optional
        The overshoot limit, in percent of the step size.
    hardware : Nonidealities, optional
    """
    process = models[0]
    limits = require_range("limits", conditions.limits) if conditions.limits else UNLIMITED
    setpoints = require_range(
        "setpoints", conditions.setpoints or _select_default_setpoints(process, limits)
    )
    linearizations = linearize_over_range(process, setpoints)
    _require_reachable_setpoints(process, linearizations, limits, setpoints)
    setpoint_span = setpoints[1] - setpoints[0]
    dt = select_sample_time(process, limits, setpoints) if conditions.dt is None else conditions.dt
    for model in models:
        model.check_sample_time(dt)
    reduced_models = [rules.half_rule(model, dt) for model in linearizations]
    dead_time = float(np.median([model.dead_time for model in reduced_models]))
    input_span = limits[1] - limits[0]
    if math.isinf(input_span):
        # 2.5 times the input that covers the setpoint range at steady state, or in 25 dead times.
        min_gain = min(
            abs(model.slope) * min(model.lag, 25 * dead_time) for model in reduced_models
        )
        input_span = 2.5 * setpoint_span / min_gain
    default_noise = _DEFAULT_NOISE_FRACTION * setpoint_span
    noise = default_noise if conditions.noise is None else conditions.noise
    filter_time = _FILTER_TIME_FRACTION * dead_time if filter_time is None else filter_time
    movement_weight = require_number("movement_weight", movement_weight, at_least=0)
    scenario = Scenario(
        models,
        dt,
        limits,
        setpoints,
        input_span,
        require_number("noise", noise, at_least=0),
        dead_time,
        require_number("filter_time", filter_time, at_least=0),
        movement_weight * dead_time * setpoint_span / input_span,
        step_count=0,
        hardware=hardware or Nonidealities(),
    )
    duration = conditions.duration
    step_count = round(duration / dt) if duration else _estimate_episode_length(scenario)
    if step_count > MAX_EPISODE_SAMPLES and dt < (
        default_dt := select_sample_time(process, limits, setpoints)
    ):
        raise InputError(
            f"`dt` must be long enough for an episode of at most {MAX_EPISODE_SAMPLES:,} samples; "
            f"got {dt:g}. `dt={default_dt:g}` suits this process."
        )
    if overshoot is not None:
        overshoot_limit = require_number("overshoot", overshoot, at_least=0) / 100
        scenario = replace(scenario, overshoot_limit=overshoot_limit)
    return replace(scenario, step_count=min(max(step_count, 2), MAX_EPISODE_SAMPLES))


def select_sample_time(process: Process, limits: Range, setpoints: Range) -> float:
    """Return an eighth of the effective dead time, rounded down to 1, 2 or 5 times a power of ten.

    It is at least 1/2000 of the slowest time constant, and 1/50 of it if there is no dead time.
    """
    linearizations = linearize_over_range(process, setpoints)
    if not (process.dead_time or len(linearizations[0].a) or linearizations[0].period):
        raise InputError("`delay` or `dt` is required for a static gain, which has no time scale.")
    reduced_models = [rules.half_rule(model) for model in linearizations]
    dead_time = min(model.dead_time for model in reduced_models)
    time_scale = max(model.lag for model in reduced_models)
    if math.isinf(time_scale):
        span_ratio = (limits[1] - limits[0]) / (setpoints[1] - setpoints[0])
        span_ratio = span_ratio if math.isfinite(span_ratio) else 1
        time_scale = 1 / abs(reduced_models[0].slope) / span_ratio
    if period := linearizations[0].period:
        return period * max(1, math.floor(_SAMPLE_TIME_FRACTION * dead_time / period))
    if dead_time > time_scale / 5000:
        unrounded_dt = max(_SAMPLE_TIME_FRACTION * dead_time, time_scale / 2000)
    else:
        unrounded_dt = time_scale / 50
    exponent = math.floor(math.log10(unrounded_dt * 1.001))
    candidates = (float(f"{mantissa}e{exponent}") for mantissa in "125")
    return max(dt for dt in candidates if dt <= unrounded_dt * 1.001)


def tune_simc_baseline(scenario: Scenario) -> Gains:
    """Return the SIMC PI with the largest ki that is robust at every operating point.

    If no operating point gives one, as on a resonant process, the rule is detuned until one does.
    """
    response = FrequencyResponse(scenario.linearizations, scenario.dt, 0.0)
    reduced_models = [rules.half_rule(model, scenario.dt) for model in scenario.linearizations]
    trials: list[tuple[float, Gains]] = []
    for speed in 0.7 ** np.arange(25):
        candidates = [rules.compute_simc_gains(model, speed) for model in reduced_models]
        peaks = response.compute_ms(np.array([[gains.kp, gains.ki, 0] for gains in candidates]))
        trials += zip(peaks, candidates, strict=True)
        if robust_gains := [gains for peak, gains in trials if peak <= _MAX_SIMC_MS]:
            return max(robust_gains, key=lambda gains: abs(gains.ki))
    return min(trials, key=lambda trial: trial[0])[1]


def _estimate_episode_length(scenario: Scenario) -> int:
    """Return twice the settling time of SIMC in samples, with a 25% margin."""
    low, high = scenario.setpoints
    middle, load = (low + high) / 2, MAX_LOAD_FRACTION * scenario.input_span / 2
    gains = tune_simc_baseline(scenario)
    min_length = math.ceil(10 * scenario.dead_time / scenario.dt)
    response = FrequencyResponse(scenario.linearizations, scenario.dt, 0.0)
    if not response.compute_robustness(gains).stable:
        return 12 * min_length  # no PI stabilizes this process, so it has no settling time
    length = 4 * min_length
    while True:
        trial = replace(
            scenario, step_count=length, hardware=Nonidealities(scenario.hardware.rate_limit)
        )
        states = trial.build_initial_states(
            [low, high, middle, middle], [high, low, middle, middle]
        )
        states[2:, closed_loop.LOAD], states[:, closed_loop.LOAD_ONSET] = (load, -load), 0
        errors = np.abs(trial.simulate_outputs(states, gains) - states[:, [closed_loop.TARGET]])
        bands = 0.02 * errors.max(axis=1)
        tail_errors = errors[:, length // 2 :]
        is_settled = tail_errors.max(axis=1) < bands
        # A saturated or diverged response carries no information about the settling time.
        is_stalled = ~(np.ptp(tail_errors, axis=1) > bands / 20)
        max_length = min(1000 * min_length, 2 * MAX_EPISODE_SAMPLES)
        if (is_settled | is_stalled).all() or length > max_length:
            is_outside_band = (errors > bands[:, np.newaxis])[is_settled].any(axis=0)
            settling_samples = (
                np.flatnonzero(is_outside_band).max(initial=0) if is_settled.any() else length // 8
            )
            return 2 * max(math.ceil(1.25 * settling_samples), min_length)
        length *= 4


def _select_default_setpoints(process: Process, limits: Range) -> Range:
    """Return the middle 60% of the reachable steady-state outputs, or a unit range."""
    if not isinstance(process, LinearProcess):
        raise InputError("`setpoints=(LO, HI)` is required for a nonlinear process.")
    origin = process.rest_output
    inverse_gain = np.diff(process.compute_steady_state(np.array([origin, origin + 1]))[1]).item()
    if limits == UNLIMITED or process.integrator_count:
        return origin, origin + 1
    inputs = limits[0] + np.array([0.2, 0.8]) * (limits[1] - limits[0])
    low, high = sorted(origin + (inputs - process.rest_input) / inverse_gain)
    return float(low), float(high)


def _require_reachable_setpoints(
    process: Process, linearizations: Sequence[LinearProcess], limits: Range, setpoints: Range
) -> None:
    outputs = np.linspace(*setpoints, 13)
    inputs = process.compute_steady_state(outputs)[1]
    violations = np.maximum(limits[0] - inputs, inputs - limits[1])
    worst_index = int(violations.argmax())
    if violations[worst_index] > 1e-9 * np.abs(inputs).max():
        raise InputError(
            f"`limits=({limits[0]:g}, {limits[1]:g})` cannot reach the setpoint "
            f"{outputs[worst_index]:g}, which requires a controller output of "
            f"{inputs[worst_index]:.4g}. Widen `limits` or narrow `setpoints`."
        )
    if linearizations[0].integrator_count and violations[worst_index] >= 0:
        raise InputError(
            f"`limits` must lie on both sides of {inputs[0]:.4g}, the steady-state input of this "
            f"integrating process; got {limits[0]:g} to {limits[1]:g}, which can move it in only "
            "one direction."
        )
    if len({math.copysign(1, rules.half_rule(model).slope) for model in linearizations}) > 1:
        raise InputError(
            "`setpoints` must be a range in which the process gain does not change sign; "
            f"got {setpoints[0]:g} to {setpoints[1]:g}. Narrow it."
        )
