"""Speed and memory of the learners and the solver, beside a NumPy loop, plain C and QuantEcon.

Each speed is the best of several alternating rounds. The part `release` compares with the checkout
at the path in QCONTROL_RELEASED, which runs through its own .venv/bin/python.
"""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import gymnasium
import numpy as np
from common import print_table, run_parts
from scipy import sparse

import plants
import qcontrol

LEARNING_RATE, DISCOUNT, EPSILON = 0.1, 0.95, 0.1
SETTINGS = {"learning_rate": LEARNING_RATE, "discount": DISCOUNT, "epsilon": EPSILON}
ROUNDS = 5
COMPILED_STEPS, GYMNASIUM_STEPS = 10_000_000, 30_000
LEARNING_OPTIONS = {
    "Double Q": {"double": True},
    "5-step returns": {"n_step": 5},
    "target table": {"target_every": 100},
    "replay, batch 4": {"replay": qcontrol.Replay(batch=4)},
    "Dyna-Q, 4 planning steps": {"planning": 4},
}
FIRST_STEP = "import plants, qcontrol; qcontrol.train(plants.CliffWalk(), steps=1)"
FIRST_REPLAY_STEP = FIRST_STEP.replace("steps=1", "qcontrol.QLearning(replay=True), steps=1")
CART_POLE_BOUNDS, CART_POLE_BINS = np.array([2.4, 3, 0.21, 3]), np.array([1, 1, 6, 12])
CART_POLE_SETTINGS = SETTINGS | {"discount": 0.99}


def build_numpy_loop(name):
    """Textbook Q-learning in Python, on a Gymnasium environment."""
    environment = gymnasium.make(name)

    def run_steps(steps):
        rng = np.random.default_rng(0)
        q = np.zeros((environment.observation_space.n, environment.action_space.n))
        state, _ = environment.reset(seed=0)
        for _ in range(steps):
            is_exploring = rng.random() < EPSILON
            action = int(rng.integers(q.shape[1]) if is_exploring else np.argmax(q[state]))
            next_state, reward, terminated, truncated, _ = environment.step(action)
            next_value = 0.0 if terminated else np.max(q[next_state])
            q[state, action] += LEARNING_RATE * (reward + DISCOUNT * next_value - q[state, action])
            state = environment.reset()[0] if terminated or truncated else next_state

    return run_steps


def build_c_loop(directory):
    library = Path(directory) / "cliff.so"
    source = Path(__file__).with_name("cliff.c")
    subprocess.run(["gcc", "-O3", "-shared", "-fPIC", source, "-o", library], check=True)
    run_q_learning = ctypes.CDLL(str(library)).run_q_learning
    numbers = list(map(ctypes.c_double, (LEARNING_RATE, DISCOUNT, EPSILON)))
    return lambda steps: run_q_learning(np.zeros((48, 4)).ctypes, ctypes.c_int64(steps), *numbers)


def build_training_run(plant, agent=None, grid=None, **options):
    agent = agent or qcontrol.QLearning(**SETTINGS, **options)
    return lambda steps: qcontrol.train(plant, agent, steps=steps, grid=grid, progress=False)


def build_user_tank():
    def step(parameters, state, action, disturbance):
        previous_level = state[0]
        state[0] = max(
            previous_level + 0.05 * (action - 3 * np.sqrt(previous_level)) + disturbance[0], 0.0
        )
        state[1] = state[0] - previous_level
        return -abs(state[0] - 0.5), False

    return plants.Plant(
        step,
        start=[0.1, 0.0],
        observed=[plants.Axis("level", 0, 1), plants.Axis("rise", -0.2, 0.2)],
        actions=5,
        disturbance=lambda rng, count: rng.uniform(-0.02, 0.02, count),
        max_steps=200,
        terminates=False,
    )


def measure_best_rates(cases):
    """Return the steps a second of each case, given as (run, steps)."""
    rates = dict.fromkeys(cases, 0.0)
    for _ in range(ROUNDS):
        for name, (run_steps, steps) in cases.items():
            start_time = time.perf_counter()
            run_steps(steps)
            rates[name] = max(rates[name], steps / (time.perf_counter() - start_time))
    return rates


