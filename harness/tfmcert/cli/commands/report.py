"""`tfmcert report`."""

from pathlib import Path
from typing import Annotated

import typer

from tfmcert.cli import options as o
from tfmcert.cli.running import gate_folder
from tfmcert.cli.terminal import say

JOB, PLACE = o.Job.TRACE, 9


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The output folder of `tfmcert run`.")],
    baseline: o.Baseline = None,
    out: Annotated[Path | None, typer.Option(help="The file to write; DIR/report.html by default.")] = None,
    summary_only: o.SummaryOnly = False,
    against: o.Against = None,
) -> None:
    """Write a run as one self-contained HTML page."""
    from tfmcert.report.page import render
    from tfmcert.store.files import write_text

    destination = out or folder / "report.html"
    write_text(destination, render(gate_folder(folder, baseline, summary_only, against), folder.absolute().name))
    say(f"wrote {destination}")
