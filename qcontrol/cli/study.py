"""The `study` commands."""

import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from plants.errors import InputError
from qcontrol.cli.commands import Result, add_command
from qcontrol.options import Option
from qcontrol.studies.options import AblationOptions, GranularityOptions
lazy from qcontrol.loading import load
lazy from qcontrol.reporting.figures import preload_page_modules
lazy from qcontrol.studies.ablation.runner import ablation
lazy from qcontrol.studies.granularity.runner import granularity
lazy from qcontrol.studies.result import StudyResult

_OUT_HELP = "The directory to write to and resume from. By default out/STUDY-PLANT."


@dataclass(frozen=True, kw_only=True)
class _GranularityCommandOptions(GranularityOptions):
    """The command has a default plant, and three options in place of `terms`."""

    plant: Annotated[
        str,
        Option("A process of tune, such as conical-tank; inventory; a plant of ablation.", "NAME"),
    ] = "first-order"
    lead_time: Annotated[int | None, Option("The inventory's lead time. By default 2.", "N")] = None
    holding: Annotated[
        float | None, Option("The inventory's holding cost. By default 1.", "COST")
    ] = None
    shortage: Annotated[
        float | None, Option("The inventory's shortage cost. By default 9.", "COST")
    ] = None


@dataclass(frozen=True, kw_only=True)
class _ReportOptions:
    directory: Annotated[Path, Option("The directory of a finished study.")] = field(kw_only=False)


def _run_study(function: Callable[..., Result], **options: Any) -> Result:
    preload_page_modules()
    try:
        return function(**options)
    except KeyboardInterrupt:
        message = f"Interrupted. The same command resumes from the runs in {options['out']}."
        print(message, file=sys.stderr)
        raise


def _run_granularity(**options: Any) -> Result:
    names = [name for name in ("lead_time", "holding", "shortage") if name in options]
    terms = {name: options.pop(name) for name in names}
    return _run_study(granularity, terms=terms, **options)


def _load_study(directory: Path) -> Result:
    if not isinstance(study := load(directory), StudyResult):
        raise InputError(f"`directory` must hold a study; {directory} is another kind of file.")
    return study


def _get_study_directory(kind: str, arguments: Mapping[str, Any]) -> Path:
    plant = arguments.get("plant", AblationOptions.plant)
    return Path("out", "-".join([kind, *re.findall("[a-z0-9]+", plant.lower())]))


def _get_report_directory(arguments: Mapping[str, Any]) -> Path:
    path: Path = arguments["directory"]
    return path.parent if path.is_file() else path


study_app = typer.Typer(
    help="Measure how the bucket size and each learning option affect the cost.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
add_command(
    study_app,
    "granularity",
    "Sweep grids over seeds, and recommend the smallest that is as good as the best.",
    _GranularityCommandOptions,
    _run_granularity,
    get_default_out=partial(_get_study_directory, "granularity"),
    list_outputs=lambda _: ["results.csv", "report.html"],
    out_help=_OUT_HELP,
)
add_command(
    study_app,
    "ablation",
    "Compare classic, Double, n-step and replay Q-learning, or any agents, on the same seeds.",
    AblationOptions,
    lambda **options: _run_study(ablation, **options),  # defers the import until the command runs
    get_default_out=partial(_get_study_directory, "ablation"),
    list_outputs=lambda _: ["results.csv", "report.html"],
    out_help=_OUT_HELP,
)
add_command(
    study_app,
    "report",
    "Write a finished study's tables and report again, without training.",
    _ReportOptions,
    _load_study,
    get_default_out=_get_report_directory,
    related_options=[GranularityOptions, AblationOptions],
    out_help="The output directory. By default DIRECTORY.",
)
app = typer.Typer(rich_markup_mode=None)
app.add_typer(study_app, name="study")
