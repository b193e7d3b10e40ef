import control
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from plants import LinearProcess
from qcontrol.pid import Gains, robustness, rules


def test_robustness_matches_reference_margins():
    process = LinearProcess.from_coefficients(1, [1, 3, 3, 1])
    result = robustness(process, Gains(1.14, 0.454), 0.001)
    assert (result.phase_margin, result.ms) == pytest.approx((60, 1.629), rel=3e-3)
    process = LinearProcess.first_order(1, 5, 1)
    result = robustness(process, rules.simc(process), 0.001)  # the loop is exp(-s) / 2s
    assert (result.gain_margin, result.delay_margin) == pytest.approx((np.pi, np.pi - 1), rel=3e-3)


@pytest.mark.filterwarnings("ignore:Badly conditioned")  # from python-control's conversion
@given(
    den=st.sampled_from([[5, 1], [1, -0.3], [1, 1, 0], [1, 0.02, 1], [1, 0, 0], [1, -0.2, 2]]),
    delay_samples=st.integers(0, 12),
    kp=st.floats(-1, 8),
    ki=st.floats(0.01, 2),
    kd=st.floats(0, 4),
)
def test_robustness_agrees_with_closed_loop_poles(den, delay_samples, kp, ki, kd):
    dt, z = 0.1, control.tf([1, 0], [1], 0.1)
    pid = kp + ki * dt / (z - 1) + kd * (z - 1) / ((0.05 + dt) * z - 0.05)
    # Static systems, such as unit feedback, raise a NumPy deprecation warning in python-control.
    loop = control.c2d(control.ss(control.tf(1, den)), dt) * control.ss(pid)
    if delay_samples:
        loop = loop * control.ss(1 / z**delay_samples)
    spectral_radius = np.abs(np.linalg.eigvals(loop.A - loop.B @ loop.C)).max()
    assume(abs(spectral_radius - 1) > 1e-4)
    process = LinearProcess.from_coefficients(1, den, delay_samples * dt)
    result = robustness(process, Gains(kp, ki, kd, filter_time=0.05), dt)
    assert result.stable == (spectral_radius < 1)
