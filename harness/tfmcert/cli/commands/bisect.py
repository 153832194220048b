"""`tfmcert bisect`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tfmcert.cli import options as o
from tfmcert.cli import sides as s
from tfmcert.cli.terminal import note, print_json, say
from tfmcert.errors import TfmcertError
from tfmcert.quality.result import BUDGET, MARGIN


def bisect(
    model: o.ModelName,
    good: Annotated[str, typer.Option(metavar="REF", help="A commit that is as it should be.")],
    bad: Annotated[str, typer.Option(metavar="REF", help="A later one, which fails against it.")],
    repo: Annotated[Path, typer.Option(metavar="DIR", help="The model's git checkout. It is only read.")] = Path(),
    weights: s.Weights = None,
    grid: s.Grid = None,
    data: s.Data = None,
    target: o.Target = None,
    task: s.Task = None,
    options: o.EstimatorOptions = None,
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY", help="Follow only these: a contract, cost, quality, a key or a glob; may be repeated."
        ),
    ] = None,
    retrained: s.Retrained = False,
    margin: s.Margin = MARGIN,
    quality_budget: s.QualityBudget = BUDGET,
    counts: s.Counts = True,
    fresh: s.Fresh = False,
    timeout: s.Timeout = None,
    as_json: o.Json = False,
) -> None:
    """Find the first commit that fails against a good one."""
    from tfmcert.compare import bisection, cache
    from tfmcert.compare.measuring import Measurer
    from tfmcert.compare.repository import Repository
    from tfmcert.gate.outcome import by_cause
    from tfmcert.report import releases as formats
    from tfmcert.store.files import write_text

    job, repository = s.job_from(model, weights, grid, options, task, data, target, counts), Repository.around(repo)
    referee = partial(s.referee_from(margin, quality_budget, timeout), with_share=False)
    deciding = referee if retrained or bisection.QUALITY in (only or ()) else None
    with s.resumable():
        found = bisection.bisect(repository, (good, bad), job, Measurer(note, fresh, timeout), only or (), deciding)
    if as_json:
        print_json(formats.bisection_json(found))
    else:
        text = next((one.check.script for one in by_cause(found.oldest_bad.broken) if one.check.script), "")
        if script := cache.location("scripts", text).with_suffix(".py") if text else None:
            write_text(script, text)
        say(*formats.bisection_lines(found, script))
    raise typer.Exit(0 if found.commit else TfmcertError.exit_code)
