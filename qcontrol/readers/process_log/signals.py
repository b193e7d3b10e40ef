"""Resolve a log's input, output and setpoint, each with its time and quality columns."""

import itertools
import re
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from plants.errors import InputError
from qcontrol.readers.options import LogReadOptions
from qcontrol.readers.process_log.row_order import MIN_ROWS
from qcontrol.readers.process_log.times import Clock, get_time_scale
from qcontrol.readers.process_log.waveforms import (
    is_binary,
    is_nearer,
    is_piecewise_constant,
    is_quantized_response,
    is_tracked,
    rank_assignments,
)
from qcontrol.readers.roles import RoleResolver, build_ambiguity_error, is_conventional_name
from qcontrol.readers.tables.column import Column
from qcontrol.readers.tables.table import Table
from qcontrol.readers.tables.units import split_camel_case, split_unit

_ROLES = ("output", "input", "setpoint")
_MAX_TAG_COUNT = 20_000


@dataclass(frozen=True)
class Signal:
    """A column of values, with the columns of each row's time and quality."""

    values: Column
    clock: Clock | None = None
    quality: Column | None = None


def resolve_signals(table: Table, options: LogReadOptions) -> dict[str, Signal]:
    """Return the output and, if the log has them, the input and the setpoint, by role."""
    note_count = len(table.notes)
    signals = _resolve_tags(table, options) or _resolve_columns(table, options)
    del table.notes[note_count:]  # about columns that were only inspected
    choices = [
        f"{signal.values.label} as the {role}"
        for role, signal in signals.items()
        if getattr(options, role) is None
    ]
    clocks = {
        signal.clock.column.position: signal.clock for signal in signals.values() if signal.clock
    }
    if options.time is None or len(clocks) > 1:
        choices += [f"{clock.column.label} as the time" for clock in clocks.values()]
    if choices:
        table.notes.append(f"Used {', '.join(choices)}.")
    return signals


def find_period_column(table: Table) -> Column | None:
    """Return a column such as ``Ts`` that holds only the sample period."""
    for column in table.columns:
        if is_conventional_name(column.name, "sample_period") and column.kind == "number":
            values = np.unique(column.parse_finite_numbers())
            if len(values) == 1 and values[0] > 0:
                return column
    return None


def _split_words(column: Column) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", split_camel_case(split_unit(column.name)[0]))


def _has_role_name(column: Column, role: str) -> bool:
    """Match a conventional name, or an abbreviation that ends a tag, as in ``TIC101_PV``."""
    suffix = "".join(_split_words(column)[-1:])
    is_suffix = (len(suffix) == 2 or role == "quality") and is_conventional_name(suffix, role)
    return is_suffix or is_conventional_name(column.name, role)


def _resolve_columns(table: Table, options: LogReadOptions) -> dict[str, Signal]:
    resolver = RoleResolver(table, {role: getattr(options, role) for role in (*_ROLES, "time")})
    clocks = _find_clocks(resolver, 1 if options.step else 2, options.date_order)
    columns = _resolve_values(resolver, options)
    qualities = [column for column in resolver.free_columns if _has_role_name(column, "quality")]

    def find_quality(column: Column) -> Column | None:
        named = [other for other in qualities if _split_words(other)[:-1] == _split_words(column)]
        adjacent = [other for other in qualities if other.position == column.position + 1]
        return next(iter(named + adjacent), None)

    paired = _pair_clocks(resolver, clocks, columns) if clocks else {}
    return {
        role: Signal(column, paired.get(role), find_quality(column))
        for role, column in columns.items()
    }


