"""A Hammerstein-type model whose gain and lags vary with the operating point.

With the input u and the output x each normalized to [-1, 1] over the log::

    q' = (f(u) - q) / fast_lag(q)
    x' = (gain q + offset - g(x)) / slow_lag(x)
    measurement = x, clipped to the sensor's range

f and g are increasing static nonlinearities: f is a valve characteristic, and g a tank's outflow or
a titration curve. Outside the logged range they are extrapolated linearly, with constant lags.
"""

import functools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import optimize

from plants.arrays import Floats
from plants.jit import kernel
from plants.processes.nonlinear import NonlinearProcess
from qcontrol.identification.models import FittedModel
from qcontrol.identification.responses import find_hold_interval
from qcontrol.readers.process_log.identification_data import IdentificationData

# Indices into the parameter vector `theta`. The first FITTED_COUNT are found by least squares.
# A LINEAR or QUADRATIC entry is a polynomial coefficient of the logarithm of a slope or a lag.
(
    GAIN,
    OFFSET,
    LOG_FAST_LAG,
    LOG_SLOW_LAG,
    DEAD_TIME,
    INITIAL_ACTUATOR,
    INITIAL_STATE,
    INPUT_LINEAR,
    INPUT_QUADRATIC,
    OUTPUT_LINEAR,
    OUTPUT_QUADRATIC,
    FAST_LAG_LINEAR,
    SLOW_LAG_LINEAR,
    SLOW_LAG_QUADRATIC,
    SENSOR_MIN,
    SENSOR_MAX,
    INPUT_CENTER,
    INPUT_SCALE,
    OUTPUT_CENTER,
    OUTPUT_SCALE,
    PARAMETER_COUNT,
) = range(21)
FITTED_COUNT = SENSOR_MIN

_SATURATED_SLOPE = 1e-3  # nonzero, so that every output has a unique equilibrium
_MAX_SUBSTEPS = 32
_MAX_STATE_CHANGE = 0.1  # of the normalized output in one integration step


@kernel
def _evaluate_static_nonlinearity(value: float, linear: float, quadratic: float) -> float:
    """Integrate ``exp(linear v + quadratic v^2)`` from 0, by two-point Gauss quadrature."""
    if linear == 0 and quadratic == 0:
        return value
    clipped = min(max(value, -1.0), 1.0)
    inner, outer = 0.21132486540518713 * clipped, 0.7886751345948129 * clipped
    total = clipped * (
        math.exp((linear + quadratic * inner) * inner)
        + math.exp((linear + quadratic * outer) * outer)
    )
    if value == clipped:
        return total / 2
    return total / 2 + (value - clipped) * math.exp((linear + quadratic * clipped) * clipped)


@kernel
def _compute_inverse_lags(actuator: float, state: float, theta: Floats) -> tuple[float, float]:
    actuator, state = min(max(actuator, -1.0), 1.0), min(max(state, -1.0), 1.0)
    slow_variation = (theta[SLOW_LAG_LINEAR] + theta[SLOW_LAG_QUADRATIC] * state) * state
    return (
        math.exp(-theta[LOG_FAST_LAG] - theta[FAST_LAG_LINEAR] * actuator),
        math.exp(-theta[LOG_SLOW_LAG] - slow_variation),
    )


@kernel
def _apply_input_nonlinearity(input: float, theta: Floats) -> float:
    normalized = (input - theta[INPUT_CENTER]) / theta[INPUT_SCALE]
    return _evaluate_static_nonlinearity(normalized, theta[INPUT_LINEAR], theta[INPUT_QUADRATIC])


@kernel
def _apply_output_nonlinearity(state: float, theta: Floats) -> float:
    return _evaluate_static_nonlinearity(state, theta[OUTPUT_LINEAR], theta[OUTPUT_QUADRATIC])


@kernel
def _compute_rates(
    actuator: float, state: float, command: float, theta: Floats
) -> tuple[float, float]:
    fast_pole, slow_pole = _compute_inverse_lags(actuator, state, theta)
    imbalance = theta[GAIN] * actuator + theta[OFFSET] - _apply_output_nonlinearity(state, theta)
    return (command - actuator) * fast_pole, imbalance * slow_pole


