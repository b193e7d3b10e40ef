"""An ambiguous table is rejected, and the first suggestion gives its true reading."""

import ast
import re

import numpy as np
import pandas as pd
import pytest

from qcontrol import InputError
from qcontrol.cli.commands import _format_error
from qcontrol.readers.options import LogReadOptions, SalesReadOptions
from qcontrol.readers.process_log.log import read_process_log
from qcontrol.readers.sales.history import read_history

DAYS = pd.date_range("2024-02-05", periods=40)
TIME = np.arange(300.0)
STEPS = np.select([TIME < 20, TIME < 120, TIME < 210], [0.0, 60, 25], 80)
SETPOINT = np.select([TIME < 30, TIME < 170], [50.0, 60], 45)


def get_first_suggestion(read, source, options):
    with pytest.raises(InputError) as error:
        read(source, options)
    choices = re.findall(r"Pass (`.*?`)(?: or |\.)", str(error.value))
    pairs = re.findall(r"`(\w+)=([^`]+)`", " ".join(choices))
    return {name: ast.literal_eval(literal) for name, literal in pairs}


def simulate_lag(inputs, gain, time_constant, noise=0.05):
    response = pd.Series(inputs).ewm(alpha=1 / time_constant, adjust=False).mean().shift(3).bfill()
    rng = np.random.default_rng(time_constant)
    return 20 + gain * response.to_numpy() + rng.normal(0, noise, len(inputs))


def simulate_loop():
    inputs, outputs = np.full(len(TIME), 20.0), np.full(len(TIME), 50.0)
    state, integral = 50.0, 20.0
    for row, noise in enumerate(np.random.default_rng(0).normal(0, 0.05, len(TIME))):
        state += (50 + 1.2 * (inputs[max(row - 3, 0)] - 20) - state) / 15
        outputs[row] = state + noise
        integral += 0.06 * (SETPOINT[row] - outputs[row])
        inputs[row] = integral + SETPOINT[row] - outputs[row]
    return inputs, outputs


