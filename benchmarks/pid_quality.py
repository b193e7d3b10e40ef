"""How good the tuned controllers are. Ratios are of mean IAE on unseen episodes."""

import functools
import time

import numpy as np
from common import LOGS, SHARED, TUNE_OPTIONS, has_public_data, print_table, run_parts
from scipy.stats import gmean

import qcontrol
from plants import LinearProcess
from qcontrol.pid import Change, Controller, OnlineController, rules, simulate
from qcontrol.pid.gain_table import NO_TABLE
from qcontrol.pid.stability import FrequencyResponse
from qcontrol.pid.tuning import fixed_search

NONLINEAR = ["conical-tank", "spherical-tank", "cstr", "ph", "heater"]
BEST_KNOWN_IAE = {  # at Ms 1.59: PI setpoint, PI load, PID setpoint, PID load
    "exp(-s)/(s+1)": ([1, 1], (2.071, 2.018, 1.557, 1.419)),
    "exp(-s)/(8s+1)": ([8, 1], (2.169, 1.134, 1.608, 0.584)),
    "exp(-s)/s": ([1, 0], (2.169, 15.09, 1.608, 6.371)),
}


def build_denominator(*times, factor=(1,)):
    return functools.reduce(np.polymul, ([time_constant, 1] for time_constant in times), factor)


def generate_linear_processes():
    """Astrom and Hagglund's (2004) nine families: (family, numerator, denominator, dead time)."""
    times = [0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 1, 1.3, 1.5]
    times += [2, 4, 6, 8, 10, 20, 50, 100, 200, 500]
    delays = [0.01, 0.02, 0.05, 0.1, 0.3, 0.5, 0.7, 0.9, 1]
    tenths = np.arange(1, 12) / 10
    yield from ((1, [1], build_denominator(t), 1) for t in [*times, 1000])
    yield from ((2, [1], build_denominator(t, t), 1) for t in [0.01, *times])
    yield from (
        (3, [1], build_denominator(1, t, t), 0)
        for t in [0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 2, 5, 10]
    )
    yield from ((4, [1], build_denominator(*[1] * n), 0) for n in range(3, 9))
    yield from ((5, [1], build_denominator(1, a, a**2, a**3), 0) for a in tenths[:9])
    yield from ((6, [1], build_denominator(1 - d, factor=[1, 0]), d) for d in delays)
    yield from ((7, [t], build_denominator(t, 1 - d), d) for t in (1, 2, 5, 10) for d in delays)
    yield from ((8, [-a, 1], build_denominator(1, 1, 1), 0) for a in tenths)
    yield from ((9, [1], build_denominator(1, factor=[t * t, 1.4 * t, 1]), 0) for t in tenths[:10])


def measure_linear():
    metrics = []
    for family, num, den, delay in generate_linear_processes():
        limits = (-1, 1) if family == 6 else (0, 1.5)
        result = qcontrol.tune(
            num=num, den=den, delay=delay, limits=limits, setpoints=(0.2, 0.8), noise=0.002
        )
        performance = result.selection.performance
        recommended, simc, fixed_pid = (
            performance[result.recommended],
            performance["simc"],
            performance["fixed"],
        )
        ratios = [
            getattr(recommended, metric) / getattr(baseline, metric)
            for metric in ("iae", "movement")
            for baseline in (simc, fixed_pid)
        ]
        cycles = result.selection.stability_tests[result.recommended].limit_cycle_count
        is_adaptive = result.recommended == "adaptive"
        metrics.append(
            [
                family,
                is_adaptive,
                *ratios,
                recommended.worst_stress_ratio,
                cycles,
                result.robustness.ms,
            ]
        )
    metrics = np.array(metrics, dtype=float)
    groups = {str(family): metrics[metrics[:, 0] == family] for family in range(1, 10)}
    print_table(
        [
            *("Family", "Processes", "Table recommended", "IAE / SIMC", "IAE / fixed"),
            *("Movement / SIMC", "Movement / fixed", "Worst IAE / fixed", "Worst stress"),
            *("With a limit cycle", "Worst Ms"),
        ],
        (
            [
                *(name, len(rows), int(rows[:, 1].sum()), *gmean(rows[:, 2:6])),
                *(*rows[:, [3, 6]].max(axis=0), int((rows[:, 7] > 0).sum()), rows[:, 8].max()),
            ]
            for name, rows in {**groups, "all": metrics}.items()
        ),
    )


def measure_nonlinear():
    def generate_rows():
        ratios = []
        for name in NONLINEAR:
            start = time.perf_counter()
            result = qcontrol.tune(plant=name)
            seconds, scenario = time.perf_counter() - start, result.scenario
            search_rng, scoring_rng = np.random.default_rng(99).spawn(2)
            laws = {
                key: (controller.gains, controller.table or NO_TABLE)
                for key, controller in result.controllers.items()
            }
            laws["unlimited"] = (
                fixed_search.optimize_fixed_pid(
                    scenario, np.inf, search_rng, fixed_search.PidStructure()
                ),
            )
            # The selection episodes of tune leave a ratio uncertain by several percent.
            episodes = scenario.sample_episodes(scoring_rng, 10_000)
            scores = {key: scenario.score_episodes(episodes, *law) for key, law in laws.items()}
            recommended, fixed_score = result.recommended, scores["fixed"]
            compared = recommended, "scheduled", "unlimited", "simc"
            ratios.append([scores[key].iae.mean() / fixed_score.iae.mean() for key in compared])
            ratios[-1].append(scores[recommended].movement.mean() / fixed_score.movement.mean())
            stress = result.selection.performance[recommended].worst_stress_ratio
            yield [name, recommended, *ratios[-1], stress, seconds]
        yield ["first four", "", *gmean(ratios[:4]), "", ""]

    header = ["Plant", "Recommended", "Its IAE / fixed", "Gain schedule", "Fixed, no Ms limit"]
    print_table(
        [*header, "SIMC PI", "Its movement / fixed", "Its worst stress", "Seconds"], generate_rows()
    )


