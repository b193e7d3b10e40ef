"""Processes defined by a nonlinear ordinary differential equation."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numba.core.errors import NumbaError, UnsupportedBytecodeError
from scipy import optimize
lazy from scipy.interpolate import CubicSpline

from plants.arrays import Floats
from plants.errors import InputError
from plants.jit import allocating_kernel, inlined
from plants.lanes import copy_to_stack, map_lanes, view_as_lane
from plants.processes.base import (
    FRACTIONAL_DELAY,
    HEADER_SIZE,
    REST_INPUT,
    Process,
    ProcessKernels,
    exchange_input,
    rotate_delay_line,
)
from plants.processes.linear import LinearProcess
from plants.user_code import compile_user_function
lazy from plants.processes.python_control import compile_equations

type Derivative = Callable[[Floats, float, Floats], Any]
type Output = Callable[[Floats, Floats], float]

_SAMPLE_TIME, _PARAMETERS = HEADER_SIZE, HEADER_SIZE + 1  # indices in the process vector
_SPLINE_KNOT_COUNT = 129
# Relative to a state's range. It bounds the embedded Euler step's error; Heun's is far smaller.
_TOLERANCE = 1e-3
_MIN_STEP_FRACTION = 2.0**-10  # as a fraction of the sample time
_MIN_VECTOR_UTILIZATION = 0.4  # below this fraction of unfinished lanes, scalar steps are faster


@inlined
def get_first_state(state: Floats, parameters: Floats) -> float:
    """Return the first state as the output."""
    return float(state[0])


@dataclass(frozen=True, eq=False)
class NonlinearProcess(Process):
    """The model ``x' = derivative(x, u, p)``, ``y = output(x, p)``, with input dead time.

    The attributes of `Process` are keywords. Set `rest_input` near the steady-state input for
    `guess`. The equations are integrated by Heun's method with an adaptive step size.

    Attributes
    ----------
    derivative : callable
        Returns the derivative of each state, as a tuple of floats (fastest) or an array. It is
        compiled with numba.
    guess : sequence of float
        An initial guess for the steady-state solver, within the operating range.
    output : callable
        By default the first state.
    parameters : sequence of float
        Passed as the array `p`.

    Examples
    --------
    >>> def derivative(x, u, p):
    ...     return (u - p[0] * math.sqrt(x[0]),)
    >>> tank = NonlinearProcess(derivative, guess=[1.0], parameters=[0.5], dead_time=2)
    >>> tank.linearized(1.0).poles.real.round(3).tolist()
    [-0.25]
    """

    derivative: Derivative
    guess: Sequence[float]
    output: Output = get_first_state
    parameters: Sequence[float] = ()

    @classmethod
    def from_control(
        cls, system: Any, guess: Sequence[float] | None = None, **options: Any
    ) -> Self:
        """Convert a continuous-time SISO nonlinear system of python-control.

        Its update and output functions are compiled with numba. They must be time-invariant, and
        the output must have no direct feedthrough.
        """
        derivative, output = compile_equations(system)
        return cls(
            derivative, [1.0] * system.nstates if guess is None else guess, output, **options
        )

    @functools.cached_property
    def kernels(self) -> ProcessKernels:
        """The compiled step."""
        return _compile_kernels(*self._equations, len(self.guess), len(self.parameters))

    @property
    def parameter_slice(self) -> slice:
        """The slice of the process vector that contains the parameters."""
        return slice(_PARAMETERS, _PARAMETERS + len(self.parameters))

    def compute_steady_state(self, outputs: Floats) -> tuple[Floats, Floats]:
        """Return the steady states, one per row, and the steady-state inputs for `outputs`."""
        unique_outputs, inverse_indices = np.unique(outputs, return_inverse=True)
        if len(unique_outputs) <= _SPLINE_KNOT_COUNT:
            steady_states = self._solve_steady_states(unique_outputs)[inverse_indices]
        else:
            knots = np.linspace(unique_outputs[0], unique_outputs[-1], _SPLINE_KNOT_COUNT)
            steady_states = CubicSpline(knots, self._solve_steady_states(knots))(outputs)
        return steady_states[:, :-1], steady_states[:, -1]

    def linearized(self, output: float) -> LinearProcess:
        """Return the finite-difference linearization about the steady state at `output`.

        Examples
        --------
        >>> from plants import named_process
        >>> float(named_process("heater").linearized(48.975).rest_input.round(1))
        50.0
        """
        steady_state = self._solve_steady_states(np.array([output]))[0]
        jacobian = optimize.approx_fprime(
            steady_state, self._evaluate_equations, 1e-7 * self._scales
        )
        return LinearProcess(
            jacobian[:-1, :-1],
            jacobian[:-1, -1],
            jacobian[-1, :-1],
            dead_time=self.dead_time,
            rest_input=steady_state[-1],
            rest_output=output,
            name=self.name,
        )

    @functools.cached_property
    def _equations(self) -> tuple[Derivative, Output, bool]:
        """The compiled equations, and whether `derivative` allocates an array."""
        derivative, output = (
            compile_user_function(self.derivative),
            compile_user_function(self.output),
        )
        state, parameters = np.array(self.guess, float), np.array(self.parameters, float)
        try:
            rates = derivative(state, float(self.rest_input), parameters)
            output_value = output(state, parameters)
        except (NumbaError, UnsupportedBytecodeError, IndexError, TypeError, ValueError) as error:
            raise InputError(
                "`derivative` or `output` failed to compile or run. Write derivative(x, u, p) and "
                "output(x, p) with arithmetic, math and NumPy only, and give `guess` a value for "
                f"every state.\n{error}"
            ) from None
        if np.shape(rates) != state.shape or not all(isinstance(rate, float) for rate in rates):
            raise InputError(
                f"`derivative` must return a tuple of {len(state)} floats, one per state; got "
                f"{rates!r}. For one state, write: return (rate,)"
            )
        if not isinstance(output_value, float):
            raise InputError(f"`output` must return one float; got {output_value!r}.")
        return derivative, output, not isinstance(rates, tuple)

    def _evaluate_equations(self, point: Floats) -> Floats:
        derivative, output, _ = self._equations
        state, parameters = point[:-1].copy(), np.array(self.parameters, float)
        return np.array([*derivative(state, point[-1], parameters), output(state, parameters)])

    def _solve_steady_states(self, outputs: Floats) -> Floats:
        """Solve for the state and input at each output, warm-started from the previous one."""
        point = np.array([*self.guess, self.rest_input], dtype=np.float64)
        steady_states = []
        for output in outputs:
            # A long continuation step can diverge on a steep curve, so retry with shorter steps.
            attempts = (
                self._solve_by_continuation(point, output, step_count) for step_count in (1, 8, 64)
            )
            solution = next(
                (steady_state for steady_state in attempts if steady_state is not None), None
            )
            if solution is None:
                raise InputError(
                    f"No steady state of {self.name} was found at output {output:g}. Narrow "
                    "`setpoints`, or set `guess` and `rest_input` closer to a steady state."
                )
            steady_states.append(point := solution)
        return np.array(steady_states)

    def _solve_by_continuation(
        self, point: Floats, output: float, step_count: int
    ) -> Floats | None:
        """Track the steady state from near `point` to `output`. Return None if the solver fails."""
        # Unknowns and equations are scaled to about 1, so that the user's units do not matter.
        sizes = np.maximum(np.abs(point), self._sizes)
        jacobian = optimize.approx_fprime(point, self._evaluate_equations, 1e-7 * sizes)
        weights = 1 / np.maximum(np.abs(jacobian * sizes).max(axis=1), np.finfo(float).tiny)

        def compute_residual(scaled: Floats, target_output: float) -> Floats:
            values = self._evaluate_equations(scaled * sizes)
            values[-1] -= target_output
            return np.asarray(values * weights)

        for target_output in np.linspace(
            self._evaluate_equations(point)[-1], output, step_count + 1
        )[1:]:
            solution = optimize.root(compute_residual, point / sizes, args=(target_output,))
            if not (solution.success or np.abs(solution.fun).max() < 1e-10):
                return None
            point = solution.x * sizes
        return point

    @functools.cached_property
    def _sizes(self) -> Floats:
        """The magnitudes of `guess` and `rest_input`, with 1 in place of zero."""
        sizes = np.abs(np.array([*self.guess, self.rest_input], dtype=np.float64))
        return np.where(sizes > 0, sizes, 1.0)

    @functools.cached_property
    def _scales(self) -> Floats:
        """The typical range of each state and of the input."""
        ranges = np.zeros_like(self._sizes)
        if self.conditions.setpoints:
            ranges = np.ptp(
                self._solve_steady_states(np.linspace(*self.conditions.setpoints, 5)), axis=0
            )
        return np.where(ranges > 1e-6 * self._sizes, ranges, self._sizes)

    def _build_vector_blocks(
        self, dt: float, lag: Floats, fraction: Floats, states: Floats
    ) -> list[Floats]:
        shared_constants = np.tile(
            [*self.parameters, *(1 / _TOLERANCE / self._scales[:-1])], (len(lag), 1)
        )
        state_block = np.hstack([states, np.zeros((len(lag), 3))])  # and the integrator's entries
        return [np.column_stack([dt / lag, shared_constants]), state_block]


@functools.cache
def _compile_kernels(
    derivative: Derivative, output: Output, is_allocating: bool, order: int, parameter_count: int
) -> ProcessKernels:
    """Compile Heun's method, which halves its step size until the error is within tolerance."""
    weight_offset = _PARAMETERS + parameter_count
    state_offset = weight_offset + order
    # The mean input, and two fractions of the sample time: the remainder and the step size.
    input_index, remainder_index, step_index = range(state_offset + order, state_offset + order + 3)
    delay_offset = step_index + 1

    @inlined
    def start_sample(vector: Floats, value: float) -> None:
        older, newer = exchange_input(delay_offset, vector, value)
        vector[input_index] = (
            vector[REST_INPUT] + newer + vector[FRACTIONAL_DELAY] * (older - newer)
        )
        vector[remainder_index] = vector[step_index] = 1.0

    @(allocating_kernel if is_allocating else inlined)
    def attempt_step(vector: Floats) -> None:
        """Take one step, or halve the step size. The remainder becomes NaN on divergence."""
        parameters = copy_to_stack(vector, parameter_count, _PARAMETERS)
        state = copy_to_stack(vector, order, state_offset)
        remainder, step_fraction = vector[remainder_index], vector[step_index]
        step_size = (step_fraction if remainder > 0 else 0.0) * vector[_SAMPLE_TIME]
        start_rates = derivative(state, vector[input_index], parameters)
        euler_state = copy_to_stack(state, order)
        for index in range(order):
            euler_state[index] += step_size * start_rates[index]
        end_rates = derivative(euler_state, vector[input_index], parameters)
        error = 0.0
        for index in range(order):
            error += abs(end_rates[index] - start_rates[index]) * vector[weight_offset + index]
        error *= step_size / 2
        is_accepted = (remainder > 0) & ((error <= 1) | (step_fraction <= _MIN_STEP_FRACTION))
        is_finite = abs(error) < math.inf
        for index in range(order):
            change = step_size * (start_rates[index] + end_rates[index]) / 2
            vector[state_offset + index] = state[index] + (
                change if is_accepted & is_finite else 0.0
            )
        progress = step_fraction if is_finite else math.nan
        vector[remainder_index] = remainder - (progress if is_accepted else 0.0)
        vector[step_index] = step_fraction * (1.0 if is_accepted else 0.5)

    @inlined
    def finish_sample(vector: Floats) -> None:
        while vector[remainder_index] > 0:
            attempt_step(vector)

    @(allocating_kernel if is_allocating else inlined)
    def compute_output(vector: Floats) -> float:
        parameters = copy_to_stack(vector, parameter_count, _PARAMETERS)
        value = output(copy_to_stack(vector, order, state_offset), parameters)
        return float(value + vector[remainder_index])  # which is 0 or NaN

    @inlined
    def advance_nonlinear(vector: Floats, value: float) -> float:
        lane = view_as_lane(vector)
        rotate_delay_line(delay_offset, lane)
        start_sample(lane, value)
        finish_sample(lane)
        return compute_output(lane)

    @inlined
    def advance_nonlinear_lanes(vectors: Floats, values: Floats, lane_count: int) -> None:
        map_lanes(rotate_delay_line, lane_count, (delay_offset,), (vectors,), ())
        map_lanes(start_sample, lane_count, (), (vectors, values), ())
        unfinished_count = lane_count
        while unfinished_count > _MIN_VECTOR_UTILIZATION * lane_count:
            map_lanes(attempt_step, lane_count, (), (vectors,), ())
            unfinished_count = 0
            for lane in range(lane_count):
                unfinished_count += vectors[remainder_index, lane] > 0
        if unfinished_count:
            map_lanes(finish_sample, lane_count, (), (vectors,), ())
        map_lanes(compute_output, lane_count, (), (vectors,), (values,))

    return ProcessKernels(advance_nonlinear, advance_nonlinear_lanes)
