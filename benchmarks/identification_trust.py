"""Whether a fit that is not poor gives a controller that works on the true process.

Each simulated log is fitted. Unless the fit is poor, the fixed PID is derived as `tune` derives it,
and the Nyquist criterion decides its stability on the linear part of the true process.
"""

import argparse
import time
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
from common import print_table
from scipy import signal

import qcontrol
from plants.errors import InputError
from plants.processes.linear import LinearProcess
from qcontrol.pid import rules
from qcontrol.pid.stability import robustness
from qcontrol.pid.tuning import fixed_search, scenario_design, sources
from qcontrol.pid.tuning.options import TuneOptions

OVERSAMPLING = 4  # the dead time is a multiple of a quarter of a simulation step
LIMITS = (0.0, 100.0)
PROCESS_KINDS = {  # kind: probability
    "first order": 0.3,
    "second order": 0.3,
    "fourth order": 0.1,
    "underdamped": 0.08,
    "inverse response": 0.07,
    "integrating": 0.15,
}


@dataclass
class Experiment:
    """A random process with unit gain, in simulation steps, and the settings of its log."""

    rng: np.random.Generator
    numerator: list[float]
    denominator: list[float]
    dead_time: float
    response_time: float
    step_count: int
    decimation: int  # simulation steps for each logged row
    noise_fraction: float

    @classmethod
    def from_rng(cls, rng, decimation):
        kind = rng.choice(list(PROCESS_KINDS), p=list(PROCESS_KINDS.values()))
        lag = decimation * np.exp(rng.uniform(np.log(4), np.log(50)))
        ratio = rng.uniform(0.1, 0.9)
        numerator, denominator = {
            "first order": ([1], [lag, 1]),
            "second order": ([1], np.polymul([lag / (1 + ratio), 1], [lag * ratio / 2, 1])),
            "fourth order": ([1], np.poly([-4 / lag] * 4) * (lag / 4) ** 4),
            "underdamped": ([1], [lag**2 / 4, lag * (0.15 + 0.6 * ratio), 1]),
            "inverse response": ([-lag * ratio, 1], [lag**2 / 5, lag, 1]),
            "integrating": ([0.25 / lag], [lag * ratio / 2, 1, 0]),
        }[kind]
        delay_ratio = rng.choice([0, 0.05, 0.1, 0.2, 0.4, 1.0]) * rng.uniform(0.7, 1.4)
        dead_time = round(OVERSAMPLING * lag * delay_ratio) / OVERSAMPLING
        response_time = lag + dead_time
        step_count = int(np.clip(response_time * rng.uniform(12, 45) / decimation, 120, 2000))
        noise_fraction = np.exp(rng.uniform(np.log(0.001), np.log(0.05)))
        return cls(
            rng,
            *(list(numerator), list(denominator), dead_time, response_time),
            *(step_count * decimation, decimation, noise_fraction),
        )

    @property
    def is_integrating(self):
        return self.denominator[-1] == 0

    def simulate_response(self, inputs):
        """Return the response to a deviation from the equilibrium input of 50."""
        times = np.arange(len(inputs) * OVERSAMPLING) / OVERSAMPLING
        step = signal.step((self.numerator, self.denominator), T=times)[1]
        delayed = np.concatenate([np.zeros(round(self.dead_time * OVERSAMPLING)), step])
        pulse = np.diff(delayed[: len(times) : OVERSAMPLING], prepend=0)
        return signal.fftconvolve(inputs - 50, pulse)[: len(inputs)]

    def generate_steps(self, hold_time, amplitude):
        """Return random steps from 0, each of at least a fifth of `amplitude`."""
        rng, steps = self.rng, np.zeros(self.step_count)
        index, level = int(rng.integers(3, 30)), 0.0
        while (start := index * self.decimation) < self.step_count:
            level = (level + amplitude * (1 + rng.uniform(0.2, 1.8))) % (2 * amplitude) - amplitude
            steps[start:] = level
            index += max(1, round(hold_time * rng.uniform(0.6, 1.6) / self.decimation))
        return steps

    def generate_load(self, amplitude):
        """Return an input disturbance: autoregressive noise, steps or a sinusoid."""
        rng, count = self.rng, self.step_count
        match rng.integers(3):
            case 0:
                pole = np.exp(-1 / (self.response_time * rng.uniform(0.3, 5)))
                load = signal.lfilter([1], [1, -pole], rng.normal(size=count))
            case 1:
                load = np.cumsum(rng.normal(size=count) * (rng.permutation(count) < 3))
            case _:
                load = np.sin(np.arange(count) / count * rng.uniform(3, 40))
        return amplitude * load / load.std()

    def add_noise(self, outputs):
        noise = self.rng.normal(size=len(outputs))
        return outputs + self.noise_fraction * np.ptp(outputs) * noise

    def simulate_loop(self, compute_command, load, noise, move_actuator=float):
        """Return the commands and measurements under `compute_command(step, measurement)`."""
        count = self.step_count
        pulse = self.simulate_response(50 + np.eye(1, count)[0])[::-1].copy()
        commands, applied = np.zeros(count), np.zeros(count)
        measured = noise * self.rng.normal(size=count)
        for step in range(count):
            measured[step] += applied[:step] @ pulse[count - 1 - step : count - 1]
            commands[step] = compute_command(step, measured[step])
            applied[step] = move_actuator(commands[step]) - 50 + load[step]
        return commands, measured

    def build_pid(self, setpoints, limits=LIMITS):
        """Return a detuned or aggressive P, PI or PID controller, based on the SIMC rule."""
        rng = self.rng
        process = LinearProcess.from_coefficients(self.numerator, self.denominator, self.dead_time)
        gains = rules.simc(process, 1.0)
        kp = min(gains.kp, 8) * rng.uniform(0.2, 1.2)
        ki = kp * gains.ki / gains.kp * rng.choice([0, 0.3, 1, 1.5], p=[0.1, 0.3, 0.4, 0.2])
        kd = kp * 0.08 * self.response_time * (rng.random() < 0.3)
        filter_time = max(0.02 * self.response_time, 0.5)
        while robustness(process, type(gains)(kp, ki, kd, 1, filter_time), 1.0).ms > 4:
            kp, ki, kd = 0.8 * kp, 0.6 * ki, 0.8 * kd
        weight = rng.choice([1, 0.5, 0], p=[0.7, 0.15, 0.15]) if ki else 1
        has_anti_windup = rng.random() < 0.8
        integral, filtered = 50.0, 0.0

        def compute_command(step, measurement):
            nonlocal integral, filtered
            rate = (measurement - filtered) / (filter_time + 1)
            filtered += rate
            command = integral + kp * (weight * setpoints[step] - measurement) - kd * rate
            clipped = min(max(command, limits[0]), limits[1])
            if clipped == command or not has_anti_windup:
                integral += ki * (setpoints[step] - measurement)
            return clipped

        return compute_command

    def build_sticky_valve(self):
        """Return He's two-parameter stiction model, which includes backlash and stick-slip."""
        static = self.rng.uniform(0.5, 4)
        kinetic, position = static * self.rng.choice([0, 0.5, 1]), 50.0

        def move_valve(command):
            nonlocal position
            if abs(command - position) > static:
                position = command - np.sign(command - position) * kinetic
            return position

        return move_valve


