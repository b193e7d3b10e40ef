import json
import math
from dataclasses import replace
from pathlib import Path

import control
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import qcontrol
from plants import LinearProcess, NonlinearProcess, OperatingConditions, check_plant
from qcontrol import InputError
from qcontrol.pid import Change, Controller, OnlineController, robustness, simulate
from qcontrol.pid.tuning import fixed_search, report, sources, tuner
from qcontrol.pid.tuning.gain_task import GainTask
from qcontrol.pid.tuning.result import TuneResult
from qcontrol.pid.tuning.scenario_design import design_scenario
from qcontrol.pid.tuning.selection import Estimate, get_rejection_reason

HEATER_LOG = Path(__file__).parents[2] / "examples/data/simulated_heater.csv"
CONDITIONS = {"limits": (0, 1.5), "setpoints": (0.2, 0.8), "noise": 0.002}
LOW_EFFORT = {"effort": 0.02, "progress": False}


@pytest.fixture(scope="module")
def tuning():
    return qcontrol.tune(num=[1], den=[2, 1], delay=1, **CONDITIONS, effort=0.15)


def test_tune_ranks_table_above_fixed_pid_above_simc(tuning: TuneResult):
    assert tuning.cost["adaptive"] < 0.95 * tuning.cost["fixed"] < 0.95**2 * tuning.cost["simc"]
    assert tuning.recommended == "adaptive"
    assert tuning.selection.performance["adaptive"].worst_stress_ratio <= 1.25
    assert 1.59 < robustness(tuning.scenario.process, tuning.fixed.gains, tuning.fixed.dt).ms <= 1.6


def test_optimize_fixed_pid_outperforms_random_feasible_gains(tuning: TuneResult):
    scenario, optimum = tuning.scenario, tuning.fixed.gains
    rng = np.random.default_rng(1)
    episodes = scenario.sample_episodes(rng, 100)
    rows = [optimum.kp, optimum.ki, optimum.kd] * np.exp(rng.uniform(-0.7, 0.7, (600, 3)))
    candidates = [
        replace(optimum, kp=kp, ki=ki, kd=kd, setpoint_weight=rng.uniform(0.6, 1))
        for kp, ki, kd in rows[scenario.frequency_response.compute_ms(rows) <= 1.6]
    ]
    costs = [
        scenario.score_episodes(episodes, gains).cost.mean() for gains in (optimum, *candidates)
    ]
    assert len(candidates) > 100
    assert costs[0] <= 1.005 * min(costs)


def test_optimize_fixed_pid_refines_setpoint_weight_after_search(tuning: TuneResult, monkeypatch):
    suboptimal_gains = replace(tuning.fixed.gains, setpoint_weight=0.6)
    monkeypatch.setattr(fixed_search, "search_gains", lambda *args, **kwargs: suboptimal_gains)
    rng = np.random.default_rng(0)
    gains = fixed_search.optimize_fixed_pid(tuning.scenario, 1.6, rng, fixed_search.PidStructure())
    assert gains.setpoint_weight == pytest.approx(tuning.fixed.gains.setpoint_weight, abs=0.05)
    assert gains.setpoint_weight > 0.8


def test_optimize_fixed_pid_stabilizes_unstable_process():
    process = LinearProcess.from_coefficients(1, [1, -1], 0.1)
    scenario = design_scenario([process], OperatingConditions())
    gains = fixed_search.optimize_fixed_pid(
        scenario, 1.6, np.random.default_rng(0), fixed_search.PidStructure()
    )
    response = simulate(process, Controller(gains, scenario.dt), 30)
    assert response.output[-1] == pytest.approx(1, abs=1e-3)


def test_save_writes_evaluated_controllers_and_report(tuning: TuneResult, tmp_path):
    names = {path.name for path in tuning.save(tmp_path)}
    assert names == {"controller.json", "fixed.json", "adaptive.json", "report.html"}
    expected, actual = (
        simulate(tuning.scenario.process, controller, 20, setpoint=0.7, start=0.3).output
        for controller in (tuning.adaptive, qcontrol.load(tmp_path / "controller.json"))
    )
    assert (actual == expected).all()
    assert "evidence, not proof" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_save_removes_stale_schedule_but_keeps_unrelated_file(tuning, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "build_page", lambda result: [])
    schedule_path = tuning.fixed.save(tmp_path / "scheduled.json")
    tuning.save(tmp_path)
    assert not schedule_path.exists()
    schedule_path.write_text('{"meeting": "Monday"}')
    tuning.save(tmp_path)
    assert schedule_path.exists()


def test_summary_lists_gains_costs_and_recommendation(tuning: TuneResult):
    summary = tuning.summary()
    assert f"Kp {tuning.fixed.gains.kp:.4g}" in summary
    assert "Recommended: adaptive." in summary
    (row,) = (line for line in summary.splitlines() if line.startswith("Best fixed PID"))
    assert row.split()[3:5] == [f"{tuning.cost['fixed']:.4g}", "1.00"]


