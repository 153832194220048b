"""A tangent's memory as rows, one per element, so that any strided view can be read or written by tiles."""

import torch

from tfmcert.derivatives.one_pass.tile_threads import TileThreads


def as_rows(tangent: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The memory behind a tangent as (rows, directions), and the row of each element. Nothing is copied."""
    *shape, width = tangent.shape
    strides = [stride // width for stride in tangent.stride()[:-1]]
    count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    rows = torch.arange(count, device=tangent.device).as_strided(shape, strides).flatten()
    return tangent.as_strided((count, width), (width, 1)), rows


class Tokens:
    """A tangent as (tokens, width, directions). Where no view has that shape, each tile is gathered on demand."""

    def __init__(self, tangent: torch.Tensor, width: int) -> None:
        self._shape = (-1, width, tangent.shape[-1])
        self._rows: torch.Tensor | None = None
        try:
            self._memory = tangent.view(self._shape)
        except RuntimeError:
            self._memory, rows = as_rows(tangent)
            self._rows = rows.view(-1, width)

    def __getitem__(self, tile: slice) -> torch.Tensor:
        if self._rows is None:
            return self._memory[tile]
        return self._memory.index_select(0, self._rows[tile].flatten()).view(self._shape)


def copy_rows(
    threads: TileThreads, out: torch.Tensor, to: torch.Tensor, source: torch.Tensor, of: torch.Tensor
) -> None:
    """out[to] = source[of]."""

    def copy(tile: slice, _: object) -> None:
        rows = to[tile]
        if (rows.diff() == 1).all():
            torch.index_select(source, 0, of[tile], out=out[rows[0] : rows[-1] + 1])
        else:
            out.index_copy_(0, rows, source.index_select(0, of[tile]))

    threads.each(threads.slices(len(to), max(1, out.shape[1] // 4)), copy)
