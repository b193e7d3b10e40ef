"""The accuracy and the speed of `fit` and of the table reader.

The simulated logs come from SciPy's own simulators, on a grid ten times finer than the log.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from common import LOGS, SHARED, has_public_data, print_table, run_parts
from scipy import integrate, signal

import qcontrol

PUBLIC = SHARED / "data" / "process"
OVERSAMPLING = 10
SEEDS = range(100, 108)
STRUCTURES = {  # numerator and denominator, for a dominant lag
    "first order": lambda lag, rng: ([1], [lag, 1]),
    "second order": lambda lag, rng: ([1], np.polymul([lag, 1], [lag * rng.uniform(0.2, 1), 1])),
    "fourth order": lambda lag, rng: ([1], np.poly([-3 / lag] * 4) * (lag / 3) ** 4),
    "underdamped": lambda lag, rng: ([1], [lag * lag / 4, lag * rng.uniform(0.08, 0.6), 1]),
    "inverse response": lambda lag, rng: (
        [-lag * rng.uniform(0.4, 2), 1],
        [lag * lag / 3, 4 * lag / 3, 1],
    ),
    "integrating": lambda lag, rng: ([1 / lag], [lag * rng.uniform(0.01, 0.5), 1, 0]),
}
EXPERIMENTS = [
    "step",
    "steps",
    "random",
    "moving start",
    "uneven",
    "gaps",
    "coloured",
    "drift",
    "closed",
]


def measure_cpu_time(function, *arguments, **options):
    start = time.process_time()
    return function(*arguments, **options), time.process_time() - start


def measure_public_logs():
    if not has_public_data():
        return
    tanks = "cascaded_tanks.csv"
    qcontrol.fit(PUBLIC / tanks, **LOGS[tanks][0])  # loads the kernels
    rows = []
    for name, (options, reference_rmse) in LOGS.items():
        result, seconds = measure_cpu_time(qcontrol.fit, PUBLIC / name, **options)
        first_order, model = result.first_order, result.model
        poor = "yes" if result.diagnose_model(first_order) else "no"
        rows.append(
            [
                name,
                first_order.rmse,
                f"{first_order.rmse / reference_rmse:.3f}",
                poor,
                model.kind,
                model.rmse,
                seconds,
            ]
        )
        if name == tanks:
            scores = result.score(PUBLIC / name, input="uVal", output="yVal", dt=4)
    print_table(
        ["Log", "First-order RMSE", "Over reference", "Poor", "Chosen", "Its RMSE", "CPU s"], rows
    )
    nonlinear_rmse, linear_rmse = scores.pop("nonlinear", np.nan), min(scores.values())
    header = ["Cascaded tanks, second run", "Best linear RMSE", "Nonlinear RMSE", "Ratio"]
    print_table(header, [["uVal, yVal", linear_rmse, nonlinear_rmse, nonlinear_rmse / linear_rmse]])


def generate_steps(rng, row_count, hold_length, low=-1.0):
    holds = rng.integers(max(2, hold_length // 2), 2 * hold_length + 2, row_count)
    return np.repeat(rng.uniform(low, 1, row_count), holds)[:row_count]


def build_linear_log(structure, experiment, seed):
    """Return a log in random units, and its true frequency response, response time and gain."""
    rng = np.random.default_rng(
        [seed, list(STRUCTURES).index(structure), EXPERIMENTS.index(experiment)]
    )
    row_count, lag = int(rng.integers(400, 2000)), float(rng.uniform(8, 30))
    delay = round(
        lag * rng.choice([0.0, 0.1, 0.3] + [1.0, 2.5] * (experiment != "closed")) * OVERSAMPLING
    )
    num, den = STRUCTURES[structure](lag, rng)
    discrete_num, discrete_den, _ = signal.cont2discrete((num, den), 1 / OVERSAMPLING)
    sections = signal.tf2sos(np.trim_zeros(discrete_num[0], "f"), discrete_den)

    def simulate_response(inputs):
        upsampled = np.concatenate([np.zeros(delay + 1), np.repeat(inputs, OVERSAMPLING)])
        return signal.sosfilt(sections, upsampled)[: len(inputs) * OVERSAMPLING : OVERSAMPLING]

    inputs = generate_steps(rng, row_count, int(lag * (0.5 if experiment == "random" else 3)))
    if experiment == "step":
        row_count = int(12 * lag + delay / OVERSAMPLING)
        inputs = np.ones(row_count)
    inputs[: rng.integers(1, 40)] = 0
    disturbance = signal.lfilter([0.3], [1, -0.95], rng.normal(size=row_count))
    if experiment == "closed":  # PI control of setpoint steps against a slow disturbance
        impulse, setpoints, inputs, integral = (
            simulate_response(np.eye(1, row_count)[0]),
            inputs,
            np.zeros(row_count),
            0.0,
        )
        noise = 0.1 * disturbance + rng.normal(0, 0.005, row_count)
        kp, integral_time = (0.1, 2 * lag) if structure == "underdamped" else (0.25, 2 * lag)
        for row in range(row_count):
            error = setpoints[row] - inputs[:row] @ impulse[row:0:-1] - noise[row]
            integral += error / integral_time * (structure != "integrating")
            inputs[row] = kp * (error + integral)
    true_output = simulate_response(inputs)
    if experiment != "closed":
        amplitude = rng.choice([0.002, 0.01, 0.03]) * np.ptp(true_output)
        noise = amplitude * (
            disturbance if experiment == "coloured" else rng.normal(size=row_count)
        )
        if experiment == "drift":
            noise += (
                np.cumsum(rng.normal(size=row_count)) * 0.05 * np.ptp(true_output) / row_count**0.5
            )
    is_logged = np.ones(row_count, bool)
    if experiment == "moving start":
        is_logged[: np.flatnonzero(np.diff(inputs))[1] + int(lag / 2)] = False
    elif experiment == "uneven":
        is_logged = (rng.random(row_count) < 0.5) | (np.diff(inputs, prepend=np.nan) != 0)
    elif experiment == "gaps":
        for start in rng.integers(60, row_count - 60, 2):
            is_logged[start : start + row_count // 12] = False
    dt, input_scale, output_scale = 10 ** rng.uniform([-3, -4, -6], [3, 4, 6])
    output_scale *= rng.choice([-1, 1])
    log = {
        "t": np.arange(row_count)[is_logged] * dt,
        "u": (inputs[is_logged] + 3) * input_scale,
        "y": ((true_output + noise)[is_logged] + 20) * output_scale,
    }

    def compute_frequency_response(frequency):
        s = 1j * frequency * dt
        plant = np.polyval(num, s) / np.polyval(den, s) * np.exp(-s * delay / OVERSAMPLING)
        return plant * output_scale / input_scale

    return (
        log,
        compute_frequency_response,
        (lag + delay / OVERSAMPLING) * dt,
        output_scale / input_scale,
    )


def evaluate_fit(structure, experiment, seed):
    """Return the fit, its maximum error near the crossover, the true gain and the CPU time."""
    log, true_response, response_time, gain = build_linear_log(structure, experiment, seed)
    result, seconds = measure_cpu_time(qcontrol.fit, log, time="t", input="u", output="y")
    process = result.model.process().linearized(float(np.mean(log["y"])))
    frequencies = np.array([0.3, 0.6, 1.2]) / response_time
    fitted = process.evaluate_transfer_function(1j * frequencies) * np.exp(
        -1j * frequencies * process.dead_time
    )
    return result, float(np.abs(fitted / true_response(frequencies) - 1).max()), gain, seconds


def measure_linear_logs(seeds=SEEDS):
    def generate_rows():
        for experiment in EXPERIMENTS:
            runs = [
                (structure, *evaluate_fit(structure, experiment, seed))
                for structure in STRUCTURES
                for seed in seeds
            ]
            errors = np.array([run[2] for run in runs])
            covered = [
                abs(result.model.parameters["gain"] - gain) <= result.model.uncertainty["gain"]
                for structure, result, _, gain, _ in runs
                if "gain" in result.model.parameters
                and structure not in ("integrating", "fourth order")
            ]
            yield [
                experiment,
                len(runs),
                f"{np.median(errors):.1%}",
                int((errors > 0.2).sum()),
                sum(error > 0.2 and not result.poor for _, result, error, _, _ in runs),
                f"{np.mean(covered):.0%}",
                sum(run[1].model.kind == "nonlinear" for run in runs),
                float(np.mean([run[4] for run in runs])),
            ]

    header = ["Test", "Logs", "Median error", "Over 20%", "Of those, not called poor"]
    print_table([*header, "Gain within its interval", "Nonlinear chosen", "CPU s"], generate_rows())


NONLINEAR = {  # the derivative for an input in [0, 1], the output function, the initial state
    "conical tank": (lambda x, u: (0.4 + 0.6 * u - np.sqrt(x)) / (40 * x * x), lambda x: x, 0.49),
    "equal-percentage valve": (lambda x, u: (20 ** (u - 1) - x) / 20, lambda x: x, 0.2),
    "S-shaped reading": (lambda x, u: (u - x) / 20, lambda x: np.tanh(4 * (x - 0.5)), 0.5),
    "saturating sensor": (lambda x, u: (u - x) / 20, lambda x: np.minimum(x, 0.65), 0.5),
    "radiating heater": (lambda x, u: (0.05 + u - x**4) / 60, lambda x: x, 0.8),
}


def build_nonlinear_log(name, seed):
    compute_rate, measure_output, start = NONLINEAR[name]
    rng = np.random.default_rng(seed)
    inputs, states = generate_steps(rng, 1500, 60, low=0.0), [start]
    for value in np.concatenate([inputs[:1].repeat(3), inputs])[:1499]:
        states.append(
            integrate.odeint(lambda x, _, u=value: compute_rate(x, u), states[-1], [0, 1])[1, 0]
        )
    true_output = measure_output(np.array(states))
    return {
        "t": np.arange(1500),
        "u": inputs,
        "y": true_output + rng.normal(0, 0.005 * np.ptp(true_output), 1500),
    }


def measure_nonlinear_logs(seeds=SEEDS):
    def generate_rows():
        for name in NONLINEAR:
            ratios, selected_count, poor_count, seconds = [], 0, 0, []
            for seed in seeds:
                result, elapsed = measure_cpu_time(qcontrol.fit, build_nonlinear_log(name, seed))
                scores = result.score(build_nonlinear_log(name, seed + 10_000))
                selected_rmse = scores[result.model.kind]
                selected_count += scores.pop("nonlinear", None) is not None
                ratios.append(selected_rmse / min(scores.values()))
                seconds.append(elapsed)
                poor_count += result.poor
            yield [
                name,
                f"{selected_count} of {len(seeds)}",
                np.median(ratios),
                max(ratios),
                poor_count,
                np.mean(seconds),
            ]

    header = ["Plant", "Nonlinear chosen", "Second-run RMSE over best linear, median", "Worst"]
    print_table([*header, "Called poor", "CPU s"], generate_rows())


def measure_subprocess(code, path):
    """Return the CPU seconds and peak MB of some code, imports included."""
    usage = "import resource as r; u = r.getrusage(r.RUSAGE_SELF); print(u[0] + u[1])"
    peak = "print(*(l.split()[1] for l in open('/proc/self/status') if 'VmHWM' in l))"
    command = [
        sys.executable,
        "-c",
        f"import sys; path = sys.argv[1]; {code}; {usage}; {peak}",
        path,
    ]
    seconds, kilobytes = subprocess.check_output(command, text=True).split()
    return float(seconds), round(int(kilobytes) / 1024)


def measure_large_files():
    if sys.platform != "linux":
        print("Skipped the scale runs: they read peak memory as Linux reports it.")
        return
    rng = np.random.default_rng(0)
    inputs = generate_steps(rng, 1_000_000, 50)
    outputs = signal.lfilter([0] * 8 + [0.1], [1, -0.95], inputs) + rng.normal(0, 0.05, len(inputs))
    log = pd.DataFrame({"time": np.arange(len(inputs)), "u": inputs, "y": outputs}).round(4)
    line_count = 5_000_000
    minutes = pd.date_range("2022-01-01", periods=1_000_000, freq="min").strftime("%d/%m/%Y %H:%M")
    history = {
        "invoice": np.arange(line_count) // 5,
        "date": pd.Categorical.from_codes(np.arange(line_count) // 5, minutes),
        "item": pd.Categorical.from_codes(
            rng.integers(0, 5000, line_count), [f"{n:06}" for n in range(5000)]
        ),
        "quantity": rng.poisson(3, line_count),
    }
    fit_code = "import qcontrol; qcontrol.fit(path)"
    read_code = (
        "from qcontrol.readers.tables.table import read_table; t = read_table(path); "
        "t.get_column('date').parse_dates(); t.get_column('item').factorize(); "
        "t.get_column('quantity').parse_numbers()"
    )
    pandas_code = "import pandas; t = pandas.read_csv(path)"
    pandas_date_code = f"{pandas_code}; pandas.to_datetime(t.date, dayfirst=True)"
    timestamped = log.assign(time=pd.to_datetime(log.time, unit="s", origin="2024-01-01"))
    jobs = [
        ("Fit a 100,000-row log", log[:100_000], fit_code, pandas_code),
        ("Fit a 1,000,000-row log", log, fit_code, pandas_code),
        (
            "The same with date stamps",
            timestamped,
            fit_code,
            f"{pandas_code}; pandas.to_datetime(t.time)",
        ),
        ("Read a 5,000,000-line history", pd.DataFrame(history), read_code, pandas_date_code),
    ]

    def generate_rows():
        with tempfile.TemporaryDirectory() as directory:
            path = str(Path(directory) / "table.csv")
            for name, frame, code, baseline_code in jobs:
                frame.to_csv(path, index=False)
                yield [
                    name,
                    *measure_subprocess(code, path),
                    *measure_subprocess(baseline_code, path),
                ]

    print_table(
        ["Job", "CPU s", "Peak MB", "pandas reading alone, CPU s", "Peak MB"], generate_rows()
    )


if __name__ == "__main__":
    run_parts(
        __doc__,
        measure_public_logs,
        measure_linear_logs,
        measure_nonlinear_logs,
        measure_large_files,
    )
