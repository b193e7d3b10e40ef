"""Options declared once, as fields of frozen dataclasses, for a function and its command.

A module that declares options imports no numerical library, so that `--help` starts quickly.
Annotations are evaluated when a dataclass is defined; wrap a lazily imported type in a `type`
alias, whose value is not.
"""

import ast
import functools
import inspect
import re
import shlex
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import Annotated, Any, get_args

_PARAMETER_REFERENCE = re.compile(r"`(\w+)(?:=([^`]+))?`")


@dataclass(frozen=True)
class Option:
    """The metadata of a field, given as ``Annotated[type, Option(...)]``.

    Attributes
    ----------
    help : str
        The text for `--help` and the docstring. A parameter in backticks is shown as its option.
    metavar : str, optional
    cli_type : type, optional
        The type that the command accepts, if it is not the field's.
    parse : callable, optional
        Converts a value of `cli_type` to the field's type. It is not called for an absent option.
    flag : str, optional
        The option's declaration, such as ``"--nonlinear/--linear"``. By default it follows from
        the field's name, and a bool that defaults to False has no negative form.
    python_help : str
        Additional text for the docstring only.
    python_only : bool
        The command has no such option.
    """

    help: str
    metavar: str | None = None
    _: KW_ONLY
    cli_type: Any = None
    parse: Callable[[Any], Any] | None = None
    flag: str | None = None
    python_help: str = ""
    python_only: bool = False


Seed = Annotated[int, Option("The random seed. The same seed gives the same result.", "N")]


def list_options(options_class: Any) -> list[tuple[inspect.Parameter, Option]]:
    """Return each field as a function parameter with its metadata, positional ones first."""
    options = []
    signature = inspect.signature(options_class)
    annotations = {field.name: field.type for field in fields(options_class)}
    for name, parameter in signature.parameters.items():
        annotation, option = get_args(annotations[name])
        options.append((parameter.replace(annotation=annotation), option))
    return options


def accept_options[**Parameters, Options, Result](
    options_class: Callable[Parameters, Options],
) -> Callable[[Callable[[Options], Result]], Callable[Parameters, Result]]:
    """Give a function of one options value the parameters of `options_class`.

    The line ``{parameters}`` of its docstring is replaced by their descriptions.
    """

    def decorate_function(function: Callable[[Options], Result]) -> Callable[Parameters, Result]:
        @functools.wraps(function)
        def call_with_options(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            return function(options_class(*args, **kwargs))

        options = list_options(options_class)
        descriptions = "\n".join(_describe_parameter(*option) for option in options)
        call_with_options.__doc__ = (function.__doc__ or "").replace("{parameters}", descriptions)
        signature = inspect.Signature([parameter for parameter, _ in options])
        vars(call_with_options)["__signature__"] = signature
        return call_with_options

    return decorate_function


def _describe_parameter(parameter: inspect.Parameter, option: Option) -> str:
    heading = f"{parameter.name} : {inspect.formatannotation(parameter.annotation)}"
    if parameter.default is not parameter.empty:
        heading += f", default {parameter.default!r}"
    description = textwrap.fill(f"{option.help} {option.python_help}", 92)
    return f"{heading}\n{textwrap.indent(description, '    ')}"


def get_flags(*options_classes: Any) -> dict[str, str]:
    """Return the command-line spelling of each parameter. An earlier class takes precedence."""
    return {"out": "--out", "force": "--force"} | {
        parameter.name: format_flag(parameter, option)
        for options_class in reversed(options_classes)
        for parameter, option in list_options(options_class)
        if not option.python_only
    }


def translate_parameters(message: str, flags: Mapping[str, str]) -> str:
    """Rewrite each backticked Python parameter in `message` as its command-line option.

    >>> flags = {"lead_time": "--lead-time", "limits": "--limits"}
    >>> translate_parameters("Pass `lead_time` and `limits=(0, 100)`.", flags)
    'Pass --lead-time and --limits 0 100.'
    """

    def translate_reference(match: re.Match[str]) -> str:
        name, literal = match.groups()
        if name not in flags:
            return match[0]
        flag, _, negative_flag = flags[name].partition("/")
        if literal is None:
            return flag
        try:
            value = ast.literal_eval(literal)
        except ValueError, SyntaxError:  # a placeholder, such as (LO, HI)
            return f"{flag} {' '.join(literal.strip('()').split(', '))}"
        match value:
            case bool():
                return flag if value else negative_flag
            case tuple():
                return shlex.join([flag, *map(str, value)])
            case list():
                return " ".join(shlex.join([flag, str(item)]) for item in value)
        return shlex.join([flag, str(value)])

    return _PARAMETER_REFERENCE.sub(translate_reference, message)


def is_argument(parameter: inspect.Parameter, option: Option) -> bool:
    """Return whether the command takes the parameter as a positional argument."""
    return parameter.kind is not parameter.KEYWORD_ONLY and option.flag is None


def format_flag(parameter: inspect.Parameter, option: Option) -> str:
    """Return the parameter's declaration in the command."""
    if is_argument(parameter, option):
        return option.metavar or parameter.name.upper()
    name = parameter.name.replace("_", "-")
    is_negatable = parameter.annotation in (bool, bool | None) and parameter.default is not False
    return option.flag or (f"--{name}/--no-{name}" if is_negatable else f"--{name}")
