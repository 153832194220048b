"""Each side's prediction time and memory, measured in turns so that their ratios mean something."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from tfmcert.compare.jobs import Job
from tfmcert.compare.measuring import Measured, Measurer
from tfmcert.compare.sides import Side
from tfmcert.gate.judging import results_of
from tfmcert.gate.outcome import GateOutcome, SettingOutcome
from tfmcert.measure.catalogue import averaged, catalogue
from tfmcert.measure.checks import Check, bound
from tfmcert.measure.measurements.cost import COST
from tfmcert.measure.options import Thresholds
from tfmcert.measure.record import Record
from tfmcert.measure.setting import Setting, SettingRun

ROUNDS = 3
VARIANT = "cost"


def with_costs(sides: Sequence[Side], measured: Sequence[Measured], measure: Measurer) -> list[Measured]:
    """Each run gains settings that hold the least figures of its rounds. None comes from the cache."""
    order = [index for index, side in enumerate(measured) if side.run]
    rounds: dict[int, list[Measured]] = {index: [] for index in order}
    for _ in range(ROUNDS):
        for index in order:
            job = Job.of(_timed([part.setting for part in measured[index].run]))
            rounds[index].append(replace(measure, fresh=True)(sides[index], job))
        order.reverse()  # A machine that warms up, or slows down, then favours no side.
    return [_joined(side, rounds.get(index, [])) for index, side in enumerate(measured)]


def _timed(settings: Sequence[Setting]) -> list[Setting]:
    """One for each distinct estimator and table."""
    matters = {"weights", "task", "estimator", "device", "data", "target", "rows"}
    distinct = {setting.model_dump_json(include=matters): setting for setting in reversed(settings)}
    alone = {"method": "none", "measurements": (COST.name,), "thresholds": Thresholds(), "contexts": 1}
    return [
        setting.model_copy(update=alone | {"variant": f"{setting.variant} {VARIANT}".strip(), "save_hessians": False})
        for setting in settings
        if setting in distinct.values()
    ]


def _joined(side: Measured, rounds: list[Measured]) -> Measured:
    if failed := next((one for one in rounds if one.problem), None):
        return failed
    parts = zip(*(one.run for one in rounds), strict=True)
    least = [SettingRun(same[0].setting, [_least([part.records[0] for part in same])]) for same in parts]
    return replace(side, run=[*side.run, *least])


def _least(records: list[Record | None]) -> Record | None:
    """Other work on the machine can only add to a figure. A round that failed stands for them all."""
    results = []
    for record in records:
        if not (record and record.result):
            return record
        results.append(record.result)
    figures = {name: min(result.figures[name] or 0.0 for result in results) for name in results[0].figures}
    return record and record.model_copy(update={"result": results[0].model_copy(update={"figures": figures})})


def with_ratios(outcome: GateOutcome, timed: Collection[str], limits: Mapping[str, float]) -> GateOutcome:
    """`timed` names the settings that `with_costs` added. `limits` holds the highest ratio of new to old by figure."""
    settings = (replace(s, checks=[*s.checks, *_ratios(s, limits)]) if s.name in timed else s for s in outcome.settings)
    return GateOutcome(list(settings))


def _ratios(setting: SettingOutcome, limits: Mapping[str, float]) -> Iterator[Check]:
    if setting.failures:
        return
    old, new = (averaged(results_of(records)) for records in (setting.baseline, setting.records))
    for name, limit in limits.items():
        figure, before, after = catalogue().figure(name), old[name], new[name]
        ratio = after / before if before and after else None
        moved = f" (from {before:.3g} to {after:.3g} {figure.unit})"
        yield bound(f"cost.{name}", f"the ratio of the {figure.label}", ratio, "at most", limit, moved)
