"""The memory budget: whether a map's whole graph fits it, and refusing work that cannot fit at all."""

import ctypes
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from tfmcert.derivatives.attention import EagerAttention, score_bytes
from tfmcert.derivatives.bounded.planning import Plan, plan, tiled_by_rows
from tfmcert.derivatives.bounded.recording import NotReplayableError, Program, record_program
from tfmcert.derivatives.evaluation import LabelFunction, evaluate, strict_arithmetic
from tfmcert.derivatives.footprint import Footprint, Order, attend_in_tiles, dropping_saved
from tfmcert.errors import InputError, UnavailableError, summary

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
USABLE = 0.8
TILES = 64
"""One tile of attention scores, or of a feed-forward layer, takes at most the budget over this."""


@dataclass(frozen=True)
class MemoryEstimate:
    footprint: Footprint
    queries: int
    differentiates: bool
    """Whether the map takes derivatives of its own, so that its graph can be neither dropped nor rearranged."""


@dataclass
class _Scope:
    requested: int | None
    defaults: dict[torch.device, int] = field(default_factory=dict)
    last: tuple[LabelFunction, int, MemoryEstimate] | None = None
    """The map that was estimated last, with the size of its labels."""


_SCOPE: ContextVar[_Scope | None] = ContextVar("memory budget", default=None)


@contextmanager
def limited(requested: int | None) -> Iterator[None]:
    """Every derivative taken inside fits `requested` bytes, and a map is estimated once for all of them.

    None keeps an outer budget. Without one, it is most of what is free when the budget is first needed.
    """
    outer = _SCOPE.get()
    token = _SCOPE.set(outer if outer and requested in (None, outer.requested) else _Scope(requested))
    try:
        yield
    finally:
        _SCOPE.reset(token)


def budget(requested: int | None, device: torch.device) -> int:
    """`requested` bytes, or else those of `limited`, or else most of what is free on the device."""
    scope = _SCOPE.get() or _Scope(None)
    if (chosen := scope.requested if requested is None else requested) is not None:
        if chosen <= 0:
            raise InputError("the memory budget must be positive")
        return chosen
    if device not in scope.defaults:
        scope.defaults[device] = int(USABLE * free_bytes(device))
    return scope.defaults[device]


def room_for_graphs(y: Tensor) -> int:
    return max(1, budget(None, y.device) - _geometry_bytes(y))


def _geometry_bytes(y: Tensor) -> int:
    """The certificates and the sketch hold about six float64 matrices of the labels by the labels."""
    return 6 * 8 * len(y) ** 2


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
        raise UnavailableError(
            "ran out of memory; use fewer rows or queries, --method sketch, or a lower --memory"
        ) from error


def require_room_for_weights(name: str, size: int, device: str | torch.device = "cpu") -> None:
    """Refuse before a download. The budget does not count weights, so they are held against what is free."""
    if size > USABLE * (free := free_bytes(torch.device(device))):
        raise UnavailableError(
            f"the weights of {name} take {size / 2**30:.3g} GiB, which leaves no room to work in the "
            f"{free / 2**30:.3g} GiB that are free; use a larger machine, or --weights miniature"
        )


def require_room(g: LabelFunction, y: Tensor, requested: int | None, *, dense: bool) -> None:
    """Refuse, after a forward pass or two, unless Hessian products fit, and with `dense` the matrices too."""
    with limited(requested):
        n, geometry, available = len(y), _geometry_bytes(y), budget(None, y.device)
        if geometry > (on_host := budget(None, torch.device("cpu"))):
            raise refusal(f"the geometry of {n} labels", geometry, on_host, "fewer rows")
        found = estimate(g, y)
        if dense and (needed := geometry + 3 * 8 * found.queries * n * n) > available:
            raise refusal(f"the exact Hessian of {n} labels", needed, available, "--method sketch or fewer rows")
        if found.footprint.needed(2) > room_for_graphs(y):
            plan_within_budget(g, y, 2, block_scores=False)