def test_design_scenario_lengthens_built_in_episode_for_longer_dead_time():
    source = sources.build_model_source("conical-tank", 10, {})
    scenario = design_scenario(source.models, source.conditions)
    assert scenario.step_count * scenario.dt > 20 * 10


def test_gain_limit_equals_gain_margin_for_fixed_pid(tuning: TuneResult):
    gain_limit = tuning.selection.stability_tests["fixed"].gain_limit
    assert gain_limit == pytest.approx(tuning.robustness.gain_margin, rel=0.08)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"cost_ratio": Estimate(0.99, 0.97, 1.01)}, "not statistically significant"),
        ({"cost_ratio": Estimate(0.999, 0.998, 0.9995)}, "below the minimum"),
        ({"cost_ratio": Estimate(1.2, 1.1, 1.3)}, "Learning increased the cost"),
        ({"stress_ratios": {"gain x0.6": 1.26}}, "under stress (gain x0.6)"),
        ({"overshoot": 0.9}, "exceeds the limit"),
    ],
)
def test_get_rejection_reason_names_failed_criterion(tuning: TuneResult, overrides, expected):
    performance, tests = tuning.selection.performance["adaptive"], tuning.selection.stability_tests
    assert get_rejection_reason(performance, tests, overshoot_limit=0.8) == ""
    assert expected in get_rejection_reason(replace(performance, **overrides), tests, 0.8)


def test_tune_warns_on_limit_cycle(tuning: TuneResult):
    assert not any("limit cycle" in note for note in tuning.notes)
    test = replace(tuning.selection.stability_tests["adaptive"], limit_cycle_count=3)
    (note,) = tuner._list_warnings(replace(tuning.selection, stability_tests={"adaptive": test}))
    assert f"limit cycle in 3 of {test.run_count}" in note


def test_tune_is_independent_of_worker_count():
    system = control.tf(-2, [3, 1])
    options = {"delay": 1, "dt": 0.5, **LOW_EFFORT}
    serial, parallel = (qcontrol.tune(system, workers=count, **options) for count in (1, 3))
    assert serial.adaptive.to_bytes() == parallel.adaptive.to_bytes()
    assert serial.to_dict() == parallel.to_dict()
    assert serial.fixed.gains.kp < 0
    assert serial.fixed.limits == (-math.inf, math.inf)


def test_tune_applies_overshoot_limit_and_movement_weight(tuning: TuneResult):
    result = qcontrol.tune(tuning.scenario.process, overshoot=1, movement_weight=1, **LOW_EFFORT)
    baseline, constrained = (
        tuning.selection.performance["fixed"],
        result.selection.performance["fixed"],
    )
    assert constrained.overshoot <= 0.012 < baseline.overshoot
    assert constrained.movement < 0.7 * baseline.movement


def test_tune_learns_stepwise_table_with_textbook_option(tuning: TuneResult):
    result = qcontrol.tune(tuning.scenario.process, textbook=True, **LOW_EFFORT)
    assert result.adaptive.table.stepwise
    assert result.cost["adaptive"] > tuning.cost["adaptive"]


def test_tune_meets_ms_limit_and_reduces_cost_on_nonlinear_process():
    process = NonlinearProcess(
        lambda x, u, p: ((u - x[0]) / (1 + 30 * x[0] ** 2),), guess=[0.5], dead_time=1
    )
    result = qcontrol.tune(process, **CONDITIONS, dt=0.25, effort=0.05)
    for operating_point in (0.2, 0.43, 0.8):
        assert robustness(process.linearized(operating_point), result.fixed.gains, 0.25).ms < 1.605
    assert max(result.cost["adaptive"], result.cost["scheduled"]) < 0.85 * result.cost["fixed"]


@pytest.mark.parametrize("gain", [2, 0.5])
def test_online_controller_compensates_gain_change(tuning: TuneResult, gain):
    process = tuning.scenario.process
    options = {
        "setpoint": {30 * index: (0.3, 0.5)[index % 2] for index in range(12)},
        "start": 0.5,
        "noise": 0.002,
        "changes": [Change(50, gain=gain)],
    }
    online = OnlineController(tuning.adaptive, process)
    online_iae = simulate(process, online, 360, **options).iae
    assert (online.scale, online.fallback) == (pytest.approx(1 / gain, rel=0.2), "")
    assert online_iae < simulate(process, tuning.adaptive, 360, **options).iae


@pytest.mark.parametrize("load", [-0.3, -0.1, 0.1])
def test_online_controller_keeps_scale_under_load_step(tuning: TuneResult, load):
    online = OnlineController(tuning.adaptive, tuning.scenario.process)
    options = {"setpoint": {0: 0.5, 20: 0.6}, "start": 0.5, "load": {20.5: load}, "noise": 0.002}
    simulate(online.process, online, 60, **options)
    assert (online.scale, online.fallback) == (pytest.approx(1, rel=0.2), "")


