"""`export`: select the target, validate its options and collect its files."""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
lazy from matplotlib.figure import Figure

from plants.errors import InputError, require_integer, require_number
from plants.processes.base import require_range
from qcontrol.options import accept_options
from qcontrol.output_directory import write_outputs
from qcontrol.pid.controller import Controller
from qcontrol.pid.export import csv_tables, products, source_code
from qcontrol.pid.export.options import ExportOptions
from qcontrol.pid.export.poor_fit import prepend_warning
from qcontrol.pid.export.rendering import TargetOutput, escape_comment, require_prefix
from qcontrol.pid.gain_table import NO_TABLE
from qcontrol.readers.tables.units import get_seconds_per_unit
from qcontrol.reporting.figures import GREY, FigureSpec
from qcontrol.reporting.text import format_table
from qcontrol.storage import PathLike, read_saved


class _Target(NamedTuple):
    title: str
    render: Callable[[Controller, ExportOptions], TargetOutput]
    options: tuple[str, ...] = ()


_FAULT_OPTIONS = ("fault_timeout", "fault_output")
_TARGETS = {
    "c": _Target("C99", source_code.render_c, ("float32", *_FAULT_OPTIONS)),
    "st": _Target(
        "Structured Text", source_code.render_structured_text, ("float32", *_FAULT_OPTIONS)
    ),
    "csv": _Target("CSV", csv_tables.render_csv, _FAULT_OPTIONS),
    "simple-pid": _Target("simple-pid", products.render_simple_pid),
    "arduino-pid": _Target("Arduino PID", products.render_arduino_pid, ("output_range",)),
    "klipper": _Target("Klipper", products.render_klipper, ("output_range",)),
    "rockwell": _Target("Rockwell Logix", products.render_rockwell, ("output_range", "span")),
}


@dataclass(frozen=True)
class ExportResult:
    """An exported controller. Nothing is on disk until `save`.

    Attributes
    ----------
    to : str
        The target.
    files : dict
        The content of each file, by name.
    settings : dict
        For another product: the form, the direction and the values to enter, under its own names.
    controller : Controller
        What was exported, in qcontrol's terms. For another product it has no table.
    notes : list of str
        What the target lacks, and what was assumed.
    """

    to: str
    files: dict[str, str | bytes]
    settings: dict[str, object]
    controller: Controller
    notes: list[str]
    source: Path | None = None

    def summary(self) -> str:
        """Return a few lines for a terminal."""
        table, unit = self.controller.table, escape_comment(self.controller.units.time)
        kind = f"a table of {table.grid.size} buckets" if table else "fixed gains"
        period = f"{self.controller.dt:g} {unit}".strip()
        rows = [(name, _format_setting(value)) for name, value in self.settings.items()]
        lines = format_table(rows, align_right=False, indent=2)
        title = f"{_TARGETS[self.to].title}: {kind}, tuned for dt = {period}"
        return "\n".join([*textwrap.wrap(self.controller.poor_fit_warning, 88), title, *lines])

    def to_dict(self) -> dict[str, object]:
        """Return the values as plain data."""
        return {
            "to": self.to,
            "files": list(self.files),
            "dt": self.controller.dt,
            "time_unit": self.controller.units.time,
            "table": self.controller.table is not None,
            "settings": self.settings,
            "poor_fit_reasons": list(self.controller.poor_fit_reasons),
            "notes": self.notes,
        }

    def plot(self) -> Figure:
        """Draw the range of each exported gain, in qcontrol's units, against the error."""
        return FigureSpec(self._draw_gain_ranges, size=(9.0, 3.0)).create_figure()

    def save(self, directory: PathLike, *, force: bool = False) -> list[Path]:
        """Write the files and return their paths."""
        inputs = [self.source] if self.source else []
        return write_outputs(directory, self.files, inputs=inputs, force=force)

    def _draw_gain_ranges(self, figure: Figure) -> None:
        table = self.controller.table or NO_TABLE
        edges = table.grid.edges[0]
        scales = table.scales.reshape(len(edges) - 1, -1, 3)
        edge_indices = np.arange(len(edges))
        for index, (axes, name) in enumerate(
            zip(figure.subplots(1, 3), ("kp", "ki", "kd"), strict=True)
        ):
            fixed_gain = getattr(self.controller.gains, name)
            axes.axhline(fixed_gain, color=GREY, linestyle="--", label="fixed")
            if self.controller.table:
                gains = fixed_gain * scales[..., index]
                minimum, maximum = gains.min(axis=1), gains.max(axis=1)
                axes.stairs(
                    maximum, edge_indices, baseline=minimum, fill=True, alpha=0.3, label="table"
                )
            ticks = np.unique(np.linspace(0, edge_indices[-1], 4).round().astype(int))
            axes.set_xticks(ticks, [f"{edge:.2g}" for edge in edges[ticks]])
            axes.set(title=name, xlabel="error, by bucket")
        figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper")


