"""Linear processes, with exact zero-order-hold discretization and fractional dead time."""

import functools
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import linalg

from plants.arrays import Floats
from plants.blas import limit_blas_threads
from plants.errors import InputError
from plants.jit import inlined, to_unsigned
from plants.lanes import map_lanes, view_as_lane
from plants.processes.base import (
    HEADER_SIZE,
    Process,
    ProcessKernels,
    exchange_input,
    rotate_delay_line,
    split_dead_time,
)

type Complexes = NDArray[np.complex128]

MAX_ORDER = 30


@dataclass(frozen=True, eq=False)
class LinearProcess(Process):
    """The state-space model ``x' = a x + b u``, ``y = c x + d u``, with input dead time.

    Its variables are deviations from a steady state. Create one with `first_order`, `second_order`,
    `integrating`, `from_coefficients` or `from_control`. Each accepts the attributes of `Process`,
    and `rest_output`, as keywords.

    Attributes
    ----------
    a, b, c, d : ndarray, ndarray, ndarray, float
    period : float, optional
        The sample time of a discrete-time system, for which `a` and `b` give the next state.
    rest_output : float
        The steady-state output for `rest_input`.

    References
    ----------
    Astrom and Wittenmark (1997), Computer-Controlled Systems, 3rd ed., chapter 2.

    Examples
    --------
    >>> process = LinearProcess.from_coefficients([2], [10, 1], dead_time=1)
    >>> process.poles.real.round(6).tolist()
    [-0.1]
    """

    a: Floats
    b: Floats
    c: Floats
    d: float = 0.0
    period: float | None = None
    rest_output: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.a) > MAX_ORDER:
            raise InputError(f"The model order must be at most {MAX_ORDER}; got {len(self.a)}.")
        if not all(np.isfinite(part).all() for part in (self.a, self.b, self.c, self.d)):
            raise InputError("The state-space matrices must be finite; got a NaN or an infinity.")

    @classmethod
    def first_order(
        cls, gain: float, time_constant: float, dead_time: float = 0.0, **options: Any
    ) -> Self:
        """Create the FOPDT model ``gain exp(-dead_time s) / (time_constant s + 1)``.

        Examples
        --------
        >>> LinearProcess.first_order(gain=2, time_constant=10, dead_time=1).dead_time
        1
        """
        return cls.from_coefficients([gain], [time_constant, 1], dead_time, **options)

    @classmethod
    def second_order(
        cls, gain: float, slow: float, fast: float, dead_time: float = 0.0, **options: Any
    ) -> Self:
        """Create the SOPDT model ``gain exp(-dead_time s) / ((slow s + 1) (fast s + 1))``."""
        return cls.from_coefficients([gain], [slow * fast, slow + fast, 1], dead_time, **options)

    @classmethod
    def integrating(
        cls, slope: float, dead_time: float = 0.0, time_constant: float = 0.0, **options: Any
    ) -> Self:
        """Create ``slope exp(-dead_time s) / (s (time_constant s + 1))``."""
        return cls.from_coefficients([slope], [time_constant, 1, 0], dead_time, **options)

    @classmethod
    def from_coefficients(
        cls, num: ArrayLike, den: ArrayLike, dead_time: float = 0.0, **options: Any
    ) -> Self:
        """Create ``num(s) exp(-dead_time s) / den(s)`` from coefficients, highest power first."""
        numerator, denominator = (
            np.trim_zeros(np.atleast_1d(np.asarray(coefficients, dtype=np.float64)), "f")
            for coefficients in (num, den)
        )
        if not (
            len(numerator) and len(denominator) and np.isfinite([*numerator, *denominator]).all()
        ):
            raise InputError(
                f"`num` and `den` must be finite and not all zero; got {num!r} and {den!r}."
            )
        if len(numerator) > len(denominator):
            raise InputError(
                "The transfer function is improper: the degree of `num` must be at most that of "
                f"`den`; got {len(numerator) - 1} and {len(denominator) - 1}. List the "
                "coefficients highest power first, or add the missing poles."
            )
        numerator, denominator = (
            np.pad(numerator, (len(denominator) - len(numerator), 0)) / denominator[0],
            denominator / denominator[0],
        )
        order = len(denominator) - 1
        a: Floats = np.eye(order, k=-1)
        a[:1] = -denominator[1:]
        b, c = np.eye(1, order).ravel(), numerator[1:] - numerator[0] * denominator[1:]
        if order:  # a companion matrix is badly scaled if the time constants are far from 1
            balanced, (scale, _) = linalg.matrix_balance(a, permute=False, separate=True)
            a, b, c = balanced.astype(np.float64), b / scale, c * scale
        return cls(a, b, c, float(numerator[0]), dead_time=dead_time, **options)

    @classmethod
    def from_control(cls, system: Any, dead_time: float = 0.0, **options: Any) -> Self:
        """Convert a python-control transfer function or state-space system."""
        if not (hasattr(system, "den") or hasattr(system, "A")):
            raise InputError(
                "`system` must be a transfer function or a state-space system; got a "
                f"{type(system).__name__}. Fit a transfer function to frequency response data."
            )
        if (system.ninputs, system.noutputs) != (1, 1):
            raise InputError(
                f"`system` must have one input and one output; got {system.ninputs} and "
                f"{system.noutputs}. Select one loop, as in system[0, 0]."
            )
        if system.dt is True:
            raise InputError(
                "A discrete-time `system` must have a numeric sample time; got system.dt=True."
            )
        options["period"] = system.dt or None
        if hasattr(system, "den"):
            return cls.from_coefficients(system.num[0][0], system.den[0][0], dead_time, **options)
        a, b, c, d = (
            np.array(matrix, float) for matrix in (system.A, system.B, system.C, system.D)
        )
        return cls(a, b.ravel(), c.ravel(), d.item(), dead_time=dead_time, **options)

    @property
    def kernels(self) -> ProcessKernels:
        """The compiled step."""
        return _compile_kernels(len(self.a))

    @functools.cached_property
    def poles(self) -> Complexes:
        """The s-plane poles, excluding the pure delays of a discrete-time system."""
        return self._convert_to_s_plane(np.linalg.eigvals(self.a))

    @functools.cached_property
    def zeros(self) -> Complexes:
        """The finite s-plane zeros."""
        order = count = len(self.a)
        # Rounding makes infinite zeros finite, so get the count from the relative degree.
        krylov_vector, markov_parameter, magnitude = self.b, self.d, 0.0
        while count and abs(markov_parameter) <= 1e-10 * magnitude:
            markov_parameter, magnitude = (
                float(self.c @ krylov_vector),
                float(np.abs(self.c) @ np.abs(krylov_vector)),
            )
            krylov_vector, count = self.a @ krylov_vector, count - 1
        eigenvalues = linalg.eigvals(self._build_system_matrix(0.0), np.diag([1.0] * order + [0.0]))
        return self._convert_to_s_plane(eigenvalues[np.argsort(np.abs(eigenvalues))[:count]])

    @property
    def integrator_count(self) -> int:
        """The number of poles at the origin."""
        return int((self.poles == 0).sum())

    def evaluate_transfer_function(self, point: ArrayLike) -> Complexes:
        """Evaluate the transfer function, without the dead time, at points of the s-plane."""
        points = np.asarray(point, dtype=np.complex128)
        points = np.exp(points * self.period) if self.period else points
        return _evaluate_resolvent(self.a, self.b[:, np.newaxis], self.c, points)[..., 0] + self.d

    def evaluate_pulse_transfer_function(self, dt: float, z: Complexes) -> Complexes:
        """Evaluate the zero-order-hold pulse transfer function, with the dead time, at `z`."""
        integer_delay, fraction = split_dead_time(np.array([self.dead_time]), dt)
        transition, older, newer = (
            part[0] for part in self._compute_zero_order_hold(dt, np.ones(1), fraction)
        )
        parts = _evaluate_resolvent(transition, np.column_stack([newer, older]), self.c, z)
        return np.asarray((parts[:, 0] + (parts[:, 1] + self.d) / z) * z ** -integer_delay[0])

    def compute_steady_state(self, outputs: Floats) -> tuple[Floats, Floats]:
        """Return the steady states, one per row, and the steady-state inputs for `outputs`."""
        target = np.eye(len(self.a) + 1)[-1]
        try:
            unit_solution = np.linalg.solve(
                self._build_system_matrix(1.0 if self.period else 0.0), target
            )
        except np.linalg.LinAlgError:
            raise InputError(
                "The plant's steady-state gain is zero, so no input can maintain a setpoint. "
                "Check the last coefficient of the numerator, and cancel any common factor s."
            ) from None
        offsets = outputs - self.rest_output
        return np.outer(offsets, unit_solution[:-1]), self.rest_input + offsets * unit_solution[-1]

    def linearized(self, output: float) -> Self:
        """Return the process itself."""
        return self

    def pad_to_order(self, order: int) -> Self:
        """Add decoupled states up to `order`, so that processes can share one compiled kernel."""
        added_state_count = order - len(self.a)
        a = linalg.block_diag(self.a, -np.abs(self.a).max(initial=1e-9) * np.eye(added_state_count))
        return replace(
            self,
            a=a,
            b=np.pad(self.b, (0, added_state_count)),
            c=np.pad(self.c, (0, added_state_count)),
        )

    def _build_system_matrix(self, point: float) -> Floats:
        shifted = self.a - point * np.eye(len(self.a))
        return np.vstack([np.column_stack([shifted, self.b]), [*self.c, self.d]])

    def _convert_to_s_plane(self, roots: NDArray[Any]) -> Complexes:
        s_roots: NDArray[Any] = roots.astype(np.complex128)
        if self.period:
            s_roots = np.log(s_roots[np.abs(s_roots) > 1e-6]) / self.period
        scale = 1 / self.period if self.period else np.abs(self.a).max(initial=0)
        return np.where(np.abs(s_roots) <= 1e-7 * scale, 0, s_roots)

    def _build_vector_blocks(
        self, dt: float, lag: Floats, fraction: Floats, states: Floats
    ) -> list[Floats]:
        transition, older, newer = self._compute_zero_order_hold(dt, lag, fraction)
        rows = np.concatenate([transition, older[..., None], newer[..., None]], axis=2)
        output_coefficients = np.tile([*self.c, self.d, self.rest_output], (len(lag), 1))
        return [
            np.hstack([rows.reshape(len(lag), -1), output_coefficients]),
            np.hstack([states, np.zeros((len(lag), 2)), states]),
        ]

    @limit_blas_threads()
    def _compute_zero_order_hold(
        self, dt: float, lag: Floats, fraction: Floats
    ) -> tuple[Floats, Floats, Floats]:
        """Return one sample's transition matrix and input vectors for the older and newer input."""
        order = len(self.a)
        augmented = np.vstack([np.column_stack([self.a, self.b]), np.zeros(order + 1)])
        if self.period:
            # A discrete-time system has fixed time constants and samples its input once per period.
            augmented[-1, -1] = 1
            period_count = np.round(dt / self.period, 9)
            if period_count % 1:
                raise InputError(
                    f"`dt` must be a multiple of the system's sample time, {self.period:g}; got "
                    f"{dt:g}."
                )
            older_period_count = np.ceil(np.round(fraction * period_count, 6)).astype(int)
            first, second = (
                np.array([np.linalg.matrix_power(augmented, count) for count in counts])
                for counts in (older_period_count, int(period_count) - older_period_count)
            )
            integrator_correction = np.ones_like(lag)
        else:
            first, second = (
                linalg.expm(augmented * (time_fraction * dt / lag)[:, None, None])
                for time_fraction in (fraction, 1 - fraction)
            )
            # Scaling time also scales an integrator's gain, which this factor cancels.
            integrator_correction = lag**self.integrator_count
        combined = second[:, :order, :order] @ first[:, :order]
        return (
            combined[..., :order],
            combined[..., order] * integrator_correction[:, None],
            second[:, :order, order] * integrator_correction[:, None],
        )


