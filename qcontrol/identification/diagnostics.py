"""The reasons why a fit is poor. Each is a sentence with the cause and the remedy."""

from collections.abc import Iterator, Sequence

import numpy as np

from qcontrol.identification import feedback
from qcontrol.identification.estimation import Estimate
from qcontrol.identification.models import FittedModel, LinearModel
from qcontrol.identification.residuals import MAX_MODEL_ERROR, compute_model_error
from qcontrol.identification.selection import (
    DECISIVE_EVIDENCE,
    compute_evidence,
    is_sign_reversed_by_whitening,
)

PLAUSIBLE_RMSE_RATIO = 1.5
_MAX_LEAD_RATIO = 5  # of the lead to the sum of the lags

_STEP_TEST = "put the loop in manual, wait for a steady state, and step the input up and down"


def diagnose_experiment(estimate: Estimate, plausible: Sequence[FittedModel]) -> Iterator[str]:
    """Yield the reasons why the log cannot identify the process, whichever model is selected."""
    if _may_be_controller_inverse(estimate):
        yield (
            "The output determines the input, as under a controller with a constant setpoint, so "
            "the model may be that controller's inverse; step the setpoint and log it too, or "
            f"{_STEP_TEST}."
        )
    yield from _diagnose_sign(estimate, plausible)
    fits = estimate.fits
    if (ratio := fits.selected.compute_initial_state_ratio()) > 1:
        yield (
            f"The estimated initial state explains {ratio:.3g} times as much of the output as the "
            "input does; pass `initial_input=U` if the process was at steady state under an input "
            "U before the log, skip the transient with `start=T`, or start logging before a step."
        )
    stiction = estimate.stiction
    if stiction and stiction.static_band > 0.25 * np.ptp(estimate.data.input_levels):
        yield (
            f"The actuator has stiction or backlash of {stiction.static_band:.3g}, over a quarter "
            "of the input's range in the log; service the valve, or make steps of at least "
            f"{5 * stiction.static_band:.2g}."
        )


def diagnose_model(estimate: Estimate, model: FittedModel) -> Iterator[str]:
    """Yield the reasons why `model` does not describe the log precisely enough."""
    output_deviation = float(np.std(estimate.data.output))
    # The nonlinear model can overfit, so its held-out error counts too.
    error = max(model.rmse, estimate.held_out_rmse.get(model.kind, 0.0))
    model_error = compute_model_error(error, estimate.noise, estimate.data.output)
    label = "error" if error == model.rmse else "held-out error"
    if model.kind in estimate.instrumented_errors:
        model_error = min(model_error, estimate.instrumented_errors[model.kind])
    needs_setpoint = estimate.is_closed_loop and not estimate.instrumented_errors
    remedy = "step the setpoint and log it too" if needs_setpoint else "make larger steps"
    # Feedback passes the noise on to the input, so it does not average out of the estimate.
    max_rmse = (0.25 if estimate.is_closed_loop else 0.9) * output_deviation
    name = next(iter(model.parameters))
    if model_error > MAX_MODEL_ERROR:
        context = "Even with stiction fitted, the" if estimate.stiction else "The"
        yield (
            f"{context} model's {label} in excess of the noise is {model_error:.0%} of the "
            "output's standard deviation; check `input` and `output`, select a part without "
            f"disturbances or saturation with `start=T` and `end=T`, or {remedy}."
        )
    elif model.uncertainty[name] > 0.5 * abs(model.parameters[name]):
        yield (
            f"The uncertainty of the {name} exceeds 50%; hold a larger step until the output "
            'settles, or pass `model="integrating_lag"` if it never does.'
        )
    elif model.kind not in estimate.instrumented_errors and model.rmse > max_rmse:
        yield f"The response is too small relative to the noise; {remedy}."


def _may_be_controller_inverse(estimate: Estimate) -> bool:
    data, model = estimate.data, estimate.model
    if estimate.instrumented_errors or not feedback.has_many_moves(data):
        return False
    levels = data.input_levels
    has_initial_step = estimate.fits.constraints.is_initially_steady and data.switch_times[1] <= 0
    if has_initial_step and abs(levels[1] - levels[0]) > 0.25 * np.ptp(levels):
        return False  # a known step at the start is external excitation
    if estimate.is_closed_loop and data.setpoint is not None and not np.ptp(data.setpoint):
        return True
    # The inverse of integral action is a zero near the origin.
    if isinstance(model, LinearModel) and "gain" in model.parameters:
        total_lag = estimate.fits.selected.response_time - model.parameters["dead_time"]
        if abs(model.parameters.get("lead", 0)) > _MAX_LEAD_RATIO * total_lag:
            return True
    relative_error = model.rmse / float(np.std(data.output))
    controller_error = feedback.compute_controller_error(data)
    is_controller_plausible = controller_error < min(PLAUSIBLE_RMSE_RATIO * relative_error, 0.3)
    return is_controller_plausible or feedback.is_pure_feedback(data)


def _diagnose_sign(estimate: Estimate, plausible: Sequence[FittedModel]) -> Iterator[str]:
    fits = estimate.fits
    selected, opposite = fits.selected, fits.opposite
    if sign := fits.constraints.gain_sign:
        is_contradicted = not selected.has_valid_sign or (
            opposite and compute_evidence(opposite, selected) > DECISIVE_EVIDENCE
        )
        if is_contradicted:
            assumed, other = ("positive", "negative")[::sign]
            yield (
                f"A {other} gain fits far better than the {assumed} gain that `gain_sign` or the "
                f'feedback in the log implies; pass `gain_sign="{other}"` if that is the true '
                f"sign, or {_STEP_TEST}."
            )
        return
    has_both_signs = len({model.gain_sign for model in plausible}) > 1
    if has_both_signs or fits.is_sign_ambiguous or is_sign_reversed_by_whitening(selected):
        yield (
            "Models with a positive and with a negative gain fit about equally well; pass "
            f'`gain_sign="positive"` or `gain_sign="negative"`, or {_STEP_TEST}.'
        )
