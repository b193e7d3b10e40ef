import control
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

from plants import InputError, LinearProcess, NonlinearProcess, named_process
from plants.processes.base import Process
from plants.processes.registry import convert_to_process


def simulate_response(process: Process, dt, inputs, start=0.0, **mismatch):
    """Return the output one sample after each input."""
    vector = process.discretize_at_steady_state(dt, start, **mismatch).vectors[0]
    return np.array([process.advance(vector, float(value)) for value in inputs])


@given(dead_time=st.floats(0, 3), dt=st.floats(0.05, 1), lag=st.floats(0.1, 20))
def test_first_order_step_response_matches_closed_form(dead_time, dt, lag):
    elapsed_time = np.maximum(dt * np.arange(1, 41) - dead_time, 0)
    outputs = simulate_response(LinearProcess.first_order(2, lag, dead_time), dt, np.ones(40))
    assert outputs == pytest.approx(2 * (1 - np.exp(-elapsed_time / lag)), abs=1e-7)


def test_output_is_constant_during_dead_time():
    outputs = simulate_response(LinearProcess.first_order(1, 1, 1), 0.1, np.ones(12))
    assert (outputs[:10] == 0).all()
    assert outputs[10] > 0


def test_model_mismatch_scales_each_parameter_independently():
    inputs = np.sin(np.arange(60))
    for build_process in (
        LinearProcess.first_order,
        lambda k, t, d: LinearProcess.integrating(k, d, t),
    ):
        varied = simulate_response(
            build_process(2, 3, 1), 0.4, inputs, gain=1.2, lag=0.8, dead_time=1.1
        )
        assert varied == pytest.approx(
            simulate_response(build_process(2.4, 2.4, 1.1), 0.4, inputs), abs=1e-10
        )


@pytest.mark.parametrize(
    "system",
    [
        control.tf([1], np.poly([-1] * 8)),
        control.tf([-2, 1], [1, 0.3, 1]),
        control.tf([1, 3], [2, 1]),
        control.ss([[0, 1], [0, -2]], [[0], [1]], [[3, 0]], 0),
        control.tf([0.1, 0.05], [1, -1.5, 0.7], 0.01),
    ],
)
def test_linear_process_matches_python_control(system):
    inputs = np.random.default_rng(0).normal(size=800)
    sampled = system if system.dt else control.c2d(control.ss(system), 0.01)
    expected = control.forced_response(sampled, inputs=np.pad(inputs, (3, 0))).outputs[1:801]
    process = LinearProcess.from_control(system, dead_time=0.03)
    assert simulate_response(process, 0.01, inputs) == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize(
    ("build_process", "message"),
    [
        (lambda: LinearProcess.from_coefficients([1, 0, 0], [1, 1]), "improper"),
        (lambda: LinearProcess.from_coefficients([0], [1, 1]), "not all zero"),
        (lambda: LinearProcess.first_order(1, 1, -1), "at least 0"),
        (
            lambda: LinearProcess.from_coefficients([1, 0], [1, 1]).discretize_at_steady_state(
                1, 1
            ),
            "gain is zero",
        ),
        (
            lambda: LinearProcess.first_order(1, 1, 100).discretize_at_steady_state(1e-3, 0),
            "`dt` is too short.*got 100,000",
        ),
        (lambda: LinearProcess.from_control(control.rss(2, 2, 1)), "one loop"),
        (lambda: NonlinearProcess(lambda x, u, p: u - x[0], [0]).advance, "tuple of 1"),
        (lambda: NonlinearProcess(lambda x, u, p: (u - x[1],), [0]).advance, "every state"),
        (lambda: named_process("kettle"), "conical-tank"),
    ],
)
def test_process_rejects_invalid_model(build_process, message):
    with pytest.raises(InputError, match=message):
        build_process()


@pytest.mark.parametrize(
    ("name", "output", "rest_input", "gain"),
    [
        ("spherical-tank", 0.2, 0.1585, 2.524),
        ("spherical-tank", 1.8, 0.4754, 7.572),
        ("ph", 6.432, 14, 0.307),
        ("ph", 7.957, 16.5, 2.477),
        ("ph", 10.267, 22, 0.104),
        ("heater", 48.975, 50, None),
        ("heater", 72.633, 100, None),
        ("cstr", 324.475, 300, None),
    ],
)
def test_named_process_has_expected_steady_state(name, output, rest_input, gain):
    linearization = named_process(name).linearized(output)
    assert linearization.rest_input == pytest.approx(rest_input, rel=1e-3)
    assert gain is None or linearization.evaluate_transfer_function(0).real == pytest.approx(
        gain, rel=0.01
    )


def test_cstr_has_expected_poles():
    reactor = named_process("cstr")
    assert max(reactor.linearized(324.475).poles) == pytest.approx(-1.049 + 0.539j, abs=2e-3)
    assert max(reactor.linearized(350.006).poles) == pytest.approx(2.834, abs=2e-3)


def test_conical_tank_matches_solve_ivp():
    times = 0.2 * np.arange(1, 101)
    expected = solve_ivp(
        lambda t, h: (1 - 0.7 * np.sqrt(h)) / (20 * (0.05 + h**2)),
        (0, 20),
        [0.2],
        t_eval=times[:-5],
        rtol=1e-10,
    ).y[0]
    outputs = simulate_response(named_process("conical-tank"), 0.2, np.ones(100), start=0.2)
    assert outputs == pytest.approx([0.2] * 5 + list(expected), abs=2e-4)


@pytest.mark.parametrize(
    ("update", "output", "message"),
    [
        (lambda t, x, u, p: 2 * u - x, lambda t, x, u, p: x + u, "direct feedthrough"),
        (lambda t, x, u, p: u - x * (2 if 900 < t < 901 else 1), None, "update function uses"),
        (lambda t, x, u, p: u - x, lambda t, x, u, p: x * np.exp(-t), "output function uses"),
    ],
)
def test_nonlinear_from_control_rejects_feedthrough_and_time_variation(update, output, message):
    with pytest.raises(InputError, match=message):
        NonlinearProcess.from_control(control.nlsys(update, output, inputs=1, outputs=1, states=1))


def test_convert_to_process_keeps_feedthrough_of_linear_system():
    process = convert_to_process(control.ss(-1, 2, 1, 1))
    assert process.compute_steady_state(np.ones(1))[1] == pytest.approx([1 / 3])


def test_convert_to_process_rejects_frequency_response_data():
    with pytest.raises(InputError, match="got a FrequencyResponseData"):
        convert_to_process(control.frd([1, 0.5], [1, 2]))


def test_nonlinear_from_control_matches_equivalent_linear_process():
    def compute_rate(deviation, lag):
        return deviation / lag

    def compute_derivative(t, x, u, params):
        return [compute_rate(params.get("gain", 2.0) * u[0] - x[0], params["lag"])]

    system = control.nlsys(
        compute_derivative, None, inputs=1, outputs=1, states=1, params={"lag": 5}
    )
    outputs = simulate_response(
        NonlinearProcess.from_control(system, dead_time=0.2), 0.1, np.ones(50)
    )
    expected = simulate_response(LinearProcess.first_order(2, 5, 0.2), 0.1, np.ones(50))
    assert outputs == pytest.approx(expected, abs=1e-4)


def test_linearized_finds_steady_state_when_badly_scaled():
    process = NonlinearProcess(
        lambda x, u, p: ((1e-11 * u - 1e-5 * np.sqrt(abs(x[0]) / 1e-5)) / 300,),
        guess=[1e-5],
        rest_input=1e6,
    )
    assert process.linearized(4e-5).rest_input == pytest.approx(2e6)
