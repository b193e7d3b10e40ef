"""Step-response metrics, relative to the step size."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from plants.errors import InputError


@dataclass(frozen=True)
class StepMetrics:
    """The metrics of a step response. A time is infinite if its threshold is never reached.

    Attributes
    ----------
    rise_time : float
        From 10% to 90% of the step.
    settling_time : float
        From the start until the error stays within 2% of the step size.
    overshoot, undershoot : float
        The excursions beyond the target and opposite to the step, in percent of the step size.
    iae : float
        The integrated absolute error.
    final_error : float
    """

    rise_time: float
    settling_time: float
    overshoot: float
    undershoot: float
    iae: float
    final_error: float


def compute_step_metrics(
    time: ArrayLike, output: ArrayLike, target: float | None = None
) -> StepMetrics:
    """Compute the metrics of a step response that starts at its first sample.

    Parameters
    ----------
    time, output : array_like
    target : float, optional
        By default the last value of `output`.

    Returns
    -------
    StepMetrics

    Examples
    --------
    >>> compute_step_metrics([0, 1, 2, 3], [0, 1.25, 1, 1]).overshoot
    25.0
    """
    times, values = np.asarray(time, dtype=np.float64), np.asarray(output, dtype=np.float64)
    if times.shape != values.shape or times.size < 2:
        raise InputError(
            "`time` and `output` must have the same shape and at least 2 samples; "
            f"got {times.shape} and {values.shape}."
        )
    if len(invalid := values[~np.isfinite(values)]):
        raise InputError(f"`output` must be finite; got {invalid[0]}.")
    final_value = values[-1] if target is None else target
    if final_value == values[0]:
        raise InputError(f"`target` must differ from the initial output; both are {values[0]:g}.")
    normalized = (values - values[0]) / (final_value - values[0])

    def interpolate_crossing(index: int, level: float) -> float:
        """Return when `level` is crossed between the samples `index` - 1 and `index`."""
        if not 0 < index < len(times):
            return math.inf
        fraction = (level - normalized[index - 1]) / (normalized[index] - normalized[index - 1])
        return float(times[index - 1] + fraction * (times[index] - times[index - 1]) - times[0])

    rise_start, rise_end = (
        interpolate_crossing(int((normalized >= level).argmax()), level) for level in (0.1, 0.9)
    )
    last_unsettled_index = int(np.flatnonzero(np.abs(normalized - 1) > 0.02)[-1])
    band_edge = 1 + math.copysign(0.02, normalized[last_unsettled_index] - 1)
    return StepMetrics(
        rise_end - rise_start if math.isfinite(rise_end) else math.inf,
        interpolate_crossing(last_unsettled_index + 1, band_edge),
        100 * max(float(normalized.max()) - 1, 0.0),
        100 * max(0.0, -float(normalized.min())),
        float(np.trapezoid(np.abs(final_value - values), times)),
        float(final_value - values[-1]),
    )
