"""The joint residual of each known computation, on the very context that a model is measured on."""

import numpy as np
import torch

from tfmcert.data.features import standardize_features
from tfmcert.derivatives.products import LabelFunction
from tfmcert.geometry.manifold import Array, standardize
from tfmcert.geometry.residual import Residuals
from tfmcert_controls.computations import COMPUTATIONS


def control_residuals(kind: str, X: Array, y: Array, X_query: Array, seed: int) -> Residuals:
    """`X` and `X_query` are encoded features, and `seed` draws one control of the kind."""
    features, queries = map(torch.from_numpy, standardize_features(X, X_query))
    labels = torch.from_numpy(standardize(y))
    return plain_residuals(COMPUTATIONS[kind](features, queries, labels, np.random.default_rng(seed)), labels)


def plain_residuals(g: LabelFunction, labels: torch.Tensor) -> Residuals:
    """For a small map in float64, which needs none of the engines."""
    slopes = torch.func.jacrev(g)
    return Residuals(torch.func.jacrev(slopes, chunk_size=256)(labels).numpy(), slopes(labels).numpy(), labels)
