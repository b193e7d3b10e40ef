"""Find the comments, totals, footers and repeated headers among the data rows."""

import itertools
import re

import numpy as np
import pandas as pd

from plants.arrays import Bools, Floats, Ints
from plants.errors import InputError
from qcontrol.readers.tables.cells import CellGrid, classify_cell
from qcontrol.readers.tables.header import (
    FOOTER_TEXT,
    MAX_FOOTER_ROWS,
    SAMPLE_COLUMN_COUNT,
    HeadSample,
    count_filled,
)
from qcontrol.readers.tables.numbers import Texts, match_number, parse_number

_LABEL_COLUMN_COUNT = 3  # a total's label is in one of the first columns
_EXPLICIT_TOTAL = re.compile(
    r"(?i:(grand|sub)[ -]?(totals?|totaal|totale|sum)|total g[eé]n[eé]ral|gesamt(summe|ergebnis)"
    r"|合计|合計|итого)\W*"
)
_TOTAL = re.compile(
    r"(?i:(totals?|totaal|totale|totaux|sum|summe|somme|suma|gesamt\w*)( general)?)\W*"
    rf"|{_EXPLICIT_TOTAL.pattern}"
)
_MEAN = re.compile(r"(?i:average|avg|mean|mittelwert|moyenne)\W*")
_SUMMARY = re.compile(
    rf"(?i:.* total|total .*|min\w*|max\w*|count)\W*|{_TOTAL.pattern}|{_MEAN.pattern}"
)
_FOOTNOTE = re.compile(
    r"(?i).*:|(exported|generated|printed|created)( on| at| by)?|page|min(imum)?|max(imum)?"
    r"|(total |number of )?(records|rows|lines|items)|((record|row|item) )?count"
)


def find_non_data_rows(
    grid: CellGrid, rows: Ints, head: HeadSample, names: list[str] | None, source_name: str
) -> list[int]:
    """Return those of `rows` that the table's structure shows not to be data."""
    dropped: set[int] = set()
    summary_labels: dict[int, str] = {}  # of the rows that may also be an item's
    for position, column in enumerate(grid.columns[: head.margin + _LABEL_COLUMN_COUNT]):
        cells = column[rows]
        if not "".join(cells).encode().translate(None, b"0123456789.,+-:/ eETZ"):
            continue  # only numbers and dates
        labels = [
            cell for cell in pd.unique(cells) if cell.startswith(("# ", "//")) or _is_summary(cell)
        ]
        is_labeled = pd.Series(cells, dtype=object).isin(labels).to_numpy() if labels else slice(0)
        for row in rows[is_labeled][:100_000].tolist():
            if _lacks_key(grid.get_row(row, SAMPLE_COLUMN_COUNT), position, head):
                dropped.add(row)
            elif "date" not in head.column_kinds.values():  # the sales reader sums dated rows
                summary_labels[row] = column[row].strip()
    if names:
        repeats = rows[grid.columns[0][rows] == names[0]]
        dropped.update(row for row in repeats[:1000].tolist() if grid.get_row(row) == names)
    if labeled := {row: label for row, label in summary_labels.items() if row not in dropped}:
        dropped.update(_find_totals(grid, _remove_rows(rows, dropped), labeled, head, source_name))
    dropped |= _find_footer(grid, rows, head, dropped)
    data_rows = _remove_rows(rows, dropped)
    if len(data_rows) > 3 and _is_unlabeled_total(grid, data_rows, head, source_name):
        dropped.add(int(data_rows[-1]))
    return sorted(dropped)


def _remove_rows(rows: Ints, dropped: set[int]) -> Ints:
    return np.delete(rows, np.searchsorted(rows, list(dropped))) if dropped else rows


def _is_summary(cell: str) -> bool:
    is_numeric = "-" <= cell < ":" and not cell.endswith("otal")  # faster than the pattern
    return not is_numeric and bool(_SUMMARY.fullmatch(cell.rstrip()))


def _lacks_key(cells: list[str], position: int, head: HeadSample) -> bool:
    """Return whether a row with a summary's or a comment's label lacks the key of a data row."""
    label, kinds = cells[position], head.column_kinds
    if not _is_summary(label):
        return position == 0 and (0 in kinds or count_filled(cells) == 1)
    if head.date_columns:
        return all(classify_cell(cells[column]) != kinds[column] for column in head.date_columns)
    if position in kinds and (position <= head.margin or _TOTAL.fullmatch(label)):
        return True
    lacks_label = position + 1 in head.text_columns and not cells[position + 1]
    return lacks_label or bool(_EXPLICIT_TOTAL.fullmatch(label))


def _parse_summands(cells: Texts, head: HeadSample) -> Floats:
    codes, texts = pd.factorize(cells)
    values: Floats = np.nan_to_num(
        [parse_number(match_number(text), head.decimal_mark) for text in texts]
    )
    return values.clip(-1e100, 1e100)[codes]  # so that no sum overflows


