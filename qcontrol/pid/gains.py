"""PID gains in parallel, ideal and series form."""

import math
from dataclasses import dataclass
from typing import Any, Self

from plants.errors import InputError, require_number
lazy from qcontrol.pid.schema import SavedGains


@dataclass(frozen=True)
class Gains:
    """The parallel-form gains of ``u = kp (b r - y) + ki integral(r - y) - kd dy/dt``.

    All three are negative for a process with negative gain.

    Attributes
    ----------
    kp, ki, kd : float
    setpoint_weight : float
        The fraction `b` of a setpoint change that the proportional term acts on.
    filter_time : float
        The time constant of the first-order derivative filter.
    clamped_integral : bool
        Clamp the integral to the output limits, as simple PID libraries do, instead of using
        conditional integration. Requires ``setpoint_weight=1``.

    Examples
    --------
    >>> gains = Gains.from_ideal(kc=2, ti=4, td=0.5)
    >>> gains.kp, gains.ki, gains.kd
    (2.0, 0.5, 1.0)
    >>> gains.ideal()
    (2.0, 4.0, 0.5)
    """

    kp: float
    ki: float = 0.0
    kd: float = 0.0
    setpoint_weight: float = 1.0
    filter_time: float = 0.0
    clamped_integral: bool = False

    def __post_init__(self) -> None:
        for name in ("kp", "ki", "kd", "setpoint_weight", "filter_time"):
            minimum = None if name.startswith("k") else 0
            value = require_number(name, getattr(self, name), at_least=minimum)
            object.__setattr__(self, name, value)
        if self.clamped_integral and self.setpoint_weight != 1:
            raise InputError(
                "`setpoint_weight` must be 1 with `clamped_integral=True`; "
                f"got {self.setpoint_weight:g}."
            )

    @classmethod
    def from_ideal(cls, kc: float, ti: float, td: float = 0.0, **options: Any) -> Self:
        """Convert from the ideal form, ``kc (1 + 1 / (ti s) + td s)``."""
        return cls(kc, kc / ti, kc * td, **options)

    @classmethod
    def from_series(cls, kc: float, ti: float, td: float = 0.0, **options: Any) -> Self:
        """Convert from the series form, ``kc (1 + 1 / (ti s)) (1 + td s)``."""
        return cls(kc * (1 + td / ti), kc / ti, kc * td, **options)

    def ideal(self) -> tuple[float, float, float]:
        """Return the gain, integral time and derivative time of the ideal (ISA) form."""
        if self.kp == 0:
            raise InputError("`kp` must be nonzero in the ideal form; got 0. Use parallel gains.")
        return self.kp, self.kp / self.ki if self.ki else math.inf, self.kd / self.kp

    def to_series(self) -> tuple[float, float, float]:
        """Return the gain, integral time and derivative time of the series (interacting) form."""
        kc, ti, td = self.ideal()
        if ti < 4 * td * (1 - 1e-12):
            raise InputError(
                f"The series form requires Ti >= 4 Td; got Ti = {ti:.4g} and Td = {td:.4g}. "
                "Use the ideal or the parallel form."
            )
        factor = (1 + math.sqrt(max(1 - 4 * td / ti, 0))) / 2
        return kc * factor, ti * factor, td / factor

    def to_saved(self) -> SavedGains:
        """Convert to the saved schema."""
        return SavedGains(
            self.kp, self.ki, self.kd, self.setpoint_weight, self.filter_time, self.clamped_integral
        )

    @classmethod
    def from_saved(cls, saved: SavedGains) -> Self:
        """Convert from the saved schema."""
        options = saved.setpoint_weight, saved.filter_time, saved.clamped_integral
        return cls(saved.kp, saved.ki, saved.kd, *options)
