"""PID control: the control law, simulation, stability analysis, tuning and export."""

lazy from qcontrol.pid import rules
lazy from qcontrol.pid.controller import Controller
lazy from qcontrol.pid.gains import Gains
lazy from qcontrol.pid.online import OnlineController
lazy from qcontrol.pid.python_control import to_control
lazy from qcontrol.pid.simulation.closed_loop import Nonidealities
lazy from qcontrol.pid.simulation.metrics import compute_step_metrics
lazy from qcontrol.pid.simulation.simulator import Change, simulate
lazy from qcontrol.pid.stability import robustness

__all__ = [
    "Change",
    "Controller",
    "Gains",
    "Nonidealities",
    "OnlineController",
    "compute_step_metrics",
    "robustness",
    "rules",
    "simulate",
    "to_control",
]
