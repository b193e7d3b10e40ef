"""The options of `restock`."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any

from qcontrol.options import Option, Seed
from qcontrol.readers.options import SalesReadOptions, TableSource
lazy from plants.inventory.demand import Demand
lazy from qcontrol.inventory.compact import CompactSettings

type DemandModel = Demand | str
type CompactState = CompactSettings


@dataclass(frozen=True, kw_only=True)
class DemandOptions:
    """The source of demand. Exactly one of the two is required."""

    history: Annotated[
        TableSource | None,
        Option(
            "A sales history in a long, wide or transaction layout.",
            "HISTORY",
            cli_type=Path,
            python_help="A path, a DataFrame or an array.",
        ),
    ] = field(default=None, kw_only=False)
    demand: Annotated[
        DemandModel | None,
        Option(
            "Instead of a history: poisson:MEAN, geometric:MEAN, negbin:MEAN,SD or gamma:MEAN,SD. "
            "Slashes separate the periods of a cycle, as in poisson:4/4/9.",
            "MODEL",
            cli_type=str,
            python_help="A plants.Demand is also accepted.",
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class ItemOptions:
    """An item's terms, objective and current rule. A stock file can override each per item."""

    lead_time: Annotated[
        int | None, Option("The number of periods until an order can meet demand. Required.", "N")
    ] = None
    holding: Annotated[
        float | None, Option("The cost per unit on hand at the end of a period. Required.", "COST")
    ] = None
    shortage: Annotated[
        float | None, Option("The cost per lost sale, or per backordered unit per period.", "COST")
    ] = None
    fill_rate: Annotated[
        float | None,
        Option("Instead of `shortage`: the fraction of demand to meet from stock.", "FRACTION"),
    ] = None
    review: Annotated[int, Option("The review period: order only every N periods.", "N")] = 1
    order_cost: Annotated[float, Option("The fixed cost per order.", "COST")] = 0.0
    unit_cost: Annotated[float, Option("The cost per unit ordered.", "COST")] = 0.0
    backorders: Annotated[bool, Option("Backorder unmet demand. By default it is lost.")] = False
    pack: Annotated[float, Option("The pack size: order in multiples of N.", "N")] = 1
    min_order: Annotated[float, Option("The minimum order quantity.", "N")] = 0
    max_order: Annotated[float | None, Option("The maximum order quantity.", "N")] = None
    capacity: Annotated[float | None, Option("The maximum stock on hand and on order.", "N")] = None
    shelf_life: Annotated[
        int | None, Option("The number of periods in which a delivery can be sold.", "N")
    ] = None
    waste: Annotated[float, Option("The cost per unit that expires.", "COST")] = 0.0
    issue: Annotated[
        str, Option("The issuing policy: sell the oldest or the newest first.", "fifo|lifo")
    ] = "fifo"
    reorder_point: Annotated[
        float | None,
        Option("The reorder point of your current rule. Omit it for a base-stock rule.", "N"),
    ] = None
    order_up_to: Annotated[
        float | None, Option("The order-up-to level of your current rule, for comparison.", "N")
    ] = None

    def get_item_options(self) -> dict[str, Any]:
        """Return the fields of `ItemOptions` by name, without those of a subclass."""
        values = {option.name: getattr(self, option.name) for option in fields(ItemOptions)}
        return values | {"issue": self.issue.lower()}


@dataclass(frozen=True, kw_only=True)
class RestockOptions(SalesReadOptions, ItemOptions, DemandOptions):
    """The parameters of `restock`."""

    on_hand: Annotated[
        float | None,
        Option(
            "Instead of `stock`: the stock on hand of every item, with nothing on order. With "
            "neither, the result has levels and no order quantities.",
            "N",
        ),
    ] = None
    backtest: Annotated[bool, Option("Replay the last fifth of the history.")] = True
    compact: Annotated[
        CompactState | None,
        Option(
            "A CompactSettings: use a compact state with these buckets and actions, even if the "
            "exact state is small enough.",
            python_only=True,
        ),
    ] = None
    auto_grid: Annotated[
        bool, Option("Use a compact state with only the bucket edges that reduce the cost.")
    ] = False
    workers: Annotated[
        int | None,
        Option("The number of processes that learn tables. By default, set by the workload.", "N"),
    ] = None
    scheduler: Annotated[
        str | None, Option("A Dask scheduler, whose workers learn a history's tables.", "ADDRESS")
    ] = None
    seed: Seed = 0
    progress: Annotated[bool, Option("Show progress bars.", python_only=True)] = False