def build_receipts(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 4, 400)
    receipts = np.repeat(np.arange(400), sizes)
    columns = {
        "Date": DAYS[receipts // 10],
        "Receipt": rng.permutation(400)[receipts] + 1,
        "Guest": rng.integers(1, 30, 400)[receipts],
        "Line": np.concatenate([np.arange(size) + 1 for size in sizes]),
        "Ware": rng.choice(["pie", "tea", "jam", "bun"], len(receipts)),
        "Menge": rng.geometric(0.5, len(receipts)),
    }
    return pd.DataFrame(columns)


OP, PV = simulate_loop()
TEMPERATURE = simulate_lag(STEPS, 0.7, 30)
NOISY_STEPS = STEPS + np.random.default_rng(0).normal(0, 0.2, len(TIME))


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize(
    ("input", "output", "others"),
    [
        (("Q1", STEPS), ("T1", TEMPERATURE), {"T2": simulate_lag(STEPS, 0.05, 90)}),
        (("Voltage", NOISY_STEPS), ("Speed", TEMPERATURE), {"Air": simulate_lag(STEPS, 0, 5)}),
        (("Stellgrad", OP), ("Ist", PV), {"Soll": SETPOINT}),
        (("Output", OP), ("Input", PV), {"Setpoint": SETPOINT}),
        (("Output", OP), ("Input", PV), {}),
        (("Drive", OP), ("Level", PV), {"SP": SETPOINT, "Mode": TIME > 10}),
        (("OUT", OP), ("MV", PV), {"SP": SETPOINT}),
        (("Fan", STEPS), ("CO", TEMPERATURE), {}),
        (("Power", NOISY_STEPS), ("Temp", simulate_lag(STEPS, 0.05, 30, 0).round()), {}),
    ],
)
def test_read_process_log_suggests_true_signals_first(input, output, others, direction):
    source = {"Time": TIME} | dict([*others.items(), output, input][::direction])
    options = get_first_suggestion(read_process_log, source, LogReadOptions())
    log = read_process_log(source, LogReadOptions(**options))
    assert (log.input_name, log.output_name) == (input[0], output[0])
    assert (log.setpoint is not None) == any(values is SETPOINT for values in others.values())


@pytest.mark.parametrize(
    ("name", "inputs"), [("Input", (TIME > 20) * 1.0), ("Power", TIME // 80 * 20)]
)
def test_read_process_log_accepts_unit_step_and_staircase(name, inputs):
    source = {"Time": TIME, name: inputs, "Output": simulate_lag(inputs, 3, 20)}
    assert read_process_log(source, LogReadOptions()).input_name == name


@pytest.mark.parametrize("seed", range(2))
def test_read_history_never_suggests_receipt_field_as_quantity(seed):
    table = build_receipts(seed).rename(columns={"Ware": "Item"})
    assert get_first_suggestion(read_history, table, SalesReadOptions()) == {"quantity": "Menge"}
    with pytest.raises(InputError, match=r"Pass `count_rows=True`\."):
        read_history(table.drop(columns="Menge"), SalesReadOptions())


@pytest.mark.parametrize("step", [1, 10])
def test_read_history_rejects_item_column_that_numbers_lines(step):
    table = build_receipts(step).rename(columns={"Line": "Item", "Menge": "Qty"})
    table["Item"] *= step
    assert get_first_suggestion(read_history, table, SalesReadOptions()) == {"item": "Ware"}


def test_read_history_rejects_sales_that_are_multiples_of_prices():
    table = build_receipts(0)
    revenue = table["Menge"] * table["Ware"].map({"pie": 4, "tea": 3, "jam": 5, "bun": 2})
    table = pd.DataFrame({"date": table["Date"], "item": table["Ware"], "n": table["Menge"]})
    table["sales"] = revenue
    assert get_first_suggestion(read_history, table, SalesReadOptions()) == {"quantity": "n"}
    with pytest.raises(InputError, match="clearly the units sold"):
        read_history(table.drop(columns="n"), SalesReadOptions())


def test_read_history_suggests_fractional_item_columns_without_weekday():
    demand = np.random.default_rng(0).poisson(9, (3, len(DAYS)))
    table = {"date": DAYS, "dow": DAYS.day_of_week, "a": demand[0] * 0.33}
    table |= {"b": demand[1], "c": demand[2]}
    options = get_first_suggestion(read_history, table, SalesReadOptions())
    assert options == {"quantity": ["a", "b", "c"]}


@pytest.mark.parametrize("labels", [[f"P{index}" for index in range(15)], range(1001, 1016)])
@pytest.mark.parametrize("names", [["current", "prior -1", "prior -2"], ["M-1", "M-2", "M-3"]])
def test_read_history_never_transposes_relative_periods(labels, names):
    demand = np.random.default_rng(0).poisson(9, (15, 3))
    table = {"Teil": labels, **dict(zip(names, demand.T, strict=True))}
    for options in (SalesReadOptions(), SalesReadOptions(quantity=names)):
        suggestion = get_first_suggestion(read_history, table, options)
        history = read_history(table, SalesReadOptions(**suggestion))
        np.testing.assert_array_equal(history.sales, demand[:, ::-1])


def test_read_history_rejects_file_without_dates_or_labels(tmp_path):
    demand = np.random.default_rng(0).poisson(9, (15, 3))
    pd.DataFrame(demand, columns=list("abc")).to_csv(path := tmp_path / "sales.csv", index=False)
    with pytest.raises(InputError, match="no dates"):
        read_history(path, SalesReadOptions())
    np.testing.assert_array_equal(
        read_history(path, SalesReadOptions(quantity="*")).sales, demand.T
    )


def test_format_error_omits_options_of_later_sentence():
    message = 'Pass `item="No. 1"`. If no column names an item, use `ignore="No. 1"`.'
    command = _format_error(message, {"item": "--item", "ignore": "--ignore"}).splitlines()[-1]
    assert command.endswith(" --item 'No. 1'")
