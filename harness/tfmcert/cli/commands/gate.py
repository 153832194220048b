"""`tfmcert gate`."""

from pathlib import Path
from typing import Annotated

import typer

from tfmcert.cli import options as o
from tfmcert.cli.running import gate_folder
from tfmcert.cli.terminal import note, print_json, say
from tfmcert.errors import InputError, UnavailableError


def gate(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The output folder of `tfmcert run`.")],
    baseline: o.Baseline = None,
    update_baseline: Annotated[
        bool,
        typer.Option("--update-baseline", help="Write this run to the baseline file, if it meets its thresholds."),
    ] = False,
    summary_only: o.SummaryOnly = False,
    against: o.Against = None,
    junit: Annotated[Path | None, typer.Option(help="Also write JUnit XML to this file.")] = None,
    markdown: Annotated[
        Path | None, typer.Option(help="Also append Markdown to this file, such as a job summary.")
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Fail if a run misses its thresholds or has drifted from its baseline."""
    from tfmcert.report import gate as formats
    from tfmcert.report.brief import Context, brief
    from tfmcert.store.baselines import write_baseline
    from tfmcert.store.files import append_text, write_text

    if update_baseline and baseline is None:
        raise InputError("--update-baseline needs --baseline FILE")
    if (summary_only or against) and baseline is None:
        raise InputError("--summary-only and --against say how to compare with a baseline; give --baseline")
    outcome = gate_folder(folder, None if update_baseline else baseline, summary_only, against)
    if baseline and baseline.resolve() == folder.resolve() and any(s.baseline == s.records for s in outcome.settings):
        raise InputError(f"{folder} is its own baseline, so nothing could drift; give an earlier run or a file")
    found = brief(outcome, Context(folder / "scripts"))
    if junit:
        write_text(junit, formats.junit(outcome))
    if markdown:
        append_text(markdown, found.markdown("gate"))
    if as_json:
        print_json(formats.as_json(outcome))
    else:
        say(*found.lines())
    try:
        found.write_scripts()
    except UnavailableError as error:  # The verdict stands, though the folder may be read-only.
        note(f"warning: {error}")
    if update_baseline and baseline:
        if outcome.passed:
            write_baseline(outcome.records, baseline)
        note(f"wrote {baseline}" if outcome.passed else f"{baseline} was left alone: this run did not pass")
    raise typer.Exit(outcome.exit_code)
