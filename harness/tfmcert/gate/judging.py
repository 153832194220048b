"""Pass or fail a run: by its thresholds, its measurements' own checks, and its drift from a baseline."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from math import isfinite

from tfmcert.gate.drift import check_drift, incomparable
from tfmcert.gate.outcome import GateOutcome, SettingOutcome
from tfmcert.measure.catalogue import averaged, catalogue
from tfmcert.measure.checks import Check, bound
from tfmcert.measure.declarations import Measurement
from tfmcert.measure.options import Thresholds
from tfmcert.measure.record import Record, Result
from tfmcert.measure.setting import Baselines, Setting, SettingRun

# MERGED
# A setting's results against the thresholds that its grid states.

ACCEPTED = {"joint": ("joint",), "nonlinear": ("joint", "nonlinear")}


def check_thresholds(thresholds: Thresholds, results: list[Result]) -> Iterator[Check]:
    if thresholds.verdict:
        short = [r for r in results if r.verdict not in ACCEPTED[thresholds.verdict]]
        found = f"{' or '.join(dict.fromkeys(str(r.verdict) for r in results))} in every context"
        if short:
            found = f"{short[0].verdict} in {len(short)} of {len(results)} contexts ({short[0].reason})"
        message = f"the verdict is {found}; it must be {thresholds.verdict}"
        yield Check("thresholds.verdict", "verdict", not short, message)
    means = averaged(results)
    for key, bounds, limit in thresholds.limits():
        label, source = catalogue().figure(bounds.figure).label, catalogue().source(bounds.figure)
        check = bound(f"thresholds.{key}", label, means.get(bounds.figure), bounds.side, limit)
        yield replace(check, name=RELEASED_NAMES.get(key, bounds.figure), measurement=source.name if source else None)


RELEASED_NAMES = {
    "min_a_t_share": "A_T share",
    "min_x_sep_share": "X_sep share",
    "min_x_sep_lower": "proven X_sep",
    "min_attention_drop": "attention drop",
    "min_effect": "joint effect",
    "max_nmse": "NMSE",
    "max_nmse_over_ridge": "NMSE over ridge's",
    "validation": "the fraction of contexts that validate",
}
"""A check's `name` in the gate's JSON, on which programs matched before checks had keys."""


def gate(run: list[SettingRun], baselines: Baselines | None = None) -> GateOutcome:
    outcomes = [_gate_setting(part, baselines) for part in run]
    compared = {_counterpart(part.setting) for part in run}
    # A run that names the models to compare with has chosen its part of the baseline.
    chosen = {part.setting.drift.against for part in run}
    for model, dataset in baselines or ():
        if (model, dataset) not in compared and (None in chosen or model in chosen):
            outcomes.append(
                SettingOutcome(model, dataset, [_failed("complete", "it is in the baseline and not in this run")])
            )
    return GateOutcome(outcomes)


def results_of(records: Sequence[Record]) -> list[Result]:
    return [record.result for record in records if record.result]


def _failed(key: str, message: str) -> Check:
    return Check(key, key, False, message)


def _counterpart(setting: Setting) -> tuple[str, str]:
    return setting.drift.against or setting.model, setting.dataset


def _gate_setting(part: SettingRun, baselines: Baselines | None) -> SettingOutcome:
    setting, records = part.setting, [record for record in part.records if record]
    faults = [part.fault] if part.fault else list(_faults(part.records))
    checks = [_failed("complete", fault) for fault in faults]
    if not faults:
        checks.append(Check("complete", "complete", True, "every context is decided"))
        checks += [*check_thresholds(setting.thresholds, results_of(records)), *_judged(setting, results_of(records))]
    if baselines is None:
        return SettingOutcome(setting.model, setting.dataset, checks, records)
    stored = baselines.get(_counterpart(setting), [])
    before = [record for record in stored if record]
    if not stored:
        checks.append(_failed("baseline", _absent(setting, baselines)))
    elif flaws := list(_faults(stored)):
        checks += [_failed("baseline", f"in the baseline, {flaw}") for flaw in flaws]
    elif not faults:
        checks += _against(setting, before, records)
    return SettingOutcome(setting.model, setting.dataset, checks, records, before)


def _absent(setting: Setting, baselines: Baselines) -> str:
    if not setting.drift.against:
        return "the baseline has no such setting; add it with --update-baseline"
    models = ", ".join(dict.fromkeys(model for model, _ in baselines))
    return f"the baseline has no {setting.drift.against} on this table; its models are {models}"


def _judged(setting: Setting, results: list[Result]) -> Iterator[Check]:
    known = catalogue().measurements
    for name in sorted(setting.wanted | {measurement.name for measurement in setting.planned}):
        if name not in known:
            yield _failed("complete", f"the measurement {name} is not installed here, so its checks cannot be made")
        elif judge := known[name].judge:
            yield from _worst(known[name], (check for result in results for check in judge(result, setting)))


def _against(setting: Setting, baseline: list[Record], current: list[Record]) -> Iterator[Check]:
    if len(baseline) != len(current):
        yield _failed("baseline", f"the baseline has {len(baseline)} contexts and this run has {len(current)}")
        return
    for old, new in zip(baseline, current, strict=True):
        if old.inputs and new.inputs and (cause := incomparable(old.inputs, new.inputs)):
            yield _failed("baseline", f"context {new.context} cannot be compared with the baseline's: {cause}")
            return
    before, after = results_of(baseline), results_of(current)
    classes = any(record.inputs and record.inputs.options.get("task") == "classification" for record in current)
    checks = list(check_drift(setting.drift, before, after, classes=classes))
    yield from _by_todays_rules(checks) if baseline[0].format == 1 and before[0].engine == "black-box" else checks
    for measurement in catalogue().measurements.values():
        then, now = (all(r.readings.keys() & set(measurement.readings) for r in side) for side in (before, after))
        if then and now and (compare := measurement.compare):
            pairs = zip(before, after, strict=True)
            yield from _worst(measurement, (check for old, new in pairs for check in compare(old, new, setting)))
        elif then != now and measurement.compare and not measurement.automatic:
            has, lacks = ("the baseline", "this run") if then else ("this run", "the baseline")
            yield _failed("baseline", f"{has} has the measurement {measurement.name}, and {lacks} does not")


def _by_todays_rules(checks: list[Check]) -> list[Check]:
    """Format 1's black box had another floor, so a borderline verdict can move though the model has not."""
    verdict, *others = checks
    if verdict.passed or "drift.curvature" not in (c.key for c in others) or not all(c.passed for c in others):
        return checks
    return [replace(verdict, passed=True, message=f"{verdict.message}, by a newer floor; no response moved"), *others]


