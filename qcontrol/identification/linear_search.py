"""Variable-projection fits of the linear structures, with a global search over the dead time."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy import fft, optimize

from plants.arrays import Floats
from qcontrol.identification.disturbance_model import Prefilter
from qcontrol.identification.structures import (
    FIRST_ORDER,
    INTEGRATING,
    INTEGRATING_LAG,
    INTEGRATING_ZERO,
    SECOND_ORDER,
    SECOND_ORDER_ZERO,
    InitialCondition,
    Structure,
)
from qcontrol.readers.process_log.identification_data import IdentificationData

_GRID_SEARCH_ROWS = 2048
_DAMPING_RATIOS = (0.1, 0.35, 1.0, 2.0)
_STRUCTURE_WITH_ZERO = {SECOND_ORDER: SECOND_ORDER_ZERO, INTEGRATING_LAG: INTEGRATING_ZERO}

# Dynamics vectors to refine, by structure and by whether the initial state is free.
type InitialGuesses = dict[tuple[Structure, bool], list[Floats]]


@dataclass(frozen=True, eq=False)
class Candidate:
    """A structure with fixed dynamics, and its least-squares weights on some data.

    `prefilter` whitens the residuals before they are squared.
    `instruments` holds the orthonormal rows onto which they are then projected. A nonzero
    `gain_sign` constrains the sign of the gain.
    """

    structure: Structure
    initial: InitialCondition
    dynamics: Floats
    data: IdentificationData
    prefilter: Prefilter | None = None
    gain_sign: int = 0
    instruments: Floats | None = None

    @functools.cached_property
    def basis(self) -> Floats:
        """The basis responses, as rows."""
        return self.structure.build_basis(self.data, self.dynamics, self.initial)

    @functools.cached_property
    def _unconstrained_weights(self) -> Floats:
        return self._solve_weights(self.basis)

    @property
    def has_valid_sign(self) -> bool:
        """Whether the least-squares gain satisfies `gain_sign`."""
        return bool(self.gain_sign * self._unconstrained_weights[0] >= 0)

    @functools.cached_property
    def weights(self) -> Floats:
        """The weight of each basis response."""
        forced_count = self.structure.forced_count
        if self.has_valid_sign:
            weights = self._unconstrained_weights.copy()
        else:  # the constrained optimum is a gain of 0; a negligible one keeps the model defined
            forced = np.eye(1, forced_count)[0] * -1e-6 * self._unconstrained_weights[0]
            weights = np.concatenate([forced, self._solve_weights(self.basis[forced_count:])])
        weights[forced_count] += self.data.output.mean()
        return weights

    def _solve_weights(self, basis: Floats) -> Floats:
        target = self.data.output - self.data.output.mean()
        return solve_least_squares(self.apply_weighting(basis), self.apply_weighting(target))

    @functools.cached_property
    def residual(self) -> Floats:
        """The measured output minus the simulated output."""
        return self.data.output - self.weights @ self.basis

    @functools.cached_property
    def simulation_weights(self) -> Floats:
        """`weights`, with the offset and the initial state refitted without the prefilter.

        A prefilter suppresses low frequencies, so it leaves them poorly determined.
        """
        if not self.prefilter:
            return self.weights
        count, weights = self.structure.forced_count, self.weights.copy()
        weights[count:] += solve_least_squares(self.basis[count:], self.residual)
        return weights

    @property
    def simulation_error(self) -> Floats:
        """The measured output minus the output simulated with `simulation_weights`."""
        return self.data.output - self.simulation_weights @ self.basis

    @functools.cached_property
    def error(self) -> float:
        """The RMS of the weighted residual, which the fit minimizes."""
        return math.sqrt(np.mean(self.apply_weighting(self.residual) ** 2))

    @property
    def parameter_count(self) -> int:
        """The number of estimated parameters."""
        return len(self.dynamics) + len(self.weights)

    @property
    def response_time(self) -> float:
        """The dead time plus the sum of the lags, or plus the time constant if underdamped."""
        lags = np.exp(self.dynamics[:-1])
        total_lag = lags[0] * max(1, 2 * lags[1]) if len(lags) == 2 else lags.sum()
        return float(self.dynamics[-1] + total_lag)

    def apply_prefilter(self, signals: Floats) -> Floats:
        """Filter `signals` along the last axis."""
        return self.prefilter.filter_signals(signals) if self.prefilter else signals

    def apply_weighting(self, signals: Floats) -> Floats:
        """Filter `signals`, and return their coordinates along the instruments if there are any."""
        filtered = self.apply_prefilter(signals)
        return filtered if self.instruments is None else filtered @ self.instruments.T

    def compute_initial_state_ratio(self) -> float:
        """Return the standard deviation of the free response over that of the forced response."""
        structure = self.structure
        # An integrator's ramp is the response to the first input, so it counts as forced.
        has_ramp = structure.is_integrating and self.initial.has_input_bias
        count = structure.forced_count + 1 + has_ramp
        weights, basis = self.simulation_weights, self.basis
        forced, free = weights[:count] @ basis[:count], weights[count:] @ basis[count:]
        return float(free.std() / (forced.std() + 1e-300))

    def compute_jacobian(self) -> Floats:
        """Return the simulation's derivatives by the dynamics and by the weights, as rows."""
        steps = np.diag([*[1e-5] * self.structure.lag_count, 1e-2 * self.data.dt])
        differences = np.array(
            [replace(self, dynamics=self.dynamics + step).basis - self.basis for step in steps]
        )
        return np.vstack([self.weights @ differences / steps.sum(axis=1)[:, None], self.basis])

    def refine_dynamics(self) -> Candidate:
        """Return the candidate at the nearest local optimum."""
        data, lag_count = self.data, self.structure.lag_count
        lower = [*np.log([data.dt / 20, 0.01])[:lag_count], 0.0]
        upper = [*np.log([data.duration * 100, 30])[:lag_count], data.max_dead_time / data.dt]
        units = np.array([*[1.0] * lag_count, data.dt])
        norm = np.linalg.norm(self.apply_weighting(self.residual)) + 1e-9 * np.ptp(data.output)

        def compute_residual(point: Floats) -> Floats:
            return self.apply_weighting(replace(self, dynamics=point * units).residual) / norm

        # A guess on the bound of zero dead time would stay there.
        guess = np.clip(self.dynamics / units, np.add(lower, 0.05), np.subtract(upper, 0.05))
        solution = optimize.least_squares(
            compute_residual,
            guess,
            bounds=(lower, upper),
            x_scale=[*[1.0] * lag_count, max(1.0, guess[-1] / 4)],
            ftol=1e-6,
            xtol=1e-7,
            max_nfev=40,
        )
        dynamics = solution.x * units
        if solution.x[-1] < 1e-3:
            dynamics[-1] = 0.0
        return min(replace(self, dynamics=dynamics), self, key=lambda candidate: candidate.error)


