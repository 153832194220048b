"""Cutting and joining tensors, where autograd would pad each piece's derivative with zeros to the size of the whole."""

from collections.abc import Sequence
from typing import Any

import torch


def cut(x: torch.Tensor, index: Any) -> torch.Tensor:
    """x[index]. An empty piece has no derivative to pad."""
    piece = x[index]
    return piece if piece.numel() else piece.detach()


def join(tensors: Sequence[torch.Tensor], dim: int = 0, **options: Any) -> torch.Tensor:
    if options or len({(piece.ndim, piece.dtype, piece.layout) for piece in tensors}) > 1:
        return torch.cat(tuple(tensors), dim, **options)
    return _Join.apply(dim, *tensors)


class _Join(torch.autograd.Function):
    """Its pullback is one split, whose own derivative is a join again."""

    @staticmethod
    def forward(ctx: Any, dim: int, *pieces: torch.Tensor) -> torch.Tensor:
        ctx.dim, ctx.sizes = dim, [piece.shape[dim] for piece in pieces]
        return torch.cat(pieces, dim)

    @staticmethod
    def backward(ctx: Any, adjoint: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *adjoint.split(ctx.sizes, ctx.dim)
