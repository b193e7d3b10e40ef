"""The metrics of a simulated policy."""

import functools
from dataclasses import dataclass

from plants.arrays import Floats
from plants.jit import inlined
from qcontrol.intervals import compute_ratio_half_width

# The columns of `Performance.totals`.
PERIODS, COST, DEMAND, UNMET, STOCKOUT_PERIODS, ENDING_INVENTORY, EXPIRED, ORDERS = range(8)
METRIC_COUNT = 8
MAX_BATCHES = 32


@dataclass(frozen=True)
class Performance:
    """A policy's simulated metrics, with confidence intervals by the method of batch means.

    Attributes
    ----------
    totals : ndarray, shape (batches, METRIC_COUNT)
        The sum of each metric over each batch of periods.
    """

    totals: Floats

    @functools.cached_property
    def _sums(self) -> list[float]:
        return list(self.totals.sum(axis=0).tolist())

    def compute_ratio(self, numerator: int, denominator: int = PERIODS) -> float:
        """Return the ratio of the sums of two columns of `totals`."""
        return self._sums[numerator] / (self._sums[denominator] or 1)

    def compute_half_width(self, numerator: int, denominator: int = PERIODS) -> float:
        """Return the half-width of the 95% confidence interval of `compute_ratio`."""
        ratio = self.compute_ratio(numerator, denominator)
        return compute_ratio_half_width(
            ratio, self.totals[:, numerator], self.totals[:, denominator]
        )

    @property
    def cost(self) -> float:
        """The mean cost per period."""
        return self.compute_ratio(COST)

    @property
    def fill_rate(self) -> float:
        """The fraction of demand met immediately from stock."""
        return 1 - self.compute_ratio(UNMET, DEMAND)

    @property
    def in_stock_rate(self) -> float:
        """The fraction of periods in which all demand was met."""
        return 1 - self.compute_ratio(STOCKOUT_PERIODS)

    @property
    def mean_inventory(self) -> float:
        """The mean stock on hand at the end of a period."""
        return self.compute_ratio(ENDING_INVENTORY)

    @property
    def mean_waste(self) -> float:
        """The mean number of units that expire per period."""
        return self.compute_ratio(EXPIRED)

    @property
    def order_frequency(self) -> float:
        """The mean number of orders per period."""
        return self.compute_ratio(ORDERS)

    def compute_cost_difference(self, other: Performance) -> tuple[float, float]:
        """Return the paired difference in cost per period from `other`, and its 95% half-width."""
        totals = self.totals.copy()
        totals[:, COST] -= other.totals[:, COST]
        difference = Performance(totals)
        return difference.cost, difference.compute_half_width(COST)

    def to_dict(self) -> dict[str, float]:
        """Return the metrics. A key that ends in "_margin" is a 95% half-width."""
        return {
            "cost": self.cost,
            "cost_margin": self.compute_half_width(COST),
            "fill_rate": self.fill_rate,
            "fill_rate_margin": self.compute_half_width(UNMET, DEMAND),
            "periods_in_stock": self.in_stock_rate,
            "stock": self.mean_inventory,
            "stock_margin": self.compute_half_width(ENDING_INVENTORY),
            "waste": self.mean_waste,
            "waste_margin": self.compute_half_width(EXPIRED),
            "orders": self.order_frequency,
        }


@inlined
def accumulate_metrics(
    totals: Floats, order: float, demand: float, outcome: tuple[float, float, float, float]
) -> None:
    """Add the `outcome` of one simulated period to a row of `Performance.totals`."""
    cost, unmet, ending_inventory, expired = outcome
    totals[PERIODS] += 1
    totals[COST] += cost
    totals[DEMAND] += demand
    totals[UNMET] += unmet
    totals[STOCKOUT_PERIODS] += unmet > 1e-9
    totals[ENDING_INVENTORY] += ending_inventory
    totals[EXPIRED] += expired
    totals[ORDERS] += order > 0
