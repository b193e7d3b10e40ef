"""The `export` command."""

import typer

from qcontrol.cli.commands import add_command
from qcontrol.pid.export.options import ExportOptions
from qcontrol.pid.tuning.options import TuneOptions
lazy from qcontrol.pid.export.exporter import export

app = typer.Typer(rich_markup_mode=None)
add_command(
    app,
    "export",
    "Write a controller as C, Structured Text, CSV or another product's gains.",
    ExportOptions,
    lambda **options: export(**options),
    related_options=[TuneOptions],
)
