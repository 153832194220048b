"""The contracts, judged on their own and against a baseline."""

import glob
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from tfmcert.contracts.baseline import reading
from tfmcert.contracts.known import read_known
from tfmcert.errors import InputError
from tfmcert.measure.case import Case
from tfmcert.measure.checks import Check
from tfmcert.measure.declarations import TASKS, Figure, Measurement, Option, Sheet, Values
from tfmcert.measure.options import Choices, as_list
from tfmcert.measure.record import Result
from tfmcert.measure.setting import Setting
from tfmcert.measure.subjects import Bare

ONLY: Option[list[str]] = Option(
    "only_contracts", Annotated[list[str], BeforeValidator(as_list)], [], "Names or patterns; by default all."
)
KNOWN: Option[dict[str, str]] = Option(
    "known_failures", dict[str, str], {}, "Reasons why contracts are expected to fail, by name or pattern."
)
KNOWN_FILE: Option[str | None] = Option("known_failures_file", str | None, None, "A file of such entries.", "file")
SEARCH: Option[int] = Option(
    "contract_search", Annotated[int, Field(ge=0, le=100_000)], 0, "Further tables for Hypothesis to draw."
)
COUNTED = {"holds": "that hold", "broken": "broken", "known": "known to fail", "refused": "refused"}
FEW = 5


def _check(case: Case) -> Values:
    from tfmcert.contracts.search import searched
    from tfmcert.models.profiles.checking import suite_for, suite_of

    setting, subject = case.setting, case.subject
    file = setting[KNOWN_FILE]
    known = [*read_known(setting[KNOWN]), *read_known(file or ())]
    if subject.model:
        suite = suite_of(subject.model, known, case.for_gate)
    elif isinstance(subject, Bare):
        given = subject.untouched() if subject.options else subject.source
        suite = suite_for(given, setting.task, known, keeps_outputs=case.for_gate)
    else:
        raise InputError(f"{setting.model} has no estimator to check against the contracts")
    report = searched(suite, suite.report(suite.selected(setting[ONLY]), case.progress), setting[SEARCH])
    statuses: list[str] = [outcome.status for outcome in report.contracts]
    kept = ("name", "status", "gap", "tolerance", "detail", "crashed", "script")
    return {
        **{f"contracts_{status}": statuses.count(status) for status in COUNTED},
        "contracts": {outcome.name: reading(outcome) for outcome in report.contracts},
        "contract_outcomes": [{key: asdict(outcome)[key] for key in kept} for outcome in report.contracts],
        "contract_options": {name: repr(value) for name, value in report.options.items()},
        "stale_failures": list(report.stale),
    }


def same_cases(setting: Setting, earlier: Result) -> Setting:
    """The setting, made to run the cases of an earlier side."""
    return setting


def only_these(setting: Setting, names: Sequence[str], earlier: Result) -> Setting:
    """The setting, cut down to some contracts of an earlier side, and the one that shows whether it runs at all."""
    return setting.model_copy(update={ONLY.name: sorted({"tables/plain", *map(glob.escape, names)})})


def with_scripts(outcomes: list[dict[str, Any]]) -> list[str]:
    """The broken contracts whose scripts are printed: all of a few, and of many the first of each family."""
    broken = [outcome["name"] for outcome in outcomes if outcome["status"] == "broken"]
    firsts = {name.partition("/")[0]: name for name in reversed(broken)}
    return [name for name in broken if len(broken) <= FEW or name in firsts.values()]


def _judge(result: Result, setting: Choices) -> Iterator[Check]:
    outcomes = result.details.get("contract_outcomes", [])
    if not outcomes:
        yield Check("complete", "complete", False, "the record holds no outcomes of the contracts")
    scripted = with_scripts(outcomes)
    for outcome in outcomes:
        name, status = outcome["name"], outcome["status"]
        message = f"{name} {'holds' if status == 'holds' else 'is ' + status}: {outcome['detail']}".removesuffix(": ")
        notes = tuple(outcome["script"].splitlines()) if name in scripted else ()
        yield Check(f"contracts.{name}", name, status != "broken", message, outcome["gap"], outcome["tolerance"], notes)


def _panels(results: list[Result]) -> Iterator[Sheet]:
    outcomes = results[0].details.get("contract_outcomes", [])
    rows = [
        [each["name"], each["status"], each["detail"]] for each in outcomes if each["status"] in ("broken", "known")
    ]
    if rows:
        yield Sheet("Contracts that fail", ["contract", "status", "why"], sorted(rows, key=lambda row: row[1]), names=3)


CONTRACTS = Measurement(
    name="contracts",
    meaning="Whether the public estimator keeps its contracts, on raw tables of their own.",
    tasks=TASKS,
    figures=tuple(Figure(f"contracts_{status}", f"contracts {words}") for status, words in COUNTED.items()),
    options=(ONLY, KNOWN, KNOWN_FILE, SEARCH),
    readings=("contracts",),
    run=_check,
    judge=_judge,
    panels=_panels,
    conflict=lambda setting: (
        "the contracts have tables of their own; set contexts = 1" if setting.contexts > 1 else None
    ),
)
