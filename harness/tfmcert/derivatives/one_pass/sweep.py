"""Carry the tangents through a tape, and collect the curvature."""

from collections import defaultdict
from collections.abc import Iterator
from math import prod

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from tfmcert.derivatives.one_pass.steps import Dual, Operand, Operation, Site, Step, Tape
from tfmcert.derivatives.one_pass.workspace import TileThreads, as_rows, copy_rows, start_threads
from tfmcert.progress import Progress

EVERYWHERE = Site("all", "all")


def sweep(
    tape: Tape, columns: torch.Tensor, queries: int, by_site: bool, progress: Progress
) -> dict[Site, torch.Tensor]:
    """The Hessians' block for the labels in `columns`, shape (queries, columns, columns), as a sum of parts.

    The tape holds the adjoints of that many queries.
    """
    like, width = tape.gradients, len(columns)
    seed = like.new_zeros(tape.labels.capacity, width)
    seed[columns, torch.arange(width)] = 1.0
    mirrors = {tape.labels.storage: seed}
    parts: dict[Site, torch.Tensor] = {}
    efforts = np.cumsum([_effort(step) for step in tape.steps])
    with start_threads(queries, width, like) as threads:
        for (step, finished), effort in zip(with_last_uses(tape), efforts, strict=True):
            _run(step, mirrors, threads, width)
            for storage in finished:
                del mirrors[storage]
            if by_site and step.adjoint is not None:
                parts[step.site] = threads.take().add_(parts.get(step.site, 0.0))
            progress(effort / efforts[-1])
        return parts if by_site else {EVERYWHERE: threads.take()}


def with_last_uses(tape: Tape) -> Iterator[tuple[Step, list[int]]]:
    """Each step, with the storages that no later one touches."""
    last = {place.storage: index for index, step in enumerate(tape.steps) for place in (*step.inputs, step.output)}
    finished = defaultdict(list)
    for storage, index in last.items():
        finished[index].append(storage)
    return ((step, finished[index]) for index, step in enumerate(tape.steps))


def _run(step: Step, mirrors: dict[int, torch.Tensor], threads: TileThreads, width: int) -> None:
    def argument(operand: Operand) -> Dual | torch.Tensor:
        if operand.place is None:
            return operand.value
        return Dual(operand.value, operand.place.within(mirrors[operand.place.storage]))

    args, kwargs = tree_map_only(Operand, argument, (step.args, step.kwargs))
    output = step.output
    if output.storage not in mirrors:
        mirrors[output.storage] = threads.buffers.empty(output.capacity, width)
        if step.in_place:  # the rest of a storage that held only constants until now
            mirrors[output.storage].zero_()
    destination = output.within(mirrors[output.storage])
    out = threads.buffers.empty(*destination.shape) if step.in_place else destination
    step.rule.apply(Operation(step.function, args, kwargs, out, step.adjoint, threads))
    if step.in_place:
        copy_rows(threads, *as_rows(destination), *as_rows(out))


def _effort(step: Step) -> int:
    """Roughly in proportion to its time, for the progress bar."""
    weight = {"attention": 100, "": 2}.get(step.rule.kind or "", 10)
    return weight * prod(step.output.shape)
