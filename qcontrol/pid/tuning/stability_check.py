"""Simulation-based stability tests of a controller. They are evidence, not proof."""

from dataclasses import dataclass

import numpy as np

from plants.arrays import Floats
from qcontrol.pid import law
from qcontrol.pid.gain_table import NO_TABLE, GainTable
from qcontrol.pid.gains import Gains
from qcontrol.pid.simulation import closed_loop
from qcontrol.pid.tuning.scenario import Episodes, Scenario

MAX_MISMATCH_FACTOR = 6.0
_MISMATCH_FACTORS = np.geomspace(1, MAX_MISMATCH_FACTOR, 38)[1:]  # 5% apart
_GAIN_INDEX, _DEAD_TIME_INDEX = 0, 2  # in the factors on (gain, lags, dead time)
_RUN_LENGTH_EPISODES = 3


@dataclass(frozen=True)
class StabilityTestResult:
    """The results of the stability tests for one controller.

    Attributes
    ----------
    gain_limit, dead_time_limit : float or None
        The factor on the model's gain, or dead time, at which the loop no longer settles. None if
        it settles up to `MAX_MISMATCH_FACTOR`, or if there is no dead time.
    run_count, limit_cycle_count : int
        The number of long, noise-free runs under random model error, and of those that oscillate.
    max_amplitude : float
        The largest peak-to-peak amplitude of those limit cycles.
    switching_fraction : float
        The fraction of steady-state samples at which noise alone changes the gains.
    steady_state_movement : float
        The mean absolute output change per sample at steady state.
    """

    gain_limit: float | None
    dead_time_limit: float | None
    run_count: int
    limit_cycle_count: int
    max_amplitude: float
    switching_fraction: float
    steady_state_movement: float


@dataclass(frozen=True)
class GainSet:
    """One distinct row of a gain table, with its frozen-gain Ms, which is infinite if unstable."""

    scales: tuple[float, float, float]
    bucket_count: int
    time_fraction: float
    ms: float


def compute_settling_band(scenario: Scenario) -> float:
    """Return the peak-to-peak amplitude below which a loop counts as settled."""
    return max(0.02 * scenario.setpoint_span, 4 * scenario.noise, 2 * scenario.hardware.resolution)


def find_limit_cycles(
    scenario: Scenario, initial_states: Floats, gains: Gains, table: GainTable = NO_TABLE
) -> Floats:
    """Return the final peak-to-peak amplitude of each long run that does not settle.

    A monotonic drift counts as settled. A diverged run has an amplitude beyond any band.
    """
    sample_count = _RUN_LENGTH_EPISODES * scenario.step_count
    outputs = scenario.simulate_outputs(initial_states, gains, table, sample_count)
    tail = outputs[:, -scenario.step_count :]
    max_rise = (tail - np.minimum.accumulate(tail, axis=1)).max(axis=1)
    max_fall = (np.maximum.accumulate(tail, axis=1) - tail).max(axis=1)
    amplitudes = np.nan_to_num(np.minimum(max_rise, max_fall), nan=np.inf)
    return np.asarray(amplitudes[amplitudes > compute_settling_band(scenario)])


def sample_limit_cycle_states(scenario: Scenario, rng: np.random.Generator) -> Floats:
    """Sample initial states for the limit-cycle search, with steps and loads over two decades."""
    states = scenario.sample_initial_states(rng, scenario.count_episodes(250_000, 6, 300))
    scales = np.minimum(10 ** rng.uniform(-2, 1, len(states)), 1)
    states[:, closed_loop.STEP_SIZE] *= scales
    states[:, closed_loop.LOAD] *= scales
    states[:, closed_loop.TARGET] = states[:, law.SETPOINT] + states[:, closed_loop.STEP_SIZE]
    return states


