"""The exception for invalid input, and validation of numeric parameters."""

import math
import numbers


class InputError(ValueError):
    """Invalid input. The message names the parameter, the constraint and the value received.

    A parameter is written in backticks as in Python, such as `lead_time` or `date_order="dmy"`.
    The command prints it as its option.
    """


def require_number(
    name: str,
    value: float,
    *,
    above: float | None = None,
    at_least: float | None = None,
    at_most: float | None = None,
) -> float:
    """Return `value` as a float. Raise `InputError` unless it is finite and within the bounds."""
    label = format_parameter(name)
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise InputError(f"{label} must be a finite number; got {value!r}.")
    if above is not None and value <= above:
        raise InputError(f"{label} must be above {above:g}; got {value:g}.")
    if at_least is not None and value < at_least:
        raise InputError(f"{label} must be at least {at_least:g}; got {value:g}.")
    if at_most is not None and value > at_most:
        raise InputError(f"{label} must be at most {at_most:g}; got {value:g}.")
    return float(value)


def require_integer(
    name: str, value: float, *, at_least: int = 0, at_most: int | None = None
) -> int:
    """Return `value` as an int. Raise `InputError` unless it is an integer within the bounds."""
    if not require_number(name, value, at_least=at_least, at_most=at_most).is_integer():
        raise InputError(f"{format_parameter(name)} must be an integer; got {value:g}.")
    return int(value)


def format_parameter(name: str) -> str:
    """Put a parameter's name in backticks. A descriptive phrase is returned unchanged."""
    return f"`{name}`" if name.isidentifier() else name
