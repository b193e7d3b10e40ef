"""Simulation of a closed loop under setpoint steps, load disturbances and parameter changes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from plants.arrays import Floats, require_floats
from plants.errors import InputError, require_number
from plants.processes.base import Process, Range
from plants.processes.nonlinear import NonlinearProcess
from plants.processes.registry import convert_to_process, named_process
from qcontrol.pid import law
from qcontrol.pid.controller import Controller
from qcontrol.pid.gain_table import NO_TABLE
from qcontrol.pid.gains import Gains
from qcontrol.pid.simulation import closed_loop
from qcontrol.pid.simulation.closed_loop import CostWeights, Nonidealities
from qcontrol.pid.simulation.episodes import compile_episode_loop
from qcontrol.pid.simulation.response import Response

MAX_SAMPLES = 50_000_000
_DRIFT_STAGE_COUNT = 100
_IDEAL_HARDWARE, _DEFAULT_COST_WEIGHTS = Nonidealities(), CostWeights()
_get_named_process = functools.cache(named_process)  # so that its initial state is cached too

type Signal = ArrayLike | Mapping[float, float] | Callable[[float], float]


class RunTimeController(Protocol):
    """The part of the `Controller` interface that `simulate` requires."""

    @property
    def dt(self) -> float:
        """The sample period."""

    def reset(self, measurement: float, output: float) -> None:
        """Initialize at steady state."""

    def update(self, setpoint: float, measurement: float) -> float:
        """Return the output for this sample."""


@dataclass(frozen=True)
class Change:
    """A change of the process parameters, as a step or a linear drift.

    Attributes
    ----------
    time, duration : float
        The start time, and the duration of the drift.
    gain, lag, dead_time : float
        Factors on the values of the original process.
    parameters : sequence of float, optional
        New parameters for a nonlinear process.

    Examples
    --------
    When the process gain doubles, the steady-state controller output halves.

    >>> from qcontrol import pid
    >>> controller = pid.Controller(pid.Gains(kp=2, ki=0.3), dt=0.1)
    >>> response = pid.simulate("first-order", controller, 200, changes=[Change(100, gain=2)])
    >>> round(float(response.control[-1]), 2)
    0.5
    """

    time: float
    duration: float = 0.0
    gain: float = 1.0
    lag: float = 1.0
    dead_time: float = 1.0
    parameters: Sequence[float] | None = None


def simulate(
    process: Process,
    controller: RunTimeController,
    duration: float,
    *,
    setpoint: Signal = 1.0,
    start: float = 0.0,
    load: Signal = 0.0,
    noise: float = 0.0,
    hardware: Nonidealities | None = None,
    changes: Sequence[Change] = (),
    seed: int = 0,
) -> Response:
    """Simulate a closed loop that starts at steady state.

    Parameters
    ----------
    process : process, built-in name or python-control system
    controller : Controller, or any object with its `dt`, `reset` and `update`
        A `Controller` runs in compiled code and is not modified. Any other object is reset, then
        called at each sample.
    duration : float
    setpoint, load : float, mapping of time to value, function of time, or array_like
        A number applies from time 0, and an array has one value per sample. The load is added to
        the process input.
    start : float
        The steady-state process output before time 0.
    noise : float
        The standard deviation of the measurement noise.
    hardware : Nonidealities, optional
        The actuator and sensor nonidealities.
    changes : sequence of Change
    seed : int

    Returns
    -------
    Response

    Examples
    --------
    >>> import plants
    >>> process = plants.LinearProcess.first_order(gain=1, time_constant=5, dead_time=1)
    >>> response = simulate(process, Controller(Gains(kp=2.5, ki=0.5), dt=0.01), duration=40)
    >>> round(response.iae, 1), round(response.metrics().overshoot)
    (2.2, 4)
    """
    process = (
        _get_named_process(process) if isinstance(process, str) else convert_to_process(process)
    )
    dt = controller.dt
    sample_count = round(require_number("duration", duration, above=0) / dt) + 1
    if sample_count > MAX_SAMPLES:
        raise InputError(
            f"`duration` / `dt` must be at most {MAX_SAMPLES:,} samples; got {sample_count:,}."
        )
    compiled_controller = controller if type(controller) is Controller else None
    # Any other controller writes its output to the integral of a PID with zero gains.
    pid = compiled_controller or Controller(Gains(0), dt)
    table, start = pid.table or NO_TABLE, require_number("start", start)
    parameters = closed_loop.pack_parameters(
        pid.gains,
        dt,
        pid.limits,
        table,
        require_number("noise", noise, at_least=0),
        hardware or _IDEAL_HARDWARE,
        _DEFAULT_COST_WEIGHTS,
    )
    if changes:
        states, change_events = _build_state_and_events(process, dt, start, pid.limits, changes)
    else:
        states, change_events = _get_initial_state(process, dt, start, pid.limits).copy(), []
    # Step k ends with the measurement at time k dt, so an input at that time belongs to step k + 1.
    events = np.concatenate(
        [
            _build_signal_events("setpoint", setpoint, closed_loop.TARGET, 0, dt, sample_count),
            _build_signal_events("load", load, closed_loop.LOAD, 1, dt, sample_count),
            *change_events,
        ]
    )
    events = events.take(events[:, 0].argsort(kind="stable"), axis=0)
    shape = sample_count + 1, 1
    unit_noise = np.random.default_rng(seed).standard_normal(shape) if noise else np.zeros(shape)
    state, trace = states[0], np.empty((4, sample_count + 1))
    run_episode = compile_episode_loop(process.advance)
    arguments = parameters, table.grid.layout, state, unit_noise, trace
    if compiled_controller:
        run_episode(*arguments, events, 0, sample_count + 1)
    else:
        event_offsets = events[:, 0].searchsorted(np.arange(sample_count + 2))
        controller.reset(start, state[law.OUTPUT])
        for index in range(sample_count + 1):
            if index:
                inputs = float(state[law.SETPOINT]), float(state[law.MEASUREMENT])
                state[law.INTEGRAL] = controller.update(*inputs)
            current_events = events[event_offsets[index] : event_offsets[index + 1]]
            run_episode(*arguments, current_events, index, index + 1)
    return Response(dt, trace[0, :-1], trace[1, :-1], trace[2, :-1], trace[3, 1:])


def _build_signal_events(
    name: str, signal: Signal, entry: int, sample_offset: int, dt: float, sample_count: int
) -> Floats:
    """Return a row (sample, entry, value) for each value of a signal."""
    if isinstance(signal, float | int):
        return np.array([(sample_offset, entry, require_number(name, signal))])
    if callable(signal):
        signal = list(map(signal, (dt * np.arange(sample_count)).tolist()))
    if isinstance(signal, Mapping):
        times, values = require_floats(name, sorted(signal.items())).reshape(-1, 2).T
        if not (times >= 0).all():
            raise InputError(f"The times in `{name}` must be at least 0; got {times.min():g}.")
        samples = np.rint(times / dt)
    else:
        values = require_floats(name, signal)
        if values.shape not in ((), (sample_count,)):
            raise InputError(
                f"`{name}` must be a number, a mapping of time to value, a function of time, or "
                f"{sample_count:,} numbers, one per sample; got shape {values.shape}."
            )
        samples = np.arange(values.size, dtype=np.float64)
    if not (is_finite := np.isfinite(values)).all():
        raise InputError(f"`{name}` must be finite at every sample; got {values[~is_finite][0]}.")
    return np.column_stack([samples + sample_offset, np.full(len(samples), entry), values])


def _get_sample_index(change_time: float, dt: float) -> int:
    return round(require_number("`Change.time`", change_time, at_least=0) / dt)


@functools.lru_cache(maxsize=16)
def _get_initial_state(process: Process, dt: float, start: float, limits: Range) -> Floats:
    """Return the initial state. It is cached, as discretization takes longer than a short run."""
    return _build_state_and_events(process, dt, start, limits, ())[0]


def _build_state_and_events(
    process: Process, dt: float, start: float, limits: Range, changes: Sequence[Change]
) -> tuple[Floats, list[Floats]]:
    """Return the initial state, and the events that overwrite the constants of the process."""
    original = list(process.parameters) if isinstance(process, NonlinearProcess) else []
    # Each stage holds the factors on (gain, lag, dead time), then the nonlinear parameters.
    times, stages = [0.0], [np.array([1.0, 1.0, 1.0, *original])]
    for change in sorted(changes, key=lambda change: change.time):
        factors = {"gain": change.gain, "lag": change.lag, "dead_time": change.dead_time}
        final_stage = [
            require_number(f"`Change.{name}`", factor, above=0) for name, factor in factors.items()
        ]
        parameters = original if change.parameters is None else list(change.parameters)
        if len(parameters) != len(original):
            raise InputError(
                f"`Change.parameters` must have length {len(original)}, as in the process; "
                f"got {len(parameters)}."
            )
        if _get_sample_index(change.time, dt) < _get_sample_index(times[-1], dt):
            raise InputError(
                f"`Change.time` must be at least {times[-1]:g}, as a change cannot start during a "
                f"drift; got {change.time:g}."
            )
        end_time = change.time + require_number("`Change.duration`", change.duration, at_least=0)
        stage_count = _DRIFT_STAGE_COUNT if change.duration else 1
        times += np.linspace(change.time, end_time, stage_count).tolist()
        stages += list(np.linspace(stages[-1], final_stage + parameters, stage_count + 1)[1:])
    schedule = np.array(stages)
    # Discretizing all stages together sizes the delay buffer for the longest dead time.
    sampled = process.discretize_at_steady_state(dt, start, *schedule[:, :3].T)
    constants = sampled.vectors[:, : sampled.constant_count].copy()
    if isinstance(process, NonlinearProcess):
        constants[:, process.parameter_slice] = schedule[:, 3:]
    entries = closed_loop.PROCESS + np.arange(sampled.constant_count)
    events = [
        np.column_stack([np.full(len(entries), _get_sample_index(time, dt) + 1), entries, values])
        for time, values in zip(times[1:], constants[1:], strict=True)
    ]
    return closed_loop.build_initial_states(sampled, start, start, 0.0, 0, limits)[:1], events
