"""The data of a tuning result, which the report and the plots read."""

from dataclasses import dataclass

from plants.errors import InputError
from qcontrol.pid.controller import Controller
from qcontrol.pid.stability import Robustness
from qcontrol.pid.tuning.gain_learning import TrainingCheckpoint
from qcontrol.pid.tuning.scenario import Scenario
from qcontrol.pid.tuning.selection import ControllerSelection
from qcontrol.pid.tuning.sources import OptionalFit


@dataclass(frozen=True, eq=False)
class TuningData:
    """The tuned controllers and their evaluation.

    Attributes
    ----------
    controllers : dict
        "simc", "fixed", "adaptive" and, for a nonlinear process, "scheduled".
    selection : ControllerSelection
    robustness : Robustness
        Of the fixed PID, in the worst case over the models and operating points.
    ms_limit : float
    scenario : Scenario
    checkpoints : list of TrainingCheckpoint
        The learning curve.
    fit : FitResult or None
    notes : list of str
    """

    controllers: dict[str, Controller]
    selection: ControllerSelection
    robustness: Robustness
    ms_limit: float
    scenario: Scenario
    checkpoints: list[TrainingCheckpoint]
    fit: OptionalFit
    notes: list[str]

    @property
    def fixed(self) -> Controller:
        """The best fixed PID within the Ms limit."""
        return self.controllers["fixed"]

    @property
    def adaptive(self) -> Controller:
        """The fixed PID with the learned table."""
        return self.controllers["adaptive"]

    @property
    def recommended(self) -> str:
        """Either "fixed" or "adaptive"."""
        return self.selection.recommended

    @property
    def controller(self) -> Controller:
        """The recommended controller."""
        return self.controllers[self.recommended]

    @property
    def cost(self) -> dict[str, float]:
        """Each controller's mean cost on held-out episodes."""
        return {name: metrics.cost.value for name, metrics in self.selection.performance.items()}

    @property
    def gain_forms(self) -> dict[str, tuple[float, float, float] | None]:
        """The fixed PID's (Kc, Ti, Td) in ideal form and, if it has one, in series form."""
        gains = self.fixed.gains
        try:
            return {"ideal": gains.ideal(), "series": gains.to_series()}
        except InputError:
            return {"ideal": gains.ideal(), "series": None}
