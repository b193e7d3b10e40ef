"""Two textbook reinforcement learning problems."""

import math

import numpy as np

from plants.arrays import Floats
from plants.base import Axis, Plant
from plants.errors import require_integer, require_number
from plants.jit import kernel

_START_STATE, _NOISY_STATE = 0, 1
_FORCE, _GRAVITY = 0.001, 0.0025
_MIN_POSITION, _GOAL_POSITION, _MAX_SPEED = -1.2, 0.5, 0.07


@kernel
def _step_maximisation_bias(
    mean: Floats, state: Floats, action: int, noise: Floats
) -> tuple[float, int]:
    if state[0] == _NOISY_STATE:
        return mean[0] + noise[0], 1
    state[0] = _NOISY_STATE
    return 0.0, int(action == 0)


@kernel
def _is_bias_action_allowed(mean: Floats, state: Floats, action: int) -> bool:
    return bool(state[0] == _NOISY_STATE or action < 2)


class MaximisationBias(Plant):
    """An MDP on which Q-learning shows maximization bias and Double Q-learning does not.

    In state 0, action 0 terminates with reward 0 and action 1 leads to state 1. There, every
    action terminates with a normally distributed reward of standard deviation 1 and negative mean.

    Parameters
    ----------
    actions : int, default 10
    mean : float, default -0.1

    References
    ----------
    Sutton and Barto (2018), Reinforcement Learning: An Introduction, 2nd ed., Example 6.7.

    Examples
    --------
    >>> MaximisationBias(actions=3).action_names
    ('0', '1', '2')
    """

    def __init__(self, actions: int = 10, mean: float = -0.1) -> None:
        super().__init__(
            _step_maximisation_bias,
            start=[_START_STATE],
            observed=[Axis("room", _START_STATE, _NOISY_STATE, whole=True)],
            actions=require_integer("actions", actions, at_least=2),
            parameters=[require_number("mean", mean)],
            disturbance=lambda rng, count: rng.standard_normal(count),
            allowed=_is_bias_action_allowed,
            max_steps=2,
        )


@kernel
def _step_mountain_car(
    parameters: Floats, state: Floats, action: int, noise: Floats
) -> tuple[float, int]:
    velocity = state[1] + (action - 1) * _FORCE - _GRAVITY * math.cos(3 * state[0])
    velocity = min(max(velocity, -_MAX_SPEED), _MAX_SPEED)
    position = state[0] + velocity
    state[0], state[1] = (position, velocity) if position > _MIN_POSITION else (_MIN_POSITION, 0.0)
    return -1.0, int(position >= _GOAL_POSITION)


def _sample_mountain_car_starts(rng: np.random.Generator, count: int) -> Floats:
    return np.column_stack([rng.uniform(-0.6, -0.4, count), np.zeros(count)])


class MountainCar(Plant):
    """An underpowered car that must build momentum to climb a hill. The reward is -1 per step.

    Parameters
    ----------
    max_steps : int, default 1000

    References
    ----------
    Moore (1990), Efficient Memory-based Learning for Robot Control, University of Cambridge.

    Examples
    --------
    >>> [axis.name for axis in MountainCar().observed]
    ['position', 'speed']
    """

    def __init__(self, max_steps: int | None = 1000) -> None:
        super().__init__(
            _step_mountain_car,
            start=_sample_mountain_car_starts,
            observed=[Axis("position", _MIN_POSITION, 0.6), Axis("speed", -_MAX_SPEED, _MAX_SPEED)],
            actions=["back", "coast", "forward"],
            max_steps=max_steps,
        )