def _resolve_tags(table: Table, options: LogReadOptions) -> dict[str, Signal] | None:
    """Pivot a table that has one row for each tag and time. Return None for any other."""
    resolver = RoleResolver(table, {"time": options.time})
    qualities, units = resolver.list_conventional("quality"), resolver.list_conventional("unit")
    resolver.assign_role("quality", qualities + units)
    tags, values = resolver.list_conventional("tag"), resolver.list_conventional("value")
    texts = [column for column in resolver.free_columns if column.kind == "text"]
    if not (tags or texts):
        return None
    resolver.assign_role("tag", tags)
    clocks = _find_clocks(resolver, 1, options.date_order)
    if not (tags and values):  # a log of two signals in one column must have tags
        values = _list_candidates(resolver)
        if len(values) != 1 or options.step or _has_role_name(values[0], "output"):
            return None
    if not clocks:
        return None
    codes, names = np.zeros(len(table), np.int64), np.array([""], object)
    for column in dict.fromkeys(tags + texts):  # a second one, such as a device, may split a tag
        if column not in values:
            new_codes, new_names = pd.factorize(names[codes] + " " + column.get_texts())
            if len(names) < len(new_names) <= min(_MAX_TAG_COUNT, len(table) / 2):
                codes, names = new_codes, new_names
    if len(names) < 2:
        return None
    groups = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    pivoted = []
    for position, (name, rows) in enumerate(zip(map(str.strip, names), groups, strict=True), 1):
        unit = units[0].select_rows(rows[:1]).get_texts()[0] if units else split_unit(name)[1]
        pivoted.append(
            replace(values[0].select_rows(rows), name=name, position=position, unit=unit)
        )
    clock = _select_clock(resolver, clocks)
    keys = {role: getattr(options, role) for role in _ROLES}
    signals = {}
    for role, column in _resolve_values(
        RoleResolver(replace(table, columns=tuple(pivoted)), keys), options
    ).items():
        rows = groups[column.position - 1]
        quality = qualities[0].select_rows(rows) if qualities else None
        signals[role] = Signal(column, clock.select_rows(rows), quality)
    return signals


def _resolve_values(resolver: RoleResolver, options: LogReadOptions) -> dict[str, Column]:
    """Resolve by option or name, and then by structure if only one assignment is possible."""
    columns: dict[str, Column] = {}
    for role in _ROLES:
        matches = [column for column in resolver.free_columns if _has_role_name(column, role)]
        matches = [column for column in matches if column.kind in ("number", "boolean")]
        if role == "setpoint":
            resolver.assign_role(role, matches)
            if len(matches) > 1 and "output" in columns:  # that of the output's loop
                prefix = _split_words(columns["output"])[:-1]
                matches = [column for column in matches if _split_words(column)[:-1] == prefix]
        if len(matches := resolver.named[role] or matches) == 1:
            columns[role] = matches[0]
            resolver.assign_role(role, matches)
        elif resolver.named[role]:
            raise resolver.build_error(role, matches, f"`{role}` must name one column.")
    missing = [role for role in ("input", "output")[bool(options.step) :] if role not in columns]
    if not missing:
        return columns
    candidates = _list_candidates(resolver)
    stepped = list(filter(is_piecewise_constant, candidates))
    smooth = [column for column in candidates if column not in stepped]
    if missing == ["output"] and len(candidates) == 1:
        input = columns.get("input")
        if input is None or not (
            (stepped and not is_piecewise_constant(input))
            or (
                not resolver.named["input"]
                and is_nearer(input, candidates[0], columns.get("setpoint"))
            )
        ):
            return columns | {"output": candidates[0]}
        if not resolver.named["input"]:  # MV may be the measured value, and CO a gas
            candidates, missing = [input, *candidates], ["input", "output"]
    elif len(candidates) == len(missing) and len(stepped) == 1:
        output = columns.get("output") or smooth[0]
        # Arduino's PID library calls the measurement Input, so that name only confirms a step.
        is_named = _split_words(stepped[0]) == ["input"]
        is_doubtful = not is_named and (is_binary(stepped[0]) or is_tracked(stepped[0], output))
        if not (is_doubtful or is_quantized_response(stepped[0], output)):
            return columns | {"output": output, "input": stepped[0]}
    raise _build_signal_error(resolver, columns, missing, candidates)


