import shlex
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import qcontrol

COSTS = ["--holding", "1", "--shortage", "9"]


def test_help_imports_no_numerical_library():
    command = [sys.executable, "-X", "importtime", "-m", "qcontrol", "restock", "--help"]
    stderr = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in stderr.splitlines()}
    assert "typer" in modules
    assert not modules & {"numpy", "numba", "pandas", "scipy", "matplotlib"}


def test_error_names_parameter_in_callers_terms(run):
    with pytest.raises(qcontrol.InputError, match="`lead_time`"):
        qcontrol.restock(demand="poisson:5", holding=1, shortage=9)
    stderr = run("restock", "--demand", "poisson:5", *COSTS).stderr
    assert "--lead-time" in stderr and "`" not in stderr


def test_ambiguity_error_ends_with_commands_to_paste(run, tmp_path):
    rng = np.random.default_rng(0)
    columns = {"date": pd.date_range("2024-01-01", periods=40), "item": "soup"}
    columns |= {"sent out": rng.poisson(9, 40), "made": rng.poisson(14, 40)}
    pd.DataFrame(columns).to_csv(tmp_path / "my sales.csv", index=False)
    arguments = ["restock", "my sales.csv", "--lead-time", "1", *COSTS]
    completed = run(*arguments)
    assert completed.returncode == 2
    assert [shlex.split(line) for line in completed.stderr.splitlines()[-2:]] == [
        ["qcontrol", *arguments, "--quantity", name] for name in ("sent out", "made")
    ]


def test_command_checks_output_directory_before_reading_input(run, tmp_path):
    (tmp_path / "orders.csv").write_text("item,order\nsoup,12\n")
    arguments = ["restock", "missing.csv", "--lead-time", "1", *COSTS, "--out", "."]
    assert "orders.csv" in run(*arguments).stderr
    assert "Cannot read missing.csv" in run(*arguments, "--force").stderr
