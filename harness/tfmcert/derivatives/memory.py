"""The memory budget, and refusing work that cannot fit it."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.nn.functional as F

from tfmcert.derivatives.attention import EagerAttention
from tfmcert.derivatives.precision import strict_arithmetic
from tfmcert.derivatives.products import LabelFunction, evaluate
from tfmcert.errors import InputError, UnavailableError

USABLE = 0.8
CGROUP = Path("/sys/fs/cgroup")
# A double backward pass holds about this many copies of what one forward pass saves, and of its attention scores.
SAVED_COPIES, SCORE_COPIES = 6, 8


def budget(requested: int | None, device: torch.device) -> int:
    """`requested` bytes, or by default most of what is free on the device."""
    if requested is not None:
        if requested <= 0:
            raise InputError("the memory budget must be positive")
        return requested
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(USABLE * (torch.cuda.mem_get_info(device)[0] + cached))
    return int(USABLE * min(psutil.virtual_memory().available, _container_headroom()))


def _container_headroom() -> float:
    """In a container, which is where CI runs, the system's figures are the host's."""
    try:
        return int((CGROUP / "memory.max").read_text()) - int(psutil.Process().memory_info().rss)
    except (OSError, ValueError):  # no cgroup v2, or no limit
        return float("inf")


def refusal(work: str, needed: int, available: int, alternative: str) -> UnavailableError:
    return UnavailableError(
        f"{work} needs about {needed / 2**30:.3g} GiB and the budget is {available / 2**30:.3g} GiB; "
        f"use {alternative}, or raise --memory"
    )


def is_exhausted(error: BaseException) -> bool:
    # torch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


@contextmanager
def explaining_exhaustion() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_exhausted(error):
            raise
        raise UnavailableError("ran out of memory; use fewer rows or queries, or --method sketch") from error


def require_room(g: LabelFunction, y: torch.Tensor, requested: int | None, *, dense: bool) -> None:
    """Refuse, after one forward pass, unless plain Hessian products fit, and with `dense` the matrices too."""
    n, available = len(y), budget(requested, y.device)
    geometry = 6 * 8 * n * n
    if geometry > budget(requested, torch.device("cpu")):
        raise refusal(f"the geometry of {n} labels", geometry, available, "fewer rows")
    products, queries = _product_footprint(g, y)
    if products + geometry > available:
        raise refusal(f"a Hessian product on {n} labels", products + geometry, available, "fewer rows")
    if dense and (needed := products + geometry + 3 * 8 * queries * n * n) > available:
        raise refusal(f"the exact Hessian of {n} labels", needed, available, "--method sketch or fewer rows")


class _ScoreMeter(EagerAttention):
    """Adds up the scores that eager attention would hold, without forming them."""

    score_bytes = 0

    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None,
        scale: float,
    ) -> torch.Tensor:
        if query.requires_grad or key.requires_grad or value.requires_grad:
            self.score_bytes += prod(query.shape[:-1]) * key.shape[-2] * query.element_size()
        return F.scaled_dot_product_attention(query, key, value, mask, scale=scale)


def _product_footprint(g: LabelFunction, y: torch.Tensor) -> tuple[int, int]:
    """Bytes, and the number of queries."""
    saved: dict[int, Any] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.grad_fn is not None:  # the weights are in memory already
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with (
        strict_arithmetic(),
        torch.autograd.graph.saved_tensors_hooks(note, lambda t: t),
        _ScoreMeter() as meter,
    ):
        queries = len(evaluate(g, y.detach().requires_grad_()))
    return SAVED_COPIES * sum(saved.values()) + SCORE_COPIES * meter.score_bytes, queries
