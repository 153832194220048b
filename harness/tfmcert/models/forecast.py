"""A regressor's predictive distribution, in one form for every package."""

from dataclasses import dataclass

import numpy as np

from tfmcert.geometry.manifold import Array

LEVELS = np.arange(1, 100, 2) / 100
"""The midpoints of 50 equal slices of probability, so that a mean over them approximates an integral."""


@dataclass(frozen=True)
class Forecast:
    """Everything is in the labels' own units, and has one row per query."""

    quantiles: Array
    """Shape (queries, len(LEVELS))."""
    log_density: Array
    """At each query's true label."""
    points: dict[str, Array]
    """The mean, the median and, where the package offers it, the mode."""