@accept_options(ExportOptions)
def export(options: ExportOptions) -> ExportResult:
    """Convert a controller to code, a table, or the gains of another product's PID.

    Parameters
    ----------
    {parameters}

    Returns
    -------
    ExportResult
        Call its ``save(directory)`` to write the files.

    Raises
    ------
    InputError
        If the target requires a unit or scale that is not known, or cannot run the controller.

    Examples
    --------
    >>> from qcontrol.pid import Controller, Gains
    >>> controller = Controller(Gains(2.0, 0.1), dt=0.5, limits=(0, 100))
    >>> list(export(controller, "c", prefix="oven").files)
    ['oven_controller.h', 'oven_controller.c']
    """
    options = _validate_options(options)
    source, controller = None, options.controller
    if not isinstance(controller, Controller):
        source, controller = _load_controller(controller)
    controller, notes = _copy_controller(controller, options)
    output = _TARGETS[options.to].render(controller, options)
    notes += output.notes
    warning = controller.poor_fit_warning
    files = {name: prepend_warning(name, text, warning) for name, text in output.files.items()}
    return ExportResult(options.to, files, output.settings, output.controller, notes, source)


def _validate_options(options: ExportOptions) -> ExportOptions:
    to, span, output_range = str(options.to).casefold(), options.span, options.output_range
    if to not in _TARGETS:
        raise InputError(f"`to` must be one of {', '.join(_TARGETS)}; got {to!r}.")
    values = {"float32": options.float32 or None, "output_range": output_range, "span": span}
    values |= _get_fault_overrides(options)
    for option, value in values.items():
        if value is not None and option not in _TARGETS[to].options:
            targets = [name for name, target in _TARGETS.items() if option in target.options]
            raise InputError(f"`{option}` applies only to {', '.join(targets)}; got target {to!r}.")
    return replace(
        options,
        to=to,
        prefix=require_prefix(options.prefix),
        span=None if span is None else require_number("span", span, above=0),
        output_range=None if output_range is None else require_range("output_range", output_range),
        seed=require_integer("seed", options.seed),
    )


def _load_controller(path: PathLike) -> tuple[Path, Controller]:
    try:
        source = Path(path)
    except TypeError:
        raise InputError(
            f"`controller` must be a Controller or its file; got a {type(path).__name__}. From "
            "the result of tune, pass its .controller."
        ) from None
    if source.is_dir():
        raise InputError(
            f"`controller` must be a file, such as {source / 'controller.json'}; got a directory."
        )
    saved = read_saved(source)
    if saved.kind != "controller":
        raise InputError(
            f"{source} holds a {saved.kind!r}, not a controller. Export a file that tune wrote."
        )
    return source, Controller.from_saved(saved)


def _get_fault_overrides(options: ExportOptions) -> dict[str, float]:
    values = {name: getattr(options, name) for name in _FAULT_OPTIONS}
    return {name: value for name, value in values.items() if value is not None}


def _copy_controller(
    controller: Controller, options: ExportOptions
) -> tuple[Controller, list[str]]:
    """Return a fresh controller, with the time unit and the fault settings of `options`."""
    notes, units, time_unit = [], controller.units, options.time_unit
    if type(controller) is not Controller:
        notes.append("Online learning is not exported, nor what it has learned.")
    if time_unit is not None:
        if get_seconds_per_unit(time_unit) is None:
            raise InputError(f"`time_unit` must be ms, s, min, h or d; got {time_unit!r}.")
        if get_seconds_per_unit(units.time) not in (None, get_seconds_per_unit(time_unit)):
            if controller.tuned_for and controller.tuned_for.has_time_unit:
                raise InputError(
                    "The log stated its unit of time, so this controller is already in seconds, "
                    f"and `time_unit={time_unit!r}` would make its gains wrong. Omit it."
                )
            notes.append(f"The times are interpreted as {time_unit}, not as {units.time}.")
        units = replace(units, time=time_unit)
    return controller.replace(units=units, **_get_fault_overrides(options)), notes


def _format_setting(value: object) -> str:
    if isinstance(value, tuple):
        return " to ".join(map(_format_setting, value))
    return f"{value:.6g}" if isinstance(value, float) else "none" if value is None else str(value)
