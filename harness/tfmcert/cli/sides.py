"""What `compare` and `bisect` share on the command line."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tfmcert.cli.terminal import note
from tfmcert.errors import InputError

if TYPE_CHECKING:
    from tfmcert.compare.jobs import Job

Weights = Annotated[
    str | None,
    typer.Option(help="pretrained, miniature, random or a path, for every side; by default the grid's, or pretrained."),
]
Grid = Annotated[Path | None, typer.Option(help="A grid file, in place of the recipe that `init` writes.")]
Fresh = Annotated[bool, typer.Option("--fresh", help="Measure again what the cache holds.")]
Timeout = Annotated[float | None, typer.Option(min=1, max=10**7, help="Give up on a side after so many seconds.")]


def job_from(model: str, weights: str | None, grid: Path | None) -> "Job":
    """Paths are made absolute, since a side may run in another folder."""
    from tfmcert.compare.jobs import Job
    from tfmcert.grid.names import weights_from

    if grid and not grid.is_file():
        raise InputError(f"there is no grid file {grid}")
    return Job(model=model, weights=weights and weights_from(weights, Path()), grid=grid and grid.absolute())


@contextmanager
def resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        note("interrupted; what was measured is kept, and the same command resumes")
        raise
