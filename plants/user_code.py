"""Compile user-defined Python functions with bounds checking."""

import inspect
import re
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any, cast

import numba
from numba.core.errors import NumbaError, UnsupportedBytecodeError
from numba.extending import is_jitted

from plants.errors import InputError
from plants.jit import get_package_name, get_referenced_names, is_built_in, resolve_globals

_LIBRARIES = ("numpy", "numba", "scipy", "random")  # numba has its own implementations
_HINTS = {  # keyed by a pattern of numba's error message; the last matches any message
    r"etitem\(array\(.*\), float64[,)]": "Entries of the state are floats, so index with "
    "int(state[...]).",
    r"setitem\(array\(.*\), .*, array\(": "An array entry must be a scalar. The state, the "
    "parameters and the disturbance are arrays, so write disturbance[0].",
    r"float\(bool\)": "Write 1.0 * (...) in place of float(...) of a comparison.",
    "": "Use numbers, NumPy arrays, math and Python functions; pass constants in `parameters`.",
}


def compile_user_function[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` and its Python callees on first call, for the argument types received."""
    python_function = getattr(function, "py_func", function)
    if is_jitted(function) and is_built_in(function):
        return function
    if not isinstance(python_function, FunctionType):
        raise InputError(f"Expected a Python function; got {function!r}.")
    return cast(Function, _compile_with_helpers(python_function, {}))


def compile_to_signature[Function: Callable[..., Any]](
    function: Function, signature: Any, usage: str
) -> Function:
    """Compile `function` to `signature`, or raise an `InputError` that shows the expected `usage`.

    The explicit signature casts the return values, so an integer reward or a bool flag is accepted.
    The result is not cached, because the function's globals may change.
    """
    if is_jitted(function) and (
        is_built_in(function) or _is_compiled_with_bounds_check(function, signature)
    ):
        return function
    python_function = getattr(function, "py_func", function)
    if not isinstance(python_function, FunctionType):
        raise InputError(f"Expected a Python function {usage}; got {function!r}.")
    name = python_function.__name__
    if len(inspect.signature(python_function).parameters) != len(signature.args):
        raise InputError(
            f"The signature must be {usage}; got {name}{inspect.signature(python_function)}."
        )
    compiled = _compile_with_helpers(python_function, {})
    if not is_jitted(compiled):  # under NUMBA_DISABLE_JIT
        return function
    try:
        compiled.compile(signature)
    except (NumbaError, UnsupportedBytecodeError) as error:
        raise InputError(_format_compile_error(name, usage, str(error))) from None
    return cast(Function, compiled)


def iterate_user_code(function: Callable[..., Any]) -> Iterator[CodeType]:
    """Yield the code objects of a compiled user function and of its transitive callees."""
    stack, visited = [function], set()
    while stack:
        python_function = getattr(stack.pop(), "py_func", None)
        if python_function and python_function not in visited and not is_built_in(python_function):
            visited.add(python_function)
            yield python_function.__code__
            stack += _get_referenced_globals(python_function).values()
            stack += [cell.cell_contents for cell in python_function.__closure__ or ()]


def _get_referenced_globals(function: FunctionType) -> dict[str, Any]:
    return resolve_globals(function.__globals__, get_referenced_names(function.__code__))


def _is_compiled_with_bounds_check(function: Any, signature: Any) -> bool:
    return bool(function.targetoptions.get("boundscheck")) and (
        function.nopython_signatures == [signature]
    )


def _compile_with_helpers(
    python_function: FunctionType, dispatchers: dict[FunctionType, Any]
) -> Any:
    """Return a compiled copy of a function that calls compiled copies of its helpers."""
    if python_function in dispatchers:
        return dispatchers[python_function]

    def compile_reference(value: Any) -> Any:
        helper = value.py_func if is_jitted(value) else value
        if isinstance(helper, FunctionType) and not (
            is_built_in(helper) or get_package_name(helper) in _LIBRARIES
        ):
            return _compile_with_helpers(helper, dispatchers)
        return value

    namespace = dict(python_function.__globals__)
    cells = tuple(CellType() for _ in python_function.__closure__ or ())
    function_copy = FunctionType(
        python_function.__code__,
        namespace,
        python_function.__name__,
        python_function.__defaults__,
        cells,
    )
    dispatchers[python_function] = numba.njit(
        function_copy, nogil=True, error_model="numpy", boundscheck=True, forceinline=True
    )
    for name, value in _get_referenced_globals(python_function).items():
        namespace[name] = compile_reference(value)
    for cell, original in zip(cells, python_function.__closure__ or (), strict=True):
        cell.cell_contents = compile_reference(original.cell_contents)
    return dispatchers[python_function]


def _format_compile_error(name: str, usage: str, message: str) -> str:
    message = re.sub(r"\x1b\[[0-9;]*m", "", message)
    lines = [line.strip() for line in message.splitlines()]
    cause = next((line for line in lines if line and not line.startswith("Failed in")), "")
    if cause.startswith(("No conversion from", "Can't unify return type", "Cannot cast")):
        return f"{name} must match {usage} on every code path; it returns another type."
    hint = next(hint for pattern, hint in _HINTS.items() if re.search(pattern, message))
    location_match = re.search(r'File "(.*)", line (\d+)', message)
    location = f" ({location_match[1]}, line {location_match[2]})" if location_match else ""
    return f"{name} cannot be compiled{location}: {cause.rstrip('.:')}. {hint}"
