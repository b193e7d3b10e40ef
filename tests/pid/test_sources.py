"""The limits that a log implies, and the handling of a poor fit."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import signal

import qcontrol
from qcontrol import InputError
from qcontrol.identification.fitting import FitResult
from qcontrol.pid.tuning import report, sources
from qcontrol.pid.tuning.options import TuneOptions

REASON = "The valve sticks; repeat the test with larger steps."


def simulate_log(input_name="Heater (%)", low=40, high=60, gain=0.5):
    steps = np.repeat([0.0, 1, 0], 60) * (high - low)
    response = signal.lfilter([0, 0, 0, 0.1 * gain], [1, -0.9], steps)
    noise = np.random.default_rng(0).normal(0, 0.02, len(steps))
    output = 50 + response + noise
    return {"Time (s)": 0.3 * np.arange(180), input_name: low + steps, "Temperature (C)": output}


def load_source(log, **options):
    return sources.load_source(TuneOptions(log, nonlinear=False, **options))


@pytest.fixture(scope="module")
def fit():
    return qcontrol.fit(simulate_log(), nonlinear=False)


def test_load_source_uses_0_to_100_for_input_in_percent(fit):
    assert load_source(fit).conditions.limits == (0, 100)
    assert load_source(fit.log, dt=0.6, limits=(10, 90)).conditions.limits == (10, 90)


@pytest.mark.parametrize(
    ("name", "low", "high"), [("Heater", 0, 100), ("Heater (V)", 1, 5), ("Heater (%)", -20, 30)]
)
def test_load_source_requires_limits_before_fitting(monkeypatch, name, low, high):
    monkeypatch.setattr(sources, "identify_process", None)
    with pytest.raises(InputError, match=f"`limits` is required.*{low} to {high}"):
        load_source(simulate_log(name, low, high))


def test_load_source_treats_plausible_model_of_opposite_sign_as_poor(fit, monkeypatch):
    opposite_model = qcontrol.fit(simulate_log(gain=-0.5), nonlinear=False).model
    monkeypatch.setattr(FitResult, "plausible", (fit.model, opposite_model))
    with pytest.raises(InputError, match="opposite sign"):
        load_source(replace(fit))
    source = load_source(replace(fit), accept_poor_fit=True)
    assert len(source.models) == 1 and source.poor_fit_reasons


def test_tune_marks_every_output_only_when_poor_fit_is_accepted(fit, monkeypatch, tmp_path):
    monkeypatch.setattr(FitResult, "poor_reasons", (REASON,))
    with pytest.raises(InputError, match=f"(?s){REASON}.*`accept_poor_fit=True`"):
        qcontrol.tune(fit)
    result = qcontrol.tune(
        fit, accept_poor_fit=True, fault_timeout=6, fault_output=0, effort=0.01, progress=False
    )
    assert result.summary().startswith("POOR FIT")
    assert REASON in repr(report.build_page(result)[0])
    assert result.to_dict()["poor_fit_reasons"] == [REASON]
    controller = qcontrol.load(result.adaptive.save(tmp_path / "adaptive.json"))
    assert (controller.fault_timeout, controller.fault_output) == (6, 0)
    for to in ("c", "st", "csv", "simple-pid", "arduino-pid", "klipper", "rockwell"):
        exported = qcontrol.export(controller, to, span=100 if to == "rockwell" else None)
        assert exported.summary().startswith("POOR FIT")
        for path in exported.save(tmp_path / to):
            assert "POOR FIT" in path.read_text("utf-8")[:600], path
