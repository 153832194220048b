"""An experiment: a grid, and how to set its results beside published ones. Suites register theirs by entry point."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from tfmcert.errors import unknown
from tfmcert.measure.panels import Plot, Sheet

if TYPE_CHECKING:
    from tfmcert.report.findings import Findings

ENTRY_POINT = "tfmcert.experiments"


@dataclass(frozen=True)
class Experiment:
    name: str
    source: str
    """Where the paper has it."""
    subject: str
    grid: Path
    present: Callable[["Findings"], Iterable[Sheet | Plot]]


def experiments() -> dict[str, Experiment]:
    return {found.name: found for entry in metadata.entry_points(group=ENTRY_POINT) for found in entry.load()}


def find_experiment(name: str) -> Experiment:
    known = experiments()
    if (spelled := name.lower().replace("_", "-")) not in known:
        raise unknown("experiment", name, known)
    return known[spelled]
