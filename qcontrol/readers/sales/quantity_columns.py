"""Resolve the column of units sold, or a column for each item.

A column's name or values can make the choice ambiguous, which is an error. They never exclude it.
"""

import re

import numpy as np
import pandas as pd

from plants.arrays import Floats, Ints
from qcontrol.readers.roles import (
    RoleResolver,
    build_ambiguity_error,
    format_keyword,
    format_option,
)
from qcontrol.readers.sales.structure import (
    MIN_EVIDENCE_ROWS,
    RowStructure,
    is_money,
    is_numeric,
    is_serial_number,
)
from qcontrol.readers.sales.time_axis import get_date_part
from qcontrol.readers.tables.column import Column
from qcontrol.readers.tables.units import normalize_name, split_camel_case, split_unit

_QUANTITY_WORD = re.compile(r"quantit|qty|\b(units|sold|demand|pcs|pieces|volume)\b")
_OTHER_MEASURE_WORD = re.compile(
    r"price|revenue|turnover|\b(cost|profit|amount|money|discount|id|code|number|available|stock"
    r"|inventory|forecast)\b|^(sum|average|mean|customers|visitors|promo(tion)?|temp(erature)?|wind"
    r"|clouds?|rain|snow|sunshine|humidity|precipitation)$"
)


def list_conventional_quantities(resolver: RoleResolver) -> list[Column]:
    """Return the numeric columns with a conventional name, unless they state a currency."""
    columns = resolver.list_conventional("quantity")
    return [column for column in columns if is_numeric(column) and not is_money(column)]


def resolve_quantities(
    resolver: RoleResolver, structure: RowStructure, key: list[Column] | None
) -> list[Column]:
    """Return the quantity column, or one for each item. `key` is None if it is ambiguous."""
    table, conventional = resolver.table, list_conventional_quantities(resolver)
    identifiers = resolver.list_conventional("item") + resolver.list_conventional("location")
    numeric = [
        column
        for column in resolver.free_columns
        if is_numeric(column) and column not in identifiers
    ]
    others = [column for column in numeric if column not in conventional]
    if len(conventional) == 1 and not _is_contradicted(conventional[0], others, structure, key):
        return conventional
    candidates = [column for column in numeric if not is_money(column)]
    # In a transaction list, a row can be one unit, so no column is the only reading.
    is_panel = key is not None and structure.is_panel(key)
    if is_panel and not conventional:
        if len(numeric) > 1 and not key:
            return _resolve_item_columns(resolver, numeric, structure)
        if len(candidates) == 1 and not _is_implausible(candidates[0], structure, key):
            return candidates

    plausible = [column for column in others if not _is_implausible(column, structure, key)]

    def rank_candidate(column: Column) -> tuple[bool, bool, bool]:
        values = structure.get_numbers(column)
        is_unlikely = (
            _is_implausible(column, structure, key)
            or np.isin(values, (0, 1)).all()
            or (not is_panel and (_get_fractional_share(values) > 0.5 or values.min() > 99))
        )
        is_contradicted = conventional == [column]
        return (
            is_contradicted and bool(plausible),
            not _QUANTITY_WORD.search(_get_words(column)),
            bool(is_unlikely),
        )

    fields = () if is_panel else set.union(*structure.list_receipt_fields(resolver.free_columns))
    ranks = {
        column: rank_candidate(column)
        for column in candidates
        if _QUANTITY_WORD.search(_get_words(column))
        or is_panel
        or not (column in fields or is_serial_number(structure.get_numbers(column)))
    }
    choices = [format_option("quantity", column) for column in sorted(ranks, key=ranks.__getitem__)]
    if not is_panel:
        choices.insert(
            min(5, sum(not all(rank[1:]) for rank in ranks.values())), "`count_rows=True`"
        )
    remedy = f"Pass {' or '.join(choices[:6]) or '`quantity=COLUMN`'}."
    remedy += " With `count_rows`, each row is one unit." * (not is_panel)
    remedy += " Several columns are one item each." * (not key and len(ranks) > 1)
    problem = f"No column of {table.name} is clearly the units sold, rather than money or a code."
    raise build_ambiguity_error(f"{problem} The candidates are:", numeric or table.columns, remedy)


