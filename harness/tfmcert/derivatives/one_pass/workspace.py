"""What the rules work with: matrix products, scratch memory, the running sum of curvature, and threads."""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from math import prod
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits
from torch import Tensor

from tfmcert.derivatives import onednn
from tfmcert.derivatives.threads import sharing_cores, thread_count

Tile = TypeVar("Tile")

SMALL, ALIGNMENT = 2**20, 64
SLACK = 1.25
"""A block may be this many times the size of the tensor in it."""
ELEMENTS = 2**17
"""A matrix product takes this much of a tangent, so that four queries' weighted copies of it stay in cache."""
STRIP = 64
"""A square is symmetric, so it is formed only from the diagonal rightwards, in strips of this many rows."""
CPU_TILE, ACCELERATOR_TILE = 2**18, 2**24
"""Elements in a tile of a tangent. On a CPU that is 1 MiB, a core's own cache."""


def multiply(left: Tensor, right: Tensor, out: Tensor) -> None:
    """out = left @ right, with the batch axes broadcast.

    Torch's own products are the fastest on a GPU and on Intel's processors. On others, oneDNN takes the large ones,
    and NumPy's BLAS the small batched ones.
    """
    batch = out.shape[:-2]
    if onednn.suits(left, right):
        left, right = left.contiguous().expand(*batch, -1, -1), right.expand(*batch, -1, -1)
        for index in np.ndindex(*batch):
            out[index] = onednn.product(left[index], right[index])
    elif not out.is_cpu:
        out.copy_(left @ right)
    elif onednn.has_native_blas() and out.is_contiguous():
        left, right = (factor.expand(*batch, -1, -1).flatten(0, -3) for factor in (left, right))
        torch.bmm(left, right, out=out.flatten(0, -3))
    else:
        np.matmul(left.numpy(), right.numpy(), out=out.numpy())


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, for matrices."""
    if onednn.suits(left, right):
        total += onednn.product(left, right)
    else:
        total.addmm_(left, right)


class Buffers:
    """Scratch tensors that reuse each other's memory, since faulting in fresh pages costs more than most rules do.

    They come from NumPy, which asks for huge pages, and return here when they die.
    """

    def __init__(self, like: Tensor) -> None:
        self._like = like
        self._free: list[NDArray[np.uint8]] = []
        self._lock = threading.Lock()

    def empty(self, *shape: int) -> Tensor:
        size = prod(shape) * self._like.element_size()
        if size < SMALL or not self._like.is_cpu:  # CUDA's allocator caches already
            return self._like.new_empty(shape)
        block = self._take(size + ALIGNMENT)
        start = -block.ctypes.data % ALIGNMENT
        window = block[start : start + size]
        weakref.finalize(window, self._free.append, block)
        return torch.from_numpy(window).view(self._like.dtype).view(shape)

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        """left @ right, where the batch axes of `left` broadcast to those of `right`."""
        out = self.empty(*right.shape[:-2], left.shape[-2], right.shape[-1])
        multiply(left, right, out)
        return out

    def packed(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.is_contiguous() else self.empty(*tensor.shape).copy_(tensor)

    def _take(self, size: int) -> NDArray[np.uint8]:
        with self._lock:
            fitting = [
                (len(block), -index) for index, block in enumerate(self._free) if size <= len(block) <= SLACK * size
            ]
            if fitting:
                return self._free.pop(-min(fitting)[1])
            released = 0
            while self._free and released < size:  # so that idle blocks never raise the peak
                released += len(self._free.pop(0))
        return np.empty(size, dtype=np.uint8)


class Gram:
    """The running sum that becomes the Hessians. A tangent (..., directions) is summed over its leading axes."""

    def __init__(self, queries: int, directions: int, like: Tensor) -> None:
        self.queries = queries
        self._half = like.new_zeros(queries, directions, directions)
        self._strips = {
            start: like.new_zeros(queries, min(STRIP, directions - start), directions - start)
            for start in range(0, directions, STRIP)
        }
        self._elements = (ELEMENTS if like.is_cpu else 64 * ELEMENTS) * 4 // max(4, queries)

    def add_cross(self, sources: Tensor, tangent: Tensor) -> None:
        """H[q] += Z' J + J' Z, for Z = sources[q] and J = tangent of the same shape."""
        queries, n, _ = self._half.shape
        Z, J = sources.reshape(queries, -1, n), tangent.reshape(-1, n)
        if Z.transpose(0, 1).is_contiguous():  # then one tall product serves all queries
            add_product(self._half.view(-1, n), Z.transpose(0, 1).view(len(J), -1).T, J)
        else:
            for query, source in enumerate(Z):
                self.add_cross_for(query, source, J)

    def add_cross_for(self, query: int, source: Tensor, tangent: Tensor) -> None:
        n = tangent.shape[-1]
        add_product(self._half[query], source.reshape(-1, n).T, tangent.reshape(-1, n))

    def add_weighted_cross(self, weights: Tensor, first: Tensor, second: Tensor) -> None:
        """H[q] += A' diag(weights[q]) B and its transpose."""
        rows = max(1, self._elements // first.shape[-1])
        pieces = (tensor.split(rows) for tensor in (weights.flatten(1).T, first.flatten(0, -2), second.flatten(0, -2)))
        for w, A, B in zip(*pieces, strict=True):
            if w.any():
                self.add_cross((w.contiguous()[..., None] * A[:, None]).transpose(0, 1), B)

    def add_square(self, weights: Tensor, tangent: Tensor) -> None:
        """H[q] += J' diag(weights[q]) J."""
        rows = max(1, 2 * self._elements // (4 * STRIP))
        for w, J in zip(weights.flatten(1).T.split(rows), tangent.flatten(0, -2).split(rows), strict=True):
            if w.any():
                w = w.contiguous()[..., None]
                for start, strip in self._strips.items():
                    weighted = w * J[:, None, start : start + STRIP]
                    add_product(strip.flatten(0, 1), weighted.flatten(1).T, J[:, start:])

    def add_token_squares(self, weights: Tensor, tangent: Tensor) -> None:
        """H[q] += sum over tokens t of weights[q, t] J[t]' J[t]. The queries share each token's product."""
        if self.queries < 2 or tangent.shape[1] < 12:
            self.add_square(weights[..., None].expand(-1, -1, tangent.shape[1]), tangent)
        elif weights.any():
            tokens = max(1, self._elements // (STRIP * tangent.shape[-1]))
            for w, J in zip(weights.split(tokens, 1), tangent.split(tokens), strict=True):
                for start, strip in self._strips.items():
                    squares = J.new_empty(len(J), *strip.shape[1:])
                    multiply(J[..., start : start + STRIP].mT, J[..., start:], squares)
                    strip.flatten(1).addmm_(w, squares.flatten(1))

    def take(self) -> Tensor:
        """The sum so far, shape (queries, directions, directions). The next one starts from zero."""
        for start, strip in self._strips.items():
            strip[..., :STRIP] /= 2  # Adding the transpose counts a block on the diagonal twice.
            self._half[:, start : start + STRIP, start:] += strip
            strip.zero_()
        total = self._half + self._half.mT
        self._half.zero_()
        return total


def tile_elements(like: Tensor) -> int:
    return CPU_TILE if like.is_cpu else ACCELERATOR_TILE


class TileThreads:
    """Each thread runs whole tiles on one core and keeps its own sum, so no kernel waits for another thread.

    Tiles are dealt in turn, never by who is free, so the result does not depend on timing.
    """

    def __init__(self, pool: ThreadPoolExecutor, grams: list[Gram], like: Tensor) -> None:
        self._pool, self._grams = pool, grams
        self.buffers = Buffers(like)
        self.tile = tile_elements(like)

    def each(self, tiles: Sequence[Tile], work: Callable[[Tile, Gram], object]) -> None:
        def run(index: int) -> None:
            for tile in tiles[index :: len(self._grams)]:
                work(tile, self._grams[index])

        jobs = [self._pool.submit(run, index) for index in range(min(len(tiles), len(self._grams)))]
        wait(jobs)
        for job in jobs:
            job.result()

    def slices(self, count: int, elements_each: int) -> list[slice]:
        """`range(count)` in even pieces of about a tile."""
        pieces = min(count, -(-count * elements_each // self.tile))
        return [slice(count * index // pieces, count * (index + 1) // pieces) for index in range(pieces)]

    def take(self) -> Tensor:
        """The curvature added since the last call."""
        total = self._grams[0].take()
        for gram in self._grams[1:]:
            total += gram.take()
        return total


@contextmanager
def start_threads(queries: int, directions: int, like: Tensor) -> Iterator[TileThreads]:
    grams = [Gram(queries, directions, like) for _ in range(thread_count(like))]
    with threadpool_limits(max(1, torch.get_num_threads() // len(grams)), "blas"), sharing_cores(len(grams)) as pool:
        yield TileThreads(pool, grams, like)


def as_rows(tangent: Tensor) -> tuple[Tensor, Tensor]:
    """The memory behind a tangent as (rows, directions), and the row of each element. Nothing is copied."""
    *shape, width = tangent.shape
    strides = [stride // width for stride in tangent.stride()[:-1]]
    count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    rows = torch.arange(count, device=tangent.device).as_strided(shape, strides).flatten()
    return tangent.as_strided((count, width), (width, 1)), rows


class Tokens:
    """A tangent as (tokens, width, directions). Where no view has that shape, each tile is gathered on demand."""

    def __init__(self, tangent: Tensor, width: int) -> None:
        self._shape = (-1, width, tangent.shape[-1])
        self._rows: Tensor | None = None
        try:
            self._memory = tangent.view(self._shape)
        except RuntimeError:
            self._memory, rows = as_rows(tangent)
            self._rows = rows.view(-1, width)

    def __getitem__(self, tile: slice) -> Tensor:
        if self._rows is None:
            return self._memory[tile]
        return self._memory.index_select(0, self._rows[tile].flatten()).view(self._shape)


def copy_rows(threads: TileThreads, out: Tensor, to: Tensor, source: Tensor, of: Tensor) -> None:
    """out[to] = source[of]."""

    def copy(tile: slice, _: object) -> None:
        rows = to[tile]
        if (rows.diff() == 1).all():
            torch.index_select(source, 0, of[tile], out=out[rows[0] : rows[-1] + 1])
        else:
            out.index_copy_(0, rows, source.index_select(0, of[tile]))

    threads.each(threads.slices(len(to), max(1, out.shape[1] // 4)), copy)
