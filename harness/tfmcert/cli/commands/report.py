"""`tfmcert report`."""

from os.path import commonpath
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tfmcert.cli import options as o
from tfmcert.cli.running import gate_folder
from tfmcert.cli.terminal import say
from tfmcert.errors import InputError

if TYPE_CHECKING:
    from tfmcert.measure.setting import SettingRun


def report(
    folders: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Output folders of `tfmcert run`; several make a history.")
    ],
    baseline: o.Baseline = None,
    out: Annotated[Path | None, typer.Option(help="The file to write; by default report.html in the last RUN.")] = None,
    summary_only: o.SummaryOnly = False,
    against: o.Against = None,
) -> None:
    """Write a run, or the history of several, as one self-contained HTML page.

    In a history each run is gated against the one before it, or against --baseline.
    """
    from tfmcert.report.history import render_history
    from tfmcert.report.page import render
    from tfmcert.store.files import write_text
    from tfmcert.store.folder import read_run

    runs = {folder.absolute(): read_run(folder) for folder in folders}
    if len(runs) < len(folders):
        raise InputError("one run is named twice")
    if len(runs) == 1:
        ((folder, run),) = runs.items()
        page = render(gate_folder(folder, baseline, summary_only, against), folder.name, run)
    else:
        labels, before = _labels(runs), dict(zip(list(runs)[1:], runs, strict=False))
        whole = {folder: earlier for folder, earlier in before.items() if not any(p.fault for p in runs[earlier])}
        outcomes = {labels[f]: gate_folder(f, baseline or whole.get(f), summary_only, against) for f in runs}
        page = render_history({labels[folder]: run for folder, run in runs.items()}, "history", outcomes)
    destination = out or folders[-1] / "report.html"
    write_text(destination, page)
    say(f"wrote {destination}")


def _labels(runs: dict[Path, list["SettingRun"]]) -> dict[Path, str]:
    """The first release or commit that tells all the runs apart, or else their folders' names."""
    inputs = {f: [r.inputs for part in run for r in part.records if r and r.inputs] for f, run in runs.items()}
    packages = {folder: found[0].packages if found else {} for folder, found in inputs.items()}
    for key in sorted(next(iter(packages.values())), key=lambda key: " " in key):
        marks = {folder: found.get(key, "")[: 8 if " " in key else None] for folder, found in packages.items()}
        names_the_model = not key.startswith("tfmcert") and not key.endswith((" source", " files"))
        if names_the_model and all(marks.values()) and len(set(marks.values())) == len(runs):
            return {folder: mark if " " in key else f"{key} {mark}" for folder, mark in marks.items()}
    common = commonpath([folder.parent for folder in runs])
    return {folder: folder.relative_to(common).as_posix() for folder in runs}