def solve_least_squares(basis: Floats, target: Floats) -> Floats:
    """Return the least-squares weights of the rows of `basis`, which may be rank-deficient."""
    gram = basis @ basis.T
    norms = np.sqrt(gram.diagonal()) + 1e-150
    normalized_gram = gram / np.outer(norms, norms) + 1e-13 * np.eye(len(gram))
    return np.asarray(np.linalg.solve(normalized_gram, basis @ target / norms) / norms)


def refine_best(candidates: Iterable[Candidate], count: int = 2) -> Candidate:
    """Refine the `count` best candidates, and return the best result."""
    ranked = sorted(candidates, key=_compute_penalized_error)
    refined = (candidate.refine_dynamics() for candidate in ranked[:count])
    return min(refined, key=_compute_penalized_error)


def _compute_penalized_error(candidate: Candidate) -> float:
    # Under a periodic input, a dead time longer by one period fits equally. Prefer the shorter.
    return candidate.error * (1 + 0.05 * float(candidate.dynamics[-1]) / candidate.data.duration)


def search_grid(data: IdentificationData) -> dict[int, InitialGuesses]:
    """Evaluate a grid of lags at every dead time, and return the best few of each structure.

    The keys are the sign of the gain, and 0 for either sign.
    """
    guesses: dict[int, InitialGuesses] = {sign: defaultdict(list) for sign in (-1, 0, 1)}
    for window in _generate_windows(data):
        row_count = min(_GRID_SEARCH_ROWS, round(window.duration / window.dt) + 1)
        time = np.linspace(0, window.duration, row_count)
        output = np.interp(time, window.time, window.output)
        trials_by_key = defaultdict(list)
        for structure, lags in _generate_lag_grid(time[1], window.duration):
            for sign, key, error, shift in _search_dead_time(window, time, output, structure, lags):
                trials_by_key[sign, key].append((error, shift * time[1], lags))
        for (sign, key), trials in trials_by_key.items():
            best: list[Floats] = []
            for _, dead_time, lags in sorted(trials, key=lambda trial: trial[0]):
                dynamics = np.array([*lags, dead_time])
                if all(_is_distinct(dynamics, other, time[1]) for other in best):
                    best.append(dynamics)
                if len(best) == 3:
                    break
            guesses[sign][key] += best
    return guesses


def _is_distinct(dynamics: Floats, other: Floats, dt: float) -> bool:
    """Return whether two dynamics vectors are likely to converge to different local minima."""
    distance = np.abs(dynamics - other)
    dead_time_tolerance = 2 * dt + 0.4 * max(dynamics[-1], other[-1])
    return bool(distance[-1] > dead_time_tolerance or (distance[:-1] > 1.5).any())


