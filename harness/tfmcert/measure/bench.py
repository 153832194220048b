"""What measuring a setting starts from: its subject, its table, and the record of all that the result depends on."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from tfmcert.data.contexts import Context, draw_context
from tfmcert.data.sources import load_table
from tfmcert.data.table import Table
from tfmcert.errors import InputError
from tfmcert.measure.catalogue import catalogue
from tfmcert.measure.declarations import DERIVATIVES
from tfmcert.measure.options import Options
from tfmcert.measure.record import Inputs
from tfmcert.measure.setting import Setting
from tfmcert.measure.subjects.given import GivenRows
from tfmcert.measure.subjects.protocol import Provenance, Subject
from tfmcert.models.weights import Checkpoint, is_keyword
from tfmcert.provenance import UNKNOWN, machine
from tfmcert.provenance.code import Code, describe, modules_of

Rows = Context | GivenRows


def context_for(table: Table, setting: Setting, index: int) -> Context:
    return draw_context(table, setting.rows, setting.queries, setting.seed, index)


@dataclass
class _Loaded:
    subject: Subject
    codes: dict[tuple[str, ...], Code] = field(default_factory=dict)

    @cached_property
    def provenance(self) -> Provenance:
        return self.subject.provenance()

    def code(self, measuring: list[str]) -> Code:
        """With that of the modules that do the measuring, which may be a third party's."""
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
    return options | {"measurements": sorted(setting.wanted)}
