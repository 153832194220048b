"""Tests of fixed weights that need only gradients at permuted labels (appendix A.4)."""

from dataclasses import astuple, dataclass

import numpy as np
import torch
from scipy.linalg import orth

from tfmcert.data.synthetic import Stream
from tfmcert.derivatives.evaluation import LabelFunction
from tfmcert.derivatives.memory import limited
from tfmcert.derivatives.products import Derivatives, finite
from tfmcert.geometry.certificates import norm, ratio
from tfmcert.geometry.manifold import Array, TangentSpace


@dataclass(frozen=True)
class FirstOrder:
    delta_perm: float
    """The naive relative change of the gradient (Eq. 7). It falls into the standardization trap."""
    delta_perm_perp: float
    """The same with both points' normal directions projected out. It is zero for fixed weights."""
    ls: float
    """How far one weight vector is from fitting every tangent gradient. It is zero for fixed weights."""


@limited(None)
def permutation_statistics(g: LabelFunction, y: torch.Tensor, permutations: int = 6, seed: int = 0) -> FirstOrder:
    """Return the statistics averaged over the queries."""
    stream = Stream(seed)
    points = torch.stack([y, *(y[stream.permutation(len(y))] for _ in range(permutations))])
    gradients = finite(torch.stack([Derivatives(g, point, native=True).gradients for point in points]), "gradient")
    labels = finite(points, "labels")
    by_query = [astuple(first_order(labels, gradients[:, query])) for query in range(gradients.shape[1])]
    return FirstOrder(*np.mean(by_query, axis=0).tolist())


def first_order(labels: Array, gradients: Array) -> FirstOrder:
    """Row 0 of both (points, n) arrays is the observed labelling; the other rows are its permutations."""
    spaces = [TangentSpace(point) for point in labels]
    base = gradients[0]
    naive, corrected = [], []
    for space, gradient in zip(spaces[1:], gradients[1:], strict=True):
        normals = orth(np.hstack([spaces[0].normals, space.normals]), rcond=1e-12)
        change, reference = (v - normals @ (normals.T @ v) for v in (gradient - base, base))
        naive.append(ratio(norm(gradient - base), norm(base)))
        corrected.append(ratio(norm(change), norm(reference)))

    def tangent_parts(vectors: Array) -> Array:
        return np.array([space.project(vector) for space, vector in zip(spaces, vectors, strict=True)])

    observed = tangent_parts(gradients)
    normal_matrix = sum(space.projector() for space in spaces)
    weights = np.linalg.lstsq(normal_matrix, observed.sum(0), rcond=1e-10)[0]
    misfit = tangent_parts(weights - gradients)
    return FirstOrder(float(np.mean(naive)), float(np.mean(corrected)), ratio(norm(misfit), norm(observed)))
