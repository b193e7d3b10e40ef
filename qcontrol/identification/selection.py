"""Fit every linear structure, and select one by the Bayesian information criterion (BIC)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np

from plants.arrays import Floats
from qcontrol.identification.disturbance_model import Prefilter, fit_prefilter
from qcontrol.identification.linear_search import (
    Candidate,
    InitialGuesses,
    refine_best,
    search_grid,
)
from qcontrol.identification.residuals import compute_effective_sample_size
from qcontrol.identification.structures import (
    FIRST_ORDER,
    FREE_STATE,
    INTEGRATING,
    INTEGRATING_LAG,
    INTEGRATING_ZERO,
    SECOND_ORDER,
    SECOND_ORDER_ZERO,
    STEADY_STATE,
    InitialCondition,
    Structure,
)
from qcontrol.readers.process_log.identification_data import IdentificationData

ERROR_FLOOR = 1e-4  # relative to the output's standard deviation; smaller errors count as equal
_MAX_ESTIMATION_ROWS = 20_000
STRONG_EVIDENCE, DECISIVE_EVIDENCE = 6.0, 30.0  # BIC differences
_OPPOSITE_SIGN_ERROR_RATIO = 3  # wide, because a controller of the wrong sign is always unstable
_STRUCTURES_WITHOUT_ZERO = (FIRST_ORDER, SECOND_ORDER, INTEGRATING, INTEGRATING_LAG)


@dataclass(frozen=True)
class Constraints:
    """What is known about the process before the fit.

    Attributes
    ----------
    gain_sign : int
        1 or -1, or 0 if it is unknown.
    kind : str or None
        The model structure to select.
    is_initially_steady : bool
        The log starts at the steady state of its first input level.
    """

    gain_sign: int = 0
    kind: str | None = None
    is_initially_steady: bool = False


@dataclass(frozen=True)
class LinearFits:
    """The fit of each structure to `data`, or to the same window of it if it is long.

    `opposite` is the best fit whose gain has the other sign, unless that is far worse.
    """

    data: IdentificationData
    constraints: Constraints
    guesses: dict[int, InitialGuesses]
    candidates: list[Candidate]
    selected: Candidate
    opposite: Candidate | None

    @property
    def is_sign_ambiguous(self) -> bool:
        """Whether the data does not reject the best fit of the opposite sign."""
        selected, opposite = self.selected, self.opposite
        if not opposite:
            return False
        data, dead_time = selected.data, max(selected.dynamics[-1], opposite.dynamics[-1])
        if opposite.initial.has_prior_input and dead_time < data.duration / 4:
            # Under a periodic input, a sign change equals half a period of dead time. Only rows
            # that respond to unlogged inputs would differ, so they are no evidence.
            is_late = data.time >= dead_time
            late = replace(data, time=data.time[is_late], output=data.output[is_late])
            selected, opposite = (
                replace(candidate, data=late).refine_dynamics()
                for candidate in (selected, opposite)
            )
        return (
            opposite.error < _OPPOSITE_SIGN_ERROR_RATIO * selected.error
            and compute_evidence(selected, opposite) < DECISIVE_EVIDENCE
        )

    @property
    def rejected_kinds(self) -> frozenset[str]:
        """The kinds that are implausible, although noise may keep their RMSE close.

        They violate the sign constraint, or BIC rejects their integrator or the sign of their gain.
        """
        selected = self.selected

        def is_rejected(candidate: Candidate) -> bool:
            adds_integrator = candidate.structure.is_integrating > selected.structure.is_integrating
            is_opposite = candidate.weights[0] * selected.weights[0] < 0
            return not candidate.has_valid_sign or (
                (adds_integrator or is_opposite)
                and compute_evidence(selected, candidate) > DECISIVE_EVIDENCE
            )

        return frozenset(
            candidate.structure.kind for candidate in filter(is_rejected, self.candidates)
        )


def fit_linear(data: IdentificationData, constraints: Constraints) -> LinearFits:
    """Fit every structure by its output error, and select the simplest that is not rejected."""
    guesses = search_grid(data)
    window = data
    if len(data) > _MAX_ESTIMATION_ROWS:
        window = _select_estimation_window(data, guesses[0])
    return _fit_and_select(data, window, constraints, guesses)


def fit_closed_loop(fits: LinearFits, constraints: Constraints) -> LinearFits:
    """Refit by the prediction-error method, with an autoregressive disturbance model.

    Feedback correlates the input with disturbances, which biases an output-error fit towards the
    controller's inverse. The innovations of the disturbances are independent of past inputs.
    """
    window, sign = fits.selected.data, constraints.gain_sign
    # A larger structure could imitate the disturbance with its free response.
    first_order = fits.candidates[0]
    prefilter = fit_prefilter(
        first_order.residual if sign * first_order.weights[0] >= 0 else window.output
    )
    guesses = search_grid(_filter_data(window, prefilter))
    for guess_sign, by_structure in guesses.items():
        for key, vectors in by_structure.items():
            vectors += fits.guesses[guess_sign][key]
    initial = STEADY_STATE if constraints.is_initially_steady else FREE_STATE
    # A controller keeps moving the input during a gap.
    initial = replace(initial, has_segment_states=len(window.segment_boundaries) > 0)
    for _ in range(2):
        best = refine_best(
            Candidate(structure, initial, dynamics, window, prefilter, sign)
            for structure in (*_STRUCTURES_WITHOUT_ZERO, SECOND_ORDER_ZERO)
            for dynamics in guesses[sign][structure, True]
        )
        for has_free_state in (False, True):
            guesses[sign][best.structure, has_free_state].append(best.dynamics)
        prefilter = fit_prefilter(best.simulation_error)
    # Without disturbances, the iteration may stop at a filter that only hides its own model error.
    if sign * fits.selected.weights[0] >= 0:
        prefilter = min(prefilter, fit_prefilter(fits.selected.residual), key=attrgetter("bic"))
        for has_free_state in (False, True):
            guesses[sign][fits.selected.structure, has_free_state].append(fits.selected.dynamics)
    return _fit_and_select(fits.data, window, constraints, guesses, prefilter, initial)


def is_sign_reversed_by_whitening(selected: Candidate) -> bool:
    """Return whether a gain of the other sign fits better once slow disturbances are filtered out.

    An output-error fit can match a disturbance by chance, with a long dead time and either sign.
    """
    data = selected.data
    if (
        selected.prefilter
        or selected.error < 0.03 * data.output.std()
        or has_white_residual(selected)
    ):
        return False
    prefilter = fit_prefilter(selected.residual)
    whitened = replace(selected, prefilter=prefilter, gain_sign=int(np.sign(selected.weights[0])))
    opposite = _fit_opposite_sign(whitened, search_grid(_filter_data(data, prefilter)))
    return bool(opposite and opposite.error < whitened.refine_dynamics().error)


def _filter_data(data: IdentificationData, prefilter: Prefilter) -> IdentificationData:
    """Filter the input and the output alike, which leaves their transfer function unchanged."""
    signals = np.array([data.sample_input(data.time), data.output])
    inputs, outputs = prefilter.filter_signals(signals - signals[:, :1])
    time = data.time[-len(outputs) :]
    return IdentificationData.from_samples(time, outputs, time, inputs)


def _fit_and_select(
    data: IdentificationData,
    window: IdentificationData,
    constraints: Constraints,
    guesses: dict[int, InitialGuesses],
    prefilter: Prefilter | None = None,
    initial: InitialCondition | None = None,
) -> LinearFits:
    allowed_guesses = guesses[constraints.gain_sign]
    candidates = _fit_structures(window, constraints, allowed_guesses, prefilter, initial)
    eligible = [
        candidate
        for candidate in candidates
        if constraints.kind in (None, candidate.structure.kind)
        or (constraints.kind == "nonlinear" and not candidate.structure.is_integrating)
    ]
    valid = [candidate for candidate in eligible if candidate.has_valid_sign]
    selected = _select_by_bic(valid or eligible)
    opposite = _fit_opposite_sign(selected, guesses)
    return LinearFits(data, constraints, guesses, candidates, selected, opposite)


def _fit_opposite_sign(selected: Candidate, guesses: dict[int, InitialGuesses]) -> Candidate | None:
    """Return the best fit whose gain has the other sign, or None if it cannot compete.

    Structures with a zero are excluded: with a slow enough pole, they fit any log with either sign.
    """
    sign = -1 if selected.weights[0] > 0 else 1
    is_free = replace(selected.initial, has_segment_states=False) != STEADY_STATE
    initial = replace(FREE_STATE, has_segment_states=selected.initial.has_segment_states)
    template = replace(selected, gain_sign=sign, initial=initial if is_free else selected.initial)
    best = min(
        (
            replace(template, structure=structure, dynamics=dynamics)
            for structure in _STRUCTURES_WITHOUT_ZERO
            for dynamics in guesses[sign][structure, is_free]
        ),
        key=lambda candidate: candidate.error,
    )
    output_deviation = np.std(selected.apply_prefilter(selected.data.output))
    if not best.has_valid_sign or best.error > max(3 * selected.error, 0.4 * output_deviation):
        return None
    return best.refine_dynamics()


def _select_estimation_window(
    data: IdentificationData, guesses: InitialGuesses
) -> IdentificationData:
    """Decimate long data as far as its dynamics allow, then truncate it if it is still too long."""
    candidates = (
        Candidate(structure, FREE_STATE, dynamics, data)
        for structure in (FIRST_ORDER, INTEGRATING)
        for dynamics in guesses[structure, True]
    )
    best = min(candidates, key=lambda candidate: candidate.error)
    time_scale = best.response_time
    if best.structure.is_integrating:  # it has no lag, and its slope shows over a hold interval
        hold_time = float(np.median(np.diff(data.switch_times[1:], append=data.duration)))
        time_scale = max(time_scale, hold_time / 40)
    return data.select_window(_MAX_ESTIMATION_ROWS, int(time_scale / data.dt / 40))


def _fit_structures(
    data: IdentificationData,
    constraints: Constraints,
    guesses: InitialGuesses,
    prefilter: Prefilter | None,
    fixed_initial: InitialCondition | None,
) -> list[Candidate]:
    def fit_structure(
        structure: Structure, initial: InitialCondition, *extra_guesses: Floats, count: int = 2
    ) -> Candidate:
        vectors = [*guesses[structure, initial != STEADY_STATE], *extra_guesses]
        return refine_best(
            (
                Candidate(structure, initial, dynamics, data, prefilter, constraints.gain_sign)
                for dynamics in vectors
            ),
            count,
        )

    def select_initial_condition(
        structure: Structure, conditions: list[InitialCondition]
    ) -> Candidate:
        if fixed_initial:
            return fit_structure(structure, fixed_initial)
        states = [STEADY_STATE, FREE_STATE]
        if constraints.is_initially_steady:
            conditions, states = [], [STEADY_STATE]
        if len(data.segment_boundaries):
            conditions = conditions + [replace(state, has_segment_states=True) for state in states]
        steady = fit_structure(structure, STEADY_STATE)
        alternatives = [
            fit_structure(structure, initial, steady.dynamics, count=1 + (initial == FREE_STATE))
            for initial in conditions
        ]
        supported = (free for free in alternatives if _needs_initial_state(free, steady))
        return _select_by_bic([steady, *supported])

    def fit_family(
        base: Structure, extended: Structure, partial: InitialCondition
    ) -> list[Candidate]:
        # The initial condition is selected on the largest structure; on a smaller one it would
        # compensate for a missing lag or zero.
        without_zero, with_zero = (
            select_initial_condition(structure, [partial, FREE_STATE])
            for structure in (base, extended)
        )
        if constraints.kind != extended.kind and not _needs_zero(with_zero, without_zero):
            return [without_zero]
        return [fit_structure(base, with_zero.initial, without_zero.dynamics), with_zero]

    second_order, *second_order_zero = fit_family(
        SECOND_ORDER, SECOND_ORDER_ZERO, InitialCondition(has_prior_input=True)
    )
    initial = second_order.initial
    first_order = fit_structure(FIRST_ORDER, initial, count=3)
    second_order = fit_structure(
        SECOND_ORDER, initial, second_order.dynamics, *_split_dead_time(first_order.dynamics)
    )
    integrating_family = fit_family(
        INTEGRATING_LAG, INTEGRATING_ZERO, InitialCondition(has_input_bias=True)
    )
    integrating = fit_structure(INTEGRATING, integrating_family[0].initial)
    return [first_order, second_order, *second_order_zero, integrating, *integrating_family]


def _split_dead_time(first_order: Floats) -> Iterator[Floats]:
    """Yield second-order dynamics that convert part of a first-order dead time to a lag."""
    slow_lag, dead_time = math.exp(first_order[0]), first_order[1]
    for fast_lag in (max(dead_time / 2, slow_lag / 1000), slow_lag / 1000):
        lag = math.sqrt(slow_lag * fast_lag)
        damping = (slow_lag + fast_lag) / 2 / lag
        yield np.array([math.log(lag), math.log(damping), max(dead_time - fast_lag, 0)])


def _needs_zero(extended: Candidate, base: Candidate) -> bool:
    """Return whether a zero is needed: it neither cancels a pole nor only fits a drift."""
    if compute_evidence(extended, base) < STRONG_EVIDENCE:
        return False
    duration = extended.data.duration
    if extended.structure.is_integrating:  # a positive or very long lead only mimics a lag
        lead = extended.structure.compute_parameters(extended.dynamics, extended.weights)["lead"]
        return -duration / 4 < lead < 0
    if extended.prefilter:  # the disturbance model accounts for any drift
        return extended.response_time < 2 * duration
    return extended.response_time < duration / 2 and _outperforms_trend(extended, base)


def _needs_initial_state(free: Candidate, steady: Candidate) -> bool:
    """Return whether the data shows that the log does not start at steady state."""
    if compute_evidence(free, steady) < STRONG_EVIDENCE:
        return False
    steady_variance = _compute_gain_variance(replace(free, initial=STEADY_STATE))
    if _compute_gain_variance(free) > 1e4 * steady_variance:
        return False  # the initial state is collinear with the only step
    data = steady.data
    baseline = data.output[data.time <= data.switch_times[min(1, len(data.switch_times) - 1)]]
    has_baseline = len(baseline) >= 5
    is_steady = (
        has_baseline
        and not free.initial.has_segment_states
        and np.std(baseline) <= np.std(np.diff(baseline))
    )
    if len(data.input_levels) <= 2 and (is_steady or not has_baseline):
        return False  # with one step, a free initial state could fit any response
    if 2 * free.error < steady.error or has_white_residual(free):
        return True
    return not is_steady and (free.structure.is_integrating or _outperforms_trend(free, steady))


def has_white_residual(candidate: Candidate) -> bool:
    """Return whether the prefiltered residual has little autocorrelation."""
    residual = candidate.apply_prefilter(candidate.residual)
    return compute_effective_sample_size(residual) > len(residual) / 3


def _outperforms_trend(extended: Candidate, base: Candidate) -> bool:
    """Return whether the extra parameters explain more than a linear trend would."""
    if has_white_residual(extended):
        return True
    extended, base = (
        replace(candidate, initial=replace(candidate.initial, has_trend=True)).refine_dynamics()
        for candidate in (extended, base)
    )
    has_evidence = compute_evidence(extended, base) > STRONG_EVIDENCE
    return has_evidence and 1.1 * extended.error < base.error


def compute_evidence(candidate: Candidate, alternative: Candidate, extra_count: int = 0) -> float:
    """Return the BIC difference in favor of `candidate` with `extra_count` more parameters."""
    return _compute_bic(alternative, candidate) - _compute_bic(candidate, candidate, extra_count)


def _compute_gain_variance(candidate: Candidate) -> float:
    forced, others = candidate.basis[0], candidate.basis[1:]
    orthogonal = forced - np.linalg.lstsq(others.T, forced)[0] @ others
    return 1 / float(orthogonal @ orthogonal + 1e-300)


def _compute_bic(candidate: Candidate, reference: Candidate, extra_count: int = 0) -> float:
    """Return the BIC, with the effective sample size of the residuals of `reference`."""
    sample_size = compute_effective_sample_size(reference.apply_prefilter(reference.residual))
    floor = ERROR_FLOOR * float(np.std(candidate.apply_prefilter(candidate.data.output)))
    error = max(candidate.error, floor)
    return 2 * sample_size * math.log(error) + (candidate.parameter_count + extra_count) * math.log(
        sample_size
    )


def _select_by_bic(candidates: list[Candidate]) -> Candidate:
    best = min(candidates, key=lambda candidate: candidate.error)
    return min(candidates, key=lambda candidate: _compute_bic(candidate, best))
