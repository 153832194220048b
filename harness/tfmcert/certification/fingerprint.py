"""A map's predictions, sensitivities and curvature in a few numbers, to be compared as operators.

Random projections keep distances, so two fingerprints differ as the operators do.
"""

import numpy as np
import torch

from tfmcert.certification.scaling import freed
from tfmcert.data.synthetic import Stream
from tfmcert.derivatives.evaluation import LabelFunction
from tfmcert.derivatives.memory import limited
from tfmcert.derivatives.products import Derivatives, finite
from tfmcert.geometry.manifold import Array, TangentSpace
from tfmcert.verdict import Fingerprint

# Stored baselines depend on these three and on `Stream`. Changing any of them is a new record format.
PRODUCTS, READINGS, SEED = 2, 8, 20260212


@limited(None)
def fingerprint(g: LabelFunction, y: torch.Tensor) -> Fingerprint:
    """Take a fingerprint on its own. A certification carries one already, at no cost."""
    free = freed(g, y)
    space, derivatives = TangentSpace(free.y), Derivatives(free.g, free.y)
    products = finite(derivatives.products(first_directions(space)), "curvature")
    gradients = finite(derivatives.gradients, "gradient")
    return from_products(space, finite(derivatives.predictions, "predictions"), gradients, products)


def first_order_fingerprint(g: LabelFunction, y: torch.Tensor, at: torch.Tensor) -> tuple[Array, Array]:
    """The predictions and sensitivities at the labels `at`, read along the directions that `y` has."""
    free, derivatives = freed(g, y), Derivatives(g, at, native=True)
    space, gradients = TangentSpace(free.y), finite(derivatives.gradients, "gradient")[:, free.rows]
    return finite(derivatives.predictions, "predictions")[:, None], _sensitivities(space, gradients)


def first_directions(space: TangentSpace) -> Array:
    """Return the orthonormal directions (n, k) whose products make a fingerprint. Every method takes them first."""
    return np.linalg.qr(_seeded(space)[:, : min(PRODUCTS, space.dimension)])[0]


def from_products(space: TangentSpace, predictions: Array, gradients: Array, products: Array) -> Fingerprint:
    """Read u' a and u' H v along seeded tangent directions, given `products` (queries, n, k) with the first ones.

    Each u is orthogonal to each v, so the part of H that depends on how the map extends off the manifold drops out.
    """
    inputs, readers = np.hsplit(_seeded(space), [min(PRODUCTS, space.dimension - 1)])
    across = readers - inputs @ np.linalg.lstsq(inputs, readers, rcond=None)[0]
    sensitivities = _sensitivities(space, gradients)
    curvature = (across.T @ products @ (first_directions(space).T @ inputs)).reshape(len(products), -1)
    return Fingerprint.of(predictions[:, None], sensitivities, curvature / np.sqrt(max(1, curvature.shape[1])))


def _sensitivities(space: TangentSpace, gradients: Array) -> Array:
    readers = _seeded(space)[:, min(PRODUCTS, space.dimension - 1) :]
    return gradients @ readers / np.sqrt(readers.shape[1])


def _seeded(space: TangentSpace) -> Array:
    return space.project(Stream(SEED).normal(space.size, PRODUCTS + READINGS))
