"""The closed loop of a PID and a process, as one compiled step for simulation and training."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from plants.arrays import Floats, Ints
from plants.base import RUNNING, TERMINATED, StepFunction
from plants.errors import require_number
from plants.jit import inlined, kernel, to_unsigned
from plants.lanes import copy_to_stack, map_lanes, view_as_lane
from plants.processes.base import AdvanceFunction, LaneAdvanceFunction, SampledProcess
from plants.protocol import LaneStepFunction
from qcontrol.pid import law
from qcontrol.pid.gain_table import NO_TABLE, GainTable, pack_settings
from qcontrol.pid.gains import Gains
from qcontrol.pid.runtime import MAX_INPUT_MAGNITUDE, set_steady_state

# The parameter vector: the controller settings, these entries, then three multipliers per action.
NOISE, RESOLUTION, RATE_LIMIT, DEAD_BAND = range(law.SETTINGS_SIZE, law.SETTINGS_SIZE + 4)
MOVEMENT_WEIGHT, OVERSHOOT_LIMIT = range(DEAD_BAND + 1, DEAD_BAND + 3)
DIVERGENCE_THRESHOLD, DIVERGENCE_COST, SCALES = range(DEAD_BAND + 3, DEAD_BAND + 6)
# The state vector: the controller state, these entries, then the process vector.
SAMPLE_INDEX, TARGET, STEP_SIZE, LOAD, LOAD_ONSET = range(law.STATE_SIZE, law.STATE_SIZE + 5)
TRUE_OUTPUT, ACTUATOR, LAST_MOVEMENT, IAE, MOVEMENT, PROCESS = range(LOAD_ONSET + 1, LOAD_ONSET + 7)

_OVERSHOOT_WEIGHT = 30.0  # of error beyond the overshoot limit, relative to other error


@dataclass(frozen=True)
class Nonidealities:
    """The nonidealities of the actuator and the sensor.

    Attributes
    ----------
    rate_limit : float
        The actuator's maximum rate of change, per unit of time.
    dead_band : float
        The backlash width: how far the output must reverse before the actuator follows.
    resolution : float
        The quantization step of the measurement.
    """

    rate_limit: float = math.inf
    dead_band: float = 0.0
    resolution: float = 0.0

    def __post_init__(self) -> None:
        if self.rate_limit != math.inf:
            require_number("rate_limit", self.rate_limit, above=0)
        require_number("dead_band", self.dead_band, at_least=0)
        require_number("resolution", self.resolution, at_least=0)


class CostWeights(NamedTuple):
    """The terms of a step's cost other than the absolute error."""

    movement_weight: float = 0.0
    overshoot_limit: float = math.inf  # as a fraction of the step size
    divergence_threshold: float = MAX_INPUT_MAGNITUDE  # an error this large terminates the episode
    divergence_cost: float = 0.0


@inlined
def _select_gains(settings: Floats, parameters: Floats, state: Floats, action: int) -> None:
    row = SCALES + 3 * action
    kp_scale, ki_scale = parameters[to_unsigned(row)], parameters[to_unsigned(row + 1)]
    law.scale_gains(settings, state, kp_scale, ki_scale, parameters[to_unsigned(row + 2)])


@inlined
def _drive_actuator(settings: Floats, state: Floats) -> float:
    """Run the control law and the actuator. Return the process input, with the load."""
    previous_command = state[law.OUTPUT]
    position = command = law.compute_output(settings, state)
    state[LAST_MOVEMENT] = abs(command - previous_command)
    backlash, max_change, previous = settings[DEAD_BAND] / 2, settings[RATE_LIMIT], state[ACTUATOR]
    if backlash or max_change < math.inf:
        position = min(max(previous, command - backlash), command + backlash)
        position = min(max(position, previous - max_change), previous + max_change)
    state[ACTUATOR], load = position, state[LOAD]
    return float(position + (load if state[SAMPLE_INDEX] >= state[LOAD_ONSET] else 0.0))


@inlined
def _measure_output(
    settings: Floats, state: Floats, output: float, noise: float
) -> tuple[float, int]:
    """Run the sensor and update the error. Return the reward and the done flags."""
    error = state[TARGET] - output
    is_bounded = abs(error) < settings[DIVERGENCE_THRESHOLD]
    state[TRUE_OUTPUT] = output if is_bounded else state[TARGET]  # a terminal state stays finite
    measurement, resolution = state[TRUE_OUTPUT] + settings[NOISE] * noise, settings[RESOLUTION]
    if resolution:
        measurement = np.rint(measurement * (1 / resolution)) * resolution
    law.update_error(settings, state, state[TARGET], measurement)
    iae, movement = abs(error) * settings[law.DT], state[LAST_MOVEMENT]
    iae, movement = (iae, movement) if is_bounded else (settings[DIVERGENCE_COST], 0.0)
    state[IAE] += iae
    state[MOVEMENT] += movement
    cost = iae + settings[MOVEMENT_WEIGHT] * movement
    if settings[OVERSHOOT_LIMIT] < math.inf:
        overshoot = -error * math.copysign(1, state[STEP_SIZE])
        excess = overshoot - settings[OVERSHOOT_LIMIT] * abs(state[STEP_SIZE])
        penalty = _OVERSHOOT_WEIGHT * max(excess, 0.0) * settings[law.DT]
        cost += penalty if is_bounded & (state[SAMPLE_INDEX] < state[LOAD_ONSET]) else 0.0
    state[SAMPLE_INDEX] += 1
    return -cost, RUNNING if is_bounded else TERMINATED


