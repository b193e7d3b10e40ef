"""The options of `tune`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from plants.errors import InputError
from qcontrol.identification.options import IdentificationOptions
from qcontrol.options import Option, Seed

DEFAULT_MS = 1.6
DEFAULT_MOVEMENT_WEIGHT = 0.01  # in effective dead times, on signals normalized by their spans


def _parse_coefficients(name: str, text: str) -> list[float]:
    try:
        return [float(token) for token in text.strip("[]").replace(",", " ").split()]
    except ValueError:
        raise InputError(
            f"`{name}` must be comma-separated numbers, such as 10,1; got {text!r}."
        ) from None


@dataclass(frozen=True, kw_only=True)
class SourceOptions(IdentificationOptions):
    """The process to tune for: a log, a transfer function or a plant."""

    log: Annotated[
        Any,
        Option(
            "A CSV, text or xlsx file of input and output over time.",
            "LOG",
            cli_type=Path,
            python_help="A DataFrame, a mapping of columns, an array, the result of `fit` or a "
            "model is also accepted.",
        ),
    ] = field(default=None, kw_only=False)
    num: Annotated[
        Sequence[float] | None,
        Option(
            "The numerator of a transfer function, highest power first.",
            "A,B",
            cli_type=str,
            parse=partial(_parse_coefficients, "num"),
            python_help="Its steady state is at zero input and output.",
        ),
    ] = None
    den: Annotated[
        Sequence[float] | None,
        Option(
            "The denominator of a transfer function, such as 10,1.",
            "A,B",
            cli_type=str,
            parse=partial(_parse_coefficients, "den"),
        ),
    ] = None
    delay: Annotated[
        float | None, Option("The dead time of a transfer function or `plant`.", "T")
    ] = None
    plant: Annotated[
        Any,
        Option(
            "first-order, conical-tank, spherical-tank, cstr, ph or heater.",
            "NAME",
            cli_type=str,
            python_help="A process or a python-control system is also accepted.",
        ),
    ] = None
    dt: Annotated[
        float | None,
        Option(
            "The sample period of the controller, and of a log that has no time column. In "
            "seconds, even for a log in ms or minutes.",
            "T",
            python_help="A log that states no time unit keeps its own, for every option.",
        ),
    ] = None
    accept_poor_fit: Annotated[
        bool,
        Option("Tune even on a poor fit. The controller, report and exports carry a warning."),
    ] = False


@dataclass(frozen=True, kw_only=True)
class OperatingOptions:
    """The operating range, and the nonidealities of the actuator and the sensor."""

    limits: Annotated[
        tuple[float, float] | None,
        Option(
            "The limits of the controller output. A log requires them unless its input is in "
            "percent.",
            "LO HI",
        ),
    ] = None
    setpoints: Annotated[
        tuple[float, float] | None, Option("The setpoint range to tune for.", "LO HI")
    ] = None
    noise: Annotated[
        float | None, Option("The standard deviation of the measurement noise.", "SD")
    ] = None
    rate_limit: Annotated[
        float | None, Option("The actuator's maximum rate of change, per second.", "R")
    ] = None
    dead_band: Annotated[float, Option("The actuator's backlash width.", "WIDTH")] = 0.0
    resolution: Annotated[float, Option("The quantization step of the measurement.", "STEP")] = 0.0
    fault_timeout: Annotated[
        float | None,
        Option(
            "How long the output is held on invalid readings, in seconds. By default half the "
            "integral time, within 10 to 1,000 samples.",
            "T",
        ),
    ] = None
    fault_output: Annotated[
        float | None,
        Option("The output after `fault_timeout`. By default the last steady-state output.", "U"),
    ] = None


@dataclass(frozen=True, kw_only=True)
class DesignOptions:
    """The cost, the constraints and the structure of the PID."""

    ms: Annotated[
        float, Option("The limit on the fixed PID's peak sensitivity. Lower is more robust.", "MS")
    ] = DEFAULT_MS
    movement_weight: Annotated[
        float,
        Option("The weight of the output's total variation. Higher moves the actuator less.", "W"),
    ] = DEFAULT_MOVEMENT_WEIGHT
    overshoot: Annotated[
        float | None,
        Option("The limit on overshoot, in percent of a setpoint step on the model.", "PERCENT"),
    ] = None
    derivative: Annotated[bool, Option("Allow a derivative term.")] = True
    setpoint_weight: Annotated[bool, Option("Allow a setpoint weight.")] = True
    filter_time: Annotated[
        float | None,
        Option(
            "The time constant of the derivative filter, in seconds. By default a tenth of the "
            "effective dead time.",
            "T",
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class TuneOptions(DesignOptions, OperatingOptions, SourceOptions):
    """The parameters of `tune`."""

    textbook: Annotated[
        bool, Option("Learn incremental gain changes by Q-learning on one trajectory.")
    ] = False
    auto_grid: Annotated[
        bool, Option("Keep only the bucket edges that reduce the cost, for a smaller table.")
    ] = False
    effort: Annotated[float, Option("A factor on the training budget.", "X")] = 1.0
    seed: Seed = 0
    workers: Annotated[
        int | None,
        Option("The number of threads. The result does not depend on it.", python_only=True),
    ] = None
    progress: Annotated[bool, Option("Show a progress bar on a terminal.", python_only=True)] = True