def simulate_single_step(experiment):
    rng = experiment.rng
    start = int(rng.integers(3, 40))
    count = start + max(40, int(experiment.response_time * rng.uniform(4, 10)))
    inputs = 50 + rng.choice([-1, 1]) * rng.uniform(5, 30) * (np.arange(count) >= start)
    return {"OP": inputs, "PV": experiment.add_noise(experiment.simulate_response(inputs))}


def simulate_steps(experiment, hold=3.0, load=0.0, move_actuator=float):
    inputs = 50 + experiment.generate_steps(hold * experiment.response_time, 15)
    applied = np.array([move_actuator(value) for value in inputs]) + load
    return {"OP": inputs, "PV": experiment.add_noise(experiment.simulate_response(applied))}


def simulate_fast_input(experiment):
    """Apply a random signal that may change in every row, a PRBS, a square wave or a chirp."""
    rng, count = experiment.rng, experiment.step_count
    steps = experiment.generate_steps(rng.choice([0, 0.2, 0.5]) * experiment.response_time, 20)
    chirp = signal.chirp(np.arange(count), 0, count, 1 / experiment.response_time, phi=90)
    half_period = max(2, int(experiment.response_time * rng.uniform(0.4, 3)))
    square = (-1.0) ** (np.arange(count) // half_period) * (np.arange(count) >= half_period)
    inputs = 50 + [steps, 15 * np.sign(steps), 15 * square, 15 * chirp][rng.integers(4)]
    return {"OP": inputs, "PV": experiment.add_noise(experiment.simulate_response(inputs))}


def simulate_same_row(experiment):
    """Log each reading after its row's input has acted for one sample."""
    experiment.dead_time = 0.0
    log = (simulate_fast_input if experiment.rng.random() < 0.6 else simulate_steps)(experiment)
    return {"OP": log["OP"][:-1], "PV": log["PV"][1:]}


def simulate_moving_start(experiment):
    """Start logging during the response to a large step, which smaller steps follow."""
    rng = experiment.rng
    steps = experiment.generate_steps(3 * experiment.response_time, rng.choice([1, 5, 15]))
    inputs = 50 + steps + rng.choice([-25, 25]) * (not experiment.is_integrating)
    outputs = experiment.add_noise(experiment.simulate_response(inputs))
    start = int(rng.choice([0, 0.5, 1]) * experiment.response_time)
    return {"OP": inputs[start:], "PV": outputs[start:]}


def simulate_disturbed_steps(experiment):
    amplitude = experiment.rng.choice([0.3, 1, 3, 8])
    hold = experiment.rng.choice([1, 3, 10])
    return simulate_steps(experiment, hold, experiment.generate_load(amplitude))


def simulate_saturation(experiment):
    """Clip the actuator or the sensor, which the log does not show."""
    rng = experiment.rng
    if rng.random() < 0.5:
        limit = rng.uniform(54, 63)
        return simulate_steps(experiment, move_actuator=lambda value: min(value, limit))
    log = simulate_steps(experiment)
    return log | {"PV": np.minimum(log["PV"], np.quantile(log["PV"], rng.uniform(0.7, 0.95)))}


def simulate_sticky_steps(experiment):
    return simulate_steps(experiment, move_actuator=experiment.build_sticky_valve())


def simulate_relay(experiment):
    rng = experiment.rng
    amplitude = rng.uniform(10, 50)
    hysteresis, bias = amplitude * rng.uniform(0.02, 0.3), amplitude * rng.uniform(-0.4, 0.4)
    setpoint, command = rng.choice([0, 0.5]) * amplitude * rng.uniform(-0.5, 0.5), 50 + amplitude

    def compute_command(_, measurement):
        nonlocal command
        if abs(measurement - setpoint) > hysteresis:
            command = 50 + amplitude * np.sign(setpoint - measurement)
        return command

    load = bias + experiment.generate_load(amplitude * rng.choice([0, 0.03, 0.15]))
    noise = 4 * hysteresis * experiment.noise_fraction
    inputs, outputs = experiment.simulate_loop(compute_command, load, noise)
    start = rng.choice([0, experiment.step_count // 4])
    return {"OP": inputs[start:], "PV": outputs[start:]}


def simulate_pid(experiment, setpoints, load, has_setpoint, limits=LIMITS, move_actuator=float):
    compute_command = experiment.build_pid(setpoints, limits)
    noise = 10 * experiment.noise_fraction
    inputs, outputs = experiment.simulate_loop(
        compute_command, experiment.generate_load(load), noise, move_actuator
    )
    return {"OP": inputs, "PV": outputs} | ({"SP": setpoints} if has_setpoint else {})


def simulate_setpoint_steps(experiment, has_setpoint=True, amplitude=8, **options):
    hold_time = experiment.rng.choice([3, 6, 15]) * experiment.response_time
    setpoints = experiment.generate_steps(hold_time, amplitude)
    load = experiment.rng.choice([0, 0.2, 1, 3])
    return simulate_pid(experiment, setpoints, load, has_setpoint, **options)


def simulate_unlogged_setpoint(experiment):
    return simulate_setpoint_steps(experiment, has_setpoint=False)


def simulate_saturated_loop(experiment):
    has_setpoint = experiment.rng.random() < 0.5
    return simulate_setpoint_steps(experiment, has_setpoint, amplitude=14, limits=(33, 67))


def simulate_sticky_loop(experiment):
    has_setpoint = experiment.rng.random() < 0.5
    valve = experiment.build_sticky_valve()
    return simulate_setpoint_steps(experiment, has_setpoint, move_actuator=valve)


def simulate_regulation(experiment):
    rng = experiment.rng
    setpoints = np.zeros(experiment.step_count)
    return simulate_pid(experiment, setpoints, rng.choice([0.5, 3, 8]), rng.random() < 0.5)


def simulate_startup(experiment):
    """Start far from a constant setpoint, with the command or only the actuator saturating."""
    rng = experiment.rng
    experiment.step_count = max(experiment.step_count // 2, 60 * experiment.decimation)
    setpoints = np.full(experiment.step_count, rng.choice([-1, 1]) * rng.uniform(8, 18))
    options = [
        {"limits": (30, 70)},
        {"limits": (-np.inf, np.inf), "move_actuator": lambda value: min(max(value, 30), 70)},
    ][rng.integers(2)]
    return simulate_pid(experiment, setpoints, rng.choice([0, 0.3]), rng.random() < 0.5, **options)


CLEAN_FAMILIES = {
    "Open loop: one step": simulate_single_step,
    "Open loop: steps": simulate_steps,
    "Open loop: PRBS, square wave or chirp": simulate_fast_input,
    "Open loop: same-row response": simulate_same_row,
}
FAMILIES = CLEAN_FAMILIES | {
    "Open loop: moving start": simulate_moving_start,
    "Open loop: disturbance": simulate_disturbed_steps,
    "Open loop: saturation": simulate_saturation,
    "Open loop: stiction": simulate_sticky_steps,
    "Relay": simulate_relay,
    "Closed loop: setpoint logged": simulate_setpoint_steps,
    "Closed loop: setpoint not logged": simulate_unlogged_setpoint,
    "Closed loop: saturation": simulate_saturated_loop,
    "Closed loop: stiction": simulate_sticky_loop,
    "Closed loop: constant setpoint": simulate_regulation,
    "Closed loop: start-up": simulate_startup,
}


def build_case(seed, index):
    """Return the family, the log in random units, and the true process in those units."""
    rng = np.random.default_rng([seed, index])
    family = list(FAMILIES)[index % len(FAMILIES)]
    is_decimated = family.startswith("Closed") and rng.random() < 0.25
    experiment = Experiment.from_rng(rng, 3 if is_decimated else 1)
    signals = FAMILIES[family](experiment)
    step_time, gain = 10 ** rng.uniform(-1, 2), rng.choice([-1, 1]) * 10 ** rng.uniform(-1.5, 1)
    resolution = abs(gain) * np.ptp(signals["PV"]) * rng.choice([1e-5, 1e-3, 1e-2])
    columns = {"Time (s)": np.arange(len(signals["OP"])) * step_time}
    for name, values in signals.items():
        scaled = np.round(gain * values / resolution) * resolution + 100 * abs(gain)
        columns[name] = values.round(3) if name == "OP" else scaled
    numerator, denominator = (
        np.array(coefficients) * step_time ** np.arange(len(coefficients))[::-1]
        for coefficients in (experiment.numerator, experiment.denominator)
    )
    process = LinearProcess.from_coefficients(
        gain * numerator, denominator, experiment.dead_time * step_time
    )
    log = {name: values[:: experiment.decimation] for name, values in columns.items()}
    return family, log, process, np.sign(gain)


def derive_controller(result):
    """Return the gains and the sample period of the fixed PID that `tune` finds."""
    options = TuneOptions(result, limits=LIMITS)
    source = sources.load_source(options)
    scenario = scenario_design.design_scenario(source.models, source.conditions)
    rng = np.random.default_rng(options.seed).spawn(1)[0]
    gains = fixed_search.optimize_fixed_pid(scenario, options.ms, rng, fixed_search.PidStructure())
    return gains, scenario.dt


def classify_fit(result, process, sign):
    if result.poor:
        return "poor"
    try:
        gains, dt = derive_controller(result)
    except InputError:
        return "no controller"
    if (gains.kp + gains.ki) * sign < 0:
        return "wrong sign"
    return "stable" if robustness(process, gains, dt).stable else "unstable"


def run_benchmark(count, seed):
    outcomes, start = defaultdict(Counter), time.process_time()
    for index in range(count):
        family, log, process, sign = build_case(seed, index)
        try:
            outcome = classify_fit(qcontrol.fit(log), process, sign)
        except InputError:
            outcome = "poor"  # the reader rejects the log
        outcomes[family][outcome] += 1
        if outcome not in ("poor", "stable"):
            print(f"Log {index} ({family}): {outcome}", flush=True)
    clean = sum((outcomes[family] for family in CLEAN_FAMILIES), Counter())
    totals = {"All clean open-loop logs": clean, "All": sum(outcomes.values(), Counter())}
    names = ["stable", "unstable", "wrong sign", "no controller"]
    rows = [
        [family, counts.total(), f"{counts['poor'] / max(counts.total(), 1):.1%}"]
        + [counts[name] for name in names]
        for family, counts in (outcomes | totals).items()
    ]
    print_table(["Family", "Logs", "Poor", *map(str.capitalize, names)], rows)
    print(f"\nSeed {seed}, {time.process_time() - start:.0f} CPU s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1005, help="the number of logs")
    parser.add_argument("--seed", type=int, default=0)
    run_benchmark(**vars(parser.parse_args()))
