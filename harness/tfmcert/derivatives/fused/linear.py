"""o = x M for a constant matrix M, through oneDNN where that is faster. It has no curvature."""

from typing import Any

import torch
import torch.nn.functional as F

from tfmcert.derivatives import onednn


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    if onednn.is_faster() and weight.ndim == 2 and not weight.requires_grad:
        rows = x.reshape(-1, x.shape[-1])
        if onednn.suits(rows, weight.T):
            output = _Multiply.apply(rows, weight.T).view(*x.shape[:-1], -1)
            return output if bias is None else output + bias
    return F.linear(x, weight, bias)


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(matrix)
        return onednn.product(rows.detach(), matrix)

    @staticmethod
    def backward(ctx: Any, adjoint: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _Multiply.apply(adjoint, ctx.saved_tensors[0].T), None
