"""The contracts, as a measurement that a grid can ask for."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from tfmcert.contracts.baseline import is_evidence, reading
from tfmcert.contracts.known import matches, read_known
from tfmcert.data.sources import load_raw_table
from tfmcert.errors import InputError
from tfmcert.measure.case import Case
from tfmcert.measure.checks import Check, undecided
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
    "contract_search", Annotated[int, Field(ge=0, le=100_000)], 0, "Further cases for Hypothesis to draw."
)
TIMEOUT: Option[float | None] = Option(
    "contract_timeout", Annotated[float, Field(gt=0, lt=10**6)] | None, None, "The seconds that one contract may take."
)
SAVES: Option[bool] = Option("contract_saves", bool, False, "Save a fitted estimator in the cache, for a later side.")
EARLIER: Option[dict[str, Any]] = Option(
    "contracts_of_earlier_side", dict[str, Any], {}, "Set by compare and bisect: its cases, and what it has saved."
)
COUNTED = {"holds": "that hold", "broken": "broken", "known": "known to fail", "refused": "refused"}
KEPT = ("name", "status", "gap", "tolerance", "detail", "crashed", "statement", "finding")


def _check(case: Case) -> Values:
    from tfmcert.models.profiles.checking import SAMPLE, specimen_for, specimen_of, suite_for

    setting, subject, earlier = case.setting, case.subject, case.setting[EARLIER]
    if subject.model:
        specimen = specimen_of(subject.model)
    elif isinstance(subject, Bare):
        specimen = specimen_for(subject.given, setting.task)
    else:
        raise InputError(f"{setting.model} has no estimator to check against the contracts")
    known = [*read_known(setting[KNOWN]), *read_known(setting[KNOWN_FILE] or ())]
    is_own = Path(setting.data).is_absolute() and Path(setting.data).is_file()
    table = load_raw_table(setting.data, setting.target, specimen.task).sample(SAMPLE) if is_own else None
    how = dict(timeout=setting[TIMEOUT], keeps_outputs=case.for_gate)
    with closing(suite_for(specimen, known, table, earlier.get("saved"), **how)) as suite:
        if "only" in earlier:
            report = suite.report(suite.again(earlier["only"]), progress=case.progress)
        else:
            cases = suite.selected(setting[ONLY])
            report = suite.report(
                *cases, earlier_rows=earlier.get("rows"), search=setting[SEARCH], progress=case.progress
            )
        # Random weights lie in a file that is gone by the time of the next side.
        is_lasting = not (subject.model and subject.model.checkpoint.is_temporary)
        is_asked = setting[SAVES] and matches("upgrade/pickled", setting[ONLY] or ["*"])
        saved = suite.bench.saved() if is_asked and is_lasting else {}
    statuses: list[str] = [outcome.status for outcome in report.contracts]
    return {
        **{f"contracts_{status}": statuses.count(status) for status in COUNTED},
        "contracts": {outcome.name: reading(outcome) for outcome in report.contracts},
        "contract_outcomes": [
            {key: getattr(each, key) for key in KEPT}
            | {"script": each.script * (each.finding == each.name), "case": sorted(each.case)}
            for each in report.contracts
        ],
        "contract_options": {name: repr(value) for name, value in report.options.items()},
        "contract_pairs": list(report.pairs),
        "contract_notes": list(table.notes if table else ()),
        "arguments_not_varied": dict(report.not_varied),
        "saved_models": {"own": saved, "earlier": earlier.get("saved", {})},
        "stale_failures": list(report.stale),
    }


def _cases(result: Result) -> dict[str, list[str]]:
    return {each["name"]: each["case"] for each in result.details.get("contract_outcomes", []) if "case" in each}


def same_cases(setting: Setting, earlier: Result) -> Setting:
    """The setting, made to run the rows of an earlier side first, and to load what that has saved."""
    rows = {name: case for name, case in _cases(earlier).items() if name.startswith("pairs/")}
    saved = earlier.details.get("saved_models", {}).get("own", {})
    return setting.model_copy(update={EARLIER.name: {"rows": rows, "saved": saved} | setting[EARLIER]})


def only_these(setting: Setting, names: Sequence[str], earlier: Result) -> Setting:
    """The setting, cut down to some contracts of an earlier side, and the one that shows whether it runs at all."""
    cases, saved = _cases(earlier), earlier.details.get("saved_models", {}).get("earlier", {})
    only = {name: cases.get(name) for name in ("tables/plain", *names)}
    return setting.model_copy(update={EARLIER.name: {"only": only, "saved": saved}, SAVES.name: False})


def _judge(result: Result, setting: Choices) -> Iterator[Check]:
    """Each contract's own check is made by the gate."""
    if not any(is_evidence(name, each["status"]) for name, each in result.readings.get("contracts", {}).items()):
        yield undecided("complete", "no contract held: all were refused or skipped")


def _panels(results: list[Result]) -> Iterator[Sheet]:
    outcomes = results[0].details.get("contract_outcomes", [])
    failing = [each for each in outcomes if each["status"] in ("broken", "known", "undecided")]
    findings = (each for each in failing if each.get("finding") in (None, "", each["name"]))
    rows = [[each["name"], each["status"], each["detail"]] for each in findings]
    if rows:
        yield Sheet("Contracts that fail", ["contract", "status", "why"], sorted(rows, key=lambda row: row[1]), names=3)


CONTRACTS = Measurement(
    name="contracts",
    meaning="Whether the public estimator keeps its contracts, on raw tables of their own.",
    tasks=TASKS,
    figures=tuple(Figure(f"contracts_{status}", f"contracts {words}") for status, words in COUNTED.items()),
    options=(ONLY, KNOWN, KNOWN_FILE, SEARCH, TIMEOUT, SAVES, EARLIER),
    readings=("contracts",),
    run=_check,
    judge=_judge,
    panels=_panels,
    conflict=lambda setting: (
        "the contracts have tables of their own; set contexts = 1" if setting.contexts > 1 else None
    ),
)
