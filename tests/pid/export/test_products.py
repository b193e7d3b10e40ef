import configparser
import math
import runpy
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import qcontrol
from qcontrol import InputError
from qcontrol.pid.controller import Controller, Units
from qcontrol.pid.gains import Gains

HEATER_UNITS = Units("s", "%", "°C")
TUNED = Gains(5.0, 0.5, 4.0, setpoint_weight=0.5, filter_time=0.4)
PLAIN = Gains(3.0, 0.4, 1.5, clamped_integral=True)
REQUIRED_OPTIONS = {"simple-pid": {}, "arduino-pid": {}, "klipper": {}, "rockwell": {"span": 200}}


def build_controller(
    gains=TUNED, dt=0.3, limits=(0, 100), units=HEATER_UNITS, plain_gains=PLAIN, table=None
):
    return Controller(gains, dt, limits, table, units, plain_gains)


def build_reference_controller(dt):
    """Kc 2 %/degC, Ti 120 s and Td 10 s, in a product that integrates before it sums."""
    return build_controller(Gains(2 + dt / 60, 1 / 60, 20), dt, plain_gains=None)


def negate_gains(gains):
    return replace(gains, kp=-gains.kp, ki=-gains.ki, kd=-gains.kd)


def parse_klipper_settings(result):
    config = configparser.ConfigParser()
    config.read_string("[extruder]\n" + result.files["qc_klipper.cfg"])
    assert config.sections() == ["extruder"] and config["extruder"].pop("control") == "pid"
    return {name: float(value) for name, value in config["extruder"].items()}


@pytest.mark.parametrize(("unit", "seconds", "sign"), [("s", 1, 1), ("min", 60, -1)])
def test_export_simple_pid_matches_qcontrol_outputs(
    tmp_path, adversarial_unit, unit, seconds, sign
):
    plain_gains = PLAIN if sign > 0 else negate_gains(PLAIN)
    controller = build_controller(
        units=Units(unit, adversarial_unit, adversarial_unit), plain_gains=plain_gains
    )
    (path,) = qcontrol.export(controller, "simple-pid").save(tmp_path)
    module = runpy.run_path(path)
    assert module["DT"] == pytest.approx(0.3 * seconds)
    simple_pid, qcontrol_pid = (
        module["make_pid"](starting_output=30),
        Controller(plain_gains, 0.3, (0, 100)),
    )
    measurement, outputs = 40.0, []
    qcontrol_pid.reset(measurement, 30)
    for setpoint in np.repeat([45, 200, 30, -100, 50], 150):
        simple_pid.setpoint = setpoint
        outputs.append(simple_pid(measurement, dt=module["DT"]))
        assert outputs[-1] == pytest.approx(qcontrol_pid.update(setpoint, measurement), abs=1e-9)
        measurement += 0.05 * (40 + sign * (outputs[-1] - 30) - measurement)
    assert (min(outputs), max(outputs)) == (0, 100)


def test_export_simple_pid_accepts_unbounded_output(tmp_path):
    (path,) = qcontrol.export(build_controller(limits=(0, math.inf)), "simple-pid").save(tmp_path)
    assert runpy.run_path(path)["make_pid"]().output_limits == (0, None)


def test_export_arduino_sets_absolute_gains_direction_and_milliseconds(
    tmp_path, compile_sources, adversarial_unit
):
    units = Units("s", adversarial_unit, adversarial_unit)
    controller = build_controller(
        limits=(-math.inf, 80), units=units, plain_gains=negate_gains(PLAIN)
    )
    qcontrol.export(controller, "arduino-pid").save(tmp_path)
    (tmp_path / "PID_v1.h").write_text("""#include <stdio.h>
        enum { DIRECT = 0, REVERSE = 1, P_ON_E = 1 };
        struct PID {
            void SetControllerDirection(int way) { printf("%d ", way); }
            void SetSampleTime(int ms) { printf("%d ", ms); }
            void SetTunings(double p, double i, double d, int) { printf("%g %g %g ", p, i, d); }
            void SetOutputLimits(double low, double high) { printf("%g %g", low, high); }
        };\n""")
    main = '#include "qc_arduino_pid.h"\nint main() { PID pid; qc_configure(pid); }\n'
    (tmp_path / "main.cpp").write_text(main)
    compile_sources("c++", "-I.", "-o", "sketch", "main.cpp")
    stdout = subprocess.check_output([tmp_path / "sketch"], text=True)
    assert stdout == "1 300 2.88 0.4 1.5 -inf 80"


def test_export_arduino_scales_to_pwm_counts():
    actual = qcontrol.export(
        build_controller(limits=(0, 80)), "arduino-pid", output_range=(0, 100)
    ).settings
    assert (actual["Kp"], *actual["output_limits"]) == pytest.approx((2.88 * 2.55, 0, 204))


def test_export_klipper_matches_reference_gains():
    expected = {"pid_kp": 5.1, "pid_ki": 0.0425, "pid_kd": 51, "smooth_time": 0.3}
    assert (
        parse_klipper_settings(qcontrol.export(build_reference_controller(0.3), "klipper"))
        == expected
    )