def _build_signal_error(
    resolver: RoleResolver, columns: dict[str, Column], missing: list[str], candidates: list[Column]
) -> InputError:
    """Return the error that suggests columns for the `missing` roles, the likeliest first."""
    problem = f"Cannot identify the {' and the '.join(missing)} of {resolver.table.name}. "
    problem += "The other columns that vary are:" if candidates else "No other column varies:"
    remedies = ["If the input was stepped at the start and not logged, pass `step=SIZE`."]
    remedies *= "input" in missing
    if len(candidates) >= len(missing):
        choices = [
            " and ".join(itertools.starmap(resolver.format_choice, assignment.items()))
            for assignment in rank_assignments(columns, missing, candidates)
        ]
        remedies[:0] = [
            "The input is the manipulated variable, not a setpoint. The output is measured.",
            f"Pass {' or '.join(choices)}.",
        ]
    elif "input" in missing and "setpoint" in columns:
        choice = resolver.format_choice("input", columns["setpoint"])
        remedies.append(f"If no controller is between the setpoint and the process, pass {choice}.")
    return build_ambiguity_error(problem, candidates or resolver.table.columns, "\n".join(remedies))


def _list_candidates(resolver: RoleResolver) -> list[Column]:
    """Return the free numeric columns that vary, other than row numbers and quality codes."""
    candidates = []
    for column in resolver.free_columns:
        if column.kind in ("number", "boolean") and not _has_role_name(column, "quality"):
            steps = np.diff(column.parse_finite_numbers())
            if steps.any() and not (len(steps) > 2 and (steps == 1).all()):
                candidates.append(column)
    return candidates


def _find_clocks(resolver: RoleResolver, signal_count: int, date_order: str | None) -> list[Clock]:
    """Assign and return the time columns, by option, cell type or name, or else by regularity."""
    table, named = resolver.table, resolver.named["time"]
    resolver.assign_role("sample_period", filter(None, [find_period_column(table)]))
    columns = [column for column in resolver.free_columns if _is_time_column(column, table)]
    if not (columns or named):
        numeric = [column for column in resolver.free_columns if column.kind == "number"]
        named_count = sum(len(resolver.named.get(role, ())) for role in ("input", "output"))
        if len(numeric) + named_count > signal_count:
            columns = [
                column
                for column in numeric
                if not any(_has_role_name(column, role) for role in (*_ROLES, "row_number"))
                and not (table.has_header and column.name == "1")  # a DataFrame's saved index
                and _is_regular(column, may_be_uneven=column.position == 1)
            ]
        if len(columns) > 1:
            raise _build_clock_error(resolver, columns)
    resolver.assign_role("time", columns)
    columns = sorted(columns + named, key=lambda column: column.position)
    has_clock = any(column.kind == "clock" for column in columns)
    dates = [column for column in columns if has_clock and column.kind == "date"]
    dates = [column for column in dates if not any(column.parse_times(date_order).clock > 0)]
    clocks = []
    for column in columns:
        date = min(dates, key=lambda date: abs(date.position + 0.5 - column.position), default=None)
        clocks.append(Clock(column, date if column.kind == "clock" else None))
    used_dates = [clock.date_column for clock in clocks]
    return [clock for clock in clocks if clock.column not in used_dates]


def _is_time_column(column: Column, table: Table) -> bool:
    if column.kind != "number":
        return column.kind in ("date", "clock")
    if re.match(r"T(?![A-Za-z])", column.name) and not get_time_scale(column):
        return _is_regular(column, may_be_uneven=False)  # otherwise a temperature
    if is_conventional_name(column.name, "time"):
        return True
    words = _split_words(column)
    is_abscissa = "x" in words and sum("x" in _split_words(other) for other in table.columns) > 1
    if not (
        is_abscissa
        or get_time_scale(column)
        or any(is_conventional_name(word, "time") for word in words)
    ):
        return False
    values = column.parse_finite_numbers()
    signs = np.sign(np.diff(values[values != 0]))  # zeros may pad a short column
    return bool(abs(signs.sum()) > 0.6 * np.abs(signs).sum() or not len(signs))  # not a duration


