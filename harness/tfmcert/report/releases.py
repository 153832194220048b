"""A comparison of releases, and a bisection, as text, JSON and Markdown."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from tfmcert.compare.bisection import Bisection
from tfmcert.compare.comparison import Comparison
from tfmcert.compare.steps import Step
from tfmcert.gate.outcome import Finding, SettingOutcome
from tfmcert.report import gate
from tfmcert.report.text import count, literal, table_lines

HEADER = ["from", "to", "result", "failing", "fixed", "failing on both"]
LISTED = 30
"""So many findings of one kind are printed for a setting. The JSON has them all."""
Outline = Iterator[tuple[int, str]]
"""Lines, each with its depth."""


def rows(comparison: Comparison) -> list[list[str]]:
    return [
        [step.old, step.new, _result(step), *(str(len(found)) for found in (step.regressions, step.fixed, step.shared))]
        for step in comparison.steps
    ]


def _result(step: Step) -> str:
    return "passed" if step.outcome.passed else "FAILED" if step.regressions else "undecided"


def conclusion(comparison: Comparison) -> str:
    if failed := comparison.failed:
        checks, steps = sum(len(step.regressions) for step in failed), comparison.steps
        where = f"in {len(failed)} of {len(steps)} steps" if steps[1:] else f"from {steps[0].old} to {steps[0].new}"
        return f"FAILED: {count(checks, 'check')} {where}."
    if not comparison.passed:
        return "NOT PASSED: the sides could not all be compared."
    shared = len(comparison.steps[-1].shared)
    caveat = f" The last two sides share {count(shared, 'failure')}." if shared else ""
    return f"Passed: no check newly fails, and no output moved beyond its tolerance.{caveat}"


def _outline(comparison: Comparison) -> Outline:
    yield from ((0, f"{side.label} {side.problem}") for side in comparison.sides if side.problem)
    for step in comparison.steps:
        yield 0, f"{step.old} -> {step.new}: {_result(step)}"
        for setting in step.outcome.settings:
            if lines := list(_about_setting(step, setting, is_last=step is comparison.steps[-1])):
                yield 1, f"{setting.name} ({setting.weights})"
                yield from lines
        changes = dict.fromkeys(change for setting in step.outcome.settings for change in setting.differences.changes)
        yield from ((1, f"differs in {change}") for change in changes)


def _about_setting(step: Step, setting: SettingOutcome, is_last: bool) -> Outline:
    for heading, found in ("fails", step.failures), ("fixed; it was", step.fixed):
        yield from _listed(2, heading, [finding for finding in found if finding.setting == setting.name])
    if setting.location:
        yield from ((2, line) for line in setting.location.explain())
    if is_last and (shared := [finding.check.name for finding in step.shared if finding.setting == setting.name]):
        more = f", and {len(shared) - LISTED} more" if shared[LISTED:] else ""
        yield 2, f"fails on both sides: {', '.join(shared[:LISTED])}{more}"


def _listed(depth: int, heading: str, findings: Sequence[Finding]) -> Outline:
    yield from ((depth, f"{heading}: {finding.check.message}") for finding in findings[:LISTED])
    if findings[LISTED:]:
        yield depth, f"and {len(findings) - LISTED} more, which --json lists"


def _indented(outline: Outline) -> list[str]:
    return [line for depth, text in outline for line in (["", text] if depth == 0 else ["  " * depth + text])]


def explanation(comparison: Comparison) -> list[str]:
    return _indented(_outline(comparison))


def markdown(comparison: Comparison) -> str:
    lines = [f"### tfmcert compare. {literal(conclusion(comparison))}", ""]
    lines += [*table_lines(HEADER, rows(comparison)), ""] if comparison.steps else []
    lines += [f"{'  ' * depth}- {literal(text)}" for depth, text in _outline(comparison)]
    return "\n".join(lines) + "\n\n"


def as_json(comparison: Comparison) -> dict[str, Any]:
    sides = [{"name": side.label, "error": side.problem, "installed": side.installed} for side in comparison.sides]
    steps = [
        {"old": step.old, "new": step.new}
        | {kind: _findings(getattr(step, kind)) for kind in ("failures", "fixed", "shared")}
        | gate.as_json(step.outcome)
        for step in comparison.steps
    ]
    return {"passed": comparison.passed, "first_layer": comparison.first_layer, "sides": sides, "steps": steps}


def _findings(findings: Sequence[Finding]) -> list[dict[str, Any]]:
    return [{"setting": finding.setting, **asdict(finding.check)} for finding in findings]


def bisection_lines(found: Bisection) -> list[str]:
    return _indented(_bisection_outline(found))


def _bisection_outline(found: Bisection) -> Outline:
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
    if found.later:
        keys = list(dict.fromkeys(finding.check.key for finding in found.later))
        yield 0, f"Other commits broke {count(len(keys), 'more check')}; follow one with --only:"
        yield from ((1, key) for key in keys[:LISTED])


def bisection_json(found: Bisection) -> dict[str, Any]:
    return {
        "commit": found.commit and found.commit.hash,
        "subject": found.commit and found.commit.subject,
        "suspects": [commit.hash for commit in found.suspects],
        "first_layer": found.oldest_bad.first_layer,
        "broken": _findings(found.oldest_bad.broken),
        "later": _findings(found.later),
        "tried": [{"commit": t.commit.hash, "mark": t.mark, "reason": t.reason or None} for t in found.trials],
    }
