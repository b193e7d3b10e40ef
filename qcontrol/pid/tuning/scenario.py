"""The tuning scenario: the episodes on which every controller is trained and evaluated."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import qmc

from plants.arrays import Floats
from plants.processes.base import Process, ProcessKernels, Range
from plants.processes.linear import LinearProcess
from qcontrol.pid.gain_table import NO_TABLE, GainTable
from qcontrol.pid.gains import Gains
from qcontrol.pid.simulation import closed_loop
from qcontrol.pid.simulation.closed_loop import CostWeights, Nonidealities
from qcontrol.pid.simulation.episodes import run_episodes
from qcontrol.pid.stability import FrequencyResponse

MAX_MODEL_ERROR = 0.2
MAX_LOAD_FRACTION = 0.15  # of the input span
OVERSHOOT_TOLERANCE = 0.002
_DIVERGENCE_SPANS = 20  # an error of this many setpoint spans terminates an episode
_OPERATING_POINT_COUNT = 25
# Initial and final setpoints, as fractions of the setpoint range.
_STANDARD_STEPS = ((0, 1), (1, 0), (0, 0.2), (0.2, 0), (0.8, 1), (1, 0.8), (0.3, 0.7), (0.7, 0.3))


@dataclass(frozen=True)
class Corner:
    """A corner case of model mismatch, applied in addition to the random model error."""

    name: str
    gain: float = 1.0
    dead_time: float = 1.0
    model_index: int = 0


NOMINAL_CORNER = Corner("unseen episodes")
# The names are keys of the JSON output.
STRESS_CORNERS = (Corner("gain x1.5, dead time x1.3", 1.5, 1.3), Corner("gain x0.6", 0.6))


@dataclass(frozen=True)
class Episodes:
    """Initial states and standard normal measurement noise, with one row per episode."""

    initial_states: Floats
    noise: Floats


@dataclass(frozen=True)
class Scores:
    """Each episode's integrated absolute error, total variation of the output, and cost."""

    iae: Floats
    movement: Floats
    cost: Floats


