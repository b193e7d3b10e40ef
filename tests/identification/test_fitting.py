import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, signal

import qcontrol
from qcontrol.identification.structures import SECOND_ORDER


def generate_steps(rng, row_count=600, hold_length=50):
    inputs = np.repeat(rng.uniform(0, 1, row_count // hold_length), hold_length)
    inputs[:10] = 0.5
    return inputs


def simulate_response(num, den, dead_time, inputs):
    """Return the exact response at integer times. `dead_time` is a multiple of 0.5."""
    discrete_num, discrete_den, _ = signal.cont2discrete((num, den), 0.5)
    upsampled = np.concatenate([np.zeros(round(2 * dead_time)), np.repeat(inputs - inputs[0], 2)])
    return signal.lfilter(discrete_num[0], discrete_den, upsampled)[: 2 * len(inputs) : 2]


def build_linear_log(num, den, dead_time, *, noise=0.005, seed=0, row_count=600, hold_length=50):
    rng = np.random.default_rng(seed)
    inputs = generate_steps(rng, row_count, hold_length)
    outputs = 20 + simulate_response(num, den, dead_time, inputs) + rng.normal(0, noise, row_count)
    return {"t": np.arange(row_count, dtype=float), "u": inputs, "y": outputs}


def select_rows(log, selection):
    return {name: values[selection] for name, values in log.items()}


def simulate_process(process, start, inputs):
    vector = process.discretize_at_steady_state(1.0, start).vectors[0]
    return np.array([start] + [process.advance(vector, value) for value in inputs[:-1]])


@given(lag=st.floats(0.3, 30), damping=st.floats(0.05, 5) | st.just(1.0))
def test_compute_forced_responses_matches_scipy_for_second_order(lag, damping):
    time = np.arange(40.0)
    actual = SECOND_ORDER.compute_forced_responses(
        time, np.zeros(1), np.ones(1), np.log([lag, damping])
    )
    for row, numerator in zip(actual, ([1], [lag, 0]), strict=True):
        expected = signal.step((numerator, [lag**2, 2 * damping * lag, 1]), T=time)[1]
        np.testing.assert_allclose(row, expected, atol=1e-9)


@pytest.mark.parametrize(
    ("num", "den", "kind", "expected"),
    [
        ([-2], [12, 1], "first_order", {"gain": -2, "time_constant": 12}),
        ([2], [100, 25, 1], "second_order", {"gain": 2, "time_constant": 10, "damping": 1.25}),
        ([2], [36, 2.4, 1], "second_order", {"gain": 2, "time_constant": 6, "damping": 0.2}),
        ([-30, 2], [64, 20, 1], "second_order_zero", {"gain": 2, "lead": -15}),
        ([0.1], [1, 0], "integrating", {"slope": 0.1}),
        ([0.1], [8, 1, 0], "integrating_lag", {"slope": 0.1, "time_constant": 8}),
        ([-2, 0.1], [8, 1, 0], "integrating_zero", {"slope": 0.1, "lead": -20}),
    ],
)
def test_fit_identifies_each_linear_structure(num, den, kind, expected):
    log = build_linear_log(num, den, 4.5)
    result = qcontrol.fit(log)
    model = result.model
    assert (model.kind, model.is_initially_steady, result.poor) == (kind, True, False)
    for name, value in (expected | {"dead_time": 4.5}).items():
        assert model.parameters[name] == pytest.approx(value, rel=0.04)
    process_output = simulate_process(model.process(), model.simulated[0], log["u"])
    np.testing.assert_allclose(process_output, model.simulated, atol=1e-7)
    assert result.noise == pytest.approx(0.005, rel=0.15)
    assert result.score(build_linear_log(num, den, 4.5, seed=1))[kind] < 0.012


def test_fit_is_exact_without_noise():
    result = qcontrol.fit(build_linear_log([2], [12, 1], 2.5, noise=0))
    assert result.model.parameters == pytest.approx(
        {"gain": 2, "time_constant": 12, "dead_time": 2.5}, rel=1e-5
    )


def test_fit_finds_long_dead_time_under_fast_steps():
    model = qcontrol.fit(build_linear_log([1], [3, 1], 140.5, hold_length=4)).model
    assert model.parameters["dead_time"] == pytest.approx(140.5, abs=0.05)


@pytest.mark.parametrize(("time", "input", "output"), [(1e-6, 1e9, 1e-9), (1e5, 1e-7, 1e12)])
def test_fit_is_invariant_to_units(time, input, output):
    log = build_linear_log([2], [12, 1], 2.5)
    unscaled = qcontrol.fit(log).model
    scaled = qcontrol.fit(
        {"t": log["t"] * time, "u": log["u"] * input, "y": log["y"] * output}
    ).model
    factors = [output / input, time, time]
    for attribute, tolerance in (("parameters", 1e-4), ("uncertainty", 1e-2)):
        actual, expected = (
            list(getattr(model, attribute).values()) for model in (scaled, unscaled)
        )
        np.testing.assert_allclose(np.divide(actual, factors), expected, rtol=tolerance)


def test_fit_estimates_initial_state_when_log_starts_in_transient():
    model = qcontrol.fit(select_rows(build_linear_log([2], [40, 1], 6), slice(104, None))).model
    assert not model.is_initially_steady
    assert model.parameters == pytest.approx(
        {"gain": 2, "time_constant": 40, "dead_time": 6}, rel=0.02
    )


def test_fit_estimates_equilibrium_input_of_integrator():
    log = build_linear_log([0.1], [1, 0], 2)
    log["y"] += 0.1 * (0.5 - 0.3) * log["t"]
    assert qcontrol.fit(log).model.process().rest_input == pytest.approx(0.3, abs=1e-3)


def test_fit_is_unbiased_when_gap_hides_steps():
    log = build_linear_log([2], [30, 1], 3)
    result = qcontrol.fit(select_rows(log, (log["t"] < 230) | (log["t"] > 370)))
    assert result.model.parameters == pytest.approx(
        {"gain": 2, "time_constant": 30, "dead_time": 3}, rel=0.03
    )
    assert any("gaps" in note for note in result.notes)


@pytest.mark.parametrize(("lag", "hold_length"), [(5, 20), (3000, 10_000)])
def test_fit_identifies_fast_and_slow_dynamics_in_long_log(lag, hold_length):
    model = qcontrol.fit(
        build_linear_log([2], [lag, 1], lag / 2, row_count=60_000, hold_length=hold_length)
    ).first_order
    assert model.parameters == pytest.approx(
        {"gain": 2, "time_constant": lag, "dead_time": lag / 2}, rel=0.01
    )


def test_fit_identifies_process_in_closed_loop():
    rng = np.random.default_rng(0)
    setpoints = generate_steps(rng, 2000, 200) - 0.5
    load = signal.lfilter([0.02], [1, -0.97], rng.normal(size=2000))
    inputs, outputs, state, integral = np.zeros(2000), np.zeros(2000), 0.0, 0.0
    for row in range(2000):
        outputs[row] = state + load[row]
        integral += (setpoints[row] - outputs[row]) / 10
        inputs[row] = setpoints[row] - outputs[row] + integral
        state += (1 - np.exp(-0.1)) * (2 * inputs[row - 2] - state)
    result = qcontrol.fit({"t": np.arange(2000), "sp": setpoints, "op": inputs, "pv": outputs})
    assert result.closed_loop
    assert result.model.parameters == pytest.approx(
        {"gain": 2, "time_constant": 10, "dead_time": 2}, rel=0.15
    )


def test_fit_is_poor_under_constant_setpoint():
    rng = np.random.default_rng(0)
    load = np.repeat(rng.normal(size=6), 200)
    inputs, outputs, state, integral = np.zeros(1200), np.zeros(1200), 0.0, 0.0
    for row in range(1200):
        outputs[row] = state + rng.normal(0, 0.002)
        integral -= outputs[row] / 30
        inputs[row] = integral - 0.3 * outputs[row]
        state += 0.05 * (inputs[row - 2] + load[row] - state)
    result = qcontrol.fit({"t": np.arange(1200), "u": inputs, "y": outputs})
    assert "constant setpoint" in result.poor_reasons[0]


def test_fit_intervals_cover_true_gain_under_autocorrelated_noise():
    covered_count = 0
    for seed in range(12):
        log = build_linear_log([2], [12, 1], 3, noise=0, seed=seed)
        log["y"] += signal.lfilter([0.02], [1, -0.9], np.random.default_rng(seed).normal(size=600))
        model = qcontrol.fit(log, nonlinear=False).first_order
        assert model.uncertainty["gain"] < 0.25
        covered_count += abs(model.parameters["gain"] - 2) < model.uncertainty["gain"]
    assert covered_count >= 10  # intervals for white noise cover about 4


def test_fit_noise_includes_quantization():
    log = build_linear_log([2], [12, 1], 3, noise=0)
    log["y"] = np.round(log["y"], 1)
    assert qcontrol.fit(log).noise == pytest.approx(0.1 / 12**0.5, rel=0.15)


@pytest.mark.parametrize("transform", [np.cumsum, np.array])
def test_fit_is_poor_for_unrelated_output(transform):
    rng = np.random.default_rng(0)
    result = qcontrol.fit(
        {"t": np.arange(600), "u": generate_steps(rng), "y": transform(rng.normal(size=600))}
    )
    assert result.poor
    assert "POOR" in result.summary()


def build_tank_log(seed):
    rng = np.random.default_rng(seed)
    inputs, heights = 0.4 + 0.6 * generate_steps(rng, 1000), [0.49]

    def compute_rate(height, _, inflow):
        return (inflow - np.sqrt(height)) / (40 * height**2)

    for inflow in inputs[:-1]:
        heights.append(integrate.odeint(compute_rate, heights[-1], [0, 1], (inflow,))[1, 0])
    return {"t": np.arange(1000), "u": inputs, "y": heights + rng.normal(0, 0.002, 1000)}


def test_fit_selects_nonlinear_model_for_conical_tank():
    log = build_tank_log(0)
    result = qcontrol.fit(log)
    assert result.model.kind == "nonlinear"
    for height in (0.35, 0.7):  # the analytic linearization
        linearization = result.model.at(height)
        assert linearization["gain"] == pytest.approx(2 * height**0.5, rel=0.1)
        assert linearization["slow_lag"] == pytest.approx(80 * height**2.5, rel=0.15)
    scores = result.score(build_tank_log(1))
    assert scores.pop("nonlinear") < 0.3 * min(scores.values())
    process_output = simulate_process(result.model.process(), 0.49, log["u"])
    assert np.std((process_output - result.model.simulated)[100:]) < 0.002
    assert qcontrol.fit(log, nonlinear=False).model.kind != "nonlinear"


def test_nonlinear_process_finds_equilibrium_in_any_units():
    log = build_tank_log(1)
    model = qcontrol.fit({"t": log["t"] / 1e4, "u": log["u"] * 1e6, "y": log["y"] * -1e-7}).model
    gain = model.process().linearized(-0.49e-7).evaluate_transfer_function(0).real
    assert gain == pytest.approx(-1.4e-13, rel=0.1, abs=0)


def test_fit_models_sensor_saturation():
    log = build_linear_log([2], [12, 1], 3)
    log["y"] = np.minimum(log["y"], 20.4)
    model = qcontrol.fit(log).model
    assert model.saturation == (None, pytest.approx(20.4, abs=0.005))
    assert model.process().linearized(model.working_range[1]).evaluate_transfer_function(
        0
    ).real == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize("seed", range(3))
def test_fit_rejects_nonlinear_model_for_drifting_high_order_process(seed):
    log = build_linear_log([2], np.poly([-0.2] * 5) * 5**5, 0, seed=seed)
    log["y"] += 0.3 * (log["t"] / 600) ** 2
    result = qcontrol.fit(log)
    assert result.held_out_rmse
    assert "nonlinear" not in [model.kind for model in result.models]


@pytest.mark.parametrize(
    ("name", "options", "gain", "lag", "rmse"),
    [
        ("unthermal_prbs.csv", {}, 1.034, 31.18, 0.147),
        ("unthermal_dcmotor_step.csv", {}, 1223, 0.261, 3.73),
        ("tclab_apm_noheader_kelvin.csv", {}, 0.361, 138.1, 0.381),
        ("tclab_apm_two_heaters.txt", {"input": "Heater 1", "output": 4}, 0.612, 210.2, 0.490),
        ("pypidtune_prc_semicolon.csv", {"dt": 0.1}, 1.998, 34.9, 0.285),
    ],
)
def test_fit_matches_reference_on_public_logs(shared, name, options, gain, lag, rmse):
    result = qcontrol.fit(shared / "data" / "process" / name, **options)
    assert result.first_order.rmse <= 1.01 * rmse
    assert list(result.first_order.parameters.values())[:2] == pytest.approx([gain, lag], rel=0.005)
    assert not result.poor
    assert result.model.kind in ("first_order", "second_order")


def test_fit_is_poor_on_cascaded_tanks(shared):
    path = shared / "data" / "process" / "cascaded_tanks.csv"
    result = qcontrol.fit(path, input="uEst", output="yEst", dt=4)
    assert result.first_order.rmse <= 1.01 * 0.704
    assert result.poor
    assert qcontrol.fit(path, input="uEst", output="yEst", nonlinear=False).poor
    scores = result.score(path, input="uVal", output="yVal", dt=4)
    assert scores.pop("nonlinear") <= 0.75 * min(scores.values())


def test_save_escapes_column_names(tmp_path):
    log = build_linear_log([2], [12, 1], 3)
    log["<b>$\\frac$ (<i>)"] = log.pop("y")
    json_path, html_path = qcontrol.fit(log).save(tmp_path)
    assert json.loads(json_path.read_bytes())["first_order"]["gain"] == pytest.approx(2, rel=0.01)
    assert b"<b>" not in html_path.read_bytes()
    assert b"<i>" not in html_path.read_bytes()


def test_fit_is_poor_for_swapped_columns():
    heater = Path(__file__).parents[2] / "examples" / "data" / "simulated_heater.csv"
    assert qcontrol.fit(heater, input="temperature", output="heater").poor