@kernel
def _measure_state(state: float, theta: Floats) -> float:
    clipped = min(max(state, theta[SENSOR_MIN]), theta[SENSOR_MAX])
    normalized = clipped + _SATURATED_SLOPE * (state - clipped)
    return float(theta[OUTPUT_CENTER] + theta[OUTPUT_SCALE] * normalized)


@kernel
def compute_derivative(states: Floats, input: float, theta: Floats) -> tuple[float, float]:
    """Return the state derivative, with the signature that `NonlinearProcess` requires."""
    return _compute_rates(states[0], states[1], _apply_input_nonlinearity(input, theta), theta)


@kernel
def compute_output(states: Floats, theta: Floats) -> float:
    """Return the output, with the signature that `NonlinearProcess` requires."""
    return _measure_state(states[1], theta)


@kernel
def _integrate_midpoint(
    time: Floats, switch_times: Floats, levels: Floats, theta: Floats, outputs: Floats
) -> None:
    """Simulate by the midpoint rule, in steps no longer than the local lags."""
    actuator, state = theta[INITIAL_ACTUATOR], theta[INITIAL_STATE]
    command = _apply_input_nonlinearity(levels[0], theta)
    now, switch_count = 0.0, 1
    for row in range(len(time)):
        while now < time[row]:
            previous_count = switch_count
            switch_count, end = find_hold_interval(switch_times, switch_count, now, time[row])
            if switch_count > previous_count:
                command = _apply_input_nonlinearity(levels[switch_count - 1], theta)
            fast_pole, slow_pole = _compute_inverse_lags(actuator, state, theta)
            clipped = min(max(state, -1.0), 1.0)
            slow_pole *= math.exp(
                (theta[OUTPUT_LINEAR] + theta[OUTPUT_QUADRATIC] * clipped) * clipped
            )
            actuator_rate, state_rate = _compute_rates(actuator, state, command, theta)
            step = 1 / max(fast_pole, slow_pole, abs(state_rate) / _MAX_STATE_CHANGE)
            end = min(end, now + max(step, time[-1] / len(time) / _MAX_SUBSTEPS))
            half_step = (end - now) / 2
            actuator_rate, state_rate = _compute_rates(
                actuator + half_step * actuator_rate, state + half_step * state_rate, command, theta
            )
            actuator += 2 * half_step * actuator_rate
            state = min(max(state + 2 * half_step * state_rate, -100.0), 100.0)
            actuator = min(max(actuator, -1e3), 1e3)
            now = end
        outputs[row] = _measure_state(state, theta)


def simulate_output(theta: Floats, data: IdentificationData) -> Floats:
    """Return the model's output at the times of `data`."""
    outputs = np.empty(len(data))
    _integrate_midpoint(
        data.time, data.switch_times + theta[DEAD_TIME], data.input_levels, theta, outputs
    )
    return outputs


def guess_initial_state(theta: Floats, data: IdentificationData) -> Floats:
    """Return a copy of `theta` whose initial state matches the first row of `data`."""
    guess = theta.copy()
    guess[INITIAL_ACTUATOR] = _apply_input_nonlinearity(data.input_levels[0], theta)
    guess[INITIAL_STATE] = (data.output[0] - theta[OUTPUT_CENTER]) / theta[OUTPUT_SCALE]
    return guess


def find_equilibrium(theta: Floats, state: float) -> tuple[float, float]:
    """Return the actuator state and the input at which the normalized output is `state`."""
    actuator = (_apply_output_nonlinearity(state, theta) - theta[OFFSET]) / theta[GAIN]
    radius = 1e9 * theta[INPUT_SCALE]
    return actuator, optimize.brentq(
        lambda input: _apply_input_nonlinearity(input, theta) - actuator,
        theta[INPUT_CENTER] - radius,
        theta[INPUT_CENTER] + radius,
        xtol=1e-21 * radius,
        maxiter=300,
    )


