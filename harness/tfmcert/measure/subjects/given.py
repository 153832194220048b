"""What a test hands to the pytest fixture: a label map or an estimator, with data of its own."""

import hashlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from tfmcert.derivatives.products import LabelFunction
from tfmcert.measure.record import Weights
from tfmcert.measure.subjects.adapted import Adapted
from tfmcert.measure.subjects.protocol import Mapped, Provenance, Subject
from tfmcert.provenance.code import modules_of

if TYPE_CHECKING:
    from tfmcert.measure.case import Case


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

    def label_map(self, case: "Case") -> Mapped:
        return Mapped(self.g, self.labels)
