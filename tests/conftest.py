import signal
import subprocess
import sys
from pathlib import Path

import matplotlib
import pytest
from hypothesis import settings

matplotlib.use("Agg")
settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

SHARED = Path(__file__).parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """The directory of public data and reference tables, which is not part of the project."""
    if not SHARED.is_dir():
        pytest.skip("needs the public data in ../shared")
    return SHARED


@pytest.fixture
def run(tmp_path):
    """Run the command in a temporary directory."""

    def run_command(*arguments):
        command = [sys.executable, "-m", "qcontrol", *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")

    return run_command


@pytest.fixture(autouse=True, scope="session")
def restore_sigint_handler():
    """A job started in the background ignores SIGINT, and a test of Ctrl-C would never end."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
