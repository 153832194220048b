"""Each side's prediction time and memory, measured in turns so that their ratios mean something."""

from collections.abc import Sequence
from dataclasses import replace

from tfmcert.compare.jobs import Job
from tfmcert.compare.measuring import Measured, Measurer
from tfmcert.compare.sides import Side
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
