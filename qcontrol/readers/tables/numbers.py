"""Parse numbers with decimal commas, thousands marks, parentheses, currencies and units."""

import math
import re
import unicodedata
from collections.abc import Iterable

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from plants.arrays import Floats

Texts = NDArray[np.object_]

MISSING_MARKERS = frozenset(
    {"", "-", "--", "?", "na", "n/a", "nan", "nat", "none", "null", "#n/a", "<na>", "\\n"}
)
BOOLEANS = {
    **dict.fromkeys(["true", "yes", "y", "t", "on", "wahr", "vrai", "verdadero", "ja", "oui"], 1.0),
    **dict.fromkeys(
        ["false", "no", "n", "f", "off", "falsch", "faux", "falso", "nein", "non"], 0.0
    ),
}

CURRENCY = re.compile(
    r"(?:\b(?:[acsr]|au|ca|us|nz|hk|mx))?\$|[€£¥₹₩₽₺₪₫฿₱]"
    r"|(?<![a-z])(?:usd|eur|gbp|chf|cad|aud|nzd|inr|jpy|cny|rmb|sek|nok|dkk|pln|czk|huf|brl|mxn|zar"
    r"|sgd|hkd|aed|kr|rs|zł|kč|dollars?|euros?)(?![a-z])",
    re.IGNORECASE,
)

AMBIGUOUS_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")  # or else three decimals

_CURRENCY_PREFIXED = re.compile(
    rf"([-+(]?) ?({CURRENCY.pattern})(?:(?<=[a-z])\.)? *([-+(]?[\d.,' ]*\d\)?)(.*)", re.IGNORECASE
)
_NUMBER = re.compile(
    r"(?P<open>\()?(?P<sign>[-+]?) ?"
    r"(?P<digits>(?:\d{1,3}(?:[ '\u2019]\d{3})+(?!\d)|\d|[.,](?=\d))[\d.,]*)"
    r"(?P<exponent>[eE][-+]?\d+)?(?P<minus>-)?(?(open)\))"
    r" ?(?P<unit>(?:[^\W\d_]|[%°$¢€£¥₹₩₽₺₪₫฿₱])[^\s\d/]{0,7}[23]?"
    r"(?:(?: ?/ ?| per )[^\W\d]+[23]?| each)*)?"
)
_DIGITS_BY_MARK = {
    mark: re.compile(
        rf"(?:\d*|[1-9]\d{{0,2}}(?:[{group}]\d{{2,3}})*[{group}]\d{{3}})(?:[{mark}]\d*)?"
    )
    for mark, group in (".,", ",.")
}


def parse_floats(texts: Texts) -> Floats:
    """Parse the texts that are Python float literals, with NaN for the rest."""
    try:
        return texts.astype(float)
    except ValueError:
        is_float = np.isfinite(pd.to_numeric(texts, errors="coerce").astype(float))
    values = np.full(len(texts), np.nan)
    values[is_float] = texts[is_float].astype(float)  # pandas' parser is not exact
    return values


def match_number(text: str) -> re.Match[str] | None:
    """Match a number with its sign, digits, exponent and unit. A currency is a unit too."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).replace("\u2212", "-").replace("\u2013", "-")
    text = text.strip()
    if prefixed := _CURRENCY_PREFIXED.fullmatch(text):
        text = prefixed.expand(r"\1\3 \2\4")
    elif (
        "-" in text and (sign := CURRENCY.search(text)) and text.replace(sign[0], "").strip() == "-"
    ):
        text = f"0 {sign[0]}"  # a spreadsheet's accounting format
    match = _NUMBER.fullmatch(text)
    return match if match and _list_possible_marks(match) else None


def parse_number(match: re.Match[str] | None, mark: str) -> float:
    """Return a matched number's value under a decimal mark, or NaN where it has none."""
    if match is None or not _DIGITS_BY_MARK[mark].fullmatch(digits := _get_digits(match)):
        return math.nan
    literal = digits.replace("," if mark == "." else ".", "").replace(",", ".")
    value = float(literal + (match["exponent"] or ""))
    return -value if match["open"] or match["minus"] or match["sign"] == "-" else value


def find_decimal_marks(matches: Iterable[re.Match[str] | None]) -> dict[str, str]:
    """Map each decimal mark to a number that can be read only with it, as 1,5 or 0.123."""
    examples: dict[str, str] = {}
    for match in filter(None, matches):
        if len(marks := _list_possible_marks(match)) == 1:
            examples.setdefault(marks[0], match[0])
    return examples


def has_sap_padding(matches: Iterable[re.Match[str] | None], delimiter: str) -> bool:
    """Recognize SAP's ``5,000 ST`` for five, where the unit or the delimiter is European."""
    numbers = [match for match in matches if match]
    return bool(numbers) and all(
        match["digits"].endswith(",000")
        and match["unit"]
        and (delimiter == ";" or match["unit"].casefold().startswith("st"))
        for match in numbers
    )


def find_ambiguous_dot(texts: Iterable[str], *, is_always_ambiguous: bool) -> str | None:
    """Return a number such as 1.002 whose dot may mark thousands, if no other rules that out.

    Unless it `is_always_ambiguous`, that needs integers which fit thousands better, as 969 does.
    """
    dotted, largest = [], 0.0
    for match in filter(None, map(match_number, texts)):
        digits = _get_digits(match)
        if AMBIGUOUS_THOUSANDS.fullmatch(digits) and not match["exponent"]:
            dotted.append(digits)
        elif digits.isdecimal() and len(digits) <= 3:
            largest = max(largest, float(digits))
        else:
            return None
    if not dotted:
        return None
    # A format that writes 5 for 5.000 would write 1.2 for 1.200.
    is_padded = largest > 0 and any(digits.endswith("0") for digits in dotted)
    return (
        dotted[0]
        if is_always_ambiguous or is_padded or largest > 20 * min(map(float, dotted))
        else None
    )


def _get_digits(match: re.Match[str]) -> str:
    return match["digits"].replace(" ", "").replace("'", "").replace("\u2019", "")


def _list_possible_marks(match: re.Match[str]) -> list[str]:
    digits = _get_digits(match)
    marks = [mark for mark, pattern in _DIGITS_BY_MARK.items() if pattern.fullmatch(digits)]
    if match["exponent"]:  # 1.234e5 has no thousands mark
        return [mark for mark in marks if mark in digits] or marks
    return marks