def plan_within_budget(g: LabelFunction, y: Tensor, order: Order, *, block_scores: bool) -> tuple[Program, Plan]:
    """Record a map whose whole graph does not fit, and cut it into blocks that do."""
    room = room_for_graphs(y)
    with explaining_no_replay(g, y, order), strict_arithmetic():
        if estimate(g, y).differentiates:
            raise NotReplayableError("it takes derivatives of its own")
        program = record_program(g, y, block_scores=block_scores, tile_bytes=room // TILES)
    chosen, whole = plan(program, order, room), estimate(g, y).footprint
    if chosen.needed > room:
        program = tiled_by_rows(program, room // TILES)
        chosen = plan(program, order, room)
    # Passes without derivatives run the map as it is written, with its largest results whole.
    if (needed := max(chosen.needed, whole.passing(1))) > room:
        raise _too_large(y, order, min(needed, whole.needed(order)), "fewer rows")
    return program, chosen


@contextmanager
def explaining_no_replay(g: LabelFunction, y: Tensor, order: Order) -> Iterator[None]:
    """The map itself has run by now, so an error of torch's comes from recording or repeating it."""
    try:
        yield
    except (NotReplayableError, RuntimeError) as error:
        if is_exhausted(error):
            raise
        cause = error if isinstance(error, NotReplayableError) else f"of {summary(error)}"
        alternative = f"fewer rows (the map cannot be recomputed in parts, because {cause})"
        raise _too_large(y, order, estimate(g, y).footprint.needed(order), alternative) from error


def _too_large(y: Tensor, order: Order, needed: int, alternative: str) -> UnavailableError:
    work = f"a {'gradient' if order == 1 else 'Hessian product'} on {len(y)} labels"
    return refusal(work, needed + _geometry_bytes(y), budget(None, y.device), alternative)


def estimate(g: LabelFunction, y: Tensor) -> MemoryEstimate:
    """From one forward pass that keeps no activations."""
    scope = _SCOPE.get() or _Scope(None)
    if scope.last is None or scope.last[0] is not g or scope.last[1] != y.nbytes:
        scope.last = g, y.nbytes, _measure(g, y, room_for_graphs(y) // TILES)
    return scope.last[2]


def _measure(g: LabelFunction, y: Tensor, tile_bytes: int) -> MemoryEstimate:
    with strict_arithmetic():
        meter = _ScoreMeter(tile_bytes)
        try:
            with dropping_saved(meter.note_saved), meter:
                queries = len(evaluate(g, y.detach().clone().requires_grad_()))
            return MemoryEstimate(meter.footprint, queries, differentiates=False)
        except RuntimeError as error:
            if is_exhausted(error):
                raise
        # Either the map needs its graph, or it will fail again with an error of its own.
        with _ScoreMeter(tile_bytes) as meter:
            queries = len(evaluate(g, y.detach().clone().requires_grad_()))
        meter.footprint.saved = 2 * meter.footprint.made
        return MemoryEstimate(meter.footprint, queries, differentiates=True)


class _ScoreMeter(EagerAttention):
    """Adds up the results, and the scores that eager attention would hold, without forming those."""

    def __init__(self, tile_bytes: int) -> None:
        super().__init__()
        self._tile_bytes, self.footprint = tile_bytes, Footprint()

    def note_saved(self, size: int) -> None:
        self.footprint.saved += size

    def run(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        for output in result if isinstance(result, tuple) else (result,):
            if isinstance(output, Tensor) and output.grad_fn is not None and all(output is not a for a in args):
                self.footprint.add_result(output)
        return result

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        if query.requires_grad or key.requires_grad or value.requires_grad:
            self.footprint.scores += score_bytes(query, key)
        return attend_in_tiles(self.run, self._tile_bytes, query, key, value, mask, scale)


def free_bytes(device: torch.device) -> int:
    """What this process may still take. In a container or a batch job, the system's own figures are the host's."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(torch.cuda.mem_get_info(device)[0] + cached)
    own = int(psutil.Process().memory_info().rss)
    headrooms = [limit - max(own, used) for limit, used in (*_cgroup_limits(), *_slurm_limits())]
    return max(0, min([int(psutil.virtual_memory().available), *headrooms]))


def release_freed() -> None:
    """glibc keeps what torch has freed, where neither other threads nor large arrays can use it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _cgroup_limits() -> Iterator[tuple[int, int]]:
    """The limit of this process's group and of each group above it, with what all their members cannot give back."""
    for line in _read(MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root, limit_file, used_key = CGROUPS, "memory.max", "anon"
        elif "memory" in controllers.split(","):
            root, limit_file, used_key = CGROUPS / "memory", "memory.limit_in_bytes", "total_rss"
        else:
            continue
        group = Path(path.lstrip("/"))
        for folder in (root / level for level in (group, *group.parents)):
            if (limit := _read(folder / limit_file)).isdecimal():
                statistics = dict(entry.split() for entry in _read(folder / "memory.stat").splitlines())
                yield int(limit), int(statistics.get(used_key, 0))


def _slurm_limits() -> Iterator[tuple[int, int]]:
    """Where SLURM polls a job instead of confining it, the limit is only in the environment. Zero means none."""
    per_node, per_core, cores = (
        int(value) if (value := os.environ.get(f"SLURM_{name}", "")).isdecimal() else 0
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    if mebibytes := per_node or per_core * cores:
        yield mebibytes * 2**20, 0


def _read(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:  # A container sees only part of the hierarchy, and other systems have none.
        return ""
