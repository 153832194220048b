"""`tfmcert report`."""

from contextlib import suppress
from os.path import commonpath
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tfmcert.cli import options as o
from tfmcert.cli.running import gate_folder
from tfmcert.cli.terminal import say
from tfmcert.errors import InputError, TfmcertError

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
    from tfmcert.report.brief import Context, brief
    from tfmcert.report.history import History, render_history
    from tfmcert.report.page import render
    from tfmcert.store.files import write_text
    from tfmcert.store.folder import read_run

    runs = {folder.absolute(): read_run(folder) for folder in folders}
    if len(runs) < len(folders):
        raise InputError("one run is named twice")
    if len(runs) == 1:
        ((folder, run),) = runs.items()
        outcome = gate_folder(folder, baseline, summary_only, against)
        page = render(outcome, brief(outcome, Context()), folder.name, run)
    else:
        labels, before = _labels(runs), dict(zip(list(runs)[1:], runs, strict=False))
        whole = {folder: earlier for folder, earlier in before.items() if not any(p.fault for p in runs[earlier])}
        outcomes = {f: gate_folder(f, baseline or whole.get(f), summary_only, against, not baseline) for f in runs}
        briefs = {labels[folder]: brief(outcome, Context()) for folder, outcome in outcomes.items()}
        page = render_history(History.of({labels[folder]: run for folder, run in runs.items()}), "history", briefs)
    destination = out or folders[-1] / "report.html"
    write_text(destination, page)
    say(f"wrote {destination}")


def _labels(runs: dict[Path, list["SettingRun"]]) -> dict[Path, str]:
    """The first release or commit that tells all the runs apart, or else their folders' names."""
    from tfmcert.compare.repository import Repository
    from tfmcert.report.releases import commit_title, distinct

    inputs = {f: [r.inputs for part in run for r in part.records if r and r.inputs] for f, run in runs.items()}
    packages = {folder: found[0].packages if found else {} for folder, found in inputs.items()}
    for key in sorted(next(iter(packages.values())), key=lambda key: " " in key):
        marks = {folder: found.get(key, "") for folder, found in packages.items()}
        names_the_model = not key.startswith("tfmcert") and not key.endswith((" source", " files"))
        if names_the_model and all(marks.values()) and len(set(marks.values())) == len(runs):
            if not key.endswith(" commit"):
                return {folder: f"{key} {mark}" for folder, mark in marks.items()}
            with suppress(TfmcertError):  # Only the model's own checkout knows what its commits are called.
                here = Repository.around(Path())
                return distinct({folder: commit_title(here, here.commit(mark)) for folder, mark in marks.items()})
    common = commonpath([folder.parent for folder in runs])
    return {folder: folder.relative_to(common).as_posix() for folder in runs}
