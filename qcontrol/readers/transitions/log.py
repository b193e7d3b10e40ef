"""Read a table of logged transitions into states, actions and rewards."""

import math
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from plants.arrays import Bools, Floats, Ints
from plants.errors import InputError
from qcontrol.discretizer.grid import Discretizer
from qcontrol.readers.options import TableSource
from qcontrol.readers.roles import format_option, is_conventional_name
from qcontrol.readers.tables.column import Column
from qcontrol.readers.tables.table import Table, read_table
from qcontrol.readers.transitions.columns import (
    TransitionColumns,
    TransitionReadOptions,
    parse_flags,
    resolve_columns,
)
from qcontrol.readers.transitions.row_order import sort_rows
from qcontrol.reporting.text import format_list

_MAX_INTEGER_RANGE = 100  # an integer column within this gets a bucket for each value
_MAX_STATE_INDEX_RANGE = 1_000_000  # as does a single column, which is a state index
_MAX_ACTION_COUNT = 1000


@dataclass(frozen=True, eq=False)
class TransitionLog:
    """One transition in each entry, as indices. `next_state` is undefined after a termination."""

    grid: Discretizer
    action_values: list[Any]
    state: Ints
    action: Ints
    reward: Floats
    next_state: Ints
    terminated: Bools
    is_episode_start: Bools
    name: str
    path: Path | None
    notes: tuple[str, ...]


def read_transition_log(
    source: TableSource,
    options: TransitionReadOptions,
    grid: Discretizer | None,
    bins: int,
    actions: Sequence[Any] | None,
    action_names: Sequence[str] = (),
) -> TransitionLog:
    """Read the columns that `options` names, and find the others by their conventional names.

    The log may give each of `actions` by its entry in `action_names`.
    """
    table = read_table(_expand_array_columns(source), options.encoding)
    columns = resolve_columns(table, options)
    rows, before, after, terminated, is_start = _extract_transitions(table, columns)
    names = [column.name for column in columns.observation]
    if grid is None:
        grid = _build_default_grid(np.vstack([before, after]), names, bins)
        table.notes.append(f"The states are those of {grid}.")
    elif len(grid.shape) != len(names):
        raise InputError(f"`grid` must have an axis for each of {names}; got {len(grid.shape)}.")
    elif set(grid.names) == set(names):
        axes = [names.index(name) for name in grid.names]
        before, after = before[:, axes], after[:, axes]
    grid = Discretizer(grid.edges, grid.names)  # with its own clip counts
    next_state = Discretizer(grid.edges).index(after)
    values, indices = _index_actions(columns.action, rows, actions, action_names)
    rewards = _parse_required(columns.reward, rows) * (-1 if columns.is_cost else 1)
    if columns.is_cost:
        table.notes.append(f"{columns.reward.name!r} is minimized: the values are negated costs.")
    arrays = grid.index(before), indices, rewards, next_state, terminated, is_start
    name = table.name if table.path else "Log"
    return TransitionLog(grid, values, *arrays, name, table.path, tuple(table.notes))


def _expand_array_columns(log: TableSource) -> TableSource:
    if not isinstance(log, Mapping):
        return log
    columns: dict[Any, Any] = {}
    for name, values in log.items():
        if getattr(values, "ndim", 1) == 2:
            for index, column in enumerate(np.transpose(values)):
                columns[f"{name} {index}"] = column
        else:
            columns[name] = values
    return columns


