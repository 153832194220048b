"""What the joint residual R = T - P_S T looks like. These statistics describe a computation; they certify nothing.

They read only R and the tangent gradient P a, so like X_sep they depend only on the predictions on the manifold.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tfmcert.errors import AssumptionError
from tfmcert.geometry.certificates import Corrections, norm
from tfmcert.geometry.manifold import Array, standardize

HELD, NEAR = 0.9, 0.25


@dataclass(frozen=True)
class Shape:
    """Means over the queries."""

    rank: float
    """How many eigenvalues hold 90% of |R|^2."""
    locality: float
    """The part of |R|^2 among the quarter of rows with the largest |P a|. It is 1/16 if R ignores them."""
    link: float
    """The squared cosine between R and the residual of a a', which is one for an output link h(a . y)."""


@dataclass(frozen=True)
class InteractingRow:
    row: int
    """Its position in the context."""
    label: float
    """Standardized."""
    share: float
    """The part of |R|^2 that lies in its row of R, averaged over the queries."""
    partner: int
    """The other row that takes the most of that."""


class Residuals:
    """Each query's R at unit norm, from Hessians (queries, n, n) and gradients (queries, n) at `labels`."""

    def __init__(self, hessians: Array, gradients: Array, labels: Any) -> None:
        self._labels, self._corrections = standardize(labels), Corrections(labels)
        residuals = np.array([self._residual(hessian) for hessian in hessians])
        joint = residuals.any((1, 2))
        if not joint.any():
            raise AssumptionError("no query has a joint residual to describe")
        self.matrices, self._slopes = residuals[joint], self._corrections.space.project(gradients[joint].T).T

    def shape(self) -> Shape:
        energies = np.sort(np.linalg.eigvalsh(self.matrices) ** 2)[:, ::-1]
        nearest = np.argsort(-np.abs(self._slopes), kind="stable")[:, : max(2, round(NEAR * len(self._labels)))]
        local = [np.square(R[np.ix_(rows, rows)]).sum() for R, rows in zip(self.matrices, nearest, strict=True)]
        links = [self._residual(np.outer(slope, slope)) for slope in map(_unit, self._slopes)]
        return Shape(
            rank=float(np.mean(1 + (energies.cumsum(1) < HELD).sum(1))),
            locality=float(np.mean(local)),
            link=float(np.mean(np.einsum("qij,qij->q", self.matrices, np.array(links)) ** 2)),
        )

    def busiest_rows(self, count: int) -> list[InteractingRow]:
        energy = np.square(self.matrices).mean(0)
        shares, partners = energy.sum(1), (energy - 2 * np.diag(energy.max(1))).argmax(1)
        return [
            InteractingRow(int(row), float(self._labels[row]), float(shares[row]), int(partners[row]))
            for row in np.argsort(-shares, kind="stable")[:count]
        ]

    def _residual(self, hessian: Array) -> Array:
        return _unit(self._corrections.apply(_unit(hessian)).residual)


def _unit(values: Array) -> Array:
    return values / (norm(values) or 1.0)
