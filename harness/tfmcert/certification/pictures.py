"""One Hessian at each correction, cut down to what a report can show."""

from dataclasses import dataclass

import numpy as np

from tfmcert.geometry.certificates import Corrections, norm
from tfmcert.geometry.manifold import Array

SIDE, LEVELS = 32, 99


@dataclass(frozen=True)
class Picture:
    name: str
    norm: float
    """Of the whole matrix."""
    scale: float
    """The value that `LEVELS` stands for."""
    cells: list[list[int]]


def pictures(hessian: Array, labels: Array) -> list[Picture]:
    """The rows with the most curvature, in the order of their labels."""
    curvature = Corrections(labels).apply(hessian)
    rows = np.argsort(-np.linalg.norm(curvature.tangent, axis=1), kind="stable")[:SIDE]
    rows = rows[np.argsort(labels[rows], kind="stable")]
    stages = {
        "H": hessian,
        "tangent": curvature.tangent,
        "T": curvature.corrected,
        "residual": curvature.residual,
    }
    scale = max(float(np.abs(matrix[np.ix_(rows, rows)]).max()) for matrix in stages.values()) or 1.0
    # A square root, so that the couplings stay visible beside a much larger diagonal.
    shades = {name: np.sign(m) * np.sqrt(np.abs(m) / scale) for name, m in stages.items()}
    return [
        Picture(
            name,
            norm(matrix),
            scale,
            (LEVELS * shades[name][np.ix_(rows, rows)]).round().astype(int).tolist(),
        )
        for name, matrix in stages.items()
    ]
