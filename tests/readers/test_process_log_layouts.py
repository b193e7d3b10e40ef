"""Logs as historians, PLCs and microcontrollers save them, all of one simulated step test."""

import numpy as np
import pandas as pd
import pytest

import qcontrol
from qcontrol import InputError
from qcontrol.readers.options import LogReadOptions
from qcontrol.readers.process_log.log import read_process_log as read_log_with_options

RANDOM = np.random.default_rng(1)
TIME = np.arange(300.0)
OP = np.where(TIME < 40, 40.0, 50.0)
PV = np.round(80 - 20 * np.exp(-np.maximum(TIME - 44, 0) / 30) + RANDOM.normal(0, 0.1, 300), 2)
NOISY_OP = OP + RANDOM.normal(0, 0.03, 300)
FLAG = (TIME >= 20) * 1
HUMIDITY = 30 + np.sin(TIME / 50) + RANDOM.normal(0, 0.05, 300)

ALL_ROWS = np.arange(300)
ROWS = {  # of the input and of the output
    "together": (ALL_ROWS, ALL_ROWS),
    "slower": (ALL_ROWS[::2], ALL_ROWS),
    "faster": (ALL_ROWS, ALL_ROWS[::3]),
    "on change": (np.array([0, 40]), ALL_ROWS),
    "on change to the end": (np.array([0, 40, 299]), ALL_ROWS),
    "earlier": (ALL_ROWS[:-3], ALL_ROWS[3:]),
    "later": (ALL_ROWS[15:], ALL_ROWS[:-15]),
}


def read_log(source, **options):
    return read_log_with_options(source, LogReadOptions(**options))


def build_timestamps(start="2024-03-14 12:58:00", seconds=TIME):
    return pd.Timestamp(start) + pd.to_timedelta(seconds, unit="s")


TIMESTAMPS = build_timestamps()
CLOCKS = {
    "seconds": TIME,
    "epoch": TIME * 1000 + 1.7e12,
    "stamps": TIMESTAMPS,
    "past midnight": build_timestamps("2024-02-01 23:59:50").strftime("%d/%m/%Y %X"),
    "time of day": build_timestamps("2024-02-01 23:59:50").strftime("%X"),
}


@pytest.fixture
def save_columns(tmp_path):
    def save_columns(header, *columns):
        frame = pd.concat([pd.Series(np.asarray(entry)) for entry in columns], axis=1)
        frame.to_csv(tmp_path / "log.csv", index=False, header=header and header.split(","))
        return tmp_path / "log.csv"

    return save_columns


def build_pairs(rows="slower", clock=TIMESTAMPS):
    input_rows, output_rows = ROWS[rows]
    return clock[input_rows], OP[input_rows], clock[output_rows], PV[output_rows]


def build_tag_rows(rows="slower", clock=TIMESTAMPS):
    op_time, op, pv_time, pv = build_pairs(rows, clock)
    tags = {"TIC1.OP": (op_time, op), "TIC1.PV": (pv_time, pv), "TIC1.Mode": (clock, FLAG)}
    frames = [pd.DataFrame({"Time": t, "Tag": tag, "Value": v}) for tag, (t, v) in tags.items()]
    return pd.concat(frames, ignore_index=True)


def assert_step_response(source, levels=(40, 50), **options):
    """Check that each reading is at its true time after the step."""
    data = read_log(source, **options).identification_data
    assert data.input_levels.tolist() == list(levels)
    true_times = data.time - data.switch_times[1] + 40
    np.testing.assert_allclose(true_times, np.round(true_times), atol=1e-3)
    np.testing.assert_array_equal(data.output, PV[np.round(true_times).astype(int)])
    assert data.duration > 250


@pytest.mark.parametrize("clock", CLOCKS)
@pytest.mark.parametrize("rows", ROWS)
def test_read_process_log_uses_clock_of_each_signal(save_columns, rows, clock):
    assert_step_response(save_columns("OP Time,OP,PV Time,PV", *build_pairs(rows, CLOCKS[clock])))


