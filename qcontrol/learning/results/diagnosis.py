"""Detect problems in a training run, and suggest a remedy for each."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from plants.arrays import Floats
from plants.base import Outcomes, Plant
from qcontrol.learning.evaluation import evaluate
from qcontrol.learning.learners.agents import TDAgent
from qcontrol.learning.results.data import TrainingData
from qcontrol.learning.simulation.stateful_plant import StatefulPlant

_MAX_UNVISITED_FRACTION = 0.05  # without a map; boundary buckets are visited only rarely
_MAX_CLIPPED_FRACTION = 0.05
_MAX_TRUNCATED_FRACTION = 0.25  # in a stochastic plant, even the optimal policy can be truncated
_BLOCK_COUNT = 16
_MAX_RELATIVE_OSCILLATION = 0.15


@dataclass(frozen=True)
class Finding:
    """One detected problem.

    Attributes
    ----------
    kind : str
        ``"growth"``, ``"unvisited"``, ``"oscillation"``, ``"loop"`` or ``"clipping"``.
    problem, remedy : str
    """

    kind: str
    problem: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.problem} {self.remedy}"


class Diagnosis(tuple[Finding, ...]):
    """The detected problems, possibly none."""

    @property
    def kinds(self) -> set[str]:
        """The kinds of the detected problems."""
        return {finding.kind for finding in self}

    def __repr__(self) -> str:
        return "\n".join(f"- {finding}" for finding in self) or "No problem found."


def diagnose_training(data: TrainingData, plant: Plant | None) -> Diagnosis:
    """Run every check. Policy cycles are checked only if `plant` is given."""
    return Diagnosis(
        [
            *_check_divergence(data),
            *_check_coverage(data),
            *_check_oscillation(data),
            *(_check_policy_cycle(data, plant) if plant else ()),
            *_check_clipping(data),
        ]
    )


def _check_divergence(data: TrainingData) -> Iterator[Finding]:
    peaks = data.peak_values[-4:]
    increments = np.diff(peaks)
    # Converging values increase by less at each doubling of the step count.
    is_diverging = (
        len(increments) == 3
        and increments.min() > 0.05 * peaks[-1]
        and (np.diff(increments) > 0).all()
    )
    if not is_diverging and np.isfinite(peaks).all():
        return
    evidence = f"The largest is {peaks[-1]:.3g}, and grows more at each doubling of the step count."
    if getattr(data.agent, "discount", 1) == 1:
        yield Finding(
            "growth",
            f"The values diverge. {evidence}",
            "Use a `discount` below 1, or ensure that every episode can terminate.",
        )
    else:
        yield Finding(
            "growth",
            f"The values have not started to converge. {evidence}",
            "Train for more steps or lower `discount`. If the plant's state or reward diverges, "
            "end the episode there.",
        )


def _check_coverage(data: TrainingData) -> Iterator[Finding]:
    if data.agent and not isinstance(data.agent, TDAgent):
        return  # the paired learners enumerate actions, and do not rely on exploration
    is_visited = data.visits.any(axis=1)
    # Most buckets of a grid are unreachable, so only a map identifies the missed states.
    is_reachable = np.isin(list("".join(data.map_rows)), ["S", "."]) if data.has_map else is_visited
    mask = data.action_mask[is_reachable]
    unvisited_count = int((mask & (data.visits[is_reachable] == 0)).sum())
    if unvisited_count > (0 if data.has_map else _MAX_UNVISITED_FRACTION * mask.sum()):
        yield Finding(
            "unvisited",
            f"{unvisited_count:,} of {mask.sum():,} state-action pairs are unvisited in the states "
            f"known to be reachable; {is_visited.sum():,} of all {is_visited.size:,} states were "
            "visited.",
            "Train for more steps, raise `epsilon` or `initial_value`, or use fewer buckets.",
        )


def _check_oscillation(data: TrainingData) -> Iterator[Finding]:
    curve = data.curve
    rows_per_block = len(curve) // (2 * _BLOCK_COUNT)
    if rows_per_block < 2:
        return

    def split_blocks(column: Floats) -> Floats:
        """Split the second half of the run, without its incomplete last row, into blocks."""
        return column[-1 - rows_per_block * _BLOCK_COUNT : -1].reshape(_BLOCK_COUNT, rows_per_block)

    value_range = np.nanmax(data.values) - np.nanmin(data.values)  # the scale for values near 0
    returns = split_blocks(curve.returns)
    episodes_per_block = curve.episode[0] * rows_per_block
    return_std = np.sqrt(np.mean(split_blocks(curve.return_std) ** 2) + returns.var(axis=1).mean())
    values = split_blocks(curve.value)
    # Variation between initial states is noise, not oscillation.
    value_error = np.diff(values).std() / np.sqrt(2 * rows_per_block)
    for name, means, standard_error in (
        ("mean return", returns.mean(axis=1), return_std / np.sqrt(episodes_per_block)),
        ("value of the initial state", values.mean(axis=1), value_error),
    ):
        max_decrease = (np.maximum.accumulate(means) - means).max()
        max_increase = (means - np.minimum.accumulate(means)).max()
        scale = max(np.abs(means).max(), value_range)
        threshold = max(6 * standard_error, _MAX_RELATIVE_OSCILLATION * scale)
        if min(max_decrease, max_increase) > threshold:
            yield Finding(
                "oscillation",
                f"Learning oscillates: in the second half of the run, the {name} varied "
                f"between {means.min():.4g} and {means.max():.4g}.",
                "Decay `learning_rate` and `epsilon`, for example with VisitCount. On a continuous "
                "plant, also try finer buckets or `n_step`.",
            )
            return


def _check_policy_cycle(data: TrainingData, plant: Plant) -> Iterator[Finding]:
    if not plant.terminates:
        return
    evaluation = evaluate(plant, data.q, grid=data.grid, actions=data.greedy, episodes=40)
    is_truncated = ~evaluation.terminated
    is_deterministic = (
        isinstance(plant.disturbance, Outcomes)
        and len(plant.disturbance.values) == 1
        and all(axis.whole for axis in plant.observed)
        and not isinstance(plant, StatefulPlant)
    )
    if is_truncated.mean() <= (0 if is_deterministic else _MAX_TRUNCATED_FRACTION):
        return
    # If termination means failure, as in pole balancing, not terminating is the objective.
    terminal_returns = [
        *evaluation.returns[~is_truncated],
        *data.curve.returns[data.curve.terminated == 1],
    ]
    if evaluation.returns[is_truncated].mean() <= min(max(terminal_returns, default=0), 0):
        yield Finding(
            "loop",
            f"The greedy policy cycles: {is_truncated.sum()} of {len(is_truncated)} evaluation "
            f"episodes did not terminate within {evaluation.lengths[is_truncated].max():,} steps.",
            "Train for more steps with more exploration, or raise `discount` so that the terminal "
            "reward outweighs the cost of reaching it.",
        )


def _check_clipping(data: TrainingData) -> Iterator[Finding]:
    observation_count = max(data.steps + data.episodes, 1)
    for name, edges, counts in zip(data.grid.names, data.grid.edges, data.clips, strict=True):
        below, above = counts / observation_count
        if below + above > _MAX_CLIPPED_FRACTION:
            yield Finding(
                "clipping",
                f"Axis {name!r} is heavily clipped: {below:.0%} of observations were below "
                f"{edges[0]:g} and {above:.0%} above {edges[-1]:g}.",
                "Widen its range, or set its edges with Discretizer.quantile.",
            )