def test_online_controller_falls_back_when_cost_exceeds_fixed_pid(tuning: TuneResult):
    table, fixed = tuning.adaptive.table, tuning.fixed
    detuned_table = replace(table, scales=np.full_like(table.scales, 0.4))
    controller = Controller(fixed.gains, fixed.dt, fixed.limits, detuned_table)
    online = OnlineController(controller, tuning.scenario.process)
    simulate(online.process, online, 60, setpoint={0: 0.3, 20: 0.6}, start=0.3)
    assert (online.scale, online.fallback) == (1, "rising cost")


def test_online_controller_falls_back_on_oscillation(tuning: TuneResult):
    online = OnlineController(tuning.adaptive, tuning.scenario.process, bounds=(1, 1))
    changes = [Change(0, gain=2.4)]
    response = simulate(online.process, online, 200, setpoint=0.5, start=0.5, changes=changes)
    assert online.fallback == "oscillation"
    assert np.ptp(response.output[-200:]) < 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num": [1, 0, 0], "den": [1, 1]}, "improper"),
        ({"num": [1], "den": [5, 1], "limits": (0, 1), "setpoints": (0, 2)}, "cannot reach"),
        ({"num": [1], "den": [1, 0], "delay": 1, "limits": (0, 1)}, "only one direction"),
        ({"num": [1], "den": [1, -1], "delay": 0.6}, "No PID meets `ms=1.6`"),
        ({"plant": "first-order", "ms": 1}, "`ms` must be above 1"),
        ({"plant": "first-order", "limits": (1, 0)}, "low then high"),
        ({"plant": "first-order", "setpoints": 0.5}, "two numbers"),
        ({"plant": "first-order", "dt": 1e-5}, "(?=.*5,000).*100,000"),
        ({"plant": "first-order", "noise": -1}, "`noise` must be at least 0; got -1"),
        ({"plant": "first-order", "textbook": True, "auto_grid": True}, "cannot be combined"),
        ({"log": HEATER_LOG, "delay": 1}, "`delay` must be omitted"),
        ({"log": HEATER_LOG, "limits": (0, 1)}, "same unit"),
        ({"log": HEATER_LOG, "fault_output": 101}, "within the limits, 0 to 100; got 101"),
        ({"plant": "first-order", "fault_timeout": -1}, "`fault_timeout` must be at least 0"),
        ({"num": [1]}, "both `num` and `den`; got only `num`"),
        ({}, "Exactly one of"),
    ],
)
def test_tune_rejects_invalid_input(options, message):
    with pytest.raises(InputError, match=message):
        qcontrol.tune(**options, **LOW_EFFORT)


def test_tune_meets_ms_limit_on_all_plausible_models_of_measured_log(shared):
    log = shared / "data" / "process" / "tclab_apm_noheader_kelvin.csv"
    result = qcontrol.tune(
        log, time=1, input=2, output=3, nonlinear=False, limits=(0, 150), **LOW_EFFORT
    )
    min_rmse = min(model.rmse for model in result.fit.models)
    plausible_models = [model for model in result.fit.models if model.rmse <= 1.5 * min_rmse]
    assert len(plausible_models) > 1
    for model in plausible_models:
        assert robustness(model.process(), result.fixed.gains, result.fixed.dt).ms <= 1.6001


def test_tune_command_prints_json_and_saves_controllers_for_log(run, tmp_path):
    completed = run("tune", HEATER_LOG, "--effort", 0.02, "--json")
    output = json.loads(completed.stdout)
    assert output["fixed"]["ms"] <= 1.6
    assert output["first_order"]["gain"] == pytest.approx(0.7, rel=0.02)
    assert output["cost"]["fixed"] < output["cost"]["simc"]
    assert qcontrol.load(tmp_path / "out/fixed.json").gains.kp == output["fixed"]["kp"]
    assert "--limits LO HI" in completed.stderr


def test_tune_command_exits_2_on_invalid_input(run):
    completed = run("tune", "--num", "1", "--den", "ten,1")
    assert (completed.returncode, completed.stdout) == (2, "")
    assert "--den must be comma-separated numbers" in completed.stderr
    assert "Traceback" not in completed.stderr


@pytest.mark.filterwarnings("ignore:.*render")  # check_env cannot test rendering without a spec
def test_gain_task_passes_plant_and_gymnasium_checks(tuning: TuneResult):
    task = GainTask(tuning.scenario, tuning.fixed.gains, np.random.default_rng(0))
    check_plant(task)
    check_env(environment := task.to_gymnasium())
    assert environment.action_space.n == len(task.scales)
