"""What the studies cost, and what the automatic grid and the networks achieve.

The part `deep` needs the deep extra, and runs only when it is named.
"""

import json
import os
import subprocess
import sys
import tempfile
import time

from common import print_table, run_parts

import qcontrol
from qcontrol.parallel import get_worker_count

LARGE = {"demand": "poisson:50", "terms": {"lead_time": 8, "shortage": 9}}
GRID_SEEDS = 3
SWEEP = [  # step size, discount and epsilon decay
    (0.1, 0.95, 0.995),
    (0.5, 0.95, 0.995),
    (0.01, 0.95, 0.995),
    (0.1, 0.8, 0.995),
    (0.1, 0.95, 0.99),
    (0.1, 0.95, 0.9),
]


def run_study_command(*arguments, status=0):
    """Return a finished command, its seconds and its CPU seconds."""
    with tempfile.TemporaryDirectory() as directory:
        command_line = [
            sys.executable,
            "-m",
            "qcontrol",
            "study",
            *arguments,
            "--json",
            "--out",
            directory,
        ]
        start_time, start_cpu_time = time.perf_counter(), sum(os.times()[2:4])
        completed = subprocess.run(command_line, capture_output=True, check=False)
    if completed.returncode != status:
        sys.exit(completed.stderr.decode(errors="replace"))
    return completed, time.perf_counter() - start_time, sum(os.times()[2:4]) - start_cpu_time


def measure_speed():
    def generate_rows():
        for kind, plant in [
            ("ablation", "cliff-walk"),
            *(("granularity", name) for name in ("first-order", "conical-tank", "inventory")),
        ]:
            small_options = ["--steps", "1000", "--seeds", "1"] + ["--bins", "2"] * (
                kind != "ablation"
            )
            run_study_command(kind, "--plant", plant, *small_options)  # fills the compile cache
            completed, seconds, cpu_seconds = run_study_command(kind, "--plant", plant)
            summary = json.loads(completed.stdout)
            seconds_per_core = summary["run_seconds"] / get_worker_count(None)
            overheads = (
                f"{total / seconds_per_core - 1:.0%}" for total in (summary["seconds"], seconds)
            )
            yield (
                f"{kind} {plant}",
                seconds,
                cpu_seconds,
                seconds_per_core,
                seconds - summary["seconds"],
                *overheads,
            )
        completed, seconds, cpu_seconds = run_study_command(
            "granularity", "--bins", "3,5000", status=2
        )
        yield "granularity --bins 3,5000 (rejected)", seconds, cpu_seconds, *"----"

    header = ["Default study", "Seconds", "CPU seconds", "Run time per core"]
    overheads = ["Start-up and report, s", "Overhead of the study", "With start-up and report"]
    print_table([*header, *overheads], generate_rows())


def measure_automatic_grid():
    def generate_rows():
        pid = {"bins": [3, 5, 9, "auto"], "spacing": ["log", "uniform"], "steps": 16_000_000}
        stock = {"bins": [1, 3, 5, 9, 25, "auto"], "steps": 4_000_000, **LARGE}
        for name, plant, options in [
            ("first order", "first-order", pid),
            ("conical tank", "conical-tank", pid),
            ("large inventory", "inventory", stock),
        ]:
            study = qcontrol.granularity(plant, **options, seeds=GRID_SEEDS, seed=10)
            equal_count_settings = [
                setting for setting in study.tabular_settings if setting.bins != "auto"
            ]
            best_setting = min(
                equal_count_settings, key=lambda setting: study.get_costs(setting).mean()
            )
            # The first automatic grid is the one with the task's own spacing.
            automatic = next(
                setting for setting in study.tabular_settings if setting not in equal_count_settings
            )
            best, auto = study.compute_metrics(best_setting), study.compute_metrics(automatic)
            yield (
                name,
                f"{options['steps']:,}",
                study.format_label(best_setting),
                *(f"{metrics['cost']:.4g}" for metrics in (best, auto)),
                f"{auto['cost'] / best['cost'] - 1:+.1%}",
                f"{auto['states']:.0f} of {best['states']:.0f}",
            )

    header = ["Task", f"Steps, on each of {GRID_SEEDS} seeds", "Best equal-count grid", "Its cost"]
    print_table([*header, "Automatic", "Difference", "States"], generate_rows())


def measure_tuning():
    def generate_rows():
        for plant in ("first-order", "conical-tank"):
            for auto in (False, True):
                result = qcontrol.tune(plant=plant, auto_grid=auto)
                ratio = result.cost["adaptive"] / result.cost["fixed"]
                states = result.adaptive.table.grid.size
                yield plant, "automatic" if auto else "default", states, ratio, result.recommended

    print_table(
        ["Plant", "Grid of tune", "States", "Cost over fixed", "Recommended"], generate_rows()
    )


def measure_sweep():
    study = qcontrol.ablation("grid-world", sweep=SWEEP, episodes=3000)
    print_table(
        ["Step size, discount, decay", "Return settled", "Policy optimal", "Seeds"],
        (
            (setting, agent["settled"], agent["converged"] or "never", agent["seeds_converged"])
            for setting, agent in zip(SWEEP, study.to_dict()["agents"], strict=True)
        ),
    )


def measure_deep():
    def generate_rows():
        for plant, bins, actions in [("conical-tank", 5, 4), ("inventory", 15, None)]:
            study = qcontrol.granularity(
                plant, bins=bins, actions=actions, deep=["dqn", "ppo"], deep_steps=100_000, seeds=1
            )
            for setting in study.runs:
                for budget_index in sorted({0, study.get_budget_indices(setting)[-1]}):
                    row = study.compute_metrics(setting, budget_index)
                    yield (
                        plant,
                        study.format_label(setting),
                        row["steps"],
                        f"{row['cost']:.4g}",
                        row["seconds"],
                    )
            for name, costs in study.baselines.items():
                yield plant, name, "-", f"{costs.mean():.4g}", "-"
            if study.optimum:
                yield plant, "optimum", "-", f"{study.optimum:.4g}", "-"

    print_table(["Task", "Policy", "Steps", "Cost", "Seconds"], generate_rows())


if __name__ == "__main__":
    optional_parts = [measure_deep] if sys.argv[1:] else []
    run_parts(
        __doc__,
        measure_speed,
        measure_automatic_grid,
        measure_tuning,
        measure_sweep,
        *optional_parts,
    )