def reject_ambiguous_period_columns(resolver: RoleResolver, columns: list[Column]) -> None:
    """Reject period columns that hold money, or that are one of two blocks of numeric columns."""
    others = [column for column in resolver.free_columns if column.kind == "number"]
    is_other_measure = is_money(columns[0]) or _OTHER_MEASURE_WORD.search(_get_words(columns[0]))
    if is_other_measure or len(others) >= max(len(columns), MIN_EVIDENCE_ROWS):
        prefix = re.split(r"\d|(?<=[ _])", columns[0].name)[0]
        prefix *= all(column.name.startswith(prefix) for column in columns)
        raise build_ambiguity_error(
            f"The period columns of {resolver.table.name} may not be the units sold. The numeric "
            "columns start with:",
            columns[:3] + others[:3],
            f"Pass {format_keyword('quantity', prefix + '*')} if they are, or another pattern.",
        )


def _get_words(column: Column) -> str:
    return re.sub(r"[\W_]+", " ", split_camel_case(split_unit(column.name)[0]))


def _get_fractional_share(values: Floats) -> float:
    return float(np.count_nonzero(np.round(values, 6) % 1 > 0) / max(1, int(np.sum(values > 0))))


def _has_cents(values: Floats) -> bool:
    return _get_fractional_share(100 * values) == 0 and _get_fractional_share(10 * values) > 0.3


def _has_item_factors(values: Floats, items: Ints) -> bool:
    """Return whether most items' values are multiples of a factor of their own, such as a price."""
    rows = pd.DataFrame({"item": items, "value": values})[
        (values > 0) & (values < 2**53) & (values % 1 == 0)
    ]
    groups = rows[rows["item"] < 100].drop_duplicates().astype(np.int64).groupby("item")["value"]
    factors = [int(np.gcd.reduce(group.to_numpy())) for _, group in groups if len(group) > 3]
    return len(set(factors)) > 1 and bool(np.median(factors) > 1)


def _is_implausible(column: Column, structure: RowStructure, key: list[Column] | None) -> bool:
    """Return whether a column's name or values are those of money, a code or an attribute."""
    return _has_cents(structure.get_numbers(column)) or _is_attribute(column, structure, key)


def _is_attribute(column: Column, structure: RowStructure, key: list[Column] | None) -> bool:
    if is_money(column) or _OTHER_MEASURE_WORD.search(_get_words(column)) or get_date_part(column):
        return True
    values = structure.get_numbers(column)
    if key and len(values) >= MIN_EVIDENCE_ROWS:
        steps = pd.Series(values).groupby(structure.get_codes(key)).diff()[values > 0].dropna()
        if (steps == 0).mean() > 0.7:  # a price or a pack size
            return True
    if len(values) >= 2 * max(len(structure.days), MIN_EVIDENCE_ROWS):
        value_counts = pd.Series(values).groupby(structure.day_indices).nunique()
        if (value_counts <= 1).all():  # a property of the day
            return True
    return is_serial_number(values)


def _is_contradicted(
    column: Column, others: list[Column], structure: RowStructure, key: list[Column] | None
) -> bool:
    """Return whether the table contradicts the conventional name of a quantity column."""
    is_panel = key is not None and structure.is_panel(key)
    # Revenue is called sales too.
    is_sales = normalize_name(column.name) == "sales" and not column.unit
    if is_panel and not (is_sales or others):
        return False
    names = [_get_words(other) for other in others if not is_money(other)]
    is_sold = ["sold" in name.split() and not _OTHER_MEASURE_WORD.search(name) for name in names]
    if any(is_sold) and "sold" not in column.name.casefold():  # Quantity may be the stock
        return True
    values = structure.get_numbers(column)
    if not is_panel and is_serial_number(values):
        return True
    if is_sales:
        if _get_fractional_share(values) > 0.5 and (_has_cents(values) or not is_panel):
            return True
        is_list = key is None or structure.measure_key(key).collision_count > len(values) / 10
        if is_list and np.nanmedian(values) > 50 and not structure.is_aggregated:
            return True
        if key and _has_item_factors(values, structure.get_codes(key)):
            return True
        for other in others:
            factors = structure.get_numbers(other)
            is_factor = (factors > 1) & (values > factors)
            is_multiple = values[is_factor] % factors[is_factor] == 0
            is_product = len(is_multiple) >= MIN_EVIDENCE_ROWS and is_multiple.mean() > 0.95
            if is_product or _QUANTITY_WORD.search(_get_words(other)):
                return True
    if not (key and others) or len(structure.days) < 3 or structure.count_values(column) < 2:
        return False
    return structure.count_values(*key, column) == structure.count_values(*key)  # a pack size


