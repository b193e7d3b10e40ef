"""The options of `export`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from qcontrol.options import Option, Seed
lazy from qcontrol.pid.controller import Controller
lazy from qcontrol.storage import PathLike

type ControllerSource = Controller | PathLike


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """The parameters of `export`."""

    controller: Annotated[
        ControllerSource,
        Option(
            "A controller file that tune wrote.",
            "CONTROLLER.json",
            cli_type=Path,
            python_help="A Controller is also accepted.",
        ),
    ] = field(kw_only=False)
    to: Annotated[
        str,
        Option(
            "c, st (Structured Text) or csv, which keep the learned table; or simple-pid, "
            "arduino-pid, klipper or rockwell, which get fixed gains.",
            "TARGET",
            flag="--to",
        ),
    ] = field(default="c", kw_only=False)
    prefix: Annotated[str, Option("The prefix of each file name and identifier.", "NAME")] = "qc"
    float32: Annotated[bool, Option("Use 32-bit numbers in C or Structured Text.")] = False
    time_unit: Annotated[
        str | None,
        Option("The unit of the controller's times, if its log stated none.", "ms|s|min|h"),
    ] = None
    output_range: Annotated[
        tuple[float, float] | None,
        Option(
            "The outputs that mean off and fully on. klipper and rockwell require it unless the "
            "output is in percent; arduino-pid then works in 0..255.",
            "LO HI",
        ),
    ] = None
    span: Annotated[
        float | None, Option("For rockwell: the measurement span, PVEUMax - PVEUMin.", "WIDTH")
    ] = None
    fault_timeout: Annotated[
        float | None,
        Option("For c, st and csv: replaces the controller's timeout on invalid readings.", "T"),
    ] = None
    fault_output: Annotated[
        float | None,
        Option("For c, st and csv: replaces the controller's output after that timeout.", "U"),
    ] = None
    seed: Seed = 0
