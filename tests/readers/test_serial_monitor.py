import numpy as np
import pytest

STEPS = range(12)
PREFIX = "12:58:{index:02}.123 -> "


def format_capture(line, first=""):
    return first + "".join(
        line.format(index=index, u=40 + index // 6, y=60.25 + index) + "\r\n" for index in STEPS
    )


def assert_signals(table, u, y):
    assert table.get_column(u).parse_numbers().tolist() == [40 + index // 6 for index in STEPS]
    assert table.get_column(y).parse_numbers().tolist() == [60.25 + index for index in STEPS]


@pytest.mark.parametrize(
    "timestamp", [PREFIX, "12:58:{index:02}.123 > ", "[2024-03-14 12:58:{index:02}.123] "]
)
@pytest.mark.parametrize("delimiter", [",", ", ", ";", "\t", " "])
@pytest.mark.parametrize("header", ["", "pwm,temp\n", "12:57:59.100 -> pwm,temp\n"])
def test_read_table_splits_monitor_timestamp(read_content, timestamp, delimiter, header):
    first = "12:57:58.000 -> Starting...\n" + header.replace(",", delimiter)
    table = read_content(format_capture(f"{timestamp}{{u}}{delimiter}{{y}}", first))
    assert table.names == (["received", "pwm", "temp"] if header else ["1", "2", "3"])
    assert_signals(table, 2, 3)
    np.testing.assert_allclose(np.diff(table.get_column(1).parse_times().local), 1)


@pytest.mark.parametrize("timestamp", ["", PREFIX, "{index},"])
@pytest.mark.parametrize(
    "line",
    [
        "pwm:{u},temp1:{y}",
        "pwm={u} temp1={y}",
        "PWM: {u} % Temp 1: {y} °C",
        "pwm = {u}\ttemp1 = {y}\tmode = auto",
        "pwm:{u}, temp1:{y},",
    ],
)
def test_read_table_parses_named_values(read_content, timestamp, line):
    table = read_content(format_capture(timestamp + line, "Starting, please wait\nKp=2 Ki=0.1\n"))
    assert_signals(table, "pwm", "temp1")
    assert table.get_column("pwm").format_location(0).startswith("line 3,")
    if timestamp:
        first = table.get_column(1)
        times = first.parse_times().local if timestamp == PREFIX else first.parse_numbers()
        np.testing.assert_allclose(np.diff(times), 1)


@pytest.mark.parametrize("line", ["{u},{y}", "u:{u},y:{y}"])
def test_read_table_drops_monitor_message(read_content, line):
    message = "12:58:05.500 -> Heater on, fan off, all well\n12:58:06"
    table = read_content(format_capture(PREFIX + line).replace("12:58:06", message))
    assert_signals(table, 2, 3)
    assert "line 7" in table.notes[0]


def test_read_table_keeps_colons_in_item_name(read_content):
    table = read_content("date,n,item\n" + "2024-01-01,3,W:32 L:34\n" * 5)
    assert table.get_column("item").get_texts()[0] == "W:32 L:34"