def run_stability_tests(
    scenario: Scenario, initial_states: Floats, seed: int, gains: Gains, table: GainTable = NO_TABLE
) -> StabilityTestResult:
    """Test a controller for tolerance of model mismatch, limit cycles and gain chattering."""
    amplitudes = find_limit_cycles(scenario, initial_states, gains, table)
    setpoints = np.linspace(*scenario.setpoints, 5)
    noise = np.random.default_rng(seed).standard_normal((len(setpoints), 2000))
    entries = law.OUTPUT, law.KP_SCALE, law.KI_SCALE, law.KD_SCALE
    steady_episodes = Episodes(scenario.build_initial_states(setpoints, setpoints), noise)
    changes = np.abs(np.diff(scenario.trace_episodes(steady_episodes, entries, gains, table)))
    has_dead_time = bool(scenario.process.dead_time)
    return StabilityTestResult(
        _find_mismatch_limit(scenario, gains, table, _GAIN_INDEX),
        _find_mismatch_limit(scenario, gains, table, _DEAD_TIME_INDEX) if has_dead_time else None,
        len(initial_states),
        len(amplitudes),
        float(amplitudes.max(initial=0)),
        float(changes[1:].any(axis=0).mean()),
        float(changes[0].mean()),
    )


def analyze_gain_sets(
    scenario: Scenario, episodes: Episodes, gains: Gains, table: GainTable
) -> list[GainSet]:
    """Return every distinct row of `table`, in descending order of use in `episodes`."""
    distinct_rows, set_indices, bucket_counts = np.unique(
        table.scales, axis=0, return_inverse=True, return_counts=True
    )
    trace = scenario.trace_episodes(episodes, range(len(table.grid.shape)), gains, table)
    observations = trace.reshape(len(trace), -1).T
    observations = observations[~np.isnan(observations[:, 0])]
    is_steady = (
        np.abs(observations[:, :2]) < (table.steady_error_band, table.steady_rate_band)
    ).all(axis=1)
    state_indices = table.grid.index(observations[~is_steady])
    sample_counts = np.bincount(set_indices[state_indices], minlength=len(distinct_rows))
    sample_counts[(distinct_rows == 1).all(axis=1)] += is_steady.sum()
    peaks = np.zeros(len(distinct_rows))
    np.maximum.at(peaks, set_indices, _compute_bucket_ms(scenario, gains, table))
    return [
        GainSet(
            tuple(distinct_rows[index].tolist()),
            int(bucket_counts[index]),
            sample_counts[index] / len(observations),
            peaks[index],
        )
        for index in np.argsort(-sample_counts, kind="stable")
    ]


def _compute_bucket_ms(scenario: Scenario, gains: Gains, table: GainTable) -> Floats:
    """Return the Ms of each bucket's gains, at the operating points that the bucket covers."""
    rows, response = table.scales * (gains.kp, gains.ki, gains.kd), scenario.frequency_response
    if len(table.grid.shape) <= law.MEASUREMENT or len(scenario.linearizations) == 1:
        return response.compute_ms(rows)
    edges, peaks = table.grid.edges[law.MEASUREMENT], np.empty(len(rows))
    operating_points = [model.rest_output for model in scenario.linearizations]
    point_indices = np.clip(np.searchsorted(operating_points, edges), 0, len(operating_points) - 1)
    bucket_count = len(edges) - 1
    for bucket in range(bucket_count):
        covered = np.arange(point_indices[bucket], point_indices[bucket + 1] + 1)
        peaks[bucket::bucket_count] = response.compute_ms(rows[bucket::bucket_count], covered)
    return peaks


def _find_mismatch_limit(
    scenario: Scenario, gains: Gains, table: GainTable, parameter_index: int
) -> float | None:
    """Return the smallest factor on one model parameter at which a standard step oscillates."""
    initial, target = scenario.standard_step_states[:, [law.SETPOINT, closed_loop.TARGET]].T

    def has_limit_cycle(factor: float) -> bool:
        factors = [factor if index == parameter_index else 1.0 for index in range(3)]
        states = scenario.build_initial_states(initial, target, factors=factors)
        return len(find_limit_cycles(scenario, states, gains, table)) > 0

    # Scan in blocks, without bisection: a loop can oscillate at one factor and settle above it.
    for start in range(0, len(_MISMATCH_FACTORS), 4):
        block = _MISMATCH_FACTORS[start : start + 4]
        if has_limit_cycle(block[-1]):
            return float(next(factor for factor in block if has_limit_cycle(factor)))
    return None
