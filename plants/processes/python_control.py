"""Compile the equations of a python-control nonlinear system."""

import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import extending
from numba.core.errors import NumbaError, UnsupportedBytecodeError

from plants.arrays import Floats
from plants.errors import InputError
from plants.user_code import compile_user_function

_TIME_VARYING_MESSAGE = (
    "A nonlinear `system` must be time-invariant; its {} function uses the time t. Replace t by "
    "an entry of params, and tune for each value of interest."
)


class _ParamsType(numba.types.Opaque):  # type: ignore[misc]
    """The numba type of `params`. Kernels cannot read a dict, so each look-up is a constant."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__(f"params({values!r})")
        self.values = values


def compile_equations(system: Any) -> tuple[Callable[..., Floats], Callable[..., float]]:
    """Return the system's ``derivative(x, u, p)`` and ``output(x, p)``."""
    if (system.ninputs, system.noutputs) != (1, 1) or system.isdtime(strict=True):
        raise InputError(
            "A nonlinear `system` must be continuous-time, with one input and one output; got "
            f"{system.ninputs} inputs, {system.noutputs} outputs and system.dt={system.dt!r}. "
            "Create it with inputs=1, outputs=1."
        )
    if hasattr(system, "syslist"):
        raise InputError(
            "A nonlinear `system` must be a single control.nlsys; got an interconnection. Write "
            "its equations in one update function, or pass system.linearize(x, u)."
        )
    if not system.nstates:
        raise InputError(
            f"A nonlinear `system` must declare at least one state; got states={system.nstates}."
        )
    update_function = compile_user_function(system.updfcn)
    output_function = compile_user_function(system.outfcn or (lambda t, x, u, params: x))
    params = _build_params_getter(dict(system.params or {}))

    def build_derivative(time: Any) -> Any:
        return numba.njit(
            lambda x, u, p: _convert_to_vector(update_function(time(), x, np.array([u]), params()))
        )

    def build_output(time: Any, inputs: Any) -> Any:
        return numba.njit(
            lambda x, p: _convert_to_vector(output_function(time(), x, inputs(), params()))[0]
        )

    # An argument that must not be used gets an opaque type. Type inference then finds a use on
    # any code path, which evaluating the function at sample points could miss.
    opaque = _build_params_getter({})
    zero, zeros = numba.njit(lambda: 0.0), numba.njit(lambda: np.zeros(1))
    derivative, output = build_derivative(opaque), build_output(opaque, opaque)
    vector = numba.float64[::1]
    derivative_types, output_types = (vector, numba.float64, vector), (vector, vector)
    if not _can_compile(derivative, derivative_types):
        derivative = build_derivative(zero)
        if _can_compile(derivative, derivative_types):
            raise InputError(_TIME_VARYING_MESSAGE.format("update"))
    if not _can_compile(output, output_types):
        if _can_compile(build_output(zero, opaque), output_types):
            raise InputError(_TIME_VARYING_MESSAGE.format("output"))
        output = build_output(zero, zeros)
        if _can_compile(output, output_types):
            raise InputError(
                "A nonlinear `system` must have no direct feedthrough; its output function uses "
                "the input u. Add the sensor's lag as a state and return that state, or pass "
                "system.linearize(x, u): a linear system may have feedthrough."
            )
    return derivative, output  # NonlinearProcess reports any other compilation error


def _build_params_getter(values: dict[str, Any]) -> Any:
    params_type = _ParamsType(values)
    return extending.intrinsic(
        lambda typing: (params_type(), lambda context, *_: context.get_dummy_value())
    )


def _can_compile(function: Any, argument_types: tuple[Any, ...]) -> bool:
    try:
        function.compile(argument_types)
    except NumbaError, UnsupportedBytecodeError, NotImplementedError, TypeError:
        return False
    return True


def _convert_to_vector(value: Any) -> Floats:
    return np.asarray(value, dtype=np.float64).ravel()


def _overload_convert_to_vector(value: Any) -> Callable[..., Floats]:
    if isinstance(getattr(value, "dtype", None), numba.types.Array):  # such as [-x + u]
        return lambda value: np.array([element.item() for element in value])
    return lambda value: np.asarray(value).astype(np.float64).ravel()


def _overload_get(params: Any, name: Any, default: Any = None) -> Callable[..., Any] | None:
    if not isinstance(name, numba.types.StringLiteral):
        return None
    if name.literal_value not in params.values:
        return lambda params, name, default=None: default
    value = params.values[name.literal_value]
    value = np.array(value) if isinstance(value, list) else value
    return lambda params, name, default=None: value


def _overload_getitem(params: Any, name: Any) -> Callable[..., Any] | None:
    if isinstance(params, _ParamsType) and getattr(name, "literal_value", None) in params.values:
        key = name.literal_value
        return lambda params, name: params.get(key)
    return None


extending.register_model(_ParamsType)(extending.models.OpaqueModel)
extending.overload(_convert_to_vector, strict=False)(_overload_convert_to_vector)
extending.overload_method(_ParamsType, "get", prefer_literal=True, strict=False)(_overload_get)
extending.overload(operator.getitem, prefer_literal=True, strict=False)(_overload_getitem)
