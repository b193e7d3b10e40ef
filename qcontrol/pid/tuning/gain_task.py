"""The selection of gain multipliers, as a plant that any learner can train on."""

import itertools
import math

import numpy as np

from plants.arrays import Floats, Ints
from plants.base import Axis, Plant
from plants.processes.linear import LinearProcess
from qcontrol.discretizer.grid import Discretizer
from qcontrol.pid import law
from qcontrol.pid.gain_table import GainTable
from qcontrol.pid.gains import Gains
from qcontrol.pid.simulation import closed_loop
from qcontrol.pid.tuning.scenario import Scenario

SCALE_STEP = math.sqrt(2)
# The minimum and maximum multipliers on kp, ki and kd.
SCALE_BOUNDS = ((1 / 4, 16), (1 / 8, 16), (1 / 4, 8))
_ERROR_BUCKETS, _RATE_BUCKETS, _MEASUREMENT_BUCKETS = 13, 7, 6
_STEPWISE_FACTOR = 1.2
_STEADY_BAND_SIGMAS = 2.5  # in standard deviations of the noise
_OUTPUT_FILTER_DEAD_TIMES, _HORIZON_DEAD_TIMES = 2.0, 8.0
_STEADY_OUTPUT_CHANGE = 0.04  # as a fraction of the input span
_POOL_SIZE = 2048  # nominal initial states; each use has new noise


