"""The linear model structures that `fit` tries.

Each is a weighted sum of basis responses, so the fit is a separable least-squares problem. Only the
*dynamics* (the lags and the dead time) need a search; the weights (gain, zero, offset and initial
state) follow by linear least squares.
"""

from dataclasses import dataclass

import numpy as np

from plants.arrays import Floats
from qcontrol.identification.responses import simulate_first_order, simulate_second_order
from qcontrol.readers.process_log.identification_data import IdentificationData


@dataclass(frozen=True)
class InitialCondition:
    """The parts of the initial condition that are estimated. With none, it is a steady state.

    Attributes
    ----------
    has_prior_input : bool
        The input before the log differs from its first value.
    has_input_bias : bool
        The first input is not the equilibrium input of an integrating process.
    has_free_state : bool
        The initial states of the lags are estimated.
    has_segment_states : bool
        They are estimated again after each long gap.
    has_trend : bool
        The output has a linear trend. This serves only to test the other parts.
    """

    has_prior_input: bool = False
    has_input_bias: bool = False
    has_free_state: bool = False
    has_segment_states: bool = False
    has_trend: bool = False


STEADY_STATE = InitialCondition()
FREE_STATE = InitialCondition(has_prior_input=True, has_input_bias=True, has_free_state=True)


@dataclass(frozen=True)
class Structure:
    """The form of a transfer function.

    Its dynamics vector is (log time constant, log damping)[:lag_count], then the dead time.
    """

    kind: str
    lag_count: int
    is_integrating: bool = False
    has_zero: bool = False

    @property
    def forced_count(self) -> int:
        """The number of forced responses, which are those to the logged input."""
        return 1 + self.has_zero

    def compute_forced_responses(
        self, time: Floats, switch_times: Floats, levels: Floats, dynamics: Floats
    ) -> Floats:
        """Return the response without dead time, and the response that a zero adds to it."""
        rows = np.empty((2, len(time)))
        lag = float(np.exp(dynamics[0])) if self.lag_count else 0.0
        if self.lag_count == 2:
            damping = np.exp(dynamics[1])
            simulate_second_order(time, switch_times, levels, lag, damping, rows[0], rows[1])
        else:
            simulate_first_order(time, switch_times, levels, lag, rows[0], rows[1])
        return rows[::-1] if self.is_integrating else rows

    def compute_free_responses(self, time: Floats, start_time: float, dynamics: Floats) -> Floats:
        """Return a basis of the zero-input responses of the lags from `start_time`."""
        rows = self.compute_forced_responses(time, np.array([start_time]), np.ones(1), dynamics)
        rows = rows[::-1] if self.is_integrating else rows  # the lag's response comes first
        rows[0] = (time >= start_time) - rows[0]
        return rows[: self.lag_count]

    def build_basis(
        self, data: IdentificationData, dynamics: Floats, initial: InitialCondition
    ) -> Floats:
        """Return the basis responses as rows: forced, constant, trend, then initial-condition."""
        time, dead_time = data.time, dynamics[-1]
        deviations = data.input_levels - data.input_levels[0]
        forced = self.compute_forced_responses(
            time, data.switch_times + dead_time, deviations, dynamics
        )
        rows = [*forced[: self.forced_count], np.ones(len(time))]
        if initial.has_trend or (initial.has_input_bias and self.is_integrating):
            rows.append(time)
        if initial.has_free_state:
            rows.extend(self.compute_free_responses(time, 0.0, dynamics))
        if initial.has_prior_input:
            rows.append(self._compute_prior_response(time, 0.0, dynamics, initial.has_free_state))
        for start_time in time[data.segment_boundaries] if initial.has_segment_states else ():
            rows.extend(self.compute_free_responses(time, start_time, dynamics))
            rows.append(self._compute_prior_response(time, start_time, dynamics, True))
            if self.is_integrating:
                rows.append((time >= start_time).astype(float))
        return np.array(rows)

    def _compute_prior_response(
        self, time: Floats, start_time: float, dynamics: Floats, has_free_state: bool
    ) -> Floats:
        """Return the response to an unlogged input that is within the dead time at `start_time`."""
        if has_free_state or self.is_integrating:
            pulse = np.array([start_time, start_time + dynamics[-1]]), np.array([1.0, 0.0])
            return np.asarray(self.compute_forced_responses(time, *pulse, dynamics)[0])
        step = self.compute_forced_responses(time, dynamics[-1:], np.ones(1), dynamics)[0]
        return np.asarray(1 - step)

    def compute_parameters(self, dynamics: Floats, weights: Floats) -> dict[str, float]:
        """Convert dynamics and weights to the named parameters of the transfer function."""
        parameters = {"slope" if self.is_integrating else "gain": weights[0]}
        parameters |= dict(zip(("time_constant", "damping"), np.exp(dynamics[:-1]), strict=False))
        if self.has_zero:
            time_scale = 1 if self.is_integrating else np.exp(dynamics[0])
            parameters["lead"] = weights[1] / weights[0] * time_scale
        parameters["dead_time"] = dynamics[-1]
        return {name: float(value) for name, value in parameters.items()}


FIRST_ORDER = Structure("first_order", 1)
SECOND_ORDER = Structure("second_order", 2)
SECOND_ORDER_ZERO = Structure("second_order_zero", 2, has_zero=True)
INTEGRATING = Structure("integrating", 0, is_integrating=True)
INTEGRATING_LAG = Structure("integrating_lag", 1, is_integrating=True)
INTEGRATING_ZERO = Structure("integrating_zero", 1, is_integrating=True, has_zero=True)
