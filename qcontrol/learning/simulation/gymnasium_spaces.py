"""The actions and the axes of Gymnasium's spaces."""

import itertools
import math
from typing import Any

import numpy as np
from gymnasium import spaces

from plants.base import Axis
from plants.errors import InputError

MAX_ACTIONS = 100_000


def list_actions(space: spaces.Space[Any]) -> list[Any]:
    """Return each element of an action space, as a scalar or a nested list."""
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        raise InputError(
            f"The action space must be Discrete, MultiDiscrete or MultiBinary; got {space}. For a "
            "Box, wrap the environment in gymnasium.wrappers.DiscretizeAction."
        )
    ranges = [range(int(axis.low), int(axis.high) + 1) for axis in list_axes(space, "action")]
    if (count := math.prod(map(len, ranges))) > MAX_ACTIONS:
        raise InputError(
            f"The action space must have at most {MAX_ACTIONS:,} actions; got {count:,}."
        )
    return [np.reshape(action, space.shape or ()).tolist() for action in itertools.product(*ranges)]


def list_axes(space: spaces.Space[Any], name: str) -> list[Axis]:
    """Return the axes of `space`, in the order of `flatten_observation`."""
    if isinstance(space, spaces.Tuple):
        return [
            axis
            for index, subspace in enumerate(space)
            for axis in list_axes(subspace, f"{name}[{index}]")
        ]
    if isinstance(space, spaces.Dict):
        return [axis for key in sorted(space.spaces) for axis in list_axes(space[key], key)]
    low: Any
    high: Any
    if isinstance(space, spaces.Discrete):
        low, high = space.start, int(space.start) + int(space.n) - 1
    elif isinstance(space, spaces.MultiDiscrete):
        low, high = space.start, space.start.astype(np.int64) + space.nvec - 1
    elif isinstance(space, spaces.MultiBinary):
        low, high = np.zeros(space.shape), np.ones(space.shape)
    elif isinstance(space, spaces.Box):
        low, high = space.low, space.high
    else:
        raise InputError(
            "The observation space must be Discrete, MultiDiscrete, MultiBinary or Box, or a "
            f"Tuple or Dict of them; got {space}."
        )
    is_integer = np.dtype(space.dtype).kind != "f"
    bounds = list(zip(np.ravel(low).tolist(), np.ravel(high).tolist(), strict=True))
    names = [name] if len(bounds) == 1 else [f"{name}[{index}]" for index in range(len(bounds))]
    return [
        Axis(axis_name, float(lower), float(upper), is_integer)
        for axis_name, (lower, upper) in zip(names, bounds, strict=True)
    ]
