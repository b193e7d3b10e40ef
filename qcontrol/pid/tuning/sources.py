"""The source of a tuning, a log or a model, and the operating conditions that it implies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from plants.errors import InputError
from plants.processes.base import OperatingConditions, Process, Range, require_range
from plants.processes.linear import LinearProcess
from plants.processes.registry import convert_to_process, is_model
from qcontrol.pid import rules
from qcontrol.pid.tuning.options import TuneOptions
from qcontrol.pid.tuning.scenario_design import select_sample_time
lazy from qcontrol.identification.fitting import FitResult, identify_process
lazy from qcontrol.identification.models import FittedModel
lazy from qcontrol.readers.process_log.log import ProcessLog, read_process_log

_PERCENT_LIMITS = (0.0, 100.0)

type OptionalFit = FitResult | None  # a dataclass annotation would resolve the lazy import


@dataclass(frozen=True)
class Source:
    """The models to tune for, their operating conditions, their fit and the assumptions made."""

    models: list[Process]
    conditions: OperatingConditions
    fit: OptionalFit
    notes: list[str]
    poor_fit_reasons: tuple[str, ...] = ()


def load_source(options: TuneOptions) -> Source:
    """Build the model, or identify the models of the log, that `options` specifies."""
    log, plant, num, den = options.log, options.plant, options.num, options.den
    overrides = _collect_overrides(options)
    source_count = sum([log is not None, plant is not None, num is not None or den is not None])
    if source_count != 1:
        raise InputError(
            f"Exactly one of `log`, `plant`, or `num` with `den` is required; got {source_count}."
        )
    if (num is None) != (den is None):
        raise InputError(
            "A transfer function requires both `num` and `den`; "
            f"got only `{'den' if num is None else 'num'}`."
        )
    if num is not None and den is not None:
        name = _format_transfer_function(num, den, options.delay)
        plant = LinearProcess.from_coefficients(num, den, name=name)
    if plant is not None or is_model(log):
        return build_model_source(log if plant is None else plant, options.delay, overrides)
    if options.delay is not None:
        raise InputError(
            f"`delay` must be omitted with a log, whose dead time is fitted; got {options.delay}."
        )
    return _load_fitted_source(options, overrides)


def build_model_source(model: Any, delay: float | None, overrides: dict[str, Any]) -> Source:
    """Return the source for a process, a built-in name or a python-control system.

    `overrides` replaces fields of the process's `OperatingConditions`.
    """
    process = convert_to_process(model)
    conditions = replace(process.conditions, **overrides)
    if delay is not None and delay != process.dead_time:
        # The episode duration was chosen for the original dead time.
        process, conditions = replace(process, dead_time=delay), replace(conditions, duration=None)
    process = replace(process, conditions=conditions)
    return Source([process], conditions, None, [])


def _collect_overrides(options: TuneOptions) -> dict[str, Any]:
    limits, setpoints = options.limits, options.setpoints
    values = {
        "dt": options.dt,
        "limits": None if limits is None else require_range("limits", limits),
        "setpoints": None if setpoints is None else require_range("setpoints", setpoints),
        "noise": options.noise,
    }
    return {name: value for name, value in values.items() if value is not None}


def _format_transfer_function(
    num: Sequence[float], den: Sequence[float], delay: float | None
) -> str:
    def format_polynomial(coefficients: Sequence[float]) -> str:
        terms = [
            f"{value:g}{('', ' s', f' s^{power}')[min(power, 2)]}"
            for power, value in enumerate(reversed(coefficients))
            if value
        ]
        text = " + ".join(reversed(terms)).replace("+ -", "- ")
        return f"({text})" if len(terms) > 1 else text

    delay_term = f" exp(-{delay:g} s)" if delay else ""
    return f"{format_polynomial(num)}{delay_term} / {format_polynomial(den)}"


def _load_fitted_source(options: TuneOptions, overrides: dict[str, Any]) -> Source:
    """Return the source for a log or its fit. The log supplies what `overrides` omits."""
    fit = options.log if isinstance(options.log, FitResult) else None
    log = fit.log if fit else options.log
    if not isinstance(log, ProcessLog):
        log = read_process_log(log, options, options.initial_input)
    limits = overrides.get("limits") or _require_percent_limits(log)
    fit = fit or identify_process(log, options)
    fitted_models, poor_fit_reasons = _select_models(fit)
    if poor_fit_reasons and not options.accept_poor_fit:
        raise InputError(
            f"The fit is too poor to tune on. {' '.join(poor_fit_reasons)}\n"
            "A controller from this model may be unstable, and is marked as such if you accept "
            "it. Pass `accept_poor_fit=True`."
        )
    _require_times_in_seconds(fit, options)
    process, notes = fit.model.process(), list(fit.notes)
    if "limits" not in overrides:
        notes.append(
            "The output is limited to 0 to 100, as the log's input is in percent. Set other "
            "limits with `limits=(LO, HI)`."
        )
    setpoints = overrides.get("setpoints") or _infer_setpoints(
        process, fit.model.working_range, limits
    )
    if "setpoints" not in overrides:
        notes.append(
            f"Tuned for setpoints from {setpoints[0]:.4g} to {setpoints[1]:.4g}, which the log "
            "covers and the limits can reach. Set them with `setpoints=(LO, HI)`."
        )
    dt = overrides.get("dt")
    if dt is None:
        # An oversampled log does not indicate the controller's rate, and would slow the search.
        default_dt = select_sample_time(process, limits, setpoints)
        dt = float(f"{log.dt:.3g}") if log.dt > default_dt / 10 else default_dt
    noise = overrides.get("noise", fit.noise)
    units = log.time_unit, log.input_unit, log.output_unit
    conditions = OperatingConditions(limits, setpoints, noise, dt, None, *units)
    models = [model.process(conditions=conditions, name=model.kind) for model in fitted_models]
    return Source(models, conditions, fit, notes, poor_fit_reasons)


def _require_percent_limits(log: ProcessLog) -> Range:
    """Return 0 to 100 for an input in percent. No other input implies the actuator's range."""
    levels = log.identification_data.input_levels
    low, high = levels.min(), levels.max()
    if log.input_unit != "%":
        cause = "is not labelled as percent"
    elif low < _PERCENT_LIMITS[0] or high > _PERCENT_LIMITS[1]:
        cause = "is in percent, but not within 0 to 100"
    else:
        return _PERCENT_LIMITS
    raise InputError(
        f"`limits` is required, as the log's input {cause}. Its values span {low:.6g} to "
        f"{high:.6g}, which need not be the actuator's full range. Pass `limits=(LO, HI)`."
    )


