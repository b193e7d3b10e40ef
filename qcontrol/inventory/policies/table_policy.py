"""A learned restocking policy: a table, and the look-up from an inventory state to an order."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import msgspec
import numpy as np
lazy import pandas as pd

from plants.arrays import Floats, Ints
from plants.errors import InputError, require_integer, require_number
from plants.inventory.dynamics import ON_HAND, PHASE, InventoryParameters, round_order
from plants.jit import kernel
from qcontrol.discretizer.grid import Discretizer
from qcontrol.inventory.policies.projection import compute_projected_inventory
from qcontrol.inventory.policies.schema import (
    POLICY_KIND,
    SavedForecast,
    SavedPolicy,
    SavedTerms,
    StateRepresentation,
)
from qcontrol.inventory.policies.simulation import (
    POSITION_TABLE,
    PROJECTION_TABLE,
    STATE_TABLE,
    PolicyArrays,
)
from qcontrol.storage import PathLike, SavedFile, encode_saved, write_file

UNLEARNED = -1.0
MAX_COVER_PERIODS = 28
_TABLE_KINDS = {"state": STATE_TABLE, "position": POSITION_TABLE, "surplus": PROJECTION_TABLE}
_STATE_DISTANCE_WEIGHT = 0.01  # breaks ties between states with equal projected inventory


@dataclass(frozen=True, eq=False)
class DemandForecast:
    """An item's forecast from the current period, which replaces the training demand.

    Attributes
    ----------
    means, variances : ndarray
        For each period, from the first after the history.
    scale : float
        The mean demand that the first order covers, divided by the mean training demand.
    cover : int, optional
        The number of periods that an order covers. If None, the forecast applies to every period.
    """

    means: Floats
    variances: Floats
    scale: float
    cover: int | None = None

    def advance_periods(self, period: int, lead_time: int, training_mean: float) -> DemandForecast:
        """Return the forecast from `period` on. After its end, demand stays at its mean."""
        if not period or self.cover is None:
            return self
        indices = min(period, len(self.means)) + np.arange(lead_time + self.cover)
        means, variances = (
            np.append(values, values.mean()).take(indices, mode="clip")
            for values in (self.means, self.variances)
        )
        scale = float(means[lead_time:].mean()) / training_mean
        return DemandForecast(means, variances, scale, self.cover)


@dataclass(frozen=True, eq=False)
class RestockPolicy:
    """A Q-learned table that maps an inventory state to an order.

    Attributes
    ----------
    terms : plants.InventoryParameters
    representation : {"state", "position", "surplus"}
        The table's axes besides the period: the stock and each pipeline order; the inventory
        position; or the projected inventory level.
    grid : Discretizer
    table : ndarray
        Each row's order quantity, or -1 for a state that was not learned. For "surplus", each
        row's order-up-to level.
    means, variances : ndarray
        The moments of the training demand in each period of its cycle.
    order_threshold : float
        A "surplus" table orders only quantities above this.
    forecast : DemandForecast, optional
        The item's forecast, for a policy learned from a history.

    Examples
    --------
    >>> import qcontrol
    >>> policy = qcontrol.restock(demand="poisson:2", lead_time=0, holding=1, shortage=9).policy
    >>> policy.order(on_hand=1), policy.order(on_hand=10)
    (3, 0)
    """

    terms: InventoryParameters
    representation: StateRepresentation
    grid: Discretizer
    table: Floats
    means: Floats
    variances: Floats
    order_threshold: float = 0.0
    forecast: DemandForecast | None = None

    def order(
        self,
        on_hand: float,
        due: Sequence[float] = (),
        *,
        expires: Sequence[float] = (),
        period: int = 0,
    ) -> float:
        """Return the quantity to order now, after order rounding to packs and limits.

        Parameters
        ----------
        on_hand : float
            The stock after this period's delivery. Negative for backorders.
        due : sequence of float
            The pipeline orders that arrive in 1, 2, ... periods.
        expires : sequence of float
            The units on hand with 1, 2, ... periods of remaining life. The others are fresh.
        period : int, default 0
            Counted from the start of the demand's cycle or, for a policy from a history, from the
            first period after it. Orders are placed only in multiples of the review period.

        Returns
        -------
        float
            An int if the pack size is an integer.
        """
        state, late_deliveries = build_state(self.terms, on_hand, due, expires)
        if require_integer("period", period) % self.terms.review:
            return 0
        if self.forecast is None:
            state[PHASE] = period % self.grid.shape[PHASE]
        quantity = self._compute_quantity(state, late_deliveries, period)
        order = round_order(
            self._terms_vector, quantity, state[ON_HAND:].sum() + sum(late_deliveries)
        )
        return int(order) if self.terms.pack % 1 == 0 else round(order, 9)

    def _compute_quantity(
        self, state: Floats, late_deliveries: Sequence[float], period: int
    ) -> float:
        means, variances, scale = self.means, self.variances, 1.0
        if forecast := self.forecast:
            forecast = forecast.advance_periods(period, self.terms.lead_time, means.mean())
            means, variances, scale = forecast.means, forecast.variances, forecast.scale
        elif self.representation == "state" and not late_deliveries:
            row = self.grid.index(state)
            if self.table[row] != UNLEARNED and (self.grid.centres(row) == state).all():
                return float(self.table[row])
        if not scale:
            return 0.0
        credit = 0.0
        if late_deliveries:
            cover = compute_cover_periods(self.terms, self.means.mean(keepdims=True))[0]
            covered_periods = int(state[PHASE]) + self.terms.lead_time + np.arange(cover)
            covered_demands = means.take(covered_periods, mode="wrap")
            credit = compute_delivery_credit(late_deliveries, covered_demands)
        moments = (
            (means[np.newaxis] / scale, variances[np.newaxis] / scale**2) if forecast else None
        )
        quantities = self.compute_quantities(state[np.newaxis] / scale, credit / scale, moments)
        return float(quantities[0]) * scale

    def compute_quantities(
        self, states: Floats, credits: Floats | float, moments: tuple[Floats, Floats] | None
    ) -> Floats:
        """Return each state's quantity before order rounding, all at the training scale.

        `credits` is from `compute_delivery_credit`. `moments` holds each state's forecast means and
        variances, or is None for the training demand.
        """
        projected, arrival_variance = compute_projected_inventory(
            self._terms_vector, states, *(moments or (self.means, self.variances))
        )
        projected += credits
        if moments:
            projected -= self._compute_extra_safety_stock(moments[1], arrival_variance)
        if self.representation == "surplus":
            buckets = self.grid.edges[1][1:-1].searchsorted(projected, side="right")
            levels = self.table.reshape(self.grid.shape)[states[:, PHASE].astype(int), buckets]
            return np.where(levels - projected > self.order_threshold, levels - projected, 0.0)
        # Use the learned state with the nearest projected inventory, and correct for the distance.
        learned_states, learned_projected, orders = self._learned_rows
        rows = np.empty(len(states), dtype=np.int64)
        weight = _STATE_DISTANCE_WEIGHT * (self.representation == "state")
        _find_nearest_states(learned_states, learned_projected, states, projected, weight, rows)
        corrected = orders[rows] + learned_projected[rows] - projected - self.terms.pack / 2
        return np.where(orders[rows], corrected, 0.0)

    def _compute_extra_safety_stock(
        self, variances: Floats, arrival_variance: Floats
    ) -> Floats | float:
        """Return the change in safety stock for a lead-time variance other than in training."""
        lead_time, period_variance = self.terms.lead_time, self.variances[0]
        if not (lead_time and period_variance):
            return 0.0
        lead_time_variance = variances[:, :lead_time].sum(axis=1)
        review_variance = self.terms.review * period_variance
        retained_fraction = arrival_variance / np.where(lead_time_variance, lead_time_variance, 1)
        training_variance = retained_fraction * lead_time * period_variance
        ratio = (arrival_variance + review_variance) / (training_variance + review_variance)
        relative_change: Floats = np.sqrt(ratio) - 1
        return self._projected_reorder_point * relative_change

    @functools.cached_property
    def _projected_reorder_point(self) -> float:
        if self.representation == "surplus":
            return float(np.median(self.table)) - self.order_threshold
        _, projected, orders = self._learned_rows
        return float(projected[orders > 0].max()) if orders.any() else 0.0

    @functools.cached_property
    def _terms_vector(self) -> Floats:
        return self.terms.to_vector(len(self.means))

    @functools.cached_property
    def _learned_rows(self) -> tuple[Floats, Floats, Floats]:
        """The state, the projected inventory and the order of each learned row."""
        rows = np.flatnonzero(self.table != UNLEARNED)
        states = np.zeros((len(rows), self.terms.state_size))
        states[:, : len(self.grid.shape)] = self.grid.centres(rows)
        moments = self.means, self.variances
        projected, _ = compute_projected_inventory(self._terms_vector, states, *moments)
        return states, projected, self.table[rows]

    def shift_levels(self, offset: float) -> Self:
        """Return a "surplus" table with `offset` added to every order-up-to level."""
        return replace(self, table=self.table + offset)

    def to_arrays(self) -> PolicyArrays:
        """Return the policy as the simulator reads it."""
        kind, parameters = _TABLE_KINDS[self.representation], np.array([self.order_threshold])
        layout = self.grid.layout
        return PolicyArrays(kind, parameters, self.table, layout, self.means, self.variances)

    def list_rows(self) -> tuple[list[str], Floats]:
        """Return the column names, and a row for each learned state in a review period."""
        has_levels = self.representation == "surplus"
        names = [*self.grid.names, "up to" if has_levels else "order"]
        rows = np.column_stack([self.grid.centres(), self.table])
        is_learned = (self.table != UNLEARNED) | has_levels
        is_review = rows[:, PHASE] % self.terms.review == 0
        first_column = int(len(self.means) == 1)  # without seasonality the period is constant
        return names[first_column:], rows[is_learned & is_review, first_column:]

    def to_pandas(self) -> pd.DataFrame:
        """Return the table, with the centre of each bucket."""
        names, rows = self.list_rows()
        return pd.DataFrame(rows, columns=names)

    def encode_file(self) -> bytes:
        """Return the content of the saved file."""
        table = self.table if (self.table % 1).any() else self.table.astype(np.int64)
        saved_forecast = None
        if forecast := self.forecast:
            saved_forecast = SavedForecast(
                forecast.means.tolist(), forecast.variances.tolist(), forecast.scale, forecast.cover
            )
        saved = SavedPolicy(
            terms=SavedTerms(*(getattr(self.terms, key) for key in SavedTerms.__struct_fields__)),
            representation=self.representation,
            grid=self.grid.to_saved(),
            table=table.tolist(),
            means=self.means.tolist(),
            variances=self.variances.tolist(),
            order_threshold=self.order_threshold,
            forecast=saved_forecast,
        )
        return encode_saved(POLICY_KIND, saved)

    def save(self, path: PathLike) -> Path:
        """Write the policy as JSON, for `qcontrol.load`."""
        return write_file(path, self.encode_file())

    @classmethod
    def from_saved(cls, file: SavedFile) -> Self:
        """Rebuild a policy from a saved file."""
        saved = file.parse_content(SavedPolicy)
        grid = Discretizer.from_saved(saved.grid)
        terms = InventoryParameters(**msgspec.structs.asdict(saved.terms))
        table, means, variances = map(np.array, (saved.table, saved.means, saved.variances))
        forecast = None
        if stored := saved.forecast:
            forecast = DemandForecast(
                np.array(stored.means), np.array(stored.variances), stored.scale, stored.cover
            )
        representation = saved.representation
        if (
            len(table) != grid.size
            or len(grid.shape) != (terms.state_size if representation == "state" else 2)
            or not 0 < len(means) == len(variances)
            or grid.shape[PHASE] != math.lcm(len(means), terms.review)
            or min(means.min(), variances.min()) < 0
            or (representation != "surplus" and (table == UNLEARNED).all())
            or (forecast and not 0 < len(forecast.means) == len(forecast.variances))
            or (
                forecast
                and forecast.cover is not None
                and not (0 < forecast.cover <= len(forecast.means) and means.any())
            )
        ):
            raise InputError(
                f"The saved {POLICY_KIND} is not valid: its table, grid, terms and demand moments "
                f"must be consistent; got {len(table):,} table rows, a grid of shape {grid.shape}, "
                f"{len(means)} means and {len(variances)} variances."
            )
        threshold = saved.order_threshold
        return cls(terms, representation, grid, table, means, variances, threshold, forecast)

    def __repr__(self) -> str:
        return f"RestockPolicy({self.grid.size:,} rows over {', '.join(self.grid.names)})"


def build_state(
    terms: InventoryParameters,
    on_hand: float,
    due: Sequence[float] = (),
    expires: Sequence[float] = (),
) -> tuple[Floats, list[float]]:
    """Return the state vector, and the late deliveries: those from a new order's arrival on."""
    on_hand = require_number("on_hand", on_hand)
    if on_hand < 0 and not terms.backorders:
        raise InputError(
            f"`on_hand` must be at least 0 with lost sales; got {on_hand:g}. Correct it, or pass "
            "`backorders=True` if unmet demand is backordered."
        )
    pipeline, expiring = _require_quantities("due", due), _require_quantities("expires", expires)
    if any(expiring) and terms.shelf_life is None:
        raise InputError(f"`expires` requires `shelf_life`; got {sum(expiring):g} expiring units.")
    if sum(expiring) > max(on_hand, 0) + 1e-9:
        raise InputError(
            f"`expires` must sum to at most `on_hand`, {on_hand:g}; got {sum(expiring):g}."
        )
    state = np.zeros(terms.state_size)
    aged_stock = expiring[: terms.age_class_count - 1]
    state[ON_HAND : ON_HAND + len(aged_stock)] = aged_stock
    state[terms.age_class_count] = on_hand - sum(aged_stock)
    early_deliveries = pipeline[: max(terms.lead_time - 1, 0)]
    state[ON_HAND + terms.age_class_count :][: len(early_deliveries)] = early_deliveries
    late_deliveries = [0.0] * (terms.lead_time == 0) + pipeline[len(early_deliveries) :]
    return state, late_deliveries if any(late_deliveries) else []


