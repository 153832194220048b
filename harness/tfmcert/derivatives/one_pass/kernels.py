"""The engine's matrix products, each by the library that was measured to be fastest at it.

On a CPU oneDNN takes the large ones. NumPy's BLAS takes the small batched ones, and unlike torch's it has a
symmetric product.
"""

import numpy as np
import torch

from tfmcert.derivatives import onednn


def multiply(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> None:
    """out = left @ right, with the batch axes broadcast."""
    if onednn.suits(left, right):
        batch = out.shape[:-2]
        left, right = left.contiguous().expand(*batch, -1, -1), right.expand(*batch, -1, -1)
        for index in np.ndindex(*batch):
            out[index] = onednn.product(left[index], right[index])
    elif out.is_cpu:
        np.matmul(left.numpy(), right.numpy(), out=out.numpy())
    else:
        out.copy_(left @ right)


def add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """total += left @ right, for matrices."""
    if onednn.suits(left, right):
        total += onednn.product(left, right)
    else:
        total.addmm_(left, right)


def squares(tangents: torch.Tensor) -> torch.Tensor:
    """J' J for each J of a batch."""
    if not tangents.is_cpu:
        return tangents.mT @ tangents
    J = tangents.numpy()
    return torch.from_numpy(J.mT @ J)


def add_weighted_squares(totals: torch.Tensor, weights: torch.Tensor, tangent: torch.Tensor) -> None:
    """totals[q] += J' diag(weights[q]) J."""
    if not weights.any():
        return
    if not totals.is_cpu or onednn.suits(tangent.T, tangent):
        weighted = tangent.T.contiguous() * weights[:, None]
        add_product(totals.flatten(0, 1), weighted.flatten(0, 1), tangent)
        return
    J = tangent.numpy()
    for total, w in zip(totals.numpy(), weights.numpy(), strict=True):
        # The rows of each sign make one symmetric product, which costs half. A NaN must not be dropped.
        for combine, chosen in ((np.add, ~(w <= 0)), (np.subtract, w < 0)):
            if len(rows := np.flatnonzero(chosen)):
                scaled = J[rows]
                scaled *= np.sqrt(np.abs(w[rows, None]))
                combine(total, squares(torch.from_numpy(scaled)).numpy(), out=total)
