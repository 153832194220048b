"""The size of the joint effect, and how well a few contrasts pin it down."""

import numpy as np
from scipy.special import chdtri

from tfmcert.geometry.manifold import Array

LEAST_FREEDOM, CAUTION = 0.25, 0.3
"""A Gaussian contrast has one degree of freedom. Real ones are products of random sums, with far heavier tails."""
REACHES = 16
"""No contrast exceeds twice the predictions' range, but a few fits may see only an eighth of that range."""
FEW = 2
"""So few contrasts may all miss an interaction between a few rows, so the range alone gives the upper end."""


def root_mean_square(values: Array) -> float:
    return float(np.sqrt(np.mean(values**2)))


def effect_interval(values: Array, fixed: Array, reach: float) -> tuple[float, float]:
    """A 95% interval for the root mean square contrast over all choices of blocks and permutations.

    `values` has shape (N, queries, columns). The sample's mean square over the true one is taken as chi-squared over
    its k degrees of freedom. If the contrasts' mean squares have mean m and variance v, Satterthwaite's rule gives
    k = 2 N m^2 / v. A few draws mostly miss a heavy tail, so k = 0.3 N m^2 / v is used, kept between N / 4 and N.

    The `fixed` contrast is the same for every seed, so it may only raise the upper end. `reach` is the widest range
    of any output over the permutations that were fitted; it bounds the upper end.
    """
    sample, squares = root_mean_square(values), np.mean(np.concatenate([values, [fixed]]) ** 2, axis=(1, 2))
    steadiness = squares.mean() ** 2 / squares.var(ddof=1) if squares.var() else np.inf
    freedom = len(values) * np.clip(CAUTION * steadiness, LEAST_FREEDOM, 1.0)
    low, high = np.sqrt(freedom / chdtri(freedom, [0.025, 0.975]))
    larger = max(sample, np.sqrt(squares.mean()))
    upper = min(high * larger, REACHES * reach) if len(values) > FEW else REACHES * reach
    return float(min(low, 1.0) * sample), float(max(upper, sample))
