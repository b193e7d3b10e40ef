"""Each item's settings and current stock: the options, overridden by its row of a stock file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from plants.errors import InputError
from qcontrol.inventory.settings import ItemSettings
from qcontrol.readers.sales.overrides import COST_PARAMETERS
from qcontrol.readers.sales.stock import StockRecord


@dataclass(frozen=True)
class Item:
    """An item of a history, with its stock in the first period after the history.

    If its overrides are invalid, `settings` is None and `error_message` gives the cause.
    `on_hand` is None if the stock is unknown.
    """

    settings: ItemSettings | None
    on_hand: float | None = None
    due: tuple[float, ...] = ()
    expires: tuple[float, ...] = ()
    error_message: str = ""


def build_items(
    records: Sequence[StockRecord | None], labels: Sequence[str], options: Mapping[str, Any]
) -> list[Item | None]:
    """Return each item, or None if the stock file has no row for it. At least one has settings."""
    settings_cache: dict[tuple[Any, ...], ItemSettings | str] = {}

    def build_item(record: StockRecord, label: str) -> Item:
        if (key := tuple(record.overrides.items())) not in settings_cache:
            settings_cache[key] = _resolve_settings(options, record.overrides, label)
        stock = record.on_hand, record.due, record.expires
        if isinstance(settings := settings_cache[key], str):
            return Item(None, *stock, settings)
        return Item(settings, *stock)

    pairs = zip(records, labels, strict=True)
    items = [build_item(record, label) if record else None for record, label in pairs]
    if not any(item and item.settings for item in items):
        errors = (
            f"Item {labels[index]}: {item.error_message}"
            for index, item in enumerate(items)
            if item
        )
        raise InputError(next(errors))
    return items


def _resolve_settings(
    options: Mapping[str, Any], overrides: Mapping[str, Any], label: str
) -> ItemSettings | str:
    """Return an item's settings, or the error message with which it is skipped.

    A negative cost, or a capacity below the minimum order, raises `InputError` as the option does.
    """
    if errors := [value for value in overrides.values() if isinstance(value, InputError)]:
        return str(errors[0])
    merged = _merge_overrides(options, overrides)
    try:
        return ItemSettings.from_options(merged)
    except InputError as error:
        message = str(error)
    if not overrides:
        raise InputError(message)
    if all((merged.get(name) or 0) >= 0 for name in COST_PARAMETERS):
        try:
            ItemSettings.from_options(merged | {"capacity": None})
        except InputError:
            return message
    raise InputError(f"Item {label}: {message}")


def _merge_overrides(options: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**options, **overrides}
    for name, alternative in (("shortage", "fill_rate"), ("fill_rate", "shortage")):
        if name in overrides and alternative not in overrides:
            merged[alternative] = None
    # A file may mix perishable and non-perishable items.
    if merged.get("shelf_life") is None and overrides:
        merged["waste"] = merged["issue"] = None
    return merged
