"""What changed from one side to the next. A failure of the gate counts unless the older side has it too."""

from dataclasses import dataclass, replace
from typing import Any

from tfmcert.compare.measuring import Measured
from tfmcert.contracts.families.tables import PLAIN
from tfmcert.gate.judging import gate, results_of
from tfmcert.gate.outcome import GateOutcome, SettingOutcome
from tfmcert.measure.checks import Check

CONTRACT = "contracts."
PLAIN_KEY = CONTRACT + PLAIN


@dataclass(frozen=True)
class Finding:
    setting: str
    check: Check

    @property
    def place(self) -> tuple[str, str]:
        return self.setting, self.check.key


@dataclass(frozen=True)
class Step:
    old: str
    new: str
    outcome: GateOutcome
    """The gate's, with the shared failures passed."""
    shared: list[Finding]
    fixed: list[Finding]

    @property
    def failures(self) -> list[Finding]:
        return [Finding(setting.name, check) for setting in self.outcome.settings for check in setting.failures]

    @property
    def regressions(self) -> list[Finding]:
        """The other failures say that the two could not be compared."""
        doubted = {finding.setting for finding in self.failures if finding.check.key == "baseline"}
        return [finding for finding in self.failures if finding.setting not in doubted]


def step(old: Measured, new: Measured) -> Step:
    before, after = ({setting.name: setting for setting in gate(side.run).settings} for side in (old, new))
    settings, shared, fixed = [], list[Finding](), list[Finding]()
    for setting in gate(new.run, old.baselines).settings:
        then, now = before.get(setting.name), after.get(setting.name)
        if then and now:
            setting = replace(setting, checks=_checks(setting, then, now, old.label))
            if not (crash(then) or crash(now)):
                had, has = _flaws(then), _flaws(now)
                shared += [Finding(setting.name, has[key]) for key in has if key in had]
                passed = {check.key for check in now.checks} - has.keys() - _contracts(now, "skipped").keys()
                fixed += [Finding(setting.name, had[key]) for key in had if key in passed]
        settings.append(setting)
    return Step(old.label, new.label, GateOutcome(settings), shared, fixed)


def crash(alone: SettingOutcome) -> Check | None:
    """The failure that leaves nothing to compare in a setting, if it has one."""
    flaws = _flaws(alone)
    readings = (each for result in results_of(alone.records) for each in result.readings.get("contracts", {}).values())
    return flaws.get("complete") or (None if any("outputs" in each for each in readings) else flaws.get(PLAIN_KEY))


def _checks(setting: SettingOutcome, then: SettingOutcome, now: SettingOutcome, old: str) -> list[Check]:
    """`setting` was gated against the older side, and `then` and `now` each on its own."""
    earlier, later = crash(then), crash(now)
    if earlier or later:
        lacking = [Check("baseline", "baseline", False, f"on {old}, {earlier.message}")] if earlier else []
        return [later, *lacking] if later else lacking
    had, has = _flaws(then), _flaws(now)
    shared = {
        key: replace(has[key], passed=True, message=f"on both sides, {has[key].message}") for key in had if key in has
    }
    against = [check for check in setting.checks if check not in now.checks]
    passing = {check.key: check for check in (*now.checks, *against) if check.passed}
    changed = {check.key: check for check in against if not check.passed}
    # One failure for each key is enough, and a side's own says more than that it has changed.
    return list((passing | shared | changed | {key: has[key] for key in has if key not in had}).values())


def _flaws(alone: SettingOutcome) -> dict[str, Check]:
    """A side's own failures, with the contracts that a list of known failures excuses."""
    flaws, checks = {check.key: check for check in alone.failures}, {check.key: check for check in alone.checks}
    for key, outcome in _contracts(alone, "known").items():
        gap = "" if outcome["gap"] is None else f" by {outcome['gap']:.2g}"
        message = f"{outcome['name']} is broken{gap}, as is known: {outcome['detail']}"
        flaws[key] = replace(checks[key], passed=False, message=message)
    return flaws


def _contracts(alone: SettingOutcome, status: str) -> dict[str, Any]:
    """Those that were judged to have this status, by their checks' keys."""
    keys = {check.key for check in alone.checks}
    outcomes = (each for result in results_of(alone.records) for each in result.details.get("contract_outcomes", ()))
    return {key: each for each in outcomes if each["status"] == status and (key := CONTRACT + each["name"]) in keys}
