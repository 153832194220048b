"""Proven lower bounds on A_T and X_sep, and estimates of both, from a few Hessian products.

With orthonormal tangent directions V, and Q the projector onto the rest of the tangent space, a symmetric
operator splits into the block Q E Q that V cannot see and the part that it can. The seen part is known from
E V alone, and its norm is at most the whole. Minimizing it over E = H - D therefore bounds X_sep from below,
and over E = H - c I bounds A_T. Random probes of the unseen block then estimate what the bound leaves out.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tfmcert.geometry.certificates import Corrections, norm
from tfmcert.geometry.diagonal_fit import DiagonalFit
from tfmcert.geometry.manifold import Array, TangentSpace
from tfmcert.geometry.probes import rademacher

Product = Callable[[Array], Array]
"""Columns (n, count) to H times them."""

FIRST_BLOCK, BLOCK = 4, 2
MIN_PRODUCTS = 2 * FIRST_BLOCK


@dataclass(frozen=True)
class Seen:
    """What the orthonormal tangent `directions` see of H, given `products` = H `directions`."""

    space: TangentSpace
    directions: Array
    products: Array

    def _weigh(self, columns: Array) -> Array:
        """From E V to an array with the seen part's norm: the off-diagonal block counts twice."""
        V = self.directions
        weighed: Array = np.sqrt(2) * self.space.project(columns) - (np.sqrt(2) - 1) * V @ (V.T @ columns)
        return weighed

    def part(self, diagonal: Array) -> Array:
        """The seen part of H - diag(`diagonal`)."""
        return self._weigh(self.products - diagonal[:, None] * self.directions)

    def diagonal_of(self, part: Array) -> Array:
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
    def x_sep_lower(self) -> float:
        return norm(self._fit.residual(self._weigh(self.products)))

    @property
    def a_t_lower(self) -> float:
        level = np.vdot(self.directions, self.products) / self.directions.shape[1]
        return norm(self.part(np.full(self.space.size, level)))

    def unseen(self, columns: Array) -> Array:
        """Q times the columns."""
        for _ in range(2):  # once more, for columns that lie mostly in the seen space
            columns = self.space.project(columns - self.directions @ (self.directions.T @ columns))
        return columns

    def extended(self, directions: Array, products: Array) -> "Seen":
        return Seen(self.space, np.hstack([self.directions, directions]), np.hstack([self.products, products]))


@dataclass(frozen=True)
class Estimate:
    """Norms, and the jackknife standard errors of the two shares."""

    tangent_norm: float
    a_t: float
    x_sep: float
    a_t_share_error: float = 0.0
    x_sep_share_error: float = 0.0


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
) -> Sketch:
    """Spend half of `budget` products on directions and half on probes, unless the bound is `enough` first."""
    space = corrections.space
    complete = budget >= space.dimension
    wanted = space.dimension if complete else budget // 2
    seen = Seen(space, np.zeros((space.size, 0)), np.zeros((space.size, 0)))
    while (count := seen.directions.shape[1]) < wanted:
        block = _next_block(seen, min(BLOCK if count else FIRST_BLOCK, wanted - count), generator)
        seen = seen.extended(block, multiply(block))
        if enough and enough(seen):
            return Sketch(seen, seen.directions.shape[1], None)
    if complete:
        return Sketch(seen, wanted, Estimate(norm(space.project(seen.products)), seen.a_t_lower, seen.x_sep_lower))

    signs = rademacher(space.size, budget - wanted, generator)
    probes = seen.unseen(signs)
    products = multiply(probes)
    estimate = _estimate(corrections, seen, signs, probes, products)
    # The probes tighten the bound too. Combinations that nearly cancel would only magnify rounding.
    basis, lengths, rotation = np.linalg.svd(probes, full_matrices=False)
    kept = lengths > 0.1 * lengths[0]
    return Sketch(seen.extended(basis[:, kept], products @ rotation[kept].T / lengths[kept]), budget, estimate)


def _next_block(seen: Seen, size: int, generator: np.random.Generator) -> Array:
    """A block Krylov step on H less its best diagonal, which turns the directions towards the residual."""
    block = seen.unseen(generator.standard_normal((seen.space.size, size)))
    if seen.directions.size:
        remainder = seen.unseen(seen.part(seen.best_diagonal))
        if norm(remainder) > 1e-12 * norm(seen.products):
            leading, lengths, _ = np.linalg.svd(remainder, full_matrices=False)
            block = np.where(lengths[:size] > 1e-6 * lengths[0], leading[:, :size], block)
    return np.linalg.qr(seen.unseen(np.linalg.qr(seen.unseen(block))[0]))[0]


def _estimate(corrections: Corrections, seen: Seen, signs: Array, probes: Array, products: Array) -> Estimate:
    """Every square of an estimated quantity is a product over two different probes, so none is biased."""
    scale = norm(np.hstack([seen.products, products])) or 1.0
    part, shift = seen.part(seen.best_diagonal) / scale, seen.best_diagonal / scale
    unseen = seen.unseen(products / scale - shift[:, None] * probes)
    moments = seen.diagonal_of(part)[:, None] + signs * unseen
    refinement = corrections.separable.solve(moments)
    diagonals = shift[:, None] + refinement

    projector = corrections.space.projector()
    energy, traces = (unseen**2).sum(0), np.diag(projector) @ diagonals
    isotropic = np.outer(traces, traces) / corrections.space.dimension
    joint = (part**2).sum() + np.add.outer(energy, energy) / 2 - moments.T @ refinement
    separable = diagonals.T @ projector**2 @ diagonals - isotropic

    count = len(energy)
    subsets = np.vstack([np.ones(count), 1 - np.eye(count)])  # all probes, then each left out in turn
    x_sep, rest, level = (_pair_means(kernel, subsets) for kernel in (joint, separable, isotropic))
    x_sep = np.maximum(x_sep, (seen.x_sep_lower / scale) ** 2)
    a_t = x_sep + np.maximum(rest, 0)
    tangent = a_t + np.maximum(level, 0)
    norms = np.sqrt([tangent[0], a_t[0], x_sep[0]]) * scale
    return Estimate(*map(float, (*norms, _jackknife_error(a_t, tangent), _jackknife_error(x_sep, a_t))))


def _pair_means(kernel: Array, subsets: Array) -> Array:
    sizes = subsets.sum(1)
    means: Array = (((subsets @ kernel) * subsets).sum(1) - subsets @ np.diag(kernel)) / (sizes * (sizes - 1))
    return means


def _jackknife_error(part: Array, whole: Array) -> float:
    shares = np.divide(part, whole, out=np.zeros_like(part), where=whole > 0)[1:]
    return float(np.sqrt((len(shares) - 1) * shares.var()))
