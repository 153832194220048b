"""`tfmcert check`."""

import ctypes
import os
import re
import shlex
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import chdir, closing, contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tfmcert.cli import options as o
from tfmcert.cli.terminal import note, print_json, progress_bar, say
from tfmcert.errors import InputError, TfmcertError
from tfmcert.report.text import count, some

if TYPE_CHECKING:
    from tfmcert.contracts.findings import Report
    from tfmcert.contracts.specimen import Specimen

Only = Annotated[list[str] | None, typer.Option(help="Check only these: a name, its first parts, or a glob.")]
KnownFile = Annotated[Path | None, typer.Option(help="A file of your own known failures.")]
Search = Annotated[int, typer.Option(min=0, help="Let Hypothesis draw this many further cases.")]
Data = Annotated[str | None, typer.Option(metavar="FILE", help="A table of your own, to run the relations on too.")]
Timeout = Annotated[
    float | None,
    typer.Option(metavar="SECONDS", help="For one contract; by default 50 times what it should take, or a minute."),
]
Scripts = Annotated[Path | None, typer.Option(help="The folder for the findings' scripts; by default a temporary one.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="List every contract, and why an argument was not varied.")]
IN_JSON = ("name", "status", "gap", "tolerance", "detail", "crashed", "script", "statement", "finding")
LONG = 60
"""Seconds from which it says how long it will take."""


def check(
    model: o.ModelName,
    task: o.Task = None,
    weights: o.Weights = o.DEFAULT.weights,
    option: o.EstimatorOptions = None,
    data: Data = None,
    target: o.Target = None,
    only: Only = None,
    known: KnownFile = None,
    search: Search = 0,
    timeout: Timeout = None,
    device: o.Device = o.DEFAULT.device,
    scripts: Scripts = None,
    verbose: Verbose = False,
    as_json: o.Json = False,
) -> None:
    """Check an estimator against its contracts, with no baseline."""
    from tfmcert.contracts.known import read_known
    from tfmcert.data.sources import load_raw_table
    from tfmcert.grid.names import model_name, table_fields
    from tfmcert.models.profiles.checking import SAMPLE, suite_for
    from tfmcert.models.registry import is_import

    if target is not None and data is None:
        raise InputError("--target names a column of the table that --data gives")
    model, entries, task = model_name(model), read_known(known or ()), task and task.lower()
    source = data and table_fields(data, target, Path())["data"]
    with _printing_to_stderr(), chdir(Path.cwd()):
        if source and not task and not is_import(model):
            task = load_raw_table(source, target).task
        specimen, described = _specimen(model, task, weights, device, o.estimator_options(option))
        table = load_raw_table(source, target, specimen.task).sample(SAMPLE) if source else None
        with closing(suite_for(specimen, entries, table, timeout=timeout)) as suite:
            cases = suite.selected(only or ())
            with progress_bar(f"contracts of {model}") as progress:
                report = suite.report(*cases, search=search, progress=progress, announce=_announce)
    notes = list(table.notes) if table else []
    if as_json:
        about = dict(model=model, task=report.task, weights=described, passed=report.passed, undecided=report.unjudged)
        print_json(
            about
            | dict(options={name: repr(value) for name, value in report.options.items()}, notes=notes)
            | dict(findings=[each.name for each in report.findings], stale=report.stale, not_varied=report.not_varied)
            | dict(pairs=dict(zip(("covered", "of"), report.pairs, strict=True)))
            | dict(contracts=[{key: getattr(each, key) for key in IN_JSON} for each in report.contracts])
        )
    else:
        given = dict(task=task, weights=weights != o.DEFAULT.weights and weights, data=data, target=target)
        again = [model, *(word for name, value in given.items() if value for word in (f"--{name}", str(value)))]
        again += [word for each in option or () for word in ("--option", each)]
        say(_verdict(report), f"{model}, {report.task}; weights: {described}")
        say(*_findings(report, scripts, again, bool(only)), "", *_coverage(report, notes, verbose, bool(only)))
    raise typer.Exit(o.FAILED if report.broken else TfmcertError.exit_code if report.unjudged else 0)


def _specimen(model: str, task: Any, weights: str, device: str, options: dict[str, Any]) -> tuple["Specimen", str]:
    """With a description of its weights."""
    from tfmcert.grid.names import weights_from
    from tfmcert.measure.subjects import Bare
    from tfmcert.models import registry
    from tfmcert.models.adapter import Adapter
    from tfmcert.models.model import Model
    from tfmcert.models.profiles.checking import specimen_for, specimen_of

    if registry.is_import(model) and not isinstance(source := registry.imported(model), Adapter):
        for name, value in dict(weights=weights, device=device).items():
            if value != getattr(o.DEFAULT, name):
                note(f"warning: {name} is ignored: an estimator brings its own")
        return specimen_for(Bare(source, options).given, task), "no checkpoint"
    loaded = Model(model, weights_from(weights, Path()), device, task or "regression", options)
    return specimen_of(loaded), loaded.checkpoint.description


def _announce(seconds: float) -> None:
    if seconds >= LONG:
        note(f"this will take about {count(round(seconds / 60), 'minute')}; --only checks a part")


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """A constructor may print, from Python or past it, and would spoil the JSON."""
    standard_output = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        ctypes.CDLL("ucrtbase" if os.name == "nt" else None).fflush(None)
        os.dup2(standard_output, 1)
        os.close(standard_output)


def _verdict(report: "Report") -> str:
    if report.broken:
        return f"FAILED: {count(len(report.findings), 'finding')}."
    return f"COULD NOT TELL: {report.unjudged}." if report.unjudged else "Passed: no contract is broken."


def _findings(report: "Report", folder: Path | None, again: list[str], is_chosen: bool) -> Iterator[str]:
    """One for each cause. A known failure is shown in full only where it was asked for, and so has a script."""
    shown = [each for each in report.contracts if each.finding == each.name and each.status == "known" and each.script]
    for number, finding in enumerate([*report.findings, *shown], start=1):
        yield from ("", f"{number}. {finding.name}{' (known)' * (finding.status == 'known')}: {finding.detail}")
        yield from [f"   Expected: {finding.statement}"] * bool(finding.statement)
        alike = (each for each in report.contracts if each.finding == finding.name and each.status == finding.status)
        if others := [each.name for each in alike if each is not finding]:
            yield f"   Same cause: {some(others)}"
        if finding.script:
            folder = folder or Path(tempfile.mkdtemp(prefix="tfmcert-scripts-"))
            folder.mkdir(parents=True, exist_ok=True)
            file = folder / f"{number}_{re.sub(r'[^A-Za-z0-9]+', '_', finding.name)[:80]}.py"
            file.write_text(finding.script, "utf-8")
            yield f"   Reproduce: {shlex.join(['python', str(file)])}"
        if not is_chosen:
            yield f"   Check again: {shlex.join(['tfmcert', 'check', *again, '--only', finding.name])}"
    for outcome in (each for each in report.contracts if each.status == "undecided"):
        yield from ("", f"Undecided: {outcome.name}: {outcome.detail}")


def _coverage(report: "Report", notes: list[str], verbose: bool, is_chosen: bool) -> Iterator[str]:
    """What was checked, and what was not."""
    covered, wanted = report.pairs
    pairs = f" They cover {covered:,} of {wanted:,} pairs of traits, options and relations." if wanted else ""
    yield f"Checked {count(len(report.contracts), 'contract')}: {report.counts}.{pairs}"
    yield from (f"{sentence[0].upper()}{sentence[1:]}." for sentence in notes)
    if report.options:
        yield f"Set for them: {', '.join(f'{name}={value!r}' for name, value in report.options.items())}."
    if known := Counter(each.finding for each in report.contracts if each.status == "known"):
        yield f"Known failures: {some(known)}."
    if report.stale:
        yield f"Known failures that no longer fail: {', '.join(report.stale)}."
    if report.not_varied and not verbose:
        yield f"Arguments not varied: {', '.join(report.not_varied)}."
    others = "the other contracts, and " * is_chosen
    yield f"Not checked: {others}whether its answers or its cost have changed, which `tfmcert compare` tells."
    if not verbose:
        yield "--verbose lists what was refused or skipped, and why."
        return
    by_reason = defaultdict(list)
    for name, reason in report.not_varied.items():
        by_reason[reason].append(name)
    yield from ("", "Arguments not varied:") * bool(by_reason)
    yield from (f"  {', '.join(names)}: {reason}" for reason, names in by_reason.items())
    for status in ("holds", "skipped", "refused", "known"):
        if listed := [each for each in report.contracts if each.status == status]:
            yield from ("", f"{status.capitalize()}:")
            yield from (f"  {each.name}: {each.detail}".removesuffix(": ") for each in listed)
