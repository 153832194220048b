"""Measuring a setting: load its subject, draw its contexts, and record each result with all that it depends on."""

import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from tfmcert.data.contexts import Context, draw_context
from tfmcert.data.sources import load_table
from tfmcert.data.table import Table
from tfmcert.derivatives.memory import explaining_exhaustion, limited
from tfmcert.errors import AssumptionError, InputError, TfmcertWarning
from tfmcert.measure.case import Case, GivenRows, Provenance, Rows, Subject
from tfmcert.measure.catalogue import catalogue
from tfmcert.measure.declarations import DERIVATIVES
from tfmcert.measure.measurements.layers import LAYERS
from tfmcert.measure.options import Options
from tfmcert.measure.record import Inputs, Record, Result
from tfmcert.measure.rounding import with_rounding
from tfmcert.measure.setting import Setting
from tfmcert.models.weights import Checkpoint, is_keyword
from tfmcert.progress import Progress, part, silent
from tfmcert.provenance import UNKNOWN, machine
from tfmcert.provenance.code import Code, describe, modules_of
from tfmcert.provenance.machine import watching_memory


def context_for(table: Table, setting: Setting, index: int) -> Context:
    try:
        return draw_context(table, setting.rows, setting.queries, setting.seed, index, setting.held_out)
    except InputError:
        if setting.method != "none" or not setting.wanted <= {"contracts", "counts"}:
            raise
        # These read no context, so a table need not be large or varied enough to give one.
        return Context(table.features, table.labels, table.features[:1], table.features, table.labels, table.classes)


@dataclass
class _Loaded:
    subject: Subject
    codes: dict[tuple[str, ...], Code] = field(default_factory=dict)

    @cached_property
    def provenance(self) -> Provenance:
        return self.subject.provenance()

    def code(self, measuring: list[str]) -> Code:
        """The subject's code and that of the measuring modules, which may be a third party's."""
        if (key := tuple(measuring)) not in self.codes:
            self.codes[key] = describe([*self.provenance.modules, *measuring], self.provenance.distributions)
        return self.codes[key]


class Bench:
    """Keeps the last subject loaded, for settings that follow one another. With `given`, that is every setting's."""

    def __init__(self, given: Subject | None = None) -> None:
        self._given = _Loaded(given) if given else None
        self._last: tuple[str, _Loaded] | None = None

    def subject(self, setting: Setting) -> Subject:
        return self._load(setting).subject

    def _load(self, setting: Setting) -> _Loaded:
        if self._given:
            return self._given
        own = {"model", "weights", "device", "task", "estimator", *(option.name for option in setting.kind.options)}
        key = f"{setting.kind.name} {setting.method in DERIVATIVES} {setting.model_dump_json(include=own)}"
        if self._last is None or self._last[0] != key:
            self._last = None  # A model that is done with is never in memory beside the next.
            self._last = key, _Loaded(setting.kind.load(setting))
        return self._last[1]

    def wants_classes(self, setting: Setting) -> bool:
        """Only an imported estimator has to be loaded to tell."""
        return (setting.known_task or self.subject(setting).task) == "classification"

    def table(self, setting: Setting) -> Table:
        return load_table(setting.data, setting.target, classes=self.wants_classes(setting))

    def caveats(self, setting: Setting) -> list[str]:
        return list(self._load(setting).provenance.caveats)

    def inputs(self, setting: Setting, rows: Rows) -> Inputs:
        loaded = self._load(setting)
        about, code = loaded.provenance, loaded.code(modules_of(*(m.run for m in setting.planned)))
        features = rows.features_digest if isinstance(rows, GivenRows) else rows.digest
        doubts = {
            "weights": about.weights.kind == "none",
            "code": UNKNOWN in code.packages.values(),
            "dependencies": UNKNOWN in code.dependencies.values(),
            "features": features is None,
            "processor": machine.processor() == UNKNOWN,
        }
        return Inputs(
            weights=about.weights,
            packages=code.packages,
            platform=machine.platform_of(about.device),
            context_digest=rows.digest,
            options=_options(setting, rows) | {"task": loaded.subject.task, **about.options},
            features_digest=features,
            dependencies=code.dependencies,
            processor=machine.processor(),
            kernels=machine.kernels(),
            adjustments=dict(about.adjustments),
            unknown=[name for name, doubted in doubts.items() if doubted],
        )


def _options(setting: Setting, rows: Rows) -> dict[str, Any]:
    """Weights and files are named by their content, and not by where they lie."""
    if isinstance(rows, GivenRows):
        return {"method": setting.method}
    declared = catalogue().options
    options = setting.model_dump(mode="json", include={*Options.model_fields, *declared} - {"weights", "contexts"})
    for name in (name for name, option in declared.items() if option.path and options.get(name)):
        if declared[name].path == "weights" and is_keyword(options[name]):
            continue
        try:
            options[name] = Checkpoint("file", name, Path(options[name])).sha256
        except OSError as error:
            raise InputError(f"{name}: cannot read {options[name]}: {error.strerror}") from error
    if "contracts" in setting.wanted and (table := Path(setting.data)).is_absolute() and table.is_file():
        options["table"] = Checkpoint("file", "table", table).sha256  # They read more of it than the context.
    return options | {"measurements": sorted(setting.wanted)}


@dataclass(frozen=True)
class Request:
    """How to do the work. None of it changes a figure."""

    memory: int | None = None
    progress: Progress = silent
    for_gate: bool = True
    """Whether to take the fingerprint and the other readings that only a baseline needs."""
    warn: Callable[[str], None] = lambda caveat: None
    """Called with each warning as it arises. The record has them all."""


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
            case = Case(subject, setting, index, rows, request.memory, request.for_gate, setting.wanted)
            result = _result(case, setting, part(request.progress, position, len(contexts)))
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

    def collect(message: Warning | str, category: type[Warning] = TfmcertWarning, *_: Any, **__: Any) -> None:
        if issubclass(category, TfmcertWarning):
            caveats.append(str(message))
            warn(str(message))

    with warnings.catch_warnings():
        warnings.simplefilter("always", TfmcertWarning)
        warnings.showwarning = collect
        for caveat in known:
            collect(caveat)
        yield caveats


def _result(case: Case, setting: Setting, progress: Progress) -> Result:
    wanted = case.wanted
    method, count = catalogue().methods[setting.method], len(wanted) + (setting.method != "none")
    stages = (part(progress, index, count) for index in range(count))
    case.progress = silent if setting.method == "none" else next(stages)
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
            case.progress = next(stages) if asked else silent
            result = result.adding(measurement.run(case), measurement, measurement.readings)
    result = with_rounding(result, case)
    return result.adding(case.mapped.values, setting.kind) if "mapped" in vars(case) else result


def _with_layers(result: Result, case: Case) -> Result:
    return result.adding(LAYERS.run(case), LAYERS, LAYERS.readings) if case.for_gate else result
