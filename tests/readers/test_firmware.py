import numpy as np
import pandas as pd
import pytest
from scipy import signal

import qcontrol
from qcontrol import InputError
from qcontrol.readers.options import LogReadOptions
from qcontrol.readers.process_log.log import read_process_log

POWER = np.repeat([0, 1, 0, 63 / 127], [5, 85, 110, 200])


def simulate_heater(gain=400, lag=150, dead_time=6):
    decay = np.exp(-1 / lag)
    response = signal.lfilter([0] * (dead_time + 1) + [gain * (1 - decay)], [1, -decay], POWER)
    return 22 + response + np.random.default_rng(0).normal(0, 0.05, len(POWER))


def format_heat_test(temperatures):
    changes = np.flatnonzero(np.diff(POWER, prepend=0))
    lines = [f"pwm: {812 + time:.3f} {POWER[time]:.3f}" for time in changes]
    return lines + [f"{812 + time:.3f} {value:.3f}" for time, value in enumerate(temperatures)]


def format_klippy_log(temperatures):
    return ["Start printer at Fri Jan 5 10:00:00 2024", "[extruder]", "pid_kp = 22.2"] * 200 + [
        f"Stats {812.4 + time:.1f}: gcodein=0  mcu: mcu_awake=0.001 heater_bed: target=0 "
        f"temp=21.0 pwm=0.000 pi: temp=41.0 extruder: target=200 temp={value:.1f} "
        f"pwm={POWER[time]:.3f} sysload=0.10"
        for time, value in enumerate(temperatures)
    ]


def format_marlin_log(temperatures):
    return ["start", "Send: M155 S1"] + [
        f"Recv:  T:{value:.2f} /200.00 B:21.00 /0.00 @:{127 * power:.0f} B@:0"
        for value, power in zip(temperatures, POWER, strict=True)
    ]


@pytest.fixture
def save_lines(tmp_path):
    def write_lines(lines):
        (tmp_path / "printer.log").write_text("\n".join(lines))
        return tmp_path / "printer.log"

    return write_lines


@pytest.mark.parametrize(("gain", "lag", "dead_time"), [(400, 150, 6), (250, 80, 3)])
@pytest.mark.parametrize(
    ("format_lines", "name", "full_power"),
    [
        (format_heat_test, "klipper", 1),
        (format_klippy_log, "klipper", 1),
        (format_marlin_log, "marlin", 127),
    ],
)
def test_fit_recovers_heater(save_lines, format_lines, name, full_power, gain, lag, dead_time):
    path = save_lines(format_lines(simulate_heater(gain, lag, dead_time)))
    with pytest.raises(InputError, match=f'`format="{name}"`'):
        qcontrol.fit(path)
    result = qcontrol.fit(path, format=name, dt=1, nonlinear=False)
    expected = {"gain": gain / full_power, "time_constant": lag, "dead_time": dead_time}
    assert result.first_order.parameters == pytest.approx(expected, rel=0.02)
    assert (result.log.time_unit, result.log.output_unit) == ("s", "°C")


def test_read_process_log_needs_dt_or_host_timestamps_for_marlin(save_lines):
    lines = format_marlin_log(simulate_heater())
    options = LogReadOptions(format="marlin")
    with pytest.raises(InputError, match="`dt=1`"):
        read_process_log(save_lines(lines), options)
    times = pd.date_range("2024-01-05 23:59", periods=len(lines), freq="2s")
    lines = [f"{time:%F %X},120 - {line}" for time, line in zip(times, lines, strict=True)]
    log = read_process_log(save_lines(lines), options)
    assert (log.dt, set(log.setpoint)) == (2, {200})


def test_read_process_log_requires_output_for_several_heaters(save_lines):
    path = save_lines(
        f"ok T:{value:.2f} /0.00 B:{value / 2:.2f} /60.00 T0:20.00 /0.00 T1:{value:.2f} /0.00 "
        f"@:{127 * power:.0f} B@:{50 * power:.0f} @0:0 @1:{127 * power:.0f}"
        for value, power in zip(simulate_heater(), POWER, strict=True)
    )
    with pytest.raises(InputError, match='`output="B"` or `output="T1"`'):
        read_process_log(path, LogReadOptions(format="marlin", dt=1))
    log = read_process_log(path, LogReadOptions(format="marlin", dt=1, output="B"))
    assert (log.input.max(), log.setpoint[0]) == (50, 60)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "reprap"}, "must be klipper or marlin"),
        ({"format": "marlin"}, "no heater readings"),
        ({"format": "klipper", "output": "chamber"}, '`output="heater_bed"`'),
        ({"format": "klipper", "input": "pwm"}, "only `output`"),
    ],
)
def test_read_process_log_rejects_invalid_firmware_options(save_lines, options, message):
    with pytest.raises(InputError, match=message):
        read_process_log(
            save_lines(format_klippy_log(simulate_heater())), LogReadOptions(**options)
        )
