import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import qcontrol
from qcontrol import Discretizer, InputError
from qcontrol.pid import Controller, Gains
from qcontrol.pid.controller import TuningConditions, Units
from qcontrol.pid.gain_table import GainTable

MEASUREMENTS = st.lists(st.floats(-50, 50), min_size=1, max_size=30)


def build_sign_table(negative_error_scales, positive_error_scales, **options):
    scales = [negative_error_scales, positive_error_scales]
    return GainTable(Discretizer([[-1, 0, 1]]), scales, **options)


def test_update_prevents_windup_when_proportional_term_saturates():
    controller = Controller(Gains(10, 1), 0.1, (0, 100))
    controller.reset(0)
    assert [controller.update(30, 0) for _ in range(100)] == [100] * 100
    assert controller.update(0, 0) == 0


def test_update_has_no_derivative_kick_on_setpoint_step_or_first_sample():
    controller = Controller(Gains(2, 0, 10), 0.1)
    assert controller.update(5, 5) == 0
    assert controller.update(6, 5) == 2


def test_update_applies_setpoint_weight_only_to_setpoint_changes():
    controller = Controller(Gains(2, setpoint_weight=0.25), 1)
    controller.reset(100, output=40)
    assert controller.update(104, 100) == pytest.approx(42)
    assert controller.update(104, 101) == pytest.approx(40)


@pytest.mark.parametrize("measurement", [math.nan, math.inf, -1e308])
def test_update_holds_output_and_state_on_invalid_measurement(measurement):
    controller, reference = (Controller(Gains(2, 1, 1, filter_time=0.3), 0.1) for _ in range(2))
    first_output = controller.update(1, 0)
    assert (controller.update(1, measurement), controller.fault) == (first_output, True)
    reference.update(1, 0)
    for _ in range(2):
        assert controller.update(1, 0.1) == reference.update(1, 0.1)
    assert (controller.fault, controller.faults) == (False, 1)


@pytest.mark.parametrize("table", [None, build_sign_table([1, 1, 1], [3, 2, 1])])
def test_track_gives_bumpless_transfer(table):
    controller = Controller(Gains(2, 0.5, 1, 0.7), 0.1, (0, 100), table)
    for _ in range(3):
        controller.track(setpoint=50, measurement=45, output=40)
    assert controller.update(50, 45) == pytest.approx(40)


def test_track_suspends_table_until_steady_state():
    table = build_sign_table([4, 4, 4], [0.25, 4, 4], steady_error_band=0.1, steady_rate_band=100)
    adaptive = Controller(Gains(2, 0.5, 1), 0.1, table=table)
    fixed = Controller(adaptive.gains, 0.1)
    for controller in (adaptive, fixed):
        controller.track(setpoint=50, measurement=45, output=40)
    for measurement in (45, 47, 51, 50):
        assert adaptive.update(50, measurement) == fixed.update(50, measurement)
    adaptive.update(50, 51)
    assert adaptive.current_gains.kp == 8


def test_update_changes_output_with_kp_scale_but_not_ki_scale():
    def compute_second_output(scales):
        controller = Controller(Gains(2, 1), 1, table=build_sign_table([1, 1, 1], scales))
        controller.reset(100)
        controller.update(99, 100)
        return controller.update(103, 100)

    unscaled_output = compute_second_output([1, 1, 1])
    assert compute_second_output([1, 8, 1]) == unscaled_output
    assert compute_second_output([2, 1, 1]) - unscaled_output == pytest.approx(2 * 3)


@pytest.mark.parametrize(
    ("scales", "message"),
    [([1, 0, 1], "ki must be above 0"), ([-2, 1, 1], "at least 0; got -2")],
)
def test_gain_table_rejects_invalid_scales(scales, message):
    with pytest.raises(InputError, match=message):
        build_sign_table(scales, [1, 1, 1])


def test_update_uses_fixed_gains_at_steady_state():
    table = build_sign_table([4, 4, 4], [4, 4, 4], steady_error_band=0.1, steady_rate_band=1)
    controller = Controller(Gains(2, 1), 1, table=table)
    controller.update(0.05, 0)
    assert controller.current_gains == controller.gains
    controller.update(0.5, 0)
    assert controller.current_gains.kp == 8


def test_update_accumulates_bounded_scales_with_stepwise_table():
    table = build_sign_table([1, 1, 1], [2, 0.5, 1], stepwise=True)
    controller = Controller(Gains(1, 1), 1, table=table)
    for expected in [(2, 0.5), (4, 0.25), (4, 0.25)]:
        controller.update(1, 0)
        assert (controller.current_gains.kp, controller.current_gains.ki) == expected


@given(MEASUREMENTS)
def test_update_respects_limits_and_negates_output_with_negated_gains(measurements):
    positive, negative = (
        Controller(Gains(3 * sign, sign, sign, 0.6, 0.2), 0.1, (-9, 9)) for sign in (1, -1)
    )
    for measurement in measurements:
        output = positive.update(5, measurement)
        assert abs(output) <= 9
        assert negative.update(5, measurement) == pytest.approx(-output)


@given(MEASUREMENTS)
def test_load_restores_saved_behavior(tmp_path_factory, measurements):
    table = build_sign_table(
        [0.5, 2, 1], [3, 1 / 3, 0], steady_error_band=0.5, steady_rate_band=2, output_change_time=1
    )
    controller = Controller(Gains(np.float64(1 / 3), 0.1, 0.7, 0.6, 0.2), 0.1, (0, math.inf), table)
    loaded = qcontrol.load(controller.save(tmp_path_factory.getbasetemp() / "controller.json"))
    for measurement in measurements:
        assert loaded.update(1, measurement) == controller.update(1, measurement)


def test_save_preserves_export_metadata_under_format_1_keys(tmp_path):
    metadata = (
        Units("min", "%", "K"),
        Gains(2, 3, 4, clamped_integral=True),
        TuningConditions((1.0, 2.0), True),
    )
    path = Controller(Gains(1), 0.1, (0, 1), None, *metadata).save(tmp_path / "controller.json")
    loaded, content = qcontrol.load(path), json.loads(path.read_bytes())["content"]
    assert (loaded.units, loaded.plain_gains, loaded.tuned_for) == metadata
    assert content["tuned_for"] == {"setpoints": [1, 2], "timed_log": True}
    assert content["units"] == {"time": "min", "output": "%", "measurement": "K"}
    assert content["plain_gains"]["clamped_integral"] is True


def test_gains_convert_between_parallel_ideal_and_series_forms():
    gains = Gains.from_series(10, 8, 2)
    assert (gains.kp, gains.ki, gains.kd) == pytest.approx((12.5, 1.25, 20))
    assert gains.ideal() == pytest.approx((12.5, 10, 1.6))
    assert gains.to_series() == pytest.approx((10, 8, 2))
    with pytest.raises(InputError, match="series form requires Ti >= 4 Td"):
        Gains.from_ideal(1, 3.9, 1).to_series()


@pytest.mark.parametrize("name", ["gains", "dt", "limits", "table"])
def test_controller_rejects_assignment_to_settings(name):
    controller = Controller(Gains(1), 0.1)
    value = getattr(controller, name)
    with pytest.raises(AttributeError):
        setattr(controller, name, value)
