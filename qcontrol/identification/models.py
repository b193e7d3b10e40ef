"""Fitted models: their parameters, their error and their conversion to a process."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from scipy import optimize

from plants.arrays import Floats
from plants.processes.base import Process
from plants.processes.linear import LinearProcess
from qcontrol.identification.linear_search import Candidate, solve_least_squares
from qcontrol.identification.residuals import compute_parameter_half_widths
from qcontrol.identification.structures import (
    FREE_STATE,
    STEADY_STATE,
    InitialCondition,
    Structure,
)
from qcontrol.readers.process_log.identification_data import IdentificationData


@dataclass(frozen=True, eq=False)
class FittedModel(ABC):
    """A model fitted to a log.

    Attributes
    ----------
    kind : str
    parameters : dict
        In the log's units.
    uncertainty : dict
        The half-width of each parameter's 95% confidence interval.
    rmse : float
        The simulation error (output error) over the whole log.
    simulated : ndarray
        The output simulated from the input alone, at the log's times.
    is_initially_steady : bool
        Whether the fit assumes that the log starts at steady state.
    working_range : (float, float)
        The range of outputs in which the log supports the model.
    """

    kind: str
    parameters: dict[str, float]
    uncertainty: dict[str, float]
    rmse: float
    simulated: Floats = field(repr=False)
    is_initially_steady: bool
    working_range: tuple[float, float]

    @property
    def gain_sign(self) -> int:
        """The sign of the gain, or of an integrator's slope."""
        return 1 if next(iter(self.parameters.values())) > 0 else -1

    @abstractmethod
    def process(self, **options: Any) -> Process:
        """Return the model as a process, at steady state in the middle of the log's range.

        `options` are keywords of `plants.processes.base.Process`, such as `conditions`.
        """

    @abstractmethod
    def simulate_output(self, data: IdentificationData) -> Floats:
        """Simulate the output of another run. Only the initial state is fitted to it."""

    @abstractmethod
    def formula(self) -> str:
        """Return the model as one line of text."""


@dataclass(frozen=True, eq=False)
class LinearModel(FittedModel):
    """A transfer function with dead time, about (`equilibrium_input`, `equilibrium_output`)."""

    equilibrium_input: float
    equilibrium_output: float
    _structure: Structure = field(repr=False)
    _dynamics: Floats = field(repr=False)
    _forced_weights: Floats = field(repr=False)

    @classmethod
    def from_candidate(cls, candidate: Candidate, data: IdentificationData) -> Self:
        """Create the model of `data` from a candidate that may be fitted to a window of it."""
        full = candidate if candidate.data is data else _extend_candidate(candidate, data)
        structure, weights = full.structure, full.simulation_weights
        simulated = weights @ full.basis
        low, high = float(data.output.min()), float(data.output.max())
        midpoint = (low + high) / 2
        if not structure.is_integrating:
            offset = (midpoint - weights[structure.forced_count]) / weights[0]
        elif full.initial.has_input_bias:
            offset = -weights[structure.forced_count + 1] / weights[0]
        else:
            offset = 0.0
        parameters = structure.compute_parameters(full.dynamics, weights)
        return cls(
            structure.kind,
            parameters,
            dict(zip(parameters, _compute_uncertainty(candidate).tolist(), strict=True)),
            math.sqrt(np.mean((data.output - simulated) ** 2)),
            simulated,
            replace(full.initial, has_segment_states=False) == STEADY_STATE,
            (low, high),
            float(data.input_levels[0] + offset),
            midpoint,
            structure,
            full.dynamics,
            weights[: structure.forced_count],
        )

    def compute_coefficients(self) -> tuple[list[float], list[float]]:
        """Return the numerator and the denominator, highest power first."""
        parameters, lag_count = self.parameters, self._structure.lag_count
        gain, lag = float(self._forced_weights[0]), parameters.get("time_constant", 0.0)
        numerator = [gain * parameters["lead"], gain] if "lead" in parameters else [gain]
        terms = [lag**2, 2 * parameters["damping"] * lag] if lag_count == 2 else [lag] * lag_count
        return numerator, [*terms, 1.0] + [0.0] * self._structure.is_integrating

    def process(self, **options: Any) -> LinearProcess:
        """Return the model as a process, at steady state in the middle of the log's range."""
        equilibrium = {"rest_input": self.equilibrium_input, "rest_output": self.equilibrium_output}
        return LinearProcess.from_coefficients(
            *self.compute_coefficients(), self.parameters["dead_time"], **(equilibrium | options)
        )

    def simulate_output(self, data: IdentificationData) -> Floats:
        """Simulate the output of another run. Only the initial state is fitted to it."""
        structure = self._structure
        initial = InitialCondition(has_prior_input=True, has_free_state=True)
        basis = structure.build_basis(data, self._dynamics, initial)
        forced = self._forced_weights @ basis[: structure.forced_count]
        bias = self._forced_weights[0] * (data.input_levels[0] - self.equilibrium_input)
        forced += bias * data.time if structure.is_integrating else self.equilibrium_output + bias
        free = basis[structure.forced_count + (not structure.is_integrating) :]
        return np.asarray(forced + solve_least_squares(free, data.output - forced) @ free)

    def formula(self) -> str:
        """Return the transfer function as text."""
        parameters = self.parameters
        lag, damping = parameters.get("time_constant"), parameters.get("damping")
        numerator = f"{self._forced_weights[0]:.4g}"
        if "lead" in parameters:
            numerator += f" ({parameters['lead']:.4g} s + 1)"
        if parameters["dead_time"]:
            numerator += f" exp(-{parameters['dead_time']:.4g} s)"
        factors = ["s"] * self._structure.is_integrating
        if lag and damping and damping < 1:
            factors.append(f"({lag**2:.4g} s^2 + {2 * damping * lag:.4g} s + 1)")
        elif lag and damping:
            ratio = damping + math.sqrt(damping**2 - 1)
            factors += [f"({lag * ratio:.4g} s + 1)", f"({lag / ratio:.4g} s + 1)"]
        elif lag:
            factors.append(f"({lag:.4g} s + 1)")
        denominator = factors[0] if len(factors) == 1 else f"({' '.join(factors)})"
        return f"{numerator} / {denominator}"


def _extend_candidate(candidate: Candidate, data: IdentificationData) -> Candidate:
    """Apply a window's dynamics to all of `data`, whose initial condition may differ."""
    has_segment_states = candidate.initial.has_segment_states
    steady, free = (
        replace(
            candidate,
            data=data,
            initial=replace(initial, has_segment_states=has_segment_states),
            instruments=None,
        )
        for initial in (STEADY_STATE, FREE_STATE)
    )
    if candidate.prefilter:
        return free
    return free if 1.02 * free.error < steady.error else steady


def _compute_uncertainty(candidate: Candidate) -> Floats:
    size = len(candidate.dynamics)

    def compute_parameters(point: Floats) -> Floats:
        parameters = candidate.structure.compute_parameters(point[:size], point[size:])
        return np.array([*parameters.values()])

    point = np.concatenate([candidate.dynamics, candidate.weights])
    steps = 1e-6 * (np.abs(point) + (point == 0))
    steps[: size - 1] = 1e-6
    jacobian = candidate.apply_weighting(candidate.compute_jacobian())
    return compute_parameter_half_widths(
        jacobian if candidate.instruments is None else jacobian @ candidate.instruments,
        candidate.apply_prefilter(candidate.residual),
        optimize.approx_fprime(point, compute_parameters, steps),
    )
