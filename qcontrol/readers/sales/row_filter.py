"""Select the rows that are sales, in a file that also lists cancellations or purchases."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from plants.arrays import Bools, Ints
from plants.errors import InputError
from qcontrol.readers.options import RowFilter, parse_row_filter
from qcontrol.readers.roles import format_keyword, format_option
from qcontrol.readers.tables.column import Column
from qcontrol.readers.tables.table import Table
from qcontrol.readers.tables.units import normalize_name, split_camel_case
from qcontrol.reporting.text import format_list

_MAX_STATUSES = 20
# These words only cause an error. They never exclude a row.
_NON_SALE = re.compile(
    r"\b(cancel\w*|void(ed)?|refund(s|ed)?|return(s|ed)?|credit (note|memo)|failed|declined"
    r"|purchases?|goods (receipt|received|in)|write ?off|scrap(ped)?|storn\w*|retour(en?)?"
    r"|gutschrift|einkauf|wareneingang|annul\w*|achat|devolución|compra|reso)\b"
)
_STATUS_NAME = re.compile(
    r"(order|line|entry|transaction|trans|document|doc|movement|record|event)?(type|kind)"
    r"|.*status|movement|direction|scenario|version|(bewegungs|beleg)art"
)
# In a column of payment methods or categories, these are ordinary words.
_NON_SALE_STATUS = re.compile(
    r"\b(transfer|adjust\w*|waste|shrinkage|received?|restock|inbound|quote|draft|rejected"
    r"|deleted|forecast|budget|plan|zugang|umlagerung|inventur)\b|^(in|receipt|credit)$"
)
_REVERSAL_NAME = re.compile(r"(is|was)?(cancell?ed|void(ed)?|refunded|returned|storn\w+)(at|on)?")


def select_rows(table: Table, only: RowFilter | list[str]) -> tuple[Bools, list[Column]]:
    """Return a mask of the rows that match `only`, and the columns that it names."""
    is_selected, columns = np.ones(len(table), np.bool_), []
    for key, value in (only if isinstance(only, Mapping) else parse_row_filter(only)).items():
        columns.append(column := table.get_column(key, "`only`"))
        codes, labels = column.factorize()
        values = value if isinstance(value, list | tuple | set) else [value]
        requested = {str(value).strip().casefold() for value in values}
        present = [label.casefold() for label in labels]
        if absent := sorted(requested - set(present)):
            raise InputError(
                f"`only` must name values of {column.label} of {table.name} "
                f"({_format_labels(labels.tolist())}); got {absent[0]!r}."
            )
        is_selected &= np.isin(present, list(requested))[codes]
    if not is_selected.any():
        raise InputError(f"No row of {table.name} meets every condition of `only`.")
    if excluded_count := np.count_nonzero(~is_selected):
        table.notes.append(f"`only` excluded {excluded_count:,} rows of {table.name}.")
    return is_selected, columns


def list_sale_statuses(column: Column) -> list[str] | None:
    """Return the labels that may be sales, or None if the column marks no row as anything else."""
    name = normalize_name(column.name)
    is_reversal = _REVERSAL_NAME.fullmatch(name)
    if column.kind != "text" and not is_reversal:
        return None
    labels = column.factorize()[1].tolist()
    if is_reversal and (column.kind != "number" or set(labels) <= {"0", "1", ""}):
        return [label for label in labels if label.casefold() in ("", "0", "false", "no", "n")]
    if len(labels) > _MAX_STATUSES:
        return None
    patterns = [_NON_SALE, _NON_SALE_STATUS] if _STATUS_NAME.fullmatch(name) else [_NON_SALE]
    sales = [
        label
        for label in labels
        if not any(
            pattern.search(re.sub(r"[\W_]+", " ", split_camel_case(label))) for pattern in patterns
        )
    ]
    return sales if sales != labels else None


def reject_non_sale_rows(
    columns: Sequence[Column], item_indices: Ints, is_positive: Bools, source: str
) -> None:
    """Reject positive quantities that one of `columns` marks as something other than a sale.

    Only the user knows which count: a web shop calls a sale a purchase, and a refunded order
    may have been demand.
    """
    for column in columns:
        if (sales := list_sale_statuses(column)) is None:
            continue
        codes, labels = column.factorize()
        statuses = labels[np.bincount(codes[is_positive], minlength=len(labels)) > 0].tolist()
        if len(statuses) < 2 or set(statuses) <= set(sales):
            continue
        # A description such as "Bottle return" is fixed for an item, but a status varies.
        is_sale, name = np.isin(labels, sales)[codes], normalize_name(column.name)
        groups = item_indices[is_positive & is_sale], item_indices[is_positive & ~is_sale]
        is_named = _REVERSAL_NAME.fullmatch(name) or _STATUS_NAME.fullmatch(name)
        if is_named or len(np.intersect1d(*groups)):
            conditions = [f"{column.name}={status}" for status in sales or statuses[:1]]
            raise InputError(
                f"Some rows of {source} may not be sales: {column.label} holds "
                f"{_format_labels(statuses)}. Pass "
                f"{format_keyword('only', conditions)} or "
                f"{format_option('ignore', column)}."
            )


def _format_labels(labels: list[str]) -> str:
    return format_list([repr(label[:40]) for label in labels], limit=_MAX_STATUSES)
