"""`Plant`: a deterministic step function, with its disturbances sampled separately."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from plants.arrays import Floats, require_floats, require_rows
from plants.errors import InputError, require_integer
from plants.outcomes import Outcomes
from plants.protocol import (
    ACTION_MASK_FUNCTION_TYPE,
    RUNNING,
    STEP_FUNCTION_TYPE,
    TERMINATED,
    TRUNCATED,
    ActionMaskFunction,
    Axis,
    LaneStepFunction,
    Sampler,
    StepFunction,
    allow_all_actions,
)
from plants.user_code import compile_to_signature
lazy from plants.gymnasium_adapter import PlantEnvironment

# Everything that is needed to define a plant.
__all__ = [
    "ACTION_MASK_FUNCTION_TYPE",
    "RUNNING",
    "STEP_FUNCTION_TYPE",
    "TERMINATED",
    "TRUNCATED",
    "ActionMaskFunction",
    "Axis",
    "Outcomes",
    "Plant",
    "Sampler",
    "StepFunction",
    "allow_all_actions",
]

_STEP_USAGE = "step(parameters, state, action, disturbance) -> (reward, terminated)"
_ALLOWED_USAGE = "allowed(parameters, state, action) -> bool"


class Plant:
    """A controlled system, defined by a deterministic step function and a disturbance sampler.

    Disturbances are sampled outside the step, so one function supports training, counterfactual
    rollouts, comparisons with common random numbers and exact dynamic programming.

    Parameters
    ----------
    step : callable
        ``step(parameters, state, action, disturbance) -> (reward, terminated)``. It updates `state`
        in place and modifies nothing else. It and the Python functions that it calls are compiled
        with numba, with bounds checking.
    start : array_like, Outcomes or callable
        The initial state, or ``start(rng, count)``, which returns one per row.
    observed : Axis or sequence of Axis
        The observation is the first ``len(observed)`` entries of the state; the rest is hidden.
    actions : int or sequence of str
        The number of actions, or their names. `step` receives the action's index.
    parameters : array_like, optional
        Constants passed to `step` and `allowed`.
    disturbance : Outcomes or callable, optional
        ``disturbance(rng, count)`` returns one row per step. None for a deterministic plant.
    allowed : callable, optional
        The action mask, ``allowed(parameters, state, action) -> bool``. By default every action is
        allowed.
    max_steps : int, optional
        An episode is truncated after this many steps.
    terminates : bool, default True
        Whether an episode can terminate, as opposed to only being truncated.
    states : array_like, optional
        All states of a finite plant, one per row. It is needed only if the state has hidden
        entries or some combinations of the observed entries cannot occur.
    name : str, optional

    Examples
    --------
    >>> def step(parameters, state, action, disturbance):
    ...     state[0] += action
    ...     return -1.0, state[0] == 3
    >>> corridor = Plant(step, start=[0], observed=Axis("x", 0, 3, whole=True), actions=2)
    >>> state = np.array([2.0])
    >>> corridor.step(corridor.parameters, state, 1, np.zeros(1))
    (-1.0, 1)
    """

    lane_step: LaneStepFunction | None = None  # a built-in plant's step for a batch of lanes

    def __init__(
        self,
        step: StepFunction,
        *,
        start: ArrayLike | Sampler,
        observed: Axis | Sequence[Axis],
        actions: int | Sequence[str],
        parameters: ArrayLike = (),
        disturbance: Sampler | None = None,
        allowed: ActionMaskFunction | None = None,
        max_steps: int | None = None,
        terminates: bool = True,
        states: ArrayLike | None = None,
        name: str | None = None,
    ) -> None:
        self.step = compile_to_signature(step, STEP_FUNCTION_TYPE.signature, _STEP_USAGE)
        self.allowed = compile_to_signature(
            allowed or allow_all_actions, ACTION_MASK_FUNCTION_TYPE.signature, _ALLOWED_USAGE
        )
        self.start = _require_sampler(
            "start", start if callable(start) else Outcomes(require_rows("start", start, 1))
        )
        self.disturbance = _require_sampler(
            "disturbance", Outcomes([0.0]) if disturbance is None else disturbance
        )
        self.observed: tuple[Axis, ...] = (
            (observed,) if isinstance(observed, Axis) else tuple(observed)
        )
        self.action_names = _build_action_names(actions)
        self.parameters = require_floats("parameters", parameters).flatten()
        self.max_steps = (
            None if max_steps is None else require_integer("max_steps", max_steps, at_least=1)
        )
        self.terminates = terminates
        self.name = name or type(self).__name__
        self._states = (
            None
            if states is None
            else require_rows("enumerate_states", states, len(np.asarray(states)))
        )

    @property
    def action_values(self) -> Sequence[Any]:
        """The value that the plant receives for each action: its index."""
        return range(self.action_count)

    @property
    def action_count(self) -> int:
        """The number of actions."""
        return len(self.action_names)

    def draw_starts(self, rng: np.random.Generator, count: int) -> Floats:
        """Sample `count` initial states, one per row."""
        return require_rows("start", self.start(rng, count), count)

    def draw_disturbances(self, rng: np.random.Generator, count: int) -> Floats:
        """Sample the disturbances of `count` steps, one per row."""
        return require_rows("disturbance", self.disturbance(rng, count), count)

    def enumerate_states(self) -> Floats:
        """Enumerate the states of a finite plant, one per row."""
        if self._states is not None:
            return self._states
        state_size = self.draw_starts(np.random.default_rng(0), 1).shape[1]
        if state_size != len(self.observed) or not all(axis.whole for axis in self.observed):
            raise InputError(
                f"The states of {self.name} cannot be enumerated. Pass `states`, or make "
                "`observed` cover the entire state with Axis(..., whole=True)."
            )
        values = [np.arange(axis.low, axis.high + 1) for axis in self.observed]
        combinations = np.stack(np.meshgrid(*values, indexing="ij"), axis=-1)
        return combinations.reshape(-1, state_size).astype(np.float64)

    def get_outcomes(self) -> Outcomes:
        """Return the distribution of a finite plant's disturbance."""
        if not isinstance(self.disturbance, Outcomes):
            raise InputError(
                f"`disturbance` of {self.name} must be a plants.Outcomes to be enumerated; got a "
                "function."
            )
        return self.disturbance

    def to_gymnasium(self, max_steps: int | None = None) -> PlantEnvironment[Plant]:
        """Return the plant as a Gymnasium environment.

        Parameters
        ----------
        max_steps : int, optional
            Truncate episodes after this many steps. The default is the plant's `max_steps`.

        Examples
        --------
        >>> from plants import CliffWalk
        >>> CliffWalk().to_gymnasium().reset(seed=0)
        (36, {})
        """
        try:
            environment_class = PlantEnvironment  # resolves the lazy import
        except ModuleNotFoundError as error:
            error.add_note(
                "Install the extra from qcontrol's source directory: pip install '.[gymnasium]'"
            )
            raise
        return environment_class(self, max_steps)


def _require_sampler(name: str, function: Any) -> Sampler:
    try:
        inspect.signature(function).bind(None, 1)
    except TypeError:
        raise InputError(
            f"`{name}` must be a plants.Outcomes or a function (rng, count) that returns count "
            f"rows; got {function!r}."
        ) from None
    return cast(Sampler, function)


def _build_action_names(actions: int | Iterable[str]) -> tuple[str, ...]:
    if not isinstance(actions, Iterable):
        return tuple(map(str, range(require_integer("action_count", actions, at_least=1))))
    names = tuple(actions)
    if isinstance(actions, str) or not names or not all(isinstance(name, str) for name in names):
        raise InputError(
            f"`actions` must be a count or a list of names; got {actions!r}. The step receives the "
            "action's index, from 0, so pass action values in `parameters` and read "
            "parameters[action]."
        )
    return names