def _resolve_item_columns(
    resolver: RoleResolver, numeric: list[Column], structure: RowStructure
) -> list[Column]:
    """Return a column for each item, if all are alike. Date parts and a total are verified."""
    table, dates = resolver.table, pd.DatetimeIndex(structure.times)
    parts = [dates.year, dates.quarter, dates.month, dates.day, dates.day_of_week]
    parts += [dates.day_of_week + 1, *dates.isocalendar().to_numpy(int).T]
    values = {column: np.nan_to_num(structure.get_numbers(column)) for column in numeric}
    restated = [
        column for column in numeric if any(np.array_equal(values[column], part) for part in parts)
    ]
    for column in filter(get_date_part, restated):
        del values[column]
    totals = [column for column in values if re.search(r"\btotal\b", _get_words(column))]
    row_sums = np.sum(list(values.values()), axis=0)
    for column in totals if len(values) > 1 and row_sums.any() else ():
        if np.allclose(2 * values[column], row_sums):
            table.notes.append(f"Excluded {column.label} of {table.name}: the sum of the others.")
            resolver.assign_role("total", [column])
            del values[column]
            break
    columns = list(values)
    outliers = _find_outlier_columns(values, totals, structure) if columns else []
    if structure.is_dated and len(dates) >= MIN_EVIDENCE_ROWS:
        outliers += [column for column in restated if column in values]
    # Fractions may be prices or weights: they need an option, but the first suggestion keeps them.
    fractional = [column for column in columns if _get_fractional_share(values[column]) > 0.1]
    if len(fractional) == len(columns):
        fractional = [column for column in columns if _has_cents(values[column])]
    doubtful = [column for column in columns if column in outliers or column in fractional]
    if columns and not doubtful:
        return columns
    choices = []
    for excluded in (outliers, doubtful, []):
        included = [column for column in columns if column not in excluded]
        if len(included) > 30:
            ignored = [column for column in numeric if column not in included]
            choices.append(
                '`quantity="*"`' + f" and {format_option('ignore', ignored)}" * bool(ignored)
            )
        elif included:
            choices.append(format_option("quantity", included))
    choices = list(dict.fromkeys(choices)) or ['`quantity="*"`']
    problem = f"{table.name} has a column for each item, but these may not be sales:"
    remedy = f"Pass {' or '.join(choices)}. If a column holds item codes, name it with `item`."
    raise build_ambiguity_error(problem, doubtful, remedy)


def _find_outlier_columns(
    values: dict[Column, Floats], totals: list[Column], structure: RowStructure
) -> list[Column]:
    """Return the columns that resemble a flag, a price, a code, a measurement or a total."""
    row_sums = np.sum(list(values.values()), axis=0)
    fractional = {column for column in values if _get_fractional_share(values[column]) > 0.1}
    steady = {
        column
        for column, series in values.items()
        if (series.var() < series.mean() / 4 and column not in fractional)
        or np.count_nonzero((np.diff(series) == 0) & (series[1:] > 1)) > len(series) / 2
    }
    named = {
        column
        for column in values
        if _QUANTITY_WORD.search(words := _get_words(column)) or "sales" in words
    }
    # Among many slow movers, some never sell more than one unit.
    has_slow_movers = sum(series.mean() < 1 < series.max() for series in values.values()) >= 10
    means = sorted(float(series.mean()) for series in values.values())
    max_mean = max(1000, 100 * means[len(means) // 5])

    def is_outlier(column: Column) -> bool:
        series = values[column]
        if (
            _is_attribute(column, structure, None)
            or series.mean() > max_mean
            or (named and column not in named)
            or (column in totals and series.sum() >= 0.4 * row_sums.sum())
        ):
            return True
        return bool(
            np.count_nonzero(row_sums) >= MIN_EVIDENCE_ROWS
            and series.any()
            and (
                np.mean(series < 0) > 0.1
                or (column in steady and len(steady) < len(values))
                or (np.isin(series, (0, 1)).all() and not has_slow_movers)
                or (
                    len(values) > 2 and np.isclose(2 * series, row_sums)[row_sums != 0].mean() > 0.9
                )
            )
        )

    return list(filter(is_outlier, values))
