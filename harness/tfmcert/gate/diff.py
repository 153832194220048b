"""From a setting's old records to its new ones: what is new, worse, moved, missing, shared or fixed.

`gate`, `compare`, `bisect`, the history and the pytest fixture all present this answer, and decide nothing themselves.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import log

from tfmcert.gate import contracts
from tfmcert.gate.differences import same_arithmetic
from tfmcert.gate.drift import check_drift, incomparable
from tfmcert.gate.requirements import (
    NO_VERDICT,
    UNFINISHED,
    check_measurements,
    check_records,
    check_thresholds,
    excess,
    results_of,
    strength,
    worst,
)
from tfmcert.measure.catalogue import averaged, catalogue
from tfmcert.measure.checks import Check, bound, undecided
from tfmcert.measure.record import Record, Result
from tfmcert.measure.setting import Setting

ROUNDING = "rounding"
TIMING_NOISE = 1.3


@dataclass(frozen=True)
class Rules:
    inherits: bool = False
    """Whether a failure that the old side has too passes. It does between releases, and not against a baseline."""
    retrained: bool = False
    """Whether outputs are meant to move."""
    ratios: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """By setting and figure, the highest ratio of new to old. These figures are timed."""

    @property
    def names(self) -> tuple[str, str]:
        """What messages call the two sides."""
        return ("the old side", "the new side") if self.inherits else ("the baseline", "this run")

    @property
    def growth(self) -> float:
        """The factor by which one failure's size may vary: with rounding, or with other weights."""
        return 3.0 if self.retrained else 1.05


def diff(
    setting: Setting, old: Sequence[Record | None] | None, new: Sequence[Record | None], rules: Rules = Rules()
) -> list[Check]:
    """Every check of the new records. Without old ones, those that they must meet on their own."""
    faults = check_records(new)
    if old is None:
        return faults or _alone(setting, results_of(new))
    before, after = [*filter(None, old)], [*filter(None, new)]
    obstacles = [f"in {rules.names[0]}, {fault.message}" for fault in check_records(old)]
    if not obstacles and faults:
        return [_lost(fault, rules) for fault in faults]
    if obstacles := obstacles or list(_obstacles(before, after, *rules.names)):
        return not_compared(diff(setting, None, new), obstacles, rules)

    then, now = results_of(before), results_of(after)
    had = {check.key: check for check in _own(setting, then)} if rules.inherits else {}
    checks = [_since(had.get(check.key), check, rules) for check in _own(setting, now)]
    compared = [*_drift(setting, before, after), *_one_sided(then, now, rules), *_timed(setting, before, after, rules)]
    compared += contracts.compare(setting, before[0], after[0], rules.growth, inherits=rules.inherits)
    return _one_for_each_key(checks + (_retrained(compared, then, now) if rules.retrained else compared))


def not_compared(alone: list[Check], obstacles: list[str], rules: Rules) -> list[Check]:
    """The new side's own checks, with why there is no old side. Its failures may be inherited, for all we know."""
    own = [replace(check, undecided=True) if rules.inherits and not check.passed else check for check in alone]
    return [*own, *(undecided("baseline", obstacle) for obstacle in obstacles)]


def _alone(setting: Setting, results: list[Result]) -> list[Check]:
    return _one_for_each_key([*_own(setting, results), *contracts.alone(results[0])])


def _own(setting: Setting, results: list[Result]) -> list[Check]:
    """Each contract's check is left to `contracts`, which sees both sides."""
    complete = Check("complete", "complete", True, "every context is decided")
    measured = (check for check in check_measurements(setting, results) if not check.key.startswith(contracts.KEY))
    return [complete, *check_thresholds(setting.thresholds, results), *measured]


def _one_for_each_key(checks: list[Check]) -> list[Check]:
    kept: dict[str, Check] = {}
    for check in checks:
        rival = kept.get(check.key)
        if rival is None or rival.passed or (rival.undecided and not (check.passed or check.undecided)):
            kept[check.key] = check
    return list(kept.values())


def _lost(fault: Check, rules: Rules) -> Check:
    """The old side gave a result. That the new one gives none is a regression, if it was run at all."""
    if fault.kind == UNFINISHED or (fault.kind == NO_VERDICT and rules.retrained):
        return fault
    return replace(fault, undecided=False, change="new")


def _obstacles(old: list[Record], new: list[Record], old_name: str, new_name: str) -> Iterator[str]:
    if len(old) != len(new):
        yield f"{old_name} has {len(old)} contexts and {new_name} has {len(new)}"
        return
    for first, second in zip(old, new, strict=True):
        if first.inputs and second.inputs and (cause := incomparable(first.inputs, second.inputs)):
            yield f"context {second.context} cannot be compared with {old_name}'s: {cause}"
            return
    if crash := contracts.crash(results_of(old)[0]):
        yield f"in {old_name}, {crash.message}"