@pytest.mark.parametrize("rows", ["slower", "on change", "earlier"])
@pytest.mark.parametrize(
    ("header", "order"),
    [
        ("Time,OP,Time.1,PV", "0123"),
        ("Time,OP,Time,PV", "0123"),
        ("Time (s),Valve,Time (s).1,Level", "0123"),
        ("X,OP,X,PV", "0123"),
        ("X1,PV,X2,OP", "2301"),
        ("t_u,u,t_y,y", "0123"),
        ("t1,u,t2,y", "0123"),
        ("Time - Plot 0,Amplitude - Plot 0,Time - Plot 1,Amplitude - Plot 1", "0123"),
        ("PV Time,PV ValueY,OP Time,OP ValueY", "2301"),
        ("OP,Time,PV,Time", "1032"),
        ("PV Time,OP Time,OP,PV", "2013"),
    ],
)
def test_read_process_log_pairs_time_columns(save_columns, header, order, rows):
    columns = build_pairs(rows, TIME)
    path = save_columns(header, *(columns[int(entry)] for entry in order))
    assert_step_response(path)
    time, input, output = (order.index(entry) + 1 for entry in "213")
    assert_step_response(path, input=input, output=output)
    assert_step_response(path, time=time, input=input, output=output)


def test_read_process_log_pairs_dates_and_quality(save_columns):
    columns = []
    for rows, values in ((ALL_ROWS[::7], FLAG), (ALL_ROWS[::2], OP), (ALL_ROWS, PV)):
        times = build_timestamps("2024-03-14 23:59:00")[rows]
        columns += [times.strftime("%F"), times.strftime("%X"), values[rows], ["Good"] * len(rows)]
    header = ",".join(f"Date,Time,{tag},Quality" for tag in ("SP", "OP", "PV"))
    assert_step_response(save_columns(header, *columns))


def test_read_process_log_pairs_uneven_columns(save_columns):
    op_time, op, pv_time, pv = build_pairs(clock=TIME)
    assert_step_response(save_columns("X,OP,,X,PV,Comment", op_time, op, [""], pv_time, pv, ["ok"]))
    rows = np.sort(np.random.default_rng(2).choice(300, 150, replace=False))
    assert_step_response(save_columns("X,OP,X,PV", op_time, op, TIME[rows], PV[rows]))


def test_read_process_log_excludes_rising_temperatures_from_time():
    rising = np.maximum.accumulate(PV)
    with pytest.raises(InputError, match="identify the output"):
        read_log({"T1": rising, "Q1": OP, "T2": rising / 2, "Q2": OP[::-1]}, input="Q1", dt=1)


def test_read_process_log_ignores_input_after_last_output(save_columns):
    input_rows = build_timestamps(seconds=[0, 40, 9000])
    assert_step_response(save_columns("Time,OP,Time,PV", input_rows, [40, 50, 30], TIMESTAMPS, PV))


def test_read_process_log_pairs_reversed_or_padded_columns(save_columns):
    assert_step_response(save_columns("Time,OP,Time,PV", *(entry[::-1] for entry in build_pairs())))
    padded = (np.pad(entry, (0, 300 - len(entry))) for entry in build_pairs(clock=TIME))
    assert_step_response(save_columns("Time,OP,Time,PV", *padded))


@pytest.mark.parametrize("earlier_steps", [[(-3e5, 40)], [(-3e5, 30), (-2e5, 40)]])
def test_read_process_log_holds_input_from_days_before(save_columns, earlier_steps):
    times, levels = zip(*earlier_steps, (40, 50), strict=True)
    path = save_columns(
        "OP Time,OP,PV Time,PV", build_timestamps(seconds=times), levels, TIMESTAMPS, PV
    )
    actual = qcontrol.fit(path).model.parameters
    assert actual == pytest.approx({"gain": 2, "time_constant": 30, "dead_time": 4}, rel=0.05)


def test_read_process_log_drops_output_after_truncated_input(save_columns):
    log = read_log(save_columns("Time,OP,Time,PV", TIME[:150], OP[:150], TIME[::2], PV[::2]))
    assert log.time[-1] == 154


