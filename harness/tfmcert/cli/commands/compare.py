"""`tfmcert compare`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic_core import to_json

from tfmcert.cli import options as o
from tfmcert.cli import sides as s
from tfmcert.cli.terminal import note, print_json, say
from tfmcert.errors import InputError
from tfmcert.quality.result import BUDGET, MARGIN

MAX_SIDES = 200


def compare(
    invocation: typer.Context,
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
    data: s.Data = None,
    target: o.Target = None,
    task: s.Task = None,
    options: o.EstimatorOptions = None,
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
    retrained: s.Retrained = False,
    margin: s.Margin = MARGIN,
    quality_budget: s.QualityBudget = BUDGET,
    counts: s.Counts = True,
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
    from tfmcert.report.brief import Context
    from tfmcert.store.files import append_text, write_text

    folder = out or cache.location("comparisons", [Path.cwd(), invocation.params])
    output.claim(folder)
    job, parsed = s.job_from(model, weights, grid, options, task, data, target, counts), list(map(parse_side, sides))
    if weights and all(isinstance(side, Checkpoint) for side in parsed):
        note("warning: --weights is ignored: every side is a checkpoint")
    limits = {"predict_seconds": max_time_ratio, "peak_memory": max_memory_ratio}
    ratios = {name: limit for name, limit in limits.items() if limit is not None}
    referee = s.referee_from(margin, quality_budget, timeout, decides=retrained)
    with s.resumable():
        measure, timed = Measurer(note, fresh, timeout), ratios if ratios or cost else None
        found = comparison.compare(parsed, job, measure, timed, referee, retrained=retrained)

    report = folder / output.REPORT if found.steps else None
    summary = formats.as_json(found) | {"report": report and str(report)}
    bisect = ["tfmcert", "bisect", model, *_options_for_bisect(invocation)]
    context = Context(folder / output.SCRIPTS, is_comparison=True, grid=grid, bisect=bisect)
    by_step = formats.step_briefs(found, context)
    briefs = formats.briefs(found, by_step)
    if as_json:
        print_json(summary)
    else:
        say(*[line for brief in briefs for line in ("", *brief.lines())][1:])
    output.write_runs(folder, found.sides)
    write_text(folder / output.SUMMARY, to_json(summary, indent=2, inf_nan_mode="null").decode())
    for brief in by_step.values():
        brief.write_scripts()
    if markdown:
        append_text(markdown, "".join(brief.markdown("compare") for brief in briefs))
    if report:
        write_text(report, formats.page(found, by_step, model))
        note(f"wrote {report}")
    raise typer.Exit(found.exit_code)


def _options_for_bisect(invocation: typer.Context) -> Iterator[str]:
    """The options that were given here, and that say to `bisect` what to measure."""
    group: Any = invocation.find_root().command
    shared = {option.name for option in group.commands["bisect"].params} - {"model", "as_json", "fresh"}
    for option in invocation.command.params:
        given = invocation.params[str(option.name)] if option.name in shared else None
        for value in given if isinstance(given, list | tuple) else [given]:
            if isinstance(value, bool) and value != option.default:
                yield (option.opts if value else option.secondary_opts)[0]
            elif value not in (None, option.default):
                yield from (option.opts[0], str(value))
