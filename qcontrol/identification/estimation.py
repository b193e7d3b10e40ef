"""The identification procedure: test how the log was recorded, and estimate accordingly."""

import math
from dataclasses import dataclass, replace

import numpy as np

from plants.arrays import Floats
from qcontrol.identification import feedback
from qcontrol.identification.disturbance_model import fit_prefilter
from qcontrol.identification.instruments import (
    build_instruments,
    compute_instrumented_error,
    has_setpoint_excitation,
    refine_with_instruments,
)
from qcontrol.identification.linear_search import Candidate
from qcontrol.identification.models import FittedModel, LinearModel
from qcontrol.identification.nonlinear_search import fit_nonlinear
from qcontrol.identification.residuals import (
    MAX_MODEL_ERROR,
    compute_model_error,
    estimate_sensor_noise,
    fit_whitening_filter,
)
from qcontrol.identification.selection import (
    DECISIVE_EVIDENCE,
    ERROR_FLOOR,
    STRONG_EVIDENCE,
    Constraints,
    LinearFits,
    compute_evidence,
    fit_closed_loop,
    fit_linear,
    has_white_residual,
)
from qcontrol.identification.stiction import Stiction, fit_stiction
from qcontrol.identification.structures import SECOND_ORDER, SECOND_ORDER_ZERO, STEADY_STATE
from qcontrol.readers.process_log.identification_data import IdentificationData


@dataclass(frozen=True, eq=False)
class Estimate:
    """The fitted models, and what the procedure found out about the log.

    Attributes
    ----------
    data : IdentificationData
        The commanded input, advanced by a sample if `is_same_row` is set, and the output.
    fits : LinearFits
        The direct estimates, without instruments.
    models : tuple of FittedModel
        One for each of `fits.candidates`, then the nonlinear model if it is accepted.
    model : FittedModel
    noise : float
    held_out_rmse : dict
    instrumented_errors : dict
        Each linear kind's relative error in the setpoint response, if that is the instrument.
    is_same_row : bool
        Each output sample already responds to the input of its own row.
    is_closed_loop : bool
    stiction : Stiction or None
    """

    data: IdentificationData
    fits: LinearFits
    models: tuple[FittedModel, ...]
    model: FittedModel
    noise: float
    held_out_rmse: dict[str, float]
    instrumented_errors: dict[str, float]
    is_same_row: bool
    is_closed_loop: bool
    stiction: Stiction | None

    @property
    def linear_model(self) -> FittedModel:
        """The selected linear model, which is `model` unless that is nonlinear."""
        return self.models[self.fits.candidates.index(self.fits.selected)]


def estimate_models(
    data: IdentificationData, constraints: Constraints, try_nonlinear: bool
) -> Estimate:
    """Fit every model structure to `data`, and select one."""
    fits = fit_linear(data, constraints)
    is_same_row = False
    if _has_same_row_response(fits, data):
        advanced = fit_linear(data.advance_input(), constraints)
        if is_same_row := not _may_be_same_row_feedback(advanced.selected):
            data, fits = advanced.data, advanced
    window = fits.selected.data
    inputs = window.sample_input(window.time)
    has_instrument = has_setpoint_excitation(window) and feedback.has_many_moves(data)
    feedback_sign = (
        (feedback.detect_setpoint_sign(data) if has_instrument else 0)
        or (0 if _is_unbiased_by_relay(fits) else feedback.detect_relay_sign(data))
        or feedback.detect_controller_sign(fits.selected.residual, inputs)
    )
    if is_closed_loop := bool(feedback_sign or has_instrument):
        constraints = replace(constraints, gain_sign=constraints.gain_sign or feedback_sign)
        fits = fit_closed_loop(fits, constraints)

    def build_estimate(fits: LinearFits, stiction: Stiction | None) -> Estimate:
        candidates, errors = fits.candidates, {}
        if has_instrument:
            instruments = build_instruments(fits.selected)
            candidates = [refine_with_instruments(direct, instruments) for direct in candidates]
            errors = {
                candidate.structure.kind: compute_instrumented_error(candidate)
                for candidate in candidates
            }
        models = tuple(LinearModel.from_candidate(candidate, fits.data) for candidate in candidates)
        model = models[fits.candidates.index(fits.selected)]
        noise = estimate_sensor_noise(data.output - model.simulated, data.output)
        return Estimate(
            data, fits, models, model, noise, {}, errors, is_same_row, is_closed_loop, stiction
        )

    estimate = build_estimate(fits, None)
    if try_nonlinear:
        estimate = _add_nonlinear_model(estimate, constraints.kind == "nonlinear")
    if constraints.kind != "nonlinear" and (stiction := fit_stiction(fits)):
        fits = fit_linear(stiction.transform_input(data), constraints)
        fits = fit_closed_loop(fits, constraints) if is_closed_loop else fits
        sticky = build_estimate(fits, stiction)
        # Over a few steps, a static nonlinearity can resemble hysteresis.
        is_better = (
            isinstance(estimate.model, LinearModel) or sticky.model.rmse < estimate.model.rmse
        )
        if is_better and sticky.model.gain_sign == estimate.model.gain_sign:
            return sticky
    return estimate


