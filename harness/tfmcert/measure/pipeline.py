"""The one function that measures a setting."""

import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

import torch

from tfmcert.derivatives.memory import explaining_exhaustion, limited
from tfmcert.errors import TfmcertWarning
from tfmcert.measure.bench import Bench, Rows, context_for
from tfmcert.measure.case import Case
from tfmcert.measure.catalogue import catalogue
from tfmcert.measure.record import Record, Result
from tfmcert.measure.setting import Setting
from tfmcert.progress import Progress, part, silent


@dataclass(frozen=True)
class Request:
    """How to do the work. None of it changes a figure."""

    memory: int | None = None
    progress: Progress = silent
    for_gate: bool = True
    """Whether to take the fingerprint and the other readings that only a baseline needs."""


def measure(
    setting: Setting,
    request: Request = Request(),
    *,
    bench: Bench | None = None,
    contexts: Mapping[int, Rows] | None = None,
) -> list[Record]:
    """One record per context. By default the subject is loaded and all the setting's contexts are drawn."""
    bench = bench or Bench()
    if contexts is None:
        table = bench.table(setting)
        contexts = {index: context_for(table, setting, index) for index in range(setting.contexts)}
    records = []
    for position, (index, rows) in enumerate(contexts.items()):
        started, subject, inputs = time.perf_counter(), bench.subject(setting), bench.inputs(setting, rows)
        setting.require_task(subject.task)
        with warnings.catch_warnings(record=True) as caught, explaining_exhaustion(), limited(request.memory):
            warnings.simplefilter("always", TfmcertWarning)
            case = Case(subject, setting, index, rows, request.memory, request.for_gate)
            result = _result(case, part(request.progress, position, len(contexts)))
        caveats = [str(warning.message) for warning in caught if warning.category is TfmcertWarning]
        records.append(
            Record(
                model=setting.model,
                dataset=setting.dataset,
                context=index,
                made=datetime.now(UTC).isoformat(timespec="seconds"),
                inputs=inputs,
                result=result,
                warnings=list(dict.fromkeys([*bench.caveats(setting), *caveats])),
                seconds=round(time.perf_counter() - started, 2),
                threads=torch.get_num_threads(),
            )
        )
    return records


def _result(case: Case, progress: Progress) -> Result:
    setting, wanted = case.setting, case.setting.wanted
    method, stages = catalogue().methods[setting.method], iter(range(1 + len(wanted)))
    case.progress = part(progress, next(stages), 1 + len(wanted))
    result = method.run(case)
    if result.verdict == "undecided":
        return result
    for measurement in setting.planned:
        asked = measurement.name in wanted
        if asked or (case.subject.task in measurement.tasks and (case.for_gate or measurement.figures)):
            case.progress = part(progress, next(stages), 1 + len(wanted)) if asked else silent
            result = result.adding(measurement.run(case), measurement, measurement.readings)
    return result.adding(case.mapped.values, setting.kind) if "mapped" in vars(case) else result
