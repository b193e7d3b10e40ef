"""The units of sales and stock, so that cases are never read as pieces."""

import re

import numpy as np

from plants.arrays import Bools, Ints
from plants.errors import InputError
from qcontrol.readers.roles import RoleResolver
from qcontrol.readers.sales.names import ItemKey, format_keys, normalize_key
from qcontrol.readers.tables.column import Column
from qcontrol.readers.tables.numbers import CURRENCY
from qcontrol.readers.tables.units import split_unit

_BASE_UNITS = {
    "pieces": "pcs?|pieces?|ea|each|stk?|stück",
    "kg": "kgs?|kilos?|kilograms?",
    "g": "g|grams?",
    "lb": "lbs?|pounds?",
    "tonnes": "tonnes?|tons?",
    "litres": "l|litres?|liters?",
    "ml": "ml",
}
_BULK_UNITS = {
    "cases": "cases?|cs",
    "cartons": "cartons?|ctns?",
    "boxes": "box(?:es)?",
    "crates": "crates?",
    "packs": "packs?",
    "pallets": "pallets?",
    "dozens": "dozens?|doz",
    "thousands": "thousands?|1?000s?|k",
}
# Stock can also be stated as a value, or as days of cover.
_UNITS = _BULK_UNITS | _BASE_UNITS | {"money": CURRENCY.pattern, "time": "days?|weeks?|months?"}
UNIT_PATTERN = "|".join(["units?", "qty", "quantity", *_BASE_UNITS.values(), *_BULK_UNITS.values()])
_SUFFIXED = re.compile(
    rf"(.+?)(?:[ _-]+in)?(?:[ _-]+|(?<=\d)(?!\d))({UNIT_PATTERN})", re.IGNORECASE
)


def split_quantity_name(name: str) -> tuple[str, str]:
    """Split ``Due 1 (pcs)`` or ``due_1_cases`` into the quantity and its unit."""
    match = _SUFFIXED.fullmatch(name)
    return (match[1], match[2]) if match else split_unit(name)


def normalize_unit(unit: str) -> str:
    """Return a unit's canonical spelling, or "" if it is unknown or only "units"."""
    numerator = re.split(r"/|\bper\b", unit.casefold())[0]  # "pcs per case" is in pieces
    names = (name for name in _UNITS if re.search(rf"(?<!\w)({_UNITS[name]})(?!\w)", numerator))
    return next(names, "")


def get_sales_unit(column: Column) -> str:
    """Return the unit that a column such as "Sales (kg)" or "Cases sold" states."""
    match = re.fullmatch(rf"({UNIT_PATTERN})([ _]?sold)?", column.name, re.IGNORECASE)
    unit = normalize_unit(
        column.unit or (match[1] if match else split_quantity_name(column.name)[1])
    )
    return "" if unit == "time" else unit


def find_unit_column(resolver: RoleResolver) -> Column | None:
    """Return the column that states each row's unit, if there is one."""
    return resolver.find_column(
        "unit",
        is_eligible=lambda column: (
            column.kind == "text" and any(map(normalize_unit, column.factorize()[1]))
        ),
    )


def read_item_units(
    resolver: RoleResolver, item_indices: Ints, keys: list[ItemKey], is_sale: Bools
) -> dict[ItemKey, str]:
    """Return each item's unit from a column of units. Bottles, tins and the like are pieces."""
    if (column := find_unit_column(resolver)) is None:
        return {}
    codes, labels = column.factorize()
    units: dict[ItemKey, str] = {}
    for pair in np.unique((item_indices * len(labels) + codes)[is_sale]).tolist():
        key, label = keys[pair // len(labels)], labels[pair % len(labels)]
        unit = normalize_unit(label) or "pieces"
        if label and (other := units.setdefault(normalize_key(key), unit)) != unit:
            raise InputError(
                f"The {column.label} of {resolver.table.name} has {format_keys([key])} in both "
                f"{other} and {unit}. Convert each item to one unit."
            )
    return units


def is_incompatible(unit: str, sales_unit: str) -> bool:
    """Return whether stock in `unit` cannot be compared with sales in the normalized unit."""
    unit = normalize_unit(unit)
    return unit not in ("", sales_unit) and bool(sales_unit or unit not in _BASE_UNITS)
