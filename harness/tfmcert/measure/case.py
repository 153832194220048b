"""What a method or a measurement is given: one subject on one context."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch

from tfmcert.black_box.refitting import Refitter
from tfmcert.certification.certify import Certification, certify
from tfmcert.data.contexts import Context
from tfmcert.data.features import encode_features
from tfmcert.derivatives.evaluation import LabelFunction
from tfmcert.errors import InputError
from tfmcert.geometry.manifold import Array
from tfmcert.measure.options import Choices, methods_reading
from tfmcert.measure.record import Weights
from tfmcert.measure.vocabulary import DERIVATIVES, Task, Values
from tfmcert.models.model import LabelMap, Model
from tfmcert.progress import Progress, silent


@dataclass(frozen=True)
class Provenance:
    """Where a subject's weights and code come from."""

    weights: Weights
    modules: Sequence[str] = ()
    """Where its code is defined. What those import is followed."""
    distributions: Sequence[str] = ()
    device: str = "cpu"
    options: Mapping[str, Any] = field(default_factory=dict)
    """The options that it was really built with. They replace the setting's in the record."""
    adjustments: Mapping[str, str] = field(default_factory=dict)
    caveats: Sequence[str] = ()
    """Such as an option that means nothing to it, where only loading it shows that."""


@dataclass(frozen=True)
class Mapped:
    """A subject on one context, as a function of the standardized labels."""

    g: LabelFunction
    labels: torch.Tensor
    held_out: Callable[[], Array] | None = None
    """Its predictions for the context's held-out rows, in raw units."""
    values: Values = field(default_factory=dict)
    """What was learnt in making it: the figures that its kind declares, and any details."""


class Subject(Protocol):
    model: Model | None = None
    """The adapted model, if the subject is one."""

    @property
    def task(self) -> Task:
        return "regression"

    def provenance(self) -> Provenance: ...

    def label_map(self, case: "Case") -> Mapped:
        raise InputError(f"{case.setting.model} is not an adapted model, so it needs the method black-box")

    def estimator(self) -> Any:
        """A new estimator that is not fitted, as its users would deploy it."""
        raise InputError("this is only a label map, with no estimator to fit; use the method exact or sketch")


@dataclass(frozen=True)
class GivenRows:
    """A context that comes from no table, and so has no held-out rows. A bare map shows no features."""

    labels: Any
    X: Any = None
    X_query: Any = None
    features_digest: str | None = None

    @classmethod
    def of_estimator(cls, X: Any, y: Any, X_query: Any) -> "GivenRows":
        """Features are digested by value, whatever holds them."""
        dense = (part.toarray() if hasattr(part, "toarray") else part for part in (X, X_query))
        values = repr([np.asarray(part).tolist() for part in dense])
        return cls(y, X, X_query, hashlib.sha256(values.encode()).hexdigest())

    @property
    def digest(self) -> str:
        """Standardized labels differ in their last bits between platforms, so their order stands for them."""
        return hashlib.sha256(np.argsort(np.asarray(self.labels), kind="stable").astype("<i8").tobytes()).hexdigest()


Rows = Context | GivenRows


@dataclass
class Case:
    """What several measurements need is made once, when the first of them asks."""

    subject: Subject
    setting: Choices
    index: int
    rows: Rows
    memory: int | None = None
    for_gate: bool = True
    wanted: frozenset[str] = frozenset()
    """The measurements that were asked for."""
    progress: Progress = silent
    """It reports on the method or measurement that is running."""

    @property
    def context(self) -> Context:
        if not isinstance(self.rows, Context):
            raise InputError("this measurement needs held-out rows, which only a grid's table has")
        return self.rows

    @cached_property
    def mapped(self) -> Mapped:
        return self.subject.label_map(self)

    @property
    def g(self) -> LabelFunction:
        return self.mapped.g

    @property
    def y(self) -> torch.Tensor:
        """The standardized labels."""
        return self.mapped.labels

    @property
    def adapted(self) -> LabelMap:
        """The map, for a measurement that looks into the model behind it."""
        if not isinstance(self.g, LabelMap):
            raise InputError("this measurement needs an adapted model as it is, with no match_entropy")
        return self.g

    @cached_property
    def certification(self) -> Certification:
        return self.certify(self.g, attention="attention" in self.wanted, sources="sources" in self.wanted)

    def certify(self, g: LabelFunction, *, attention: bool = False, sources: bool = False) -> Certification:
        """By the setting's method, which must be exact or sketch."""
        method, keys = self.setting.method, ("method", "engine", "products", "stop_above", "seed")
        read = {key for key in keys if method in (methods_reading(key) or [method])}
        options = self.setting.model_dump(include=read)
        return certify(
            g, self.y, attention=attention, sources=sources, memory=self.memory, progress=self.progress, **options
        )

    @cached_property
    def features(self) -> tuple[Array, Array]:
        """The context's and the held-out rows', as every package accepts them. The queries come first among those."""
        return encode_features(self.context.X, self.context.X_held_out)

    @cached_property
    def refitter(self) -> Refitter:
        """The subject's estimator, as a function from the context's labels to predictions for its queries."""
        if isinstance(self.rows, GivenRows):
            return Refitter(self.subject.estimator, self.rows.X, self.rows.X_query)
        X, X_held_out = self.features
        return Refitter(self.subject.estimator, X, X_held_out[: self.setting.queries])

    @cached_property
    def held_out(self) -> Array | None:
        """Predictions for the held-out rows: (rows,) in raw units, or a classifier's (rows, classes in the context)."""
        if isinstance(self.rows, GivenRows):
            return None
        if self.setting.method in DERIVATIVES:
            return self.mapped.held_out() if self.mapped.held_out else None
        self.refitter.fitted_on(self.rows.labels)
        predictions = self.refitter.predict(self.features[1])
        return predictions if self.subject.task == "classification" else predictions[:, 0]
