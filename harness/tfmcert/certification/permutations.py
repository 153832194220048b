"""The first-order statistics of appendix A.4, for a label map."""

from dataclasses import astuple

import numpy as np
import torch

from tfmcert.data.synthetic import Stream
from tfmcert.derivatives.evaluation import LabelFunction
from tfmcert.derivatives.memory import limited
from tfmcert.derivatives.products import Derivatives, finite
from tfmcert.geometry.first_order import FirstOrder, first_order


@limited(None)
def permutation_statistics(g: LabelFunction, y: torch.Tensor, permutations: int = 6, seed: int = 0) -> FirstOrder:
    """Return the statistics averaged over the queries."""
    stream = Stream(seed)
    points = torch.stack([y, *(y[stream.permutation(len(y))] for _ in range(permutations))])
    gradients = finite(torch.stack([Derivatives(g, point, native=True).gradients for point in points]), "gradient")
    labels = finite(points, "labels")
    by_query = [astuple(first_order(labels, gradients[:, query])) for query in range(gradients.shape[1])]
    return FirstOrder(*np.mean(by_query, axis=0).tolist())
