"""Sets of label vectors on which a whole class of maps has a zero contrast, with no step size."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfmcert.data.synthetic import Stream
from tfmcert.geometry.manifold import Array

Labels = NDArray[Any]
Rows = NDArray[np.intp]


@dataclass(frozen=True)
class Contrast:
    """sum_k coefficients[k] * prediction(labels[k]). The coefficients' absolute values sum to four."""

    labels: tuple[Labels, ...]
    coefficients: tuple[float, ...]
    rows: tuple[Rows, ...] | None = None
    """For a block permutation, where each vector takes its labels from in the last one."""
    observed_values_only: bool = False
    """Whether this design stands in for one that the estimator refused."""

    def of(self, predictions: Array) -> Array:
        """The contrast over the first axis. The coefficients sum to zero, so an offset is taken out first."""
        return np.tensordot(self.coefficients, predictions - predictions[0], axes=1)


def can_split(codes: Rows) -> bool:
    """Whether two disjoint blocks can each hold two different labels."""
    return bool(len(codes) >= 4 and len(codes) - np.bincount(codes).max() >= 2)


def block_permutation(y: Labels, codes: Rows, stream: Stream) -> Contrast:
    """Both blocks permuted, each alone, and neither. Zero for every one-label-at-a-time map.

    `codes` numbers the distinct labels, and must satisfy `can_split`.
    """
    while True:
        # Dealing rows of equal labels to alternate blocks gives each block its share of a rare class.
        order = np.lexsort((stream.uniform(len(y)), stream.uniform(codes.max() + 1)[codes]))
        blocks = order[0::2], order[1::2]
        if all(np.ptp(codes[block]) for block in blocks):
            break
    first, second = (_shuffle_within(block, codes, stream) for block in blocks)
    rows = first[second], first, second, np.arange(len(y))
    return Contrast(tuple(y[order] for order in rows), (1.0, -1.0, -1.0, 1.0), rows)


def _shuffle_within(block: Rows, codes: Rows, stream: Stream) -> Rows:
    """A permutation of all rows that moves only the block's, and changes at least one label."""
    rows = np.arange(len(codes))
    while np.array_equal(codes[rows], codes):
        rows[block] = block[stream.permutation(len(block))]
    return rows


def two_diameters(y: Array, permuted: Array, stream: Stream) -> Contrast:
    """`y` and `permuted` are the ends of one diameter of a circle on the manifold; this adds a second.

    The ends of each have the same midpoint, so the contrast is zero for every fixed-weight map.
    """
    mean = y.mean()
    radius, centre = (y - permuted) / 2, ((y - mean) + (permuted - mean)) / 2
    fixed = np.linalg.qr(np.stack([np.ones_like(y), radius, centre], axis=1))[0]
    across = stream.normal(len(y))
    across -= fixed @ (fixed.T @ across)
    across *= np.linalg.norm(radius) / np.linalg.norm(across)
    return Contrast((y, permuted, mean + (centre + across), mean + (centre - across)), (1.0, 1.0, -1.0, -1.0))


def three_labels(y: Array, stream: Stream) -> Contrast | None:
    """Four arrangements of three different labels, which lie on one circle and so are affinely dependent.

    Weaker than `two_diameters`, but it never leaves the observed values.
    """
    values = np.unique(y)
    if len(values) < 3:
        return None
    chosen = values[0], values[1 + stream.permutation(len(values) - 2)[0]], values[-1]
    order = stream.permutation(len(y))
    rows = np.array([order[np.argmax(y[order] == value)] for value in chosen])
    arrangements = [y.copy() for _ in range(4)]
    for labels, places in zip(arrangements, ([0, 1, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]), strict=True):
        labels[rows] = y[rows[places]]
    points = np.array([labels[rows] - chosen[0] for labels in arrangements]) / np.ptp(chosen)
    dependence = np.linalg.svd(np.vstack([points.T, np.ones(4)]))[2][-1]
    coefficients = tuple((4 * dependence / np.abs(dependence).sum()).tolist())
    return Contrast(tuple(arrangements), coefficients, observed_values_only=True)
