"""What the pages share. Each is one file, with no script and no outside resource."""

import base64
from io import BytesIO
from math import log10
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from tfmcert.gate.first_layer import MOVED
from tfmcert.report.text import count, figure, printable

TONES = {0: "good", 1: "bad", 3: "unsure"}
"""The class of a verdict, by its exit code."""


def fill(template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("tfmcert.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": figure, "counted": count, "embedded": _embedded, "log_width": _log_width}
    environment.globals |= {"MOVED": MOVED, "TONES": TONES}
    return printable(environment.get_template(template).render(**values))


def _embedded(plot: Figure) -> str:
    """As an image, so that nothing in it can be read as the page's markup."""
    plot.savefig(image := BytesIO(), format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def _log_width(drift: float) -> int:
    """In percent, for a scale from 1e-7 to 1."""
    return round(min(100, max(0, 100 + 100 * log10(drift) / 7))) if drift > 0 else 0
