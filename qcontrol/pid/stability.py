"""Stability, peak sensitivity (Ms) and margins of the sampled loop, with exact dead time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from plants.arrays import Floats, Ints
from plants.blas import limit_blas_threads
from plants.jit import inlined, kernel
from plants.processes.linear import LinearProcess
from plants.processes.registry import require_linear_process
from qcontrol.pid.gains import Gains
from qcontrol.pid.law import compute_derivative_filter

# The Nyquist contour lies this far outside the unit circle, so that it avoids integrator poles.
_CONTOUR_OFFSET = 1e-7


@dataclass(frozen=True)
class Robustness:
    """The stability margins of a loop. An unstable loop has infinite Ms and NaN margins.

    Attributes
    ----------
    stable : bool
    ms : float
        The peak of the sensitivity function.
    gain_margin : float
        The factor by which the loop gain can increase.
    phase_margin : float
        In degrees.
    delay_margin : float
        The dead time that can be added.
    """

    stable: bool
    ms: float
    gain_margin: float
    phase_margin: float
    delay_margin: float


class FrequencyResponse:
    """Precomputed responses of processes sampled at `dt`, for worst-case analysis of many gains."""

    def __init__(self, processes: Sequence[LinearProcess], dt: float, filter_time: float) -> None:
        angles = _build_frequency_grid(processes, dt)
        z = np.asarray((1 + _CONTOUR_OFFSET) * np.exp(1j * angles), dtype=np.complex128)
        decay, rate_gain = compute_derivative_filter(dt, filter_time)
        self.frequencies = angles / dt
        self._responses = np.array(
            [process.evaluate_pulse_transfer_function(dt, z) for process in processes]
        )
        # The responses of the integral and derivative terms, at unit gain.
        self._terms = np.array([dt / (z - 1), rate_gain * (z - 1) / (z - decay)])
        self._response_parts = np.stack([self._responses.real, self._responses.imag], axis=1)
        self._term_parts = np.concatenate([self._terms.real, self._terms.imag])
        self._unstable_pole_counts = np.array(
            [(process.poles.real * dt > _CONTOUR_OFFSET).sum() for process in processes],
            dtype=np.int64,
        )

    def compute_ms(self, gains: Floats, process_indices: Ints | slice = slice(None)) -> Floats:
        """Return the worst-case Ms of each row (kp, ki, kd), or infinity if it is unstable."""
        rows = np.ascontiguousarray(np.atleast_2d(gains), dtype=np.float64)
        peaks = np.empty(len(rows))
        responses = self._response_parts[process_indices]
        unstable_pole_counts = self._unstable_pole_counts[process_indices]
        curves = np.empty((4, len(self.frequencies)))
        _compute_peak_sensitivities(
            responses, self._term_parts, unstable_pole_counts, rows, curves, peaks
        )
        return peaks

    @limit_blas_threads()
    def compute_robustness(self, gains: Gains) -> Robustness:
        """Return the largest Ms and the smallest margins over the processes."""
        ms = float(self.compute_ms(np.array([gains.kp, gains.ki, gains.kd]))[0])
        if math.isinf(ms):
            return Robustness(False, ms, math.nan, math.nan, math.nan)
        loops = self._responses * (gains.kp + np.array([gains.ki, gains.kd]) @ self._terms)
        gain_margin = phase_margin = delay_margin = math.inf
        for loop in loops:
            crossings = _interpolate_at_zeros(loop.imag[1:], loop.real[1:])
            crossings = np.append(crossings, loop.real[-1])
            gain_margins = -1 / crossings[(crossings < 0) & (crossings > -1)]
            gain_margin = min(gain_margin, gain_margins.min(initial=math.inf))
            excess_gain = np.abs(loop) - 1
            phases = _interpolate_at_zeros(excess_gain, np.unwrap(np.angle(-loop))) % (2 * np.pi)
            delay_margins = phases / _interpolate_at_zeros(excess_gain, self.frequencies)
            phase_margins = np.minimum(phases, 2 * np.pi - phases)
            phase_margin = min(phase_margin, np.degrees(phase_margins.min(initial=math.inf)))
            delay_margin = min(delay_margin, delay_margins.min(initial=math.inf))
        return Robustness(True, ms, float(gain_margin), float(phase_margin), float(delay_margin))


def robustness(process: LinearProcess, gains: Gains, dt: float) -> Robustness:
    """Compute the stability, peak sensitivity and margins of a sampled PID loop.

    Stability is decided by the Nyquist criterion, because an unstable loop can have large margins.

    Parameters
    ----------
    process : LinearProcess
    gains : Gains
    dt : float
        The sample period.

    Returns
    -------
    Robustness

    Examples
    --------
    >>> process = LinearProcess.first_order(gain=1, time_constant=5, dead_time=1)
    >>> result = robustness(process, Gains(kp=2.5, ki=0.5), dt=0.01)
    >>> result.stable, round(result.ms, 1), round(result.gain_margin, 1)
    (True, 1.6, 3.1)
    """
    return FrequencyResponse(
        [require_linear_process(process)], dt, gains.filter_time
    ).compute_robustness(gains)


def _build_frequency_grid(processes: Sequence[LinearProcess], dt: float) -> Floats:
    """Return frequencies, in radians per sample, that resolve every loop of the Nyquist curve."""
    max_delay_samples = max(process.dead_time for process in processes) / dt
    roots = np.concatenate([[*process.poles, *process.zeros] for process in processes]) * dt
    resonant_roots = roots[np.abs(roots.real) < 0.1 * roots.imag]
    offsets = np.tan(np.linspace(-1.55, 1.55, 60))
    segments: list[Floats] = [
        np.zeros(1),
        np.geomspace(_CONTOUR_OFFSET / 30, 1e-4, 60),
        np.geomspace(1e-4, np.pi, 450),
        np.linspace(0, np.pi, int(12 * max_delay_samples) + 40),
        *(root.imag + abs(root.real - _CONTOUR_OFFSET) * offsets for root in resonant_roots),
    ]
    return np.unique(np.abs((np.concatenate(segments) + np.pi) % (2 * np.pi) - np.pi))


def _interpolate_at_zeros(signal: Floats, values: Floats) -> Floats:
    """Interpolate `values` at each zero crossing of `signal`."""
    indices = np.flatnonzero(signal[:-1] * signal[1:] < 0)
    fractions = signal[indices] / (signal[indices] - signal[indices + 1])
    return np.asarray(values[indices] + fractions * (values[indices + 1] - values[indices]))


@kernel
def _compute_peak_sensitivities(
    responses: Floats,
    terms: Floats,
    unstable_pole_counts: Ints,
    gains: Floats,
    curves: Floats,
    peaks: Floats,
) -> None:
    """Write each Ms. Real and imaginary parts are separate rows, so that the loops vectorize."""
    pid_real, pid_imag, real, imag = curves[0], curves[1], curves[2], curves[3]
    for row in range(len(gains)):
        kp, ki, kd = gains[row, 0], gains[row, 1], gains[row, 2]
        for index in range(len(real)):
            pid_real[index] = kp + ki * terms[0, index] + kd * terms[1, index]
            pid_imag[index] = ki * terms[2, index] + kd * terms[3, index]
        # Non-negative floats have the order of their bits, and an integer minimum vectorizes.
        min_squared_distance = np.float64(np.inf).view(np.int64)
        for process_index in range(len(responses)):
            process_real, process_imag = responses[process_index, 0], responses[process_index, 1]
            for index in range(len(real)):
                x = 1 + (
                    process_real[index] * pid_real[index] - process_imag[index] * pid_imag[index]
                )
                y = process_real[index] * pid_imag[index] + process_imag[index] * pid_real[index]
                real[index], imag[index] = x, y
                squared_distance = np.float64(abs(x * x + y * y))
                min_squared_distance = min(min_squared_distance, squared_distance.view(np.int64))
            if _count_half_turns(real, imag) != unstable_pole_counts[process_index]:
                min_squared_distance = np.int64(0)
                break
        peaks[row] = 1 / np.sqrt(np.int64(min_squared_distance).view(np.float64))


@inlined
def _count_half_turns(real: Floats, imag: Floats) -> int:
    """Count the half turns about zero of 1 + L, which is real at both ends (Nyquist criterion)."""
    half_turns = (real[0] < 0) * (-1 if imag[1] > 0 else 1)
    half_turns += (real[-1] < 0) * (1 if imag[-2] > 0 else -1)
    for index in range(len(real) - 3):
        was_above, is_above = imag[index + 1] > 0, imag[index + 2] > 0
        cross_product = real[index + 1] * imag[index + 2] - real[index + 2] * imag[index + 1]
        crosses_negative_axis = (was_above != is_above) & ((cross_product > 0) == was_above)
        half_turns += (2 if was_above else -2) if crosses_negative_axis else 0
    return int(half_turns)
