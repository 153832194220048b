"""How far the first-order expansion at the observed labels holds, on the way to redrawn ones (appendix C.6)."""

from dataclasses import dataclass

import numpy as np
import torch

from tfmcert.derivatives.evaluation import LabelFunction
from tfmcert.derivatives.products import Derivatives, finite, predictions_at, to_numpy
from tfmcert.geometry.certificates import norm, ratio
from tfmcert.geometry.manifold import Array, TangentSpace, standardize
from tfmcert_suites.paper.surrogates import Predict

FRACTIONS, DIRECTIONS = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1.0), 8


@dataclass(frozen=True)
class Remainder:
    remainder: float
    """|F(y + d) - F(y) - a . d| over |F(y + d) - F(y)|, where y + d are redrawn labels."""
    order: float
    """The power of the step by which the remainder grows at first. Far from two, rounding hides it."""
    curve: list[float]
    """The first figure at each of `FRACTIONS` of d."""


def raw_gradients(g: LabelFunction, labels: torch.Tensor) -> Array:
    """Of F(y) = m + s G(z) in the raw labels, (1 + G(z) z) / n + P grad G, of shape (queries, n)."""
    z, spread = standardize(labels), float(to_numpy(labels).std())
    slopes = TangentSpace(labels).project(finite(Derivatives(g, labels).gradients, "gradient").T).T
    return (1 + np.outer(predictions_at(g, labels) / spread, z)) / len(z) + slopes


def taylor_remainder(predict: Predict, gradients: Array, y: Array, redrawn: Array) -> Remainder:
    """`redrawn` has shape (draws, n), and everything is in raw units."""
    observed, sizes, curve = predict(y), [], []
    for moves in (fraction * (redrawn - y) for fraction in FRACTIONS):
        changes = np.array([predict(y + move) - observed for move in moves])
        sizes.append(norm(changes - moves @ gradients.T))
        curve.append(ratio(sizes[-1], norm(changes)))
    return Remainder(curve[-1], float(np.log2(sizes[1] / sizes[0])) if all(sizes[:2]) else np.nan, curve)
