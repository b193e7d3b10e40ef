"""The registry of built-in processes, and conversion of other model types to a process."""

import math
import sys
from collections.abc import Callable
from typing import Any

from plants.arrays import Floats
from plants.errors import InputError
from plants.jit import inlined
from plants.processes.base import OperatingConditions, Process
from plants.processes.linear import LinearProcess
from plants.processes.nonlinear import NonlinearProcess

_MIN_LEVEL = 0.05
_KELVIN_OFFSET = 273.15
_LN_10 = math.log(10)


@inlined
def _compute_conical_tank_rates(state: Floats, inflow: float, parameters: Floats) -> tuple[float]:
    level = max(state[0], _MIN_LEVEL)
    rate = (inflow - parameters[0] * math.sqrt(level)) / (20 * (0.05 + level**2))
    return (rate if level > _MIN_LEVEL else max(rate, 0.0),)


@inlined
def _compute_spherical_tank_rates(state: Floats, inflow: float, parameters: Floats) -> tuple[float]:
    min_level, max_level = _MIN_LEVEL, 2 - _MIN_LEVEL
    level = min(max(state[0], min_level), max_level)
    outflow = parameters[0] * math.sqrt(2 * 9.81 * level)
    rate = (inflow - outflow) / (math.pi * level * (2 - level))
    return (
        0.0 if (level == min_level and rate < 0) or (level == max_level and rate > 0) else rate,
    )


@inlined
def _compute_reactor_rates(
    state: Floats, coolant: float, parameters: Floats
) -> tuple[float, float]:
    temperature, concentration = state[0], state[1]
    reaction_rate = 7.2e10 * math.exp(-8750 / temperature) * concentration
    heat_exchange = parameters[0] / 23900 * (coolant - temperature)
    return (
        350 - temperature + 5e4 / 239 * reaction_rate + heat_exchange,
        1 - concentration - reaction_rate,
    )


@inlined
def _compute_neutralization_rates(
    state: Floats, base_flow: float, parameters: Floats
) -> tuple[float, float]:
    # The charge balance gives the acid invariant from the pH, so the pH can be a state and no
    # step needs a root finder.
    carbonate, buffer_flow, base_flow = state[1], parameters[0], max(base_flow, 0.0)
    hydrogen = math.exp(-_LN_10 * state[0])
    hydroxide, carbonic_acid_ratio, carbonate_ratio = (
        1e-14 / hydrogen,
        10**6.35 * hydrogen,
        10**-10.25 / hydrogen,
    )
    bicarbonate_fraction = 1 / (1 + carbonic_acid_ratio + carbonate_ratio)
    charge = (1 + 2 * carbonate_ratio) * bicarbonate_fraction
    acid = hydrogen - hydroxide - carbonate * charge
    total_flow = 16.6 + buffer_flow + base_flow
    acid_rate = (16.6 * 3e-3 - buffer_flow * 3e-2 - base_flow * 3.05e-3 - total_flow * acid) / 2898
    carbonate_rate = (buffer_flow * 3e-2 + base_flow * 5e-5 - total_flow * carbonate) / 2898
    charge_slope = (
        2 * carbonate_ratio - charge * (carbonate_ratio - carbonic_acid_ratio)
    ) * bicarbonate_fraction
    buffer_capacity = _LN_10 * (hydrogen + hydroxide + carbonate * charge_slope)
    return -(acid_rate + charge * carbonate_rate) / buffer_capacity, carbonate_rate


@inlined
def _compute_heater_rates(state: Floats, power: float, parameters: Floats) -> tuple[float]:
    temperature, ambient = state[0] + _KELVIN_OFFSET, parameters[0] + _KELVIN_OFFSET
    heat_loss = 0.012 * (temperature - ambient) + 6.124e-11 * (temperature**4 - ambient**4)
    return ((0.01 * power - heat_loss) / 2,)


_PROCESS_FACTORIES: dict[str, Callable[[str], Process]] = {
    "first-order": lambda name: LinearProcess.first_order(
        1, 10, 1, name=name, conditions=OperatingConditions((0, 1.5), (0.2, 0.8), 0.002)
    ),
    "conical-tank": lambda name: NonlinearProcess(
        _compute_conical_tank_rates,
        guess=[0.5],
        parameters=[0.7],  # the outflow coefficient
        dead_time=1,
        name=name,
        conditions=OperatingConditions((0, 1), (0.2, 0.8), 0.002, dt=0.2, duration=120),
    ),
    "spherical-tank": lambda name: NonlinearProcess(
        _compute_spherical_tank_rates,
        guess=[1.0],
        parameters=[0.08],  # the outlet's area
        dead_time=1,
        name=name,
        conditions=OperatingConditions((0, 1), (0.2, 1.8), 0.005, 0.2, None, "s", "m3/s", "m"),
    ),
    "cstr": lambda name: NonlinearProcess(
        _compute_reactor_rates,
        guess=[324.475, 0.87725],
        parameters=[5e4],  # the jacket's heat transfer coefficient times area
        dead_time=0.05,
        rest_input=300,
        name=name,
        conditions=OperatingConditions((270, 330), (320, 350), 0.05, 0.01, None, "min", "K", "K"),
    ),
    "ph": lambda name: NonlinearProcess(
        _compute_neutralization_rates,
        guess=[7.026, 5.3e-4],
        parameters=[0.55],  # the buffer's flow
        dead_time=10,
        rest_input=15.6,
        name=name,
        conditions=OperatingConditions((0, 30), (6, 10), 0.01, 2, None, "s", "ml/s", "pH"),
    ),
    "heater": lambda name: NonlinearProcess(
        _compute_heater_rates,
        guess=[49.0],
        parameters=[23.0],  # the ambient temperature
        dead_time=10,
        name=name,
        conditions=OperatingConditions((0, 100), (30, 60), 0.1, 1, None, "s", "%", "degC"),
    ),
}


def named_process(name: str) -> Process:
    """Return a built-in process.

    Parameters
    ----------
    name : {"first-order", "conical-tank", "spherical-tank", "cstr", "ph", "heater"}

    Examples
    --------
    >>> named_process("heater").conditions.limits
    (0, 100)
    """
    key = name.strip().lower().replace("_", "-")
    if key not in _PROCESS_FACTORIES:
        raise InputError(
            f"Unknown plant {name!r}; expected one of {', '.join(_PROCESS_FACTORIES)}."
        )
    return _PROCESS_FACTORIES[key](key)


def is_model(source: object) -> bool:
    """Return whether `source` is a process or a python-control system."""
    control = sys.modules.get("control")  # a system can exist only if it has been imported
    return isinstance(source, (Process, control.InputOutputSystem) if control else Process)


def convert_to_process(model: Any) -> Process:
    """Convert a name, a python-control system or a process to a process."""
    if isinstance(model, str):
        return named_process(model)
    if not is_model(model):
        raise InputError(
            f"`plant` must be a name, a process or a python-control system; got {model!r}."
        )
    if isinstance(model, Process):
        return model
    is_nonlinear = hasattr(model, "updfcn") and not hasattr(model, "A")
    return (NonlinearProcess if is_nonlinear else LinearProcess).from_control(model)


def require_linear_process(model: Any) -> LinearProcess:
    """Convert `model` to a process, and raise `InputError` unless it is linear."""
    process = convert_to_process(model)
    if not isinstance(process, LinearProcess):
        raise InputError(
            f"The process must be linear; got a {type(process).__name__}. Pass "
            "process.linearized(output)."
        )
    return process
