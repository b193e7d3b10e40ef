import numpy as np
import pytest
from scipy import signal

import qcontrol
from qcontrol import InputError
from qcontrol.pid import Controller, Gains

QUICK_OPTIONS = {"effort": 0.01, "progress": False, "nonlinear": False, "limits": (0, 100)}


def simulate_step_log(time_column, offset=50.0):
    """A lag of 100 and a dead time of 10 in the time column's unit, sampled every 2."""
    input_steps, decay = np.repeat([0.0, 10, -10, 0], 150), np.exp(-2 / 100)
    response = signal.lfilter([0] * 6 + [0.5 * (1 - decay)], [1, -decay], input_steps)
    noise = np.random.default_rng(0).normal(0, 0.01, len(input_steps))
    return {
        time_column: 2.0 * np.arange(len(input_steps)),
        "OP": 50 + input_steps,
        "PV": offset + response + noise,
    }


@pytest.fixture(scope="module")
def controller_path(tmp_path_factory):
    tuned = qcontrol.tune(simulate_step_log("Time (min)", offset=1e7), **QUICK_OPTIONS)
    return tuned.fixed.save(tmp_path_factory.mktemp("tuned") / "fixed.json")


def test_export_rejects_time_unit_when_log_stated_one(controller_path):
    with pytest.raises(InputError, match="already in seconds"):
        qcontrol.export(controller_path, "simple-pid", time_unit="min")
    assert (
        qcontrol.export(controller_path, "simple-pid", time_unit="s").settings["sample_seconds"]
        == 120
    )


def test_export_converts_model_in_minutes():
    tuned = qcontrol.tune(num=[1], den=[2, 1], delay=1, dt=0.1, **QUICK_OPTIONS)
    settings = qcontrol.export(tuned.fixed, "simple-pid", time_unit="min").settings
    assert settings["sample_seconds"] == pytest.approx(6)


@pytest.mark.parametrize("to", ["c", "st"])
def test_export_rejects_float32_with_insufficient_resolution(controller_path, to):
    with pytest.raises(InputError, match="resolution of 1: too coarse for the measurement"):
        qcontrol.export(controller_path, to, float32=True)
    assert qcontrol.export(controller_path, to).files
    with pytest.raises(InputError, match="too coarse for the output"):
        qcontrol.export(Controller(Gains(1, 1), 1, (1e7, 1e7 + 9)), to, float32=True)


@pytest.mark.parametrize("option", ["dt", "filter_time"])
def test_tune_rejects_time_given_in_log_milliseconds(option):
    with pytest.raises(InputError, match=rf"{option}=0\.002`"):
        qcontrol.tune(simulate_step_log("Time (ms)"), **QUICK_OPTIONS, **{option: 2})


def test_tune_accepts_seconds_for_log_in_milliseconds():
    tuned = qcontrol.tune(simulate_step_log("Time (ms)"), dt=0.002, **QUICK_OPTIONS)
    assert tuned.fixed.dt == 0.002
    assert qcontrol.export(tuned.fixed, "c", float32=True).files
