"""Operations that only move elements about: concatenation, indexing, padding, selection."""

from itertools import accumulate

import torch

from tfmcert.derivatives.one_pass.call import Call
from tfmcert.derivatives.one_pass.gram import Gram


def apply(call: Call) -> None:
    """Run the operation on element numbers to see where each one goes, and move the tangents the same way."""
    duals = call.duals
    starts = list(accumulate((dual.value.numel() for dual in duals), initial=1))
    numbers = [
        torch.arange(start, end, dtype=torch.float64, device=call.out.device).view(dual.value.shape)
        for dual, start, end in zip(duals, starts, starts[1:], strict=False)
    ]
    moved, unmoved = (call.apply(values, _zeros) for values in (numbers, [_zeros(n) for n in numbers]))
    origins = torch.where(unmoved == 0, moved, 0).long().flatten()  # zero stands for a constant

    out, out_rows = _as_rows(call.out)
    out.index_fill_(0, out_rows[origins == 0], 0.0)
    for dual, start, end in zip(duals, starts, starts[1:], strict=False):
        source, source_rows = _as_rows(dual.tangent)
        taken = (start <= origins) & (origins < end)
        _copy_rows(call, out, out_rows[taken], source, source_rows[origins[taken] - start])


def _zeros(like: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(like, dtype=torch.float64)


def _as_rows(tangent: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The memory behind a tangent as (rows, directions), and the row of each element. Nothing is copied."""
    *shape, width = tangent.shape
    strides = [stride // width for stride in tangent.stride()[:-1]]
    count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    rows = torch.arange(count, device=tangent.device).as_strided(shape, strides).flatten()
    return tangent.as_strided((count, width), (width, 1)), rows


def _copy_rows(call: Call, out: torch.Tensor, to: torch.Tensor, source: torch.Tensor, of: torch.Tensor) -> None:
    def copy(tile: slice, _: Gram) -> None:
        rows = to[tile]
        if (rows.diff() == 1).all():
            torch.index_select(source, 0, of[tile], out=out[rows[0] : rows[-1] + 1])
        else:
            out.index_copy_(0, rows, source.index_select(0, of[tile]))

    call.workers.each(call.workers.slices(len(to), out.shape[1]), copy)
