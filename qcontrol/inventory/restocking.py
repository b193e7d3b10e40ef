"""`restock`: from a demand distribution to a policy, or from a sales history to orders."""

from dataclasses import replace

from plants.errors import InputError, require_integer
from plants.inventory.demand import Demand
from qcontrol.inventory.compact import CompactSettings
from qcontrol.inventory.comparison import Comparison
from qcontrol.inventory.optimization import optimize_policy
from qcontrol.inventory.options import RestockOptions
from qcontrol.inventory.policies.table_policy import build_state
from qcontrol.inventory.settings import ItemSettings
from qcontrol.options import accept_options

# Only a history needs these, which import pandas.
lazy from qcontrol.inventory.ordering.decisions import compute_orders
lazy from qcontrol.inventory.ordering.items import Item, build_items
lazy from qcontrol.inventory.ordering.orders import Orders
lazy from qcontrol.inventory.ordering.planner import Planner
lazy from qcontrol.readers.sales.history import read_history
lazy from qcontrol.readers.sales.stock import read_stock


@accept_options(RestockOptions)
def restock(options: RestockOptions) -> Comparison | Orders:
    """Learn order quantities by Q-learning, and compare them with classical inventory rules.

    Parameters
    ----------
    {parameters}

    Returns
    -------
    Comparison or Orders
        For `demand` and for `history` respectively.

    Examples
    --------
    >>> result = restock(demand="poisson:2", lead_time=0, holding=1, shortage=9)
    >>> round(result.cost["learned"], 2), round(result.cost["optimal"], 2)
    (2.75, 2.75)
    >>> result.policy.order(on_hand=1)
    3

    From a history:

    >>> terms = {"lead_time": 1, "holding": 1, "shortage": 9}
    >>> result = restock({"sales": [5] * 60}, on_hand=0, backtest=False, **terms)
    >>> result.to_pandas()["order"].tolist()
    [5]
    """
    require_integer("seed", options.seed)
    if options.workers is not None:
        require_integer("workers", options.workers, at_least=1)
    if (options.history is None) == (options.demand is None):
        raise InputError(
            'Exactly one of a sales history and `demand`, such as `demand="poisson:5"`, is '
            f"required; got {'neither' if options.demand is None else 'both'}."
        )
    if options.auto_grid:
        compact = replace(options.compact or CompactSettings(), automatic=True)
        options = replace(options, compact=compact)
    return _restock_history(options) if options.demand is None else _restock_distribution(options)


def _restock_distribution(options: RestockOptions) -> Comparison:
    assert options.demand is not None
    if options.scheduler is not None:
        raise InputError(
            "`scheduler` distributes the items of a history, so it cannot be combined with "
            f"`demand`; got {options.scheduler!r}."
        )
    is_provided = {
        "stock": options.stock is not None,
        "on_hand": options.on_hand is not None,
        "as_of": options.as_of is not None,
        "gaps": options.gaps is not None,
        "count_rows": options.count_rows,
        "ignore": bool(options.ignore),
        "in_stock": options.in_stock is not None,
        "date": options.date is not None,
        "period": options.period is not None,
        "item": bool(options.item),
        "quantity": bool(options.quantity),
        "only": bool(options.only),
    }
    if name := next(filter(is_provided.get, is_provided), None):
        raise InputError(
            f"`{name}` requires a sales history; got `demand`. To order for a given stock, load "
            "policy.json and call its order method."
        )
    settings = ItemSettings.from_options(options.get_item_options())
    return Comparison(
        optimize_policy(
            Demand.from_string(options.demand)
            if isinstance(options.demand, str)
            else options.demand,
            settings.terms,
            fill_rate=settings.fill_rate,
            current_rule=settings.current_rule,
            compact=options.compact,
            seed=options.seed,
        )
    )


def _restock_history(options: RestockOptions) -> Orders:
    assert options.history is not None
    item_options = options.get_item_options()
    if options.stock is None:
        settings = ItemSettings.from_options(item_options)  # validated before the slow read
        if options.on_hand is not None:
            build_state(settings.terms, options.on_hand)
        history = read_history(options.history, options)
        items: list[Item | None] = [Item(settings, options.on_hand)] * len(history.keys)
        if options.on_hand is None:
            history.notes.append(
                "The stock is unknown, so there are no order quantities. They require `stock`, or "
                "`on_hand` for one value for all items."
            )
    elif options.on_hand is not None:
        raise InputError("At most one of `stock` and `on_hand` is allowed; got both.")
    else:
        history = read_history(options.history, options)
        items = build_items(read_stock(history, options), history.labels, item_options)
    planner = Planner(
        [item.settings if item else None for item in items],
        compact=options.compact,
        seed=options.seed,
        workers=options.workers,
        progress=options.progress,
        scheduler=options.scheduler,
    )
    return compute_orders(history, items, planner, with_backtest=options.backtest)
