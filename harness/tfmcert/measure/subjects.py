"""What can be measured: an adapted model, whatever `module:attribute` names, or a test's own label map."""

import re
import zlib
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from tfmcert.derivatives.evaluation import LabelFunction
from tfmcert.derivatives.products import predictions_at
from tfmcert.errors import InputError, summary
from tfmcert.estimator import is_classifier, private_copy, with_options
from tfmcert.geometry.manifold import Array
from tfmcert.measure.case import Case, Mapped, Provenance, Subject
from tfmcert.measure.declarations import DERIVATIVES, TASKS, SubjectKind, Task
from tfmcert.measure.options import Choices, Options
from tfmcert.measure.record import Weights
from tfmcert.models import registry
from tfmcert.models.adapter import Adapter
from tfmcert.models.model import Model
from tfmcert.models.refits import device_of, prepare_for_refits
from tfmcert.provenance.code import modules_of


@dataclass
class Adapted(Subject):
    model: Model
    as_ensemble: bool = False
    """Whether it is measured as the default ensemble, and not as the one member that is differentiated."""

    @property
    def task(self) -> Task:
        return self.model.task

    def provenance(self) -> Provenance:
        model, checkpoint = self.model, self.model.checkpoint
        weights = Weights(
            kind=checkpoint.kind,
            description=checkpoint.description,
            sha256=checkpoint.sha256,
            revision=checkpoint.revision,
        )
        # Another's adapter may reach its model by a route that no import statement shows.
        reached = [] if model.name in registry.BUILT_IN else [model.estimator(default=False)]
        unread = () if self.as_ensemble else model.ensemble_only_options
        return Provenance(
            weights,
            [*registry.named_in(model.name), *modules_of(model.adapter, *reached)],
            [model.adapter.package],
            model.device,
            adjustments=model.adjustments_of(default=self.as_ensemble),
            caveats=[f"estimator.{name} is ignored: derivatives are taken of one member" for name in unread],
        )

    def label_map(self, case: Case) -> Mapped:
        model, context = self.model, case.context

        def held_out() -> Array:
            wide = model.label_map(context.X, context.y, context.X_held_out)
            return wide.to_raw(predictions_at(wide, wide.labels))

        g = model.label_map(context.X, context.y, context.X_query)
        return Mapped(g, g.labels, held_out, {"inference": dict(model.adapter.inference) or None})

    def estimator(self) -> Any:
        return self.model.estimator(default=True)


def load_adapted(setting: Choices) -> Adapted:
    task = setting.task or "regression"
    model = Model(setting.model, setting.weights, setting.device, task, setting.estimator)
    return Adapted(model, as_ensemble=setting.method not in DERIVATIVES)


ADAPTED = SubjectKind(
    name="an adapted model",
    meaning="A name from `tfmcert models`.",
    claims=lambda setting: not registry.is_import(setting.model),
    load=load_adapted,
    tasks=TASKS,
)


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
        device = device_of(self._example)
        return Provenance(
            Weights(kind="none", description="no checkpoint"),
            [*self.named_in, *modules_of(self.source, self._example, *parts)],
            device=device if device.startswith("cuda") and torch.cuda.is_available() else "cpu",
            options={"device": device, "parameters": shown},
            caveats=[f"{key} is ignored: an estimator brings its own" for key in self.unread],
        )

    def estimator(self) -> Any:
        return prepare_for_refits(self.untouched())

    @property
    def given(self) -> Any:
        """As `check_contracts` takes it. A class or function stays one, since what it makes may not survive a copy."""
        if not self.options:
            return self.source
        is_made = isinstance(self.source, type) or not hasattr(self.source, "fit")
        return partial(self.source, **self.options) if is_made else self.untouched()

    def untouched(self) -> Any:
        """A new one, exactly as the user's code makes it."""
        if not self.options:
            return private_copy(self.source)
        if isinstance(self.source, type) or not hasattr(self.source, "fit"):
            return private_copy(partial(self.source, **self.options))
        try:
            return with_options(private_copy(self.source), self.options)
        except (TypeError, ValueError) as error:
            raise InputError(f"the estimator does not take these options ({summary(error)})") from error


def _shown(value: Any) -> str:
    text = re.sub(r" at 0x\w+", "", repr(value))
    return text if len(text) <= 80 else f"{text[:70]}... {zlib.crc32(text.encode()):08x}"


def _load(setting: Choices) -> Subject:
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


@dataclass
class GivenMap(Subject):
    g: LabelFunction
    labels: torch.Tensor
    behind: Adapted | None = None
    """The model that the map came from, if `tfmcert.label_map` made it."""

    def provenance(self) -> Provenance:
        if self.behind:
            return self.behind.provenance()
        parts = self.g.modules() if isinstance(self.g, torch.nn.Module) else [self.g]
        return Provenance(Weights(kind="none", description="weights unknown"), modules_of(*parts))

    def label_map(self, case: Case) -> Mapped:
        return Mapped(self.g, self.labels)
