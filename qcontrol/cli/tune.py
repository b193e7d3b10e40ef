"""The `tune` command."""

from typing import Any

import typer

from qcontrol.cli.commands import add_command
from qcontrol.pid.tuning.options import TuneOptions
lazy from qcontrol.pid.tuning.tuner import tune
lazy from qcontrol.reporting.figures import preload_page_modules


def _run_tune(**options: Any) -> Any:
    run = tune  # resolves the lazy import first, so that the threads do not compete for modules
    preload_page_modules()
    return run(**options)


app = typer.Typer(rich_markup_mode=None)
add_command(
    app,
    "tune",
    "Tune a PID and learn a gain table for it, from a log or a model.",
    TuneOptions,
    _run_tune,
    list_outputs=lambda _: ["controller.json", "fixed.json", "adaptive.json", "report.html"],
)