def _is_regular(column: Column, *, may_be_uneven: bool) -> bool:
    """Return whether a column advances as a clock does, and a signal does not."""
    values = column.parse_finite_numbers()
    steps = np.diff(np.unique(values))
    if len(steps) < max(2, len(values) / 100):
        return False
    signs = np.sign(np.diff(values))
    is_monotonic = abs(signs.sum()) > 0.98 * np.abs(signs).sum()
    is_unique = len(steps) > 0.9 * len(values)
    low, high = np.quantile(steps, [0.1, 0.9])
    is_even = (is_monotonic or is_unique) and high < 1.5 * low
    return bool(is_even or (may_be_uneven and is_monotonic and is_unique))


def _pair_clocks(
    resolver: RoleResolver, clocks: list[Clock], columns: dict[str, Column]
) -> dict[str, Clock]:
    """Give each signal the time column that is named for it, or else the adjacent one."""
    positions = {clock.column.position for clock in clocks}
    leftmost = min(column.position for column in columns.values())
    direction = -1 if min(positions) < leftmost else 1  # whether times precede their signals
    groups, is_named = {}, True
    for role, column in columns.items():
        words = set(_split_words(column))
        group = [
            clock for clock in clocks if (tag := _get_tag_words(clock.column)) and tag <= words
        ]
        if len(group) in (0, len(clocks)):
            is_named &= role == "setpoint"
            distances = {
                clock: direction * (clock.column.position - column.position) for clock in clocks
            }
            nearest = min((distance for distance in distances.values() if distance > 0), default=0)
            stop = nearest
            while stop in distances.values():  # adjacent time columns form one group
                stop += 1
            group = [clock for clock in clocks if nearest <= distances[clock] < stop]
        groups[role] = group or clocks
    paired = {role: _select_clock(resolver, group) for role, group in groups.items()}
    stems = {"".join(filter(str.isalpha, clock.column.name)) for clock in paired.values()}
    is_shared = len(set(paired.values())) == 1
    if resolver.named["time"] if is_shared else not (is_named or len(stems) == 1):
        return dict.fromkeys(columns, _select_clock(resolver, clocks, are_equivalent=False))
    return paired


def _get_tag_words(column: Column) -> set[str]:
    """Return the words that qualify a time column's name, such as "op" in ``OP Time``."""
    words = {word for word in _split_words(column) if not is_conventional_name(word, "time")}
    return words - {"x"} if any(map(str.isalpha, words - {"x"})) else set()


def _build_clock_error(resolver: RoleResolver, columns: list[Column]) -> InputError:
    problem = (
        f"{resolver.table.name} has several time columns. If each signal has its own, name them "
        "as in 'OP Time,OP,PV Time,PV'."
    )
    return resolver.build_error("time", columns, problem)


def _select_clock(
    resolver: RoleResolver, clocks: list[Clock], are_equivalent: bool = True
) -> Clock:
    """Return the clock that `time` names, or else the finest timestamps, whose unit is known."""
    if named := [clock for clock in clocks if clock.column in resolver.named["time"]]:
        return named[0]
    columns = [clock.column for clock in clocks]
    counters = [column for column in columns if column.kind == "number"]
    if len(counters) > 1 or not are_equivalent:
        raise _build_clock_error(resolver, columns)
    if len(clocks) == 1:
        return clocks[0]
    finest = max(
        clocks, key=lambda clock: (clock.column not in counters, len(clock.column.factorize()[1]))
    )
    is_date_only = counters and len(finest.column.factorize()[1]) < MIN_ROWS
    return Clock(counters[0]) if is_date_only else finest
