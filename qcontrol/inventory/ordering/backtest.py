"""A rolling-origin back-test: each order depends only on the periods before it."""

import math
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from plants.arrays import Bools, Floats
from plants.inventory.dynamics import HOLDING_COST, ON_HAND
from qcontrol.forecasting.forecaster import Forecast
from qcontrol.inventory.budgets import HISTORY_BUDGET
from qcontrol.inventory.optimization import select_best_policy
from qcontrol.inventory.ordering.group_policy import GroupOrderPolicy
from qcontrol.inventory.ordering.planner import Planner
from qcontrol.inventory.ordering.replay import replay_demands
from qcontrol.inventory.policies.baselines import BASELINE_NAMES
from qcontrol.inventory.policies.performance import MAX_BATCHES, METRIC_COUNT, PERIODS, Performance
from qcontrol.readers.sales.history import SalesHistory
from qcontrol.readers.tables.column import Dates
from qcontrol.reporting.progress import open_progress_bar

_TEST_FRACTION = 0.2
_MAX_TEST_PERIODS = {"day": 182, "week": 52, "month": 24, "period": 100}
_MIN_TEST_PERIODS = _MIN_TRAINING_PERIODS = 6
_FIXED_LEVEL_REFITS = 4
_MAX_FORECAST_VALUES = 10_000_000  # held in memory, so that many tables are learned in one batch
_INTERMITTENT_FRACTION = 0.25  # effective sales per period, below which items are tested separately
_MIN_EFFECTIVE_SALES = 15


@dataclass(frozen=True)
class Backtest:
    """Each policy's results over the end of a history.

    Attributes
    ----------
    dates : ndarray
        The scored periods.
    by_period, by_item : dict of ndarray
        Each policy's totals, summed over items and over periods respectively.
    item_count : int
        The number of items that were replayed.
    batch_length : int
        The periods in a batch. Confidence intervals treat batches as independent.
    selected_policies : list of str
        For each item, the baseline that was significantly cheaper on its segment, or "learned".
    is_inconclusive : ndarray of bool
        A baseline was cheaper on the item's segment, but on too few sales to be selected.
    """

    dates: Dates
    by_period: dict[str, Floats] = field(repr=False)
    by_item: dict[str, Floats] = field(repr=False)
    item_count: int
    batch_length: int
    selected_policies: list[str] = field(repr=False)
    is_inconclusive: Bools = field(repr=False)

    @property
    def performance(self) -> dict[str, Performance]:
        """Each policy's performance, per item and period."""
        return {
            name: _sum_batches(totals, self.batch_length) for name, totals in self.by_period.items()
        }


