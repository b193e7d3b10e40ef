"""Record the exact numeric results of every entry point, or compare them with a recording.

    python tests/record_results.py record FILE [SECTION...]
    python tests/record_results.py compare FILE [SECTION...]

Record before a refactoring and compare after it, on the same machine and library versions. Only the
documented API and the command are used, so one script runs on both commits. Prose, timings and file
checksums are excluded. `record` keeps the other sections of an existing FILE. `compare` prints each
differing key and exits with status 1. The export section requires a C compiler named cc.
"""

import argparse
import contextlib
import csv
import ctypes
import dataclasses
import hashlib
import io
import json
import math
import os
import runpy
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from unittest import mock

# The BLAS thread count changes the last digits of tuned gains, and idle BLAS threads busy-wait.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import gymnasium
import numpy as np
import pandas as pd

import plants
import qcontrol
from qcontrol import pid

DATA_DIRECTORY = Path(__file__).resolve().parents[1] / "examples" / "data"
FIXTURE_DIRECTORY = Path(__file__).resolve().parent / "fixtures" / "format_1"
HEATER_LOG = DATA_DIRECTORY / "simulated_heater.csv"
SALES_HISTORY = DATA_DIRECTORY / "simulated_sales.csv"
# Process name: (dt, output limits, initial measurement, setpoint).
PROCESS_CASES = {
    "first-order": (0.1, (0, 1.5), 0.2, 0.5),
    "conical-tank": (0.2, (0, 1), 0.2, 0.5),
    "spherical-tank": (0.2, (0, 1), 0.2, 1.0),
    "cstr": (0.01, (270, 330), 320, 330),
    "ph": (2, (0, 30), 6, 8),
    "heater": (1, (0, 100), 30, 45),
}
MAX_INLINE_LENGTH = 12
TEXT_MARKER = "<text>"
# String values are prose, except under these keys, where they are identifiers or encoded arrays.
IDENTIFIER_KEYS = {"data", "item", "kind", "policy", "recommended", "type"}
# These values are recorded as TEXT_MARKER whatever their type or length.
PROSE_KEYS = {"note", "notes", "remarks"}


def is_number(value):
    return value is None or isinstance(value, int | float)


def encode_array(array):
    """Return a short array by value, and a long one as its shape, sum and SHA-256."""
    array = np.asarray(array, dtype="<f8") + 0.0  # Adding zero normalizes -0.0.
    if array.size <= MAX_INLINE_LENGTH:
        return repr(array.tolist())
    digest = hashlib.sha256(np.where(np.isnan(array), np.nan, array).tobytes()).hexdigest()
    return f"shape={array.shape} sum={float(array[np.isfinite(array)].sum())!r} sha256={digest}"


