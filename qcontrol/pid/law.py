"""The discrete-time PID law, shared by simulation, training and the run-time controller.

Each sample calls `update_error`, then `scale_gains` with a row of the gain table, then
`compute_output`. In manual mode, `track_manual_output` replaces `compute_output`.
"""

from plants.arrays import Floats
from plants.jit import inlined

# Indices into the settings vector.
KP, KI, KD, SETPOINT_WEIGHT, DT, RATE_DECAY, RATE_GAIN, LOWER_LIMIT, UPPER_LIMIT = range(9)
IS_INTEGRAL_CLAMPED, STEADY_ERROR_BAND, STEADY_RATE_BAND = range(9, 12)
OUTPUT_CHANGE_DECAY, IS_STEPWISE, SETTINGS_SIZE = range(12, 15)
# Indices into the controller state. A gain table's grid reads the leading entries.
ERROR, RATE, FILTERED_OUTPUT_CHANGE, MEASUREMENT = range(4)
SETPOINT, INTEGRAL, OUTPUT, IS_TABLE_SUSPENDED = range(4, 8)
KP_SCALE, KI_SCALE, KD_SCALE, STATE_SIZE = range(8, 12)
AXIS_NAMES = ("error", "error rate", "recent output change", "measurement")

STEPWISE_RANGE = 4.0  # stepwise gains stay within this factor of the fixed gains


def compute_derivative_filter(dt: float, filter_time: float) -> tuple[float, float]:
    """Return the decay and gain of the first-order derivative filter, by backward difference."""
    return filter_time / (filter_time + dt), 1 / (filter_time + dt)


@inlined
def _apply_decay(value: float, decay: float) -> float:
    # Flush to zero: without noise the value would become subnormal, where arithmetic is slow.
    return decay * value + 1e-200 - 1e-200


@inlined
def update_error(settings: Floats, state: Floats, setpoint: float, measurement: float) -> None:
    """Update the error and its filtered rate from a new setpoint and measurement."""
    # Derivative filter. It acts on the measurement, so a setpoint step causes no derivative kick.
    decrease = state[MEASUREMENT] - measurement
    state[RATE] = _apply_decay(state[RATE], settings[RATE_DECAY]) + settings[RATE_GAIN] * decrease
    state[ERROR] = setpoint - measurement
    # Setpoint weighting is applied through the integral, so kp multiplies the unweighted error.
    # A change of kp then moves the output in proportion to the error, which is 0 at steady state.
    state[INTEGRAL] -= settings[KP] * (1 - settings[SETPOINT_WEIGHT]) * (setpoint - state[SETPOINT])
    state[MEASUREMENT] = measurement
    state[SETPOINT] = setpoint


@inlined
def is_steady(settings: Floats, state: Floats) -> bool:
    """Return whether the error and its rate are within the steady-state band."""
    is_error_small = abs(state[ERROR]) < settings[STEADY_ERROR_BAND]
    return bool(is_error_small & (abs(state[RATE]) < settings[STEADY_RATE_BAND]))


@inlined
def scale_gains(
    settings: Floats, state: Floats, kp_scale: float, ki_scale: float, kd_scale: float
) -> None:
    """Set the multipliers on the fixed gains from a row of the gain table.

    All are 1 within the steady-state band, and while the table is suspended after manual mode.
    """
    if settings[IS_STEPWISE]:
        kp_scale = min(max(state[KP_SCALE] * kp_scale, 1 / STEPWISE_RANGE), STEPWISE_RANGE)
        ki_scale = min(max(state[KI_SCALE] * ki_scale, 1 / STEPWISE_RANGE), STEPWISE_RANGE)
        kd_scale = min(max(state[KD_SCALE] * kd_scale, 1 / STEPWISE_RANGE), STEPWISE_RANGE)
    is_in_band, is_suspended = is_steady(settings, state), state[IS_TABLE_SUSPENDED] != 0
    state[IS_TABLE_SUSPENDED] = min(state[IS_TABLE_SUSPENDED], 0.0 if is_in_band else 1.0)
    is_unscaled = is_in_band | is_suspended
    state[KP_SCALE] = 1.0 if is_unscaled else kp_scale
    state[KI_SCALE] = 1.0 if is_unscaled else ki_scale
    state[KD_SCALE] = 1.0 if is_unscaled else kd_scale


@inlined
def compute_pd_terms(settings: Floats, state: Floats) -> float:
    """Return the sum of the proportional and derivative terms."""
    proportional = settings[KP] * state[KP_SCALE] * state[ERROR]
    return float(proportional + settings[KD] * state[KD_SCALE] * state[RATE])


@inlined
def saturate_output(settings: Floats, state: Floats, unsaturated_output: float) -> float:
    """Clip the output to its limits, store it and update the filtered output change."""
    output = min(max(unsaturated_output, settings[LOWER_LIMIT]), settings[UPPER_LIMIT])
    state[FILTERED_OUTPUT_CHANGE] = (
        _apply_decay(state[FILTERED_OUTPUT_CHANGE], settings[OUTPUT_CHANGE_DECAY])
        + output
        - state[OUTPUT]
    )
    state[OUTPUT] = output
    return float(output)


@inlined
def compute_output(settings: Floats, state: Floats) -> float:
    """Return the saturated output, and integrate the error with anti-windup."""
    pd_terms, integral = compute_pd_terms(settings, state), state[INTEGRAL]
    increment = settings[KI] * state[KI_SCALE] * settings[DT] * state[ERROR]
    if settings[IS_INTEGRAL_CLAMPED]:
        # Anti-windup by integral clamping, as in simple PID libraries. They integrate before they
        # compute the output; kp already includes that increment, so it is subtracted.
        state[INTEGRAL] = min(
            max(integral + increment, settings[LOWER_LIMIT]), settings[UPPER_LIMIT]
        )
        return saturate_output(settings, state, pd_terms - increment + state[INTEGRAL])
    # Anti-windup by conditional integration: integrate only until the output reaches a limit.
    unsaturated_output = pd_terms + integral
    max_increment = max(settings[UPPER_LIMIT] - unsaturated_output, 0.0)
    min_increment = min(settings[LOWER_LIMIT] - unsaturated_output, 0.0)
    state[INTEGRAL] += min(max(increment, min_increment), max_increment)
    return saturate_output(settings, state, unsaturated_output)


@inlined
def suspend_table(settings: Floats, state: Floats) -> None:
    """Use the fixed gains until the loop enters the steady-state band, if the table has one."""
    state[IS_TABLE_SUSPENDED] = settings[STEADY_ERROR_BAND] > 0 and settings[STEADY_RATE_BAND] > 0


@inlined
def track_manual_output(settings: Floats, state: Floats, manual_output: float) -> float:
    """Set the integral so that the law reproduces `manual_output`, for bumpless transfer."""
    output = saturate_output(settings, state, manual_output)
    state[INTEGRAL] = output - compute_pd_terms(settings, state)
    return output
