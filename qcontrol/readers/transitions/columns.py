"""Resolve the roles of the columns in a log of transitions."""

import re
from dataclasses import dataclass

import numpy as np

from plants.arrays import Bools
from plants.errors import InputError
from qcontrol.readers.options import ReadOptions
from qcontrol.readers.roles import (
    ColumnKeys,
    RoleResolver,
    build_ambiguity_error,
    format_option,
    is_conventional_name,
)
from qcontrol.readers.tables.column import Column
from qcontrol.readers.tables.table import Table
from qcontrol.readers.tables.units import split_camel_case

_NEXT_WORDS = {"next", "new", "prime", "tp1"}


@dataclass(frozen=True, kw_only=True)
class TransitionReadOptions(ReadOptions):
    """The columns of each role, as `train_offline` documents them."""

    observation: ColumnKeys = None
    next_observation: ColumnKeys = None
    action: ColumnKeys = None
    reward: ColumnKeys = None
    cost: ColumnKeys = None
    terminated: ColumnKeys = None
    truncated: ColumnKeys = None
    episode: ColumnKeys = None
    step: ColumnKeys = None


@dataclass(frozen=True)
class TransitionColumns:
    """The columns by role.

    `done` is set at both termination and truncation. `episode` and `environment` together
    identify an episode, and `run` is added if they do not suffice. `unused` includes `run` and
    `counters`, which may order the rows.
    """

    observation: list[Column]
    next_observation: list[Column]
    action: Column
    reward: Column
    is_cost: bool
    terminated: Column | None
    done: Column | None
    truncated: Column | None
    episode: list[Column]
    environment: list[Column]
    run: list[Column]
    counters: list[Column]
    unused: list[Column]


def resolve_columns(table: Table, options: TransitionReadOptions) -> TransitionColumns:
    """Take the columns that `options` names, and find the others by their conventional names."""
    keys = {role: key for role, key in vars(options).items() if not hasattr(ReadOptions, role)}
    resolver = RoleResolver(table, keys)
    named = resolver.named
    if named["reward"] and named["cost"]:
        raise InputError("Pass `reward` or `cost`, not both. Combine the two columns first.")
    observation, next_observation = _resolve_observations(resolver)
    action = resolver.require_column("action")
    terminated = resolver.find_column("terminated")
    if terminated and any(
        is_conventional_name(terminated.name, role) for role in ("done", "not_done")
    ):
        terminated, done = None, terminated
    else:
        done = resolver.find_column("done") or resolver.find_column("not_done")
    truncated = resolver.find_column(  # time_limit may hold the limit itself
        "truncated",
        is_eligible=lambda column: "limit" not in column.name or parse_flags(column) is not None,
    )
    episode = named["episode"] or list(
        filter(_is_identifier, resolver.list_conventional("episode"))
    )
    environment = resolver.list_conventional("environment")
    resolver.assign_role("episode", episode + environment)
    run = resolver.list_conventional("run")
    counters = named["step"] or [
        column
        for column in resolver.list_conventional("step")
        if column.kind in ("number", "date") and column.name != "T"  # a temperature
    ]
    reward = None if named["cost"] else resolver.find_column("reward")
    if reward and is_conventional_name(reward.name, "cost") and (reward.parse_numbers() > 0).any():
        raise InputError(
            f"`reward` would maximize {reward.name!r}. To minimize it, pass "
            f"{format_option('cost', reward)} instead. To maximize it, rename it 'reward'."
        )
    is_cost = reward is None
    reward = reward or _resolve_cost(resolver, run + counters)
    return TransitionColumns(
        *(observation, next_observation, action, reward, is_cost, terminated, done, truncated),
        *(episode, environment, run, counters, resolver.free_columns),
    )


def parse_flags(column: Column) -> Bools | None:
    """Return where a column is true, or None if it holds more than true, false and blanks."""
    if column.kind != "number" and not column.is_boolean:
        return None
    try:
        values = np.nan_to_num(column.parse_numbers(strict=True))
    except InputError:
        return None
    return values == 1 if np.isin(values, (0, 1)).all() else None


def _is_identifier(column: Column) -> bool:
    """Distinguish an episode's number from a fraction, such as the exploration rate ``eps``."""
    return column.kind != "number" or not (column.parse_finite_numbers() % 1).any()


def _resolve_cost(resolver: RoleResolver, excluded: list[Column]) -> Column:
    """Return the named cost, or the only numeric column left if it has a cost's name."""
    numeric = [
        column
        for column in resolver.free_columns
        if column.kind == "number" and column not in excluded and not column.name.isdecimal()
    ]
    # A penalty that is never positive may already be a reward.
    cost = resolver.find_column(
        "cost", is_eligible=lambda column: numeric == [column] and any(column.parse_numbers() > 0)
    )
    if cost is None:
        raise build_ambiguity_error(
            f"{resolver.table.name} has no reward column. The candidates are:",
            numeric or resolver.table.columns,
            "Pass a column to maximize as `reward=COLUMN`, or one to minimize as `cost=COLUMN`.",
        )
    return cost


def _split_stem(column: Column) -> tuple[tuple[str, ...], bool]:
    """Return a name's words without "next", and whether it had that word."""
    words = re.findall(r"tp1|[^\W\d_]+|\d+", split_camel_case(column.name).replace("'", " prime"))
    if len(words) == 1 and (joined := re.fullmatch("next(.+)|(.+)next", words[0])):
        words = ["next", joined[1] or joined[2]]
    return tuple(word for word in words if word not in _NEXT_WORDS), bool(_NEXT_WORDS & set(words))


def _resolve_observations(resolver: RoleResolver) -> tuple[list[Column], list[Column]]:
    observation, successors = resolver.named["observation"], resolver.named["next_observation"]
    stems = {column: _split_stem(column) for column in resolver.table.columns}
    next_columns = {
        stems[column][0]: column for column in resolver.free_columns if stems[column][1]
    }

    def normalize_stem(stem: tuple[str, ...]) -> list[str]:
        return ["state" if is_conventional_name(word, "observation") else word for word in stem]

    def find_successor(column: Column) -> Column | None:
        stem, is_next = stems[column]
        synonyms = (
            successor
            for other, successor in next_columns.items()
            if normalize_stem(other) == normalize_stem(stem)
            and (other, False) not in stems.values()
        )
        return None if is_next else next_columns.get(stem) or next(synonyms, None)

    other_roles = ("action", "terminated", "done", "truncated", "episode")
    observation = observation or [
        column
        for column in resolver.free_columns
        if find_successor(column)
        and not any(
            len(column.name) > 1 and is_conventional_name(column.name, role) for role in other_roles
        )
    ]
    observation = observation or [resolver.require_column("observation")]
    successors = successors or list(filter(None, map(find_successor, observation)))
    if successors and not len(successors) == len(set(successors)) == len(observation):
        raise InputError(
            f"`next_observation` must name a column for each of the {len(observation)} in "
            f"`observation`, in the same order; got {[column.name for column in successors]}."
        )
    resolver.assign_role("observation", observation + successors)
    for column in () if successors else resolver.free_columns:
        words, is_next = stems[column]
        is_second = normalize_stem(words) == ["state", "2"]
        if is_second or (
            is_next and (words, False) not in stems.values() and "next" in column.name.casefold()
        ):
            raise InputError(
                f"If {column.name!r} is the next observation, pass "
                f"{format_option('next_observation', column)}. If not, list it in `observation` or "
                "drop it."
            )
    return observation, successors
