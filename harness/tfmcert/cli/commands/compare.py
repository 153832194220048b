"""`tfmcert compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from pydantic_core import to_json

from tfmcert.cli import options as o
from tfmcert.cli import sides as s
from tfmcert.cli.terminal import note, print_json, print_table, say
from tfmcert.errors import InputError

if TYPE_CHECKING:
    from tfmcert.compare.comparison import Comparison

MAX_SIDES = 200


def compare(
    model: o.ModelName,
    sides: Annotated[
        list[str],
        typer.Argument(
            metavar="OLD NEW [MORE...]",
            help="Each a requirement such as tabicl==2.1.1, a checkout, CHECKOUT@REF, or a checkpoint.",
        ),
    ],
    weights: s.Weights = None,
    grid: s.Grid = None,
    cost: Annotated[bool, typer.Option("--cost", help="Also measure each side's time and memory, in turns.")] = False,
    max_time_ratio: Annotated[
        float | None, typer.Option(min=0, help="Fail if predicting takes over so many times as long as before.")
    ] = None,
    max_memory_ratio: Annotated[float | None, typer.Option(min=0, help="The same for peak memory.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="The folder for the report and runs; by default in the cache.")
    ] = None,
    markdown: Annotated[
        Path | None, typer.Option(help="Also append Markdown to this file, such as a job summary.")
    ] = None,
    fresh: s.Fresh = False,
    timeout: s.Timeout = None,
    as_json: o.Json = False,
) -> None:
    """Measure releases, checkouts or checkpoints in order, and fail on what changed."""
    if not 2 <= len(sides) <= MAX_SIDES:
        raise InputError(f"give from 2 to {MAX_SIDES} sides, the oldest first, as in tabicl==2.1.1 tabicl==2.2.0")

    from tfmcert.compare import cache, comparison, output
    from tfmcert.compare.measuring import Measurer
    from tfmcert.compare.sides import Checkpoint, parse_side
    from tfmcert.report import releases as formats
    from tfmcert.store.files import append_text, write_text

    folder = out or cache.location("comparisons", [Path.cwd(), model, sides, weights, grid])
    output.claim(folder)
    job, parsed = s.job_from(model, weights, grid), list(map(parse_side, sides))
    if weights and all(isinstance(side, Checkpoint) for side in parsed):
        note("warning: --weights is ignored: every side is a checkpoint")
    limits = {"predict_seconds": max_time_ratio, "peak_memory": max_memory_ratio}
    ratios = {name: limit for name, limit in limits.items() if limit is not None}
    with s.resumable():
        found = comparison.compare(parsed, job, Measurer(note, fresh, timeout), ratios if ratios or cost else None)

    report = folder / output.REPORT if found.steps else None
    summary = formats.as_json(found) | {"report": report and str(report)}
    if as_json:
        print_json(summary)
    else:
        if found.steps:
            print_table(formats.HEADER, formats.rows(found), names=3)
        say(*formats.explanation(found), "", formats.conclusion(found))
    output.write_runs(folder, found.sides)
    write_text(folder / output.SUMMARY, to_json(summary, indent=2, inf_nan_mode="null").decode())
    if markdown:
        append_text(markdown, formats.markdown(found))
    if report:
        write_text(report, _page(found, model))
        note(f"wrote {report}")
    raise typer.Exit(found.exit_code)


def _page(found: "Comparison", model: str) -> str:
    from tfmcert.report.history import render_history
    from tfmcert.report.page import render

    if len(found.sides) == 2:
        (step,) = found.steps
        return render(step.outcome, f"{model}, from {step.old} to {step.new}", found.sides[1].run)
    runs = {side.label: side.run for side in found.sides if side.run}
    return render_history(runs, model, {step.new: step.outcome for step in found.steps})
