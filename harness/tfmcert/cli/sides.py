"""What `compare` and `bisect` share on the command line."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tfmcert.cli.options import estimator_options
from tfmcert.cli.terminal import note, progress_bar
from tfmcert.errors import InputError, unknown
from tfmcert.measure.vocabulary import TASKS

if TYPE_CHECKING:
    from tfmcert.compare.jobs import Job
    from tfmcert.compare.quality import Referee

Weights = Annotated[
    str | None,
    typer.Option(help="pretrained, miniature, random or a path, for every side; by default the grid's, or pretrained."),
]
Grid = Annotated[Path | None, typer.Option(help="A grid file, in place of the recipe that `init` writes.")]
Data = Annotated[str | None, typer.Option(metavar="FILE", help="A table of your own, to run the contracts on too.")]
Task = Annotated[
    str | None, typer.Option(help="Only regression or classification; also says which a checkpoint or --data is for.")
]
Retrained = Annotated[
    bool, typer.Option("--retrained", help="Outputs may move; contracts must still hold, and paired tasks decide.")
]
Margin = Annotated[float, typer.Option(help="The relative rise in loss that counts as worse.")]
QualityBudget = Annotated[int, typer.Option(metavar="TASKS", help="The most paired tasks for a verdict on quality.")]
Counts = Annotated[bool, typer.Option(help="Count operations and tensor bytes, and fail if they grow.")]
Fresh = Annotated[bool, typer.Option("--fresh", help="Measure again what the cache holds.")]
Timeout = Annotated[float | None, typer.Option(min=1, max=10**7, help="Give up on a side after so many seconds.")]


def job_from(
    model: str,
    weights: str | None,
    grid: Path | None,
    options: list[str] | None,
    task: str | None,
    data: str | None,
    target: str | None,
    counts: bool,
) -> "Job":
    """What can be refused without a side is refused here. Paths are made absolute, since a side may run elsewhere."""
    from tfmcert.compare.jobs import Job
    from tfmcert.data.sources import load_raw_table
    from tfmcert.grid.names import table_fields, weights_from
    from tfmcert.grid.reading import read_keys

    if grid and not grid.is_file():
        raise InputError(f"there is no grid file {grid}")
    if grid:
        read_keys(grid)
    if task and task.lower() not in TASKS:
        raise unknown("task", task, TASKS)
    if target is not None and data is None:
        raise InputError("--target names a column of --data; give that too")
    job = Job(
        model=model,
        weights=weights and weights_from(weights, Path()),
        grid=grid and grid.absolute(),
        options=estimator_options(options),
        task=next((known for known in TASKS if task and known == task.lower()), None),
        data=None if data is None else table_fields(data, target, Path())["data"],
        target=target,
        counts=counts,
    )
    if job.data:
        load_raw_table(job.data, target, job.task)
    return job


def referee_from(margin: float, budget: int, timeout: float | None, decides: bool = True) -> "Referee":
    """One that does not decide stops after some seconds, which a bar of its tasks would misjudge."""
    from tfmcert.compare.quality import Referee
    from tfmcert.quality.trial import Terms

    referee = Referee(Terms(margin=margin, budget=budget), note, timeout=timeout)
    return replace(referee, bar=progress_bar) if decides else referee


@contextmanager
def resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        note("interrupted; what was measured is kept, and the same command resumes")
        raise
