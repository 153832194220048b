"""Label-linear smoothers, and how well the best-tuned of each kind predicts (appendix C.6)."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
from scipy.spatial.distance import cdist, pdist
from scipy.special import softmax

from tfmcert.data.features import standardize_features
from tfmcert.geometry.manifold import Array
from tfmcert.measure.case import Case
from tfmcert.measure.declarations import DERIVATIVES, Figure, Measurement, Values, prefixed
from tfmcert.measure.measurements.accuracy import nmse

PENALTIES = np.logspace(-3, 2, 6)
BANDWIDTHS = (0.125, 0.25, 0.5, 1.0, 2.0, 4.0)
"""In median distances between context rows."""
NEIGHBOURS = (1, 2, 3, 5, 8, 13, 21)

Smoother = Callable[[Array, Array], Array]
"""Context and query features to the labels' weights, shape (queries, n)."""


def typical_distance(X: Array) -> float:
    distances = pdist(X)
    return float(np.median(distances[distances > 0])) if distances.any() else 1.0


def nadaraya_watson(X: Array, X_query: Array, bandwidth: float) -> Array:
    return softmax(-cdist(X_query, X, "sqeuclidean") / (2 * bandwidth**2), axis=1)


def nearest_neighbours(X: Array, X_query: Array, count: int) -> Array:
    nearest = cdist(X_query, X).argsort(1, kind="stable").argsort(1) < count
    return nearest / nearest.sum(1, keepdims=True)


def gaussian_ridge(X: Array, X_query: Array, bandwidth: float, penalty: float) -> Array:
    inside, across = (np.exp(-cdist(rows, X, "sqeuclidean") / (2 * bandwidth**2)) for rows in (X, X_query))
    return _about_the_mean(np.linalg.solve(inside + penalty * np.eye(len(X)), across.T).T)


def dot_product_ridge(X: Array, X_query: Array, penalty: float) -> Array:
    inside, across = (rows @ X.T / X.shape[1] for rows in (X, X_query))
    return _about_the_mean(np.linalg.solve(inside + penalty * np.eye(len(X)), across.T).T)


def local_linear(X: Array, X_query: Array, bandwidth: float, penalty: float) -> Array:
    """A ridge regression per query, weighted by a Gaussian kernel. Only the slopes are penalized."""
    kernel = nadaraya_watson(X, X_query, bandwidth)
    centres = kernel @ X
    offsets = X - centres[:, None]
    spread = (offsets * kernel[..., None]).mT @ offsets + penalty / len(X) * np.eye(X.shape[1])
    return kernel * (1 + (offsets @ np.linalg.solve(spread, (X_query - centres)[..., None]))[..., 0])


def _about_the_mean(weights: Array) -> Array:
    """The weights of: subtract the labels' mean, smooth, and add it back."""
    return weights + (1 - weights.sum(1, keepdims=True)) / weights.shape[1]


@dataclass(frozen=True)
class Comparators:
    """Held-out NMSE."""

    gaussian_ridge: float
    dot_product_ridge: float
    nearest_neighbours: float
    local_linear: float
    best: float
    """Chosen on the test rows, as in the paper, which favours the comparator."""
    best_of_three: float
    """Without the dot-product kernel, as in its Figure 3."""


def compare(X: Array, y: Array, X_test: Array, y_test: Array) -> Comparators:
    """Each kind is tuned on the last fifth of the context, whose order is random, and then refitted on all of it."""
    X, X_test = standardize_features(X, X_test)
    kept = len(y) - max(1, len(y) // 5)

    def tuning_error(smoother: Smoother) -> float:
        return float(np.mean((smoother(X[:kept], X[kept:]) @ y[:kept] - y[kept:]) ** 2))

    errors = [nmse(min(kind, key=tuning_error)(X, X_test) @ y, y_test) for kind in _kinds(typical_distance(X))]
    gaussian, dot_product, neighbours, local = errors
    return Comparators(gaussian, dot_product, neighbours, local, min(errors), min(gaussian, neighbours, local))


def _kinds(distance: float) -> Iterator[list[Smoother]]:
    pairs = list(product(distance * np.array(BANDWIDTHS), PENALTIES))
    yield [partial(gaussian_ridge, bandwidth=bandwidth, penalty=penalty) for bandwidth, penalty in pairs]
    yield [partial(dot_product_ridge, penalty=penalty) for penalty in PENALTIES]
    yield [partial(nearest_neighbours, count=count) for count in NEIGHBOURS]
    yield [partial(local_linear, bandwidth=bandwidth, penalty=penalty) for bandwidth, penalty in pairs]


TEST_ROWS = 300
"""How many of the held-out rows the comparators and the surrogate replacement are scored on."""


def _compare(case: Case) -> Values:
    (X, X_held_out), context = case.features, case.context
    return prefixed("comparator", compare(X, context.y, X_held_out[:TEST_ROWS], context.y_held_out[:TEST_ROWS]))


MEASUREMENT = Measurement(
    name="comparators",
    meaning="Held-out NMSE of four tuned label-linear smoothers.",
    methods=DERIVATIVES,
    figures=(
        Figure("comparator_gaussian_ridge", "NMSE of Gaussian kernel ridge"),
        Figure("comparator_dot_product_ridge", "NMSE of dot-product kernel ridge"),
        Figure("comparator_nearest_neighbours", "NMSE of nearest neighbours"),
        Figure("comparator_local_linear", "NMSE of local-linear regression"),
        Figure("comparator_best", "NMSE of the best smoother"),
        Figure("comparator_best_of_three", "and of the best but for the dot-product kernel", shown=False),
    ),
    run=_compare,
)
