"""Layers with hand-written derivatives, for callers that need many Hessian products.

For a layer o = f(x) whose output has the adjoint a, the first backward pass computes the pullback f'(x)' a, and here
each does so in a `Pull` function of its own. A double backward pass hands that function the tangent dx, and gets

    for x:  the curvature term (a . f''(x)) dx,        for a:  the output's tangent do = f'(x) dx.

Autograd would find the same two by differentiating the pullback's formula step by step, at several times the passes
over memory. Whatever does not depend on dx is computed once, in the pullback, and serves every product.
"""

import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F

from tfmcert.derivatives.attention import EagerAttention, score_bytes
from tfmcert.derivatives.fused import activation, attention, linear, normalization, pieces
from tfmcert.errors import TfmcertWarning, summary


class FusedLayers(EagerAttention):
    smallest = 2**16
    """Bytes. On less, the Python in a hand-written derivative costs more than the passes that it saves."""

    def run(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if func in (F.layer_norm, F.rms_norm) and self._suits(args[0]):
            return normalization.normalize(func, *args, **kwargs)
        if func in (F.gelu, F.silu) and args and not kwargs.get("inplace") and self._suits(args[0]):
            return activation.Activate.apply(args[0], partial(func, **kwargs))
        if func is F.linear and args and self._suits(args[0]):
            return linear.linear(*args, **kwargs)
        if func is torch.Tensor.__getitem__ and self._suits(args[0]):
            return pieces.cut(*args)
        if func is torch.cat and args and "axis" not in kwargs and any(map(self._suits, args[0])):
            return pieces.join(*args, **kwargs)
        return func(*args, **kwargs)

    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None,
        scale: float,
    ) -> torch.Tensor:
        is_plain = query.shape[:-2] == key.shape[:-2] == value.shape[:-2] and (mask is None or not mask.requires_grad)
        # With constant scores attention is linear, and autograd's two products cannot be bettered.
        moving = query if query.requires_grad else key
        if not is_plain or not self._suits(moving, score_bytes(query, key) // 4):
            return super().attend(query, key, value, mask, scale)
        return attention.Mix.apply((query * scale).contiguous(), key.contiguous(), value.contiguous(), mask)

    def _suits(self, tensor: torch.Tensor, size: int | None = None) -> bool:
        """Autocast picks each operation's precision, which a hand-written backward pass would have to mimic."""
        if not tensor.requires_grad or not torch.is_grad_enabled() or tensor.layout != torch.strided:
            return False
        is_lowered = torch.is_autocast_enabled(tensor.device.type) or tensor.element_size() < 4
        return (tensor.nbytes if size is None else size) >= self.smallest and not is_lowered


@cache
def are_sound(device: torch.device) -> bool:
    """The layers call private operators of torch, so they must first match plain autograd on a small block."""
    fused = FusedLayers()
    fused.smallest = 0
    expected = _trial_product(EagerAttention(), device)
    try:
        if not torch.allclose(_trial_product(fused, device), expected, rtol=1e-7, atol=1e-7):
            raise ArithmeticError("a trial product is wrong")
    except Exception as error:  # An operator may be gone, take other arguments, or compute something else.
        message = f"using slower Hessian products, since the fused ones fail on this torch ({summary(error)})"
        warnings.warn(message, TfmcertWarning, stacklevel=2)
        return False
    return True


def _trial_product(layers: EagerAttention, device: torch.device) -> torch.Tensor:
    x = torch.arange(24, dtype=torch.float64, device=device).square().sin().view(2, 3, 4).requires_grad_()
    with layers:
        h = F.layer_norm(x, [4], x[0, 0].detach())
        total = F.gelu(F.scaled_dot_product_attention(h, F.rms_norm(x, [4]), x)).sum()
    (gradient,) = torch.autograd.grad(total, x, create_graph=True)
    return torch.autograd.grad((gradient * x.detach().flip(1)).sum(), x)[0]
