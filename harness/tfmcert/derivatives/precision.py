"""Strict arithmetic for the length of a block, whatever the caller has switched on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def strict_arithmetic() -> Iterator[None]:
    """No autocast, no TF32 or bfloat16 inside float32 products, and autograd on. All restored on exit."""
    backends: Any = torch.backends
    with ExitStack() as stack:
        for products in (backends.cuda.matmul, backends.mkldnn.matmul):
            if (previous := products.fp32_precision) not in ("none", "ieee"):
                stack.callback(setattr, products, "fp32_precision", previous)
                products.fp32_precision = "ieee"
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        yield
