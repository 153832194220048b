"""A comparison of releases, and a bisection: as briefs, JSON and a page."""

import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from tfmcert.compare.bisection import Bisection
from tfmcert.compare.comparison import Comparison
from tfmcert.compare.measuring import Measured
from tfmcert.compare.repository import Commit, Repository, git
from tfmcert.compare.sides import Checkout, Revision
from tfmcert.compare.steps import Step
from tfmcert.errors import TfmcertError
from tfmcert.gate.acceptance import as_toml
from tfmcert.gate.outcome import Finding, by_cause
from tfmcert.measure.options import Accepted
from tfmcert.quality.result import PRECEDENCE
from tfmcert.report import gate
from tfmcert.report.answers import cost_ratio
from tfmcert.report.brief import SHOWN, VERDICTS, Brief, Context, brief, removable
from tfmcert.report.history import History, render_history
from tfmcert.report.page import render
from tfmcert.report.text import count, some

Key = TypeVar("Key")
Outline = Iterator[tuple[int, str]]
"""Lines, each with its depth."""


def step_briefs(comparison: Comparison, context: Context) -> dict[str, Brief]:
    """By the newer side's label. `context.bisect` is the command without its repository and its ends."""
    sides = {side.label: side for side in comparison.sides}
    return {
        step.new: brief(
            step.outcome,
            replace(context, bisect=_bisecting(context.bisect, sides[step.old], sides[step.new])),
            f"from {_spoken(step.old)} to {_spoken(step.new)}",
            step.quality,
        )
        for step in comparison.steps
    }


def _spoken(label: str) -> str:
    return "this folder" if label == os.curdir else label


def _bisecting(command: Sequence[str], old: Measured, new: Measured) -> list[str]:
    """The whole command, if the old side is a commit and several more lead to the new one."""
    good, bad = old.side, new.side
    if not (isinstance(good, Revision) and isinstance(bad, Revision | Checkout) and bad.repository == good.repository):
        return []
    repository = good.repository
    with suppress(TfmcertError):
        last = bad.commit if isinstance(bad, Revision) else repository.commit("HEAD")
        between = git(repository.top, "rev-list", "--max-count=2", last.hash, "--not", good.commit.hash, "--").split()
        if between[1:] and repository.is_ancestor(good.commit, last):
            folder = repository.top / repository.prefix
            where = [] if folder.samefile(os.curdir) else ["--repo", str(folder)]
            return [*command, *where, "--good", good.commit.short, "--bad", last.short]
    return []


def briefs(comparison: Comparison, by_step: dict[str, Brief]) -> list[Brief]:
    """That of the one step. Or one of the whole history, and then those of the steps that did not pass."""
    notes = [*_problems(comparison), *comparison.notes, *removable(_unused(comparison))]
    if len(comparison.sides) == 2 and by_step:
        (only,) = by_step.values()
        return [replace(only, notes=[*only.notes, *notes])]
    code = comparison.exit_code if comparison.exit_code in VERDICTS else TfmcertError.exit_code
    failed = [label for label, found in by_step.items() if found.exit_code == 1]
    what = {
        0: f"no finding in {count(len(by_step), 'step')}",
        1: f"{len(failed)} of {count(len(by_step), 'step')}, at {some(failed)}",
        3: "the sides could not all be compared",
    }[code]
    outcomes = {f"{step.old} -> {step.new}": _in_a_line(step, by_step[step.new]) for step in comparison.steps}
    quiet = [name for name, line in outcomes.items() if line == "passed"]
    notes += [f"Passed with nothing to report: {some(quiet, SHOWN)}."] if quiet else []
    eventful = {name: line for name, line in outcomes.items() if name not in quiet}
    # A pass says what was checked, so the last step stands for them all.
    shown = [found for found in by_step.values() if found.exit_code] or list(by_step.values())[-1:]
    return [Brief(code, f"{VERDICTS[code]}: {what}.", eventful, notes=notes), *shown]


def _in_a_line(step: Step, found: Brief) -> str:
    parts = [VERDICTS[found.exit_code].lower(), some(item.check.key.removeprefix("contracts.") for item in found.items)]
    parts += [found.fixed and f"fixed {found.fixed}", found.accepted and f"accepted {found.accepted}"]
    parts += [f"quality {step.quality.verdict}"] if step.quality else []
    return "; ".join(filter(None, parts))


def _problems(comparison: Comparison) -> list[str]:
    return [f"{side.label} {side.problem}" for side in comparison.sides if side.problem]


def _unused(comparison: Comparison) -> list[Accepted]:
    """An entry may be meant for what could not be compared."""
    if _problems(comparison) or any(step.undecided for step in comparison.steps):
        return []
    first, *others = (step.outcome.unused for step in comparison.steps)
    return [entry for entry in first if all(entry in unused for unused in others)]


