from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from qcontrol import InputError
from qcontrol.readers.options import LogReadOptions
from qcontrol.readers.process_log.log import read_process_log as read_log_with_options
from qcontrol.readers.roles import CONVENTIONAL_NAMES

TIME = np.arange(60.0)
INPUT = np.where(TIME < 10, 0.0, 5.0)
OUTPUT = np.round(20 + 3 * (1 - np.exp(-np.maximum(TIME - 10, 0) / 9)) + 0.01 * np.sin(TIME * 9), 3)
CLEAN = pd.DataFrame({"t": TIME, "u": INPUT, "y": OUTPUT})
TIMESTAMPS = pd.Timestamp("2024-01-31 23:59:30") + pd.to_timedelta(TIME, unit="s")


def read_log(source, **options):
    return read_log_with_options(source, LogReadOptions(**options))


@pytest.mark.parametrize(
    "source",
    [
        CLEAN,
        CLEAN.to_numpy(),
        CLEAN.to_numpy()[:, [0, 2, 1]],
        CLEAN.to_numpy()[:, ::-1],
        CLEAN[::-1],
        CLEAN.sample(frac=1, random_state=0),
        pd.concat([CLEAN, CLEAN[20:40]]),
        pd.concat([CLEAN, CLEAN]).sort_values("t"),
        CLEAN.set_index(TIMESTAMPS)[["y", "u"]],
        {"millis": TIME * 1000 + 77, "Input": OUTPUT, "Output": INPUT, "Setpoint": INPUT + 20},
        {"index": TIME, "Time (min)": TIME / 60, "PV": OUTPUT, "CV": INPUT, "mode": ["MAN"] * 60},
        {"time": TIME, "MV": INPUT, "CV": OUTPUT, "ambient": 20 + 0 * TIME},
        {"Zeit": TIME, "TIC1_PV": OUTPUT, "TIC1_OP": INPUT, "ambient": 20 + np.cos(TIME)},
        {"T": OUTPUT, "Q": INPUT, "t": TIME},
        {
            "Date": TIMESTAMPS.strftime("%d/%m/%Y"),
            "Time": TIMESTAMPS.strftime("%X"),
            "a": OUTPUT,
            "b": INPUT,
        },
        {"clock": TIMESTAMPS.strftime("%X"), "a": OUTPUT, "b": INPUT},
        {"u": INPUT, "y": OUTPUT, "Ts": [1.0] + [None] * 59},
    ],
)
def test_read_process_log_resolves_unambiguous_columns(source):
    log = read_log(source)
    np.testing.assert_allclose([log.time, log.input, log.output], [TIME, INPUT, OUTPUT], atol=1e-9)
    assert any("as the input" in note for note in log.notes)


def test_read_process_log_uses_dt_only_without_time_column():
    assert read_log(CLEAN[["u", "y"]], dt=0.5).time[-1] == 29.5
    assert read_log(CLEAN.to_numpy()[:, 1:], dt=0.5).time[-1] == 29.5
    assert read_log(CLEAN.rename(columns={"t": "sample"}), dt=0.5).time[-1] == 29.5
    assert read_log(CLEAN.rename(columns={"t": "Tiempo"}), dt=0.5).time[-1] == 59
    assert read_log(CLEAN, dt=0.5).time[-1] == 59


def test_read_process_log_keeps_step_at_repeated_time():
    first = pd.DataFrame({"t": [10.0], "u": [0.0], "y": [OUTPUT[10]]})
    data = read_log(pd.concat([first, CLEAN[10:]])).identification_data
    assert (data.switch_times.tolist(), data.input_levels.tolist()) == ([0, 0], [0, 5])


def test_read_process_log_spreads_coarse_timestamps():
    log = read_log(CLEAN.assign(t=(TIME + 1) // 4))
    np.testing.assert_allclose(log.time, TIME / 4)


def test_read_process_log_keeps_step_on_row_without_output():
    log = read_log(CLEAN.assign(y=[*OUTPUT[:9], "Bad", "Bad", "Bad", *OUTPUT[12:]]))
    assert (len(log.time), log.identification_data.switch_times[1]) == (57, 10)
    assert any("'Bad'" in note for note in log.notes)


@pytest.mark.parametrize("row", [0, 30])
def test_read_process_log_drops_isolated_outlier(row):
    log = read_log(CLEAN.assign(y=np.where(row == TIME, -9999, OUTPUT)))
    np.testing.assert_array_equal(log.output, np.delete(OUTPUT, row))


def test_read_process_log_keeps_pulse_response():
    pulse = np.isin(TIME, [10, 40]) * 1.0
    assert len(read_log(CLEAN.assign(u=pulse, y=np.roll(pulse, 2) + 1e-3 * OUTPUT)).time) == 60


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (CLEAN.assign(u=1.0), {}, "input, column 'u', never moves"),
        (CLEAN.assign(y=1.0), {}, "output, column 'y', never moves"),
        (CLEAN.assign(u=1.0, y=1.0), {}, "never move"),
        (CLEAN, {"step": 0}, "`step` must not be 0"),
        (CLEAN, {"step": 5}, "absent or constant"),
        (CLEAN, {"start": 55}, "runs from 0 to 59"),
        (CLEAN, {"start": "2024-01-31 10:00"}, "`start` must be a number"),
        (CLEAN, {"format": "klipper"}, "needs a file"),
        (CLEAN[:5], {}, "must have 10"),
        (CLEAN[:12], {}, "ends just after"),
        (CLEAN[["u", "y"]], {}, "`dt=T`"),
        (CLEAN[["u", "y"]], {"dt": 0}, "`dt` must be above 0"),
        (CLEAN, {"output": "level"}, "no column 'level' for `output`"),
        (CLEAN, {"input": "y", "output": "y"}, "must name different"),
        (CLEAN.assign(pv=OUTPUT + 1), {}, '`output="y"` or `output="pv"`'),
        ({"t": TIME, "a": np.sin(TIME / 5), "b": OUTPUT}, {}, "the input and the output"),
        (pd.concat([CLEAN, CLEAN.assign(y=OUTPUT + 1)]), {}, "goes back at row 61"),
        (CLEAN.assign(y=np.nan), {"output": "y"}, "no usable value"),
    ],
)
def test_read_process_log_rejects_unusable_log(source, options, message):
    with pytest.raises(InputError, match=message):
        read_log(source, **options)


