"""A map's predictions, sensitivities and curvature in a few numbers, to be compared as operators."""

from dataclasses import dataclass

import numpy as np
import torch

from tfmcert.black_box import designs
from tfmcert.black_box.refitting import Refitter
from tfmcert.data.stream import Stream
from tfmcert.derivatives.products import Derivatives, LabelFunction, finite
from tfmcert.geometry.manifold import Array, TangentSpace

# Stored baselines depend on these three and on `Stream`. Changing any of them is a new record format.
PRODUCTS, READINGS, SEED = 2, 8, 20260212
DIGITS = 7


@dataclass(frozen=True)
class Fingerprint:
    """One row per query. Random projections keep distances, so rows differ as much as the operators do."""

    predictions: list[list[float]]
    sensitivities: list[list[float]]
    curvature: list[list[float]]


def fingerprint(g: LabelFunction, y: torch.Tensor, hessians: Array | None = None) -> Fingerprint:
    """Readings u' a and u' H v along seeded tangent directions. Each u is orthogonal to each v.

    The part of H that depends on how the map extends off the manifold therefore drops out.
    """
    space, n = TangentSpace(y), len(y)
    directions = space.project(Stream(SEED).normal(n, PRODUCTS + READINGS))
    inputs, readers = np.hsplit(directions, [min(PRODUCTS, space.dimension - 1)])
    across = readers - inputs @ np.linalg.lstsq(inputs, readers, rcond=None)[0]
    derivatives = Derivatives(g, y, native=hessians is not None)
    if hessians is None:
        operators = (derivatives.hessian_operator(derivatives.only(q)) for q in range(derivatives.queries))
        products = finite(torch.stack([operator @ inputs for operator in operators]), "curvature")
    else:
        products = hessians @ inputs
    sensitivities = finite(derivatives.gradients, "gradient") @ readers / np.sqrt(readers.shape[1])
    curvature = (across.T @ products).reshape(derivatives.queries, -1)
    predictions = finite(derivatives.predictions, "predictions")[:, None]
    return _rounded(predictions, sensitivities, curvature / np.sqrt(max(1, curvature.shape[1])))


def black_box_fingerprint(fit: Refitter, y: designs.Labels) -> Fingerprint:
    """The finite counterparts, from three more fits: the response to permuting each block, and their contrast."""
    contrast = designs.block_permutation(y, np.unique(y, return_inverse=True)[1], Stream(SEED))
    centre, scale = (0.0, 1.0) if fit.is_classifier else (y.mean(), y.std())
    both, first, second, neither = ((fit(labels) - centre) / scale for labels in contrast.labels)
    return _rounded(neither, np.hstack([first - neither, second - neither]), both - first - second + neither)


def _rounded(*tables: Array) -> Fingerprint:
    return Fingerprint(*([[float(f"{value:.{DIGITS}g}") for value in row] for row in table] for table in tables))
