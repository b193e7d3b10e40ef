"""The run-time controller: fixed gains, and an optional gain table that scales them."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from msgspec import UNSET

from plants.arrays import Floats
from plants.errors import InputError, require_number
from qcontrol.pid import law, runtime
from qcontrol.pid.gain_table import NO_TABLE, GainTable, pack_settings
from qcontrol.pid.gains import Gains
from qcontrol.pid.schema import SavedController, SavedTuningConditions, SavedUnits
from qcontrol.storage import PathLike, SavedFile, encode_saved, write_file

UNLIMITED = (-math.inf, math.inf)


@dataclass(frozen=True)
class Units:
    """The units of time, controller output and measurement. An unknown unit is empty."""

    time: str = "s"
    output: str = ""
    measurement: str = ""

    def to_saved(self) -> SavedUnits:
        """Convert to the saved schema."""
        return SavedUnits(self.time, self.output, self.measurement)


@dataclass(frozen=True)
class TuningConditions:
    """The setpoint range of a tuning, and whether its log stated a time unit."""

    setpoints: tuple[float, float]
    has_time_unit: bool


class Controller:
    """A discrete-time PID controller, with fixed gains or with a gain table that scales them.

    A change of ki never moves the output. A change of kp moves it by the change times the error,
    and a change of kd by the change times the error rate, so neither moves it at steady state.

    The settings are read-only. To change one, call `replace` and `track` the old output.

    Parameters
    ----------
    gains : Gains
        The fixed gains.
    dt : float
        The sample period: the time between calls of `update`.
    limits : (float, float), optional
        The lower and upper output limits.
    table : GainTable, optional
    units : Units, optional
    plain_gains : Gains, optional
        Gains tuned for a PID with a clamped integral and no derivative filter or setpoint weight.
        `export` uses them for third-party products.
    tuned_for : TuningConditions, optional
        The conditions against which `export` validates its options.
    fault_timeout : float, optional
        How long the output is held on consecutive invalid samples, in the unit of `dt`. By default
        half the integral time, within 10 to 1,000 samples. Infinity holds it indefinitely.
    fault_output : float, optional
        The output after `fault_timeout`. By default `steady_output`.
    poor_fit_reasons : sequence of str, optional
        Why the model that the controller was tuned on is unreliable.

    Examples
    --------
    >>> controller = Controller(Gains(kp=2, ki=0.5), dt=1, limits=(0, 100))
    >>> controller.reset(measurement=20, output=10)
    >>> controller.update(setpoint=25, measurement=20)
    20.0
    >>> controller.update(setpoint=25, measurement=float("nan")), controller.fault
    (20.0, True)
    >>> [controller.update(25, float("nan")) for _ in range(10)][-2:], controller.timed_out
    ([20.0, 10.0], True)
    """

    def __init__(
        self,
        gains: Gains,
        dt: float,
        limits: tuple[float, float] = UNLIMITED,
        table: GainTable | None = None,
        units: Units | None = None,
        plain_gains: Gains | None = None,
        tuned_for: TuningConditions | None = None,
        *,
        fault_timeout: float | None = None,
        fault_output: float | None = None,
        poor_fit_reasons: Sequence[str] = (),
    ) -> None:
        if not limits[0] < limits[1]:
            raise InputError(f"`limits` must be (low, high) with low < high; got {limits}.")
        self._gains, self._table = gains, table
        self._dt = require_number("dt", dt, above=0)
        self._limits = float(limits[0]), float(limits[1])
        self.units, self.plain_gains, self.tuned_for = units or Units(), plain_gains, tuned_for
        validate_fault_options(fault_timeout, fault_output, self._limits)
        if fault_timeout is None:
            fault_timeout = runtime.compute_default_timeout(gains, self._dt)
        self._fault_timeout = float(fault_timeout)
        self._fault_output = None if fault_output is None else float(fault_output)
        self.poor_fit_reasons = tuple(poor_fit_reasons)
        self._configure_law(table or NO_TABLE, 1.0)
        self.reset(0.0)
        self._state[runtime.IS_INITIALIZED] = 0

    @property
    def gains(self) -> Gains:
        """The fixed gains."""
        return self._gains

    @property
    def dt(self) -> float:
        """The sample period."""
        return self._dt

    @property
    def limits(self) -> tuple[float, float]:
        """The lower and upper output limits."""
        return self._limits

    @property
    def table(self) -> GainTable | None:
        """The gain table, or None for fixed gains."""
        return self._table

    @property
    def fault_timeout(self) -> float:
        """How long the output is held on consecutive invalid samples."""
        return self._fault_timeout

    @property
    def fault_output(self) -> float | None:
        """The output after `fault_timeout`, or None for `steady_output`."""
        return self._fault_output

    @property
    def poor_fit_warning(self) -> str:
        """The warning for a controller that was tuned on a poor fit. Otherwise empty."""
        if not self.poor_fit_reasons:
            return ""
        heading = "POOR FIT: this controller was tuned on an unreliable model, and may be unstable."
        return " ".join([heading, *self.poor_fit_reasons])

    @property
    def packed_settings(self) -> Floats:
        """A copy of the settings vector, with the indices of `law` and `runtime`."""
        return self._law_arguments[0].copy()

    @property
    def fault(self) -> bool:
        """Whether the last measurement or setpoint was invalid."""
        return self._state.item(runtime.CONSECUTIVE_FAULT_COUNT) > 0

    @property
    def faults(self) -> int:
        """The number of invalid samples since the last reset."""
        return int(self._state[runtime.FAULT_COUNT])

    @property
    def timed_out(self) -> bool:
        """Whether the current fault has lasted longer than `fault_timeout`."""
        hold_samples = self._law_arguments[0][runtime.HOLD_SAMPLES]
        return bool(self._state[runtime.CONSECUTIVE_FAULT_COUNT] > hold_samples)

    @property
    def steady_output(self) -> float:
        """The mean output at the last unsaturated steady state, or else the initial output."""
        return float(self._state[runtime.STEADY_OUTPUT])

    @property
    def output(self) -> float:
        """The last output."""
        return float(self._state[law.OUTPUT])

    @property
    def current_gains(self) -> Gains:
        """The gains used at the last sample."""
        settings = self._law_arguments[0]
        scales = self._state[law.KP_SCALE : law.KD_SCALE + 1]
        kp, ki, kd = (settings[: law.KD + 1] * scales).tolist()
        return replace(self.gains, kp=kp, ki=ki, kd=kd)

    def replace(self, **changes: Any) -> Controller:
        """Return a new `Controller` with `changes` to the parameters, and no run-time state.

        Examples
        --------
        >>> Controller(Gains(kp=2, ki=0.5), dt=1).replace(fault_output=0).fault_output
        0.0
        """
        return Controller(**self._get_parameters() | changes)

    def reset(self, measurement: float, output: float = 0.0) -> None:
        """Initialize at steady state, with the setpoint equal to `measurement`.

        Without a reset, the first `update` initializes the state from its own measurement.
        """
        output = min(max(require_number("output", output), self.limits[0]), self.limits[1])
        self._state = runtime.build_steady_state(require_number("measurement", measurement), output)

    def update(self, setpoint: float, measurement: float) -> float:
        """Return the output for this sample. Call it once every `dt`.

        If `setpoint` or `measurement` is NaN or infinite, the last output is held, and `fault` is
        set until the next valid sample. After `fault_timeout` the output goes to `fault_output`,
        from which control resumes without a bump.
        """
        settings, layout, scales = self._law_arguments
        return runtime.run_sample(
            settings, layout, scales, self._state, float(setpoint), float(measurement), math.nan
        )

    def track(self, setpoint: float, measurement: float, output: float) -> None:
        """Track a manual output for bumpless transfer. Call it instead of `update` in manual mode.

        A learned table is then suspended, and the fixed gains apply, until steady state.
        """
        manual_output = math.inf if math.isnan(output) else float(output)  # invalid, not automatic
        self.run_sample(self._state, float(setpoint), float(measurement), manual_output)

    def run_sample(
        self, state: Floats, setpoint: float, measurement: float, manual_output: float
    ) -> float:
        """Advance an external `state` by one sample.

        A NaN `manual_output` selects automatic mode.
        """
        return runtime.run_sample(*self._law_arguments, state, setpoint, measurement, manual_output)

    def to_bytes(self) -> bytes:
        """Return the content of the saved file."""
        low, high = (limit if math.isfinite(limit) else None for limit in self.limits)
        conditions = self.tuned_for
        saved = SavedController(
            self.gains.to_saved(),
            self.dt,
            (low, high),
            self.units.to_saved(),
            self.plain_gains.to_saved() if self.plain_gains else None,
            self.table.to_saved() if self.table else None,
            SavedTuningConditions(conditions.setpoints, conditions.has_time_unit)
            if conditions
            else UNSET,
            self.fault_timeout if math.isfinite(self.fault_timeout) else None,
            self.fault_output,
            self.poor_fit_reasons,
        )
        return encode_saved("controller", saved)

    def save(self, path: PathLike) -> Path:
        """Write the controller, without its run-time state, for `qcontrol.load`."""
        return write_file(path, self.to_bytes())

    @classmethod
    def from_saved(cls, file: SavedFile) -> Self:
        """Restore a controller from a saved file."""
        saved = file.parse_content(SavedController)
        low, high = saved.limits
        timeout = math.inf if saved.fault_timeout is None else saved.fault_timeout
        return cls(
            Gains.from_saved(saved.gains),
            saved.dt,
            (-math.inf if low is None else low, math.inf if high is None else high),
            GainTable.from_saved(saved.table) if saved.table else None,
            Units(saved.units.time, saved.units.output, saved.units.measurement),
            Gains.from_saved(saved.plain_gains) if saved.plain_gains else None,
            None
            if saved.tuned_for is UNSET
            else TuningConditions(saved.tuned_for.setpoints, saved.tuned_for.timed_log),
            fault_timeout=None if timeout is UNSET else timeout,
            fault_output=saved.fault_output,
            poor_fit_reasons=saved.poor_fit_reasons,
        )

    def __repr__(self) -> str:
        kind = f"a table of {self.table.grid.size} buckets" if self.table else "fixed"
        gains = self.gains
        return (
            f"Controller(kp={gains.kp:.4g}, ki={gains.ki:.4g}, kd={gains.kd:.4g}, "
            f"dt={self.dt:g}, {kind})"
        )

    def _configure_law(self, table: GainTable, gain_scale: float) -> None:
        settings = pack_settings(self.gains, self.dt, self.limits, table)
        settings[law.KP : law.KD + 1] *= gain_scale
        fault_settings = runtime.pack_fault_settings(
            self.gains, self.dt, self.limits, self.fault_timeout, self.fault_output
        )
        self._law_arguments = np.append(settings, fault_settings), table.grid.layout, table.scales

    def _get_parameters(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in inspect.signature(Controller).parameters}


def validate_fault_options(
    timeout: float | None, output: float | None, limits: tuple[float, float]
) -> None:
    """Raise `InputError` if `fault_timeout` is negative or `fault_output` is outside `limits`."""
    if timeout is not None and timeout != math.inf:
        require_number("fault_timeout", timeout, at_least=0)
    if output is not None and not limits[0] <= require_number("fault_output", output) <= limits[1]:
        raise InputError(
            f"`fault_output` must be within the limits, {limits[0]:g} to {limits[1]:g}; "
            f"got {output:g}."
        )
