"""Changes that draw an estimator's rounding afresh and leave a real interaction nearly as it was.

The changed contrast is still exactly zero for the class that it tests.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from tfmcert.black_box.candidate import MAX_COPIES
from tfmcert.black_box.designs import Contrast
from tfmcert.geometry.manifold import Array

FINE_STEPS = {"float64": (2.0**-32, 2.0**-40), "float32": (2.0**-19, 2.0**-24)}
"""A step that the precision just resolves, and the grid that the labels lie on, relative to the largest label."""
LAST_BITS_STEP = 2.0**-48
"""Relative too, and so small that it hardly ever changes a rounding to float32."""
COARSE_STEP = 2.0**-5
"""In standard deviations of the labels."""
COARSE_SHIFT = 2.0**-7
"""Of the largest label, which is at least one step of bfloat16 in the labels' own units."""
EVEN = np.arange(MAX_COPIES + 1.0)
UNEVEN = EVEN + 0.3 * np.sin(2 * EVEN)
"""At unequal intervals, no staircase lies on a straight line."""
FAR = 4
"""Labels that are all this many deviations from zero have an offset that matters to their rounding."""
MIN_VALUES = 6
"""With fewer different labels, equal ones must part, or hardly a direction is left to move in."""
FEATURE_STEP = 2.0**-5
"""Relative. Fitted coefficients follow it only in part, and must still cross a step of bfloat16."""


@dataclass(frozen=True)
class Line:
    """Four label vectors that move together: copy k of corner c is `starts[c] + times[k] * velocities[c]`."""

    starts: Array
    velocities: Array
    times: Array
    step: float
    """How far a label typically moves in unit time, in the labels' units."""

    def at(self, corner: int, copy: int) -> Array:
        return self.moved(corner, self.times[copy])

    def moved(self, corner: int, time: float) -> Array:
        labels: Array = self.starts[corner] + time * self.velocities[corner]
        return labels


def lowered(contrast: Contrast) -> Contrast:
    """Labels that are far from zero, shifted to one deviation from it. The offset's rounding goes with it."""
    corners = np.array(contrast.labels)
    clearance, spread = max(corners.min(), -corners.max()), corners[0].std()
    if clearance < FAR * spread:
        return contrast
    return replace(contrast, labels=tuple(corners - np.copysign(clearance - spread, corners.mean())))


def fine(contrast: Contrast, draw: Array, precision: str) -> Line:
    """The labels lie on a binary grid, where a tree's sums are exact and so its ties always fall the same way."""
    corners, directions = np.array(contrast.labels), _directions(contrast, draw, keep_zeros=True)
    step, grid = np.array(FINE_STEPS[precision]) * 2.0 ** np.ceil(np.log2(np.abs(corners).max()))
    return Line(np.round(corners / grid) * grid, np.round(directions * step / grid) * grid, EVEN, float(step))


def last_bits(contrast: Contrast, draw: Array) -> Line:
    corners = np.array(contrast.labels)
    step = LAST_BITS_STEP * float(np.abs(corners).max())
    return Line(corners, step * _directions(contrast, draw, keep_zeros=True), UNEVEN, step)


def coarse(contrast: Contrast, draw: Array) -> Line:
    """All labels also shift away from zero, so that positive ones stay so and rounding in raw units is met."""
    corners = np.array(contrast.labels)
    step = COARSE_STEP * float(corners[0].std())
    velocities = step * _directions(contrast, draw, keep_zeros=False)
    shift = max(COARSE_SHIFT * np.abs(corners).max(), np.abs(velocities).max())
    return Line(corners, velocities + np.copysign(shift, corners.mean()), UNEVEN, step)


def _directions(contrast: Contrast, draw: Array, *, keep_zeros: bool) -> Array:
    """Shape (4, n), of unit mean square, and tangent to the manifold at each corner.

    Under a permutation each label carries its move along, and equal labels stay equal. Otherwise
    all corners share one move.
    """
    fixed = np.array(contrast.labels if contrast.rows is None else contrast.labels[-1:])
    free = (fixed != 0).all(axis=0) | (not keep_zeros)
    normals = np.vstack([np.ones(len(draw)), (fixed - fixed.mean()) / fixed.std()]).T[free]
    _, first, codes = np.unique(fixed[0], return_index=True, return_inverse=True)
    if contrast.rows and len(first) >= MIN_VALUES:
        draw = draw[first][codes]
    move = np.zeros_like(draw)
    move[free] = np.sign(draw[free]) + np.tanh(draw[free]) / 2  # Bounded, and never near zero.
    move[free] -= normals @ np.linalg.lstsq(normals, move[free], rcond=1e-9)[0]
    move /= max(float(np.sqrt(np.mean(move**2))), 1e-3)
    return np.tile(move, (4, 1)) if contrast.rows is None else move[np.array(contrast.rows)]


def features(X: Any, X_query: Any, copy: int) -> tuple[Any, Any]:
    """Classes cannot be nudged, so the features are scaled. Columns of whole numbers may be codes, and stay."""
    factor = 1 + copy * FEATURE_STEP
    if isinstance(X, pd.DataFrame) and isinstance(X_query, pd.DataFrame):
        names = [name for name, column in X.select_dtypes("floating").items() if (column % 1).any()]
        X, X_query = X.copy(), X_query.copy()
        X[names], X_query[names] = X[names] * factor, X_query[names] * factor
    elif isinstance(X, np.ndarray) and isinstance(X_query, np.ndarray) and X.dtype.kind == "f":
        factors = np.where((np.nan_to_num(X) % 1).any(axis=0), factor, 1).astype(X.dtype)
        X, X_query = X * factors, X_query * factors
    return X, X_query
