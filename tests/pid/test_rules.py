import functools
import json
from dataclasses import replace

import numpy as np
import pytest

from plants import LinearProcess
from qcontrol.pid import Controller, Gains, robustness, rules, simulate

PROCESS = LinearProcess.first_order(1, 5, 1)
AMIGO_PI = functools.partial(rules.amigo, derivative=False)


def compute_setpoint_and_load_iae(process, gains, dt, duration):
    controller = Controller(gains, dt)
    return (
        simulate(process, controller, duration).iae,
        simulate(process, controller, duration, setpoint=0, load=1).iae,
    )


def expand_factors(polynomial, time_constants):
    factors = ([time_constant, 1] for time_constant in time_constants)
    return functools.reduce(np.polymul, factors, polynomial)


@pytest.mark.parametrize(
    ("rule", "ideal_gains", "ms", "iae"),
    [
        (rules.ziegler_nichols, (6, 2, 0.5), 4.072, (2.661, 0.395)),
        (rules.ziegler_nichols_ultimate, (5.101, 1.86, 0.465), 2.612, (2.746, 0.45)),
        (rules.cohen_coon, (6.917, 2.274, 0.351), 4.466, (3.02, 0.393)),
        (rules.simc, (2.5, 5, 0), 1.59, (2.169, 2)),
        (AMIGO_PI, (1.206, 3.883, 0), 1.264, (3.824, 3.249)),
        (rules.amigo, (2.45, 2.933, 0.472), 1.447, (3.024, 1.305)),
        (rules.lambda_tuning, (0.833, 5, 0), 1.159, (6, 6)),
    ],
)
def test_rule_matches_reference_gains_ms_and_iae(rule, ideal_gains, ms, iae):
    gains = rule(PROCESS)
    assert gains.ideal() == pytest.approx(ideal_gains, rel=2e-3)
    assert robustness(PROCESS, gains, 0.001).ms == pytest.approx(ms, rel=0.02)
    assert compute_setpoint_and_load_iae(PROCESS, gains, 0.001, 80) == pytest.approx(iae, rel=0.02)


def test_simc_matches_published_examples(shared):
    cases = json.loads((shared / "reference" / "simc.json").read_text())
    assert cases
    for case in cases:
        num = expand_factors([case["gain"]], case["zero_time_constants"])
        den = expand_factors([1] + [0] * case["integrators"], case["lags"])
        process = LinearProcess.from_coefficients(num, den, case["delay"])
        kc, ti, td = case["Kc"], case["Ti"], case["Td"]
        # The parallel equivalent of a series controller with the derivative on the measurement.
        gains = Gains.from_series(kc, ti, td, filter_time=0.01 * td)
        gains = replace(gains, setpoint_weight=kc / gains.kp)
        dt = min(ti, 2) / 600
        actual = (
            robustness(process, gains, dt).ms,
            *compute_setpoint_and_load_iae(process, gains, dt, 40 * max(ti, 2)),
        )
        expected = case["ms"], case["iae_setpoint"], case["iae_load"]
        assert actual == pytest.approx(expected, rel=0.02), case["case"]
        # The paper reduces these two models manually.
        if (case["case"], td > 0) not in {("E6", False), ("E8", True)}:
            series_gains = rules.simc(process, derivative=td > 0).to_series()
            assert series_gains == pytest.approx((kc, ti, td), rel=0.04), case["case"]


def test_simc_negates_gains_for_negative_process_gain():
    processes = [LinearProcess.first_order(gain, 5, 1) for gain in (-2, 2)]
    gains = rules.simc(processes[0])
    assert (gains.kp, gains.ki) == pytest.approx((-1.25, -0.25))
    actual, expected = (
        simulate(process, Controller(rules.simc(process), 0.1), 30).output for process in processes
    )
    assert actual == pytest.approx(expected)


def test_ultimate_point_uses_exact_dead_time():
    ultimate_gain, _ = rules.ultimate_point(LinearProcess.first_order(1, 1, 1))
    assert ultimate_gain == pytest.approx(2.2618, 1e-4)
    assert rules.ultimate_point(PROCESS) == pytest.approx((8.5024, 3.7208), 1e-4)


def test_simc_includes_sampling_delay():
    process = LinearProcess.first_order(1.034, 31.2, 0.133)
    continuous_gains = rules.simc(process)
    assert continuous_gains.kp == pytest.approx(113.4, abs=0.1)
    assert robustness(process, continuous_gains, 0.8).ms > 30
    backward_euler_kp = continuous_gains.kp + 0.8 * continuous_gains.ki
    assert not robustness(process, replace(continuous_gains, kp=backward_euler_kp), 0.8).stable
    assert robustness(process, rules.simc(process, 0.8), 0.8).ms < 2
