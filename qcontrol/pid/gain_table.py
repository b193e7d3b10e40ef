"""The gain table: multipliers on the fixed gains, indexed by the discretized controller state."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from plants.arrays import Floats
from plants.errors import InputError, require_number
from qcontrol.discretizer.grid import Discretizer
from qcontrol.pid import law
from qcontrol.pid.gains import Gains
from qcontrol.pid.schema import SavedGainTable


@dataclass(frozen=True, eq=False)
class GainTable:
    """Multipliers on (kp, ki, kd) for each state of a grid.

    Attributes
    ----------
    grid : Discretizer
        Its axes are a prefix of (error, error rate, recent output change, measurement).
    scales : ndarray, shape (states, 3)
    steady_error_band, steady_rate_band : float
        The steady-state band. While the magnitudes of the error and its rate are both below
        these, the fixed gains apply.
    output_change_time : float
        The time constant of the filter on output changes.
    stepwise : bool
        A row multiplies the current gains at each sample instead of the fixed gains.
    """

    grid: Discretizer
    scales: Floats
    steady_error_band: float = 0.0
    steady_rate_band: float = 0.0
    output_change_time: float = 0.0
    stepwise: bool = False

    def __post_init__(self) -> None:
        scales = np.array(self.scales, dtype=np.float64, order="C")
        object.__setattr__(self, "scales", scales)
        if (axis_count := len(self.grid.shape)) > len(law.AXIS_NAMES):
            raise InputError(
                f"`grid` must have at most {len(law.AXIS_NAMES)} axes; got {axis_count}."
            )
        if scales.shape != (self.grid.size, 3):
            raise InputError(f"`scales` must have shape {(self.grid.size, 3)}; got {scales.shape}.")
        if len(invalid := scales[~(np.isfinite(scales) & (scales >= 0))]):
            raise InputError(f"`scales` must be finite and at least 0; got {invalid[0]:g}.")
        if scales[:, 1].min() == 0:
            raise InputError(
                "The `scales` of ki must be above 0, to remove steady-state error; got 0."
            )
        require_number("steady_error_band", self.steady_error_band, at_least=0)
        require_number("steady_rate_band", self.steady_rate_band, at_least=0)
        require_number("output_change_time", self.output_change_time, at_least=0)

    def to_saved(self) -> SavedGainTable:
        """Convert to the saved schema."""
        return SavedGainTable(
            self.grid.to_saved(),
            self.scales.tolist(),
            float(self.steady_error_band),
            float(self.steady_rate_band),
            float(self.output_change_time),
            self.stepwise,
        )

    @classmethod
    def from_saved(cls, saved: SavedGainTable) -> Self:
        """Convert from the saved schema."""
        grid, scales = Discretizer.from_saved(saved.grid), np.array(saved.scales)
        return cls(grid, scales, saved.rest_error, saved.rest_rate, saved.push_time, saved.stepwise)


NO_TABLE = GainTable(Discretizer([[-1, 1]], law.AXIS_NAMES[:1]), np.ones((1, 3)))


def pack_settings(gains: Gains, dt: float, limits: tuple[float, float], table: GainTable) -> Floats:
    """Return the settings vector that the compiled control law reads."""
    pid_settings = gains.kp, gains.ki, gains.kd, gains.setpoint_weight
    sampling_settings = dt, *law.compute_derivative_filter(dt, gains.filter_time)
    output_change_decay = (
        math.exp(-dt / table.output_change_time) if table.output_change_time else 0.0
    )
    table_settings = (
        table.steady_error_band,
        table.steady_rate_band,
        output_change_decay,
        table.stepwise,
    )
    return np.array(
        [*pid_settings, *sampling_settings, *limits, gains.clamped_integral, *table_settings],
        dtype=np.float64,
    )
