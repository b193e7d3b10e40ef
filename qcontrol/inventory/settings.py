"""The validated terms and objective of one item."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from plants.errors import InputError
from plants.inventory.dynamics import InventoryParameters
from qcontrol.inventory.optimization import validate_objective
from qcontrol.inventory.policies.baselines import Rule


@dataclass(frozen=True)
class ItemSettings:
    """An item's terms, its fill-rate target and the rule that is currently used for it."""

    terms: InventoryParameters
    fill_rate: float | None = None
    current_rule: Rule | None = None

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> ItemSettings:
        """Validate the fields of `ItemOptions`. None means that an option was not provided."""
        provided = {name: value for name, value in options.items() if value is not None}
        fill_rate = provided.pop("fill_rate", None)
        rule_options = provided.pop("reorder_point", None), provided.pop("order_up_to", None)
        for name in ("lead_time", "holding"):
            if name not in provided:
                raise InputError(f"`{name}` is required.")
        if (fill_rate is None) == ("shortage" not in provided):
            received = "neither" if fill_rate is None else "both"
            raise InputError(
                f"Exactly one of `shortage` and `fill_rate` is required; got {received}."
            )
        terms = InventoryParameters(**{"shortage": 0.0, **provided})
        validate_objective(terms, fill_rate)
        if terms.shelf_life is None and (terms.waste or terms.issue != "fifo"):
            raise InputError(
                f"`waste` and `issue` require `shelf_life`; got {terms.waste:g} and "
                f"{terms.issue!r} without it."
            )
        return cls(terms, fill_rate, Rule.from_options(*rule_options))
