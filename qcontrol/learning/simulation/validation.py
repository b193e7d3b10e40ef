"""Validation of the `plant` and `grid` arguments."""

import sys
from typing import Any

from plants.base import Plant
from plants.errors import InputError
from plants.validation import check_plant_once
from qcontrol.discretizer.grid import Discretizer
lazy from qcontrol.learning.simulation.gymnasium_plant import EnvironmentPlant
lazy from qcontrol.learning.simulation.vector_plant import VectorPlant


def require_plant(plant: Any, *, allow_vector: bool = False) -> Plant:
    """Return a plant or a Gymnasium environment as a validated plant."""
    if isinstance(plant, Plant):
        check_plant_once(plant)
        return plant
    if "gymnasium" in sys.modules and isinstance(plant, sys.modules["gymnasium"].Env):
        return EnvironmentPlant(plant)
    if "gymnasium" in sys.modules and isinstance(plant, sys.modules["gymnasium"].vector.VectorEnv):
        if allow_vector:
            return VectorPlant(plant)
        raise InputError(
            "`plant` must be one environment from gymnasium.make, because only training and "
            f"evaluation accept a vector environment; got {plant!r}."
        )
    raise InputError(
        "`plant` must be a plant, such as plants.CliffWalk(), or a Gymnasium environment; "
        f"got {plant!r}."
    )


def require_grid(plant: Plant, grid: Discretizer | None) -> Discretizer:
    """Return `grid`, validated against the plant's observed axes, or the default grid."""
    if grid is None:
        try:
            return Discretizer.over(plant.observed)
        except InputError as error:
            raise InputError(f"{error} Pass `grid=Discretizer.uniform(low, high, bins)`.") from None
    if not isinstance(grid, Discretizer):
        raise InputError(f"`grid` must be a Discretizer; got {grid!r}.")
    if len(grid.shape) != len(plant.observed):
        names = ", ".join(axis.name for axis in plant.observed)
        raise InputError(
            f"`grid` must have the {len(plant.observed)} axes of {plant.name} ({names}); "
            f"got {len(grid.shape)}."
        )
    return grid
