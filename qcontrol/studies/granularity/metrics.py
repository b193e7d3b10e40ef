"""The data of a granularity study, its metrics and its recommendation."""

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from plants.arrays import Floats
from qcontrol.discretizer.grid import Discretizer
from qcontrol.intervals import compute_two_way_half_width, is_significantly_greater
from qcontrol.studies.granularity.runs import AUTOMATIC, Run, Setting
from qcontrol.studies.result import StudyResult, compute_censored_median

# A setting that is too noisy to fail the significance test must still be this close to the best.
COST_TOLERANCE = 0.02
GAP_COLUMNS = ("gap", "bucket_loss", "learning_loss")
_AVERAGED_COLUMNS = ("states", "entries", "coverage", "clipped", "steps", "seconds", *GAP_COLUMNS)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GranularityData(StudyResult):
    """The runs of a granularity study, from which its report and plots are built.

    Attributes
    ----------
    cost_description : str
    action_label : str
        The quantity that the policy maps show.
    action_names : list of str
        Empty if the actions are quantities.
    axis_names : list of str
        The swept axes.
    setting_runs : list of tuple
        Each setting with its runs, in the order of `seeds`.
    baselines : dict of ndarray
        The costs of each classical baseline on the same episodes.
    optimum : float or None
        The exact optimal cost.
    """

    cost_description: str = field(metadata={"key": "unit"})
    action_label: str = field(metadata={"key": "shown"})
    action_names: list[str] = field(metadata={"key": "action_names"})
    axis_names: list[str] = field(metadata={"key": "axes"})
    setting_runs: list[tuple[Setting, list[Run]]] = field(metadata={"key": "measured"})
    baselines: dict[str, np.ndarray] = field(metadata={"key": "baselines"})
    optimum: float | None = field(metadata={"key": "optimum"})

    @functools.cached_property
    def runs(self) -> dict[Setting, list[Run]]:
        """The runs of each setting, in the order of `seeds`."""
        return dict(self.setting_runs)

    @property
    def tabular_settings(self) -> list[Setting]:
        """The settings that are tables rather than networks."""
        return [setting for setting in self.runs if setting.is_tabular]

    @functools.cached_property
    def best(self) -> Setting:
        """The table with the lowest mean cost at the largest budget."""
        return min(self.tabular_settings, key=lambda setting: self.get_costs(setting).mean())

    @property
    def best_baseline(self) -> str:
        """The name of the baseline with the lowest mean cost."""
        return min(self.baselines, key=lambda name: self.baselines[name].mean())

    @functools.cached_property
    def recommended(self) -> Setting:
        """The smallest table that is neither significantly worse than the best nor 2% worse."""
        best_costs = self.get_costs(self.best)
        max_excess = COST_TOLERANCE * abs(best_costs.mean())
        candidates = {
            setting: self.compute_metrics(setting)
            for setting in self.tabular_settings
            if not is_significantly_greater(self.get_costs(setting), best_costs)
            and self.get_costs(setting).mean() - best_costs.mean() <= max_excess
        }
        return min(
            candidates,
            key=lambda setting: (candidates[setting]["entries"], candidates[setting]["cost"]),
        )

    @property
    def grid(self) -> Discretizer:
        """The recommended grid; if it is automatic, that of the first seed."""
        saved_grid = self.runs[self.recommended][0].grid
        assert saved_grid is not None
        return Discretizer.from_saved(saved_grid)

    def get_costs(self, setting: Setting, budget_index: int = -1) -> Floats:
        """Return the costs of `setting`, shape (seeds, episodes)."""
        return np.array([run.measurements[budget_index].costs for run in self.runs[setting]])

    def get_budget_indices(self, setting: Setting) -> range:
        """Return the indices of the budgets of `setting`."""
        return range(len(self.runs[setting][0].measurements))

    def format_label(self, setting: Setting) -> str:
        """Format the bucket count of `setting`, and its other swept parameters."""
        bins = setting.bins_label
        name = {AUTOMATIC: "automatic grid", 1: "1 bucket"}.get(bins, f"{bins} buckets")
        name = name if setting.is_tabular else str(bins).upper()
        return ", ".join(filter(None, [name, self.format_variant(setting)]))

    def format_variant(self, setting: Setting) -> str:
        """Format the swept parameters of `setting` other than its bucket count."""
        tables, parts = self.tabular_settings, []
        if setting.spacing and len({table.spacing for table in tables}) > 1:
            parts.append(setting.spacing)
        if setting.is_tabular and len({table.clip for table in tables}) > 1:
            parts.append(f"range x{setting.clip:g}")
        if setting.actions and any(table.actions != setting.actions for table in tables):
            parts.append(f"{setting.actions} actions")
        return ", ".join(parts)

    def build_rows(self, setting: Setting, budget_index: int = -1) -> list[dict[str, Any]]:
        """Return the metrics of `setting` for each seed."""
        rows = []
        for seed, run in zip(self.seeds, self.runs[setting], strict=True):
            measurement = run.measurements[budget_index]
            cost = float(np.mean(measurement.costs))
            row = setting.to_dict() | {
                "seed": seed,
                "budget": measurement.budget,
                "cost": cost,
                "states": measurement.state_count,
                "entries": measurement.entry_count,
                "coverage": measurement.coverage,
                "clipped": measurement.clipped_fraction,
                "steps": measurement.steps,
                "seconds": measurement.seconds,
                "converged": measurement.convergence_step,
            }
            if self.optimum is not None:
                grid_cost = self._find_best_grid_cost(setting, run, budget_index)
                row["gap"] = cost - self.optimum
                row["bucket_loss"] = None if grid_cost is None else grid_cost - self.optimum
                row["learning_loss"] = None if grid_cost is None else cost - grid_cost
            rows.append(row)
        return rows

    def build_all_rows(self) -> list[dict[str, Any]]:
        """Return one row for each setting, budget and seed."""
        return [
            row
            for setting in self.runs
            for budget_index in self.get_budget_indices(setting)
            for row in self.build_rows(setting, budget_index)
        ]

    def compute_metrics(self, setting: Setting, budget_index: int = -1) -> dict[str, Any]:
        """Return the metrics of `setting`, aggregated over seeds."""
        rows, costs = self.build_rows(setting, budget_index), self.get_costs(setting, budget_index)
        cost, half_width = float(costs.mean()), compute_two_way_half_width(costs)
        # On common episodes, a paired difference has far less variance than either cost.
        excess_costs = costs - self.get_costs(self.best)
        metrics = setting.to_dict() | {
            "budget": rows[0]["budget"],
            "cost": cost,
            "cost_low": cost - half_width,
            "cost_high": cost + half_width,
            "over_best": float(excess_costs.mean()),
            "over_best_margin": compute_two_way_half_width(excess_costs),
        }
        for column in _AVERAGED_COLUMNS:
            if column in rows[0]:
                values = [row[column] for row in rows]
                metrics[column] = None if None in values else float(np.mean(values))
        return metrics | {"converged": compute_censored_median([row["converged"] for row in rows])}

    def to_dict(self) -> dict[str, object]:
        """Return the metrics as plain data."""
        grid = self.grid
        grid_fields = {"names": list(grid.names), "edges": [axis.tolist() for axis in grid.edges]}
        return self._build_common_dict() | {
            "axes": self.axis_names,
            "recommended": self.compute_metrics(self.recommended) | {"grid": grid_fields},
            "best": self.compute_metrics(self.best),
            "settings": [
                self.compute_metrics(setting, budget_index)
                for setting in self.runs
                for budget_index in self.get_budget_indices(setting)
            ],
            "baselines": {name: float(costs.mean()) for name, costs in self.baselines.items()},
            "optimum": self.optimum,
        }

    def _find_best_grid_cost(self, setting: Setting, run: Run, budget_index: int) -> float | None:
        """Return the lowest known cost on the grid of `run`, from the exact model or any run."""
        assert self.optimum is not None
        is_automatic = setting.bins == AUTOMATIC
        is_final = run.measurements[budget_index] is run.measurements[-1]
        if not setting.is_tabular or (is_automatic and not is_final):
            return None
        costs = []
        for other in self.runs[setting]:
            if other.grid == run.grid:
                measurements = other.measurements[-1:] if is_automatic else other.measurements
                costs += [measurement.costs[0] for measurement in measurements]
                if other.best_grid_cost is not None:
                    costs.append(other.best_grid_cost)
        return max(min(costs), self.optimum)

    def _list_run_seconds(self) -> list[float]:
        return [run.seconds for runs in self.runs.values() for run in runs]
