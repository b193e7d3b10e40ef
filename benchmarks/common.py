"""Shared by the benchmarks: the public data, process measurement and Markdown output."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

SHARED = Path(__file__).parents[2] / "shared"
LOGS = {  # the options that each public log needs, and the RMSE of its reference first-order fit
    "unthermal_prbs.csv": ({}, 0.147),
    "unthermal_dcmotor_step.csv": ({}, 3.73),
    "tclab_apm_noheader_kelvin.csv": ({}, 0.381),
    "tclab_apm_two_heaters.txt": ({"input": 2, "output": 4}, 0.490),
    "cascaded_tanks.csv": ({"input": "uEst", "output": "yEst", "dt": 4}, 0.704),
    "pypidtune_prc_semicolon.csv": ({"dt": 0.1}, 0.285),
}
TUNE_OPTIONS = {  # in addition to those; the limits are assumed, as the logs state none
    "unthermal_prbs.csv": {"limits": (0, 100)},
    "unthermal_dcmotor_step.csv": {"limits": (0, 5)},
    "tclab_apm_noheader_kelvin.csv": {"limits": (0, 150)},
    "cascaded_tanks.csv": {"limits": (0, 10), "accept_poor_fit": True},
    "pypidtune_prc_semicolon.csv": {"limits": (0, 100)},
}


def has_public_data():
    if not SHARED.is_dir():
        print("\nSkipped: this needs the public data in ../shared.")
    return SHARED.is_dir()


def print_table(header, rows):
    """Print a Markdown table, each row as soon as it is ready."""
    print("\n| " + " | ".join(header) + " |\n|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(map(_format_cell, row)) + " |", flush=True)


def run_parts(description, *parts):
    """Run the parts named on the command line, or all. `measure_x` is the part `x`."""
    by_name = {part.__name__.removeprefix("measure_"): part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(by_name)}")
    for name in parser.parse_args().parts or by_name:
        by_name[name]()


def measure_process(arguments, directory, **environment):
    """Run Python with `arguments`, and return the wall seconds and the peak memory in MB."""
    start_time = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=directory,
        env=os.environ | environment,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"Failed: {arguments}")
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return time.perf_counter() - start_time, round(usage.ru_maxrss / unit)


def _format_cell(value):
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
