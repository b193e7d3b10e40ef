"""The data of a fit, and the assessment of its quality."""

import functools
from dataclasses import dataclass, field

import numpy as np

from qcontrol.identification import diagnostics
from qcontrol.identification.estimation import Estimate
from qcontrol.identification.models import FittedModel, LinearModel
from qcontrol.identification.selection import ERROR_FLOOR
from qcontrol.identification.stiction import Stiction
from qcontrol.readers.process_log.log import ProcessLog


@dataclass(frozen=True, eq=False)
class FitData:
    """The models fitted to a log. `FitResult` documents the attributes and adds the reports."""

    log: ProcessLog
    model: FittedModel
    models: tuple[FittedModel, ...]
    noise: float
    closed_loop: bool
    stiction: Stiction | None
    held_out_rmse: dict[str, float]
    fit_notes: tuple[str, ...]
    _estimate: Estimate = field(repr=False)

    @property
    def first_order(self) -> FittedModel:
        """The first-order model, whichever is selected."""
        return self.models[0]

    @functools.cached_property
    def plausible(self) -> tuple[FittedModel, ...]:
        """The selected model, then the others whose RMSE is within 1.5 times the lowest.

        A model is excluded if the log clearly rejects its integrator or the sign of its gain.
        """
        floor = ERROR_FLOOR * np.std(self.log.output)
        max_rmse = diagnostics.PLAUSIBLE_RMSE_RATIO * max(
            min(model.rmse for model in self.models), floor
        )
        excluded = {self.model.kind, *self._estimate.fits.rejected_kinds}
        others = [
            model for model in self.models if model.kind not in excluded and model.rmse <= max_rmse
        ]
        if self.closed_loop:  # a low RMSE does not make the nonlinear model unbiased
            others.append(self._estimate.linear_model)
        return tuple(dict.fromkeys([self.model, *others]))

    @property
    def poor(self) -> bool:
        """Whether the selected model is unreliable."""
        return bool(self.poor_reasons)

    @property
    def poor_reasons(self) -> tuple[str, ...]:
        """Why the fit is poor. Each sentence gives a cause, and a test or option that mends it."""
        return self.diagnose_model(self.model)

    @property
    def warnings(self) -> list[str]:
        """The reasons why the fit is poor, or a warning if every linear fit is."""
        if self.poor:
            return [f"The fit is poor. {reason}" for reason in self.poor_reasons]
        linear_models = (model for model in self.models if isinstance(model, LinearModel))
        if self.model.kind == "nonlinear" and all(map(self.diagnose_model, linear_models)):
            return ["Every linear fit is poor; only the nonlinear model describes this log."]
        return []

    @property
    def notes(self) -> list[str]:
        """What was assumed or excluded, and what limits the fit."""
        return [*self.log.notes, *self.fit_notes, *self.warnings]

    def diagnose_model(self, model: FittedModel) -> tuple[str, ...]:
        """Return the reasons why the fit of `model` is poor."""
        return (*self._experiment_reasons, *diagnostics.diagnose_model(self._estimate, model))

    @functools.cached_property
    def _experiment_reasons(self) -> tuple[str, ...]:
        return tuple(diagnostics.diagnose_experiment(self._estimate, self.plausible))

    def to_dict(self) -> dict[str, object]:
        """Return the content of fit.json."""

        def describe_model(model: FittedModel) -> dict[str, object]:
            return {
                "kind": model.kind,
                **model.parameters,
                "rmse": model.rmse,
                "uncertainty": model.uncertainty,
                "formula": model.formula(),
                "at_rest": model.is_initially_steady,
                "plausible": model in self.plausible,
                "poor": bool(self.diagnose_model(model)),
            }

        log, stiction = self.log, self.stiction
        return {
            "model": describe_model(self.model),
            "first_order": describe_model(self.first_order),
            "models": list(map(describe_model, self.models)),
            "poor": self.poor,
            "poor_reasons": list(self.poor_reasons),
            "stiction": stiction
            and {"static_band": stiction.static_band, "kinetic_band": stiction.kinetic_band},
            "noise": self.noise,
            "closed_loop": self.closed_loop,
            "held_out_rmse": self.held_out_rmse,
            "log": {
                "rows": len(log.time),
                "dt": log.dt,
                "duration": log.identification_data.duration,
                "time_unit": log.time_unit,
                "input": log.input_name,
                "input_unit": log.input_unit,
                "output": log.output_name,
                "output_unit": log.output_unit,
            },
            "notes": self.notes,
        }
