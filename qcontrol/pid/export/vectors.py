"""Test vectors: inputs that exercise a controller, and the outputs that Python gives for them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from plants.arrays import Floats
from qcontrol.pid import law, runtime
from qcontrol.pid.controller import Controller
from qcontrol.pid.gain_table import NO_TABLE

MODES = AUTOMATIC, MANUAL, RESET = "automatic", "manual", "reset"
FAULT_CODE = 1e35  # replaces NaN, for which Structured Text has no literal
MAX_TESTED_HOLD_SAMPLES = 10_000
_RUN_COUNT, _RUN_LENGTH, _MAX_ATTEMPTS = 25, 10, 20
_EDGE_CLEARANCE = (
    1e-3  # of the narrowest bucket: closer to an edge, rounding could change the bucket
)


class VerificationVector(NamedTuple):
    """One call of the controller, and its result."""

    mode: str
    setpoint: float
    measurement: float
    manual_output: float
    output: float = math.nan
    fault: int = 0


def generate_vectors(controller: Controller, seed: int) -> tuple[list[VerificationVector], float]:
    """Return the vectors, and the magnitude of their largest term, which bounds rounding error."""
    rng = np.random.default_rng(seed)
    calls, integrals = zip(*_generate_calls(controller, rng), strict=True)
    reference_controller = controller.replace()
    vectors = []
    for call in (*calls, *_generate_timeout_calls(controller, rng)):
        if call.mode == RESET:
            reference_controller.reset(call.measurement, call.manual_output)
        elif call.mode == MANUAL:
            reference_controller.track(call.setpoint, call.measurement, call.manual_output)
        else:
            reference_controller.update(call.setpoint, call.measurement)
        vectors.append(
            call._replace(output=reference_controller.output, fault=int(reference_controller.fault))
        )
    return vectors, max(*map(abs, integrals), *(abs(vector.output) for vector in vectors))


def _generate_calls(
    controller: Controller, rng: np.random.Generator
) -> Iterator[tuple[VerificationVector, float]]:
    """Yield short runs from steady state through random buckets, each call with its integral."""
    low, high = _get_finite_limits(controller)
    errors, rates, _, measurements = _build_sampling_edges(controller, high - low)
    decay, rate_gain = law.compute_derivative_filter(controller.dt, controller.gains.filter_time)

    def sample_value(edges: Floats) -> float:
        bucket = rng.integers(len(edges) - 1)
        return float(rng.uniform(edges[bucket], edges[bucket + 1]))

    for _ in range(_RUN_COUNT):
        initial_measurement, initial_output = (
            _round_to_float32(sample_value(measurements)),
            _round_to_float32(rng.uniform(low, high)),
        )
        controller_state = runtime.build_steady_state(
            initial_measurement,
            min(max(initial_output, controller.limits[0]), controller.limits[1]),
        )
        yield (
            VerificationVector(RESET, initial_measurement, initial_measurement, initial_output),
            initial_output,
        )
        for mode in rng.choice([AUTOMATIC, MANUAL, ""], _RUN_LENGTH - 1, p=[0.8, 0.15, 0.05]):
            if not mode:
                controller.run_sample(controller_state, initial_measurement, FAULT_CODE, math.nan)
                yield VerificationVector(AUTOMATIC, initial_measurement, FAULT_CODE, 0.0), 0.0
                continue
            for _ in range(_MAX_ATTEMPTS):
                measurement_decrease = (
                    sample_value(rates) - decay * controller_state[law.RATE]
                ) / rate_gain
                measurement = _round_to_float32(
                    controller_state[law.MEASUREMENT] - measurement_decrease
                )
                setpoint = _round_to_float32(measurement + sample_value(errors))
                manual_output = _round_to_float32(rng.uniform(low, high)) if mode == MANUAL else 0.0
                next_state = controller_state.copy()
                controller.run_sample(
                    next_state, setpoint, measurement, manual_output if mode == MANUAL else math.nan
                )
                if _is_clear_of_edges(
                    controller, next_state, controller_state[law.FILTERED_OUTPUT_CHANGE]
                ):
                    controller_state = next_state
                    yield (
                        VerificationVector(str(mode), setpoint, measurement, manual_output),
                        controller_state[law.INTEGRAL],
                    )
                    break


def _generate_timeout_calls(
    controller: Controller, rng: np.random.Generator
) -> Iterator[VerificationVector]:
    """Yield a new steady state, a large step, a fault that outlasts the timeout, and a recovery."""
    low, high = _get_finite_limits(controller)
    errors, _, _, measurements = _build_sampling_edges(controller, high - low)
    initial_output, steady_output, manual_output = map(_round_to_float32, rng.uniform(low, high, 3))
    measurement = _round_to_float32(rng.uniform(measurements[0], measurements[-1]))
    setpoint = _round_to_float32(measurement + errors[-1])
    recovered = _round_to_float32(setpoint - rng.uniform(0.1, 0.3) * errors[-1])
    settings = controller.packed_settings
    window_samples = int(settings[runtime.WINDOW_SAMPLES])
    hold_samples = settings[runtime.HOLD_SAMPLES]
    fault_count = 2 + (int(hold_samples) if hold_samples <= MAX_TESTED_HOLD_SAMPLES else 0)
    for count, call in [
        (1, VerificationVector(RESET, measurement, measurement, initial_output)),
        (1, VerificationVector(MANUAL, measurement, measurement, steady_output)),
        (2 * window_samples, VerificationVector(AUTOMATIC, measurement, measurement, 0.0)),
        (1, VerificationVector(AUTOMATIC, setpoint, measurement, 0.0)),
        (fault_count, VerificationVector(AUTOMATIC, setpoint, FAULT_CODE, 0.0)),
        (1, VerificationVector(MANUAL, setpoint, FAULT_CODE, manual_output)),
        (1, VerificationVector(AUTOMATIC, setpoint, FAULT_CODE, 0.0)),
        (3, VerificationVector(AUTOMATIC, setpoint, recovered, 0.0)),
    ]:
        yield from [call] * count


def _get_finite_limits(controller: Controller) -> tuple[float, float]:
    low, high = controller.limits
    low = low if math.isfinite(low) else min(-1.0, high - 2)
    return low, high if math.isfinite(high) else max(1.0, low + 2)


def _build_sampling_edges(controller: Controller, output_span: float) -> list[Floats]:
    """Return edges on every axis: the table's, or else edges at which the output can saturate."""
    gains, dt = controller.gains, controller.dt
    saturating_error = output_span / (abs(gains.kp) + abs(gains.ki) * dt + abs(gains.kd) / dt or 1)
    relative_edges = np.array([-2, -0.2, -0.02, 0.02, 0.2, 2])
    axis_edges = [
        saturating_error * relative_edges,
        saturating_error / dt * relative_edges / 4,
        relative_edges,
        saturating_error * relative_edges,
    ]
    if controller.table:
        axis_edges[: len(controller.table.grid.edges)] = controller.table.grid.edges
    return axis_edges


def _is_clear_of_edges(
    controller: Controller, controller_state: Floats, output_change: float
) -> bool:
    table = controller.table or NO_TABLE
    observation = (
        controller_state[law.ERROR],
        controller_state[law.RATE],
        output_change,
        controller_state[law.MEASUREMENT],
    )
    bands = table.steady_error_band, table.steady_rate_band
    for value, band in zip(observation, bands, strict=False):
        if abs(abs(value) - band) < _EDGE_CLEARANCE * band:
            return False
    return all(
        value == 0 or (np.abs(edges[1:-1] - value) > _EDGE_CLEARANCE * np.diff(edges).min()).all()
        for value, edges in zip(observation, table.grid.edges, strict=False)
    )


def _round_to_float32(value: float) -> float:
    """Round an input so that 32-bit and 64-bit code both read the same number."""
    return float(np.float32(value))