@functools.cache
def compile_step(advance: AdvanceFunction) -> StepFunction:
    """Compile the closed-loop step for one kind of process. An action selects gain multipliers."""

    @inlined
    def step_closed_loop(
        parameters: Floats, state: Floats, action: int, disturbance: Floats
    ) -> tuple[float, int]:
        lane = view_as_lane(state)
        if len(parameters) > SCALES:
            _select_gains(parameters, parameters, lane, action)
        output = advance(state[PROCESS:], _drive_actuator(parameters, lane))
        return _measure_output(parameters, lane, output, disturbance[0])

    return step_closed_loop


@functools.cache
def compile_lane_step(advance_lanes: LaneAdvanceFunction) -> LaneStepFunction:
    """Compile the same step for a batch, with one vectorized loop for each of its stages."""

    @kernel
    def step_closed_loop_lanes(
        parameters: Floats,
        states: Floats,
        actions: Ints,
        disturbances: Floats,
        rewards: Floats,
        done_flags: Ints,
        lane_count: int,
    ) -> None:
        # Between the stages, `rewards` holds the process inputs and then the process outputs.
        _control_lanes(parameters, states, actions, rewards, lane_count)
        advance_lanes(states[PROCESS:], rewards, lane_count)
        _measure_lanes(parameters, states, disturbances[0], rewards, done_flags, lane_count)

    return step_closed_loop_lanes


# A vector loop computes both sides of a branch. So each of the next two kernels has a second loop
# for the default options, which it assigns as constants to let LLVM remove the unused sides.


@inlined
def _control_lanes(
    parameters: Floats, states: Floats, actions: Ints, inputs: Floats, lane_count: int
) -> None:
    settings = copy_to_stack(parameters, SCALES)
    if len(parameters) > SCALES:
        map_lanes(_select_gains, lane_count, (settings, parameters), (states, actions), ())
    if settings[law.IS_INTEGRAL_CLAMPED] or settings[DEAD_BAND] or settings[RATE_LIMIT] < math.inf:
        map_lanes(_drive_actuator, lane_count, (settings,), (states,), (inputs,))
    else:
        settings[law.IS_INTEGRAL_CLAMPED], settings[DEAD_BAND] = 0.0, 0.0
        settings[RATE_LIMIT] = math.inf
        map_lanes(_drive_actuator, lane_count, (settings,), (states,), (inputs,))


@inlined
def _measure_lanes(
    parameters: Floats,
    states: Floats,
    noise: Floats,
    values: Floats,
    done_flags: Ints,
    lane_count: int,
) -> None:
    settings, inputs = copy_to_stack(parameters, SCALES), (states, values, noise)
    if settings[RESOLUTION] or settings[OVERSHOOT_LIMIT] < math.inf:
        map_lanes(_measure_output, lane_count, (settings,), inputs, (values, done_flags))
    else:
        settings[RESOLUTION], settings[OVERSHOOT_LIMIT] = 0.0, math.inf
        map_lanes(_measure_output, lane_count, (settings,), inputs, (values, done_flags))


def build_initial_states(
    sampled: SampledProcess,
    outputs: ArrayLike,
    targets: ArrayLike,
    loads: ArrayLike,
    load_onsets: ArrayLike,
    limits: tuple[float, float],
) -> Floats:
    """Return one steady state per row. The setpoint steps to its target after one sample."""
    states = np.zeros((len(sampled.vectors), PROCESS + sampled.vectors.shape[1]))
    states[:, PROCESS:] = sampled.vectors
    states[:, TRUE_OUTPUT], states[:, ACTUATOR] = outputs, np.clip(sampled.inputs, *limits)
    set_steady_state(states, states[:, TRUE_OUTPUT], states[:, ACTUATOR])
    states[:, TARGET], states[:, LOAD], states[:, LOAD_ONSET] = targets, loads, load_onsets
    states[:, STEP_SIZE] = states[:, TARGET] - states[:, TRUE_OUTPUT]
    return states


def pack_parameters(
    gains: Gains,
    dt: float,
    limits: tuple[float, float],
    table: GainTable,
    noise: float,
    hardware: Nonidealities,
    cost_weights: CostWeights,
) -> Floats:
    """Return the parameter vector of the step, with one action for each row of `table`."""
    nonidealities = noise, hardware.resolution, hardware.rate_limit * dt, hardware.dead_band
    settings = pack_settings(gains, dt, limits, table)
    scales = () if table is NO_TABLE else table.scales.ravel()
    return np.concatenate([settings, (*nonidealities, *cost_weights), scales])
