"""One model on one table: what to measure there, what to require of it, and its records."""

import warnings
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Self, cast

from pydantic import TypeAdapter, ValidationError, ValidationInfo, model_validator

from tfmcert.errors import InputError, TfmcertWarning, unknown
from tfmcert.measure.catalogue import catalogue
from tfmcert.measure.declarations import Declared, Measurement, SubjectKind, Task
from tfmcert.measure.options import STORED, Choices, Options, Requirements, explain, methods_reading, spelling
from tfmcert.measure.record import Record
from tfmcert.models.registry import is_import


class Terms(Requirements):
    """Takes only the options that an installed declaration reads, each with its declared type."""

    @classmethod
    def homes(cls) -> dict[str, Collection[str]]:
        return super().homes() | {"in the list `measurements`": list(map(spelling, catalogue().measurements))}

    @classmethod
    def known_keys(cls) -> Collection[str]:
        return {*cls.model_fields, *catalogue().options}

    @model_validator(mode="after")
    def _declared_options(self, info: ValidationInfo) -> Self:
        given = self.model_extra or {}
        for name in given if info.context != STORED else ():
            try:
                kind: TypeAdapter[Any] = TypeAdapter(catalogue().options[name].annotation)
                given[name] = kind.dump_python(kind.validate_python(given[name]), mode="json")
            except ValidationError as error:
                raise ValueError(f"{name}: {explain(error)}") from error
        return self


class Setting(Choices, Terms):
    """Choices that the installed declarations can carry out, and what those will measure."""

    @classmethod
    def of(cls, **fields: Any) -> "Setting":
        """Build a setting. Bad fields raise `InputError`, and each field that would change nothing gets a warning."""
        try:
            setting = cls(**fields)
        except ValidationError as error:
            raise InputError(explain(error)) from error
        warn_of_ignored([(setting, fields)])
        return setting

    @property
    def all_weights(self) -> list[str]:
        further = (self[option] for option in catalogue().options.values() if option.path == "weights")
        return [self.weights, *filter(None, further)]

    @property
    def kind(self) -> SubjectKind:
        """Later declarations come first, so that an entry point's can narrow a built-in one."""
        return next(kind for kind in reversed(catalogue().kinds.values()) if kind.claims(self))

    @property
    def wanted(self) -> frozenset[str]:
        """The measurements that were asked for, and those that the thresholds need."""
        needed = (self._source(bounds.figure) for _, bounds, _ in self.thresholds.limits())
        return frozenset(self.measurements) | {m.name for m in needed if m and self.method not in m.automatic}

    @property
    def planned(self) -> list[Measurement]:
        """All that will be taken, in order."""
        wanted, task = self.wanted, self.known_task
        return [
            measurement
            for measurement in catalogue().measurements.values()
            if measurement.name in wanted
            or (self.method in measurement.automatic and task in (None, *measurement.tasks))
        ]

    @property
    def known_task(self) -> Task | None:
        """None for an import that does not state it, which only loading can tell."""
        return self.task or (None if is_import(self.model) else "regression")

    def _source(self, figure: str) -> Measurement | None:
        """None if the method or the subject gives the figure anyway."""
        return None if figure in self._figures_of(self._always_run) else catalogue().source(figure)

    @property
    def _always_run(self) -> list[Declared]:
        return [catalogue().methods[self.method], self.kind]

    @property
    def _restricting(self) -> list[SubjectKind | Measurement]:
        return [self.kind, *(catalogue().measurements[name] for name in sorted(self.wanted))]

    @staticmethod
    def _figures_of(declarations: Iterable[Declared]) -> set[str]:
        return {figure.name for declared in declarations for figure in declared.figures}

    def ignores(self, key: str) -> str | None:
        """Why the grid key has no effect here, if it has none."""
        if key == "copies" and self.copy_seed is None:
            return "it needs random weights with no seed"
        if key in self.kind.ignores:
            return f"{self.model} has no use for it"
        if key in Options.model_fields and self.method not in (methods := methods_reading(key) or [self.method]):
            return f"only the method {' or '.join(methods)} reads it"
        in_use = (option.name for declared in (*self._always_run, *self.planned) for option in declared.options)
        return "nothing that is measured reads it" if key in catalogue().options and key not in in_use else None

    @model_validator(mode="after")
    def _consistent(self, info: ValidationInfo) -> Self:
        if info.context == STORED:
            return self
        known = catalogue()
        for option in known.options.values():  # A stored setting says what the defaults were.
            cast(dict[str, Any], self.model_extra).setdefault(option.name, option.default)
        for name in set(self.measurements) - known.measurements.keys():
            raise unknown("measurement", name, known.measurements)
        for key, bounds, _ in self.thresholds.limits():
            if bounds.figure not in known.figures:
                raise unknown(f"figure under {key.partition('.')[0]}", bounds.figure, known.figures)
            if bounds.figure not in self._figures_of([*self._always_run, *self.planned]):
                task = " on classes" * (self.task == "classification")
                raise ValueError(f"the method {self.method} does not measure what {key} bounds{task}")
        for declared in self._restricting:
            if self.method not in declared.methods:
                raise ValueError(f"{declared.name} needs the method {' or '.join(declared.methods)}")
            if isinstance(declared, Measurement) and (conflict := declared.conflict(self)):
                raise ValueError(conflict)
        if self.known_task:
            self.require_task(self.known_task)
        if self.method == "none" and (self.thresholds.verdict or not self.wanted):
            raise ValueError("the method none gives no verdict; list `measurements` and require only their figures")
        if self.stop_above is not None and self.method != "sketch":
            raise ValueError("only a sketch can stop early")
        if self.save_hessians and self.method != "exact":
            raise ValueError("only the exact method has Hessians to save")
        return self

    def require_task(self, task: str) -> None:
        if task not in catalogue().methods[self.method].tasks:
            raise InputError(
                f"{task} needs the method black-box: derivatives in discrete labels would describe a relaxation "
                "of ours, and not the model"
            )
        for declared in self._restricting:
            if task not in declared.tasks:
                raise InputError(f"{declared.name} is for {' or '.join(declared.tasks)}, not {task}")


def warn_of_ignored(given: Iterable[tuple[Setting, Iterable[str]]]) -> None:
    """From each setting with the keys that the user gave it. A key that any of them reads is in use."""
    reasons: dict[str, list[str | None]] = {}
    for setting, keys in given:
        for key in keys:
            reasons.setdefault(key, []).append(setting.ignores(key))
    for key, why in reasons.items():
        if all(why):
            warnings.warn(f"{key} is ignored: {why[0]}", TfmcertWarning, stacklevel=3)


Baselines = dict[tuple[str, str], list[Record | None]]
"""Records in order of context, by model and table."""


@dataclass(frozen=True)
class SettingRun:
    setting: Setting
    records: list[Record | None]
    """By context; None where the run has not finished one."""
    fault: str | None = None
    """Why the run as a whole vouches for nothing, if it does not."""
