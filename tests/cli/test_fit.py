import json
from pathlib import Path

import pytest

HEATER = Path(__file__).parents[2] / "examples" / "data" / "simulated_heater.csv"


def test_fit_command_reads_example_without_options(run, tmp_path):
    completed = run("fit", HEATER, "--json")
    document = json.loads(completed.stdout)
    assert document["model"]["kind"] == "second_order"
    assert document["model"]["dead_time"] == pytest.approx(12, abs=0.5)
    assert {"gain", "time_constant", "dead_time", "rmse"} <= set(document["first_order"])
    assert "'Heater (%)' as the input" in completed.stderr
    assert json.loads((tmp_path / "out" / "fit.json").read_bytes()) == document


def test_fit_command_exits_2_on_missing_column(run):
    completed = run("fit", HEATER, "--input", "valve")
    assert (completed.returncode, completed.stdout) == (2, "")
    assert completed.stderr.startswith("error: simulated_heater.csv has no column 'valve'")
