"""Array type aliases, and validated conversion of input to float arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from plants.errors import InputError, format_parameter

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]


def require_floats(name: str, values: Any) -> Floats:
    """Return `values` as a float array, copying only if needed, or raise `InputError`."""
    try:
        return np.asarray(values, dtype=np.float64)
    except TypeError, ValueError:
        raise InputError(
            f"{format_parameter(name)} must be numbers in a list or an array; "
            f"got {repr(values)[:60]}."
        ) from None


def require_rows(name: str, values: Any, row_count: int) -> Floats:
    """Return `values` as a writable, C-contiguous float matrix with `row_count` rows."""
    rows = np.require(require_floats(name, values), requirements=["C", "W"])
    if row_count < 1 or rows.size == 0 or (row_count > 1 and rows.shape[:1] != (row_count,)):
        raise InputError(
            f"{format_parameter(name)} must have {max(row_count, 1)} non-empty row(s); got shape "
            f"{rows.shape}. A function (rng, count) must return count rows."
        )
    return rows.reshape(row_count, -1)
