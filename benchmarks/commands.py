"""Whole-process time and memory of every command and public function, on first use and warm.

First use starts from an empty compile cache. Times are wall seconds, imports included.
"""

import shlex
import shutil
import tempfile
from pathlib import Path

from common import measure_process, print_table, run_parts

EXAMPLES = Path(__file__).parents[1] / "examples" / "data"
COSTS = "--holding 1 --shortage 9"
SHOP_ARGUMENTS = (
    "simulated_sales.csv --stock simulated_stock.csv --lead-time 2 --holding 0.02 --shortage 1"
)
COMMANDS = [
    "--help",
    "fit simulated_heater.csv",
    "tune simulated_heater.csv",
    "tune --num 2 --den 10,1 --delay 1",
    "tune --num 1 --den 1,8,28,56,70,56,28,8,1",
    "tune --plant conical-tank",
    "export out/adaptive.json --to c",
    f"restock --demand poisson:5 --lead-time 2 {COSTS}",
    f"restock --demand poisson:500 --lead-time 10 {COSTS}",
    f"restock {SHOP_ARGUMENTS}",
    "study ablation --plant cliff-walk --seeds 30",
    "study granularity --plant first-order",
]
SETUP_CODE = "import numpy as np, plants, qcontrol; from qcontrol import pid; n = {}; "
SAMPLES_CODE = "x = np.random.default_rng(0).uniform(-1, 1, (n, 2)); "
MAZE_CODE = "maze = plants.GridWorld.maze(n, n); "
FUNCTIONS = {  # the code, then its small and its large n
    "Discretizer.index, n rows": (
        SAMPLES_CODE + "qcontrol.Discretizer.uniform([-1, -1], 1, 9).index(x)",
        (10, 20_000_000),
    ),
    "np.digitize, as its peer": (
        SAMPLES_CODE
        + "e = np.linspace(-1, 1, 10)[1:-1]; 9 * np.digitize(x[:, 0], e) + np.digitize(x[:, 1], e)",
        (10, 20_000_000),
    ),
    "train and evaluate, n steps": (
        "qcontrol.train(plants.CliffWalk(), steps=n).evaluate()",
        (1000, 100_000_000),
    ),
    "train_many, 4 seeds of n steps": (
        "qcontrol.train_many(plants.MountainCar(), seeds=4, steps=n)",
        (1000, 10_000_000),
    ),
    "save, load and resume, n x n maze": (
        MAZE_CODE
        + "qcontrol.train(maze).save('q.json'); qcontrol.resume(qcontrol.load('q.json'), maze)",
        (11, 501),
    ),
    "solve, n x n maze": (MAZE_CODE + "qcontrol.solve(maze, discount=0.99)", (11, 301)),
    "train_offline, n rows": (
        SAMPLES_CODE + "a = np.sign(x[:, 1]); "
        "x = x[:, 0]; qcontrol.train_offline(dict(x=x, action=a, reward=-x**2, next_x=x + a / 9))",
        (1000, 2_000_000),
    ),
    "pid.simulate, n samples": (
        "p = plants.named_process('first-order'); "
        "pid.simulate(p, pid.Controller(pid.rules.simc(p), 0.1), n / 10)",
        (1000, 10_000_000),
    ),
}


def measure_commands():
    def measure_row(command):
        arguments = ["-m", "qcontrol", *shlex.split(command)]
        runs = []
        with tempfile.TemporaryDirectory() as cache_directory:
            for run_index in range(2):  # a study would resume in a directory that it has used
                output_option = ["--out", f"{cache_directory}/out{run_index}"] * command.startswith(
                    "study"
                )
                runs.append(
                    measure_process(
                        arguments + output_option, directory, NUMBA_CACHE_DIR=cache_directory
                    )
                )
        return [f"`{command}`", runs[0][0], runs[1][0], runs[0][1], runs[1][1]]

    with tempfile.TemporaryDirectory() as directory:
        shutil.copytree(EXAMPLES, directory, dirs_exist_ok=True)
        print_table(
            ["qcontrol ...", "First use, s", "Warm, s", "First use, MB", "Warm, MB"],
            map(measure_row, COMMANDS),
        )


def measure_functions():
    def measure_row(name):
        code, (small, large) = FUNCTIONS[name]
        with tempfile.TemporaryDirectory() as directory:
            cold, warm, large_run = (
                measure_process(
                    ["-c", SETUP_CODE.format(n) + code], directory, NUMBA_CACHE_DIR=directory
                )
                for n in (small, small, large)
            )
        return [name, f"{small:,}", cold[0], warm[0], f"{large:,}", *large_run]

    header = ["Python", "Small n", "First use, s", "Warm, s", "Large n", "Warm, s", "MB"]
    print_table(header, map(measure_row, FUNCTIONS))


if __name__ == "__main__":
    run_parts(__doc__, measure_commands, measure_functions)
