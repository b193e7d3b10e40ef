"""Instrumental-variable estimation of a closed loop, with the setpoint as the instrument."""

import math
from dataclasses import replace

import numpy as np

from plants.arrays import Floats
from qcontrol.identification.linear_search import Candidate, solve_least_squares
from qcontrol.readers.process_log.identification_data import IdentificationData

_DELAY_RATIO = 1.25


def has_setpoint_excitation(data: IdentificationData) -> bool:
    """Return whether the logged setpoint changes, other than by tracking the output."""
    if data.setpoint is None or not np.ptp(data.setpoint):
        return False
    setpoint_changes, output_changes = np.diff(data.setpoint), np.diff(data.output)
    # In manual mode, many controllers copy the measurement to the setpoint.
    is_moving = setpoint_changes != 0
    is_copied = np.abs(setpoint_changes - output_changes) <= 0.1 * np.abs(setpoint_changes)
    return bool(np.mean(is_copied[is_moving]) < 0.5)


def build_instruments(candidate: Candidate) -> Floats:
    """Return an orthonormal basis, as rows, of the signals that are independent of disturbances.

    It spans moving averages of the setpoint over geometrically growing ranges of delays, which
    approximate any closed-loop response to it, and the candidate's initial-condition responses.
    """
    data = candidate.data
    assert data.setpoint is not None
    integral = np.concatenate([[0], np.cumsum(data.setpoint - data.setpoint[0])])
    max_delay = min(len(data) / 2, 20 * (candidate.response_time / data.dt + 2))
    exponents = np.arange(math.log(max_delay, _DELAY_RATIO))
    delays = np.unique(np.round([0, *_DELAY_RATIO**exponents]).astype(int))
    indices = np.maximum(np.arange(1, len(data) + 1) - delays[:, np.newaxis], 0)
    averages = np.diff(integral[indices], axis=0)
    decays = np.exp(-data.time / (data.dt * 2.0 ** np.arange(math.log2(max_delay)))[:, np.newaxis])
    exogenous = candidate.basis[candidate.structure.forced_count :]
    signals = candidate.apply_prefilter(np.vstack([averages, decays, exogenous, data.time]))
    signals = signals / (np.linalg.norm(signals, axis=1, keepdims=True) + 1e-300)
    _, singular_values, basis = np.linalg.svd(signals, full_matrices=False)
    return np.asarray(basis[singular_values > 1e-8 * singular_values[0]])


def refine_with_instruments(candidate: Candidate, instruments: Floats) -> Candidate:
    """Return the two-stage least-squares estimate nearest to `candidate`."""
    return replace(candidate, instruments=instruments).refine_dynamics()


def compute_instrumented_error(candidate: Candidate) -> float:
    """Return an upper confidence bound on the relative error in the response to the instruments.

    Disturbances count only through their chance correlation with the instruments.
    """
    instruments = candidate.instruments
    assert instruments is not None
    count, forced_count = len(instruments), candidate.structure.forced_count
    residual = candidate.apply_prefilter(candidate.residual)
    explained = float(np.sum((instruments @ residual) ** 2))
    variance = float(residual @ residual - explained) / max(len(residual) - count, 1)
    # For a correct model, explained / variance is chi-squared with `count` degrees of freedom.
    squared_error = max(explained - count * variance, 0) + math.sqrt(2 * count) * variance
    basis = candidate.apply_weighting(candidate.basis)
    forced, exogenous = (
        candidate.weights[:forced_count] @ basis[:forced_count],
        basis[forced_count:],
    )
    forced = forced - solve_least_squares(exogenous, forced) @ exogenous
    return math.sqrt(squared_error / (forced @ forced + 1e-300))
