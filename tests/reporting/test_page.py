import math

from qcontrol.reporting.figures import FigureSpec, escape_mathtext
from qcontrol.reporting.page import Bullets, Callout, Details, Heading, Table, render_page
from qcontrol.reporting.text import format_value

ADVERSARIAL_TEXT = '"><img src=x onerror=alert(1)> $\\frac$ {{ 7 * 7 }}'


def test_render_page_escapes_text_in_every_block():
    figure_spec = FigureSpec(
        lambda figure: figure.suptitle(escape_mathtext(ADVERSARIAL_TEXT)), ADVERSARIAL_TEXT, (1, 1)
    )
    blocks = [
        ADVERSARIAL_TEXT,
        Heading(ADVERSARIAL_TEXT),
        Callout(ADVERSARIAL_TEXT, ADVERSARIAL_TEXT),
        Bullets([ADVERSARIAL_TEXT]),
        figure_spec,
    ]
    page = render_page(
        ADVERSARIAL_TEXT,
        [Details(ADVERSARIAL_TEXT, blocks), Table([ADVERSARIAL_TEXT], [[ADVERSARIAL_TEXT]])],
        ADVERSARIAL_TEXT,
    )
    assert "<img src=x" not in page
    assert page.count("&lt;img src=x") == page.count("{{ 7 * 7 }}") == 13


def test_format_value_rounds_to_four_digits():
    values = [0.000123456, 12.3456, 123456.7, 7, math.nan, None, "007"]
    assert list(map(format_value, values)) == [
        "0.0001235",
        "12.35",
        "123,457",
        "7",
        "-",
        "-",
        "007",
    ]
