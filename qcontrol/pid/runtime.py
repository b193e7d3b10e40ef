"""One sample of the run-time controller: validation, the fault timeout and the control law.

The C and Structured Text templates implement the same steps.
"""

import math

import numpy as np

from plants.arrays import Floats
from plants.jit import inlined, kernel
from qcontrol.discretizer.lookup import locate_state
from qcontrol.pid import law
from qcontrol.pid.gains import Gains

MAX_INPUT_MAGNITUDE = 1e30  # a larger value is a fault code, and could overflow the state
MAX_DRIFT_RATIO = 0.1
_MAX_HOLD_SAMPLES = 2**32 - 2  # the exported counters have 32 bits

# Indices of the entries that follow those of the law, in the settings vector and in the state.
HOLD_SAMPLES, FAULT_OUTPUT, WINDOW_SAMPLES, IDLE_OUTPUT = range(
    law.SETTINGS_SIZE, law.SETTINGS_SIZE + 4
)
STATE_NAMES = (
    *("is_initialized", "fault_count", "consecutive_fault_count", "steady_output"),
    *("previous_mean", "deviation_sum", "window_count", "saturated_count"),
)
STATE_SIZE = law.STATE_SIZE + len(STATE_NAMES)
IS_INITIALIZED, FAULT_COUNT, CONSECUTIVE_FAULT_COUNT, STEADY_OUTPUT = range(
    law.STATE_SIZE, law.STATE_SIZE + 4
)
PREVIOUS_MEAN, DEVIATION_SUM, WINDOW_COUNT, SATURATED_COUNT = range(law.STATE_SIZE + 4, STATE_SIZE)


def compute_default_timeout(gains: Gains, dt: float) -> float:
    """Return half the integral time, within 10 to 1,000 samples."""
    return dt * max(_count_window_samples(gains, dt, max_count=2000) // 2, 10)


def pack_fault_settings(
    gains: Gains, dt: float, limits: tuple[float, float], timeout: float, output: float | None
) -> Floats:
    """Return the entries that follow those of the law in the settings vector."""
    hold_samples = np.floor(timeout / dt * (1 + 1e-12))
    return np.array(
        [
            hold_samples if hold_samples <= _MAX_HOLD_SAMPLES else math.inf,
            math.nan if output is None else output,
            _count_window_samples(gains, dt, max_count=1000),
            min(max(0.0, limits[0]), limits[1]),
        ]
    )


def _count_window_samples(gains: Gains, dt: float, max_count: int) -> int:
    """Return the integral time in samples, at least 20, or 100 without integral action."""
    return round(min(max(abs(gains.kp / gains.ki) / dt, 20), max_count)) if gains.ki else 100


def set_steady_state(state: Floats, measurement: Floats | float, output: Floats | float) -> None:
    """Set the law's entries of a state, or of each row of several, to the given steady state."""
    state[..., : law.STATE_SIZE] = 0
    state[..., law.MEASUREMENT] = state[..., law.SETPOINT] = measurement
    state[..., law.INTEGRAL] = state[..., law.OUTPUT] = output
    state[..., law.KP_SCALE : law.STATE_SIZE] = 1


def build_steady_state(measurement: float, output: float) -> Floats:
    """Return the state of a controller that was reset to `measurement` and `output`."""
    state = np.zeros(STATE_SIZE)
    set_steady_state(state, measurement, output)
    state[IS_INITIALIZED] = 1
    state[STEADY_OUTPUT] = state[PREVIOUS_MEAN] = output
    return state


@inlined
def _update_steady_output(settings: Floats, state: Floats) -> None:
    """Average the output over windows, and record the mean of a window that is at steady state.

    The drift between two windows is compared with the distance from the recorded value, so the
    test needs no scale of the signals or the noise. The idle output does not count as saturated:
    an actuator that has stayed off must not be switched on by a fault.
    """
    output = state[law.OUTPUT]
    is_at_limit = output <= settings[law.LOWER_LIMIT] or output >= settings[law.UPPER_LIMIT]
    if is_at_limit and output != settings[IDLE_OUTPUT]:
        state[SATURATED_COUNT] += 1
    state[DEVIATION_SUM] += output - state[PREVIOUS_MEAN]
    state[WINDOW_COUNT] += 1
    if state[WINDOW_COUNT] >= settings[WINDOW_SAMPLES]:
        drift = state[DEVIATION_SUM] / settings[WINDOW_SAMPLES]
        mean = state[PREVIOUS_MEAN] + drift
        is_steady = abs(drift) <= MAX_DRIFT_RATIO * abs(mean - state[STEADY_OUTPUT])
        if is_steady and 4 * state[SATURATED_COUNT] < settings[WINDOW_SAMPLES]:
            state[STEADY_OUTPUT] = mean
        state[PREVIOUS_MEAN] = mean
        state[DEVIATION_SUM] = state[WINDOW_COUNT] = state[SATURATED_COUNT] = 0.0


@inlined
def _handle_fault(settings: Floats, state: Floats, manual_output: float) -> float:
    """Hold the output until the timeout. After it, a valid `manual_output` takes precedence."""
    state[FAULT_COUNT] += 1
    state[CONSECUTIVE_FAULT_COUNT] += 1
    if state[CONSECUTIVE_FAULT_COUNT] > settings[HOLD_SAMPLES]:
        output = settings[FAULT_OUTPUT]
        if abs(manual_output) < MAX_INPUT_MAGNITUDE:
            output = manual_output
        elif math.isnan(output):
            output = state[STEADY_OUTPUT]
        state[law.OUTPUT] = min(max(output, settings[law.LOWER_LIMIT]), settings[law.UPPER_LIMIT])
    return float(state[law.OUTPUT])


@kernel
def run_sample(
    settings: Floats,
    layout: Floats,
    scales: Floats,
    state: Floats,
    setpoint: float,
    measurement: float,
    manual_output: float,
) -> float:
    """Run one sample: in automatic mode if `manual_output` is NaN, otherwise tracking it."""
    is_tracking = not math.isnan(manual_output)
    magnitude = abs(setpoint) + abs(measurement) + (abs(manual_output) if is_tracking else 0.0)
    if not magnitude < MAX_INPUT_MAGNITUDE:
        return _handle_fault(settings, state, manual_output)
    if not state[IS_INITIALIZED]:
        state[IS_INITIALIZED] = 1.0
        state[law.MEASUREMENT] = state[law.SETPOINT] = measurement
        state[law.INTEGRAL] = state[STEADY_OUTPUT] = state[PREVIOUS_MEAN] = state[law.OUTPUT]
    if state[CONSECUTIVE_FAULT_COUNT] > settings[HOLD_SAMPLES]:
        # The last measurement is stale, and would cause a derivative kick.
        state[law.MEASUREMENT] = measurement
        state[law.RATE] = state[law.FILTERED_OUTPUT_CHANGE] = 0.0
        # Without integral action, a bumpless transfer would leave a permanent offset.
        if settings[law.KI] != 0 and not is_tracking:
            is_tracking, manual_output = True, state[law.OUTPUT]
    state[CONSECUTIVE_FAULT_COUNT] = 0.0
    law.update_error(settings, state, setpoint, measurement)
    if is_tracking:
        # Training starts from steady state. After manual mode the table can act with wrong sign.
        law.suspend_table(settings, state)
    row = locate_state(layout, state)
    law.scale_gains(settings, state, scales[row, 0], scales[row, 1], scales[row, 2])
    if is_tracking:
        output = law.track_manual_output(settings, state, manual_output)
    else:
        output = law.compute_output(settings, state)
    _update_steady_output(settings, state)
    return output
