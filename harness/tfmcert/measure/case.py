"""What a method or a measurement is given: one subject on one context."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import torch

from tfmcert.black_box.refitting import Refitter
from tfmcert.certification.certify import Certification, certify
from tfmcert.data.contexts import Context
from tfmcert.data.features import encode_features
from tfmcert.derivatives.products import LabelFunction
from tfmcert.errors import InputError
from tfmcert.geometry.manifold import Array
from tfmcert.measure.declarations import DERIVATIVES
from tfmcert.measure.subjects.given import GivenRows
from tfmcert.measure.subjects.protocol import Mapped, Subject
from tfmcert.models.model import LabelMap
from tfmcert.progress import Progress, silent

if TYPE_CHECKING:
    from tfmcert.measure.setting import Setting


@dataclass
class Case:
    """What several measurements need is made once, when the first of them asks."""

    subject: Subject
    setting: "Setting"
    index: int
    rows: Context | GivenRows
    memory: int | None = None
    for_gate: bool = True
    progress: Progress = silent
    """That of the stage in hand."""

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
        wanted = self.setting.wanted
        return self.certify(self.g, attention="attention" in wanted, sources="sources" in wanted)

    def certify(self, g: LabelFunction, *, attention: bool = False, sources: bool = False) -> Certification:
        """By the setting's method, which must be exact or sketch."""
        read = {key for key in ("method", "engine", "products", "stop_above", "seed") if not self.setting.ignores(key)}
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
        if not self.refitter.fits:  # The black-box tests leave it fitted on the observed labels.
            self.refitter.afresh(self.rows.labels)
        predictions = self.refitter.predict(self.features[1])
        return predictions if self.subject.task == "classification" else predictions[:, 0]
