"""The compiled loops that run a closed loop: a batch of episodes, or one episode with events."""

import functools
import math
from collections.abc import Callable, Sequence

import numba
import numpy as np

from plants.arrays import Floats, Ints
from plants.jit import (
    INT_MATRIX,
    INT_VECTOR,
    MATRIX,
    VECTOR,
    get_typed_entry_point,
    inlined,
    kernel,
    to_unsigned,
)
from plants.lanes import LANE_COUNT, allocate_lanes, has_nonzero, load_lane, map_lanes
from plants.processes.base import AdvanceFunction, LaneAdvanceFunction
from plants.protocol import LANE_STEP_FUNCTION_TYPE, LaneStepFunction
from qcontrol.discretizer.lookup import locate_lanes, locate_state
from qcontrol.pid import law
from qcontrol.pid.gain_table import GainTable
from qcontrol.pid.simulation import closed_loop
from qcontrol.pid.simulation.closed_loop import IAE, MOVEMENT, SAMPLE_INDEX, SCALES, TRUE_OUTPUT

_BATCH_SIGNATURE = (
    *(LANE_STEP_FUNCTION_TYPE, VECTOR, MATRIX, MATRIX, MATRIX, INT_VECTOR),
    *(MATRIX, INT_MATRIX, MATRIX, numba.float64[:, :, ::1]),
)


def run_episodes(
    advance_lanes: LaneAdvanceFunction,
    parameters: Floats,
    table: GainTable,
    initial_states: Floats,
    noise: Floats,
    traced_entries: Sequence[int] = (),
) -> tuple[Floats, Floats]:
    """Run one episode per row of `initial_states`, with one sample per column of `noise`.

    Returns
    -------
    totals : ndarray, shape (3, episodes)
        The IAE, the total variation of the output and the cost.
    trace : ndarray, shape (entries, episodes, samples)
        The `traced_entries` of the state after each sample. They are NaN once a loop has diverged.
    """
    totals, trace = np.empty((3, len(noise))), np.empty((len(traced_entries), *noise.shape))
    get_typed_entry_point(_run_batches, _BATCH_SIGNATURE)(
        closed_loop.compile_lane_step(advance_lanes),
        parameters,
        table.grid.layout,
        np.ascontiguousarray(initial_states),
        np.ascontiguousarray(noise),
        np.array(traced_entries, dtype=np.int64),
        allocate_lanes(initial_states.shape[1] + 3),
        allocate_lanes(3, dtype=np.int64),
        totals,
        trace,
    )
    return totals, trace


@kernel
def _run_batches(
    step_lanes: LaneStepFunction,
    parameters: Floats,
    layout: Floats,
    initial_states: Floats,
    noise: Floats,
    entries: Ints,
    float_lanes: Floats,
    integer_lanes: Ints,
    totals: Floats,
    trace: Floats,
) -> None:
    rewards, costs, disturbances = float_lanes[0], float_lanes[1], float_lanes[2:3]
    actions, done_flags, lengths = integer_lanes[0], integer_lanes[1], integer_lanes[2]
    states, sample_count = float_lanes[3:], noise.shape[1]
    for first in range(0, len(noise), LANE_COUNT):
        lane_count, batch_noise = min(LANE_COUNT, len(noise) - first), noise[first:]
        for lane in range(lane_count):
            load_lane(states, lane, initial_states[first + lane])
            costs[lane], lengths[lane] = 0.0, sample_count
        for sample in range(sample_count):
            if len(parameters) > SCALES + 3:
                locate_lanes(layout, states, actions, lane_count)
                for lane in range(LANE_COUNT):
                    actions[lane] = max(actions[lane], 0)
            for lane in range(lane_count):
                disturbances[0, to_unsigned(lane)] = batch_noise[
                    to_unsigned(lane), to_unsigned(sample)
                ]
            step_lanes(parameters, states, actions, disturbances, rewards, done_flags, lane_count)
            for entry in range(len(entries)):
                values, rows = states[entries[entry]], trace[entry, first:]
                for lane in range(lane_count):
                    rows[lane, sample] = (
                        values[lane]
                        if sample < lengths[lane] and not done_flags[lane]
                        else math.nan
                    )
            is_last = sample == sample_count - 1
            map_lanes(_add_cost, lane_count, (), (costs, rewards), (costs,))
            if has_nonzero(done_flags, lane_count) or is_last:
                for lane in range(lane_count):
                    if (done_flags[lane] or is_last) and sample < lengths[lane]:
                        lengths[lane], episode = sample, first + lane
                        totals[0, episode], totals[1, episode] = (
                            states[IAE, lane],
                            states[MOVEMENT, lane],
                        )
                        totals[2, episode] = costs[lane]
                    if done_flags[lane]:  # the lane keeps running, so it must stay finite
                        load_lane(states, lane, initial_states[first + lane])


@inlined
def _add_cost(cost: float, reward: float) -> float:
    return cost - reward


@functools.cache
def compile_episode_loop(advance: AdvanceFunction) -> Callable[..., None]:
    """Compile the loop that advances one `state` in place over the samples `start` to `stop`.

    `events` has rows (sample, entry, value) in time order; each sets an entry of the state before
    that sample. After each sample, the rows of `trace` receive the process output, measurement,
    setpoint and controller output. They are NaN once the loop has diverged.
    """
    step = closed_loop.compile_step(advance)

    @kernel
    def run_episode(
        parameters: Floats,
        layout: Floats,
        state: Floats,
        noise: Floats,
        trace: Floats,
        events: Floats,
        start: int,
        stop: int,
    ) -> None:
        for event in range(len(events) + 1):
            segment_stop = int(min(events[event, 0], stop)) if event < len(events) else stop
            for sample in range(to_unsigned(start), to_unsigned(segment_stop)):
                if not math.isnan(state[SAMPLE_INDEX]):
                    is_unscaled = len(parameters) <= SCALES + 3 or law.is_steady(parameters, state)
                    action = 0 if is_unscaled else locate_state(layout, state)
                    if step(parameters, state, action, noise[sample])[1]:
                        for entry in range(IAE):
                            state[entry] = math.nan
                trace[0, sample], trace[1, sample] = state[TRUE_OUTPUT], state[law.MEASUREMENT]
                trace[2, sample], trace[3, sample] = state[law.SETPOINT], state[law.OUTPUT]
            start = segment_stop
            if event < len(events):
                state[int(events[event, 1])] = events[event, 2]

    return run_episode
