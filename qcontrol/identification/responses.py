"""Exact responses of first- and second-order lags to a zero-order hold, at nonuniform times."""

import math

from plants.arrays import Floats
from plants.jit import inlined, kernel


@inlined
def find_hold_interval(
    switch_times: Floats, switch_count: int, now: float, end: float
) -> tuple[int, float]:
    """Return the number of switches up to `now`, and the next switch time, at most `end`."""
    while switch_count < len(switch_times) and switch_times[switch_count] <= now:
        switch_count += 1
    has_next = switch_count < len(switch_times)
    return switch_count, min(end, switch_times[switch_count]) if has_next else end


@kernel
def simulate_first_order(
    time: Floats, switch_times: Floats, levels: Floats, lag: float, value: Floats, integral: Floats
) -> None:
    """Write the zero-state response of a unit-gain lag to `value`, and its integral to `integral`.

    The input is 0 until ``switch_times[0]``. A `lag` of 0 passes the input through.
    """
    now = min(time[0], switch_times[0])
    state = area = 0.0
    switch_count = 0
    for row in range(len(time)):
        while now < time[row]:
            switch_count, end = find_hold_interval(switch_times, switch_count, now, time[row])
            level = levels[switch_count - 1] if switch_count else 0.0
            change = (state - level) * (math.expm1((now - end) / lag) if lag > 0 else -1.0)
            area += level * (end - now) - lag * change
            state += change
            now = end
        value[row], integral[row] = state, area


@kernel
def simulate_second_order(
    time: Floats,
    switch_times: Floats,
    levels: Floats,
    lag: float,
    damping: float,
    value: Floats,
    rate: Floats,
) -> None:
    """Write the response of ``1 / (lag^2 s^2 + 2 damping lag s + 1)``, and `lag` times its rate."""
    pole_offset = max(math.sqrt(abs(damping**2 - 1)), 1e-9)
    now = min(time[0], switch_times[0])
    state = velocity = 0.0
    switch_count = 0
    for row in range(len(time)):
        while now < time[row]:
            switch_count, end = find_hold_interval(switch_times, switch_count, now, time[row])
            level = levels[switch_count - 1] if switch_count else 0.0
            span = (end - now) / lag
            if damping < 1:
                decay = math.exp(-damping * span)
                even = decay * math.cos(pole_offset * span)
                odd = decay * math.sin(pole_offset * span) / pole_offset
            else:
                decay = math.exp(-span / (damping + pole_offset))
                half_difference = decay * math.expm1(-2 * pole_offset * span) / 2
                even, odd = decay + half_difference, -half_difference / pole_offset
            offset = state - level
            state = level + even * offset + odd * (damping * offset + velocity)
            velocity = even * velocity - odd * (offset + damping * velocity)
            now = end
        value[row], rate[row] = state, velocity
