"""Tiles of work, dealt to one thread per core."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TypeVar

import torch
from threadpoolctl import threadpool_limits

from tfmcert.derivatives.one_pass.buffers import Buffers
from tfmcert.derivatives.one_pass.gram import Gram
from tfmcert.derivatives.threads import sharing_cores, thread_count

Tile = TypeVar("Tile")

CPU_TILE, ACCELERATOR_TILE = 2**18, 2**24
"""Elements in a tile of a tangent. On a CPU that is 1 MiB, a core's own cache."""


def tile_elements(like: torch.Tensor) -> int:
    return CPU_TILE if like.is_cpu else ACCELERATOR_TILE


class TileThreads:
    """Each thread runs whole tiles on one core and keeps its own sum, so no kernel waits for another thread.

    Tiles are dealt in turn, never by who is free, so the result does not depend on timing.
    """

    def __init__(self, pool: ThreadPoolExecutor, grams: list[Gram], like: torch.Tensor) -> None:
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

    def take(self) -> torch.Tensor:
        """The curvature added since the last call."""
        total = self._grams[0].take()
        for gram in self._grams[1:]:
            total += gram.take()
        return total


@contextmanager
def start_threads(queries: int, directions: int, like: torch.Tensor) -> Iterator[TileThreads]:
    grams = [Gram(queries, directions, like) for _ in range(thread_count(like))]
    with threadpool_limits(max(1, torch.get_num_threads() // len(grams)), "blas"), sharing_cores(len(grams)) as pool:
        yield TileThreads(pool, grams, like)
