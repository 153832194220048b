"""One Hessian at each correction, cut down to what a report can show."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import leaves_list, linkage
from scipy.spatial.distance import pdist

from tfmcert.geometry.certificates import Corrections, norm
from tfmcert.geometry.manifold import Array

SIDE, LEVELS = 32, 99
FAINT = 1e-4
"""A residual this small beside the Hessian would not show, so it does not choose the rows."""


@dataclass(frozen=True)
class Picture:
    name: str
    norm: float
    """The norm of the whole matrix, and not only of the cells shown."""
    scale: float
    """`LEVELS` stands for this value."""
    cells: list[list[int]]


def pictures(hessian: Array, labels: Array) -> list[Picture]:
    """Draw the rows with the most joint curvature, with those that interact alike side by side."""
    curvature = Corrections(labels).apply(hessian)
    rows = _ordered(curvature.residual if norm(curvature.residual) > FAINT * norm(hessian) else curvature.tangent)
    stages = {"H": hessian, "tangent": curvature.tangent, "T": curvature.corrected, "residual": curvature.residual}
    blocks = np.array([matrix[np.ix_(rows, rows)] for matrix in stages.values()])
    scale = float(np.abs(blocks).max()) or 1.0
    # The square root keeps the couplings visible beside a much larger diagonal.
    shades = (LEVELS * np.sign(blocks) * np.sqrt(np.abs(blocks) / scale)).round().astype(int).tolist()
    return [Picture(name, norm(stages[name]), scale, cells) for name, cells in zip(stages, shades, strict=True)]


def _ordered(matrix: Array) -> NDArray[np.intp]:
    """Pick the largest rows, and cluster them by direction, which turns a few shared patterns into blocks."""
    sizes = np.array([norm(row) for row in matrix])
    rows = np.argsort(-sizes, kind="stable")[:SIDE]
    directions = matrix[rows] / np.where(sizes > 0, sizes, 1.0)[rows, None]
    order: NDArray[np.intp] = rows[leaves_list(linkage(pdist(directions), "average", optimal_ordering=True))]
    return order
