import math
from pathlib import Path

import control
import numpy as np
import pytest

import qcontrol
from qcontrol import InputError
from qcontrol.pid import Controller, Gains, to_control

GAINS = Gains(4, 0.2, 3, setpoint_weight=0.7, filter_time=1)


def create_controller(**options):
    return Controller(GAINS, 0.5, (0, 100), **options)


def run_loop(controller, setpoints, noise=0.0, measurement=20.0):
    """Run a first-order process whose steady state is ``20 + output``."""
    rng = np.random.default_rng(0)
    for setpoint in setpoints:
        output = controller.update(setpoint, measurement + rng.normal(0, noise))
        measurement += 0.025 * (20 + output - measurement)


def run_fault(controller, sample_count):
    return [controller.update(50, math.nan) for _ in range(sample_count)]


@pytest.mark.parametrize("noise", [0, 0.5])
@pytest.mark.parametrize("saturated_count", [1, 30, 3000])
@pytest.mark.parametrize("setpoint", [25, 55, 105])
def test_update_returns_steady_output_after_saturation(setpoint, saturated_count, noise):
    controller = create_controller()
    run_loop(controller, [70] * 800 + [setpoint] * 800 + [400] * saturated_count, noise)
    outputs = run_fault(controller, 10_000)
    assert outputs[:20] == [100] * 20
    assert outputs[20] == outputs[-1] == pytest.approx(setpoint - 20, abs=3 if noise else 0.01)


def test_update_returns_reset_output_when_loop_never_settled():
    controller = create_controller()
    controller.reset(20, 12)
    run_loop(controller, [400] * 2000)
    assert run_fault(controller, 21)[-2:] == [100, 12]


def test_update_keeps_output_off_when_it_stayed_off():
    controller = create_controller()
    run_loop(controller, [70] * 800 + [0] * 800)
    assert max(run_fault(controller, 100)) == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize(("timeout", "held_count"), [(0, 0), (0.3, 3), (0.39, 3), (math.inf, 9)])
def test_update_holds_output_for_timeout_after_load(tmp_path, timeout, held_count):
    saved = Controller(GAINS, 0.1, (0, 100), fault_timeout=timeout, fault_output=5)
    controller = qcontrol.load(saved.save(tmp_path / "controller.json"))
    controller.reset(20, 40)
    assert run_fault(controller, 9) == [40] * held_count + [5] * (9 - held_count)
    assert controller.timed_out == (held_count < 9)


def test_update_restarts_timeout_on_valid_sample():
    controller = create_controller(fault_timeout=1, fault_output=5)
    controller.reset(50, 40)
    assert {controller.update(50, reading) for reading in [math.nan, math.nan, 50] * 5} == {40}


def test_update_recovers_without_bump_after_timeout():
    controller = create_controller(fault_output=10)
    run_loop(controller, [70] * 500)
    run_fault(controller, 50)
    outputs = [controller.update(70, 40) for _ in range(3)]
    assert outputs == pytest.approx([10, 10, 10 + 0.2 * 0.5 * 30])
    assert not (controller.fault or controller.timed_out)


def test_update_keeps_bias_after_timeout_without_integral_action():
    controller = Controller(Gains(2, 0, 5), 1, fault_timeout=0, fault_output=0)
    controller.reset(50, 40)
    assert [controller.update(50, reading) for reading in (math.nan, 45)] == [0, 50]


def test_track_follows_manual_output_after_timeout():
    controller = create_controller(fault_timeout=0, fault_output=5)
    controller.track(50, math.nan, 33)
    assert controller.output == 33


def test_load_applies_default_timeout_to_file_without_one():
    directory = Path(__file__).parents[1] / "fixtures/format_1/controllers"
    controller = qcontrol.load(next(directory.glob("fixed*")))
    held_output = controller.update(100, 0)
    outputs = run_fault(controller, 1001)
    assert outputs[9] == held_output != outputs[-1] == 0


def test_to_control_matches_update_through_timeout():
    controller = create_controller(fault_timeout=1, fault_output=5)
    readings = [0, 1, *[1e35] * 4, 3, 3, 4]
    inputs = [[10] * len(readings), readings]
    times = 0.5 * np.arange(len(readings))
    actual = control.input_output_response(to_control(controller).nonlinear, times, inputs).outputs
    assert actual.ravel() == pytest.approx([controller.update(10, value) for value in readings])


def test_export_overrides_fault_settings_only_for_targets_that_have_them():
    result = qcontrol.export(create_controller(), "c", fault_timeout=3, fault_output=0)
    assert "QC_HOLD_SAMPLES 6UL" in result.files["qc_controller.h"]
    assert "QC_FAULT_OUTPUT (0.0)" in result.files["qc_controller.h"]
    with pytest.raises(InputError, match="`fault_output` applies only to c, st, csv"):
        qcontrol.export(create_controller(), "simple-pid", fault_output=0)
