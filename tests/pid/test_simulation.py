import control
import numpy as np
import pytest

from plants import InputError, LinearProcess, named_process
from qcontrol.pid import Change, Controller, Gains, Nonidealities, compute_step_metrics, simulate

PROCESS = LinearProcess.second_order(2, 4, 1, dead_time=0.5)
GAINS = Gains(1, 0.25, 0.6, setpoint_weight=0.8, filter_time=0.2)


class ControllerProxy:
    """Exposes only the run-time interface, so that `simulate` cannot use the compiled loop."""

    def __init__(self, controller):
        self.dt, self.reset, self.update = controller.dt, controller.reset, controller.update


def test_simulate_matches_python_control():
    dt, z = 0.1, control.tf([1, 0], [1], 0.1)
    integral = 0.25 * dt / (z - 1)
    feedback = control.ss(1 + integral + 0.6 * (z - 1) / ((0.2 + dt) * z - 0.2))
    plant = control.c2d(control.ss(control.tf(2, [4, 5, 1])), dt) * control.ss(1 / z**5)
    feedforward = control.forced_response(0.8 + integral, inputs=np.ones(301)).outputs
    inputs = feedforward + 0.3 * (np.arange(301) >= 150)
    expected = control.forced_response(control.feedback(plant, feedback), inputs=inputs).outputs
    response = simulate(PROCESS, Controller(GAINS, dt), 30, load={15: 0.3})
    assert response.output == pytest.approx(expected, abs=1e-8)


def test_simulate_matches_compiled_loop_with_run_time_controller():
    options = {"setpoint": {0: 1, 12: -1}, "load": {5: 0.2}, "noise": 0.01, "seed": 3}
    controller = Controller(GAINS, 0.1, (-0.8, 0.8))
    expected = simulate(PROCESS, controller, 30, **options)
    actual = simulate(PROCESS, ControllerProxy(controller), 30, **options)
    assert actual.control == pytest.approx(expected.control, abs=1e-12)


def test_simulate_accepts_signal_as_mapping_function_or_array():
    controller, values = Controller(GAINS, 0.5), np.where(np.arange(61) / 2 >= 3, 0.4, 0.1)
    expected = simulate(PROCESS, controller, 30, setpoint=values, load=values)
    for signal in ({3: 0.4, 99: 7, 0: 0.1}, lambda time: 0.4 if time >= 3 else 0.1):
        actual = simulate(PROCESS, controller, 30, setpoint=signal, load=signal)
        assert (actual.setpoint == values).all()
        assert (actual.output == expected.output).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"setpoint": [1, 2]}, "11 numbers"),
        ({"load": lambda time: np.nan}, "`load` must be finite"),
        ({"setpoint": {-1: 1}}, "`setpoint` must be at least 0; got -1"),
        ({"start": np.nan}, "`start`"),
        ({"changes": [Change(0, duration=-1)]}, "`Change.duration`"),
        ({"changes": [Change(0, parameters=[1])]}, "length 0.*got 1"),
        ({"changes": [Change(0, duration=1, gain=2), Change(0.5, gain=3)]}, "during a drift"),
    ],
)
def test_simulate_rejects_invalid_input(options, message):
    with pytest.raises(InputError, match=message):
        simulate(PROCESS, Controller(GAINS, 0.1), 1, **options)


def test_compute_step_metrics_normalizes_by_step_size():
    time = np.linspace(0, 20, 2001)
    metrics = compute_step_metrics(time, 20 + 10 * (1 - np.exp(-time)), target=30)
    actual = metrics.rise_time, metrics.settling_time, metrics.overshoot, metrics.iae
    assert actual == pytest.approx((2.197, 3.912, 0, 10), abs=2e-3)
    assert compute_step_metrics([0, 1, 2, 3], [5, 6, -1, 0]).overshoot == pytest.approx(20)
    assert compute_step_metrics([0, 1], [0, 0.5], target=1).settling_time == np.inf


def test_simulate_applies_rate_limit_backlash_and_quantization():
    unit_gain = LinearProcess.from_coefficients(1, 1)  # its output is the actuator position

    def simulate_hardware(**options):
        return simulate(
            unit_gain, Controller(Gains(0.5, 2), 0.1), 5, hardware=Nonidealities(**options)
        )

    assert np.diff(simulate_hardware(rate_limit=0.3).output).max() == pytest.approx(0.03)
    response = simulate_hardware(dead_band=0.2)
    assert np.abs(response.control[:-1] - response.output[1:]).max() == pytest.approx(0.1)
    measurements = set(simulate_hardware(resolution=0.25).measurement)
    assert {0, 1} < measurements <= {0, 0.25, 0.5, 0.75, 1, 1.25}


def test_simulate_applies_step_and_drift_changes():
    controller = Controller(Gains(0.4, 0.1), 0.1)
    response = simulate(PROCESS, controller, 200, changes=[Change(100, gain=2, dead_time=2)])
    assert response.control[[999, -1]] == pytest.approx([0.5, 0.25], abs=1e-4)
    response = simulate(PROCESS, controller, 2100, changes=[Change(100, duration=2000, gain=3)])
    assert response.control[11000] == pytest.approx(0.25, abs=0.01)
    tank, changes = named_process("conical-tank"), [Change(0, parameters=[1.0])]
    response = simulate(tank, controller, 400, setpoint=0.25, start=0.25, changes=changes)
    assert response.control[[0, -1]] == pytest.approx([0.35, 0.5], abs=1e-4)


def test_simulate_accepts_python_control_system_with_delayed_step_or_ramp():
    # The closed loop is 1 / (5 s + 1).
    system, controller = control.tf(2, [10, 1]), Controller(Gains(1, 0.1), 0.01)
    delayed_step = simulate(system, controller, 60, setpoint={5: 1})
    assert delayed_step.metrics().settling_time == pytest.approx(5 * np.log(50), rel=0.01)
    ramp = simulate(system, controller, 60, setpoint=lambda time: 0.1 * time)
    assert ramp.setpoint[-1] - ramp.output[-1] == pytest.approx(0.5, rel=0.01)
