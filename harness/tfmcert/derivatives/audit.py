"""Whether a map's derivatives can be trusted, and how much rounding they carry."""

from dataclasses import dataclass

import numpy as np
import torch

from tfmcert.derivatives.differences import FiniteDifferences
from tfmcert.derivatives.precision import strict_arithmetic
from tfmcert.derivatives.products import Derivatives, LabelFunction, evaluate, finite, to_numpy
from tfmcert.errors import AssumptionError
from tfmcert.geometry.certificates import norm
from tfmcert.geometry.manifold import Array, TangentSpace
from tfmcert.geometry.probes import rademacher, tangent_probes

NOISE_PROBES = 2
SLOPE_PROBES = 4
INEXACT_FACTOR = 1.2345678987654321
"""Scaling by it changes every rounding in a backward pass; a power of two would change none."""


@dataclass(frozen=True)
class Audit:
    """What was learned about a map that passed. Arrays are float64."""

    predictions: Array
    gradients: Array
    roundoff: float
    """The relative rounding of the arithmetic that the map really uses."""
    weights: Array
    """Shape (probes, queries): each probe multiplies its own mix of the queries' Hessians."""
    probes: Array
    products: Array
    """Those products, at labels moved by a few roundings, which redraws every rounding error."""

    def noise(self, products: Array) -> Array:
        """Each query's Hessian error in Frobenius norm, given the same products at the true labels."""
        mixed = norm(products - self.products) / np.sqrt(len(self.probes))
        return mixed * _sizes(self.gradients)


def audit(g: LabelFunction, y: torch.Tensor) -> Audit:
    """Raise `AssumptionError` unless `g` is finite, repeatable, and has the derivatives that autograd reports."""
    generator = np.random.default_rng(0)
    base = Derivatives(g, y, native=True)
    predictions, gradients = finite(base.predictions, "predictions"), finite(base.gradients, "gradient")
    sizes = _sizes(gradients)
    roundoff = _roundoff(base, y, sizes)
    del base

    def predict(labels: Array) -> Array:
        with strict_arithmetic():
            return to_numpy(evaluate(g, torch.as_tensor(labels).to(y)))

    def gradient(labels: Array) -> Array:
        return to_numpy(Derivatives(g, torch.as_tensor(labels).to(y), native=True).gradient(torch.tensor(weights[0])))

    labels = to_numpy(y)
    spread = float(labels.std())
    levels = np.abs(predictions) + sizes * spread
    if roundoff * np.abs(predictions).min() > 0.01 * sizes.max() * spread:
        raise AssumptionError(
            "the predictions are too large beside their gradient to check it at this precision; "
            "subtract their offset inside the map, or use float64"
        )
    for _ in range(2):
        change = np.abs(predict(labels) - predictions)
        if not all(change <= 16 * roundoff * levels):
            raise AssumptionError(
                f"the map is not deterministic: the same labels gave predictions {change.max():.2g} apart; "
                "fix its seed, or put it in eval mode"
            )

    weights = generator.standard_normal((NOISE_PROBES, len(predictions)))
    weights /= np.sqrt((weights**2).mean(0)) * sizes
    probes = rademacher(len(y), NOISE_PROBES, generator).T
    products = _products_nearby(g, y, weights, probes, roundoff, generator)

    directions = tangent_probes(TangentSpace(y), SLOPE_PROBES, generator).T * spread
    differences = FiniteDifferences(labels, roundoff)
    if gap := differences.disagreement(predict, directions, gradients @ directions.T, levels):
        raise AssumptionError(
            f"the gradient disagrees with the map's own predictions by {gap:.1%}; "
            "look for a detach, a no_grad block or a step that is not differentiable"
        )
    slope = np.array([norm(weights[0] * sizes)])
    if gap := differences.disagreement(gradient, probes[:1] * spread, products[:1] * spread, slope):
        raise AssumptionError(
            f"the Hessian disagrees with the map's own gradients by {gap:.1%}; "
            "look for a detach, a hand-written backward pass or a kink at these labels"
        )
    return Audit(predictions, gradients, roundoff, weights, probes, products)


def _sizes(gradients: Array) -> Array:
    """Each query's gradient norm, to put queries on one scale. A flat query borrows the largest."""
    sizes = np.array([norm(gradient) for gradient in gradients])
    return np.where(sizes > 0, sizes, sizes.max() or 1.0)


def _roundoff(base: Derivatives, y: torch.Tensor, sizes: Array) -> float:
    """A backward pass is linear, so its departure from linearity is rounding, whatever the dtypes claim."""
    rescaled = to_numpy(torch.stack([base.gradient(base.only(q) * INEXACT_FACTOR) for q in range(base.queries)]))
    defects = rescaled / INEXACT_FACTOR - to_numpy(base.gradients)
    measured = max(norm(defect) / size for defect, size in zip(defects, sizes, strict=True))
    return min(0.01, max(measured, torch.finfo(y.dtype).eps, torch.finfo(base.predictions.dtype).eps))


def _products_nearby(
    g: LabelFunction,
    y: torch.Tensor,
    weights: Array,
    probes: Array,
    roundoff: float,
    generator: np.random.Generator,
) -> Array:
    """Rounded labels miss the manifold, so the move changes their mean and norm as well as each value."""
    labels = to_numpy(y)
    stretch = 1 + 2 * roundoff * (1 + rademacher(len(y), 1, generator)[:, 0])
    shift = max(2 * roundoff * labels.std(), abs(labels.mean()))
    nearby = Derivatives(g, torch.as_tensor(labels * stretch + shift).to(y))
    products = [nearby.hessian_operator(torch.tensor(mix)) @ probe for mix, probe in zip(weights, probes, strict=True)]
    return finite(torch.stack(products), "curvature")