def test_export_klipper_omits_smooth_time_without_derivative():
    controller = build_controller(dt=6, plain_gains=replace(PLAIN, kd=0))
    assert "smooth_time" not in parse_klipper_settings(qcontrol.export(controller, "klipper"))


def test_export_klipper_smooth_time_matches_derivative_filter(adversarial_unit):
    controller = build_controller(
        replace(TUNED, setpoint_weight=1), units=Units("s", adversarial_unit, "degC")
    )
    actual = parse_klipper_settings(qcontrol.export(controller, "klipper", output_range=(0, 100)))
    measurement, derivative, integral = 25.0, 0.0, 50 * 2.55 / actual["pid_ki"]
    controller.reset(measurement, 50)
    for reading in 25 + np.sin(np.arange(100) / 3):
        derivative += (reading - measurement - 0.3 * derivative) / actual["smooth_time"]
        measurement, error = reading, 25.2 - reading
        integral += 0.3 * error
        power = (
            actual["pid_kp"] * error + actual["pid_ki"] * integral - actual["pid_kd"] * derivative
        )
        assert power / 2.55 == pytest.approx(controller.update(25.2, reading), abs=1e-3)


def test_export_klipper_converts_dt_fahrenheit_and_watts():
    controller = build_controller(dt=2, limits=(0, 30), units=Units("s", "W", "°F"))
    result = qcontrol.export(controller, "klipper", output_range=(0, 40))
    actual = parse_klipper_settings(result)
    assert actual["pid_kp"] == pytest.approx((3 - 0.4 * 2) * 1.8 * 255 / 40)
    assert (actual["smooth_time"], actual["max_power"]) == (2, 0.75)
    assert any("--dt 0.3 --no-setpoint-weight" in note for note in result.notes)


def test_export_rockwell_matches_reference_gains():
    result = qcontrol.export(build_reference_controller(1), "rockwell", span=200)
    gains = [result.settings[name] for name in ("PGain", "IGain", "DGain")]
    assert gains == pytest.approx([4, 2, 2 / 3])
    text = " ".join(result.files["qc_rockwell.txt"].split())
    for line in ("ControlAction 0", "(.KI) 0.0333333 (1/s)", "(.KD) 40 (s)", "Ti 2 (min"):
        assert line in text


def test_export_rockwell_converts_reverse_action_milliamps_and_minutes():
    controller = build_controller(
        dt=0.1, limits=(8, 20), units=Units("", "mA"), plain_gains=negate_gains(PLAIN)
    )
    options = {"span": 50, "output_range": (4, 20), "time_unit": "min"}
    result = qcontrol.export(controller, "rockwell", **options)
    actual = [result.settings[name] for name in ("PGain", "IGain", "DGain", "sample_seconds")]
    assert actual == pytest.approx([2.96 * 50 / 16, 0.4 * 50 / 16, 1.5 * 50 / 16, 6])
    assert result.settings["output_limits"] == (25, 100)
    assert "ControlAction 1 (E = PV - SP)" in " ".join(result.files["qc_rockwell.txt"].split())


@pytest.mark.parametrize("to", REQUIRED_OPTIONS)
def test_export_reports_omitted_features_in_notes_and_file(to, controller_factories):
    result = qcontrol.export(
        build_controller(table=controller_factories["output-change"]().table),
        to,
        **REQUIRED_OPTIONS[to],
    )
    assert result.controller.gains == PLAIN
    (text,) = result.files.values()
    for message in (" ".join(result.notes), text):
        assert "setpoint weight" in message and "table is not exported" in message
        assert ("derivative filter" in message) == (to != "klipper")


@pytest.mark.parametrize(
    ("to", "changes", "options", "message"),
    [
        *(
            (to, {"units": Units("", "%")}, REQUIRED_OPTIONS[to], "`time_unit`")
            for to in REQUIRED_OPTIONS
        ),
        ("simple-pid", {"plain_gains": None}, {}, "`filter_time=0` `setpoint_weight=False`"),
        ("arduino-pid", {"dt": 0.0025}, {}, "`dt=0.002`"),
        ("arduino-pid", {"dt": 10}, {}, "one sign"),
        ("klipper", {"dt": 6}, {}, "`filter_time=2`"),
        ("klipper", {"dt": 0.1}, {}, "`dt=0.3`"),
        ("klipper", {"dt": 0.001, "units": Units("min", "%")}, {}, "`dt=0.005`"),
        ("klipper", {"plain_gains": negate_gains(PLAIN)}, {}, "only heats"),
        ("klipper", {"units": Units("s", "%", "bar")}, {}, "controls a temperature"),
        ("klipper", {"units": Units("s", "", "C"), "limits": (0, 1)}, {}, "`output_range"),
        ("klipper", {}, {"output_range": (200, 300)}, "outside the output range"),
        ("rockwell", {}, {}, "`span`"),
    ],
)
def test_export_rejects_missing_or_incompatible_settings(to, changes, options, message):
    with pytest.raises(InputError, match=message):
        qcontrol.export(build_controller(**changes), to, **options)