def _generate_windows(data: IdentificationData) -> Iterator[IdentificationData]:
    """Yield the decimated data, then shorter windows that resolve faster dynamics."""
    windows, block_size = [data.select_window(_GRID_SEARCH_ROWS, len(data))], 1
    while 3 * block_size * _GRID_SEARCH_ROWS < len(data):
        windows.append(data.select_window(_GRID_SEARCH_ROWS, block_size))
        block_size *= 20
    if len(data.segment_boundaries):
        edges = [0, *data.segment_boundaries, len(data)]
        segments = [data.slice_rows(*pair) for pair in itertools.pairwise(edges)]
        longest = max(segments, key=lambda segment: len(segment) * (len(segment.input_levels) > 1))
        if len(longest) >= 20 and longest.duration > 0:
            windows.append(longest.select_window(_GRID_SEARCH_ROWS, len(longest)))
    yield from (
        window for window in windows if window is windows[0] or len(window.input_levels) > 1
    )


def _generate_lag_grid(dt: float, duration: float) -> Iterator[tuple[Structure, Floats]]:
    yield INTEGRATING, np.empty(0)
    for log_lag in np.arange(math.log(dt / 2), math.log(2 * duration), 0.6):
        yield FIRST_ORDER, np.array([log_lag])
        yield INTEGRATING_LAG, np.array([log_lag])
        for damping in _DAMPING_RATIOS if dt < math.exp(log_lag) < duration / 2 else ():
            for offset in (0.0, 0.2, 0.4) if damping < 0.2 else (0.0,):  # a resonance is narrow
                yield SECOND_ORDER, np.array([log_lag + offset, math.log(damping)])


def _search_dead_time(
    data: IdentificationData, time: Floats, output: Floats, structure: Structure, lags: Floats
) -> Iterator[tuple[int, tuple[Structure, bool], float, int]]:
    """Yield each gain sign's minimum squared error over all dead times, and that one in samples.

    A dead time only shifts the forced responses, so one FFT cross-correlates them at every shift.
    """
    variants = [structure]
    if structure in _STRUCTURE_WITH_ZERO:
        variants.append(_STRUCTURE_WITH_ZERO[structure])
    deviations = data.input_levels - data.input_levels[0]
    forced = structure.compute_forced_responses(time, data.switch_times, deviations, lags)
    forced = forced[: len(variants)]
    unshifted = [np.ones(len(time)), *structure.compute_free_responses(time, 0.0, lags)]
    axes = np.linalg.qr(np.array(unshifted + [time] * structure.is_integrating).T)[0].T
    output = output - output.mean()
    size = fft.next_fast_len(2 * len(time), real=True)
    shift_count = int(data.max_dead_time / time[1]) + 1
    spectra = fft.rfft(np.vstack([output, axes]), size) * fft.rfft(forced, size).conj()[:, None]
    products = fft.irfft(spectra, size)[..., :shift_count]
    energy = np.cumsum(forced[:, None] * forced, axis=-1)[..., ::-1][..., :shift_count]
    penalty = 1 + 0.1 * np.arange(shift_count) / len(time)
    for has_free_state in (False, True):
        axis_count = len(axes) if has_free_state else 1
        overlap, projection = products[:, 1 : 1 + axis_count], axes[:axis_count] @ output
        gram = energy * (1 + 1e-9) - (overlap[:, None] * overlap).sum(axis=2) + 1e-300
        correlation = products[:, 0] - projection @ overlap
        first_pivot = np.maximum(gram[0, 0], 1e-9 * energy[0, 0, 0] + 1e-300)
        error = output @ output - projection @ projection - correlation[0] ** 2 / first_pivot
        gain = correlation[0] / first_pivot
        for variant in variants:
            if variant.has_zero:
                factor = gram[0, 1] / first_pivot
                second_pivot = np.maximum(
                    gram[1, 1] - factor * gram[0, 1], 1e-9 * energy[1, 1, 0] + 1e-300
                )
                zero_correlation = correlation[1] - factor * correlation[0]
                error = error - zero_correlation**2 / second_pivot
                gain = gain - factor * zero_correlation / second_pivot
            key, penalized = (variant, has_free_state), error * penalty
            shift = int(penalized.argmin())
            sign = 1 if gain[shift] > 0 else -1
            yield 0, key, error[shift], shift
            yield sign, key, error[shift], shift
            penalized = np.where(sign * gain < 0, penalized, np.inf)
            shift = int(penalized.argmin())
            yield -sign, key, error[shift] if sign * gain[shift] < 0 else math.inf, shift