def _evaluate_resolvent(a: Floats, inputs: Floats, c: Floats, points: Complexes) -> Complexes:
    """Return ``c (point - a)^-1 inputs`` at each point."""
    shifted = points[..., None, None] * np.eye(len(a)) - a
    return np.asarray(c @ np.linalg.solve(shifted, inputs.astype(np.complex128)))


@functools.cache
def _compile_kernels(order: int) -> ProcessKernels:
    """Compile the step for a fixed `order`, so that its inner loops unroll."""
    width = order + 2  # of a matrix row, which multiplies the state and the older and newer input
    output_offset = HEADER_SIZE + order * width
    state_offset = output_offset + width
    older_index, newer_index, next_state_offset = range(
        state_offset + order, state_offset + width + 1
    )
    delay_offset = next_state_offset + order

    @inlined
    def delay_input(vector: Floats, value: float) -> None:
        vector[older_index], vector[newer_index] = exchange_input(delay_offset, vector, value)

    @inlined
    def update_state(row: int, vector: Floats) -> None:
        offset = HEADER_SIZE + row * width
        total = vector[to_unsigned(offset + order)] * vector[older_index]
        total += vector[to_unsigned(offset + order + 1)] * vector[newer_index]
        for column in range(order):
            total += vector[to_unsigned(offset + column)] * vector[state_offset + column]
        vector[to_unsigned(next_state_offset + row)] = total

    @inlined
    def compute_output(vector: Floats) -> float:
        output = vector[output_offset + order] * vector[newer_index]
        output += vector[output_offset + order + 1]
        for row in range(order):
            vector[state_offset + row] = state = vector[next_state_offset + row]
            output += vector[output_offset + row] * state
        return float(output)

    @inlined
    def advance_linear(vector: Floats, value: float) -> float:
        lane = view_as_lane(vector)
        rotate_delay_line(delay_offset, lane)
        delay_input(lane, value)
        for row in range(order):
            update_state(row, lane)
        return compute_output(lane)

    @inlined
    def advance_linear_lanes(vectors: Floats, values: Floats, lane_count: int) -> None:
        map_lanes(rotate_delay_line, lane_count, (delay_offset,), (vectors,), ())
        map_lanes(delay_input, lane_count, (), (vectors, values), ())
        for row in range(order):
            map_lanes(update_state, lane_count, (row,), (vectors,), ())
        map_lanes(compute_output, lane_count, (), (vectors,), (values,))

    return ProcessKernels(advance_linear, advance_linear_lanes)
