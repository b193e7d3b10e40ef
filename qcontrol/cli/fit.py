"""The `fit` command."""

import typer

from qcontrol.cli.commands import add_command
from qcontrol.identification.options import FitOptions
lazy from qcontrol.identification.fitting import fit

app = typer.Typer(rich_markup_mode=None)
add_command(
    app,
    "fit",
    "Fit a process model with dead time to a log.",
    FitOptions,
    lambda **options: fit(**options),  # defers the import until the command runs
    list_outputs=lambda _: ["fit.json", "fit.html"],
)
