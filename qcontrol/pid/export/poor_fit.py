"""The warning that every exported file carries if the controller was tuned on a poor fit."""

from collections.abc import Iterable, Sequence
from pathlib import PurePath

from qcontrol.pid.controller import Controller
from qcontrol.pid.export.rendering import escape_comment, wrap_text
from qcontrol.reporting.spreadsheet import encode_csv

# By file suffix: the opening delimiter, the prefix of each line and the closing delimiter.
_COMMENT_SYNTAX = {
    ".c": ("/*\n", " * ", "\n */"),
    ".h": ("/*\n", " * ", "\n */"),
    ".st": ("(*\n", "   ", "\n*)"),
    ".py": ("", "# ", ""),
    ".cfg": ("", "# ", ""),
    ".txt": ("", "", "\n"),
}


def prepend_warning(name: str, content: str | bytes, warning: str) -> str | bytes:
    """Start a text file with `warning` as a comment. A CSV file, which is bytes, has it inside."""
    if not warning or isinstance(content, bytes):
        return content
    opening, line_prefix, closing = _COMMENT_SYNTAX[PurePath(name).suffix]
    text = wrap_text(escape_comment(warning, punctuation=",:;()=`'"), line_prefix)
    return f"{opening}{text}{closing}\n{content}"


def encode_csv_with_warning(
    controller: Controller, header: Sequence[str], rows: Iterable[Sequence[object]]
) -> bytes:
    """Encode a table. After a poor fit it has a last column, with the warning in the first row."""
    if not (warning := controller.poor_fit_warning):
        return encode_csv(header, rows)
    rows = ([*row, None if index else warning] for index, row in enumerate(rows))
    return encode_csv([*header, "warning"], rows)
