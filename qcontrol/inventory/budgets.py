"""The computation that is spent on one policy."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TrainingBudget:
    """The computation spent on one policy.

    Attributes
    ----------
    max_entries : int
        The size limit of a Q-table over the exact state.
    bucket_count : int
        The number of buckets of a table over the compact state.
    sweep_updates, rollout_steps : int
        The budgets of paired sweeps and of paired rollouts.
    tuning_periods, test_periods : int
        Simulated periods for tuning rules, and independent ones for comparing all policies.
    is_exact : bool
        Solve and evaluate exactly within the size limit. Otherwise the problem may be rescaled to
        coarser units to meet that limit.
    min_relative_saving : float
        The fraction of the cost that a baseline must save, significantly, to be recommended.
    lot_size_factors : tuple of float
        Under a fill-rate target, the multiples of the best (s, S) rule's lot size to compare.
    workers : int, optional
    """

    max_entries: int
    bucket_count: int
    sweep_updates: int
    rollout_steps: int
    tuning_periods: int
    test_periods: int
    is_exact: bool
    min_relative_saving: float
    lot_size_factors: tuple[float, ...]
    workers: int | None = None


FULL_BUDGET = TrainingBudget(
    12_000_000, 24, 500_000_000, 40_000_000, 400_000, 4_000_000, True, 1e-6, (1, 0.8, 0.9, 1.1, 1.2)
)
# For one of hundreds of tables, whose demand distribution is itself only an estimate.
HISTORY_BUDGET = TrainingBudget(
    60_000, 16, 8_000_000, 800_000, 8_000, 30_000, False, 0.005, (1,), workers=1
)
