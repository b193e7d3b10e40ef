"""Install the last commit as a user would, outside the checkout, and run all three jobs.

It is installed twice: as a wheel and from a git URL. This downloads packages and takes minutes,
so `make test` leaves it to `make test-install`.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
URL = f"git+{ROOT.as_uri()}"
JOBS = [
    "tune simulated_heater.csv --effort 0.02 --out pid",
    "export pid/controller.json --to c --out pid",
    "restock simulated_sales.csv --lead-time 2 --holding 0.1 --shortage 1 --no-backtest --out shop",
    "study ablation --plant cliff-walk --seeds 2 --out study",
]
EXPECTED_FILES = ["pid/report.html", "pid/qc_controller.c", "shop/orders.csv", "study/results.csv"]
TYPE_MARKER_CHECK = """
from importlib.resources import files
assert all((files(name) / "py.typed").is_file() for name in ("qcontrol", "plants"))
"""


def check_install(directory, *requirements):
    venv.create(directory / "env", with_pip=True)
    scripts = directory / "env" / ("Scripts" if os.name == "nt" else "bin")
    shutil.copytree(ROOT / "examples" / "data", directory, dirs_exist_ok=True)
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}

    def run_program(program, *arguments):
        subprocess.run([scripts / program, *arguments], cwd=directory, env=ascii_locale, check=True)

    run_program("python", "-m", "pip", "install", "--quiet", *requirements)
    run_program("python", "-c", TYPE_MARKER_CHECK)
    for job in JOBS:
        run_program("qcontrol", *job.split())
    assert all((directory / name).is_file() for name in EXPECTED_FILES)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", scratch, URL]
        subprocess.run(build, check=True)
        check_install(Path(scratch, "wheel"), *Path(scratch).glob("*.whl"))
        check_install(Path(scratch, "git"), URL)
    print("Both installs ran all three jobs.")
