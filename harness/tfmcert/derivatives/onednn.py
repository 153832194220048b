"""Large float32 matrix products through oneDNN.

torch's BLAS is Intel's, and leaves AVX-512 unused on AMD processors. oneDNN uses it there, and is then about twice as
fast. On Intel's own processors it is the slower of the two.
"""

import platform
from functools import cache
from pathlib import Path

import torch

LARGE, THIN = 2**24, 64
"""The fewest multiplications, and the shortest side, that repay its set-up and its copies."""


@cache
def is_faster() -> bool:
    """On this processor, and provided that torch still has the private operator and that it still multiplies."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or has_native_blas():
        return False
    matrix = torch.arange(6, dtype=torch.float32).view(2, 3)
    try:
        return torch.equal(product(matrix, matrix.T), matrix @ matrix.T)
    except (AttributeError, RuntimeError):
        return False


@cache
def has_native_blas() -> bool:
    """Whether torch's BLAS was written for this processor."""
    description = Path("/proc/cpuinfo")
    maker = description.read_text() if description.exists() else platform.processor()
    return torch.backends.mkl.is_available() and "GenuineIntel" in maker


def suits(left: torch.Tensor, right: torch.Tensor) -> bool:
    """Say whether oneDNN should take the product over their last two axes."""
    (rows, inner), columns = left.shape[-2:], right.shape[-1]
    large = min(rows, inner, columns) >= THIN and rows * inner * columns >= LARGE
    return large and is_faster() and left.is_cpu and left.dtype == right.dtype == torch.float32


def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """left @ right for two matrices, outside autograd."""
    weight = right.T if right.T.is_contiguous() else right.contiguous().T
    # The one way into oneDNN that takes ordinary tensors. torch's own compiler calls it too.
    return torch.ops.mkldnn._linear_pointwise(left, weight, None, "none", [], "")
