"""The base class of continuous processes: dead time, steady state and model mismatch.

A sampled process is one flat vector, which ``advance(vector, input) -> output`` advances by one
sample. The vector contains the constants, then the dynamic state, then the input delay line.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from plants.arrays import Floats
from plants.errors import InputError, format_parameter, require_number
from plants.jit import inlined, to_unsigned

type AdvanceFunction = Callable[[Floats, float], float]
# (vectors, values, lane_count). It replaces each input in `values` by the output.
type LaneAdvanceFunction = Callable[[Floats, Floats, int], None]
Range = tuple[float, float]

MAX_DELAY_SAMPLES = 5_000
# Indices of the constants at the start of every process vector, followed by their count.
GAIN, INTEGER_DELAY, FRACTIONAL_DELAY, REST_INPUT, HEADER_SIZE = range(5)
# Offsets in the delay line. Entry 0 of its ring buffer mirrors the last, so a read never wraps.
_WRITE_INDEX, _READ_INDEX, _BUFFER = range(3)
# Added to both indices, so that a float's low 32 bits are the index and it needs no conversion.
_INDEX_BIAS = 1.5 * 2.0**52


class ProcessKernels(NamedTuple):
    """A process's step, for one vector and for a batch of lanes. Both call the same functions."""

    advance: AdvanceFunction
    advance_lanes: LaneAdvanceFunction


@dataclass(frozen=True)
class OperatingConditions:
    """The operating conditions of a process. `tune` chooses a default for each None.

    Attributes
    ----------
    limits : (float, float), optional
        The saturation limits of the input.
    setpoints : (float, float), optional
        The operating range of the output.
    noise : float, optional
        The standard deviation of the measurement noise.
    dt, duration : float, optional
        The sample time and the duration of an episode.
    time_unit, input_unit, output_unit : str
    """

    limits: Range | None = None
    setpoints: Range | None = None
    noise: float | None = None
    dt: float | None = None
    duration: float | None = None
    time_unit: str = "s"
    input_unit: str = ""
    output_unit: str = ""


@dataclass(frozen=True)
class SampledProcess:
    """Discretized instances of a process, each initialized at steady state.

    Attributes
    ----------
    vectors : ndarray
        One process vector per row.
    inputs : ndarray
        The steady-state input of each instance.
    constants : int
        The number of leading vector entries that are constants rather than state.
    """

    vectors: Floats
    inputs: Floats
    constant_count: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Process(ABC):
    """A single-input, single-output (SISO) process.

    Attributes
    ----------
    dead_time : float
        The input delay.
    rest_input : float
        The nominal steady-state input. A gain mismatch scales the deviation from it.
    conditions : OperatingConditions
    name : str
    """

    dead_time: float = 0.0
    rest_input: float = 0.0
    conditions: OperatingConditions = field(default_factory=OperatingConditions)
    name: str = "process"

    def __post_init__(self) -> None:
        require_number("dead_time", self.dead_time, at_least=0)

    @property
    @abstractmethod
    def kernels(self) -> ProcessKernels:
        """The compiled step."""

    @property
    def advance(self) -> AdvanceFunction:
        """The compiled ``advance(vector, input) -> output``."""
        return self.kernels.advance

    @abstractmethod
    def compute_steady_state(self, outputs: Floats) -> tuple[Floats, Floats]:
        """Return the steady states, one per row, and the steady-state inputs for `outputs`."""

    @abstractmethod
    def linearized(self, output: float) -> Any:
        """Return the linearization about the steady state at `output`.

        Each subclass narrows the return type to `LinearProcess`, which this module cannot import.
        """

    @abstractmethod
    def _build_vector_blocks(
        self, dt: float, lag: Floats, fraction: Floats, states: Floats
    ) -> list[Floats]:
        """Return the model constants and the state block of the vectors, one row per instance."""

    def check_sample_time(self, dt: float) -> None:
        """Raise `InputError` unless `dt` is positive and the delay line is within its limit."""
        samples = self.dead_time / require_number("dt", dt, above=0)
        if samples > MAX_DELAY_SAMPLES:
            raise InputError(
                f"`dt` is too short: the dead time of {self.dead_time:g} must span at most "
                f"{MAX_DELAY_SAMPLES:,} samples; got {samples:,.0f} with `dt={dt:g}`."
            )

    def discretize_at_steady_state(
        self,
        dt: float,
        outputs: ArrayLike,
        gain: ArrayLike = 1.0,
        lag: ArrayLike = 1.0,
        dead_time: ArrayLike = 1.0,
    ) -> SampledProcess:
        """Discretize with a zero-order hold, and initialize one instance at each of `outputs`.

        Parameters
        ----------
        dt : float
        outputs : array_like
            The steady-state outputs.
        gain, lag, dead_time : array_like
            Multiplicative model mismatch: one factor per instance, or one for all.
        """
        self.check_sample_time(dt)
        outputs, gain, lag, dead_time = (
            values.astype(np.float64)
            for values in np.broadcast_arrays(np.atleast_1d(outputs), gain, lag, dead_time)
        )
        integer_delay, fraction = split_dead_time(self.dead_time * dead_time, dt)
        states, inputs = self.compute_steady_state(outputs)
        inputs = self.rest_input + (inputs - self.rest_input) / gain
        constants, state_block = self._build_vector_blocks(dt, lag, fraction, states)
        header = [gain, integer_delay, fraction, np.full_like(gain, self.rest_input)]
        buffer = np.repeat(inputs[:, np.newaxis], int(integer_delay.max()) + 3, axis=1)
        buffer_indices = np.full((len(gain), _BUFFER), _INDEX_BIAS)
        vectors = np.column_stack([*header, constants, state_block, buffer_indices, buffer])
        return SampledProcess(vectors, inputs, HEADER_SIZE + constants.shape[1])