def _is_unbiased_by_relay(fits: LinearFits) -> bool:
    """Return whether the output-error fit is valid even if a relay drives the input.

    That holds from a steady state without disturbances, which would color the residual and vary the
    period. It keeps an open-loop square wave, which resembles a relay, from implying a sign.
    """
    selected, hold_times = fits.selected, np.diff(fits.data.switch_times[1:])
    if selected.initial != STEADY_STATE or len(hold_times) < 3:
        return False
    is_periodic = np.abs(hold_times[2:] - hold_times[:-2]).max() < 1.5 * fits.data.dt
    return (is_periodic or has_white_residual(selected)) and not fits.is_sign_ambiguous


def _add_nonlinear_model(estimate: Estimate, is_required: bool) -> Estimate:
    data = estimate.data
    validation = fit_nonlinear(estimate.fits, data, estimate.noise, is_required)
    if not validation:
        return estimate
    estimate = replace(estimate, held_out_rmse=validation.held_out_rmse)
    if not (model := validation.model):
        return estimate
    noise = estimate_sensor_noise(data.output - model.simulated, data.output)
    if estimate.is_closed_loop and not is_required:
        # Under feedback, an output-error fit can lower its error by imitating the disturbances.
        error = compute_model_error(validation.held_out_rmse["nonlinear"], noise, data.output)
        residuals = (data.output - other.simulated for other in (estimate.model, model))
        linear_bic, nonlinear_bic = (fit_prefilter(residual).bic for residual in residuals)
        if error > MAX_MODEL_ERROR or linear_bic - nonlinear_bic < DECISIVE_EVIDENCE:
            return estimate
    return replace(estimate, models=(*estimate.models, model), model=model, noise=noise)


def _has_same_row_response(fits: LinearFits, data: IdentificationData) -> bool:
    """Return whether each output sample already responds to the input of its own row."""
    selected, max_dead_time = fits.selected, 0.75 * data.dt
    if selected.data.dt > 1.5 * data.dt or selected.dynamics[-1] > max_dead_time:
        return False
    # A zero with a lead of one sample imitates the advance, so neither side may use one freely.
    candidates = [candidate for candidate in fits.candidates if not candidate.structure.has_zero]
    best = min(candidates, key=lambda candidate: candidate.error)
    first_order = candidates[0]
    two_lags = np.array([math.log(max(first_order.response_time / 2, data.dt)), 0.0, 0.0])
    guesses = [first_order, replace(first_order, structure=SECOND_ORDER, dynamics=two_lags), best]
    if selected.structure is SECOND_ORDER_ZERO:
        guesses += [replace(selected, structure=SECOND_ORDER)]
    if selected.structure.has_zero and selected.weights[0] * selected.weights[1] < 0:
        guesses += [selected]  # an inverse response
    window = selected.data.advance_input()
    advanced = min(
        (replace(guess, data=window).refine_dynamics() for guess in dict.fromkeys(guesses)),
        key=lambda candidate: candidate.error,
    )
    return (
        advanced.dynamics[-1] <= max_dead_time
        and compute_evidence(advanced, best) > 2 * STRONG_EVIDENCE
        and compute_evidence(advanced, selected) > -STRONG_EVIDENCE
        and not _may_be_same_row_feedback(advanced)
    )


def _may_be_same_row_feedback(advanced: Candidate) -> bool:
    """Return whether `advanced` may be the inverse of a controller that acts within the row."""
    data = advanced.data
    inputs = data.sample_input(data.time)
    if not feedback.has_many_moves(data) or not feedback.is_continuously_varying(inputs):
        return False
    if advanced.response_time < data.dt:
        return True  # a static gain has no direction
    moves, input_resolution = np.abs(np.diff(inputs)), _estimate_resolution(inputs)
    is_held = (moves == 0) & (inputs[1:] > inputs.min()) & (inputs[1:] < inputs.max())
    if is_held.mean() > 0.1 and np.median(moves[moves > 0]) > 10 * input_resolution:
        return False  # a controller would have reacted to the noise in these rows
    if len(fit_whitening_filter(inputs - inputs.mean())[0]) == 1:
        return False  # a controller's output is not white while its input is autocorrelated
    # A controller passes all noise on to the input, so its inverse leaves only rounding errors.
    output_deviation = data.output.std()
    rounding = math.hypot(
        _estimate_resolution(data.output) / math.sqrt(12),
        input_resolution / math.sqrt(12) * output_deviation / inputs.std(),
        ERROR_FLOOR * output_deviation,
    )
    return advanced.error < 1.5 * rounding or not has_white_residual(advanced)


def _estimate_resolution(values: Floats) -> float:
    return float(np.diff(np.unique(values)).min())
