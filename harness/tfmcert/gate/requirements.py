"""What one side must meet on its own: whole records, its grid's thresholds, and its measurements' own checks."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from math import isfinite

from tfmcert.measure.catalogue import averaged, catalogue
from tfmcert.measure.checks import Check, bound, undecided
from tfmcert.measure.declarations import Measurement
from tfmcert.measure.options import Thresholds
from tfmcert.measure.record import Record, Result
from tfmcert.measure.setting import Setting

STRENGTH = {"joint": 2, "nonlinear": 1}
"""How many classes of map a verdict excludes."""
UNFINISHED, CRASHED, NO_VERDICT, MALFORMED = "unfinished", "crashed", "no verdict", "malformed"


def strength(result: Result) -> int:
    return STRENGTH.get(result.verdict or "", 0)


def results_of(records: Iterable[Record | None]) -> list[Result]:
    return [record.result for record in records if record and record.result]


def check_thresholds(thresholds: Thresholds, results: list[Result]) -> Iterator[Check]:
    if thresholds.verdict:
        short = [result for result in results if strength(result) < STRENGTH[thresholds.verdict]]
        found = f"{' or '.join(dict.fromkeys(str(r.verdict) for r in results))} in every context"
        if short:
            found = f"{short[0].verdict} in {len(short)} of {len(results)} contexts ({short[0].reason})"
        message = f"the verdict is {found}; it must be {thresholds.verdict}"
        shortfall = sum(STRENGTH[thresholds.verdict] - strength(result) for result in short)
        yield Check("thresholds.verdict", "verdict", not short, message, shortfall, 0)
    means = averaged(results)
    for key, bounds, limit in thresholds.limits():
        label, source = catalogue().figure(bounds.figure).label, catalogue().source(bounds.figure)
        check = bound(f"thresholds.{key}", label, means.get(bounds.figure), bounds.direction, limit)
        yield replace(check, measurement=source.name if source else None)


def check_measurements(setting: Setting, results: list[Result]) -> Iterator[Check]:
    known = catalogue().measurements
    for name in sorted(setting.wanted | {measurement.name for measurement in setting.planned}):
        if name not in known:
            yield undecided("complete", f"the measurement {name} is not installed here, so its checks cannot be made")
        elif judge := known[name].judge:
            yield from worst(known[name], (check for result in results for check in judge(result, setting)))


def worst(measurement: Measurement, checks: Iterable[Check]) -> list[Check]:
    """One check for each key: that of the context which fails it by most, if any does."""
    by_key = defaultdict(list)
    for check in checks:
        by_key[check.key].append(replace(check, measurement=measurement.name))
    return [max(same, key=lambda c: (not c.passed, not c.undecided, excess(c) or 0.0)) for same in by_key.values()]


def excess(check: Check) -> float | None:
    """How far a failure lies beyond its limit."""
    return None if check.passed or check.value is None or check.limit is None else abs(check.value - check.limit)


def check_records(records: Sequence[Record | None]) -> list[Check]:
    """A check for each fault. Only a result that is plainly wrong fails; the others leave nothing to judge."""
    contexts = defaultdict(list)
    for index, record in enumerate(records):
        if fault := _fault(record):
            contexts[fault].append(str(index))
    return [
        replace(undecided("complete", f"context {', '.join(indices)} {text}"), kind=kind, undecided=kind != MALFORMED)
        for (kind, text), indices in contexts.items()
    ]


def _fault(record: Record | None) -> tuple[str, str] | None:
    if record is None:
        return UNFINISHED, "has not been run to the end"
    if record.result is None or record.inputs is None:
        return CRASHED, f"failed: {record.error}"
    result = record.result
    if result.verdict == "undecided":
        return NO_VERDICT, f"is undecided: {result.reason}"
    for name, value in result.figures.items():
        if value is None or not isfinite(value):
            return MALFORMED, f"has NaN for {name}"
    if record.inputs.options.get("method") == "none":
        return None if result.figures or result.readings or result.details else (MALFORMED, "has no figures")
    if not result.figures or result.fingerprint is None or result.verdict is None:
        return MALFORMED, "has no figures"
    values = [value for table in result.fingerprint.model_dump().values() for row in table for value in row]
    return (MALFORMED, "has NaN in its fingerprint") if any(v is None or not isfinite(v) for v in values) else None
