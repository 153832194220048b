"""The standardization manifold: label vectors that share one mean and one norm."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tfmcert.errors import InputError

Array = NDArray[np.float64]
Scaling = Literal["standard", "min-max"]
"""How a package scales the labels before its network sees them."""

MIN_LABELS = 3
MIN_JOINT_LABELS = 6
"""Fewer labels have next to no room for a joint residual, whatever the map."""


def as_array(values: Any, name: str) -> Array:
    """Make a finite float64 array from a NumPy array, a torch tensor or a list."""
    if hasattr(values, "detach"):
        values = values.detach().cpu().double()
    try:
        array = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"the {name} must be numeric ({error})") from error
    if not np.isfinite(array).all():
        raise InputError(f"the {name} must be finite; {np.sum(~np.isfinite(array))} values are NaN or infinite")
    return array


def standardize(labels: Any) -> Array:
    """Return z-scores with ddof = 0, accurate whatever the labels' offset and units."""
    y = as_array(labels, "labels")
    if y.ndim != 1 or len(y) < MIN_LABELS:
        raise InputError(f"the labels must be a vector of at least {MIN_LABELS} values, not of shape {y.shape}")
    if np.ptp(y) == 0:
        raise InputError(f"undefined: no label variance, every label is {y[0]:g}")
    y = y - np.median(y)  # exact for nearby values, so a large offset costs no digits
    y = y / np.abs(y).max()
    return (y - y.mean()) / y.std()


class TangentSpace:
    """The label changes that keep the mean and, to first order, the norm. The labels are re-centred."""

    def __init__(self, labels: Any) -> None:
        y = standardize(labels)
        self.size = len(y)
        self.dimension = self.size - 2
        self.normals: Array = np.stack([np.ones_like(y), y], axis=1) / np.sqrt(self.size)

    def projector(self) -> Array:
        return np.eye(self.size) - self.normals @ self.normals.T

    def project(self, columns: Array) -> Array:
        """Return P v, for a vector or for each column of a matrix."""
        return columns - self.normals @ (self.normals.T @ columns)

    def restrict(self, operator: Array) -> Array:
        """Return P H P."""
        return self.project(self.project(operator).T).T

    def remove_trace(self, restricted: Array) -> Array:
        """Subtract from an operator on the tangent space the part that is equal in every direction."""
        isotropic: Array = np.trace(restricted) / self.dimension * self.projector()
        return restricted - isotropic
