"""Template rendering, with exact number literals and users' text escaped."""

import re
import textwrap
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

import jinja2

from plants.errors import InputError
from qcontrol.pid.controller import Controller

_PREFIX_PATTERN = re.compile(
    r"[A-Za-z](_?[A-Za-z0-9])*"
)  # an identifier in both C and Structured Text
_MAX_PREFIX_LENGTH = 20  # C99 guarantees 31 significant characters in an external identifier
_ASCII_REPLACEMENTS = str.maketrans({"°": "deg", "\u03bc": "u", "*": ".", "·": "."})


@dataclass(frozen=True)
class TargetOutput:
    """A target's files, the controller that they implement, and the settings and notes to show."""

    controller: Controller
    files: dict[str, str | bytes]
    settings: dict[str, object]
    notes: list[str] = field(default_factory=list)


def require_prefix(prefix: str) -> str:
    """Return `prefix`, if it can start an identifier in every target language."""
    if not (_PREFIX_PATTERN.fullmatch(prefix) and len(prefix) <= _MAX_PREFIX_LENGTH):
        raise InputError(
            f"`prefix` must be at most {_MAX_PREFIX_LENGTH} ASCII letters, digits and single inner "
            f"underscores, and start with a letter; got {prefix!r}."
        )
    return prefix


def escape_comment(text: str, punctuation: str = "") -> str:
    """Return users' text in ASCII that cannot end a comment or a line in any target language."""
    normalized = unicodedata.normalize("NFKC", text.replace("º", "°")).translate(
        _ASCII_REPLACEMENTS
    )
    pattern = f"[^A-Za-z0-9 %/^._{re.escape(punctuation)}-]"
    return re.sub(pattern, lambda match: f"<U+{ord(match[0]):04X}>", normalized)


def format_unit(unit: str) -> str:
    """Return a signal's unit for a comment."""
    return escape_comment(unit) or "the units of the tuning"


def render_template(template: str, prefix: str, /, **values: Any) -> str:
    """Render a template. The value `number` is the function that formats number literals.

    `prefix` replaces qc and QC at the start of the template's identifiers.
    """
    source = (resources.files(__package__) / "templates" / f"{template}.j2").read_text("utf-8")
    prefixes = {"qc": prefix, "QC": prefix.upper()}
    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        format_items=_format_items, wrap_text=wrap_text, format_rounded="{:.6g}".format
    )
    environment.filters["number"] = values.get("number", repr)
    prefixed_source = re.sub(r"\b(qc|QC)(?=_)", lambda match: prefixes[match[0]], source)
    return environment.from_string(prefixed_source).render(values)


def _format_items(items: Iterable[object], indent: int) -> str:
    return wrap_text(", ".join(map(str, items)), " " * indent)


def wrap_text(text: str, line_prefix: str) -> str:
    """Wrap `text` to 96 columns, and start each line with `line_prefix`."""
    return textwrap.fill(
        text,
        96,
        initial_indent=line_prefix,
        subsequent_indent=line_prefix,
        break_long_words=False,
        break_on_hyphens=False,
    )
