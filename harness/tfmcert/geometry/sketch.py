"""Bounds on A_T and X_sep from a Krylov space of the Hessian, and estimates of both from random probes.

With orthonormal tangent directions V, and Q = P - V V' the projector onto the rest of the tangent space, a
symmetric operator E splits into the block Q E Q that V cannot see and the part that it can:

    |P E P|^2 = |V' E V|^2 + 2 |Q E V|^2 + |Q E Q|^2

The first two terms need only E V, and cannot exceed the whole. Minimizing them over E = H - D, with D diagonal,
therefore bounds X_sep from below, and over E = H - c I bounds A_T.

For the estimates, let D0 be the diagonal that best fits the seen part, and B = H - D0 on the tangent space, which has
the same X_sep. With G = P * P (entrywise), the Gram matrix of the separable space, and b = diag(P B P):

    X_sep^2   = |P B P|^2 - b' G^-1 b
    A_T^2     = X_sep^2 + d' G d - t^2 / (n - 2),    d = D0 + G^-1 b,    t = diag(P)' d
    |P H P|^2 = A_T^2 + t^2 / (n - 2)

The seen part S of B is known, and only the block Q B Q is not. A probe z of random signs gives u = Q B Q z, and

    E (|S|^2 + |u|^2) = |P B P|^2        E (diag(S) + z * u) = b

Every term that is quadratic in b takes its two factors from two different probes, and is averaged over all such
pairs, so none is biased. Leaving out each probe in turn gives the standard errors of the two shares.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tfmcert.geometry.certificates import Corrections, DiagonalFit, norm
from tfmcert.geometry.manifold import Array, TangentSpace

Product = Callable[[Array], Array]
"""From columns (n, count) to H times them."""

FIRST_BLOCK, BLOCK = 4, 2
MIN_PRODUCTS = 2 * FIRST_BLOCK


def rademacher(size: int, count: int, generator: np.random.Generator) -> Array:
    """Draw `count` columns of independent signs."""
    return np.where(generator.random((size, count)) < 0.5, -1.0, 1.0)


def tangent_probes(space: TangentSpace, count: int, generator: np.random.Generator) -> Array:
    return space.project(rademacher(space.size, count, generator))


@dataclass(frozen=True)
class Seen:
    """The orthonormal tangent `directions` V (n, k) see this much of H, given the `products` H V (n, k)."""

    space: TangentSpace
    directions: Array
    products: Array

    def _weigh(self, columns: Array) -> Array:
        """Turn E V into an array with the norm of E's seen part, whose off-diagonal block counts twice."""
        V = self.directions
        weighed: Array = np.sqrt(2) * self.space.project(columns) - (np.sqrt(2) - 1) * V @ (V.T @ columns)
        return weighed

    def part(self, diagonal: Array) -> Array:
        """Return the seen part of H - diag(`diagonal`)."""
        return self._weigh(self.products - diagonal[:, None] * self.directions)

    def diagonal_of(self, part: Array) -> Array:
        """Return the diagonal (n,) of the operator whose seen part is `part`."""
        diagonal: Array = (self._weigh(part) * self.directions).sum(1)
        return diagonal

    @cached_property
    def _fit(self) -> DiagonalFit:
        K = self.directions @ self.directions.T
        return DiagonalFit(
            image=lambda diagonal: self._weigh(diagonal[:, None] * self.directions),
            adjoint=self.diagonal_of,
            gram=(2 * self.space.projector() - K) * K,
        )

    @cached_property
    def best_diagonal(self) -> Array:
        return self._fit.solve(self.diagonal_of(self._weigh(self.products)))

    @cached_property
    def joint_residual(self) -> Array:
        """The seen part that no diagonal explains, of shape (n, k)."""
        return self._fit.residual(self._weigh(self.products))

    @property
    def nonlinear_residual(self) -> Array:
        """The seen part that no multiple of the identity explains, of shape (n, k)."""
        level = np.vdot(self.directions, self.products) / self.directions.shape[1]
        return self.part(np.full(self.space.size, level))

    @property
    def x_sep_lower(self) -> float:
        return norm(self.joint_residual)

    @property
    def a_t_lower(self) -> float:
        return norm(self.nonlinear_residual)

    def unseen(self, columns: Array) -> Array:
        """Multiply the columns by Q."""
        for _ in range(2):  # once more, for columns that lie mostly in the seen space
            columns = self.space.project(columns - self.directions @ (self.directions.T @ columns))
        return columns

    def extended(self, directions: Array, products: Array) -> "Seen":
        return Seen(self.space, np.hstack([self.directions, directions]), np.hstack([self.products, products]))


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


@dataclass(frozen=True)
class Sketch:
    seen: Seen
    products: int
    estimate: Estimate | None
    """None if the sketch stopped early."""


def sketch(
    corrections: Corrections,
    multiply: Product,
    budget: int,
    generator: np.random.Generator,
    enough: Callable[[Seen], bool] | None = None,
    start: Sketch | None = None,
) -> Sketch:
    """Spend half of `budget` products on directions and half on probes, unless the bound is `enough` first.

    The budget includes what `start` has spent. If that has an estimate already, what is left is halved.
    """
    space = corrections.space
    empty = np.zeros((space.size, 0))
    start = start or Sketch(Seen(space, empty, empty), 0, None)
    seen, spent, complete = start.seen, start.products, budget >= space.dimension
    wanted = space.dimension if complete else (budget + spent * bool(start.estimate)) // 2
    while not (stopped := spent and enough and enough(seen)) and spent < wanted:
        block = next_block(seen, min(BLOCK if spent else FIRST_BLOCK, wanted - spent), generator)
        seen, spent = seen.extended(block, multiply(block)), spent + block.shape[1]
    if stopped:
        return Sketch(seen, spent, None)
    if complete:
        return Sketch(seen, spent, Estimate(norm(space.project(seen.products)), seen.a_t_lower, seen.x_sep_lower))

    signs = rademacher(space.size, budget - spent, generator)
    probes = seen.unseen(signs)
    products = multiply(probes)
    found = estimate(corrections, seen, signs, products)
    # The probes tighten the bound too. Combinations that nearly cancel would only magnify rounding.
    basis, lengths, rotation = np.linalg.svd(probes, full_matrices=False)
    kept = lengths > 0.1 * lengths[0]
    return Sketch(seen.extended(basis[:, kept], products @ rotation[kept].T / lengths[kept]), budget, found)


def next_block(seen: Seen, size: int, generator: np.random.Generator) -> Array:
    """Take a block Krylov step on H less its best diagonal, which turns the directions towards the residual.

    The new directions are random where no product has left a residual yet.
    """
    block = seen.unseen(generator.standard_normal((seen.space.size, size)))
    if seen.products.any():
        remainder = seen.unseen(seen.part(seen.best_diagonal))
        if norm(remainder) > 1e-12 * norm(seen.products):
            leading, lengths, _ = np.linalg.svd(remainder, full_matrices=False)
            block = np.where(lengths[:size] > 1e-6 * lengths[0], leading[:, :size], block)
    return np.linalg.qr(seen.unseen(np.linalg.qr(seen.unseen(block))[0]))[0]
