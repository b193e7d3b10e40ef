"""Forecast the items of a history and learn their tables, in parallel."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from plants.arrays import Floats
from plants.errors import InputError
from plants.inventory.dynamics import InventoryParameters
from qcontrol.forecasting.censoring import estimate_demand
from qcontrol.forecasting.forecaster import Forecast, forecast_demand
from qcontrol.inventory.compact import CompactSettings
from qcontrol.inventory.optimization import Plan
from qcontrol.inventory.ordering.group_policy import GroupOrderPolicy
from qcontrol.inventory.ordering.policy_assignment import (
    ItemGroup,
    PolicyAssignment,
    PolicySpec,
    normalize_costs,
)
from qcontrol.inventory.ordering.replay import build_base_stock_rules, optimize_fixed_levels
from qcontrol.inventory.policies.baselines import Rule
from qcontrol.inventory.policies.order_rules import CAP
from qcontrol.inventory.policies.table_policy import MAX_COVER_PERIODS
from qcontrol.inventory.settings import ItemSettings
from qcontrol.parallel import get_worker_count, run_jobs
from qcontrol.readers.sales.history import SalesHistory
from qcontrol.reporting.progress import open_progress_bar

_TABLES_PER_PROCESS = 40  # fewer are learned before a new process has started
# In item-periods: the smallest history that gains from threads, and a memory limit for all threads.
_MIN_THREADED_SIZE, _MAX_CONCURRENT_SIZE = 50_000, 8_000_000


@dataclass
class Planner:
    """A cache of the tables of a set of items, learned on demand.

    Attributes
    ----------
    settings : sequence of ItemSettings
        One for each item of the history, or None for an excluded item.
    """

    settings: Sequence[ItemSettings | None]
    compact: CompactSettings | None = None
    seed: int = 0
    workers: int | None = None
    progress: bool = False
    scheduler: str | None = None
    plans: dict[PolicySpec, Plan | InputError] = field(default_factory=dict)

    @functools.cached_property
    def groups(self) -> list[ItemGroup]:
        """The groups of items that can share tables."""
        distinct_terms = {settings.terms for settings in self.settings if settings}
        vectors = {terms: terms.to_vector() for terms in distinct_terms}
        group_terms = {
            terms: normalize_costs(terms) if len(vectors) > 1 else terms for terms in vectors
        }
        members: dict[tuple[InventoryParameters, float | None], list[tuple[int, Floats, Floats]]]
        members = defaultdict(list)
        for row, settings in enumerate(self.settings):
            if settings:
                rule = settings.current_rule or Rule(0, 0, 0)
                key = group_terms[settings.terms], settings.fill_rate
                members[key].append((row, vectors[settings.terms], rule.parameters))
        return [
            ItemGroup(*key, *map(np.array, zip(*items, strict=True)))
            for key, items in members.items()
        ]

    @functools.cached_property
    def horizons(self) -> list[int]:
        """Each item's protection interval: the lead time plus the review period."""
        item_terms = (settings.terms for settings in self.settings if settings)
        return [terms.lead_time + terms.review for terms in item_terms]

    def select_items(self, predicate: Callable[[ItemSettings], bool]) -> Planner:
        """Return a planner with the same cache that excludes the items that fail `predicate`."""
        selected = [item if item and predicate(item) else None for item in self.settings]
        return replace(self, settings=selected)

    def compute_forecast(self, history: SalesHistory) -> Forecast:
        """Forecast as many periods as any item's order can cover."""
        forecast_length = max(self.horizons) + MAX_COVER_PERIODS
        return forecast_demand(history, int(np.median(self.horizons)), forecast_length)

    def compute_rolling_forecasts(self, history: SalesHistory, periods: range) -> list[Forecast]:
        """Return, for each of `periods`, the forecast from the periods before it."""
        thread_count = min(
            get_worker_count(self.workers), _MAX_CONCURRENT_SIZE // history.sales.size
        )
        thread_count = max(thread_count, 1) if history.sales.size > _MIN_THREADED_SIZE else 1

        def forecast_from_origin(period: int) -> Forecast:
            return self.compute_forecast(history.truncate_periods(period))

        forecasts = {}
        with open_progress_bar(
            "Forecasting from past origins", show=self.progress
        ) as update_progress:
            results = run_jobs(forecast_from_origin, periods, workers=thread_count, threads=True)
            for index, forecast in results:
                forecasts[index] = forecast
                update_progress(len(forecasts) / len(periods))
        return [forecasts[index] for index in range(len(periods))]

    def optimize_fixed_rules(self, history: SalesHistory, *, cap_orders: bool = False) -> Floats:
        """Return each item's best constant base stock, the baseline that uses no forecast.

        In steady state that rule reorders what was sold, but from a low stock its whole level would
        arrive at once. Under lost sales, `cap_orders` limits an order to the maximum past demand.
        """
        demand, rules = (
            estimate_demand(history),
            build_base_stock_rules(np.zeros(len(history.keys))),
        )
        demand[:, history.is_closed] = 0
        for group in self.groups:
            group_demand, terms = demand[group.rows], group.terms
            rules[group.rows] = build_base_stock_rules(optimize_fixed_levels(group, group_demand))
            if cap_orders and terms.lead_time and not terms.backorders:
                rules[group.rows, CAP] = terms.review * np.nan_to_num(group_demand).max(axis=1)
        return rules

    def assign_policies(self, forecast: Forecast) -> list[PolicyAssignment]:
        """Assign the items of each group to tables."""
        return [PolicyAssignment.from_forecast(group, forecast) for group in self.groups]

    def learn_missing_plans(self, assignments: Iterable[PolicyAssignment]) -> None:
        """Learn the tables of `assignments` that are not in `plans`."""
        specs = dict.fromkeys(spec for assignment in assignments for spec in assignment.specs)
        pending = [spec for spec in specs if spec and spec not in self.plans]
        if not pending:
            return
        learn_plan = functools.partial(PolicySpec.learn_plan, compact=self.compact, seed=self.seed)
        workers = self.workers or min(
            get_worker_count(None), 1 + len(pending) // _TABLES_PER_PROCESS
        )
        with open_progress_bar(
            f"Learning {len(pending):,} tables", show=self.progress
        ) as update_progress:
            local_spec = pending.pop()  # compiles the kernels once, rather than in every worker
            self.plans[local_spec] = learn_plan(local_spec)
            results = run_jobs(learn_plan, pending, workers=workers, scheduler=self.scheduler)
            for finished_count, (index, result) in enumerate(results, start=1):
                self.plans[pending[index]] = result
                update_progress(finished_count / len(pending))

    def build_group_policies(
        self, assignments: list[PolicyAssignment], fixed_rules: Floats | None = None
    ) -> list[GroupOrderPolicy]:
        """Return each group's policy. `fixed_rules` is required for the "fixed_level" baseline."""
        self.learn_missing_plans(assignments)
        return [
            GroupOrderPolicy(
                assignment,
                [self.plans[spec] if spec else None for spec in assignment.specs],
                None if fixed_rules is None else fixed_rules[assignment.group.rows],
            )
            for assignment in assignments
        ]
