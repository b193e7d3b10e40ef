"""Assign items to policy tables. Items with nearly equal demand and terms share one."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from plants.arrays import Floats, Ints
from plants.errors import InputError
from plants.inventory.demand import Demand
from plants.inventory.dynamics import InventoryParameters
from qcontrol.inventory.budgets import HISTORY_BUDGET
from qcontrol.inventory.compact import CompactSettings
from qcontrol.inventory.optimization import Plan, optimize_policy
from qcontrol.inventory.policies.table_policy import compute_cover_periods

# It imports pandas, which a worker that learns tables does not need.
lazy from qcontrol.forecasting.forecaster import Forecast

# Adjacent tables differ by these ratios. An item is rescaled to the mean of its table.
_MEAN_RATIO, _HIGH_VOLUME_MEAN_RATIO, _DISPERSION_RATIO = 1.15, 1.5, 1.25
_HIGH_VOLUME_ORDERS = 10  # the mean demand per period, in minimum orders
_MIN_MEAN, _MIN_DISPERSION = 0.002, 0.01


@dataclass(frozen=True)
class PolicySpec:
    """The terms and the rounded demand model for which one table is learned.

    Attributes
    ----------
    dispersion_index : float
        The variance divided by the mean.
    lump_mean, lump_variation : float
        For lumpy demand, the mean size of a sale and its coefficient of variation. Otherwise 0.
    """

    terms: InventoryParameters
    fill_rate: float | None
    mean: float
    dispersion_index: float
    is_integer: bool
    lump_mean: float
    lump_variation: float

    def build_demand(self) -> Demand:
        """Return the training distribution."""
        if self.lump_mean:
            size = Demand.gamma(self.lump_mean, self.lump_mean * self.lump_variation)
            return Demand.lumpy(min(self.mean / self.lump_mean, 1), size)
        sd = math.sqrt(self.mean * self.dispersion_index)
        if not self.is_integer:
            return Demand.gamma(self.mean, sd, 2.0 ** math.floor(math.log2(min(sd, self.mean) / 8)))
        family = Demand.gamma if self.dispersion_index < 1 else Demand.negative_binomial
        return family(self.mean, sd)

    def learn_plan(self, compact: CompactSettings | None, seed: int) -> Plan | InputError:
        """Return the learned table with its baselines, or the error that prevents learning."""
        try:
            with np.errstate(under="ignore"):
                demand, terms, target = self.build_demand(), self.terms, self.fill_rate
                return optimize_policy(
                    demand,
                    terms,
                    fill_rate=target,
                    compact=compact,
                    budget=HISTORY_BUDGET,
                    seed=seed,
                )
        except InputError as error:
            return error
        except (ArithmeticError, MemoryError, ValueError) as error:
            return InputError(f"Learning failed at a mean demand of {self.mean:.4g}: {error!r}.")


@dataclass(frozen=True)
class ItemGroup:
    """Items whose terms are equal up to a common factor on the costs.

    Attributes
    ----------
    terms : plants.InventoryParameters
        The terms on which their tables are learned.
    rows : ndarray of int
        Each item's row in the history.
    item_terms : ndarray
        Each item's own terms, as the kernels read them.
    current_rules : ndarray
        Each item's current rule as `Rule.parameters`, or zeros.
    """

    terms: InventoryParameters
    fill_rate: float | None
    rows: Ints
    item_terms: Floats
    current_rules: Floats


@dataclass(frozen=True)
class PolicyAssignment:
    """The table that each item of a group uses for its next order.

    Attributes
    ----------
    specs : list of PolicySpec or None
        Entry 0 is None, for the items with no forecast demand.
    spec_indices : ndarray of int
        Each item's index in `specs`.
    forecast_means : ndarray, shape (items, periods)
    covered_means : ndarray
        The mean of `forecast_means` over the periods that an order placed now covers.
    """

    group: ItemGroup
    specs: list[PolicySpec | None]
    spec_indices: Ints
    forecast_means: Floats
    covered_means: Floats

    @classmethod
    def from_forecast(cls, group: ItemGroup, forecast: Forecast) -> PolicyAssignment:
        """Round each item's forecast to the demand model of a table."""
        terms, rows = group.terms, group.rows
        means = _shift_closed_arrivals(forecast.means[rows], terms)
        means_after_arrival = means[:, terms.lead_time :]
        cover = compute_cover_periods(terms, means_after_arrival[:, :7].mean(axis=1))
        covered_means = means_after_arrival.cumsum(axis=1)[np.arange(len(rows)), cover - 1] / cover
        has_demand = (covered_means > 0) & (
            (covered_means >= _MIN_MEAN) | ~forecast.is_integer[rows]
        )
        index_by_model: dict[tuple[Any, ...], int] = {}
        spec_indices = np.zeros(len(rows), dtype=np.int64)
        spec_indices[has_demand] = [
            index_by_model.setdefault(model, len(index_by_model) + 1)
            for model in _round_demand_models(
                forecast, rows[has_demand], covered_means[has_demand], terms
            )
        ]
        specs = [None, *(PolicySpec(terms, group.fill_rate, *model) for model in index_by_model)]
        return cls(group, specs, spec_indices, means, covered_means)