def linearize_model(theta: Floats, state: float) -> dict[str, float]:
    """Return the gain, lags and dead time of the linearization at a normalized output."""
    step = 1e-5
    (_, lower_input), (actuator, _), (_, upper_input) = (
        find_equilibrium(theta, state + offset) for offset in (-step, 0, step)
    )
    lower, upper = (_apply_output_nonlinearity(state + offset, theta) for offset in (-step, step))
    fast_pole, slow_pole = _compute_inverse_lags(actuator, state, theta)
    lags = sorted([1 / fast_pole, 2 * step / (upper - lower) / slow_pole])
    return {
        "gain": float(2 * step * theta[OUTPUT_SCALE] / (upper_input - lower_input)),
        "slow_lag": lags[1],
        "fast_lag": lags[0],
        "dead_time": float(theta[DEAD_TIME]),
    }


@dataclass(frozen=True, eq=False)
class _FittedProcess(NonlinearProcess):
    """The model as a process. Its equilibria have a closed form, which is valid in any units."""

    def _solve_steady_states(self, outputs: Floats) -> Floats:
        theta = np.array(self.parameters)
        normalized = (outputs - theta[OUTPUT_CENTER]) / theta[OUTPUT_SCALE]
        clipped = np.clip(normalized, theta[SENSOR_MIN], theta[SENSOR_MAX])
        states = clipped + (normalized - clipped) / _SATURATED_SLOPE
        actuators, inputs = np.transpose([find_equilibrium(theta, state) for state in states])
        return np.column_stack([actuators, states, inputs])

    @functools.cached_property
    def _scales(self) -> Floats:
        return np.array([2.0, 2.0, 2 * self.parameters[INPUT_SCALE]])


@dataclass(frozen=True, eq=False)
class NonlinearModel(FittedModel):
    """The nonlinear model. `parameters` is its linearization in the middle of the range."""

    _theta: Floats = field(repr=False)

    @property
    def saturation(self) -> tuple[float | None, float | None]:
        """The sensor's lower and upper limit, each None if the log does not show it."""
        theta = self._theta
        limits = theta[OUTPUT_CENTER] + theta[OUTPUT_SCALE] * theta[[SENSOR_MIN, SENSOR_MAX]]
        low, high = (float(limit) if math.isfinite(limit) else None for limit in limits)
        return low, high

    def at(self, output: float) -> dict[str, float]:
        """Return the gain, lags and dead time of the linearization at `output`."""
        theta = self._theta
        return linearize_model(theta, (output - theta[OUTPUT_CENTER]) / theta[OUTPUT_SCALE])

    def process(self, **options: Any) -> NonlinearProcess:
        """Return the model as a process, at steady state in the middle of the log's range."""
        actuator, input = find_equilibrium(self._theta, 0.0)
        options = {"rest_input": input, "dead_time": self.parameters["dead_time"]} | options
        theta = np.clip(self._theta, -1e300, 1e300).tolist()  # a process requires finite values
        return _FittedProcess(compute_derivative, [actuator, 0.0], compute_output, theta, **options)

    def simulate_output(self, data: IdentificationData) -> Floats:
        """Simulate the output of another run. Only the initial state is fitted to it."""
        theta = guess_initial_state(self._theta, data)
        indices = [INITIAL_ACTUATOR, INITIAL_STATE]

        def compute_residual(states: Floats) -> Floats:
            theta[indices] = states
            return np.asarray((simulate_output(theta, data) - data.output) / theta[OUTPUT_SCALE])

        solution = optimize.least_squares(compute_residual, theta[indices], max_nfev=10)
        return np.asarray(data.output + compute_residual(solution.x) * theta[OUTPUT_SCALE])

    def formula(self) -> str:
        """Return the ranges of the gain and the dominant lag over the working range, as text."""
        low, high = self.working_range
        linearizations = [self.at(output) for output in np.linspace(low, high, 9)]
        gains, lags = (
            sorted(local[name] for local in linearizations) for name in ("gain", "slow_lag")
        )
        limits = [f"{limit:.4g}" for limit in self.saturation if limit is not None]
        return (
            f"Gain {gains[0]:.3g} to {gains[-1]:.3g} and lag {lags[0]:.3g} to {lags[-1]:.3g} "
            f"over outputs of {low:.4g} to {high:.4g}"
            + (f"; the reading saturates at {' and '.join(limits)}" if limits else "")
        )
