"""Tests for feedback from the output to the input of a log.

Under feedback, the log satisfies the controller's equation as well as the process's. Only external
excitation, such as a setpoint change, separates the two.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from plants.arrays import Floats
from qcontrol.identification.linear_search import solve_least_squares
from qcontrol.identification.residuals import fit_whitening_filter
from qcontrol.readers.process_log.identification_data import IdentificationData

_CONTROLLER_ORDER = 3  # of a PID with a derivative filter and one sample of delay
_MIN_CONTROLLER_MOVES = 20
_MIN_RELAY_SWITCHES = 4


def detect_controller_sign(residual: Floats, inputs: Floats) -> int:
    """Return the sign of the process gain that the input's reaction to noise implies, or 0.

    A controller moves the input against each output innovation if the process gain is positive.
    """
    if not is_continuously_varying(inputs):
        return 0
    innovations = (
        np.convolve(values, fit_whitening_filter(values - values.mean())[0])[: len(values)]
        for values in (residual[1:], np.diff(inputs))
    )
    # Rank correlation, so that a few large moves after setpoint changes do not dominate.
    output_ranks, input_ranks = (
        np.argsort(np.argsort(values)).astype(float) for values in innovations
    )
    threshold = max(0.3, 5 / math.sqrt(len(input_ranks)))
    for delay in (0, 1):  # the first reaction has the controller's sign; later ones may not
        correlation = np.corrcoef(output_ranks[: len(input_ranks) - delay], input_ranks[delay:])
        if abs(correlation[0, 1]) > threshold:
            return -int(np.sign(correlation[0, 1]))
    return 0


def detect_setpoint_sign(data: IdentificationData) -> int:
    """Return the sign of the process gain that the input's reaction to the setpoint implies, or 0.

    A controller moves the input in the direction of a setpoint step if the gain is positive.
    """
    assert data.setpoint is not None
    inputs, steps = data.sample_input(data.time), np.diff(data.setpoint)
    for width in (1, 2, 4):  # integral action alone takes a few samples to show
        moves = inputs[width:] - inputs[:-width]
        leading_steps = steps[: len(moves)]
        scale = np.linalg.norm(leading_steps) * moves.std() + 1e-300
        if abs(score := leading_steps @ (moves - moves.mean()) / scale) > 5:
            return int(np.sign(score))
    return 0


def detect_relay_sign(data: IdentificationData) -> int:
    """Return the sign of the process gain that on-off control implies, or 0 without a relay.

    A relay with hysteresis switches when the output first reaches a threshold. So the output is
    near the same value at each switch in one direction, and it is still approaching that value.
    """
    rows = np.searchsorted(data.time, data.switch_times[1:])
    is_logged = (rows > 0) & (rows < len(data))
    rows, directions = rows[is_logged], np.sign(np.diff(data.input_levels))[is_logged]
    if len(rows) < _MIN_RELAY_SWITCHES or np.mean(directions[1:] != directions[:-1]) < 0.9:
        return 0
    hold_lengths = np.diff(rows)
    if np.median(hold_lengths) < 3:
        return 0
    switch_outputs, directions = data.output[rows[1:]], directions[1:]
    amplitude = np.ptp(np.quantile(data.output[rows[0] : rows[-1] + 1], [0.02, 0.98]))
    scatter = max(
        np.quantile(np.abs(outputs - np.median(outputs)), 0.75)
        for outputs in (switch_outputs[directions > 0], switch_outputs[directions < 0])
    )
    earlier_outputs = data.output[rows[1:] - np.maximum(hold_lengths // 4, 1)]
    approaches = -directions * (switch_outputs - earlier_outputs)
    sign = int(np.sign(np.median(approaches)))
    is_relay = scatter < 0.1 * amplitude and np.mean(sign * approaches > 0.05 * amplitude) > 0.8
    return sign if is_relay else 0


def is_pure_feedback(data: IdentificationData) -> bool:
    """Return whether a linear controller with a constant setpoint determines every input move."""
    inputs = data.sample_input(data.time)
    if len(data) < 50 or len(data.input_levels) < _MIN_CONTROLLER_MOVES:
        return False
    width = _CONTROLLER_ORDER + 1
    input_windows, output_windows = (
        sliding_window_view((values - values.mean()) / values.std(), width)
        for values in (inputs, data.output)
    )
    is_saturated = sliding_window_view((inputs == inputs.min()) | (inputs == inputs.max()), width)
    is_regular = sliding_window_view(np.diff(data.time) < 1.5 * data.dt, width - 1).all(axis=1)
    is_predictable = is_regular & ~is_saturated[:, :-1].any(axis=1)
    is_linear = is_predictable & ~is_saturated[:, -1]
    target = input_windows[:, -1]
    if not is_continuously_varying(target[is_linear]):
        return False
    regressors = np.vstack([np.ones(len(target)), input_windows.T[:-1], output_windows.T])

    def compute_errors(regressors: Floats) -> Floats:
        weights = solve_least_squares(regressors[:, is_linear], target[is_linear])
        predicted = np.clip(weights @ regressors, input_windows.min(), input_windows.max())
        return np.asarray(target - predicted)[is_predictable]

    restricted_errors, errors = compute_errors(regressors[:width]), compute_errors(regressors)
    # A setpoint step is an outlier of the controller's equation, however few rows it affects.
    has_setpoint_step = np.abs(errors).max() > 10 * np.quantile(np.abs(errors), 0.95) + 1e-6
    variance = np.var(restricted_errors)
    return bool(variance > 1e-12 and np.var(errors) < 0.05 * variance and not has_setpoint_step)


def compute_controller_error(data: IdentificationData) -> float:
    """Return the relative error of the input as a PI controller with a constant setpoint gives it.

    Unlike `is_pure_feedback`, this uses the low frequencies, which survive quantization, filtering
    and slow logging. It is infinite if the input changes too rarely to be a controller's.
    """
    if not has_many_moves(data):
        return math.inf
    inputs, output = data.sample_input(data.time), data.output - data.output.mean()
    integral = np.cumsum(output * np.diff(data.time, prepend=0))
    regressors = np.array([np.ones(len(data)), data.time, output, integral])
    inputs = inputs - inputs.mean()
    errors = inputs - solve_least_squares(regressors, inputs) @ regressors
    # The trend is not counted as explained, or any ramp would resemble integral action.
    detrended = inputs - solve_least_squares(regressors[:2], inputs) @ regressors[:2]
    return float(errors.std() / (detrended.std() + 1e-300))


def has_many_moves(data: IdentificationData) -> bool:
    """Return whether the input takes enough distinct values to be a linear controller's."""
    return len(data.input_levels) >= _MIN_CONTROLLER_MOVES and len(np.unique(data.input_levels)) > 4


def is_continuously_varying(inputs: Floats) -> bool:
    """Return whether the input changes often enough, over enough rows, to react to noise."""
    return bool(len(inputs) > 50 and np.mean(np.diff(inputs) != 0) >= 0.3)
