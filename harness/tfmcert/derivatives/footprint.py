"""What differentiating a map would hold in memory, counted without holding it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tfmcert.derivatives.attention import score_bytes

Order = Literal[1, 2]
"""Gradients by the map's own kernels, or Hessian products."""

SAVED_COPIES = {1: 2, 2: 6}
SCORE_COPIES = {1: 0, 2: 8}
TEMPORARIES = {1: 4, 2: 8}
"""A backward pass holds about this many copies of what the forward pass saved, of the scores, and of its largest
result. They are generous, since the allocator wastes about as much again as the tensors take."""


@dataclass
class Footprint:
    """The bytes taken by the label-dependent part of a map, or by one operation."""

    saved: int = 0
    """What autograd keeps for the backward pass."""
    scores: int = 0
    """The attention scores that eager attention would form."""
    made: int = 0
    """All results together."""
    largest: int = 0

    def held(self, order: Order) -> int:
        return SAVED_COPIES[order] * self.saved + SCORE_COPIES[order] * self.scores

    def passing(self, order: Order) -> int:
        return TEMPORARIES[order] * self.largest

    def needed(self, order: Order) -> int:
        return self.held(order) + self.passing(order)

    def add_result(self, result: Tensor) -> None:
        """A view costs nothing, but its adjoint has its full size."""
        size = result.numel() * result.element_size()
        self.made += size if result._base is None else 0
        self.largest = max(self.largest, size)


@contextmanager
def dropping_saved(note: Callable[[int], None]) -> Iterator[None]:
    """Autograd builds its graph and keeps no tensor in it. `note` gets the size of each one that it would keep."""
    seen = WeakIdKeyDictionary()

    def drop(tensor: Tensor) -> None:
        # The weights are in memory already, and a sparse tensor has no single storage.
        if tensor.grad_fn is not None and tensor.layout == torch.strided and _is_activation(tensor):
            storage = tensor.untyped_storage()
            if storage not in seen:
                seen[storage] = True
                note(storage.nbytes())

    def refuse(_: Any) -> NoReturn:
        raise RuntimeError("it takes derivatives of its own")

    with torch.autograd.graph.saved_tensors_hooks(drop, refuse):
        yield


def _is_activation(tensor: Tensor) -> bool:
    return not isinstance(tensor._base, torch.nn.Parameter)


def native_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Attend with torch's kernel, in eager attention's layout, so that the same views can follow either."""
    return F.scaled_dot_product_attention(query, key, value, mask, scale=scale).contiguous()


def attend_in_tiles(
    run: Callable[..., Any],
    tile_bytes: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
) -> Tensor:
    """A few rows of the scores at a time, since each row has a softmax of its own. `run` makes every call."""
    rows, size = query.shape[-2], score_bytes(query, key)
    if size <= tile_bytes:
        return run(native_attention, query, key, value, mask, scale)
    step = max(1, rows * tile_bytes // size)
    queries = run(torch.split, query, step, -2)
    is_by_row = mask is not None and mask.ndim > 1 and mask.shape[-2] > 1
    masks = run(torch.split, mask, step, -2) if is_by_row else [mask] * len(queries)
    tiles = [run(native_attention, q, key, value, m, scale) for q, m in zip(queries, masks, strict=True)]
    return run(torch.cat, tiles, -2)
