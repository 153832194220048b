"""`tfmcert check`."""

import ctypes
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from tfmcert.cli import options as o
from tfmcert.cli.running import measure_now
from tfmcert.cli.terminal import print_json, print_table, say

STATUSES = ("holds", "broken", "known", "refused", "skipped")
Only = Annotated[list[str] | None, typer.Option(help="Check only these: a name, its first parts, or a glob.")]
KnownFile = Annotated[Path | None, typer.Option(help="A file of your own known failures.")]
Search = Annotated[int, typer.Option(min=0, help="Let Hypothesis draw this many further tables.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="List every contract, and print every script.")]


def check(
    model: o.ModelName,
    task: o.Task = None,
    weights: o.Weights = o.DEFAULT.weights,
    only: Only = None,
    known: KnownFile = None,
    search: Search = 0,
    device: o.Device = o.DEFAULT.device,
    verbose: Verbose = False,
    as_json: o.Json = False,
) -> None:
    """Check the public estimator against its contracts, on raw inputs."""
    from tfmcert.grid.recipe import table_for
    from tfmcert.measure.pipeline import Bench

    options: dict[str, Any] = dict(method="none", measurements="contracts", contexts=1, rows=32, device=device)
    options |= dict(only_contracts=only or [], known_failures_file=known and str(known), contract_search=search)
    setting = o.setting_from(model, table_for("regression"), None, weights, task=task, **options)
    found = setting.known_task or Bench().subject(setting).task
    with _compiled_output_to_stderr():
        setting = o.setting_from(model, table_for(found), None, weights, task=task, **options)
        ((record,),) = measure_now(setting, title=f"contracts of {setting.model}")
    assert record.result
    assert record.inputs
    details, described = record.result.details, record.inputs.weights.description
    outcomes = details["contract_outcomes"]
    passed = all(outcome["status"] != "broken" for outcome in outcomes)
    if as_json:
        about = dict(model=setting.model, task=found, weights=described, options=details["contract_options"])
        print_json(about | dict(passed=passed, contracts=outcomes, stale=details["stale_failures"]))
    else:
        chosen = ", ".join(f"{name}={value}" for name, value in details["contract_options"].items())
        say(f"{setting.model}, {found}; weights: {described}", *([f"checked with {chosen}"] if chosen else []), "")
        _print_outcomes(outcomes, verbose, chosen=bool(only))
        if stale := details["stale_failures"]:
            say("", f"Known failures that no longer fail: {', '.join(stale)}")
        broken = sum(outcome["status"] == "broken" for outcome in outcomes)
        say("", f"{'Passed' if passed else 'FAILED'}: {broken} of {len(outcomes)} contracts broken.")
    raise typer.Exit(0 if passed else o.FAILED)


@contextmanager
def _compiled_output_to_stderr() -> Iterator[None]:
    """LAPACK prints its complaints about a missing cell past Python, where they would spoil the JSON."""
    standard_output = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        ctypes.CDLL("ucrtbase" if os.name == "nt" else None).fflush(None)
        os.dup2(standard_output, 1)
        os.close(standard_output)


def _print_outcomes(outcomes: list[dict[str, Any]], verbose: bool, chosen: bool) -> None:
    """The scripts are long, so they come first and leave the failures on the screen."""
    from tfmcert.measure.measurements.contracts import FEW, with_scripts

    failing, scripted = [outcome for outcome in outcomes if outcome["script"]], with_scripts(outcomes)
    every_script = verbose or (chosen and len(failing) <= FEW)
    shown = [outcome for outcome in failing if every_script or outcome["name"] in scripted]
    for outcome in shown:
        say(*outcome["script"].splitlines(), "")
    counts = Counter((outcome["name"].partition("/")[0], outcome["status"]) for outcome in outcomes)
    families = dict.fromkeys(family for family, _ in counts)
    print_table(["family", *STATUSES], [[f, *(str(counts[f, status] or "") for status in STATUSES)] for f in families])
    for status in ("holds", "skipped", "refused", "known") if verbose else ("known",):
        if listed := [outcome for outcome in outcomes if outcome["status"] == status]:
            say("", f"{status.capitalize()}:", *(f"  {_line(outcome)}" for outcome in listed))
    broken = [outcome for outcome in outcomes if outcome["status"] == "broken"]
    _print_broken(broken)
    if any(outcome not in shown for outcome in broken):
        say("", "--only NAME prints the script of any that is not above.")


def _print_broken(broken: list[dict[str, Any]]) -> None:
    """Under the property that each has broken."""
    from tfmcert.contracts.script import statement_of

    by_statement = defaultdict(list)
    for outcome in broken:
        by_statement[statement_of(outcome["script"])].append(outcome)
    for statement, outcomes in by_statement.items():
        say("", f"Broken: {statement}".rstrip(), *(f"  {_line(outcome)}" for outcome in outcomes))


def _line(outcome: dict[str, Any]) -> str:
    return f"{outcome['name']}: {outcome['detail']}".removesuffix(": ")
