"""The status codes of the compiled loops, and their conversion to exceptions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

import numpy as np

from plants.arrays import Floats
from plants.base import Plant
from plants.errors import InputError
from qcontrol.learning.simulation.stateful_plant import StatefulPlant

SUCCESS, INVALID_REWARD, INVALID_OBSERVATION, NO_ALLOWED_ACTION = range(4)


@contextmanager
def translate_index_error(plant: Plant, describe_location: Callable[[], str]) -> Iterator[None]:
    """Convert an `IndexError` from the plant's functions to an `InputError`."""
    try:
        yield
    except IndexError as error:
        raise InputError(
            f"{plant.name} indexed an array out of range {describe_location()}. Keep the state "
            "within the bounds of the arrays that it indexes."
        ) from error


def raise_fault(plant: Plant, status: int, state: Floats, location: str) -> NoReturn:
    """Raise the exception for the `status` with which a compiled loop stopped."""
    if isinstance(plant, StatefulPlant):
        plant.raise_pending_error()
    observation = ", ".join(
        f"{axis.name}={state[index]:g}" for index, axis in enumerate(plant.observed)
    )
    if status == INVALID_REWARD:
        raise InputError(
            f"{plant.name} returned a reward that is NaN or infinite {location}, on reaching "
            f"{observation}. Check for a division by zero or a diverging state."
        )
    if status == INVALID_OBSERVATION:
        axis = plant.observed[int(np.isnan(state).argmax())]
        raise InputError(
            f"{plant.name} returned an observation that is NaN on axis {axis.name!r} {location}. "
            "Check for a division by zero or a diverging state."
        )
    raise InputError(
        f"{plant.name} allows no action {location}, in state {observation}. Allow at least one, "
        "or terminate on reaching that state."
    )
