"""Classical PID tuning rules, and the model reduction that they require.

Each rule takes the sample period `dt`, because the zero-order hold adds ``dt / 2`` of dead time.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import optimize

from plants.errors import InputError
from plants.processes.linear import LinearProcess
from plants.processes.registry import require_linear_process
from qcontrol.pid.gains import Gains


@dataclass(frozen=True)
class ReducedOrderModel:
    """The model ``slope exp(-dead_time s) / ((s + 1 / lag) (second_lag s + 1))``.

    `lag` is infinite for an integrating process. Otherwise the static gain is ``slope * lag``.
    """

    slope: float
    lag: float
    dead_time: float
    second_lag: float = 0.0


def half_rule(process: LinearProcess, dt: float = 0.0, order: int = 1) -> ReducedOrderModel:
    """Reduce a process to `order` lags and a dead time, by Skogestad's half rule.

    The published rule covers real, stable roots. Here a complex pair counts as two equal lags,
    and an unstable pole as an integrator.

    Parameters
    ----------
    process : LinearProcess
    dt : float, default 0
        The sample period.
    order : {1, 2}, default 1

    Returns
    -------
    ReducedOrderModel

    References
    ----------
    Skogestad, S. (2003). Simple analytic rules for model reduction and PID controller tuning.
    Journal of Process Control, 13(4), 291-309.

    Examples
    --------
    >>> model = half_rule(LinearProcess.second_order(1, 10, 2, dead_time=1))
    >>> round(model.lag, 3), round(model.dead_time, 3)
    (11.0, 2.0)
    """
    process = require_linear_process(process)
    poles, zeros = process.poles, process.zeros
    lag_poles = poles[(poles != 0) & (poles.real <= 0)]
    max_frequency = np.abs(np.concatenate([poles, zeros])).max(initial=0) or 1.0
    min_frequency = np.abs([root for root in (*poles, *zeros) if root]).min(initial=max_frequency)
    s = 1e-9 * min_frequency  # the gain is evaluated near the origin, where integrators are finite
    gain = (process.evaluate_transfer_function(s) * s**process.integrator_count).real.item()
    gain *= np.prod(-poles[poles.real > 0]).real
    lags = [math.inf] * (len(poles) - len(lag_poles))
    lags += sorted(map(_compute_time_constant, lag_poles))[::-1]
    leads = sorted(map(_compute_time_constant, zeros[zeros.real < 0]), reverse=True)
    delay = process.dead_time + sum(map(_compute_time_constant, zeros[zeros.real > 0])) + dt / 2
    if process.period:
        delay += (len(process.a) - len(poles)) * process.period
    # Without a true delay, an iteration from zero would converge to a negligible dead time.
    dead_time = delay if process.dead_time else delay + sum(filter(math.isfinite, lags))
    for _ in range(20):  # fixed-point iteration: lead cancellation depends on the dead time
        gain_factor, remaining_lags = _cancel_leads(leads, lags, dead_time)
        retained_lags = [*remaining_lags, 0.0, 0.0][:order]
        neglected_lags = [lag for lag in remaining_lags[order:] if math.isfinite(lag)] or [0.0]
        retained_lags[-1] += neglected_lags[0] / 2
        dead_time = delay + sum(neglected_lags) - neglected_lags[0] / 2
    lag, second_lag = [*sorted(retained_lags, reverse=True), 0.0][:2]
    lag = max(lag, 1e-3 * dead_time, 1e-12)
    slope = gain * gain_factor / (lag if math.isfinite(lag) else 1)
    return ReducedOrderModel(*map(float, (slope, lag, dead_time, second_lag)))


def simc(process: LinearProcess, dt: float = 0.0, *, derivative: bool = False) -> Gains:
    """Return the SIMC PI gains, or the PID gains if `derivative` is set.

    References
    ----------
    Skogestad, S. (2003). Simple analytic rules for model reduction and PID controller tuning.
    Journal of Process Control, 13(4), 291-309.

    Examples
    --------
    >>> gains = simc(LinearProcess.first_order(gain=1, time_constant=5, dead_time=1))
    >>> [round(value, 2) for value in gains.ideal()]
    [2.5, 5.0, 0.0]
    """
    return compute_simc_gains(_reduce_process(process, dt, order=1 + derivative))


def compute_simc_gains(model: ReducedOrderModel, speed: float = 1.0) -> Gains:
    """Return the SIMC gains for a closed-loop time constant of ``model.dead_time / speed``."""
    response_time = model.dead_time * (1 + 1 / speed)
    max_ti = 4 * response_time
    kc, ti, td = 1 / (model.slope * response_time), min(model.lag, max_ti), model.second_lag
    if td > max_ti:  # both lags act as integrators
        kc, td = kc * (td if math.isfinite(td) else 1) / max_ti, max_ti
    return _add_derivative_filter(Gains.from_series(kc, ti, td))


def ziegler_nichols(process: LinearProcess, dt: float = 0.0) -> Gains:
    """Return the PID gains of the Ziegler-Nichols step-response method.

    References
    ----------
    Ziegler, J. G. and Nichols, N. B. (1942). Optimum settings for automatic controllers.
    Transactions of the ASME, 64, 759-768.

    Examples
    --------
    >>> gains = ziegler_nichols(LinearProcess.first_order(gain=1, time_constant=5, dead_time=1))
    >>> [round(value, 2) for value in gains.ideal()]
    [6.0, 2.0, 0.5]
    """
    model = _reduce_process(process, dt)
    delay = model.dead_time
    kc = 1.2 / (model.slope * delay)
    return _add_derivative_filter(Gains.from_ideal(kc, 2 * delay, delay / 2))


def ziegler_nichols_ultimate(process: LinearProcess, dt: float = 0.0) -> Gains:
    """Return the PID gains of the Ziegler-Nichols ultimate-gain method.

    References
    ----------
    Ziegler, J. G. and Nichols, N. B. (1942). Optimum settings for automatic controllers.
    Transactions of the ASME, 64, 759-768.

    Examples
    --------
    >>> process = LinearProcess.first_order(gain=1, time_constant=5, dead_time=1)
    >>> [round(value, 1) for value in ziegler_nichols_ultimate(process).ideal()]
    [5.1, 1.9, 0.5]
    """
    gain, period = ultimate_point(process, dt)
    return _add_derivative_filter(Gains.from_ideal(0.6 * gain, period / 2, period / 8))


def cohen_coon(process: LinearProcess, dt: float = 0.0) -> Gains:
    """Return the Cohen-Coon PID gains.

    References
    ----------
    Cohen, G. H. and Coon, G. A. (1953). Theoretical consideration of retarded control.
    Transactions of the ASME, 75, 827-834.

    Examples
    --------
    >>> gains = cohen_coon(LinearProcess.first_order(gain=1, time_constant=5, dead_time=1))
    >>> [round(value, 2) for value in gains.ideal()]
    [6.92, 2.27, 0.35]
    """
    model = _reduce_process(process, dt)
    delay, ratio = model.dead_time, model.dead_time / model.lag
    kc = (4 / 3 + ratio / 4) / (model.slope * delay)
    ti, td = delay * (32 + 6 * ratio) / (13 + 8 * ratio), 4 * delay / (11 + 2 * ratio)
    return _add_derivative_filter(Gains.from_ideal(kc, ti, td))


def amigo(process: LinearProcess, dt: float = 0.0, *, derivative: bool = True) -> Gains:
    """Return the AMIGO PID gains, or the PI gains if `derivative` is False.

    References
    ----------
    Astrom, K. J. and Hagglund, T. (2004). Revisiting the Ziegler-Nichols step response method for
    PID control. Journal of Process Control, 14(6), 635-650.

    Examples
    --------
    >>> gains = amigo(LinearProcess.first_order(gain=1, time_constant=5, dead_time=1))
    >>> [round(value, 2) for value in gains.ideal()]
    [2.45, 2.93, 0.47]
    """
    model = _reduce_process(process, dt)
    delay, ratio = model.dead_time, model.dead_time / model.lag
    if derivative:
        kc = (0.45 + 0.2 * ratio) / (model.slope * delay)
        ti, td = delay * (0.8 + 0.4 * ratio) / (0.1 + ratio), 0.5 * delay / (1 + 0.3 * ratio)
        return _add_derivative_filter(Gains.from_ideal(kc, ti, td))
    kc = (0.35 + 0.15 * ratio - ratio / (1 + ratio) ** 2) / (model.slope * delay)
    return Gains.from_ideal(kc, delay * (0.35 + 13 / (1 + 12 * ratio + 7 * ratio**2)))


def lambda_tuning(
    process: LinearProcess, dt: float = 0.0, *, closed_loop_time: float | None = None
) -> Gains:
    """Return the PI gains of lambda tuning.

    `closed_loop_time` defaults to the larger of the lag and three dead times, or to three dead
    times for an integrating process.

    Examples
    --------
    >>> gains = lambda_tuning(LinearProcess.first_order(gain=1, time_constant=5, dead_time=1))
    >>> [round(value, 2) for value in gains.ideal()]
    [0.83, 5.0, 0.0]
    """
    model = _reduce_process(process, dt)
    delay = model.dead_time
    if math.isfinite(model.lag):
        time_constant = closed_loop_time or max(model.lag, 3 * delay)
        return Gains.from_ideal(1 / (model.slope * (time_constant + delay)), model.lag)
    time_constant = closed_loop_time or 3 * delay
    ti = 2 * time_constant + delay
    return Gains.from_ideal(ti / (model.slope * (time_constant + delay) ** 2), ti)


def ultimate_point(process: LinearProcess, dt: float = 0.0) -> tuple[float, float]:
    """Return the ultimate gain and the ultimate period, at the first phase crossover.

    Examples
    --------
    >>> process = LinearProcess.first_order(gain=1, time_constant=5, dead_time=1)
    >>> [round(value, 2) for value in ultimate_point(process)]
    [8.5, 3.72]
    """
    process = require_linear_process(process)
    model = _reduce_process(process, dt)
    sign, delay = math.copysign(1, model.slope), process.dead_time + dt / 2

    def compute_negated_response(frequency: Any) -> Any:
        return (
            -sign
            * process.evaluate_transfer_function(1j * frequency)
            * np.exp(-1j * frequency * delay)
        )

    frequencies = np.geomspace(1e-3, 1e3, 1200) / model.dead_time
    points = compute_negated_response(frequencies)
    crossings = np.flatnonzero(
        (points.imag[:-1] > 0) & (points.imag[1:] <= 0) & (points.real[1:] > 0)
    )
    if not len(crossings):
        raise InputError(
            f"`process` has no phase crossover at `dt={dt:g}`, so it has no ultimate gain. "
            "Use another rule."
        )
    crossover = optimize.brentq(
        lambda frequency: compute_negated_response(frequency).imag, *frequencies[crossings[0] :][:2]
    )
    return sign / float(abs(compute_negated_response(crossover))), 2 * math.pi / crossover


def _compute_time_constant(root: complex) -> float:
    # A well-damped pair preserves its mean residence time, and a resonant pair its period.
    return max(abs(root.real) / abs(root), 0.5) / abs(root)


def _cancel_leads(
    leads: list[float], lags: list[float], dead_time: float
) -> tuple[float, list[float]]:
    """Cancel each lead against an adjacent lag. Return the gain factor and the remaining lags."""
    gain_factor, remaining_lags = 1.0, list(lags)
    for lead in leads:
        finite_lags = [lag for lag in remaining_lags if math.isfinite(lag)]
        if not finite_lags:
            break
        larger_lag = min((lag for lag in finite_lags if lag >= lead), default=math.inf)
        smaller_lag = max((lag for lag in finite_lags if lag < lead), default=0.0)
        is_smaller_closer = smaller_lag > 0 and (
            lead / smaller_lag < min(larger_lag / lead, 1.6) or math.isinf(larger_lag)
        )
        lag = smaller_lag if is_smaller_closer else larger_lag
        remaining_lags.remove(lag)
        if lead >= lag:
            gain_factor *= max(lead, dead_time) / max(lag, dead_time)
        else:
            reduced_lag = min(lag, max(5 * dead_time, lead))
            gain_factor *= reduced_lag / lag
            remaining_lags = sorted([*remaining_lags, reduced_lag - lead], reverse=True)
    return gain_factor, remaining_lags


def _reduce_process(process: LinearProcess, dt: float, order: int = 1) -> ReducedOrderModel:
    """Apply the half rule, and require the positive dead time by which every rule divides."""
    model = half_rule(process, dt, order)
    if model.dead_time <= 0:
        raise InputError(f"`dt` must be above 0 for a process without dead time; got {dt:g}.")
    return model


def _add_derivative_filter(gains: Gains) -> Gains:
    return Gains(gains.kp, gains.ki, gains.kd, filter_time=gains.kd / gains.kp / 10)
