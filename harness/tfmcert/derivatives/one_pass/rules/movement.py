"""Operations that only move elements about: copies, concatenation, indexing, padding, selection."""

from itertools import accumulate, pairwise

import torch

from tfmcert.derivatives.one_pass.steps import Operation
from tfmcert.derivatives.one_pass.workspace import as_rows, copy_rows


def apply(operation: Operation) -> None:
    """Run the operation on element numbers to see where each one goes, and move the tangents the same way."""
    duals = operation.duals
    ranges = list(pairwise(accumulate((dual.value.numel() for dual in duals), initial=1)))
    numbers = [
        torch.arange(*bounds, dtype=torch.float64, device=operation.out.device).view(dual.value.shape)
        for dual, bounds in zip(duals, ranges, strict=True)
    ]
    moved, unmoved = (operation.apply(values, _zeros) for values in (numbers, [_zeros(n) for n in numbers]))
    out, out_rows = as_rows(operation.out)
    origins = torch.zeros(len(out), dtype=torch.long, device=out.device)  # by row of `out`; zero is a constant
    origins[out_rows] = torch.where(unmoved == 0, moved, 0).long().flatten()

    out.index_fill_(0, (origins == 0).nonzero()[:, 0], 0.0)
    for dual, (start, end) in zip(duals, ranges, strict=True):
        source, source_rows = as_rows(dual.tangent)
        to = ((start <= origins) & (origins < end)).nonzero()[:, 0]
        copy_rows(operation.threads, out, to, source, source_rows[origins[to] - start])


def _zeros(like: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(like, dtype=torch.float64)
