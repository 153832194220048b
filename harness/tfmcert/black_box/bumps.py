"""The paper's own test of default predictions (appendix C.2): four points along two orthogonal tangent bumps.

It depends on a step size, and a map that transforms one label at a time can fail it too.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tfmcert.data.features import standardize_features
from tfmcert.data.synthetic import Stream
from tfmcert.geometry.certificates import ratio
from tfmcert.geometry.manifold import Array, TangentSpace

STEP, PAIRS = 0.5, 4
"""The paper states neither. A bump's length is `STEP` standard deviations of the labels."""

Predict = Callable[[Array], Array]


@dataclass(frozen=True)
class BumpTest:
    """Responses are root mean squares of the four-point difference, in standard deviations of the labels."""

    response: float
    floor: float
    """The larger response of two controls: an affine map, and one that is affine only on the manifold."""
    coupled_response: float
    """The response of a third control, in which the bumped labels interact."""
    factor: float
    """`response` over `floor`."""
    single_response: float | None = None
    """The response of one ensemble member. For TabDPT that is one feature ordering."""
    complete_over_single: float | None = None


def bump_test(complete: Predict, y: Array, weights: Array, single: Predict | None = None, seed: int = 0) -> BumpTest:
    """`weights` (queries, n) is a fixed-weight fit to the same context, from which the controls are built.

    The bumps are on the rows with the largest weights, where a model's response is largest too.
    """
    mean, spread, space = y.mean(), y.std(), TangentSpace(y)
    z = (y - mean) / spread
    rows = np.argsort(-np.abs(weights).sum(0), kind="stable")[: 2 * PAIRS]
    pairs = rows[Stream(seed).permutation(len(rows))][: len(rows) // 2 * 2].reshape(-1, 2)

    def response(predict: Predict) -> float:
        differences = []
        for pair in pairs:
            first, second = (STEP * np.linalg.qr(space.project(np.eye(len(y))[:, pair]))[0]).T
            corners = [z + first + second, z + first, z + second, z]
            both, one, other, neither = (predict(corner / corner.std()) for corner in corners)
            differences.append(both - one - other + neither)
        return float(np.sqrt(np.mean(np.square(differences))))

    def in_raw_units(predict: Predict) -> Predict:
        return lambda labels: predict(mean + spread * labels) / spread

    floor = max(response(lambda v: weights @ v), response(lambda v: weights @ v + (v @ v - len(v)) + v.sum()))
    coupled = response(lambda v: weights @ v + np.abs(weights).max(1) * v[pairs].prod(1).sum())
    whole = response(in_raw_units(complete))
    member = None if single is None else response(in_raw_units(single))
    return BumpTest(
        whole, floor, coupled, ratio(whole, floor), member, None if member is None else ratio(whole, member)
    )


def ridge_weights(X: Array, X_query: Array) -> Array:
    """The label weights of a ridge regression on standardized features."""
    context, queries = standardize_features(X, X_query)
    weights: Array = queries @ np.linalg.solve(context.T @ context + np.eye(X.shape[1]), context.T) + 1 / len(X)
    return weights
