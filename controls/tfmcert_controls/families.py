"""Families of regression tasks on fixed features, over which a predictor's risk can be set beside the best possible."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist

Array = NDArray[np.float64]

ROWS, QUERIES, FEATURES = 64, 32, 8
NOISE = 0.2
NOISE_LEVELS = (0.03, 0.06, 0.12, 0.25, 0.5, 0.9)
DIRECTIONS = 64
OUTLIER_RATE, OUTLIER_SCALE = 0.1, 4.0


class Randomness(Protocol):
    def uniform(self, *shape: int) -> Array: ...

    def normal(self, *shape: int) -> Array: ...


@dataclass(frozen=True)
class StandardizedTasks:
    """Each task in the units of its own context, whose labels have mean zero and variance one."""

    labels: Array
    """Shape (tasks, rows)."""
    targets: Array
    """Shape (tasks, queries)."""
    scales: Array
    """The standard deviation that each task was divided by, shape (tasks,)."""

    def losses(self, predictions: Array) -> Array:
        """Each task's mean squared error, scaled back to its raw units as the packages scale their predictions."""
        return self.scales**2 * np.square(predictions - self.targets).mean(-1)


@dataclass(frozen=True)
class Family:
    """A task draws one of `covariances`, then its labels and targets from that zero-mean Gaussian.

    Each context label is then an outlier with probability `outlier_rate`, and gains noise of `OUTLIER_SCALE`.
    A task and its negative are equally likely.
    """

    features: Array
    """Shape (ROWS + QUERIES, features), with the context first."""
    covariances: Array
    """Shape (components, ROWS + QUERIES, ROWS + QUERIES), with the noise on the diagonal."""
    outlier_rate: float = 0.0

    @property
    def covariance(self) -> Array:
        """The covariance of the labels and targets over the whole family."""
        in_context = np.arange(ROWS + QUERIES) < ROWS
        return self.covariances.mean(0) + np.diag(self.outlier_rate * OUTLIER_SCALE**2 * in_context)

    def draw(self, count: int, randomness: Randomness) -> StandardizedTasks:
        components = (len(self.covariances) * randomness.uniform(count)).astype(int)
        values = randomness.normal(count, ROWS + QUERIES)
        for index, factor in enumerate(np.linalg.cholesky(self.covariances)):
            values[components == index] = values[components == index] @ factor.T
        if self.outlier_rate:
            outliers = randomness.uniform(count, ROWS) < self.outlier_rate
            values[:, :ROWS][outliers] += OUTLIER_SCALE * randomness.normal(int(outliers.sum()))
        scales = values[:, :ROWS].std(1)
        values = (values - values[:, :ROWS].mean(1, keepdims=True)) / scales[:, None]
        return StandardizedTasks(values[:, :ROWS], values[:, ROWS:], scales)


def _covariance(Z: Array, length: float, noise: float = NOISE) -> Array:
    """(1 - noise^2) exp(-|z - z'|^2 / 2 length^2) + noise^2 I, so that every label has variance one."""
    return (1 - noise**2) * np.exp(-cdist(Z, Z, "sqeuclidean") / (2 * length**2)) + noise**2 * np.eye(len(Z))


def known_kernel(X: Array, _: Randomness) -> Family:
    """One kernel on the first two features. Fixed weights are the best predictor, so nothing can be gained."""
    return Family(X, _covariance(X[:, :2], 1.0)[None])


def hidden_feature(X: Array, _: Randomness) -> Family:
    """The function depends on one feature, and only the labels say which."""
    return Family(X, np.array([_covariance(column[:, None], 0.6) for column in X.T]))


def hidden_pair(X: Array, _: Randomness) -> Family:
    """The function depends on two features, and only the labels say which."""
    return Family(X, np.array([_covariance(X[:, pair], 1.0) for pair in combinations(range(X.shape[1]), 2)]))


def hidden_direction(X: Array, randomness: Randomness) -> Family:
    """The function varies along one of `DIRECTIONS` random directions, and only the labels say which."""
    directions = randomness.normal(DIRECTIONS, X.shape[1], 1)
    return Family(X, np.array([_covariance(X @ u / np.linalg.norm(u), 1.0) for u in directions]))


def unknown_noise(X: Array, _: Randomness) -> Family:
    """The kernel is known, and only the labels say how far they can be trusted."""
    return Family(X, np.array([_covariance(X[:, :2], 1.0, noise) for noise in NOISE_LEVELS]))


def outliers(X: Array, _: Randomness) -> Family:
    """The kernel is known, and a label of ordinary size shows itself an outlier only beside its neighbours."""
    return Family(X, _covariance(X[:, :2], 1.0)[None], OUTLIER_RATE)


FAMILIES: dict[str, Callable[[Array, Randomness], Family]] = {
    "known-kernel": known_kernel,
    "hidden-feature": hidden_feature,
    "hidden-pair": hidden_pair,
    "hidden-direction": hidden_direction,
    "unknown-noise": unknown_noise,
    "outliers": outliers,
}
"""Each takes standardized features, of shape (ROWS + QUERIES, at least 2)."""
