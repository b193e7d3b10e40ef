"""Detect and fit valve stiction and backlash, as a hysteresis in front of the linear model."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
from scipy import optimize

from plants.arrays import Floats
from plants.jit import kernel
from qcontrol.identification.linear_search import Candidate
from qcontrol.identification.selection import (
    STRONG_EVIDENCE,
    LinearFits,
    compute_evidence,
    has_white_residual,
)
from qcontrol.identification.structures import FIRST_ORDER, INTEGRATING_LAG
from qcontrol.readers.process_log.identification_data import IdentificationData

_BAND_FRACTIONS = np.geomspace(0.005, 0.4, 20)  # of the input's range
_MIN_MOVES = 4  # with fewer, the valve's parameters could fit any gain at each step


@dataclass(frozen=True)
class Stiction:
    """The two-parameter stiction model of He, Wang, Pottmann and Qin (2007), in input units.

    Attributes
    ----------
    static_band : float
        The valve sticks until the command differs from its position by more than this.
    kinetic_band : float
        It then stops this far short of the command. For pure backlash the two bands are equal.
    initial_offset : float
        The position minus the command at the start of the log.
    """

    static_band: float
    kinetic_band: float
    initial_offset: float = 0.0

    def transform_input(self, data: IdentificationData) -> IdentificationData:
        """Return `data` with the valve position in place of the command."""
        positions = np.empty(len(data.input_levels))
        _simulate_valve(
            data.input_levels, self.static_band, self.kinetic_band, self.initial_offset, positions
        )
        return data.replace_input(data.switch_times, positions)


@kernel
def _simulate_valve(
    commands: Floats, static_band: float, kinetic_band: float, offset: float, positions: Floats
) -> None:
    position = commands[0] + offset
    for index in range(len(commands)):
        error = commands[index] - position
        if index and abs(error) > static_band:
            position = commands[index] - (kinetic_band if error > 0 else -kinetic_band)
        positions[index] = position


def fit_stiction(fits: LinearFits) -> Stiction | None:
    """Return the valve model if it explains significantly more than the linear model, or None."""
    data, structure = fits.selected.data, fits.selected.structure
    if not _has_reversals(data, _MIN_MOVES):
        return None
    # A zero or a second lag can imitate backlash, so the search also starts without them.
    simplest = INTEGRATING_LAG if structure.is_integrating else FIRST_ORDER
    # All models get a trend, because a drift also makes rising and falling steps differ.
    starts = {
        candidate.structure: replace(candidate, initial=replace(candidate.initial, has_trend=True))
        for candidate in fits.candidates
        if candidate.structure in (simplest, structure)
    }
    if not (trials := [trial for start in starts.values() if (trial := _fit_valve(start))]):
        return None
    stiction, candidate = min(trials, key=lambda trial: trial[1].error)
    linear = starts[structure].refine_dynamics()
    is_significant = compute_evidence(candidate, linear, 3) > 2 * STRONG_EVIDENCE
    # Three parameters can also absorb part of a disturbance, but they do not remove it.
    is_explained = candidate.error < 0.6 * linear.error or has_white_residual(candidate)
    has_same_sign = candidate.weights[0] * linear.weights[0] > 0
    return stiction if is_significant and is_explained and has_same_sign else None


def _has_reversals(data: IdentificationData, min_moves: int) -> bool:
    """Return whether the input moves often enough, in both directions, to show a hysteresis."""
    directions = np.sign(np.diff(data.input_levels))
    return bool(len(directions) >= min_moves and abs(directions.sum()) < len(directions))


def _fit_valve(linear: Candidate) -> tuple[Stiction, Candidate] | None:
    """Fit the valve and the dynamics alternately. Return None if the valve explains nothing."""
    candidate = linear
    for iteration in range(3):
        stiction, predicted_error = _search_bands(candidate, linear.data, is_coarse=not iteration)
        positions = stiction.transform_input(linear.data)
        if predicted_error > 0.97 * linear.error or not _has_reversals(positions, _MIN_MOVES - 1):
            return None
        candidate = replace(candidate, data=positions).refine_dynamics()
    return stiction, candidate


def _search_bands(
    candidate: Candidate, data: IdentificationData, is_coarse: bool
) -> tuple[Stiction, float]:
    """Return the best valve for the commands in `data`, and its error.

    The linear model is refitted to first order about `candidate`. The error is discontinuous in
    the static band, so the search is a grid, then Nelder-Mead unless `is_coarse` is set.
    """
    structure, dynamics = candidate.structure, candidate.dynamics
    jacobian = np.delete(candidate.compute_jacobian(), len(dynamics), axis=0)  # without the gain
    nuisance = np.linalg.qr(candidate.apply_prefilter(jacobian).T)[0].T
    switch_times, input_range = data.switch_times + dynamics[-1], float(np.ptp(data.input_levels))
    positions = np.empty(len(data.input_levels))

    def project_signal(signal: Floats) -> Floats:
        filtered = candidate.apply_prefilter(signal)
        return np.asarray(filtered - (nuisance @ filtered) @ nuisance)

    target = project_signal(data.output - data.output.mean())

    def decode_point(point: Floats) -> tuple[float, float, float]:
        band = input_range * float(np.exp(point[0]))
        return band, band * float(point[1]), band * float(point[2])

    def compute_error(point: Floats) -> float:
        _simulate_valve(data.input_levels, *decode_point(point), positions)
        deviations = positions - positions[0]
        responses = structure.compute_forced_responses(
            data.time, switch_times, deviations, dynamics
        )
        forced = project_signal(responses[0])
        residual = target - forced * (forced @ target) / (forced @ forced + 1e-300)
        return float(np.sqrt(np.mean(residual**2)))

    grid = np.array([*itertools.product(np.log(_BAND_FRACTIONS), (1, 0.5, 0), (0, -0.9, 0.9))])
    point = min(grid, key=compute_error)
    if not is_coarse:
        bounds = optimize.Bounds(np.array([np.log(1e-3), 0, -1]), np.array([np.log(0.45), 1, 1]))
        steps = np.diag([-0.12, 0.25 - 0.5 * (point[1] > 0.5), 0.4 - 0.8 * (point[2] > 0)])
        point = optimize.minimize(
            compute_error,
            point,
            method="Nelder-Mead",
            bounds=bounds,
            options={
                "initial_simplex": np.vstack([point, point + steps]),
                "maxfev": 120,
                "fatol": 1e-4 * candidate.error,
            },
        ).x
    return Stiction(*decode_point(point)), compute_error(point)