def print_rates(title, cases):
    rates = measure_best_rates(cases)
    peer = next(iter(rates.values()))
    rows = ([name, rate, rate / peer] for name, rate in rates.items())
    print_table([title, "Steps a second", "Times the first row"], rows)


def measure_peak_megabytes(run_steps, steps):
    tracemalloc.start()
    run_steps(steps)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def measure_options():
    cases = {"NumPy loop on Gymnasium": (build_numpy_loop("CliffWalking-v1"), GYMNASIUM_STEPS)}
    if shutil.which("gcc"):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            cases["plain C, gcc -O3"] = build_c_loop(directory), COMPILED_STEPS
    print_rates("The cliff", cases | build_cliff_cases())


def build_cliff_cases():
    cliff = plants.CliffWalk()
    agents = {
        "Q-learning": qcontrol.QLearning(**SETTINGS),
        "Q-learning, default schedules": qcontrol.QLearning(),
        "SARSA": qcontrol.Sarsa(**SETTINGS),
        "Expected SARSA": qcontrol.ExpectedSarsa(**SETTINGS),
    }
    cases = {
        name: (build_training_run(cliff, agent), COMPILED_STEPS) for name, agent in agents.items()
    }
    all_options = {
        name: value for options in LEARNING_OPTIONS.values() for name, value in options.items()
    }
    for name, option in (LEARNING_OPTIONS | {"all options": all_options}).items():
        cases[name] = build_training_run(cliff, **option), COMPILED_STEPS // 10
    return cases


def measure_other_plants():
    print_rates("Other plants", build_other_plant_cases())


