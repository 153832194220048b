"""The size of the joint effect, and how well a few contrasts pin it down."""

import numpy as np
from scipy.special import chdtri

from tfmcert.geometry.manifold import Array

FREEDOM_PER_CONTRAST = 0.3
"""A Gaussian contrast would have one. Real ones are products of random sums, whose tails are far heavier."""
FEW = 2
"""So few contrasts may all miss an interaction between a few rows, so they give no upper end."""


def root_mean_square(values: Array) -> float:
    return float(np.sqrt(np.mean(values**2)))


def effect_interval(values: Array, fixed: Array, reach: float) -> tuple[float, float]:
    """A 95% interval for the root mean square contrast over all choices of blocks and permutations.

    `values` has shape (N, queries, columns). With V its N by outputs matrix, r = tr(V'V)^2 / |V'V|^2 counts the
    outputs that vary independently. For k = 0.3 N sqrt(r), k times the sample's mean square over the true one is
    taken as chi-squared with k degrees of freedom.

    The `fixed` contrast is the same for every seed, so it may only raise the upper end. `reach` is the widest range
    of any output over the permutations, and no contrast within that range exceeds twice it.
    """
    sample = root_mean_square(values)
    matrix = values.reshape(len(values), -1) / (sample or 1.0)
    gram = matrix @ matrix.T
    independent = np.trace(gram) ** 2 / np.sum(gram**2) if sample else 1.0
    freedom = FREEDOM_PER_CONTRAST * len(values) * np.sqrt(independent)
    low, high = np.sqrt(freedom / chdtri(freedom, [0.025, 0.975]))
    larger = max(sample, root_mean_square(np.concatenate([values, [fixed]])))
    upper = min(high * larger, 2 * reach) if len(values) > FEW else 2 * reach
    return float(min(low, 1.0) * sample), float(max(upper, sample))
