"""Independent pieces of work on a thread each, which beats splitting every small kernel across the cores."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

MAX_THREADS = 16
"""Beyond this, threads mostly wait for the interpreter lock."""


def thread_count(like: torch.Tensor) -> int:
    return min(torch.get_num_threads(), MAX_THREADS) if like.is_cpu else 1


@contextmanager
def sharing_cores(threads: int) -> Iterator[ThreadPoolExecutor]:
    """A pool whose threads divide torch's cores among them. torch's own setting is restored on exit."""
    cores = torch.get_num_threads()

    def prepare() -> None:
        torch.set_num_threads(max(1, cores // threads))
        # Sharp attention underflows, and products on denormals run many times slower. This is per thread.
        torch.set_flush_denormal(True)

    torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(threads, initializer=prepare) as pool:
            yield pool
    finally:
        torch.set_num_threads(cores)
