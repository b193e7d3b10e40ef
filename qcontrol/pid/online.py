"""Online adaptation of the loop gain, with a fallback to the fixed gains."""

import math
from collections import deque

import numpy as np

from plants.arrays import Floats
from plants.errors import InputError, require_number
from plants.processes.base import Process
from plants.processes.registry import convert_to_process
from qcontrol.pid import rules
from qcontrol.pid.controller import Controller
from qcontrol.pid.gain_table import NO_TABLE
from qcontrol.pid.simulation.simulator import Change, simulate

_SCALE_STEP = 2**0.25
_WINDOW_DEAD_TIMES = 12
_MIN_STEP_SIZE = 8  # in steady-state error bands
_LEARNING_RATE = 0.6
_MAX_SCALE_INCREASE = math.sqrt(2)
_MAX_RELATIVE_RESIDUAL = 0.15  # of the step size; a gain change cannot explain a larger residual
_LOAD_ONSET_COUNT = 60
_MAX_COST_RATIO = 1.25
_OSCILLATION_HALF_CYCLES = 5  # this many without decay count as a sustained oscillation


class OnlineController(Controller):
    """An adaptive controller that learns one additional multiplier on all gains at run time.

    After each setpoint step from steady state, it replays its outputs through the model once for
    each candidate multiplier, with the process gain that this multiplier would cancel. Each
    candidate's value is updated towards the negative residual. One step therefore updates all
    values, and no exploration disturbs the process.

    It falls back to the fixed gains, never scaled up, on a sustained oscillation or when steps
    cost more than the fixed PID would on the best-fitting model. It re-enables the table after a
    step that settles.

    Parameters
    ----------
    controller : Controller
        A controller with a learned table. It is not modified.
    process : LinearProcess or NonlinearProcess
        The model that it was tuned on.
    bounds : (float, float), default (0.25, 4)
        The minimum and maximum multiplier.

    Attributes
    ----------
    scale : float
        The current multiplier.
    candidate_scales, action_values : ndarray
        The candidate multipliers and their values.
    fallback : str
        Why the fixed gains are in use: "oscillation" or "rising cost". Otherwise empty.

    Examples
    --------
    The process gain doubles, and the multiplier compensates. `tune` normally supplies the table.

    >>> import plants
    >>> from qcontrol import Discretizer, pid
    >>> from qcontrol.pid.gain_table import GainTable
    >>> process = plants.LinearProcess.first_order(gain=1, time_constant=5, dead_time=1)
    >>> table = GainTable(Discretizer([[-1, 1]]), [[1, 1, 1]], 0.005, 0.005, 2)
    >>> controller = pid.Controller(pid.rules.simc(process, 0.1), 0.1, table=table)
    >>> online = pid.OnlineController(controller, process)
    >>> changes = [pid.Change(time=0, gain=2)]
    >>> _ = pid.simulate(process, online, 60, setpoint={0: 0, 5: 1}, changes=changes)
    >>> round(online.scale, 2)
    0.5
    """

    def __init__(
        self, controller: Controller, process: Process, bounds: tuple[float, float] = (0.25, 4.0)
    ) -> None:
        if controller.table is None:
            raise InputError(
                f"`controller` must have a learned table; got {controller}. Load adaptive.json."
            )
        min_scale = require_number("`bounds[0]`", bounds[0], above=0, at_most=1)
        max_scale = require_number("`bounds[1]`", bounds[1], at_least=1)
        min_exponent, max_exponent = (
            math.trunc(round(math.log(scale, _SCALE_STEP), 6)) for scale in (min_scale, max_scale)
        )
        self.process = convert_to_process(process)
        self.candidate_scales = _SCALE_STEP ** np.arange(min_exponent, max_exponent + 1.0)
        self.action_values = -1e-3 * np.abs(np.log(self.candidate_scales))
        self.scale, self.fallback = 1.0, ""
        self._error_band, self._cost_ratio = controller.table.steady_error_band, 1.0
        super().__init__(**controller._get_parameters())

    def reset(self, measurement: float, output: float = 0.0) -> None:
        """Initialize at steady state. The learned values are kept."""
        super().reset(measurement, output)
        self._setpoint = measurement
        self._steady_sample_count = 0
        self._window: list[tuple[float, float]] = []
        self._window_length = 0  # 0 while no step is being recorded
        self._operating_point = measurement, output
        self._error_peaks: deque[float] = deque([0.0], maxlen=_OSCILLATION_HALF_CYCLES + 1)

    def update(self, setpoint: float, measurement: float) -> float:
        """Return the output for this sample, and learn from the sample."""
        previous_output = self.output
        output = super().update(setpoint, measurement)
        if self.fault:
            self._window_length = 0
            if self.timed_out:
                self._steady_sample_count = 0
            return output
        if setpoint != self._setpoint:
            self._start_step(setpoint, measurement, previous_output)
        self._detect_oscillation(setpoint - measurement)
        is_steady = abs(setpoint - measurement) < _MIN_STEP_SIZE / 2 * self._error_band
        self._steady_sample_count = self._steady_sample_count + 1 if is_steady else 0
        if self._window_length:
            self._window.append((measurement, output))
            if len(self._window) == self._window_length:
                self._update_scale(*np.array(self._window).T)
                self._window_length = 0
        return output

    def track(self, setpoint: float, measurement: float, output: float) -> None:
        """Track a manual output. Learning is suspended in manual mode."""
        super().track(setpoint, measurement, output)
        self._window_length = self._steady_sample_count = 0

    def _start_step(self, setpoint: float, measurement: float, output: float) -> None:
        is_large = abs(setpoint - self._setpoint) > _MIN_STEP_SIZE * self._error_band
        self._window, self._window_length = [], 0
        if is_large:
            self._error_peaks.extend([0.0] * _OSCILLATION_HALF_CYCLES)
        if is_large and self._steady_sample_count:
            dead_time = rules.half_rule(self.process.linearized(self._setpoint), self.dt).dead_time
            self._operating_point = measurement, output
            self._window_length = math.ceil(_WINDOW_DEAD_TIMES * dead_time / self.dt)
        self._setpoint = setpoint

    def _detect_oscillation(self, error: float) -> None:
        if abs(error) < 2 * self._error_band:
            return
        if error * self._error_peaks[-1] > 0:
            self._error_peaks[-1] = max(self._error_peaks[-1], error, key=abs)
            return
        amplitudes = [abs(peak) for peak in self._error_peaks][-_OSCILLATION_HALF_CYCLES:]
        is_sustained = (
            len(amplitudes) == _OSCILLATION_HALF_CYCLES
            and min(amplitudes) > 0
            and amplitudes[-1] > 0.6 * amplitudes[0]
        )
        self._error_peaks.append(error)
        if is_sustained and self._steady_sample_count < self._max_samples_between_peaks:
            self._set_fallback("oscillation")

    @property
    def _max_samples_between_peaks(self) -> float:
        """A longer steady interval indicates separate disturbances, not a limit cycle."""
        assert self.table is not None
        return 5 * self.table.output_change_time / self.dt

    def _update_scale(self, measurements: Floats, outputs: Floats) -> None:
        residuals, has_load = self._compute_residuals(measurements, outputs)
        step_size = abs(self._setpoint - self._operating_point[0])
        if residuals.min() < _MAX_RELATIVE_RESIDUAL * step_size + self._error_band:
            rewards = -np.minimum(residuals / step_size, 1)
            self.action_values += _LEARNING_RATE * (rewards - self.action_values)
        # A decrease is safe to apply at once; an increase is rate-limited over several steps.
        is_allowed = self.candidate_scales <= self.scale * _MAX_SCALE_INCREASE * 1.001
        best_index = np.where(is_allowed, self.action_values, -np.inf).argmax()
        best_scale = self.candidate_scales[best_index]
        # The cost under the previous multiplier is no estimate of the cost under a different one.
        if self.fallback or abs(math.log(best_scale / self.scale, _SCALE_STEP)) > 1.5:
            self._cost_ratio = 1.0
        elif not has_load:
            cost_ratio = self._compute_cost_ratio(measurements, 1 / best_scale)
            self._cost_ratio += _LEARNING_RATE * (cost_ratio - self._cost_ratio)
        self.scale = float(best_scale)
        if self._cost_ratio > _MAX_COST_RATIO:
            self._set_fallback("rising cost")
        elif self._steady_sample_count or not self.fallback:
            self._set_fallback("")
        else:
            self._set_fallback(self.fallback)

    def _compute_residuals(self, measurements: Floats, outputs: Floats) -> tuple[Floats, bool]:
        """Return the model's RMS residual for each candidate, and whether a load was detected.

        The best-fitting single load step is projected out of each residual.
        """
        initial_measurement, initial_output = self._operating_point

        def simulate_open_loop(gain: float, input_changes: Floats) -> Floats:
            sampled = self.process.discretize_at_steady_state(
                self.dt, initial_measurement, gain=gain
            )
            vector, inputs = sampled.vectors[0], sampled.inputs[0] + input_changes
            return np.array([self.process.advance(vector, value) for value in inputs])

        input_changes = outputs[:-1] - initial_output
        sample_count = len(input_changes)
        errors = np.array(
            [
                measurements[1:] - simulate_open_loop(1 / scale, input_changes)
                for scale in self.candidate_scales
            ]
        )
        small_step = np.full(sample_count, 1e-3 * np.abs(input_changes).max())
        step_response = simulate_open_loop(1.0, small_step) - initial_measurement
        onsets = range(0, sample_count, max(1, sample_count // _LOAD_ONSET_COUNT))
        loads = np.array([np.pad(step_response, (onset, 0))[:sample_count] for onset in onsets])
        loads /= np.linalg.norm(loads, axis=1, keepdims=True) + 1e-300
        total_squares = np.nan_to_num((errors**2).sum(axis=1), nan=np.inf)
        explained_squares = np.nan_to_num((errors @ loads.T) ** 2).max(axis=1)
        residuals = np.sqrt(np.maximum(total_squares - explained_squares, 0) / sample_count)
        residual_without_load = np.sqrt(total_squares.min() / sample_count)
        return residuals, bool(residual_without_load > 3 * residuals.min() + self._error_band)

    def _compute_cost_ratio(self, measurements: Floats, gain: float) -> float:
        """Return the measured IAE over that of the fixed PID on the model scaled by `gain`."""
        initial_measurement, initial_output = self._operating_point
        steady_input = self.process.discretize_at_steady_state(self.dt, initial_measurement).inputs[
            0
        ]
        # This load gives the scaled model the same steady state as the process.
        scaled_model = self.process.discretize_at_steady_state(
            self.dt, initial_measurement, gain=gain
        )
        load = scaled_model.inputs[0] - steady_input
        low, high = (limit - initial_output + steady_input + load for limit in self.limits)
        baseline = simulate(
            self.process,
            Controller(self.gains, self.dt, (low - load, high - load)),
            (len(measurements) - 1) * self.dt,
            setpoint=self._setpoint,
            start=initial_measurement,
            load=load,
            changes=[Change(0, gain=gain)],
        )
        noise_floor = self._error_band * len(measurements)
        actual, expected = (
            np.abs(self._setpoint - signal).sum() for signal in (measurements, baseline.output)
        )
        return float(np.nan_to_num((actual + noise_floor) / (expected + noise_floor)))

    def _set_fallback(self, reason: str) -> None:
        self.fallback = reason
        table = NO_TABLE if reason or self.table is None else self.table
        self._configure_law(table, min(self.scale, 1.0) if reason else self.scale)
