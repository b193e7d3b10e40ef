"""The options of `fit`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from plants.errors import InputError, require_number
from qcontrol.options import Option, Seed
from qcontrol.readers.options import LogReadOptions, TableSource
lazy from qcontrol.readers.process_log.log import ProcessLog

type LogSource = TableSource | ProcessLog

GAIN_SIGNS = {"positive": 1, "negative": -1}
MODEL_KINDS = (
    "first_order",
    "second_order",
    "second_order_zero",
    "integrating",
    "integrating_lag",
    "integrating_zero",
    "nonlinear",
)


@dataclass(frozen=True, kw_only=True)
class IdentificationOptions(LogReadOptions):
    """How a log is read and fitted, by `fit` and by `tune`."""

    nonlinear: Annotated[
        bool,
        Option(
            "Also try a model whose gain and lags vary with the operating point.",
            flag="--nonlinear/--linear",
        ),
    ] = True
    gain_sign: Annotated[
        str | None,
        Option("The sign of the process gain, if it is known.", "positive|negative"),
    ] = None
    model: Annotated[
        str | None,
        Option(f"The model to use: {', '.join(MODEL_KINDS)}. By default the best.", "KIND"),
    ] = None
    initial_input: Annotated[
        float | None,
        Option("The input before the log, under which the process was at steady state.", "U"),
    ] = None


def validate_identification_options(options: IdentificationOptions) -> None:
    """Raise `InputError` for an invalid `gain_sign`, `model` or `initial_input`."""
    for name, value, choices in (
        ("gain_sign", options.gain_sign, tuple(GAIN_SIGNS)),
        ("model", options.model, MODEL_KINDS),
    ):
        if value is not None and value not in choices:
            raise InputError(f"`{name}` must be one of {', '.join(choices)}; got {value!r}.")
    if options.model == "nonlinear" and not options.nonlinear:
        raise InputError('`model="nonlinear"` cannot be combined with `nonlinear=False`.')
    if options.initial_input is not None:
        require_number("initial_input", options.initial_input)


@dataclass(frozen=True, kw_only=True)
class FitOptions(IdentificationOptions):
    """The parameters of `fit`."""

    log: Annotated[
        LogSource,
        Option(
            "A CSV, text or xlsx file of input and output over time.",
            "LOG",
            cli_type=Path,
            python_help="A DataFrame, a mapping of columns or an array is also accepted.",
        ),
    ] = field(kw_only=False)
    seed: Seed = 0