def _select_models(fit: FitResult) -> tuple[list[FittedModel], tuple[str, ...]]:
    """Return the plausible models with the selected one's sign, and why the fit is poor.

    No PID with integral action stabilizes both signs, so a disagreement makes the fit poor.
    """

    def has_positive_gain(model: FittedModel) -> bool:
        return _reduce_model(model).slope > 0

    is_positive = has_positive_gain(fit.model)
    models = [model for model in fit.plausible if has_positive_gain(model) == is_positive]
    if opposite_kinds := [model.kind for model in fit.plausible if model not in models]:
        return models, (
            *fit.poor_reasons,
            f"The {fit.model.kind} model has the opposite sign to the equally plausible "
            f"{' and '.join(opposite_kinds)} fit, which the tuning cannot cover; step the input "
            "up and down from steady state, with the controller in manual.",
        )
    return models, fit.poor_reasons


def _reduce_model(model: FittedModel) -> rules.ReducedOrderModel:
    return rules.half_rule(model.process().linearized(sum(model.working_range) / 2))


def _require_times_in_seconds(fit: FitResult, options: TuneOptions) -> None:
    """Reject a time option that exceeds the response time, if the log's unit is below 1 s."""
    scale = fit.log.seconds_per_file_unit or 1
    if scale >= 1:
        return
    model = _reduce_model(fit.model)
    response_time = min(model.dead_time + 4 * model.lag, float(fit.log.time[-1]))
    for name, value in {"dt": options.dt, "filter_time": options.filter_time}.items():
        if value is not None and value > response_time:
            raise InputError(
                f"`{name}` is in seconds and must be at most the response time of "
                f"{response_time:.2g} s; got {value:g}. For {value:g} in the log's unit, "
                f"pass `{name}={value * scale:g}`. For {value:g} s, save the log in seconds."
            )


def _infer_setpoints(process: Process, output_range: Range, limits: Range) -> Range:
    """Return the part of `output_range` that the middle 70% of `limits` can reach."""
    outputs = np.linspace(*output_range, 101)[2:-2]
    inputs = process.compute_steady_state(outputs)[1]
    if math.isclose(inputs.min(), inputs.max(), rel_tol=1e-9, abs_tol=1e-12):
        return output_range
    for margin_fraction, min_count in ((0.15, 20), (0.0, 5)):
        margin = margin_fraction * (limits[1] - limits[0])
        reachable = outputs[(inputs >= limits[0] + margin) & (inputs <= limits[1] - margin)]
        if len(reachable) >= min_count:
            return float(reachable[0]), float(reachable[-1])
    raise InputError(
        f"`limits=({limits[0]:g}, {limits[1]:g})` cannot reach the outputs in the log, which "
        f"require inputs of {inputs.min():.4g} to {inputs.max():.4g}. Pass `limits` in the same "
        "unit as the log's input, or pass `setpoints`."
    )