def as_json(comparison: Comparison) -> dict[str, Any]:
    steps = [
        {"old": step.old, "new": step.new}
        | {kind: gate.findings_json(getattr(step, kind)) for kind in ("failures", "fixed", "shared")}
        | _answers_json([step])
        | gate.as_json(step.outcome)
        for step in comparison.steps
    ]
    return {
        "passed": comparison.passed,
        "exit_code": comparison.exit_code,
        "first_layer": comparison.first_layer,
        **_answers_json(comparison.steps),
        "removable": [entry.model_dump(exclude_none=True) for entry in _unused(comparison)],
        "sides": [{"name": s.label, "error": s.problem, "installed": s.installed} for s in comparison.sides],
        "steps": steps,
    }


def _answers_json(steps: list[Step]) -> dict[str, Any]:
    qualities = [step.quality for step in steps if step.quality]
    quality = min(qualities, key=lambda found: PRECEDENCE.index(found.verdict), default=None)
    outcomes = [step.outcome for step in steps]
    return {
        "quality": quality.as_json() if quality else None,
        "cost": {name: cost_ratio(outcomes, f"cost.{name}") for name in ("flops_ratio", "peak_ratio")},
        "accept": "".join(map(as_toml, outcomes)),
    }


def page(comparison: Comparison, by_step: dict[str, Brief], model: str) -> str:
    if len(comparison.sides) == 2:
        return render(comparison.steps[0].outcome, briefs(comparison, by_step)[0], model, comparison.sides[1].run)
    titles = distinct({side.label: _title(side) for side in comparison.sides})
    runs = {titles[side.label]: side.run for side in comparison.sides if side.run}
    qualities = {titles[step.new]: step.quality for step in comparison.steps if step.quality}
    titled = {titles[label]: found for label, found in by_step.items()}
    return render_history(History.of(runs, qualities), model, titled, _problems(comparison))


def _title(measured: Measured) -> str:
    side = measured.side
    return commit_title(side.repository, side.commit) if isinstance(side, Revision) else measured.label


def commit_title(repository: Repository, commit: Commit) -> str:
    """Its tag, or else its subject."""
    return git(repository.top, "tag", "--points-at", commit.hash).partition("\n")[0] or commit.subject or commit.short


def distinct(titles: dict[Key, str]) -> dict[Key, str]:
    """Titles that several keys share are numbered."""
    order = list(titles.values())
    return {
        key: f"{title} ({order[: index + 1].count(title)})" if order.count(title) > 1 else title
        for index, (key, title) in enumerate(titles.items())
    }


def _listed(depth: int, heading: str, findings: Sequence[Finding]) -> Outline:
    causes = by_cause(findings)
    for finding in causes[:SHOWN]:
        likewise = f" (and {count(len(finding.others), 'more check')})" if finding.others else ""
        yield depth, f"{heading}: {finding.check.message}{likewise}"
    if causes[SHOWN:]:
        yield depth, f"and {len(causes) - SHOWN} more, which --json lists"


def _indented(outline: Outline) -> list[str]:
    return [line for depth, text in outline for line in (["", text] if depth == 0 else ["  " * depth + text])]


def bisection_lines(found: Bisection, script: Path | None) -> list[str]:
    """`script` reproduces the first of the failures."""
    return _indented(_bisection_outline(found, script))


def _bisection_outline(found: Bisection, script: Path | None) -> Outline:
    if found.doubt:
        yield 0, f"No commit can be blamed: {found.doubt}"
        return
    if found.commit:
        yield 0, f"The first bad commit is {found.commit.hash}"
        yield 1, found.commit.subject
    else:
        reasons = {trial.commit: f" (skipped: {trial.reason})" for trial in found.trials if trial.reason}
        yield 0, f"The first bad commit is one of these {len(found.suspects)}; only the newest could be run"
        yield from ((1, f"{commit}{reasons.get(commit, '')}") for commit in found.suspects)
    yield 0, f"At {found.oldest_bad.commit.short}, against {found.good.short}:"
    broken = found.oldest_bad.broken
    for setting in dict.fromkeys(finding.setting for finding in broken):
        yield 1, setting
        yield from _listed(2, "fails", [finding for finding in broken if finding.setting == setting])
    if found.oldest_bad.first_layer:
        yield 1, f"first layer: {found.oldest_bad.first_layer}"
    yield 0, f"Next: git show {found.oldest_bad.commit.short}"
    if script:
        yield 1, f"and, to reproduce it there: {shlex.join(['python', str(script)])}"
    if found.later:
        keys = list(dict.fromkeys(finding.check.key for finding in by_cause(found.later)))
        yield 0, f"Other commits broke {count(len(keys), 'more thing')}; follow one with --only:"
        yield from ((1, key) for key in keys[:SHOWN])


def bisection_json(found: Bisection) -> dict[str, Any]:
    return {
        "commit": found.commit and found.commit.hash,
        "subject": found.commit and found.commit.subject,
        "suspects": [commit.hash for commit in found.suspects],
        "doubt": found.doubt,
        "first_layer": found.oldest_bad.first_layer,
        "broken": gate.findings_json(found.oldest_bad.broken),
        "later": gate.findings_json(found.later),
        "tried": [{"commit": t.commit.hash, "mark": t.mark, "reason": t.reason or None} for t in found.trials],
    }
