"""What a measurement or an experiment can put on a page."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Sheet:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    names: int = 1
    """How many of the first columns hold text."""
    caption: str = ""


@dataclass(frozen=True)
class Plot:
    title: str
    figure: "Figure"
    caption: str = ""
