"""Whatever `module:attribute` names: an adapter, an estimator, its class, or a function that makes one."""

import re
import zlib
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from tfmcert.black_box.refitting import is_classifier, private_copy
from tfmcert.errors import InputError, summary
from tfmcert.measure.declarations import DERIVATIVES, TASKS, SubjectKind, Task
from tfmcert.measure.options import Options
from tfmcert.measure.record import Weights
from tfmcert.measure.subjects.adapted import load_adapted
from tfmcert.measure.subjects.protocol import Provenance, Subject
from tfmcert.models import registry
from tfmcert.models.adapter import Adapter
from tfmcert.models.refits import prepare_for_refits
from tfmcert.provenance.code import modules_of

if TYPE_CHECKING:
    from tfmcert.measure.setting import Setting


@dataclass
class Bare(Subject):
    """An estimator with no adapter. It can read any file, so its weights are never known."""

    source: Any
    options: dict[str, Any]
    named_in: tuple[str, ...] = ()
    unread: tuple[str, ...] = ()

    @cached_property
    def _example(self) -> Any:
        return self.untouched()

    @property
    def task(self) -> Task:
        return "classification" if is_classifier(self._example) else "regression"

    def provenance(self) -> Provenance:
        try:
            parameters = dict(self._example.get_params())
        except AttributeError:  # It is no scikit-learn estimator, or does not store its arguments.
            parameters = {}
        parts = [value for value in parameters.values() if hasattr(value, "fit") or callable(value)]
        shown = {name: _shown(value) for name, value in parameters.items()}
        return Provenance(
            Weights(kind="none", description="no checkpoint"),
            [*self.named_in, *modules_of(self.source, self._example, *parts)],
            options={"device": "cpu", "parameters": shown},
            caveats=[f"{key} is ignored: an estimator brings its own" for key in self.unread],
        )

    def estimator(self) -> Any:
        return prepare_for_refits(self.untouched())

    def untouched(self) -> Any:
        """A new one, exactly as the user's code makes it."""
        if not self.options:
            return private_copy(self.source)
        if isinstance(self.source, type) or not hasattr(self.source, "fit"):
            return private_copy(partial(self.source, **self.options))
        try:
            return private_copy(self.source).set_params(**self.options)
        except (AttributeError, ValueError) as error:
            raise InputError(f"the estimator does not take these options ({summary(error)})") from error


def _shown(value: Any) -> str:
    text = re.sub(r" at 0x\w+", "", repr(value))
    return text if len(text) <= 80 else f"{text[:70]}... {zlib.crc32(text.encode()):08x}"


def _load(setting: "Setting") -> Subject:
    source = registry.imported(setting.model)
    if isinstance(source, Adapter):
        return load_adapted(setting)
    if setting.method in DERIVATIVES:
        raise InputError(f"{setting.model} is not a tfmcert.Adapter, so it needs the method black-box")
    unread = tuple(key for key in ("weights", "device") if getattr(setting, key) != getattr(Options(), key))
    subject = Bare(source, dict(setting.estimator), (setting.model.partition(":")[0],), unread)
    if setting.task not in (None, subject.task):
        raise InputError(f"{setting.model} is for {subject.task}, not {setting.task}")
    return subject


IMPORTED = SubjectKind(
    name="module:attribute",
    meaning="An adapter; or, for the methods black-box and none, an estimator, its class or a function that makes one.",
    claims=lambda setting: registry.is_import(setting.model),
    load=_load,
    tasks=TASKS,
)