def _extract_transitions(
    table: Table, columns: TransitionColumns
) -> tuple[Ints, Floats, Floats, Bools, Bools]:
    """Return the transitions' rows, observations before and after, terminations and starts."""
    notes, is_blank = table.notes, _find_observation_only_rows(columns)
    flags = _read_end_flags(columns, is_blank, notes)
    order = sort_rows(columns, flags[0] | flags[1], is_blank)
    rows, is_continued = order.rows, order.is_continued
    terminated, truncated, is_ambiguous, is_blank = (array[rows] for array in (*flags, is_blank))
    if (np.diff(rows) < 0).any():
        notes.append(
            f"Sorted the rows by {format_list([repr(key.name) for key in order.key_columns])}."
        )
    if unused := [column for column in columns.unused if column not in order.key_columns]:
        names = format_list([repr(column.name) for column in unused], limit=12)
        notes.append(f"These columns are not used: {names}.")
    before = np.column_stack([_parse_required(column, rows) for column in columns.observation])
    after = np.roll(before, -1, axis=0)
    if columns.next_observation:
        is_optional = terminated | is_blank
        logged = np.column_stack(
            [_parse_required(column, rows, is_optional) for column in columns.next_observation]
        )
        is_continued, after = is_continued & (logged == after).all(axis=1), logged
    else:
        notes.append("Each row's next observation was taken from the row after it.")

    # A row with only an episode's final observation completes the row before it.
    is_end = terminated | truncated
    is_final = is_blank & (is_end | ~is_continued | np.roll(is_end & is_continued, 1))
    is_before_final = is_continued & np.roll(is_final, -1)
    for array in (terminated, truncated, is_ambiguous):
        array |= is_before_final & np.roll(array, -1)
    is_last = terminated | truncated | ~is_continued | is_before_final | is_final
    has_next = ~is_final & (is_before_final | ~is_last | bool(columns.next_observation))
    if is_ambiguous.any():  # it terminates if it reaches a state where the log only terminates
        source, target = _number_observations(before[has_next], after[has_next])
        terminal_states = np.setdiff1d(target[terminated[has_next]], source)
        terminated[has_next] |= is_ambiguous[has_next] & np.isin(target, terminal_states)
    is_shuffled = 2 * (order.is_continued & ~is_continued & ~is_end).sum() > len(rows)
    if is_shuffled:
        notes.append(
            "Most rows do not continue the previous row, so each counts as a start and the "
            "values are averages over all logged states. To value an episode's start, keep the "
            "rows in order or add 'episode' and 'step' columns."
        )
    if unused and not (columns.terminated or columns.done):
        is_terminal = ~np.isin(*_number_observations(after, before)) if is_shuffled else is_last
        _reject_unnamed_end_flag(unused, rows, is_terminal)

    is_usable = has_next | (terminated & ~is_final)
    if not is_usable.any():
        raise InputError(f"{table.name} has no complete transition.")
    is_start = np.append(True, is_last[:-1])
    after = np.where(terminated[:, np.newaxis], before, after)
    return (
        rows[is_usable],
        before[is_usable],
        after[is_usable],
        terminated[is_usable],
        is_start[is_usable],
    )


def _find_observation_only_rows(columns: TransitionColumns) -> Bools:
    action = columns.action
    is_blank: Bools = (
        action.get_texts() == ""
        if action.kind == "text"
        else np.isnan(action.parse_numbers(strict=True))
    )
    if is_blank.any():
        is_blank &= np.nan_to_num(columns.reward.parse_numbers(strict=True)) == 0
        for column in columns.next_observation:
            is_blank &= np.isnan(column.parse_numbers(strict=True))
    return is_blank


def _read_end_flags(
    columns: TransitionColumns, is_blank: Bools, notes: list[str]
) -> tuple[Bools, Bools, Bools]:
    """Return the terminations, the truncations, and the truncations that may also terminate."""

    def read_flags(column: Column | None, is_optional: Bools | bool) -> Bools:
        if column is None:
            return np.zeros(len(is_blank), bool)
        values = column.parse_numbers(strict=True)
        if (is_invalid := ~np.isin(values, (0, 1)) & ~(np.isnan(values) & is_optional)).any():
            location = column.format_location(int(is_invalid.argmax()))
            raise InputError(f"Expected true or false, or 1 or 0, at {location}.")
        return np.asarray(values == (0 if is_conventional_name(column.name, "not_done") else 1))

    truncated = read_flags(columns.truncated, True)  # reported only at the time limit
    done = read_flags(columns.done, is_blank | bool(columns.terminated))
    if columns.terminated:
        terminated = read_flags(columns.terminated, is_blank)
        return terminated, truncated | (done & ~terminated), np.zeros(len(done), bool)
    if columns.done is None:
        notes.append("There is no 'terminated' column, so no episode is assumed to terminate.")
    elif columns.truncated is None:
        notes.append(f"{columns.done.name!r} is read as termination. Name any `truncated` column.")
    return done & ~truncated, truncated, done & truncated