@pytest.mark.parametrize(
    ("header", "columns"),
    [
        ("Timestamp,Elapsed,OP,PV", (TIMESTAMPS, TIME, OP, PV)),
        (
            "Timestamp,Elapsed,OP,PV",
            (build_timestamps("2024-03-14 23:59"), CLOCKS["time of day"], OP, PV),
        ),
        ("Date,Time (s),OP,PV", (TIMESTAMPS.date, TIME, OP, PV)),
        ("Time,OP,PV,Run time", (TIME, OP, PV, TIME + 900)),
        ("Time,OP,Cycle time,PV", (TIME, OP, HUMIDITY.round(1), PV)),
        ("Time UTC,Time local,OP,PV", (TIMESTAMPS, build_timestamps(seconds=TIME + 3600), OP, PV)),
    ],
)
def test_read_process_log_accepts_redundant_time_column(save_columns, header, columns):
    assert_step_response(save_columns(header, *columns))


@pytest.mark.parametrize(
    ("header", "columns", "message"),
    [
        ("Time,Time.1,OP,PV", (TIME, TIME + 3, OP, PV), "several time columns"),
        ("Time,OP,Run time,PV", (TIME, OP, TIME + 9, PV), "several time columns"),
        ("Time,OP,Time,PV", build_pairs("on change", TIMESTAMPS.floor("min")), "too coarse"),
        ("Time,OP,Time,PV", ([40], [50], TIME, PV), "'OP', never moves"),
        ("OP Time,OP,PV Time,PV", (TIMESTAMPS, OP, TIME, PV), "in different formats"),
        ("OP Time,OP,PV Time,PV", (TIME, OP, TIME + 900, PV), "hardly overlap"),
        ("OP Time,OP,PV Time,PV", (TIME + 900, OP, TIME, PV), "hardly overlap"),
    ],
)
def test_read_process_log_rejects_ambiguous_pairing(save_columns, header, columns, message):
    with pytest.raises(InputError, match=message):
        read_log(save_columns(header, *columns))
    if "several" in message:
        assert_step_response(save_columns(header, *columns), time="Time")


@pytest.mark.parametrize("clock", CLOCKS)
@pytest.mark.parametrize("rows", ROWS)
def test_read_process_log_pivots_tags(rows, clock):
    assert_step_response(build_tag_rows(rows, CLOCKS[clock]))


@pytest.mark.parametrize(
    "header", ["Time,Tag,Value", "_time,_field,_value", "Zeit,Messstelle,Messwert", None]
)
@pytest.mark.parametrize("ascending", [True, False])
def test_read_process_log_selects_interleaved_tags(save_columns, header, ascending):
    frame = build_tag_rows().sort_values("Time", ascending=ascending)
    path = save_columns(header, frame.Time, frame.Tag, frame.Value)
    assert_step_response(path)
    assert_step_response(path, time=1, input="TIC1.OP", output="tic1.pv")
    assert read_log(path).output_name == "TIC1.PV"
    with pytest.raises(InputError, match=r"no column 'Flow' for `input`.*TIC1\.OP"):
        read_log(path, input="Flow")


@pytest.mark.parametrize("has_tags", [True, False])
@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("Quality", [192], [0]),
        ("Quality", [216, 194], [24, 68]),
        ("Quality", ["0xC0"], ["0x18"]),
        ("Quality", [0x01C0], [0x0114]),
        ("Quality", [0], [0x80310000, 0x40900000]),
        ("StatusCode", ["0x00000000", "0x00960000"], ["0x80310000"]),
        ("Status", [0], [0x80310000 - 2**32]),
        ("Status", ["Good"], ["Bad", "UncertainLastUsableValue"]),
        ("Validity", [1], [0]),
    ],
)
def test_read_process_log_drops_frozen_values_of_bad_quality(
    save_columns, has_tags, name, good, bad
):
    frame = (
        build_tag_rows() if has_tags else pd.DataFrame({"Time": TIMESTAMPS, "OP": OP, "Value": PV})
    )
    is_bad = frame.Time.between(TIMESTAMPS[50], TIMESTAMPS[90])
    quality = np.where(is_bad, np.resize(bad, len(frame)), np.resize(good, len(frame)))
    frame = frame.assign(Value=frame.Value.mask(is_bad).ffill(), **{name: quality})
    path = save_columns(",".join(frame), *(frame[column] for column in frame))
    assert_step_response(path)
    assert len(read_log(path).time) == 259


