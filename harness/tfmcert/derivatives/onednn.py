"""Large float32 matrix products through oneDNN.

torch's BLAS leaves AVX-512 unused on AMD processors, and NumPy's does wherever OpenBLAS is held to an older core.
oneDNN always uses it, and is then about twice as fast.
"""

import torch

IS_WIDE = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
LARGE, THIN = 2**24, 64
"""The fewest multiplications, and the shortest side, that repay its set-up and its copies."""


def suits(left: torch.Tensor, right: torch.Tensor) -> bool:
    """For the product of their last two axes."""
    (rows, inner), columns = left.shape[-2:], right.shape[-1]
    large = min(rows, inner, columns) >= THIN and rows * inner * columns >= LARGE
    return large and IS_WIDE and left.is_cpu and left.dtype == right.dtype == torch.float32


def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """left @ right for two matrices, outside autograd."""
    weight = right.T if right.T.is_contiguous() else right.contiguous().T
    # The one way into oneDNN that takes ordinary tensors. torch's own compiler calls it too.
    return torch.ops.mkldnn._linear_pointwise(left, weight, None, "none", [], "")
