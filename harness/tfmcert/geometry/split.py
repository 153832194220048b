"""How the curvature divides among parts of a Hessian."""

from dataclasses import dataclass

import numpy as np

from tfmcert.geometry.certificates import Corrections, norm, ratio
from tfmcert.geometry.manifold import Array


@dataclass(frozen=True)
class AttentionEffect:
    """It says what blocking derivatives through the scores removes (appendix C.4), averaged over queries."""

    a_t_drop: float
    """This is 1 - A_T(blocked) / A_T."""
    x_sep_drop: float
    through_scores: float
    """This is |P (H - blocked) P| / |P H P|."""
    past_scores: float
    """This is |P blocked P| / |P H P|."""
    cosine: float
    """It is taken between those two parts."""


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