def flatten_value(path, value, key=""):
    """Yield (path, text) for each leaf of `value`. `key` is the nearest enclosing mapping key."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, pd.DataFrame):
        value = {column: value[column].tolist() for column in value}
    if dataclasses.is_dataclass(value):
        value = dataclasses.asdict(value)
    if key == "terms" and isinstance(value, dict) and any(" " in name for name in value):
        value = dict(enumerate(value.values()))  # These keys describe restocking terms in prose.
    if key in PROSE_KEYS:
        yield path, TEXT_MARKER
    elif isinstance(value, dict):
        for name, child in value.items():
            if not str(name).endswith("seconds"):
                yield from flatten_value(f"{path}/{name}", child, name)
    elif isinstance(value, np.ndarray):
        yield path, encode_array(value)
    elif isinstance(value, list | tuple):
        if all(map(is_number, value)):
            yield path, encode_array(value)
        elif key not in IDENTIFIER_KEYS and all(isinstance(child, str) for child in value):
            yield path, TEXT_MARKER
        elif all(isinstance(row, list) and all(map(is_number, row)) for row in value):
            yield path, encode_array([cell for row in value for cell in [len(row), *row]])
        else:
            for index, child in enumerate(value):
                yield from flatten_value(f"{path}/{index}", child, key)
    elif isinstance(value, str):
        yield path, value if key in IDENTIFIER_KEYS else TEXT_MARKER
    elif is_number(value):
        yield path, repr(value)
    else:
        raise TypeError(f"{path} has unsupported type {type(value).__name__}.")


def parse_cell(text):
    try:
        return float(text) if text else None
    except ValueError:
        return text


def read_output_file(path):
    if path.suffix == ".json":
        return json.loads(path.read_bytes())
    if path.suffix == ".csv":
        header, *rows = csv.reader(io.StringIO(path.read_text(encoding="utf-8-sig")))
        return {name: [parse_cell(row[index]) for row in rows] for index, name in enumerate(header)}
    return TEXT_MARKER


def read_output_directory(directory):
    paths = sorted(path for path in Path(directory).rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): read_output_file(path) for path in paths}


def run_command(output_directory, options, *paths):
    """Run `python -m qcontrol OPTIONS PATHS` in this process; return its JSON output and files."""
    arguments = ["qcontrol", *options.split(), *map(str, paths), "--json", "--out"]
    stdout, stderr = io.TextIOWrapper(io.BytesIO(), encoding="utf-8"), io.StringIO()
    with (
        mock.patch.object(sys, "argv", [*arguments, output_directory]),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        try:
            runpy.run_module("qcontrol", run_name="__main__")
        except SystemExit as error:
            if error.code:
                message = f"{options!r} exited with status {error.code}: {stderr.getvalue()}"
                raise RuntimeError(message) from None
    stdout.seek(0)
    return {"stdout": json.load(stdout), "files": read_output_directory(output_directory)}


def run_commands(options_by_name, prefix, *paths):
    for name, options in options_by_name.items():
        yield name, run_command(name, f"{prefix} {options}", *paths)


def step_tank(parameters, state, action, disturbance):
    level = state[0]
    state[0] = max(level + 0.1 * action - parameters[0] * level + disturbance[0], 0.0)
    return -abs(state[0] - 1.0), False


def is_action_allowed(parameters, state, action):
    return action < 2 or state[0] < 1.2


def create_tank():
    return plants.Plant(
        step_tank,
        start=[0.0],
        observed=[plants.Axis("level", 0, 2)],
        actions=["shut", "half", "open"],
        parameters=[0.1],
        disturbance=lambda rng, count: rng.normal(0, 0.02, count),
        allowed=is_action_allowed,
        max_steps=100,
        terminates=False,
    )


def create_inventory(**terms):
    terms = plants.InventoryParameters(lead_time=1, holding=1, shortage=4, **terms)
    return plants.Inventory(plants.Demand.poisson(2), terms)


def collect_transitions(plant, row_count):
    """Return a log of random actions, taken through the Gymnasium adapter."""
    environment, rng, rows = plant.to_gymnasium(), np.random.default_rng(0), []
    state, _ = environment.reset(seed=0)
    for index in range(row_count):
        action = int(rng.integers(environment.action_space.n))
        next_state, reward, terminated, truncated, _ = environment.step(action)
        rows.append((state, action, reward, next_state, terminated, truncated))
        state = environment.reset(seed=index)[0] if terminated or truncated else next_state
    columns = ["state", "action", "reward", "next_state", "terminated", "truncated"]
    return pd.DataFrame(rows, columns=columns)


def measure_training(result, plant=None):
    return {
        "q": result.q,
        "visits": result.visits,
        "greedy": result.greedy,
        "values": result.values,
        "mean_return": result.evaluate(plant, episodes=5).mean,
    }


def measure_response(response):
    signals = {"output": response.output, "measurement": response.measurement}
    return signals | {"iae": response.iae, "metrics": response.metrics()}


def record_plants():
    plants_by_name = {
        "grid_world": plants.GridWorld(),
        "custom_map": plants.GridWorld("S.#H\n.C.G", slip=0.2),
        "maze": plants.GridWorld.maze(7, 7, seed=1),
        "cliff": plants.CliffWalk(goal_reward=10, fall_ends_episode=True, slip=0.1),
        "maximisation_bias": plants.MaximisationBias(),
        "mountain_car": plants.MountainCar(),
        "user_plant": create_tank(),
        "inventory": create_inventory(),
        "inventory_backorders": create_inventory(backorders=True, order_cost=3),
        "inventory_lifo": create_inventory(shelf_life=2, waste=1, issue="lifo"),
    }
    for name, plant in plants_by_name.items():
        log = collect_transitions(plant, 400)
        yield name, {column: np.array(log[column].tolist()) for column in log}
    demand = plants.Demand
    texts = ["poisson:5", "geometric:3", "negbin:5,4", "gamma:6,2", "poisson:2/4/9"]
    demands = {text: demand.from_string(text) for text in texts} | {
        "empirical": demand.empirical([0, 1, 1, 4, 7]),
        "lumpy": demand.lumpy(0.2, demand.poisson(8)),
        "seasonal": demand.seasonal([demand.poisson(1), demand.geometric(4)]),
        "replay": demand.replay([3, 0, 5, 2]),
    }
    for name, distribution in demands.items():
        sample = distribution.sample(np.random.default_rng(0), 200)
        yield (
            f"demand/{name}",
            {"mean": distribution.mean, "sd": distribution.standard_deviation, "sample": sample},
        )
    for name, (dt, limits, start, setpoint) in PROCESS_CASES.items():
        controller = pid.Controller(pid.Gains(1.0, 0.05), dt, limits)
        options = {"start": start, "setpoint": setpoint, "noise": 0.002}
        response = pid.simulate(plants.named_process(name), controller, 300 * dt, **options)
        yield f"process/{name}", measure_response(response)
    points = np.random.default_rng(0).normal(size=(300, 2))
    grids = {
        "uniform": qcontrol.Discretizer.uniform([-1, -2], [1, 2], [9, 7]),
        "logarithmic": qcontrol.Discretizer.logarithmic([0.01, 0.1], [1, 2], [9, 7]),
        "quantile": qcontrol.Discretizer.quantile(points, 5),
    }
    for name, grid in grids.items():
        yield f"grid/{name}", [grid.index(points), grid.centres(), grid.clips]


def record_learning():
    world, car = plants.GridWorld(slip=0.2, max_steps=100), plants.MountainCar()
    switches = {
        "default": {},
        "constant": {"learning_rate": 0.2, "epsilon": 0.2, "discount": 0.9, "initial_value": 5},
        "linear": {"epsilon": qcontrol.Linear(1, 0.05, steps=4000)},
        "exponential": {"learning_rate": qcontrol.Exponential(0.5, 0.05, episodes=200)},
        "visit_count": {"epsilon": qcontrol.VisitCount(5, power=0.8, end=0.05)},
        "double": {"double": True},
        "n_step": {"n_step": 4},
        "replay": {"replay": qcontrol.Replay(capacity=500, batch=2)},
        "target_table": {"target_every": 130},
        "planning": {"planning": 3},
        "all": {"double": True, "n_step": 3, "replay": True, "target_every": 70, "planning": 2},
    }
    cases = {
        f"{learner.__name__}/{name}": (world, learner(**settings), 5000)
        for learner in (qcontrol.QLearning, qcontrol.Sarsa, qcontrol.ExpectedSarsa)
        for name, settings in switches.items()
    } | {
        "paired_sweeps": (create_inventory(), qcontrol.PairedSweeps(), 20_000),
        "paired_rollouts": (world, qcontrol.PairedRollouts(horizon=20, round_steps=20_000), 60_000),
        "continuous": (car, None, 50_000),
        "action_mask": (create_tank(), None, 5000),
        "gymnasium": (gymnasium.make("FrozenLake-v1"), None, 3000),
    }
    for name, (plant, agent, step_count) in cases.items():
        result = qcontrol.train(plant, agent, steps=step_count, seed=1, progress=False)
        yield f"train/{name}", measure_training(result)
        result.save("training.json")
        yield f"saved/{name}", read_output_file(Path("training.json"))
        loaded = qcontrol.load("training.json")
        resumed = qcontrol.resume(loaded, plant, steps=step_count // 2, progress=False)
        yield f"resume/{name}", measure_training(resumed)
    result = qcontrol.train(world, episodes=300, progress=False)
    yield "episodes", {"table": result.to_pandas(), "curve": result.curve.moving_average()}
    runs = qcontrol.train_many(car, seeds=3, steps=30_000, progress=False)
    yield "train_many", [measure_training(run) for run in runs]
    grid = qcontrol.Discretizer.over(car.observed, 18)
    result = qcontrol.train(car, grid=grid, start_from=runs[0], steps=20_000, progress=False)
    yield "start_from", measure_training(result)
    result = qcontrol.refine(car, steps=300_000)
    yield "refine", measure_training(result) | {"centres": result.grid.centres()}
    evaluation = qcontrol.evaluate(car, lambda state: 2 * int(state[1] >= 0), episodes=5)
    yield "evaluate/function", evaluation.mean
    yield "evaluate/table", qcontrol.evaluate(car, runs[0].q, episodes=5, discount=0.99).mean
    for name, plant, discount in [
        ("discounted", world, 0.95),
        ("undiscounted", plants.CliffWalk(slip=0.1), 1),
        ("average_reward", create_inventory(), 1),
        ("gymnasium", gymnasium.make("FrozenLake-v1"), 0.99),
    ]:
        exact = qcontrol.solve(plant, discount=discount)
        values = [exact.value, exact.values, exact.q, exact.actions, exact.evaluate(exact.actions)]
        yield f"solve/{name}", values
    log = collect_transitions(world, 3000)
    rng = np.random.default_rng(0)
    level, action = rng.uniform(-1, 1, 2000), rng.choice([-0.2, 0.0, 0.2], 2000)
    next_level = level + action
    arrays = {"level": level, "action": action, "cost": abs(next_level), "next_level": next_level}
    for name, source, options in [
        ("cql", log, {"plant": world}),
        ("iql", log, {"method": "iql"}),
        ("q", log, {"method": "q"}),
        ("untried", log, {"method": "q", "only_tried": False}),
        ("row_order", log.drop(columns="next_state"), {}),
        ("continuous", arrays, {}),
    ]:
        result = qcontrol.train_offline(source, discount=0.9, **options)
        values = [result.logged_value, result.estimated_value, result.held_out_value]
        yield f"offline/{name}", {"q": result.q, "greedy": result.greedy, "values": values}


def record_fit():
    yield from run_commands({"heater": "", "heater_linear": "--linear"}, "fit", HEATER_LOG)
    rng = np.random.default_rng(0)
    inputs = np.repeat([0.0, 1.0, -0.5, 0.5, -1.0, 0.0], 60)
    for name, (first_pole, second_pole, curvature) in {
        "second_order": (0.9, 0.8, 0.0),
        "integrating": (1.0, 0.5, 0.0),
        "nonlinear": (0.9, 0.3, 0.4),
    }.items():
        first, second, outputs = 0.0, 0.0, []
        for value in np.r_[np.zeros(3), inputs[:-3]]:
            outputs.append(second + curvature * second**2 + rng.normal(0, 0.005))
            first = first_pole * first + 0.1 * value
            second = second_pole * second + (1 - second_pole) * first
        log = pd.DataFrame({"Time (s)": np.arange(len(inputs)), "OP": inputs, "PV": outputs})
        log.to_csv(f"{name}.csv", index=False)
        yield name, run_command(name, "fit", f"{name}.csv")
    yield "score", qcontrol.fit("second_order.csv").score("nonlinear.csv")


def record_pid():
    model = "--num 2 --den 10,1 --delay 1 --limits 0 1"
    options_by_name = {
        "linear": model,
        "textbook": f"{model} --textbook",
        "auto_grid": f"{model} --auto-grid",
        "hardware": f"{model} --rate-limit 0.5 --dead-band 0.01 --resolution 0.002 --overshoot 10",
        "integrating_pi": "--num -0.2 --den 2,1,0 --delay 1 --no-derivative --ms 1.4",
    }
    yield from run_commands(options_by_name, "tune --effort 0.01")
    processes = {
        "first_order": plants.LinearProcess.first_order(2, 10, 1),
        "second_order": plants.LinearProcess.second_order(-1.5, 10, 3, 0.75),
    }
    rule_names = ["ziegler_nichols", "ziegler_nichols_ultimate", "cohen_coon", "simc", "amigo"]
    for name, process in processes.items():
        for rule_name in [*rule_names, "lambda_tuning"]:
            gains = getattr(pid.rules, rule_name)(process, dt=0.1)
            yield f"rules/{name}/{rule_name}", [gains, gains.ideal()]
            yield f"robustness/{name}/{rule_name}", pid.robustness(process, gains, dt=0.1)
    process, controller = processes["first_order"], qcontrol.load("linear/adaptive.json")
    response = pid.simulate(
        process,
        controller,
        90,
        load={60: 0.1},
        noise=0.003,
        hardware=pid.Nonidealities(rate_limit=0.5, dead_band=0.01, resolution=0.001),
        changes=[pid.Change(time=30, duration=20, gain=1.5, lag=0.8, dead_time=1.2)],
    )
    yield "simulate", measure_response(response)
    yield "to_control", pid.to_control(controller).linear(np.exp(0.1j)).real
    online = pid.OnlineController(controller, process)
    setpoints = {40 * index: 0.6 + 0.3 * (index % 2) for index in range(10)}
    changes = [pid.Change(time=100, gain=2)]
    response = pid.simulate(process, online, 400, setpoint=setpoints, start=0.9, changes=changes)
    yield "online", [response.output, online.scale, bool(online.fallback)]


def record_pid_log():
    yield "heater", run_command("heater", "tune --effort 0.01 --limits 0 100", HEATER_LOG)


def record_pid_nonlinear():
    yield "conical_tank", run_command("tank", "tune --effort 0.02 --plant conical-tank")


def run_exported_c(directory, real_type):
    """Compile the exported controller and return its outputs, with manual mode and a NaN input."""
    library_path = Path(directory, "controller.so").resolve()
    source_path = Path(directory, "qc_controller.c")
    flags = ["-std=c99", "-ffp-contract=off", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, source_path, "-o", library_path], check=True)
    library, state = ctypes.CDLL(str(library_path)), (ctypes.c_double * 128)()
    library.qc_update.restype = real_type
    measurement, outputs = 0.3, []
    library.qc_reset(state, real_type(measurement), real_type(0.3))
    for index, setpoint in enumerate([0.6] * 300 + [0.4] * 300):
        inputs = real_type(setpoint), real_type(math.nan if index == 50 else measurement)
        if 200 <= index < 210:
            library.qc_track(state, *inputs, real_type(0.5))
            outputs.append(0.5)
        else:
            outputs.append(library.qc_update(state, *inputs))
        measurement += 0.02 * (outputs[-1] - measurement)
    return outputs


def record_export():
    for kind in ("fixed", "adaptive", "scheduled", "textbook"):
        path = FIXTURE_DIRECTORY / "controllers" / f"{kind}.json"
        targets = {"c": "c", "c32": "c --float32", "st": "st", "st32": "st --float32", "csv": "csv"}
        if kind == "fixed":
            targets |= {
                "simple_pid": "simple-pid",
                "arduino": "arduino-pid --output-range 0 1",
                "rockwell": "rockwell --output-range 0 1 --span 2",
            }
        options_by_name = {f"{kind}_{name}": options for name, options in targets.items()}
        yield from run_commands(options_by_name, "export --to", path)
        yield f"{kind}_c/outputs", run_exported_c(f"{kind}_c", ctypes.c_double)
        yield f"{kind}_c32/outputs", run_exported_c(f"{kind}_c32", ctypes.c_float)
    controller = pid.Controller(pid.Gains(4.0, 0.05, 12.0, filter_time=1.0), 0.3, (0, 100))
    result = qcontrol.export(controller, "klipper", time_unit="s", output_range=(0, 100))
    yield "klipper", result.settings


def record_restock():
    options_by_name = {
        "exact": "poisson:5 --lead-time 2 --shortage 9",
        "zero_lead_time": "geometric:3 --lead-time 0 --shortage 9 --unit-cost 2",
        "compact": "poisson:10 --lead-time 6 --shortage 9",
        "auto_grid": "poisson:5 --lead-time 2 --shortage 9 --auto-grid",
        "perishable": "poisson:2 --lead-time 1 --shortage 9 --shelf-life 3 --waste 2",
        "lifo": "poisson:2 --lead-time 1 --shortage 9 --shelf-life 2 --waste 2 --issue lifo",
        "backorders": "negbin:5,4 --lead-time 2 --shortage 9 --backorders",
        "fixed_cost": "poisson:3 --lead-time 1 --shortage 9 --order-cost 20 --capacity 16",
        "fill_rate": "poisson:4 --lead-time 1 --fill-rate 0.95",
        "cycle": "poisson:2/3/6 --lead-time 1 --shortage 9",
        "packs": "gamma:4,2 --lead-time 1 --shortage 9 --review 2 --pack 3 --min-order 6 "
        "--max-order 15 --order-up-to 16 --reorder-point 9",
    }
    yield from run_commands(options_by_name, "restock --holding 1 --demand")


def record_restock_history():
    stock_path = DATA_DIRECTORY / "simulated_stock.csv"
    options = "restock --lead-time 2 --holding 0.02 --shortage 1"
    yield "daily", run_command("daily", options, SALES_HISTORY, "--stock", stock_path)
    options_by_name = {
        "weekly": "--shortage 1 --period week --order-up-to 150 --reorder-point 90",
        "shelf_life": "--shortage 1 --shelf-life 3 --waste 0.5 --no-backtest",
        "review": "--shortage 1 --review 3 --pack 6 --order-cost 1 --backorders --no-backtest",
        "fill_rate": "--fill-rate 0.95 --no-backtest",
    }
    options = "restock --on-hand 0 --lead-time 1 --holding 0.05"
    yield from run_commands(options_by_name, options, SALES_HISTORY)


def record_restock_seasonal():
    """Cover yearly seasons and intermittent demand, with periods as columns."""
    dates = pd.date_range("2022-01-03", periods=130, freq="7D").strftime("%Y-%m-%d")
    means = np.outer([0.15, 3, 8, 40], 1 + 0.6 * np.sin(2 * np.pi * np.arange(130) / 52))
    sales = pd.DataFrame(np.random.default_rng(0).poisson(means), list("ABCD"), dates)
    sales.to_csv("sales.csv", index_label="item")
    options = "restock --on-hand 0 --lead-time 1 --holding 0.2 --shortage 1"
    yield "weekly", run_command("weekly", options, "sales.csv")


def record_studies():
    options_by_name = {
        "plant": "mountain-car --bins 1,5,8x4,auto --steps 1e4,3e4 --episodes 5",
        "spacing": "mountain-car --bins 5 --spacing uniform,log,quantile --clip 0.5,1 "
        "--steps 1e4 --episodes 5",
        "finite_plant": "grid-world --bins 5,25 --steps 5e3 --episodes 5",
        "pid": "first-order --bins 1,3,auto --actions 4 --steps 3e5 --episodes 8",
        "small_inventory": "inventory --demand poisson:3 --lead-time 1 --bins 1,3,9,auto "
        "--steps 1e4,5e4",
    }
    yield from run_commands(options_by_name, "study granularity --seeds 2 --workers 1 --plant")
    options_by_name = {
        "ablation": "cliff-walk --episodes 150",
        "ablation_agents": "maximisation-bias --agent q --agent sarsa,n_step=3 --steps 2000",
        "ablation_sweep": "grid-world --sweep 0.1,0.95,0.99 --sweep 0.5,0.9,0.9 --episodes 100",
    }
    yield from run_commands(options_by_name, "study ablation --seeds 3 --workers 1 --plant")


def record_studies_large_inventory():
    options = (
        "study granularity --plant inventory --demand poisson:10 --lead-time 4 --bins 1,5,auto "
        "--steps 3e5 --episodes 8 --seeds 2 --workers 1"
    )
    yield "granularity", run_command("granularity", options)


SECTIONS = {
    "plants": record_plants,
    "learning": record_learning,
    "fit": record_fit,
    "pid": record_pid,
    "pid_log": record_pid_log,
    "pid_nonlinear": record_pid_nonlinear,
    "export": record_export,
    "restock": record_restock,
    "restock_history": record_restock_history,
    "restock_seasonal": record_restock_seasonal,
    "studies": record_studies,
    "studies_large_inventory": record_studies_large_inventory,
}


def run_section(section):
    """Return the section's values by key, computed in a temporary working directory."""
    values = {}
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for name, value in SECTIONS[section]():
            values.update(flatten_value(name, value))
    return values


