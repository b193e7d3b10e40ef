"""Item keys: encoding them from columns, and matching their spellings."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from plants.arrays import Ints
from plants.errors import InputError
from qcontrol.readers.tables.column import Column
from qcontrol.reporting.text import format_list

type ItemKey = tuple[str, ...]

MAX_ITEMS = 100_000
_INSIGNIFICANT = re.compile(r"(?<!\d) | (?!\d)|(?<=\d)\.0$|(?<=\w)\.$")
_ROUNDED_CODE = re.compile(r"\d[.,]\d{1,6}E\+\d\d")


def combine_codes(code_arrays: Iterable[Ints]) -> Ints:
    """Return one integer for each distinct combination of non-negative codes."""
    combined = np.zeros(1, np.int64)
    for codes in code_arrays:
        if combined.max() > 2**36:  # the product would overflow
            combined = pd.factorize(combined)[0]
        combined = combined * (int(codes.max()) + 1) + codes
    return combined


def encode_keys(columns: Sequence[Column]) -> tuple[Ints, list[ItemKey]]:
    """Return each row's item index, in order of first appearance, and the items' keys."""
    encoded = []
    for column in columns:
        codes, labels = column.factorize()
        merged, labels = pd.factorize(
            np.array([text.replace("\xa0", " ") for text in labels], object)
        )
        if rounded := next(filter(_ROUNDED_CODE.fullmatch, labels), None):
            raise InputError(
                f"A spreadsheet has rounded the item codes in {column.label}, such as {rounded!r}, "
                "so different items may share one. Export the column as text."
            )
        encoded.append((merged[codes], labels))
    indices = pd.factorize(combine_codes(codes for codes, _ in encoded))[0]
    first_rows = np.empty(indices.max() + 1, dtype=np.int64)
    first_rows[indices[::-1]] = np.arange(len(indices))[::-1]
    if len(first_rows) > MAX_ITEMS:
        raise InputError(
            f"The item count must be at most {MAX_ITEMS:,}; got {len(first_rows):,}. Check `item`, "
            "or split the file."
        )
    keys = zip(*(labels[codes[first_rows]] for codes, labels in encoded), strict=True)
    return indices, list(keys)


def has_row_per_key(columns: Sequence[Column]) -> bool:
    """Return whether `columns` identify each row, apart from a few unlabeled ones."""
    is_labeled = np.any([column.get_texts() != "" for column in columns], axis=0)
    codes = combine_codes(column.factorize()[0] for column in columns)[is_labeled]
    return bool(is_labeled.mean() > 0.5) and not pd.Index(codes).has_duplicates


def normalize_key(key: ItemKey) -> ItemKey:
    """Return a key without case, a final . or .0, or spacing that is not between digits."""
    parts = (unicodedata.normalize("NFKC", part).casefold() for part in key)
    return tuple(_INSIGNIFICANT.sub("", " ".join(part.split())) for part in parts)


def match_keys(keys: Sequence[ItemKey], targets: Sequence[ItemKey]) -> list[int | None]:
    """Return each key's index in `targets`: an exact match, or else a unique normalized one."""
    exact = {key: index for index, key in enumerate(targets)}
    if all(key in exact for key in keys):
        return [exact[key] for key in keys]
    normalized = list(map(normalize_key, targets))
    counts = Counter(normalized)
    inexact = {key: index for index, key in enumerate(normalized) if counts[key] == 1}
    return [exact.get(key, inexact.get(normalize_key(key))) for key in keys]


def format_keys(keys: Sequence[ItemKey]) -> str:
    """List the first few keys for a message."""
    return format_list([repr(" / ".join(key)) for key in keys], limit=3)