def _require_quantities(prefix: str, quantities: Sequence[float]) -> list[float]:
    return [
        require_number(f"{prefix}_{number}", quantity, at_least=0)
        for number, quantity in enumerate(quantities, start=1)
    ]


def compute_cover_periods(terms: InventoryParameters, means: Floats) -> Ints:
    """Return the number of periods that a typical order covers, at each mean demand."""
    lot_sizes = (
        [terms.compute_economic_order_quantity(mean) for mean in means.tolist()]
        if terms.order_cost
        else 0
    )
    cover = np.maximum(lot_sizes, terms.smallest_order) / np.maximum(means, 1e-9)
    max_cover = min(terms.shelf_life or MAX_COVER_PERIODS, MAX_COVER_PERIODS)
    return np.asarray(np.maximum(terms.review, np.minimum(cover, max_cover).round()), np.int64)


def compute_delivery_credit(late_deliveries: Sequence[float], demands: Floats) -> float:
    """Return the stock to which `late_deliveries` are equivalent, for an order to meet `demands`.

    A delivery cannot meet earlier demand, so the order must still cover the periods before it.
    """
    arrivals = np.cumsum(np.append(late_deliveries, np.zeros(len(demands)))[: len(demands)])
    return float((arrivals + demands.sum() - demands.cumsum()).min())


@kernel
def _find_nearest_states(
    learned_states: Floats,
    learned_projected: Floats,
    states: Floats,
    projected: Floats,
    state_weight: float,
    rows: Ints,
) -> None:
    """Fill `rows` with each state's nearest neighbour among learned states of the same phase."""
    for index in range(len(states)):
        rows[index], min_distance = 0, np.inf
        for row in range(len(learned_states)):
            distance = (learned_projected[row] - projected[index]) ** 2
            if distance < min_distance and learned_states[row, PHASE] == states[index, PHASE]:
                for axis in range(ON_HAND, states.shape[1]):
                    distance += (
                        state_weight * (learned_states[row, axis] - states[index, axis]) ** 2
                    )
                if distance < min_distance:
                    rows[index], min_distance = row, distance
