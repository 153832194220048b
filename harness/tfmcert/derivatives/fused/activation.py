"""o = f(x) elementwise. With adjoint a, the tangent is f'(x) * dx, and the curvature term is a * f''(x) * dx.

Both factors have x's shape. Autograd supplies them once, where it would evaluate them again for every product.
"""

from collections.abc import Callable
from typing import Any

import torch

Function = Callable[[torch.Tensor], torch.Tensor]
Tensors = tuple[torch.Tensor | None, ...]


class Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, function: Function) -> torch.Tensor:
        with torch.enable_grad():
            output = function(leaf := x.detach().requires_grad_())
            ctx.save_for_backward(x, *torch.autograd.grad(output.sum(), leaf))
        ctx.function = function
        return output.detach()

    @staticmethod
    def backward(ctx: Any, a: torch.Tensor) -> Tensors:
        x, slope = ctx.saved_tensors
        return _Pull.apply(a, x, slope, ctx.function) if torch.is_grad_enabled() else a * slope, None


class _Pull(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: torch.Tensor, x: torch.Tensor, slope: torch.Tensor, function: Function) -> torch.Tensor:
        with torch.enable_grad():
            leaf = x.detach().requires_grad_()
            (pulled,) = torch.autograd.grad((function(leaf) * a.detach()).sum(), leaf, create_graph=True)
            ctx.save_for_backward(slope, *torch.autograd.grad(pulled.sum(), leaf))
        return pulled.detach()

    @staticmethod
    def backward(ctx: Any, dx: torch.Tensor) -> Tensors:
        slope, bend = ctx.saved_tensors
        return slope * dx, bend * dx, None, None
