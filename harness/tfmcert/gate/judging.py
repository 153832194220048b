"""A whole run, with each setting put to `diff` beside its counterpart in the baseline."""

from pathlib import Path

from tfmcert.gate.acceptance import accepting
from tfmcert.gate.diff import Rules, diff, not_compared
from tfmcert.gate.outcome import GateOutcome, SettingOutcome
from tfmcert.measure.checks import Check, undecided
from tfmcert.measure.setting import Baselines, Setting, SettingRun


def gate(run: list[SettingRun], baselines: Baselines | None = None, rules: Rules | None = None) -> GateOutcome:
    rules = rules or Rules()
    outcomes = [_judged(part, baselines, rules) for part in run]
    if baselines is None:
        return GateOutcome(outcomes)
    compared = {_counterpart(part.setting) for part in run}
    # A run that names the models to compare with has chosen its part of the baseline.
    chosen = {part.setting.drift.against for part in run}
    gone = Check("complete", "complete", False, "it is in {} and not in {}".format(*rules.names), change="missing")
    for model, dataset in baselines:
        if (model, dataset) not in compared and (None in chosen or model in chosen):
            outcomes.append(SettingOutcome(model, dataset, [gone]))
    return accepting(outcomes, list(dict.fromkeys(entry for part in run for entry in part.setting.accept)))


def _counterpart(setting: Setting) -> tuple[str, str]:
    return setting.drift.against or setting.model, setting.dataset


def _judged(part: SettingRun, baselines: Baselines | None, rules: Rules) -> SettingOutcome:
    setting = part.setting
    old = baselines.get(_counterpart(setting)) if baselines else None
    checks = [undecided("complete", part.fault)] if part.fault else diff(setting, old, part.records, rules)
    if baselines is not None and old is None:
        checks = not_compared(checks, [_absent(setting, baselines, rules.names[0])], rules)
    records, baseline = [*filter(None, part.records)], [*filter(None, old or ())]
    return SettingOutcome(setting.model, setting.dataset, checks, records, baseline, Path(setting.data).is_absolute())


def _absent(setting: Setting, baselines: Baselines, old_name: str) -> str:
    if not setting.drift.against:
        return f"{old_name} has no such setting"
    models = ", ".join(dict.fromkeys(model for model, _ in baselines))
    return f"{old_name} has no {setting.drift.against} on this table; its models are {models}"
