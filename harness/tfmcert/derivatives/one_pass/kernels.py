"""The engine's matrix products, each by the library that was measured to be fastest at it.

torch's own products are the fastest on a GPU and on Intel's processors. On others, oneDNN takes the large ones, and
NumPy's BLAS the small batched ones.
"""

import numpy as np
import torch

from tfmcert.derivatives import onednn


def multiply(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> None:
    """out = left @ right, with the batch axes broadcast."""
    batch = out.shape[:-2]
    if onednn.suits(left, right):
        left, right = left.contiguous().expand(*batch, -1, -1), right.expand(*batch, -1, -1)
        for index in np.ndindex(*batch):
            out[index] = onednn.product(left[index], right[index])
    elif not out.is_cpu:
        out.copy_(left @ right)
    elif onednn.has_native_blas() and out.is_contiguous():
        left, right = (factor.expand(*batch, -1, -1).flatten(0, -3) for factor in (left, right))
        torch.bmm(left, right, out=out.flatten(0, -3))
    else:
        np.matmul(left.numpy(), right.numpy(), out=out.numpy())


def add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """total += left @ right, for matrices."""
    if onednn.suits(left, right):
        total += onednn.product(left, right)
    else:
        total.addmm_(left, right)