def build_other_plant_cases():
    car = plants.MountainCar()
    inventory = plants.Inventory("poisson:5", lead_time=2, holding=1, shortage=9)
    runs = {
        "mountain car, 30 x 30 buckets": build_training_run(
            car, grid=qcontrol.Discretizer.over(car.observed, 30)
        ),
        "a user's noisy tank, 9 x 9 buckets": build_training_run(build_user_tank()),
        "slippery cliff": build_training_run(plants.CliffWalk(slip=0.2)),
        "maze of 1,000,000 cells": build_training_run(plants.GridWorld.maze(500, 500)),
    }
    cases = {name: (run_steps, COMPILED_STEPS // 2) for name, run_steps in runs.items()}
    cases["inventory, with action masks"] = build_training_run(inventory), COMPILED_STEPS // 10
    return cases


def serve_rates():
    """Print the case names, then the steps per CPU second of each case that is named on stdin."""
    cases = build_cliff_cases() | build_other_plant_cases()
    cases["FrozenLake-v1"] = build_training_run(gymnasium.make("FrozenLake-v1")), GYMNASIUM_STEPS
    cases["Taxi-v4"] = build_training_run(gymnasium.make("Taxi-v4")), GYMNASIUM_STEPS
    print(json.dumps(list(cases)), flush=True)
    for name in sys.stdin:
        run_steps, steps = cases[name.strip()]
        start_time = time.process_time()
        run_steps(steps)
        print(steps / (time.process_time() - start_time), flush=True)


def measure_release():
    if not (checkout := os.environ.get("QCONTROL_RELEASED")):
        print("\nSkipped: set QCONTROL_RELEASED to a checkout of the release.")
        return
    interpreters = Path(checkout, ".venv/bin/python").absolute(), sys.executable
    directory = Path(__file__).parent
    sources = Path(checkout).absolute(), directory.parent.absolute()
    with tempfile.TemporaryDirectory() as cache:

        def start_process(version, code):
            variables = {
                "PYTHONPATH": str(sources[version]),
                "NUMBA_CACHE_DIR": f"{cache}/{version}",
            }
            return subprocess.Popen(
                [interpreters[version], "-c", code],
                cwd=directory,
                env=os.environ | variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )

        def measure_first_use(name, code):
            code += "; import time; print(time.process_time())"
            old, new = (float(start_process(version, code).communicate()[0]) for version in (0, 1))
            return [name, old, new, old / new]

        def request_rate(server, name):
            print(name, file=server.stdin, flush=True)
            return float(server.stdout.readline())

        def measure_row(name):
            rounds = [[request_rate(server, name) for server in servers] for _ in range(ROUNDS)]
            old, new = np.max(rounds, axis=0).tolist()
            return [name, old, new, new / old]

        first_uses = {"one step, from an empty cache": FIRST_STEP, "then replay": FIRST_REPLAY_STEP}
        header = ["First use", "Release, CPU-s", "Now, CPU-s", "Times faster"]
        print_table(header, (measure_first_use(*case) for case in first_uses.items()))
        code = "import learning; learning.serve_rates()"
        with start_process(0, code) as released, start_process(1, code) as current:
            servers = released, current
            names, _ = (json.loads(server.stdout.readline()) for server in servers)
            header = ["Steps a second", "Release", "Now", "Times faster"]
            print_table(header, map(measure_row, names))


def train_cart_pole_in_numpy(steps, seed):
    """Textbook Q-learning in Python, on the single environment and the same grid."""
    environment, rng = gymnasium.make("CartPole-v1"), np.random.default_rng(seed)
    q, discount = np.zeros((*CART_POLE_BINS, 2)), CART_POLE_SETTINGS["discount"]
    scale, last_bucket = CART_POLE_BINS / (2 * CART_POLE_BOUNDS), CART_POLE_BINS - 1

    def get_row(observation):
        buckets = ((observation + CART_POLE_BOUNDS) * scale).astype(int)
        return q[tuple(np.minimum(np.maximum(buckets, 0), last_bucket).tolist())]

    row = get_row(environment.reset(seed=seed)[0])
    for _ in range(steps):
        action = int(rng.integers(2) if rng.random() < EPSILON else row.argmax())
        observation, reward, terminated, truncated, _ = environment.step(action)
        next_row = get_row(observation)
        next_value = 0.0 if terminated else next_row.max()
        row[action] += LEARNING_RATE * (reward + discount * next_value - row[action])
        row = get_row(environment.reset()[0]) if terminated or truncated else next_row
    return q.reshape(-1, 2)


def measure_vector_environments():
    """Each row has the best speed and the mean held-out return of the same seeds."""
    grid = qcontrol.Discretizer.uniform(-CART_POLE_BOUNDS, CART_POLE_BOUNDS, CART_POLE_BINS)
    test_environment, steps = gymnasium.make_vec("CartPole-v1", 50), 150_000
    constant, default = qcontrol.QLearning(**CART_POLE_SETTINGS), qcontrol.QLearning()

    def build_run(lane_count, agent):
        environment = (
            gymnasium.make_vec("CartPole-v1", lane_count)
            if lane_count
            else gymnasium.make("CartPole-v1")
        )
        options = {"grid": grid, "progress": False}
        return lambda steps, seed: (
            qcontrol.train(environment, agent, steps=steps, seed=seed, **options).q
        )

    cases = [
        ("NumPy loop, single environment", train_cart_pole_in_numpy, steps),
        ("64 lanes, same settings", build_run(64, constant), steps),
        ("256 lanes, same settings", build_run(256, constant), steps),
        ("single environment, default agent", build_run(0, default), steps),
        ("64 lanes, default agent", build_run(64, default), steps),
        ("64 lanes, default agent", build_run(64, default), 1_000_000),
        ("256 lanes, default agent", build_run(256, default), 1_000_000),
        ("256 lanes, default agent", build_run(256, default), 4_000_000),
    ]
    seconds, returns = np.zeros((2, ROUNDS, len(cases)))
    for seed, index in np.ndindex(seconds.shape):
        _, run_steps, step_count = cases[index]
        start_time = time.process_time()
        q = run_steps(step_count, seed)
        seconds[seed, index] = time.process_time() - start_time
        returns[seed, index] = qcontrol.evaluate(test_environment, q, grid=grid, episodes=50).mean
    names, _, step_counts = zip(*cases, strict=True)
    rates = step_counts / seconds.min(axis=0)
    columns = (
        names,
        map(float, step_counts),
        seconds.min(axis=0),
        rates,
        rates / rates[0],
        returns.mean(axis=0),
    )
    header = ["CartPole", "Steps", "CPU-s", "Steps a second", "Times the first row", "Mean return"]
    print_table(header, zip(*columns, strict=True))


def measure_environments():
    def measure_row(name):
        cases = {
            "peer": (build_numpy_loop(name), GYMNASIUM_STEPS),
            "ours": (build_training_run(gymnasium.make(name)), GYMNASIUM_STEPS),
        }
        peer, rate = measure_best_rates(cases).values()
        return [name, peer, rate, rate / peer]

    names = "CliffWalking-v1", "FrozenLake-v1", "Taxi-v4"
    print_table(["Through Gymnasium", "NumPy loop", "qcontrol", "Ratio"], map(measure_row, names))


def measure_overheads():
    cliff = plants.CliffWalk()

    def build_parallel_run(workers):
        agent = qcontrol.QLearning(**SETTINGS)
        return lambda steps: qcontrol.train_many(
            cliff, agent, seeds=4, steps=steps // 4, workers=workers, progress=False
        )

    serial_rate, parallel_rate = measure_best_rates(
        {count: (build_parallel_run(count), 4 * COMPILED_STEPS) for count in (1, 2)}
    ).values()
    start = measure_best_rates(
        {"": (lambda _: subprocess.run([sys.executable, "-c", FIRST_STEP]), 1)}
    )
    short, long = (
        measure_peak_megabytes(build_training_run(cliff), steps)
        for steps in (COMPILED_STEPS // 100, 10 * COMPILED_STEPS)
    )
    rows = {
        "Four seeds on two cores, against one core": f"{parallel_rate / serial_rate:.2f} times",
        "A warm process, from launch through one step to exit": f"{1 / start['']:.2f} s",
        "Peak allocation, 100,000 and 100,000,000 steps": f"{short:.2f} and {long:.2f} MB",
    }
    print_table(["Measure", "Value"], rows.items())


def convert_to_quantecon(mdp, discount):
    """The same transitions, with termination as one more state."""
    from quantecon.markov import DiscreteDP

    size, outcomes = len(mdp.rows), len(mdp.probabilities)
    state_indices = np.full(mdp.grid.size + 1, size)
    state_indices[mdp.rows] = np.arange(size)
    targets = state_indices[mdp.base_rows[:, None] + mdp.offsets[mdp.pair_patterns]]
    targets = np.vstack([targets, np.full(outcomes, size)])
    rows = np.repeat(np.arange(len(targets)), outcomes)
    transition_matrix = sparse.csr_matrix(
        (np.tile(mdp.probabilities, len(targets)), (rows, targets.ravel()))
    )
    rewards = np.append((mdp.rewards @ mdp.probabilities)[mdp.pair_patterns], 0)
    pairs = np.append(state_indices[mdp.pair_rows], size), np.append(mdp.pair_actions, 0)
    return DiscreteDP(rewards, transition_matrix, discount, *pairs)


def measure_solver():
    """qcontrol's time includes listing the transitions, which QuantEcon is given."""
    discount, side = 0.99, 100
    field = ["S" + "." * (side - 1), *["." * side] * (side - 2), "." * (side - 1) + "G"]
    cases = {
        "slippery cliff": plants.CliffWalk(slip=0.2),
        "slippery field, 100 x 100": plants.GridWorld(field, slip=0.3),
        "maze, 201 x 201": plants.GridWorld.maze(101, 101),
        "lost sales, lead time 3": plants.Inventory(
            "poisson:5", lead_time=3, holding=1, shortage=9
        ),
    }

    def measure_row(name):
        exact = qcontrol.solve(cases[name], discount)
        problem = convert_to_quantecon(exact.transitions, discount)
        peer_values = {}

        def build_peer_run(method):
            def run_steps(_):
                peer_values[method] = problem.solve(method, epsilon=1e-6, max_iter=10**6).v[:-1]

            return run_steps, 1

        runs = {method: build_peer_run(method) for method in ("vi", "mpi")}
        runs["ours"] = (lambda _: qcontrol.solve(cases[name], discount)), 1
        *peers, rate = measure_best_rates(runs).values()
        max_difference = np.abs(peer_values["mpi"] - exact.values[exact.transitions.rows]).max()
        return [
            name,
            len(peer_values["mpi"]),
            1 / max(peers),
            1 / rate,
            rate / max(peers),
            max_difference,
        ]

    header = [
        "solve",
        "States",
        "QuantEcon, s",
        "qcontrol, s",
        "Times faster",
        "Largest difference",
    ]
    print_table(header, map(measure_row, cases))


if __name__ == "__main__":
    run_parts(
        __doc__,
        measure_options,
        measure_other_plants,
        measure_environments,
        measure_vector_environments,
        measure_release,
        measure_overheads,
        measure_solver,
    )