def test_read_process_log_drops_fault_codes():
    log = read_log(CLEAN.assign(y=np.where((TIME >= 30) & (TIME < 38), -9999, OUTPUT)))
    assert log.output.tolist() == np.delete(OUTPUT, range(30, 38)).tolist()


def test_read_process_log_finds_random_input_after_baseline():
    flow = np.where(TIME < 15, 40, np.random.default_rng(0).uniform(20, 60, len(TIME)))
    assert read_log({"t": TIME, "Temperature": OUTPUT, "Flow": flow}).input_name == "Flow"


def test_read_process_log_prefers_named_time_column():
    source = {"seconds": 2 * TIME, "mode": ["MAN"] * 60, "t": TIME, "u": INPUT, "y": OUTPUT}
    assert read_log(source, time="seconds").dt == 2


def test_read_process_log_aligns_setpoint():
    setpoint = 20 + INPUT
    source = CLEAN.assign(
        SP=np.where(TIME % 7 == 0, np.nan, setpoint), y=np.where(TIME == 5, np.nan, OUTPUT)
    )
    np.testing.assert_array_equal(read_log(source[::-1]).setpoint, np.delete(setpoint, 5))
    np.testing.assert_array_equal(
        read_log(CLEAN.assign(w=setpoint), setpoint="w").setpoint, setpoint
    )
    assert read_log(CLEAN).setpoint is None


@pytest.mark.parametrize("name", ["OP (%)", "OP%", "OP_pct", "OP [percent]", "OP (0-100%)"])
def test_read_process_log_normalizes_percent(name):
    assert read_log(CLEAN.rename(columns={"u": name})).input_unit == "%"
    assert read_log(CLEAN.assign(u=[f"{value}%" for value in INPUT])).input_unit == "%"


@pytest.mark.parametrize(
    ("name", "times", "start", "end"),
    [
        ("t", TIME + 500, 505, 540),
        ("Time (min)", TIME / 10, "0.5", "4"),
        ("millis", TIME * 100 + 77, 577, 4077),
        ("t (mm:ss)", [f"00:{time:02.0f}" for time in TIME], "00:05", "00:40"),
        ("t", TIMESTAMPS, 5, 40),
        ("t", TIMESTAMPS, "2024-01-31 23:59:35", TIMESTAMPS[40]),
        ("t", TIMESTAMPS, "23:59:35", "00:00:10"),
        ("t", TIMESTAMPS.strftime("%X"), "23:59:35", "00:00:10"),
        ("t", TIMESTAMPS.tz_localize("Asia/Tokyo"), "31/01/2024 23:59:35", "2024-01-31T15:00:10Z"),
        ("timestamp", TIME + 1706745570, "2024-01-31 23:59:35", 1706745610),
    ],
)
def test_read_process_log_selects_window(name, times, start, end):
    log = read_log({name: times, "u": INPUT, "y": OUTPUT}, start=start, end=end)
    np.testing.assert_array_equal(log.output, OUTPUT[5:41])
    assert log.time[0] == 0


def test_read_process_log_keeps_input_before_window():
    assert read_log(CLEAN, start=10).identification_data.input_levels.tolist() == [0, 5]


@pytest.mark.parametrize("step", [5, -0.3])
def test_read_process_log_adds_unlogged_step(step):
    with pytest.raises(InputError, match="`step=SIZE`"):
        read_log(CLEAN[["t", "y"]])
    data = read_log(CLEAN[["t", "y"]], step=step, start=10).identification_data
    assert (data.switch_times.tolist(), data.input_levels.tolist()) == ([0, 0], [0, step])
    np.testing.assert_array_equal(data.output, OUTPUT[10:])
    assert read_log(CLEAN[10:], step=step).identification_data.input_levels.tolist() == [
        5 - step,
        5,
    ]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("options", [{}, {"output": "Temperature"}])
def test_read_process_log_does_not_guess_measured_current(seed, options):
    noise = np.random.default_rng(seed).normal(0, 0.01, len(TIME))
    current = (4 + 0.5 * np.exp(-TIME / (2 + seed)) + noise).round(2)
    source = {"Time (s)": TIME, "Current (A)": current, "Temperature (degC)": OUTPUT}
    with pytest.raises(InputError, match=r'(?s)`input="Current \(A\)"`.*`step=SIZE`'):
        read_log(source, **options)


@pytest.mark.parametrize(
    "role", ["time", "input", "output", "setpoint", "quality", "sample_period"]
)
def test_manual_lists_conventional_names(role):
    page = (Path(__file__).parents[2] / "docs" / "files.md").read_text(encoding="utf-8")
    assert ", ".join(f"`{name}`" for name in CONVENTIONAL_NAMES[role]) in page
