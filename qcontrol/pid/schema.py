"""The schema of a saved controller. The field names are the keys of file format 1."""

from dataclasses import dataclass

from msgspec import UNSET, UnsetType

from qcontrol.discretizer.grid import SavedGrid


@dataclass(frozen=True)
class SavedGains:
    """Saved `Gains`."""

    kp: float
    ki: float = 0.0
    kd: float = 0.0
    setpoint_weight: float = 1.0
    filter_time: float = 0.0
    clamped_integral: bool = False


@dataclass(frozen=True)
class SavedUnits:
    """Saved `Units`."""

    time: str = "s"
    output: str = ""
    measurement: str = ""


@dataclass(frozen=True)
class SavedTuningConditions:
    """Saved `TuningConditions`."""

    setpoints: tuple[float, float]
    timed_log: bool


@dataclass(frozen=True)
class SavedGainTable:
    """A saved `GainTable`."""

    grid: SavedGrid
    scales: list[tuple[float, float, float]]
    rest_error: float
    rest_rate: float
    push_time: float
    stepwise: bool


@dataclass(frozen=True)
class SavedController:
    """A saved `Controller`. An infinite limit or timeout is saved as None.

    A file without `fault_timeout` gets the default timeout.
    """

    gains: SavedGains
    dt: float
    limits: tuple[float | None, float | None]
    units: SavedUnits
    plain_gains: SavedGains | None
    table: SavedGainTable | None
    tuned_for: SavedTuningConditions | UnsetType = UNSET
    fault_timeout: float | UnsetType | None = UNSET
    fault_output: float | None = None
    poor_fit_reasons: tuple[str, ...] = ()
