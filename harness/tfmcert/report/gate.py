"""The gate's outcome as a table, JSON, JUnit XML and Markdown."""

from dataclasses import asdict
from typing import Any
from xml.etree import ElementTree

from tfmcert.gate.outcome import GateOutcome
from tfmcert.report.summary import Summary
from tfmcert.report.text import count, literal, one_line, table_lines

HEADER = ["model", "table", "weights", "verdict", "X_sep share", "NMSE", "gate"]


def rows(outcome: GateOutcome) -> list[list[str]]:
    table = []
    for setting in outcome.settings:
        summary = Summary(setting.records)
        verdict = (summary.verdict if summary.results else None) or "-"
        figures = summary.shown("x_sep_share"), summary.shown("nmse")
        table.append(
            [
                setting.model,
                setting.dataset,
                summary.weights,
                verdict,
                *figures,
                _status(not setting.failures),
            ]
        )
    return table


def _status(passed: bool) -> str:
    return "passed" if passed else "FAILED"


def conclusion(outcome: GateOutcome) -> str:
    settings = count(len(outcome.settings), "setting")
    if not outcome.settings:
        return "FAILED: the run is empty."
    if not outcome.passed:
        return f"FAILED: {sum(bool(setting.failures) for setting in outcome.settings)} of {settings}."
    if all(len(setting.checks) == 1 and not setting.baseline for setting in outcome.settings):
        return f"Passed: {settings} decided. With no thresholds and no baseline, nothing else was checked."
    if all(len(setting.checks) == 1 for setting in outcome.settings):
        return f"Passed: {settings} measured. Nothing that they hold is compared with a baseline."
    return f"Passed: {settings}."


def explanation(outcome: GateOutcome) -> list[str]:
    """Lines on each setting that failed, and on the changes that the others passed across."""
    lines = [line for setting in outcome.settings if setting.failures for line in ("", *setting.explain())]
    survived: dict[str, list[str]] = {}
    for setting in outcome.settings:
        if not setting.failures and setting.differences.changes:
            survived.setdefault("; ".join(setting.differences.changes), []).append(setting.name)
    for changes, names in survived.items():
        others = f" and {count(len(names) - 1, 'other setting')}" if names[1:] else ""
        lines += ["", f"{names[0]}{others} passed across: {changes}"]
    return lines


def _text(lines: list[str]) -> str:
    return "\n".join(map(one_line, lines))


def as_json(outcome: GateOutcome) -> dict[str, Any]:
    settings = [
        {
            "model": setting.model,
            "dataset": setting.dataset,
            "weights": setting.weights,
            "passed": not setting.failures,
            "verdict": Summary(setting.records).verdict,
            "figures": Summary(setting.records).figures,
            "checks": [asdict(check) for check in setting.checks],
            "differences": setting.differences.changes,
            "first_layer": setting.location and setting.location.place,
            "drift_by_depth": setting.location and setting.location.depths,
            "moved_tensors": setting.location and setting.location.tensors,
            "unknown": setting.differences.unknown,
        }
        for setting in outcome.settings
    ]
    return {"passed": outcome.passed, "first_layer": outcome.first_layer, "settings": settings}


def junit(outcome: GateOutcome) -> str:
    """One case per setting."""
    cases = [
        (s.model, s.dataset, s.failures[0].message if s.failures else None, _text(s.explain()))
        for s in outcome.settings
    ] or [("tfmcert", "run", conclusion(outcome), "")]
    totals = {
        "tests": str(len(cases)),
        "failures": str(sum(case[2] is not None for case in cases)),
        "errors": "0",
    }
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", totals, name="tfmcert gate")
    for model, dataset, message, explanation in cases:
        case = ElementTree.SubElement(suite, "testcase", classname=one_line(model), name=one_line(dataset))
        if message is not None:
            ElementTree.SubElement(case, "failure", message=one_line(message)).text = explanation
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"


def markdown(outcome: GateOutcome) -> str:
    lines = [f"### tfmcert gate. {conclusion(outcome)}", "", *table_lines(HEADER, rows(outcome))]
    for setting in outcome.settings:
        if setting.failures:
            lines += ["", f"**{literal(setting.name)}**", ""]
            lines += [f"- {literal(check.message)}" for check in setting.failures]
            where = [setting.location.sentence] if setting.location else []
            lines += [f"- {literal(line)}" for line in (*where, *setting.suspects)]
    return "\n".join(lines) + "\n\n"