def run_backtest(history: SalesHistory, planner: Planner) -> Backtest | None:
    """Run every policy over the last fifth of `history`, or return None if it is too short.

    All start from the same stock, one lead time before the scored periods. Where demand is
    unobserved, the forecast replaces it and the period is not scored. An item is excluded if
    its lead time leaves too few earlier periods.
    """
    item_count, period_count = history.sales.shape
    test_length = min(round(period_count * _TEST_FRACTION), _MAX_TEST_PERIODS[history.period])
    max_lead_time = period_count - test_length - _MIN_TRAINING_PERIODS
    planner = planner.select_items(lambda settings: settings.terms.lead_time <= max_lead_time)
    if test_length < _MIN_TEST_PERIODS or not planner.groups:
        return None
    lead_time = max(group.terms.lead_time for group in planner.groups)
    first_period = period_count - test_length - lead_time
    names = ["learned", *BASELINE_NAMES, "fixed_level"]
    if all(settings.current_rule for settings in planner.settings if settings):
        names.append("current")
    demands = np.where(history.is_stockout & ~(history.sales > 0), np.nan, history.sales)
    demands[:, history.is_closed] = 0
    min_sales = _INTERMITTENT_FRACTION * (~np.isnan(demands)).sum(axis=1)
    is_intermittent = _compute_effective_sample_size(demands, axis=1) < min_sales
    is_tested = np.array([settings is not None for settings in planner.settings])
    segments = np.array([~is_intermittent, is_intermittent]) & is_tested
    by_segment = np.zeros((len(segments), len(names), test_length, METRIC_COUNT))
    by_item = np.zeros((len(names), item_count, METRIC_COUNT))
    group_states = [
        np.full((len(names), len(group.rows), group.terms.state_size), np.nan)
        for group in planner.groups
    ]
    refit_interval = math.ceil((period_count - first_period) / _FIXED_LEVEL_REFITS)
    block_length = max(1, _MAX_FORECAST_VALUES // (item_count * (lead_time + 40)))
    for block_start in range(first_period, period_count, block_length):
        periods = range(block_start, min(block_start + block_length, period_count))
        forecasts = planner.compute_rolling_forecasts(history, periods)
        block_assignments = [planner.assign_policies(forecast) for forecast in forecasts]
        planner.learn_missing_plans(chain.from_iterable(block_assignments))
        with open_progress_bar("Back-testing", show=planner.progress) as update_progress:
            for period, forecast, assignments in zip(
                periods, forecasts, block_assignments, strict=True
            ):
                if (period - first_period) % refit_interval == 0:
                    fixed_rules = planner.optimize_fixed_rules(history.truncate_periods(period))
                totals = np.zeros_like(by_item)
                policies = planner.build_group_policies(assignments, fixed_rules)
                for policy, states in zip(policies, group_states, strict=True):
                    rows = policy.group.rows
                    totals[:, rows] = _replay_period(
                        policy, names, states, forecast, demands[rows, period]
                    )
                if period >= period_count - test_length:
                    by_item += totals
                    segment_totals = [totals[:, segment].sum(1) for segment in segments]
                    by_segment[:, :, period - period_count] = segment_totals
                update_progress((period + 1 - first_period) / (period_count - first_period))
    if not by_item[..., PERIODS].any():
        return None

    batch_length = max(int(np.median(planner.horizons)), 7 if history.period == "day" else 2)
    fill_rate = max(group.fill_rate or 0 for group in planner.groups)
    cost_weights = np.zeros((item_count, 1))
    for group in planner.groups:
        cost_weights[group.rows, 0] = np.where(
            holding := group.item_terms[:, HOLDING_COST], holding, 1
        )
    selected_policies = np.full(item_count, "learned", dtype=object)
    is_inconclusive = np.zeros(item_count, dtype=np.bool_)
    for segment, totals in zip(segments, by_segment, strict=True):
        performance = {
            name: _sum_batches(totals[index], batch_length) for index, name in enumerate(names)
        }
        # A replay is too short to select a rule for its fill rate alone.
        min_fill_rate = min(fill_rate, performance["learned"].fill_rate)
        best_policy = select_best_policy(
            performance, min_fill_rate, HISTORY_BUDGET.min_relative_saving
        )
        # Between rare sales, costs vary so little that any difference appears significant. So
        # count the expected sales, from the whole history, rather than those that occurred.
        effective_sales = _compute_effective_sample_size(demands[segment] * cost_weights[segment])
        if effective_sales * test_length / period_count >= _MIN_EFFECTIVE_SALES:
            selected_policies[segment] = best_policy
        else:
            is_inconclusive[segment] = best_policy != "learned"
    return Backtest(
        dates=history.dates[-test_length:],
        by_period=dict(zip(names, by_segment.sum(axis=0), strict=True)),
        by_item=dict(zip(names, by_item, strict=True)),
        item_count=int(is_tested.sum()),
        batch_length=batch_length,
        selected_policies=selected_policies.tolist(),
        is_inconclusive=is_inconclusive,
    )


def _replay_period(
    policy: GroupOrderPolicy, names: list[str], states: Floats, forecast: Forecast, demands: Floats
) -> Floats:
    """Simulate one period under each policy in `names`, and return its totals.

    `states` has the shape (policies, items, state), with NaN for an item that has not started.
    """
    group, terms = policy.group, policy.group.terms
    means = forecast.means[group.rows, : terms.lead_time + 1]
    means = np.where(forecast.is_integer[group.rows, np.newaxis], means.round(), means)
    is_active = (forecast.historical_means[group.rows] > 0) & ~policy.has_error
    # The initial pipeline delivers the forecast demand of each period of the lead time.
    is_starting = is_active & np.isnan(states[0, :, ON_HAND])
    states[:, is_starting] = 0
    states[:, is_starting, terms.age_class_count : terms.age_class_count + terms.lead_time] = means[
        is_starting, :-1
    ]
    is_observed = ~np.isnan(demands)
    demands = np.where(is_active, np.where(is_observed, demands, means[:, 0]), np.nan)
    totals = []
    for name, policy_states in zip(names, states, strict=True):
        rules = policy.compute_rules(name, np.nan_to_num(policy_states))
        totals.append(
            replay_demands(group.item_terms, rules, policy_states, demands[:, np.newaxis])
        )
    return np.asarray(totals) * is_observed[:, np.newaxis]


def _compute_effective_sample_size(demands: Floats, axis: int | None = None) -> Floats:
    """Return Kish's effective sample size: the equivalent number of equal sales."""
    square_sum = np.nansum(demands**2, axis=axis)
    return np.asarray(np.nansum(demands, axis=axis) ** 2 / np.maximum(square_sum, 1e-300))


def _sum_batches(totals: Floats, batch_length: int) -> Performance:
    batch_count = int(np.clip(len(totals) // batch_length, 2, MAX_BATCHES))
    return Performance(
        np.array([batch.sum(axis=0) for batch in np.array_split(totals, batch_count)])
    )
