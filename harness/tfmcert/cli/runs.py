"""Commands on a run's folder: `run`, `gate` and `report`."""

import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tfmcert.cli import options as o
from tfmcert.cli.checks import FAILED
from tfmcert.cli.terminal import note, print_json, print_table, progress_bar, say
from tfmcert.errors import InputError, UnavailableError

if TYPE_CHECKING:
    from tfmcert.runs.gate import GateOutcome
    from tfmcert.runs.runner import Executor, Tally
    from tfmcert.runs.settings import Setting

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The output folder of `tfmcert run`.")]
Baseline = Annotated[Path | None, typer.Option(help="An earlier run's folder, or a baseline file.")]
SummaryOnly = Annotated[
    bool,
    typer.Option("--summary-only", help="Compare verdicts, shares and NMSE only, as for a new generation."),
]
Against = Annotated[str | None, typer.Option(help="The baseline's model to compare with, if it has another name.")]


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
    from tfmcert.runs.grid import read_grid

    settings = read_grid(grid, quick=quick, changes=o.grid_changes(changes, weights))
    tally = execute(grid.name, settings, out, workers, scheduler, memory)
    say(f"{out}: {tally}")
    raise typer.Exit(tally.exit_code)


def execute(
    title: str, settings: list["Setting"], out: Path, workers: int | None, scheduler: str | None, memory: str | None
) -> "Tally":
    from tfmcert.runs import runner

    executor, budget = _executor(workers, scheduler), o.memory_bytes(memory)
    try:
        with progress_bar(title) as progress, redirect_stdout(sys.stderr):  # whatever an estimator prints
            return runner.run(settings, out, executor, memory=budget, progress=progress, say=note)
    except KeyboardInterrupt:
        note(f"interrupted; {out} keeps the finished contexts, and the same command resumes")
        raise


def _executor(workers: int | None, scheduler: str | None) -> "Executor":
    from tfmcert.runs.runner import in_process

    if workers and scheduler:
        raise InputError("give --workers or --scheduler, not both")
    if not workers and not scheduler:
        return in_process
    try:
        from tfmcert.runs.cluster import Cluster
    except ImportError as error:
        raise UnavailableError("scaling out needs Dask; pip install 'dask[distributed]'") from error
    return Cluster(workers, scheduler)


def gate(
    folder: Folder,
    baseline: Baseline = None,
    update_baseline: Annotated[
        bool,
        typer.Option("--update-baseline", help="Write this run to the baseline file, if it meets its thresholds."),
    ] = False,
    summary_only: SummaryOnly = False,
    against: Against = None,
    junit: Annotated[Path | None, typer.Option(help="Also write JUnit XML to this file.")] = None,
    markdown: Annotated[
        Path | None, typer.Option(help="Also append Markdown to this file, such as a job summary.")
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Fail if a run misses its thresholds or has drifted from its baseline."""
    from tfmcert.report import gate as formats
    from tfmcert.runs.gate import write_baseline
    from tfmcert.runs.storage import append_text, write_text

    if update_baseline and baseline is None:
        raise InputError("--update-baseline needs --baseline FILE")
    if (summary_only or against) and baseline is None:
        raise InputError("--summary-only and --against say how to compare with a baseline; give --baseline")
    outcome = _gate(folder, None if update_baseline else baseline, summary_only, against)
    if baseline and baseline.resolve() == folder.resolve() and any(s.baseline == s.records for s in outcome.settings):
        raise InputError(f"{folder} is its own baseline, so nothing could drift; give an earlier run or a file")
    if junit:
        write_text(junit, formats.junit(outcome))
    if markdown:
        append_text(markdown, formats.markdown(outcome))
    if as_json:
        print_json(formats.as_json(outcome))
    else:
        print_table(formats.HEADER, formats.rows(outcome), names=4)
        for setting in outcome.settings:
            if setting.failures:
                say("\n" + setting.explain())
            elif setting.differences:
                say(f"\n{setting.name} passed across: {'; '.join(setting.differences)}")
        say("\n" + formats.conclusion(outcome))
    if update_baseline and baseline:
        if outcome.passed:
            write_baseline(outcome, baseline)
        note(
            f"wrote {baseline}" if outcome.passed else f"{baseline} was left alone: a failing run cannot be a baseline"
        )
    raise typer.Exit(0 if outcome.passed else FAILED)


def report(
    folder: Folder,
    baseline: Baseline = None,
    out: Annotated[Path | None, typer.Option(help="The file to write; DIR/report.html by default.")] = None,
    summary_only: SummaryOnly = False,
    against: Against = None,
) -> None:
    """Write a run as one self-contained HTML page."""
    from tfmcert.report.page import render
    from tfmcert.runs.storage import write_text

    destination = out or folder / "report.html"
    write_text(destination, render(_gate(folder, baseline, summary_only, against), folder.absolute().name))
    say(f"wrote {destination}")


def _gate(folder: Path, baseline: Path | None, summary_only: bool, against: str | None) -> "GateOutcome":
    from tfmcert.runs import gate as gating
    from tfmcert.runs.storage import read_run

    parts = read_run(folder)
    changes = {name: value for name, value in (("summary_only", summary_only), ("against", against)) if value}
    for index, part in enumerate(parts):
        drift = part.setting.drift.model_copy(update=changes)
        parts[index] = replace(part, setting=part.setting.model_copy(update={"drift": drift}))
    return gating.gate(parts, None if baseline is None else gating.read_baseline(baseline))
