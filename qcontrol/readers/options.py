"""The options with which files are read. Each reader takes one such value."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

lazy import pandas as pd
lazy from numpy.typing import NDArray

from plants.errors import InputError
from qcontrol.options import Option
lazy from qcontrol.storage import PathLike

type TableSource = PathLike | pd.DataFrame | Mapping[Any, Any] | NDArray[Any] | Sequence[Any]
type ColumnKey = str | int
type TimeBound = float | str | datetime.datetime
type RowFilter = Mapping[ColumnKey, object]


def parse_row_filter(conditions: Sequence[str]) -> RowFilter:
    """Return the values of each column in conditions such as ``"Status=Paid"``."""
    values: dict[ColumnKey, list[str]] = {}
    for column, equals, value in (condition.partition("=") for condition in conditions):
        if not equals:
            raise InputError(f"`only` must be COLUMN=VALUE, such as Status=Paid; got {column!r}.")
        values.setdefault(column, []).append(value)
    return values


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The options of every reader."""

    date_order: Annotated[
        str | None, Option("The field order of an ambiguous date such as 01/02/24.", "dmy|mdy|ymd")
    ] = None
    encoding: Annotated[
        str | None, Option("The file's text encoding, such as cp1252. Detected by default.", "NAME")
    ] = None


@dataclass(frozen=True, kw_only=True)
class LogReadOptions(ReadOptions):
    """The options with which a process log is read."""

    format: Annotated[
        str | None, Option("The firmware that wrote a log which is not a table.", "klipper|marlin")
    ] = None
    time: Annotated[
        ColumnKey | None,
        Option("The time column, by name or by position from 1.", "COL", cli_type=str),
    ] = None
    input: Annotated[
        ColumnKey | None,
        Option("The process input column, such as heater power.", "COL", cli_type=str),
    ] = None
    output: Annotated[
        ColumnKey | None,
        Option("The process output column, such as temperature.", "COL", cli_type=str),
    ] = None
    setpoint: Annotated[
        ColumnKey | None, Option("The setpoint column of a closed-loop log.", "COL", cli_type=str)
    ] = None
    dt: Annotated[
        float | None, Option("The sample period of a log that has no time column.", "T")
    ] = None
    start: Annotated[
        TimeBound | None,
        Option("The first time to use: a value of the time column.", "T", cli_type=str),
    ] = None
    end: Annotated[
        TimeBound | None, Option("The last time to use, written like `start`.", "T", cli_type=str)
    ] = None
    step: Annotated[
        float | None,
        Option("The size of an input step at the first sample, if it was not logged.", "SIZE"),
    ] = None


@dataclass(frozen=True, kw_only=True)
class SalesReadOptions(ReadOptions):
    """The options with which a sales history and its stock files are read."""

    date: Annotated[
        ColumnKey | None,
        Option("The date column, by name or by position from 1.", "COL", cli_type=str),
    ] = None
    item: Annotated[
        ColumnKey | Sequence[ColumnKey],
        Option("An item column. Several form one key.", "COL", cli_type=list[str]),
    ] = ()
    quantity: Annotated[
        ColumnKey | Sequence[ColumnKey],
        Option(
            "The sales column. Several, or a pattern such as 'QTY_*', are one item each.",
            "COL",
            cli_type=list[str],
        ),
    ] = ()
    count_rows: Annotated[bool, Option("Each row of the history is one unit sold.")] = False
    ignore: Annotated[
        ColumnKey | Sequence[ColumnKey],
        Option("A column, or a pattern of columns, that is not read.", "COL", cli_type=list[str]),
    ] = ()
    only: Annotated[
        RowFilter | list[str] | None,
        Option(
            "Use only the rows with these values.",
            "COL=VALUE",
            cli_type=list[str],
            python_help='Either ``["Status=Paid"]``, or a mapping of each column to a value or a '
            'list, such as ``{"Status": "Paid"}``.',
        ),
    ] = None
    period: Annotated[
        str | None, Option("The planning period. By default the file's.", "day|week|month")
    ] = None
    as_of: Annotated[
        str | datetime.date | None,
        Option(
            "The day of the order, as YYYY-MM-DD; by default today. A period that has not ended "
            "before it is excluded.",
            "DATE",
            cli_type=str,
        ),
    ] = None
    gaps: Annotated[
        str | None,
        Option("What a period with no quantity means. By default the file shows.", "zero|missing"),
    ] = None
    in_stock: Annotated[
        TableSource | None,
        Option("Laid out like the history, with False or 0 for a stockout.", "FILE", cli_type=Path),
    ] = None
    stock: Annotated[
        TableSource | None,
        Option(
            "Each item's on_hand, due_1, due_2, ..., expires_1, ... and option overrides.",
            "FILE",
            cli_type=Path,
        ),
    ] = None
    skip_unmatched: Annotated[
        bool, Option("Order only the items that are in both the history and `stock`.")
    ] = False
    repeated_rows: Annotated[
        str | None, Option("Whether identical rows are duplicates or separate sales.", "drop|sum")
    ] = None
    cumulative: Annotated[bool | None, Option("Whether the quantities are running totals.")] = None
