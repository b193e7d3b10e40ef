import io
import json
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import qcontrol
from plants.processes.linear import LinearProcess
from qcontrol import InputError
from qcontrol.pid.controller import Controller, Units
from qcontrol.pid.export.rendering import escape_comment
from qcontrol.pid.gains import Gains
from qcontrol.pid.online import OnlineController
from qcontrol.storage import encode_saved


def read_exported_csv(result, name):
    return pd.read_csv(io.BytesIO(result.files[name]))


def test_export_csv_row_has_gains_of_its_bucket(controller_factories):
    controller = controller_factories["measurement"]()
    rows = read_exported_csv(qcontrol.export(controller, "csv"), "qc_table.csv")
    assert not any("recent" in name for name in rows)
    for observation in np.random.default_rng(0).normal([0, 0, 0, 40], [20, 3, 1, 30], (50, 4)):
        is_match = np.ones(len(rows), dtype=bool)
        for name, value in zip(
            ["error", "error rate", "measurement"], observation[[0, 1, 3]], strict=True
        ):
            is_match &= ~(value < rows[f"{name} from"]) & ~(value >= rows[f"{name} below"])
        expected = controller.table.scales[controller.table.grid.index(observation)] * [
            3.0,
            0.4,
            1.5,
        ]
        assert rows.loc[is_match, ["kp", "ki", "kd"]].to_numpy() == pytest.approx(expected[None])


def test_export_csv_writes_one_row_and_escaped_units_for_fixed_gains():
    result = qcontrol.export(Controller(Gains(-2, -1), 1, units=Units("s", "=1+1")), "csv")
    assert read_exported_csv(result, "qc_table.csv").to_numpy().tolist() == [[1, 1, 1, -2, -1, 0]]
    settings = dict(read_exported_csv(result, "qc_settings.csv").to_numpy())
    assert (settings["output unit"], settings["kp"]) == ("'=1+1", "-2.0")


def test_export_csv_omits_gains_for_stepwise_table(controller_factories):
    result = qcontrol.export(controller_factories["stepwise"](), "csv")
    assert "kp" not in read_exported_csv(result, "qc_table.csv") and "stepwise" in result.notes[0]


@given(st.text() | st.text("*/()?\\\n{}'\"\uff0a\uff0f"))
def test_escape_comment_removes_comment_terminators(text):
    assert re.fullmatch(r"[\w %/^.<>+-]*", escape_comment(text), re.ASCII)


def test_escape_comment_keeps_common_units_readable():
    assert list(map(escape_comment, ["°C", "m³/h", "µS", "N*m"])) == ["degC", "m3/h", "uS", "N.m"]


@pytest.mark.parametrize(
    "prefix", ["", "1a", "_a", "a_", "a__b", "a b", "../a", "é", "a\n", "a" * 21]
)
def test_export_rejects_invalid_prefix(controller_factories, prefix):
    with pytest.raises(InputError, match="prefix"):
        qcontrol.export(controller_factories["fixed"](), "c", prefix=prefix)


@pytest.mark.parametrize(
    ("to", "options", "message"),
    [
        ("rust", {}, "one of c, st, csv"),
        ("c", {"span": 100}, "only to rockwell"),
        ("klipper", {"float32": True}, "only to c, st"),
        ("klipper", {"output_range": (1, 0)}, "output_range"),
        ("rockwell", {"span": 0}, "above 0"),
        ("c", {"time_unit": "ticks"}, "`time_unit` must be"),
    ],
)
def test_export_rejects_invalid_options(controller_factories, to, options, message):
    with pytest.raises(InputError, match=message):
        qcontrol.export(controller_factories["fixed"](), to, **options)


def test_export_rejects_source_other_than_controller(tmp_path):
    (tmp_path / "policy.json").write_bytes(encode_saved("restock-policy", {}))
    for source, message in [
        (tmp_path / "policy.json", "not a controller"),
        (tmp_path, "directory"),
    ]:
        with pytest.raises(InputError, match=message):
            qcontrol.export(source, "c")


def test_save_does_not_overwrite_input(controller_factories, tmp_path):
    source = controller_factories["fixed"]().save(tmp_path / "qc_table.csv")
    with pytest.raises(InputError, match="overwrite"):
        qcontrol.export(source, "csv").save(tmp_path)


def test_export_vectors_depend_only_on_seed(controller_factories):
    controller = controller_factories["output-change"]()
    first = qcontrol.export(controller, "st", seed=1).files
    output = controller.update(5, 1)
    assert first == qcontrol.export(controller, "st", seed=1).files
    assert first != qcontrol.export(controller, "st", seed=2).files
    assert controller.output == output


def test_export_ignores_online_learning(controller_factories):
    controller = controller_factories["output-change"]()
    result = qcontrol.export(OnlineController(controller, LinearProcess.first_order(1, 5, 1)), "st")
    assert result.files == qcontrol.export(controller, "st").files
    assert "Online learning" in result.notes[0]


@pytest.mark.parametrize("kind", ["fixed", "measurement"])
def test_plot_shows_each_gain(controller_factories, kind):
    figure = qcontrol.export(controller_factories[kind]()).plot()
    assert [axes.lines[0].get_ydata()[0] for axes in figure.axes] == [3.0, 0.4, 1.5]


def test_export_command_writes_files_and_rejects_invalid_input(controller_factories, run, tmp_path):
    controller_factories["output-change"]().save(tmp_path / "controller.json")
    completed = run(
        "export", "controller.json", "--to", "c", "--seed", 1, "--out", "code", "--json"
    )
    assert json.loads(completed.stdout)["files"] == ["qc_controller.h", "qc_controller.c"]
    header = (tmp_path / "code" / "qc_controller.h").read_text()
    assert "double qc_update(qc_state *state, double setpoint, double measurement);" in header
    rejected = run("export", "controller.json", "--to", "klipper")
    assert rejected.returncode == 2 and "Traceback" not in rejected.stderr
