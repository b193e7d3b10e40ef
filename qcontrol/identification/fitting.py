"""Fit process models to a measured log."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
lazy from matplotlib.figure import Figure

from qcontrol.identification import report
from qcontrol.identification.estimation import Estimate, estimate_models
from qcontrol.identification.options import (
    GAIN_SIGNS,
    FitOptions,
    IdentificationOptions,
    LogSource,
    validate_identification_options,
)
from qcontrol.identification.result import FitData
from qcontrol.identification.selection import Constraints
from qcontrol.options import accept_options
from qcontrol.output_directory import write_outputs
from qcontrol.readers.options import LogReadOptions, TableSource
from qcontrol.readers.process_log.log import ProcessLog, read_process_log
from qcontrol.reporting.page import Block, render_page
from qcontrol.storage import PathLike, encode_json


@dataclass(frozen=True, eq=False)
class FitResult(FitData):
    """The models fitted to a log.

    Attributes
    ----------
    log : ProcessLog
    model : FittedModel
        The selected model.
    models : tuple of FittedModel
        All fitted models, starting with the first-order one.
    noise : float
        The standard deviation of the sensor noise, including quantization.
    closed_loop : bool
        Whether feedback from the output to the input was detected.
    stiction : Stiction or None
        The actuator's stiction or backlash, if any was detected. The models follow the actuator.
    held_out_rmse : dict
        The cross-validated "linear" and "nonlinear" RMSE, if both were fitted.
    fit_notes : tuple of str
        What limits the fit.

    Examples
    --------
    >>> time = np.arange(100.0)
    >>> output = 2 * -np.expm1(-np.maximum(time - 13, 0) / 8)
    >>> log = {"t": time, "u": 1.0 * (time >= 10), "y": output}
    >>> result = fit(log)
    >>> result.poor, result.score(log)["first_order"] < 1e-3
    (False, True)
    """

    def score(self, log: TableSource, **options: Any) -> dict[str, float]:
        """Return each model's RMSE on another run, by kind. Only the initial state is refitted.

        Parameters
        ----------
        log : path, DataFrame, mapping of columns or array
        **options
            The options of `fit` that read a log, such as `time`, `input`, `output` and `dt`.
        """
        data = read_process_log(log, LogReadOptions(**options)).identification_data
        if self._estimate.is_same_row:
            data = data.advance_input()
        if self.stiction:
            data = replace(self.stiction, initial_offset=0.0).transform_input(data)
        return {
            model.kind: float(np.sqrt(np.mean((model.simulate_output(data) - data.output) ** 2)))
            for model in self.models
        }

    def summary(self) -> str:
        """Return a few lines for a terminal."""
        return report.format_summary(self)

    def build_report_blocks(self) -> list[Block]:
        """Return the blocks of the report, without a heading or the notes."""
        return report.build_blocks(self)

    def plot(self) -> Figure:
        """Plot the log, the simulated outputs and the residuals."""
        return report.build_figure(self).create_figure()

    def save(self, directory: PathLike, *, force: bool = False) -> list[Path]:
        """Write fit.json and fit.html to `directory`, and return their paths."""
        path = self.log.path
        files: dict[str, str | bytes] = {
            "fit.json": encode_json(self.to_dict(), indent=True),
            "fit.html": render_page(
                "Process model", report.build_page(self), path.name if path else "", FitOptions
            ),
        }
        return write_outputs(directory, files, inputs=[path] if path else [], force=force)


@accept_options(FitOptions)
def fit(options: FitOptions) -> FitResult:
    """Fit models with dead time to a log of a process's input and output, and select one.

    The method is output-error identification by variable projection [1]_ [2]_, with the structure
    selected by BIC. It draws no random numbers.

    Parameters
    ----------
    {parameters}

    Returns
    -------
    FitResult

    References
    ----------
    .. [1] L. Ljung, System Identification: Theory for the User, 2nd ed., Prentice Hall, 1999.
    .. [2] G. H. Golub and V. Pereyra, "The differentiation of pseudo-inverses and nonlinear least
       squares problems whose variables separate", SIAM J. Numer. Anal. 10(2), 1973.

    Examples
    --------
    >>> time = np.arange(100.0)
    >>> output = 2 * -np.expm1(-np.maximum(time - 13, 0) / 8)
    >>> fit({"t": time, "u": 1.0 * (time >= 10), "y": output}).model.formula()
    '2 exp(-3 s) / (8 s + 1)'
    """
    return identify_process(options.log, options)


def identify_process(source: LogSource, options: IdentificationOptions) -> FitResult:
    """Read a log, fit every model structure and select one."""
    validate_identification_options(options)
    log = (
        source
        if isinstance(source, ProcessLog)
        else read_process_log(source, options, options.initial_input)
    )
    data = replace(log.identification_data, setpoint=log.setpoint)
    if options.initial_input is not None:
        data = data.prepend_input(float(options.initial_input))
    constraints = Constraints(
        GAIN_SIGNS[options.gain_sign] if options.gain_sign else 0,
        options.model,
        is_initially_steady=options.initial_input is not None or options.step is not None,
    )
    try_nonlinear = options.nonlinear and options.model in (None, "nonlinear")
    estimate = estimate_models(data, constraints, try_nonlinear)
    return FitResult(
        log,
        estimate.model,
        estimate.models,
        estimate.noise,
        estimate.is_closed_loop,
        estimate.stiction,
        estimate.held_out_rmse,
        tuple(_generate_notes(log, estimate)),
        estimate,
    )


def _generate_notes(log: ProcessLog, estimate: Estimate) -> Iterator[str]:
    data, selected = estimate.data, estimate.fits.selected
    if len(data.gap_indices):
        longest_gap = f"{np.diff(data.time).max():.4g} {log.time_unit}".rstrip()
        treatment = (
            "The state is estimated again after"
            if selected.initial.has_segment_states
            else "The input is held over"
        )
        yield f"The log has gaps of up to {longest_gap}. {treatment} them."
    if not estimate.linear_model.is_initially_steady:
        yield "The log does not start at steady state, so its initial state was estimated."
    if estimate.is_same_row:
        yield (
            "Each output sample already responds to the input of its own row, so each input is "
            "applied from the previous sample."
        )
    if estimate.instrumented_errors:
        yield "The log is closed-loop, so the setpoint was used as the instrument."
    elif estimate.is_closed_loop:
        yield "The input depends on the output, as in a closed loop. The fit accounts for that."
    if stiction := estimate.stiction:
        yield (
            "The actuator has stiction or backlash: it sticks until the input differs from its "
            f"position by {stiction.static_band:.3g}, and stops {stiction.kinetic_band:.3g} short. "
            "The model is of the process after the actuator. Integral action may cause a slow "
            "limit cycle of that size."
        )
    if (fraction := selected.data.duration / data.duration) < 0.9:
        yield (
            f"The lags and dead time come from the {fraction:.0%} of this long log with the most "
            "excitation; the gain and the RMSE come from all of it."
        )
    if selected.structure.is_integrating:
        return
    if selected.response_time - selected.dynamics[-1] < data.dt:
        yield "The lag is shorter than one sample. Sample faster to separate it from the dead time."
    elif data.duration - data.switch_times[1] < 1.5 * selected.response_time:
        yield "The log ends long before the process settles, so its gain is an extrapolation."