def _number_observations(first: Floats, second: Floats) -> Ints:
    return np.unique(np.vstack([first, second]), axis=0, return_inverse=True)[1].reshape(2, -1)


def _reject_unnamed_end_flag(unused: list[Column], rows: Ints, is_last: Bools) -> None:
    """Reject a flag that changes only at the ends of episodes, too often for a coincidence."""
    for column in unused:
        if (flags := parse_flags(column)) is None:
            continue
        options = " or ".join(format_option(name, column) for name in ("terminated", "truncated"))
        for is_set, remedy in (
            (flags[rows], f"Pass {options}"),
            (~flags[rows], "Rename it 'not_done' if 0 is a termination, or drop it"),
        ):
            if is_last[is_set].all() and is_last.mean() ** is_set.sum() < 1e-3:
                raise InputError(
                    f"The {column.label} marks the ends of episodes, but its name does not say "
                    f"whether they terminate. {remedy}."
                )


def _parse_required(
    column: Column, rows: Ints, is_optional: Bools | np.bool_ = np.False_
) -> Floats:
    values = column.parse_numbers(strict=True)[rows]
    if (is_missing := np.isnan(values) & ~is_optional).any():
        location = column.format_location(rows[is_missing].min())
        raise InputError(f"The value at {location} is empty or NaN. Fill it in or drop the row.")
    return values


def _index_actions(
    column: Column, rows: Ints, actions: Sequence[Any] | None, names: Sequence[str]
) -> tuple[list[Any], Ints]:
    """Return the distinct actions, and the index among them of each of `rows`."""
    cells: Any
    if column.kind == "text":
        codes, labels = column.factorize()
        declared = [name for name in (*(actions or ()), *names) if isinstance(name, str)]
        spellings = {_normalize_label(label): label for label in [*declared, *labels][::-1]}
        merged = [
            label if label in declared else spellings[_normalize_label(label)] for label in labels
        ]
        cells = np.array(merged, object)[codes[rows]]
        if (is_empty := cells == "").any():
            raise InputError(
                f"The action at {column.format_location(rows[is_empty].min())} is empty."
            )
    else:
        cells = _parse_required(column, rows)
    distinct, codes = np.unique(cells, return_inverse=True)
    logged = [
        int(value) if isinstance(value, float) and value.is_integer() else value
        for value in distinct.tolist()
    ]
    if actions is None and len(logged) > _MAX_ACTION_COUNT:
        raise InputError(
            f"The {column.label} must have at most {_MAX_ACTION_COUNT:,} distinct actions; "
            f"got {len(logged):,}. Round them."
        )
    values = logged if actions is None else list(actions)
    indices = {key: index for keys in (names, values) for index, key in enumerate(keys)}
    if unknown := [value for value in logged if value not in indices]:
        raise InputError(
            f"The log has the action {unknown[0]!r}, which is not one of {list(names) or values}. "
            "Pass the log's own, in the Q-table's order, as `actions`."
        )
    return values, np.array([indices[value] for value in logged], np.int64)[codes]


def _normalize_label(label: str) -> str:
    """Make "Left" and "left." equal. The case of a single letter may be significant."""
    stripped = unicodedata.normalize("NFKC", label).rstrip(".")
    return stripped.casefold() if len(stripped) > 1 else label


def _build_default_grid(samples: Floats, names: list[str], bins: int) -> Discretizer:
    edges, max_range = [], _MAX_STATE_INDEX_RANGE if len(names) == 1 else _MAX_INTEGER_RANGE
    for values in samples.T:
        if (values % 1 == 0).all() and np.ptp(values) < max_range:
            edges.append(np.arange(math.floor(values.min()) - 0.5, values.max() + 1))
        else:
            edges.append(Discretizer.quantile(values, bins).edges[0])
    return Discretizer(edges, names)
