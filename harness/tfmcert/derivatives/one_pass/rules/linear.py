"""Matrix products with one constant factor, sums and means. They have no curvature."""

import torch

from tfmcert.derivatives.one_pass.steps import Dual, Operation
from tfmcert.derivatives.one_pass.workspace import multiply


def apply_product(operation: Operation) -> None:
    """`mm`, `bmm` and `addmm`, whose bias drops out."""
    left, right = operation.args[-2:]
    if isinstance(left, Dual):
        tangent, matrix, out = left.tangent, right.mT, operation.out
    else:
        tangent, matrix, out = right.tangent.transpose(-3, -2), left, operation.out.transpose(-3, -2)
    if matrix.ndim == 2:
        tangent, matrix, out = tangent[None], matrix[None], out[None]
    matrix = matrix.to(out)
    batches, tokens = out.shape[:2]
    tiles = operation.threads.slices(tokens, max(1, out[0, 0].numel() // 4))

    def multiply_tile(tile: tuple[int, slice], _: object) -> None:
        multiply(matrix[tile[0]], tangent[tile], out[tile])

    operation.threads.each([(batch, tile) for batch in range(batches) for tile in tiles], multiply_tile)


def apply_reduction(operation: Operation) -> None:
    """`sum` and `mean` over listed axes."""
    source, axes = operation.args[:2]
    rank = source.value.ndim
    axes = [axis % rank for axis in axes or range(rank)] if rank else []
    total = source.tangent.sum(axes) if axes else source.tangent
    is_mean = operation.function is torch.ops.aten.mean.dim
    torch.mul(
        total.reshape(operation.out.shape),
        operation.out.numel() / source.tangent.numel() if is_mean else 1,
        out=operation.out,
    )
