"""Logs on which a least-squares fit is misleading, and the options that add prior knowledge."""

import json

import numpy as np
import pytest
from scipy import signal

import qcontrol
from plants.errors import InputError


def simulate_loop(
    compute_command, gain, lag, dead_time, *, rows=500, noise=0.02, load=0, actuator=float
):
    """Log a first-order process, from a steady state of 0, under `compute_command(row, y)`."""
    readings = np.random.default_rng(rows).normal(0, noise, rows)
    loads, pole = np.broadcast_to(load, rows), np.exp(-1 / lag)
    commands, applied, state = np.zeros(rows), np.zeros(rows + dead_time), 0.0
    for row in range(rows):
        readings[row] += state
        commands[row] = compute_command(row, readings[row])
        applied[row + dead_time] = actuator(commands[row]) + loads[row]
        state = pole * state + (1 - pole) * gain * applied[row]
    return {"t": np.arange(rows), "u": commands, "y": readings}


def build_controller(setpoint, kp, ki, kd=0.0, limits=(-np.inf, np.inf)):
    integral = previous = 0.0

    def compute_command(row, reading):
        nonlocal integral, previous
        error = (setpoint[row] if np.ndim(setpoint) else setpoint) - reading
        command = kp * error + integral - kd * (reading - previous)
        integral += ki * error * (limits[0] < command < limits[1])
        previous = reading
        return np.clip(command, *limits)

    return compute_command


def build_step_log(gain=2.0, lag=10, dead_time=3, levels=(0, 5, -3, 4), hold=80, **options):
    inputs = np.repeat(levels, hold)
    return simulate_loop(
        lambda row, _: inputs[row], gain, lag, dead_time, rows=len(inputs), **options
    )


def generate_load(rows, amplitude):
    noise = np.random.default_rng(1).normal(size=rows)
    return amplitude * signal.lfilter([0.2], [1, -0.98], noise)


def assert_first_order(result, gain, lag, dead_time, tolerance=0.05):
    parameters = result.first_order.parameters
    assert result.poor_reasons == ()
    assert [parameters["gain"], parameters["time_constant"]] == pytest.approx(
        [gain, lag], rel=tolerance
    )
    assert parameters["dead_time"] == pytest.approx(dead_time, abs=0.3)


@pytest.mark.parametrize(("gain", "lag", "dead_time"), [(-0.2, 70, 2), (0.5, 40, 5)])
def test_fit_needs_initial_input_for_saturated_startup(gain, lag, dead_time):
    compute_command = build_controller(45 * gain, 4 / gain, 0.03 / gain, limits=(0, 100))
    log = simulate_loop(compute_command, gain, lag, dead_time, rows=400)
    result = qcontrol.fit(log)
    assert any("`initial_input=U`" in reason for reason in result.poor_reasons)
    assert result.model.gain_sign == np.sign(gain)
    assert_first_order(qcontrol.fit(log, initial_input=0), gain, lag, dead_time)


def test_fit_is_poor_when_hidden_saturation_favors_controller_inverse():
    log = simulate_loop(
        build_controller(6, 0.8, 0.5), 1.2, 60, 4, rows=700, actuator=lambda u: np.clip(u, -5, 15)
    )
    assert "controller's inverse" in qcontrol.fit(log).poor_reasons[0]


@pytest.mark.parametrize(("ki", "kd", "stride"), [(0, 0, 1), (0, 4, 1), (0.05, 0, 3)])
def test_fit_is_poor_for_regulation_by_any_controller(ki, kd, stride):
    compute_command = build_controller(0, 1, ki, kd)
    log = simulate_loop(
        compute_command, 2, 20, 2, rows=400 * stride, load=generate_load(400 * stride, 1)
    )
    log = {name: values[::stride].round(3) for name, values in log.items()}
    assert "controller's inverse" in qcontrol.fit(log).poor_reasons[0]


def test_fit_uses_setpoint_as_instrument_under_large_disturbance():
    gain = -0.4
    setpoint = np.repeat([0, 3, -2, 2, -3, 1], 100) * gain
    load = generate_load(600, 0.3) + 2 * np.sin(np.arange(600) / 50)
    compute_command = build_controller(setpoint, 1.5 / gain, 0.1 / gain)
    log = simulate_loop(compute_command, gain, 15, 3, rows=600, load=load, noise=0.005)
    result = qcontrol.fit(log | {"sp": setpoint})
    assert_first_order(result, gain, 15, 3, tolerance=0.15)
    assert any("instrument" in note for note in result.notes)
    assert "step the setpoint and log it" in qcontrol.fit(log).poor_reasons[0]


def test_fit_ignores_setpoint_that_tracks_output_in_manual_mode():
    log = build_step_log(levels=np.random.default_rng(0).uniform(-5, 5, 40), hold=8)
    result = qcontrol.fit(log | {"sp": log["y"]})
    assert not result.closed_loop
    assert_first_order(result, 2, 10, 3)


@pytest.mark.parametrize(("gain", "load_amplitude"), [(0.1, 0), (-0.3, 15)])
def test_fit_identifies_lag_dominant_process_under_relay(gain, load_amplitude):
    command = 50.0

    def compute_command(_, reading):
        nonlocal command
        if abs(reading / gain) > 3:
            command = -50 * np.sign(reading / gain)
        return command

    load = load_amplitude * np.sin(np.arange(700) / 45)
    result = qcontrol.fit(
        simulate_loop(compute_command, gain, 90, 5, rows=700, load=load, noise=0.005)
    )
    parameters = result.first_order.parameters
    assert (result.closed_loop, result.poor) == (True, bool(load_amplitude))
    assert parameters["gain"] / parameters["time_constant"] == pytest.approx(gain / 90, rel=0.1)
    assert parameters["dead_time"] == pytest.approx(5, abs=0.5)


