import numpy as np
import pandas as pd
import pytest

from qcontrol import InputError
from qcontrol.readers.options import LogReadOptions
from qcontrol.readers.process_log.log import read_process_log
from qcontrol.readers.process_log.times import Clock, read_times
from qcontrol.readers.tables.table import read_table

SIGNALS = {"u": np.repeat([0, 5], 20), "y": np.linspace(20, 30, 40) ** 2}


def read_axis(values, name="timestamp"):
    return read_times([Clock(read_table({name: values}).get_column(1))], None, [])


@pytest.mark.parametrize(
    "texts",
    [
        ("23:59:59", "00:00:00.5", "00:00:02"),
        ("11:59:59 PM", "12:00:00.500 AM", "12:00:02 AM"),
        ("59:59.0", "00:00.5", "00:02.0"),
        ("01/02/2024 23:59:59", "02/02/2024 00:00:00.5", "02/02/2024 00:00:02"),
        ("2024-03-31T01:59:59+01:00", "2024-03-31T03:00:00.5+02:00", "2024-03-31T01:00:02Z"),
        ("2024-01-31_23-59-59", "2024-02-01_00-00-00.5", "2024-02-01_00-00-02"),
        ("23:59:59 31/01/2024", "00:00:00.5 01/02/2024", "00:00:02 01/02/2024"),
        ("0 days 23:59:59", "1 days 00:00:00.5", "1 day, 0:00:02"),
        ("1700000000", "1700000001.5", "1700000003"),
        ("1700000000000", "1700000001500", "1700000003000"),
        ("45000.5", "45000.50001736111", "45000.50003472222"),
        ("0 ms", "1500 ms", "3000 ms"),
        pd.to_timedelta([0, 1.5, 3], unit="s"),
    ],
)
def test_read_times_converts_to_seconds(texts):
    axis = read_axis(texts)
    assert axis.scale
    np.testing.assert_allclose(axis.times[0] - axis.times[0][0], [0, 1.5, 3], atol=1e-5)


@pytest.mark.parametrize("time_format", ["%Y%m%d%H%M%S", "%H%M%S", "%H.%M.%S"])
def test_read_times_parses_compact_format(time_format):
    times = pd.date_range("2024-01-31 10:59:30", periods=30, freq="2s")
    assert set(np.diff(read_axis(times.strftime(time_format)).times[0])) == {2}


@pytest.mark.parametrize("step", [1, 50, 100, 1000])
@pytest.mark.parametrize(
    ("name", "start"), [("t", 0), ("timestamp", 1e9), ("time", 1.7e9), ("t", 4e9)]
)
def test_read_process_log_assumes_no_unit_for_counter(name, start, step):
    log = read_process_log({name: start + step * np.arange(40)} | SIGNALS, LogReadOptions())
    assert (log.dt, log.time_unit) == (step, "")


@pytest.mark.parametrize(
    ("name", "period", "dt", "unit"),
    [("Ts (ms)", 100, 0.1, "s"), ("dt [min]", 0.5, 30, "s"), ("Ts", 4, 4, "")],
)
def test_read_process_log_scales_sample_period(name, period, dt, unit):
    log = read_process_log(SIGNALS | {name: period}, LogReadOptions())
    assert (log.dt, log.time_unit) == (dt, unit)


def test_read_times_requires_unit_of_two_field_stopwatch():
    with pytest.raises(InputError, match="mm:ss"):
        read_axis(["00:00", "00:05"])
    assert read_axis(["00:00", "00:05"], "t (mm:ss)").times[0].tolist() == [0, 5]


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize(("row", "days"), [(9, 365), (9, -365), (0, 365), (39, -0.1)])
def test_read_times_rejects_outlier(row, days, direction):
    times = pd.Series(pd.date_range("2024-03-01", periods=40, freq="s"))
    times[row] += pd.Timedelta(days=days)
    row_number = range(40)[::direction].index(row) + 1
    with pytest.raises(InputError, match=f"row {row_number},.* far from"):
        read_axis(times.to_numpy()[::direction])
    assert len(read_axis(np.sort(times)[::direction]).times[0]) == 40
