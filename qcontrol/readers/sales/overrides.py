"""The columns of a stock file that override an option, converted to the history's units."""

import math
import re
from dataclasses import fields
from typing import Any

from plants.errors import InputError
from plants.inventory.dynamics import InventoryParameters
from qcontrol.readers.sales.history import SalesHistory
from qcontrol.readers.sales.periods import Calendar
from qcontrol.readers.sales.units import UNIT_PATTERN, is_incompatible, normalize_unit
from qcontrol.readers.tables.column import Column
from qcontrol.readers.tables.numbers import CURRENCY, MISSING_MARKERS
from qcontrol.readers.tables.table import Table
from qcontrol.readers.tables.units import normalize_name, split_unit

_NAME_PATTERNS = {
    **{name: f"{name}(?:cost)?" for name in ("holding", "shortage", "waste")},
    "unit_cost": "unitcost|cost(?=perunit)",
    "pack": "pack(?:size|qty|quantity)?|casepack|casesize|ordermultiple",
    "min_order": "moq|min(?:imum)?order(?:qty|quantity)?",
    "max_order": "max(?:imum)?order(?:qty|quantity)?",
    "review": "review(?:period)?",
    "lead_time": "(?:supplier|vendor|purchase)?leadtime|lead(?=days|weeks)",
}
_TIME_UNITS = {
    spelling: time_unit
    for time_unit, spellings in {
        "day": "d day days calendardays tage",
        "week": "w wk wks week weeks wochen",
        "month": "mo mth mths month months monate",
        "quarter": "quarter quarters",
        "year": "y yr yrs year years annum pa annual",
        "period": "period periods",
    }.items()
    for spelling in spellings.split()
}
_DAYS_PER = {"day": 1.0, "week": 7.0, "month": 30.4375, "quarter": 91.3125, "year": 365.25}
_DURATIONS = ("lead_time", "review", "shelf_life")
_RATES = ("holding", "shortage")
OVERRIDES = (
    *(field.name for field in fields(InventoryParameters)),
    "fill_rate",
    "reorder_point",
    "order_up_to",
)
COST_PARAMETERS = ("holding", "shortage", "order_cost", "unit_cost", "waste")
_CURRENCY_CODES = {"$": "usd", "us$": "usd", "€": "eur", "£": "gbp"}
_PERCENT = ("%", "pct", "percent")
_QUANTITIES = ("pack", "min_order", "max_order", "capacity", "order_up_to", "reorder_point")
_BULK = re.compile(r"\b(case|carton|box|crate|pack|pallet)(e?s)?\b", re.IGNORECASE)
_SIZE = re.compile(r"[km]?g|grams?|lbs?|(fl ?)?oz|[cm]?[lm]|litres?|gal|[mgt]b|m?ah", re.IGNORECASE)
_SCALED_CURRENCY = re.compile(r"\b(c|ct|cents?|p|pence|k|000s?|thousands?)\b|¢", re.IGNORECASE)
_UNIT_SUFFIX = "|".join(
    [*_TIME_UNITS, "(?:working|business|work)days|hours|pct|percent|cents|pence", UNIT_PATTERN]
)


def find_overrides(table: Table) -> dict[str, Column]:
    """Return the column for each option that has one."""
    columns: dict[str, Column] = {}
    for name in OVERRIDES:
        stem = _NAME_PATTERNS.get(name, normalize_name(name))
        for column in table.columns:
            # As in "Holding cost in EUR per unit per week".
            normalized_name = normalize_name(CURRENCY.sub("", column.name.replace("_", " ")))
            match = re.fullmatch(
                rf"(?:{stem})(?:in)?(?:(?:per)?unit)?(?:per)?({_UNIT_SUFFIX})?", normalized_name
            )
            if not (match or re.fullmatch(stem, normalize_name(split_unit(column.name)[0]))):
                continue
            if name in columns:
                raise InputError(
                    f"{columns[name].name!r} and {column.name!r} of {table.name} both give {name}. "
                    "Keep one."
                )
            columns[name] = column
            column.unit = column.unit or (match and match[1]) or ""
    return columns


