"""A progress bar on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

lazy from rich.console import Console
lazy from rich.markup import escape
lazy from rich.progress import Progress


@contextmanager
def open_progress_bar(label: str, *, show: bool) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the fraction of the work done. Only a terminal shows the bar."""
    if not (show and sys.stderr.isatty()):
        yield lambda fraction: None
        return
    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(label), total=1.0)
        yield lambda fraction: bar.update(task, completed=fraction)
