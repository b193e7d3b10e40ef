"""Speed of the PID parts, beside their peers.

The part `release` compares with the checkout in QCONTROL_RELEASED, which needs its own .venv.
"""

import ctypes
import math
import os
import resource
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import control
import numpy as np
import simple_pid
from common import print_table, run_parts

import plants
import qcontrol
from plants.processes.base import GAIN, HEADER_SIZE, INTEGER_DELAY
from qcontrol.pid import Controller, Gains, law, simulate
from qcontrol.pid.gain_table import NO_TABLE
from qcontrol.pid.simulation import closed_loop

DT, DELAY = 0.1, 10
GAINS = Gains(4, 0.9, 1.5)
LIMITS = (0, 1.5)
TIMED_TUNE_CODE = """
import sys, time, qcontrol
qcontrol.tune(plant=sys.argv[1], effort=0.001, progress=False)
wall, cpu = time.perf_counter(), time.process_time()
qcontrol.tune(plant=sys.argv[1], progress=False)
print(time.perf_counter() - wall, time.process_time() - cpu)
"""


def measure_rate(run, count):
    run(count)
    return count / min(timeit.repeat(lambda: run(count), number=1, repeat=5 + 200_000 // count))


def run_simple_pid_loop(samples):
    pid = simple_pid.PID(GAINS.kp, GAINS.ki, GAINS.kd, 0.5, None, LIMITS)
    decay, inputs, outputs = float(np.exp(-DT / 10)), [0.0] * DELAY, [0.0]
    for sample_index in range(samples):
        inputs.append(pid(outputs[-1], DT))
        outputs.append(decay * outputs[-1] + (1 - decay) * inputs[sample_index])


def run_python_control_loop(samples):
    z = control.tf([1, 0], [1], DT)
    pid = GAINS.kp + GAINS.ki * DT / (z - 1) + GAINS.kd * (z - 1) / (DT * z)
    plant = control.c2d(control.tf(1, [10, 1]), DT) / z**DELAY
    control.forced_response(control.feedback(pid * plant), inputs=np.ones(samples))


def measure_simulation():
    result = qcontrol.tune(plant="first-order", effort=0.1)
    process = plants.named_process("first-order")
    fixed, steps = Controller(GAINS, DT, LIMITS), {30 * n: (0.3, 0.6)[n % 2] for n in range(667)}

    def measure_simulate_rate(controller, samples, setpoint=0.5, get_model=lambda: process):
        return measure_rate(
            lambda _: simulate(get_model(), controller, samples * DT, setpoint=setpoint), samples
        )

    rates = {
        "simple-pid in a Python loop": measure_rate(run_simple_pid_loop, 200_000),
        "python-control, forced_response": measure_rate(run_python_control_loop, 50_000),
        "simulate, fixed, 200,000 samples": measure_simulate_rate(fixed, 200_000),
        "simulate, with the table": measure_simulate_rate(result.adaptive, 200_000),
        "the same, with a step every 300 samples": measure_simulate_rate(
            result.adaptive, 200_000, steps
        ),
        "simulate, fixed, 2,000 samples": measure_simulate_rate(fixed, 2_000),
        "the same, on a new process each call": measure_simulate_rate(
            fixed, 2_000, get_model=lambda: plants.named_process("first-order")
        ),
        "simulate, a setpoint that is a function": measure_simulate_rate(fixed, 200_000, math.sin),
    }
    peer_rate = rates["simple-pid in a Python loop"]
    print_table(
        ["Closed loop", "Samples a second", "Times simple-pid"],
        ([name, rate, rate / peer_rate] for name, rate in rates.items()),
    )

    def measure_microseconds(update):
        return 1e6 / measure_rate(lambda count: [update(0.5, 0.4) for _ in range(count)], 100_000)

    pid = simple_pid.PID(GAINS.kp, GAINS.ki, GAINS.kd, 0.5, None, LIMITS)
    updates = {"simple-pid": pid, "fixed": result.fixed.update, "table": result.adaptive.update}
    print_table(
        ["One update", "Microseconds"],
        ([name, measure_microseconds(update)] for name, update in updates.items()),
    )


def build_c_loop(directory, scenario, episodes, gains, table):
    """Return a function that runs `episodes` in C and returns their costs."""
    source, library = Path(__file__).with_name("closed_loop.c"), Path(directory) / "closed_loop.so"
    if not library.exists():
        flags = ["-O3", "-march=native", "-fopenmp-simd", "-fno-trapping-math", "-shared", "-fPIC"]
        subprocess.run(["gcc", *flags, source, "-o", library], check=True)
    run_episodes = ctypes.CDLL(str(library)).run_episodes
    indices = [*range(law.UPPER_LIMIT + 1), law.STEADY_ERROR_BAND, law.STEADY_RATE_BAND]
    indices += [law.OUTPUT_CHANGE_DECAY, closed_loop.NOISE, closed_loop.MOVEMENT_WEIGHT]
    settings = scenario.pack_parameters(gains, table)[indices]
    # After its header, a first-order vector has a, both b, c, d, the rest output and the state.
    process_indices = [GAIN, INTEGER_DELAY, *(HEADER_SIZE + np.array([0, 1, 2, 3, 6]))]
    columns = [law.SETPOINT, closed_loop.TARGET, closed_loop.LOAD, -1]
    columns += [closed_loop.PROCESS + index for index in process_indices]
    rows = np.ascontiguousarray(episodes.initial_states[:, columns])
    inner_edges = np.concatenate([edges[1:-1] for edges in table.grid.edges])
    costs = np.empty(len(rows))

    def run_c_loop():
        run_episodes(
            *(settings.ctypes, rows.ctypes, episodes.noise.ctypes),
            *map(ctypes.c_int64, episodes.noise.shape),
            *(np.array(table.grid.shape).ctypes, inner_edges.ctypes),
            None if table is NO_TABLE else table.scales.ctypes,
            costs.ctypes,
        )
        return costs

    return run_c_loop


def measure_cpu_seconds(*functions):
    """Return each function's best CPU time, from runs that alternate between them."""
    rounds = [
        [timeit.timeit(function, timer=time.process_time, number=1) for function in functions]
        for _ in range(15)
    ]
    return np.min(rounds, axis=0)


def measure_batches():
    result = qcontrol.tune(plant="first-order", effort=0.1, progress=False)
    scenario, gains = result.scenario, result.fixed.gains
    episodes = scenario.sample_episodes(np.random.default_rng(0), 1024)

    def measure_row(name, table):
        run_c_loop = build_c_loop(directory, scenario, episodes, gains, table)

        def run_lanes():
            return scenario.score_episodes(episodes, gains, table).cost

        np.testing.assert_allclose(run_c_loop(), run_lanes(), rtol=1e-6)
        seconds = measure_cpu_seconds(run_lanes, run_c_loop, lambda: run_simple_pid_loop(20_000))
        rate, c_rate, peer_rate = [episodes.noise.size, episodes.noise.size, 20_000] / seconds
        return [name, rate, rate / peer_rate, c_rate / peer_rate, rate / c_rate]

    with tempfile.TemporaryDirectory() as directory:
        print_table(
            [
                "1,024 episodes",
                "Samples a second",
                "Times simple-pid",
                "C, times simple-pid",
                "Times C",
            ],
            [measure_row("fixed", NO_TABLE), measure_row("with a table", result.adaptive.table)],
        )


def run_python(python, directory, *arguments):
    """Return the wall and CPU seconds of a process and its children, and its standard output."""
    environment = os.environ | {
        "NUMBA_CACHE_DIR": f"{directory}/cache",
        "OPENBLAS_NUM_THREADS": "1",
    }
    if python != sys.executable:
        environment.pop("PYTHONPATH", None)

    def read_clocks():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return np.array([time.perf_counter(), usage.ru_utime + usage.ru_stime])

    start_times, working_directory = read_clocks(), tempfile.mkdtemp(dir=directory)
    process = subprocess.run(
        [python, *arguments],
        cwd=working_directory,
        env=environment,
        capture_output=True,
        check=True,
    )
    return read_clocks() - start_times, process.stdout


def measure_release():
    if "QCONTROL_RELEASED" not in os.environ:
        print("\nSkipped: set QCONTROL_RELEASED to a checkout of the release, with its .venv.")
        return
    pythons = Path(os.environ["QCONTROL_RELEASED"]).resolve() / ".venv/bin/python", sys.executable

    def measure_row(name, *arguments):
        seconds = []
        for python, directory in zip(pythons, directories, strict=True):
            totals, output = run_python(python, directory, *arguments)
            seconds.append(np.array(output.split(), float) if arguments[0] == "-c" else totals)
        return [name, seconds[0][0], seconds[1][0], *(seconds[0] / seconds[1])]

    def measure_command(command, note=""):
        return measure_row(f"`{command}`{note}", "-m", "qcontrol", *command.split())

    def measure_rows():
        yield measure_command("tune --plant first-order", ", first use")
        for name in ("first-order", "conical-tank"):
            yield measure_row(f'`tune(plant="{name}")`', "-c", TIMED_TUNE_CODE, name)
            yield measure_command(f"tune --plant {name}")
            yield measure_command(f"study granularity --plant {name}")

    with tempfile.TemporaryDirectory() as released, tempfile.TemporaryDirectory() as current:
        directories = released, current
        header = ["Work", "Release, s", "Now, s", "Times as fast", "The same, by CPU time"]
        print_table(header, measure_rows())


if __name__ == "__main__":
    run_parts(__doc__, measure_simulation, measure_batches, measure_release)
