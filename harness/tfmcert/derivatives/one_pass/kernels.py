"""The engine's matrix products, each by the library that was measured to be fastest at it.

On a CPU that is NumPy's BLAS. Unlike torch's it has a symmetric product, and it uses the full vector width on
processors of every maker.
"""

import numpy as np
import torch


def multiply(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> None:
    """out = left @ right, with the batch axes broadcast."""
    if out.is_cpu:
        np.matmul(left.numpy(), right.numpy(), out=out.numpy())
    else:
        out.copy_(left @ right)


def squares(tangents: torch.Tensor) -> torch.Tensor:
    """J' J for each J of a batch."""
    if not tangents.is_cpu:
        return tangents.mT @ tangents
    J = tangents.numpy()
    return torch.from_numpy(J.mT @ J)


def add_weighted_square(total: torch.Tensor, weights: torch.Tensor, tangent: torch.Tensor) -> None:
    """total += J' diag(weights) J. The rows of each sign make one symmetric product, which costs half."""
    if not total.is_cpu:
        total.addmm_(tangent.T * weights, tangent)
        return
    running, w, J = total.numpy(), weights.numpy(), tangent.numpy()
    for combine, chosen in ((np.add, ~(w <= 0)), (np.subtract, w < 0)):  # a NaN must not be dropped
        if len(rows := np.flatnonzero(chosen)):
            scaled = J[rows]
            scaled *= np.sqrt(np.abs(w[rows, None]))
            combine(running, scaled.T @ scaled, out=running)
