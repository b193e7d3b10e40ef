import math
import subprocess

import numpy as np
import pytest

import qcontrol
from qcontrol import Discretizer, InputError
from qcontrol.pid.controller import Controller
from qcontrol.pid.export.vectors import generate_vectors
from qcontrol.pid.gain_table import GainTable
from qcontrol.pid.gains import Gains

AUTOMATIC, MANUAL, RESET = range(3)
REPLAY_PROGRAM = """
#include <stdio.h>
#include "qc_controller.h"
int main(void)
{
    static qc_state pid;
    int mode;
    double r, y, u;
    while (scanf("%d %lf %lf %lf", &mode, &r, &y, &u) == 4) {
        REAL output = 0;
        if (mode == 0) output = qc_update(&pid, (REAL)r, (REAL)y);
        if (mode == 1) qc_track(&pid, (REAL)r, (REAL)y, (REAL)u);
        if (mode == 2) qc_reset(&pid, (REAL)y, (REAL)u);
        printf("%.17g %d %lu\\n", (double)(mode ? pid.output : output), pid.fault, pid.faults);
    }
    return 0;
}
"""


@pytest.fixture
def run_c_controller(tmp_path, compile_sources):
    def replay_calls(controller, calls, float32=False):
        qcontrol.export(controller, "c", float32=float32).save(tmp_path)
        (tmp_path / "main.c").write_text(
            REPLAY_PROGRAM.replace("REAL", "float" if float32 else "double")
        )
        flags = ["-std=c99", "-O1", "-Wdouble-promotion", "-Wfloat-equal", "-o", "replay"]
        compile_sources("cc", *flags, "main.c", "qc_controller.c")
        text = "\n".join(" ".join(map(str, call)) for call in calls)
        stdout = subprocess.check_output([tmp_path / "replay"], input=text, text=True)
        return np.loadtxt(stdout.splitlines(), ndmin=2)

    return replay_calls


def run_python_controller(controller, call):
    mode, setpoint, measurement, manual_output = call
    if mode == AUTOMATIC:
        controller.update(setpoint, measurement)
    elif mode == MANUAL:
        controller.track(setpoint, measurement, manual_output)
    else:
        controller.reset(measurement, manual_output)
    return controller.output, controller.fault, controller.faults


def test_export_c_matches_python_in_closed_loop(controller, run_c_controller):
    """It starts with no reset and a bad reading, saturates, and passes through manual mode."""
    rng, sign = np.random.default_rng(1), math.copysign(1, controller.gains.kp)
    process_output, calls, expected = 20.0, [], []
    for step in range(6000):
        setpoint = [50.0, 25.0, 90.0, 0.0, 40.0][step // 300 % 5]
        reading = process_output + rng.normal(0, 0.03)
        if step % 211 == 0:
            reading = [math.nan, math.inf, -math.inf, 1e31][step // 211 % 4]
        if step < 30 or step % 650 > 600:  # outlasts the timeout, once in manual mode
            reading = math.nan
        mode = RESET if step == 3333 else MANUAL if step % 700 > 660 else AUTOMATIC
        manual_output = math.nan if step == 680 else sign * rng.uniform(-20, 120)
        calls.append((mode, math.nan if step == 77 else setpoint, reading, manual_output))
        expected.append(run_python_controller(controller, calls[-1]))
        process_output += 0.03 * (10 + 0.7 * sign * controller.output - process_output)
    np.testing.assert_allclose(run_c_controller(controller, calls), expected, rtol=0, atol=1e-9)


def test_export_c_matches_python_in_float32(controller, run_c_controller):
    vectors, largest_term = generate_vectors(controller, seed=0)
    modes = {"automatic": AUTOMATIC, "manual": MANUAL, "reset": RESET}
    actual = run_c_controller(
        controller, [(modes[vector.mode], *vector[1:4]) for vector in vectors], float32=True
    )
    expected = [(vector.output, vector.fault) for vector in vectors]
    np.testing.assert_allclose(actual[:, :2], expected, rtol=0, atol=2e-6 * largest_term)


def test_export_c_assigns_edge_value_to_upper_bucket(run_c_controller):
    table = GainTable(Discretizer([[-2, -1, 1, 2]]), [[2, 1, 1], [3, 1, 1], [5, 1, 1]])
    calls = [(AUTOMATIC, error, 0, 0) for error in (-9, -1, 1, 9)]
    assert run_c_controller(Controller(Gains(1), 1, table=table), calls)[:, 0].tolist() == [
        -18,
        -3,
        5,
        45,
    ]


@pytest.mark.parametrize("clamped", [False, True])
def test_export_c_integrates_error_below_float32_resolution(run_c_controller, clamped):
    """Each sample adds 1e-6 to 80, whose float32 neighbours are 8e-6 away."""
    controller = Controller(Gains(0.001, 0.001, clamped_integral=clamped), 0.001, (0, 100))
    calls = [(RESET, 0, 20, 80)] + [(AUTOMATIC, 21, 20, 0)] * 20_000
    assert run_c_controller(controller, calls, float32=True)[-1, 0] == pytest.approx(
        80.021, abs=2e-5
    )


def test_export_c_reset_waits_for_valid_measurement(run_c_controller):
    controller = Controller(Gains(2, 0, 10), 0.1, (0, 100))
    actual = run_c_controller(controller, [(RESET, 0, math.nan, 40), (AUTOMATIC, 51, 50, 0)])
    assert actual.tolist() == [[40, 1, 1], [42, 0, 1]]


def test_export_c_links_two_prefixes_into_cpp_program(
    controller_factories, tmp_path, compile_sources
):
    qcontrol.export(controller_factories["output-change"](), "c", prefix="oven").save(tmp_path)
    qcontrol.export(controller_factories["fixed"](), "c", prefix="Tank_2", float32=True).save(
        tmp_path
    )
    (tmp_path / "sketch.cpp").write_text(
        '#define HIGH 1\n#define LOW 0\n#include "oven_controller.h"\n'
        '#include "Tank_2_controller.c"\n'
        "int main() { oven_state a = {}; Tank_2_state b = {};\n"
        "return !(oven_update(&a, 5, 1) > OVEN_OUTPUT_LOW && Tank_2_update(&b, 5, 1) > 0); }\n"
    )
    compile_sources("cc", "-std=c99", "-c", "oven_controller.c")
    compile_sources("c++", "-std=c++11", "-o", "sketch", "sketch.cpp", "oven_controller.o")
    assert subprocess.run([tmp_path / "sketch"]).returncode == 0


def test_export_c_does_not_compile_with_fast_math(controller_factories, tmp_path, compile_sources):
    qcontrol.export(controller_factories["fixed"](), "c").save(tmp_path)
    with pytest.raises(AssertionError, match="without -ffast-math"):
        compile_sources("cc", "-ffast-math", "-c", "qc_controller.c")


def test_export_c_rejects_value_beyond_float32():
    with pytest.raises(InputError, match="too large for float32"):
        qcontrol.export(Controller(Gains(1e40), 1), "c", float32=True)
