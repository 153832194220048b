"""The labels that can move without changing a package's scaling, and the sign of a scaling that was not declared."""

from dataclasses import dataclass
from math import inf
from typing import Any, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.linalg import null_space

from tfmcert.derivatives.evaluation import LabelFunction
from tfmcert.derivatives.products import to_numpy
from tfmcert.errors import AssumptionError
from tfmcert.geometry.manifold import MIN_JOINT_LABELS, MIN_LABELS, Array, Scaling, TangentSpace
from tfmcert.geometry.sketch import Seen

NEARLY_STANDARD = 1e-3
"""A standard deviation this close to one was meant to be one."""
TIED = 1e-4
"""A label this close to an extreme, as a part of the range, holds it too: any step would carry it across."""


@dataclass(frozen=True)
class Freed:
    """The map as a function of the labels of `rows` alone."""

    g: LabelFunction
    y: torch.Tensor
    rows: NDArray[np.intp]
    scaling: Scaling | None
    """None if nobody declared one. Standardization is then assumed."""
    miss: float
    """How far the labels' mean and norm miss the sphere that they were meant for, in standard deviations."""
    bounds: tuple[float, float] = (-inf, inf)
    """A label that crosses one of these changes the scaling."""


def declared_scaling(g: LabelFunction) -> Scaling | None:
    """A model's map says how its package scales labels, and a bare function need not."""
    declared: Any = getattr(g, "scaling", None)  # a module may well keep a number under this name
    return next((name for name in get_args(Scaling) if isinstance(declared, str) and declared == name), None)


def freed(g: LabelFunction, y: torch.Tensor, scaling: Scaling | None = None) -> Freed:
    """Pin the rows that the scaling depends on. Standardization pins none."""
    labels, scaling = to_numpy(y), scaling or declared_scaling(g)
    rows = _between_extremes(labels) if scaling == "min-max" else np.arange(len(labels))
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


def rests_on_extremes(seen: Seen, labels: Array, floor: float) -> bool:
    """Say whether a joint residual vanishes once the lowest and the highest labels are pinned, and not before."""
    free, rows = _between_extremes(labels), np.arange(len(labels))
    if len(free) < MIN_JOINT_LABELS or np.ptp(labels[free]) == 0:
        return False

    def left(moving: Any) -> float:
        """Bound X_sep on the `moving` rows, from the combinations of the directions that leave the others still."""
        still = null_space(np.delete(seen.directions, moving, axis=0))
        if still.shape[1] < 2:
            return np.nan
        directions, products = (seen.directions @ still)[moving], (seen.products @ still)[moving]
        return Seen(TangentSpace(labels[moving]), directions, products).x_sep_lower

    middle = labels[free].mean()
    with_one_end = (np.union1d(free, rows[end]) for end in (labels < middle, labels > middle))
    return left(free) <= floor and all(left(moving) > floor for moving in with_one_end)


def _between_extremes(labels: Array) -> NDArray[np.intp]:
    """Moves of these rows along their own sphere keep the range, the mean and the norm of all labels."""
    position = (labels - labels.min()) / np.ptp(labels)
    return np.flatnonzero((position > TIED) & (position < 1 - TIED))
