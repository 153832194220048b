"""Settings cut down to what it takes to make certain checks again."""

import glob
from collections.abc import Sequence
from dataclasses import replace

from tfmcert.contracts.families.tables import PLAIN
from tfmcert.measure.catalogue import catalogue
from tfmcert.measure.checks import Check
from tfmcert.measure.measured import SettingRun
from tfmcert.measure.measurements.contracts import CONTRACTS, ONLY
from tfmcert.measure.options import Thresholds
from tfmcert.measure.record import Record
from tfmcert.measure.setting import Setting
from tfmcert.runs.releases.measuring import Measured
from tfmcert.runs.releases.steps import CONTRACT, Finding


def narrowed(settings: Sequence[Setting], sought: Sequence[Finding]) -> list[Setting]:
    checks = {setting.name: [f.check for f in sought if f.setting == setting.name] for setting in settings}
    return [_for_checks(setting, checks[setting.name]) for setting in settings if checks[setting.name]]


def _for_checks(setting: Setting, checks: list[Check]) -> Setting:
    if any(check.key == "complete" or check.key.startswith("thresholds.") for check in checks):
        return setting  # These can rest on any of its measurements.
    changes = {
        "thresholds": Thresholds(),
        "measurements": tuple(sorted({c.measurement for c in checks if c.measurement})),
    }
    if all(check.measurement for check in checks) and _need_no_verdict(checks):
        changes |= {"method": "none", "save_hessians": False, "stop_above": None}
    if names := [check.key.removeprefix(CONTRACT) for check in checks if check.measurement == CONTRACTS.name]:
        # The plain contract tells a commit that does not run from one that is bad.
        changes[ONLY.name] = sorted({PLAIN, *map(glob.escape, names)})
    return setting.model_copy(update=changes)


def _need_no_verdict(checks: list[Check]) -> bool:
    return all("none" in catalogue().measurements[str(check.measurement)].methods for check in checks)


def as_baseline_for(settings: Sequence[Setting], whole: Measured) -> Measured:
    """The part of a whole run that narrowed settings are compared with. The gate holds a baseline to its method."""
    parts = {part.setting.name: part for part in whole.run}
    run = [SettingRun(s, [r and _restated(r, s) for r in parts[s.name].records]) for s in settings if s.name in parts]
    return replace(whole, run=run)


def _restated(record: Record, setting: Setting) -> Record:
    if not (record.inputs and record.result):
        return record
    kept = {name for measurement in setting.planned for name in measurement.readings}
    readings = {
        name: value for name, value in record.result.readings.items() if name in kept or name not in _declared()
    }
    return record.model_copy(
        update={
            "inputs": record.inputs.model_copy(update={"options": record.inputs.options | {"method": setting.method}}),
            "result": record.result.model_copy(update={"readings": readings}),
        }
    )


def _declared() -> set[str]:
    return {name for measurement in catalogue().measurements.values() for name in measurement.readings}
