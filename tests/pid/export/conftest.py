import math
import shutil
import subprocess

import numpy as np
import pytest

from qcontrol import Discretizer
from qcontrol.pid.controller import Controller, Units
from qcontrol.pid.gain_table import GainTable
from qcontrol.pid.gains import Gains

STRICT_FLAGS = ["-pedantic", "-Wall", "-Wextra", "-Werror", "-Wconversion", "-Wshadow"]
ADVERSARIAL_UNIT = '°C */ oops *) (* /* ??/\n#error oops\r\n[x]\\\u2028{\'"""\\'


def build_random_table(shape, is_geometric=True, **options):
    """A table with a random row in each bucket, so that a wrong bucket changes the output."""
    rng = np.random.default_rng(0)
    signed_edges = Discretizer.logarithmic([0.1, 0.05, 2], [30, 8, 60], shape[:3]).edges
    grid = Discretizer([*signed_edges, *(np.linspace(10, 70, count + 1) for count in shape[3:])])
    powers = (
        rng.integers(-2, 3, (grid.size, 3)) if is_geometric else rng.uniform(-2, 2, (grid.size, 3))
    )
    return GainTable(grid, 2 ** (powers / 2), **options)


GAINS = Gains(3.0, 0.4, 1.5, setpoint_weight=0.6, filter_time=0.3)
CLAMPED = Gains(3.0, 0.4, 1.5, clamped_integral=True)
REST_BAND = {"steady_error_band": 0.3, "steady_rate_band": 0.2, "output_change_time": 2.0}
CONTROLLER_FACTORIES = {
    "fixed": lambda: Controller(
        GAINS, 0.25, (0, 100), units=Units(ADVERSARIAL_UNIT, ADVERSARIAL_UNIT, ADVERSARIAL_UNIT)
    ),
    "unlimited": lambda: Controller(Gains(3.0, 0.4), 0.25),
    "clamped": lambda: Controller(CLAMPED, 0.25, (5, 100), fault_timeout=0, fault_output=7),
    "proportional": lambda: Controller(Gains(3.0, 0, 1.5, 0.6), 0.25, (-50, 100), fault_timeout=1),
    "no-timeout": lambda: Controller(GAINS, 0.25, (0, 100), fault_timeout=math.inf),
    "output-change": lambda: Controller(
        GAINS, 0.25, (0, 100), build_random_table((15, 7, 3), **REST_BAND)
    ),
    "measurement": lambda: Controller(
        GAINS, 0.25, (0, math.inf), build_random_table((15, 7, 1, 5), **REST_BAND)
    ),
    "cooling": lambda: Controller(
        Gains(-3.0, -0.4, -1.5, 0.6, 0.3),
        0.25,
        (-math.inf, -5),
        build_random_table((8, 4, 2), **REST_BAND),
    ),
    "stepwise": lambda: Controller(
        CLAMPED, 0.25, (0, 100), build_random_table((5, 5, 1), stepwise=True, **REST_BAND)
    ),
    "all-distinct": lambda: Controller(
        GAINS, 0.25, (0, 100), build_random_table((15, 7, 3), is_geometric=False)
    ),
    "one-bucket": lambda: Controller(
        GAINS, 0.25, (0, 100), build_random_table((1, 1, 1), **REST_BAND)
    ),
}


@pytest.fixture
def controller_factories():
    return CONTROLLER_FACTORIES


@pytest.fixture(params=CONTROLLER_FACTORIES)
def controller(request):
    return CONTROLLER_FACTORIES[request.param]()


@pytest.fixture
def adversarial_unit():
    """A unit that would end a comment or a line in every target language."""
    return ADVERSARIAL_UNIT


@pytest.fixture
def compile_sources(tmp_path):
    """Compile in the temporary directory, with every warning an error."""

    def compile_files(compiler, *arguments):
        if not shutil.which(compiler):
            pytest.skip(f"needs the compiler {compiler}")
        completed = subprocess.run(
            [compiler, *STRICT_FLAGS, *arguments], cwd=tmp_path, capture_output=True, text=True
        )
        assert completed.returncode == 0, completed.stderr

    return compile_files
