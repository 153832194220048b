"""What every kind of subject offers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import torch

from tfmcert.derivatives.products import LabelFunction
from tfmcert.errors import InputError
from tfmcert.geometry.manifold import Array
from tfmcert.measure.declarations import Task, Values
from tfmcert.measure.record import Weights
from tfmcert.models.model import Model

if TYPE_CHECKING:
    from tfmcert.measure.case import Case


@dataclass(frozen=True)
class Provenance:
    """What a subject knows of itself."""

    weights: Weights
    modules: Sequence[str] = ()
    """Where its code is defined. What those import is followed."""
    distributions: Sequence[str] = ()
    device: str = "cpu"
    options: Mapping[str, Any] = field(default_factory=dict)
    """What it was built with, in place of the setting's own words for that."""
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