def _find_totals(
    grid: CellGrid, rows: Ints, labels: dict[int, str], head: HeadSample, source_name: str
) -> list[int]:
    """Return the rows labeled as a total that equal the sum of the table or of a section."""
    labeled = np.array(sorted(row for row, label in labels.items() if _TOTAL.fullmatch(label)), int)
    columns = [
        _parse_summands(column[rows], head)
        for index, column in enumerate(grid.columns[:SAMPLE_COLUMN_COUNT])
        if index not in head.date_columns and "number" in map(classify_cell, column[labeled[:3]])
    ]
    if not columns:  # formulas that were saved without their values
        return list(labeled.tolist())
    values, indices = np.column_stack(columns), np.searchsorted(rows, labeled)
    is_item = ~np.isin(rows, list(labels))
    items = values * is_item[:, np.newaxis]

    def match_sums(terms: Floats, start: Ints | int, stop: Ints | int) -> Bools:
        sums, counts = (
            np.pad(array.cumsum(axis=0), ((1, 0), (0, 0))) for array in (terms, terms != 0)
        )
        is_equal = np.isclose(values[indices], sums[stop] - sums[start], rtol=0.01)
        # A sum of several terms is no coincidence, so it outweighs columns such as prices.
        term_counts = counts[stop] - counts[start]
        evidence = is_equal * np.where(term_counts > 1, np.minimum(term_counts, 4), term_counts / 2)
        return np.asarray(
            2 * evidence.sum(axis=1) >= np.count_nonzero(values[indices], axis=1).clip(1)
        )

    edges = np.array([0, *indices, len(rows)])
    is_outermost = (indices == 0) | (indices > np.flatnonzero(is_item).max(initial=0))
    is_total = is_outermost & (match_sums(items, 0, len(rows)) | match_sums(values, 0, indices))
    # One row may match by chance, so every section must end, or start, with its subtotal.
    for start, stop in ((edges[:-2], indices), (indices, edges[2:])):
        is_total |= (match_sums(items, start, stop) | is_total).all()
    is_large = values[indices[~is_total]].sum(axis=0) > 0.8 * items.sum(axis=0)
    if is_large.mean() > 0.5 and is_item.sum() > 1 and not head.date_columns:
        row = int(labeled[~is_total][0])
        raise InputError(
            f"{labels[row]!r} in line {row + 1} of {source_name} is as large as a total, but is "
            "not the sum of the other rows. Remove it if it is a total; rename it if an item."
        )
    return list(labeled[is_total].tolist())


def _is_unlabeled_total(grid: CellGrid, rows: Ints, head: HeadSample, source_name: str) -> bool:
    """Return whether the last row has no key, and its last number is the sum of its column."""
    cells = grid.get_row(rows[-1], SAMPLE_COLUMN_COUNT)
    numeric = [column for column in head.column_kinds if classify_cell(cells[column]) == "number"]
    has_key = bool(cells[head.margin])
    if not numeric or (has_key and len(numeric) < count_filled(cells)):
        return False
    for column in numeric if has_key else numeric[-1:]:
        sample = _parse_summands(
            grid.columns[column][rows[::-1][:: max(1, len(rows) // 100)]], head
        )
        if len(rows) > 1000 and abs(sample[1:].sum()) > abs(sample[0]):
            return False  # avoids parsing a long log
        values = _parse_summands(grid.columns[column][rows], head)
        if not np.isclose(values[:-1].sum(), values[-1], rtol=1e-4):
            return False
    if has_key and abs(values[-1]) > 20 * np.abs(values[:-1]).max():
        raise InputError(
            f"Line {rows[-1] + 1} of {source_name} is the sum of the lines above it, but has no "
            "label. Remove it if it is a total."
        )
    return not has_key and bool(values[-1])


def _find_footer(grid: CellGrid, rows: Ints, head: HeadSample, dropped: set[int]) -> set[int]:
    """Return the trailing rows of prose. Those after an empty row or a total need less evidence."""
    spacing = min(np.diff(list(head.texts)), default=1)  # some files are double-spaced
    footer: set[int] = set()
    pending: set[int] = set()
    for above, row in reversed(list(itertools.pairwise(rows[-MAX_FOOTER_ROWS - 1 :].tolist()))):
        cells = grid.get_row(row, SAMPLE_COLUMN_COUNT)
        if row in dropped or (not pending and _is_footer(cells, head, is_detached=False)):
            footer.add(row)
        elif _is_footer(cells, head, is_detached=True):
            pending.add(row)
        else:
            break
        if row - above > spacing or above in dropped:
            footer, pending = footer | pending, set()
    return footer


def _is_footer(cells: list[str], head: HeadSample, *, is_detached: bool) -> bool:
    kinds, expected = list(map(classify_cell, cells)), head.column_kinds
    label = next(filter(None, cells), "")
    is_total = _TOTAL.fullmatch(label) and not any(cells[: head.margin + _LABEL_COLUMN_COUNT])
    if "date" not in kinds and (is_total or _MEAN.fullmatch(label)):
        return True
    if is_detached and _FOOTNOTE.fullmatch(label):
        return True
    if not expected or any(kinds[column] == kind for column, kind in expected.items()):
        return False
    has_footer_text = any(map(FOOTER_TEXT.search, filter(None, cells)))
    has_mismatch = any(kinds[column] != "empty" for column in expected)
    is_prose = (0 in expected or is_detached) and cells[0] == label and " " in label
    return is_detached + has_footer_text + has_mismatch >= 2 or (
        2 * count_filled(cells) <= len(cells) and (is_prose or bool(FOOTER_TEXT.search(label)))
    )
