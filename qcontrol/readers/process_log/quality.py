"""Decode a quality column: words, validity flags, and OPC DA or UA status codes."""

import re

import numpy as np

from plants.arrays import Bools
from plants.errors import InputError
from qcontrol.readers.tables.column import Column
from qcontrol.readers.tables.numbers import BOOLEANS

_DA_GOOD = 0xC0  # the two high bits of QQSSSSLL: 11 is good, 01 uncertain and 00 bad
_UA_SEVERITY = 0xC000_0000  # bits 31 and 30: 00 is good, 01 uncertain and 10 bad


def find_bad_rows(quality: Column) -> Bools:
    """Return which rows have a bad or uncertain quality. An uncertain value may be stale."""
    row_codes, labels = quality.factorize()
    name = quality.name.casefold()
    codes = {label: code for label in labels if (code := _parse_code(label)) is not None}
    bad = {label for label in labels if re.match("bad|uncertain|stale", label.casefold())}
    if any(not 0 <= code <= 0xFFFF for code in codes.values()):
        bad |= {label for label, code in codes.items() if code & _UA_SEVERITY}
    elif any(code & _DA_GOOD == _DA_GOOD for code in codes.values()):
        bad |= {label for label, code in codes.items() if code & _DA_GOOD != _DA_GOOD}
    elif "valid" in name or ("quality" in name and quality.kind == "boolean"):
        bad |= {label for label in labels if BOOLEANS.get(label.casefold(), codes.get(label)) == 0}
    elif "quality" in name and len(set(codes.values())) > 1:  # a status may be any other state
        raise InputError(
            f"The {quality.label} must hold Good and Bad, or OPC DA or UA codes; got "
            f"{sorted(set(codes.values()))[:5]}. Recode it, or rename it to ignore it."
        )
    return np.array([label in bad for label in labels])[row_codes]


def _parse_code(label: str) -> int | None:
    if decimal := re.fullmatch(r"(-?\d{1,10})([.,]0*)?", label):
        return int(decimal[1])
    return int(label, 16) if re.fullmatch(r"(?i)0x[\da-f]{1,8}", label) else None
