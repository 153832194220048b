"""The settings that a comparison adds to its grid for cost: counts always, and on request times, taken in turns."""

from collections.abc import Sequence
from dataclasses import replace

from tfmcert.compare.jobs import Job
from tfmcert.compare.measuring import Measured, Measurer
from tfmcert.compare.sides import Side
from tfmcert.measure.measurements.cost import COST, COUNTS
from tfmcert.measure.options import Thresholds
from tfmcert.measure.record import Record
from tfmcert.measure.setting import Setting, SettingRun
from tfmcert.measure.subjects import ADAPTED, IMPORTED

ROUNDS = 3


def with_counts(settings: Sequence[Setting]) -> list[Setting]:
    """Adds the counts of each model and task that the grid does not count itself."""
    counted = {(setting.model, setting.known_task) for setting in settings if COUNTS.name in setting.wanted}
    rest = [s for s in settings if s.kind in (ADAPTED, IMPORTED) and (s.model, s.known_task) not in counted]
    return [*settings, *_alone(COUNTS.name, rest)]


def with_costs(sides: Sequence[Side], measured: Sequence[Measured], measure: Measurer) -> list[Measured]:
    """Each run gains settings that hold the least figures of its rounds. None comes from the cache."""
    order = [index for index, side in enumerate(measured) if side.run]
    rounds: dict[int, list[Measured]] = {index: [] for index in order}
    for _ in range(ROUNDS):
        for index in order:
            settings = [part.setting for part in measured[index].run]
            job = Job.of(_alone(COST.name, settings, "weights", "data", "target", "rows"))
            rounds[index].append(replace(measure, fresh=True)(sides[index], job))
        order.reverse()  # A machine that warms up, or slows down, then favours no side.
    return [_joined(side, rounds.get(index, [])) for index, side in enumerate(measured)]


def _alone(measurement: str, settings: Sequence[Setting], *matters: str) -> list[Setting]:
    """Settings that take only this measurement: one for each estimator, and for each value of the keys that matter."""
    distinct: dict[str, Setting] = {}
    for setting in settings:
        key = setting.model_dump_json(include={"model", "estimator", "device", *matters})
        distinct.setdefault(f"{setting.known_task} {key}", setting)
    alone = dict(method="none", measurements=(measurement,), thresholds=Thresholds(), contexts=1, save_hessians=False)
    return [
        setting.model_copy(update=alone | {"variant": f"{setting.variant} {measurement}".strip(), "stop_above": None})
        for setting in distinct.values()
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
