"""What the joint residual R = T - P_S T looks like, and how it divides among the parts of a Hessian.

These statistics describe a computation, and certify nothing. Those of R's shape read only R and the tangent gradient
P a, so like X_sep they depend only on the predictions on the manifold.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tfmcert.errors import AssumptionError
from tfmcert.geometry.certificates import Corrections, norm, ratio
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


@dataclass(frozen=True)
class AttentionEffect:
    """What blocking derivatives through the scores removes (appendix C.4), averaged over queries."""

    a_t_drop: float
    """1 - A_T(blocked) / A_T."""
    x_sep_drop: float
    through_scores: float
    """|P (H - blocked) P| / |P H P|."""
    past_scores: float
    """|P blocked P| / |P H P|."""
    cosine: float
    """The cosine between those two parts."""


def attention_effect(corrections: Corrections, hessians: Array, blocked: Array, floors: Array) -> AttentionEffect:
    """A quantity that does not clear its floor has nothing to lose, and counts as no drop."""
    rows = []
    for hessian, surviving, floor in zip(hessians, blocked, floors, strict=True):
        full, past = corrections.apply(hessian), corrections.apply(surviving)
        through = full.tangent - past.tangent
        drops = [
            1 - norm(after) / norm(before) if norm(before) > floor else 0.0
            for before, after in ((full.corrected, past.corrected), (full.residual, past.residual))
        ]
        both_present = min(norm(through), norm(past.tangent)) > floor
        cosine = np.vdot(through / norm(through), past.tangent / norm(past.tangent)) if both_present else 0.0
        rows.append([*drops, *(ratio(norm(part), norm(full.tangent)) for part in (through, past.tangent)), cosine])
    return AttentionEffect(*np.array(rows).mean(axis=0).tolist())


def residual_weights(corrections: Corrections, hessians: Array, floors: Array) -> Array:
    """Return W such that <W, part> is a part's share <R, part> / |R|^2 of the joint residual, averaged over queries.

    The shares of parts that sum to the Hessians sum to one. Queries with no joint residual are left out.
    """
    residuals = np.array([corrections.apply(hessian).residual for hessian in hessians])
    sizes = np.array([norm(residual) for residual in residuals])
    joint = sizes > floors
    residuals[~joint] = 0.0
    residuals[joint] /= sizes[joint, None, None] ** 2 * joint.sum()
    return residuals
