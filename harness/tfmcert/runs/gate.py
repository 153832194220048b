"""Pass or fail a run, by its thresholds and its drift from a baseline."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import isfinite
from pathlib import Path

from tfmcert.errors import InputError
from tfmcert.runs import storage
from tfmcert.runs.checks import Check
from tfmcert.runs.drift import check_drift, differences
from tfmcert.runs.records import Baseline, Record, Result
from tfmcert.runs.storage import SettingRun
from tfmcert.runs.thresholds import check_thresholds

Baselines = dict[tuple[str, str], list[Record | None]]
"""Records in order of context, by model and table."""


@dataclass(frozen=True)
class SettingOutcome:
    model: str
    dataset: str
    checks: list[Check]
    records: list[Record] = field(default_factory=list)
    baseline: list[Record] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"{self.model} on {self.dataset}"

    @property
    def failures(self) -> list[Check]:
        return [check for check in self.checks if not check.passed]

    @property
    def differences(self) -> list[str]:
        return differences(self.baseline, self.records)

    @property
    def weights(self) -> str:
        return next((record.inputs.weights.description for record in self.records if record.inputs), "not loaded")

    def explain(self) -> str:
        """Which checks failed and by how much, and what differs between the runs."""
        lines = [f"{self.name} ({self.weights}):", *(f"  {check.message}" for check in self.failures)]
        if self.baseline and any(record.inputs for record in self.records):
            lines += [f"  differs from the baseline in {change}" for change in self.differences] or [
                "  the weights, packages, data and platform are the same as the baseline's"
            ]
        return "\n".join(lines)


@dataclass(frozen=True)
class GateOutcome:
    settings: list[SettingOutcome]

    @property
    def passed(self) -> bool:
        return bool(self.settings) and not any(setting.failures for setting in self.settings)


def gate(run: list[SettingRun], baselines: Baselines | None = None) -> GateOutcome:
    outcomes = [_gate_setting(part, baselines) for part in run]
    if baselines is not None:
        compared = {(part.setting.drift.against or part.setting.model, part.setting.dataset) for part in run}
        # A run that names the models to compare with has chosen its part of the baseline.
        chosen = {part.setting.drift.against for part in run}
        for model, dataset in baselines:
            if (model, dataset) not in compared and (None in chosen or model in chosen):
                missing = Check("complete", False, "it is in the baseline and not in this run")
                outcomes.append(SettingOutcome(model, dataset, [missing]))
    return GateOutcome(outcomes)


def _gate_setting(part: SettingRun, baselines: Baselines | None) -> SettingOutcome:
    setting, records = part.setting, [record for record in part.records if record]
    faults = list(_faults(part.records))
    checks = [Check("complete", False, fault) for fault in faults] or [
        Check("complete", True, "every context is decided")
    ]
    if not faults:
        checks += check_thresholds(setting.thresholds, results_of(records))
    before: list[Record] = []
    if baselines is not None:
        stored = baselines.get((setting.drift.against or setting.model, setting.dataset), [])
        before = [record for record in stored if record]
        if not stored and setting.drift.against:
            models = ", ".join(dict.fromkeys(model for model, _ in baselines))
            checks.append(
                Check(
                    "baseline",
                    False,
                    f"the baseline has no {setting.drift.against} on this table; its models are {models}",
                )
            )
        elif not stored:
            checks.append(Check("baseline", False, "the baseline has no such setting; add it with --update-baseline"))
        elif flaws := list(_faults(stored)):
            checks += [Check("baseline", False, f"in the baseline, {flaw}") for flaw in flaws]
        elif not faults:
            checks += check_drift(setting.drift, before, records)
    return SettingOutcome(setting.model, setting.dataset, checks, records, before)


def results_of(records: Sequence[Record]) -> list[Result]:
    return [record.result for record in records if record.result]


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
    if not result.figures or result.fingerprint is None:
        return "has no figures"
    rows = [row for table in result.fingerprint.model_dump().values() for row in table]
    return "has NaN in its fingerprint" if any(v is None or not isfinite(v) for row in rows for v in row) else None


def read_baseline(path: Path) -> Baselines:
    """From an earlier run's folder, or from a baseline file."""
    if path.is_dir():
        return {(part.setting.model, part.setting.dataset): part.records for part in storage.read_run(path)}
    if not path.exists():
        raise InputError(f"there is no baseline at {path}; write one from a good run with --update-baseline")
    grouped: Baselines = defaultdict(list)
    for record in sorted(storage.read(path, Baseline).records, key=lambda record: record.context):
        grouped[record.model, record.dataset].append(record)
    return dict(grouped)


def write_baseline(outcome: GateOutcome, path: Path) -> None:
    """Keep what the gate compares. Only a run that passes on its own can be a baseline."""
    if not outcome.passed:
        raise InputError("a run that fails its own checks cannot be a baseline")
    if path.is_file():
        storage.read(path, Baseline)  # never overwrite a newer format, or a file that is something else
    records = [
        record.model_copy(update={"result": result.model_copy(update={"details": {}}), "seconds": 0.0, "threads": None})
        for setting in outcome.settings
        for record, result in zip(setting.records, results_of(setting.records), strict=True)
    ]
    storage.write_text(path, storage.to_json(Baseline(records=records)))
