"""Fit the nonlinear model, and accept it only if it wins a blocked cross-validation."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import optimize

from plants.arrays import Bools, Floats
from plants.errors import InputError
from qcontrol.identification.linear_search import Candidate, solve_least_squares
from qcontrol.identification.nonlinear_model import (
    DEAD_TIME,
    FITTED_COUNT,
    GAIN,
    INPUT_CENTER,
    INPUT_LINEAR,
    INPUT_SCALE,
    LOG_FAST_LAG,
    LOG_SLOW_LAG,
    OFFSET,
    OUTPUT_CENTER,
    OUTPUT_SCALE,
    PARAMETER_COUNT,
    SENSOR_MAX,
    SENSOR_MIN,
    NonlinearModel,
    guess_initial_state,
    linearize_model,
    simulate_output,
)
from qcontrol.identification.residuals import compute_parameter_half_widths
from qcontrol.identification.selection import LinearFits
from qcontrol.identification.structures import FIRST_ORDER, FREE_STATE
from qcontrol.readers.process_log.identification_data import IdentificationData

_MAX_ROWS = 1500
_FOLD_COUNT = 5
_MIN_ROWS = 10 * _FOLD_COUNT
# Relative to the linear model's held-out error. With few steps, a disturbance mimics curvature.
_MAX_ERROR_RATIO, _MAX_ERROR_RATIO_WITH_FEW_STEPS, _FEW_STEPS = 0.75, 0.5, 8
_RIDGE = 0.016  # a curvature of 1 must lower the squared error by this fraction
_CURVATURES = slice(INPUT_LINEAR, FITTED_COUNT)


@dataclass(frozen=True)
class CrossValidation:
    """The held-out RMSE of the linear and the nonlinear model, and the latter if it is accepted."""

    held_out_rmse: dict[str, float]
    model: NonlinearModel | None


def fit_nonlinear(
    fits: LinearFits, data: IdentificationData, noise: float, is_required: bool
) -> CrossValidation | None:
    """Fit and cross-validate the nonlinear model. Return None if it has nothing to explain.

    If `is_required` is set, the model is accepted whatever its held-out error.
    """
    linear = fits.selected
    model_error = math.sqrt(max(np.mean(linear.simulation_error**2) - noise**2, 0))
    if not is_required and (
        linear.structure.is_integrating
        or linear.initial.has_segment_states
        or model_error < max(0.6 * noise, 0.015 * np.std(data.output))
    ):
        return None
    window = data.select_window(_MAX_ROWS, max(1, int(linear.response_time / data.dt / 12)))
    if len(window.input_levels) < 3 or len(data) < _MIN_ROWS:  # one step identifies only one gain
        if is_required:
            raise InputError(
                f'`model="nonlinear"` needs at least 2 input changes and {_MIN_ROWS} rows; got '
                f"{len(window.input_levels) - 1} and {len(data)}."
            )
        return None
    candidates = {
        candidate.structure: replace(candidate, data=window, prefilter=None)
        for candidate in fits.candidates
    }
    all_rows = np.ones(len(window), bool)
    guesses = _build_guesses(candidates[FIRST_ORDER], noise)
    if linear.prefilter:  # in closed loop, the output also stays constant while the input varies
        for guess in guesses:
            guess[[SENSOR_MIN, SENSOR_MAX]] = -math.inf, math.inf
    theta = min(
        (_refine_parameters(guess, window, all_rows, 25) for guess in guesses),
        key=lambda theta: np.std(_compute_errors(theta, window)),
    )
    theta = _refine_parameters(_remove_inactive_limits(theta, window), window, all_rows, 15)

    # The first rows are never held out, because only they identify the initial state.
    start = int(np.searchsorted(window.time, min(2 * linear.response_time, window.duration / 8)))
    fold_indices = (np.arange(len(window)) - start) * _FOLD_COUNT // (len(window) - start)
    folds = fold_indices == np.arange(_FOLD_COUNT)[:, np.newaxis]
    linear_errors = min(
        (_validate_linear(candidates[linear.structure], folds, degree) for degree in (0, 1, 2)),
        key=np.mean,
    )
    nonlinear_errors = np.array(
        [
            np.mean(_compute_errors(_refine_parameters(theta, window, ~fold, 8), window)[fold] ** 2)
            for fold in folds
        ]
    )
    linear_rmse, nonlinear_rmse = (
        math.sqrt(linear_errors.mean()),
        math.sqrt(nonlinear_errors.mean()),
    )
    has_few_steps = len(window.input_levels) <= _FEW_STEPS
    max_ratio = _MAX_ERROR_RATIO_WITH_FEW_STEPS if has_few_steps else _MAX_ERROR_RATIO
    is_better = (
        nonlinear_rmse < max_ratio * linear_rmse and np.mean(nonlinear_errors < linear_errors) > 0.7
    )
    has_same_sign = theta[GAIN] * linear.weights[0] > 0
    model = (
        _build_model(theta, window, data) if is_required or (is_better and has_same_sign) else None
    )
    if model and not is_required and model.rmse**2 > np.mean(linear.simulation_error**2):
        model = None  # it does not generalize from its window to the whole log
    return CrossValidation({"linear": linear_rmse, "nonlinear": nonlinear_rmse}, model)


def _compute_errors(theta: Floats, data: IdentificationData) -> Floats:
    return simulate_output(theta, data) - data.output


def _build_guesses(first_order: Candidate, noise: float) -> list[Floats]:
    """Convert the first-order fit to two initial guesses, with any sensor saturation detected."""
    data = first_order.data
    theta = np.zeros(PARAMETER_COUNT)
    for index, values in ((INPUT_CENTER, data.input_levels), (OUTPUT_CENTER, data.output)):
        theta[index : index + 2] = (values.max() + values.min()) / 2, np.ptp(values) / 2
    center, scale = theta[OUTPUT_CENTER], theta[OUTPUT_SCALE]
    gain, offset = first_order.weights[:2]
    theta[GAIN] = gain * theta[INPUT_SCALE] / scale
    theta[OFFSET] = (offset + gain * (theta[INPUT_CENTER] - data.input_levels[0]) - center) / scale
    theta[[SENSOR_MIN, SENSOR_MAX]] = [
        _detect_saturation(data, sign, noise, center, scale) for sign in (-1, 1)
    ]
    theta = guess_initial_state(theta, data)
    lag, dead_time = math.exp(first_order.dynamics[0]), first_order.dynamics[1]
    guesses = []
    for fast_lag, slow_lag, remaining_dead_time in (
        (0.2 * dead_time, lag, 0.8 * dead_time),
        (0.35 * lag, 0.55 * lag, 0.3 * dead_time),
    ):
        theta[[LOG_FAST_LAG, LOG_SLOW_LAG]] = np.log(np.maximum([fast_lag, slow_lag], data.dt / 2))
        theta[DEAD_TIME] = remaining_dead_time
        guesses.append(theta.copy())
    return guesses


def _detect_saturation(
    data: IdentificationData, sign: int, noise: float, center: float, scale: float
) -> float:
    """Return the normalized extreme at which the output stays while the input varies, or inf."""
    outputs = sign * data.output
    is_at_limit = outputs >= outputs.max() - max(5 * noise, 0.002 * scale)
    # An ordinary steady state is approached slowly, and under a constant input.
    nearby_count = np.count_nonzero(outputs >= outputs.max() - max(20 * noise, 0.1 * scale))
    has_left_limit = np.cumsum(~is_at_limit) > 0
    inputs = data.sample_input(data.time[is_at_limit])
    min_count = max(5, 0.01 * len(data), 0.4 * nearby_count)
    if np.count_nonzero(is_at_limit & has_left_limit) < min_count or not np.ptp(inputs):
        return sign * math.inf
    return float((np.median(data.output[is_at_limit]) - center) / scale)


def _remove_inactive_limits(theta: Floats, data: IdentificationData) -> Floats:
    """Remove each sensor limit that does not reduce the error."""
    for index, infinity in ((SENSOR_MIN, -math.inf), (SENSOR_MAX, math.inf)):
        unlimited = theta.copy()
        unlimited[index] = infinity
        if np.std(_compute_errors(unlimited, data)) < 1.2 * np.std(_compute_errors(theta, data)):
            theta = unlimited
    return theta


def _refine_parameters(
    theta: Floats, data: IdentificationData, mask: Bools, max_evaluations: int
) -> Floats:
    """Fit to the rows in `mask`. A weak ridge penalty shrinks unidentified curvatures to 0."""
    lower, upper = np.full(FITTED_COUNT, -np.inf), np.full(FITTED_COUNT, np.inf)
    lags = [LOG_FAST_LAG, LOG_SLOW_LAG]
    lower[lags], upper[lags] = math.log(data.dt / 3), math.log(10 * data.duration)
    lower[DEAD_TIME], upper[DEAD_TIME] = 0, data.max_dead_time / data.dt
    lower[_CURVATURES], upper[_CURVATURES] = -3, 3
    units = np.ones(FITTED_COUNT)
    units[DEAD_TIME] = data.dt
    trial = theta.copy()

    def compute_residual(point: Floats) -> Floats:
        trial[:FITTED_COUNT] = point * units
        errors = _compute_errors(trial, data)[mask]
        errors = errors / (trial[OUTPUT_SCALE] * math.sqrt(len(errors)))
        # The penalty is proportional to the error, so it vanishes for an exact fit.
        penalties = np.linalg.norm(errors) * math.sqrt(_RIDGE) * point[_CURVATURES]
        return np.concatenate([errors, penalties])

    guess = np.clip(theta[:FITTED_COUNT] / units, lower + 0.02, upper - 0.02)
    scale = np.ones(FITTED_COUNT)
    scale[DEAD_TIME] = max(1.0, math.exp(theta[LOG_SLOW_LAG]) / data.dt / 4)
    solution = optimize.least_squares(
        compute_residual,
        guess,
        bounds=(lower, upper),
        x_scale=scale,
        ftol=1e-3,
        max_nfev=max_evaluations,
    )
    trial[:FITTED_COUNT] = solution.x * units
    return trial


def _validate_linear(linear: Candidate, folds: Bools, trend_degree: int) -> Floats:
    """Return each fold's mean squared error under a linear model refitted without that fold.

    With a `trend_degree` above 0, the model also gets a polynomial trend and additional lags, so
    that neither drift nor a higher order is mistaken for a nonlinearity.
    """
    data = linear.data
    initial = FREE_STATE if trend_degree else linear.initial
    rows = [*replace(linear, initial=initial).compute_jacobian()]
    rows += [(data.time / data.duration) ** power for power in range(1, trend_degree + 1)]
    for factor in (0.1, 0.4, 3.0) if trend_degree else ():
        dynamics = np.array([math.log(factor * linear.response_time), linear.dynamics[-1]])
        rows.append(FIRST_ORDER.build_basis(data, dynamics, linear.initial)[0])
    basis, target = np.array(rows), data.output - data.output.mean()
    errors = [
        (solve_least_squares(basis[:, ~fold], target[~fold]) @ basis - target)[fold]
        for fold in folds
    ]
    return np.array([np.mean(fold_errors**2) for fold_errors in errors])


def _build_model(
    theta: Floats, window: IdentificationData, data: IdentificationData
) -> NonlinearModel:
    steps = np.full(FITTED_COUNT, 1e-4)
    steps[DEAD_TIME] = 1e-2 * window.dt
    perturbed = theta + np.eye(FITTED_COUNT, PARAMETER_COUNT) * steps[:, np.newaxis]
    simulated, parameters = simulate_output(theta, window), linearize_model(theta, 0.0)
    differences = np.array([simulate_output(point, window) - simulated for point in perturbed])
    gradients = np.array([list(linearize_model(point, 0.0).values()) for point in perturbed])
    gradients = (gradients - list(parameters.values())).T / steps
    residual = window.output - simulated
    ridge = np.zeros(FITTED_COUNT)
    ridge[_CURVATURES] = _RIDGE * residual @ residual
    half_widths = compute_parameter_half_widths(
        differences / steps[:, None], residual, gradients, ridge
    )
    # Setpoints need a margin from the sensor's limits, where the gain is zero.
    bounds = np.clip([-1.0, 1.0], theta[SENSOR_MIN] + 0.1, theta[SENSOR_MAX] - 0.1)
    low, high = theta[OUTPUT_CENTER] + theta[OUTPUT_SCALE] * bounds
    model = NonlinearModel(
        "nonlinear",
        parameters,
        dict(zip(parameters, half_widths.tolist(), strict=True)),
        math.nan,
        simulated,
        False,
        (float(low), float(high)),
        theta,
    )
    simulated = simulated if window is data else model.simulate_output(data)
    rmse = math.sqrt(np.mean((simulated - data.output) ** 2))
    return replace(model, rmse=rmse, simulated=simulated)