def test_read_process_log_interprets_zero_and_one_by_column_name():
    log = {"Time": TIME, "OP": OP, "PV": PV}
    assert len(read_log(log | {"Quality": 0 * FLAG}).time) == 300
    assert len(read_log(log | {"Status": FLAG}).time) == 300
    with pytest.raises(InputError, match="OPC DA or UA"):
        read_log(log | {"Quality": FLAG})


def test_read_process_log_holds_setpoint_with_own_clock(save_columns):
    path = save_columns("Time,SP,Time,OP,Time,PV", TIMESTAMPS[[0, 100]], [60, 80], *build_pairs())
    np.testing.assert_array_equal(read_log(path).setpoint, np.where(TIME < 100, 60, 80))
    tags = build_tag_rows().replace("TIC1.Mode", "TIC1.SP")
    np.testing.assert_array_equal(read_log(tags).setpoint, FLAG)


def test_read_process_log_accepts_numeric_or_compound_tags():
    frame = build_tag_rows()
    numbered = frame.assign(Tag=pd.factorize(frame.Tag)[0] + 7).rename(columns={"Tag": "TagIndex"})
    assert_step_response(numbered, input="7", output="8")
    loops = pd.concat([frame.assign(Device="A"), frame.assign(Device="B", Value=-frame.Value)])
    assert_step_response(loops, input="TIC1.OP A", output="TIC1.PV A")


def test_read_process_log_pivots_mixed_values_without_header(save_columns):
    frame = build_tag_rows(clock=TIME).sort_values("Time")
    mixed_values = frame.Value.astype(object).mask(frame.Tag == "TIC1.Mode", "MAN")
    assert_step_response(save_columns(None, frame.Time, frame.Tag, mixed_values))


def test_read_process_log_does_not_pivot_plain_table():
    assert_step_response({"Time": TIME, "Signal": OP, "Value": PV})
    assert_step_response({"Time": TIME, "Name": np.where(FLAG, "a", "b"), "u": OP, "Value": PV})


