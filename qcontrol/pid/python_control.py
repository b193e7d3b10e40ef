"""Conversion of a controller to python-control systems."""

import math
from dataclasses import dataclass
from typing import Any

lazy import control

from plants.arrays import Floats
from qcontrol.pid import law, runtime
from qcontrol.pid.controller import Controller

_SIGNAL_NAMES = {"inputs": ["setpoint", "measurement"], "outputs": ["output"]}
# The entries of the controller state, as deviations from steady state so that zero is valid.
_STATE_NAMES = [
    *("error", "rate", "filtered_output_change", "last_measurement", "last_setpoint", "integral"),
    *("last_output", "is_table_suspended", "kp_change", "ki_change", "kd_change"),
    *runtime.STATE_NAMES,
]


@dataclass(frozen=True)
class ControlSystems:
    """Two discrete-time systems with inputs "setpoint" and "measurement", and output "output".

    In both, the zero state is the steady state with measurement 0 and output 0.

    Attributes
    ----------
    linear : control.StateSpace
        The fixed gains with the derivative filter and setpoint weight, without limits or gain
        table. The loop transfer function is ``-linear[0, 1] * plant``.
    nonlinear : control.NonlinearIOSystem
        The complete controller, with its fault timeout. It runs the code of `Controller.update`.
    """

    linear: Any
    nonlinear: Any

    @staticmethod
    def rest_state(measurement: float, output: float) -> Floats:
        """Return the steady state of `nonlinear` that `Controller.reset` would set."""
        return runtime.build_steady_state(measurement, output) - runtime.build_steady_state(
            0.0, 0.0
        )


def to_control(controller: Controller, name: str = "pid") -> ControlSystems:
    """Convert a controller to python-control systems, with its `dt` as the timebase.

    Parameters
    ----------
    controller : Controller
        Its run-time state is neither read nor modified.
    name : str
        The name of both systems, for `control.interconnect`.

    Returns
    -------
    ControlSystems

    Examples
    --------
    >>> from qcontrol import pid
    >>> systems = pid.to_control(pid.Controller(pid.Gains(kp=2, ki=0.5), dt=0.1))
    >>> systems.linear.input_labels, systems.linear.D.tolist()
    (['setpoint', 'measurement'], [[2.0, -2.0]])
    """
    # Copied, because an online controller modifies its own settings.
    local_copy = controller.replace()
    origin = runtime.build_steady_state(0.0, 0.0)

    def update_state(time: float, state: Floats, inputs: Floats, parameters: object) -> Floats:
        controller_state = state + origin
        local_copy.run_sample(controller_state, float(inputs[0]), float(inputs[1]), math.nan)
        return controller_state - origin

    def compute_output(time: float, state: Floats, inputs: Floats, parameters: object) -> Floats:
        return update_state(time, state, inputs, parameters)[[law.OUTPUT]]

    options = {"dt": controller.dt, "name": name, **_SIGNAL_NAMES}
    matrices = _build_state_space_matrices(controller)
    return ControlSystems(
        control.ss(*matrices, states=["integral", "lagged_measurement"], **options),
        control.nlsys(update_state, compute_output, states=_STATE_NAMES, **options),
    )


def _build_state_space_matrices(controller: Controller) -> list[list[list[float]]]:
    """Return A, B, C and D. The filtered rate is ``rate_gain * (lagged - current measurement)``."""
    gains = controller.gains
    decay, rate_gain = law.compute_derivative_filter(controller.dt, gains.filter_time)
    integral_gain, derivative_gain = gains.ki * controller.dt, gains.kd * rate_gain
    return [
        [[1, 0], [0, decay]],
        [[integral_gain, -integral_gain], [0, 1 - decay]],
        [[1, derivative_gain]],
        [[gains.kp * gains.setpoint_weight, -gains.kp - derivative_gain]],
    ]
