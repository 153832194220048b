"""Large float32 matrix products through oneDNN.

torch's BLAS is Intel's, and leaves AVX-512 unused on AMD processors. oneDNN uses it there, and is then about twice as
fast. On Intel's own processors it is the slower of the two.
"""

import ctypes
import platform
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

LARGE, THIN = 2**24, 64
"""The fewest multiplications, and the shortest side, that repay its set-up and its copies."""
SMALL_NETWORK = 2**24
"""The bytes of weights up to which hardly a layer is that large."""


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


def suits(left: Tensor, right: Tensor) -> bool:
    """Say whether oneDNN should take the product over their last two axes."""
    (rows, inner), columns = left.shape[-2:], right.shape[-1]
    large = min(rows, inner, columns) >= THIN and rows * inner * columns >= LARGE
    return large and is_faster() and left.is_cpu and left.dtype == right.dtype == torch.float32


def product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right for two matrices, outside autograd."""
    weight = right.T if right.T.is_contiguous() else right.contiguous().T
    # The one way into oneDNN that takes ordinary tensors. torch's own compiler calls it too.
    return torch.ops.mkldnn._linear_pointwise(left, weight, None, "none", [], "")


def linear_layers() -> AbstractContextManager[Any]:
    """Inside, oneDNN takes the linear layers that suit it, unless autograd, autocast or another mode is at work."""
    return mock.patch.object(functional, "linear", _linear) if is_faster() else nullcontext()


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # One call does all of a layer's rows, and nothing is transposed, so a smaller product repays it.
    is_large = weight.ndim == 2 and min(weight.shape) >= THIN and 4 * input.numel() * len(weight) >= LARGE
    if is_large and input.shape[-1] == weight.shape[1] and (bias is None or bias.shape == weight.shape[:1]):
        has_modes = torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack()
        is_watched = has_modes or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")
        tensors = [input, weight] if bias is None else [input, weight, bias]
        if not is_watched and all(each.is_cpu and each.dtype == torch.float32 for each in tensors):
            offset = None if bias is None else bias.contiguous()
            return torch.ops.mkldnn._linear_pointwise(input.contiguous(), _for_reading(weight), offset, "none", [], "")
    return torch._C._nn.linear(input, weight, bias)


def _for_reading(weight: Tensor) -> Tensor:
    """Its values in one piece, for as long as it lives. oneDNN would turn a lazy copy into a real one."""
    if not (weight.is_contiguous() and torch._C._is_cow_tensor(weight)):  # type: ignore[attr-defined]
        return weight.contiguous()
    address = torch._C._data_address(weight) + weight.storage_offset() * weight.itemsize  # type: ignore[attr-defined]
    memory = (ctypes.c_char * weight.nbytes).from_address(address)
    return torch.frombuffer(memory, dtype=weight.dtype).view(weight.shape)
