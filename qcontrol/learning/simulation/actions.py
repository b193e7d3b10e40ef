"""Convert between a table's action indices and the actions and masks of an environment."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from plants.arrays import Bools, Ints
from plants.base import Plant
from plants.errors import InputError


@dataclass(frozen=True)
class ActionSet:
    """The actions of a table, in column order.

    Attributes
    ----------
    values : sequence
        Each action as a scalar or, if it has several components, as a nested list.
    dtype : str or None
        The dtype of the action space, if the actions come from an environment.
    """

    values: Sequence[Any]
    dtype: str | None = None

    @classmethod
    def from_plant(cls, plant: Plant) -> Self:
        """Return the actions of a plant or of an adapted environment."""
        return cls(plant.action_values, getattr(plant, "action_dtype", None))

    def get_action(self, index: int) -> Any:
        """Return the action in column `index`, as an element of the action space."""
        value = self.values[index]
        if isinstance(value, list):
            return np.array(value, self.dtype)
        return value if self.dtype in (None, "int64") else np.dtype(self.dtype).type(value)

    def parse_mask(self, mask: Any, name: str) -> Bools:
        """Return one flag for each action.

        `mask` has one flag for each action or, as for a MultiDiscrete space, one mask for each
        component, in a tuple or concatenated. `name` identifies it in an error.
        """
        action_count, sizes = len(self.values), self._component_sizes
        if len(sizes) and isinstance(mask, tuple | list) and not all(map(np.isscalar, mask)):
            component_masks = _flatten_masks(mask)
            if [np.shape(flags) for flags in component_masks] == [(size,) for size in sizes]:
                return self._combine_masks(np.concatenate(component_masks))
        elif (shape := np.shape(mask)) == (action_count,):
            if len(sizes) < 2 or sum(sizes) != action_count:
                return np.asarray(mask, dtype=bool)
            raise InputError(
                f"{name} is ambiguous: its {action_count} flags can be one for each joint action, "
                f"or the concatenated masks of components with sizes {sizes}. Use a tuple with one "
                "mask for each component or, for a joint mask, a Discrete action space."
            )
        elif len(sizes) and shape == (sum(sizes),):
            return self._combine_masks(mask)
        alternative = f", or be a tuple of masks with sizes {sizes}" if len(sizes) else ""
        raise InputError(f"{name} must have {action_count} flags{alternative}; got {mask!r:.200}.")

    def _combine_masks(self, concatenated: Any) -> Bools:
        return np.asarray(np.asarray(concatenated, dtype=bool)[self._flag_indices].all(axis=0))

    @cached_property
    def _components(self) -> list[tuple[Any, Ints]]:
        """The distinct values of each component, and each action's index into them."""
        if not isinstance(self.values[0], list):
            return []
        columns = np.reshape(self.values, (len(self.values), -1)).T
        return [np.unique(column, return_inverse=True) for column in columns]

    @cached_property
    def _component_sizes(self) -> list[int]:
        return [len(values) for values, _ in self._components]

    @cached_property
    def _flag_indices(self) -> Ints:
        """Indices into a concatenated mask, with shape (components, actions)."""
        offsets = np.cumsum([0, *self._component_sizes[:-1]])
        indices = np.array([indices for _, indices in self._components])
        return np.asarray(indices + offsets[:, np.newaxis])


def _flatten_masks(masks: Any) -> list[Any]:
    """Return the masks in a nested tuple, as a multi-dimensional MultiDiscrete space has them."""
    if isinstance(masks, tuple | list) and not all(map(np.isscalar, masks)):
        return [flags for nested in masks for flags in _flatten_masks(nested)]
    return [masks]
