"""The paper's figures are shown only beside figures that were measured as they were."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path

from tfmcert.grid.reading import read_grid
from tfmcert.measure.declarations import Plot, Sheet
from tfmcert.measure.setting import Setting
from tfmcert.report.experiment import Findings

IMMATERIAL = {"device", "engine", "seed", "save_hessians", "thresholds", "drift"}


class Match(IntEnum):
    """How much of the paper's protocol a run covers. Other weights, tables or sizes match nothing."""

    NOTHING = 0
    SOME_SETTINGS = 1
    SOME_MODELS = 2
    EVERYTHING = 3


@dataclass(frozen=True)
class Compared:
    """One table, without the paper's figures and with them."""

    alone: Sheet
    cited: Sheet
    needs: Match


def fairly(blocks: Iterable[Compared | Plot], found: Findings, grid: Path) -> Iterator[Sheet | Plot]:
    match = _match([finding.setting for finding in found.found], read_grid(grid))
    for block in blocks:
        if not isinstance(block, Compared):
            yield block
        elif match >= block.needs or block.cited == block.alone:
            yield block.cited
        else:
            whose = "all its settings" if match else "its own weights, tables and sizes"
            yield replace(block.alone, title=f"{block.alone.title}; the paper's figures are shown only with {whose}")


def _match(run: list[Setting], paper: list[Setting]) -> Match:
    def protocols(settings: Iterable[Setting]) -> set[str]:
        return {repr(sorted(setting.model_dump(exclude=IMMATERIAL).items())) for setting in settings}

    ours, models = protocols(run), {setting.model for setting in run}
    if not ours <= protocols(paper):
        return Match.NOTHING
    if ours == protocols(paper):
        return Match.EVERYTHING
    return Match.SOME_MODELS if ours == protocols(s for s in paper if s.model in models) else Match.SOME_SETTINGS
