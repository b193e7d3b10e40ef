import control
import numpy as np
import pytest

from qcontrol import Discretizer
from qcontrol.pid import to_control
from qcontrol.pid.controller import Controller
from qcontrol.pid.gain_table import GainTable
from qcontrol.pid.gains import Gains

DT = 0.2
GAINS = Gains(3.0, 0.8, 0.6, setpoint_weight=0.6, filter_time=0.3)
PLANT = control.c2d(control.ss(-0.2, 0.2, 1, 0, inputs="output", outputs="measurement"), DT)
SETPOINTS = np.repeat([1.0, 0.2], 60)


def simulate_interconnection(system, initial_state=0):
    loop = control.interconnect([system, PLANT], inputs="setpoint", outputs="output")
    times = DT * np.arange(len(SETPOINTS))
    return control.input_output_response(loop, times, SETPOINTS, initial_state).outputs.ravel()


def simulate_updates(controller, measurement=0.0):
    controller.reset(measurement, measurement)
    outputs = []
    for setpoint in SETPOINTS:
        outputs.append(controller.update(setpoint, measurement))
        measurement = PLANT.A.item() * measurement + PLANT.B.item() * outputs[-1]
    return outputs


@pytest.mark.parametrize("gains", [GAINS, Gains(2, 1), Gains(2, 1, 0.5, clamped_integral=True)])
def test_to_control_matches_update_without_limits(gains):
    controller = Controller(gains, DT)
    systems, expected = to_control(controller), simulate_updates(controller)
    np.testing.assert_allclose(simulate_interconnection(systems.linear), expected, atol=1e-9)
    np.testing.assert_allclose(simulate_interconnection(systems.nonlinear), expected, atol=1e-9)


@pytest.mark.parametrize("stepwise", [False, True])
def test_to_control_includes_limits_and_table_in_nonlinear_system(stepwise):
    grid = Discretizer.logarithmic(0.02, 1, [7, 5, 3])
    scales = np.random.default_rng(0).uniform(0.7, 1.4, (grid.size, 3))
    controller = Controller(GAINS, DT, (0, 1.3), GainTable(grid, scales, 0.01, 0.01, 1, stepwise))
    systems = to_control(controller)
    actual = simulate_interconnection(systems.nonlinear, [systems.rest_state(0.4, 0.4), 0.4])
    np.testing.assert_allclose(actual, simulate_updates(controller, 0.4), atol=1e-9)
    assert (actual.min(), actual.max()) == (0, 1.3)


def test_to_control_matches_pid_frequency_response_in_linear_system():
    linear, z = to_control(Controller(GAINS, DT)).linear, np.exp(0.7j)
    integral, derivative = 0.8 * DT / (z - 1), 0.6 * (z - 1) / ((0.3 + DT) * z - 0.3)
    assert linear.dt == DT
    assert linear(z)[0] == pytest.approx([3 * 0.6 + integral, -(3 + integral + derivative)])