def test_read_process_log_prefers_timestamps_to_counter():
    frame = build_tag_rows("together", TIME / 4).sort_values("Time")
    frame["Time_ms"] = 45365e6 + frame.Time / 0.0864
    frame["Time"] = build_timestamps(seconds=frame.Time.to_numpy() // 1)
    assert read_log(frame).time[-1] == pytest.approx(299 / 4)


@pytest.mark.parametrize(
    ("columns", "input"),
    [
        ({"Mode": FLAG, "Valve position": NOISY_OP}, None),
        ({"AO1": NOISY_OP, "Alarm": PV > 62}, None),
        ({"OP": NOISY_OP, "OP status": FLAG, "PV quality": FLAG * 192}, "OP"),
        ({"Heater": OP, "Humidity": HUMIDITY}, "Heater"),
        ({"CV": OP, "Error": 80 - PV}, None),
        ({"Heater": OP > 45}, "Heater"),
        ({"Heater mode": OP > 45, "Ambient": HUMIDITY, "Alarm": FLAG}, None),
        ({"DO1": (OP > 45) * 1, "Line voltage": TIME * 0 + 230}, None),
        ({"DI3": FLAG, "AO1": NOISY_OP}, None),
        ({"Pump": FLAG, "AO1": NOISY_OP}, None),
        ({"Pump": FLAG, "AO1": OP}, None),
        ({"Pump": FLAG * 100, "AO1": NOISY_OP}, None),
        ({"OP tracking": FLAG, "AO1": NOISY_OP}, None),
        ({"DO1": OP > 45, "Power": HUMIDITY}, None),
        ({"Stage": TIME // 70 * 10, "Fan speed": NOISY_OP}, None),
        ({"AO1": OP, "Line voltage": TIME * 0 + 230}, "AO1"),
        ({"Current": NOISY_OP}, None),
        ({"Alarm": FLAG}, None),
        ({"Soll": np.where(TIME < 40, 60, 80)}, None),
    ],
)
def test_read_process_log_resolves_input_only_if_unambiguous(columns, input):
    source = {"Time": TIME, **columns, "PV": PV}
    if input:
        assert read_log(source).input_name == input
    else:
        with pytest.raises(InputError, match="identify the input"):
            read_log(source)


def test_read_process_log_takes_neither_y_column_by_name(save_columns):
    path = save_columns("X,Y,X,Y", *build_pairs(clock=TIME))
    assert_step_response(path)
    assert_step_response(path, input=2, output=4)


@pytest.mark.parametrize("start", [0, 1, 5e5])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([], [[0, 0, 0]]),
        ([], [[0, 0, 0]] * 50),
        ([[0, 0, 0]], []),
        ([], [[300, 0, 0], [301, 0, 0]]),
        ([], [[1, 50, 80], [2, 50, 80]]),
        ([[20, 50, 80], [21, 50, 80]], []),
    ],
)
def test_read_process_log_drops_zero_rows_and_other_runs(start, before, after):
    rows = np.array([*before, *np.c_[TIME, OP, PV], *after])
    rows[rows.any(axis=1), 0] += start
    assert_step_response(pd.DataFrame(rows, columns=["t", "u", "y"]))


def test_read_process_log_keeps_initial_zero_row():
    rise = np.round(1 - np.exp(-TIME / 30), 4)
    log = read_log({"t": TIME, "u": (TIME > 0) * 5, "y": rise})
    assert (len(log.time), log.identification_data.input_levels.tolist()) == (300, [0, 5])


def convert_to_local(utc, zone):
    return build_timestamps(utc).tz_localize("UTC").tz_convert(zone).tz_localize(None)


DISCONTINUOUS_CLOCKS = {
    "micros": (TIME * 1e6 + 4.2e9) % 2**32,
    "millis": (TIME * 1e3 + 2**31 - 5e4 + 2**31) % 2**32 - 2**31,
    "Time (ms)": TIME * 1e3 % 2**16,
    "Time of 12 hours": build_timestamps("2024-03-14 12:59:00").strftime("%I:%M:%S"),
    "Time at one": build_timestamps("2024-03-14 12:59:00").strftime("%F %I:%M:%S"),
    "Time at midnight": build_timestamps("2024-03-14 23:59:00").strftime("%F %I:%M:%S"),
    "Time in autumn": convert_to_local("2024-10-27 00:59", "Europe/Berlin"),
    "Time in the fall": convert_to_local("2024-11-03 05:59", "America/New_York").strftime(
        "%m/%d/%Y %r"
    ),
    "Time in spring": convert_to_local("2024-03-31 00:59", "Europe/Berlin"),
}


@pytest.mark.parametrize("name", DISCONTINUOUS_CLOCKS)
@pytest.mark.parametrize("direction", [1, -1])
def test_read_process_log_continues_across_clock_jump(save_columns, name, direction):
    assert_step_response(
        save_columns(
            f"{name},u,y", DISCONTINUOUS_CLOCKS[name][::direction], OP[::direction], PV[::direction]
        )
    )


def test_read_process_log_requires_clock_jump_in_both_tags():
    assert_step_response(build_tag_rows("slower", DISCONTINUOUS_CLOCKS["Time in autumn"]))
    with pytest.raises(InputError, match=r"clock change.*UTC"):
        read_log(build_tag_rows("on change to the end", DISCONTINUOUS_CLOCKS["Time in autumn"]))


def test_read_process_log_keeps_one_hour_gap():
    times = build_timestamps("2024-03-14 01:59:00", TIME + 3600 * (TIME >= 60))
    assert read_log({"Time": times, "u": OP, "y": PV}).time[-1] == 3899


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (TIME % 60, "two runs.*overflowed"),
        (TIME % 150, "two runs.*overflowed"),
        (build_timestamps(seconds=TIME - 3000 * (TIME >= 60)), "two runs.*clock changed"),
    ],
)
def test_read_process_log_rejects_time_reset(times, message):
    with pytest.raises(InputError, match=message):
        read_log({"Time": times, "u": OP, "y": PV})
