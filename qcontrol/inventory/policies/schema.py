"""The keys of a saved restocking policy. Renaming a field here changes the file format."""

from typing import Literal

import msgspec

from qcontrol.discretizer.grid import SavedGrid

POLICY_KIND = "restock-policy"

type StateRepresentation = Literal["state", "position", "surplus"]


class SavedTerms(msgspec.Struct, frozen=True):
    """The keyword arguments of `plants.InventoryParameters`."""

    lead_time: int
    holding: float
    shortage: float
    order_cost: float
    unit_cost: float
    waste: float
    backorders: bool
    review: int
    pack: float
    min_order: float
    max_order: float | None
    capacity: float | None
    shelf_life: int | None
    issue: Literal["fifo", "lifo"]


class SavedForecast(msgspec.Struct, frozen=True):
    """A `DemandForecast`."""

    means: list[float]
    variances: list[float]
    scale: float
    cover: int | None = None


class SavedPolicy(msgspec.Struct, frozen=True):
    """A `RestockPolicy`."""

    terms: SavedTerms
    representation: StateRepresentation = msgspec.field(name="view")
    grid: SavedGrid
    table: list[float]
    means: list[float]
    variances: list[float]
    order_threshold: float = msgspec.field(name="least")
    forecast: SavedForecast | None = msgspec.field(name="outlook")
