"""The gate's outcome for programs: as JSON and as JUnit XML."""

from collections.abc import Iterable
from typing import Any
from xml.etree import ElementTree

from tfmcert.gate.outcome import Finding, GateOutcome, SettingOutcome
from tfmcert.measure.checks import Check, undecided
from tfmcert.report.summary import Summary
from tfmcert.report.text import one_line


def check_json(check: Check) -> dict[str, Any]:
    return {name: value for name, value in vars(check).items() if name not in ("evidence", "slack")}


def findings_json(findings: Iterable[Finding]) -> list[dict[str, Any]]:
    return [{"setting": finding.setting, **check_json(finding.check)} for finding in findings]


def as_json(outcome: GateOutcome) -> dict[str, Any]:
    settings = [
        {
            "model": setting.model,
            "dataset": setting.dataset,
            "weights": setting.weights,
            "passed": not setting.failures,
            "verdict": Summary(setting.records).verdict,
            "figures": Summary(setting.records).figures,
            "checks": [check_json(check) for check in setting.checks],
            "differences": setting.differences.changes,
            "first_layer": setting.location and setting.location.place,
            "drift_by_depth": setting.location and setting.location.depths,
            "moved_tensors": setting.location and setting.location.tensors,
            "unknown": setting.differences.unknown,
        }
        for setting in outcome.settings
    ]
    findings = [
        {"setting": finding.setting, "key": finding.check.key, "others": [other.place for other in finding.others]}
        for finding in outcome.findings
    ]
    verdict = {"passed": outcome.passed, "exit_code": outcome.exit_code, "first_layer": outcome.first_layer}
    return verdict | {"findings": findings, "settings": settings}


def junit(outcome: GateOutcome) -> str:
    """One case per setting. What failed is a failure, and what could not be judged an error."""
    empty = SettingOutcome("tfmcert", "run", [undecided("complete", "the run is empty")])
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="tfmcert gate")
    for setting in outcome.settings or [empty]:
        case = ElementTree.SubElement(
            suite, "testcase", classname=one_line(setting.model), name=one_line(setting.dataset)
        )
        if check := min(setting.failures, key=lambda check: check.undecided, default=None):
            fault = ElementTree.SubElement(case, "error" if check.undecided else "failure")
            fault.set("message", one_line(check.message))
            fault.text = "\n".join(map(one_line, setting.explain()))
    for total, path in ("tests", "testcase"), ("failures", "*/failure"), ("errors", "*/error"):
        for element in root, suite:
            element.set(total, str(len(suite.findall(path))))
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"
