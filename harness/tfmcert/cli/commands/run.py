"""`tfmcert run`."""

from pathlib import Path
from typing import Annotated

import typer

from tfmcert.cli import options as o
from tfmcert.cli.running import execute
from tfmcert.cli.terminal import say


def run(
    grid: Annotated[Path, typer.Argument(metavar="GRID.toml", help="The settings to measure.")],
    out: Annotated[Path, typer.Option(help="The folder for the records. A rerun resumes.")],
    weights: o.GridWeights = None,
    quick: o.Quick = False,
    changes: o.Changes = None,
    workers: o.Workers = None,
    scheduler: o.Scheduler = None,
    memory: o.Memory = None,
) -> None:
    """Measure every setting of a grid file, and store one record per context."""
    from tfmcert.grid.reading import read_grid

    settings = read_grid(grid, quick=quick, changes=o.grid_changes(changes, weights))
    tally = execute(grid.name, settings, out, workers, scheduler, memory)
    say(f"{out}: {tally}")
    raise typer.Exit(tally.exit_code)
