"""Normalize column names, and recognize units."""

import re
import unicodedata

_SECONDS_PER_UNIT = {
    name: seconds
    for seconds, names in {
        1e-9: "ns nanos nanoseconds",
        1e-6: "us \u03bcs usec micros microseconds",
        1e-3: "ms msec msecs millis millisec millisecond milliseconds",
        1.0: "s sec secs second seconds sek sekunden seg segundos secondes",
        60.0: "min mins minute minutes minuten minutos",
        3600.0: "h hr hrs hour hours std stunden horas heures",
        86400.0: "d day days",
    }.items()
    for name in names.split()
}

_BRACKETED = re.compile(r"(.*?)\s*[(\[{]\s*([^()\[\]{}]*?)\s*[)\]}]")
_SUFFIXED = re.compile(
    r"(.+?)(?:\s+in\s+|\s*[/,]\s*|[\s_.-]+|(?<=[a-z])(?=[A-Z])|(?=%))([^\s_.,]+)"
)
_UNIT = re.compile(
    r"-|%|pct|percent|[°º].?|deg ?[cf]?|celsius|kelvin|[cfk]|[mk]?(?:v|a|w|pa|g|l|hz)|m?bar[ga]?"
    r"|psi[ga]?|[cm]?m[23]?|rpm|rad|ppm|ph|nm|gpm|lpm|pcs|units?|ea|each|counts?|volts?"
    r"|\w{1,4}/\w{1,3}|[hms:]{5,8}|[ymd./-]{8,10}"
)
_PIECE = re.compile(r"pc|pce|piece|ea|each|unit|st|stk|stck|stück")
_PACKAGING = re.compile(r"box|case|carton|ctn|crate|pallet|bottle|bag|roll|lb|kg")
_PLURAL = re.compile(r"(?<=x)es$|(?<=\w\w)s$")  # "ms" is not several "m"
_PERCENT = re.compile(r"(0 ?(-|\.\.+) ?100 ?)?%( open)?|pct|per ?cent")
_MILLI_OR_MEGA = re.compile(r"m(w|wh|v|pa|j|hz)")


def normalize_name(name: str) -> str:
    """Return a name without its letter case, spacing and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def split_camel_case(name: str) -> str:
    """Return a name in lower case, with a space where a capital began a word, as in ValveOut."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()


def is_unit(text: str) -> bool:
    """Return whether a cell holds a unit and nothing else."""
    bracketed = _BRACKETED.fullmatch(text)
    folded = unicodedata.normalize("NFKC", text).casefold()
    return bool(
        (bracketed and not bracketed[1]) or folded in _SECONDS_PER_UNIT or _UNIT.fullmatch(folded)
    )


def is_count_unit(unit: str) -> bool:
    """Return whether `unit` counts goods, like "ST" or "boxes"."""
    return any(pattern.fullmatch(normalize_unit(unit)) for pattern in (_PIECE, _PACKAGING))


def normalize_unit(unit: str) -> str:
    """Return the same text for every spelling of a unit, such as "pc", "PCS" and "Stk."."""
    folded = unicodedata.normalize("NFKC", unit).casefold().rstrip(".")
    if folded in _SECONDS_PER_UNIT:
        return f"{_SECONDS_PER_UNIT[folded]} s"
    if _PERCENT.fullmatch(folded):
        return "%"
    if _MILLI_OR_MEGA.fullmatch(folded):
        return unit[0] + folded[1:]
    singular = _PLURAL.sub("", folded)
    return "pc" if _PIECE.fullmatch(singular) else singular


def split_unit(name: str) -> tuple[str, str]:
    """Split ``Time (s)``, ``time_ms`` or ``T / °C`` into the quantity and its unit."""
    name = unicodedata.normalize("NFKC", name)
    if bracketed := _BRACKETED.fullmatch(name):
        return bracketed[1], bracketed[2]
    suffixed = _SUFFIXED.fullmatch(name)
    # A last letter, as in "Tank A", is more often a label than a unit.
    if suffixed and is_unit(unit := suffixed[2]) and (len(unit) > 1 or unit in "sh%CK"):
        return suffixed[1], unit
    return name, ""


def get_seconds_per_unit(unit: str) -> float | None:
    """Return the seconds in a unit of time, or None for any other text."""
    return _SECONDS_PER_UNIT.get(unicodedata.normalize("NFKC", unit).casefold().rstrip("."))