def _worst(measurement: Measurement, checks: Iterable[Check]) -> list[Check]:
    """One check for each key: that of the first context that fails it, if any does."""
    by_key: dict[str, Check] = {}
    for check in checks:
        if check.key not in by_key or (by_key[check.key].passed and not check.passed):
            by_key[check.key] = replace(check, measurement=measurement.name)
    return list(by_key.values())


def _faults(records: Sequence[Record | None]) -> Iterator[str]:
    """Contexts with the same fault share a line."""
    contexts = defaultdict(list)
    for index, record in enumerate(records):
        if fault := _fault(record):
            contexts[fault].append(str(index))
    for fault, indices in contexts.items():
        yield f"context {', '.join(indices)} {fault}"


def _fault(record: Record | None) -> str | None:
    if record is None:
        return "has not been run to the end"
    if record.result is None or record.inputs is None:
        return f"failed: {record.error}"
    result = record.result
    if result.verdict == "undecided":
        return f"is undecided: {result.reason}"
    for name, value in result.figures.items():
        if value is None or not isfinite(value):
            return f"has NaN for {name}"
    if record.inputs.options.get("method") == "none":
        return None if result.figures or result.readings or result.details else "has no figures"
    if not result.figures or result.fingerprint is None or result.verdict is None:
        return "has no figures"
    rows = [row for table in result.fingerprint.model_dump().values() for row in table]
    return "has NaN in its fingerprint" if any(v is None or not isfinite(v) for row in rows for v in row) else None
