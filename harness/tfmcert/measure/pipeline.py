"""The one function that measures a setting."""

import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import torch

from tfmcert.derivatives.memory import explaining_exhaustion, limited
from tfmcert.errors import AssumptionError, TfmcertWarning
from tfmcert.measure.bench import Bench, Rows, context_for
from tfmcert.measure.case import Case
from tfmcert.measure.catalogue import catalogue
from tfmcert.measure.measurements.layers import LAYERS
from tfmcert.measure.record import Record, Result
from tfmcert.measure.setting import Setting
from tfmcert.progress import Progress, part, silent
from tfmcert.provenance.machine import watching_memory


@dataclass(frozen=True)
class Request:
    """How to do the work. None of it changes a figure."""

    memory: int | None = None
    progress: Progress = silent
    for_gate: bool = True
    """Whether to take the fingerprint and the other readings that only a baseline needs."""
    warn: Callable[[str], None] = lambda caveat: None
    """Hears each caveat as it arises. The record has them all."""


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
        with (
            _caveats(bench.caveats(setting), request.warn) as caveats,
            explaining_exhaustion(),
            limited(request.memory),
            watching_memory() as memory,
        ):
            case = Case(subject, setting, index, rows, request.memory, request.for_gate)
            result = _result(case, part(request.progress, position, len(contexts)))
        records.append(
            Record(
                model=setting.model,
                dataset=setting.dataset,
                context=index,
                made=datetime.now(UTC).isoformat(timespec="seconds"),
                inputs=inputs,
                result=result,
                warnings=list(dict.fromkeys(caveats)),
                seconds=round(time.perf_counter() - started, 2),
                peak_memory=round(memory.peak),
                threads=torch.get_num_threads(),
            )
        )
    return records


@contextmanager
def _caveats(known: list[str], warn: Callable[[str], None]) -> Iterator[list[str]]:
    """Our own warnings are collected. Those of the model's package are its business, and are dropped."""
    caveats: list[str] = []

    def hear(message: Warning | str, category: type[Warning] = TfmcertWarning, *_: Any, **__: Any) -> None:
        if issubclass(category, TfmcertWarning):
            caveats.append(str(message))
            warn(str(message))

    with warnings.catch_warnings():
        warnings.simplefilter("always", TfmcertWarning)
        warnings.showwarning = hear
        for caveat in known:
            hear(caveat)
        yield caveats


def _result(case: Case, progress: Progress) -> Result:
    setting, wanted = case.setting, case.setting.wanted
    method, stages = catalogue().methods[setting.method], iter(range(1 + len(wanted)))
    case.progress = part(progress, next(stages), 1 + len(wanted))
    try:
        result = method.run(case)
    except AssumptionError as error:
        # A release that breaks its adapter has changed somewhere, and the gate can still say where.
        result = _with_layers(Result(verdict="undecided", reason=str(error)), case)
        if not result.readings:
            raise
        return result
    if result.verdict == "undecided":
        return _with_layers(result, case)
    for measurement in setting.planned:
        asked = measurement.name in wanted
        if asked or (case.subject.task in measurement.tasks and (case.for_gate or measurement.figures)):
            case.progress = part(progress, next(stages), 1 + len(wanted)) if asked else silent
            result = result.adding(measurement.run(case), measurement, measurement.readings)
    return result.adding(case.mapped.values, setting.kind) if "mapped" in vars(case) else result


def _with_layers(result: Result, case: Case) -> Result:
    return result.adding(LAYERS.run(case), LAYERS, LAYERS.readings) if case.for_gate else result
