"""Bounds on A_T and X_sep from a Krylov space of the Hessian, and estimates of both from random probes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tfmcert.geometry.certificates import Corrections, norm
from tfmcert.geometry.estimate import Estimate, estimate
from tfmcert.geometry.manifold import Array
from tfmcert.geometry.probes import rademacher
from tfmcert.geometry.seen import Seen

Product = Callable[[Array], Array]
"""It takes columns (n, count) to H times them."""

FIRST_BLOCK, BLOCK = 4, 2
MIN_PRODUCTS = 2 * FIRST_BLOCK


@dataclass(frozen=True)
class Sketch:
    seen: Seen
    products: int
    estimate: Estimate | None
    """It is None if the sketch stopped early."""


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
