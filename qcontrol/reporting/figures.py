"""The plot style, and figures that are drawn on screen or embedded in a page."""

import base64
import importlib
import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

lazy import matplotlib
lazy from matplotlib import pyplot
lazy from matplotlib.backends.backend_agg import FigureCanvasAgg
lazy from matplotlib.figure import Figure

from qcontrol.parallel import run_in_background

type DrawFunction = Callable[[Figure], object]

# Okabe and Ito's palette, which stays distinct with every common colour blindness.
BLUE, ORANGE, GREEN, PINK = "#0072B2", "#D55E00", "#009E73", "#CC79A7"
YELLOW, SKY, GREY = "#E69F00", "#56B4E9", "#777777"
PALETTE = BLUE, ORANGE, GREEN, PINK, YELLOW, SKY, GREY

_STYLE: dict[Any, Any] = {
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.prop_cycle": f"cycler(color={list(PALETTE)})",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "font.size": 9.5,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "lines.linewidth": 1.4,
}
_DOTS_PER_INCH = 130
_PAGE_MODULES = "matplotlib.figure", "matplotlib.backends.backend_agg", "jinja2"


def preload_page_modules() -> None:
    """Import what a page needs in the background, while compiled code releases the GIL."""
    run_in_background(lambda: list(map(importlib.import_module, _PAGE_MODULES)))


def escape_mathtext(text: object) -> str:
    """Return users' text as a label that matplotlib does not parse as mathtext."""
    return str(text).replace("$", r"\$")


@dataclass(frozen=True)
class FigureSpec:
    """A plot that is drawn only when it is needed.

    Attributes
    ----------
    draw : callable
        Fills the figure that it is given.
    caption : str
    size : tuple of float
        Width and height in inches.
    """

    draw: DrawFunction
    caption: str = ""
    size: tuple[float, float] = (9.0, 3.6)

    def create_figure(self) -> Figure:
        """Draw into a new pyplot figure, ready for ``plt.show()`` or ``savefig``."""
        return self._draw_figure(pyplot.figure)

    def encode_data_uri(self) -> str:
        """Return the plot as a PNG for a self-contained page."""
        buffer = io.BytesIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # the page's text has the name
            canvas: Any = FigureCanvasAgg(self._draw_figure(Figure, dpi=_DOTS_PER_INCH))
            canvas.print_png(buffer, metadata={"Software": None})  # savefig would draw it twice
        return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()

    def _draw_figure(self, figure_factory: Callable[..., Figure], **options: object) -> Figure:
        with matplotlib.rc_context(_STYLE):
            figure = figure_factory(figsize=self.size, layout="constrained", **options)
            self.draw(figure)
        return figure
