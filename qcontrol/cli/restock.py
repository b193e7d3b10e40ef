"""The `restock` command."""

import typer

from qcontrol.cli.commands import add_command
from qcontrol.inventory.options import RestockOptions
lazy from qcontrol.inventory.restocking import restock

app = typer.Typer(rich_markup_mode=None)
add_command(
    app,
    "restock",
    "Compute today's orders from a sales history, or a policy from a demand distribution.\n\n"
    "In each period: receive deliveries, order, meet demand, incur costs.",
    RestockOptions,
    lambda **options: restock(**options),  # defers the import until the command runs
    list_outputs=lambda options: [
        "orders.csv" if "history" in options else "policy.json",
        "report.html",
    ],
)