def read_override(
    name: str, column: Column, history: SalesHistory, stated_units: set[str]
) -> list[Any]:
    """Return each row's value: None if it is empty, and an `InputError` if it is invalid.

    `stated_units` has the normalized units of the sales and the stock.
    """
    if name == "issue":
        return [text.lower() or None for text in column.get_texts()]
    if name in _QUANTITIES:
        column.reject_ambiguous_thousands()
    numbers, units = column.parse_numbers_and_units()
    symbols = {match[0].casefold() for unit in set(units) if (match := CURRENCY.match(unit))}
    if len({_CURRENCY_CODES.get(symbol, symbol) for symbol in symbols}) > 1:
        raise InputError(
            f"The costs in {column.label} mix {' and '.join(sorted(symbols))}. Use one currency."
        )
    values: list[Any] = []
    for text, value, unit in zip(column.get_texts(), numbers, units, strict=True):
        try:
            if text.casefold() in MISSING_MARKERS:
                values.append(None)
            elif not math.isfinite(value):
                raise InputError("is not a number.")
            else:
                # A currency in the cell does not replace the header's "per year".
                full_unit = (
                    f"{unit} {column.unit}".strip()
                    if name in COST_PARAMETERS
                    else unit or column.unit
                )
                if name in _QUANTITIES and _is_size(full_unit, stated_units):
                    raise InputError(
                        "appears to be the product's size. Give it in the history's unit, as a "
                        "plain number, or rename the column."
                    )
                values.append(_convert_value(name, float(value), full_unit, history))
        except InputError as error:
            values.append(InputError(f"{text[:40]!r} in {column.label} {error}"))
    return values


def _is_size(unit: str, stated_units: set[str]) -> bool:
    return bool(_SIZE.fullmatch(unit)) and normalize_unit(unit) not in stated_units - {""}


def _convert_value(name: str, value: float, unit: str, history: SalesHistory) -> float:
    calendar = history.calendar
    if name == "backorders":
        if value not in (0, 1):
            raise InputError("is not yes or no. Units owed go in on_hand, as a negative number.")
        return bool(value)
    if unit.casefold() in _PERCENT and name == "fill_rate":
        return value / 100 if value > 1 else value  # a workbook holds 95% as 0.95
    if unit.casefold() in _PERCENT or "%" in unit:
        raise InputError("is a percentage. Give the amount itself.")
    if name in COST_PARAMETERS and _SCALED_CURRENCY.search(
        CURRENCY.sub("", re.sub(r"p\.a", "", unit))
    ):
        raise InputError(f"is in {unit}. Give every cost in whole units of one currency.")
    if name not in COST_PARAMETERS and CURRENCY.search(unit):
        raise InputError("is money. Give it as a plain number.")
    if name in _QUANTITIES:  # "Pack (case)" names the pack, but "Pack (cases)" is a unit
        is_other_unit = is_incompatible(unit, history.unit) and not (
            name == "pack" and _BULK.search(unit) and not unit.casefold().endswith("s")
        )
    else:
        bulk = _BULK.search(unit)
        is_other_unit = bulk is not None and normalize_unit(bulk[0]) != history.unit
    if is_other_unit:
        raise InputError(f"is in {unit}. Give it in the history's unit.")
    if name in _DURATIONS and unit:
        return _convert_to_periods(value, unit, calendar)
    time_units = {
        _TIME_UNITS.get(word) for word in re.findall(r"\w+", unit.casefold().replace(".", ""))
    }
    if name in _RATES and (other := time_units - {None, "period", calendar.name}):
        raise InputError(f"is per {other.pop()}. Give it per {calendar.name}, as the history is.")
    return value


def _convert_to_periods(value: float, unit: str, calendar: Calendar) -> float:
    time_unit = _TIME_UNITS.get(normalize_name(unit))
    if time_unit == "period":
        return value
    if time_unit is None or calendar.period == "period":
        raise InputError(f"is in {unit}, which cannot be counted in periods. Give it in periods.")
    periods = value * _DAYS_PER[time_unit] / (_DAYS_PER[calendar.period] * calendar.step)
    # Both 30 and 31 days are a month.
    if not math.isclose(periods, round(periods), rel_tol=0.02 * (calendar.period == "month")):
        raise InputError(
            f"is {periods:.3g} periods of {calendar.length}. Round it to whole periods."
        )
    return round(periods)