def measure_textbook():
    plants = {
        "lag 10, dead time 1": {"plant": "first-order"},
        "lag 10, dead time 5": {"plant": "first-order", "delay": 5},
        "conical tank": {"plant": "conical-tank"},
    }

    def measure_row(name):
        costs = (qcontrol.tune(**plants[name], textbook=form).cost for form in (True, False))
        return [name, *(cost["adaptive"] / cost["fixed"] for cost in costs)]

    print_table(
        ["Cost over the fixed PID's", "Textbook form", "Paired rollouts"], map(measure_row, plants)
    )


def measure_minimum_iae():
    def find_minimum_iae(process, derivative, load):
        dt = 0.004

        def compute_iae(gains):
            run = {"setpoint": 1 - load, "load": load}
            return min(
                np.nan_to_num(simulate(process, Controller(gains, dt), 100, **run).iae, nan=1e9),
                1e9,
            )

        def compute_iae_with_error_derivative(gains):
            # The table's PID differentiates the setpoint too: one sample of extra input.
            kick = {0: gains.kd / dt, dt: 0}
            return simulate(process, Controller(gains, dt), 100, load=kick).iae

        cost = compute_iae if load else compute_iae_with_error_derivative
        gains = fixed_search.search_gains(
            FrequencyResponse([process], dt, 0.0),
            1.59,
            cost,
            np.random.default_rng(0),
            surrogate_cost=cost,
            reference_gains=rules.simc(process, dt),
            time_scale=1.0,
            filter_time=0.0,
            structure=fixed_search.PidStructure(derivative, has_setpoint_weight=False),
        )
        return cost(gains)

    def measure_row(name):
        den, reference = BEST_KNOWN_IAE[name]
        process = LinearProcess.from_coefficients(1, den, 1)
        minimum_iaes = [
            find_minimum_iae(process, derivative, load)
            for derivative in (False, True)
            for load in (0, 1)
        ]
        return [name, *(f"{ratio:.3f}" for ratio in np.divide(minimum_iaes, reference))]

    header = ["IAE over the best known", "PI setpoint", "PI load", "PID setpoint", "PID load"]
    print_table(header, map(measure_row, BEST_KNOWN_IAE))


def measure_online():
    def generate_rows():
        for name, setpoints in (("first-order", (0.25, 0.55)), ("conical-tank", (0.2, 0.4))):
            result = qcontrol.tune(plant=name)
            process, step_duration = result.scenario.process, 60
            for gain in (1, 2, 0.5):
                costs, fallbacks = [], 0
                for seed in range(20):
                    rng = np.random.default_rng(seed)
                    times = step_duration * np.arange(40)
                    setpoint_values = rng.uniform(*setpoints, 40)
                    load_times, loads = (
                        times + rng.uniform(0, step_duration, 40),
                        rng.uniform(-0.05, 0.05, 40),
                    )
                    options = {
                        "setpoint": dict(zip(times, setpoint_values, strict=True)),
                        "load": dict(zip(load_times, loads, strict=True)),
                        "start": np.mean(setpoints),
                        "noise": result.scenario.noise,
                        "changes": [Change(times[20], gain=gain)],
                        "seed": seed,
                    }
                    online_controller = OnlineController(result.adaptive, process)
                    responses = [
                        simulate(process, controller, 40 * step_duration, **options)
                        for controller in (result.fixed, result.adaptive, online_controller)
                    ]
                    costs.append(
                        [
                            np.abs(response.setpoint - response.output)[
                                response.time >= times[20]
                            ].sum()
                            for response in responses
                        ]
                    )
                    fallbacks += bool(online_controller.fallback)
                ratios = np.array(costs)[:, 1:] / np.array(costs)[:, :1]
                yield [name, f"x{gain}", *gmean(ratios), ratios[:, 1].max(), fallbacks]

    header = ["Plant", "Gain from halfway", "Frozen table / fixed", "Online / fixed"]
    print_table([*header, "Online, worst seed", "Runs ending in fallback"], generate_rows())


def measure_logs():
    def measure_row(name):
        options, reference_rmse = LOGS[name]
        options = options | TUNE_OPTIONS.get(name, {})
        start = time.perf_counter()
        result = qcontrol.tune(SHARED / "data" / "process" / name, **options)
        seconds, gains, cost = time.perf_counter() - start, result.fixed.gains, result.cost
        return [
            *(name, result.fit.model.kind, f"{result.fit.first_order.rmse / reference_rmse:.3f}"),
            *(gains.kp, gains.ki, gains.kd, result.robustness.ms),
            *(cost["simc"] / cost["fixed"], cost["adaptive"] / cost["fixed"]),
            *(result.recommended, seconds),
        ]

    if has_public_data():
        header = ["Log", "Model", "First-order RMSE / reference", "kp", "ki", "kd", "Ms"]
        print_table(
            [*header, "SIMC / fixed", "Table / fixed", "Recommended", "Seconds"],
            map(measure_row, LOGS),
        )


if __name__ == "__main__":
    run_parts(
        __doc__,
        measure_minimum_iae,
        measure_logs,
        measure_nonlinear,
        measure_textbook,
        measure_online,
        measure_linear,
    )