@pytest.mark.parametrize(("gain", "lag", "hold"), [(-0.5, 4.5, 1), (3, 9, 2), (1, 3, 40)])
def test_fit_advances_input_for_same_row_response(gain, lag, hold):
    levels = np.append(0, np.random.default_rng(hold).uniform(-20, 20, 320 // hold))
    log = build_step_log(gain, lag, 0, levels, hold, noise=0.1)
    log = {"t": log["t"][:-1], "u": log["u"][:-1], "y": log["y"][1:]}
    result = qcontrol.fit(log)
    assert not result.closed_loop
    assert_first_order(result, gain, lag, 0)
    assert result.score(log)["first_order"] == pytest.approx(0.1, rel=0.15)


def build_sticky_log(static_band, kinetic_band):
    position = 0.0

    def move_valve(command):
        nonlocal position
        if abs(command - position) > static_band:
            position = command - np.sign(command - position) * kinetic_band
        return position

    levels = (0, 8, 16, 8, 0, 2, 4, 2, 10, 0)
    return build_step_log(1.5, 6, 2, levels, 50, noise=0.1, actuator=move_valve)


@pytest.mark.parametrize(("static_band", "kinetic_band"), [(1.5, 1.5), (3, 0), (3, 1)])
def test_fit_estimates_stiction_and_backlash(static_band, kinetic_band):
    log = build_sticky_log(static_band, kinetic_band)
    result = qcontrol.fit(log)
    assert_first_order(result, 1.5, 6, 2)
    assert result.to_dict()["stiction"]["kinetic_band"] == pytest.approx(kinetic_band, abs=0.1)
    assert result.score(log)["first_order"] < 0.12


def test_fit_is_poor_when_backlash_is_large_relative_to_steps():
    assert "stiction or backlash" in qcontrol.fit(build_sticky_log(5, 5)).poor_reasons[0]


def test_fit_reports_no_stiction_for_drift():
    log = build_step_log(levels=(0, 4, 8, 4, 0, 4, 0))
    assert qcontrol.fit(log | {"y": log["y"] + log["t"] / 400}).stiction is None


@pytest.mark.parametrize(("lag", "dead_time"), [(30, 25), (5, 30)])
def test_fit_does_not_mistake_square_wave_for_relay(lag, dead_time):
    result = qcontrol.fit(build_step_log(2, lag, dead_time, (0,) + (1, -1) * 8, 20))
    assert not result.closed_loop
    assert_first_order(result, 2, lag, dead_time)


def test_fit_needs_gain_sign_for_periodic_steady_state():
    log = build_step_log(-2, 6, 3, (-1, 1) * 8, 40)
    log = {name: values[160:] for name, values in log.items()}
    assert "`gain_sign=" in qcontrol.fit(log).poor_reasons[0]
    assert_first_order(qcontrol.fit(log, gain_sign="negative"), -2, 6, 3)


def test_fit_reports_contradicted_gain_sign_in_every_output(tmp_path):
    result = qcontrol.fit(build_step_log(), gain_sign="negative")
    reason = result.poor_reasons[0]
    assert result.model.gain_sign == -1
    assert reason.startswith("A positive gain fits far better")
    assert reason in result.summary()
    json_path, html_path = result.save(tmp_path)
    assert json.loads(json_path.read_bytes())["poor_reasons"] == list(result.poor_reasons)
    assert "A positive gain fits far better" in html_path.read_text(encoding="utf-8")


@pytest.mark.parametrize("sag", [0, 0.4])
def test_fit_uses_initial_input_for_step_at_first_row(sag):
    log = build_step_log(-18, 50, 3, levels=[4], hold=300)
    log["u"] = (log["u"] + sag * np.exp(-log["t"] / 2)).round(2)  # as a measured current does
    result = qcontrol.fit(log, initial_input=0)
    assert not result.poor
    assert result.model.parameters["gain"] == pytest.approx(-18, rel=0.02)
    assert result.model.parameters["dead_time"] == pytest.approx(3, abs=0.5)


def test_tune_passes_initial_input_to_reader():
    log = build_step_log(levels=[4], hold=100)
    result = qcontrol.tune(log, initial_input=0, limits=(0, 10), effort=0.01, progress=False)
    assert_first_order(result.fit, 2, 10, 3)


@pytest.mark.parametrize("kind", ["second_order_zero", "integrating_zero", "nonlinear"])
def test_fit_selects_requested_model(kind):
    assert qcontrol.fit(build_step_log(), model=kind).model.kind == kind


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gain_sign": "up"}, "`gain_sign` must be one of positive, negative; got 'up'"),
        ({"model": "fopdt"}, "`model` must be one of first_order, .*; got 'fopdt'"),
        ({"model": "nonlinear", "nonlinear": False}, "cannot be combined"),
        ({"model": "nonlinear"}, "at least 2 input changes and 50 rows; got 1 and 160"),
        ({"initial_input": np.nan}, "`initial_input` must be a finite number"),
    ],
)
def test_fit_rejects_invalid_options(options, message):
    with pytest.raises(InputError, match=message):
        qcontrol.fit(build_step_log(levels=(0, 1)), **options)
