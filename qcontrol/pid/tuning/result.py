"""The result of `tune`: its JSON output, summary, figure and files."""

from pathlib import Path

lazy from matplotlib.figure import Figure

from qcontrol.output_directory import write_outputs
from qcontrol.pid.tuning import plots, report
from qcontrol.pid.tuning.data import TuningData
from qcontrol.pid.tuning.options import TuneOptions
from qcontrol.reporting.page import render_page
from qcontrol.storage import PathLike, convert_to_builtins


class TuneResult(TuningData):
    """The tuned controllers and the recommendation. `TuningData` lists the attributes."""

    def to_dict(self) -> dict[str, object]:
        """Return the values that the command prints as JSON."""
        scenario, robustness = self.scenario, self.robustness
        performance = self.selection.performance.items()
        return {
            **(self.fit.to_dict() if self.fit else {}),
            "poor": bool(self.controller.poor_fit_reasons),
            "fixed": {
                **convert_to_builtins(self.fixed.gains.to_saved()),
                "stable": robustness.stable,
                "ms": robustness.ms,
                "gain_margin": robustness.gain_margin,
                "phase_margin": robustness.phase_margin,
                "delay_margin": robustness.delay_margin,
                **{
                    name: dict(zip(("kc", "ti", "td"), form, strict=True)) if form else None
                    for name, form in self.gain_forms.items()
                },
            },
            "cost": self.cost,
            "cost_interval": {name: metrics.cost[1:] for name, metrics in performance},
            "iae": {name: metrics.iae for name, metrics in performance},
            "movement": {name: metrics.movement for name, metrics in performance},
            "overshoot": {name: metrics.overshoot for name, metrics in performance},
            "stress": {name: metrics.stress_ratios for name, metrics in performance},
            "safety": {
                name: {
                    "gain_limit": test.gain_limit,
                    "dead_time_limit": test.dead_time_limit,
                    "runs": test.run_count,
                    "cycles": test.limit_cycle_count,
                    "largest_swing": test.max_amplitude,
                    "switches": test.switching_fraction,
                    "movement_at_rest": test.steady_state_movement,
                }
                for name, test in self.selection.stability_tests.items()
            },
            "recommended": self.recommended,
            "reason": self.selection.reason,
            "dt": scenario.dt,
            "limits": scenario.limits,
            "fault_timeout": self.controller.fault_timeout,
            "fault_output": self.controller.fault_output,
            "poor_fit_reasons": list(self.controller.poor_fit_reasons),
            "setpoints": scenario.setpoints,
            "noise": scenario.noise,
            "episode_duration": scenario.step_count * scenario.dt,
            "movement_weight": scenario.movement_weight,
            "units": convert_to_builtins(self.fixed.units.to_saved()),
            "notes": self.notes,
        }

    def summary(self) -> str:
        """Return the model, the gains, the comparison and the recommendation as text."""
        return report.format_summary(self)

    def plot(self) -> Figure:
        """Plot each controller's response and control effort side by side."""
        return plots.plot_responses(self).create_figure()

    def save(self, directory: PathLike, *, force: bool = False) -> list[Path]:
        """Write the controllers and report.html to a directory, and return their paths.

        A stale gain schedule from an earlier run is removed, so it is not mistaken for this run's.
        """
        controllers = {"controller": self.controller, **self.controllers}
        files: dict[str, str | bytes] = {
            f"{name}.json": controller.to_bytes()
            for name, controller in controllers.items()
            if name != "simc"
        }
        log_path = self.fit.log.path if self.fit else None
        subtitle = log_path.name if log_path else self.scenario.process.name
        files["report.html"] = render_page(
            "PID tuning", report.build_page(self), subtitle, TuneOptions
        )
        inputs = [log_path] if log_path else []
        return write_outputs(
            directory, files, inputs=inputs, supersedes=["scheduled.json"], force=force
        )
