"""The data of an ablation, and its metrics."""

import functools
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from plants.arrays import Floats
from qcontrol.intervals import compute_two_way_half_width
from qcontrol.studies.result import StudyResult, compute_censored_median

RETURN_COLUMNS = ("mean_return", "final_return", "greedy_return")
_RETURN_TOLERANCE = 0.02


class Run(msgspec.Struct, frozen=True):
    """The saved result of one agent with one seed.

    Attributes
    ----------
    smoothed_returns : list of float
        The moving average of the return while exploring, at each sample point.
    greedy_returns : list of float
        The greedy policy's return at the last checkpoints.
    mean_return, final_return : float
        The mean return while exploring, over the entire run and over its last tenth.
    settling_time : int
        The episode or step at which the smoothed return reached its final level.
    steps : int
    training_seconds, total_seconds : float
    """

    smoothed_returns: list[float] = msgspec.field(name="curve")
    greedy_returns: list[float] = msgspec.field(name="greedy")
    mean_return: float
    final_return: float
    settling_time: int = msgspec.field(name="settled")
    steps: int
    training_seconds: float = msgspec.field(name="seconds")
    total_seconds: float = msgspec.field(name="run_seconds")


def is_below_target(mean_return: float, target_return: float) -> bool:
    """Return whether `mean_return` is more than 2% below `target_return`."""
    return mean_return < target_return - _RETURN_TOLERANCE * abs(target_return)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AblationData(StudyResult):
    """The runs of an ablation, from which its report and plot are built.

    Attributes
    ----------
    time_unit : {"episode", "step"}
    sample_points : list of int
        The times at which the learning curves are sampled.
    checkpoints : list of int
        The times at which the greedy policy is evaluated.
    agents : dict
        The settings of each agent, as text.
    runs : dict
        The runs of each agent, in the order of `seeds`.
    optimum : float or None
        The optimal policy's return, for a small finite plant.
    """

    time_unit: str = field(metadata={"key": "unit"})
    sample_points: list[int] = field(metadata={"key": "points"})
    checkpoints: list[int] = field(metadata={"key": "looks"})
    agents: dict[str, str] = field(metadata={"key": "agents"})
    runs: dict[str, list[Run]] = field(metadata={"key": "trials"})
    optimum: float | None = field(metadata={"key": "optimum"})

    @functools.cached_property
    def best(self) -> str:
        """The agent with the highest mean return during training."""
        return max(self.runs, key=lambda agent: self.get_column(agent, "mean_return").mean())

    @functools.cached_property
    def target_return(self) -> float:
        """The optimal return or, if that is unknown, the best agent's median final return."""
        medians = [
            np.median([run.greedy_returns[-1] for run in runs]) for runs in self.runs.values()
        ]
        return float(max(medians)) if self.optimum is None else self.optimum

    @functools.cached_property
    def has_no_improvement(self) -> bool:
        """Whether there is no evidence that the target is better than the initial policies."""
        return self.optimum is None and not any(
            is_below_target(greedy_return, self.target_return)
            for runs in self.runs.values()
            for run in runs
            for greedy_return in run.greedy_returns
        )

    def find_convergence_time(self, run: Run) -> int | None:
        """Return the checkpoint from which the greedy return stays within 2% of the target."""
        is_below = [is_below_target(value, self.target_return) for value in run.greedy_returns]
        trailing_count = [*reversed(is_below), True].index(True)
        # A target that is estimated from the last checkpoint is met there by definition.
        min_count = 2 if self.optimum is None else 1
        if trailing_count < min_count or self.has_no_improvement:
            return None
        return self.checkpoints[-trailing_count]

    def build_rows(self, agent: str) -> list[dict[str, Any]]:
        """Return the metrics of `agent` for each seed."""
        return [
            {
                "agent": agent,
                "seed": seed,
                "mean_return": run.mean_return,
                "final_return": run.final_return,
                "greedy_return": run.greedy_returns[-1],
                "settled": run.settling_time,
                "converged": self.find_convergence_time(run),
                "steps": run.steps,
                "seconds": run.training_seconds,
            }
            for seed, run in zip(self.seeds, self.runs[agent], strict=True)
        ]

    def build_all_rows(self) -> list[dict[str, Any]]:
        """Return one row for each agent and seed."""
        return [row for agent in self.runs for row in self.build_rows(agent)]

    def get_column(self, agent: str, column: str) -> Floats:
        """Return one metric of `agent`, shape (seeds, 1)."""
        return np.array([[row[column]] for row in self.build_rows(agent)], dtype=np.float64)

    def compute_metrics(self, agent: str) -> dict[str, Any]:
        """Return the metrics of `agent` over all seeds: means with half-widths, and medians."""
        rows, metrics = self.build_rows(agent), dict[str, Any](agent=agent)
        for column in RETURN_COLUMNS:
            values = self.get_column(agent, column)
            metrics[column] = float(values.mean())
            metrics[f"{column}_margin"] = compute_two_way_half_width(values)
        for column in ("settled", "converged"):
            metrics[column] = compute_censored_median([row[column] for row in rows])
        metrics["seeds_converged"] = sum(row["converged"] is not None for row in rows)
        return metrics | {"seconds": float(self.get_column(agent, "seconds").mean())}

    def to_dict(self) -> dict[str, object]:
        """Return the metrics as plain data."""
        return self._build_common_dict() | {
            "unit": self.time_unit,
            "agents": [self.compute_metrics(agent) for agent in self.runs],
            "best": self.best,
            "optimum": self.optimum,
        }

    def _list_run_seconds(self) -> list[float]:
        return [run.total_seconds for runs in self.runs.values() for run in runs]