def require_range(name: str, bounds: Sequence[float]) -> Range:
    """Return `bounds` as two finite floats with low < high, or raise `InputError`."""
    label = format_parameter(name)
    if np.shape(bounds) != (2,):
        raise InputError(f"{label} must be two numbers, low then high; got {bounds!r}.")
    low, high = (require_number(name, bound) for bound in bounds)
    if low >= high:
        raise InputError(
            f"{label} must be low then high, with low < high; got ({low:g}, {high:g})."
        )
    return low, high


def split_dead_time(dead_time: Floats, dt: float) -> tuple[Floats, Floats]:
    """Split dead times into an integer sample count and a fraction, which is 0 only for no delay.

    During one sample, the input from ``integer_delay + 1`` samples ago is applied for that fraction
    of the time, and the next input for the remainder.
    """
    samples = np.round(dead_time / dt, 9)  # 0.3 / 0.1 is three samples
    integer_delay = np.maximum(np.ceil(samples) - 1, 0)
    return integer_delay, samples - integer_delay


@inlined
def rotate_delay_line(start: int, vector: Floats) -> None:
    """Advance the indices of the delay line at ``vector[start:]`` by one sample.

    This is separate from `exchange_input`, whose gather would make its arithmetic scalar.
    """
    size = float(len(vector) - start - _BUFFER - 1)
    write_index = vector[start + _WRITE_INDEX] + 1
    write_index = write_index if write_index != _INDEX_BIAS + size else _INDEX_BIAS
    read_index = write_index - vector[INTEGER_DELAY]
    vector[start + _WRITE_INDEX] = write_index
    vector[start + _READ_INDEX] = read_index + (size if read_index < _INDEX_BIAS else 0.0)
    vector[start + _BUFFER] = vector[to_unsigned(len(vector) - 1)]


@inlined
def _decode_index(biased_index: float) -> int:
    return int(np.int32(np.float64(biased_index).view(np.int64)))


@inlined
def exchange_input(start: int, vector: Floats, value: float) -> tuple[float, float]:
    """Write `value` to the rotated delay line at ``vector[start:]``; return two delayed inputs.

    They are deviations from the nominal input, scaled by the gain mismatch, with the older first.
    """
    write_index = start + _BUFFER + 1 + _decode_index(vector[start + _WRITE_INDEX])
    older_index = start + _BUFFER + _decode_index(vector[start + _READ_INDEX])
    vector[to_unsigned(write_index)] = value
    return (
        vector[GAIN] * (vector[to_unsigned(older_index)] - vector[REST_INPUT]),
        vector[GAIN] * (vector[to_unsigned(older_index + 1)] - vector[REST_INPUT]),
    )
