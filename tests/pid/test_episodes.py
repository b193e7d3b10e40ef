"""A batch of episodes in lanes must give the results of the scalar step."""

import numpy as np
import pytest

import plants
from qcontrol import Discretizer
from qcontrol.pid import Controller, Gains, Nonidealities, law, simulate
from qcontrol.pid.gain_table import NO_TABLE, GainTable
from qcontrol.pid.simulation import closed_loop
from qcontrol.pid.simulation.episodes import run_episodes

DT, SAMPLE_COUNT, START = 0.2, 120, 0.3
TABLE = GainTable(
    Discretizer([[-1, -0.1, 0.02, 0.1, 1], [-1, 0, 1]], law.AXIS_NAMES[:2]),
    np.random.default_rng(0).uniform(0.5, 2, (8, 3)),
    0.01,
    0.01,
)


def run_batch(process, controller, hardware, targets, cost_weights):
    table, limits = controller.table or NO_TABLE, controller.limits
    parameters = closed_loop.pack_parameters(
        controller.gains, DT, limits, table, 0, hardware, cost_weights
    )
    sampled = process.discretize_at_steady_state(DT, np.full(len(targets), START))
    states = closed_loop.build_initial_states(sampled, START, targets, 0, 0, limits)
    noise, entries = np.zeros((len(targets), SAMPLE_COUNT)), [closed_loop.TRUE_OUTPUT]
    return run_episodes(process.kernels.advance_lanes, parameters, table, states, noise, entries)


@pytest.mark.parametrize("name", ["first-order", "conical-tank"])
@pytest.mark.parametrize(
    ("table", "is_clamped", "hardware"),
    [
        (None, False, Nonidealities()),
        (TABLE, False, Nonidealities()),
        (None, True, Nonidealities(rate_limit=0.3, dead_band=0.02, resolution=0.01)),
    ],
)
def test_run_episodes_matches_simulate(name, table, is_clamped, hardware):
    process, targets = plants.named_process(name), np.linspace(0.06, 0.9, 39)
    controller = Controller(Gains(3, 0.6, 0.5, clamped_integral=is_clamped), DT, (0, 1), table)
    _, trace = run_batch(process, controller, hardware, targets, closed_loop.CostWeights())
    for target, outputs in zip(targets, trace[0], strict=True):
        options = {"setpoint": float(target), "start": START, "hardware": hardware}
        response = simulate(process, controller, (SAMPLE_COUNT - 1) * DT, **options)
        np.testing.assert_array_equal(outputs, response.output)


def test_run_episodes_ends_only_diverged_lanes():
    process, controller = plants.named_process("first-order"), Controller(Gains(25, 1), DT)
    targets = START + np.array([0, 0.01, 1e-9, 1])
    cost_weights = closed_loop.CostWeights(divergence_threshold=5, divergence_cost=1e6)
    (iae, _, cost), trace = run_batch(process, controller, Nonidealities(), targets, cost_weights)
    assert np.floor(iae / 1e6).tolist() == [0, 1, 0, 1]
    np.testing.assert_array_equal(cost, iae)
    nan_counts = np.isnan(trace[0]).sum(axis=1)
    assert nan_counts[0] == nan_counts[2] == 0 < nan_counts[1] < nan_counts[3]