@dataclass(frozen=True, eq=False)
class Scenario:
    """A process and the distribution of its tuning episodes. `design_scenario` builds one.

    An episode starts at steady state at a random setpoint and steps to another. Halfway, a load
    step enters at the process input. Gain, lags and dead time each have up to 20% model error.

    Attributes
    ----------
    models : sequence of Process
        The nominal process, then any other plausible models of its log.
    dt : float
    limits, setpoints : (float, float)
    input_span : float
        The width of `limits`, or an estimate if the output is unlimited. It scales the loads.
    noise : float
    dead_time : float
        The effective dead time, which sets the time scale of the scenario.
    filter_time : float
    movement_weight : float
        The cost is the IAE plus this weight times the total variation of the output.
    step_count : int
        The number of samples in an episode.
    overshoot_limit : float
        As a fraction of the step size.
    hardware : Nonidealities
    """

    models: Sequence[Process]
    dt: float
    limits: Range
    setpoints: Range
    input_span: float
    noise: float
    dead_time: float
    filter_time: float
    movement_weight: float
    step_count: int
    overshoot_limit: float = math.inf
    hardware: Nonidealities = field(default_factory=Nonidealities)

    @property
    def process(self) -> Process:
        """The nominal model, on which costs are reported."""
        return self.models[0]

    @property
    def setpoint_span(self) -> float:
        """The width of the setpoint range."""
        return self.setpoints[1] - self.setpoints[0]

    @functools.cached_property
    def linearizations(self) -> list[LinearProcess]:
        """The nominal process, linearized at operating points across the setpoint range."""
        return linearize_over_range(self.process, self.setpoints)

    @functools.cached_property
    def frequency_response(self) -> FrequencyResponse:
        """Every model at every operating point. The Ms limit must hold on all of them."""
        alternatives = [
            linearization
            for model in self.models[1:]
            for linearization in linearize_over_range(model, self.setpoints)
        ]
        return FrequencyResponse(self.linearizations + alternatives, self.dt, self.filter_time)

    @functools.cached_property
    def simulated_models(self) -> list[Process]:
        """The models that episodes can run on. They share the compiled step of the first."""
        linear_models = [model for model in self.models if isinstance(model, LinearProcess)]
        if len(self.models) == 1 or self.process not in linear_models:
            return [self.process]
        max_order = max(len(model.a) for model in linear_models)
        return [model.pad_to_order(max_order) for model in linear_models]

    @property
    def stress_corners(self) -> list[Corner]:
        """The corners of the stress test."""
        alternatives = enumerate(self.simulated_models[1:], start=1)
        return [
            *STRESS_CORNERS,
            *(Corner(f"the {model.name} fit", model_index=index) for index, model in alternatives),
        ]

    @property
    def process_kernels(self) -> ProcessKernels:
        """The compiled step of the process."""
        return self.simulated_models[0].kernels

    @functools.cached_property
    def standard_step_states(self) -> Floats:
        """Initial states for large and small steps in both directions, on the nominal model."""
        initial, target = self.setpoints[0] + self.setpoint_span * np.array(_STANDARD_STEPS).T
        return self.build_initial_states(initial, target)

    def pack_parameters(self, gains: Gains, table: GainTable = NO_TABLE) -> Floats:
        """Return the parameter vector of the closed-loop step for a controller."""
        threshold = _DIVERGENCE_SPANS * self.setpoint_span
        cost_weights = CostWeights(
            self.movement_weight,
            self.overshoot_limit,
            threshold,
            threshold * self.dt * self.step_count,
        )
        return closed_loop.pack_parameters(
            gains, self.dt, self.limits, table, self.noise, self.hardware, cost_weights
        )

    def build_initial_states(
        self,
        initial: ArrayLike,
        target: ArrayLike,
        load: ArrayLike = 0.0,
        factors: Sequence[ArrayLike] = (1.0, 1.0, 1.0),
        model_index: int = 0,
    ) -> Floats:
        """Return initial states for setpoint steps, with `factors` on (gain, lags, dead time)."""
        initial = np.broadcast_arrays(np.atleast_1d(initial), target, load, *factors)[0]
        sampled = self.simulated_models[model_index].discretize_at_steady_state(
            self.dt, initial, *factors
        )
        return closed_loop.build_initial_states(
            sampled, initial, target, load, self.step_count // 2, self.limits
        )

    def sample_initial_states(
        self, rng: np.random.Generator, count: int, corner: Corner = NOMINAL_CORNER
    ) -> Floats:
        """Sample initial states from a scrambled Halton sequence, which reduces the variance."""
        points = qmc.Halton(6, rng=rng).random(count).T
        initial, target = self.setpoints[0] + self.setpoint_span * points[:2]
        load = MAX_LOAD_FRACTION * self.input_span * (2 * points[2] - 1)
        gain, lag, dead_time = 1 + MAX_MODEL_ERROR * (2 * points[3:] - 1)
        factors = gain * corner.gain, lag, dead_time * corner.dead_time
        return self.build_initial_states(initial, target, load, factors, corner.model_index)

    def sample_episodes(
        self, rng: np.random.Generator, count: int, corner: Corner = NOMINAL_CORNER
    ) -> Episodes:
        """Sample the initial states and the measurement noise of `count` episodes."""
        initial_states = self.sample_initial_states(rng, count, corner)
        return Episodes(initial_states, rng.standard_normal((count, self.step_count)))

    def score_episodes(
        self, episodes: Episodes, gains: Gains, table: GainTable = NO_TABLE
    ) -> Scores:
        """Run a controller on `episodes`. The cost includes the overshoot penalty."""
        return Scores(*self._run_episodes(episodes, (), gains, table)[0])

    def trace_episodes(
        self, episodes: Episodes, entries: Sequence[int], gains: Gains, table: GainTable = NO_TABLE
    ) -> Floats:
        """Return `entries` of the closed-loop state, with shape (entries, episodes, samples)."""
        return self._run_episodes(episodes, entries, gains, table)[1]

    def _run_episodes(
        self, episodes: Episodes, entries: Sequence[int], gains: Gains, table: GainTable
    ) -> tuple[Floats, Floats]:
        advance_lanes, parameters = (
            self.process_kernels.advance_lanes,
            self.pack_parameters(gains, table),
        )
        return run_episodes(
            advance_lanes, parameters, table, episodes.initial_states, episodes.noise, entries
        )

    def simulate_outputs(
        self,
        initial_states: Floats,
        gains: Gains,
        table: GainTable = NO_TABLE,
        sample_count: int | None = None,
    ) -> Floats:
        """Return the process output without measurement noise, with shape (episodes, samples)."""
        noise = np.zeros((len(initial_states), sample_count or self.step_count))
        episodes = Episodes(initial_states, noise)
        return np.asarray(self.trace_episodes(episodes, [closed_loop.TRUE_OUTPUT], gains, table)[0])

    def measure_overshoot(self, gains: Gains, table: GainTable = NO_TABLE) -> float:
        """Return the largest overshoot over the standard steps, as a fraction of the step size."""
        states = self.standard_step_states
        outputs = self.simulate_outputs(states, gains, table, self.step_count // 2)
        overshoot = (outputs - states[:, [closed_loop.TARGET]]) / states[:, [closed_loop.STEP_SIZE]]
        return max(float(np.nan_to_num(overshoot.max(), nan=_DIVERGENCE_SPANS)), 0.0)

    def count_episodes(self, sample_budget: float, minimum: int, maximum: int) -> int:
        """Return the number of episodes that fit in `sample_budget`, clipped to the bounds."""
        return int(np.clip(sample_budget // self.step_count, minimum, maximum))


def linearize_over_range(process: Process, setpoints: Range) -> list[LinearProcess]:
    """Linearize a process at evenly spaced operating points. A linear process needs only one."""
    count = 1 if isinstance(process, LinearProcess) else _OPERATING_POINT_COUNT
    return [process.linearized(output) for output in np.linspace(*setpoints, count)]
