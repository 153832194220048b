"""Large scratch tensors that reuse each other's memory."""

import threading
import weakref
from math import prod

import numpy as np
import torch
from numpy.typing import NDArray

from tfmcert.derivatives.one_pass.kernels import multiply

SMALL, ALIGNMENT = 2**20, 64
SLACK = 1.25
"""A block may be this many times the size of the tensor in it."""


class Buffers:
    """On a CPU, torch takes every large tensor fresh from the kernel, and faulting its pages in costs more
    than most rules do. These come from NumPy, which asks for huge pages, and return here when they die.
    """

    def __init__(self, like: torch.Tensor) -> None:
        self._like = like
        self._free: list[NDArray[np.uint8]] = []
        self._lock = threading.Lock()

    def empty(self, *shape: int) -> torch.Tensor:
        size = prod(shape) * self._like.element_size()
        if size < SMALL or not self._like.is_cpu:  # CUDA's allocator caches already
            return self._like.new_empty(shape)
        block = self._take(size + ALIGNMENT)
        start = -block.ctypes.data % ALIGNMENT
        window = block[start : start + size]
        weakref.finalize(window, self._free.append, block)
        return torch.from_numpy(window).view(self._like.dtype).view(shape)

    def product(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        """left @ right, where the batch axes of `left` broadcast to those of `right`."""
        out = self.empty(*right.shape[:-2], left.shape[-2], right.shape[-1])
        multiply(left, right, out)
        return out

    def packed(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor.is_contiguous() else self.empty(*tensor.shape).copy_(tensor)

    def _take(self, size: int) -> NDArray[np.uint8]:
        with self._lock:
            fitting = [
                (len(block), -index) for index, block in enumerate(self._free) if size <= len(block) <= SLACK * size
            ]
            if fitting:
                return self._free.pop(-min(fitting)[1])
            released = 0
            while self._free and released < size:  # so that idle blocks never raise the peak
                released += len(self._free.pop(0))
        return np.empty(size, dtype=np.uint8)
