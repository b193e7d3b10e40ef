"""Detect dates that a spreadsheet imported with day and month swapped.

It converts the dates that it can, which are those up to the 12th, and leaves the rest as text.
"""

import re
import statistics
from collections.abc import Sequence

import numpy as np
import pandas as pd

from plants.arrays import Floats
from plants.errors import InputError

_MAX_IRREGULARITY = 1.4  # working days are just below this, and random days have 2


def reject_swapped_dates(texts: Sequence[str], days: Floats, label: str) -> None:
    """Raise `InputError` if `days` since 1970, in file order, are more regular swapped back."""
    indices = np.flatnonzero(np.isfinite(days)).tolist()
    days = days[indices]
    dates = pd.DatetimeIndex(days.astype(np.int64).astype("datetime64[D]"))
    is_early = np.asarray(dates.day <= 12)
    months = np.asarray((dates.year - 1970) * 12 + dates.day - 1).astype("datetime64[M]")
    swapped_dates = months + np.asarray(dates.month - 1).astype("timedelta64[D]")
    swapped = np.where(is_early, swapped_dates.astype(float), days)
    is_changed = days != swapped
    if is_early.all() or not is_changed.any():
        return
    shapes = np.array([re.sub(r"\d\d?", "9", re.sub(r"[^\W\d]+", "a", texts[i])) for i in indices])
    has_late_shape = shapes == statistics.mode(shapes[~is_early])
    before, after = _measure_irregularity(days), _measure_irregularity(swapped)
    is_swapped = _is_sorted(swapped) and not _is_sorted(days)
    if has_late_shape[~is_early].mean() <= 0.9 or has_late_shape[is_early].mean() >= 0.1:
        # The format gives no evidence, so the calendar must.
        is_swapped |= bool(np.ptp(swapped) < np.ptp(days)) and after < min(
            _MAX_IRREGULARITY, before / 2
        )
        is_swapped &= bool(min(is_changed.sum(), (~is_early).sum()) >= 5)
    elif _is_sorted(days):  # the format may have changed around the 12th by chance
        is_swapped = bool(after <= before and np.ptp(swapped) < np.ptp(days) / 2)
    else:
        is_swapped |= after < _MAX_IRREGULARITY * before
    if is_swapped:
        first, late = is_changed.argmax(), is_early.argmin()
        raise InputError(
            f"In {label}, the dates up to the 12th have day and month swapped: beside "
            f"{texts[indices[late]]!r}, {texts[indices[first]]!r} appears to mean "
            f"{swapped_dates[first]}. Use the original export, or import its dates as text."
        )


def _is_sorted(days: Floats) -> bool:
    return bool((np.diff(days) >= 0).all() or (np.diff(days) <= 0).all())


def _measure_irregularity(days: Floats) -> float:
    """Return 1 plus the squared coefficient of variation of the gaps."""
    gaps = np.diff(np.unique(days))
    return float(np.mean(gaps**2) / np.mean(gaps) ** 2)