def _since(before: Check | None, check: Check, rules: Rules) -> Check:
    """One of the new side's own checks, beside the same check of the old side."""
    had_failed = before is not None and not (before.passed or before.undecided)
    if check.undecided or (check.passed and not had_failed):
        return check
    if before is None or not had_failed:
        return replace(check, change="new")
    if check.passed:
        return replace(check, change="fixed", message=f"{check.message}; before, {before.message}")
    then, now = excess(before), excess(check)
    if before.kind != check.kind or (then is None) != (now is None) or (now or 0.0) > (then or 0.0) * rules.growth:
        return replace(check, change="worse", message=f"{check.message}; before, {before.message}")
    return replace(check, passed=True, change="shared")


def _drift(setting: Setting, old: list[Record], new: list[Record]) -> list[Check]:
    """The checks that outputs have not moved: the verdict's method's, and those of other measurements."""
    before, after = results_of(old), results_of(new)
    classes = any(record.inputs and record.inputs.options.get("task") == "classification" for record in new)
    checks = [replace(check, change="moved") for check in check_drift(setting.drift, before, after, classes=classes)]
    if old[0].format == 1 and before[0].engine == "black-box":
        checks = _by_todays_floor(checks)
    for measurement in catalogue().measurements.values():
        if measurement.compare and all(r.readings.keys() & set(measurement.readings) for r in (*before, *after)):
            pairs = zip(before, after, strict=True)
            checks += worst(measurement, (c for pair in pairs for c in measurement.compare(*pair, setting)))
    checks = [replace(c, change=None if c.passed or c.undecided else c.change or "worse") for c in checks]
    return checks if same_arithmetic(old, new) else _unless_rounding(checks, before, after)


def _by_todays_floor(checks: list[Check]) -> list[Check]:
    """Format 1's black box had another floor, so a borderline verdict can move though the model has not."""
    verdict, *others = checks
    if verdict.passed or "drift.curvature" not in (c.key for c in others) or not all(c.passed for c in others):
        return checks
    return [replace(verdict, passed=True, message=f"{verdict.message}, by a newer floor; no response moved"), *others]


def _unless_rounding(checks: list[Check], before: list[Result], after: list[Result]) -> list[Check]:
    """Where other arithmetic could have moved the outputs so far, nothing is known of the model."""
    # The baseline's own reach decides where it has one, so that a noisy candidate cannot excuse itself.
    reaches = [a.readings.get(ROUNDING) or b.readings.get(ROUNDING, {}) for a, b in zip(before, after, strict=True)]
    moved = [check for check in checks if check.change == "moved" and check.key != "drift.verdict"]
    reach = {check.key: max(each.get(check.key) or 0.0 for each in reaches) for check in moved}
    if not moved or any(check.value is None or check.value > reach[check.key] for check in moved):
        return checks

    def doubted(check: Check) -> Check:
        how_far = f" by {reach[check.key]:.2g}" if check.key in reach else ""
        message = f"{check.message}, but rounding alone can move it{how_far}"
        return replace(check, message=message, undecided=True, cause=ROUNDING)

    return [doubted(check) if check.change == "moved" else check for check in checks]


def _one_sided(before: list[Result], after: list[Result], rules: Rules) -> Iterator[Check]:
    """A measurement that only one side took has not been compared."""
    for measurement in catalogue().measurements.values():
        then, now = (all(r.readings.keys() & set(measurement.readings) for r in side) for side in (before, after))
        is_compared = measurement.compare or measurement.name == contracts.MEASUREMENT
        if then != now and is_compared and not measurement.automatic:
            has, lacks = rules.names if then else rules.names[::-1]
            yield undecided("baseline", f"{has} has the measurement {measurement.name}, and {lacks} does not")


def _timed(setting: Setting, old: list[Record], new: list[Record], rules: Rules) -> Iterator[Check]:
    for name, limit in rules.ratios.get(setting.name, {}).items():
        figure = catalogue().figure(name)
        before, after = (averaged(results_of(side)).get(name) or 0.0 for side in (old, new))
        ratio = after / before if before and after else None
        moved = f" (from {before:.3g} to {after:.3g} {figure.unit})"
        check = bound(f"cost.{name}", f"the ratio of the {figure.label}", ratio, "at most", limit, moved)
        # Times do not repeat, so only the old side's code tells this rise from the next one.
        code = sorted(mark for r in old if r.inputs for mark in r.inputs.packages.items() if mark[0].endswith("source"))
        evidence = (log(ratio or 1.0) / log(TIMING_NOISE),)
        yield check if check.passed else replace(check, change="worse", kind=repr(code), evidence=evidence)


def _retrained(checks: list[Check], before: list[Result], after: list[Result]) -> list[Check]:
    """Outputs may move, and the verdict may grow stronger."""
    weakened = any(strength(new) < strength(old) for old, new in zip(before, after, strict=True))

    def is_expected(check: Check) -> bool:
        return check.change == "moved" and not (check.key == "drift.verdict" and weakened)

    return [replace(check, passed=True, undecided=False) if is_expected(check) else check for check in checks]
