"""A_T from a few Hessian products along random tangent directions (appendix B.3)."""

from dataclasses import dataclass

import numpy as np

from tfmcert.errors import InputError
from tfmcert.geometry.manifold import Array, TangentSpace


@dataclass(frozen=True)
class ProbeEstimate:
    tangent_norm: float
    a_t: float
    """It is clamped to [0, tangent_norm], which biases it upward when the true value is zero."""
    a_t_squared: float
    """It is unbiased, and so sometimes negative."""


def rademacher(size: int, count: int, generator: np.random.Generator) -> Array:
    """Draw `count` columns of independent signs."""
    return np.where(generator.random((size, count)) < 0.5, -1.0, 1.0)


def tangent_probes(space: TangentSpace, count: int, generator: np.random.Generator) -> Array:
    return space.project(rademacher(space.size, count, generator))


def probe_estimate(space: TangentSpace, probes: Array, products: Array) -> ProbeEstimate:
    """`probes` (n, count) come from `tangent_probes`, and `products` is H times them."""
    if probes.shape[1] < 2:
        raise InputError("the split-product trace needs at least 2 probes")
    squared_norm = float((space.project(products) ** 2).sum(0).mean())
    # Two independent halves: the square of one estimate would carry its variance as a bias.
    first, second = np.array_split((probes * products).sum(0), 2)
    squared = squared_norm - float(first.mean() * second.mean()) / space.dimension
    return ProbeEstimate(squared_norm**0.5, float(np.clip(squared, 0.0, squared_norm)) ** 0.5, squared)
