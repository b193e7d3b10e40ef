"""The plant interface: done flags, observation axes and the signatures of a plant's functions.

Validation and the Gymnasium adapter depend on this module, and `Plant` depends on them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numba
import numpy as np

from plants.arrays import Floats, Ints
from plants.jit import INT_VECTOR, MATRIX, VECTOR, kernel

# The done flags that a step returns. A bool is accepted too. Termination overrides truncation.
RUNNING = 0
TERMINATED = 1  # the next state is terminal, so its value is zero
TRUNCATED = 2  # the episode is truncated, so the target still bootstraps from the next state

type StepFunction = Callable[[Floats, Floats, int, Floats], tuple[float, int]]
# (parameters, states, actions, disturbances, rewards, done_flags, lane_count); see plants.lanes.
type LaneStepFunction = Callable[[Floats, Floats, Ints, Floats, Floats, Ints, int], None]
type ActionMaskFunction = Callable[[Floats, Floats, int], bool]
type Sampler = Callable[[np.random.Generator, int], Floats]

# The numba function pointer types of a step, a lane step and an action mask.
STEP_FUNCTION_TYPE = numba.types.FunctionType(
    numba.types.Tuple((numba.float64, numba.int64))(VECTOR, VECTOR, numba.int64, VECTOR)
)
LANE_STEP_FUNCTION_TYPE = numba.types.FunctionType(
    numba.void(VECTOR, MATRIX, INT_VECTOR, MATRIX, VECTOR, INT_VECTOR, numba.int64)
)
ACTION_MASK_FUNCTION_TYPE = numba.types.FunctionType(numba.boolean(VECTOR, VECTOR, numba.int64))


@dataclass(frozen=True)
class Axis:
    """One dimension of the observation, with its nominal range.

    Attributes
    ----------
    name : str
    low, high : float
    whole : bool
        The axis takes only the integers from `low` to `high`, and each has its own bucket.

    Examples
    --------
    >>> Axis("stock", 0, 20, whole=True)
    Axis(name='stock', low=0, high=20, whole=True)
    """

    name: str
    low: float
    high: float
    whole: bool = False


@runtime_checkable
class PlantProtocol(Protocol):
    """The members of `Plant` that are needed to simulate it. `Plant` documents them."""

    name: str
    step: StepFunction
    allowed: ActionMaskFunction
    start: Sampler
    disturbance: Sampler
    parameters: Floats
    observed: tuple[Axis, ...]
    action_names: tuple[str, ...]
    max_steps: int | None
    terminates: bool

    @property
    def action_count(self) -> int:
        """The number of actions."""

    def draw_starts(self, rng: np.random.Generator, count: int) -> Floats:
        """Sample `count` initial states, one per row."""

    def draw_disturbances(self, rng: np.random.Generator, count: int) -> Floats:
        """Sample the disturbances of `count` steps, one per row."""


@kernel
def allow_all_actions(parameters: Floats, state: Floats, action: int) -> bool:
    """Allow every action in every state."""
    return True