class GainTask(Plant):
    """The tuning episode, in which each action is a set of multipliers on the fixed gains.

    Parameters
    ----------
    scenario : Scenario
    gains : Gains
        The fixed gains.
    rng : numpy.random.Generator
        Samples the initial states of the training episodes.
    grid : Discretizer, optional
        Its axes are a prefix of `law.AXIS_NAMES`. By default it is derived from the process.
    scale_step : float, default sqrt(2)
        The ratio between adjacent multipliers.
    is_stepwise : bool, default False
        An action instead raises, keeps or lowers each current gain by one step.

    Attributes
    ----------
    grid : Discretizer
    scales : ndarray, shape (actions, 3)
    identity_action : int
        The action whose multipliers are all 1.
    neighbours : ndarray
        For each action, the actions one step away in one gain or in all three.
    horizon : int
        The number of samples over which a change of gains affects the cost.
    stress_probability : float
        The probability that an episode comes from a stress corner.
    """

    def __init__(
        self,
        scenario: Scenario,
        gains: Gains,
        rng: np.random.Generator,
        *,
        grid: Discretizer | None = None,
        scale_step: float = SCALE_STEP,
        is_stepwise: bool = False,
    ) -> None:
        self.scenario, self.gains, self.is_stepwise = scenario, gains, is_stepwise
        self.steady_error_band, self.steady_rate_band, self.max_rate = _estimate_signal_ranges(
            scenario, gains
        )
        self.grid = grid or self._build_default_grid()
        multiplier_grids = [
            _build_multiplier_grid((1 / _STEPWISE_FACTOR, _STEPWISE_FACTOR), _STEPWISE_FACTOR)
            if is_stepwise
            else _build_multiplier_grid(bounds if gain else (1, 1), scale_step)
            for gain, bounds in zip((gains.kp, gains.ki, gains.kd), SCALE_BOUNDS, strict=True)
        ]
        self.scales = np.array(list(itertools.product(*multiplier_grids)))
        self.identity_action = int((self.scales == 1).all(axis=1).argmax())
        self.neighbours = _find_neighbours(tuple(map(len, multiplier_grids)))
        self.horizon = _estimate_horizon(scenario, gains)
        self.stress_probability = 0.2
        pools = [scenario.sample_initial_states(rng, _POOL_SIZE)]
        pools += [
            scenario.sample_initial_states(rng, _POOL_SIZE // 4, corner)
            for corner in scenario.stress_corners
        ]
        # A longer dead time needs a longer delay buffer, which is constant at steady state.
        width = max(pool.shape[1] for pool in pools)
        self._state_pool = np.vstack(
            [np.pad(pool, ((0, 0), (0, width - pool.shape[1])), "edge") for pool in pools]
        )
        all_actions = np.arange(len(self.scales))
        action_table = self.build_table(all_actions, Discretizer.uniform(0, 1, len(self.scales)))
        super().__init__(
            closed_loop.compile_step(scenario.process_kernels.advance),
            start=self._sample_state_pool,
            observed=[
                Axis(name, edges[0], edges[-1])
                for name, edges in zip(law.AXIS_NAMES, self.grid.edges, strict=False)
            ],
            actions=[f"kp x{kp:.3g}, ki x{ki:.3g}, kd x{kd:.3g}" for kp, ki, kd in self.scales],
            parameters=scenario.pack_parameters(gains, action_table),
            disturbance=lambda rng, count: rng.standard_normal(count),
            max_steps=scenario.step_count,
            terminates=False,
            name=f"PID on {scenario.process.name}",
        )
        self.lane_step = closed_loop.compile_lane_step(scenario.process_kernels.advance_lanes)

    def build_table(self, actions: Ints, grid: Discretizer | None = None) -> GainTable:
        """Return the gain table with one action per state of `grid`, by default the task's."""
        return GainTable(
            grid or self.grid,
            self.scales[actions],
            self.steady_error_band,
            self.steady_rate_band,
            _OUTPUT_FILTER_DEAD_TIMES * self.scenario.dead_time,
            self.is_stepwise,
        )

    def _sample_state_pool(self, rng: np.random.Generator, count: int) -> Floats:
        is_stressed = rng.random(count) < self.stress_probability
        rows = rng.integers(
            np.where(is_stressed, _POOL_SIZE, 0),
            np.where(is_stressed, len(self._state_pool), _POOL_SIZE),
        )
        return self._state_pool[rows]

    def _build_default_grid(self) -> Discretizer:
        scenario = self.scenario
        # The range must exceed the steady-state band at any noise level.
        max_error = max(1.1 * scenario.setpoint_span, 4 * self.steady_error_band)
        error_edges, rate_edges = Discretizer.logarithmic(
            [self.steady_error_band, self.steady_rate_band],
            [max_error, self.max_rate],
            [_ERROR_BUCKETS, _RATE_BUCKETS],
        ).edges
        # Errors beyond the training range get separate buckets, which keep the fixed gains.
        edges = [np.concatenate([[-2 * max_error], error_edges, [2 * max_error]]), rate_edges]
        if self.is_stepwise:
            return Discretizer(edges, law.AXIS_NAMES[:2])
        if isinstance(scenario.process, LinearProcess):
            fractions = np.array([-1, -_STEADY_OUTPUT_CHANGE, _STEADY_OUTPUT_CHANGE, 1])
            return Discretizer([*edges, scenario.input_span * fractions], law.AXIS_NAMES[:3])
        output_change_edges = scenario.input_span * np.array([-1.0, 1.0])
        measurement_edges = np.linspace(*scenario.setpoints, _MEASUREMENT_BUCKETS + 1)
        return Discretizer([*edges, output_change_edges, measurement_edges], law.AXIS_NAMES)


def _estimate_signal_ranges(scenario: Scenario, gains: Gains) -> tuple[float, float, float]:
    """Return the noise bands of the error and its rate, and the upper end of the rate axis."""
    noise = math.hypot(scenario.noise, scenario.hardware.resolution / math.sqrt(12))
    decay, rate_gain = law.compute_derivative_filter(scenario.dt, gains.filter_time)
    outputs = scenario.simulate_outputs(scenario.standard_step_states, gains)
    peak_rate = float(np.nanmax(np.abs(np.diff(outputs)), initial=1e-9)) / scenario.dt
    noise_band = _STEADY_BAND_SIGMAS * noise
    error_band = max(noise_band, 0.004 * scenario.setpoint_span)
    rate_band = max(noise_band * rate_gain * math.sqrt(2 / (1 + decay)), peak_rate / 100)
    return error_band, rate_band, max(1.5 * peak_rate, 4 * rate_band)


def _estimate_horizon(scenario: Scenario, gains: Gains) -> int:
    """Return the samples in which 80% of a load step's IAE accrues; at least eight dead times."""
    setpoints = scenario.setpoints[0] + scenario.setpoint_span * np.array([0.1, 0.5, 0.9])
    states = scenario.build_initial_states(setpoints, setpoints, load=1e-3 * scenario.input_span)
    states[:, closed_loop.LOAD_ONSET] = 0
    errors = np.abs(scenario.simulate_outputs(states, gains) - setpoints[:, np.newaxis])
    cumulative_errors = errors.cumsum(axis=1)
    recovery_samples = (cumulative_errors < 0.8 * cumulative_errors[:, -1:]).sum(axis=1).min()
    min_horizon = math.ceil(_HORIZON_DEAD_TIMES * scenario.dead_time / scenario.dt) + 4
    return int(np.clip(recovery_samples, min_horizon, 8 * min_horizon))


def _build_multiplier_grid(bounds: tuple[float, float], ratio: float) -> Floats:
    min_exponent, max_exponent = (round(math.log(bound, ratio)) for bound in bounds)
    exponents = range(min_exponent, max_exponent + 1)
    return np.array([round(ratio**exponent, 6) for exponent in exponents], dtype=np.float64)


def _find_neighbours(shape: tuple[int, ...]) -> Ints:
    offsets = np.vstack([np.eye(3, dtype=int), np.ones(3, dtype=int)])
    coordinates = np.array(list(np.ndindex(shape)))[:, np.newaxis] + np.vstack([offsets, -offsets])
    actions = np.ravel_multi_index(tuple(coordinates.T), shape, mode="clip").T
    # Offsets are clipped at the bounds. One that then changes no gain is marked with -1.
    return np.where(actions == np.arange(len(actions))[:, np.newaxis], -1, actions)
