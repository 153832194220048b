"""A label map cut down to the labels that can move without changing its scaling."""

from dataclasses import dataclass
from math import inf
from typing import Any, get_args

import numpy as np
import torch
from numpy.typing import NDArray

from tfmcert.derivatives.products import LabelFunction, to_numpy
from tfmcert.errors import AssumptionError
from tfmcert.geometry.manifold import MIN_LABELS
from tfmcert.geometry.scaling import Scaling, free_rows

NEARLY_STANDARD = 1e-3
"""A deviation this close to one was meant to be one."""


@dataclass(frozen=True)
class Freed:
    """The map as a function of the labels of `rows` alone."""

    g: LabelFunction
    y: torch.Tensor
    rows: NDArray[np.intp]
    scaling: Scaling | None
    """It is None if nobody declared one, and standardization is then assumed."""
    miss: float
    """The labels' mean and deviation miss the sphere that they were meant for by this many deviations."""
    bounds: tuple[float, float] = (-inf, inf)
    """A label that crosses one of these changes the scaling."""


def declared_scaling(g: LabelFunction) -> Scaling | None:
    """A model's map says how its package scales labels, and a bare function need not."""
    declared: Any = getattr(g, "scaling", None)  # a module may well keep a number under this name
    return next((name for name in get_args(Scaling) if isinstance(declared, str) and declared == name), None)


def freed(g: LabelFunction, y: torch.Tensor, scaling: Scaling | None = None) -> Freed:
    """Pin the rows that the scaling depends on. Standardization pins none."""
    labels, scaling = to_numpy(y), scaling or declared_scaling(g)
    rows = free_rows(labels, scaling or "standard")
    if len(rows) == len(y):
        stretch = min(abs(labels.std(ddof=ddof) - 1) for ddof in (0, 1))
        return Freed(g, y, rows, scaling, max(abs(labels.mean()) / labels.std(), stretch * (stretch < NEARLY_STANDARD)))
    if len(rows) < MIN_LABELS or np.ptp(labels[rows]) == 0:
        raise AssumptionError(
            f"min-max scaling pins the lowest and highest labels, and the {len(rows)} others have no room to move; "
            "use a target with more values"
        )
    index = torch.as_tensor(rows, device=y.device)
    return Freed(
        lambda free: g(y.index_copy(0, index, free)), y[index], rows, scaling, 0.0, (labels.min(), labels.max())
    )
