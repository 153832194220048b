"""Unbiased estimates of the squared certificates from random probes of what a sketch has not seen.

Let D0 be the diagonal that best fits the seen part, and B = H - D0 on the tangent space. Subtracting a diagonal
leaves X_sep as it is. With G = P * P (entrywise), the Gram matrix of the separable space, and b = diag(P B P):

    X_sep^2   = |P B P|^2 - b' G^-1 b
    A_T^2     = X_sep^2 + d' G d - t^2 / (n - 2),    d = D0 + G^-1 b,    t = diag(P)' d
    |P H P|^2 = A_T^2 + t^2 / (n - 2)

The seen part S of B is known, and only the block Q B Q is not. A probe z of random signs gives u = Q B Q z, and

    E (|S|^2 + |u|^2) = |P B P|^2        E (diag(S) + z * u) = b

Every term that is quadratic in b takes its two factors from two different probes, and is averaged over all such
pairs, so none is biased. Leaving out each probe in turn gives the standard errors of the two shares.
"""

from dataclasses import dataclass

import numpy as np

from tfmcert.geometry.certificates import Corrections, norm
from tfmcert.geometry.manifold import Array
from tfmcert.geometry.seen import Seen


@dataclass(frozen=True)
class Estimate:
    """The three norms, and the jackknife standard errors of the two shares."""

    tangent_norm: float
    a_t: float
    x_sep: float
    a_t_share_error: float = 0.0
    x_sep_share_error: float = 0.0
    freedom: float = 0.0
    """The errors have one degree of freedom less than there were probes."""


def estimate(corrections: Corrections, seen: Seen, signs: Array, products: Array) -> Estimate:
    """Estimate from the m probes `signs` (n, m) and the `products` H Q `signs` (n, m)."""
    scale = norm(np.hstack([seen.products, products])) or 1.0
    S, D0 = seen.part(seen.best_diagonal) / scale, seen.best_diagonal[:, None] / scale
    u = seen.unseen(products / scale - D0 * seen.unseen(signs))  # (n, m), as are b and d: one column per probe
    b = seen.diagonal_of(S)[:, None] + signs * u
    fitted = corrections.separable.solve(b)
    d = D0 + fitted

    P = corrections.space.projector()
    energy, t = (u**2).sum(0), np.diag(P) @ d
    isotropic = np.outer(t, t) / corrections.space.dimension  # (m, m), as are the next two: one entry per pair
    joint = (S**2).sum() + np.add.outer(energy, energy) / 2 - b.T @ fitted
    separable = d.T @ P**2 @ d - isotropic

    count = signs.shape[1]
    subsets = np.vstack([np.ones(count), 1 - np.eye(count)])  # all probes, then each left out in turn
    raw_x_sep, rest, level = (_pair_means(kernel, subsets) for kernel in (joint, separable, isotropic))
    x_sep = np.maximum(raw_x_sep, (seen.x_sep_lower / scale) ** 2)
    a_t = x_sep + np.maximum(rest, 0)
    tangent = a_t + np.maximum(level, 0)
    norms = np.sqrt([tangent[0], a_t[0], x_sep[0]]) * scale
    # What a share leaves out is taken before it is cut off at zero, where it would seem to have no error at all.
    errors = _jackknife_error(level, tangent), _jackknife_error(rest, a_t)
    return Estimate(*map(float, (*norms, *errors, count - 1)))


def _pair_means(kernel: Array, subsets: Array) -> Array:
    """Average the entries of `kernel` off its diagonal, among the probes that each row of `subsets` marks."""
    sizes = subsets.sum(1)
    means: Array = (((subsets @ kernel) * subsets).sum(1) - subsets @ np.diag(kernel)) / (sizes * (sizes - 1))
    return means


def _jackknife_error(part: Array, whole: Array) -> float:
    shares = np.divide(part, whole, out=np.zeros_like(part), where=whole > 0)[1:]
    return float(np.sqrt((len(shares) - 1) * shares.var()))