def print_differences(section, expected, actual):
    """Print each key whose value differs, and return their count."""
    keys = [key for key in expected | actual if expected.get(key) != actual.get(key)]
    for key in keys:
        print(f"{section}/{key}")
        print(f"  recorded: {expected.get(key, '<absent>')}")
        print(f"  current:  {actual.get(key, '<absent>')}")
    return len(keys)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("mode", choices=["record", "compare"])
    parser.add_argument("file", type=Path)
    parser.add_argument("sections", nargs="*", help=f"default: all of {', '.join(SECTIONS)}")
    arguments = parser.parse_args()
    sections = arguments.sections or list(SECTIONS)
    recording = json.loads(arguments.file.read_bytes()) if arguments.file.exists() else {}
    for section in sections:
        if section not in SECTIONS:
            parser.error(f"section {section!r} is not one of {', '.join(SECTIONS)}")
        if arguments.mode == "compare" and section not in recording:
            parser.error(f"section {section!r} is not recorded in {arguments.file}")
    print(f"Imported qcontrol from {Path(qcontrol.__file__).parent}", flush=True)
    failure_count = 0
    for section in sections:
        start_time = time.process_time()
        try:
            values = run_section(section)
        except Exception:
            print(f"{section}: raised an exception\n{traceback.format_exc()}", flush=True)
            failure_count += 1
            continue
        status = f"{section}: {len(values)} keys, {time.process_time() - start_time:.1f} CPU-s"
        if arguments.mode == "record":
            recording[section] = values
            arguments.file.write_text(json.dumps(recording, indent=1) + "\n", encoding="utf-8")
        else:
            difference_count = print_differences(section, recording[section], values)
            failure_count += difference_count
            status += f", {difference_count} differences"
        print(status, flush=True)
    return 1 if failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