def normalize_costs(terms: InventoryParameters) -> InventoryParameters:
    """Express costs as rounded multiples of the holding cost, as only ratios affect orders."""
    if not terms.holding:
        return terms
    # The margin is rounded, not the shortage cost, which includes the unit cost.
    included_cost = terms.unit_cost * (terms.shortage > terms.unit_cost)
    costs = terms.order_cost, terms.unit_cost, terms.waste, terms.shortage - included_cost
    order_cost, unit_cost, waste, margin = (
        _round_to_two_digits(cost / terms.holding) for cost in costs
    )
    shortage = margin + unit_cost * bool(included_cost)
    return replace(
        terms,
        holding=1.0,
        shortage=shortage,
        order_cost=order_cost,
        unit_cost=unit_cost,
        waste=waste,
    )


def _round_demand_models(
    forecast: Forecast, rows: Ints, means: Floats, terms: InventoryParameters
) -> list[tuple[Any, ...]]:
    """Return the fields of each item's `PolicySpec` that describe its demand."""
    is_integer, (sale_means, sale_sds) = forecast.is_integer[rows], forecast.lump_moments[rows].T
    is_lumpy = means < sale_means
    # Packs, limits and order costs do not scale with demand, so they need a finer grid of means.
    is_scalable = not (terms.order_cost or terms.max_order or terms.capacity)
    is_high_volume = is_scalable & ~is_lumpy & (means > _HIGH_VOLUME_ORDERS * terms.smallest_order)
    mean_ratios = np.where(is_high_volume, _HIGH_VOLUME_MEAN_RATIO, _MEAN_RATIO)
    rounded_means = _round_geometrically(means, mean_ratios)
    variances = forecast.compute_variance(rows, means, terms.lead_time + terms.review)
    # For nearly constant integer demand, the nearest unit matters.
    is_constant = is_integer & ~is_lumpy & (variances < 0.25) & (means > 0.75)
    rounded_means[is_constant] = means[is_constant].round(1)
    is_slow_moving = is_integer & (means < 0.7)
    min_dispersion = np.where(is_slow_moving, 1, _MIN_DISPERSION * np.minimum(rounded_means, 1))
    dispersion = np.maximum(variances * rounded_means / means**2, min_dispersion)
    dispersion = _round_geometrically(dispersion, _DISPERSION_RATIO) * ~is_lumpy
    lump_means, lump_variations = np.zeros((2, len(rows)))
    lump_means[is_lumpy] = list(map(_round_to_two_digits, sale_means[is_lumpy]))
    lump_variations[is_lumpy] = (sale_sds[is_lumpy] / sale_means[is_lumpy]).round(1)
    columns = (rounded_means, dispersion, is_integer, lump_means, lump_variations)
    return list(zip(*(column.tolist() for column in columns), strict=True))


def _round_geometrically(values: Floats, ratio: Floats | float) -> Floats:
    return np.asarray(ratio ** np.round(np.log(values) / np.log(ratio)))


def _round_to_two_digits(value: float) -> float:
    return float(f"{value:.2g}")


def _shift_closed_arrivals(means: Floats, terms: InventoryParameters) -> Floats:
    """Assign the next open period's demand to an order that arrives while closed, in place."""
    arrival = terms.lead_time
    closed_rows = np.flatnonzero(~means[:, arrival : arrival + terms.review].any(axis=1))
    delays = np.argmax(means[closed_rows, arrival:] > 0, axis=1)
    is_still_fresh = delays + 2 < (terms.shelf_life or math.inf)
    rows, opening = closed_rows[is_still_fresh], arrival + delays[is_still_fresh]
    means[rows, arrival], means[rows, opening] = means[rows, opening], means[rows, arrival]
    return means
