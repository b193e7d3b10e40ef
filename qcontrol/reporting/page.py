"""A self-contained HTML page made from blocks of plain data. All text is escaped."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

lazy import jinja2

from qcontrol.options import get_flags, translate_parameters
from qcontrol.reporting.figures import FigureSpec
from qcontrol.reporting.text import format_value, is_number


@dataclass(frozen=True)
class Heading:
    """The start of a section."""

    text: str


@dataclass(frozen=True)
class Callout:
    """A conclusion or, with `warning`, something that the reader must not miss."""

    title: str
    text: str = ""
    warning: bool = False


@dataclass(frozen=True)
class Bullets:
    """A list of short statements."""

    items: Sequence[str]


@dataclass(frozen=True)
class Table:
    """A table. Numbers are rounded and right-aligned; a long one scrolls and can be searched."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    caption: str = ""
    highlight: int | None = None


@dataclass(frozen=True)
class Details:
    """Blocks that are collapsed until the reader expands them."""

    summary: str
    blocks: Sequence[Block]


type Block = str | Heading | Callout | Bullets | Table | FigureSpec | Details


def render_page(
    title: str, blocks: Sequence[Block], subtitle: str = "", options_class: Any = None
) -> str:
    """Return the HTML of a page. A plain string among the blocks is a paragraph.

    In prose, a backticked field of `options_class` is shown as its command-line option.
    """
    flags = get_flags(options_class) if options_class else {}
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("qcontrol.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(value=format_value, kind=lambda block: type(block).__name__)
    environment.filters["translate"] = lambda text: translate_parameters(text, flags)
    environment.tests["numeric"] = is_number
    return environment.get_template("page.html").render(
        title=title, subtitle=subtitle, blocks=blocks
    )
