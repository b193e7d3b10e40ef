"""The `qcontrol` command. Each subcommand imports its work only when it runs."""

import atexit
import gc
import importlib
import io
import sys
from typing import Any, override

import typer
from typer.core import TyperGroup

from plants.errors import InputError

_SUMMARIES = {
    "fit": "Fit a process model to a log.",
    "tune": "Tune a PID and its gain table, from a log or a model.",
    "export": "Write a controller as code or as another product's gains.",
    "restock": "Compute orders from a sales history or a demand model.",
    "study": "Measure the effect of bucket size and learning options.",
}


class _LazyGroup(TyperGroup):
    """Replaces a placeholder with its command on use: declaring every option takes 30 ms."""

    @override
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if (name := args[0]) in _SUMMARIES:
            module = importlib.import_module(f"qcontrol.cli.{name}")
            self.commands[name] = typer.main.get_group(module.app).commands[name]
        return super().resolve_command(ctx, args)


app = typer.Typer(
    cls=_LazyGroup,
    help="Control by tabular Q-learning, always measured against the best classical answer.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command_name, summary in _SUMMARIES.items():
    app.command(command_name, help=summary)(lambda: None)


def main() -> None:
    """Run the command. Bad input exits 2 with its cause and no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # any name prints in any locale
    # Searching the libraries' objects for garbage, on the way and at exit, takes 0.3 s or more.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    try:
        app()
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except MemoryError as error:  # an allocation that no estimate covers
        print(f"error: Out of memory. {error}".rstrip(), file=sys.stderr)
        sys.exit(2)
