"""Sort the rows of a log of transitions by episode and step."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd

from plants.arrays import Bools, Floats, Ints
from plants.errors import InputError
from qcontrol.readers.tables.column import Column
from qcontrol.readers.transitions.columns import TransitionColumns

_MAX_DISORDER = 0.1  # the fraction of rows out of order beyond which a log counts as shuffled


@dataclass(frozen=True)
class RowOrder:
    """The rows by episode and step, and the `key_columns` that give this order.

    `is_continued` marks the rows whose successor is in the same episode. `problem` says why a
    row cannot be assumed to lead to the next, if it cannot.
    """

    rows: Ints
    is_continued: Bools
    key_columns: list[Column]
    problem: str


def sort_rows(columns: TransitionColumns, is_end: Bools, is_final: Bools) -> RowOrder:
    """Sort the rows. `is_end` marks episode ends, and `is_final` rows with only an observation."""
    keys = columns.episode + columns.environment
    order = _sort_by(keys, columns, is_end, is_final)
    if order.problem and columns.run:
        refined = _sort_by(keys + columns.run, columns, is_end, is_final)
        # A key that is unique to nearly every row leaves nothing to contradict.
        if not refined.problem and refined.is_continued.mean() > _MAX_DISORDER:
            order = refined
    if order.problem and not columns.next_observation:
        raise InputError(
            f"{order.problem} Without next observations, the row order defines the transitions. "
            "Pass `episode=[...]` and `step=COLUMN`, or `next_observation=COLUMN`."
        )
    return order


def _sort_by(
    keys: list[Column], columns: TransitionColumns, is_end: Bools, is_final: Bools
) -> RowOrder:
    episodes, problem = _number_episodes(keys, len(is_end))
    rows = np.argsort(episodes, kind="stable")  # separates episodes that ran in parallel
    is_continued = np.append(np.diff(episodes[rows]) == 0, False)
    counter, steps = _select_counter(columns, episodes)
    if counter:
        by_step = np.lexsort((steps, episodes))
        if (np.diff(steps[by_step])[is_continued[:-1]] > 0).all():
            rows = by_step
        else:  # a coarse clock, or a count that restarts with each episode
            problem = problem or _check_counter(counter, steps, episodes, rows, is_end, columns)
            if not columns.next_observation:
                increments = np.diff(steps[rows])
                is_continued[:-1] &= ~(increments < 0 if _is_clock(counter) else increments <= 0)
    if columns.episode and not problem:
        is_jump = is_continued[:-1] & (np.diff(rows) != 1)
        is_scattered = 2 * is_jump.sum() > is_continued.sum()
        is_early = is_continued[:-1] & is_end[rows[:-1]] & ~(is_end | is_final)[rows[1:]]
        if not (is_scattered or counter):
            is_early &= ~is_jump  # a later run may reuse the number
        # Episodes that run in parallel keep their turns.
        successors = rows[1:][is_continued[:-1]][np.argsort(rows[is_continued])]
        is_shuffled = (np.diff(successors) < 0).sum() > _MAX_DISORDER * len(successors)
        if is_early.any():
            location = columns.episode[0].format_location(rows[is_early.argmax()])
            problem = f"The episode at {location} ends in that row, but its number continues."
        elif is_scattered and is_shuffled and not (counter or is_end.any()):
            location = columns.episode[0].format_location(rows[is_jump.argmax()])
            problem = f"The rows of the episode at {location} are scattered, with no step column."
    return RowOrder(rows, is_continued, [*keys, *filter(None, [counter])], problem)


def _number_episodes(keys: list[Column], row_count: int) -> tuple[Ints, str]:
    """Return each row's episode index, and the problem if a row has none."""
    episodes, problem = np.zeros(row_count, np.int64), ""
    for column in keys:
        codes, labels = column.factorize()
        if (is_blank := (labels == "")[codes]).any() and len(labels) > 1:
            if is_blank[0] or ((np.diff(codes) == 0) & ~is_blank[1:]).any():
                problem = f"The value at {column.format_location(int(is_blank.argmax()))} is empty."
            else:  # merged cells have their value in the first row only
                codes = codes[np.maximum.accumulate(np.where(is_blank, 0, np.arange(row_count)))]
        episodes = pd.factorize(episodes * len(labels) + codes)[0]
    return episodes, problem


def _is_clock(column: Column) -> bool:
    name = column.name.casefold()
    return column.kind == "date" or (name.startswith(("time", "date")) and "step" not in name)


def _select_counter(columns: TransitionColumns, episodes: Ints) -> tuple[Column | None, Floats]:
    """Return the first counter that is unique within episodes, or else the first that advances."""
    candidates = []
    for column in sorted(columns.counters, key=_is_clock):
        with suppress(InputError):  # a counter is optional
            steps = column.parse_times().local if column.kind == "date" else column.parse_numbers()
            order = np.lexsort((steps, episodes))
            gaps = np.diff(steps[order])[np.diff(episodes[order]) == 0]
            increments = gaps[gaps > 0]
            # Irregular values may be a measurement named t, unless `step` names the column.
            is_regular = (
                np.isclose(increments, increments.min(initial=np.inf)).sum() > len(increments) / 2
            )
            if len(increments) and (
                is_regular or _is_clock(column) or column not in columns.unused
            ):
                candidates.append((len(increments) < len(gaps), column, steps))
    return (
        min(candidates, key=lambda candidate: candidate[0])[1:]
        if candidates
        else (None, np.empty(0))
    )


def _check_counter(
    counter: Column,
    steps: Floats,
    episodes: Ints,
    rows: Ints,
    is_end: Bools,
    columns: TransitionColumns,
) -> str:
    """Return the problem with a counter that repeats within an episode, if there is one."""
    frame = pd.DataFrame({"episode": episodes, "step": steps})
    increments, is_within = np.diff(steps[rows]), np.diff(episodes[rows]) == 0
    is_midway = is_within & ~is_end[rows[:-1]] & (steps[rows[1:]] > np.nanmin(steps))
    if not _is_clock(counter):
        fields = [*columns.observation, columns.action, columns.reward, *columns.unused]
        cells = frame.assign(**{str(column.position): column.factorize()[0] for column in fields})
        if columns.episode and (is_duplicate := cells.duplicated().to_numpy()).any():
            location = counter.format_location(is_duplicate.argmax())
            raise InputError(
                f"The step at {location} repeats an earlier row exactly. "
                "Remove rows that were pasted twice, or give each episode its own number."
            )
        if (is_repeat := is_midway & (increments == 0)).any():
            return (
                f"The step at {counter.format_location(rows[is_repeat.argmax() + 1])} occurs twice."
            )
    is_decrease = is_within & (increments < 0)
    is_reversed = is_decrease.sum() > (is_within & (increments > 0)).sum()
    if is_reversed or (is_midway & is_decrease).sum() > _MAX_DISORDER * len(rows):
        location = counter.format_location(rows[is_decrease.argmax() + 1])
        return f"The step at {location} is out of order."
    if _is_clock(counter) and np.mean(np.diff(steps) == 0) >= 1 / 3:
        max_rows_per_time = frame.value_counts().max()
        for column in columns.unused:  # one that identifies parallel systems
            codes, labels = column.factorize()
            if len(labels) <= max_rows_per_time and not frame.assign(key=codes).duplicated().any():
                return f"Each time in {counter.label} has a row for each {column.name!r}."
    return ""
