"""Build a command from an options dataclass, and print its result."""

import inspect
import itertools
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Protocol

import typer

from plants.errors import InputError
from qcontrol.options import Option, get_flags, is_argument, list_options, translate_parameters
lazy from qcontrol.output_directory import check_output_directory
lazy from qcontrol.storage import encode_json

_KEYWORD = inspect.Parameter.KEYWORD_ONLY
_OUT = inspect.Parameter("out", _KEYWORD, default=Path("out"), annotation=Path)
_FORCE = inspect.Parameter("force", _KEYWORD, default=False, annotation=bool)
_JSON = inspect.Parameter("json", _KEYWORD, default=False, annotation=bool)
_REMEDY = re.compile(r"\bPass ((?=`)(?:`[^`]*`|[^`.\n])+)")  # to the end of the sentence
_CHOICE_SEPARATOR = re.compile(r"\bor (?=`)")
_KEYWORD_VALUE = re.compile(r"`\w+=[^`]+`")
_MAX_SUGGESTED_COMMANDS = 4


class Result(Protocol):
    """The result of a command's function."""

    @property
    def notes(self) -> Iterable[str]:
        """What was assumed or excluded."""

    def summary(self) -> str:
        """Return a few lines for a terminal."""

    def to_dict(self) -> dict[str, object]:
        """Return the values as plain data."""

    def save(self, directory: Path, *, force: bool) -> list[Path]:
        """Write the output files and return their paths."""


def add_command(
    app: typer.Typer,
    name: str,
    help: str,
    options_class: Any,
    function: Callable[..., Result],
    *,
    get_default_out: Callable[[Mapping[str, Any]], Path] | None = None,
    list_outputs: Callable[[Mapping[str, Any]], Iterable[str]] = lambda arguments: (),
    related_options: Iterable[Any] = (),
    out_help: str = "The output directory.",
) -> None:
    """Add a command that calls `function` with the fields of `options_class` that were given.

    Every command also has `--out`, `--force` and `--json`. A positional field is a command-line
    argument, unless it declares a flag. The Python-only fields `out` and `progress` are set to the
    output directory and to True.

    Given the arguments, `get_default_out` returns the default output directory and `list_outputs`
    the files that are checked before the work starts. Messages may also name the fields of
    `related_options`.
    """
    declared_options = list_options(options_class)
    options = [
        (parameter, option) for parameter, option in declared_options if not option.python_only
    ]
    parsers = {parameter.name: option.parse for parameter, option in options if option.parse}
    options += [
        (_OUT, Option(out_help, "DIR", cli_type=Path if get_default_out else None)),
        (
            _FORCE,
            Option("Replace files in `out` that qcontrol did not write, or that were edited."),
        ),
        (_JSON, Option("Print one JSON object instead of the summary.")),
    ]
    flags = get_flags(options_class, *related_options) | {"json": "--json"}

    def run_command(out: Path, json: bool, force: bool, **values: Any) -> None:
        try:
            arguments = {
                key: parsers[key](value) if key in parsers else value
                for key, value in values.items()
                if value is not None
            }
            if get_default_out:
                out = out or get_default_out(arguments)
            implicit_arguments = {"out": out, "progress": True}
            arguments |= {
                key.name: implicit_arguments[key.name]
                for key, _ in declared_options
                if key.name in implicit_arguments
            }
            check_output_directory(out, list_outputs(arguments), force=force)
            result = function(**arguments)
            paths = result.save(out, force=force)
        except InputError as error:
            raise InputError(_format_error(str(error), flags)) from None
        for note in result.notes:
            print(f"note: {translate_parameters(note, flags)}", file=sys.stderr)
        if json:
            typer.echo(encode_json(result.to_dict()), nl=False)
        else:
            names = dict.fromkeys(path.relative_to(out).parts[0] for path in paths)
            summary = translate_parameters(result.summary(), flags)
            print(f"{summary}\n\nWritten to {out}: {', '.join(names)}")

    parameters = [_build_parameter(parameter, option, flags) for parameter, option in options]
    vars(run_command)["__signature__"] = inspect.Signature(parameters)
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app.command(name, help=help)(run_command)


def _format_error(message: str, flags: Mapping[str, str]) -> str:
    """Translate `message`, and list whole commands for the choices of its "Pass a or b." lines."""
    remedies = [_CHOICE_SEPARATOR.split(remedy) for remedy in _REMEDY.findall(message)]
    commands = []
    for choices in itertools.islice(itertools.product(*remedies), _MAX_SUGGESTED_COMMANDS):
        options = translate_parameters(" ".join(_KEYWORD_VALUE.findall(" ".join(choices))), flags)
        if options and "`" not in options:
            commands.append(f"  qcontrol {shlex.join(sys.argv[1:])} {options}")
    return "\n".join([translate_parameters(message, flags), *commands])


def _build_parameter(
    parameter: inspect.Parameter, option: Option, flags: Mapping[str, str]
) -> inspect.Parameter:
    annotation, default = parameter.annotation, parameter.default
    if option.cli_type is not None:
        annotation = option.cli_type
        if default is not parameter.empty:  # None leaves the function's own default in force
            annotation, default = annotation | None, None
    help = translate_parameters(option.help, flags)
    if is_argument(parameter, option):
        metadata = typer.Argument(metavar=option.metavar, help=help)
    else:
        metadata = typer.Option(flags[parameter.name], metavar=option.metavar, help=help)
    return inspect.Parameter(
        parameter.name, _KEYWORD, default=default, annotation=Annotated[annotation, metadata]
    )
